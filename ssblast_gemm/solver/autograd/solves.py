"""Derivatives of a solve, by more solves with the same factors."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ssblast_gemm.runtime.tracking import (
    any_marked,
    is_differentiated,
    is_transformed,
    save,
    saved_for_jvp,
    vectorized_stack,
)
from ssblast_gemm.runtime.warning import warn
from ssblast_gemm.solver.broadcast import layout_of
from ssblast_gemm.solver.guards import public_call
from ssblast_gemm.solver.report import SolveReport
from ssblast_gemm.solver.solver import Solver
from ssblast_gemm.solver.validate import Request

_ADJOINT = {"N": "H", "H": "N", "T": "C", "C": "T"}
#: A gradient under the first of these is solved for at the second times its size. One that merely
#: vanishes then gets no warning, and from ``solve_ex`` no NaN.
_TINY, _LIFT = 2.0**-600, 2.0**500
_Result = tuple[Tensor, SolveReport | Tensor | None]


def tracked_solve(solver: Solver, a: Tensor, b: Tensor, request: Request) -> _Result:
    """Solves op(A) x = b so that autograd and ``torch.func`` can follow A and b."""
    layout_of(a.shape, b.shape)
    if request.kind != "torch" and is_transformed(b):
        raise TypeError(
            f"x would be a {request.kind} array as A is, which torch.func cannot follow; "
            "pass torch.as_tensor(A)"
        )
    if request.kind != "torch" and is_differentiated(b):
        warn(
            f"b has a gradient, but x is a {request.kind} array as A is, so the gradient is "
            "dropped; pass torch.as_tensor(A) to keep it, or b.detach()"
        )
    if a.requires_grad and a.shape[-1] != a.shape[-2]:
        b = b.clone()  # A's gradient reads it, and torch cannot see another library change it
    x, report = Solve.apply(a, b if b.ndim > 1 else b[:, None], solver, request)
    return x if b.ndim > 1 else x[..., 0], report


def _applied(op: str, matrix: Tensor) -> Tensor:
    matrix = matrix.mT if op in "TH" else matrix
    return matrix.conj() if op in "HC" else matrix


def _like(gradient: Tensor, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    gradient = gradient if dtype.is_complex or not gradient.is_complex() else gradient.real
    return gradient.sum_to_size(shape).to(device, dtype)


def _propagate(a: Tensor, b: Tensor, is_lost: Tensor, ctx: Any, op: str, by_a: bool) -> Tensor:
    """Solves for a derivative. One that is not finite is passed on, as loss scaling expects.

    A member whose x is NaN gets zeros, so that it spoils no other. ``by_a`` says that it is a part
    of the derivative by A, which a least-squares solution has only at full rank.
    """
    with torch.no_grad():
        sizes = b.abs().amax(-2, keepdim=True)
        is_finite, is_tiny = sizes.isfinite(), (sizes > 0) & (sizes < _TINY)
        lift = torch.where(is_tiny, sizes.new_full((), _LIFT), 1)
    request = dataclasses.replace(
        ctx.request, op=op, wants_report=False, warns=False, needs_full_rank=by_a
    )
    x = ctx.solve(a, torch.where(is_finite, b * lift, 0), request) / lift
    return torch.where(is_lost, 0, torch.where(is_finite, x, torch.nan))


def _unexplained(matrix: Tensor, rest: Tensor, solve: Callable[[Tensor], Tensor]) -> Tensor:
    """Projects again what a tall matrix's range, or a wide one's rows, have left of some vectors.

    The subtraction that gave ``rest`` cancels, and a derivative would magnify its errors.
    """
    is_tall = matrix.shape[-2] > matrix.shape[-1]
    return rest - (matrix @ solve(rest) if is_tall else solve(matrix @ rest))


def _stacked(tensor: Tensor, axis: int | None, ndim: int) -> Tensor:
    """Brings ``vmap``'s axis to the front, before at least ``ndim`` others."""
    if axis is None:
        return tensor
    return tensor.movedim(axis, 0)[(slice(None), *[None] * (ndim + 1 - tensor.ndim))]


