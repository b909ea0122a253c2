"""Reads NumPy's .npy and .npz, and SciPy's sparse .npz. Nothing is unpickled."""

import tokenize
import zipfile
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import scipy.sparse

from ssblast_gemm.cli.files.request import FileError, Request, check_fits, dense_itemsize
from ssblast_gemm.cli.files.sparse import densify
from ssblast_gemm.cli.files.variables import Variables

_SPARSE_MEMBERS = {"format", "shape", "data"}


def read_npy(stream: IO[bytes], mapped: Path | None = None) -> np.ndarray:
    """Reads an array, or maps it from the path `mapped`, so that only the rows in use are read."""
    dtype = _checked_dtype(stream, is_loaded=not mapped)
    if dtype.hasobject:
        raise FileError("the array holds pickled Python objects, which are never loaded")
    if dtype.kind not in "biufc":
        raise FileError(f"the array holds {dtype}, not numbers")
    stream.seek(0)
    try:
        array = np.load(mapped or stream, mmap_mode="r" if mapped else None)
    except ValueError as error:
        raise FileError("the file is truncated: it holds less than its header says") from error
    if mapped:
        stream.seek(array.offset + array.nbytes)
    # Reading to the end also makes a compressed stream verify its checksum.
    if stream.read(1):
        raise FileError("the file holds more than the one array that its header describes")
    return array


def npz_variables(stream: IO[bytes]) -> Variables:
    """Lists an archive's arrays, and the sparse matrix that they may make up."""
    try:
        archive = zipfile.ZipFile(stream)
    except NotImplementedError as error:
        raise FileError(f"cannot open the archive: {error}") from error
    names = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
    if not names:
        cure = "save a spreadsheet as CSV, and a tensor with numpy.save"
        raise FileError(f"this zip archive holds no .npy arrays; {cure}")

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
        except (ValueError, TypeError, KeyError, AttributeError, NotImplementedError) as error:
            raise FileError(f"the sparse matrix is damaged ({error})") from error

    members: Variables = {name: partial(read_member, name) for name in names}
    return members | {"": read_sparse} if _SPARSE_MEMBERS.issubset(names) else members


def _checked_dtype(stream: IO[bytes], is_loaded: bool = True) -> np.dtype:
    """Reads a .npy header, and refuses an array that would not fit in memory if it is loaded."""
    try:
        if np.lib.format.read_magic(stream) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise FileError("the .npy header is truncated or damaged") from error
    check_fits(shape, dense_itemsize(dtype) if is_loaded else 0)
    return dtype
