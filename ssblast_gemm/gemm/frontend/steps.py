"""Turns a checked product into launches: those that ready its operands, then the back end's."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ssblast_gemm.gemm.backend.first_use import checked_target
from ssblast_gemm.gemm.conversion import launches
from ssblast_gemm.gemm.conversion.launches import DecodeJob, Rows
from ssblast_gemm.gemm.descriptors.operands import ALIGNMENT, Arguments, Operand, Output, Scale
from ssblast_gemm.gemm.descriptors.records import GemmDesc, Types
from ssblast_gemm.gemm.formats.product import Product
from ssblast_gemm.gemm.formats.table import TYPE_NAMES
from ssblast_gemm.gemm.frontend.launch import launch_gemm
from ssblast_gemm.gemm.selection.widening import CACHE_LINE, Feed, feed_for
from ssblast_gemm.runtime import Launch, current_stream
from ssblast_gemm.runtime.integers import ceil_div, round_up


class Steps(NamedTuple):
    """The launches of one product. They hold addresses, and keep no tensor alive."""

    device: int
    conversions: tuple[Launch, ...]
    desc: GemmDesc
    arguments: Arguments

    def queue(self, tune: bool) -> str:
        """Launches them on the current stream, and names the GEMM kernel."""
        device, conversions, desc, arguments = self
        stream = current_stream(device)
        for launch in conversions:
            launch(stream)
        return launch_gemm(device, desc, arguments, tune=tune)


def multiply(product: Product, out: Tensor, device: int, tune: bool) -> str:
    """Queues the product, and names its GEMM kernel."""
    # Both stay alive until the launches are queued; torch then reuses memory in stream order.
    product = addressable(product, device)
    steps, _workspace = plan_steps(product, out, device)
    return steps.queue(tune)


def addressable(product: Product, device: int) -> Product:
    """Copies the unusual views that no step can read; without any, returns the product itself."""
    copies: dict[str, Any] = {}
    for name in ("a", "b") if product.fmt.bits < 8 or product.fmt.block else ():
        if (matrix := getattr(product, name)).stride(1) != 1:
            copies[name] = launches.with_contiguous_columns(device, matrix)
    for name in ("sfa", "sfb") if product.fmt.block else ():
        if not (scales := getattr(product, name)).is_contiguous() or scales.data_ptr() % ALIGNMENT:
            copies[name] = scales.view(torch.uint8).clone(memory_format=torch.contiguous_format)
    for name in ("scale_a", "scale_b"):
        # The kernels take a stride of 0 to mean a single value.
        if (scale := getattr(product, name)) is not None and 0 in scale.stride():
            copies[name] = scale.detach().clone(memory_format=torch.contiguous_format)
    return product._replace(**copies) if copies else product


def plan_steps(product: Product, out: Tensor, device: int) -> tuple[Steps, Tensor | None]:
    """Plans the steps of an addressable product, and allocates the workspace that they use."""
    fmt, m, n, k, a, b, sfa, sfb, scale_a, scale_b, alpha, beta, out_dtype = product
    feed = feed_for(fmt, k, checked_target(device, Types(fmt.name, TYPE_NAMES[out_dtype])))
    a_bytes, b_bytes = _copy_bytes(a, feed), _copy_bytes(b, feed)
    workspace = out.new_empty(a_bytes + b_bytes, dtype=torch.uint8) if a_bytes + b_bytes else None
    start = 0 if workspace is None else workspace.data_ptr()

    operands, conversions, jobs = [], [], []
    for matrix, block_scales, scale, copy in (
        (a, sfa, scale_a, start if a_bytes else None),
        (b, sfb, scale_b, start + a_bytes if b_bytes else None),
    ):
        microscales = 0 if block_scales is None else block_scales.data_ptr()
        if k == 0:
            operands.append(Operand(0, 0, Scale.of(scale)))
        elif copy is None:
            operands.append(Operand(*Rows.of(matrix)[:2], Scale.of(scale), 0, microscales))
        elif feed.widened:
            scales = Rows.blocked(microscales, ceil_div(k, fmt.block)) if fmt.block else Rows()
            values = Rows(copy, feed.pitch, feed.row_bytes)
            jobs.append(DecodeJob(Rows.of(matrix), values, scales, matrix.shape[0]))
            operands.append(Operand(copy, feed.pitch, Scale.of(scale)))
        else:
            conversions.append(launches.align(device, matrix, Rows(copy, feed.pitch, feed.pitch)))
            operands.append(Operand(copy, feed.pitch, Scale.of(scale), 0, microscales))
    if jobs:
        conversions.append(launches.decode(device, fmt, feed.dtype, *jobs))

    row_stride, column_stride = out.stride()
    c = Output(out.data_ptr(), row_stride, column_stride, TYPE_NAMES[out_dtype])
    arguments = Arguments(operands[0], operands[1], c, alpha, beta)
    desc = GemmDesc.of(feed.dtype, (m, n, k), arguments)
    return Steps(device, tuple(conversions), desc, arguments), workspace


def _copy_bytes(matrix: Tensor, feed: Feed) -> int:
    """Counts the bytes of the matrix's widened or aligned copy; 0 if it is loaded where it is."""
    address, pitch, _ = Rows.of(matrix)
    loadable = (
        matrix.stride(1) == 1
        and pitch >= feed.row_bytes
        and (address | pitch) % feed.alignment == 0
    )
    if loadable and not feed.widened:
        return 0
    return round_up(matrix.shape[0] * feed.pitch, CACHE_LINE)
