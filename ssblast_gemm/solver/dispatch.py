"""Climbs the plan's rungs until factors and refinement give an x that can be vouched for."""

from __future__ import annotations

import functools
import threading
from typing import NamedTuple

import torch
from numpy.linalg import LinAlgError
from scipy.linalg import LinAlgWarning

from ssblast_gemm.solver.backend import Backend
from ssblast_gemm.solver.factorization.factors import Breakdown
from ssblast_gemm.solver.planning.costs import Problem, first_run
from ssblast_gemm.solver.planning.memory import MemoryGuard
from ssblast_gemm.solver.planning.plan import Method, Rung, float64_rungs, make_plan
from ssblast_gemm.solver.planning.precisions import FP64, Precision
from ssblast_gemm.solver.refinement.refine import BASIS_BYTES, Request
from ssblast_gemm.solver.refinement.refiner import Refiner, Solution
from ssblast_gemm.solver.refinement.system import System
from ssblast_gemm.solver.report import Attempt, ConvergenceError, SolveReport, Stopwatch, warn
from ssblast_gemm.solver.scaling.equilibrate import Equilibrated


class Demand(NamedTuple):
    """What the caller asks of one solve."""

    #: Says whether a report is wanted, and times it.
    watch: Stopwatch
    tol: float | None = None
    fallback: bool = True
    transposed: bool = False


class Answer(NamedTuple):
    x: torch.Tensor
    doubt: str | None
    report: SolveReport | None


class Dispatcher:
    """A matrix, its plan, and the factors of the rung that has been reached."""

    def __init__(self, backend: Backend, problem: Problem, precision: Precision | None) -> None:
        """``precision`` is the first to try, or None to leave that to the plan."""
        self._backend, self._problem = backend, problem
        matrix = backend.equilibrate(problem, precision)
        plan = make_plan(backend.info, problem, matrix.profile, precision)
        if not (precision or backend.runs_as_stored(plan.rungs[0].precision)):
            plan = make_plan(backend.info, problem, matrix.profile, None, microscales=False)
        self._reason, backend.standby = plan.reason, plan.standby
        self._start_over(matrix, list(plan.rungs))
        self._failed: list[Attempt] = []
        self._may_rescale = not problem.is_positive
        self._lock = threading.RLock()

    def _start_over(self, matrix: Equilibrated, rungs: list[Rung]) -> None:
        self._matrix, self._rungs = matrix, rungs
        self._refiner: Refiner | None = None
        passes, vectors = self._backend.passes, self._backend.vectors
        self._system_for = functools.cache(functools.partial(System, matrix, passes, vectors))

    def solve(self, b: torch.Tensor, demand: Demand) -> Answer:
        """Solves for each row of b, and warns if x may be wrong."""
        needed = min(BASIS_BYTES, 128 * (b.numel() + b.shape[1]) * b.itemsize) + 4 * b.nbytes
        with self._lock, MemoryGuard("refinement", needed, b.device):
            try:
                answer = self._climb(b, demand)
            except ConvergenceError:
                raise
            except LinAlgError as error:
                if (rescaled := self._rescaled(b, demand, str(error))) is None:
                    raise
                answer = rescaled
            if answer.doubt:
                answer = self._rescaled(b, demand, answer.doubt) or answer
        if answer.doubt:
            warn(f"{answer.doubt}; x may be inaccurate", LinAlgWarning)
        return answer

    def _climb(self, b: torch.Tensor, demand: Demand) -> Answer:
        while True:
            rung = self._rungs[0]
            try:
                solution = self._attempt(rung, b, demand)
            except Breakdown as breakdown:
                self._give_up(str(breakdown), demand, rung.methods[1:])
                continue
            # No factors can do more about a doubt than float64 ones that have met the bound.
            is_final = len(self._rungs) == 1 or not (rung.patience or solution.refined.failure)
            if is_final or not solution.blames_factors:
                return self._answer(solution, demand)
            cause = solution.refined.failure or str(solution.doubt)
            del solution
            self._give_up(cause, demand, ())

    def _attempt(self, rung: Rung, b: torch.Tensor, demand: Demand) -> Solution:
        backend, watch = self._backend, demand.watch
        if self._refiner is None:
            with watch.phase("factor"):
                factors = backend.factor(self._matrix, rung)
                # Otherwise the host prepares refinement while the device factors.
                if watch.is_read:
                    factors.check()
            self._refiner = Refiner(factors, self._system_for)
        run = 1
        if rung.patience and not demand.tol:
            problem = self._problem._replace(columns=len(b) + (self._refiner.condition is None))
            run = first_run(backend.info, problem, rung.precision, self._matrix.profile.coupling)
        request = Request(
            demand.tol,
            rung.patience,
            demand.transposed,
            checks_definiteness=self._problem.is_positive and rung.precision is not FP64,
            run=run,
            may_give_up=bool(rung.patience and demand.fallback and not demand.tol),
            wants_estimates=watch.is_read,
        )
        with watch.phase("refine"):
            return self._refiner.solve(b, request)

    def _give_up(self, cause: str, demand: Demand, methods_left: tuple[Method, ...]) -> None:
        """Moves on to the rung's other methods, or else to the next rung."""
        rung = self._rungs[0]
        attempt = rung.attempt(cause)
        is_hermitian_part = rung.precision is FP64 and rung.patience
        if not (demand.fallback or methods_left or is_hermitian_part):
            raise ConvergenceError(f"{attempt}; fallback=True would go on to the next method")
        self._failed.append(attempt)
        self._refiner = None
        self._rungs[:1] = [rung._replace(methods=methods_left)] if methods_left else []

    def _rescaled(self, b: torch.Tensor, demand: Demand, cause: str) -> Answer | None:
        """Tries once, in float64, whether the cause was only a poor scaling. If it was not,
        returns None and goes back to the scaling before."""
        if not (self._may_rescale and self._rungs[0].precision is FP64):
            return None
        self._may_rescale = False
        with demand.watch.phase("survey"):
            matrix = self._backend.rescale(self._matrix)
        if matrix is None:
            return None
        before, failed = (self._matrix, self._rungs), list(self._failed)
        self._failed.append(self._rungs[0].attempt(f"{cause}, so A was rescaled by a matching"))
        self._start_over(matrix, float64_rungs(self._problem, matrix.profile))
        try:
            answer = self._climb(b, demand)
        except LinAlgError:
            answer = None
        if answer is None or answer.doubt:
            self._start_over(*before)
            self._failed = failed
            return None
        return answer

    def _answer(self, solution: Solution, demand: Demand) -> Answer:
        if not solution.is_finite:
            raise LinAlgError("x is not finite: it overflows float64, or A is singular")
        if not demand.watch.is_read:
            return Answer(solution.x, solution.doubt, None)
        assert self._refiner is not None and self._refiner.condition is not None
        with demand.watch.phase("condition"):
            rcond = self._refiner.condition.rcond
        rung, refined = self._rungs[0], solution.refined
        report = SolveReport(
            precision=rung.precision.name,
            device=str(solution.x.device),
            iterations=len(refined.history),
            backward_error=refined.backward_error,
            history=tuple(refined.history),
            rcond=rcond,
            attempts=(*self._failed, rung.attempt(refined.failure or "converged")),
            kernels=tuple(self._backend.kernels),
            reason=self._reason,
            seconds=dict(demand.watch.seconds),
            forward_error=solution.forward_error,
        )
        return Answer(solution.x, solution.doubt, report)
