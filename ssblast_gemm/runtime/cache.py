"""Keeps entries, such as cubins, in the per-user cache folder. Each is whole or absent."""

from __future__ import annotations

import hashlib
import logging
import os
import sys
from pathlib import Path

from ssblast_gemm.runtime.files import write_atomically

#: Starts every entry. An entry of another version is ignored and built again.
_MAGIC = b"ssblast_gemm cache 1\n"

_log = logging.getLogger("ssblast_gemm")


def cache_folder() -> Path:
    """Returns ``SSBLAST_GEMM_CACHE``, or the platform's usual place. It may not exist yet."""
    if chosen := os.environ.get("SSBLAST_GEMM_CACHE"):
        return Path(chosen)
    variable, default = {
        "win32": ("LOCALAPPDATA", "~/AppData/Local"),
        "darwin": ("XDG_CACHE_HOME", "~/Library/Caches"),
    }.get(sys.platform, ("XDG_CACHE_HOME", "~/.cache"))
    return Path(os.environ.get(variable) or os.path.expanduser(default)) / "ssblast_gemm"


def digest_of(*inputs: object) -> str:
    """Hashes all that an entry depends on, for its name."""
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:24]


def _seal(content: bytes) -> bytes:
    return _MAGIC + hashlib.sha256(content).digest()


def read_entry(name: str) -> bytes | None:
    """Reads an entry; returns None if it is absent, unreadable or damaged."""
    try:
        stored = (cache_folder() / name).read_bytes()
    except OSError:
        return None
    content = stored[len(_seal(b"")) :]
    return content if stored.startswith(_seal(content)) else None


def write_entry(name: str, content: bytes) -> None:
    """Writes an entry. It only saves time, so a failure is reported and done without."""
    try:
        write_atomically(cache_folder() / name, _seal(content) + content)
    except OSError as error:
        _log.warning("ssblast_gemm: cannot cache %s (%s); set SSBLAST_GEMM_CACHE", name, error)
