"""Describes Hopper's kernels: kernels/wgmma_gemm.cuh."""

from __future__ import annotations

from typing import NamedTuple

from ssblast_gemm.gemm.descriptors.instantiate import Constants
from ssblast_gemm.gemm.descriptors.operands import (
    DIGIT_TYPES,
    FP8_TYPES,
    WEIGHT_TYPES,
    Arguments,
    operand_bits,
    sides_of,
)
from ssblast_gemm.gemm.descriptors.params import A_MAP, B_MAP, C_MAP
from ssblast_gemm.gemm.descriptors.records import GemmDesc, KernelDesc, Types
from ssblast_gemm.gemm.descriptors.tensor_map import BYTES, TensorMapDesc
from ssblast_gemm.gemm.families.base import (
    Family,
    Rates,
    is_promoted,
    products,
    promotes_weights,
    stage_bytes,
)
from ssblast_gemm.gemm.families.tma import microscale_map, operand_map, output_map
from ssblast_gemm.runtime.integers import ceil_div, round_up

_BOX_ROWS, _BOX_ROW_BYTES = 16, 128
_MAX_STAGES = 12
_MAX_CLUSTER = 8


class _Tiling(NamedTuple):
    rows: int
    columns: int
    #: Those that multiply.
    warpgroups: int
    boxes: int = 0
    deferred: int = 0


_SMALL_TILINGS = (
    _Tiling(128, 128, 2, boxes=4),
    _Tiling(128, 96, 2, boxes=3),
    _Tiling(128, 64, 2, boxes=2),
    _Tiling(64, 128, 1, boxes=4),
    _Tiling(64, 64, 1, boxes=2),
    _Tiling(128, 32, 2),
    _Tiling(128, 16, 2),
    _Tiling(64, 32, 1),
    _Tiling(64, 16, 1),
)
_PLAIN_TILINGS = (
    _Tiling(128, 256, 2, boxes=2, deferred=2),
    _Tiling(256, 128, 2, boxes=2, deferred=2),
    _Tiling(128, 224, 2, boxes=3, deferred=4),
    _Tiling(128, 192, 2, boxes=3, deferred=2),
    _Tiling(128, 160, 2, boxes=2, deferred=3),
    *_SMALL_TILINGS,
)
_FP8_TILINGS = (
    _Tiling(256, 128, 2, boxes=1),
    _Tiling(192, 128, 3, boxes=2),
    _Tiling(128, 192, 2, boxes=3),
    _Tiling(128, 160, 2, boxes=2, deferred=2),
    *_SMALL_TILINGS,
)
_F16X2_TILINGS = (
    _Tiling(128, 128, 2, boxes=2, deferred=1),
    _Tiling(64, 128, 1, boxes=4),
    _Tiling(64, 64, 1, boxes=2),
)
# Each sum takes two registers, which caps the tile. TMA cannot add float64, so there are no boxes.
_DIGIT_TILINGS = (
    _Tiling(128, 192, 2, deferred=6),
    _Tiling(128, 128, 2, deferred=3),
    _Tiling(64, 64, 1, deferred=2),
)
# Quantised weights are the instruction's 64 rows, so it is the tile's height that can vary.
_WEIGHT_TILINGS = tuple(_Tiling(rows, 128, 2) for rows in (256, 192, 128, 64, 32, 16))
#: What decoding one stage of them adds to its products.
_DECODE_CYCLES = 600


def _tilings(types: Types) -> tuple[_Tiling, ...]:
    dtype = types.dtype
    if dtype in WEIGHT_TYPES:
        # Promotion takes twice the registers, and 256 rows leave e4m3 only two stages.
        return _WEIGHT_TILINGS[2 if promotes_weights(types) else dtype.endswith("e4m3") :]
    if dtype in DIGIT_TYPES:
        return _DIGIT_TILINGS
    if dtype == "f16x2":
        return _F16X2_TILINGS
    return _FP8_TILINGS if dtype in FP8_TYPES else _PLAIN_TILINGS


