"""Takes a host matrix to the GPU where that pays, and completes a triangle once it is there."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ssblast_gemm.linalg.checks import refuse_nan
from ssblast_gemm.runtime.arrays import wide_dtype
from ssblast_gemm.runtime.tracking import is_tracked
from ssblast_gemm.solver.factor.inverse import mirror_lower
from ssblast_gemm.solver.gpu import tiles
from ssblast_gemm.solver.matrix.placement import Route, is_plain, leaves_no_room, wide_copy
from ssblast_gemm.solver.planning.costs import Problem
from ssblast_gemm.solver.planning.precisions import FP64, Precision
from ssblast_gemm.solver.small.route import choose_route

#: From this order a loop over the members costs little.
_SMALLEST_FOR_SCIPY = 128


def suits_scipy(a: Tensor, *others: Tensor) -> bool:
    """Tells whether to call SciPy's LAPACK, which on many CPUs is twice as fast as torch's."""
    is_large = a.shape[-1] >= _SMALLEST_FOR_SCIPY and a.numel() > 0
    return a.is_cpu and is_large and not is_tracked(a, *others)


def joined(members: Sequence[Tensor]) -> Tensor:
    """Stacks tensors. A single one is not copied."""
    return torch.stack(list(members)) if members[1:] else members[0][None]


def device_for(a: Tensor, problem: Problem, precision: Precision | None = FP64) -> torch.device:
    """Returns where the solver would factor a, if all of it has room there; else where it is."""
    if a.is_cuda or not a.numel():
        return a.device
    device = choose_route(Route(), a, problem, math.prod(a.shape[:-2]), precision).device
    assert device is not None
    if device == a.device or leaves_no_room(a.flatten(0, -2), device, problem, FP64):
        return a.device
    return device


def placed(a: Tensor, device: torch.device) -> Tensor:
    """Returns a's values on the device in float64 or complex128. It copies only if it must."""
    if is_plain(a, device):
        return a
    # Column-major memory is copied as it lies, as the host is slow to transpose.
    return wide_copy(a.mT, device).mT if a.stride(-2) == 1 else wide_copy(a, device)


def mirrored(
    a: Tensor, lower: bool, conjugates: bool, is_own: bool, checks: bool = False
) -> Tensor:
    """Completes one triangle of a. With ``is_own``, it is done in place.

    If it ``checks``, NaN and Inf in the other triangle are refused, here or else by the solver.
    """
    if a.ndim == 2 and (gpu := tiles.gpu_for(a)) is not None:
        a, lower = (a.T, not lower) if a.stride(0) == 1 else (a, lower)
        tiles.mirror(gpu, a, not lower, checks, out := a if is_own else a.new_empty(a.shape))
        return out
    if checks:
        refuse_nan(a)
    out = a if is_own else torch.empty_like(a, dtype=wide_dtype(a))
    if not a.numel():
        return out
    source = a if lower else a.mT
    mirror_lower(source, source if is_own else out if lower else out.mT, conjugates)
    # Its own transpose is the same matrix, with the contiguous rows that the solver reads.
    return out.mT if out.stride(-1) != 1 and not (conjugates and out.is_complex()) else out
