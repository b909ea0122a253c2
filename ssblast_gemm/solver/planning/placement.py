"""Chooses the device of a solve, puts A there, and guards its memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ssblast_gemm.detect import DeviceInfo, describe_cpu, describe_gpu, gpu_count, gpu_problem
from ssblast_gemm.runtime.arrays import upload
from ssblast_gemm.solver.planning.costs import Problem
from ssblast_gemm.solver.planning.plan import gpu_is_faster
from ssblast_gemm.solver.report import warn_once
from ssblast_gemm.solver.validate import wide_dtype

_CPU = torch.device("cpu")
#: No GPU wins below this order, so CUDA is not started to find out.
_SMALLEST_FOR_GPU = 256
#: From this order, a column-major A is used as the transpose of a row-major one instead of copied.
_SMALLEST_LEFT_TRANSPOSED = 2048
#: Asking the driver for free memory would slow smaller solves; their allocation is the check.
_SMALLEST_CHECKED = 2 << 30


def describe(device: torch.device) -> DeviceInfo:
    return describe_gpu(device.index) if device.type == "cuda" else describe_cpu()


def _parse(requested: Any) -> torch.device:
    with contextlib.suppress(RuntimeError, TypeError):
        if (device := torch.device(requested)).type in ("cpu", "cuda"):
            return device
    raise ValueError(f'device must be "cpu", "cuda" or "cuda:N"; got {requested!r}')


def choose_device(
    requested: Any, home: torch.device, problem: Problem, precision: str
) -> torch.device:
    """``home`` is where A is."""
    wanted = home if requested is None else _parse(requested)
    undecided = requested is None and home == _CPU and problem.n >= _SMALLEST_FOR_GPU
    if wanted.type == "cpu" and not undecided:
        return _CPU
    count, index = gpu_count(), wanted.index
    if index is None:
        index = home.index if home.type == "cuda" else torch.cuda.current_device() if count else 0
    if count and index >= count:
        raise ValueError(f"device is {wanted}, but the last GPU is cuda:{count - 1}")
    if cause := gpu_problem(index):
        warn_once(f"the GPU cannot be used, so solving on the CPU: {cause}")
        return _CPU
    if not count and not undecided:
        raise ValueError(f"device is {wanted}, but no NVIDIA GPU was found")
    if undecided and not (
        count and gpu_is_faster(describe_gpu(index), describe_cpu(), problem, precision)
    ):
        return _CPU
    return torch.device("cuda", index)


def place(matrix: torch.Tensor, device: torch.device) -> tuple[torch.Tensor, bool]:
    """A in float64 on the device with contiguous rows, and whether that is its transpose."""
    matrix, dtype = matrix.detach(), wide_dtype(matrix)
    transposed = len(matrix) >= _SMALLEST_LEFT_TRANSPOSED and matrix.stride(0) == 1
    if transposed:
        matrix = matrix.T
    is_lazy = matrix.is_conj() or matrix.is_neg()
    if (matrix.device, matrix.dtype, matrix.stride(1), is_lazy) == (device, dtype, 1, False):
        return matrix, transposed
    with memory_for("a float64 copy of A", matrix.numel() * dtype.itemsize, device):
        if matrix.device.type == "cpu" and device.type == "cuda":
            return upload(matrix, device, dtype), transposed
        return torch.empty(matrix.shape, dtype=dtype, device=device).copy_(matrix), transposed


def _out_of_memory(purpose: str, needed: int, free: int, device: torch.device) -> MemoryError:
    return MemoryError(
        f"{purpose} needs {needed:,} bytes on {device}, and {free:,} are free; "
        'free some, or pass device="cpu"'
    )


def _free_bytes(device: torch.device, needed: int) -> int:
    free = torch.cuda.mem_get_info(device)[0]
    if free >= needed:
        return free
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


@contextlib.contextmanager
def memory_for(purpose: str, needed: int, device: torch.device) -> Iterator[None]:
    """Raises MemoryError before the block if the GPU lacks room, or in it if torch finds none."""
    is_checked = device.type == "cuda" and needed >= _SMALLEST_CHECKED
    if is_checked and (free := _free_bytes(device, needed)) < needed:
        raise _out_of_memory(purpose, needed, free, device)
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise _out_of_memory(purpose, needed, _free_bytes(device, needed), device) from error
