"""The public ``solve``, ``solve_ex``, ``factorize`` and ``lstsq``."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from ssblast_gemm.runtime.groups import find_group
from ssblast_gemm.runtime.tracking import is_tracked
from ssblast_gemm.solver import validate
from ssblast_gemm.solver.autograd.solves import tracked_solve
from ssblast_gemm.solver.factorization import Factorization, result_of, solve_together
from ssblast_gemm.solver.guards import isolated, public_call
from ssblast_gemm.solver.operators import traced_solve, traced_solve_ex
from ssblast_gemm.solver.solver import Keeps, Solver

_Solve = Callable[[torch.Tensor, torch.Tensor, validate.Request], tuple[torch.Tensor, Any]]


@functools.partial(public_call, when_traced=traced_solve)
def solve(
    A: Any,
    b: Any,
    *,
    precision: str = "auto",
    assume_a: str = "gen",
    device: str | torch.device | None = None,
    tol: float | None = None,
    fallback: bool = True,
    singular: str = "raise",
    return_report: bool = False,
) -> Any:
    """Solves A x = b to float64 accuracy, from a factorization in a lower precision.

    For each member and column, ‖b − Ax‖∞ ≤ max(√n, 4) · 2⁻⁵³ · ‖A‖∞‖x‖∞, or there is a warning.

    Args:
        A: An (n, n) NumPy, CuPy or torch array, real or complex, or a batch (..., n, n). It is
            never modified. A DTensor sharded by rows is solved as by ``distributed.solve``.
        b: The right-hand side: (n,), which serves every member of a batch, or (..., n, k), whose
            leading axes broadcast with A's.
        precision: Of the trailing updates that are tried first: "auto", "nvfp4", "mxfp8", "fp8",
            "fp16", "fp16x2", "fp32", "int8x3" to "int8x6", or "fp64".
        assume_a: "gen", or "pos" for a Hermitian positive definite A.
        device: "cpu", "cuda" or "cuda:N". By default, where A is; for a host array, the current
            GPU if that is faster.
        tol: A backward error to stop at, in place of the default.
        fallback: If False, raise ConvergenceError instead of moving to a higher precision.
        singular: "raise", or "nan" to give NaN and one warning for the members that are singular
            or not finite, and solve the others.
        return_report: Return ``(x, SolveReport)``.

    Returns:
        x in float64 or complex128, of A's kind and on A's device. It is shaped like b, with the
        leading axes broadcast.

    Raises:
        ValueError, TypeError: An argument is unusable.
        numpy.linalg.LinAlgError: A is singular, or is not what ``assume_a`` says.
        MemoryError: The GPU or the host has no room.

    Warns:
        scipy.linalg.LinAlgWarning: x may be inaccurate.
    """
    if validate.is_sharded(A):
        options = precision, assume_a, device, singular, tol, fallback, return_report
        return solve_together(A, b, find_group(A, None, device), options)
    with isolated(A):
        request = validate.check_request(
            A, precision, assume_a, device, singular, tol, fallback, return_report
        )
        a, b = validate.check_matrix(A), validate.check_array("b", b)
        return result_of(*_solver_for(a, b, request)(a, b, request), request)


def _solver_for(a: torch.Tensor, b: torch.Tensor, request: validate.Request) -> _Solve:
    """Returns the call that solves once, and keeps the factors only if derivatives need them."""
    if is_tracked(a, b):
        return functools.partial(tracked_solve, Solver(request, Keeps.FOR_DERIVATIVES))
    return Solver(request, Keeps.ONE_CALL).solve


@public_call
def lstsq(
    A: Any,
    b: Any,
    *,
    precision: str = "auto",
    rcond: float | None = None,
    device: str | torch.device | None = None,
    return_report: bool = False,
) -> Any:
    """Returns the x that minimises ‖b − Ax‖₂, and the shortest such x if there are many.

    For each member and column, Karlson and Waldén's estimate of the backward error is at most
    2⁻⁵⁰ ‖A‖_F, or there is a warning.

    Args:
        A: An (m, n) NumPy, CuPy or torch array, real or complex, or a batch (..., m, n).
        b: (m,) or (..., m, k), as for ``solve``.
        precision: Of the Gram matrix that is tried first; any that ``solve`` takes.
        rcond: Singular values of up to this times the largest count as zero. Without it, an A
            that has full rank once its columns are scaled to equal norms gets the full-rank x.
            Any other is cut off at max(m, n) · 2⁻⁵², with a warning.
        device, return_report: As for ``solve``. The report's ``rank`` is the one that was used.

    Returns:
        x in float64 or complex128, of A's kind and on A's device: (n,) or (..., n, k).

    Raises:
        ValueError, TypeError: An argument is unusable.
        numpy.linalg.LinAlgError: x overflows.
        MemoryError: The GPU or the host has no room.

    Warns:
        scipy.linalg.LinAlgWarning: A is rank-deficient, or x may be inaccurate.
    """
    with isolated(A):
        request = validate.check_request(A, precision, "gen", device, return_report=return_report)
        rcond = validate.check_rcond(rcond)
        request = dataclasses.replace(request, is_least_squares=True, rcond=rcond)
        a, b = validate.check_matrix(A, is_square=False), validate.check_array("b", b)
        return result_of(*_solver_for(a, b, request)(a, b, request), request)


@functools.partial(public_call, when_traced=traced_solve_ex)
def solve_ex(A: Any, b: Any, *, precision: str = "auto", assume_a: str = "gen") -> tuple[Any, Any]:
    """Solves A x = b with no wait for the GPU, and returns ``(x, info)``.

    After one call with the same shapes, it can be captured in a CUDA graph. No precision gives way
    to another, so "auto" factors in float64; a named precision is faster, and may fail. The
    arguments are those of ``solve``.

    Returns:
        x as from ``solve``, and an int32 array on A's device with the shape of x's leading axes.
        It is 0 where x surely meets the contract. Any other code says why that member's x is NaN.
    """
    with isolated(A, may_capture=True):
        request = validate.check_request(A, precision, assume_a, None).for_codes()
        a, b = validate.check_matrix(A), validate.check_array("b", b)
        return result_of(*_solver_for(a, b, request)(a, b, request), request)


@public_call
def factorize(
    A: Any,
    *,
    precision: str = "auto",
    assume_a: str = "gen",
    device: str | torch.device | None = None,
) -> Factorization:
    """Factors A once, for any number of solves. The arguments and errors are those of ``solve``."""
    group = find_group(A, None, device) if validate.is_sharded(A) else None
    return Factorization(A, (precision, assume_a, device), group)
