"""Refinement on the normal equations, and its stopping rule: Karlson and Waldén's estimate.

With 1/t² = ‖b‖²/‖A‖_F² + ‖x‖², the backward error is about t‖(AᴴA + t²‖r‖²I)^−½ Aᴴr‖. Dropping
either term of the sum gives a bound that costs nothing, and the smaller one nearly always suffices.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from ssblast_gemm.runtime.powers import MODERATE
from ssblast_gemm.solver.factor.factors import Factors
from ssblast_gemm.solver.least_squares.gram import Triangle
from ssblast_gemm.solver.least_squares.householder import Householder
from ssblast_gemm.solver.least_squares.tall import TallMatrix, sent
from ssblast_gemm.solver.planning.plan import Patience
from ssblast_gemm.solver.refine import estimates
from ssblast_gemm.solver.status import LIMITS, Cause, Verdict

#: The factors' own error is in the estimate, so only the last rung may go to the limit.
_ENOUGH = LIMITS.least_squares_error / 2
_norm = torch.linalg.vector_norm


class Refined(NamedTuple):
    x: torch.Tensor
    #: The worst column's backward error, as a fraction of ‖A‖_F, after each step that was measured.
    history: list[float]
    #: The step that would follow, for x's own unknowns; None where x is not among them.
    correction: torch.Tensor | None = None
    failure: Verdict | None = None


class Estimator:
    """Estimates backward errors in the caller's units and, if those are uneven, in Â's too.

    Its arrays have a row for each of these, and a column for each right-hand side.
    """

    def __init__(self, matrix: TallMatrix, b: torch.Tensor, is_adjoint: bool) -> None:
        # Raising a unit can only raise the estimate, and keeps the squares in range.
        units = matrix.units.clip(min=2.0**-MODERATE)[None]
        if units.min() < 1 / LIMITS.even_scales:
            units = np.concatenate([units, np.ones_like(units)])
        self._units, self._is_adjoint = sent(units[:, None], matrix.device), is_adjoint
        self._of_a = np.linalg.norm(units * matrix.norms, axis=1, keepdims=True)
        self._of_b = _norm(b * self._units if is_adjoint else b[None], dim=2)

    def measure(
        self, x: torch.Tensor, r: torch.Tensor, s: torch.Tensor, d: torch.Tensor, y: torch.Tensor
    ) -> tuple[np.ndarray, float]:
        """Takes in an iterate, with s = Âᴴr (or its own residual) and the step d that follows.

        Returns the steps' norms in the Gram matrix, and the norm of the vector y.
        """
        of_r, of_s = _norm(r, dim=1)[None], _norm(s * self._units, dim=2)
        of_x = of_r if self._is_adjoint else _norm(x / self._units, dim=2)
        figures = self._of_b, of_x, of_r, of_s, torch.linalg.vecdot(s, d).real[None]
        read = torch.cat([torch.cat(figures).flatten(), _norm(y)[None]]).numpy(force=True)
        ends = np.cumsum([each.shape[0] for each in figures])
        of_b, of_x, of_r, of_s, energy = np.split(read[:-1].reshape(ends[-1], -1), ends[:-1])
        with np.errstate(all="ignore"):
            self._t, steps = 1 / np.hypot(of_b / self._of_a, of_x), np.sqrt(abs(energy))
            self._shifts, self._s = self._t * (of_s if self._is_adjoint else of_r), s
            # A system of full row rank is consistent, so its residual is the backward error.
            bounds = self._t * of_s if self._is_adjoint else np.fmin(self._t * steps, of_s / of_r)
            self._errors = np.where(of_s == 0, 0, bounds / self._of_a)
        return steps[0], float(read[-1])

    def sharpen(self, factors: Factors, x: torch.Tensor, following: torch.Tensor) -> None:
        """Replaces bounds that are too large by the estimate, to within a factor of two.

        Those rows of ``following`` become x plus a step that is damped by the estimate's shift.
        That lowers the backward error where a full step would only magnify the noise in s.
        """
        if isinstance(factors, Householder) and factors.svd:
            return self._sharpen_at_rank(*factors.svd[1:], x, following)
        if self._is_adjoint or not isinstance(factors, Triangle):
            return
        for i, (errors, shifts) in enumerate(zip(self._errors, self._shifts, strict=True)):
            pending = (errors > _ENOUGH) & (shifts > 0) & (shifts < np.inf)
            while pending.any():
                shift = shifts[pending].min()
                group = np.flatnonzero(pending & (shifts <= 2 * shift))
                rows, upper = group.tolist(), factors.shifted(shift / self._units[i, 0]).upper
                half = torch.linalg.solve_triangular(upper.mH, self._s[rows].T, upper=False)
                following[rows] = x[rows] + torch.linalg.solve_triangular(upper, half, upper=True).T
                found = _norm(half, dim=0).numpy(force=True) * self._t[i, group] / self._of_a[i]
                errors[group], pending[group] = np.fmin(errors[group], found), False

    def _sharpen_at_rank(
        self, values: torch.Tensor, right: torch.Tensor, x: torch.Tensor, following: torch.Tensor
    ) -> None:
        """Sharpens the bounds for the matrix of a deficient rank, whose SVD serves every shift."""
        damped = torch.hypot(values, sent(self._shifts[0, :, None], x.device))
        half = self._s @ right.conj() / damped
        following[: len(x)] = (half / damped) @ right.T + (0 if self._is_adjoint else x)
        found = _norm(half * values if self._is_adjoint else half, dim=1).numpy(force=True)
        self._errors = np.fmin(self._errors, np.where(found, found * self._t / self._of_a, 0))

    @property
    def errors(self) -> np.ndarray:
        """Each column's largest estimate, with infinity for NaN."""
        worst = self._errors.max(0)
        return np.where(np.isnan(worst), np.inf, worst)


