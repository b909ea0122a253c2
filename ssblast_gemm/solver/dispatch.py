"""Climbs the plan's rungs until factors and refinement meet the contract."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable

import numpy as np
import torch
from numpy.linalg import LinAlgError
from scipy.linalg import LinAlgWarning

from ssblast_gemm.detect import DeviceInfo
from ssblast_gemm.solver.backend import Backend
from ssblast_gemm.solver.condition import ConditionEstimate, probe
from ssblast_gemm.solver.costs import Problem, longest_run
from ssblast_gemm.solver.equilibrate import equilibrate, equilibrate_positive
from ssblast_gemm.solver.factors import Breakdown, Factors
from ssblast_gemm.solver.placement import memory_for
from ssblast_gemm.solver.plan import BLOCKED, make_plan, may_narrow
from ssblast_gemm.solver.refine import BASIS_BYTES, Refined, Request, refine
from ssblast_gemm.solver.report import (
    Attempt,
    ConvergenceError,
    SolveReport,
    Stopwatch,
    warn,
    warn_once,
)
from ssblast_gemm.solver.system import System


class Dispatcher:
    """A matrix, its plan, and the factors of the rung that has been reached."""

    def __init__(
        self,
        matrix: torch.Tensor,
        info: DeviceInfo,
        problem: Problem,
        precision: str,
        input_roundoff: float,
        watches_matrix: bool,
    ) -> None:
        self._matrix, self._info, self._problem = matrix, info, problem
        narrows = may_narrow(info, problem, precision)
        has_kernels = not info.kernel_problem
        is_blocked = precision in BLOCKED or (narrows and precision == "auto" and has_kernels)
        if narrows and precision != "fp32" and info.capability >= (7, 5) and not has_kernels:
            warn_once(f"solving without the tensor-core kernels: {info.kernel_problem}")
        self._backend = Backend(matrix, info, is_blocked)
        passes = self._backend.passes
        self._checksum = passes.scan(matrix, checksum=True)[1] if watches_matrix else None
        work = self._backend.reserve_work() if narrows else None
        if problem.is_positive:
            self._scaled = equilibrate_positive(matrix, passes, work, input_roundoff)
        else:
            self._scaled = equilibrate(matrix, passes, work)
        plan = make_plan(info, problem, self._scaled.profile, precision)
        self._rungs, self._reason = list(plan.rungs), plan.reason
        self._systems: dict[bool, System] = {}
        self._factors: Factors | None = None
        self._method = ""
        #: Set once the probe has passed with the present factors.
        self._condition: ConditionEstimate | None = None
        self._failed: list[Attempt] = []
        self._lock = threading.RLock()

    def check_unchanged(self) -> None:
        _, checksum = self._backend.passes.scan(self._matrix, checksum=True)
        if (
            checksum is None
            or self._checksum is None
            or not np.array_equal(checksum, self._checksum)
        ):
            raise ValueError("A has changed since it was factorized; call factorize again")

    def solve(
        self, b: torch.Tensor, transposed: bool, tol: float | None, fallback: bool, watch: Stopwatch
    ) -> tuple[torch.Tensor, Callable[[], SolveReport]]:
        """x, with one solution to a row as b has, and a function that makes the report."""
        needed = min(BASIS_BYTES, 128 * (b.numel() + b.shape[1]) * b.itemsize) + 4 * b.nbytes
        with self._lock, memory_for("refinement", needed, b.device):
            if transposed not in self._systems:
                passes, vectors = self._backend.passes, self._backend.vectors
                self._systems[transposed] = System(self._scaled, passes, vectors, transposed)
            system = self._systems[transposed]
            scaled_b, shifts = system.scale(b)
            refined = self._climb(system, scaled_b, tol, fallback, watch)
            x, sizes = system.unscale(refined.y, shifts)
            self._check(sizes, refined)
            return x, self._reporter(refined, watch)

    def _climb(
        self, system: System, b: torch.Tensor, tol: float | None, fallback: bool, watch: Stopwatch
    ) -> Refined:
        while True:
            try:
                refined = self._attempt(system, b, tol, watch)
                failure = refined.failure
                if not failure or len(self._rungs) == 1:
                    return refined
            except Breakdown as breakdown:
                failure = str(breakdown)
            attempt = Attempt(self._rungs[0].precision, self._method, failure)
            if not fallback:
                raise ConvergenceError(f"{attempt}; fallback=True would go on to the next method")
            self._failed.append(attempt)
            self._factors = self._condition = None
            del self._rungs[0]

    def _attempt(
        self, system: System, b: torch.Tensor, tol: float | None, watch: Stopwatch
    ) -> Refined:
        rung = self._rungs[0]
        if self._factors is None:
            with watch.phase("factor"):
                self._factors = self._factor()
        has_probe = self._condition is None
        if has_probe:
            b = torch.cat([b, probe(system.n, b.dtype, b.device)])
        patience = None if rung.precision == "fp64" else rung.patience
        run = longest_run(self._info, self._problem._replace(columns=len(b)))
        request = Request(tol, patience, has_probe, self._problem.is_positive, run)
        with watch.phase("refine"):
            refined = refine(system, self._factors, b, request)
        if not has_probe or (refined.failure and len(self._rungs) > 1):
            return refined
        self._condition = ConditionEstimate(system, self._factors, refined.y[-1:].clone())
        return refined._replace(y=refined.y[:-1])

    def _factor(self) -> Factors:
        precision, methods, _ = self._rungs[0]
        for method in methods[:-1]:
            self._method = method.value
            try:
                return self._backend.factor(self._scaled, precision, method)
            except Breakdown as breakdown:
                self._failed.append(Attempt(precision, method.value, str(breakdown)))
        self._method = methods[-1].value
        return self._backend.factor(self._scaled, precision, methods[-1])

    def _check(self, sizes: np.ndarray, refined: Refined) -> None:
        """Signals every way in which x may be wrong. ``sizes`` are those of x and of y."""
        if not (np.isfinite(sizes[0]).all() and math.isfinite(refined.backward_error)):
            raise LinAlgError("x is not finite: it overflows float64, or A is singular")
        assert self._condition is not None
        if self._rungs[0].precision == "fp64" and self._condition.is_singular:
            doubt = f"A is singular to working precision (rcond = {self._condition.rcond:.1e})"
        elif refined.failure:
            doubt = f"the accuracy bound was missed: refinement {refined.failure}"
        elif refined.last_correction > 0.01:
            doubt = f"the last correction was {refined.last_correction:.0%} of x"
        elif ((sizes[0] < 2.0**-1022) & (sizes[1] > 0)).any():
            doubt = "the solution underflows float64"
        else:
            return
        warn(f"{doubt}; x may be inaccurate", LinAlgWarning)

    def _reporter(self, refined: Refined, watch: Stopwatch) -> Callable[[], SolveReport]:
        precision, condition, device = (
            self._rungs[0].precision,
            self._condition,
            self._matrix.device,
        )
        outcome = refined.failure or "converged"
        attempts = (*self._failed, Attempt(precision, self._method, outcome))

        def report() -> SolveReport:
            assert condition is not None
            with watch.phase("condition"):
                rcond = condition.rcond
            return SolveReport(
                precision=precision,
                device=str(device),
                iterations=len(refined.history),
                backward_error=refined.backward_error,
                history=tuple(refined.history),
                rcond=rcond,
                attempts=attempts,
                kernels=tuple(self._backend.kernels),
                reason=self._reason,
                seconds=dict(watch.seconds),
            )

        return report
