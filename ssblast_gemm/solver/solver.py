"""The one object that holds A's factors, whatever A's shape, route or number of ranks."""

from __future__ import annotations

import enum
import functools
import math
import threading
from collections.abc import Callable

import numpy as np
import torch

from ssblast_gemm.runtime.arrays import wide_dtype
from ssblast_gemm.runtime.stopwatch import UNTIMED, Stopwatch
from ssblast_gemm.solver import report
from ssblast_gemm.solver.broadcast import Layout, layout_of
from ssblast_gemm.solver.dispatch import exact, guess
from ssblast_gemm.solver.dispatch.climb import Answer, Dispatcher
from ssblast_gemm.solver.dispatch.member import Member, place
from ssblast_gemm.solver.factor.determinant import Determinant
from ssblast_gemm.solver.factor.factors import Factors
from ssblast_gemm.solver.least_squares.member import TallMember, choose_tall_route
from ssblast_gemm.solver.matrix.matrix import Matrix
from ssblast_gemm.solver.matrix.passes import row_chunks
from ssblast_gemm.solver.matrix.placement import CPU, Route, is_plain, wide_copy
from ssblast_gemm.solver.planning.costs import PROGRAM_VECTORS, Problem
from ssblast_gemm.solver.report import SolveReport
from ssblast_gemm.solver.small import library, triage
from ssblast_gemm.solver.small.findings import Findings, report_of
from ssblast_gemm.solver.small.route import choose_route, is_outgrown
from ssblast_gemm.solver.small.tries import SmallFactors
from ssblast_gemm.solver.status import FINE, Breakdown, Code, Status, Verdict, limits_for
from ssblast_gemm.solver.unwatched import UnwatchedFactors, gpu_for
from ssblast_gemm.solver.validate import Request

#: What ``factorize`` plans for.
_EXPECTED_SOLVES = 4
#: The blocked route is quicker on the CPU up to this order, and compiles nothing there.
_LARGEST_SENT_TO_HOST = 256


