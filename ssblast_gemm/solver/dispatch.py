"""Climbs the plan's rungs until factors and refinement give an x that can be vouched for."""

from __future__ import annotations

import dataclasses
import functools
import threading
from typing import NamedTuple

import numpy as np
import torch
from numpy.linalg import LinAlgError

from ssblast_gemm.runtime.integers import ceil_div
from ssblast_gemm.solver.backend import Backend
from ssblast_gemm.solver.factorization.factors import Breakdown, Doomed, NotDefinite
from ssblast_gemm.solver.planning.costs import Problem, first_run, is_stationary
from ssblast_gemm.solver.planning.forecast import evidence_of
from ssblast_gemm.solver.planning.memory import MemoryGuard
from ssblast_gemm.solver.planning.plan import (
    Method,
    Rung,
    Situation,
    better_factors,
    cholesky_pays,
    float64_rungs,
    make_plan,
    plan_after,
)
from ssblast_gemm.solver.planning.precisions import FP64, Precision
from ssblast_gemm.solver.refinement.refine import BASIS_BYTES, Request
from ssblast_gemm.solver.refinement.refiner import Refiner, Solution
from ssblast_gemm.solver.refinement.system import System
from ssblast_gemm.solver.report import Attempt, ConvergenceError, SolveReport, Stopwatch
from ssblast_gemm.solver.scaling.equilibrate import Equilibrated
from ssblast_gemm.solver.validate import check_finite

#: Right-hand sides go in slabs of n² bytes, but no smaller than this on a CPU and on a GPU, and no
#: larger than the last. Refinement holds about eight arrays of that size.
_SLAB_BYTES, _LARGEST_SLAB = (8 << 20, 48 << 20), 256 << 20
#: From this order, a wasted factorization would cost far more than a look at b before it.
_SMALLEST_CHECKED_FIRST = 8192


class Demand(NamedTuple):
    """What the caller asks of one solve."""

    #: Says whether a report is wanted, and times it.
    watch: Stopwatch
    tol: float | None = None
    fallback: bool = True
    transposed: bool = False
    #: False for ``precondition``.
    refines: bool = True


class Answer(NamedTuple):
    x: torch.Tensor
    doubt: str | None
    report: SolveReport | None


class _Failure(NamedTuple):
    """Why an attempt has ended."""

    cause: str
    #: The sizes of its pivots, as far as they are known.
    pivots: np.ndarray | None
    is_doomed: bool = False
    #: Whether another method may succeed in the same precision.
    blames_method: bool = False


def _plain(b: torch.Tensor) -> torch.Tensor:
    return b.contiguous().resolve_conj().resolve_neg()


def _merged(reports: list[SolveReport]) -> SolveReport:
    """Describes the worst of several slabs, and the factors that served the last."""
    longest = max(reports, key=lambda report: report.iterations)
    return dataclasses.replace(
        reports[-1],
        iterations=longest.iterations,
        history=longest.history,
        backward_error=max(report.backward_error for report in reports),
        forward_error=max(report.forward_error for report in reports),
    )


