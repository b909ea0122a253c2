"""The one object that holds A's factors, whatever A's shape, route or number of ranks."""

from __future__ import annotations

import enum
import functools
import math
import threading
from collections.abc import Callable

import numpy as np
import torch

from ssblast_gemm.runtime.arrays import CPU, wide_dtype
from ssblast_gemm.runtime.stopwatch import UNTIMED, Stopwatch
from ssblast_gemm.solver import report
from ssblast_gemm.solver.broadcast import Layout, layout_of
from ssblast_gemm.solver.dispatch import exact, guess
from ssblast_gemm.solver.dispatch.climb import Dispatcher
from ssblast_gemm.solver.dispatch.member import Member, place
from ssblast_gemm.solver.dispatch.outcome import Answer, Outcome
from ssblast_gemm.solver.dispatch.unwatched import UnwatchedFactors, gpu_for
from ssblast_gemm.solver.factor.determinant import Determinant
from ssblast_gemm.solver.factor.factors import Factors
from ssblast_gemm.solver.least_squares.member import TallMember, choose_tall_route
from ssblast_gemm.solver.matrix.matrix import Matrix
from ssblast_gemm.solver.matrix.placement import is_plain, wide_copy
from ssblast_gemm.solver.matrix.scaled import are_equal
from ssblast_gemm.solver.planning.costs import MOST_PROGRAM_VECTORS, Problem
from ssblast_gemm.solver.small import library, tries
from ssblast_gemm.solver.small.findings import Findings, Stack
from ssblast_gemm.solver.small.kernel import KernelStack
from ssblast_gemm.solver.small.route import choose_route, is_outgrown, route_after
from ssblast_gemm.solver.small.twin import TwinStack
from ssblast_gemm.solver.status import Breakdown, Code, Verdict, limits_for
from ssblast_gemm.solver.validate import Request

