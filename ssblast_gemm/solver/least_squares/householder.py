"""The last rung, which alone decides the rank: the library's QR, and the SVD of its triangle."""

import math

import numpy as np
import torch

from ssblast_gemm.runtime.memory import MemoryGuard
from ssblast_gemm.solver.least_squares.condition import condition
from ssblast_gemm.solver.least_squares.gram import Triangle
from ssblast_gemm.solver.least_squares.tall import TallMatrix, sent
from ssblast_gemm.solver.status import LIMITS

#: Between these orders, cuSOLVER's eigenvalues at twice the order are quicker than its SVD.
_ORDERS_BY_EIGENVALUES = range(128, 8193)
#: MKL's complex reflectors are NaN for a subnormal column, so QR works on a multiple of Â.
_LIFT = 2.0**200


def _driver(square: torch.Tensor) -> str | None:
    """Avoids torch's default on a GPU, Jacobi's method, which stops short of LAPACK's accuracy."""
    return "gesvd" if square.is_cuda else None


def _takes_eigenvalues(square: torch.Tensor) -> bool:
    return square.is_cuda and len(square) in _ORDERS_BY_EIGENVALUES


def _augmented(square: torch.Tensor) -> torch.Tensor:
    """Returns the lower triangle of [0 Mᴴ; M 0], whose eigenvalues are M's singular values, ±."""
    return torch.nn.functional.pad(square, (0, len(square), len(square), 0))


def singular_values(square: torch.Tensor) -> torch.Tensor:
    if not _takes_eigenvalues(square):
        return torch.linalg.svdvals(square, driver=_driver(square))
    values = torch.linalg.eigvalsh(_augmented(square))
    return (values.flip(0) - values)[: len(square)] / 2


