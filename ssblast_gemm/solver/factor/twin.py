"""The blocked factorization's operations in plain torch on the CPU, with each format's rounding.

They let every precision run anywhere, and are the oracle of the GPU's kernels.
"""

from collections.abc import Callable, Hashable

import numpy as np
import torch

from ssblast_gemm.runtime.integers import as_slice
from ssblast_gemm.solver.factor.blocked import MULTIPLIER_LIMIT, Inspection, Job, panel_columns
from ssblast_gemm.solver.factor.factors import BlockedFactors, swapped
from ssblast_gemm.solver.factor.rounding import outer_scales, rounded_terms
from ssblast_gemm.solver.factor.unpacked import UnpackedLower
from ssblast_gemm.solver.matrix.scaled import parts
from ssblast_gemm.solver.planning.precisions import Precision
from ssblast_gemm.solver.planning.shares import Block, whole_share


def twin_block(work: torch.dtype) -> int:
    """Returns the columns of a block."""
    return (4 if work.to_real() == torch.float64 else 2) * panel_columns(work)


def _pivot_sizes(entries: torch.Tensor) -> torch.Tensor:
    return entries.real.abs() + entries.imag.abs() if entries.is_complex() else entries.abs()


def _shortlist(panel: torch.Tensor) -> list[int]:
    """Lists the row of each column's largest entry, and rows of large norm; two for a column."""
    count, width = panel.shape
    sizes = _pivot_sizes(panel)
    if count <= 2 * width:
        return list(range(count))
    winners, norms = sizes.argmax(0).tolist(), torch.linalg.vector_norm(sizes, dim=1).tolist()
    rows: list[int] = []
    for column, winner in enumerate(winners):
        classes = (range(first, count, 2 * width) for first in (column, column + width))
        largest = {max(rows_of_class, key=norms.__getitem__) for rows_of_class in classes}
        others = sorted(largest - set(winners), key=norms.__getitem__, reverse=True)
        rows += [winner, *others[:1]] if winners.index(winner) == column else others
    return rows


def _factor_rows(panel: torch.Tensor, rows: list[int]) -> tuple[torch.Tensor, list[int]]:
    """Factors some rows of a panel with partial pivoting, and lists them in the new order."""
    factored, swaps, _ = torch.linalg.lu_factor_ex(panel[rows])
    return factored, swapped(rows, swaps)


def _factor_by_shortlist(panel: torch.Tensor) -> tuple[torch.Tensor, list[int]] | None:
    """Factors a panel as kernels/shortlist.cuh does. Returns None if a multiplier is too large."""
    width = panel.shape[1]
    factored, order = _factor_rows(panel, _shortlist(panel))
    corner, pivots = factored[:width], order[:width]
    # As few rows as possible move: one from the top takes the place of each pivot from below.
    displaced, order = iter(set(range(width)) - set(pivots)), [*pivots, *range(width, len(panel))]
    for pivot in pivots:
        if pivot >= width:
            order[pivot] = next(displaced)
    lower = torch.linalg.solve_triangular(corner, panel[order[width:]], upper=True, left=False)
    is_sound = (_pivot_sizes(lower) <= MULTIPLIER_LIMIT).all()
    return (torch.cat([corner, lower]), order) if is_sound else None


