"""Decides whether one call is taken, and moves its arrays to the GPU and back."""

from __future__ import annotations

import functools
import math
from typing import Any, Literal

import numpy as np
import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from ssblast_gemm.accel import log
from ssblast_gemm.accel.gain import Size, Work, gains, their_seconds
from ssblast_gemm.accel.log import Left
from ssblast_gemm.detect import describe_cpu, describe_gpu, gpu_count, gpu_problem
from ssblast_gemm.linalg.operands import unviewed
from ssblast_gemm.runtime.arrays import as_tensor, download, upload
from ssblast_gemm.runtime.tracking import is_tracked, is_transforming
from ssblast_gemm.runtime.warning import warn_once

#: The classes that override nothing, and their types that LAPACK has.
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_TORCH_TYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)
_NUMPY_TYPES = tuple(map(np.dtype, "fdFD"))
#: No call gains on a smaller array.
FEWEST_ENTRIES = 512**2
#: Starting CUDA takes about this long, so it waits until the originals would have used as much.
_START_SECONDS = 0.2
_seconds_left_cold = 0.0


@functools.cache
def has_gpu() -> bool:
    """Tells whether there is a GPU without starting CUDA, which a forked worker could not use."""
    return torch.version.cuda is not None and torch.cuda.device_count() > 0


def no_gpu_words() -> str:
    return log.TAKES_NOTHING.format(gpu_problem() or "no NVIDIA GPU was found")


def screen_array(array: Any) -> str | None:
    """Returns a reason to leave a call, if a glance at its largest argument shows one."""
    if type(array) is np.ndarray:
        return log.SMALL if array.size < FEWEST_ENTRIES else None
    if type(array) not in _PLAIN_TENSORS:
        return log.NOT_PLAIN
    if torch._C._is_tracing():  # which would record a look at the size
        return log.TRACED
    return log.SMALL if array.numel() < FEWEST_ENTRIES else None


def _is_plain_tensor(tensor: Any) -> bool:
    is_dense = type(tensor) in _PLAIN_TENSORS and tensor.layout is torch.strided
    return is_dense and not tensor.is_nested and (tensor.is_cpu or tensor.is_cuda)


def _is_watched() -> bool:
    """Tells whether something would see, or record, our operations in place of the original's."""
    return (
        is_transforming()
        or torch.jit.is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
        # A checkpoint must save the same tensors when it runs again, which may be after the block.
        or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        or any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack())
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


class Call:
    """One call of a function of NumPy, SciPy or torch. Each method may raise ``Left``."""

    def __init__(self, always: bool, package: str) -> None:
        if _is_watched():
            raise Left(log.TRACED)
        self._always, self._is_scipy = always, package == "scipy"
        self._is_torch = package not in ("numpy", "scipy")
        self._home = self._device = torch.device("cpu")

    def check_tensors(self, first: Any, *others: Any) -> None:
        """Leaves the call unless the tensors are plain and alike."""
        if not (_is_plain_tensor(first) and first.dtype in _TORCH_TYPES) or not all(
            _is_plain_tensor(each) and (each.dtype, each.device) == (first.dtype, first.device)
            for each in others
        ):
            raise Left(log.NOT_PLAIN)
        self._home = self._device = first.device

    def admit(self, work: Work, a: Any, *b: Any, is_tall: bool = False) -> None:
        """Leaves the call unless its matrix, and b if it has one, can be served with a gain."""
        if self._is_torch:
            self.check_tensors(a, *b)
        elif any(
            type(each) is not np.ndarray or each.dtype not in _NUMPY_TYPES for each in (a, *b)
        ):
            raise Left(log.NOT_PLAIN)
        if a.ndim < 2 or any(0 in each.shape or not each.ndim for each in (a, *b)):
            raise Left(log.ARGUMENTS)
        if self._is_scipy and any(each.ndim > 2 for each in (a, *b)):  # which varies by version
            raise Left(log.ARGUMENTS)
        *leading, rows, n = a.shape
        # SciPy divides by a matrix of one entry, with rules of its own.
        if n == 1 or (rows <= n if is_tall else rows != n):
            raise Left(log.ARGUMENTS)
        members, is_complex = math.prod(leading), "complex" in str(a.dtype)
        columns = max(1, math.prod(b[0].shape) // (members * rows)) if b else 0
        size = Size(rows, n, columns, members, is_complex, a.itemsize == 4 * (1 + is_complex))
        self.weigh(work, size)

    def weigh(self, work: Work, size: Size) -> None:
        """Chooses the GPU, or leaves the call if that would not pay."""
        global _seconds_left_cold
        if has_gpu() and not (self._always or torch.cuda.is_initialized()):
            _seconds_left_cold += their_seconds(describe_cpu(), work, size)
            if _seconds_left_cold < _START_SECONDS:
                raise Left(log.COLD)
        home = self._home
        index = home.index if home.type == "cuda" else gpu_count() and torch.cuda.current_device()
        if gpu_count() and not gpu_problem(index):
            self._device, gpu = torch.device("cuda", index), describe_gpu(index)
            theirs = gpu if home == self._device else describe_cpu()
            if not (self._always or gains(theirs, gpu, work, size)):
                raise Left(log.NO_GAIN)
        elif not self._always:
            warn_once(no_gpu_words())
            raise Left(log.NO_GPU)

    def take(self, work: Work, a: Any, *b: Any) -> torch.Tensor:
        """Admits the call, and returns its matrix on the GPU."""
        self.admit(work, a, *b)
        return self.moved(a)

    def moved(self, array: Any) -> torch.Tensor:
        """Returns an admitted call's array as a tensor on the GPU."""
        tensor, device = as_tensor(array), self._device
        if tensor.device == device or tensor.ndim < 2 or is_tracked(tensor):
            return tensor.to(device)
        if tensor.mT.is_contiguous():  # it crosses as it is stored
            return upload(tensor.mT, device, tensor.dtype).mT
        return upload(tensor, device, tensor.dtype)

    def give(self, result: torch.Tensor, order: Literal["C", "F"] = "C", into: Any = None) -> Any:
        """Returns a result of the caller's kind, in that order or in what ``overwritten`` gave."""
        dtype = _NUMPY_TYPES[_TORCH_TYPES.index(result.dtype)]
        is_in_place = into is not None and into.dtype == dtype
        if is_in_place:
            order = "F" if into.flags.f_contiguous else "C"
        # The GPU transposes far sooner than the host.
        is_transposed = order == "F" and result.ndim > 1
        stored = (result.mT if is_transposed else result).contiguous()
        if self._is_torch:
            stored = stored.to(self._home)
            return unviewed(stored.mT if is_transposed else stored)
        array = into if is_in_place else np.empty(result.shape, dtype, order)
        download(stored, torch.from_numpy(array.T if is_transposed else array))
        return array if array.ndim else array[()]


def overwritten(array: Any, may_overwrite: Any, by_rows_too: bool = False) -> Any:
    """Returns the array if SciPy would leave a result in it, and otherwise None."""
    if not (may_overwrite and (array.flags.f_contiguous or (by_rows_too and array.flags.forc))):
        return None
    if not array.flags.behaved:
        raise Left(log.IN_PLACE)
    return array
