"""Refines in float64 until the accuracy contract is met, or cannot be."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch

from ssblast_gemm.solver.factorization.factors import Factors
from ssblast_gemm.solver.planning.plan import Patience
from ssblast_gemm.solver.refinement.krylov import Progress
from ssblast_gemm.solver.refinement.system import Errors, System

UNIT_ROUNDOFF = 2.0**-53
_COMPONENTWISE_GOAL = 4 * UNIT_ROUNDOFF
#: A singular matrix leaves about 1 of an N(0, 1) right-hand side; 1e-4 has let some through.
_PROBE_GOAL = 1e-6
#: For GMRES's two bases.
BASIS_BYTES = 512 << 20
_LONGEST_CYCLE, _SHORTEST_CYCLE = 60, 10


def default_bound(n: int) -> float:
    return max(math.sqrt(n), 4) * UNIT_ROUNDOFF


class Request(NamedTuple):
    tol: float | None
    #: None for float64 factors, whose solves need no GMRES around them.
    patience: Patience | None
    #: Whether the last right-hand side is the probe, a random one that shows if A is regular.
    has_probe: bool = False
    #: Whether the probe must also find A positive definite.
    is_positive: bool = False
    #: The GMRES steps to queue before the first look at their progress, and the most between looks.
    run: int = 1


class Refined(NamedTuple):
    y: torch.Tensor
    backward_error: float
    history: list[float]
    #: The largest step, as a fraction of x, that was taken from an x that met the bound.
    last_correction: float
    #: Why the contract is not met, or None.
    failure: str | None


def refine(system: System, factors: Factors, b: torch.Tensor, request: Request) -> Refined:
    """Right-hand sides go in batches that bound the memory; the probe's is first."""
    batch = BASIS_BYTES // (system.n * b.itemsize * 2)
    if request.patience:
        batch = min(batch // _SHORTEST_CYCLE, 1024)
    if len(b) <= batch:
        return _Refinement(system, factors, b, request).run()
    done: list[Refined] = []
    for some in reversed(b.tensor_split(math.ceil(len(b) / max(batch, 1)))):
        done.append(_Refinement(system, factors, some, request).run())
        if done[-1].failure and request.patience:
            return done[-1]
        request = request._replace(has_probe=False)
    return Refined(
        torch.cat([part.y for part in reversed(done)]),
        float(np.max([part.backward_error for part in done])),
        max((part.history for part in done), key=len),
        max(part.last_correction for part in done),
        next((part.failure for part in done if part.failure), None),
    )


def _selection(indices: np.ndarray, device: torch.device) -> slice | torch.Tensor:
    """For ascending indices. A slice needs neither a transfer nor a copy."""
    if indices[-1] - indices[0] == len(indices) - 1:
        return slice(indices[0], indices[-1] + 1)
    return torch.from_numpy(indices).to(device)


def _steps_left(progress: Progress) -> int:
    """Until every target is met, if each reduction goes on at its last rate."""
    is_open = progress.is_open
    before, now = progress.reductions[-2:, is_open]
    rate = np.minimum(now / before, 0.9)
    steps = np.log(np.maximum(progress.targets[is_open] / now, 1e-99)) / np.log(rate)
    return max(math.ceil(steps.max()), 1)


class _Refinement:
    """Each right-hand side goes on while it halves its error: first normwise, to the bound, and
    then componentwise. The first stage alone leaves a forward error far above float64 LU's."""

    def __init__(self, system: System, factors: Factors, b: torch.Tensor, request: Request):
        self._system, self._factors, self._b, self._request = system, factors, b, request
        count = len(b)
        self._is_probe = np.arange(count) >= count - request.has_probe
        self._bound = request.tol or default_bound(system.n)
        #: What each error is held to: a backward error, or the probe's residual norm.
        self._goal = np.where(self._is_probe, _PROBE_GOAL, self._bound)
        self._error, self._componentwise = np.full((2, count), np.inf)
        self._last_correction = np.zeros(count)
        self._history: list[float] = []
        self._verdict: str | None = None

    def run(self) -> Refined:
        b = residual = self._b
        y = torch.zeros_like(b)
        active, progress = np.arange(len(b)), None
        if self._request.has_probe and not self._request.patience:
            # Float64 factors are judged by their condition estimate, not by the probe's residual.
            first = self._factors.solve(b, self._system.transposed)
            y[-1], correction, active = first[-1], first[:-1], active[:-1]
            if not len(active):
                self._history.append(0.0)
        while len(active):
            rows = _selection(active, b.device)
            iterate = y[rows]
            if self._request.patience:
                candidate, correction, progress = self._cycle(iterate, residual, active)
            else:
                if self._history or not self._request.has_probe:
                    correction = self._factors.solve(residual, self._system.transposed)
                candidate = iterate + correction
            residual, errors = self._system.measure(candidate, b[rows], correction)
            self._record(errors, progress, active)
            accepted, goes_on = self._judge(errors, active)
            if not accepted.all():
                keep = torch.from_numpy(accepted).to(b.device)[:, None]
                candidate = torch.where(keep, candidate, iterate)
            y[rows] = candidate
            active = active[goes_on]
            if len(active):
                residual = residual[_selection(goes_on.nonzero()[0], b.device)]
        wanted = ~self._is_probe
        return Refined(
            y,
            float(self._error[wanted].max(initial=0)),
            self._history,
            float(self._last_correction[wanted].max(initial=0)),
            self._failure(),
        )

    def _cycle(
        self, y: torch.Tensor, residual: torch.Tensor, active: np.ndarray
    ) -> tuple[torch.Tensor, torch.Tensor, Progress]:
        """One cycle of right-preconditioned flexible GMRES: y corrected, and the correction."""
        system, aims, longest_run = self._system, self._aims(active), self._request.run
        room = BASIS_BYTES // (2 * residual.numel() * residual.itemsize)
        length = min(max(room, _SHORTEST_CYCLE), _LONGEST_CYCLE, system.n)
        space = system.vectors.krylov_space(residual, length)
        run = 1 if self._history else longest_run
        while run:
            for _ in range(min(run, length - space.steps)):
                direction = self._factors.solve(space.basis[space.steps], system.transposed)
                space.extend(direction, system.multiply(direction))
            progress, run = space.fit(aims), 0
            self._factors.check()
            if progress.is_open.any():
                self._verdict = self._hopeless(progress)
                if not self._verdict and space.steps < length:
                    run = min(_steps_left(progress), longest_run)
        checks_curvature = self._request.is_positive and self._is_probe[active[-1]]
        checks_curvature &= not self._verdict
        if checks_curvature and space.has_negative_curvature(-1, progress.taken[-1]):
            self._verdict = "A appears to be indefinite"
            self._error[-1] = np.nan  # no later figure compares well with this
        return *space.combine(y), progress

    def _aims(self, active: np.ndarray) -> np.ndarray:
        """For ``KrylovSpace.fit``: the reductions that should end refinement with this cycle."""
        system, tol, is_probe = self._system, self._request.tol, self._is_probe[active]
        if not self._history:
            probe_aim = _PROBE_GOAL / 4 / math.sqrt(system.n)
            aim = max(tol or 0, UNIT_ROUNDOFF) / 4 * system.norm
            return np.array([is_probe * probe_aim, ~is_probe * aim])
        with np.errstate(divide="ignore", over="ignore"):
            needed = self._goal[active] / self._error[active]
            if tol is None:
                second = np.minimum(needed, _COMPONENTWISE_GOAL / self._componentwise[active])
                needed = np.where(is_probe, needed, second)
        # An extended residual also shows the errors in small entries of y, which may be large in x.
        loosest = 1e-4 * 2.0**-system.column_span if system.has_extended_residual else 0.1
        aims = np.maximum(np.minimum(needed / 8, loosest), 1e-10)
        return np.array([aims, 0 * aims])

    def _hopeless(self, progress: Progress) -> str | None:
        patience, is_open = self._request.patience, progress.is_open
        assert patience is not None
        in_cycle = len(progress.reductions) - 1
        steps = len(self._history) + in_cycle
        if steps >= patience.steps:
            return f"still short after {steps} steps"
        if steps < patience.grace or in_cycle < 3:
            return None
        # GMRES speeds up as it goes, so its present rate is given three times the steps allowed.
        before, _, now = progress.reductions[-3:, is_open]
        hoped = now * np.minimum(now / before, 1) ** (1.5 * patience.steps)
        if (hoped > progress.targets[is_open]).any():
            return f"converging too slowly after {steps} steps"
        return None

    def _record(self, errors: Errors, progress: Progress | None, active: np.ndarray) -> None:
        """Extends the history by the cycle's estimates, and then by the measured error."""
        is_settled = ~self._is_probe
        is_settled[active] = False
        settled = self._error[is_settled].max(initial=0)
        figures = errors.normwise[None]
        if progress and len(progress.reductions) > 2:
            with np.errstate(all="ignore"):
                start = self._error[active]
                if not self._history:
                    start = progress.first_norms / errors.solution_norm / self._system.norm
                    start[np.isnan(start)] = 0
                figures = np.concatenate([start * progress.reductions[1:-1], figures])
        self._history += figures[:, ~self._is_probe[active]].max(1, initial=settled).tolist()

    def _judge(self, errors: Errors, active: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which candidates replace the iterate, and which go on. NaN fails every comparison."""
        is_probe, goal = self._is_probe[active], self._goal[active]
        error, old_error = (
            np.where(is_probe, errors.residual_norm, errors.normwise),
            self._error[active],
        )
        componentwise, old_componentwise = errors.componentwise, self._componentwise[active]
        meets, met = error <= goal, old_error <= goal

        is_no_worse = componentwise <= np.maximum(old_componentwise, _COMPONENTWISE_GOAL)
        accepted = np.where(met, meets & is_no_worse, error < old_error)
        polishes = (componentwise > _COMPONENTWISE_GOAL) & (componentwise <= old_componentwise / 2)
        # An extended residual has more to give than the backward error shows, so it is used once.
        floor = 0 if self._system.has_extended_residual else _COMPONENTWISE_GOAL
        polishes |= ~met & (componentwise > floor)
        polishes &= ~is_probe & (self._request.tol is None)
        goes_on = accepted & np.where(meets, polishes, error <= old_error / 2)
        if self._verdict:
            goes_on[:] = False

        self._error[active[accepted]] = error[accepted]
        self._componentwise[active[accepted]] = componentwise[accepted]
        self._last_correction[active[met]] = np.fmax(errors.correction[met], 0)
        return accepted, goes_on

    def _unresolved(self) -> str | None:
        """Under uneven column scales, the largest entries of x may be the smallest of y. Only the
        componentwise error speaks for those, and low-precision factors may not resolve them."""
        if self._request.tol or not self._request.patience or self._system.column_span <= 4:
            return None
        if self._verdict and self._system.has_extended_residual:
            return self._verdict
        worst = self._componentwise[~self._is_probe].max(initial=0)
        return f"stalled at a componentwise error of {worst:.1e}" if worst > 2.0**-40 else None

    def _failure(self) -> str | None:
        missed = ~(self._error <= self._goal)
        if self._request.patience is None:
            missed &= ~self._is_probe
        if not missed.any():
            return self._unresolved()
        if self._verdict:
            return self._verdict
        if not (missed & ~self._is_probe).any():
            return "a random right-hand side did not converge, so A may be singular"
        worst = self._error[~self._is_probe].max()
        if math.isinf(worst):
            return "the solution is not finite"
        return f"stalled at a backward error of {worst:.1e}, above {self._bound:.1e}"
