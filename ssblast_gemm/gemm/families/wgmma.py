"""Describes Hopper's kernels: kernels/wgmma_gemm.cuh."""

from __future__ import annotations

from typing import NamedTuple

from ssblast_gemm.gemm.descriptors.instantiate import Constants
from ssblast_gemm.gemm.descriptors.operands import (
    DIGIT_TYPES,
    FP8_TYPES,
    OPERAND_BYTES,
    OUTPUT_BYTES,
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
_PAIR_TABLE_BYTES = 256 * 128


class _Tiling(NamedTuple):
    rows: int
    columns: int
    #: Those that multiply.
    warpgroups: int
    boxes: int = 0
    deferred: int = 0
    ping_pong: bool = False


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
    _Tiling(128, 256, 2, boxes=2, deferred=5),
    _Tiling(256, 128, 2, boxes=2, deferred=5),
    _Tiling(128, 224, 2, boxes=3, deferred=4),
    _Tiling(128, 192, 2, boxes=3, deferred=4),
    _Tiling(128, 160, 2, boxes=2, deferred=3),
    *_SMALL_TILINGS,
)
# One warpgroup holds all of a tile's sums. The first two leave no registers for a bias.
_PING_PONG_TILINGS = (
    _Tiling(128, 192, 2, boxes=3, ping_pong=True),
    _Tiling(128, 176, 2, boxes=2, ping_pong=True),
    _Tiling(128, 160, 2, boxes=2, ping_pong=True),
    _Tiling(128, 128, 2, boxes=2, ping_pong=True),
)
_FP8_TILINGS = (
    _Tiling(256, 128, 2, boxes=1),
    _Tiling(192, 128, 3, boxes=2),
    _Tiling(128, 192, 2, boxes=3),
    _Tiling(128, 160, 2, boxes=2, deferred=2),
    *_SMALL_TILINGS,
)
_F16X2_TILINGS = (
    _Tiling(128, 128, 2, boxes=2, deferred=2),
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
# Decoding 4-bit weights bounds the two shortest, which then have twice the warps.
_SHORT_FP4_TILINGS = tuple(_Tiling(rows, 128, 4, ping_pong=True) for rows in (32, 16))
#: What decoding one stage of them adds to its products.
_DECODE_CYCLES = 600


def _tilings(types: Types) -> tuple[_Tiling, ...]:
    dtype = types.dtype
    if dtype in WEIGHT_TYPES:
        # Promotion takes twice the registers, and 256 rows leave e4m3 only two stages.
        tilings = _WEIGHT_TILINGS[2 if promotes_weights(types) else dtype.endswith("e4m3") :]
        return tilings if dtype.endswith("e4m3") else tilings[:-2] + _SHORT_FP4_TILINGS
    if dtype in DIGIT_TYPES:
        return _DIGIT_TILINGS
    if dtype == "f16x2":
        return _F16X2_TILINGS
    if dtype in FP8_TYPES:
        return _FP8_TILINGS
    ping_pong: tuple[_Tiling, ...] = _PING_PONG_TILINGS
    if types.features.stacking == "groups":
        # The tile at a group's end costs less where each warpgroup has only some of its rows.
        ping_pong = ()
    elif not (types.features.bias or types.features.activation):
        return ping_pong + _PLAIN_TILINGS
    # Groups, a bias and an activation take registers of their own.
    return ping_pong[2:] + tuple(x._replace(deferred=min(x.deferred, 4)) for x in _PLAIN_TILINGS)


def _streams(tiling: _Tiling, types: Types) -> bool:
    """Tells whether a tiling has stream-K, which pays for the large tiles of unpromoted sums."""
    is_large = tiling.ping_pong or tiling.rows * tiling.columns > 128 * 128
    is_plain = types.dtype in OPERAND_BYTES and not is_promoted(types.dtype)
    return is_large and is_plain and types.features.stacking != "groups"


class Wgmma(Family):
    """The persistent kernels that load by TMA and multiply with wgmma."""

    name = "hopper"
    prefix = "wgmma"
    function = "wgmma_gemm"
    shared_limit = 227 * 1024
    # Fitted to timings on an H100, and for the tiles that can stream on an H200.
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
        for tiling in _tilings(types):
            tile_m, tile_n, warpgroups, boxes, deferred, ping_pong = tiling
            row_bytes = 256 if has_weights else 128
            direct = KernelDesc(self.name, tile_m, tile_n, row_bytes, 0, 4 * warpgroups)
            streams = _streams(tiling, types)
            best = direct._replace(
                boxes=boxes, deferred=deferred, ping_pong=ping_pong, streams=streams
            )
            splittable = (
                tile_m * tile_n <= 128 * 128 and types.dtype not in DIGIT_TYPES and not streams
            )
            # Boxes cannot write every C.
            for shallow in (best, direct) if boxes and not ping_pong else (best,):
                kernel = self._with_most_stages(shallow, types)
                kernels.append(kernel._replace(max_splits=_MAX_CLUSTER if splittable else 1))
                if tile_n >= 64 and not has_weights:
                    kernels.append(kernel._replace(cluster_m=2))
                if min(tile_m, tile_n) >= 64:
                    kernels.append(kernel._replace(cluster_n=2))
        return tuple(kernels)

    def _with_most_stages(self, kernel: KernelDesc, types: Types) -> KernelDesc:
        # Weights in ping-pong give each half of the warps its own stages.
        step = 2 if kernel.ping_pong and types.dtype in WEIGHT_TYPES else 1
        deepest_first = (kernel._replace(stages=count) for count in range(_MAX_STAGES, 1, -step))
        return next(
            deep for deep in deepest_first if self.shared_bytes(deep, types) <= self.shared_limit
        )

    def is_core(self, kernel: KernelDesc, dtype: str) -> bool:
        if dtype in DIGIT_TYPES:
            return True
        tile = kernel.tile_m, kernel.tile_n
        if is_promoted(dtype):
            third = (64, 128) if dtype == "f16x2" else (192, 128)
            return kernel.boxes > 0 and tile in ((64, 64), (128, 128), third)
        if kernel.ping_pong:
            return tile in ((128, 128), (128, 192))
        return kernel.boxes > 0 and tile == (64, 64)

    def threads(self, kernel: KernelDesc) -> int:
        return 32 * kernel.warps_m + 128

    def shared_bytes(self, kernel: KernelDesc, types: Types) -> int:
        rows = kernel.tile_m + kernel.tile_n
        operands = kernel.stages * stage_bytes(kernel, types.dtype)
        boxes = kernel.warps_m * kernel.boxes * _BOX_ROWS * _BOX_ROW_BYTES or 16
        holds_scales = types.scales_along_k and types.dtype not in WEIGHT_TYPES
        scales = 4 * rows * (kernel.stages if holds_scales else 1)
        decoding = 16
        if kernel.ping_pong and types.dtype in WEIGHT_TYPES:
            decoding = _PAIR_TABLE_BYTES + 4 * kernel.tile_m * kernel.tile_n
        barriers, sinks = 16 * kernel.stages + 16, 32 * kernel.warps_m
        return round_up(operands + boxes + scales + decoding + barriers + sinks, 1024)

    def step_cycles(self, kernel: KernelDesc, types: Types) -> float:
        if types.dtype in WEIGHT_TYPES:
            return 8 * kernel.tile_m + _DECODE_CYCLES * (0.8 if kernel.ping_pong else 1)
        slab_bytes = kernel.tile_m // 64 * kernel.row_bytes * products(types.dtype)
        # Every slab reads all of B from shared memory, so thin tiles are bound by that.
        multiply = slab_bytes * max(kernel.tile_n / 64, (64 + kernel.tile_n) / 128)
        if is_promoted(types.dtype):
            # The more warpgroups take turns, the better they hide each other's promotion.
            exposed = {4: 0.5, 8: 0.3, 12: 0.08}[kernel.warps_m]
            multiply += (
                kernel.tile_m * kernel.tile_n / 128 * exposed * (3 if types.scales_along_k else 1)
            )
        if kernel.ping_pong:
            return multiply + 130
        return multiply + 140

    def store_exposure(self, kernel: KernelDesc, types: Types) -> float:
        # Only 128 columns of a float64 C are prefetched, and a wider tile waits for the others.
        if types.dtype in DIGIT_TYPES and kernel.tile_n > 128:
            return 1.4
        if kernel.streams and kernel.ping_pong:
            return 0.05
        if kernel.streams:
            # All of a 16-bit tile waits in registers.
            return 0.1 if OUTPUT_BYTES[types.out] == 2 else 0.4
        return super().store_exposure(kernel, types)

    def variant(self, kernel: KernelDesc) -> str:
        return super().variant(kernel) + "pp" * kernel.ping_pong

    def constants(self, kernel: KernelDesc) -> Constants:
        return {
            "kRowBytes": kernel.row_bytes,
            "kStages": kernel.stages,
            "kConsumers": kernel.warps_m // 4,
            "kPingPong": kernel.ping_pong,
            "kStreams": kernel.streams,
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
