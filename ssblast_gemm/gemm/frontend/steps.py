"""Turns a checked product into launches: any copies of its operands, and then the GEMM."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ssblast_gemm.gemm.backend.first_use import checked_target
from ssblast_gemm.gemm.conversion import launches
from ssblast_gemm.gemm.conversion.launches import DecodeJob, Rows
from ssblast_gemm.gemm.descriptors.operands import (
    ALIGNMENT,
    Arguments,
    Bias,
    Operand,
    Output,
    Scale,
    Stack,
    member_stride_of,
)
from ssblast_gemm.gemm.descriptors.records import GemmDesc
from ssblast_gemm.gemm.families import FAMILIES
from ssblast_gemm.gemm.formats.product import Product
from ssblast_gemm.gemm.formats.table import SCALE_TILE_ROWS, TYPE_NAMES, Format
from ssblast_gemm.gemm.frontend.launch import launch_gemm
from ssblast_gemm.gemm.frontend.stacks import flattened
from ssblast_gemm.gemm.selection.widening import CACHE_LINE, Feed, feeds_for
from ssblast_gemm.runtime import Launch, current_stream
from ssblast_gemm.runtime.integers import ceil_div, round_up


class Steps(NamedTuple):
    """The launches of one product. They hold addresses, and keep no tensor alive."""

    device: int
    conversions: tuple[Launch, ...]
    desc: GemmDesc
    arguments: Arguments

    def queue(self, tune: bool) -> str:
        """Queues the launches on the current stream, and names the GEMM kernel."""
        device, conversions, desc, arguments = self
        stream = current_stream(device)
        for launch in conversions:
            launch(stream)
        return launch_gemm(device, desc, arguments, tune=tune)


class Queued(NamedTuple):
    """A product that has been queued."""

    kernel: str
    steps: Steps
    workspace: Tensor | None
    #: The product as the steps read it. It may hold copies, which are freed with it.
    product: Product
    #: Whether the steps write to the output itself.
    is_direct: bool


def multiply(product: Product, out: Tensor, device: int, tune: bool) -> Queued:
    """Queues a product whose output is not empty."""
    # Copies stay alive until the launches are queued; torch then reuses memory in stream order.
    product, target = flattened(product, out)
    product = _addressable(product, device)
    steps, workspace = _plan_steps(product, target, device)
    kernel, is_direct = steps.queue(tune), target.data_ptr() == out.data_ptr()
    if not is_direct:
        out.detach().copy_(target.view(out.shape))
    return Queued(kernel, steps, workspace, product, is_direct)


class _Side(NamedTuple):
    """One operand, or a stack of them, with its scales."""

    fmt: Format
    matrix: Tensor
    block_scales: Tensor | None
    scale: Tensor | None

    @property
    def members(self) -> int:
        """Counts the different matrices that the operand's values and block scales make."""
        arrays = ((self.matrix, 2), (self.block_scales, 1))
        return max(
            len(x) if x is not None and member_stride_of(x, axes) else 1 for x, axes in arrays
        )

    def operand(self, k: int, may_transpose: bool) -> Operand:
        """Describes the operand where it lies.

        With `may_transpose`, a 16-bit operand whose columns are contiguous counts as transposed.
        """
        matrix, size = self.matrix, self.matrix.itemsize
        rows = matrix.shape[-2]
        row_stride, column_stride = matrix.stride()[-2:]
        operand = Operand(0, 0, Scale.of(self.scale, rows))
        if k == 0:
            return operand
        if self.block_scales is not None:
            operand = operand._replace(
                microscales=self.block_scales.data_ptr(),
                microscale_pitch=self.fmt.blocked_scale_count(SCALE_TILE_ROWS, k),
                microscale_stride=member_stride_of(self.block_scales, 1),
            )
        is_turned = size == 2 and row_stride == 1 and column_stride >= max(rows, 2)
        stride = member_stride_of(matrix) * size
        is_aligned = (matrix.data_ptr() | column_stride * size | stride) % ALIGNMENT == 0
        transposed = may_transpose and is_turned and is_aligned
        return operand._replace(
            address=matrix.data_ptr(),
            pitch=size * (column_stride if transposed else row_stride),
            member_stride=stride,
            transposed=transposed,
        )

    def copy_bytes(self, feed: Feed) -> int:
        """Counts the bytes of the operand's widened or aligned copy; 0 if it needs none."""
        address, pitch, _, stride = Rows.of(self.matrix)
        is_aligned = (address | pitch | stride) % feed.alignment == 0
        if (
            self.matrix.stride(-1) == 1
            and pitch >= feed.row_bytes
            and is_aligned
            and not feed.widened
        ):
            return 0
        return round_up(self.members * self.matrix.shape[-2] * feed.pitch, CACHE_LINE)


