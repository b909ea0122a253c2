"""The blocked factorization, LU or Cholesky, over a few operations that each device supplies.

The work array is row-major, float32 or float64, and padded with the identity to whole panels.
Inside a block of columns the order is Crout's: a panel's column and row are brought up to date,
factored and packed, so each entry of L and U is rounded once. The block then updates the trailing
matrix with a large K.

A rank may have only a share of the columns. It then factors its own blocks and sends them to the
others, and finishes its rows of U from theirs.
"""

import contextlib
import enum
import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol

import numpy as np
import torch

from ssblast_gemm.runtime.progress import ProgressBars
from ssblast_gemm.solver.planning.costs import Profile
from ssblast_gemm.solver.planning.forecast import Watch
from ssblast_gemm.solver.planning.methods import Method
from ssblast_gemm.solver.planning.precisions import DIGITS, Precision
from ssblast_gemm.solver.planning.shares import Block, Share
from ssblast_gemm.solver.status import LIMITS, Breakdown, Cause

#: The 32-bit words in one row of a panel.
PANEL_WORDS = 128
#: Without a search of all rows, no multiplier may be larger: the threshold of sparse solvers.
MULTIPLIER_LIMIT = 16.0
#: Shortlists are given up if a look finds that this many in a row have failed.
_FAILED_SHORTLISTS = 2
#: Shortlists add to the errors. At these orders the extra steps would cost more than searching all
#: rows in the first columns, where a matrix with a falling spectrum makes its largest errors.
_ORDERS_WITH_FULL_START, _FULL_START_SHARE = range(8193, 65537), 1 / 8
#: On one GPU, the updates beside a taller panel hide that search, as long as registers hold the
#: panel: that is so many rows for each of its columns.
_TALLEST_LISTED, _ROWS_IN_REGISTERS = 28672, 1024
#: Up to this order, an early look waits until more work is queued, so that the GPU is never idle.
LARGEST_WITH_LATE_LOOKS = 8192
#: After this many blocks, Cholesky looks whether it can do with fewer digits.
_SHEDDING_BLOCKS = (1, 2, 4)


class Looks(enum.Enum):
    """When the host judges the pivots."""

    #: It waits for them, and steers the rest of the factorization by them.
    AT_ONCE = enum.auto()
    #: All is queued as if every look passed, and the caller judges them afterwards.
    LATER = enum.auto()
    #: The device must judge them.
    NEVER = enum.auto()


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
    #: The columns that the work array holds, or None for all, in blocks of the device's choice.
    share: Share | None = None
    #: Pivots that are more times A's largest entry than this end a factorization in float64.
    largest_growth: float = LIMITS.growth
    bars: ProgressBars | None = None
    #: Other precisions whose kernels are to be got ready too.
    standby: tuple[Precision, ...] = ()
    tries_shortlists: bool = True
    looks: Looks = Looks.AT_ONCE
    #: Where A's last panel ends, if the work array is larger. The panels after it are skipped.
    end: int | None = None


class Operations(Protocol):
    """The steps that a device supplies.

    ``j`` is a panel's first row and column, and ``inner`` are columns, of the whole matrix.
    ``columns`` are counted in the work array.
    """

    work: torch.Tensor
    #: Row i of the work array is row ``order[i]`` of the matrix.
    order: torch.Tensor
    #: The columns that the work array holds. The last two blocks stay packed.
    share: Share
    #: The precision of the updates.
    precision: Precision
    #: Whether pivots are first sought in a shortlist of rows. It may be changed between panels.
    shortlists: bool

    def use_precision(self, precision: Precision) -> None:
        """Goes on in fewer digits. No update by an earlier block may be left to do."""

    def repeat(self, key: Hashable, steps: Callable[[], None]) -> None:
        """Takes the steps, or replays what they did in an earlier factorization like this one.

        They read nothing back, and depend only on the key.
        """

    def update(self, rows: range, columns: range, inner: range, beside_panel: bool = False) -> None:
        """Subtracts packed L[rows, inner] @ packed U[inner, columns] from work[rows, columns].

        With ``beside_panel``, it needs nothing of the panel just started and may run during it.
        For Cholesky, the first row is the one on the first column's diagonal. Any range may be
        empty.
        """

    def factor_panel(self, j: int) -> None:
        """Starts the search for the panel's pivots, its diagonal block and its L."""

    def swap_rows(self, j: int) -> None:
        """Ends the panel's search, and brings its pivot rows to the top in every array."""

    def factor_diagonal(self, j: int) -> None:
        """Factors the diagonal block alone, with no search."""

    def finish_border(self, j: int) -> None:
        """Solves for what is missing of L below the diagonal block and U beside it; packs both.

        Of another rank's panel, only U is missing.
        """

    def parcel(self, block: Block) -> list[torch.Tensor]:
        """Lists the arrays that hold what other ranks need of a block, or that are to take it."""

    def look_ahead_columns(self, rows: int) -> int:
        """Returns how many columns a block can update in the time of one panel."""

    def evidence(self, end: int, row_sums: torch.Tensor | None) -> torch.Tensor:
        """Returns the alarm, and then the first ``end`` pivots, over their rows' sums if given.

        The alarm counts panels with a multiplier over the limit. With pivoting, a shortlist that
        succeeds resets it. Without, it stops at one, as the first such panel ends the attempt.
        """


