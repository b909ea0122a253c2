"""Remembers the launches of recent calls, so that a repeated call skips checking and planning."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ssblast_gemm.gemm.frontend.launch import settled_launch
from ssblast_gemm.gemm.frontend.steps import Steps
from ssblast_gemm.gemm.selection.targets import forced_family
from ssblast_gemm.runtime import LaunchCache, current_stream

Signature = tuple[Any, ...]

# In a loop, torch's allocator alternates between a few addresses.
_MAX_PLACEMENTS = 16
_PLAIN = (Tensor, torch.nn.Parameter)
_OPTION_TYPES = frozenset({int, float, str, torch.dtype, type(None)})


class _Remembered(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    out_dtype: torch.dtype
    device: torch.device
    device_index: int
    workspace_bytes: int
    #: By the addresses of the output and the workspace.
    launches: dict[tuple[int, int], tuple[Callable[[int], None], ...]]


_calls: LaunchCache[Signature, _Remembered] = LaunchCache(2048)


def signature_of(arrays: tuple[Any, ...], options: tuple[Any, ...]) -> Signature | None:
    """Collects all that checking and planning depend on; None unless the arrays are plain."""
    if not _OPTION_TYPES.issuperset(map(type, options)):
        return None
    facts: list[Any] = [options, forced_family()]
    for x in arrays:
        if x is None:
            facts.append(None)
        elif type(x) in _PLAIN and x.layout is torch.strided and not x.is_neg():
            facts.append((x.data_ptr(), x.shape, x.stride(), x.dtype, x.get_device()))
        elif type(x) in (int, float):
            facts.append(x)
        else:
            return None
    return tuple(facts)


def repeat(signature: Signature, out: Tensor | None) -> Tensor | None:
    """Queues a remembered call and returns its output, or returns None and does nothing."""
    call = _calls.get(signature)
    if call is None:
        return None
    shape, strides, out_dtype, device, device_index, workspace_bytes, known = call
    if out is None:
        # The quickest of torch's ways to allocate.
        out = torch.empty_strided(shape, strides, dtype=out_dtype, device=device)
    else:
        torch.autograd.graph.increment_version(out)
    workspace_address = 0
    if workspace_bytes:
        workspace = torch.empty_strided((workspace_bytes,), (1,), dtype=torch.uint8, device=device)
        workspace_address = workspace.data_ptr()
    launches = known.get((out.data_ptr(), workspace_address))
    if launches is None:
        return None
    stream = current_stream(device_index)
    for launch in launches:
        launch(stream)
    return out


def remember(signature: Signature, steps: Steps, out: Tensor, workspace: Tensor | None) -> None:
    """Keeps a call's launches, which may use no memory but its arrays, `out` and `workspace`."""
    product = settled_launch(steps.device, steps.desc, steps.arguments)
    if product is None:
        return
    address, size = (0, 0) if workspace is None else (workspace.data_ptr(), workspace.numel())
    fresh = _Remembered(
        tuple(out.shape), out.stride(), out.dtype, out.device, steps.device, size, {}
    )
    launches = _calls.keep(signature, fresh).launches
    if len(launches) >= _MAX_PLACEMENTS:
        launches.clear()
    launches[out.data_ptr(), address] = (*steps.conversions, product.launch)
