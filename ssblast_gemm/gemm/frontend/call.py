"""Holds the arguments of a product as the caller gave them."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

import torch

from ssblast_gemm.gemm.conversion.exchange import as_tensor, check_writable

#: The arguments of `gemm` and `grouped_gemm` that are arrays. The scales may be numbers too.
ARRAYS = ("a", "b", "sfa", "sfb", "out", "scale_a", "scale_b", "bias", "ends")


class Call(NamedTuple):
    """The arguments of `gemm` in its order, then the `ends` of `grouped_gemm`; not yet checked."""

    a: Any
    b: Any
    sfa: Any = None
    sfb: Any = None
    out: Any = None
    atype: str | None = None
    btype: str | None = None
    alpha: float = 1
    beta: float = 0
    scale_a: Any = None
    scale_b: Any = None
    out_dtype: torch.dtype | None = None
    bias: Any = None
    activation: str | None = None
    ends: Any = None


def with_tensors(call: Call) -> Call:
    """Replaces each of the call's arrays by a plain tensor, on the same memory where it can."""
    check_writable(call.out)
    tensors: dict[str, Any] = {}
    for name in ARRAYS:
        value = getattr(call, name)
        is_number = name in ("scale_a", "scale_b") and isinstance(value, numbers.Real)
        if name in ("a", "b") or not (value is None or is_number):
            tensors[name] = as_tensor(value, name)
    return call._replace(**tensors)
