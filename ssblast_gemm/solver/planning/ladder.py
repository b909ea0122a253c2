"""Where a matrix stands in its plan, and what comes next. Pure functions of plain data."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ssblast_gemm.solver.planning import costs, plan
from ssblast_gemm.solver.planning.forecast import evidence_of
from ssblast_gemm.solver.planning.methods import QR
from ssblast_gemm.solver.planning.plan import Patience, Rung, Situation
from ssblast_gemm.solver.planning.precisions import FP64, Precision
from ssblast_gemm.solver.status import Cause, Verdict

#: About how many steps new factors would take, which an earlier matrix's get on top of their cost.
_STEPS_ON_NEW_FACTORS = 12


class Schedule(NamedTuple):
    """How to refine on one set of factors."""

    tol: float | None = None
    #: Whether the factors are A's own in float64, which need no GMRES and no probe's residual.
    is_exact: bool = False
    patience: Patience = Patience()
    #: Whether plain refinement is expected to do, with no GMRES around it.
    is_plain: bool = False
    #: The steps to queue before the first look at their progress, and the most between looks.
    run: int = 1
    #: Whether the probe must also find A positive definite.
    checks_definiteness: bool = False
    #: Whether the forward error and the history are wanted even where x is surely fine.
    wants_estimates: bool = False
    #: The digits that would speed up plain refinement's second step, the fewest first.
    digits: tuple[Precision, ...] = ()
    #: The factors' relative error.
    roundoff: float = FP64.roundoff
    expected_steps: int = 2

    def with_gmres(self) -> Schedule:
        """Returns the schedule with GMRES in place of plain refinement, unless that is exact."""
        return self if self.is_exact else self._replace(is_plain=False)

    def with_probe(self) -> Schedule:
        """Returns the schedule for a solve with the probe. Only GMRES can show definiteness."""
        return self.with_gmres() if self.checks_definiteness else self


class Ladder(NamedTuple):
    """The attempts that are planned for a matrix, and those that have ended."""

    situation: Situation
    #: The present attempt, and those that are sure to follow if it fails.
    rungs: tuple[Rung, ...]
    #: The precision that the caller named, and the first attempt with what it was chosen by.
    asked: Precision | None
    start: tuple[Situation, Rung]
    ended: tuple[tuple[Rung, Verdict], ...] = ()
    #: The seconds that better factors would have saved so far.
    overspent: float = 0.0

    @classmethod
    def planned(cls, situation: Situation, asked: Precision | None) -> Ladder:
        rungs = plan.make_plan(situation, asked)
        return cls(situation, rungs, asked, (situation, rungs[0]))

    @property
    def rung(self) -> Rung:
        return self.rungs[0]

    def inheriting(self, earlier: Ladder) -> Ladder:
        """Tries an earlier matrix's factors first, for as long as new ones would take."""
        device, problem, *_ = self.situation
        old = earlier.rung
        affordable = costs.factor_seconds(device, problem, self.rung.approach)
        steps = round(affordable / costs.step_seconds(device, problem, old.approach))
        patience = Patience(min(steps + _STEPS_ON_NEW_FACTORS, 200), grace=4)
        first = Rung(old.precision, old.methods, old.is_blocked, False, patience, is_inherited=True)
        overspent = earlier.overspent if old.is_inherited else 0.0
        return self._replace(rungs=(first, *self.rungs), overspent=overspent)

    def ending(self, verdict: Verdict | None, rungs: tuple[Rung, ...]) -> Ladder:
        """Goes on to other rungs. ``verdict`` is None if the present one was never factored."""
        ended = (*self.ended, (self.rung, verdict)) if verdict else self.ended
        return self._replace(rungs=rungs, ended=ended, overspent=0.0)

    def after_failure(self, verdict: Verdict, blames_method: bool) -> Ladder:
        """Moves to the rung's next method, or else to the next rung. There may be none planned."""
        rung, *later = self.rungs
        if not blames_method or rung.is_inherited:
            return self.ending(verdict, tuple(later))
        if rung.methods[1:]:
            later.insert(0, rung._replace(methods=rung.methods[1:]))
        situation = self.situation.guessing(False) if self.situation.is_guessed else self.situation
        return self.ending(verdict, tuple(later))._replace(situation=situation)

    @property
    def needs_fallback(self) -> bool:
        """Whether what follows the last failure is more than ``fallback=False`` allows."""
        return not self.rungs or self.rung.method is QR

    def replanned(self, pivots: np.ndarray | None) -> Ladder:
        """Plans what follows the last failure, by the hardness that its pivots show."""
        failed, verdict = self.ended[-1]
        is_doomed = verdict.code is Cause.DOOMED
        evidence = evidence_of(pivots, self.situation.problem.n, failed.precision, is_doomed)
        situation = self.situation.knowing(evidence)
        rungs = plan.plan_after(situation, failed.precision, evidence.is_measured)
        return self._replace(situation=situation, rungs=rungs)

    def without_cholesky(self) -> Ladder:
        return self._replace(situation=self.situation.guessing(False))

    def reconsidered(self, columns: int) -> tuple[Ladder, tuple[Rung, ...]]:
        """Counts one more solve with ``columns`` columns on the present factors.

        It also returns the rungs of better factors, if going without has cost as much as they do.
        """
        rung = self.rung
        device, problem, *_ = self.situation
        if rung.is_inherited:
            cost = costs.factor_seconds(device, problem, self.rungs[1].approach)
            return self, self.rungs[1:] if self.overspent >= cost else ()
        if self.asked or not columns or rung.precision is FP64:
            return self, ()
        rungs, cost, saving = plan.better_factors(self._with(columns), rung)
        overspent = self.overspent + max(saving, 0)
        pays = rungs[0].precision.roundoff < rung.precision.roundoff and overspent >= cost
        return self._replace(overspent=overspent), rungs if pays else ()

    def after_steps(self, columns: int, steps: int) -> Ladder:
        """Counts the time that an earlier matrix's factors have cost in one solve."""
        device, problem, profile, *_ = self._with(columns)
        old, new, *_ = self.rungs
        spent = (steps + 1) * costs.step_seconds(device, problem, old.approach)
        extra = spent - costs.refinement_seconds(device, problem, new.approach, profile)
        return self._replace(overspent=self.overspent + max(extra, 0))

    def _with(self, columns: int) -> Situation:
        return self.situation._replace(problem=self.situation.problem._replace(columns=columns))

    def schedule(
        self, columns: int, tol: float | None, wants_estimates: bool, may_use_digits: bool
    ) -> Schedule:
        """Plans refinement on the present rung. ``columns`` counts the probe if it goes along."""
        rung = self.rung
        device, problem, profile, is_guessed, _ = self._with(columns)
        precision, approach, is_own = rung.precision, rung.approach, not rung.is_inherited
        is_proven = is_guessed or (is_own and precision is FP64)
        is_stationary = is_own and costs.is_stationary(problem.n, precision, profile)
        takes_digits = is_own and may_use_digits
        steps = min(costs.expected_steps(problem.n, precision, profile), rung.patience.steps)
        return Schedule(
            tol=tol,
            is_exact=rung.is_exact,
            patience=rung.patience,
            is_plain=rung.is_exact or is_stationary,
            run=costs.first_run(device, problem, approach, profile, tol),
            checks_definiteness=problem.is_positive and not is_proven,
            wants_estimates=wants_estimates,
            digits=costs.correction_digits(device, problem, approach) if takes_digits else (),
            roundoff=precision.roundoff if is_own else 1.0,
            expected_steps=int(steps),
        )
