"""Multiplies in float64, which is what `gemm` does on the CPU and what kernels are judged by."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ssblast_gemm.gemm.formats import encoding
from ssblast_gemm.gemm.formats.product import GATE, SCALE_BLOCK, Product
from ssblast_gemm.gemm.formats.table import SMALL_FLOATS, Format
from ssblast_gemm.runtime.integers import ceil_div

_CHUNK_ELEMENTS = 2**24  # of the float64 result held at one time
#: No activation is steeper than this, and a kernel's is off by this share of its argument.
_SLOPE, _ACTIVATION_ERROR = 1.13, 2**-20


class Piece(NamedTuple):
    """Some rows of one matrix of a product: its operands, decoded to float64 and scaled."""

    #: The index of these rows in the output.
    place: tuple[Any, ...]
    a: Tensor
    b: Tensor
    bias: Tensor | None

    def sums(self, alpha: float) -> Tensor:
        """Computes what the activation is applied to."""
        sums = (self.a @ self.b.T).mul_(alpha)
        return sums if self.bias is None else sums.add_(self.bias)


def pieces(product: Product) -> Iterator[Piece]:
    """Divides a product, whether a batch, groups or one matrix, into pieces of bounded size."""
    a_format, b_format = product.fmt.sides
    a = _decoded(product.a, product.sfa, product.scale_a, a_format, product.k)
    b = _decoded(product.b, product.sfb, product.scale_b, b_format, product.k)
    lead = product.batch if product.ends is None else b.shape[:-2]
    a, b = a.expand(*lead, -1, -1), b.expand(*lead, -1, -1)
    bias = None if product.bias is None else product.bias.detach().double().expand(*lead, -1)
    groups = None if product.ends is None else group_rows(product.ends.tolist(), product.m)
    step = max(1, _CHUNK_ELEMENTS // max(1, product.n))
    for member in itertools.product(*map(range, lead)):
        rows = range(product.m) if groups is None else groups[member[0]]
        for start in rows[::step]:
            own = slice(start, min(start + step, rows.stop))
            index = (*member, own) if groups is None else (own,)
            yield Piece(index, a[member][own], b[member], None if bias is None else bias[member])


def group_rows(ends: list[int], m: int) -> list[range]:
    """Lists each group's rows. An end counts as at least the one before, and at most `m`."""
    bounds = itertools.accumulate(ends, lambda last, end: min(max(end, last), m), initial=0)
    return list(itertools.starmap(range, itertools.pairwise(bounds)))


def activate(sums: Tensor, activation: str) -> Tensor:
    """Applies an activation, or none if its name is empty."""
    if activation == GATE:
        return functional.silu(sums[:, 0::2]) * sums[:, 1::2]
    return getattr(functional, activation)(sums) if activation else sums


def error_bound(product: Product, piece: Piece, sums: Tensor, added: Tensor | None) -> Tensor:
    """Computes the documented limit on each element's error, for a float output.

    `sums` are the piece's, and `added` is beta times the previous output.
    """
    epsilon = abs(product.alpha) * _sum_error(product.fmt, product.k)
    bound = (piece.a.abs() @ piece.b.abs().T).mul_(epsilon)
    if piece.bias is not None:
        bound += 2**-23 * (sums.abs() + piece.bias.abs())
    bound = activation_error(sums, bound, product.activation)
    exact = activate(sums, product.activation)
    if added is not None:
        bound += 2**-22 * added.abs()
        exact = exact + added
    output = torch.finfo(product.out_dtype)
    return bound + output.eps / 2 * (exact.abs() + bound + output.smallest_normal)


def activation_error(sums: Tensor, bound: Tensor, activation: str) -> Tensor:
    """Bounds the error after a kernel's activation of sums that are off by at most `bound`."""
    if activation in ("", "relu"):
        return bound
    own = _SLOPE * bound + _ACTIVATION_ERROR * sums.abs()
    if activation != GATE:
        return own
    gate, other = functional.silu(sums[:, 0::2]).abs(), bound[:, 1::2]
    return own[:, 0::2] * (sums[:, 1::2].abs() + other) + gate * other


@torch.inference_mode()  # so that it may write to any tensor, as a kernel does
def multiply(product: Product, out: Tensor) -> None:
    """Writes the product to `out`, summed in float64 and then rounded."""
    if product.fmt.name == "tf32":
        product = product._replace(a=_to_tf32(product.a), b=_to_tf32(product.b))
    out = out.detach().zero_() if product.clears_rest else out.detach()
    for piece in pieces(product):
        rows = out[piece.place]
        if out.dtype is torch.int32:
            # Exact, and wraps in the copy below as the kernels' sums do.
            values = piece.sums(1).long() * product.alpha
        else:
            values = activate(piece.sums(product.alpha), product.activation)
        if product.beta != 0:
            values += product.beta * rows.to(values.dtype)
        rows.copy_(values)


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


def _decoded(
    stored: Tensor, block_scales: Tensor | None, scale: Tensor | None, fmt: Format, k: int
) -> Tensor:
    """Decodes an operand to float64, with all its scales."""
    *lead, rows, _ = stored.shape
    if block_scales is not None:
        scales = encoding.unblock_scales(
            block_scales.view(torch.uint8), rows, ceil_div(k, fmt.block)
        )
        codes = stored.view(torch.uint8).flatten(end_dim=-2)
        values = encoding.dequantize_blocks(codes, scales.flatten(end_dim=-2), fmt, torch.float64)
        values = values[:, :k].reshape(*lead, rows, k)
    elif fmt.bits < 8:
        codes = encoding.unpack_codes(stored.flatten(end_dim=-2), fmt.bits, k)
        values = encoding.decode(codes, fmt.a_element).double().reshape(*lead, rows, k)
    else:
        values = stored.detach().double()
    if scale is None or values.numel() == 0:
        return values
    return values * encoding.spread_scales(scale.detach().double(), rows, k)
