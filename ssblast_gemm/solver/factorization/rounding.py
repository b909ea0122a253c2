"""What each precision keeps of an operand: the twin of kernels/pack.cuh."""

from __future__ import annotations

import math

import torch

from ssblast_gemm.gemm.updates import rounded_to
from ssblast_gemm.solver.factorization.lu import Job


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
    return lower, lower if job.method.is_cholesky else upper


def rounded_terms(lines: torch.Tensor, precision: str) -> torch.Tensor:
    """Rounds lines to (terms, rows, 128) values of the format, whose sum stands for them."""
    if precision in ("fp16", "fp16x2"):
        high = lines.half().float()
        terms = [high] if precision == "fp16" else [high, (lines - high).half().float()]
        return torch.stack(terms)
    if precision == "fp8":
        ratio = (lines.abs().amax(1, keepdim=True) / 448).clamp(min=2.0**-99)
        fraction = torch.frexp(ratio).mantissa
        scale = torch.where(fraction == 0.5, ratio, ratio / fraction)
        return (rounded_to(lines / scale, "e4m3") * scale)[None]
    return rounded_to(lines, precision)[None]
