"""Builds and prepares the kernels that encode, decode and align rows.

The matrices must not be empty.
"""

from __future__ import annotations

import ctypes
import functools
from ctypes import c_longlong, c_uint64
from typing import NamedTuple

from torch import Tensor

from ssblast_gemm.gemm.formats.table import BLOCK_SCALED, DTYPES, PACKED_ELEMENTS, Format
from ssblast_gemm.gemm.selection.targets import Target
from ssblast_gemm.gemm.selection.widening import wide_type
from ssblast_gemm.runtime import (
    KernelSource,
    Launch,
    current_stream,
    entry_point,
    load_kernel,
    struct_of,
)
from ssblast_gemm.runtime.integers import ceil_div

THREADS = 256
_ENCODE_VALUES = 16
_DECODE_ROWS, _DECODE_BYTES = 4, 16
_ALIGN_ROWS, _ALIGN_BYTES = 32, 128
#: The same under their names in each kernel, which fails to build if one differs.
_CONSTANTS = {
    "encode": {"kEncodeValues": _ENCODE_VALUES},
    "decode": {"kDecodeRows": _DECODE_ROWS, "kDecodeBytes": _DECODE_BYTES},
    "align": {"kAlignTileRows": _ALIGN_ROWS, "kAlignTileBytes": _ALIGN_BYTES},
}

_INPUTS = {"f32": "FromFloat32", "bf16": "FromBfloat16", "f16": "FromFloat16"}
_OUTPUTS = {
    "f32": "ToFloat32",
    "bf16": "ToBfloat16",
    "f16": "To<small_floats::Float16>",
    "e4m3": "To<small_floats::E4M3>",
}
_CONVERTED = (*(DTYPES[name] for name in PACKED_ELEMENTS), *BLOCK_SCALED.values())


class Rows(NamedTuple):
    """Rows of ``bytes`` bytes each that start ``pitch`` apart, as in kernels/fragment.cuh."""

    address: int = 0
    pitch: int = 0
    bytes: int = 0

    @classmethod
    def of(cls, matrix: Tensor) -> Rows:
        """Describes a matrix whose columns are contiguous."""
        size = matrix.element_size()
        return cls(matrix.data_ptr(), matrix.stride(0) * size, matrix.shape[1] * size)

    @classmethod
    def blocked(cls, address: int, scales_per_row: int) -> Rows:
        """Describes scales in the 128x4 blocked layout."""
        return cls(address, -1, scales_per_row)


class DecodeJob(NamedTuple):
    """One matrix to decode: its codes, its scales, and where its values go."""

    codes: Rows = Rows()
    values: Rows = Rows()
    scales: Rows = Rows()
    rows: int = 0


_Rows = struct_of("Rows", (c_uint64, "address"), (c_longlong, "pitch bytes"))
_DecodeJob = struct_of("DecodeJob", (_Rows, "codes values scales"), (c_longlong, "rows"))
DecodeParams = struct_of("DecodeParams", (_DecodeJob, "first second"))
EncodeParams = struct_of(
    "EncodeParams", (_Rows, "values codes scales"), (c_longlong, "rows fragments_per_row")
)
AlignParams = struct_of(
    "AlignParams",
    (c_uint64, "source"),
    (c_longlong, "row_stride column_stride rows columns"),
    (_Rows, "destination"),
)


def _source(name: str, stem: str, arguments: str, params: type[ctypes.Structure]) -> KernelSource:
    function = f"conversion::{stem}_rows<{arguments}>"
    constants = {"kThreads": THREADS, **_CONSTANTS[stem]}
    return entry_point(name, f"gemm/kernels/{stem}.cuh", function, params, str(THREADS), constants)


def _element_and_scale(fmt: Format) -> str:
    scale = fmt.scale_element
    scale_type = f"small_floats::{scale.upper()}" if scale else "conversion::Unscaled"
    return f"small_floats::{fmt.a_element.upper()}, {scale_type}"


@functools.cache
def encode_source(fmt: Format, input_type: str) -> KernelSource:
    arguments = f"conversion::{_INPUTS[input_type]}, {_element_and_scale(fmt)}"
    return _source(f"encode_{input_type}_to_{fmt.name}", "encode", arguments, EncodeParams)


@functools.cache
def decode_source(fmt: Format, output_type: str) -> KernelSource:
    arguments = f"{_element_and_scale(fmt)}, conversion::{_OUTPUTS[output_type]}"
    return _source(f"decode_{fmt.name}_to_{output_type}", "decode", arguments, DecodeParams)


@functools.cache
def align_source(element_bytes: int) -> KernelSource:
    return _source(f"align_{8 * element_bytes}_bit", "align", str(element_bytes), AlignParams)


def all_sources(target: Target) -> list[KernelSource]:
    """Lists every conversion kernel that may run on the target."""
    return [
        *(encode_source(fmt, input_type) for fmt in _CONVERTED for input_type in _INPUTS),
        *(decode_source(fmt, "f32") for fmt in _CONVERTED),
        *(decode_source(fmt, wide_type(fmt, target)) for fmt in _CONVERTED),
        *(align_source(element_bytes) for element_bytes in (1, 2, 4)),
    ]


def encode(
    device: int, fmt: Format, input_type: str, values: Tensor, codes: Rows, scales: Rows
) -> Launch:
    """Prepares the launch that rounds values to a format's codes and scales."""
    rows, k = values.shape
    fragments = ceil_div(scales.bytes * fmt.block or k, _ENCODE_VALUES)
    params = EncodeParams(Rows.of(values), codes, scales, rows, fragments)
    return _prepare(
        encode_source(fmt, input_type), device, params, ceil_div(rows * fragments, THREADS)
    )


def decode_blocks(job: DecodeJob) -> int:
    """Counts the CTAs that a job takes."""
    threads = ceil_div(job.rows, _DECODE_ROWS) * ceil_div(job.values.bytes, _DECODE_BYTES)
    return ceil_div(threads, THREADS)


def decode(
    device: int, fmt: Format, output_type: str, first: DecodeJob, second: DecodeJob
) -> Launch:
    """Prepares one launch that decodes two matrices, either of which may have no rows."""
    blocks = decode_blocks(first) + decode_blocks(second)
    return _prepare(decode_source(fmt, output_type), device, DecodeParams(first, second), blocks)


def align(device: int, matrix: Tensor, destination: Rows) -> Launch:
    """Prepares the launch that copies a view to contiguous rows, padded with zeros."""
    rows, columns = matrix.shape
    params = AlignParams(matrix.data_ptr(), *matrix.stride(), rows, columns, destination)
    blocks = ceil_div(rows, _ALIGN_ROWS) * ceil_div(destination.bytes, _ALIGN_BYTES)
    return _prepare(align_source(matrix.element_size()), device, params, blocks)


def with_contiguous_columns(device: int, matrix: Tensor) -> Tensor:
    """Returns the matrix itself, or a copy if its columns are strided."""
    if matrix.stride(1) == 1 or matrix.numel() == 0:
        return matrix
    copy = matrix.new_empty(matrix.shape)
    align(device, matrix, Rows.of(copy))(current_stream(device))
    return copy


def _prepare(source: KernelSource, device: int, params: ctypes.Structure, blocks: int) -> Launch:
    return load_kernel(source, device).prepare(params, blocks, THREADS)