class Peers:
    """The other ranks, as a factorization sees them. This class is for a rank that is alone."""

    def __init__(self, operations: Operations) -> None:
        self._operations = operations

    def holding_back(self) -> contextlib.AbstractContextManager[None]:
        """Keeps an error in this rank's own work until the others can be told of it."""
        return contextlib.nullcontext()

    def agree_on(self, precision: Precision) -> None:
        """Checks that all ranks are ready to go on in ``precision``."""

    def send(self, block: Block) -> None:
        """Starts to send a block that this rank has factored."""

    def expect(self, block: Block) -> None:
        """Starts to receive another rank's block."""

    def receive(self, block: Block, method: Method) -> None:
        """Waits for another rank's block, and swaps rows as its owner has."""

    def evidence(self, end: int, job: Job) -> torch.Tensor:
        """Returns the alarm, and then the pivots before column ``end``."""
        # Rows that their scales left larger are taken first, which would look like a trend.
        is_weighed = end < self._operations.share.size and job.method.searches
        return self._operations.evidence(end, job.row_sums if is_weighed else None)

    def diagonal_from(self, start: int, n: int) -> torch.Tensor:
        """Returns the rest of the diagonal of a matrix of order n, without the padding."""
        return self._operations.work.diagonal()[start:n]


class Inspection:
    """Sends the pivots so far to the host, to be judged when it suits."""

    #: As in ``Factors``, for the look at the end.
    shed_to: Precision | None = None

    def __init__(self, evidence: torch.Tensor | None, job: Job, is_early: bool) -> None:
        self._job, self._is_early = job, is_early
        #: The sizes of the pivots before any breakdown, once ``check`` has read them.
        self.pivots: np.ndarray = np.empty(0)
        #: Whether later panels should search all their rows at once, as ``check`` finds.
        self.wants_full_search = False
        self.evidence = evidence
        self._sent: torch.Tensor | None = None
        self._arrival = None
        if evidence is not None and job.looks is Looks.AT_ONCE:
            self.send()
            if evidence.is_cuda:
                self._arrival = torch.cuda.current_stream(evidence.device).record_event()

    def send(self) -> None:
        """Queues the copy. Under ``Looks.LATER`` the caller does so, and waits for it."""
        assert self.evidence is not None
        self._sent = self.evidence.to("cpu", non_blocking=True)

    def check(self) -> None:
        """Raises Breakdown, also if the job's watch expects the attempt to fail."""
        if self._sent is None:
            return
        if self._arrival:
            self._arrival.synchronize()
        precision, method, profile, watch, *_ = self._job
        found = self._sent.numpy()
        sizes = found[1:].real if method.is_hermitian else abs(found[1:])
        largest = sizes.max()
        is_sound = 0 < sizes.min() <= largest < np.inf
        self.pivots = sizes if is_sound else sizes[: ((sizes > 0) & (sizes < np.inf)).argmin()]
        is_unstable = not (method.searches or method.is_hermitian) and found[0]
        is_judged = self._is_early or is_unstable or not is_sound
        if watch and is_judged and watch.is_doomed(self.pivots, method.is_hermitian, not is_sound):
            raise Breakdown(Cause.DOOMED, len(self.pivots), pivots=self.pivots)
        if is_unstable:
            raise Breakdown(Cause.LARGE_MULTIPLIER, MULTIPLIER_LIMIT)
        if not is_sound:
            cause = Cause.ZERO_PIVOT if sizes[len(self.pivots)] == 0 else Cause.PIVOT_OVERFLOWS
            cause = Cause.PIVOT_NOT_POSITIVE if method.is_hermitian else cause
            raise Breakdown(cause, len(self.pivots) + 1, pivots=self.pivots)
        growth = largest / profile.largest
        if precision.is_wide and not self._is_early and growth > self._job.largest_growth:
            raise Breakdown(Cause.GROWTH, growth)
        self.wants_full_search = method.searches and found[0].real >= _FAILED_SHORTLISTS
        self._sent = None


