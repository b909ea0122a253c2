"""Takes one matrix up its ladder, until factors and refinement give a result that can be judged."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from ssblast_gemm.runtime.memory import MemoryGuard
from ssblast_gemm.runtime.stopwatch import Stopwatch
from ssblast_gemm.solver import report
from ssblast_gemm.solver.dispatch import guess
from ssblast_gemm.solver.dispatch.member import Member
from ssblast_gemm.solver.dispatch.outcome import Answer
from ssblast_gemm.solver.matrix.equilibrate import Scaling
from ssblast_gemm.solver.matrix.matrix import ChangeCheck
from ssblast_gemm.solver.matrix.scaled import parts
from ssblast_gemm.solver.planning import costs
from ssblast_gemm.solver.planning.ladder import Ladder
from ssblast_gemm.solver.planning.precisions import FP64
from ssblast_gemm.solver.refine import estimates
from ssblast_gemm.solver.refine.attempt import Factored, Solution, assess, refine
from ssblast_gemm.solver.status import (
    FINE,
    LIMITS,
    Breakdown,
    Cause,
    Code,
    Figures,
    Verdict,
    check_finite,
    limits_for,
)
from ssblast_gemm.solver.validate import Request

#: A look at b would add a hundredth to a factorization of this many seconds, which it may spare.
_LONG_FACTORING = 0.04


class Dispatcher:
    """One call's work on one member. It keeps nothing once the call is over."""

    def __init__(self, member: Member, request: Request, watch: Stopwatch, keeps: bool) -> None:
        """With ``keeps``, the factors outlive the call, so A must be the same in every call."""
        self.member, self.matrix = member, member.matrix
        self.request, self._watch = request, watch
        #: Whether the system is that of the stored entries' transpose.
        self.transposed = (request.op in "TH") != member.matrix.is_transposed
        self.limits = limits_for(member.matrix.n, request.tol, request.is_float32)
        self.change_check = ChangeCheck(member.matrix, keeps and member.matrix.is_callers)

    def ready_for(self, columns: int) -> Callable[[torch.Tensor], Answer]:
        """Readies the member for a call with that many columns. Returns what takes each slab."""
        if not self.request.refines:
            return self.precondition
        matrix = self.matrix
        matrix.leave_room(columns * matrix.n * matrix.dtype.itemsize + costs.BASIS_BYTES)  # for x
        self.member.reconsider(columns)
        return self.solve

    def solve(self, b: torch.Tensor) -> Answer:
        """Solves for each row of b, which may have any strides."""
        member, matrix, size = self.member, self.matrix, b.nbytes
        needed = min(costs.BASIS_BYTES, 128 * (size + 16 * matrix.n)) + 9 * size
        matrix.leave_room(needed + costs.scratch_bytes(matrix.n, b.is_complex()))
        matrix.bars.begin_call()
        # A doubt under float64 factors, with the scales and the ladder that gave it.
        unmatched: tuple[Answer, Scaling, Ladder] | None = None
        with MemoryGuard("refinement", needed, matrix.device):
            b = _laid_out(b.to(matrix.device))
            while True:
                if is_new := member.factored is None:
                    self._check_before_factoring(b)
                try:
                    answer = self._refine(member.factor(self.request, self._watch), b, is_new)
                except Breakdown as breakdown:
                    if answer := self.after_breakdown(breakdown.verdict, breakdown.pivots):
                        _check_right_side(b)
                if answer is None:
                    continue
                if answer.verdict is FINE:
                    return answer
                if unmatched:  # the doubt was not due to a poor scaling, so it stands
                    answer, scaling, member.ladder = unmatched
                    member.use(scaling)
                    return answer
                unmatched = answer, member.scaling, member.ladder
                if not self._rescales(answer.verdict):
                    return answer

    def _rescales(self, verdict: Verdict) -> bool:
        """Scales A by a matching, if a doubt under float64 factors may be due to its scaling."""
        is_doubt = verdict.code not in (Code.NOT_CONVERGED, Code.CHANGED)
        if not is_doubt or self.member.ladder.rung.precision is not FP64:
            return False
        self._watch.begin("survey")
        return self.member.match(verdict)

    def _check_before_factoring(self, b: torch.Tensor) -> None:
        """Where they can, the check of A rides in a residual, and that of b waits for a failure."""
        ladder = self.member.ladder
        if self.matrix.checksum is not None:
            self.change_check.run()
        if costs.factor_seconds(*ladder.situation[:2], ladder.rung.approach) > _LONG_FACTORING:
            _check_right_side(b)

    def _refine(self, factored: Factored, b: torch.Tensor, is_new: bool) -> Answer | None:
        """Refines and judges. Returns None if it has moved up the ladder."""
        member, request, rung = self.member, self.request, self.member.ladder.rung
        system = member.system(self.transposed).checking(self.change_check)
        columns, is_at_hand = len(b) + (factored.condition is None), not self.matrix.host_rows
        schedule = member.ladder.schedule(columns, request.tol, request.wants_report, is_at_hand)
        self._watch.begin("refine")
        iterate = refine(factored, system, b, schedule, self.limits, member.refiner)
        solution = assess(factored, system, b, iterate, schedule, self.limits)
        self.change_check.run()
        refined = solution.refined
        if rung.is_inherited:
            member.ladder = member.ladder.after_steps(columns, refined.steps)
        if solution.verdict is not FINE:
            _check_right_side(b)
        elif is_new and iterate.x is not None and not member.ladder.ended:
            guess.note(member, request, refined.steps)
        may_escalate = request.fallback and not request.tol
        if rung.is_final(solution.verdict.code, bool(refined.failure), may_escalate):
            return self._answer(solution, factored)
        verdict = refined.failure or solution.verdict
        return self._give_up(verdict, factored.factors.pivots(), blames_method=False)

    def after_breakdown(self, verdict: Verdict, pivots: np.ndarray | None) -> Answer | None:
        """Moves up the ladder, or returns the error if the breakdown is one."""
        is_guess = verdict.code is Code.NOT_DEFINITE and self.member.ladder.situation.is_guessed
        if isinstance(verdict.code, Code) and not is_guess:
            return Answer(None, verdict)
        verdict = Verdict(Cause.PIVOT_NOT_POSITIVE) if is_guess else verdict
        return self._give_up(verdict, pivots, blames_method=verdict.code is not Cause.DOOMED)

    def _give_up(
        self, verdict: Verdict, pivots: np.ndarray | None, blames_method: bool
    ) -> Answer | None:
        """Moves on to the next method or precision. Returns the error if that is forbidden."""
        member = self.member
        ladder = member.ladder.after_failure(verdict, blames_method)
        if ladder.needs_fallback and not self.request.fallback:
            return Answer(None, Verdict(Code.NOT_CONVERGED, ladder.ended[-1]))
        member.factored = None
        if not ladder.rungs:
            self._watch.begin("survey")
            situation = member.guess_positive(ladder.situation)
            ladder = ladder._replace(situation=situation).replanned(pivots)
        member.ladder = ladder
        return None

    def _answer(self, solution: Solution, factored: Factored) -> Answer:
        if solution.verdict.code is Code.OVERFLOWS:
            return Answer(None, solution.verdict)
        if not self.request.wants_report:
            return Answer(solution.x, solution.verdict)
        assert factored.condition is not None
        self._watch.begin("condition")
        condition = factored.condition.full
        matrix, refined = self.matrix, solution.refined
        own_fraction = matrix.host_rows.kept_fraction if matrix.host_rows else None
        fractions = matrix.of_each_rank("the report", own_fraction)
        errors = {"backward_error": refined.backward_error, "forward_error": solution.forward_error}
        described = report.of_ladder(
            self.member.ladder,
            refined.failure,
            matrix.device,
            Figures(condition, **errors),
            refined.history,
            tuple(self.member.kernels),
            factored.factors.shed_to,
            min((each for each in fractions if each is not None), default=None),
        )
        return Answer(solution.x, solution.verdict, described)

    def precondition(self, b: torch.Tensor) -> Answer:
        """Applies the factors once to each row of b. An earlier matrix's are tested first."""
        member, system = self.member, self.member.system(self.transposed)
        if member.factored and member.ladder.rung.is_inherited:
            contracts = member.factored.contracts
            if self.transposed not in contracts:
                self.change_check.run()
                left = estimates.contraction(system, member.factored.factors)
                contracts[self.transposed] = left < LIMITS.contraction
            if not contracts[self.transposed]:
                member.move_to(member.ladder.rungs[1:], Verdict(Cause.NO_CONTRACTION))
        if member.factored is None and (answer := self.solve(b[:0])).x is None:
            return answer
        b, factored = _laid_out(b.to(self.matrix.device)), member.factor(self.request)
        return Answer(member.system(self.transposed).precondition(factored.factors, b))


def _laid_out(b: torch.Tensor) -> torch.Tensor:
    """Returns b with contiguous rows, and with no lazy conjugate or sign."""
    return b.contiguous().resolve_conj().resolve_neg()


def _check_right_side(b: torch.Tensor) -> None:
    if b.numel():
        check_finite(Code.B_NOT_FINITE, float(torch.linalg.vector_norm(parts(b), torch.inf)))
