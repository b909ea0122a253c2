"""Derivatives of a solve and of a determinant, by more solves with the same factors.

The functions serve torch's autograd and ``torch.func`` alike. They take A and b as the caller
shaped them, so ``vmap`` only has to add an axis to the batch.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import _set_fwd_grad_enabled, unpack_dual

from ssblast_gemm.solver.dispatch import Demand
from ssblast_gemm.solver.inverse import Inverse
from ssblast_gemm.solver.report import SolveReport, Stopwatch

_ADJOINT = {"N": "H", "H": "N", "T": "C", "C": "T"}


def is_transforming() -> bool:
    """Tells whether a ``torch.func`` transform is at work, so that tensors may have no memory."""
    return torch._C._are_functorch_transforms_active()


def is_transformed(tensor: Tensor) -> bool:
    """Tells whether such a transform follows this tensor."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def any_marked(marks: Tensor) -> bool:
    """Tells whether any is true, in any member of a ``vmap`` too."""
    return bool(torch.func.debug_unwrap(marks).any())


def is_differentiated(tensor: Tensor) -> bool:
    backward = tensor.requires_grad and torch.is_grad_enabled()
    return backward or unpack_dual(tensor).tangent is not None


@dataclass
class Call:
    """What a solve is asked besides its tensors, and then its report."""

    #: "N", "T", "H" or "C", the conjugate.
    op: str
    demand: Demand
    report: SolveReport | None = None

    def for_derivative(self, op: str) -> Call:
        return Call(op, self.demand._replace(watch=Stopwatch(False)))


def _applied(op: str, matrix: Tensor) -> Tensor:
    matrix = matrix.mT if op in "TH" else matrix
    return matrix.conj() if op in "HC" else matrix


def _like(gradient: Tensor, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    gradient = gradient if dtype.is_complex or not gradient.is_complex() else gradient.real
    return gradient.sum_to_size(shape).to(device, dtype)


def _propagate(a: Tensor, b: Tensor, is_lost: Tensor, inverse: Inverse, call: Call) -> Tensor:
    """Solves for a derivative. One that is not finite is passed on, as loss scaling expects.

    A member whose x is NaN gets zeros, so that it spoils no other.
    """
    is_finite = b.isfinite().all(-2, keepdim=True)
    x = Solve.apply(a, torch.where(is_finite, b, 0), inverse, call)
    return torch.where(is_lost, 0, torch.where(is_finite, x, torch.nan))


@contextlib.contextmanager
def _saved_for_jvp(ctx: Any) -> Iterator[list[Tensor]]:
    """Lets an outer ``jacfwd`` follow the block. torch would hide it, and so give zeros."""
    with _set_fwd_grad_enabled(True):
        yield [unpack_dual(each).primal for each in ctx.saved_tensors]


def _stacked(tensor: Tensor, axis: int | None, ndim: int) -> Tensor:
    """Brings ``vmap``'s axis to the front, before at least ``ndim`` others."""
    if axis is None:
        return tensor
    return tensor.movedim(axis, 0)[(slice(None), *[None] * (ndim + 1 - tensor.ndim))]


class Solve(torch.autograd.Function):
    """Solves op(A) x = b for b of shape (..., n, k)."""

    @staticmethod
    def forward(a: Tensor, b: Tensor, inverse: Inverse, call: Call) -> Tensor:
        if torch._C._functorch.is_legacy_batchedtensor(b):
            return _solve_vectorized(a, b, inverse, call)
        x, call.report = inverse.solve(a, b, call.op, call.demand)
        # Forward mode cannot give a tangent to a view of something that it has not seen.
        return x.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], x: Tensor) -> None:
        a, b, ctx.inverse, ctx.call = inputs
        ctx.of_b = b.shape, b.dtype, b.device
        ctx.save_for_backward(a, x)
        ctx.save_for_forward(a, x)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (a, x), op = ctx.saved_tensors, ctx.call.op
        is_lost, for_a, for_b = x.isnan(), None, None
        solved = _propagate(
            a, upstream, is_lost, ctx.inverse, ctx.call.for_derivative(_ADJOINT[op])
        )
        if ctx.needs_input_grad[0]:
            product = _outer_products(solved, torch.where(is_lost, 0, x), a.shape)
            for_a = _like(_applied(op, -product), a.shape, a.dtype, a.device)
        if ctx.needs_input_grad[1]:
            for_b = _like(solved, *ctx.of_b)
        return for_a, for_b, None, None

    @staticmethod
    def jvp(ctx: Any, of_a: Tensor, of_b: Tensor, *_: None) -> Tensor:
        op = ctx.call.op
        with _saved_for_jvp(ctx) as (a, x):
            change = of_b.to(x.device, x.dtype) - _applied(op, of_a.to(x.dtype)) @ x
            return _propagate(a, change, x.isnan(), ctx.inverse, ctx.call.for_derivative(op))

    @staticmethod
    def vmap(
        _: Any, axes: tuple[int | None, ...], a: Tensor, b: Tensor, inverse: Inverse, call: Call
    ) -> tuple[Tensor, int]:
        ndim = max(a.ndim - (axes[0] is not None), b.ndim - (axes[1] is not None))
        a, b = _stacked(a, axes[0], ndim), _stacked(b, axes[1], ndim)
        return Solve.apply(a, b, inverse if axes[0] is None else inverse.of_stack(a.shape), call), 0


