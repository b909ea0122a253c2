"""The blocked factorization's operations in plain torch on the CPU, with each format's rounding.

They let every precision run anywhere, and are the oracle of the GPU's kernels.
"""

from __future__ import annotations

import numpy as np
import torch

from ssblast_gemm.solver.factorization.factors import Factors
from ssblast_gemm.solver.factorization.lu import MULTIPLIER_LIMIT, PANEL_WORDS, Job, panel_columns
from ssblast_gemm.solver.factorization.rounding import outer_scales, rounded_terms
from ssblast_gemm.solver.planning.plan import Method
from ssblast_gemm.solver.scaling.passes import parts


def _span(indices: range, times: int = 1) -> slice:
    return slice(indices.start * times, indices.stop * times)


class TwinOperations(Factors):
    """Implements ``lu.Operations``, and is then the ``Factors``."""

    real_bytes = 4

    def __init__(self, work: torch.Tensor, job: Job) -> None:
        self.work, self._precision, self._method = work, job.precision.name, job.method
        self.panel = panel_columns(work.dtype)
        self.block = 2 * self.panel
        self.order = torch.arange(len(work))
        self._is_cholesky = job.method.is_cholesky
        self._scales = outer_scales(job)
        self._reals = 1 + work.is_complex()
        assert job.precision.storage is not None
        terms, self._ring = job.precision.storage.planes, 2 * self.block * self._reals
        self._lower = parts(work).new_zeros((terms, len(work), self._ring))
        self._upper = parts(work).new_zeros((terms, len(work) * self._reals, self._ring))
        self._too_large = False

    def _in_ring(self, inner: range) -> slice:
        start = inner.start * self._reals % self._ring
        return slice(start, start + len(inner) * self._reals)

    def update(self, rows: range, columns: range, inner: range, beside_panel: bool) -> None:
        # NumPy multiplies, as a process-wide switch can lower the precision of torch's float32.
        lower = self._lower[:, _span(rows), self._in_ring(inner)].numpy()
        upper = self._upper[:, _span(columns, self._reals), self._in_ring(inner)].numpy()
        with np.errstate(all="ignore"):
            product = lower[0] @ upper[0].T
            if len(lower) == 2:
                product += lower[1] @ upper[0].T + lower[0] @ upper[1].T
        target = parts(self.work)[_span(rows), _span(columns, self._reals)]
        target.sub_(torch.from_numpy(product), alpha=1 / (self._scales[0] * self._scales[1]))

    def factor_panel(self, j: int) -> None:
        columns = self.work[j:, j : j + self.panel]
        self._factored, self._pivots, _ = torch.linalg.lu_factor_ex(columns)

    def swap_rows(self, j: int) -> None:
        moves: dict[int, int] = {}
        for row, pivot in enumerate((self._pivots + (j - 1)).tolist(), start=j):
            moves[row], moves[pivot] = moves.get(pivot, pivot), moves.get(row, row)
        targets, sources = torch.tensor([list(moves), list(moves.values())])
        for array in (self.work, self.order, *self._lower):
            array[targets] = array[sources]
        self.work[j:, j : j + self.panel] = self._factored

    def factor_diagonal(self, j: int) -> None:
        block = self.work[j : j + self.panel, j : j + self.panel]
        for k in range(self.panel - 1):
            block[k + 1 :, k] /= block[k, k]
            block[k + 1 :, k + 1 :].addr_(block[k + 1 :, k], block[k, k + 1 :], alpha=-1)
        self._watch(block.tril(-1))

    def finish_border(self, j: int) -> None:
        own = range(j, j + self.panel)
        if own.stop == len(self.work):
            return
        corner = self.work[_span(own), _span(own)]
        lower, upper = self.work[own.stop :, _span(own)], self.work[_span(own), own.stop :]
        if self._method is not Method.PIVOTED:
            lower.copy_(torch.linalg.solve_triangular(corner, lower, upper=True, left=False))
            self._watch(lower)
        if self._is_cholesky:
            pivots = corner.diagonal().real
            upper.copy_((lower * pivots).mH)
            lower = lower * pivots.sqrt()
            upper = lower.mH
        else:
            upper.copy_(
                torch.linalg.solve_triangular(corner, upper, upper=False, unitriangular=True)
            )
        lines = upper.T
        if lines.is_complex():  # two real columns, for the product's real and imaginary parts
            lines = torch.stack([lines.conj(), 1j * lines.conj()], dim=1)
        for packed, values, scale in zip(
            (self._lower, self._upper), (lower, lines), self._scales, strict=True
        ):
            floats = parts(values * scale).reshape(-1, PANEL_WORDS)
            packed[:, -len(floats) :, self._in_ring(own)] = rounded_terms(floats, self._precision)

    def _watch(self, multipliers: torch.Tensor) -> None:
        self._too_large |= not parts(multipliers).abs().amax() <= MULTIPLIER_LIMIT

    def look_ahead_columns(self, rows: int) -> int:
        return self.panel  # nothing overlaps here, but the order of work is then the GPU's

    def too_large(self) -> torch.Tensor:
        return self.work.new_tensor([self._too_large])

    def solve(self, vectors: torch.Tensor, transposed: bool) -> torch.Tensor:
        n, solve = vectors.shape[1], torch.linalg.solve_triangular
        x = self.work.new_zeros((len(self.work), len(vectors)))
        x[:n] = vectors.T
        if transposed:
            x = solve(self.work.T, x, upper=False)
            x = solve(self.work.T, x, upper=True, unitriangular=True)[self.order.argsort()]
        else:
            x = solve(self.work, x[self.order], upper=False, unitriangular=True)
            x = solve(self.work, x, upper=True)
        return x[:n].T.to(vectors.device, vectors.dtype).contiguous()
