"""Implements the public conversions: quantize, dequantize, pack, unpack and to_blocked."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from ssblast_gemm.gemm.conversion import launches
from ssblast_gemm.gemm.conversion.exchange import as_kind, as_tensor
from ssblast_gemm.gemm.conversion.launches import OWN_BLOCK, DecodeJob, Rows
from ssblast_gemm.gemm.formats import encoding
from ssblast_gemm.gemm.formats.encoding import Block
from ssblast_gemm.gemm.formats.product import SCALE_BLOCK, ShapeError
from ssblast_gemm.gemm.formats.table import (
    BLOCK_SCALED,
    DTYPES,
    FLOAT_OUTPUTS,
    PACKED_ELEMENTS,
    SCALE_TILE_COLUMNS,
    SCALE_TILE_ROWS,
    STORAGE,
    TYPE_NAMES,
    Format,
)
from ssblast_gemm.runtime import current_stream
from ssblast_gemm.runtime.arrays import array_kind, on_stream_of
from ssblast_gemm.runtime.integers import ceil_div, round_up
from ssblast_gemm.runtime.tracing import is_traced, operator_when_traced

_FP8_ELEMENTS = ("e4m3", "e5m2")
_FP8_BLOCKS: tuple[Block, ...] = (OWN_BLOCK, (SCALE_BLOCK, SCALE_BLOCK), (1, None), None)
#: The share of its norm that a tensor may lose to nvfp4's range. Rounding alone costs a tenth.
_MOST_LOST = 0.25
_SAME_SIZE_INTEGER = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def quantize(
    x: Any, name: str, *, block: Block = OWN_BLOCK, outer: bool = False
) -> tuple[Any, ...]:
    """Rounds (rows, K) values to "nvfp4", "mxfp8" or "mxfp4", or to "e4m3" or "e5m2".

    A block that holds NaN or Inf, or for nvfp4 a magnitude over 2784, gets a NaN scale.

    Args:
        block: For e4m3 and e5m2, the rows and columns that share a float32 scale: (1, 128),
            (128, 128), (1, None) for whole rows, or None for one scale.
        outer: For nvfp4, whether to scale all of `x` into the format's narrow range first.

    Returns:
        The operand, and a scale for each block. `gemm` takes those of e4m3 and e5m2 as `scale_a` or
        `scale_b`, and `to_blocked` of the others as `sfa` or `sfb`. Float32 scales of shape
        (1, rows), which could also be one per row, are repeated to (rows, rows). With `outer`, a
        third result is the float32 factor that undoes the scaling, for `scale_a` or `scale_b`.

    Raises:
        ValueError: Without `outer`, nvfp4's range would cost `x` over a quarter of its norm. This
            check waits for the GPU, so it is left out under graph capture and `torch.compile`.
    """
    block = tuple(block) if isinstance(block, list) else block
    if name not in (*BLOCK_SCALED, *_FP8_ELEMENTS):
        names = ", ".join((*BLOCK_SCALED, *_FP8_ELEMENTS))
        raise ValueError(f"name must be one of {names}, not {name!r}")
    if name in BLOCK_SCALED and block != OWN_BLOCK:
        raise ValueError(f"{name} has blocks of its own; block is for e4m3 and e5m2")
    if block not in _FP8_BLOCKS:
        raise ValueError(f"block must be one of {', '.join(map(str, _FP8_BLOCKS))}, not {block!r}")
    if outer and name != "nvfp4":
        raise ValueError(f"outer is for nvfp4; the scales of {name} have range enough")
    with on_stream_of(x):
        values = _real_matrix(x)
        if outer:
            results = _encode_nvfp4_with_outer(values)
        elif name in BLOCK_SCALED:
            results = encode_matrix(values, name)
            if name == "nvfp4" and _can_be_read(values):
                _check_nvfp4_range(values, *results)
        else:
            packed, scales = _encode_fp8(values, name, _FP8_BLOCKS.index(block))
            rows = packed.shape[0]
            results = packed, scales.repeat(rows, 1) if scales.shape == (1, rows) else scales
        return tuple(as_kind(result, array_kind(x)) for result in results)


def dequantize(packed: Any, scales: Any, name: str) -> Any:
    """Decodes what `quantize` returned to float32."""
    fmt = _block_scaled_format(name)
    with on_stream_of(packed):
        codes = _typed_matrix(packed, "packed", fmt.a)
        k = fmt.k_of(codes.shape[1])
        expected = codes.shape[0], ceil_div(k, fmt.block)
        factors = as_tensor(scales, "scales")
        if factors.dtype is not fmt.sf:
            raise TypeError(f"for {name}, scales must be {fmt.sf}, not {factors.dtype}")
        if factors.shape != expected:
            raise ShapeError(
                f"scales must have shape {expected}, not blocked; they have {tuple(factors.shape)}"
            )
        if factors.device != codes.device:
            raise ValueError(f"packed is on {codes.device} but scales is on {factors.device}")
        return as_kind(_decode(codes, factors, name, k), array_kind(packed))


def pack(x: Any, elem: str) -> Any:
    """Rounds (rows, K) values to "e3m2", "e2m3" or "e2m1", and packs each row densely in uint8.

    Rounding is to nearest, ties to even, and saturates. These types have no NaN: it becomes 0.
    """
    _packed_format(elem)
    with on_stream_of(x):
        return as_kind(encode_matrix(_real_matrix(x), elem)[0], array_kind(x))


def unpack(packed: Any, elem: str, k: int) -> Any:
    """Decodes the first `k` values of each row that `pack` wrote to float32."""
    fmt = _packed_format(elem)
    with on_stream_of(packed):
        codes = _matrix(packed, "packed")
        if not (codes.dtype is torch.float4_e2m1fn_x2 and elem == "e2m1"):
            codes = _typed_matrix(codes, "packed", torch.uint8)
        k, most = operator.index(k), fmt.k_of(codes.shape[1])
        if not 0 <= k <= most:
            raise ValueError(f"k must be from 0 to {most}, which a row of packed holds, not {k}")
        return as_kind(_decode(codes, None, elem, k), array_kind(packed))


def to_blocked(scales: Any) -> Any:
    """Puts (rows, K / block) scales in the flat 128x4 layout that `gemm` and cuBLAS take.

    Rows are padded to a multiple of 128 and columns to a multiple of 4, with zero bytes.
    """
    with on_stream_of(scales):
        matrix = _matrix(scales, "scales")
        if matrix.is_complex():
            raise TypeError(f"scales must be real, not {matrix.dtype}")
        return as_kind(_block(matrix), array_kind(scales))


def as_stored(values: Tensor, element: str) -> Tensor:
    """Converts values to an element type as a kernel loads it, packing fp6 and fp4."""
    return pack(values, element) if element in PACKED_ELEMENTS else values.to(STORAGE[element])


def _block_scaled_format(name: str) -> Format:
    if name not in BLOCK_SCALED:
        raise ValueError(f"name must be one of {', '.join(BLOCK_SCALED)}, not {name!r}")
    return BLOCK_SCALED[name]


def _packed_format(elem: str) -> Format:
    if elem not in PACKED_ELEMENTS:
        raise ValueError(f"elem must be one of {', '.join(PACKED_ELEMENTS)}, not {elem!r}")
    return DTYPES[elem]


def _matrix(array: Any, argument: str) -> Tensor:
    matrix = as_tensor(array, argument)
    if matrix.ndim != 2:
        raise ShapeError(f"{argument} must be 2-D, but its shape is {tuple(matrix.shape)}")
    return matrix.detach()


def _typed_matrix(array: Any, argument: str, dtype: torch.dtype) -> Tensor:
    matrix = _matrix(array, argument)
    if matrix.dtype is not dtype:
        raise TypeError(f"{argument} must be {dtype}, not {matrix.dtype}")
    return matrix


def _real_matrix(x: Any) -> Tensor:
    matrix = _matrix(x, "x")
    if matrix.is_complex() or matrix.dtype is torch.float4_e2m1fn_x2:
        raise TypeError(f"x must hold one real value in each element, but is {matrix.dtype}")
    return matrix if matrix.dtype in FLOAT_OUTPUTS else matrix.float()


def _can_be_read(values: Tensor) -> bool:
    """Tells whether the host may wait for a tensor's values."""
    if is_traced(values) or values.is_meta:
        return False
    if not values.is_cuda:
        return True
    with torch.cuda.device(values.device):
        return not torch.cuda.is_current_stream_capturing()


