"""Defines the operators that torch.compile records. Eager calls skip the slow dispatcher.

Every change of dtype stays inside an operator, as Inductor cannot generate code for fp4 or e8m0.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ssblast_gemm.gemm.frontend.eager import gemm_on_tensors
from ssblast_gemm.gemm.frontend.gradients import dropped_gradients, warn_of
from ssblast_gemm.gemm.frontend.validation import Call, check_factor, check_format

_ARGUMENTS = (
    "Tensor a, Tensor b, Tensor? sfa, Tensor? sfb, {out}, str? atype, str? btype, "
    "Scalar alpha, Scalar beta, Tensor? scale_a, Tensor? scale_b, ScalarType? out_dtype, "
    "str dropped_gradients"
)


def record(call: Call) -> Any:
    """Adds the call to the graph that is being traced. It is checked when the graph runs."""
    # Tracing cannot warn without breaking the graph, so the operator does.
    dropped = dropped_gradients(call)
    call = call._replace(alpha=_scalar(call.alpha, "alpha"), beta=_scalar(call.beta, "beta"))
    arguments = [value.detach() if isinstance(value, Tensor) else value for value in call]
    if call.out is None:
        return _new_product(*arguments, dropped)
    _product_into(*arguments, dropped)
    return call.out


def _scalar(factor: Any, argument: str) -> Any:
    """Converts an integer that is too large for an operator's schema."""
    is_large = type(factor) is int and abs(factor) >= 2**63
    return check_factor(factor, argument, integer=False) if is_large else factor


def _multiply(*arguments: Any) -> Tensor:
    warn_of(arguments[-1])
    return gemm_on_tensors(Call(*arguments[:-1]))


def _write_product(*arguments: Any) -> None:
    _multiply(*arguments)


def _empty_product(*arguments: Any) -> Tensor:
    call = Call(*arguments[:-1])
    default = check_format(call).out
    return call.a.new_empty((call.a.shape[0], call.b.shape[0]), dtype=call.out_dtype or default)


_new_product = torch.library.custom_op(
    "ssblast_gemm::gemm",
    _multiply,
    mutates_args=(),
    schema=f"({_ARGUMENTS.format(out='Tensor? out')}) -> Tensor",
)
_new_product.register_fake(_empty_product)
_product_into = torch.library.custom_op(
    "ssblast_gemm::gemm_into",
    _write_product,
    mutates_args=("out",),
    schema=f"({_ARGUMENTS.format(out='Tensor(c!) out')}) -> ()",
)
