"""The steps that all of SciPy's functions share, once their arguments are tensors."""

from __future__ import annotations

from typing import Any

import torch

from ssblast_gemm.linalg.operands import tolerance_for
from ssblast_gemm.linalg.structure import as_read
from ssblast_gemm.solver import api, validate
from ssblast_gemm.solver.autograd import is_transforming
from ssblast_gemm.solver.layout import layout_of


def check_square(a: Any) -> None:
    if a.ndim < 2:
        raise ValueError(f"a must be at least two-dimensional, but has shape {tuple(a.shape)}")
    if a.shape[-1] != a.shape[-2]:
        raise ValueError(f"a must be square, but has shape {tuple(a.shape)}")


def matrix_as_read(
    a: torch.Tensor, structure: str, lower: bool, check_finite: bool
) -> torch.Tensor:
    """Applies the structure. The solver refuses NaN and Inf in the entries that are read."""
    check_square(a)
    if structure == "general":
        return a
    if check_finite and a.numel() and not is_transforming():
        validate.check_finite("a", float(a.detach().abs().amax()))
    return as_read(torch, a, structure, lower)


def solve_tensors(
    a: torch.Tensor, b: torch.Tensor, is_positive: bool, dtype: torch.dtype
) -> torch.Tensor:
    """Solves as far as a result of that type needs. Empty arrays give an empty x."""
    if a.numel() == 0:
        leading = layout_of(a.shape, b.shape).shape
        return b.new_empty((*leading, *b.shape[-2:]), dtype=dtype)
    return api.solve(a, b, assume_a="pos" if is_positive else "gen", tol=tolerance_for(dtype))
