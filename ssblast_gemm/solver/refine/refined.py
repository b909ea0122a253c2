"""What a refinement has come to, whether the host has steered it or the device."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch

from ssblast_gemm.solver.planning.ladder import Schedule
from ssblast_gemm.solver.refine.system import System
from ssblast_gemm.solver.status import LIMITS, UNIT_ROUNDOFF, Cause, Verdict


class Columns(NamedTuple):
    """Each right-hand side's accepted iterate. kernels/refinement/state.cuh has the same record."""

    #: A backward error, or for the probe the norm of its residual; and what that is held to.
    error: np.ndarray
    goal: np.ndarray
    #: As in ``Errors``.
    componentwise: np.ndarray
    given_residual: np.ndarray
    residual_norm: np.ndarray
    solution_largest: np.ndarray
    sensitivity: np.ndarray
    unit: np.ndarray
    smallest_terms: np.ndarray
    #: The last step, as a fraction of x, that was taken from an x that met the bound.
    last_correction: np.ndarray


class Refined(NamedTuple):
    """Solutions of the scaled system, and how they were reached. Only ``y`` includes the probe."""

    y: torch.Tensor
    columns: Columns
    steps: int
    #: Kept only if estimates are wanted.
    history: list[float]
    #: Why the contract is not met, or None.
    failure: Verdict | None
    #: The largest entry of the probe's solution, and how often a singular A would do as well.
    probe_size: float
    probe_chance: float

    @classmethod
    def of(
        cls,
        system: System,
        schedule: Schedule,
        y: torch.Tensor,
        figures: np.ndarray,
        has_probe: bool,
        steps: int,
        history: list[float],
        setback: Verdict | None,
    ) -> Refined:
        """``figures`` has the rows of ``Columns``, and ``setback`` is what has cut GMRES short."""
        own = Columns(*figures[:, : figures.shape[1] - has_probe])
        failure, size, chance = _why_unfinished(system, schedule, own, setback), math.nan, 0.0
        if has_probe:
            probe = Columns(*figures[:, -1].tolist())
            size = float(probe.solution_largest)
            chance = float(probe.error) + UNIT_ROUNDOFF * system.norm * size
            has_passed = probe.error <= probe.goal and chance <= LIMITS.probe_limit
            if not (schedule.is_exact or has_passed) and (own.error <= own.goal).all():
                failure = setback or Verdict(Cause.PROBE_STALLED)
        return cls(y, own, steps, history, failure, size, chance)

    @property
    def backward_error(self) -> float:
        return float(self.columns.error.max(initial=0))


def _why_unfinished(
    system: System, schedule: Schedule, columns: Columns, setback: Verdict | None
) -> Verdict | None:
    if not (columns.error <= columns.goal).all():
        worst = columns.error.max()
        stalled = Verdict(Cause.STALLED, (worst, columns.goal[0]))
        return setback or (Verdict(Cause.NOT_FINITE) if math.isinf(worst) else stalled)
    # Under uneven column scales, the largest entries of x may be the smallest of y, and only the
    # componentwise error speaks for those.
    if schedule.tol or schedule.is_exact or system.column_span <= math.log2(LIMITS.even_scales):
        return None
    if setback and system.has_extended_residual:
        return setback
    worst = columns.componentwise.max(initial=0)
    has_stalled = worst > LIMITS.componentwise_error
    return Verdict(Cause.STALLED_COMPONENTWISE, (worst,)) if has_stalled else None
