"""Moves arrays between NumPy, CuPy and torch, without copies where the memory allows."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any, Literal

import torch

ArrayKind = Literal["numpy", "cupy", "torch"]
CPU = torch.device("cpu")

#: Staging less would gain a millisecond or two, and lose ten while a BLAS's threads still spin.
_FEWEST_STAGED_BYTES = 48 << 20
_STAGING_BYTES = 32 << 20
#: CUDA's handles for the null, the legacy and the per-thread stream.
_DEFAULT_STREAMS = (0, 1, 2)


def array_kind(array: Any) -> ArrayKind:
    """Names the array's library. Whatever is neither torch's nor CuPy's counts as NumPy's."""
    if isinstance(array, torch.Tensor):
        return "torch"
    cupy = sys.modules.get("cupy")  # no CuPy array exists before the caller imports it
    return "cupy" if cupy is not None and isinstance(array, cupy.ndarray) else "numpy"


def is_sharded(array: Any) -> bool:
    """Tells whether an array is a DTensor. None exists before the caller imports the class."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(array, module.DTensor)


def parse_device(device: Any) -> torch.device | None:
    """Returns the CPU or the GPU that is named, or None if none is."""
    with contextlib.suppress(RuntimeError, TypeError):
        if device is not None and (parsed := torch.device(device)).type in ("cpu", "cuda"):
            return parsed
    return None


def wide_dtype(tensor: torch.Tensor) -> torch.dtype:
    return torch.complex128 if tensor.is_complex() else torch.float64


def as_tensor(array: Any) -> torch.Tensor:
    """Wraps the array's memory in a tensor, or copies it where torch cannot describe the layout.

    The memory may be read-only. A CuPy array is ready for torch's current stream.
    """
    kind = array_kind(array)
    if kind == "torch":
        return array
    if kind == "cupy":
        device = array.device.id
        with array.device, torch.cuda.device(device):
            # Not through DLPack, in which torch refuses managed memory.
            tensor = torch.as_tensor(_describable(array), device=torch.device("cuda", device))
        _order(_cupy_stream(device), torch.cuda.current_stream(device))
        return tensor
    array = _describable(array)
    if not array.flags.aligned:
        array = array.copy()
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def as_kind(tensor: torch.Tensor, kind: ArrayKind) -> Any:
    """Converts a tensor to that kind of array. A CuPy result is ready for CuPy's current stream."""
    if kind == "torch":
        return tensor
    if kind == "numpy":
        return tensor.numpy(force=True)
    cupy, device = sys.modules["cupy"], tensor.device.index
    _order(torch.cuda.current_stream(device), _cupy_stream(device))
    with cupy.cuda.Device(device), torch.cuda.device(device):
        # Given the tensor itself, CuPy would name its stream, and torch refuses the per-thread one.
        return cupy.from_dlpack(tensor.detach().__dlpack__(stream=-1))


@contextlib.contextmanager
def on_stream_of(array: Any) -> Iterator[None]:
    """Points torch at CuPy's current stream, if this is a CuPy array."""
    if array_kind(array) != "cupy":
        yield
        return
    with torch.cuda.stream(_cupy_stream(array.device.id)):
        yield


def _describable(array: Any) -> Any:
    if array.dtype.isnative and all(s >= 0 and s % array.itemsize == 0 for s in array.strides):
        return array
    return array.astype(array.dtype.newbyteorder("="), order="C")


def _cupy_stream(device: int) -> torch.cuda.Stream:
    """Finds a torch stream whose work is in order with that on CuPy's current stream.

    For the per-thread default stream that is the legacy one, which CUDA orders with it. torch
    cannot use it directly: its allocator would take all threads' streams for the same.
    """
    handle = sys.modules["cupy"].cuda.get_current_stream(device).ptr
    if handle in _DEFAULT_STREAMS:
        return torch.cuda.default_stream(device)
    return torch.cuda.ExternalStream(handle, device)


def _order(first: torch.cuda.Stream, then: torch.cuda.Stream) -> None:
    if first.cuda_stream != then.cuda_stream:
        then.wait_stream(first)


def upload(matrix: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Copies a host matrix, or a stack of them, to a contiguous one on the GPU.

    Pageable memory crosses at a sixth of the bus's rate, so rows go through two pinned buffers:
    the host's threads fill one while the other is in flight.
    """
    if matrix.numel() * dtype.itemsize < _FEWEST_STAGED_BYTES:
        # It crosses as it is stored, since the GPU widens and transposes far sooner than the host.
        return matrix.to(device, non_blocking=True).contiguous().to(dtype)
    if matrix.ndim > 2:
        return upload(matrix.flatten(0, -2), device, dtype).view(matrix.shape)
    result = torch.empty(matrix.shape, dtype=dtype, device=device)
    if matrix.is_pinned():
        return result.copy_(matrix)
    rows = max(1, min(_STAGING_BYTES // result[0].nbytes, (len(matrix) + 1) // 2))
    buffers = torch.empty((2, rows, matrix.shape[1]), dtype=dtype, device=CPU, pin_memory=True)
    emptied = [torch.cuda.Event(), torch.cuda.Event()]
    stream = torch.cuda.current_stream(device)
    for turn, (source, target) in enumerate(
        zip(matrix.split(rows), result.split(rows), strict=True)
    ):
        emptied[turn % 2].synchronize()
        target.copy_(buffers[turn % 2, : len(source)].copy_(source), non_blocking=True)
        emptied[turn % 2].record(stream)
    return result


def download(source: torch.Tensor, target: torch.Tensor) -> None:
    """Copies a contiguous tensor to a contiguous one on the host.

    A large one goes through a pinned buffer, so that all of the host's threads write the target.
    """
    if source.is_cpu or source.nbytes < _FEWEST_STAGED_BYTES:
        target.copy_(source)
        return
    length = _STAGING_BYTES // source.itemsize
    buffer = torch.empty(length, dtype=source.dtype, device=CPU, pin_memory=True)
    pieces = (each.view(-1).split(length) for each in (source, target))
    for piece, place in zip(*pieces, strict=True):
        place.copy_(buffer[: len(piece)].copy_(piece))