def _check_nvfp4_range(values: Tensor, codes: Tensor, scales: Tensor) -> None:
    if encoding.nvfp4_surely_fits(scales, _MOST_LOST):
        return
    rounded = _decode(codes, scales, "nvfp4", DTYPES["nvfp4"].k_of(codes.shape[1]))
    share = encoding.nvfp4_lost_share(values, rounded[:, : values.shape[1]], scales)
    if share > _MOST_LOST:
        raise ValueError(
            f"x would lose {share:.0%} of its norm to nvfp4's range, which serves blocks whose "
            "largest magnitude is from about 0.01 to 2688; pass outer=True, and give the third "
            "result to gemm as scale_a or scale_b"
        )


def _empty_codes(values: Tensor, name: str) -> tuple[Tensor, Tensor]:
    fmt = DTYPES[name]
    rows, k = values.shape
    scales_per_row = ceil_div(k, fmt.block) if fmt.block else 0
    return (
        values.new_empty((rows, fmt.columns(k)), dtype=fmt.a),
        values.new_empty((rows, scales_per_row), dtype=fmt.sf or torch.uint8),
    )


def _empty_with_outer(values: Tensor) -> tuple[Tensor, ...]:
    return *_empty_codes(values, "nvfp4"), values.new_empty((), dtype=torch.float32)


