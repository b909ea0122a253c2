"""Derivatives of a solve, from one more solve with the same factors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

#: Solves op(A) x = b for (members, n, k) tensors, where op is "N", "T", "H" or "C", the conjugate.
Solver = Callable[[torch.Tensor, str], torch.Tensor]

_ADJOINT = {"N": "H", "H": "N", "T": "C", "C": "T"}


def is_differentiated(tensor: torch.Tensor) -> bool:
    backward = tensor.requires_grad and torch.is_grad_enabled()
    return backward or unpack_dual(tensor).tangent is not None


def _applied(op: str, matrix: torch.Tensor) -> torch.Tensor:
    matrix = matrix.mT if op in "TH" else matrix
    return matrix.conj() if op in "HC" else matrix


def _propagate(a: torch.Tensor, b: torch.Tensor, solver: Solver, op: str) -> torch.Tensor:
    """Solves for a derivative. One that is not finite is passed on, as loss scaling expects."""
    is_finite = b.isfinite().all(1, keepdim=True)
    x = DifferentiableSolve.apply(a, torch.where(is_finite, b, 0), solver, op)
    return torch.where(is_finite, x, torch.nan)


class DifferentiableSolve(torch.autograd.Function):
    """Solves with ``solver``, which has factored ``a``. ``a`` and ``b`` are both real or not."""

    @staticmethod
    def forward(
        ctx: Any, a: torch.Tensor, b: torch.Tensor, solver: Solver, op: str
    ) -> torch.Tensor:
        x = solver(b, op)
        ctx.solver, ctx.op = solver, op
        ctx.save_for_backward(a, x)
        ctx.save_for_forward(a, x)
        return x

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        a, x = ctx.saved_tensors
        for_a, for_b = None, _propagate(a, upstream, ctx.solver, _ADJOINT[ctx.op])
        if ctx.needs_input_grad[0]:
            for_a = _applied(ctx.op, -for_b @ x.mH).to(a.device, a.dtype)
        return for_a, for_b, None, None

    @staticmethod
    def jvp(ctx: Any, of_a: torch.Tensor, of_b: torch.Tensor, *_: None) -> torch.Tensor:
        a, x = ctx.saved_tensors
        change = of_b - _applied(ctx.op, of_a.to(x.device, x.dtype)) @ x
        return _propagate(a.detach(), change, ctx.solver, ctx.op)