def refine(
    matrix: TallMatrix,
    factors: Factors,
    b: torch.Tensor,
    is_adjoint: bool,
    patience: Patience,
    records: bool,
) -> Refined:
    """Minimises ‖b − Âx‖, or finds the shortest x with Âᴴx = b. Raises Breakdown.

    Both solve Âᴴ(c − Ây) = g: one for y, with g = 0, and the other for c − Ây. One more column has
    c = g = 0 and starts at random. It would never lose its part in a null space, so it vanishes
    only if Â has full rank, and it does so at the factors' worst rate. That rate says which steps
    are worth measuring. With ``records``, the others are measured too, for the history alone.
    """
    count, estimator = len(b), Estimator(matrix, b, is_adjoint)
    c, y = b.new_zeros((count + 1, matrix.m)), b.new_zeros((count + 1, matrix.n))
    if not is_adjoint:
        c[:count] = b
    if is_exact := isinstance(factors, Householder):
        (c if is_adjoint else y)[:count] = factors.solution(b, is_adjoint)
    else:
        y[count] = estimates.probe(matrix.n, matrix.dtype, matrix.device)[0]
    least = sizes = np.full(count, np.inf)
    best, history, is_settled = None, [], np.zeros(count, bool)
    probe = math.sqrt(matrix.n)
    measured = -1
    due = 0 if is_exact else 1
    for step in range(patience.steps + 1):
        r, s = matrix.sweep(c, y)
        if not (step or is_exact):
            matrix.check_unchanged(r[count:])
        x = (r if is_adjoint else y)[:count]
        if is_adjoint:
            s[:count] -= b
            c[:count], y[:count] = x, 0
        d = factors.solve(s, False)
        y = y + d
        factors.check()
        if step < due and not (records and step):
            continue
        new_sizes, new_probe = estimator.measure(x, r[:count], s[:count], d[:count], y[count])
        if step < due:
            history.append(float(estimator.errors.max(initial=0)))
            continue
        rate = (new_probe / probe) ** (1 / (step - measured)) if probe else 0.0
        is_regular = is_exact or new_probe <= LIMITS.singular_chance
        # After QR the full steps are noise from the start, while damped ones can mend its errors.
        has_stalled = ~(new_sizes < sizes / 2) & (is_regular and not is_exact)
        is_settled |= (estimator.errors <= LIMITS.least_squares_goal) | has_stalled
        is_last = (is_regular and is_settled.all()) or step == patience.steps
        if is_last or is_exact:
            estimator.sharpen(factors, x, y)
        errors = estimator.errors
        # QR's x is kept if it can be, as past a condition of 2⁵³ a step may only inflate it.
        is_better = (errors < least) & (least > _ENOUGH * is_exact) | (best is None)
        if best is None or is_better.all():
            best = x
        elif is_better.any():
            best = torch.where(sent(is_better[:, None], x.device), x, best)
        least = np.where(is_better, errors, least)
        history.append(float(least.max(initial=0)))
        is_slow = not rate < LIMITS.least_squares_error ** (1 / patience.steps)
        if is_slow and not is_regular and step >= patience.grace:
            return Refined(best, history, failure=Verdict(Cause.TOO_SLOW, (step,)))
        if is_last or (is_exact and history[-1] <= _ENOUGH):
            break
        sizes, probe, measured = new_sizes, new_probe, step
        excess = max(history[-1] / LIMITS.least_squares_goal, probe / LIMITS.singular_chance)
        is_steady = rate > 0 and not is_slow and 1 < excess < math.inf
        needed = math.ceil(math.log(excess, 1 / rate)) if is_steady else 1
        due = min(step + needed, patience.steps)
    assert best is not None
    failure = None
    if not is_regular:
        failure = Verdict(Cause.PROBE_STALLED)
    elif history[-1] > (limit := LIMITS.least_squares_error if is_exact else _ENOUGH):
        failure = Verdict(Cause.STALLED, (history[-1], limit))
    # For the adjoint the step is Âd, which would take one more pass.
    return Refined(best, history, None if is_adjoint else d[:count], failure)
