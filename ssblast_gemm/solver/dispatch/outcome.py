"""Gathers the answers for a call's members into one x, and one error, warning or report."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from ssblast_gemm.runtime.integers import ceil_div
from ssblast_gemm.runtime.progress import ProgressBars
from ssblast_gemm.runtime.stopwatch import Stopwatch
from ssblast_gemm.solver import report
from ssblast_gemm.solver.broadcast import Layout
from ssblast_gemm.solver.matrix.scaled import slices
from ssblast_gemm.solver.report import SolveReport
from ssblast_gemm.solver.small import triage
from ssblast_gemm.solver.small.findings import Findings, report_of
from ssblast_gemm.solver.status import FINE, Code, Status, Verdict
from ssblast_gemm.solver.validate import Request

#: Right-hand sides go in slabs of n² bytes, but no smaller than this on a CPU and on a GPU, and no
#: larger than the last. Refinement holds about eight arrays of that size.
_SLAB_BYTES, _LARGEST_SLAB = (8 << 20, 48 << 20), 256 << 20


class Answer(NamedTuple):
    """One member's solutions, one to a row, with the judge's verdict. An error has no x."""

    x: torch.Tensor | None
    verdict: Verdict = FINE
    report: SolveReport | None = None


class Outcome:
    """What one call has found so far. It raises the first error that is not to become NaN."""

    def __init__(
        self,
        layout: Layout,
        request: Request,
        like: torch.Tensor,
        shape: tuple[int, int],
        lost: list[int],
    ) -> None:
        """``like`` has x's type and device, and ``shape`` is that of each member's x.

        ``lost`` lists the members that get NaN whatever their b, and takes any that are found.
        """
        self._layout, self._request, self._like, self._lost = layout, request, like, lost
        self._order, self._width = shape
        self.status = Status(layout.members, layout.copies)
        #: None until some member has an x.
        self.x: torch.Tensor | None = None
        #: By member, with None for all that were solved at once.
        self._reports: dict[int | None, list[SolveReport | None]] = {}
        self._waiting: list[slice] = []

    def without_bad_copies(self, b: torch.Tensor) -> torch.Tensor:
        """Returns b, or where one copy must not spoil another, b with zeros for NaN and Inf."""
        request = self._request
        if not ((request.gives_nan or self._layout.shape) and b.numel() and request.refines):
            return b
        finite = triage.without_bad_copies(b, self.status)
        if finite is not b and not request.gives_nan:
            member, copy, verdict = self.status.first[True]
            raise report.error(verdict, self._layout, member, copy)
        return finite

    def sort_out(self, found: Findings | None, a: torch.Tensor) -> list[int]:
        """Takes what was solved at once, and notes what is plainly lost. Lists the rest."""
        layout, request, status = self._layout, self._request, self.status
        if found:
            self.x = layout.stacked(found.x)
            self._reports[None] = [report_of(found, request.is_positive)]
        pending = found.declined if found else np.arange(layout.members)
        if request.gives_nan and len(pending):
            status.lost[self._lost] = True
            pending = pending[~status.lost[pending].all(1)] if layout.copies else pending
            if found and len(pending) > 1:
                matrices = a.detach()[torch.from_numpy(pending)]
                is_lost = triage.note_hopeless(matrices, pending, request.is_positive, status)
                self._lost += pending[is_lost].tolist()
                pending = pending[~is_lost]
        return pending.tolist()

    def runs(self, index: int) -> Iterator[slice]:
        """Yields a member's columns in slabs, and the halves of any run that overflows."""
        request, width, spread = self._request, self._width, self._request.route.spread
        slab = min(max(self._order**2, _SLAB_BYTES[self._like.is_cuda]), _LARGEST_SLAB)
        count = ceil_div(self._order * width * self._like.itemsize, slab)
        is_whole = count < 2 or request.is_least_squares or not request.refines
        slabs = [slice(0, width)] if is_whole else slices(width, ceil_div(width, count))
        if not is_whole:
            self.solutions()  # before an A on the host fills the GPU with its strips
        for run in ProgressBars(not spread or not spread.ranks.rank).over(slabs, "solving", "slab"):
            self._waiting = [run]
            while self._waiting:
                yield self._waiting.pop()
            if not is_whole and self.status.lost[index].all():
                return

    def take(self, index: int, answer: Answer, run: slice | None = None) -> None:
        """Takes the answer for a run of a member's columns, or for all of them."""
        run, has_overflowed = run or slice(0, self._width), answer.verdict.code is Code.OVERFLOWS
        each = self._width // max(self._layout.copies, 1)
        if each and (has_overflowed or answer.x is not None):
            copies = range(run.start // each, ceil_div(run.stop, each))
        else:  # any other error is A's
            copies = range(self._layout.copies)
        if has_overflowed and each and len(copies) > 1:  # so that one copy spoils no other
            middle = each * copies[len(copies) // 2]
            self._waiting += slice(middle, run.stop), slice(run.start, middle)
            return
        if answer.verdict is FINE or self._note(index, answer, copies):
            assert answer.x is not None
            self._reports.setdefault(index, []).append(answer.report)
            if self._layout.members == 1 and run == slice(0, self._width):
                self.x = answer.x.T[None]
            else:
                self.solutions()[index, :, run] = answer.x.T

    def _note(self, index: int, answer: Answer, copies: range) -> bool:
        """Notes a doubt or an error for some of a member's copies. Tells whether x stands."""
        request, code = self._request, answer.verdict.code
        assert isinstance(code, Code)
        is_lost = code.is_lost(request.gives_nan)
        is_lost |= request.wants_codes and code is not Code.CHANGED
        if answer.x is None and not is_lost:
            is_torch = request.kind == "torch"
            raise report.error(
                answer.verdict, self._layout, index, copies.start, is_torch
            ) from None
        self.status.note(answer.verdict, is_lost, [index], slice(copies.start, copies.stop))
        if is_lost and self.status.lost[index].all():
            self._reports.pop(index, None)
            if not (request.wants_codes or code in (Code.OVERFLOWS, Code.B_NOT_FINITE)):
                self._lost.append(index)
        return not is_lost

    def solutions(self) -> torch.Tensor:
        """Returns x, in which a member that has no answer is garbage."""
        if self.x is None:
            self.x = self._like.new_empty((self._layout.members, self._order, self._width))
        return self.x

    def codes(self) -> torch.Tensor:
        """Returns a code for each entry of x's leading axes, on the host."""
        return self._layout.spread(torch.from_numpy(self.status.codes)).int()

    def report(self, watch: Stopwatch) -> SolveReport:
        failed = self._layout.indices((self.status.codes != 0) | self.status.lost)
        order = None if self._request.is_least_squares else self._order
        reports = [each for own in self._reports.values() for each in own]
        return report.of_call(reports, watch, self._like.device, failed, order)
