"""Has the device refine for the dispatcher, and tells the dispatcher what has come of it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from ssblast_gemm.detect import describe_gpu
from ssblast_gemm.solver.gpu.factors import GpuFactors
from ssblast_gemm.solver.gpu.rounds import Rounds, Shape
from ssblast_gemm.solver.planning.costs import FEWEST_PROGRAM_VECTORS, program_vectors
from ssblast_gemm.solver.planning.ladder import Schedule
from ssblast_gemm.solver.refine.attempt import Factored, Iterate, refine_on_host
from ssblast_gemm.solver.refine.loop import Refined, why_unfinished
from ssblast_gemm.solver.refine.system import System
from ssblast_gemm.solver.status import UNIT_ROUNDOFF, Breakdown, Cause, Code, Limits, Verdict

#: The values of state.cuh's Setback.
_SETBACKS = None, Cause.OUT_OF_STEPS, Cause.TOO_SLOW, Cause.PROBE_TOO_SLOW, Cause.INDEFINITE


def refine_on_device(
    factored: Factored, system: System, b: torch.Tensor, schedule: Schedule, limits: Limits
) -> Iterate:
    """Refines with one wait, where the device can. The result has x if all of it is fine."""
    factors, condition = factored.factors, factored.condition
    count = b.shape[0] + (condition is None)
    if (
        not isinstance(factors, GpuFactors)
        or not 0 < count <= program_vectors(describe_gpu(factors.device), system.n, b.is_complex())
        or system.has_extended_residual
    ):
        return refine_on_host(factored, system, b, schedule, limits)
    check = system.check if system.check and system.check.is_due and count <= 2 else None
    takes_checksum = check is not None
    shape = Shape(
        b.shape[0], condition is None, system.transposed, takes_checksum, schedule, limits
    )
    earlier = check.matrix.checksum if check else None
    rounds = factored.rounds
    if not (isinstance(rounds, Rounds) and rounds.shape == shape):
        rows, columns, lowest_row, highest_column = system.exponents
        rounds = Rounds(
            shape,
            system.scaled,
            factors,
            row_exponents=rows.data_ptr(),
            column_exponents=columns.data_ptr(),
            lowest_row=lowest_row,
            highest_column=highest_column,
            column_span=system.column_span,
            norm=system.norm,
            given_norm=system.given_norm,
            inverse_norm=condition.rough_inverse_norm if condition else 0.0,
            earlier_checksums=None if earlier is None else earlier.data_ptr(),
        )
    # Idle rounds are cheap while A is factored.
    x = rounds.begin(b, factored.fewest_steps or schedule.expected_steps + 2)
    factors.check()
    found = rounds.finish(rounds.read())
    worst = max(each.code for each in found)
    # They serve again if they have vouched for x. The probe goes along only once.
    is_lasting = condition and not worst and (earlier is not None) == takes_checksum
    is_small = schedule.is_plain or count <= FEWEST_PROGRAM_VECTORS  # GMRES's bases are not
    factored.rounds = rounds if is_lasting and is_small else None
    if worst == Code.CHANGED:
        raise Breakdown(Code.CHANGED)
    if check:  # the device has made the comparison, if there was an earlier checksum
        check.run(rounds.checksum if earlier is None else earlier)
    refined = _refined(found, rounds, system, is_fine=not worst)
    return Iterate(rounds.b, rounds.shifts, refined, None if worst else x)


def _refined(columns: list[Any], rounds: Rounds, system: System, is_fine: bool) -> Refined:
    shape, steps = rounds.shape, max(each.steps for each in columns)
    own, size, chance, failure = columns[: shape.columns], math.nan, 0.0, None
    if shape.has_probe:
        size = columns[-1].solution_largest
        chance = columns[-1].error + UNIT_ROUNDOFF * system.norm * size
    if not is_fine:
        cause = _SETBACKS[max(each.setback for each in columns)]
        counts_steps = cause in (Cause.OUT_OF_STEPS, Cause.TOO_SLOW)
        setback = Verdict(cause, (steps,) * counts_steps) if cause else None
        errors, goals, relative = np.array([(c.error, c.goal, c.componentwise) for c in columns]).T
        figures = errors, goals, relative
        failure = why_unfinished(system, shape.schedule, figures, shape.has_probe, chance, setback)
    kept = [(c.error, c.last_correction, c.sensitivity, c.unit, c.smallest_terms) for c in own]
    errors, corrections, sensitivity, unit, smallest_terms = np.array(kept).reshape(-1, 5).T
    history: list[float] = []
    if shape.schedule.wants_estimates:
        # One that is done keeps its error, while the others go on.
        found = rounds.history()[: shape.columns, :steps]
        is_open = np.arange(found.shape[1]) < np.array([c.steps for c in own])[:, None]
        history = np.where(is_open, found, errors[:, None]).max(0, initial=0).tolist()
    return Refined(
        y=rounds.y,
        backward_error=float(errors.max(initial=0)),
        steps=steps,
        history=history,
        last_correction=float(corrections.max(initial=0)),
        failure=failure,
        sensitivity=sensitivity,
        unit=unit,
        smallest_terms=smallest_terms,
        probe_size=size,
        probe_chance=chance,
    )
