"""The shortest way from ``solve`` to the direct path, for calls whose time is mostly Python."""

from __future__ import annotations

import torch

from ssblast_gemm.solver.direct.rescaling import solver_type
from ssblast_gemm.solver.direct.route import choose_route
from ssblast_gemm.solver.options import Options
from ssblast_gemm.solver.planning.costs import Problem

_WIDE_TYPES = (torch.float64, torch.complex128)


def solve_single(
    a: torch.Tensor, b: torch.Tensor, options: Options, tol: float | None
) -> torch.Tensor | None:
    """Solves one system that needs no conversion, copy or broadcast, if it is surely fine.

    Otherwise it returns None. The shapes must have been checked.
    """
    dtype, device, shape = a.dtype, a.device, b.shape
    if a.ndim > 2 or len(shape) > 2 or 0 in shape or dtype not in _WIDE_TYPES:
        return None
    is_lazy = a.is_conj() or a.is_neg() or b.is_conj() or b.is_neg()
    if is_lazy or b.dtype != dtype or b.device != device:
        return None
    problem = Problem(shape[0], (*shape, 1)[1], dtype.is_complex, options.is_positive)
    if choose_route(options.device, device, problem, 1, options.precision) != (device, True):
        return None
    found = solver_type(a)(a, options.is_positive, keeps=False).solve(b, False, tol, False)
    return None if len(found.declined) else found.x
