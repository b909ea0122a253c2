"""Gradients of a solve, from one adjoint solve with the same factors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

#: Solves op(A) x = b for (n, k) tensors, where op is "N", "T", "H" or "C", the conjugate.
Solver = Callable[[torch.Tensor, str], torch.Tensor]

_ADJOINT = {"N": "H", "H": "N", "T": "C", "C": "T"}


class DifferentiableSolve(torch.autograd.Function):
    """``a`` is the tensor that ``solver`` has factored. It is complex if and only if ``b`` is."""

    @staticmethod
    def forward(
        ctx: Any, a: torch.Tensor, b: torch.Tensor, solver: Solver, op: str
    ) -> torch.Tensor:
        x = solver(b, op)
        ctx.solver, ctx.op = solver, op
        ctx.save_for_backward(a, x)
        return x

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        a, x = ctx.saved_tensors
        for_b = DifferentiableSolve.apply(a, upstream, ctx.solver, _ADJOINT[ctx.op])
        for_a = None
        if ctx.needs_input_grad[0]:
            for_a = -for_b @ x.mH
            for_a = for_a.T if ctx.op in "TH" else for_a
            for_a = (for_a.conj() if ctx.op in "HC" else for_a).to(a.device, a.dtype)
        return for_a, for_b, None, None
