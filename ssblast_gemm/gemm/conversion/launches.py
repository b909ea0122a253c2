"""Builds and prepares the kernels that encode, decode and align rows.

The matrices must not be empty.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator
from ctypes import c_longlong, c_uint64
from typing import NamedTuple

from torch import Tensor

from ssblast_gemm.gemm.descriptors.operands import member_stride_of
from ssblast_gemm.gemm.formats.encoding import Block
from ssblast_gemm.gemm.formats.product import SCALE_BLOCK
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
from ssblast_gemm.runtime.integers import ceil_div, round_up

THREADS = 256
#: The most rows of a grid, each of which takes one member of a stack.
_GRID_ROWS = 65535
#: The one block whose float32 scales the kernel finds itself. Those of the others are given.
OWN_BLOCK = (1, SCALE_BLOCK)
_ENCODE_VALUES = 16
_DECODE_ROWS, _DECODE_BYTES = 4, 16
_ALIGN_ROWS, _ALIGN_BYTES = 32, 128
#: The sizes above, by their names in each kernel. A kernel fails to build if one differs.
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
    #: To the next matrix of a stack.
    member_stride: int = 0

    @classmethod
    def of(cls, matrix: Tensor) -> Rows:
        """Describes a matrix whose columns are contiguous, or a stack of them."""
        size = matrix.element_size()
        sizes = matrix.stride(-2), matrix.shape[-1], member_stride_of(matrix)
        return cls(matrix.data_ptr(), *(size * count for count in sizes))

    @classmethod
    def blocked(cls, address: int, scales_per_row: int, member_stride: int = 0) -> Rows:
        """Describes scales in the 128x4 blocked layout."""
        return cls(address, -1, scales_per_row, member_stride)

    def from_member(self, member: int) -> Rows:
        return self._replace(address=self.address + member * self.member_stride)


class DecodeJob(NamedTuple):
    """One matrix to decode: its codes, its scales, and where its values go."""

    codes: Rows = Rows()
    values: Rows = Rows()
    scales: Rows = Rows()
    rows: int = 0


_Rows = struct_of("Rows", (c_uint64, "address"), (c_longlong, "pitch bytes member_stride"))
_DecodeJob = struct_of("DecodeJob", (_Rows, "codes values scales"), (c_longlong, "rows"))
DecodeParams = struct_of("DecodeParams", (_DecodeJob, "first second"))
EncodeParams = struct_of(
    "EncodeParams", (_Rows, "values codes scales"), (c_longlong, "rows fragments_per_row")
)
AlignParams = struct_of(
    "AlignParams",
    (c_uint64, "source"),
    (c_longlong, "member_stride row_stride column_stride rows columns"),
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
def encode_fp8_source(element: str, input_type: str, scale_rows: int) -> KernelSource:
    """Writes a kernel that rounds values to fp8.

    The kernel is given one scale for each `scale_rows` rows. With 0, it finds its own scales.
    """
    scale = f"conversion::GivenScales<{scale_rows}>" if scale_rows else "small_floats::F32"
    arguments = f"conversion::{_INPUTS[input_type]}, small_floats::{element.upper()}, {scale}"
    name = f"encode_{input_type}_to_{element}" + (f"_given_{scale_rows}" if scale_rows else "")
    return _source(name, "encode", arguments, EncodeParams)


@functools.cache
def decode_source(fmt: Format, output_type: str) -> KernelSource:
    arguments = f"{_element_and_scale(fmt)}, conversion::{_OUTPUTS[output_type]}"
    return _source(f"decode_{fmt.name}_to_{output_type}", "decode", arguments, DecodeParams)


@functools.cache
def align_source(element_bytes: int) -> KernelSource:
    return _source(f"align_{8 * element_bytes}_bit", "align", str(element_bytes), AlignParams)


def all_sources(target: Target) -> list[KernelSource]:
    """Lists the conversion kernels of the formats in `DTYPES`, as the target runs them."""
    return [
        *(encode_source(fmt, input_type) for fmt in _CONVERTED for input_type in _INPUTS),
        *(encode_fp8_source("e4m3", input_type, 0) for input_type in _INPUTS),
        *(decode_source(fmt, "f32") for fmt in _CONVERTED),
        *(decode_source(fmt, wide_type(fmt, target)) for fmt in _CONVERTED),
        *(align_source(element_bytes) for element_bytes in (1, 2, 4)),
    ]


def encode(
    device: int, fmt: Format, input_type: str, values: Tensor, codes: Rows, scales: Rows
) -> Launch:
    """Prepares the launch that rounds values to a format's codes and scales."""
    k = scales.bytes * fmt.block or values.shape[1]
    return _encode(encode_source(fmt, input_type), device, values, codes, scales, k)


