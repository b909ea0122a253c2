"""Has the device refine for the dispatcher, and tells the dispatcher what has come of it."""

from typing import Any

import numpy as np
import torch

from ssblast_gemm.detect import describe_gpu
from ssblast_gemm.solver.gpu.factors import GpuFactors
from ssblast_gemm.solver.gpu.rounds import Rounds, Shape
from ssblast_gemm.solver.planning.costs import FEWEST_PROGRAM_VECTORS, program_vectors
from ssblast_gemm.solver.planning.ladder import Schedule
from ssblast_gemm.solver.refine.attempt import Factored, Iterate, refine_on_host
from ssblast_gemm.solver.refine.refined import Columns, Refined
from ssblast_gemm.solver.refine.system import System
from ssblast_gemm.solver.status import Breakdown, Cause, Code, Limits, Verdict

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
    return Iterate(
        rounds.vectors[0], rounds.shifts, _refined(found, rounds, system), None if worst else x
    )


def _refined(columns: list[Any], rounds: Rounds, system: System) -> Refined:
    shape, steps = rounds.shape, [each.steps for each in columns]
    figures = np.array([np.frombuffer(each, count=len(Columns._fields)) for each in columns]).T
    cause = _SETBACKS[max(each.setback for each in columns)]
    counts_steps = cause in (Cause.OUT_OF_STEPS, Cause.TOO_SLOW)
    setback = Verdict(cause, (max(steps),) * counts_steps) if cause else None
    history: list[float] = []
    if shape.schedule.wants_estimates:
        # One that is done keeps its error, while the others go on.
        found = rounds.history()[:, : max(steps)]
        is_open = np.arange(found.shape[1]) < np.array(steps)[:, None]
        errors = np.where(is_open, found, figures[0, :, None])[: shape.columns]
        history = errors.max(0, initial=0).tolist()
    course = max(steps), history, setback
    return Refined.of(system, shape.schedule, rounds.vectors[1], figures, shape.has_probe, *course)
