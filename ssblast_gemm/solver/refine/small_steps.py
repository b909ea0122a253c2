"""Chooses how few int8 digits a small correction to many right-hand sides can do with.

Too few would cost another step in float64, and no accuracy.
"""

import torch

from ssblast_gemm.solver.planning.precisions import Precision
from ssblast_gemm.solver.refine.system import System
from ssblast_gemm.solver.status import UNIT_ROUNDOFF

#: A solve in digits leaves a backward error of about this many times their roundoff.
_GROWTH = 16


def _largest(vectors: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(vectors, torch.inf, dim=1)


def _fraction_of(y_sizes: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
    """Returns the largest ratio of a vector's size to that of its solution. NaN wins."""
    return (_largest(vectors) / y_sizes.clamp(min=2.0**-1000)).amax()


def digits_to_solve(
    choices: tuple[Precision, ...], residual: torch.Tensor, y: torch.Tensor, inverse_norm: float
) -> Precision | None:
    """Picks the fewest digits whose errors in the correction will be lost in the rounding of y.

    ``y`` may end with the probe's solution. It shows ‖Â⁻¹‖ if ``inverse_norm`` does not.
    """
    if not choices:
        return None
    sizes = _largest(y)
    fraction = _fraction_of(sizes[: len(residual)], residual) * sizes.amax().clamp(min=inverse_norm)
    error = _GROWTH * float(fraction)
    return next((each for each in choices if each.roundoff * error <= UNIT_ROUNDOFF), None)


def digits_to_multiply(
    choices: tuple[Precision, ...],
    system: System,
    correction: torch.Tensor,
    y: torch.Tensor,
    bound: float,
) -> Precision | None:
    """Picks the fewest digits whose errors in A times the correction take half the bound."""
    fraction = float(_fraction_of(_largest(y), correction)) / system.norm
    return next((each for each in choices if system.step_error(each) * fraction <= bound / 2), None)
