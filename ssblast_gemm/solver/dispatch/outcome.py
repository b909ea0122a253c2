"""Gathers the answers for a call's members into one x, and one error, warning or report."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ssblast_gemm.runtime.stopwatch import Stopwatch
from ssblast_gemm.solver import report
from ssblast_gemm.solver.broadcast import Layout
from ssblast_gemm.solver.report import SolveReport
from ssblast_gemm.solver.status import FINE, Code, Status, Verdict
from ssblast_gemm.solver.validate import Request


class Answer(NamedTuple):
    """One member's solutions, one to a row, with the judge's verdict. An error has no x."""

    x: torch.Tensor | None
    verdict: Verdict = FINE
    report: SolveReport | None = None


class Outcome:
    """What one call has found so far. It raises the first error that is not to become NaN."""

    def __init__(self, layout: Layout, request: Request, like: torch.Tensor) -> None:
        """``like`` has the shape, type and device of x, which is (members, n, columns)."""
        self.layout, self.request, self._like = layout, request, like
        self.status = Status(layout.members, layout.copies)
        #: None until some member has an x.
        self.x: torch.Tensor | None = None
        self.reports: list[SolveReport | None] = []
        #: The members that have got NaN, whatever their b.
        self.lost_members: list[int] = []
        self._waiting: list[range] = []

    def runs(self) -> Iterator[range]:
        """Yields all of a member's copies, and then the halves of any run that has overflowed."""
        self._waiting = [range(self.layout.copies)]
        while self._waiting:
            yield self._waiting.pop()

    def columns_of(self, copies: range) -> slice:
        width = self._like.shape[2] // max(self.layout.copies, 1)
        return slice(copies.start * width, copies.stop * width)

    def give_up(self, index: int, verdict: Verdict) -> None:
        """Takes the verdict of a member that has broken down, and so has no x."""
        self._note(index, Answer(None, verdict), None)

    def take(self, index: int, answer: Answer, copies: range) -> None:
        """Takes the answer for a run of a member's copies."""
        is_whole = len(copies) == self.layout.copies
        if answer.verdict.code is Code.OVERFLOWS and (half := len(copies) // 2):
            self._waiting += copies[half:], copies[:half]  # so that one copy spoils no other
        elif answer.verdict is FINE or self._note(index, answer, None if is_whole else copies):
            assert answer.x is not None
            self.reports.append(answer.report)
            if is_whole and self.layout.members == 1:
                self.x = answer.x.T[None]
            else:
                self.solutions()[index, :, self.columns_of(copies)] = answer.x.T

    def _note(self, index: int, answer: Answer, copies: range | None) -> bool:
        """Notes a doubt or an error, for all copies or for some. Tells whether x stands."""
        request, code = self.request, answer.verdict.code
        assert isinstance(code, Code)
        is_lost = code.is_lost(request.gives_nan)
        is_lost |= request.wants_codes and code is not Code.CHANGED
        if answer.x is None and not is_lost:
            first = copies[0] if copies else 0
            is_torch = request.kind == "torch"
            raise report.error(answer.verdict, self.layout, index, first, is_torch) from None
        self.status.note(answer.verdict, is_lost, [index] * len(copies or [0]), copies)
        if is_lost and not (copies or request.wants_codes):
            self.lost_members.append(index)
        return not is_lost

    def solutions(self) -> torch.Tensor:
        """Returns x, in which a member that has no answer is garbage."""
        if self.x is None:
            self.x = self._like.new_empty(self._like.shape)
        return self.x

    def codes(self) -> torch.Tensor:
        """Returns a code for each entry of x's leading axes, on the host."""
        return self.layout.spread(torch.from_numpy(self.status.codes)).int()

    def report(self, watch: Stopwatch) -> SolveReport:
        failed = self.layout.indices((self.status.codes != 0) | self.status.lost)
        order = None if self.request.is_least_squares else self._like.shape[1]
        return report.of_call(self.reports, watch, self._like.device, failed, order)
