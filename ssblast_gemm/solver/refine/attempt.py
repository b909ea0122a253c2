"""Solves with one set of factors, and measures all that the judge needs of the result."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ssblast_gemm.solver.factor.factors import Factors
from ssblast_gemm.solver.planning.ladder import Schedule
from ssblast_gemm.solver.refine.bands import Bands, split_in_bands
from ssblast_gemm.solver.refine.estimates import ConditionEstimate, forward_errors, probe
from ssblast_gemm.solver.refine.loop import Refinement
from ssblast_gemm.solver.refine.refined import Refined
from ssblast_gemm.solver.refine.system import System
from ssblast_gemm.solver.status import FINE, LIMITS, Limits, Verdict, hidden_error, verdict_on

#: A report's forward error is that of this many columns, those with the largest cheap bounds.
_REPORTED_COLUMNS = 8


@dataclasses.dataclass
class Factored:
    """One set of factors, and what solves with them have shown."""

    factors: Factors
    #: Set by the first solve whose probe passes.
    condition: ConditionEstimate | None = None
    needs_gmres: bool = False
    #: Of any solve after the probe's that went all the way, or 0.
    fewest_steps: int = 0
    #: What the device has last refined with, which serves again for a solve of the same shape.
    rounds: object = None
    #: For an earlier matrix's factors: whether they may precondition, by whether it is transposed.
    contracts: dict[bool, bool] = dataclasses.field(default_factory=dict)


class Iterate(NamedTuple):
    """The system that was refined, with b̂ = b · 2^(rows − shifts), and its solutions."""

    b: torch.Tensor
    shifts: torch.Tensor
    refined: Refined
    #: The solutions in the caller's units, if the device has already judged them fine.
    x: torch.Tensor | None = None


Refiner = Callable[[Factored, System, torch.Tensor, Schedule, Limits], Iterate]


class Solution(NamedTuple):
    """Solutions in the caller's units, one to a row, and what is known of them."""

    x: torch.Tensor
    verdict: Verdict
    refined: Refined
    #: The largest estimate that was made. Without a report, one is made only where it may matter.
    forward_error: float = 0.0


def refine_on_host(
    factored: Factored, system: System, b: torch.Tensor, schedule: Schedule, _: Limits
) -> Iterate:
    """Runs the host's loop, on any kind of matrix and factors."""
    vectors, shifts = system.vectors.scale(b, system.exponents.rows)
    condition = factored.condition
    sure_steps = 0
    if condition is None:
        vectors = torch.cat([vectors, probe(system.n, b.dtype, b.device)])
    elif schedule.run > 1 and not schedule.tol:
        sure_steps = factored.fewest_steps - 1
    known = condition is None, sure_steps, condition.rough_inverse_norm if condition else 0.0
    refinement = Refinement(system, factored.factors, vectors, schedule, *known)
    return Iterate(vectors, shifts, refinement.run())


def refine(
    factored: Factored,
    system: System,
    b: torch.Tensor,
    schedule: Schedule,
    limits: Limits,
    refiner: Refiner = refine_on_host,
) -> Iterate:
    """Scales the rows of b and refines their solutions. The probe goes along until it has passed.

    Plain refinement gives way to GMRES where it fails.
    """
    factors, has_probe = factored.factors, factored.condition is None
    schedule = schedule.with_probe() if has_probe else schedule
    schedule = schedule.with_gmres() if factored.needs_gmres else schedule
    iterate = refiner(factored, system, b, schedule, limits)
    if iterate.refined.failure and schedule.is_plain and not schedule.is_exact:
        schedule = schedule.with_gmres()
        iterate = refiner(factored, system, b, schedule, limits)
        factored.needs_gmres = not iterate.refined.failure

    refined = iterate.refined
    if not has_probe:
        if refined.steps and not schedule.tol:
            factored.fewest_steps = min(factored.fewest_steps or refined.steps, refined.steps)
        return iterate
    failure = refined.failure
    if not (schedule.is_exact or failure) and refined.probe_chance > LIMITS.singular_chance:
        failure = _probe_further(system, factors, refined.probe_chance, schedule)
    if schedule.is_exact or not failure:
        # A view would keep all of a large y alive.
        start = refined.y[-1:] if b.shape[0] < _REPORTED_COLUMNS else refined.y[-1:].clone()
        factored.condition = ConditionEstimate(system, factors, start, refined.probe_size)
    return iterate._replace(refined=refined._replace(y=refined.y[:-1], failure=failure))


