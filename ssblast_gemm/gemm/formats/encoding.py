"""Rounds, packs and block-scales in plain torch, as the twin of kernels/small_floats.cuh.

These functions trust their arguments. The GPU kernels must give the same bits.
"""

from __future__ import annotations

import functools
import math

import torch

from ssblast_gemm.gemm.formats.product import SCALE_BLOCK
from ssblast_gemm.gemm.formats.table import (
    DTYPES,
    SCALE_TILE_COLUMNS,
    SCALE_TILE_ROWS,
    SMALL_FLOATS,
    STORAGE,
    Format,
)
from ssblast_gemm.runtime.integers import ceil_div, round_up

#: The rows and columns under one float32 scale. None stands for all of them.
Block = tuple[int, int | None] | None

_EXPONENT_MASK = 0x7F800000
_UE8M0_NAN = 0xFF
_UE8M0_OF_ZEROS = 127 - 99  # as in OpenGEMM
_E4M3_NAN = 0x7F
_E4M3_OVERFLOW = 464.0  # halfway from 448 to the next step up
_E4M3_LEAST_NORMAL = 0x08  # the code of 2^-6
_LEAST_FLOAT32 = torch.finfo(torch.float32).smallest_normal

_NVFP4 = DTYPES["nvfp4"]
_NVFP4_LARGEST = SMALL_FLOATS["e2m1"].largest * SMALL_FLOATS["e4m3"].largest
#: No nvfp4 value under a subnormal or zero scale is off by more.
_SMALL_BLOCK_ERROR = 2.0**-6
#: An nvfp4 block's largest magnitude is at least this many times its scale, however that rounded.
_LEAST_PEAK = 3.0


def _padded(matrix: torch.Tensor, column_multiple: int, row_multiple: int = 1) -> torch.Tensor:
    """Pads a matrix with zeros up to these multiples. torch 2.8's `pad` refuses an empty one."""
    rows, columns = matrix.shape
    shape = round_up(rows, row_multiple), round_up(columns, column_multiple)
    if shape == matrix.shape:
        return matrix
    padded = matrix.new_zeros(shape)
    padded[:rows, :columns] = matrix
    return padded


def encode(values: torch.Tensor, element: str) -> torch.Tensor:
    """Rounds each float32 to a uint8 code: nearest, ties to even, saturating. NaN becomes zero."""
    small = SMALL_FLOATS[element]
    values = values.nan_to_num(0.0)
    magnitude = values.abs().clamp_(max=small.largest)
    binade = (magnitude.view(torch.int32) & _EXPONENT_MASK).clamp_(min=(128 - small.bias) << 23)
    steps = magnitude.div_(binade.view(torch.float32)).mul_(2**small.mantissa_bits).round_()
    binades_above_subnormal = (binade >> 23).sub_(128 - small.bias).to(torch.uint8)
    codes = steps.to(torch.uint8) + (binades_above_subnormal << small.mantissa_bits)
    return codes | (values.signbit().to(torch.uint8) << (small.bits - 1))


@functools.cache
def _value_table(element: str) -> tuple[float, ...]:
    small = SMALL_FLOATS[element]
    steps = 2**small.mantissa_bits
    magnitudes = [
        math.ldexp(mantissa / steps + (exponent > 0), max(exponent, 1) - small.bias)
        for exponent in range(2**small.exponent_bits)
        for mantissa in range(steps)
    ]
    return (*magnitudes, *(-magnitude for magnitude in magnitudes))


def decode(codes: torch.Tensor, element: str) -> torch.Tensor:
    """Converts each uint8 code to its float32 value."""
    if SMALL_FLOATS[element].bits == 8:
        return codes.view(STORAGE[element]).float()
    table = torch.tensor(_value_table(element), dtype=torch.float32, device=codes.device)
    return table[codes.int()]


