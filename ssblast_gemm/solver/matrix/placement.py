"""Chooses the device of a solve, and puts A there."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ssblast_gemm.detect import DeviceInfo, describe_cpu, describe_gpu, gpu_count, gpu_problem
from ssblast_gemm.runtime.arrays import CPU, upload, wide_dtype
from ssblast_gemm.runtime.memory import MemoryGuard, free_bytes
from ssblast_gemm.runtime.ranks import Ranks
from ssblast_gemm.runtime.warning import warn_once
from ssblast_gemm.solver.planning.costs import SMALLEST_LEFT_ON_HOST, Problem, scratch_bytes
from ssblast_gemm.solver.planning.plan import gpu_is_faster
from ssblast_gemm.solver.planning.precisions import Precision

_WIDE_TYPES = (torch.float64, torch.complex128)
#: No GPU wins below this order, so CUDA is not started to find out.
_SMALLEST_FOR_GPU = 256


class Spread(NamedTuple):
    """How one matrix lies on the ranks."""

    ranks: Ranks
    #: Each rank's rows of A.
    rows: tuple[range, ...]
    #: The device that all ranks plan for, as their plans must be the same.
    info: DeviceInfo


class Route(NamedTuple):
    """Where and how a solve runs. Whatever is None is left to the solver.

    Tests pass one as ``device``, to send a system down a route of their choice.
    """

    device: torch.device | None = None
    #: Whether members start on the small route, where one launch does everything in float64.
    is_small: bool | None = None
    #: The device to plan and launch kernels for, in place of the one that is detected.
    info: DeviceInfo | None = None
    stays_on_host: bool | None = None
    #: Set if the matrix that is passed is only this rank's rows.
    spread: Spread | None = None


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
    undecided = requested is None and home == CPU and problem.n >= _SMALLEST_FOR_GPU
    if wanted.type == "cpu" and not undecided:
        return CPU
    count, index = gpu_count(), wanted.index
    if index is None:
        index = home.index if home.type == "cuda" else torch.cuda.current_device() if count else 0
    if count and index >= count:
        raise ValueError(f"device is {wanted}, but the last GPU is cuda:{count - 1}")
    if cause := gpu_problem(index):
        warn_once(f"the GPU cannot be used, so solving on the CPU: {cause}")
        return CPU
    if not count and not undecided:
        raise ValueError(f"device is {wanted}, but no NVIDIA GPU was found")
    if undecided and not (
        count and gpu_is_faster(describe_gpu(index), describe_cpu(), problem, precision)
    ):
        return CPU
    return torch.device("cuda", index)


def factors_fit(shape: Sequence[int], dtype: torch.dtype, device: torch.device, more: int) -> bool:
    """Tells whether the device has room for factors of this shape and type, and ``more`` bytes."""
    needed = math.prod(shape) * dtype.itemsize + scratch_bytes(shape[1], dtype.is_complex) + more
    return free_bytes(device, needed) >= needed


def leaves_no_room(
    matrix: torch.Tensor, device: torch.device, problem: Problem, precision: Precision | None
) -> bool:
    """Tells whether a copy of a host matrix would crowd its factors off the GPU."""
    wide = wide_dtype(matrix)
    copy = matrix.numel() * wide.itemsize
    if matrix.device == device or matrix.is_cuda or copy < SMALLEST_LEFT_ON_HOST:
        return False
    # As much of A as fits is kept on the GPU anyway, so a single solve loses nothing by leaving
    # room to move on to float64. Later solves would each read all of A, to see that it is the same.
    may_be_wide = not problem.is_lasting or (precision is not None and precision.is_wide)
    narrow = torch.complex64 if wide.is_complex else torch.float32
    return not factors_fit(matrix.shape, wide if may_be_wide else narrow, device, copy)


def is_plain(matrices: torch.Tensor, device: torch.device) -> bool:
    """Tells whether matrices are on the device and in float64, with no lazy conjugate or sign."""
    is_lazy = matrices.is_conj() or matrices.is_neg()
    return matrices.dtype in _WIDE_TYPES and matrices.device == device and not is_lazy


def wide_copy(matrices: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies A, or a stack, to a contiguous float64 or complex128 array on the device."""
    dtype = wide_dtype(matrices)
    with MemoryGuard("a float64 copy of A", matrices.numel() * dtype.itemsize, device):
        if matrices.is_cpu and device.type == "cuda":
            return upload(matrices, device, dtype)
        return torch.empty(matrices.shape, dtype=dtype, device=device).copy_(matrices)