def _probe_further(
    system: System, factors: Factors, chance: float, schedule: Schedule
) -> Verdict | None:
    """Draws more probes where rounding keeps one residual from proving enough."""
    number, schedule = 0, schedule.with_gmres()
    while chance > LIMITS.singular_chance:
        number += 1
        another = probe(system.n, system.dtype, system.exponents.rows.device, number)
        refined = Refinement(system, factors, another, schedule, has_probe=True).run()
        if refined.failure:
            return refined.failure
        chance *= refined.probe_chance
    return None


def assess(
    factored: Factored,
    system: System,
    b: torch.Tensor,
    iterate: Iterate,
    schedule: Schedule,
    limits: Limits,
) -> Solution:
    """Brings the solutions back to the caller's units, and judges them.

    If refinement on inexact factors has failed, the verdict is why, and x is of no use.
    """
    if iterate.x is not None and not schedule.wants_estimates:
        return Solution(iterate.x, FINE, iterate.refined)
    condition, bands = factored.condition, None
    if condition:
        smallest = iterate.refined.columns.smallest_terms.min(initial=1)
        bands = split_in_bands(b, system.exponents.rows, smallest, factored.factors.real_bytes)
    if bands:
        iterate = refine(factored, system, bands.vectors, schedule, limits)
    refined = iterate.refined
    if refined.failure and not schedule.is_exact:
        return Solution(b, refined.failure, refined)

    assert condition is not None
    x, largest = system.vectors.unscale(refined.y, system.exponents.columns, iterate.shifts)
    of_x, of_y = largest.numpy(force=True)
    error = hidden = 0.0
    if math.isfinite(size := of_x.max(initial=refined.backward_error)):
        if bands:
            x, of_y = bands.summed(x), of_y[: len(b)]
            of_x = x.abs().amax(1).numpy(force=True)
        size = of_x.min(initial=1, where=of_y != 0)
        with np.errstate(all="ignore"):
            error, hidden = _forward_error(factored, system, iterate, bands, of_x, schedule)
    figures = condition.figures(limits, is_regular=not schedule.is_exact)._replace(
        backward_error=refined.backward_error,
        correction=float(refined.columns.last_correction.max(initial=0)),
        forward_error=error,
        hidden_error=hidden,
        largest_x=float(size),
    )
    return Solution(x, verdict_on(figures, limits, refined.failure), refined, error)


def _forward_error(
    factored: Factored,
    system: System,
    iterate: Iterate,
    bands: Bands | None,
    of_x: np.ndarray,
    schedule: Schedule,
) -> tuple[float, float]:
    """Returns the largest estimate of a forward error, and a bound on what it may have missed."""
    condition, refined, columns = factored.condition, iterate.refined, iterate.refined.columns
    assert condition is not None
    inverse_norm = LIMITS.probe_safety * condition.rough_inverse_norm
    bounds = columns.sensitivity * inverse_norm
    is_wanted = ~(bounds <= LIMITS.forward_error)
    if not (is_wanted.any() or bands or schedule.wants_estimates):
        return 0.0, 0.0
    hidden = hidden_error(bounds, columns.unit, schedule.roundoff * condition.rough)
    missed = float(hidden[is_wanted].max(initial=0))
    # Float64 factors have nobody to pass the question on to.
    checks_rows = schedule.is_exact and not missed <= LIMITS.forward_error
    is_wanted |= bands is not None
    if schedule.wants_estimates:
        is_wanted[np.argsort(-bounds)[:_REPORTED_COLUMNS]] = True
    if bands:
        of_x = of_x[torch.cat(bands.owners).numpy(force=True)]
    is_wanted &= (of_x > 0) & (columns.sensitivity != 0)
    if not is_wanted.any():
        return 0.0, 0.0
    chosen = torch.from_numpy(is_wanted.nonzero()[0]).to(refined.y.device)
    log_sizes = torch.from_numpy(np.log2(of_x[is_wanted])).to(chosen.device)
    log_units = iterate.shifts[chosen, 0] - log_sizes
    errors = forward_errors(
        system, factored.factors, refined.y[chosen], iterate.b[chosen], log_units, checks_rows
    )
    shortfall = 1 if schedule.is_exact else condition.shortfall
    return float(errors.amax()) * shortfall, 0.0 if checks_rows else missed
