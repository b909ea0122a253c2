"""Tells when torch is tracing, and hides a function from it as one operator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]

_NO_DISPATCH = Tensor.__torch_dispatch__
_PROXY_MODE = torch._C._TorchDispatchModeKey.PROXY


def is_recording() -> bool:
    """Tells whether ``torch.jit.trace`` or ``make_fx`` is at work, which run on real tensors.

    They see only torch's own operations, and would keep anything else as a constant.
    """
    has_modes = torch._C._len_torch_dispatch_stack() > 0  # which is the quicker question
    return torch._C._is_tracing() or (has_modes and bool(torch._C._get_dispatch_mode(_PROXY_MODE)))


def is_wrapped(array: Any) -> bool:
    """Tells whether the array is a fake tensor, or another whose class takes its operations."""
    return getattr(type(array), "__torch_dispatch__", _NO_DISPATCH) is not _NO_DISPATCH


def is_traced(array: Any) -> bool:
    """Tells whether torch is making a graph, or the array is a fake or wrapped tensor."""
    return (
        torch.compiler.is_compiling()
        or is_wrapped(array)
        or (is_recording() and isinstance(array, Tensor))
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
