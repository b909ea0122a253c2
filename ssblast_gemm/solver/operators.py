"""``solve`` and ``solve_ex`` as operators, for torch.compile, torch.export and meta tensors."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.masked import MaskedTensor

from ssblast_gemm.runtime.arrays import is_sharded
from ssblast_gemm.runtime.tracking import is_transforming
from ssblast_gemm.solver import validate
from ssblast_gemm.solver.autograd.solves import gradients
from ssblast_gemm.solver.broadcast import layout_of
from ssblast_gemm.solver.guards import isolated, public_call
from ssblast_gemm.solver.solver import Keeps, Solver

#: After ``op`` come the arguments of ``check_request``.
_SCHEMA = (
    "(Tensor A, Tensor b, str op, str precision, str assume_a, str? device, str singular, "
    "float? tol, bool fallback) -> (Tensor, Tensor)"
)


def _empty_results(a: Tensor, b: Tensor, op: str, *options: Any) -> tuple[Tensor, Tensor]:
    validate.check_request(a, *options)
    if all(isinstance(size, int) for size in (*a.shape, *b.shape)):
        validate.check_shape(tuple(a.shape))
        layout_of(a.shape, b.shape)
    leading = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    dtype = torch.complex128 if a.is_complex() or b.is_complex() else torch.float64
    x = a.new_empty((*leading, *b.shape[-2:]), dtype=dtype)
    return x, a.new_empty(leading, dtype=torch.int32)


def _define(name: str, wants_codes: bool) -> Any:
    @public_call
    def run(a: Tensor, b: Tensor, op: str, *options: Any) -> tuple[Tensor, Tensor]:
        with isolated(a, may_capture=wants_codes):
            request = validate.check_request(a, *options)
            request = request.for_codes() if wants_codes else request
            # The small route's first solve cannot be transposed.
            a = validate.check_matrix(a).detach()
            a = a.mT if op in "TH" else a
            request = dataclasses.replace(request, op="C" if op in "HC" else "N")
            x, codes = Solver(request, Keeps.ONE_CALL).solve(a, b.detach(), request)
        shape = layout_of(a.shape, b.shape).shape
        codes = codes if isinstance(codes, Tensor) else x.new_zeros(shape, dtype=torch.int32)
        return x.contiguous(), codes.contiguous()

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        a, b, op, *options = inputs
        ctx.request = validate.Request(op=op)
        ctx.solve = lambda a, b, request: operator(a, b, request.op, *options)[0]
        ctx.of_b = b.shape, b.dtype, b.device
        ctx.save_for_backward(a, output[0])

    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *gradients(ctx, upstream), *[None] * 7

    # A first call allocates lasting constants, which the compiler's own graph pools do not allow.
    tags = (torch.Tag.cudagraph_unsafe,)
    operator = torch.library.custom_op(
        f"ssblast_gemm::{name}", run, mutates_args=(), schema=_SCHEMA, tags=tags
    )
    operator.register_fake(_empty_results)
    operator.register_autograd(backward, setup_context=setup_context)
    return operator


_SOLVE, _SOLVE_EX = _define("solve", False), _define("solve_ex", True)


def _apply(operator: Any, a: Any, b: Any, *options: Any) -> tuple[Tensor, Tensor] | None:
    """Returns None where the operator has no rule, so that the call is left out of the graph."""
    for each in (a, b):
        if not isinstance(each, Tensor) or is_sharded(each) or isinstance(each, MaskedTensor):
            return None
    if is_transforming() or forward_ad._current_level >= 0:
        return None
    x, codes = operator(a, b[:, None] if b.ndim == 1 else b, "N", *options)
    return x[..., 0] if b.ndim == 1 else x, codes


def traced_solve(
    A: Any,
    b: Any,
    *,
    precision: str = "auto",
    assume_a: str = "gen",
    device: Any = None,
    tol: float | None = None,
    fallback: bool = True,
    singular: str = "raise",
    return_report: bool = False,
) -> Tensor | None:
    options = precision, assume_a, device and str(device), singular, tol, bool(fallback)
    found = None if return_report else _apply(_SOLVE, A, b, *options)
    return None if found is None else found[0]


def traced_solve_ex(
    A: Any, b: Any, *, precision: str = "auto", assume_a: str = "gen"
) -> tuple[Tensor, Tensor] | None:
    return _apply(_SOLVE_EX, A, b, precision, assume_a, None, "nan", None, True)