def panel_columns(work: torch.dtype) -> int:
    return 4 * PANEL_WORDS // work.itemsize


def _first_listed(share: Share, job: Job) -> int:
    """Returns the column from which shortlists are tried."""
    if job.precision.is_wide:
        return 0
    columns = int(_FULL_START_SHARE * share.size) if share.size in _ORDERS_WITH_FULL_START else 0
    if share.is_whole and share.size <= _ROWS_IN_REGISTERS * share.panel:
        columns = max(columns, share.size - _TALLEST_LISTED)
    return share.block_at(columns - 1).columns.stop if columns else 0


class BlockedAlgorithm:
    """The order of the work in one factorization.

    Look-ahead: the columns ``_late`` still lack the update by the previous block. They get it a
    slice at a time while this block's panels, which need few SMs, are factored. With other ranks
    waiting for the block, all that can be is late, and what is left runs beside its broadcast.
    """

    def __init__(self, operations: Operations, job: Job, peers: Peers | None = None) -> None:
        self._operations, self._job, self._peers = operations, job, peers or Peers(operations)
        #: The early looks at the pivots, if the job leaves them to the caller.
        self.looks: list[Inspection] = []
        self._share, self._method = operations.share, job.method
        self._previous, self._late, self._slice = range(0), range(0), 0
        self._look: Inspection | None = None
        operations.shortlists &= job.tries_shortlists
        self._first_listed = _first_listed(self._share, job) if operations.shortlists else 0
        operations.shortlists &= self._first_listed == 0

    def run(self) -> Inspection:
        """Leaves a unit L and U in the work array, or raises Breakdown.

        For Cholesky, U = D Lᴴ; a share keeps only its diagonal.
        """
        share, peers, bars = self._share, self._peers, self._job.bars
        if not share.blocks[0].here:
            peers.expect(share.blocks[0])
        numbers = range(len(share.blocks))
        for number in bars.over(numbers, "factoring", "block") if bars else numbers:
            block = share.blocks[number]
            if block.here:
                with peers.holding_back():
                    stop = min(block.columns.stop, self._job.end or share.size)
                    panels = range(block.columns.start, stop, share.panel)
                    steps = functools.partial(self._factor_block, block, panels)
                    self._operations.repeat((panels, self._late, self._slice), steps)
                peers.send(block)
                if self._look:  # only now, so that the GPU has work while the host judges
                    self._judge(self._look)
                if late := self._late[self._slice * len(block.columns[:: share.panel]) :]:
                    with peers.holding_back():
                        self._update_below(block.columns.stop, late)
            else:
                peers.receive(block, self._method)
                with peers.holding_back():
                    self._finish_rows(block)
            self._previous, self._late = block.columns, range(0)
            if block.columns.stop < share.size:
                self._look_after(block)
                self._operations.shortlists |= block.columns.stop == self._first_listed
                self._update_rest(block, share.blocks[number + 1], number + 1)
        is_seen = self._job.looks is not Looks.NEVER
        evidence = peers.evidence(share.size, self._job) if is_seen else None
        look, precision = Inspection(evidence, self._job, False), self._operations.precision
        look.shed_to = None if precision is self._job.precision else precision
        return look

    def _update_below(self, row: int, columns: range, beside_panel: bool = False) -> None:
        """Updates columns by the previous block; for Cholesky, only their lower triangle."""
        size, previous = self._share.size, self._previous
        if not self._method.is_hermitian:
            return self._operations.update(range(row, size), columns, previous, beside_panel)
        for diagonal, run in self._share.runs(columns):
            self._operations.update(range(diagonal, size), run, previous, beside_panel)
            beside_panel = False

    def _factor_block(self, block: Block, panels: range) -> None:
        operations, method, update = self._operations, self._method, self._operations.update
        size, width, panel = self._share.size, self._share.width, self._share.panel
        start, late = block.columns.start, self._late
        for j, column in zip(panels, block.here[::panel], strict=False):
            own, done, right = range(j, j + panel), range(start, j), range(column + panel, width)
            caught_up, late = late[: self._slice], late[self._slice :]
            update(range(j, size), range(column, column + panel), done)
            if method.searches:
                operations.factor_panel(j)
                self._update_below(j, caught_up, beside_panel=True)
                operations.swap_rows(j)
                update(own, late, self._previous)
                update(own, right, done)
            elif method.is_hermitian:
                operations.factor_diagonal(j)
                self._update_below(j, caught_up, beside_panel=True)
            else:
                update(own, late, self._previous)
                operations.factor_diagonal(j)
                update(own, right, done, beside_panel=True)
            operations.finish_border(j)

    def _finish_rows(self, block: Block) -> None:
        """Solves for this rank's part of U in the rows of another's block."""
        if self._method.is_hermitian or not block.after:
            return
        start, panel = block.columns.start, self._share.panel
        for j in block.columns[::panel]:
            self._operations.update(range(j, j + panel), block.after, range(start, j))
            self._operations.finish_border(j)

    def _judge(self, look: Inspection) -> None:
        look.check()
        self._look = None
        self._operations.shortlists &= not look.wants_full_search

    def _look_after(self, block: Block) -> None:
        """Looks at the pivots if it is time. Most failures show at once, the rest at the end."""
        job, share, end = self._job, self._share, block.columns.stop
        fewest_left = (2 if job.method.searches else 8) * share.block
        looks_early = block.columns.start == self._first_listed and share.size - end > fewest_left
        is_watched = job.watch and job.watch.looks_after(block.columns, job.method.searches)
        if job.looks is Looks.NEVER or not (looks_early or is_watched):
            return
        look = Inspection(self._peers.evidence(end, job), job, is_early=True)
        if job.looks is Looks.LATER:
            self.looks.append(look)
        elif share.size > LARGEST_WITH_LATE_LOOKS or not share.is_whole:
            self._judge(look)
        else:
            self._look = look

    def _update_rest(self, block: Block, following: Block, blocks_done: int) -> None:
        """Updates the trailing matrix by a block, but for the columns that are to be late."""
        operations, peers, share = self._operations, self._peers, self._share
        end, is_hermitian = block.columns.stop, self._method.is_hermitian
        may_shed = self._job.sheds_digits and is_hermitian and operations.precision in DIGITS[1:]
        may_shed = may_shed and blocks_done in _SHEDDING_BLOCKS and share.size >= 3 * end
        if following.here and not may_shed:
            if self._method.searches:
                self._slice = operations.look_ahead_columns(share.size - end)
            elif is_hermitian and share.is_whole:  # far longer than a diagonal block takes
                self._slice = share.block
            most = self._slice * (share.block // share.panel) if share.is_whole else share.width
            self._late = range(max(following.after.start, share.width - most), share.width)
        elif not may_shed:
            peers.expect(following)
        with peers.holding_back():
            self._update_below(end, block.after[: len(block.after) - len(self._late)])
        if may_shed:
            _shed_digits(operations, self._job, peers, end)
            if not following.here:
                peers.expect(following)


def _shed_digits(operations: Operations, job: Job, peers: Peers, end: int) -> None:
    """Moves to the fewest digits whose errors stay, in norm, within the first block's.

    No entry in a row of L √D is above the root of that row's diagonal entry. In a covariance
    matrix, the diagonal that is left soon falls to the level of the noise.
    """
    assert job.row_sums is not None
    left = float(peers.diagonal_from(end, len(job.row_sums)).real.mean())
    allowed = job.precision.roundoff * job.profile.largest
    fewest = next((each for each in DIGITS if 0 < each.roundoff * left <= allowed), job.precision)
    if fewest.roundoff > operations.precision.roundoff:
        operations.use_precision(fewest)
    peers.agree_on(operations.precision)