class Keeps(enum.IntEnum):
    """How long a solver's factors are to serve."""

    ONE_CALL = 0
    FOR_DERIVATIVES = 1
    FOR_CALLER = 2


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
        self.route: Route | None = None
        self._small: SmallFactors | None = None
        self._members: dict[int, Member] = {}
        #: A single matrix as a guess has placed it, which the dispatcher need not do again.
        self._placed: Matrix | None = None
        #: The members of a least-squares solve, if their factors are kept.
        self.tall_members: dict[int, TallMember] = {}
        self._unwatched: UnwatchedFactors | None = None
        #: The members that have got NaN, of which the caller has been warned.
        self._lost: list[int] = []
        #: The stream of a call that did not wait for the GPU, and so may still read the factors.
        self._busy: torch.cuda.Stream | None = None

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
            route = self.route or self._begin(a, layout.columns, watch)
            columns = layout.fold(
                b.detach() if self._keeps else b, self._dtype, route.device, request.op
            )
            found = self._solve_small(columns, request, watch) or self._guess(columns, request)
            if found and found.codes is None and not request.wants_codes:
                described = (
                    report.of_call([self._report_of(found)], watch, route.device, (), a.shape[-1])
                    if request.wants_report
                    else None
                )
                fine = layout.unfold(found.x, b, request.op)
                return fine if fine.device == a.device else fine.to(a.device), described

            status, columns = Status(layout.members, layout.copies), layout.stacked(columns)
            columns, found, pending = self._sort_out(columns, found, layout, request, status)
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
                        solve = solve or self._solver_of(index, len(rows), request, watch)
                        answer = solve(rows)
                    except Breakdown as breakdown:
                        answer = Answer(None, breakdown.verdict)
                    if answer.verdict.code is Code.OVERFLOWS and (half := len(copies) // 2):
                        runs += copies[half:], copies[:half]  # so that one copy spoils no other
                    elif self._accept(index, answer, layout, request, status, copies):
                        x = _with_member(x, index, answer, like, copies.start * width)
                        reports.append(answer.report)
            self._note_stream(request)
        x = layout.unfold(torch.empty_like(like) if x is None else x, b, request.op, status.lost)
        if request.wants_codes:
            codes = layout.spread(torch.from_numpy(status.codes))
            return x.to(a.device), codes.to(a.device, torch.int32)
        report.warn_of(status, layout)
        described = (
            report.of_call(
                reports,
                watch,
                route.device,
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

    def _begin(self, a: torch.Tensor, columns: int = 1, watch: Stopwatch = UNTIMED) -> Route:
        """Detects the device and chooses the route. Factors for the caller are made at once."""
        request, n, lasts = self.request, a.shape[-1], self._keeps is Keeps.FOR_CALLER
        self._count, self._dtype = math.prod(a.shape[:-2]), wide_dtype(a)
        columns, solves = (1, _EXPECTED_SOLVES) if lasts else (columns, 1)
        ranks = request.route.spread.ranks.count if request.route.spread else None
        self._problem = Problem(n, columns, a.is_complex(), request.is_positive, solves, ranks)
        if request.is_least_squares:
            route = choose_tall_route(request, a, self._problem)
        else:
            route = choose_route(request.route, a, self._problem, self._count, request.precision)
        assert route.device is not None
        given = a = a.detach() if self._keeps else a
        a = a.flatten(0, -3) if a.ndim > 3 else a
        # The blocked route would copy a lasting matrix with such strides, so it may be changed.
        if route.is_small and (
            not is_plain(a, route.device) or (lasts and a.ndim == 2 and a.stride(1) != 1)
        ):
            with watch.phase("copy"):
                a = wide_copy(a, route.device)
        self._matrices, self.route = a, route
        if route.is_small:
            self._small = SmallFactors(a, request.is_positive, bool(self._keeps), route.info)
        if lasts:
            self._show_regular(given)
        return route

    def _show_regular(self, a: torch.Tensor) -> None:
        """Shows that each member is regular, on factors that later calls use."""
        has_succeeded = False
        try:
            self.solve(a, a.new_empty((a.shape[-1], 0)), self.request)
            has_succeeded = True
        finally:
            self._earlier = None
            if not has_succeeded:
                self.forget()
        if self._count == len(self._members) == 1:
            self._small = None  # it would pass the matrix on at every solve

    def _layout(self, a: torch.Tensor, b_shape: tuple[int, ...]) -> Layout:
        """Across ranks, ``a`` is only this rank's rows."""
        return layout_of((a.shape[1],) * 2 if self.request.route.spread else a.shape, b_shape)

    def _solve_small(self, b: torch.Tensor, request: Request, watch: Stopwatch) -> Findings | None:
        """Tries all members at once, if they are on the small route and it suits b's columns."""
        if self._small is None:
            return None
        if (
            not request.refines
            and (x := self._small.precondition(b, request.op in "TH")) is not None
        ):
            return Findings(x, None, None)
        problem, columns = self._problem, b.shape[-1] if b.ndim > 1 else 1
        # ``factorize`` has not foreseen so many columns. Its factors then only check A.
        only_checks = columns > problem.columns and is_outgrown(
            b.device, problem, self._count, columns
        )
        limits = limits_for(problem.n, request.tol, request.is_float32, has_margin=True)
        with watch.phase("small"):
            found = self._small.solve(
                b[..., :0] if only_checks else b, request.op in "TH", limits, request.wants_report
            )
        if found.codes is not None and found.codes.max() == Code.CHANGED:
            raise report.error(Verdict(Code.CHANGED))
        return None if only_checks else found

    def _guess(self, b: torch.Tensor, request: Request) -> Findings | None:
        """Tries for one matrix what has served last time, where a call asks for x alone."""
        assert self.route is not None
        asks_more = request.wants_report or request.is_least_squares or not request.refines
        if asks_more or self._count != 1 or self._small or b.ndim > 2:
            return None
        if not 0 < (columns := b.numel() // self._problem.n) <= PROGRAM_VECTORS:
            return None
        rows, x = (b if columns == 1 else b.T).contiguous(), None  # one column lies as a row does
        if self._members:
            x = guess.solve_again(self._members[0], request, rows, columns)
        elif not self._keeps and request.op == "N" and columns == self._problem.columns:
            self._placed = place(self._matrix(0), self.route, self._problem, request.precision)
            x = guess.solve(self._placed, self._problem, request, rows)
        return None if x is None else Findings(x if columns == 1 else x.T, None, None)

    def _sort_out(
        self,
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
                found = self._solve_small(finite_b, request, UNTIMED)
            b = finite_b
        pending = found.declined if found else np.arange(layout.members)
        if request.gives_nan and len(pending):
            status.lost[self._lost] = True
            pending = pending[~status.lost[pending].all(1)] if layout.copies else pending
            if found and len(pending) > 1:
                matrices = self._matrices[torch.from_numpy(pending)]
                is_lost = triage.note_hopeless(matrices, pending, request.is_positive, status)
                self._lost += pending[is_lost].tolist()
                pending = pending[~is_lost]
        return b, found, pending.tolist()

    def _solver_of(
        self, index: int, columns: int, request: Request, watch: Stopwatch
    ) -> Callable[[torch.Tensor], Answer]:
        """Returns what solves one member for the rows of an array."""
        if request.is_least_squares:
            assert self.route is not None
            given = self._matrix(index)
            members = self.tall_members if self._keeps else {}
            if index not in members:
                members[index] = TallMember(given, self.route, self._problem, self.request, watch)
            return functools.partial(members[index].solve, request=request, watch=watch)
        dispatcher = self._dispatcher(index, request, watch, columns)
        return dispatcher.solve if request.refines else dispatcher.precondition

    def _dispatcher(
        self, index: int, request: Request, watch: Stopwatch, columns: int
    ) -> Dispatcher:
        """Returns the dispatcher for a member, which is surveyed at first sight."""
        route, n, member = self.route, self._problem.n, self._members.get(index)
        assert route is not None
        if self._busy and request.refines:
            self._busy.synchronize()
            self._busy = None
        if member is None:
            if (
                route.is_small
                and self._count > 1
                and n * max(n, columns) <= _LARGEST_SENT_TO_HOST**2
            ):
                route = Route(CPU)
            earlier = self._earlier._members.get(index) if self._earlier else None
            options = self._problem, self.request.precision
            with watch.phase("copy"):
                matrix = self._placed or place(self._matrix(index), route, *options)
            member = Member(matrix, *options, watch, earlier)
            if self.held and route.device == CPU:
                member.adopt(self.held)
            if self._keeps:
                self._members[index] = member
        return Dispatcher(member, request, watch, bool(self._keeps))

    def _note_stream(self, request: Request) -> None:
        assert self.route is not None and self.route.device is not None
        if not request.refines and self.route.device.type == "cuda":
            stream = torch.cuda.current_stream(self.route.device)
            if self._busy and self._busy != stream:
                stream.wait_stream(self._busy)
            self._busy = stream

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
            else report_of(found, self._problem.is_positive)
        )

    def determinant(self, a: torch.Tensor, atol: float | None) -> Determinant:
        """Returns each member's determinant, shaped like A's leading axes."""
        with self._lock:
            layout = self._prepare(a, 1)
            if self._small and a.shape[-1] <= library.LARGEST_ORDER:
                found, pending = library.determinants(self._stack())
            else:
                pending = np.arange(self._count)
                found = Determinant.of(a.new_zeros((self._count, 1), dtype=self._dtype), 0)
            for index in pending.tolist():
                try:
                    own = exact.determinant(self._dispatcher(index, self.request, UNTIMED, 0), atol)
                    found.mantissa[index], found.exponent[index] = own
                except Breakdown as breakdown:
                    self._accept(
                        index, Answer(None, breakdown.verdict), layout, self.request, Status(0, 0)
                    )
        return Determinant(*(each.reshape(a.shape[:-2]).to(a.device) for each in found))

    def invert(self, a: torch.Tensor, request: Request) -> torch.Tensor:
        """Returns each member's inverse. Errors and warnings are those of a solve."""
        with self._lock:
            layout, n = self._prepare(a, a.shape[-1] if a.ndim == 2 else 1), a.shape[-1]
            status, x, pending = Status(self._count, 1), None, np.arange(self._count)
            if self._small and n <= library.LARGEST_ORDER:
                limits = limits_for(n, None, request.is_float32, has_margin=True)
                x, is_passed_on = library.inverses(self._stack(), limits)
                if request.is_positive:  # which LU does not check
                    is_passed_on[
                        self._small.solve(self._stack()[..., :0], False, limits, False).declined
                    ] = True
                pending = is_passed_on.nonzero()[0]
            like = a.new_empty((), dtype=self._dtype).expand(self._count, n, n)
            for index in pending.tolist():
                try:
                    answer = exact.invert(self._dispatcher(index, request, UNTIMED, n))
                except Breakdown as breakdown:
                    answer = Answer(None, breakdown.verdict)
                if not self._accept(index, answer, layout, request, status):
                    answer = Answer(like.new_full((n, n), torch.nan))
                assert answer.x is not None
                x = _with_member(x, index, Answer(answer.x.T), like)
        if request.warns:
            report.warn_of(status, layout)
        return (like if x is None else x).reshape(a.shape).to(a.device).contiguous()

    def _prepare(self, a: torch.Tensor, columns: int) -> Layout:
        """Begins if need be, and checks that the small route's matrices have not changed."""
        if self.route is None:
            self._begin(a, columns)
        elif self._small and self._small.is_factored:
            self._solve_small(self._stack()[..., :0], self.request, UNTIMED)
        return self._layout(a, (a.shape[-1],))

    def _matrix(self, index: int) -> torch.Tensor:
        matrix = self._matrices if self._matrices.ndim == 2 else self._matrices[index]
        return matrix.detach() if matrix.requires_grad else matrix

    def _stack(self) -> torch.Tensor:
        return self._matrices.detach().reshape(self._count, *self._matrices.shape[-2:])

    def stacks(self, a: torch.Tensor, checks: bool) -> list[torch.Tensor]:
        """Returns what the factors are of, A or copies of it, as stacks of its members in order.

        With ``checks``, raises ValueError if those have changed.
        """
        with self._lock:
            if self.route is None:
                return [a.detach().reshape(math.prod(a.shape[:-2]), *a.shape[-2:])]
            if checks:
                self._prepare(a, 0)
            if self._small or not self._count:
                return [self._stack()]
            matrices = [self._members[index].matrix for index in range(self._count)]
            try:
                for matrix in matrices if checks else ():
                    if matrix.is_callers:
                        matrix.check_unchanged()
            except Breakdown as breakdown:
                raise report.error(breakdown.verdict) from None
        return [(each.entries.T if each.is_transposed else each.entries)[None] for each in matrices]

    def check_copies(self, a: torch.Tensor) -> None:
        """Raises ValueError if the factors are of a copy of A, and A no longer equals it."""
        stacks = self.stacks(a, checks=False)
        given = a.detach().reshape(-1, *a.shape[-2:]).split([len(each) for each in stacks])
        for ours, theirs in zip(stacks, given, strict=True):
            if (ours.data_ptr(), ours.stride()[1:]) != (theirs.data_ptr(), theirs.stride()[1:]):
                pairs = (
                    (ours[:, rows], theirs[:, rows])
                    for rows in row_chunks(ours.flatten(0, 1)[: a.shape[-2]])
                )
                if not all(torch.equal(some, others.to(some)) for some, others in pairs):
                    raise report.error(Verdict(Code.CHANGED))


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
