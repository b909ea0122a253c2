"""One matrix on the blocked route: its scaling, its place in the plan, and its present factors."""

from __future__ import annotations

import functools

import torch

from ssblast_gemm.runtime.stopwatch import UNTIMED, Stopwatch
from ssblast_gemm.runtime.warning import warn_once
from ssblast_gemm.solver.factor import make
from ssblast_gemm.solver.factor.blocked import BlockedAlgorithm
from ssblast_gemm.solver.factor.factors import Factors
from ssblast_gemm.solver.factor.twin import TwinOperations
from ssblast_gemm.solver.gpu.operations import GpuOperations
from ssblast_gemm.solver.gpu.passes import GpuPasses
from ssblast_gemm.solver.gpu.refinement import refine_on_device
from ssblast_gemm.solver.gpu.updates import runs_as_stored
from ssblast_gemm.solver.gpu.vectors import GpuVectors
from ssblast_gemm.solver.matrix import equilibrate
from ssblast_gemm.solver.matrix.equilibrate import Scaling
from ssblast_gemm.solver.matrix.matrix import Matrix
from ssblast_gemm.solver.matrix.passes import Passes
from ssblast_gemm.solver.matrix.placement import Route, describe
from ssblast_gemm.solver.planning import plan
from ssblast_gemm.solver.planning.costs import Problem
from ssblast_gemm.solver.planning.ladder import Ladder
from ssblast_gemm.solver.planning.plan import Rung, Situation
from ssblast_gemm.solver.planning.precisions import FP32, FP64, Precision
from ssblast_gemm.solver.ranks.make import factor_across_ranks
from ssblast_gemm.solver.refine.attempt import Factored, Refiner, refine_on_host
from ssblast_gemm.solver.refine.system import System
from ssblast_gemm.solver.refine.vectors import Vectors
from ssblast_gemm.solver.status import Cause, Verdict
from ssblast_gemm.solver.validate import Request


def place(given: torch.Tensor, route: Route, problem: Problem, asked: Precision | None) -> Matrix:
    """Puts A where the route says, with the passes that suit that device."""
    assert route.device is not None
    info = route.spread.info if route.spread else route.info or describe(route.device)
    gpu = route.device.index or 0
    passes = Passes() if info.kernel_problem else GpuPasses(gpu, problem.is_complex)
    return Matrix(given, route, problem, asked, passes, info)


