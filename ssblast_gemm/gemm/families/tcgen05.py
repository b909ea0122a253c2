"""Describes Blackwell's kernels: kernels/tcgen05_gemm.cuh."""

from __future__ import annotations

from ssblast_gemm.gemm.descriptors.instantiate import Constants
from ssblast_gemm.gemm.descriptors.operands import (
    BLACKWELL_TYPES,
    DIGIT_TYPES,
    INTEGER_TYPES,
    WEIGHT_TYPES,
    Arguments,
    operand_bits,
    stage_planes,
    values_per_microscale,
)
from ssblast_gemm.gemm.descriptors.params import A_MAP, B_MAP, C_MAP
from ssblast_gemm.gemm.descriptors.records import GemmDesc, KernelDesc, Types
from ssblast_gemm.gemm.descriptors.tensor_map import (
    PADDED_DATA_TYPES,
    TensorMapDesc,
)
from ssblast_gemm.gemm.families.base import Family, Rates, products
from ssblast_gemm.gemm.families.tma import (
    CHUNK_BYTES,
    microscale_map,
    operand_map,
    output_map,
    scale_chunks,
)
from ssblast_gemm.gemm.formats.table import SCALE_TILE_COLUMNS, SCALE_TILE_ROWS
from ssblast_gemm.runtime.integers import ceil_div, round_up

_TILE_M, _ROW_BYTES = 128, 128
_TENSOR_COLUMNS = 512
_WRITER_WARPS, _BOX_ROWS = 8, 32
_MAX_CLUSTER = 8
# The tile's width, and the CTAs that work as one.
_TILES = ((256, 2), (256, 1), (128, 1), (64, 1), (32, 1))
# Digits keep two registers for each sum, and TMA cannot add float64.
_DIGIT_TILES = ((128, 2), (128, 1))
_STAGES = range(8, 2, -1)


