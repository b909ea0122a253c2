"""Refines in float64 until the accuracy contract is met, or cannot be."""

import math
from typing import NamedTuple

import numpy as np
import torch

from ssblast_gemm.solver.factor.factors import Factors
from ssblast_gemm.solver.planning.costs import BASIS_BYTES
from ssblast_gemm.solver.planning.ladder import Schedule
from ssblast_gemm.solver.refine.krylov import KrylovSpace, Progress
from ssblast_gemm.solver.refine.refined import Columns, Refined
from ssblast_gemm.solver.refine.small_steps import digits_to_multiply, digits_to_solve
from ssblast_gemm.solver.refine.system import Errors, System
from ssblast_gemm.solver.status import LIMITS, PACE, UNIT_ROUNDOFF, Cause, Verdict, limits_for

_LONGEST_CYCLE, _SHORTEST_CYCLE = 60, 10
_COMPONENTWISE_GOAL = LIMITS.componentwise_goal


class _Step(NamedTuple):
    """A corrected iterate."""

    y: torch.Tensor
    correction: torch.Tensor
    progress: Progress | None = None
    #: The residual and the errors, if they have been found on the way.
    measured: tuple[torch.Tensor, Errors] | None = None


def cycle_length(n: int, step_bytes: int) -> int:
    """Returns the most steps in a cycle of GMRES, if one vector for each column has those bytes."""
    return min(max(BASIS_BYTES // (2 * step_bytes), _SHORTEST_CYCLE), _LONGEST_CYCLE, n)


def _selection(indices: np.ndarray, device: torch.device) -> slice | torch.Tensor:
    """Turns ascending indices into a slice if it can, which needs no transfer and no copy."""
    if indices[-1] - indices[0] == len(indices) - 1:
        return slice(indices[0], indices[-1] + 1)
    return torch.from_numpy(indices).to(device)


def _steps_left(progress: Progress) -> int:
    """Counts the steps until every target is met, if each goes on at its last rate."""
    is_open = progress.is_open
    before, now = progress.reductions[-2:, is_open]
    rate = np.minimum(now / before, 0.9)
    steps = np.log(np.maximum(progress.targets[is_open] / now, 1e-99)) / np.log(rate)
    return max(math.ceil(steps.max()), 1)


class Refinement:
    """Refines the solutions of the scaled system for some right-hand sides.

    Each goes on while it halves its error: first normwise, to the bound, and then componentwise.
    The first stage alone leaves a forward error far above float64 LU's.
    """

    def __init__(
        self,
        system: System,
        factors: Factors,
        b: torch.Tensor,
        schedule: Schedule,
        has_probe: bool = False,
        sure_steps: int = 0,
        inverse_norm: float = 0.0,
    ) -> None:
        """With ``has_probe``, the last right-hand side is the probe, which shows if A is regular.

        Earlier solves on these factors may have shown that ``sure_steps`` are needed, and ‖Â⁻¹‖∞.
        """
        self._system, self._factors, self._b, self._schedule = system, factors, b, schedule
        self._has_probe, self._sure_steps, self._inverse_norm = has_probe, sure_steps, inverse_norm
        count = b.shape[0]
        self._is_probe = np.arange(count) >= count - has_probe
        self._bound = limits_for(system.n, schedule.tol).backward_error
        #: ``_kept`` has views of these rows.
        self._figures = np.full((len(Columns._fields), count), np.inf)
        self._kept = kept = Columns(*self._figures)
        kept.goal[:] = np.where(self._is_probe, LIMITS.probe_goal, self._bound)
        kept.last_correction[:] = 0
        self._history: list[float] = []
        self._failure: Verdict | None = None
        self._steps = 0

    def run(self) -> Refined:
        system, factors, schedule = self._system, self._factors, self._schedule
        b = residual = self._b
        count = b.shape[0]
        slab = min(BASIS_BYTES // (system.n * b.itemsize * 2 * _SHORTEST_CYCLE), 1024)
        if count > max(slab, 1) and not schedule.is_plain:
            return self._run_in_slabs(max(slab, 1))
        starts_at_zero = not (schedule.is_plain and count)
        y = torch.zeros_like(b) if starts_at_zero else factors.solve(b, system.transposed)
        active, probe_size = np.arange(count), None
        if self._has_probe and schedule.is_exact:
            # Float64 factors are judged by their condition estimate, not by the probe's residual.
            probe_size = torch.linalg.vector_norm(y[-1], torch.inf)
            active = active[:-1]
            if not len(active):
                factors.check()
                self._history.append(0.0)
        while len(active):
            rows, is_all = _selection(active, b.device), len(active) == count
            iterate, own_b = (y, b) if is_all else (y[rows], b[rows])
            skips_first = schedule.is_plain and schedule.run > 1 and not self._steps
            if not schedule.is_plain:
                step = self._cycle(iterate, residual, active)
            elif skips_first:
                # A second step follows unseen where it is cheap or likely, which saves a wait.
                if schedule.wants_estimates:
                    self._record(self._errors_of_first(iterate, own_b), None, active)
                step = self._second_step(iterate, own_b, system.bare_residual(iterate, own_b), y)
            elif self._steps:
                correction = factors.solve(residual, system.transposed)
                step = _Step(iterate + correction, correction)
            else:
                step = _Step(iterate, iterate)
            candidate, correction, progress, measured = step
            factors.check()
            if measured:
                residual, errors = measured
            else:
                residual, magnitudes = system.residual(
                    candidate, own_b, system.has_moderate_columns
                )
                errors = system.errors(residual, magnitudes, candidate, own_b, correction)
            self._steps += len(progress.reductions) - 1 if progress else 1
            if schedule.wants_estimates:
                self._record(errors, progress, active)
            if skips_first and (errors.correction > LIMITS.correction).any():
                self._judge(self._errors_of_first(iterate, own_b), active)
            accepted, goes_on = self._judge(errors, active)
            if not accepted.all():
                keep = torch.from_numpy(accepted).to(b.device)[:, None]
                candidate = torch.where(keep, candidate, iterate)
            if is_all:
                y = candidate
            else:
                y[rows] = candidate
            active = active[goes_on]
            if len(active):
                residual = residual[_selection(goes_on.nonzero()[0], b.device)]
        if probe_size is not None:
            self._kept.solution_largest[-1] = float(probe_size)
        course = self._steps, self._history, self._failure
        return Refined.of(system, schedule, y, self._figures, self._has_probe, *course)

    def _run_in_slabs(self, slab: int) -> Refined:
        """Bounds the memory of GMRES's bases. The probe's slab goes first."""
        done: list[Refined] = []
        for some in reversed(self._b.tensor_split(math.ceil(len(self._b) / slab))):
            known = self._has_probe and not done, self._sure_steps
            refinement = Refinement(self._system, self._factors, some, self._schedule, *known)
            done.insert(0, refinement.run())
            if done[0].failure:
                return done[0]
        return done[-1]._replace(
            y=torch.cat([part.y for part in done]),
            columns=Columns(*np.concatenate([part.columns for part in done], axis=1)),
            steps=max(part.steps for part in done),
            history=max((part.history for part in done), key=len),
        )

    def _errors_of_first(self, y: torch.Tensor, b: torch.Tensor) -> Errors:
        residual, magnitudes = self._system.residual(y, b, self._system.has_moderate_columns)
        return self._system.errors(residual, magnitudes, y, b, y)

    def _second_step(
        self, y: torch.Tensor, b: torch.Tensor, residual: torch.Tensor, with_probe: torch.Tensor
    ) -> _Step:
        """Corrects plain refinement's first iterate, in int8 digits where that is quicker."""
        system, schedule = self._system, self._schedule
        choices = () if system.has_extended_residual else schedule.digits
        digits = digits_to_solve(choices, residual, with_probe, self._inverse_norm)
        if digits is None:
            correction = self._factors.solve(residual, system.transposed)
            return _Step(y + correction, correction)
        correction = self._factors.solve_in_digits(residual, system.transposed, digits)
        step = _Step(y + correction, correction)
        digits = digits_to_multiply(choices, system, correction, y, self._bound)
        if digits is None or schedule.wants_estimates:
            return step
        measured = system.measure_step((y, residual), step.y, b, digits, _COMPONENTWISE_GOAL)
        return step._replace(measured=measured)

    def _cycle(self, y: torch.Tensor, residual: torch.Tensor, active: np.ndarray) -> _Step:
        """Runs a cycle of flexible GMRES."""
        system, aims, longest_run = self._system, self._aims(active), self._schedule.run
        length = cycle_length(system.n, residual.nbytes)
        space = system.vectors.krylov_space(residual, length)
        space.extend(residual)
        run = 1 if self._steps else max(longest_run, self._sure_steps)
        checks_probe = self._schedule.checks_definiteness and self._is_probe[active[-1]]
        while run:
            for _ in range(min(run, length - space.steps)):
                direction = self._factors.solve(space.basis[space.steps], system.transposed)
                space.extend(system.multiply(direction), direction)
            if checks_probe:
                space.send_curvature(-1)
            self._factors.check()
            progress, run = space.fit(aims), 0
            if progress.is_open.any():
                self._failure = self._hopeless(progress)
                if not self._failure and space.steps < length:
                    run = min(_steps_left(progress), longest_run)
        if checks_probe and (cause := self._indefinite(space, progress)):
            self._failure = self._failure or cause
            self._kept.error[-1] = np.nan  # no later figure compares well with this
        return _Step(*space.combine(y), progress)

    def _indefinite(self, space: KrylovSpace, progress: Progress) -> Verdict | None:
        """Says why the probe's cycle has not shown A to be positive definite, if it has not."""
        if not progress.first_norms[-1] * progress.reductions[-1, -1] <= LIMITS.definite_residual:
            return Verdict(Cause.PROBE_TOO_SLOW)
        is_negative = space.has_negative_curvature(progress.taken[-1])
        return Verdict(Cause.INDEFINITE) if is_negative else None

    def _aims(self, active: np.ndarray) -> np.ndarray:
        """Returns the reductions, for ``KrylovSpace.fit``, that should make this the last cycle."""
        system, tol, is_probe = self._system, self._schedule.tol, self._is_probe[active]
        if not self._steps:
            probe_aim = LIMITS.probe_goal * PACE.probe_aim / math.sqrt(system.n)
            aim = max(tol or 0, UNIT_ROUNDOFF) * PACE.first_aim * system.norm
            return np.array([is_probe * probe_aim, ~is_probe * aim])
        with np.errstate(divide="ignore", over="ignore"):
            needed = self._kept.goal[active] / self._kept.error[active]
            if tol is None:
                second = np.minimum(needed, _COMPONENTWISE_GOAL / self._kept.componentwise[active])
                needed = np.where(is_probe, needed, second)
        # An extended residual also shows the errors in small entries of y, which may be large in x.
        loosest = PACE.loosest_aim
        loosest *= 1e-3 * 2.0**-system.column_span if system.has_extended_residual else 1
        aims = np.maximum(np.minimum(needed * PACE.later_aim, loosest), PACE.tightest_aim)
        return np.array([aims, 0 * aims])

    def _hopeless(self, progress: Progress) -> Verdict | None:
        patience, is_open = self._schedule.patience, progress.is_open
        in_cycle = len(progress.reductions) - 1
        steps = self._steps + in_cycle
        if steps >= patience.steps:
            return Verdict(Cause.OUT_OF_STEPS, (steps,))
        if steps < patience.grace or in_cycle < 3:
            return None
        before, _, now = progress.reductions[-3:, is_open]
        hoped = now * np.minimum(now / before, 1) ** (PACE.hope * patience.steps / 2)
        if (hoped > progress.targets[is_open]).any():
            return Verdict(Cause.TOO_SLOW, (steps,))
        return None

    def _record(self, errors: Errors, progress: Progress | None, active: np.ndarray) -> None:
        """Extends the history by the cycle's estimates, and then by the measured error."""
        is_settled = ~self._is_probe
        is_settled[active] = False
        settled = self._kept.error[is_settled].max(initial=0)
        figures = errors.normwise[None]
        if progress and len(progress.reductions) > 2:
            with np.errstate(all="ignore"):
                start = self._kept.error[active]
                if not self._history:
                    start = progress.first_norms / errors.solution_norm / self._system.norm
                    start[np.isnan(start)] = 0
                figures = np.concatenate([start * progress.reductions[1:-1], figures])
        self._history += figures[:, ~self._is_probe[active]].max(1, initial=settled).tolist()

    def _judge(self, errors: Errors, active: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Decides which candidates replace the iterate, and which go on. NaN fails each test."""
        is_probe, error = self._is_probe[active], errors.normwise.copy()
        if is_probe[-1]:
            rounding = UNIT_ROUNDOFF * self._system.norm * errors.solution_norm[-1]
            self._kept.goal[-1] = min(max(LIMITS.probe_goal, rounding), LIMITS.probe_limit)
            error[-1] = errors.residual_norm[-1]
        goal, old_error = self._kept.goal[active], self._kept.error[active]
        componentwise, old_componentwise = errors.componentwise, self._kept.componentwise[active]
        meets, met = error <= goal, old_error <= goal

        # An extended residual has more to give than the backward error shows, so it is used once.
        first_goal = 0 if self._system.has_extended_residual else _COMPONENTWISE_GOAL
        polishes = componentwise > first_goal
        accepted = error < old_error
        if met.any():
            is_no_worse = componentwise <= np.maximum(old_componentwise, _COMPONENTWISE_GOAL)
            halves = componentwise <= old_componentwise / 2
            halves &= componentwise > _COMPONENTWISE_GOAL
            accepted, polishes = np.where(met, [meets & is_no_worse, halves], [accepted, polishes])
            self._kept.last_correction[active[met]] = np.fmax(errors.correction[met], 0)
        # Where A is singular to working precision, x may grow at each step, and so flatter every
        # backward error. A large step must therefore halve the residual itself.
        if (is_large := errors.correction > LIMITS.correction).any():
            halves = errors.given_residual <= self._kept.given_residual[active] / 2
            halves &= errors.residual_norm <= self._kept.residual_norm[active] / 2
            accepted &= halves | ~is_large
        polishes &= ~is_probe & (self._schedule.tol is None)
        may_give_way = self._schedule.is_plain and not self._schedule.is_exact
        least_gain = PACE.least_plain_gain if may_give_way else PACE.least_gain
        goes_on = accepted & np.where(meets, polishes, error <= old_error / least_gain)
        if self._failure:
            goes_on[:] = False

        found = [error, goal, *(getattr(errors, name) for name in Columns._fields[2:-1])]
        self._figures[:-1, active[accepted]] = np.array(found)[:, accepted]
        return accepted, goes_on
