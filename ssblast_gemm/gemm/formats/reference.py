"""Multiplies in float64, which is what `gemm` does on the CPU and what kernels are judged by."""

from __future__ import annotations

import torch
from torch import Tensor

from ssblast_gemm.gemm.formats import encoding
from ssblast_gemm.gemm.formats.product import SCALE_BLOCK, Product
from ssblast_gemm.gemm.formats.table import SMALL_FLOATS, Format
from ssblast_gemm.runtime.integers import ceil_div

_CHUNK_ELEMENTS = 2**24  # of the float64 result held at one time


def operand_values(product: Product) -> tuple[Tensor, Tensor]:
    """Decodes the two operands to float64, with all their scales."""
    return _decoded_pair(product, product.a, product.b)


def error_bound(
    product: Product, a: Tensor, b: Tensor, exact: Tensor, added: Tensor | None
) -> Tensor:
    """Computes the documented limit on each element's distance from `exact`, for a float output.

    `a` and `b` are rows of `operand_values`, and `added` is beta times the previous output.
    """
    bound = (a.abs() @ b.abs().T).mul_(abs(product.alpha) * _sum_error(product.fmt, product.k))
    if added is not None:
        bound += 2**-22 * added.abs()
    output = torch.finfo(product.out_dtype)
    return bound + output.eps / 2 * (exact.abs() + bound + output.smallest_normal)


def multiply(product: Product, out: Tensor) -> None:
    """Writes the product to `out`, summed in float64 and then rounded."""
    a, b = product.a, product.b
    if product.fmt.name == "tf32":
        a, b = _to_tf32(a), _to_tf32(b)
    a, b = _decoded_pair(product, a, b)
    step = max(1, _CHUNK_ELEMENTS // max(1, product.n))
    for start in range(0, product.m, step):
        rows = out.detach()[start : start + step]
        sums = a[start : start + step] @ b.T
        if out.dtype is torch.int32:
            sums = sums.long()  # exact, and wraps in the copy below as the kernels' sums do
        sums *= product.alpha
        if product.beta != 0:
            sums += product.beta * rows.to(sums.dtype)
        rows.copy_(sums)


def _sum_error(fmt: Format, k: int) -> float:
    """Bounds the error of a sum before it is rounded to the output, relative to |A| |B|^T."""
    if fmt.out is torch.int32:
        return 2**-21  # the sum is exact; only a float epilogue rounds
    error = (k + 8) * 2**-23
    if fmt.name == "tf32":
        return error + 2**-9
    if fmt.a_element in SMALL_FLOATS and not fmt.block:
        # Hopper's and Ada's fp8 accumulators keep 13 fraction bits, between promotions.
        return error + (min(k, SCALE_BLOCK) + 4) * 2**-13
    return error


def _to_tf32(values: Tensor) -> Tensor:
    bits = values.view(torch.int32)
    nearest_even = (bits + 0xFFF + (bits >> 13 & 1)) & ~0x1FFF
    return torch.where(values.isnan(), values, nearest_even.view(torch.float32))


def _decoded_pair(product: Product, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return (
        _decoded(a, product.sfa, product.scale_a, product.fmt, product.k),
        _decoded(b, product.sfb, product.scale_b, product.fmt, product.k),
    )


def _decoded(
    stored: Tensor, block_scales: Tensor | None, scale: Tensor | None, fmt: Format, k: int
) -> Tensor:
    if block_scales is not None:
        shape = stored.shape[0], ceil_div(k, fmt.block)
        scales = encoding.unblock_scales(block_scales.view(torch.uint8), *shape)
        values = encoding.dequantize_blocks(stored.view(torch.uint8), scales, fmt, torch.float64)
    elif fmt.bits < 8:
        codes = encoding.unpack_codes(stored, fmt.bits, k)
        values = encoding.decode(codes, fmt.a_element).double()
    else:
        values = stored.detach().double()
    if scale is None or values.numel() == 0:
        return values
    factors = scale.detach().double().reshape(scale.shape[0] if scale.ndim else 1, -1)
    if factors.shape[1] > 1:
        factors = factors.repeat_interleave(SCALE_BLOCK, dim=1)[:, :k]
    return values * factors
