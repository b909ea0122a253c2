"""The blocked factorization, LU or Cholesky, over a few operations that each device supplies.

The work array is row-major, float32 or float64, and padded with the identity to whole panels.
Inside a block of columns the order is Crout's: a panel's column and row are brought up to date,
factored and packed, so each entry of L and U is rounded once. The block then updates the trailing
matrix with a large K.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np
import torch

from ssblast_gemm.solver.factorization.factors import LARGEST_GROWTH, Breakdown, Doomed
from ssblast_gemm.solver.planning.costs import Profile
from ssblast_gemm.solver.planning.forecast import Watch
from ssblast_gemm.solver.planning.plan import Method
from ssblast_gemm.solver.planning.precisions import DIGITS, Precision

#: The 32-bit words in one row of a panel.
PANEL_WORDS = 128
#: Without a search of all rows, no multiplier may be larger: the threshold of sparse solvers.
MULTIPLIER_LIMIT = 16.0
#: Shortlists are given up if a look finds that this many in a row have failed.
_FAILED_SHORTLISTS = 2
#: Up to this order, an early look waits until more work is queued, so that the GPU is never idle.
_LARGEST_WITH_LATE_LOOKS = 8192
#: After this many blocks, Cholesky looks whether it can do with fewer digits.
_SHEDDING_BLOCKS = (1, 2, 4)


class Job(NamedTuple):
    """What a blocked factorization is asked to do."""

    precision: Precision
    method: Method
    profile: Profile
    #: Says when to look at the pivots, and whether they doom the attempt.
    watch: Watch | None = None
    #: The 1-norms of the rows, for the watch.
    row_sums: torch.Tensor | None = None
    sheds_digits: bool = False


class Operations(Protocol):
    """The steps that a device supplies. ``j`` is a panel's first row and column."""

    work: torch.Tensor
    #: Row i of the work array is row ``order[i]`` of the matrix.
    order: torch.Tensor
    #: The columns of a panel, and of a block. The last two blocks stay packed.
    panel: int
    block: int
    #: That of the updates.
    precision: Precision
    #: Whether pivots are first sought in a shortlist of rows. It may be cleared between panels.
    shortlists: bool

    def use_precision(self, precision: Precision) -> None:
        """Goes on in fewer digits. No update by an earlier block may be left to do."""

    def update(self, rows: range, columns: range, inner: range, beside_panel: bool) -> None:
        """Subtracts packed L[rows, inner] @ packed U[inner, columns] from work[rows, columns].

        With ``beside_panel``, it needs nothing of the panel just started and may run during it.
        """

    def factor_panel(self, j: int) -> None:
        """Starts the search for the panel's pivots, its diagonal block and its L."""

    def swap_rows(self, j: int) -> None:
        """Ends it, and brings the pivot rows to the top in all that is indexed by row."""

    def factor_diagonal(self, j: int) -> None:
        """Factors the diagonal block alone, with no search."""

    def finish_border(self, j: int) -> None:
        """Solves for what is missing of L below the diagonal block and U beside it; packs both."""

    def look_ahead_columns(self, rows: int) -> int:
        """Returns how many columns a block can update in the time of one panel."""

    def alarm(self) -> torch.Tensor:
        """Returns one element, which is nonzero if a multiplier has been over the limit.

        With pivoting, it counts the latest panels whose shortlists have failed for that reason.
        """


class Inspection:
    """Sends the first ``end`` pivots to the host, to be judged when it suits."""

    def __init__(self, operations: Operations, job: Job, end: int) -> None:
        self._job, self._is_early = job, end < operations.work.shape[0]
        #: The sizes of the pivots before any breakdown, once ``check`` has read them.
        self.pivots: np.ndarray = np.empty(0)
        #: Whether later panels should search all their rows at once, as ``check`` finds.
        self.wants_full_search = False
        pivots, sums = operations.work.diagonal()[:end], job.row_sums
        if self._is_early and job.method is Method.PIVOTED and sums is not None:
            # Rows that their scales left larger are taken first, which would look like a trend.
            rows = operations.order[:end].clamp(max=len(sums) - 1).to(sums.device)
            pivots = pivots / sums[rows].to(pivots.device)
        evidence = torch.cat([operations.alarm(), pivots])
        self._evidence: torch.Tensor | None = evidence.to("cpu", non_blocking=True)
        self._arrival = None
        if evidence.is_cuda:
            self._arrival = torch.cuda.current_stream(evidence.device).record_event()

    def check(self) -> None:
        """Raises Breakdown, or Doomed if the job's watch expects the attempt to fail."""
        if self._evidence is None:
            return
        if self._arrival:
            self._arrival.synchronize()
        precision, method, profile, watch, *_ = self._job
        found = self._evidence.numpy()
        sizes = found[1:].real if method.is_cholesky else abs(found[1:])
        is_sound = 0 < sizes.min() <= sizes.max() < np.inf
        self.pivots = sizes if is_sound else sizes[: ((sizes > 0) & (sizes < np.inf)).argmin()]
        is_unstable = method is Method.UNPIVOTED and found[0]
        is_judged = self._is_early or is_unstable or not is_sound
        if watch and is_judged and watch.is_doomed(self.pivots, method.is_cholesky, not is_sound):
            raise Doomed(f"the first {len(self.pivots)} pivots fall too far for it", self.pivots)
        if is_unstable:
            raise Breakdown(f"a multiplier is over {MULTIPLIER_LIMIT:.0f}")
        if not is_sound:
            fault = "not positive" if method.is_cholesky else "zero"
            raise Breakdown(f"a pivot is {fault}, or overflowed", self.pivots)
        growth = sizes.max() / profile.largest
        if precision.is_wide and not self._is_early and growth > LARGEST_GROWTH:
            raise Breakdown(f"the pivots grew {growth:.0e} times")
        self.wants_full_search = method is Method.PIVOTED and found[0].real >= _FAILED_SHORTLISTS
        self._evidence = None


