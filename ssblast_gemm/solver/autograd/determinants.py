"""Derivatives of an inverse and of a determinant's logarithm, to any order."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ssblast_gemm.runtime.tracking import any_marked, save, saved_for_jvp
from ssblast_gemm.solver.guards import public_call
from ssblast_gemm.solver.solver import Keeps, Solver
from ssblast_gemm.solver.validate import Request


class Invert(torch.autograd.Function):
    """Returns A⁻¹ in float64."""

    @staticmethod
    def forward(a: Tensor, solver: Solver, request: Request) -> Tensor:
        return solver.invert(a, request).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], inverse: Tensor) -> None:
        ctx.dtype = inputs[0].dtype
        save(ctx, inverse)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        adjoint = ctx.saved_tensors[0].mH
        return -(adjoint @ upstream @ adjoint).to(ctx.dtype), None, None

    @staticmethod
    def jvp(ctx: Any, of_a: Tensor, *_: None) -> Tensor:
        with saved_for_jvp(ctx) as (inverse,):
            return -(inverse @ of_a.to(inverse.dtype) @ inverse)

    @staticmethod
    def vmap(
        _: Any, axes: tuple[int, ...], a: Tensor, solver: Solver, request: Request
    ) -> tuple[Tensor, int]:
        a = a.movedim(axes[0], 0)
        return Invert.apply(a, solver.of_stack(a.shape), request), 0


def _inverted(a: Tensor, solver: Solver, is_singular: Tensor, request: Request) -> Tensor:
    """Inverts with the solver's factors. A singular member gets the identity in its place."""
    if any_marked(is_singular):
        identity = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)
        a = torch.where(is_singular[..., None, None], identity, a)
        solver = Solver(solver.request, Keeps.ONE_CALL)
    return Invert.apply(a, solver, request)


class Slogdet(torch.autograd.Function):
    """Returns the sign of A's determinant, and the logarithm of its modulus.

    A singular member's derivative is NaN, unless nothing depends on that member.
    """

    @staticmethod
    def forward(a: Tensor, solver: Solver, atol: float | None) -> tuple[Tensor, Tensor]:
        return solver.determinant(a, atol).sign_and_logarithm()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Tensor, Tensor]) -> None:
        a, ctx.solver, _ = inputs
        if not a.is_complex():
            ctx.mark_non_differentiable(outputs[0])
        save(ctx, a, outputs[0])

    @staticmethod
    @public_call  # as a compiled training step may run the backward pass too
    def backward(ctx: Any, of_sign: Tensor, weight: Tensor) -> tuple[Tensor, None, None]:
        a, sign = ctx.saved_tensors
        if a.is_complex():
            weight = weight + 1j * (sign.conj() * of_sign).imag
        weight = torch.where((sign == 0) & (weight != 0), torch.nan, weight)
        inverse = _inverted(a, ctx.solver, sign == 0, ctx.solver.request)
        return (weight[..., None, None] * inverse.mH).to(a.dtype), None, None

    @staticmethod
    def jvp(ctx: Any, of_a: Tensor, *_: None) -> tuple[Tensor | None, Tensor]:
        with saved_for_jvp(ctx) as (a, sign):
            inverse = _inverted(a, ctx.solver, sign == 0, ctx.solver.request)
            trace = torch.where(sign == 0, torch.nan, (inverse.mT * of_a).sum((-2, -1)))
            return (1j * trace.imag * sign, trace.real) if a.is_complex() else (None, trace)

    @staticmethod
    def vmap(
        _: Any, axes: tuple[int, ...], a: Tensor, solver: Solver, atol: float | None
    ) -> tuple[tuple[Tensor, Tensor], tuple[int, int]]:
        a = a.movedim(axes[0], 0)
        return Slogdet.apply(a, solver.of_stack(a.shape), atol), (0, 0)
