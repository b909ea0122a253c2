"""MATLAB's .mat: versions 4 to 7 through SciPy, and 7.3, which is HDF5, through h5py."""

import io
import multiprocessing
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from typing import IO, Any

import numpy as np
import scipy.io.matlab
import scipy.sparse

from ssblast_gemm.cli.files.npy import dense_itemsize, densify
from ssblast_gemm.cli.files.request import FileError, Request, check_fits
from ssblast_gemm.cli.files.variables import choose_variable

_NUMERIC_CLASSES = {"double", "single", "logical", "sparse"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_HDF5_MAJOR_VERSION = 2

# SciPy and h5py have no one exception for a malformed file.
_MALFORMED = (
    scipy.io.matlab.MatReadError,
    ArithmeticError,
    AttributeError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    UnboundLocalError,
    UserWarning,
    ValueError,
)


def is_matlab(start: bytes, suffixes: set[str]) -> bool:
    """Version 4 has no signature, and `save -ascii` writes text under the same suffix."""
    if start.startswith((b"MATLAB 5.0", b"MATLAB 7.3")):
        return True
    return ".mat" in suffixes and 0 in start[:4]


def read_matlab(stream: IO[bytes], variable: str | None, request: Request) -> np.ndarray:
    try:
        with warnings.catch_warnings():
            # SciPy only warns of data that it may have misread.
            warnings.simplefilter("error", UserWarning)
            if scipy.io.matlab.matfile_version(stream)[0] == _HDF5_MAJOR_VERSION:
                return _read_hdf5(stream, variable, request)
            return _read_classic(stream, variable, request)
    except FileError:
        raise
    except _MALFORMED as error:
        raise FileError(f"the MATLAB file is truncated or damaged ({error})") from error


def _read_classic(stream: IO[bytes], variable: str | None, request: Request) -> np.ndarray:
    shapes: dict[str, tuple[int, ...]] = {}
    fields: dict[str, Any] = {}
    for name, shape, matlab_class in scipy.io.matlab.whosmat(stream):
        if matlab_class in _NUMERIC_CLASSES:
            shapes[name] = shape
        elif matlab_class == "struct" and shape == (1, 1):
            fields.update(_numeric_fields(name, _load(stream, name)))
    name = choose_variable([*shapes, *fields], variable, request)
    if name in shapes:
        check_fits(shapes[name], 8)
    value = _load(stream, name) if name in shapes else fields[name]
    return densify(value) if scipy.sparse.issparse(value) else value


def _load(stream: IO[bytes], name: str) -> Any:
    """In a child process, since one wrong type code makes SciPy's reader crash the interpreter."""
    stream.seek(0)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, warnings.simplefilter, ("error", UserWarning)) as child:
        content = io.BytesIO(stream.read())
        try:
            return child.submit(scipy.io.loadmat, content, variable_names=[name]).result()[name]
        except BrokenProcessPool as error:
            raise FileError(f"the MATLAB file is damaged: reading {name} crashed SciPy") from error


def _numeric_fields(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The arrays inside a struct, such as SuiteSparse's Problem.A."""
    if value.dtype.kind in "biufc":
        yield name, value
    elif value.dtype.names and value.size == 1:
        for field in value.dtype.names:
            yield from _numeric_fields(f"{name}.{field}", value[field].item())


def _read_hdf5(stream: IO[bytes], variable: str | None, request: Request) -> np.ndarray:
    try:
        import h5py
    except ImportError as error:
        raise FileError("MATLAB 7.3 files need h5py: pip install h5py, or save with -v7") from error
    with h5py.File(stream, "r") as file:
        nodes = dict(_numeric_nodes(file, ""))
        node = nodes[choose_variable(nodes, variable, request)]
        if "MATLAB_empty" in node.attrs:  # its data are then its dimensions
            return np.empty((0, 0))
        if "MATLAB_sparse" not in node.attrs:
            return _values(node).T
        starts = _values(node["jc"])
        shape = int(node.attrs["MATLAB_sparse"]), len(starts) - 1
        if "data" not in node:
            return densify(scipy.sparse.csc_array(shape))
        parts = _values(node["data"]), _values(node["ir"]), starts
        return densify(scipy.sparse.csc_array(parts, shape=shape))


def _numeric_nodes(group: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name in group:
        node = group[name]
        matlab_class = np.asarray(node.attrs.get("MATLAB_class", "")).astype(str).item()
        if matlab_class in _NUMERIC_CLASSES:
            yield prefix + name, node
        elif matlab_class == "struct" and isinstance(node, Mapping):
            yield from _numeric_nodes(node, f"{prefix}{name}.")


def _values(dataset: Any) -> np.ndarray:
    if dataset.dtype.names == ("real", "imag"):
        check_fits(dataset.shape, 16)
        return dataset.astype([("real", float), ("imag", float)])[...].view(complex)
    check_fits(dataset.shape, dense_itemsize(dataset.dtype))
    return dataset[...]
