"""Tells what torch is following, and helps a function's rules to go along with it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.forward_ad import _set_fwd_grad_enabled, unpack_dual


def is_transforming() -> bool:
    """Tells whether a ``torch.func`` transform is at work, so that tensors may have no memory."""
    return torch._C._are_functorch_transforms_active()


def is_transformed(tensor: Tensor) -> bool:
    """Tells whether a ``torch.func`` transform follows this tensor."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_differentiated(tensor: Tensor) -> bool:
    backward = tensor.requires_grad and torch.is_grad_enabled()
    return backward or (forward_ad._current_level >= 0 and unpack_dual(tensor).tangent is not None)


def is_tracked(*tensors: Tensor) -> bool:
    return is_transforming() or any(map(is_differentiated, tensors))


def any_marked(marks: Tensor) -> bool:
    """Tells whether any is true, in any member of a ``vmap`` too."""
    vectorized = vectorized_stack(marks)
    return bool(torch.func.debug_unwrap(vectorized[1] if vectorized else marks).any())


def vectorized_stack(tensor: Tensor) -> tuple[int, Tensor] | None:
    """Returns the level and the stack behind a tensor of ``jacobian(vectorize=True)``, or None.

    That older kind of batching has no rule for a function to override.
    """
    if not torch._C._functorch.is_legacy_batchedtensor(tensor):
        return None
    # The thread of a GPU's backward pass does not know the level. One that it lacks gives no rows.
    stacks = ((level, torch._remove_batch_dim(tensor, level, 0, 0)) for level in range(63, 0, -1))
    return next(found for found in stacks if len(found[1]))


@contextlib.contextmanager
def saved_for_jvp(ctx: Any) -> Iterator[list[Tensor]]:
    """Lets an outer ``jacfwd`` follow the block. torch would hide it, and so give zeros."""
    with _set_fwd_grad_enabled(True):
        yield [unpack_dual(each).primal for each in ctx.saved_tensors]


def save(ctx: Any, *tensors: Tensor) -> None:
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)
