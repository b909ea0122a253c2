"""Describes the kernels that need no tensor cores: kernels/simt_gemm.cuh."""

from __future__ import annotations

from ssblast_gemm.gemm.descriptors.instantiate import Constants
from ssblast_gemm.gemm.descriptors.operands import DIGIT_TYPES, operand_bits
from ssblast_gemm.gemm.descriptors.records import KernelDesc, Types
from ssblast_gemm.gemm.families.base import Family, Rates

_TILE_K = 16
_MAX_SPLITS = 32


class Simt(Family):
    """The last resort for a type, and the kernels for K = 0."""

    name = "simt"
    prefix = "simt"
    function = "simt_gemm"
    shared_limit = 48 * 1024
    rates = Rates(
        clock_hz=1.5e9,
        memory_bytes=8.0,
        load_bytes=16.0,
        store_bytes=16.0,
        start_cycles=5000.0,
        split_cycles=6000.0,
    )
    uses_tensor_cores = False

    def runs_on(self, capability: int) -> bool:
        return True

    def kernels(self, types: Types) -> tuple[KernelDesc, ...]:
        row_bytes = _TILE_K * operand_bits(types.dtype) // 8
        if types.dtype in DIGIT_TYPES:
            return (KernelDesc(self.name, 64, 64, row_bytes, 1, 8),)
        return tuple(
            KernelDesc(self.name, side, side, row_bytes, 1, 8, max_splits=_MAX_SPLITS)
            for side in (128, 64)
        )

    def is_core(self, kernel: KernelDesc, dtype: str) -> bool:
        return True

    def threads(self, kernel: KernelDesc) -> int:
        return 256

    def shared_bytes(self, kernel: KernelDesc, types: Types) -> int:
        return _TILE_K * (kernel.tile_m + kernel.tile_n + 8) * 4

    def step_cycles(self, kernel: KernelDesc, types: Types) -> float:
        return _TILE_K * (kernel.tile_m * kernel.tile_n / 64 + kernel.tile_m + kernel.tile_n)

    def constants(self, kernel: KernelDesc) -> Constants:
        return {}