def _outer_products(left: Tensor, right: Tensor, a_shape: torch.Size) -> Tensor:
    """Returns left @ rightᴴ. A single A sums over all at once, without a matrix for each."""
    if len(a_shape) == 2 and left.ndim > 2:
        left, right = (each.transpose(0, -2).reshape(a_shape[0], -1) for each in (left, right))
    return left @ right.mH


def _solve_vectorized(a: Tensor, b: Tensor, inverse: Inverse, call: Call) -> Tensor:
    """Serves ``jacobian(vectorize=True)``, whose older kind of batching has no rule to override."""
    # The thread of a GPU's backward pass does not know the level. One that b lacks gives no rows.
    stacks = ((level, torch._remove_batch_dim(b, level, 0, 0)) for level in range(63, 0, -1))
    level, stack = next(found for found in stacks if len(found[1]))
    stack = _stacked(stack, 0, max(a.ndim, b.ndim))
    return torch._add_batch_dim(Solve.forward(a, stack, inverse, call), 0, level)


class Slogdet(torch.autograd.Function):
    """Returns the sign of A's determinant, and the logarithm of its modulus."""

    @staticmethod
    def forward(a: Tensor, inverse: Inverse, atol: float | None) -> tuple[Tensor, Tensor]:
        sign, logarithm = inverse.slogdet(a, atol)
        return sign.clone(), logarithm.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Tensor, Tensor]) -> None:
        a, ctx.inverse, _ = inputs
        if not a.is_complex():
            ctx.mark_non_differentiable(outputs[0])
        ctx.save_for_backward(a, outputs[0])
        ctx.save_for_forward(a, outputs[0])

    @staticmethod
    def backward(ctx: Any, of_sign: Tensor, weight: Tensor) -> tuple[Tensor, None, None]:
        a, sign = ctx.saved_tensors
        if a.is_complex():
            weight = weight + 1j * (sign.conj() * of_sign).imag
        return (weight[..., None, None] * _inverted(a, ctx.inverse).mH).to(a.dtype), None, None

    @staticmethod
    def jvp(ctx: Any, of_a: Tensor, *_: None) -> tuple[Tensor | None, Tensor]:
        with _saved_for_jvp(ctx) as (a, sign):
            trace = (_inverted(a, ctx.inverse).mT * of_a).sum((-2, -1))
            return (1j * trace.imag * sign, trace.real) if a.is_complex() else (None, trace)

    @staticmethod
    def vmap(
        _: Any, axes: tuple[int, ...], a: Tensor, inverse: Inverse, atol: float | None
    ) -> tuple[tuple[Tensor, Tensor], tuple[int, int]]:
        a = a.movedim(axes[0], 0)
        return Slogdet.apply(a, inverse.of_stack(a.shape), atol), (0, 0)


def _inverted(a: Tensor, inverse: Inverse) -> Tensor:
    identity = torch.eye(a.shape[-1], dtype=torch.float64, device=a.device)
    return Solve.apply(a, identity, inverse, Call("N", Demand(Stopwatch(False))))
