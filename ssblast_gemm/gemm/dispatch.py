"""Runs a checked product on its GPU: readies the operands, then hands addresses to the back end."""

from __future__ import annotations

import torch
from torch import Tensor

from ssblast_gemm.gemm import conversion
from ssblast_gemm.gemm.conversion import DecodeJob, Rows
from ssblast_gemm.gemm.first_use import checked_target
from ssblast_gemm.gemm.formats import TYPE_NAMES, ceil_div
from ssblast_gemm.gemm.launch import launch_gemm
from ssblast_gemm.gemm.operands import ALIGNMENT, Operand, Output, Scale
from ssblast_gemm.gemm.validation import Product
from ssblast_gemm.gemm.widening import Feed, feed_for
from ssblast_gemm.runtime import current_stream

_NO_SCALE = Scale()


def multiply(product: Product, out: Tensor, device: int, tune: bool) -> str:
    """Queues the product on the current stream, and returns the name of its GEMM kernel."""
    entry, m, n, k, a, b, sfa, sfb, scale_a, scale_b, alpha, beta, out_dtype = product
    feed = feed_for(entry, k, checked_target(device, entry.name, TYPE_NAMES[out_dtype]))
    # Copies may be freed once the kernel is queued: torch reuses memory in stream order.
    copies: list[Tensor] = []
    if feed.widened:
        first, second = _widened(product, feed, device, copies)
    else:
        first = _in_place_or_copied(a, sfa, _scale(scale_a), feed, device, copies)
        second = _in_place_or_copied(b, sfb, _scale(scale_b), feed, device, copies)
    row_stride, column_stride = out.stride()
    c = Output(out.data_ptr(), row_stride, column_stride, TYPE_NAMES[out_dtype])
    stream = current_stream(device)
    return launch_gemm(
        device, stream, feed.dtype, m, n, k, first, second, c, alpha, beta, tune=tune
    )


def _scale(scale: Tensor | None) -> Scale:
    if scale is None or scale.numel() == 0:
        return _NO_SCALE
    if scale.numel() == 1:
        return Scale(scale.data_ptr())
    varies_along_k = scale.ndim == 2 and scale.shape[1] > 1
    return Scale(scale.data_ptr(), scale.stride(0), scale.stride(1) if varies_along_k else 0)


def _in_place_or_copied(
    matrix: Tensor,
    block_scales: Tensor | None,
    scale: Scale,
    feed: Feed,
    device: int,
    copies: list[Tensor],
) -> Operand:
    microscales = 0 if block_scales is None else _block_scale_address(block_scales, copies)
    row_stride, column_stride = matrix.stride()
    address, pitch = matrix.data_ptr(), row_stride * matrix.itemsize
    if column_stride != 1 or pitch < feed.row_bytes or (address | pitch) % feed.alignment:
        pitch = feed.pitch
        address = _allocate(matrix.shape[0] * pitch, matrix, copies)
        conversion.align(device, matrix, Rows(address, pitch, pitch))
    return Operand(address, pitch, scale, 0, microscales)


def _widened(
    product: Product, feed: Feed, device: int, copies: list[Tensor]
) -> tuple[Operand, Operand]:
    entry, pitch = product.entry, feed.pitch

    def job(matrix: Tensor, block_scales: Tensor | None, address: int) -> DecodeJob:
        matrix = conversion.with_contiguous_columns(device, matrix)
        copies.append(matrix)
        scales = Rows()
        if block_scales is not None:
            per_row = ceil_div(product.k, entry.block)
            scales = Rows.blocked(_block_scale_address(block_scales, copies), per_row)
        values = Rows(address, pitch, feed.row_bytes)
        return DecodeJob(Rows.of(matrix), values, scales, matrix.shape[0])

    a_address = _allocate((product.m + product.n) * pitch, product.a, copies)
    b_address = a_address + product.m * pitch
    jobs = job(product.a, product.sfa, a_address), job(product.b, product.sfb, b_address)
    conversion.decode(device, entry, feed.dtype, *jobs)
    return (
        Operand(a_address, pitch, _scale(product.scale_a)),
        Operand(b_address, pitch, _scale(product.scale_b)),
    )


def _block_scale_address(scales: Tensor, copies: list[Tensor]) -> int:
    if not scales.is_contiguous() or scales.data_ptr() % ALIGNMENT:
        scales = scales.view(torch.uint8).clone(memory_format=torch.contiguous_format)
        copies.append(scales)
    return scales.data_ptr()


def _allocate(size: int, beside: Tensor, copies: list[Tensor]) -> int:
    copies.append(beside.new_empty(size, dtype=torch.uint8))
    return copies[-1].data_ptr()
