"""Opens a file, tells its format from its content, and hands it to that format's reader."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np

from ssblast_gemm.cli.files.delimited import read_delimited
from ssblast_gemm.cli.files.matlab import is_matlab, read_matlab
from ssblast_gemm.cli.files.matrix_market import is_matrix_market, read_matrix_market
from ssblast_gemm.cli.files.npy import read_npy, read_npz
from ssblast_gemm.cli.files.request import FileError, Request
from ssblast_gemm.cli.files.text import read_lines

_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
}
_DAMAGE = (EOFError, gzip.BadGzipFile, lzma.LZMAError, zipfile.BadZipFile, zlib.error)
_PICKLE_MAGIC = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))


def read_operand(source: str, request: Request) -> np.ndarray:
    """Read A or b, as float64 or complex128, from `PATH` or `PATH:VARIABLE`."""
    path, variable = split_source(source)
    try:
        with ExitStack() as stack:
            array = _read(_open(path, stack), path, variable, request)
        request.check_shape(array.shape)
        return _as_operand(array, request)
    except FileError as error:
        raise FileError(f"{path}: {error}") from error
    except _DAMAGE as error:
        raise FileError(f"{path}: the file is truncated or damaged ({error})") from error
    except OSError as error:
        raise FileError(f"{path}: {error.strerror or error}") from error


def split_source(source: str) -> tuple[Path, str | None]:
    path, _, variable = source.rpartition(":")
    if path and not Path(source).exists() and Path(path).is_file():
        return Path(path), variable
    return Path(source), None


def _open(path: Path, stack: ExitStack) -> IO[bytes]:
    stream: IO[bytes] = stack.enter_context(path.open("rb"))
    if not stream.seekable():
        stream = io.BytesIO(stream.read())
    start = _peek(stream)
    for magic, decompress in _DECOMPRESSORS.items():
        if start.startswith(magic):
            return stack.enter_context(decompress(stream))
    return stream


def _peek(stream: IO[bytes]) -> bytes:
    start = stream.read(128)
    stream.seek(0)
    return start


def _read(stream: IO[bytes], path: Path, variable: str | None, request: Request) -> np.ndarray:
    start = _peek(stream)
    suffixes = {suffix.lower() for suffix in path.suffixes}
    if not start:
        raise FileError("the file is empty")
    if start.startswith(b"PK\x03\x04"):
        return read_npz(stream, variable, request)
    if is_matlab(start, suffixes):
        return read_matlab(stream, variable, request)
    if variable is not None:
        raise FileError(f"':{variable}' picks an array from a .npz or .mat file; this is neither")
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return read_npy(stream)
    if start.startswith(_PICKLE_MAGIC):
        raise FileError("this is a pickle, which could run code if loaded; use numpy.save")
    lines = read_lines(stream)
    # Without its banner, a list of (row, column, value) could pass for a table of three columns.
    if is_matrix_market(lines) or ".mtx" in suffixes:
        return read_matrix_market(lines, request)
    return read_delimited(lines, request)


def _as_operand(array: np.ndarray, request: Request) -> np.ndarray:
    with np.errstate(over="ignore"):  # a long double that overflows is reported just below
        array = array.astype(np.complex128 if array.dtype.kind == "c" else np.float64, copy=False)
    for row, values in enumerate(np.atleast_2d(array)):
        if not np.isfinite(values).all():
            column = int(np.argmin(np.isfinite(values)))
            place = f"row {row + 1}, column" if array.ndim == 2 else "entry"
            kind = "NaN" if np.isnan(values[column]) else "Inf"
            raise FileError(f"{request.name} has {kind} at {place} {column + 1}")
    if request.rows is not None and array.size == request.rows:
        return array.reshape(-1)
    return array
