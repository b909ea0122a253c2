"""Tells the caller when a product, which autograd cannot follow, would lose a gradient."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad

from ssblast_gemm.gemm.frontend.call import ARRAYS, Call
from ssblast_gemm.runtime.tracking import is_differentiated
from ssblast_gemm.runtime.warning import warn


def needs_gradient(arrays: tuple[Any, ...]) -> bool:
    """Tells whether autograd follows any of the arrays. Every call of `gemm` pays for this."""
    if torch.is_grad_enabled():
        for array in arrays:
            if array is not None and getattr(array, "requires_grad", False):
                return True
    return forward_ad._current_level >= 0 and any(
        isinstance(array, torch.Tensor) and is_differentiated(array) for array in arrays
    )


def dropped_gradients(call: Call) -> str:
    """Names the inputs whose gradients the product drops. Refuses an `out` that has one."""
    names = [name for name in ARRAYS if needs_gradient((getattr(call, name),))]
    if "out" in names:
        raise ValueError(
            "out requires a gradient, but autograd would not know that it was overwritten; "
            "pass out.detach(), or call under torch.no_grad()"
        )
    return ", ".join(names)


def warn_of(names: str) -> None:
    """Warns that the named inputs get no gradient, if any are named."""
    if names:
        warn(
            f"no gradient flows from this product to {names}; for inference, detach the inputs or "
            "call under torch.no_grad(), and for training, call it in a torch.autograd.Function"
        )
