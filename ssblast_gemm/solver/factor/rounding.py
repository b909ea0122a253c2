"""What each precision keeps of an operand: the twin of kernels/pack.cuh."""

import math

import torch

from ssblast_gemm.gemm.updates import rounded_to
from ssblast_gemm.runtime.powers import powers_of_two
from ssblast_gemm.solver.factor.blocked import Job
from ssblast_gemm.solver.planning.precisions import Precision


def outer_scales(job: Job) -> tuple[float, float]:
    """Returns powers of two that put L and U inside a small format's range.

    fp16 gets room for U to grow 2048 times, which leaves even the low term of fp16x2 a spacing
    below float32's at A's largest entry. nvfp4's scales span less, so they follow the off-diagonal
    entries, with less room where the diagonal leads. An overflow gives Inf or NaN, which ends the
    attempt.
    """
    precision, profile = job.precision.name, job.profile
    if precision in ("fp16", "fp16x2"):
        lower, upper = 2.0**10, 32 / profile.largest
    elif precision == "nvfp4":
        upper = 2688 / (64 if profile.diagonal_leads else 2048) / profile.largest_off_diagonal
        lower = 2688 / 16 / min(1.0, 4 * profile.coupling or 1.0)
    else:
        return 1.0, 1.0
    lower, upper = (2.0 ** min(math.floor(math.log2(s)), 40) for s in (lower, upper))
    return lower, lower if job.method.is_hermitian else upper


def rounded_terms(lines: torch.Tensor, precision: Precision) -> list[torch.Tensor]:
    """Rounds one block's worth of each line to the terms that stand for it, the largest first."""
    storage = precision.storage
    if storage is None:
        return [lines]
    if storage.is_digits:
        blocks = lines.reshape(-1, storage.scale_block or lines.shape[1])
        return [term.view(lines.shape) for term in _digits(blocks, storage.planes)]
    if precision.name in ("fp16", "fp16x2"):
        high = lines.half().float()
        return [high, (lines - high).half().float()][: storage.planes]
    name = "mxfp8" if precision.name == "fp8" else precision.name  # but for its longer blocks
    return [rounded_to(lines, name, storage.scale_block)]


def _digits(lines: torch.Tensor, count: int) -> list[torch.Tensor]:
    """Cuts each line into digits from −128 to 127, under a scale that keeps the first in ±127."""
    scale = lines.abs().amax(1, keepdim=True) / 127
    if lines.dtype == torch.float64:  # the next power of two
        scale = powers_of_two(torch.frexp(scale).exponent.long().clamp_(-126, 127))
    unit = scale.clamp_(min=2.0**-126) / 256 ** (count - 1)
    rest, terms = (lines / unit).round_(), []
    for _ in range(count):
        above = (rest + 128).div_(256).floor_()
        terms.append((rest - 256 * above) * unit)
        rest, unit = above, 256 * unit
    return terms[::-1]