class Dispatcher:
    """A matrix, its plan, and the factors of the rung that has been reached."""

    def __init__(self, backend: Backend, problem: Problem, precision: Precision | None) -> None:
        """``precision`` is the first to try, or None to leave that to the plan."""
        self._backend, self._lock = backend, threading.RLock()
        matrix = backend.equilibrate(problem, precision)
        self._use(matrix, Situation(backend.info, problem, matrix.profile))
        self._may_rescale = not problem.is_positive
        self._may_guess = not (problem.is_positive or precision) and bool(
            matrix.survey.looks_hermitian
        )
        if self._may_guess and cholesky_pays(self._situation):
            self._guess_positive()
        plan = make_plan(self._situation, precision)
        if not (precision or backend.runs_as_stored(plan.rungs[0].precision)):
            plan = make_plan(self._situation._replace(microscales=False), None)
        self._rungs, self._reason, backend.standby = plan
        self._failed: list[Attempt] = []
        #: The seconds that better factors would have saved so far.
        self._is_auto, self._overspent = precision is None, 0.0

    def _use(self, matrix: Equilibrated, situation: Situation) -> None:
        """Takes a scaling of A, and drops the factors of any other."""
        self._matrix, self._situation = matrix, situation._replace(profile=matrix.profile)
        self._refiner: Refiner | None = None
        passes, vectors = self._backend.passes, self._backend.vectors
        self._system_for = functools.cache(functools.partial(System, matrix, passes, vectors))

    def _guess_positive(self) -> None:
        """Plans for Cholesky from now on, if A turns out to be Hermitian."""
        self._may_guess = False
        if (matrix := self._backend.as_hermitian(self._matrix)) is not None:
            self._use(matrix, self._situation.guessing(True))

    def solve(self, b: torch.Tensor, demand: Demand) -> Answer:
        """Solves for each row of b, which may have any strides, and says if x may be wrong."""
        slab_bytes = min(max(b.shape[1] ** 2, _SLAB_BYTES[b.is_cuda]), _LARGEST_SLAB)
        needed = min(BASIS_BYTES, 128 * (b.nbytes + 16 * b.shape[1])) + 8 * min(
            slab_bytes, b.nbytes
        )
        with self._lock, MemoryGuard("refinement", needed + b.nbytes, b.device):
            self._reconsider(b.shape[0])
            # Otherwise A is checked on the way, and b if anything goes wrong.
            checks_first = self._refiner is None and b.shape[1] >= _SMALLEST_CHECKED_FIRST
            if checks_first:
                self._check_inputs(b)
            elif self._refiner is None:
                self._backend.check_unchanged()
            else:
                self._backend.expect_check()
            if b.nbytes <= slab_bytes:
                answer = self._solve_slab(b, demand)
            else:
                answer = self._solve_in_slabs(b, ceil_div(b.nbytes, slab_bytes), demand)
            if not checks_first:
                self._backend.check_unchanged()
        return answer

    def precondition(self, b: torch.Tensor, demand: Demand) -> Answer:
        """Applies the factors once to each row of b."""
        with self._lock:
            if self._refiner is None:
                self._climb(b[:0].contiguous(), demand)
            assert self._refiner is not None
            system = self._system_for(demand.transposed)
            return Answer(system.precondition(self._refiner.factors, _plain(b)), None, None)

    def _check_inputs(self, b: torch.Tensor) -> None:
        self._backend.check_unchanged()
        if b.numel():
            values = b.conj() if b.is_conj() else b
            values = torch.view_as_real(values) if values.is_complex() else values
            check_finite("b", float(torch.linalg.vector_norm(values, torch.inf)))

    def _reconsider(self, columns: int) -> None:
        """Moves to better factors once going without them has cost as much as they would."""
        rung = self._rungs[0]
        if not (self._is_auto and self._refiner and columns) or rung.precision is FP64:
            return
        problem = self._situation.problem._replace(columns=columns)
        rungs, cost, saving = better_factors(self._situation._replace(problem=problem), rung)
        self._overspent += max(saving, 0)
        is_better = rungs[0].precision.roundoff < rung.precision.roundoff
        if is_better and self._overspent >= cost and self._backend.has_room_for_float64():
            self._backend.check_unchanged()
            self._failed.append(
                rung.attempt("converged, until more solves paid for better factors")
            )
            self._rungs, self._refiner, self._overspent = rungs, None, 0.0

    def _solve_in_slabs(self, b: torch.Tensor, slabs: int, demand: Demand) -> Answer:
        # Column-major, as the caller's x is.
        x, doubt = b.new_empty(b.shape[::-1]).T, None
        reports: list[SolveReport] = []
        for some, out in zip(b.tensor_split(slabs), x.tensor_split(slabs), strict=True):
            answer = self._solve_slab(some, demand)
            out.copy_(answer.x)
            doubt = doubt or answer.doubt
            reports += [answer.report] if answer.report else []
        return Answer(x, doubt, _merged(reports) if reports else None)

    def _solve_slab(self, b: torch.Tensor, demand: Demand) -> Answer:
        b = _plain(b)
        try:
            answer = self._climb(b, demand)
        except LinAlgError as error:
            self._check_inputs(b)
            if isinstance(error, ConvergenceError):
                raise
            if (rescaled := self._rescaled(b, demand, str(error))) is None:
                raise
            return rescaled
        return (self._rescaled(b, demand, answer.doubt) if answer.doubt else None) or answer

    def _climb(self, b: torch.Tensor, demand: Demand) -> Answer:
        while True:
            rung = self._rungs[0]
            try:
                solution = self._attempt(rung, b, demand)
            except Breakdown as breakdown:
                if isinstance(breakdown, NotDefinite) and not self._situation.is_guessed:
                    raise LinAlgError(f'{breakdown}; use assume_a="gen"') from None
                is_doomed = isinstance(breakdown, Doomed)
                failure = _Failure(str(breakdown), breakdown.pivots, is_doomed, not is_doomed)
            else:
                if solution.doubt:
                    self._check_inputs(b)
                # No factors can do more about a doubt than float64 ones that have met the bound.
                is_exact = not (rung.patience or solution.refined.failure)
                if is_exact or rung.methods[0] is Method.QR or not solution.blames_factors:
                    return self._answer(solution, demand)
                assert self._refiner is not None
                cause = solution.refined.failure or str(solution.doubt)
                failure = _Failure(cause, self._refiner.factors.pivots())
                del solution
            self._give_up(failure, demand)

    def _attempt(self, rung: Rung, b: torch.Tensor, demand: Demand) -> Solution:
        device, problem, profile, is_guessed, _ = self._situation
        watch = demand.watch
        if self._refiner is None:
            with watch.phase("factor"):
                watched = rung if demand.fallback else rung._replace(watch=None)
                factors = self._backend.factor(self._matrix, watched)
                # Otherwise the host prepares refinement while the device factors.
                if watch.is_read:
                    factors.check()
            self._refiner = Refiner(factors, self._system_for)
        run = 1
        if not demand.tol:
            columns = b.shape[0] + (self._refiner.condition is None)
            run = first_run(device, problem._replace(columns=columns), rung.approach, profile)
        request = Request(
            demand.tol,
            rung.patience,
            demand.transposed,
            checks_definiteness=problem.is_positive
            and not is_guessed
            and rung.precision is not FP64,
            run=run,
            may_give_up=bool(rung.patience and demand.fallback and not demand.tol),
            wants_estimates=watch.is_read,
            is_stationary=is_stationary(problem.n, rung.precision, profile),
        )
        with watch.phase("refine"):
            return self._refiner.solve(b, request)

    def _give_up(self, failure: _Failure, demand: Demand) -> None:
        """Moves on to the rung's other methods, or else to the next rung."""
        rung, *later = self._rungs
        attempt = rung.attempt(failure.cause)
        if failure.blames_method and rung.methods[1:]:
            later.insert(0, rung._replace(methods=rung.methods[1:]))
        elif not (demand.fallback or (later and later[0].methods[0] is not Method.QR)):
            raise ConvergenceError(f"{attempt}; fallback=True would go on to the next method")
        self._failed.append(attempt)
        self._refiner = None
        if failure.blames_method and self._situation.is_guessed:
            self._situation = self._situation.guessing(False)
        if not later:
            if self._may_guess:
                with demand.watch.phase("survey"):
                    self._guess_positive()
            evidence = evidence_of(
                failure.pivots, self._situation.problem.n, rung.precision, failure.is_doomed
            )
            self._situation = self._situation.knowing(evidence)
            later += plan_after(self._situation, rung.precision, evidence.is_measured)
        self._rungs = tuple(later)

    def _rescaled(self, b: torch.Tensor, demand: Demand, cause: str) -> Answer | None:
        """Tries once, in float64, whether the cause was only a poor scaling.

        If it was not, this returns None and goes back to the scaling before.
        """
        if not (self._may_rescale and self._rungs[0].precision is FP64):
            return None
        self._may_rescale = False
        with demand.watch.phase("survey"):
            matrix = self._backend.rescale(self._matrix)
        if matrix is None:
            return None
        before, rungs, failed = (self._matrix, self._situation), self._rungs, list(self._failed)
        self._failed.append(rungs[0].attempt(f"{cause}, so A was rescaled by a matching"))
        self._use(matrix, self._situation.guessing(False))
        self._rungs = float64_rungs(self._situation)
        try:
            answer = self._climb(b, demand)
        except LinAlgError:
            answer = None
        if answer is None or answer.doubt:
            self._use(*before)
            self._rungs, self._failed = rungs, failed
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
