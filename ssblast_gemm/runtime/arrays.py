"""Moves arrays between NumPy, CuPy and torch, without copies where the memory allows."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any, Literal

import torch

ArrayKind = Literal["numpy", "cupy", "torch"]

_STAGING_BYTES = 32 << 20


def array_kind(array: Any) -> ArrayKind:
    """Whatever is neither torch's nor CuPy's counts as NumPy's."""
    if isinstance(array, torch.Tensor):
        return "torch"
    cupy = sys.modules.get("cupy")  # no CuPy array exists before the caller imports it
    return "cupy" if cupy is not None and isinstance(array, cupy.ndarray) else "numpy"


def as_tensor(array: Any) -> torch.Tensor:
    """A tensor on the same memory, or on a copy where torch cannot describe the layout.

    The memory may be read-only. A CuPy array is ready for torch's current stream.
    """
    kind = array_kind(array)
    if kind == "torch":
        return array
    if not array.dtype.isnative or any(s < 0 or s % array.itemsize for s in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if kind == "cupy":
        with array.device, torch.cuda.device(array.device.id):
            return torch.from_dlpack(array)
    if not array.flags.aligned:
        array = array.copy()
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def as_kind(tensor: torch.Tensor, kind: ArrayKind) -> Any:
    """The tensor as that kind of array. A CuPy result is ready for CuPy's current stream."""
    if kind == "torch":
        return tensor
    if kind == "numpy":
        return tensor.numpy(force=True)
    cupy = sys.modules["cupy"]
    with cupy.cuda.Device(tensor.device.index), torch.cuda.device(tensor.device):
        return cupy.from_dlpack(tensor.detach())


@contextlib.contextmanager
def on_stream_of(array: Any) -> Iterator[None]:
    """Points torch at CuPy's current stream, if this is a CuPy array."""
    if array_kind(array) != "cupy":
        yield
        return
    device = array.device.id
    handle = sys.modules["cupy"].cuda.get_current_stream(device).ptr
    stream = (
        torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)
    )
    with torch.cuda.stream(stream):
        yield


def upload(matrix: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """A contiguous GPU copy of a host matrix.

    Pageable memory crosses at a sixth of the bus's rate, so rows go through two pinned buffers:
    the host's threads fill one while the other is in flight.
    """
    result = torch.empty(matrix.shape, dtype=dtype, device=device)
    rows = max(1, _STAGING_BYTES // (matrix.shape[1] * dtype.itemsize))
    if len(matrix) <= rows or matrix.is_pinned():
        return result.copy_(matrix)
    buffers = torch.empty((2, rows, matrix.shape[1]), dtype=dtype, pin_memory=True)
    emptied = [torch.cuda.Event(), torch.cuda.Event()]
    stream = torch.cuda.current_stream(device)
    for turn, (source, target) in enumerate(
        zip(matrix.split(rows), result.split(rows), strict=True)
    ):
        emptied[turn % 2].synchronize()
        target.copy_(buffers[turn % 2, : len(source)].copy_(source), non_blocking=True)
        emptied[turn % 2].record(stream)
    return result
