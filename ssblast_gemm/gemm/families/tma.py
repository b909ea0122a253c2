"""Describes the tensor maps that the Hopper and Blackwell kernels have in common."""

from __future__ import annotations

from ssblast_gemm.gemm.descriptors.operands import (
    DIGIT_TYPES,
    OUTPUT_BYTES,
    Operand,
    Output,
    operand_bits,
    sides_of,
    values_per_microscale,
)
from ssblast_gemm.gemm.descriptors.records import SQUARE, GemmDesc
from ssblast_gemm.gemm.descriptors.tensor_map import BYTES, DATA_TYPES, WORDS, TensorMapDesc
from ssblast_gemm.gemm.formats.table import SCALE_TILE_COLUMNS, SCALE_TILE_ROWS
from ssblast_gemm.runtime.integers import ceil_div

#: The size of one chunk of the blocked scale layout.
CHUNK_BYTES = SCALE_TILE_ROWS * SCALE_TILE_COLUMNS


def _layers(desc: GemmDesc, member_stride: int, pitch: int) -> tuple[int, int] | None:
    if not desc.features.stacking:
        return None
    return (desc.members, member_stride) if member_stride else (1, pitch)


def operand_map(
    desc: GemmDesc, operand: Operand, rows: int, tile_rows: int, sharers: int = 1
) -> TensorMapDesc:
    """Describes an operand whose tiles have rows of 128 bytes. Each sharer loads a part."""
    side = sides_of(desc.dtype)[0]
    data_type = DATA_TYPES.get(side, BYTES)
    if operand.transposed:
        sizes, box = (rows, desc.k), (SQUARE, SQUARE // sharers)
    else:
        # One map covers all of a row's digits.
        columns = desc.k * DIGIT_TYPES.get(side, 1) * operand_bits(side) // data_type.bits
        sizes, box = (columns, rows), (8 * 128 // data_type.bits, tile_rows // sharers)
    layers = _layers(desc, operand.member_stride, operand.pitch)
    return TensorMapDesc(data_type, operand.address, sizes, operand.pitch, box, 128, layers)


def scale_chunks(k: int, dtype: str) -> int:
    """Counts the chunks of the blocked layout that hold the scales of 128 rows by ``k`` values."""
    block = values_per_microscale(sides_of(dtype)[1])
    return ceil_div(k, block * SCALE_TILE_COLUMNS) if block else 0


def microscale_map(
    desc: GemmDesc, operand: Operand, rows: int, tile_rows: int, tile_k: int
) -> TensorMapDesc:
    """Describes block scales, 128 rows' to a row, in 8-byte words so that a box holds 4 chunks."""
    row_bytes = scale_chunks(desc.k, desc.dtype) * CHUNK_BYTES
    pitch = operand.microscale_pitch
    sizes = row_bytes // 8, ceil_div(rows, SCALE_TILE_ROWS)
    box = scale_chunks(tile_k, desc.dtype) * CHUNK_BYTES // 8, ceil_div(tile_rows, SCALE_TILE_ROWS)
    layers = _layers(desc, operand.microscale_stride, pitch)
    return TensorMapDesc(WORDS, operand.microscales, sizes, pitch, box, 0, layers)


def output_map(desc: GemmDesc, c: Output, box_rows: int, warp_columns: int) -> TensorMapDesc:
    """Describes C for the swizzled boxes in which a warp stages its columns of a tile."""
    size = OUTPUT_BYTES[desc.out]
    row_bytes = 64 if desc.output_bytes(warp_columns) % 128 else 128
    sizes, pitch = (desc.output_bytes(desc.n) // size, desc.m), c.row_stride * size
    box, layers = (row_bytes // size, box_rows), _layers(desc, c.member_stride * size, pitch)
    return TensorMapDesc(DATA_TYPES[desc.out], c.address, sizes, pitch, box, row_bytes, layers)
