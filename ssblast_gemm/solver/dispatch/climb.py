"""Takes one matrix up its ladder, until factors and refinement give a result that can be judged."""

from __future__ import annotations

import numpy as np
import torch

from ssblast_gemm.runtime.integers import ceil_div
from ssblast_gemm.runtime.memory import MemoryGuard
from ssblast_gemm.runtime.stopwatch import Stopwatch
from ssblast_gemm.solver import report
from ssblast_gemm.solver.dispatch import guess
from ssblast_gemm.solver.dispatch.member import Member
from ssblast_gemm.solver.dispatch.outcome import Answer
from ssblast_gemm.solver.factor.make import factor
from ssblast_gemm.solver.matrix.matrix import ChangeCheck
from ssblast_gemm.solver.matrix.scaled import parts
from ssblast_gemm.solver.planning import costs
from ssblast_gemm.solver.planning.precisions import FP64
from ssblast_gemm.solver.ranks.make import factor_across_ranks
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
_QUICKEST_CHECKED_FIRST = 0.04
#: Right-hand sides go in slabs of n² bytes, but no smaller than this on a CPU and on a GPU, and no
#: larger than the last. Refinement holds about eight arrays of that size.
_SLAB_BYTES, _LARGEST_SLAB = (8 << 20, 48 << 20), 256 << 20


