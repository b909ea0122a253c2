"""Writes files whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path


def write_atomically(path: Path, content: bytes | str) -> None:
    """Writes a file so that readers see the old one or the new, and makes its folder."""
    write_together({path: content})


def write_together(contents: Mapping[Path, bytes | str]) -> None:
    """Writes several files atomically, and replaces none until all have been written.

    As with a plain write, a link is followed and an existing file keeps its permissions.
    """
    with contextlib.ExitStack() as stack:
        drafts = [stack.enter_context(_draft(*item)) for item in contents.items()]
        for draft, target in drafts:
            draft.replace(target)


@contextlib.contextmanager
def _draft(path: Path, content: bytes | str) -> Iterator[tuple[Path, Path]]:
    """Writes the content beside the file that it is to replace, and yields the two."""
    path.parent.mkdir(parents=True, exist_ok=True)
    target = Path(os.path.realpath(path))
    if os.path.lexists(target) and not target.is_file():
        raise FileExistsError(errno.EEXIST, "Not a regular file", str(path))
    draft = target.with_name(f".{uuid.uuid4().hex}")
    try:
        try:
            with draft.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None
        if target.exists():
            shutil.copymode(target, draft)
        yield draft, target
    finally:
        draft.unlink(missing_ok=True)
