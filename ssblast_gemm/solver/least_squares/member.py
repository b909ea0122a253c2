"""Takes one least-squares matrix up its rungs, until a result can be judged."""

import math

import numpy as np
import torch

from ssblast_gemm.detect import describe_cpu, describe_gpu, gpu_count
from ssblast_gemm.runtime.arrays import CPU
from ssblast_gemm.runtime.powers import MODERATE, exponents_of
from ssblast_gemm.runtime.stopwatch import Stopwatch
from ssblast_gemm.runtime.warning import warn_once
from ssblast_gemm.solver import report
from ssblast_gemm.solver.dispatch.outcome import Answer
from ssblast_gemm.solver.factor.factors import Factors
from ssblast_gemm.solver.least_squares import gram
from ssblast_gemm.solver.least_squares.condition import condition, is_surely_full
from ssblast_gemm.solver.least_squares.gram import Triangle
from ssblast_gemm.solver.least_squares.householder import Householder, singular_values
from ssblast_gemm.solver.least_squares.refine import Refined, refine
from ssblast_gemm.solver.least_squares.tall import TallMatrix, scaled_by, sent
from ssblast_gemm.solver.matrix.placement import Route, choose_device
from ssblast_gemm.solver.matrix.scaled import parts
from ssblast_gemm.solver.planning import least_squares as plan
from ssblast_gemm.solver.planning.costs import Problem
from ssblast_gemm.solver.planning.methods import SKETCH
from ssblast_gemm.solver.planning.plan import Rung
from ssblast_gemm.solver.planning.precisions import FP64
from ssblast_gemm.solver.status import (
    FINE,
    LIMITS,
    Breakdown,
    Cause,
    Code,
    Figures,
    Verdict,
    check_finite,
    verdict_on,
)
from ssblast_gemm.solver.validate import Request

#: No GPU wins with fewer entries of A than this, so CUDA is not started to find out.
_FEWEST_ENTRIES_FOR_GPU = 1 << 18
#: Up to this condition, a Gram matrix's eigenvalues give singular values as accurate as QR's.
_LARGEST_SQUARED_CONDITION = 4
_LIMITS = LIMITS._replace(backward_error=LIMITS.least_squares_error)


def choose_tall_route(request: Request, a: torch.Tensor, problem: Problem) -> Route:
    """Chooses the device for A, or for each matrix of a stack."""
    n, m = sorted(a.shape[-2:])
    device = request.route.device
    if device is None and a.is_cpu:
        device, problem = CPU, problem._replace(n=n)
        if m * n >= _FEWEST_ENTRIES_FOR_GPU and gpu_count():
            gpu = describe_gpu(torch.cuda.current_device())
            needs_kernels = request.precision and request.precision.storage
            if needs_kernels or plan.gpu_is_faster(gpu, describe_cpu(), m, problem):
                device = torch.device("cuda")
    device = choose_device(device, a.device, problem, request.precision)
    return request.route._replace(device=device, is_small=False)