class Solve(torch.autograd.Function):
    """Solves op(A) x = b for b of shape (..., m, k), by least squares if the request says so.

    For M = op(A), dx = M⁺(db − dM x). A tall M adds M⁺M⁺ᴴ dMᴴ (b − Mx), and a wide one adds
    (I − M⁺M) dMᴴ M⁺ᴴ x.
    """

    @staticmethod
    def forward(a: Tensor, b: Tensor, solver: Solver, request: Request) -> _Result:
        if not (vectorized := vectorized_stack(b)):
            return solver.solve(a, b, request)
        level, stack = vectorized
        x = Solve.forward(a, _stacked(stack, 0, max(a.ndim, b.ndim)), solver, request)[0]
        return torch._add_batch_dim(x, 0, level), None

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], result: _Result) -> None:
        a, b, solver, ctx.request = inputs
        ctx.solve = lambda a, b, request: Solve.apply(a, b, solver, request)[0]
        ctx.of_b = b.shape, b.dtype, b.device
        save(ctx, a, result[0], *[b] * (a.shape[-1] != a.shape[-2]))

    @staticmethod
    @public_call  # as a compiled training step may run the backward pass too
    def backward(ctx: Any, upstream: Tensor, _: None) -> tuple[Tensor | None, ...]:
        return *gradients(ctx, upstream), None, None

    @staticmethod
    def jvp(ctx: Any, of_a: Tensor, of_b: Tensor, *_: None) -> tuple[Tensor, None]:
        op = ctx.request.op
        with saved_for_jvp(ctx) as (a, x, *b):
            moved, is_lost = _applied(op, of_a.to(x.dtype)), x[..., :1, :].isnan()
            by_a = ctx.request.is_least_squares and any_marked(moved != 0)
            change, free = of_b.to(x.device, x.dtype) - moved @ x, None
            solve = functools.partial(_propagate, a, is_lost=is_lost, ctx=ctx, op=op, by_a=by_a)
            if b and by_a:
                matrix = _applied(op, a.to(x.dtype))
                if matrix.shape[-2] > matrix.shape[-1]:
                    residual = _unexplained(matrix, b[0].to(x.device, x.dtype) - matrix @ x, solve)
                    change = change + solve(moved.mH @ residual, op=_ADJOINT[op])
                else:
                    free = moved.mH @ solve(x, op=_ADJOINT[op])
                    free = _unexplained(matrix, free - solve(matrix @ free), solve)
            return solve(change) if free is None else solve(change) + free, None

    @staticmethod
    def vmap(
        _: Any, axes: tuple[int | None, ...], a: Tensor, b: Tensor, solver: Solver, request: Request
    ) -> tuple[_Result, tuple[int, int | None]]:
        ndim = max(a.ndim - (axes[0] is not None), b.ndim - (axes[1] is not None))
        a, b = _stacked(a, axes[0], ndim), _stacked(b, axes[1], ndim)
        solver = solver if axes[0] is None else solver.of_stack(a.shape)
        return Solve.apply(a, b, solver, request), (0, 0 if request.wants_codes else None)


def gradients(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Returns the gradients of a solve for A and for b, given the gradient for x."""
    a, x, *b = ctx.saved_tensors
    op = ctx.request.op
    by_a = ctx.needs_input_grad[0]
    is_lost, for_a, for_b = x[..., :1, :].isnan(), None, None
    solve = functools.partial(_propagate, a, is_lost=is_lost, ctx=ctx, op=op, by_a=by_a)
    solved = solve(upstream, op=_ADJOINT[op])
    if by_a:
        product = _outer_products(solved, torch.where(is_lost, 0, x), a.shape)
        if b:
            matrix = _applied(op, a.to(x.dtype))
            if matrix.shape[-2] > matrix.shape[-1]:
                left = _unexplained(matrix, b[0].to(x.device, x.dtype) - matrix @ x, solve)
                right = solve(solved)
            else:
                left = solve(x, op=_ADJOINT[op])
                right = _unexplained(matrix, upstream - matrix.mH @ solved, solve)
            product = product - _outer_products(left, right, a.shape)
        for_a = _like(_applied(op, -product), a.shape, a.dtype, a.device)
    if ctx.needs_input_grad[1]:
        for_b = _like(solved, *ctx.of_b)
    return for_a, for_b


def _outer_products(left: Tensor, right: Tensor, a_shape: torch.Size) -> Tensor:
    """Returns left @ rightᴴ. A single A sums over all at once, without a matrix for each."""
    if len(a_shape) == 2 and left.ndim > 2:
        count = left.shape[:-2].numel() * left.shape[-1]
        left, right = (v.transpose(0, -2).reshape(v.shape[-2], count) for v in (left, right))
    return left @ right.mH
