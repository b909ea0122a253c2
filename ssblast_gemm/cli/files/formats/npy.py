"""Reads NumPy's .npy and .npz, and SciPy's sparse .npz. Nothing is unpickled."""

import io
import math
import tokenize
import zipfile
from functools import partial
from typing import IO, cast

import numpy as np
import scipy.sparse

from ssblast_gemm.cli.files.request import FileError, Request, check_fits, dense_itemsize
from ssblast_gemm.cli.files.sparse import densify
from ssblast_gemm.cli.files.variables import Variables

_SPARSE_MEMBERS = {"format", "shape", "data"}
_TRUNCATED = "the file is truncated: it holds less than its header says"
_OVERLONG = "the file holds more than the one array that its header describes"


def read_npy(stream: IO[bytes]) -> np.ndarray:
    _check_numbers(_checked_dtype(stream))
    stream.seek(0)
    try:
        array = np.lib.format.read_array(stream, allow_pickle=False)
    except ValueError as error:
        raise FileError(_TRUNCATED) from error
    # Reading to the end also makes a compressed stream verify its checksum.
    if stream.read(1):
        raise FileError(_OVERLONG)
    return array


def map_npy(stream: IO[bytes]) -> np.ndarray:
    """Maps an uncompressed file, so that only the parts that are used are read."""
    shape, is_fortran, dtype = _header(stream)
    _check_numbers(dtype)
    check_fits(shape, 0)
    start, size = stream.tell(), math.prod(shape) * dtype.itemsize
    if spare := stream.seek(0, io.SEEK_END) - start - size:
        raise FileError(_OVERLONG if spare > 0 else _TRUNCATED)
    if not size:
        return np.empty(shape, dtype)
    return np.memmap(
        cast(io.BufferedReader, stream), dtype, "r", start, shape, "F" if is_fortran else "C"
    )


def _check_numbers(dtype: np.dtype) -> None:
    if dtype.hasobject:
        raise FileError("the array holds pickled Python objects, which are never loaded")
    if dtype.kind not in "biufc":
        raise FileError(f"the array holds {dtype}, not numbers")


def npz_variables(stream: IO[bytes]) -> Variables:
    """Lists an archive's arrays, and the sparse matrix that they may make up."""
    try:
        archive = zipfile.ZipFile(stream)
    except NotImplementedError as error:
        raise FileError(f"cannot open the archive: {error}") from error
    names = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
    if not names:
        raise FileError(
            "this zip archive holds no .npy arrays; save a spreadsheet as CSV, "
            "and a tensor with numpy.save"
        )

    def open_member(name: str) -> IO[bytes]:
        try:
            return archive.open(f"{name}.npy")
        except RuntimeError as error:  # zipfile's word for encryption and unknown compression
            raise FileError(f"cannot open the archive: {error}") from error

    def read_member(name: str, _: Request) -> np.ndarray:
        with open_member(name) as member:
            return read_npy(member)

    def read_sparse(_: Request) -> np.ndarray:
        for name in names:
            with open_member(name) as member:
                _checked_dtype(member)
        stream.seek(0)
        try:
            return densify(scipy.sparse.load_npz(stream))
        except FileError:
            raise
        except (ValueError, TypeError, KeyError) as error:
            raise FileError(f"the sparse matrix is damaged ({error})") from error

    members: Variables = {name: partial(read_member, name) for name in names}
    return members | {"": read_sparse} if _SPARSE_MEMBERS.issubset(names) else members


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Returns the shape, whether the order is Fortran's, and the type."""
    try:
        if np.lib.format.read_magic(stream) == (1, 0):
            return np.lib.format.read_array_header_1_0(stream)
        return np.lib.format.read_array_header_2_0(stream)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise FileError("the .npy header is truncated or damaged") from error


def _checked_dtype(stream: IO[bytes]) -> np.dtype:
    """Reads a .npy header, and refuses the array if it would not fit in memory."""
    shape, _, dtype = _header(stream)
    check_fits(shape, dense_itemsize(dtype))
    return dtype