#: What ``factorize`` plans for.
_EXPECTED_SOLVES = 4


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

    #: None until a call has brought A.
    device: torch.device | None = None
    _small: Stack | None = None
    _unwatched: UnwatchedFactors | None = None
    #: A single matrix as a guess has placed it, which the dispatcher need not do again.
    _placed: Matrix | None = None
    #: The stream of a call that did not wait for the GPU, and so may still read the factors.
    _busy: torch.cuda.Stream | None = None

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
        self._of_stacks: dict[torch.Size, Solver] = {}
        #: The members on the blocked route and those of least squares, if their factors are kept.
        self._blocked: dict[int, Member] = {}
        self.tall: dict[int, TallMember] = {}

    def forget(self) -> None:
        """Drops all factors, so that the next call starts afresh."""
        self.device = self._small = self._unwatched = None
        self._blocked, self.tall = {}, {}

    def of_stack(self, shape: torch.Size) -> Solver:
        """Returns the solver of the stack that A is one member of under ``vmap``."""
        return self._of_stacks.setdefault(shape, Solver(self.request, self._keeps))

    def factor(self, a: torch.Tensor) -> None:
        """Makes the factors of a solver that keeps them for the caller."""
        with self._lock:
            self._begin(a)

    def _begin(self, a: torch.Tensor, columns: int = 1, watch: Stopwatch = UNTIMED) -> None:
        """Takes A, detects the device and chooses the route."""
        request, shape, lasts = self.request, a.shape, self._keeps is Keeps.FOR_CALLER
        self._count, self._dtype = math.prod(shape[:-2]), wide_dtype(a)
        columns, solves = (1, _EXPECTED_SOLVES) if lasts else (columns, 1)
        ranks = request.route.spread.ranks.count if request.route.spread else None
        kind = self._dtype.is_complex, request.is_positive
        self._problem = problem = Problem(shape[-1], columns, *kind, solves, ranks)
        if request.is_least_squares:
            route = choose_tall_route(request, a, problem)
        else:
            route = choose_route(request.route, a, problem, self._count, request.precision)
        assert route.device is not None
        given = a = a.detach() if self._keeps else a
        a = a.flatten(0, -3) if len(shape) > 3 else a
        if route.is_small:
            # The blocked route would copy a lasting matrix with such strides, so it may be changed.
            if not is_plain(a, route.device) or (lasts and a.ndim == 2 and a.stride(1) != 1):
                watch.begin("copy")
                a = wide_copy(a, route.device)
            stack = KernelStack if (route.info.is_gpu if route.info else a.is_cuda) else TwinStack
            self._small = stack(a, request.is_positive, bool(self._keeps))
        self._matrices, self._route, self.device = a, route, route.device
        #: The members that have got NaN, of which the caller has been warned.
        self._lost: list[int] = []
        if lasts:
            self._show_regular(given)

    def _show_regular(self, a: torch.Tensor) -> None:
        """Makes factors for the caller at once. If they fail, nothing of them is kept."""
        has_succeeded = False
        try:
            self.solve(a, a.new_empty((a.shape[-1], 0)), self.request)
            has_succeeded = True
        finally:
            self._earlier = None
            if not has_succeeded:
                self.forget()
        if self._count == len(self._blocked) == 1:
            self._small = None  # it would pass the matrix on at every solve

    def solve(
        self, a: torch.Tensor, b: torch.Tensor, request: Request
    ) -> tuple[torch.Tensor, report.SolveReport | torch.Tensor | None]:
        """Solves op(A) x = b for checked tensors of any shape, type and device.

        With x comes the report or the codes, if the request wants either.
        """
        op = request.op
        shape = a.mT.shape if request.is_least_squares and op in "TH" else a.shape
        # Across ranks, ``a`` is only this rank's rows.
        layout = layout_of((shape[1],) * 2 if request.route.spread else shape, b.shape)
        watch = Stopwatch() if request.wants_report else UNTIMED
        with self._lock:
            if request.wants_codes and (unwatched := self._unwatched_for(a, layout, request)):
                x, codes = unwatched.solve(b.detach(), layout, op)
                return _for_caller(x, a), _for_caller(codes, a)
            if self.device is None:
                self._begin(a, layout.columns, watch)
            elif request.needs_full_rank and self.tall:
                self.check_copies(a)  # since a derivative by a tall or wide A reads A itself
            b = b.detach() if self._keeps else b
            columns = layout.fold(b, self._dtype, self.device, op)
            at_once = self._solve_small if self._small else self._solve_by_guess
            found = at_once(columns, request, watch)
            is_solved = found is not None and found.codes is None
            if found and is_solved and not (request.wants_codes or request.wants_report):
                return _for_caller(layout.unfold(found.x, b, op), a), None

            given = layout.stacked(columns)
            width = given.shape[2]
            outcome = Outcome(layout, request, given, (shape[-1], width), self._lost)
            columns = given if is_solved else outcome.without_bad_copies(given)
            if found and columns is not given and layout.copies > 1:
                found = self._solve_small(columns, request)
            for index in outcome.sort_out(found, self._matrices):
                solve = None  # which frees the last member's factors, unless they are kept
                try:
                    # Under NumPy 1, to set the default state would undo that of other threads.
                    with np.errstate(all="ignore"):  # whatever the caller has told NumPy
                        if request.is_least_squares:
                            solve = self._tall_solver(index, request, watch)
                        else:
                            solve = self._dispatcher(index, width, request, watch).ready_for(width)
                        for run in outcome.runs(index):
                            outcome.take(index, solve(columns[index, :, run].T), run)
                except Breakdown as breakdown:
                    outcome.take(index, Answer(None, breakdown.verdict))
            if not request.refines and columns.is_cuda:
                self._note_stream(torch.cuda.current_stream(columns.device))
        x = _for_caller(layout.unfold(outcome.solutions(), b, op, outcome.status.lost), a)
        if request.wants_codes:
            return x, _for_caller(outcome.codes(), a)
        report.warn_of(outcome.status, layout)
        return x, outcome.report(watch) if request.wants_report else None

    def _solve_small(
        self, b: torch.Tensor, request: Request, watch: Stopwatch = UNTIMED
    ) -> Findings | None:
        """Tries all members at once, if the small route suits b's columns."""
        small, problem, transposed = self._small, self._problem, request.op in "TH"
        assert small is not None
        if not request.refines and (x := small.precondition(b, transposed)) is not None:
            return Findings(x, None, None)
        # ``factorize`` may not have foreseen so many columns. Its factors then only check A.
        columns = b.shape[-1] if b.ndim > 1 else 1
        if columns > problem.columns and is_outgrown(b.device, problem, self._count, columns):
            self._solve_small(b[..., :0], request, watch)
            return None
        limits = limits_for(problem.n, request.tol, request.is_float32, True)
        watch.begin("small")
        return tries.solve(small, b, transposed, limits, request.wants_report)

    def _solve_by_guess(self, b: torch.Tensor, request: Request, _: Stopwatch) -> Findings | None:
        """Tries for one matrix what has served last time, where a call asks for x alone."""
        problem, columns = self._problem, b.numel() // self._problem.n
        asks_more = request.wants_report or request.is_least_squares or not request.refines
        if asks_more or self._count != 1 or not 0 < columns <= MOST_PROGRAM_VECTORS:
            return None
        rows, x = (b if columns == 1 else b.mT).contiguous(), None  # one column lies as a row does
        if self._blocked:
            x = guess.solve_again(self._blocked[0], request, rows, columns)
        elif not self._keeps and request.op == "N" and columns == problem.columns:
            self._placed = place(self._matrix(0), self._route, problem, request.precision)
            x = guess.solve(self._placed, problem, request, rows)
        return None if x is None else Findings(x if columns == 1 else x.mT, None, None)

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

    def _dispatcher(
        self, index: int, columns: int, request: Request, watch: Stopwatch = UNTIMED
    ) -> Dispatcher:
        """Returns the dispatcher for a member, which is surveyed at first sight."""
        if self._busy and request.refines:
            self._busy.synchronize()
            self._busy = None
        if (member := self._blocked.get(index)) is None:
            options = self._problem, self.request.precision
            route = route_after(self._route, self._problem.n, self._count, columns)
            watch.begin("copy")
            matrix = self._placed or place(self._matrix(index), route, *options)
            earlier = self._earlier._blocked.get(index) if self._earlier else None
            member = Member(matrix, *options, watch, earlier)
            if self._held and route.device == CPU:
                member.adopt(self._held)
            if self._keeps:
                self._blocked[index] = member
        return Dispatcher(member, request, watch, bool(self._keeps))

    def _tall_solver(
        self, index: int, request: Request, watch: Stopwatch
    ) -> Callable[[torch.Tensor], Answer]:
        tall, given = self.tall if self._keeps else {}, self._matrix(index)
        if index not in tall:
            tall[index] = TallMember(given, self._route, self._problem, self.request, watch)
        return functools.partial(tall[index].solve, request=request, watch=watch)

    def _note_stream(self, stream: torch.cuda.Stream) -> None:
        """Notes that work which reads the factors is queued, and that nobody has waited for it."""
        if self._busy and self._busy != stream:
            stream.wait_stream(self._busy)
        self._busy = stream

    def determinant(self, a: torch.Tensor, atol: float | None) -> Determinant:
        """Returns each member's determinant, shaped like A's leading axes."""
        with self._lock:
            layout = self._checked(a, 1)
            if self._small and a.shape[-1] <= library.LARGEST_ORDER:
                found, pending = library.determinants(self._stack())
            else:
                pending = np.arange(self._count)
                found = Determinant.of(a.new_zeros((self._count, 1), dtype=self._dtype), 0)
            for index in pending.tolist():
                try:
                    own = exact.determinant(self._dispatcher(index, 0, self.request), atol)
                    found.mantissa[index], found.exponent[index] = own
                except Breakdown as breakdown:
                    is_torch = self.request.kind == "torch"
                    raise report.error(breakdown.verdict, layout, index, 0, is_torch) from None
        return Determinant(*(each.reshape(a.shape[:-2]).to(a.device) for each in found))

    def invert(self, a: torch.Tensor, request: Request) -> torch.Tensor:
        """Returns each member's inverse. Errors and warnings are those of a solve."""
        with self._lock:
            n = a.shape[-1]
            layout = self._checked(a, n if a.ndim == 2 else 1)
            like = a.new_empty((), dtype=self._dtype)
            outcome = Outcome(layout, request, like, (n, n), self._lost)
            pending = np.arange(self._count)
            if self._small and n <= library.LARGEST_ORDER:
                stack, limits = self._stack(), limits_for(n, None, request.is_float32, True)
                outcome.x, is_passed_on = library.inverses(stack, limits)
                if request.is_positive:  # which LU does not check
                    checked = tries.solve(self._small, stack[..., :0], False, limits, False)
                    is_passed_on[checked.declined] = True
                pending = is_passed_on.nonzero()[0]
            for index in pending.tolist():
                try:
                    with np.errstate(all="ignore"):
                        outcome.take(index, exact.invert(self._dispatcher(index, n, request)))
                except Breakdown as breakdown:
                    outcome.take(index, Answer(None, breakdown.verdict))
        if request.warns:
            report.warn_of(outcome.status, layout)
        inverses = outcome.solutions()
        for index in np.flatnonzero(outcome.status.lost).tolist():
            inverses[index] = torch.nan
        return inverses.reshape(a.shape).to(a.device).contiguous()

    def _checked(self, a: torch.Tensor, columns: int) -> Layout:
        """Begins if need be, and else checks that the small route's matrices have not changed."""
        if self.device is None:
            self._begin(a, columns)
        else:
            self._check_small()
        n = a.shape[-1]
        return layout_of((*a.shape[:-2], n, n), (n,))

    def _check_small(self) -> None:
        if self._small and self._small.is_factored:
            self._solve_small(self._stack()[..., :0], self.request)

    def _matrix(self, index: int) -> torch.Tensor:
        matrix = self._matrices if self._matrices.ndim == 2 else self._matrices[index]
        return matrix.detach() if matrix.requires_grad else matrix

    def _stack(self) -> torch.Tensor:
        return _along_one_axis(self._matrices)

    def stacks(self, a: torch.Tensor, checks: bool) -> list[torch.Tensor]:
        """Returns what the factors are of, A or copies of it, as stacks of its members in order.

        With ``checks``, raises ValueError if those have changed.
        """
        with self._lock:
            if self.device is None:
                return [_along_one_axis(a)]
            if checks:
                self._check_small()
            if self._small or not self._count:
                return [self._stack()]
            matrices = [(self.tall or self._blocked)[i].matrix for i in range(self._count)]
            try:
                for member in self._blocked.values() if checks else ():
                    if member.matrix.is_callers:
                        member.matrix.check_unchanged()
            except Breakdown as breakdown:
                raise report.error(breakdown.verdict) from None
        return [(each.entries.T if each.is_transposed else each.entries)[None] for each in matrices]

    def check_copies(self, a: torch.Tensor) -> None:
        """Raises ValueError if the factors are of a copy of A, and A no longer equals it."""
        stacks = self.stacks(a, checks=False)
        given = _along_one_axis(a).split([len(each) for each in stacks])
        if not all(map(are_equal, stacks, given)):
            raise report.error(Verdict(Code.CHANGED))


def _along_one_axis(a: torch.Tensor) -> torch.Tensor:
    return a.detach().reshape(math.prod(a.shape[:-2]), *a.shape[-2:])


def _for_caller(result: torch.Tensor, a: torch.Tensor) -> torch.Tensor:
    """Returns a result on A's device, and not as a view, in which torch refuses some changes."""
    result = result if result.device == a.device else result.to(a.device)
    return result.detach() if result._is_view() else result
