"""Least squares for tensors, by SciPy's rules."""

import math
from typing import Any

import torch

from ssblast_gemm.runtime.arrays import wide_dtype
from ssblast_gemm.runtime.tracking import is_tracked, is_transforming
from ssblast_gemm.solver import validate
from ssblast_gemm.solver.autograd.solves import tracked_solve
from ssblast_gemm.solver.broadcast import layout_of
from ssblast_gemm.solver.guards import isolated
from ssblast_gemm.solver.planning.precisions import FP64
from ssblast_gemm.solver.solver import Keeps, Solver


def check_shapes(a: Any, b: Any) -> tuple[int, ...]:
    """Returns the leading axes of x."""
    if a.ndim < 2:
        raise ValueError(f"a must be at least two-dimensional, but has shape {tuple(a.shape)}")
    return layout_of(a.shape, b.shape).shape


def rcond_of(cond: Any, eps: float) -> float:
    """Returns the cutoff. As in LAPACK's gelsd, one outside (0, 1) means the unit roundoff."""
    if cond is None:
        return eps
    if math.isnan(cond):
        raise ValueError("cond is NaN")
    return float(cond) if 0 < cond < 1 else eps / 2


def solution_of(
    a: torch.Tensor, b: torch.Tensor, rcond: float, has_values: bool, gives_nan: bool = False
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Returns x, and the ranks and singular values of a's own members."""
    if not a.numel():
        wide = torch.promote_types(wide_dtype(a), wide_dtype(b))
        x, shape = a.mH.to(wide) @ b.to(a.device, wide), a.shape[:-2]
        return (
            x,
            x.new_zeros(shape, dtype=torch.int64),
            x.real.new_empty((*shape, min(a.shape[-2:]))),
        )
    # Only float64 factors give the singular values.
    request = validate.Request(
        FP64 if has_values else None, gives_nan=gives_nan, is_least_squares=True, rcond=rcond
    )
    solver = Solver(request, Keeps.FOR_DERIVATIVES)
    with isolated(a):
        if is_tracked(a, b):
            x = tracked_solve(solver, a, b, request)[0]
        else:
            x = solver.solve(a, b, request)[0]
        members, values = solver.tall, None
        if is_transforming() or (has_values and is_tracked(a)):
            values = torch.linalg.svdvals(a.to(wide_dtype(a)))
        elif has_values:
            values = torch.stack([member.singular_values() for member in members.values()])
            values = values.view(*a.shape[:-2], -1).to(a.device)
    if values is not None and not members:  # under vmap, another solver has them
        ranks = (values > rcond * values[..., :1]).sum(-1)
    else:
        count = math.prod(a.shape[:-2])  # of which those that get NaN may not have been factored
        found = [members[index].rank if index in members else 0 for index in range(count)]
        ranks = torch.tensor(found, device="cpu").view(a.shape[:-2])
    return x, ranks, values if has_values else None