def pack_codes(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Packs rows of codes densely in bytes, the first in the low bits, zeros after the last."""
    if bits == 8:
        return codes
    k = codes.shape[1]
    padded = _padded(codes, 4)
    first, second, third, fourth = (padded[:, i::4] for i in range(4))
    if bits == 4:
        interleaved = [first | second << 4, third | fourth << 4]
    else:
        interleaved = [first | second << 6, second >> 2 | third << 4, third >> 4 | fourth << 2]
    return torch.stack(interleaved, dim=2).flatten(1)[:, : ceil_div(k * bits, 8)].contiguous()


def unpack_codes(packed: torch.Tensor, bits: int, k: int) -> torch.Tensor:
    """Extracts the first `k` codes of each row of bytes."""
    if bits == 8:
        return packed[:, :k]
    if bits == 4:
        interleaved = [packed, packed >> 4]
    else:
        padded = _padded(packed, 3)
        low, middle, high = (padded[:, i::3] for i in range(3))
        interleaved = [low, low >> 6 | middle << 2, middle >> 4 | high << 4, high >> 2]
    return torch.stack(interleaved, dim=2).flatten(1)[:, :k] & (2**bits - 1)


def decode_scales(codes: torch.Tensor, fmt: Format) -> torch.Tensor:
    """Converts each uint8 scale code to float32. ue4m3 has no sign, so its top bit is ignored."""
    if fmt.scale_element == "ue4m3":
        return decode(codes & 0x7F, "e4m3")
    return codes.view(torch.float8_e8m0fnu).float()


def _encode_scales(largest: torch.Tensor, fmt: Format) -> torch.Tensor:
    # By a tensor, because torch on a GPU turns division by a number into a multiplication.
    ratio = largest / largest.new_full((), SMALL_FLOATS[fmt.a_element].largest)
    if fmt.scale_element == "ue4m3":
        return torch.where(ratio <= _E4M3_OVERFLOW, encode(ratio, "e4m3"), _E4M3_NAN)
    exponent_rounded_up = (ratio.view(torch.int32) + 0x7FFFFF) >> 23
    codes = exponent_rounded_up.to(torch.uint8).masked_fill_(ratio <= 2.0**-127, 0)
    codes.masked_fill_(largest < _LEAST_FLOAT32, _UE8M0_OF_ZEROS)
    return torch.where(ratio.isfinite(), codes, _UE8M0_NAN)


def in_blocks(values: torch.Tensor, block: int) -> torch.Tensor:
    """Arranges (rows, K) values as (rows, blocks, `block`), padded with zeros."""
    rows, k = values.shape
    return _padded(values, block).reshape(rows, ceil_div(k, block), block)


def quantize_blocks(values: torch.Tensor, fmt: Format) -> tuple[torch.Tensor, torch.Tensor]:
    """Rounds (rows, K) float32 values to packed bytes and scale bytes."""
    k, blocks = values.shape[1], in_blocks(values, fmt.block)
    scale_codes = _encode_scales(blocks.abs().amax(dim=2), fmt)
    scales = decode_scales(scale_codes, fmt).unsqueeze(2)
    # Under the largest powers of two, a value could round up to 2^128.
    limit = (2 - 2.0 ** -SMALL_FLOATS[fmt.a_element].mantissa_bits) * 2.0**127
    codes = encode(torch.where(scales > 0, blocks.clamp(-limit, limit) / scales, 0), fmt.a_element)
    return pack_codes(codes.flatten(1)[:, :k], fmt.bits).contiguous(), scale_codes


def dequantize_blocks(
    packed: torch.Tensor, scale_codes: torch.Tensor, fmt: Format, dtype: torch.dtype
) -> torch.Tensor:
    """Decodes packed bytes under (rows, blocks) scale bytes, multiplying them out in `dtype`."""
    k = fmt.k_of(packed.shape[1])
    values = decode(unpack_codes(packed, fmt.bits, k), fmt.a_element).to(dtype)
    scales = decode_scales(scale_codes, fmt).to(dtype)
    return values * scales.repeat_interleave(fmt.block, dim=1)[:, :k]


def nvfp4_outer_scale(values: torch.Tensor) -> torch.Tensor:
    """Computes the float32 divisor that takes the largest finite magnitude to nvfp4's largest."""
    if values.numel() == 0:
        return values.new_ones((), dtype=torch.float32)
    largest = torch.linalg.vector_norm(values.nan_to_num(0.0, 0.0, 0.0), math.inf).float()
    return (largest / largest.new_full((), _NVFP4_LARGEST)).clamp_(min=_LEAST_FLOAT32)


def nvfp4_surely_fits(scales: torch.Tensor, share: float) -> bool:
    """Tells whether the block scales alone show that the range cost at most `share`."""
    counts = scales.view(torch.uint8).flatten().bincount(minlength=_E4M3_NAN + 1).cpu().double()
    each_scale = decode(torch.arange(_E4M3_NAN, dtype=torch.uint8, device="cpu"), "e4m3").double()
    least_norm = _LEAST_PEAK * (counts[:_E4M3_NAN] @ each_scale.square()).sqrt()
    most_lost = _SMALL_BLOCK_ERROR * (_NVFP4.block * counts[:_E4M3_LEAST_NORMAL].sum()).sqrt()
    return bool(counts[_E4M3_NAN] == 0 and most_lost <= share * least_norm)


def nvfp4_lost_share(values: torch.Tensor, rounded: torch.Tensor, scales: torch.Tensor) -> float:
    """Measures the error in the blocks whose scale is out of range, over the norm of the values.

    A block that overflows is lost whole. A block that holds NaN or Inf is left out.
    """

    def block_norms(matrix: torch.Tensor) -> torch.Tensor:
        return torch.linalg.vector_norm(in_blocks(matrix, _NVFP4.block), dim=2, dtype=torch.float64)

    codes = scales.view(torch.uint8)
    norms = block_norms(values).nan_to_num_(0.0, 0.0)
    errors = torch.where(codes < _E4M3_LEAST_NORMAL, block_norms(rounded - values), 0.0)
    errors = torch.where(codes == _E4M3_NAN, norms, errors)
    lost, norm, peak = torch.stack([errors.norm(), norms.norm(), norms.max()]).tolist()
    # No scale, outer or not, holds float32's subnormal numbers: every format takes them as zeros.
    return lost / norm if peak >= _LEAST_FLOAT32 else 0.0


def block_scales(scales: torch.Tensor) -> torch.Tensor:
    """Puts (rows, columns) scales in the flat 128x4 blocked layout, padded with zeros."""
    rows, columns = scales.shape
    padded = _padded(scales, SCALE_TILE_COLUMNS, SCALE_TILE_ROWS)
    down, across = ceil_div(rows, SCALE_TILE_ROWS), ceil_div(columns, SCALE_TILE_COLUMNS)
    # Within a tile, rows r, r + 32, r + 64 and r + 96 lie side by side.
    return padded.reshape(down, 4, 32, across, 4).permute(0, 3, 2, 1, 4).flatten().contiguous()


def unblock_scales(blocked: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """Undoes `block_scales`, along the last axis."""
    height, width = round_up(rows, SCALE_TILE_ROWS), round_up(columns, SCALE_TILE_COLUMNS)
    lead = blocked.shape[:-1]
    tiles = blocked[..., : height * width].reshape(*lead, height // 128, width // 4, 32, 4, 4)
    return tiles.transpose(-4, -2).reshape(*lead, height, width)[..., :rows, :columns]


def block_counts(values: torch.Tensor, block: Block) -> tuple[int, int]:
    """Counts the blocks down and across a matrix."""
    rows, k = values.shape
    height, width = block or (None, None)
    return ceil_div(rows, height) if height else 1, ceil_div(k, width) if width else 1


def float_scales(values: torch.Tensor, element: str, block: Block) -> torch.Tensor:
    """Computes each block's float32 scale, which takes its largest magnitude to the element's.

    The result is 2-D. A scale is at least the least normal number, and NaN unless it is finite.
    """
    height, width = block or (None, None)
    down, across = block_counts(values, block)
    if values.numel() == 0:
        return values.new_ones((down, across), dtype=torch.float32)
    blocks = _padded(values, width or 1, height or 1).reshape(
        down, height or len(values), across, -1
    )
    largest = torch.linalg.vector_norm(blocks, math.inf, dim=(1, 3)).float()
    ratio = largest / largest.new_full((), SMALL_FLOATS[element].largest)
    return torch.where(ratio.isfinite(), ratio.clamp(min=_LEAST_FLOAT32), math.nan).contiguous()


def spread_scales(scales: torch.Tensor, rows: int, k: int) -> torch.Tensor:
    """Repeats float32 scales that each serve 128 rows or 128 of K, so that they broadcast."""
    for axis, size in ((-2, rows), (-1, k)):
        if scales.shape[axis] not in (1, size):
            scales = scales.repeat_interleave(SCALE_BLOCK, dim=axis).narrow(axis, 0, size)
    return scales


def encode_over(values: torch.Tensor, scales: torch.Tensor, element: str) -> torch.Tensor:
    """Rounds float32 values over their `float_scales` to codes, which are 0 under a NaN scale."""
    spread = spread_scales(scales, *values.shape)
    return encode(torch.where(spread > 0, values / spread, 0.0), element)
