"""The one object that holds A's factors, whatever A's shape, route or number of ranks."""

from __future__ import annotations

import math
import threading

import numpy as np
import torch

from ssblast_gemm.runtime.stopwatch import UNTIMED, Stopwatch
from ssblast_gemm.solver import report
from ssblast_gemm.solver.broadcast import Layout, layout_of
from ssblast_gemm.solver.dispatch import exact
from ssblast_gemm.solver.dispatch.climb import Answer
from ssblast_gemm.solver.dispatch.unwatched import UnwatchedFactors, gpu_for
from ssblast_gemm.solver.factor.determinant import Determinant
from ssblast_gemm.solver.factor.factors import Factors
from ssblast_gemm.solver.matrix.scaled import row_chunks
from ssblast_gemm.solver.members import Keeps, Members
from ssblast_gemm.solver.report import SolveReport
from ssblast_gemm.solver.small import library, triage
from ssblast_gemm.solver.small.findings import Findings, report_of
from ssblast_gemm.solver.status import FINE, Breakdown, Code, Status, Verdict, limits_for
from ssblast_gemm.solver.validate import Request


class Solver:
    """The factors of a matrix or of a stack of them, which are made at the first call.

    Every call passes A again, as under ``torch.func`` only the innermost one sees A's memory.
    Members start on the small route if they can. Whatever that cannot vouch for is dispatched.
    """

    def __init__(self, request: Request, keeps: Keeps, earlier: Solver | None = None) -> None:
        """``earlier`` is the solver that this one replaces. Its factors are tried first."""
        self.request, self._keeps, self._earlier = request, keeps, earlier
        self._lock: threading.RLock = earlier._lock if earlier else threading.RLock()
        self._stacks: dict[torch.Size, Solver] = {}
        #: Float64 factors of A, unscaled, that the caller has on the host. They are tried first.
        self.held: Factors | None = None
        self.forget()

    def forget(self) -> None:
        """Drops all factors, so that the next call starts afresh."""
        self.members: Members | None = None
        self._unwatched: UnwatchedFactors | None = None
        #: The members that have got NaN, of which the caller has been warned.
        self._lost: list[int] = []

    def of_stack(self, shape: torch.Size) -> Solver:
        """Returns the solver of the stack that A is one member of under ``vmap``."""
        return self._stacks.setdefault(shape, Solver(self.request, self._keeps))

    def solve(
        self, a: torch.Tensor, b: torch.Tensor, request: Request
    ) -> tuple[torch.Tensor, SolveReport | torch.Tensor | None]:
        """Solves op(A) x = b for checked tensors of any shape, type and device.

        With x comes the report or the codes, if the request wants either.
        """
        applied = a.mT if request.is_least_squares and request.op in "TH" else a
        layout = self._layout(applied, b.shape)
        watch = Stopwatch() if request.wants_report else UNTIMED
        with self._lock:
            if request.wants_codes and (unwatched := self._unwatched_for(a, layout, request)):
                return unwatched.solve(b.detach(), layout, request.op)
            members = self.members or self._begin(a, layout.columns, watch)
            b_itself = b.detach() if self._keeps else b
            columns = layout.fold(b_itself, members.dtype, members.device, request.op)
            found = members.solve_small(columns, request, watch) or members.solve_by_guess(
                columns, request
            )
            if found and found.codes is None and not request.wants_codes:
                described = (
                    report.of_call([self._report_of(found)], watch, members.device, (), a.shape[-1])
                    if request.wants_report
                    else None
                )
                fine = layout.unfold(found.x, b, request.op)
                return fine if fine.device == a.device else fine.to(a.device), described

            status, columns = Status(layout.members, layout.copies), layout.stacked(columns)
            columns, found, pending = self._sort_out(
                members, columns, found, layout, request, status
            )
            x, reports = layout.stacked(found.x) if found else None, [self._report_of(found)]
            like = (
                columns[:, :1].expand(-1, applied.shape[-1], -1)
                if request.is_least_squares
                else columns
            )
            width = columns.shape[2] // max(layout.copies, 1)
            for index in pending:
                runs, solve = [range(layout.copies)], None
                while runs:
                    copies = runs.pop()
                    rows = columns[index, :, copies.start * width : copies.stop * width].T
                    try:
                        solve = solve or members.solver_of(index, len(rows), request, watch)
                        answer = solve(rows)
                    except Breakdown as breakdown:
                        answer = Answer(None, breakdown.verdict)
                    if answer.verdict.code is Code.OVERFLOWS and (half := len(copies) // 2):
                        runs += copies[half:], copies[:half]  # so that one copy spoils no other
                    elif self._accept(index, answer, layout, request, status, copies):
                        x = _with_member(x, index, answer, like, copies.start * width)
                        reports.append(answer.report)
            if not request.refines:
                members.note_stream()
        x = layout.unfold(torch.empty_like(like) if x is None else x, b, request.op, status.lost)
        if request.wants_codes:
            codes = layout.spread(torch.from_numpy(status.codes))
            return x.to(a.device), codes.to(a.device, torch.int32)
        report.warn_of(status, layout)
        described = (
            report.of_call(
                reports,
                watch,
                members.device,
                layout.indices((status.codes != 0) | status.lost),
                None if request.is_least_squares else a.shape[-1],
            )
            if request.wants_report
            else None
        )
        return x.to(a.device), described

    def _unwatched_for(
        self, a: torch.Tensor, layout: Layout, request: Request
    ) -> UnwatchedFactors | None:
        """Returns factors of their own for solves that never wait, where a GPU holds A.

        No later call replaces them, as a caller's CUDA graph may read them.
        """
        if self._unwatched is None and layout.copies and (gpu := gpu_for(a, request.route)):
            stacks, keeps = self.stacks(a, checks=True), bool(self._keeps)
            self._unwatched = UnwatchedFactors(stacks, gpu, request, layout.columns, keeps)
        return self._unwatched if layout.copies else None

    def factor(self, a: torch.Tensor) -> None:
        """Makes the factors of a solver that keeps them for the caller."""
        with self._lock:
            self._begin(a)

    def _begin(self, a: torch.Tensor, columns: int = 1, watch: Stopwatch = UNTIMED) -> Members:
        """Takes A. Factors for the caller are made at once, and must show that it is regular."""
        self.members = members = Members(a, self.request, self._keeps, columns, watch)
        if self._keeps is not Keeps.FOR_CALLER:
            return members
        members.earlier = self._earlier.members if self._earlier else None
        members.held = self.held
        has_succeeded = False
        try:
            self.solve(a.detach(), a.new_empty((a.shape[-1], 0)), self.request)
            has_succeeded = True
        finally:
            self._earlier = members.earlier = None
            if not has_succeeded:
                self.forget()
        if members.count == len(members.blocked) == 1:
            members.small = None  # it would pass the matrix on at every solve
        return members

    def _layout(self, a: torch.Tensor, b_shape: tuple[int, ...]) -> Layout:
        """Across ranks, ``a`` is only this rank's rows."""
        return layout_of((a.shape[1],) * 2 if self.request.route.spread else a.shape, b_shape)

    def _sort_out(
        self,
        members: Members,
        b: torch.Tensor,
        found: Findings | None,
        layout: Layout,
        request: Request,
        status: Status,
    ) -> tuple[torch.Tensor, Findings | None, list[int]]:
        """Notes the members that are plainly lost. Returns a finite b, and those to dispatch."""
        if (request.gives_nan or layout.shape) and b.numel() and request.refines:
            finite_b = triage.without_bad_copies(b, status)
            if finite_b is not b and not request.gives_nan:
                member, copy, verdict = status.first[True]
                raise report.error(verdict, layout, member, copy)
            if found and finite_b is not b and layout.copies > 1:
                found = members.solve_small(finite_b, request, UNTIMED)
            b = finite_b
        pending = found.declined if found else np.arange(layout.members)
        if request.gives_nan and len(pending):
            status.lost[self._lost] = True
            pending = pending[~status.lost[pending].all(1)] if layout.copies else pending
            if found and len(pending) > 1:
                matrices = members.stack()[torch.from_numpy(pending)]
                is_lost = triage.note_hopeless(matrices, pending, request.is_positive, status)
                self._lost += pending[is_lost].tolist()
                pending = pending[~is_lost]
        return b, found, pending.tolist()

    def _accept(
        self,
        index: int,
        answer: Answer,
        layout: Layout,
        request: Request,
        status: Status,
        copies: range | None = None,
    ) -> bool:
        """Notes the verdict on a member or some of its copies, or raises. Tells if x stands."""
        if answer.verdict is FINE:
            return True
        assert isinstance(answer.verdict.code, Code)
        copies = None if copies == range(layout.copies) else copies
        is_lost = answer.verdict.code.is_lost(request.gives_nan)
        is_lost |= request.wants_codes and answer.verdict.code is not Code.CHANGED
        if answer.x is None and not is_lost:
            first = copies[0] if copies else 0
            raise report.error(answer.verdict, layout, index, first, request.kind == "torch")
        status.note(answer.verdict, is_lost, [index] * len(copies or [0]), copies)
        # Another b may do better than this one.
        self._lost += [index] * (is_lost and not (copies or request.wants_codes))
        return not is_lost

    def _report_of(self, found: Findings | None) -> SolveReport | None:
        return (
            None
            if found is None or found.figures is None
            else report_of(found, self.request.is_positive)
        )

    def determinant(self, a: torch.Tensor, atol: float | None) -> Determinant:
        """Returns each member's determinant, shaped like A's leading axes."""
        with self._lock:
            members, layout = self._checked(a, 1)
            if members.small and a.shape[-1] <= library.LARGEST_ORDER:
                found, pending = library.determinants(members.stack())
            else:
                pending = np.arange(members.count)
                found = Determinant.of(a.new_zeros((members.count, 1), dtype=members.dtype), 0)
            for index in pending.tolist():
                try:
                    own = exact.determinant(members.dispatcher(index, 0, self.request), atol)
                    found.mantissa[index], found.exponent[index] = own
                except Breakdown as breakdown:
                    answer = Answer(None, breakdown.verdict)
                    self._accept(index, answer, layout, self.request, Status(0, 0))
        return Determinant(*(each.reshape(a.shape[:-2]).to(a.device) for each in found))

    def invert(self, a: torch.Tensor, request: Request) -> torch.Tensor:
        """Returns each member's inverse. Errors and warnings are those of a solve."""
        with self._lock:
            n = a.shape[-1]
            members, layout = self._checked(a, n if a.ndim == 2 else 1)
            status, x, pending = Status(members.count, 1), None, np.arange(members.count)
            if members.small and n <= library.LARGEST_ORDER:
                stack, limits = members.stack(), limits_for(n, None, request.is_float32, True)
                x, is_passed_on = library.inverses(stack, limits)
                if request.is_positive:  # which LU does not check
                    checked = members.small.solve(stack[..., :0], False, limits, False)
                    is_passed_on[checked.declined] = True
                pending = is_passed_on.nonzero()[0]
            like = a.new_empty((), dtype=members.dtype).expand(members.count, n, n)
            for index in pending.tolist():
                try:
                    answer = exact.invert(members.dispatcher(index, n, request))
                except Breakdown as breakdown:
                    answer = Answer(None, breakdown.verdict)
                if not self._accept(index, answer, layout, request, status):
                    answer = Answer(like.new_full((n, n), torch.nan))
                assert answer.x is not None
                x = _with_member(x, index, Answer(answer.x.T), like)
        if request.warns:
            report.warn_of(status, layout)
        return (like if x is None else x).reshape(a.shape).to(a.device).contiguous()

    def _checked(self, a: torch.Tensor, columns: int) -> tuple[Members, Layout]:
        """Begins if need be, and else checks that the small route's matrices have not changed."""
        if self.members:
            self.members.check_small()
        return self.members or self._begin(a, columns), self._layout(a, (a.shape[-1],))

    def stacks(self, a: torch.Tensor, checks: bool) -> list[torch.Tensor]:
        """Returns what ``Members.stacks`` does, or A itself if nothing has been factored."""
        with self._lock:
            if self.members:
                return self.members.stacks(checks)
        return [a.detach().reshape(math.prod(a.shape[:-2]), *a.shape[-2:])]

    def check_copies(self, a: torch.Tensor) -> None:
        """Raises ValueError if the factors are of a copy of A, and A no longer equals it."""
        stacks = self.stacks(a, checks=False)
        given = a.detach().reshape(-1, *a.shape[-2:]).split([len(each) for each in stacks])
        if not all(map(_are_equal, stacks, given)):
            raise report.error(Verdict(Code.CHANGED))


def _are_equal(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """Compares two stacks, of any types and devices, a few rows at a time."""
    if (ours.data_ptr(), ours.stride()[1:]) == (theirs.data_ptr(), theirs.stride()[1:]):
        return True
    chunks = row_chunks(ours.flatten(0, 1)[: ours.shape[1]])
    return all(torch.equal(ours[:, rows], theirs[:, rows].to(ours)) for rows in chunks)


def _with_member(
    x: torch.Tensor | None, index: int, answer: Answer, like: torch.Tensor, first: int = 0
) -> torch.Tensor:
    """Puts a member's solutions, which are rows, into x from a column on, unless they are all."""
    assert answer.x is not None
    if like.shape[::2] == (1, answer.x.shape[0]):
        return answer.x.T[None]
    x = like.new_empty(like.shape) if x is None else x
    x[index, :, first : first + len(answer.x)] = answer.x.T
    return x
