"""Writes results at full precision, so that a file is either complete or left as it was."""

import gzip
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import scipy.io

from ssblast_gemm.cli.files.request import FileError

Writer = Callable[[Any, np.ndarray], None]


def format_number(value: float | complex) -> str:
    """The shortest text that reads back as the same bits."""
    if isinstance(value, complex):
        return f"{value.real}{value.imag:+}j"
    return repr(value)


def _as_columns(x: np.ndarray) -> np.ndarray:
    return x.reshape(len(x), -1)


def _write_delimited(delimiter: str, stream: IO[bytes], x: np.ndarray) -> None:
    for row in _as_columns(x):
        stream.write(f"{delimiter.join(map(format_number, row.tolist()))}\n".encode())


def _write_matrix_market(stream: IO[bytes], x: np.ndarray) -> None:
    scipy.io.mmwrite(stream, _as_columns(x), precision=17, symmetry="general")


def _write_gzipped(write: Writer, stream: IO[bytes], x: np.ndarray) -> None:
    with gzip.GzipFile(filename="", mode="wb", fileobj=stream) as compressed:
        write(compressed, x)


_TEXT_WRITERS: dict[str, Writer] = {
    ".mtx": _write_matrix_market,
    ".csv": partial(_write_delimited, ","),
    ".tsv": partial(_write_delimited, "\t"),
    ".txt": partial(_write_delimited, " "),
}
_WRITERS: dict[str, Writer] = {
    ".npy": np.save,
    ".npz": lambda stream, x: np.savez(stream, x=x),
    ".mat": lambda stream, x: scipy.io.savemat(stream, {"x": x}, oned_as="column"),
    **_TEXT_WRITERS,
    **{f"{suffix}.gz": partial(_write_gzipped, write) for suffix, write in _TEXT_WRITERS.items()},
}


def writer_for(path: Path) -> Writer:
    for suffix, write in _WRITERS.items():
        if path.name.lower().endswith(suffix):
            return write
    raise FileError(f"{path}: the name must end in one of {', '.join(_WRITERS)}")


def check_destination(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse, before any long work, a path that cannot be written or would destroy an input."""
    target = path.resolve()
    if not target.parent.is_dir():
        raise FileError(f"{path}: the folder {path.parent} does not exist")
    if not os.access(target.parent, os.W_OK):
        raise FileError(f"{path}: the folder is not writable")
    if not target.exists():
        return
    if not target.is_file():
        raise FileError(f"{path}: this exists and is not a regular file")
    if not os.access(target, os.W_OK):
        raise FileError(f"{path}: the file is read-only")
    if any(source.exists() and target.samefile(source) for source in inputs):
        raise FileError(f"{path}: this is also an input, and would be overwritten")


@contextmanager
def atomic_output(path: Path) -> Iterator[IO[bytes]]:
    """A stream whose content replaces `path`, or the file that it links to, on a clean exit."""
    target = path.resolve()
    # Not tempfile, whose files are private to their owner whatever the umask says.
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise FileError(f"{path}: {error.strerror or error}") from error
    finally:
        draft.unlink(missing_ok=True)
