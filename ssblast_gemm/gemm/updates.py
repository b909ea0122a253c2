"""Gives the solver all that it needs of gemm: kernels for its updates, and their rounding."""

from __future__ import annotations

import dataclasses

from torch import Tensor

from ssblast_gemm.gemm.backend.first_use import checked_target
from ssblast_gemm.gemm.backend.windows import PreparedWindow, WindowedGemm
from ssblast_gemm.gemm.descriptors.operands import Arguments, Operand, Output, Scale
from ssblast_gemm.gemm.descriptors.records import GemmDesc, Types
from ssblast_gemm.gemm.families import FAMILIES
from ssblast_gemm.gemm.formats.digits import multiply_digits
from ssblast_gemm.gemm.formats.encoding import dequantize_blocks, quantize_blocks
from ssblast_gemm.gemm.formats.table import BLOCK_SCALED
from ssblast_gemm.gemm.selection.catalog import sources_for, sum_type
from ssblast_gemm.gemm.selection.targets import forced_family
from ssblast_gemm.runtime import KernelSource

__all__ = [
    "Operand",
    "Output",
    "PreparedWindow",
    "Scale",
    "UpdateKernels",
    "WindowedGemm",
    "forced_family",
    "multiply_digits",
    "rounded_to",
    "runs_on_tensor_cores",
]


def runs_on_tensor_cores(device: int, dtype: str) -> bool:
    """Tells whether this GPU multiplies the type as it is stored. It may run a first-use check."""
    return dtype in checked_target(device, Types(dtype, sum_type(dtype))).tensor_core_types


def rounded_to(values: Tensor, name: str, block: int) -> Tensor:
    """Rounds float32 rows to a block-scaled format, with a scale for each `block` values."""
    fmt = dataclasses.replace(BLOCK_SCALED[name], block=block)
    return dequantize_blocks(*quantize_blocks(values, fmt), fmt, values.dtype)


class UpdateKernels:
    """The kernels of one GPU that add products of one operand type to a matrix."""

    def __init__(self, device: int, dtype: str, out: str, scales_along_k: bool) -> None:
        self._device, self._types = device, Types(dtype, out, scales_along_k)
        self._target = checked_target(device, self._types)
        family = FAMILIES[self._target.family]
        #: Equal for two objects whose launches are the same.
        self.identity = device, dtype, self._target
        #: The most bytes that one block may ask for.
        self.shared_memory = self._target.shared_memory
        #: Whether the GPU has clusters, and can start an update during the kernel before it.
        self.can_overlap = family.uses_clusters
        #: Whether getting another type's kernels ready would cost seconds of checks.
        self.is_slow_to_ready = family.needs_first_use_check

    def sources(self) -> list[KernelSource]:
        """Lists every kernel that ``on_windows`` may launch."""
        return sources_for(self._target, self._types, core=True)

    def on_windows(
        self, shape: tuple[int, int, int], a: Operand, b: Operand, c: Output, alpha: float
    ) -> WindowedGemm:
        """Sets up C += alpha * A @ B.T on windows of matrices whose whole M, N and K are given.

        For "s8x3" to "s8x6", C is float64. A row of an operand holds that many planes of K digits,
        one after the other, and ``low`` is the second. It has one scale; the scales and alpha are
        powers of two in float32's normal range. ``multiply_digits`` gives the unscaled product.
        Where the kernels are mma.sync's or SIMT's, "s8x3" also takes a float32 C. It then has a
        scale of any value for each 128 of K.
        """
        arguments = Arguments(a, b, c, alpha, 1.0)
        desc = GemmDesc.of(self._types.dtype, shape, arguments)
        return WindowedGemm(self._device, self._target, desc, arguments)