def _empty_fp8(values: Tensor, name: str, block_index: int) -> tuple[Tensor, Tensor]:
    block = _FP8_BLOCKS[block_index]
    shape = encoding.block_counts(values, block) if block else ()
    codes = values.new_empty(values.shape, dtype=STORAGE[name])
    return codes, values.new_empty(shape, dtype=torch.float32)


def _empty_values(codes: Tensor, scales: Tensor | None, name: str, k: int) -> Tensor:
    return codes.new_empty((codes.shape[0], k), dtype=torch.float32)


def _empty_blocked(scales: Tensor) -> Tensor:
    rows, columns = scales.shape
    return scales.new_empty(round_up(rows, SCALE_TILE_ROWS) * round_up(columns, SCALE_TILE_COLUMNS))


@operator_when_traced("encode", _empty_codes)
def encode_matrix(values: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """Rounds values to an operand and its scales, unchecked. Unscaled formats get empty scales."""
    fmt = DTYPES[name]
    codes, scales = _empty_codes(values, name)
    if values.numel() == 0:
        return codes, scales
    if values.is_cuda:
        device = values.get_device()
        values = launches.with_contiguous_columns(device, values)
        targets = Rows.of(codes), Rows.of(scales)
        launch = launches.encode(device, fmt, TYPE_NAMES[values.dtype], values, *targets)
        launch(current_stream(device))
    elif fmt.block:
        code_bytes, scale_bytes = encoding.quantize_blocks(values.float(), fmt)
        codes.view(torch.uint8).copy_(code_bytes)
        scales.view(torch.uint8).copy_(scale_bytes)
    else:
        codes.copy_(encoding.pack_codes(encoding.encode(values.float(), name), fmt.bits))
    return codes, scales


@operator_when_traced("encode_nvfp4_with_outer", _empty_with_outer)
def _encode_nvfp4_with_outer(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    outer = encoding.nvfp4_outer_scale(values)
    # A divisor with axes makes the quotient float32, whatever the values are.
    codes, scales = encode_matrix(values / outer.view(1, 1), "nvfp4")
    return codes, scales, outer


@operator_when_traced("encode_fp8", _empty_fp8)
def _encode_fp8(values: Tensor, name: str, block_index: int) -> tuple[Tensor, Tensor]:
    block = _FP8_BLOCKS[block_index]
    codes, scales = _empty_fp8(values, name, block_index)
    if not (values.is_cuda and block == OWN_BLOCK):
        scales = encoding.float_scales(values, name, block)
    if not values.is_cuda:
        codes.view(torch.uint8).copy_(encoding.encode_over(values.float(), scales, name))
    elif values.numel():
        device = values.get_device()
        values = launches.with_contiguous_columns(device, values)
        arrays = values, Rows.of(codes), Rows.of(scales)
        launch = launches.encode_fp8(device, name, TYPE_NAMES[values.dtype], *arrays, block)
        launch(current_stream(device))
    return codes, scales if block else scales.reshape(())


@operator_when_traced("decode", _empty_values)
def _decode(codes: Tensor, scales: Tensor | None, name: str, k: int) -> Tensor:
    fmt = DTYPES[name]
    if codes.shape[0] * k == 0:
        return _empty_values(codes, scales, name, k)
    codes = codes.view(torch.uint8)
    scales = None if scales is None else scales.view(torch.uint8)
    if not codes.is_cuda:
        if scales is None:
            return encoding.decode(encoding.unpack_codes(codes, fmt.bits, k), name).contiguous()
        return encoding.dequantize_blocks(codes, scales, fmt, torch.float32).contiguous()
    device, values = codes.get_device(), _empty_values(codes, scales, name, k)
    codes = launches.with_contiguous_columns(device, codes)
    scale_rows = Rows()
    if scales is not None:
        scales = launches.with_contiguous_columns(device, scales)
        scale_rows = Rows.of(scales)
    job = DecodeJob(Rows.of(codes), Rows.of(values), scale_rows, codes.shape[0])
    launches.decode(device, fmt, "f32", job, DecodeJob())(current_stream(device))
    return values


@operator_when_traced("to_blocked", _empty_blocked)
def _block(scales: Tensor) -> Tensor:
    bits = scales.view(_SAME_SIZE_INTEGER[scales.itemsize])
    return encoding.block_scales(bits).view(scales.dtype)
