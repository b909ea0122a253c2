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
from ssblast_gemm.solver.dispatch.outcome import Outcome
from ssblast_gemm.solver.dispatch.unwatched import UnwatchedFactors, gpu_for
from ssblast_gemm.solver.factor.determinant import Determinant
from ssblast_gemm.solver.factor.factors import Factors
from ssblast_gemm.solver.matrix.scaled import row_chunks
from ssblast_gemm.solver.members import Keeps, Members
from ssblast_gemm.solver.report import SolveReport
from ssblast_gemm.solver.small import library
from ssblast_gemm.solver.status import Breakdown, Code, Verdict, limits_for
from ssblast_gemm.solver.validate import Request


class Solver:
    """The factors of a matrix or of a stack of them, which are made at the first call.

    Every call passes A again, as under ``torch.func`` only the innermost one sees A's memory.
    Members start on the small route if they can. Whatever that cannot vouch for is dispatched.
    """

    def __init__(
        self,
        request: Request,
        keeps: Keeps,
        earlier: Solver | None = None,
        held: Factors | None = None,
    ) -> None:
        """Factors that exist already are tried first.

        They are those of ``earlier``, which this solver replaces; or ``held``, which are float64
        factors of A itself, unscaled and on the host.
        """
        self.request, self._keeps, self._earlier, self._held = request, keeps, earlier, held
        self._lock: threading.RLock = earlier._lock if earlier else threading.RLock()
        self._stacks: dict[torch.Size, Solver] = {}
        self.forget()

    def forget(self) -> None:
        """Drops all factors, so that the next call starts afresh."""
        self.members: Members | None = None
        self._unwatched: UnwatchedFactors | None = None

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
                x, codes = unwatched.solve(b.detach(), layout, request.op)
                return _for_caller(x, a), _for_caller(codes, a)
            if request.needs_full_rank and self.members and self.members.tall:
                self.check_copies(a)  # since a derivative by a tall or wide A reads A itself
            members = self.members or self._begin(a, layout.columns, watch)
            b = b.detach() if self._keeps else b
            columns = layout.fold(b, members.dtype, members.device, request.op)
            found = members.solve_small(columns, request, watch)
            found = found or members.solve_by_guess(columns, request)
            if found and found.codes is None and not (request.wants_codes or request.wants_report):
                return _for_caller(layout.unfold(found.x, b, request.op), a), None

            columns = layout.stacked(columns)
            count, _, width = columns.shape
            like = columns.new_empty(()).expand(count, applied.shape[-1], width)
            outcome = Outcome(layout, request, like)
            remaining, columns = members.sort_out(columns, found, outcome)
            for index in remaining:
                solve = None  # which frees the last member's factors, unless they are kept
                try:
                    # Under NumPy 1, to set the default state would undo that of other threads.
                    with np.errstate(all="ignore"):  # whatever the caller has told NumPy
                        solve = members.solver_of(index, width, request, watch)
                        for copies in outcome.runs():
                            rows = columns[index, :, outcome.columns_of(copies)].T
                            outcome.take(index, solve(rows), copies)
                except Breakdown as breakdown:
                    outcome.give_up(index, breakdown.verdict)
            members.lost += outcome.lost_members
            if not request.refines:
                members.note_stream()
        x = _for_caller(layout.unfold(outcome.solutions(), b, request.op, outcome.status.lost), a)
        if request.wants_codes:
            return x, _for_caller(outcome.codes(), a)
        report.warn_of(outcome.status, layout)
        return x, outcome.report(watch) if request.wants_report else None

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
        self.members = members = Members(a, self.request, self._keeps, columns, watch, self._held)
        if self._keeps is not Keeps.FOR_CALLER:
            return members
        if self._earlier and self._earlier.members:
            members.earlier = self._earlier.members.blocked
        has_succeeded = False
        try:
            self.solve(a.detach(), a.new_empty((a.shape[-1], 0)), self.request)
            has_succeeded = True
        finally:
            self._earlier, members.earlier = None, {}
            if not has_succeeded:
                self.forget()
        if members.count == len(members.blocked) == 1:
            members.small = None  # it would pass the matrix on at every solve
        return members

    def _layout(self, a: torch.Tensor, b_shape: tuple[int, ...]) -> Layout:
        """Across ranks, ``a`` is only this rank's rows."""
        return layout_of((a.shape[1],) * 2 if self.request.route.spread else a.shape, b_shape)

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
                    is_torch = self.request.kind == "torch"
                    raise report.error(breakdown.verdict, layout, index, 0, is_torch) from None
        return Determinant(*(each.reshape(a.shape[:-2]).to(a.device) for each in found))

    def invert(self, a: torch.Tensor, request: Request) -> torch.Tensor:
        """Returns each member's inverse. Errors and warnings are those of a solve."""
        with self._lock:
            n = a.shape[-1]
            members, layout = self._checked(a, n if a.ndim == 2 else 1)
            like = a.new_empty((), dtype=members.dtype).expand(members.count, n, n)
            outcome, remaining = Outcome(layout, request, like), np.arange(members.count)
            if members.small and n <= library.LARGEST_ORDER:
                stack, limits = members.stack(), limits_for(n, None, request.is_float32, True)
                outcome.x, is_passed_on = library.inverses(stack, limits)
                if request.is_positive:  # which LU does not check
                    checked = members.small.solve(stack[..., :0], False, limits, False)
                    is_passed_on[checked.declined] = True
                remaining = is_passed_on.nonzero()[0]
            for index in remaining.tolist():
                try:
                    with np.errstate(all="ignore"):
                        answer = exact.invert(members.dispatcher(index, n, request))
                    outcome.take(index, answer, range(1))
                except Breakdown as breakdown:
                    outcome.give_up(index, breakdown.verdict)
            members.lost += outcome.lost_members
        if request.warns:
            report.warn_of(outcome.status, layout)
        inverses = outcome.solutions()
        for index in np.flatnonzero(outcome.status.lost).tolist():
            inverses[index] = torch.nan
        return inverses.reshape(a.shape).to(a.device).contiguous()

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


def _for_caller(result: torch.Tensor, a: torch.Tensor) -> torch.Tensor:
    """Returns a result on A's device, and not as a view, in which torch refuses some changes."""
    result = result if result.device == a.device else result.to(a.device)
    return result.detach() if result._is_view() else result


def _are_equal(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """Compares two stacks, of any types and devices, a few rows at a time."""
    if (ours.data_ptr(), ours.stride()[1:]) == (theirs.data_ptr(), theirs.stride()[1:]):
        return True
    chunks = row_chunks(ours.flatten(0, 1)[: ours.shape[1]])
    return all(torch.equal(ours[:, rows], theirs[:, rows].to(ours)) for rows in chunks)
