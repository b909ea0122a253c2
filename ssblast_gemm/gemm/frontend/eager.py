"""Checks a product of plain tensors, finds it an output, and runs it on their device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ssblast_gemm.gemm.conversion.exchange import copyable
from ssblast_gemm.gemm.formats import reference
from ssblast_gemm.gemm.formats.product import MATRIX_AXES, Product
from ssblast_gemm.gemm.frontend import recent
from ssblast_gemm.gemm.frontend.call import Call
from ssblast_gemm.gemm.frontend.steps import multiply
from ssblast_gemm.gemm.frontend.validation import check_product
from ssblast_gemm.runtime.warning import warn

_INPUTS = (*MATRIX_AXES, "ends")


def gemm_on_tensors(call: Call, signature: recent.Signature | None = None) -> Tensor:
    """Runs the product. If `signature` is given, `recent.repeat` can then run it again."""
    product, out = check_product(call), call.out
    if out is None:
        out = call.a.new_empty(product.out_shape, dtype=product.out_dtype)
    else:
        product = apart_from(product, out)
        torch.autograd.graph.increment_version(out)
    if out.is_cpu:
        _warn_of_bad_ends(product)
        reference.multiply(product, out)
    elif not (out.is_cuda or out.is_meta):
        raise ValueError(f"gemm runs on NVIDIA GPUs and on the CPU, not on {out.device}")
    elif product.ends is not None and len(product.ends) == 0:
        return out.zero_() if product.clears_rest else out
    elif out.is_cuda and out.numel():
        queued = multiply(product, out, out.get_device(), tune=True)
        # If an array was copied, the steps point at memory that is about to be freed.
        if signature is not None and queued.is_direct and _is_in_place(queued.product, call):
            recent.remember(signature, queued.steps, out, queued.workspace)
    return out


def _is_in_place(product: Product, call: Call) -> bool:
    return all(
        (array := getattr(product, name)) is None
        or array.data_ptr() == getattr(call, name).data_ptr()
        for name in _INPUTS
    )


def _warn_of_bad_ends(product: Product) -> None:
    """Warns if `ends` falls or passes M. Only the CPU can: the host never reads a GPU's `ends`."""
    ends = [] if product.ends is None else product.ends.tolist()
    if ends != [rows.stop for rows in reference.group_rows(ends, product.m)]:
        warn(
            f"ends should rise from 0 to at most M = {product.m}; each is taken as at least the "
            "one before, and at most M"
        )


def apart_from(product: Product, out: Tensor) -> Product:
    """Copies each of the product's inputs that writing `out` might change."""
    start, end = _span(out)
    copies: dict[str, Any] = {}
    for name in _INPUTS:
        tensor = getattr(product, name)
        if tensor is not None and tensor.data_ptr() < end and _span(tensor)[1] > start:
            copies[name] = copyable(tensor).clone().view(tensor.dtype)
    return product._replace(**copies)


def _span(tensor: Tensor) -> tuple[int, int]:
    """Returns the first address of a tensor, and one past its last."""
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize
