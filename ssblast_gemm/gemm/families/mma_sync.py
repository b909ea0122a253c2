"""Describes the kernels of Turing, Ampere, Ada and RTX 50: kernels/mma_sync_gemm.cuh."""

from __future__ import annotations

from collections.abc import Iterable

from ssblast_gemm.gemm.descriptors.instantiate import Constants
from ssblast_gemm.gemm.descriptors.operands import (
    DIGIT_TYPES,
    FP8_TYPES,
    WEIGHT_TYPES,
    operand_bits,
    stage_planes,
    values_per_microscale,
)
from ssblast_gemm.gemm.descriptors.records import KernelDesc, Types
from ssblast_gemm.gemm.families.base import Family, Rates, is_promoted, products, stage_bytes
from ssblast_gemm.gemm.formats.table import BLOCK_SCALED

_MAX_SPLITS = 32

#: Rows, columns, stages, and warps down and across.
_Tile = tuple[int, int, int, int, int]
_WIDE_TILES = ((128, 256, 3, 2, 4), (128, 128, 3, 2, 2))
_PROMOTED_TILES = ((128, 128, 3, 2, 4),)
_SMALL_TILES = ((64, 64, 4, 2, 2), (64, 16, 4, 4, 1))
_TURING_TILES = ((128, 128, 2, 2, 4), (64, 64, 2, 2, 2), (64, 16, 2, 4, 1))
# With quantised weights: rows, and the stages from Ampere on. Eight warps take 16 columns each.
_WEIGHT_TILES = ((64, 3), (32, 3), (16, 4))
#: The cycles that it takes to decode one stage of quantised weights.
_DECODE_CYCLES = 700
#: The values of K in a stage with block scales. A row of fp4 is then 64 bytes, so more stages fit.
_MICROSCALED_K = 128
# The tiles with block scales, by the bits of a value. A wider one spills registers.
_MICROSCALED_TILES = {
    8: (*_PROMOTED_TILES, *_SMALL_TILES),
    4: ((128, 128, 5, 2, 4), (64, 64, 5, 2, 2), (64, 32, 5, 4, 1)),
}


class MmaSync(Family):
    """The mma.sync kernels of one generation, which keep to its instructions on any later GPU."""

    function = "mma_sync_gemm"
    rates = Rates(
        clock_hz=1.5e9,
        memory_bytes=8.0,
        load_bytes=24.0,
        store_bytes=16.0,
        start_cycles=5000.0,
        split_cycles=6000.0,
    )
    #: The multiply-adds of an SM in a cycle, times the bytes of a value.
    multiplied_bytes = 2048

    def __init__(self, name: str, generation: int, shared_limit: int) -> None:
        self.name = name
        self.prefix = f"mma_sm{generation}"
        self.generation = generation
        self.shared_limit = shared_limit
        if generation < 80:
            self.dtypes = frozenset(
                name for name in self.dtypes if name[:4] not in ("bf16", "tf32")
            )

    def runs_on(self, capability: int) -> bool:
        return capability >= self.generation

    def kernels(self, types: Types) -> tuple[KernelDesc, ...]:
        if types.dtype in WEIGHT_TYPES:
            turing = self.generation < 80
            return tuple(
                KernelDesc(
                    self.name, rows, 128, 256, 2 if turing else stages, 1, 8, max_splits=_MAX_SPLITS
                )
                for rows, stages in _WEIGHT_TILES
            )
        is_digits = types.dtype in DIGIT_TYPES
        # Both keep a second register for each sum.
        large = _PROMOTED_TILES if is_promoted(types.dtype) or is_digits else _WIDE_TILES
        tiles = _TURING_TILES if self.generation < 80 else (*large, *_SMALL_TILES)
        row_bytes = 128 // stage_planes(types.dtype)
        splits = 1 if is_digits else _MAX_SPLITS
        kernels = self._tiled(tiles, row_bytes, splits)
        return tuple(kernel for kernel in kernels if kernel.tile_n >= 64 or not is_digits)

    def _tiled(self, tiles: Iterable[_Tile], row_bytes: int, splits: int) -> tuple[KernelDesc, ...]:
        return tuple(
            KernelDesc(
                self.name, tile_m, tile_n, row_bytes, stages, down, across, max_splits=splits
            )
            for tile_m, tile_n, stages, down, across in tiles
        )

    def is_core(self, kernel: KernelDesc, dtype: str) -> bool:
        return kernel.tile_n >= 64

    def threads(self, kernel: KernelDesc) -> int:
        return 32 * kernel.warps_m * kernel.warps_n

    def shared_bytes(self, kernel: KernelDesc, types: Types) -> int:
        return kernel.stages * stage_bytes(kernel, types.dtype)

    def step_cycles(self, kernel: KernelDesc, types: Types) -> float:
        row_bytes = kernel.row_bytes * products(types.dtype)
        multiply = kernel.tile_m * kernel.tile_n * row_bytes / self.multiplied_bytes
        fragment_rows = kernel.tile_m * kernel.warps_n + kernel.tile_n * kernel.warps_m
        if types.dtype in WEIGHT_TYPES:
            return multiply + _DECODE_CYCLES
        return max(multiply, fragment_rows * row_bytes / 96) + 100

    def constants(self, kernel: KernelDesc) -> Constants:
        return {
            "kWarpsM": kernel.warps_m,
            "kWarpsN": kernel.warps_n,
            "kStages": kernel.stages,
            "kGeneration": self.generation,
        }


class BlockScaledMmaSync(MmaSync):
    """The mma.sync kernels that use the block-scaled instructions of sm_120 and sm_121.

    They have run only on a software model. Every type that gains nothing from those instructions
    goes to Ada's kernels, and so needs no first-use check.
    """

    dtypes = FP8_TYPES.union(BLOCK_SCALED)
    multiplied_bytes = 1024
    fallback = "ada"
    needs_first_use_check = True

    def runs_on(self, capability: int) -> bool:
        # Unlike the older instructions, these are not promised on later generations.
        return capability // 10 == self.generation // 10

    def kernels(self, types: Types) -> tuple[KernelDesc, ...]:
        if types.dtype not in BLOCK_SCALED:
            return super().kernels(types)
        bits = operand_bits(types.dtype)
        return self._tiled(_MICROSCALED_TILES[bits], _MICROSCALED_K * bits // 8, _MAX_SPLITS)

    def shared_bytes(self, kernel: KernelDesc, types: Types) -> int:
        block = values_per_microscale(types.dtype)
        scales = (kernel.tile_m + kernel.tile_n) * _MICROSCALED_K // block if block else 0
        return super().shared_bytes(kernel, types) + kernel.stages * scales