class TallMember:
    """The state that a ``Solver`` keeps for one matrix: its scales, its rungs and its factors."""

    def __init__(
        self,
        given: torch.Tensor,
        route: Route,
        problem: Problem,
        request: Request,
        watch: Stopwatch,
    ) -> None:
        """Places A, surveys it and plans. Raises Breakdown."""
        watch.begin("copy")
        self.matrix = matrix = TallMatrix(given, route, problem.columns)
        problem = problem._replace(n=matrix.n, is_streamed=bool(matrix.host_rows))
        self._asked, self._ignores_units = request.precision, request.rcond is None
        self._rcond = matrix.noise if request.rcond is None else request.rcond
        self._rungs = plan.make_plan(matrix.info, matrix.m, problem, self._asked)
        info, is_narrow = matrix.info, self._rungs[0].precision is not FP64
        if is_narrow and matrix.device != CPU and info.kernel_problem and info.has_tensor_cores:
            warn_once(f"solving without the tensor-core kernels: {info.kernel_problem}")
        watch.begin("survey")
        formed = None if is_narrow else gram.of_strips(matrix)
        is_in_range = matrix.survey(formed)
        #: The float64 Gram matrix, while a rung may need it.
        self._formed = formed if is_in_range else None
        if not matrix.norms.all():
            self._rungs = self._rungs[-1:]
        self._ended: list[tuple[Rung, Verdict | None]] = []
        self._kernels: dict[str, None] = {}
        self._factors: Factors | None = None
        #: None until the present factors have shown it.
        self.rank: int | None = None

    def solve(self, b: torch.Tensor, request: Request, watch: Stopwatch) -> Answer:
        """Solves for each row of b, which is on the member's device. Raises Breakdown."""
        # The plain transpose of B is its adjoint for conjugate vectors.
        is_adjoint = self.matrix.is_transposed != (request.op in "TH")
        b = (b.conj() if is_adjoint else b).resolve_conj().resolve_neg().contiguous()
        largest = torch.linalg.vector_norm(parts(b), torch.inf, dim=1, keepdim=True).cpu()
        check_finite(Code.B_NOT_FINITE, largest.numpy().max(initial=0))
        while True:
            try:
                watch.begin("factor")
                factors = self._factors = self._factors or self._factor()
                watch.begin("refine")
                refined, exponents = self._refine(factors, b, largest, is_adjoint, request)
                if self._rungs[0].is_last or not refined.failure:
                    self.rank = self._rank(factors) if self.rank is None else self.rank
                    break
                verdict = refined.failure
            except Breakdown as breakdown:
                if (verdict := breakdown.verdict).code is Code.CHANGED:
                    raise
            self._ended.append((self._rungs[0], verdict))
            self._rungs, self._factors, self.rank = self._rungs[1:], None, None
        x = scaled_by(refined.x, exponents)
        verdict = self._judge(x, refined, exponents, request)
        if verdict.code in (Code.OVERFLOWS, Code.NO_DERIVATIVE):
            return Answer(None, verdict)
        x = x.conj_physical() if is_adjoint else x
        if not request.wants_report:
            return Answer(x, verdict)
        watch.begin("condition")
        return Answer(x, verdict, self._report(factors, refined, exponents))

    def _factor(self) -> Factors:
        rung, matrix = self._rungs[0], self.matrix
        if rung.precision is not FP64:
            return gram.in_low_precision(matrix, rung.precision, self._kernels)
        if rung.method.is_hermitian:
            self._formed = gram.of_strips(matrix) if self._formed is None else self._formed
            return gram.in_float64(matrix, self._formed, rung.method.shifts)
        self._formed = None
        if rung.method is SKETCH:
            return gram.of_sketch(matrix, self._rcond)
        return Householder(matrix, self._rcond, self._ignores_units)

    def _refine(
        self,
        factors: Factors,
        b: torch.Tensor,
        largest: torch.Tensor,
        is_adjoint: bool,
        request: Request,
    ) -> tuple[Refined, np.ndarray]:
        """Solves at a scale of about 1. Also returns the exponents that bring x to the caller's."""
        matrix = self.matrix
        if is_adjoint:
            sizes = exponents_of(b, sent(matrix.exponents, b.device))
            exponents = sizes.amax(1, keepdim=True).numpy(force=True)
            b = scaled_by(b, matrix.exponents - exponents)
        else:
            shifts = np.frexp(largest.numpy())[1]
            b, exponents = scaled_by(b, -shifts), matrix.exponents + shifts
        patience = self._rungs[0].patience
        if isinstance(factors, Householder):
            matrix.check_unchanged()
        return refine(matrix, factors, b, is_adjoint, patience, request.wants_report), exponents

    def _rank(self, factors: Factors) -> int:
        """Returns the rank. Raises Breakdown if it may be deficient and the factors cannot tell."""
        if isinstance(factors, Householder):
            return factors.rank
        # A wide A whose rank is full as it is given gets the full-rank x under either rule.
        matrix = self.matrix
        is_scaled = self._ignores_units and not matrix.is_transposed
        units = 1 / matrix.norms if is_scaled else matrix.units
        if not is_surely_full(matrix, factors, units, self._rcond):
            self._rungs = self._rungs[0], self._rungs[-1]
            raise Breakdown(Cause.MAY_LACK_RANK)
        return matrix.n

    def _judge(
        self, x: torch.Tensor, refined: Refined, exponents: np.ndarray, request: Request
    ) -> Verdict:
        is_deficient, largest = self.rank != self.matrix.n, 1.0
        if is_deficient and request.needs_full_rank:
            return Verdict(Code.NO_DERIVATIVE, (self.rank, self.matrix.n))
        if len(x) and (self._rungs[0].is_last or abs(exponents).max() > MODERATE):
            sizes = torch.where(refined.x.any(1), parts(x).abs().amax(1), 1)
            largest = float(sizes.min() if sizes.isfinite().all() else sizes.max())
        error = refined.history[-1] if refined.failure else 0.0
        figures = Figures(backward_error=error, largest_x=largest)
        verdict = verdict_on(figures, _LIMITS, refined.failure)
        is_sound = verdict is FINE or verdict.code is Code.MISSES_BOUND  # the rank says more
        if is_sound and is_deficient and self._ignores_units and request.warns:
            return Verdict(Code.RANK_DEFICIENT, (self.rank, self.matrix.n))
        return verdict

    def _report(
        self, factors: Factors, refined: Refined, exponents: np.ndarray
    ) -> report.SolveReport:
        matrix, forward_error = self.matrix, math.nan
        if isinstance(factors, Householder) and factors.svd:
            values = factors.svd[1]
            estimate = float(values[0] / values[-1]) if len(values) else math.inf
        else:
            estimate = condition(matrix, factors, 1 / matrix.norms)
        if refined.correction is not None and len(refined.x):
            both = refined.x, refined.correction
            sizes = [scaled_by(each, exponents).abs().amax(1) for each in both]
            forward_error = float((sizes[1] / sizes[0]).nan_to_num().max())
        if math.isnan(forward_error):
            forward_error = estimate * max(refined.history[-1], FP64.roundoff)
        figures = Figures(estimate, backward_error=refined.history[-1], forward_error=forward_error)
        assert self.rank is not None
        rungs = [*self._ended, (self._rungs[0], refined.failure)]
        reason = report.least_squares_reason(rungs[0][0], self._asked)
        kept = matrix.host_rows.kept_fraction if matrix.host_rows else None
        kernels = tuple(self._kernels)
        return report.of_attempts(
            rungs, matrix.device, figures, refined.history, reason, kernels, kept, self.rank
        )

    def singular_values(self) -> torch.Tensor:
        """Returns all of A's singular values, after a solve in float64, as accurately as QR."""
        matrix, triangle = self.matrix, self._factors
        assert isinstance(triangle, Triangle)
        units = sent(matrix.units, matrix.device)
        if isinstance(triangle, Householder):
            found = triangle.values
            values = singular_values(triangle.upper * units) if found is None else found
        elif condition(matrix, triangle, matrix.units) <= _LARGEST_SQUARED_CONDITION:
            upper = triangle.upper * units
            values = torch.linalg.eigvalsh(upper.mH @ upper).sqrt_().flip(0)
        else:
            values = singular_values(gram.improved(matrix, triangle, True).upper * units)
        return scaled_by(values, -matrix.exponents.min(keepdims=True))