class Dispatcher:
    """One call's work on one member. It keeps nothing once the call is over."""

    def __init__(self, member: Member, request: Request, watch: Stopwatch, keeps: bool) -> None:
        """With ``keeps``, the factors outlive the call, so A must be the same in every call."""
        self.member, self.matrix = member, member.matrix
        self._request, self._watch = request, watch
        #: Whether the system is that of the stored entries' transpose.
        self.transposed = (request.op in "TH") != member.matrix.is_transposed
        self.limits = limits_for(member.matrix.n, request.tol, request.is_float32)
        self.change_check = ChangeCheck(member.matrix, keeps and member.matrix.is_callers)

    def solve(self, b: torch.Tensor) -> Answer:
        """Solves for each row of b, which may have any strides."""
        b = b if b.device == self.matrix.device else b.to(self.matrix.device)
        count, n = b.shape
        size = b.nbytes
        slab = min(max(n * n, _SLAB_BYTES[b.is_cuda]), _LARGEST_SLAB)
        needed = min(costs.BASIS_BYTES, 128 * (size + 16 * n)) + 8 * min(slab, size) + size
        self.matrix.leave_room(needed + costs.scratch_bytes(n, b.is_complex()))
        self.matrix.bars.begin_call()
        with MemoryGuard("refinement", needed, b.device):
            self.member.reconsider(count)
            if size > slab:
                return self._solve_in_slabs(b, ceil_div(size, slab))
            b, answer = _laid_out(b), None
            while answer is None:
                answer = self._attempt(b)
            return answer if answer.verdict is FINE else self._with_matching(b, answer)

    def _solve_in_slabs(self, b: torch.Tensor, count: int) -> Answer:
        x, answers = b.new_empty(b.shape[::-1]).T, []  # column-major, as the caller's x is
        slabs = list(zip(b.tensor_split(count), x.tensor_split(count), strict=True))
        for some, out in self.matrix.bars.over(slabs, "solving", "slab"):
            some = _laid_out(some)
            answer = self._with_matching(some, self._climb(some))
            if answer.x is None:
                return answer
            answers.append(answer._replace(x=out.copy_(answer.x)))
        worst = max(answers, key=lambda each: each.verdict.code.value)
        return Answer(x, worst.verdict, report.merged([each.report for each in answers]))

    def _climb(self, b: torch.Tensor) -> Answer:
        while (answer := self._attempt(b)) is None:
            pass
        return answer

    def _attempt(self, b: torch.Tensor) -> Answer | None:
        """Factors if need be, refines and judges. Returns None if it has moved up the ladder."""
        member, request, rung = self.member, self._request, self.member.ladder.rung
        if is_first := member.factored is None:
            seconds = costs.factor_seconds(*member.ladder.situation[:2], rung.approach)
            # Where they can, the check of A rides in a residual, and that of b waits for a failure.
            if self.matrix.checksum is not None:
                self.change_check.run()
            if seconds > _QUICKEST_CHECKED_FIRST:
                _check_right_side(b)
        try:
            factored = self.factored()
            system = member.system(self.transposed).checking(self.change_check)
            columns, is_at_hand = len(b) + (factored.condition is None), not self.matrix.host_rows
            schedule = member.ladder.schedule(
                columns, request.tol, request.wants_report, is_at_hand
            )
            with self._watch.phase("refine"):
                iterate = refine(factored, system, b, schedule, self.limits, member.refiner)
                solution = assess(factored, system, b, iterate, schedule, self.limits)
        except Breakdown as breakdown:
            verdict, pivots = breakdown.verdict, breakdown.pivots
        else:
            self.change_check.run()
            if rung.is_inherited:
                member.ladder = member.ladder.after_steps(columns, solution.refined.steps)
            if solution.verdict is not FINE:
                _check_right_side(b)
            elif is_first and iterate.x is not None and not member.ladder.ended:
                guess.note(member, request, solution.refined.steps)
            has_failed = bool(solution.refined.failure)
            may_escalate = request.fallback and not request.tol
            if rung.is_final(solution.verdict.code, has_failed, may_escalate):
                return self._answer(solution, factored)
            verdict = solution.refined.failure or solution.verdict
            return self._give_up(verdict, factored.factors.pivots(), blames_method=False)
        if final := self.after_breakdown(verdict, pivots):
            _check_right_side(b)
        return final

    def factored(self) -> Factored:
        """Returns the present rung's factors, which it makes if need be. Raises Breakdown."""
        member, rung = self.member, self.member.ladder.rung
        if member.factored:
            return member.factored
        rung = rung if self._request.fallback else rung._replace(watch=None)
        with self._watch.phase("factor"):
            if self.matrix.spread:
                factors = factor_across_ranks(self.matrix, member.scaling, rung, member.operations)
            else:
                factors = factor(
                    self.matrix, member.scaling, rung, member.operations, member.take_work()
                )
            # Otherwise the host prepares refinement while the device factors.
            if self._request.wants_report:
                factors.check()
        member.factored = Factored(factors)
        return member.factored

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
        if ladder.needs_fallback and not self._request.fallback:
            return Answer(None, Verdict(Code.NOT_CONVERGED, ladder.ended[-1]))
        member.factored = None
        if not ladder.rungs:
            with self._watch.phase("survey"):
                situation = member.guess_positive(ladder.situation)
            ladder = ladder._replace(situation=situation).replanned(pivots)
        member.ladder = ladder
        return None

    def _answer(self, solution: Solution, factored: Factored) -> Answer:
        if solution.verdict.code is Code.OVERFLOWS:
            return Answer(None, solution.verdict)
        if not self._request.wants_report:
            return Answer(solution.x, solution.verdict)
        assert factored.condition is not None
        with self._watch.phase("condition"):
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

    def _with_matching(self, b: torch.Tensor, answer: Answer) -> Answer:
        """Tries whether a doubt under float64 factors is only due to a poor scaling.

        If it is not, the answer stands, and A goes back to the scales that it had.
        """
        member, before = self.member, (self.member.scaling, self.member.ladder)
        is_doubted = answer.verdict.code not in (Code.FINE, Code.NOT_CONVERGED)
        if not is_doubted or member.ladder.rung.precision is not FP64:
            return answer
        with self._watch.phase("survey"):
            if not member.match(answer.verdict):
                return answer
        if (again := self._climb(b)).verdict is FINE:
            return again
        member.use(before[0])
        member.ladder = before[1]
        return answer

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
        b = _laid_out(b.to(self.matrix.device))
        return Answer(member.system(self.transposed).precondition(self.factored().factors, b))


def _laid_out(b: torch.Tensor) -> torch.Tensor:
    """Returns b with contiguous rows, and with no lazy conjugate or sign."""
    return b.contiguous().resolve_conj().resolve_neg()


def _check_right_side(b: torch.Tensor) -> None:
    if b.numel():
        check_finite(Code.B_NOT_FINITE, float(torch.linalg.vector_norm(parts(b), torch.inf)))