class Wgmma(Family):
    """The persistent kernels that load by TMA and multiply with wgmma."""

    name = "hopper"
    prefix = "wgmma"
    function = "wgmma_gemm"
    shared_limit = 227 * 1024
    # Fitted to timings on an H100.
    rates = Rates(
        clock_hz=1.7e9,
        memory_bytes=15.0,
        load_bytes=47.0,
        store_bytes=24.0,
        start_cycles=4000.0,
        split_cycles=4500.0,
        cluster_cycles=2500.0,
    )
    uses_clusters = True
    reads_transposed = True

    def runs_on(self, capability: int) -> bool:
        return capability == 90

    def kernels(self, types: Types) -> tuple[KernelDesc, ...]:
        kernels, has_weights = [], types.dtype in WEIGHT_TYPES
        for tile_m, tile_n, warpgroups, boxes, deferred in _tilings(types):
            direct = KernelDesc(
                self.name, tile_m, tile_n, 256 if has_weights else 128, 0, 4 * warpgroups
            )
            best = direct._replace(boxes=boxes, deferred=deferred)
            # Boxes cannot write every C.
            for shallow in (best, direct) if boxes else (best,):
                kernel = self._with_most_stages(shallow, types)
                splittable = tile_m * tile_n <= 128 * 128 and types.dtype not in DIGIT_TYPES
                kernels.append(kernel._replace(max_splits=_MAX_CLUSTER if splittable else 1))
                if tile_n >= 64 and not has_weights:
                    kernels.append(kernel._replace(cluster_m=2))
                if min(tile_m, tile_n) >= 64:
                    kernels.append(kernel._replace(cluster_n=2))
        return tuple(kernels)

    def _with_most_stages(self, kernel: KernelDesc, types: Types) -> KernelDesc:
        deepest_first = (kernel._replace(stages=stages) for stages in range(_MAX_STAGES, 1, -1))
        return next(
            deep for deep in deepest_first if self.shared_bytes(deep, types) <= self.shared_limit
        )

    def is_core(self, kernel: KernelDesc, dtype: str) -> bool:
        if dtype in DIGIT_TYPES:
            return True
        third = (64, 128) if dtype == "f16x2" else (192, 128) if dtype in FP8_TYPES else (128, 256)
        return kernel.boxes > 0 and (kernel.tile_m, kernel.tile_n) in ((64, 64), (128, 128), third)

    def threads(self, kernel: KernelDesc) -> int:
        return 32 * kernel.warps_m + 128

    def shared_bytes(self, kernel: KernelDesc, types: Types) -> int:
        rows = kernel.tile_m + kernel.tile_n
        operands = kernel.stages * stage_bytes(kernel, types.dtype)
        boxes = kernel.warps_m * kernel.boxes * _BOX_ROWS * _BOX_ROW_BYTES or 16
        holds_scales = types.scales_along_k and types.dtype not in WEIGHT_TYPES
        scales = 4 * rows * (kernel.stages if holds_scales else 1)
        barriers = 16 * kernel.stages
        return round_up(operands + boxes + scales + barriers + 4, 1024)

    def step_cycles(self, kernel: KernelDesc, types: Types) -> float:
        if types.dtype in WEIGHT_TYPES:
            return 8 * kernel.tile_m + _DECODE_CYCLES
        slab_bytes = kernel.tile_m // 64 * kernel.row_bytes * products(types.dtype)
        # Every slab reads all of B from shared memory, so thin tiles are bound by that.
        multiply = slab_bytes * max(kernel.tile_n / 64, (64 + kernel.tile_n) / 128)
        if is_promoted(types.dtype):
            # The more warpgroups take turns, the better they hide each other's promotion.
            exposed = {4: 0.5, 8: 0.3, 12: 0.08}[kernel.warps_m]
            multiply += (
                kernel.tile_m * kernel.tile_n / 128 * exposed * (3 if types.scales_along_k else 1)
            )
        return multiply + 140

    def store_exposure(self, kernel: KernelDesc, types: Types) -> float:
        # Only 128 columns of a float64 C are prefetched, and a wider tile waits for the others.
        if types.dtype in DIGIT_TYPES and kernel.tile_n > 128:
            return 1.4
        return super().store_exposure(kernel, types)

    def constants(self, kernel: KernelDesc) -> Constants:
        return {
            "kRowBytes": kernel.row_bytes,
            "kStages": kernel.stages,
            "kConsumers": kernel.warps_m // 4,
            "kBoxes": kernel.boxes,
            "kDeferred": kernel.deferred,
        }

    def tensor_maps(
        self, kernel: KernelDesc, desc: GemmDesc, arguments: Arguments
    ) -> dict[int, TensorMapDesc]:
        a, b = arguments.a, arguments.b
        maps = {
            A_MAP: operand_map(desc, a, desc.m, kernel.tile_m, kernel.cluster_n),
            B_MAP: operand_map(desc, b, desc.n, kernel.tile_n, kernel.cluster_m),
        }
        if desc.dtype == "f16x2":
            for index, operand in ((A_MAP, a), (B_MAP, b)):
                maps[index + 1] = maps[index]._replace(address=operand.low)
        if desc.dtype in WEIGHT_TYPES:
            bits, tile_k = operand_bits(sides_of(desc.dtype)[1]), self.tile_k(kernel, desc.dtype)
            maps[B_MAP] = maps[B_MAP]._replace(
                data_type=BYTES,
                sizes=(ceil_div(desc.k * bits, 8), desc.n),
                box=(tile_k * bits // 8, kernel.tile_n),
                swizzle_bytes=tile_k * bits // 8,
            )
            if b.microscales:
                maps[B_MAP + 1] = microscale_map(desc, b, desc.n, kernel.tile_n, tile_k)
        # The digit kernels prefetch C through its map.
        if kernel.boxes or desc.dtype in DIGIT_TYPES:
            maps[C_MAP] = output_map(desc, arguments.c, _BOX_ROWS, kernel.tile_n)
        return maps