def panel_columns(work: torch.dtype) -> int:
    return 4 * PANEL_WORDS // work.itemsize


def factor(operations: Operations, job: Job) -> Inspection:
    """Leaves a unit L and U in the work array; for Cholesky, U = D Lᴴ. May raise Breakdown."""
    size, panel, block = operations.work.shape[0], operations.panel, operations.block
    method, is_cholesky = job.method, job.method.is_cholesky

    def update(rows: range, columns: range, inner: range, beside_panel: bool = False) -> None:
        if rows and columns and inner:
            operations.update(rows, columns, inner, beside_panel)

    def judge(look: Inspection) -> None:
        look.check()
        operations.shortlists &= not look.wants_full_search

    # Look-ahead: the columns `late` still lack the update by `previous`, and get it a slice at a
    # time while the next block's panels, which need few SMs, are factored.
    previous, late, width = range(0), range(0), 0
    look: Inspection | None = None
    for start in range(0, size, block):
        end = min(start + block, size)
        for j in range(start, end, panel):
            own, done = range(j, j + panel), range(start, j)
            update(range(j, size), own, done)
            if method is Method.PIVOTED:
                operations.factor_panel(j)
                update(range(j, size), late[:width], previous, beside_panel=True)
                late = late[width:]
                operations.swap_rows(j)
                update(own, late, previous)
            else:
                operations.factor_diagonal(j)
            if is_cholesky:
                update(range(late.start, size), late[:width], previous, beside_panel=True)
                late = late[width:]
            else:
                update(own, range(own.stop, size), done, beside_panel=method is Method.UNPIVOTED)
            operations.finish_border(j)
            if look and j == start + panel:
                judge(look)

        previous, rest = range(start, end), range(end, size)
        # Most failures show at once, and a look at the end catches the others.
        looks_early = start == 0 and len(rest) > (2 if operations.shortlists else 8) * block
        is_watched = job.watch and job.watch.looks_after(previous, method is Method.PIVOTED)
        if rest and (looks_early or is_watched):
            look = Inspection(operations, job, end)
            if size > _LARGEST_WITH_LATE_LOOKS:
                judge(look)
        may_shed = job.sheds_digits and is_cholesky and operations.precision in DIGITS[1:]
        may_shed = may_shed and end // block in _SHEDDING_BLOCKS and len(rest) >= 2 * end
        if rest and method is not Method.UNPIVOTED and not may_shed:
            width = block if is_cholesky else operations.look_ahead_columns(len(rest))
            late = range(max(end + block, size - width * (block // panel)), size)
        now = rest[: len(rest) - len(late)]
        if is_cholesky:  # only the lower triangle, in slabs
            for first in range(0, len(now), block):
                update(rest[first:], now[first : first + block], previous)
        else:
            update(rest, now, previous)
        if may_shed:
            _shed_digits(operations, job, end)
    return Inspection(operations, job, size)


def _shed_digits(operations: Operations, job: Job, end: int) -> None:
    """Moves to the fewest digits whose errors stay, in norm, within those of the first block.

    No entry in a row of L √D is above the root of that row's diagonal entry. In a covariance
    matrix, the diagonal that is left soon falls to the level of the noise.
    """
    assert job.row_sums is not None
    n = len(job.row_sums)  # without the padding
    left = float(operations.work.diagonal()[end:n].real.mean())
    allowed = job.precision.roundoff * job.profile.largest
    fewest = next((each for each in DIGITS if 0 < each.roundoff * left <= allowed), job.precision)
    if fewest.roundoff > operations.precision.roundoff:
        operations.use_precision(fewest)
