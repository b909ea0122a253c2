"""A's members on the route that was chosen for them, with whatever factors each has so far."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ssblast_gemm.runtime.arrays import wide_dtype
from ssblast_gemm.runtime.stopwatch import UNTIMED, Stopwatch
from ssblast_gemm.solver import report
from ssblast_gemm.solver.dispatch import guess
from ssblast_gemm.solver.dispatch.climb import Dispatcher
from ssblast_gemm.solver.dispatch.member import Member, place
from ssblast_gemm.solver.dispatch.outcome import Answer, Outcome
from ssblast_gemm.solver.factor.factors import Factors
from ssblast_gemm.solver.least_squares.member import TallMember, choose_tall_route
from ssblast_gemm.solver.matrix.matrix import Matrix
from ssblast_gemm.solver.matrix.placement import CPU, Route, is_plain, wide_copy
from ssblast_gemm.solver.planning.costs import MOST_PROGRAM_VECTORS, Problem
from ssblast_gemm.solver.small import triage
from ssblast_gemm.solver.small.findings import Findings, report_of
from ssblast_gemm.solver.small.route import choose_route, is_outgrown
from ssblast_gemm.solver.small.tries import SmallFactors
from ssblast_gemm.solver.status import Breakdown, Code, Verdict, limits_for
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


class _Remaining(NamedTuple):
    """The members that are left for the dispatcher, and b with zeros for any copy that is lost."""

    members: list[int]
    b: torch.Tensor


class Members:
    """The state of a ``Solver`` that has seen A. The solver holds its lock over every call."""

    small: SmallFactors | None = None
    #: A single matrix as a guess has placed it, which the dispatcher need not do again.
    _placed: Matrix | None = None
    #: The stream of a call that did not wait for the GPU, and so may still read the factors.
    _busy: torch.cuda.Stream | None = None

    def __init__(
        self,
        a: torch.Tensor,
        request: Request,
        keeps: Keeps,
        columns: int,
        watch: Stopwatch,
        held: Factors | None = None,
    ) -> None:
        """Detects the device and chooses the route. Nothing is factored yet.

        ``held`` are float64 factors of A, unscaled and on the host, which are tried first.
        """
        self._request, self._keeps, self._held = request, keeps, held
        lasts = keeps is Keeps.FOR_CALLER
        self.count, self.dtype = math.prod(a.shape[:-2]), wide_dtype(a)
        columns, solves = (1, _EXPECTED_SOLVES) if lasts else (columns, 1)
        ranks = request.route.spread.ranks.count if request.route.spread else None
        shape = a.shape[-1], columns, self.dtype.is_complex
        self.problem = problem = Problem(*shape, request.is_positive, solves, ranks)
        if request.is_least_squares:
            route = choose_tall_route(request, a, problem)
        else:
            route = choose_route(request.route, a, problem, self.count, request.precision)
        assert route.device is not None
        self.route, self.device = route, route.device
        a = a.detach() if keeps else a
        a = a.flatten(0, -3) if a.ndim > 3 else a
        if route.is_small:
            # The blocked route would copy a lasting matrix with such strides, so it may be changed.
            if not is_plain(a, self.device) or (lasts and a.ndim == 2 and a.stride(1) != 1):
                with watch.phase("copy"):
                    a = wide_copy(a, self.device)
            self.small = SmallFactors(a, request.is_positive, bool(keeps), route.info)
        self._matrices = a
        #: The members on the blocked route and those of least squares, if their factors are kept.
        self.blocked: dict[int, Member] = {}
        self.tall: dict[int, TallMember] = {}
        #: The members that have got NaN, of which the caller has been warned.
        self.lost: list[int] = []
        #: The members that these replace, while ``factorize`` may take over their factors.
        self.earlier: dict[int, Member] = {}

    def _matrix(self, index: int) -> torch.Tensor:
        matrix = self._matrices if self._matrices.ndim == 2 else self._matrices[index]
        return matrix.detach() if matrix.requires_grad else matrix

    def stack(self) -> torch.Tensor:
        """Returns all members along one axis, as the small route has them."""
        return self._matrices.detach().reshape(self.count, *self._matrices.shape[-2:])

    def solve_small(self, b: torch.Tensor, request: Request, watch: Stopwatch) -> Findings | None:
        """Tries all members at once, if they are on the small route and it suits b's columns."""
        small, problem, transposed = self.small, self.problem, request.op in "TH"
        if small is None:
            return None
        if not request.refines and (x := small.precondition(b, transposed)) is not None:
            return Findings(x, None, None)
        # ``factorize`` may not have foreseen so many columns. Its factors then only check A.
        columns = b.shape[-1] if b.ndim > 1 else 1
        only_checks = columns > problem.columns and is_outgrown(
            b.device, problem, self.count, columns
        )
        limits = limits_for(problem.n, request.tol, request.is_float32, has_margin=True)
        with watch.phase("small"):
            found = small.solve(
                b[..., :0] if only_checks else b, transposed, limits, request.wants_report
            )
        if found.codes is not None and found.codes.max() == Code.CHANGED:
            raise report.error(Verdict(Code.CHANGED))
        return None if only_checks else found

    def solve_by_guess(self, b: torch.Tensor, request: Request) -> Findings | None:
        """Tries for one matrix what has served last time, where a call asks for x alone."""
        asks_more = request.wants_report or request.is_least_squares or not request.refines
        if asks_more or self.count != 1 or self.small:
            return None
        if not 0 < (columns := b.numel() // self.problem.n) <= MOST_PROGRAM_VECTORS:
            return None
        rows, x = (b if columns == 1 else b.mT).contiguous(), None  # one column lies as a row does
        if self.blocked:
            x = guess.solve_again(self.blocked[0], request, rows, columns)
        elif not self._keeps and request.op == "N" and columns == self.problem.columns:
            self._placed = place(self._matrix(0), self.route, self.problem, request.precision)
            x = guess.solve(self._placed, self.problem, request, rows)
        return None if x is None else Findings(x if columns == 1 else x.mT, None, None)

    def sort_out(self, b: torch.Tensor, found: Findings | None, outcome: Outcome) -> _Remaining:
        """Gives the outcome what ``found`` has solved, and the members that are plainly lost."""
        layout, request, status = outcome.layout, outcome.request, outcome.status
        is_solved = found is not None and found.codes is None
        if (request.gives_nan or layout.shape) and b.numel() and request.refines and not is_solved:
            finite_b = triage.without_bad_copies(b, status)
            if finite_b is not b and not request.gives_nan:
                member, copy, verdict = status.first[True]
                raise report.error(verdict, layout, member, copy)
            if found and finite_b is not b and layout.copies > 1:
                found = self.solve_small(finite_b, request, UNTIMED)
            b = finite_b
        if found:
            outcome.x = layout.stacked(found.x)
            outcome.reports.append(report_of(found, request.is_positive))
        pending = found.declined if found else np.arange(layout.members)
        if request.gives_nan and len(pending):
            status.lost[self.lost] = True
            pending = pending[~status.lost[pending].all(1)] if layout.copies else pending
            if found and len(pending) > 1:
                matrices = self.stack()[torch.from_numpy(pending)]
                is_lost = triage.note_hopeless(matrices, pending, request.is_positive, status)
                outcome.lost_members += pending[is_lost].tolist()
                pending = pending[~is_lost]
        return _Remaining(pending.tolist(), b)

    def solver_of(
        self, index: int, columns: int, request: Request, watch: Stopwatch
    ) -> Callable[[torch.Tensor], Answer]:
        """Returns what solves one member for the rows of an array."""
        if not request.is_least_squares:
            dispatcher = self.dispatcher(index, columns, request, watch)
            return dispatcher.solve if request.refines else dispatcher.precondition
        tall = self.tall if self._keeps else {}
        if index not in tall:
            given = self._matrix(index)
            tall[index] = TallMember(given, self.route, self.problem, self._request, watch)
        return functools.partial(tall[index].solve, request=request, watch=watch)

    def dispatcher(
        self, index: int, columns: int, request: Request, watch: Stopwatch = UNTIMED
    ) -> Dispatcher:
        """Returns the dispatcher for a member, which is surveyed at first sight."""
        if self._busy and request.refines:
            self._busy.synchronize()
            self._busy = None
        if (member := self.blocked.get(index)) is None:
            route, n = self.route, self.problem.n
            suits_host = n * max(n, columns) <= _LARGEST_SENT_TO_HOST**2
            if route.is_small and self.count > 1 and suits_host:
                route = Route(CPU)
            options = self.problem, self._request.precision
            with watch.phase("copy"):
                matrix = self._placed or place(self._matrix(index), route, *options)
            member = Member(matrix, *options, watch, self.earlier.get(index))
            if self._held and route.device == CPU:
                member.adopt(self._held)
            if self._keeps:
                self.blocked[index] = member
        return Dispatcher(member, request, watch, bool(self._keeps))

    def note_stream(self) -> None:
        """Notes that work which reads the factors is queued, and that nobody has waited for it."""
        if self.device.type == "cuda":
            stream = torch.cuda.current_stream(self.device)
            if self._busy and self._busy != stream:
                stream.wait_stream(self._busy)
            self._busy = stream

    def check_small(self) -> None:
        """Raises ValueError if the matrices of the small route's kept factors have changed."""
        if self.small and self.small.is_factored:
            self.solve_small(self.stack()[..., :0], self._request, UNTIMED)

    def stacks(self, checks: bool) -> list[torch.Tensor]:
        """Returns what the factors are of, A or copies of it, as stacks of its members in order.

        With ``checks``, raises ValueError if those have changed.
        """
        if checks:
            self.check_small()
        if self.small or not self.count:
            return [self.stack()]
        try:
            for member in self.blocked.values() if checks else ():
                if member.matrix.is_callers:
                    member.matrix.check_unchanged()
        except Breakdown as breakdown:
            raise report.error(breakdown.verdict) from None
        matrices = ((self.tall or self.blocked)[index].matrix for index in range(self.count))
        return [(each.entries.T if each.is_transposed else each.entries)[None] for each in matrices]
