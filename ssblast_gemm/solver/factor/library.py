"""The factors that LAPACK and cuSOLVER supply."""

import functools

import torch

from ssblast_gemm.runtime.arrays import wide_dtype
from ssblast_gemm.solver.factor.factors import Factors, InvertLu, signed, swapped
from ssblast_gemm.solver.matrix.matrix import Matrix
from ssblast_gemm.solver.matrix.scaled import slices
from ssblast_gemm.solver.status import LIMITS, Breakdown, Cause, Code

_WIDENED_ROWS = 1024


def substitute(triangle: torch.Tensor, b: torch.Tensor, upper: bool, unit: bool) -> torch.Tensor:
    """Solves with a triangle in b's type, widening it a block of rows at a time if need be."""
    n, x = len(triangle), torch.empty_like(b)
    blocks = slices(n, n if triangle.dtype == b.dtype else _WIDENED_ROWS)
    for own in reversed(blocks) if upper else blocks:
        known = slice(own.stop, n) if upper else slice(own.start)
        rest = b[own] - triangle[own, known].to(b.dtype) @ x[known]
        corner = triangle[own, own].to(b.dtype)
        x[own] = torch.linalg.solve_triangular(corner, rest, upper=upper, unitriangular=unit)
    return x


def _solving_dtype(factors: torch.Tensor) -> torch.dtype:
    """Chooses float64 on a GPU, where torch's float32 solves would obey its TF32 switch."""
    return wide_dtype(factors) if factors.is_cuda else factors.dtype


class _AdjointSolver(Factors):
    """A library's factors, which are checked when they are made.

    The libraries solve with the conjugate transpose, from which the plain one follows.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        """``dtype`` is the type that they are solved in."""
        self._dtype, self.real_bytes = dtype, dtype.to_real().itemsize

    def _solve(self, columns: torch.Tensor, adjoint: bool) -> torch.Tensor:
        raise NotImplementedError

    def solve(self, vectors: torch.Tensor, transposed: bool) -> torch.Tensor:
        columns = vectors.T.to(self._dtype)
        if transposed:
            solution = self._solve(columns.conj_physical(), True).conj_physical()
        else:
            solution = self._solve(columns, False)
        return solution.T.to(vectors.dtype).contiguous()


def _info_like(matrix: torch.Tensor) -> torch.Tensor:
    return torch.empty((), dtype=torch.int32, device=matrix.device)


def _is_float64(matrix: torch.Tensor) -> bool:
    return matrix.dtype == wide_dtype(matrix)


class LibraryLu(_AdjointSolver):
    """Factors a column-major matrix in place. Only in float64 may it call the matrix singular."""

    def __init__(self, matrix: torch.Tensor, largest: float) -> None:
        super().__init__(_solving_dtype(matrix))
        self.lu = matrix
        self.swaps = torch.empty(len(matrix), dtype=torch.int32, device=matrix.device)
        info = torch.linalg.lu_factor_ex(matrix, out=(matrix, self.swaps, _info_like(matrix)))[2]
        zero, top = torch.stack([info, matrix.diagonal().abs().amax()]).tolist()
        if zero:
            code = Code.SINGULAR if _is_float64(matrix) else Cause.ZERO_PIVOT
            raise Breakdown(code, int(zero), len(matrix))
        if not top <= LIMITS.growth * largest:
            raise Breakdown(Cause.GROWTH, top / largest)

    def _solve(self, columns: torch.Tensor, adjoint: bool) -> torch.Tensor:
        if self.lu.dtype == columns.dtype:
            return torch.linalg.lu_solve(self.lu, self.swaps, columns, adjoint=adjoint)
        if adjoint:
            half = substitute(self.lu.mH, columns, upper=False, unit=False)
            return substitute(self.lu.mH, half, upper=True, unit=True)[self._order.argsort()]
        half = substitute(self.lu, columns[self._order], upper=False, unit=True)
        return substitute(self.lu, half, upper=True, unit=False)

    def diagonal(self) -> torch.Tensor:
        in_place = torch.arange(1, len(self.lu) + 1, device=self.lu.device)
        return signed(self.lu.diagonal(), int((self.swaps != in_place).sum()))

    def inverse(self, matrix: Matrix, invert: InvertLu) -> torch.Tensor:
        return invert(self.lu, self._order)

    @functools.cached_property
    def _order(self) -> torch.Tensor:
        order = swapped(range(len(self.lu)), self.swaps)
        return torch.tensor(order, device=self.lu.device)


class LibraryCholesky(_AdjointSolver):
    """Factors a column-major matrix in place. Only in float64 may it call the matrix indefinite."""

    def __init__(self, matrix: torch.Tensor, is_factored: bool = False) -> None:
        super().__init__(_solving_dtype(matrix))
        self._lower = matrix
        if is_factored:
            return
        order = int(torch.linalg.cholesky_ex(matrix, out=(matrix, _info_like(matrix)))[1])
        if order:
            code = Code.NOT_DEFINITE if _is_float64(matrix) else Cause.PIVOT_NOT_POSITIVE
            raise Breakdown(code, order)

    def _solve(self, columns: torch.Tensor, adjoint: bool) -> torch.Tensor:
        half = substitute(self._lower, columns, upper=False, unit=False)
        return substitute(self._lower.mH, half, upper=True, unit=False)

    def diagonal(self) -> torch.Tensor:
        return signed(self._lower.diagonal(), 0).square_()

    def root(self, n: int) -> torch.Tensor:
        return self._lower.mH


class LibraryQr(_AdjointSolver):
    """Factors by QR: the last resort, which no pivot growth can hurt."""

    def __init__(self, matrix: torch.Tensor) -> None:
        super().__init__(matrix.dtype)
        self._packed, self._weights = torch.geqrf(matrix, out=(matrix, matrix.new_empty(0)))

    def _solve(self, columns: torch.Tensor, adjoint: bool) -> torch.Tensor:
        if adjoint:
            half = torch.linalg.solve_triangular(self._packed.mH, columns, upper=False)
            return torch.ormqr(self._packed, self._weights, half)
        half = torch.ormqr(self._packed, self._weights, columns, transpose=True)
        return torch.linalg.solve_triangular(self._packed, half, upper=True)

    def diagonal(self) -> torch.Tensor:
        of_reflectors = torch.where(self._weights == 0, 1, -self._weights.sgn().square())
        return self._packed.diagonal() * of_reflectors
