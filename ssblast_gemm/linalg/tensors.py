"""The steps that all of SciPy's functions share, once their arguments are tensors."""

from __future__ import annotations

from typing import Any

import torch

from ssblast_gemm.linalg.checks import check_square, refuse_nan
from ssblast_gemm.linalg.determinants import Det
from ssblast_gemm.linalg.operands import is_inexact, tolerance_for
from ssblast_gemm.linalg.placing import device_for, mirrored, placed
from ssblast_gemm.linalg.structure import MIRRORED, as_read
from ssblast_gemm.runtime.arrays import wide_dtype
from ssblast_gemm.runtime.tracking import is_tracked
from ssblast_gemm.solver.autograd.determinants import Invert, Slogdet
from ssblast_gemm.solver.autograd.solves import tracked_solve
from ssblast_gemm.solver.broadcast import layout_of
from ssblast_gemm.solver.guards import isolated
from ssblast_gemm.solver.planning.costs import Problem
from ssblast_gemm.solver.planning.precisions import FP64
from ssblast_gemm.solver.small import library
from ssblast_gemm.solver.solver import Keeps, Solver
from ssblast_gemm.solver.validate import Request


def matrix_as_read(
    a: torch.Tensor, structure: str, lower: bool, check_finite: bool, columns: int = 1
) -> torch.Tensor:
    """Applies the structure. The solver refuses NaN and Inf in the entries that are read.

    A triangle is mirrored on the device that will solve for that many columns.
    """
    check_square(a)
    if structure == "general":
        return a
    if structure in MIRRORED and not is_tracked(a):
        problem = Problem(a.shape[-1], columns, a.is_complex(), structure == "positive definite")
        wide = placed(a, device_for(a, problem, None))
        return mirrored(wide, lower, structure != "symmetric", wide is not a, check_finite)
    if a.itemsize == 1 or not is_inexact(a):  # torch has few operations for some of these
        a = a.double()
    if check_finite:
        refuse_nan(a)
    return as_read(torch, a, structure, lower)


def solve_tensors(
    a: torch.Tensor,
    b: torch.Tensor,
    is_positive: bool,
    dtype: torch.dtype,
    is_float32: bool = False,
    gives_nan: bool = False,
) -> torch.Tensor:
    """Solves as far as a result of that type needs. Empty arrays give an empty x."""
    if a.numel() == 0:
        layout_of(a.shape, b.shape)
        return a.to(b.device, dtype) @ b.to(dtype)  # which has x's shape, and a gradient
    request = Request(
        is_positive=is_positive,
        gives_nan=gives_nan,
        tol=tolerance_for(dtype),
        is_float32=is_float32,
    )
    with isolated(a):
        if is_tracked(a, b):
            return tracked_solve(Solver(request, Keeps.FOR_DERIVATIVES), a, b, request)[0]
        return Solver(request, Keeps.ONE_CALL).solve(a, b, request)[0]


def invert_tensor(
    a: torch.Tensor, is_positive: bool, is_float32: bool = False, gives_nan: bool = False
) -> torch.Tensor:
    """Inverts in float64. The inverse of a positive definite matrix is exactly Hermitian."""
    if a.numel() == 0:
        return a.to(wide_dtype(a), copy=True)
    request = Request(FP64, is_positive, gives_nan=gives_nan, is_float32=is_float32)
    with isolated(a):
        inverse = Invert.apply(a, Solver(request, Keeps.ONE_CALL), request)
    is_from_lu = is_positive and a.shape[-1] <= library.LARGEST_ORDER
    return inverse / 2 + inverse.mH / 2 if is_from_lu else inverse


def determinant_of(a: torch.Tensor, function: type[Det | Slogdet], *options: None) -> Any:
    """Applies one of the two functions to a matrix that may be singular."""
    # With a copy, no later change to a can spoil a gradient, even one that torch cannot see.
    a, keeps = (a.clone(), Keeps.FOR_DERIVATIVES) if is_tracked(a) else (a, Keeps.ONE_CALL)
    with isolated(a):
        return function.apply(a, Solver(Request(FP64), keeps), *options)
