"""The per-user cache folder, and files in it that are either whole or absent."""

from __future__ import annotations

import hashlib
import logging
import os
import sys
import uuid
from pathlib import Path

#: Starts every entry. An entry of another version is ignored and built again.
_MAGIC = b"ssblast_gemm cache 1\n"

_log = logging.getLogger("ssblast_gemm")


def cache_folder() -> Path:
    """``SSBLAST_GEMM_CACHE``, or the platform's usual place. It may not exist yet."""
    if chosen := os.environ.get("SSBLAST_GEMM_CACHE"):
        return Path(chosen)
    variable, default = {
        "win32": ("LOCALAPPDATA", "~/AppData/Local"),
        "darwin": ("XDG_CACHE_HOME", "~/Library/Caches"),
    }.get(sys.platform, ("XDG_CACHE_HOME", "~/.cache"))
    return Path(os.environ.get(variable) or os.path.expanduser(default)) / "ssblast_gemm"


def write_atomically(path: Path, content: bytes | str) -> None:
    """Readers see the old file or the new one. Makes the folder; raises OSError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _seal(content: bytes) -> bytes:
    return _MAGIC + hashlib.sha256(content).digest()


def read_entry(name: str) -> bytes | None:
    """The entry's content; None if it is absent, unreadable or damaged."""
    try:
        stored = (cache_folder() / name).read_bytes()
    except OSError:
        return None
    content = stored[len(_seal(b"")) :]
    return content if stored.startswith(_seal(content)) else None


def write_entry(name: str, content: bytes) -> None:
    """An entry only saves time, so a folder that cannot be written is reported and done without."""
    try:
        write_atomically(cache_folder() / name, _seal(content) + content)
    except OSError as error:
        _log.warning("ssblast_gemm: cannot cache %s (%s); set SSBLAST_GEMM_CACHE", name, error)
