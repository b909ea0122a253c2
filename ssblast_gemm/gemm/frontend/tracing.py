"""The operators that torch.compile records. Eager calls skip the slow dispatcher.

Every change of dtype stays inside an operator, as Inductor cannot generate code for fp4 or e8m0.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ssblast_gemm.gemm.frontend.eager import gemm_on_tensors
from ssblast_gemm.gemm.frontend.validation import check_format

_ARGUMENTS = (
    "Tensor a, Tensor b, Tensor? sfa, Tensor? sfb, {out}, str? atype, str? btype, "
    "Scalar alpha, Scalar beta, Tensor? scale_a, Tensor? scale_b, ScalarType? out_dtype"
)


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
    fmt = check_format(a, b, sfa, atype, btype)
    return a.new_empty((a.shape[0], b.shape[0]), dtype=out_dtype or fmt.out)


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
