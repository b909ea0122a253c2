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
from ssblast_gemm.solver.factorization.factors import Breakdown, Factors
from ssblast_gemm.solver.planning.costs import Problem, first_run
from ssblast_gemm.solver.planning.placement import memory_for
from ssblast_gemm.solver.planning.plan import BLOCKED, make_plan, may_narrow
from ssblast_gemm.solver.refinement.condition import ConditionEstimate, probe
from ssblast_gemm.solver.refinement.refine import BASIS_BYTES, Refined, Request, refine
from ssblast_gemm.solver.refinement.system import System
from ssblast_gemm.solver.report import (
    Attempt,
    ConvergenceError,
    SolveReport,
    Stopwatch,
    warn,
    warn_once,
)
from ssblast_gemm.solver.scaling.equilibrate import equilibrate, equilibrate_positive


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
        self._backend.standby = plan.standby
        self._systems: dict[bool, System] = {}
        self._factors: Factors | None = None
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
            x, sizes, refined = self._climb(b, transposed, tol, fallback, watch)
            self._check(sizes, refined)
            return x, self._reporter(refined, watch)

    def _climb(
        self, b: torch.Tensor, transposed: bool, tol: float | None, fallback: bool, watch: Stopwatch
    ) -> tuple[torch.Tensor, np.ndarray, Refined]:
        while True:
            rung = self._rungs[0]
            try:
                # The host prepares refinement while the device factors.
                self._factor(watch)
                with watch.phase("refine"):
                    system = self._system(transposed)
                    scaled_b, shifts = system.scale(b)
                    refined = self._refine(system, scaled_b, tol)
                    if not refined.failure or len(self._rungs) == 1:
                        return *system.unscale(refined.y, shifts), refined
                failure, methods_left = refined.failure, rung.methods[:0]
            except Breakdown as breakdown:
                failure, methods_left = str(breakdown), rung.methods[1:]
            attempt = Attempt(rung.precision, rung.methods[0].value, failure)
            if not (fallback or methods_left):
                raise ConvergenceError(f"{attempt}; fallback=True would go on to the next method")
            self._failed.append(attempt)
            self._factors = self._condition = None
            self._rungs[:1] = [rung._replace(methods=methods_left)] if methods_left else []

    def _factor(self, watch: Stopwatch) -> None:
        if self._factors is None:
            rung = self._rungs[0]
            with watch.phase("factor"):
                self._factors = self._backend.factor(self._scaled, rung.precision, rung.methods[0])
                if watch.is_read:
                    self._factors.check()

    def _system(self, transposed: bool) -> System:
        if transposed not in self._systems:
            passes, vectors = self._backend.passes, self._backend.vectors
            self._systems[transposed] = System(self._scaled, passes, vectors, transposed)
        return self._systems[transposed]

    def _refine(self, system: System, b: torch.Tensor, tol: float | None) -> Refined:
        rung, factors = self._rungs[0], self._factors
        assert factors is not None
        has_probe = self._condition is None
        if has_probe:
            b = torch.cat([b, probe(system.n, b.dtype, b.device)])
        patience = None if rung.precision == "fp64" else rung.patience
        problem, coupling = self._problem._replace(columns=len(b)), self._scaled.profile.coupling
        run = 1 if tol or not patience else first_run(self._info, problem, rung.precision, coupling)
        refined = refine(
            system, factors, b, Request(tol, patience, has_probe, problem.is_positive, run)
        )
        if not has_probe or (refined.failure and len(self._rungs) > 1):
            return refined
        self._condition = ConditionEstimate(system, factors, refined.y[-1:].clone())
        return refined._replace(y=refined.y[:-1])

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
        attempts = (*self._failed, Attempt(precision, self._rungs[0].methods[0].value, outcome))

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
