"""Makes sparse matrices dense."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse

from ssblast_gemm.cli.files.request import FileError, Request, check_fits, dense_itemsize
from ssblast_gemm.cli.files.text import Line

MIRRORS = {"symmetric": np.positive, "skew-symmetric": np.negative, "hermitian": np.conjugate}
# A product such as Z @ Z.conj().T leaves rounding on the diagonal, perhaps that of float32.
_DIAGONAL_ROUNDING = 1e-6


def densify(matrix: scipy.sparse.sparray) -> np.ndarray:
    """Expands one of SciPy's sparse matrices."""
    check_fits(matrix.shape, dense_itemsize(matrix.dtype))
    # toarray() trusts the indices, and would write out of bounds with damaged ones.
    if hasattr(matrix, "check_format"):
        matrix.check_format(full_check=True)
    # Entries that repeat a position are summed, which would overflow a small type.
    return matrix.astype(np.result_type(matrix.dtype, np.float64)).toarray()


def assemble(
    shape: tuple[int, int],
    positions: np.ndarray,
    values: np.ndarray | None,
    request: Request,
    lines: Sequence[Line] = (),
    symmetry: str = "general",
) -> np.ndarray:
    """Sums `values`, or else ones, at their (row, column), counted from 1. Each has its line."""

    def place(entry: int) -> str:
        return f"line {lines[entry].number}" if lines else f"entry {entry + 1}"

    if values is None:
        values = np.ones(len(positions))
        request.notes.append("the file holds only a pattern, so each entry is taken as 1")
    check_fits(shape, values.itemsize)
    request.check_shape(shape)
    if symmetry != "general" and shape[0] != shape[1]:
        raise FileError(f"a {symmetry} matrix must be square, not {shape[0]} by {shape[1]}")
    valid = (positions >= 1) & (positions <= shape) & (positions == np.floor(positions))
    if not valid.all():
        entry = int(np.argmin(valid.all(axis=1)))
        raise FileError(
            f"{place(entry)}: ({positions[entry, 0]:.15g}, {positions[entry, 1]:.15g}) is no "
            f"position in a {shape[0]} by {shape[1]} matrix; indices start at 1"
        )
    i, j = positions.astype(np.int64).T - 1
    keys = i * shape[1] + j
    if repeats := len(keys) - len(np.unique(keys)):
        request.notes.append(f"summed {repeats:,} entries that repeat a position")
    if symmetry != "general":
        off, mirrored = i != j, MIRRORS[symmetry](values)
        limit = _DIAGONAL_ROUNDING * np.abs(values).max(initial=0)
        with np.errstate(invalid="ignore", over="ignore"):  # the caller reports Inf and NaN
            faults = {
                "its mirror image is listed too": off & np.isin(j * shape[1] + i, keys),
                "this diagonal entry is impossible": ~off & (np.abs(mirrored - values) > limit),
            }
        for fault, found in faults.items():
            if found.any():
                where = place(int(np.argmax(found)))
                raise FileError(f"{where}: the header says {symmetry}, but {fault}")
        i, j, values = np.r_[i, j[off]], np.r_[j, i[off]], np.r_[values, mirrored[off]]
    return scipy.sparse.coo_array((values, (i, j)), shape).toarray()