def _addressable(product: Product, device: int) -> Product:
    """Copies the unusual views that no step can read."""
    copies: dict[str, Any] = {}
    for name, fmt in zip("ab", product.fmt.sides, strict=True):
        # Whatever may be widened.
        if fmt.bits < 8 or fmt.block or fmt is product.fmt.weights:
            copies[name] = launches.with_contiguous_columns(device, getattr(product, name))
    for name, alignment in (("sfa", ALIGNMENT), ("sfb", ALIGNMENT), ("bias", 1), ("ends", 1)):
        array = getattr(product, name)
        if array is not None and (
            array.stride(-1) != 1 or (array.data_ptr() | member_stride_of(array, 1)) % alignment
        ):
            copies[name] = array.detach().clone(memory_format=torch.contiguous_format)
    return product._replace(**copies)


def _plan_steps(product: Product, out: Tensor, device: int) -> tuple[Steps, Tensor | None]:
    """Plans the steps of an addressable product, and allocates the workspace that they use."""
    fmt, m, n, k, a, b, sfa, sfb, scale_a, scale_b = product[:10]
    sides = _Side(fmt.sides[0], a, sfa, scale_a), _Side(fmt.sides[1], b, sfb, scale_b)
    # TMA cannot start a transposed tile at any row, as a group does.
    may_transpose_a = product.ends is None and not fmt.weights
    operands = [sides[0].operand(k, may_transpose_a), sides[1].operand(k, True)]
    in_place = _arguments(product, operands, out)
    desc = GemmDesc.of(fmt.name, (m, n, k), in_place)
    target = checked_target(device, desc.types)
    feeds = feeds_for(fmt, desc, target)
    reads_transposed = FAMILIES[target.family].reads_transposed
    sizes = [
        0 if operand.transposed and reads_transposed else side.copy_bytes(feed)
        for side, feed, operand in zip(sides, feeds, operands, strict=True)
    ]
    if not any(sizes):
        return Steps(device, (), desc._replace(dtype=feeds[0].dtype), in_place), None

    workspace = out.new_empty(sum(sizes), dtype=torch.uint8)
    conversions, jobs = [], []
    for index, (side, feed) in enumerate(zip(sides, feeds, strict=True)):
        if not sizes[index]:
            continue
        operand, rows, members = operands[index], side.matrix.shape[-2], side.members
        address = workspace.data_ptr() + sum(sizes[:index])
        copy = Rows(address, feed.pitch, feed.pitch, rows * feed.pitch if members > 1 else 0)
        if feed.widened:
            per_row = ceil_div(k, side.fmt.block) if side.fmt.block else 0
            scales = Rows.blocked(operand.microscales, per_row, operand.microscale_stride)
            job = DecodeJob(Rows.of(side.matrix), copy._replace(bytes=feed.row_bytes), scales, rows)
            jobs.append((job, members))
            operand = Operand(0, 0, operand.scale)
        else:
            stack = side.matrix.expand(members, -1, -1) if side.matrix.ndim == 2 else side.matrix
            conversions += launches.align(device, stack[:members], copy)
        operands[index] = operand._replace(
            address=address, pitch=feed.pitch, member_stride=copy.member_stride, transposed=False
        )
    conversions += launches.decode_all(device, fmt.sides[1], feeds[1].dtype, jobs)
    arguments = _arguments(product, operands, out)
    desc = GemmDesc.of(feeds[0].dtype, (m, n, k), arguments)
    return Steps(device, tuple(conversions), desc, arguments), workspace


def _arguments(product: Product, operands: list[Operand], out: Tensor) -> Arguments:
    out_type, bias, ends = TYPE_NAMES[product.out_dtype], product.bias, product.ends
    return Arguments(
        operands[0],
        operands[1],
        Output(out.data_ptr(), out.stride(-2), out.stride(-1), out_type, member_stride_of(out)),
        product.alpha,
        product.beta,
        Bias()
        if bias is None
        else Bias(bias.data_ptr(), member_stride_of(bias, 1), dtype=TYPE_NAMES[bias.dtype]),
        product.activation,
        Stack(members=math.prod(product.batch))
        if ends is None
        else Stack(ends.data_ptr(), len(ends), product.clears_rest),
    )
