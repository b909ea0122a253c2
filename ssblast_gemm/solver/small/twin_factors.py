"""Scales a stack of matrices on the CPU as the kernel does, and factors it with LAPACK.

Vectors are the rows of a (members, count, n) array, and a figure is (members, count, 1), or a
scalar if there is only one. A small solve's time is the number of its calls, so the arithmetic is
NumPy's, and one matrix goes to SciPy's bare LAPACK, which saves a third of the whole solve up to
n = 100. NumPy, SciPy and torch each have their own threads, which spin in the others' way for
milliseconds, so products are taken by the library that has the factors.
"""

import functools

import numpy as np
import torch
from scipy.linalg import blas, lapack

from ssblast_gemm.solver.refine.estimates import log_inverse_norms
from ssblast_gemm.solver.status import Figure

#: NumPy's reductions pay for each line. With more lines than this, a stack goes to torch; and one
#: member's lines, up to this length, are taken together entry by entry.
_MOST_LINES, _LONGEST_BY_ENTRIES = 128, 8
_EXPONENTS = np.r_[0:1100, -1100:0].astype(np.intc)


def _scale_table(limit: int, root: int = 1) -> np.ndarray:
    """Lists by frexp's exponent the scale that brings a number below 1; NaN beyond the limit."""
    return np.ldexp(np.where(abs(_EXPONENTS) > limit, np.nan, 1.0), -_EXPONENTS // root)


#: A member that needs a larger power of two is passed on, as in survey.cuh.
LARGEST_ROW_EXPONENT, LARGEST_COLUMN_EXPONENT = 900, 400
_ROW_SCALES = _scale_table(LARGEST_ROW_EXPONENT)
_COLUMN_SCALES = _scale_table(LARGEST_COLUMN_EXPONENT)
_ROOT_SCALES = _scale_table(LARGEST_ROW_EXPONENT, root=2)


def _maxima(values: np.ndarray, axis: int) -> np.ndarray:
    length = values.shape[axis]
    if values.size > _MOST_LINES * length:
        if len(values) > 1:
            return torch.from_numpy(values).amax(axis, keepdim=True).numpy()
        if length <= _LONGEST_BY_ENTRIES:
            return functools.reduce(np.maximum, np.split(values, length, axis))
    return np.maximum.reduce(values, axis, keepdims=True)


def largest(vectors: np.ndarray) -> Figure:
    """Returns each vector's largest entry, where NaN wins."""
    if vectors.size == vectors.shape[-1]:
        return vectors.flat[vectors.argmax()]
    return _maxima(vectors, -1)


class _StackedFactors:
    """The factors of several matrices."""

    def __init__(self, matrices: np.ndarray, is_positive: bool) -> None:
        stack, self._pivots = torch.from_numpy(matrices), None
        if is_positive:
            self._factors, info = torch.linalg.cholesky_ex(stack)
        else:
            self._factors, self._pivots, info = torch.linalg.lu_factor_ex(stack)
        self.has_broken_down: Figure = info.numpy()[:, None, None] != 0
        self.entries = self._factors.numpy()

    def solve(self, vectors: np.ndarray, adjoint: bool) -> np.ndarray:
        columns = torch.from_numpy(vectors.swapaxes(1, 2))
        if self._pivots is None:
            solution = torch.cholesky_solve(columns, self._factors)
        else:
            solution = torch.linalg.lu_solve(self._factors, self._pivots, columns, adjoint=adjoint)
        return solution.numpy().swapaxes(1, 2)

    @staticmethod
    def multiply(vectors: np.ndarray, matrices: np.ndarray) -> np.ndarray:
        return torch.bmm(torch.from_numpy(vectors), torch.from_numpy(matrices)).numpy()


class _SingleFactors:
    """The factors of a stack of one matrix."""

    def __init__(self, matrices: np.ndarray, is_positive: bool) -> None:
        self._letter = "z" if matrices.dtype.kind == "c" else "d"
        self._pivots = None
        if is_positive:
            self._factors, info = getattr(lapack, self._letter + "potrf")(matrices[0])
        else:
            # OpenBLAS would give getrf its threads, which at these sizes only get in the way.
            gesv = getattr(lapack, self._letter + "gesv")
            self._factors, self._pivots, _, info = gesv(matrices[0], matrices[0, 0])
        self.has_broken_down: Figure = np.bool_(info)
        self.entries = self._factors[None]

    def solve(self, vectors: np.ndarray, adjoint: bool) -> np.ndarray:
        # Two vectors, as b and the probe are, would wake OpenBLAS's threads too.
        if vectors.shape[1] == 2:
            return np.concatenate([self.solve(vectors[:, i, None], adjoint) for i in (0, 1)], 1)
        if self._pivots is None:
            return getattr(lapack, self._letter + "potrs")(self._factors, vectors[0].T)[0].T[None]
        # The wrapper renumbers the pivots in place for a moment, and other threads may share them.
        getrs, pivots = getattr(lapack, self._letter + "getrs"), self._pivots.copy()
        return getrs(self._factors, pivots, vectors[0].T, 2 * adjoint)[0].T[None]

    @staticmethod
    def multiply(vectors: np.ndarray, matrices: np.ndarray) -> np.ndarray:
        # BLAS reads the matrix by columns, and its wrapper would copy one that is stored by rows.
        is_by_rows, is_complex = matrices.flags.c_contiguous, matrices.dtype.kind == "c"
        stored = matrices[0].T if is_by_rows else matrices[0]
        if vectors.shape[1] == 1:
            gemv = blas.zgemv if is_complex else blas.dgemv
            return gemv(1, stored, vectors[0, 0], trans=not is_by_rows)[None, None]
        gemm = blas.zgemm if is_complex else blas.dgemm
        return gemm(1, stored, vectors[0].T, trans_a=not is_by_rows).T[None]


class ScaledFactors:
    """Â = diag(rows) A diag(columns) for each member, and its LU or Cholesky factors.

    A member that is not finite, or cannot be scaled, gives solutions that are not finite.
    """

    def __init__(self, a: np.ndarray, is_positive: bool, start: np.ndarray | None = None) -> None:
        if is_positive:
            self.rows = self.columns = _ROOT_SCALES[np.frexp(a.diagonal(0, 1, 2).real)[1][:, None]]
            self.scaled = np.multiply(a, self.rows.swapaxes(1, 2), order="C")
        else:
            rows = _ROW_SCALES[np.frexp(_maxima(abs(a if start is None else a * start), 2))[1]]
            self.rows, self.scaled = rows.swapaxes(1, 2), np.multiply(a, rows, order="C")
            self.columns = _COLUMN_SCALES[np.frexp(_maxima(abs(self.scaled), 1))[1]]
        self.scaled *= self.columns

        factored, self.asymmetry, self.largest_pivot = self.scaled, 0.0, 0.0
        if is_positive:
            skew = self.scaled - self.scaled.swapaxes(1, 2).conj()
            self.asymmetry = largest(abs(skew).reshape(len(a), 1, -1))
            factored = factored - skew / 2
        self._factors = (_SingleFactors if len(a) == 1 else _StackedFactors)(factored, is_positive)
        self.has_broken_down = self._factors.has_broken_down
        #: Stands for ``vectors @ matrices``, where both are of one type.
        self.multiply = self._factors.multiply
        if not is_positive:
            self.largest_pivot = largest(abs(self._factors.entries.diagonal(0, 1, 2))[:, None])

    def oriented(self, transposed: bool) -> tuple[np.ndarray, np.ndarray]:
        """Returns the scales of the rows and of the columns, of Â or of its transpose."""
        return (self.columns, self.rows) if transposed else (self.rows, self.columns)

    def solve(self, vectors: np.ndarray, transposed: bool) -> np.ndarray:
        """Applies the inverse of Â, or its plain transpose."""
        if transposed:
            return self._factors.solve(vectors.conj(), True).conj()
        return self._factors.solve(vectors, False)

    def inverse_norm(
        self, start: np.ndarray, transposed: bool, weights: Figure = 1.0, units: Figure = 1.0
    ) -> np.ndarray:
        """Estimates ‖diag(units) Â⁻¹ diag(weights)‖∞, given Â⁻¹ diag(weights) times the probe."""

        def solve(vectors: torch.Tensor, transposed: bool) -> torch.Tensor:
            return torch.from_numpy(self.solve(vectors.numpy(), transposed))

        arrays = (torch.from_numpy(np.asarray(each)) for each in (start, weights, np.log2(units)))
        return log_inverse_norms(solve, transposed, *arrays).exp2_().numpy()[..., None]

    def lift_zero_pivots(self, size: float) -> None:
        """Replaces LU's zero pivots, so that a singular member's solutions are null vectors."""
        pivots = np.einsum("mii->mi", self._factors.entries)
        pivots[pivots == 0] = size
