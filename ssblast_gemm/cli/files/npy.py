"""NumPy's .npy and .npz, and SciPy's sparse .npz. Nothing is unpickled."""

import tokenize
import zipfile
from typing import IO

import numpy as np
import scipy.sparse

from ssblast_gemm.cli.files.request import FileError, Request, check_fits
from ssblast_gemm.cli.files.variables import choose_variable

_SPARSE_MEMBERS = {"format", "shape", "data"}


def read_npy(stream: IO[bytes]) -> np.ndarray:
    dtype = _checked_dtype(stream)
    if dtype.hasobject:
        raise FileError("the array holds pickled Python objects, which are never loaded")
    if not _is_numeric(dtype):
        raise FileError(f"the array holds {dtype}, not numbers")
    stream.seek(0)
    try:
        array = np.lib.format.read_array(stream, allow_pickle=False)
    except ValueError as error:
        raise FileError("the file is truncated: it holds less than its header says") from error
    # Reading to the end also makes a compressed stream verify its checksum.
    if stream.read(1):
        raise FileError("the file holds more than the one array that its header describes")
    return array


def read_npz(stream: IO[bytes], variable: str | None, request: Request) -> np.ndarray:
    try:
        with zipfile.ZipFile(stream) as archive:
            names = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
            if not names:
                raise FileError(
                    "this zip archive holds no .npy arrays; save a spreadsheet as CSV, "
                    "and a tensor with numpy.save"
                )
            if variable is None and _SPARSE_MEMBERS.issubset(names):
                for name in names:
                    with archive.open(f"{name}.npy") as member:
                        _checked_dtype(member)
                return _read_sparse(stream)
            with archive.open(f"{choose_variable(names, variable, request)}.npy") as member:
                return read_npy(member)
    except RuntimeError as error:  # zipfile's word for encryption and unknown compression
        raise FileError(f"cannot open the archive: {error}") from error


def densify(matrix: scipy.sparse.sparray) -> np.ndarray:
    check_fits(matrix.shape, dense_itemsize(matrix.dtype))
    # toarray() trusts the indices, and would write out of bounds with damaged ones.
    if hasattr(matrix, "check_format"):
        matrix.check_format(full_check=True)
    return matrix.toarray()


def dense_itemsize(dtype: np.dtype) -> int:
    """Bytes an entry takes once it is float64 or complex128."""
    return max(dtype.itemsize, 16 if dtype.kind == "c" else 8)


def _is_numeric(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc"


def _checked_dtype(stream: IO[bytes]) -> np.dtype:
    """Read a .npy header, and refuse the array if it would not fit in memory."""
    try:
        if np.lib.format.read_magic(stream) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise FileError("the .npy header is truncated or damaged") from error
    check_fits(shape, dense_itemsize(dtype) if _is_numeric(dtype) else dtype.itemsize)
    return dtype


def _read_sparse(stream: IO[bytes]) -> np.ndarray:
    stream.seek(0)
    try:
        return densify(scipy.sparse.load_npz(stream))
    except FileError:
        raise
    except (ValueError, TypeError, KeyError) as error:
        raise FileError(f"the sparse matrix is damaged ({error})") from error
