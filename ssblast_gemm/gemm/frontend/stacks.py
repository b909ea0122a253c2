"""Reduces a batch to the one leading axis that the kernels take, or where it can, to none."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from ssblast_gemm.gemm.conversion.exchange import copyable
from ssblast_gemm.gemm.formats.product import MATRIX_AXES, MAX_SIZE, Product


def flattened(product: Product, out: Tensor) -> tuple[Product, Tensor]:
    """Reshapes a batch and its output to at most one leading axis. The batch must not be empty.

    Like `torch.matmul`, it copies an array whose leading axes have no common stride.
    """
    if not product.batch:
        return product, out
    arrays: dict[str, Any] = {
        name: _with_one_axis(array, product.batch, axes)
        for name, axes in MATRIX_AXES.items()
        if (array := getattr(product, name)) is not None
    }
    out = _with_one_axis(out.detach(), product.batch, 2)
    product = product._replace(batch=tuple(out.shape[:-2]), **arrays)
    if not (product.batch and _is_one_tall_product(product, out)):
        return product, out
    a, scale, out = product.a, product.scale_a, out.flatten(end_dim=1)
    scale = None if scale is None else scale.flatten(end_dim=-2)
    return product._replace(m=len(out), a=a.flatten(end_dim=1), scale_a=scale, batch=()), out


def _with_one_axis(array: Tensor, batch: tuple[int, ...], axes: int) -> Tensor:
    lead, own = array.shape[:-axes], array.shape[-axes:]
    if all(size == 1 or step == 0 for size, step in zip(lead, array.stride(), strict=False)):
        return array[(0,) * len(lead)]
    return copyable(array).expand(*batch, *own).reshape(math.prod(batch), *own).view(array.dtype)


def _is_one_tall_product(product: Product, out: Tensor) -> bool:
    """Tells whether the members share b, and their rows follow each other, as in a linear layer."""

    def follow(array: Tensor) -> bool:
        has_rows = array.ndim == 3 and array.shape[1] == product.m
        return has_rows and (product.m == 1 or array.stride(0) == product.m * array.stride(1))

    shares_b = all(
        (array := getattr(product, name)) is None or array.ndim == MATRIX_AXES[name]
        for name in ("b", "sfb", "scale_b", "bias")
    )
    scale = product.scale_a
    has_fitting_scales = product.sfa is None and (
        scale is None or scale.numel() == 1 or follow(scale)
    )
    is_countable = len(out) * product.m <= MAX_SIZE
    return shares_b and has_fitting_scales and is_countable and follow(product.a) and follow(out)