class TwinOperations:
    """Implements ``blocked.Operations``. Operands are rounded at each use, and never kept."""

    def __init__(self, work: torch.Tensor, job: Job) -> None:
        self.work = work = work.cpu()
        self.precision, self._method = job.precision, job.method
        self.panel = panel_columns(work.dtype)
        self.share = job.share or whole_share(len(work), self.panel, twin_block(work.dtype))
        self._lower = UnpackedLower(work, self.share)
        self.order, self._scales = torch.arange(len(work), device=work.device), outer_scales(job)
        self.shortlists, self._alarm = job.method.searches, 0

    def use_precision(self, precision: Precision) -> None:
        self.precision = precision

    def repeat(self, key: Hashable, steps: Callable[[], None]) -> None:
        steps()

    def update(self, rows: range, columns: range, inner: range, beside_panel: bool = False) -> None:
        if not (rows and columns and inner):
            return
        work = self.work
        lower, upper = self._lower.at(rows, inner), work[as_slice(inner), as_slice(columns)].T
        if self._method.is_hermitian:  # by the factor L √D, whose entries are bounded
            lower = lower * self._lower.pivots(inner).real.sqrt()
            upper = lower[: len(columns)].conj()
        if upper.is_complex():  # two real columns, for the product's real and imaginary parts
            upper = torch.stack([upper.conj(), 1j * upper.conj()], dim=1).flatten(0, 1)
        # NumPy multiplies, as a process-wide switch can lower the precision of torch's float32.
        left, right = (
            [term.numpy() for term in rounded_terms(parts(lines * scale), self.precision)]
            for lines, scale in zip((lower, upper), self._scales, strict=True)
        )
        # Pairs of terms that are both small are dropped, and the smallest others are added first.
        pairs = [(i, total - i) for total in reversed(range(len(left))) for i in range(total + 1)]
        with np.errstate(all="ignore"):
            product = torch.from_numpy(np.asarray(sum(left[i] @ right[j].T for i, j in pairs)))
        target = parts(work[as_slice(rows), as_slice(columns)])
        target.sub_(product, alpha=1 / (self._scales[0] * self._scales[1]))

    def _panel_at(self, j: int) -> torch.Tensor:
        return self._lower.at(range(j, len(self.work)), range(j, j + self.panel))

    def factor_panel(self, j: int) -> None:
        panel = self._panel_at(j)
        is_skipped = self._alarm & self._alarm - 1  # as in shortlist.cuh
        found = _factor_by_shortlist(panel) if self.shortlists and not is_skipped else None
        if self.shortlists:
            self._alarm = 0 if found else self._alarm + 1
        self._factored, self._rows = found or _factor_rows(panel, list(range(len(panel))))

    def swap_rows(self, j: int) -> None:
        rows = self.order.new_tensor(self._rows)
        moved = (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
        for array in (self.work, self.order, self._lower.received):
            if array is not None:
                array[j:][moved] = array[j:][rows[moved]]
        self._panel_at(j).copy_(self._factored)

    def factor_diagonal(self, j: int) -> None:
        block = self._panel_at(j)[: self.panel]
        for k in range(self.panel - 1):
            block[k + 1 :, k] /= block[k, k]
            block[k + 1 :, k + 1 :].addr_(block[k + 1 :, k], block[k, k + 1 :], alpha=-1)
        self._watch(block.tril(-1))

    def finish_border(self, j: int) -> None:
        corner, lower = self._panel_at(j).tensor_split([self.panel])
        if not len(lower):
            return
        upper = self.work[j : j + self.panel, self.share.local(j + self.panel) : self.share.width]
        if not self._method.searches and self.share.block_at(j).here:
            lower.copy_(torch.linalg.solve_triangular(corner, lower, upper=True, left=False))
            self._watch(lower)
        if not self._method.is_hermitian:
            upper.copy_(
                torch.linalg.solve_triangular(corner, upper, upper=False, unitriangular=True)
            )
        elif self.share.is_whole:
            upper.copy_((lower * corner.diagonal().real).mH)

    def parcel(self, block: Block) -> list[torch.Tensor]:
        return self._lower.parcel(block)

    def _watch(self, multipliers: torch.Tensor) -> None:
        self._alarm |= not parts(multipliers).abs().amax() <= MULTIPLIER_LIMIT

    def look_ahead_columns(self, rows: int) -> int:
        return self.panel  # nothing overlaps here, but the order of work is then the GPU's

    def evidence(self, end: int, row_sums: torch.Tensor | None) -> torch.Tensor:
        pivots = self.work.diagonal()[:end]
        if row_sums is not None:
            pivots = pivots / row_sums.cpu()[self.order[:end].clamp(max=len(row_sums) - 1)]
        return torch.cat([self.work.new_tensor([self._alarm]), pivots])

    def factors(self, inspection: Inspection) -> BlockedFactors:
        inspection.check()
        return BlockedFactors(self.work, self.order, inspection)