class Member:
    """The state that a ``Solver`` keeps for one matrix. The dispatcher moves it up the ladder."""

    def __init__(
        self,
        matrix: Matrix,
        problem: Problem,
        asked: Precision | None,
        watch: Stopwatch,
        earlier: Member | None = None,
    ) -> None:
        """Surveys A and plans. It takes ``earlier``'s factors, to try them first."""
        self.matrix, info = matrix, matrix.info
        self.gpu = gpu = matrix.gpu
        self._vectors = Vectors() if gpu is None else GpuVectors(gpu, problem.is_complex)
        if matrix.is_streamed or not matrix.float64_fits:
            problem = problem._replace(
                is_streamed=matrix.is_streamed, float64_fits=matrix.float64_fits
            )
        likely = plan.best_case(info, problem, asked)
        lacks_kernels = info.kernel_problem and info.has_tensor_cores and info.capability >= (7, 5)
        if lacks_kernels and likely.precision is not FP64 and asked is not FP32:
            warn_once(f"solving without the tensor-core kernels: {info.kernel_problem}")

        if earlier and not (earlier.factored and earlier.matrix.is_like(matrix)):
            earlier = None
        #: The work array that the survey has filled, until the first attempt takes it. Across
        #: ranks the order of its rows depends on the precision, which is not yet chosen.
        self.work: torch.Tensor | None = None
        #: The names of the GEMM kernels that have run, as keys.
        self.kernels: dict[str, None] = {}
        # A matching is the best scaling, but a slow one. Cholesky's needs none.
        self._may_match = not problem.is_positive
        watch.begin("survey")
        if make.takes_work_array(likely) and not (earlier or matrix.spread):
            self.work = make.new_work(matrix, likely)
        scale = equilibrate.equilibrate_positive if problem.is_positive else equilibrate.equilibrate
        self.use(scale(matrix.entries, matrix.passes, self.work))
        situation = Situation(info, problem, self.scaling.profile.rounded())
        looks_hermitian = self.scaling.survey.looks_hermitian > 0
        self._may_guess = looks_hermitian and plan.may_guess(situation, asked)
        if self._may_guess and plan.cholesky_pays(situation):
            situation = self.guess_positive(situation)
        self.ladder = Ladder.planned(situation, asked)
        if not asked and self.ladder.rung.precision.widened and not self._applies_microscales():
            self.ladder = Ladder.planned(situation._replace(microscales=False), None)
        if earlier:
            self._inherit(earlier)

    def _applies_microscales(self) -> bool:
        is_native = self.gpu is None or runs_as_stored(self.gpu, self.ladder.rung.precision)
        return all(self.matrix.of_each_rank("kernels", is_native))

    def _inherit(self, earlier: Member) -> None:
        assert earlier.factored is not None
        factors, exponents = earlier.factored.factors, earlier.scaling.exponents
        if earlier.matrix.is_transposed != self.matrix.is_transposed:
            factors, exponents = factors.transposed(), exponents.flip(0)
        self.factored: Factored | None = Factored(
            factors.rescaled(exponents - self.scaling.exponents)
        )
        self.ladder = self.ladder.inheriting(earlier.ladder)
        # Only one matrix holds them, so that they are freed before any new ones are made.
        rungs = earlier.ladder.rungs
        earlier.move_to(rungs[1:] if rungs[0].is_inherited else rungs, None)

    def adopt(self, factors: Factors) -> None:
        """Tries float64 factors of the unscaled A first, with no more trust than an earlier A's."""
        factors = factors.transposed() if self.matrix.is_transposed else factors
        self.factored = Factored(factors.rescaled(-self.scaling.exponents))
        self.ladder = self.ladder.inheriting(Ladder.planned(self.ladder.situation, FP64))

    def use(self, scaling: Scaling) -> None:
        """Takes a scaling of A, and drops the factors of any other."""
        self.scaling, self.factored = scaling, None
        self._systems: dict[bool, System] = {}

    def move_to(self, rungs: tuple[Rung, ...], why: Verdict | None) -> None:
        """Drops the present factors, in favour of those rungs."""
        self.ladder = self.ladder.ending(why if self.factored else None, rungs)
        self.factored = None

    def reconsider(self, columns: int) -> None:
        """Counts a solve, and moves to better factors once going without has cost as much."""
        if self.factored:
            self.ladder, better = self.ladder.reconsidered(columns)
            if better and self.ladder.rung.is_inherited:
                self.move_to(better, Verdict(Cause.OVERSPENT))
            elif better and self.matrix.has_room_for_float64():
                self.move_to(better, Verdict(Cause.OUTGROWN))

    @property
    def refiner(self) -> Refiner:
        """The device refines by itself where it has all of A, and the factors are of A itself."""
        is_served = self.matrix.is_resident and not self.scaling.profile.is_asymmetric
        return refine_on_device if is_served else refine_on_host

    def system(self, transposed: bool) -> System:
        """Returns the scaled system of the entries as they are stored, or of their transpose."""
        if transposed not in self._systems:
            system = System(self.scaling, self.matrix.passes, self._vectors, transposed)
            self._systems[transposed] = system
        return self._systems[transposed]

    def guess_positive(self, situation: Situation) -> Situation:
        """Scales A for Cholesky and plans for it, if A may be Hermitian and turns out to be."""
        if not self._may_guess:
            return situation
        self._may_guess = False
        found = equilibrate.as_hermitian(self.matrix.entries, self.matrix.passes, self.scaling)
        if found is None:
            return situation
        self.work = self.work if found.scaled is self.scaling.scaled else None
        self.use(found)
        return situation.guessing(True)._replace(profile=found.profile.rounded())

    def match(self, why: Verdict) -> bool:
        """Scales A by a matching, once, and plans for float64 LU. Tells whether it has."""
        if not self._may_match:
            return False
        self._may_match = False
        found = equilibrate.by_matching(self.matrix.entries, self.matrix.passes, self.scaling)
        if found is None:
            return False
        situation = self.ladder.situation.guessing(False)._replace(profile=found.profile.rounded())
        self.ladder = self.ladder.ending(
            Verdict(Cause.RESCALED, (why,)), plan.float64_rungs(situation)
        )._replace(situation=situation)
        self.work = None
        self.use(found)
        return True

    def factor(self, request: Request, watch: Stopwatch = UNTIMED) -> Factored:
        """Returns the present rung's factors, which it makes if need be. Raises Breakdown."""
        if self.factored:
            return self.factored
        matrix, scaling, rung = self.matrix, self.scaling, self.ladder.rung
        rung = rung if request.fallback else rung._replace(watch=None)
        operations_for: make.OperationsFor = TwinOperations
        if self.gpu is not None:
            operations_for = functools.partial(GpuOperations, self.gpu, kernels=self.kernels)
        watch.begin("factor")
        if matrix.spread:
            factors = factor_across_ranks(matrix, scaling, rung, operations_for)
        elif rung.is_blocked:
            job = make.job_of(matrix, scaling, rung)
            operations = operations_for(make.filled(matrix, scaling, rung, self._take_work()), job)
            factors = operations.factors(BlockedAlgorithm(operations, job).run())
        else:
            factors = make.by_library(matrix, scaling, rung, self._take_work())
        if request.wants_report:  # otherwise the host prepares refinement meanwhile
            factors.check()
        self.factored = Factored(factors)
        return self.factored

    def _take_work(self) -> torch.Tensor | None:
        """Hands over the survey's work array, if it is what the present rung starts from."""
        work, self.work, approach = self.work, None, self.ladder.rung.approach
        if work is None or not make.takes_work_array(approach):
            return None
        size, _, dtype = make.work_layout(self.matrix, approach)
        return work if (len(work), work.dtype) == (size, dtype) else None