def svd_by_eigenvalues(square: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns U, σ and Vᴴ. The vectors of a σ at the level of rounding mean nothing."""
    n = len(square)
    values, vectors = torch.linalg.eigh(_augmented(square))
    vectors = vectors[:, n:].flip(1) * math.sqrt(2)
    return vectors[n:], (values.flip(0) - values)[:n] / 2, vectors[:n].mH


class Householder(Triangle):
    """The library's QR of Â, and the SVD of R if the rank is not full."""

    def __init__(self, matrix: TallMatrix, rcond: float, ignores_units: bool) -> None:
        """With ``ignores_units``, the rank is full if it is so for A's columns at equal norms."""
        self._matrix, n, where = matrix, matrix.n, matrix.entries.device
        with MemoryGuard("QR's copy of A", matrix.m * n * matrix.dtype.itemsize, where):
            packed = torch.empty((n, matrix.m), dtype=matrix.dtype, device=where).T
        self._factor(packed)
        self.rank = n
        #: U, σ and V of R without the values that count as zero; None if R itself is solved with.
        self.svd: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None = None
        #: All of the singular values of Â · diag(units), if they have been needed.
        self.values: torch.Tensor | None = None
        # The default cutoff is the noise itself, and no SVD resolves one that is under a roundoff.
        noise = matrix.noise if rcond >= 2.0**-53 and not ignores_units else 0
        if not self._is_surely_full(max(rcond, noise), ignores_units):
            self._truncate(rcond, noise)

    def _fill(self, packed: torch.Tensor) -> torch.Tensor:
        for rows, slab in self._matrix.strips(self._matrix.slab_rows):
            packed[rows] = slab * self._matrix.scales
        return packed

    def _factor(self, packed: torch.Tensor) -> None:
        """Factors Â with its heaviest rows as the pivots, or they would swamp the light ones."""
        n, sizes = packed.shape[1], torch.linalg.vector_norm(self._fill(packed), torch.inf, dim=1)
        heaviest, top = sizes.topk(n).indices, torch.arange(n, device=packed.device)
        self._targets = torch.cat([top, heaviest[heaviest >= n]])
        self._sources = torch.cat([heaviest, top[~torch.isin(top, heaviest)]])
        packed[self._targets] = packed[self._sources]
        self._reflectors = torch.geqrf(packed.mul_(_LIFT), out=(packed, packed.new_empty(0)))
        super().__init__(packed[:n].triu().mul_(1 / _LIFT).to(self._matrix.device))

    def _with_even_rows(self) -> Triangle:
        """Factors a wide A's transpose again, with its rows at equal norms."""
        packed = self._fill(torch.empty_like(self._reflectors[0]))
        packed.mul_(sent(self._matrix.units, packed.device))
        for order in (torch.inf, 2):
            norms = torch.linalg.vector_norm(packed, order, dim=1, keepdim=True)
            packed.div_(norms.clamp_(min=LIMITS.smallest_x))
        return Triangle(torch.linalg.qr(packed, mode="r").R.to(self._matrix.device))

    def _is_surely_full(self, rcond: float, ignores_units: bool) -> bool:
        """Tells whether the rank is full. If not, the SVD in the caller's units decides."""
        matrix = self._matrix
        if ignores_units and not matrix.is_transposed:
            return bool(matrix.norms.all()) and self._is_full(self, 1 / matrix.norms, rcond)
        if condition(matrix, self, matrix.units) * rcond * LIMITS.rank_margin < 1:
            return True
        return ignores_units and self._is_full(self._with_even_rows(), np.ones(matrix.n), rcond)

    def _is_full(self, of: Triangle, units: np.ndarray, rcond: float) -> bool:
        """Tells whether a triangle has full rank in those units, by an SVD if no estimate can."""
        ratio = condition(self._matrix, of, units) * rcond
        if ratio * LIMITS.rank_margin < 1:
            return True
        if not ratio < 1:
            return False
        values = singular_values(of.upper * sent(units, self._matrix.device))
        return bool(values[-1] > rcond * values[0])

    def _truncate(self, rcond: float, noise: float) -> None:
        upper = self.upper * sent(self._matrix.units, self._matrix.device)
        # Eigenvalues blur the zeros by a few roundoffs, which must stay under the cutoff.
        if _takes_eigenvalues(upper) and rcond >= len(upper) * 2.0**-52:
            left, values, right = svd_by_eigenvalues(upper)
        else:
            left, values, right = torch.linalg.svd(upper, driver=_driver(upper))
        blurred = values > min(rcond, LIMITS.least_squares_error) * values[0]
        if (blurred & (values < noise * values[0])).any():
            inner, values, turn = torch.linalg.svd(self._along(right.mH), driver=_driver(upper))
            left, right = left @ inner, turn @ right
        # Rounding would give an empty column a value, which a cutoff of one roundoff may keep.
        values[np.count_nonzero(self._matrix.norms) :] = 0
        self.rank = rank = int((values > rcond * values[0]).sum())
        self.values = values
        if rank < len(upper) or not self.upper.diagonal().all():
            self.svd = left[:, :rank], values[:rank], right[:rank].mH
            self._matrix.scale_evenly()

    def _along(self, vectors: torch.Tensor) -> torch.Tensor:
        """Returns the triangle of A times R's right singular vectors, which is nearly diagonal.

        QR's errors are in proportion to each column, so this time they spare the small values.
        """
        matrix, upper = self._matrix, vectors[:0]
        vectors = vectors * (sent(matrix.units, matrix.device) * matrix.scales)[:, None]
        for _, slab in matrix.strips(max(matrix.slab_rows, 4 * matrix.n)):
            upper = torch.linalg.qr(torch.cat([upper, slab @ vectors]), mode="r").R
        return torch.where(upper.diagonal().real[:, None] < 0, -upper, upper)

    def solve(self, vectors: torch.Tensor, transposed: bool) -> torch.Tensor:
        if self.svd is None:
            return super().solve(vectors, transposed)
        _, values, right = self.svd
        return (vectors @ right.conj() / values / values) @ right.T

    def solution(self, b: torch.Tensor, is_adjoint: bool) -> torch.Tensor:
        """Returns the shortest x that minimises ‖b − Âx‖, or ‖b − Âᴴx‖."""
        packed, weights = self._reflectors
        n = len(self.upper)
        if is_adjoint:
            x = packed.new_zeros((len(packed), len(b)))
            x[:n] = self._solve_square(b.T, True)
            x = torch.ormqr(packed, weights, x)
            x[self._sources] = x[self._targets]
            return x.T.to(b.device)
        c = b.T.to(packed.device, copy=True)
        c[self._targets] = c[self._sources]
        c = torch.ormqr(packed, weights, c, transpose=True)[:n]
        return self._solve_square(c.to(b.device), False).T

    def _solve_square(self, c: torch.Tensor, is_adjoint: bool) -> torch.Tensor:
        if self.svd is None:
            upper = self.upper.mH if is_adjoint else self.upper
            return torch.linalg.solve_triangular(upper, c, upper=not is_adjoint)
        first, values, second = self.svd[::-1] if is_adjoint else self.svd
        return second @ (first.mH @ c / values[:, None])