class Tcgen05(Family):
    """The tcgen05 kernels of one compute capability. They have run only on a software model."""

    prefix = "tcgen05"
    function = "tcgen05_gemm"
    shared_limit = 227 * 1024
    # Estimates, not measurements: they only rank the tiles.
    rates = Rates(
        clock_hz=1.8e9,
        memory_bytes=24.0,
        load_bytes=64.0,
        store_bytes=64.0,
        start_cycles=4000.0,
        split_cycles=4500.0,
    )
    uses_clusters = True
    reads_transposed = True
    fallback = "ada"
    needs_first_use_check = True

    def __init__(self, name: str, capability: int) -> None:
        self.name, self.capability = name, capability
        self.dtypes = self.dtypes.difference(WEIGHT_TYPES).union(BLACKWELL_TYPES)
        if capability == 103:
            self.dtypes -= {*INTEGER_TYPES, *DIGIT_TYPES}

    def runs_on(self, capability: int) -> bool:
        return capability == self.capability

    def kernels(self, types: Types) -> tuple[KernelDesc, ...]:
        kernels = []
        is_digits = types.dtype in DIGIT_TYPES
        for tile_n, ctas in _DIGIT_TILES if is_digits else _TILES:
            # An instruction can start on half a chunk of scales, but not on a quarter.
            if tile_n < 64 and values_per_microscale(types.dtype):
                continue
            splits = _MAX_CLUSTER if tile_n <= 128 and not is_digits else 1
            for boxes in (0,) if is_digits or tile_n < 128 else (1, 0):
                shape = KernelDesc(
                    self.name, _TILE_M, tile_n, _ROW_BYTES, 0, 4, 2, boxes, ctas, 1, splits
                )
                deepest_first = (shape._replace(stages=stages) for stages in _STAGES)
                kernels += [k for k in deepest_first if self._fits(k, types)][:1]
        return tuple(kernels)

    def is_core(self, kernel: KernelDesc, dtype: str) -> bool:
        if dtype in DIGIT_TYPES:
            return True
        return kernel.boxes > 0 and (kernel.cluster_m == 2 or kernel.tile_n == 128)

    def threads(self, kernel: KernelDesc) -> int:
        return 128 + 32 * _WRITER_WARPS

    def tile_k(self, kernel: KernelDesc, dtype: str) -> int:
        return _ROW_BYTES if _is_padded(dtype) else _ROW_BYTES * 8 // operand_bits(dtype)

    def shared_bytes(self, kernel: KernelDesc, types: Types) -> int:
        # An array that a kernel does not use has a small size in place of none.
        operands = _rows_in_stage(kernel) * _ROW_BYTES * stage_planes(types.dtype)
        microscales = self._chunks_in_stage(kernel, types.dtype) * CHUNK_BYTES
        stage = operands + (microscales or 16 * _chunk_rows(kernel))
        boxes = kernel.boxes * _WRITER_WARPS * _BOX_ROWS * 128 or 128
        column_scales = _WRITER_WARPS * 4 * (kernel.tile_n // 2 if types.scales_along_k else 4)
        barriers = 16 * (kernel.stages + self._accumulators(kernel, types.dtype)) + 4
        return round_up(kernel.stages * stage + boxes + column_scales + barriers, 1024)

    def step_cycles(self, kernel: KernelDesc, types: Types) -> float:
        # The tensor cores, or shared memory, which TMA writes and they then read.
        return max(
            2 * kernel.tile_n * products(types.dtype),
            2 * _rows_in_stage(kernel) * stage_planes(types.dtype),
        )

    def variant(self, kernel: KernelDesc) -> str:
        return "pair" if kernel.cluster_m == 2 else "single"

    def constants(self, kernel: KernelDesc) -> Constants:
        return {"kCtas": kernel.cluster_m, "kStages": kernel.stages, "kBoxes": kernel.boxes}

    def tensor_maps(
        self, kernel: KernelDesc, desc: GemmDesc, arguments: Arguments
    ) -> dict[int, TensorMapDesc]:
        maps = {}
        if kernel.boxes:
            maps[C_MAP] = output_map(desc, arguments.c, _BOX_ROWS, kernel.tile_n // 2)
        for index, operand, rows, tile_rows, sharers in (
            (A_MAP, arguments.a, desc.m, kernel.tile_m, 1),
            (B_MAP, arguments.b, desc.n, kernel.tile_n, kernel.cluster_m),
        ):
            maps[index] = operand_map(desc, operand, rows, tile_rows // sharers)
            if _is_padded(desc.dtype):
                padded = PADDED_DATA_TYPES[operand_bits(desc.dtype)]
                maps[index] = maps[index]._replace(data_type=padded, sizes=(desc.k, rows))
            elif desc.dtype == "f16x2":
                maps[index + 1] = maps[index]._replace(address=operand.low)
            elif values_per_microscale(desc.dtype):
                tile_k = self.tile_k(kernel, desc.dtype)
                maps[index + 1] = microscale_map(desc, operand, rows, tile_rows, tile_k)
        return maps

    def _chunks_in_stage(self, kernel: KernelDesc, dtype: str) -> int:
        return _chunk_rows(kernel) * scale_chunks(self.tile_k(kernel, dtype), dtype)

    def _accumulators(self, kernel: KernelDesc, dtype: str) -> int:
        scale_columns = kernel.stages * self._chunks_in_stage(kernel, dtype) * SCALE_TILE_COLUMNS
        return (_TENSOR_COLUMNS - scale_columns) // kernel.tile_n

    def _fits(self, kernel: KernelDesc, types: Types) -> bool:
        has_room = self._accumulators(kernel, types.dtype) > 0
        return has_room and self.shared_bytes(kernel, types) <= self.shared_limit


def _is_padded(dtype: str) -> bool:
    """Tells whether each value takes a byte of shared memory although it is stored in less."""
    return operand_bits(dtype) < 8 and not values_per_microscale(dtype)


def _chunk_rows(kernel: KernelDesc) -> int:
    return 1 + ceil_div(kernel.tile_n, SCALE_TILE_ROWS)


def _rows_in_stage(kernel: KernelDesc) -> int:
    return kernel.tile_m + kernel.tile_n // kernel.cluster_m