def encode_fp8(
    device: int,
    element: str,
    input_type: str,
    values: Tensor,
    codes: Rows,
    scales: Rows,
    block: Block,
) -> Launch:
    """Prepares the launch that rounds values to fp8. It writes the scales only of `OWN_BLOCK`."""
    k = values.shape[1]
    scale_rows = block[0] if block else 1
    if block == OWN_BLOCK:
        k, scale_rows = round_up(k, SCALE_BLOCK), 0
    source = encode_fp8_source(element, input_type, scale_rows)
    return _encode(source, device, values, codes, scales if block else scales._replace(pitch=0), k)


def _encode(
    source: KernelSource, device: int, values: Tensor, codes: Rows, scales: Rows, padded_k: int
) -> Launch:
    rows, fragments = len(values), ceil_div(padded_k, _ENCODE_VALUES)
    params = EncodeParams(Rows.of(values), codes, scales, rows, fragments)
    return _prepare(source, device, params, ceil_div(rows * fragments, THREADS))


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


def decode_all(
    device: int, fmt: Format, output_type: str, jobs: list[tuple[DecodeJob, int]]
) -> list[Launch]:
    """Prepares the launches for up to two stacks, each given with its number of members."""
    if len(jobs) == 2 and jobs[0][1] == jobs[1][1] == 1:
        return [decode(device, fmt, output_type, jobs[0][0], jobs[1][0])]

    def params(job: DecodeJob, first: int) -> ctypes.Structure:
        return DecodeParams((*(rows.from_member(first) for rows in job[:3]), job.rows))

    return [
        launch
        for job, members in jobs
        for launch in _prepare_stack(
            decode_source(fmt, output_type),
            device,
            functools.partial(params, job),
            decode_blocks(job),
            members,
        )
    ]


def align(device: int, matrix: Tensor, destination: Rows) -> list[Launch]:
    """Prepares the launches that copy a view, or a stack, to contiguous rows padded with zeros."""
    stack = matrix if matrix.ndim == 3 else matrix[None]
    members, rows, columns = stack.shape

    def params(first: int) -> ctypes.Structure:
        source = stack[first].data_ptr(), *stack.stride(), rows, columns
        return AlignParams(*source, destination.from_member(first))

    blocks = ceil_div(rows, _ALIGN_ROWS) * ceil_div(destination.bytes, _ALIGN_BYTES)
    return list(_prepare_stack(align_source(matrix.itemsize), device, params, blocks, members))


def with_contiguous_columns(device: int, matrix: Tensor) -> Tensor:
    """Returns the matrix or stack itself, or a copy if its columns are strided."""
    if matrix.stride(-1) == 1 or matrix.numel() == 0:
        return matrix
    copy = matrix.new_empty(matrix.shape)
    for launch in align(device, matrix, Rows.of(copy)):
        launch(current_stream(device))
    return copy


def _prepare(source: KernelSource, device: int, params: ctypes.Structure, blocks: int) -> Launch:
    return load_kernel(source, device).prepare(params, blocks, THREADS)


def _prepare_stack(
    source: KernelSource,
    device: int,
    params: Callable[[int], ctypes.Structure],
    blocks: int,
    members: int,
) -> Iterator[Launch]:
    """Prepares a stack's launches. `params(first)` is the argument from member `first` on."""
    for first in range(0, members, _GRID_ROWS):
        grid = blocks, min(members - first, _GRID_ROWS)
        yield load_kernel(source, device).prepare(params(first), grid, THREADS)
