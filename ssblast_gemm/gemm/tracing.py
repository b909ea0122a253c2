"""The operators that torch.compile records. Eager calls skip the slow dispatcher.

Every change of dtype stays inside an operator, as Inductor cannot generate code for fp4 or e8m0.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ssblast_gemm.gemm.product import gemm_on_tensors
from ssblast_gemm.gemm.validation import check_format

Function = Callable[..., Any]

_NO_DISPATCH = Tensor.__torch_dispatch__
_ARGUMENTS = (
    "Tensor a, Tensor b, Tensor? sfa, Tensor? sfb, {out}, str? atype, str? btype, "
    "Scalar alpha, Scalar beta, Tensor? scale_a, Tensor? scale_b, ScalarType? out_dtype"
)


def is_traced(array: Any) -> bool:
    """Whether torch.compile is at work, or the array is a fake or wrapped tensor with no memory."""
    return torch.compiler.is_compiling() or (
        getattr(type(array), "__torch_dispatch__", _NO_DISPATCH) is not _NO_DISPATCH
    )


def operator_when_traced(name: str, empty_result: Function) -> Callable[[Function], Function]:
    """Makes a function of a tensor, and perhaps more, one opaque node of a traced graph."""

    def decorate(function: Function) -> Function:
        operator = torch.library.custom_op(f"ssblast_gemm::{name}", function, mutates_args=())
        operator.register_fake(empty_result)

        def call(tensor: Tensor, *others: Any) -> Any:
            return operator(tensor, *others) if is_traced(tensor) else function(tensor, *others)

        return call

    return decorate


def record(a: Any, b: Any, sfa: Any, sfb: Any, out: Any, *options: Any) -> Any:
    """Takes the arguments of `gemm_on_tensors`, which checks them when the graph runs."""
    arguments = [
        value.detach() if isinstance(value, Tensor) else value
        for value in (a, b, sfa, sfb, out, *options)
    ]
    if out is None:
        return _new_product(*arguments)
    _product_into(*arguments)
    return out


def _write_product(*arguments: Any) -> None:
    gemm_on_tensors(*arguments)


def _empty_product(a: Tensor, b: Tensor, sfa: Tensor | None, *others: Any) -> Tensor:
    _sfb, _out, atype, btype, *_factors, out_dtype = others
    entry = check_format(a, b, sfa, atype, btype)
    return a.new_empty((a.shape[0], b.shape[0]), dtype=out_dtype or entry.out)


_new_product = torch.library.custom_op(
    "ssblast_gemm::gemm",
    gemm_on_tensors,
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
