"""Chooses the device of a solve, and puts A there."""

from __future__ import annotations

import torch

from ssblast_gemm.detect import DeviceInfo, describe_cpu, describe_gpu, gpu_count, gpu_problem
from ssblast_gemm.runtime.arrays import upload
from ssblast_gemm.solver.planning.costs import Problem
from ssblast_gemm.solver.planning.memory import MemoryGuard
from ssblast_gemm.solver.planning.plan import gpu_is_faster
from ssblast_gemm.solver.planning.precisions import Precision
from ssblast_gemm.solver.report import warn_once
from ssblast_gemm.solver.validate import wide_dtype

_CPU = torch.device("cpu")
#: No GPU wins below this order, so CUDA is not started to find out.
_SMALLEST_FOR_GPU = 256
#: From this order, a column-major A is used as the transpose of a row-major one instead of copied.
_SMALLEST_LEFT_TRANSPOSED = 2048


def describe(device: torch.device) -> DeviceInfo:
    return describe_gpu(device.index) if device.type == "cuda" else describe_cpu()


def choose_device(
    requested: torch.device | None,
    home: torch.device,
    problem: Problem,
    precision: Precision | None,
) -> torch.device:
    """Returns the device to solve on. ``home`` is where A is."""
    wanted = requested or home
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
    """Returns A in float64 on the device, with contiguous rows, and whether it is transposed."""
    matrix, dtype = matrix.detach(), wide_dtype(matrix)
    transposed = len(matrix) >= _SMALLEST_LEFT_TRANSPOSED and matrix.stride(0) == 1
    if transposed:
        matrix = matrix.T
    is_lazy = matrix.is_conj() or matrix.is_neg()
    if (matrix.device, matrix.dtype, matrix.stride(1), is_lazy) == (device, dtype, 1, False):
        return matrix, transposed
    with MemoryGuard("a float64 copy of A", matrix.numel() * dtype.itemsize, device):
        if matrix.device.type == "cpu" and device.type == "cuda":
            return upload(matrix, device, dtype), transposed
        return torch.empty(matrix.shape, dtype=dtype, device=device).copy_(matrix), transposed
