"""Checks a product of plain tensors, finds it an output, and runs it on their device."""

from __future__ import annotations

import torch
from torch import Tensor

from ssblast_gemm.gemm.formats import reference
from ssblast_gemm.gemm.formats.product import Product
from ssblast_gemm.gemm.frontend import recent
from ssblast_gemm.gemm.frontend.steps import addressable, plan_steps
from ssblast_gemm.gemm.frontend.validation import Call, check_product

_INPUTS = ("a", "b", "sfa", "sfb", "scale_a", "scale_b")


def gemm_on_tensors(call: Call, signature: recent.Signature | None = None) -> Tensor:
    """Runs the product. If `signature` is given, `recent.repeat` can then run it again."""
    checked = product = check_product(call)
    out = call.out
    if out is None:
        out = call.a.new_empty((product.m, product.n), dtype=product.out_dtype)
    else:
        product = apart_from(product, out)
        torch.autograd.graph.increment_version(out)
    if out.is_cuda and out.numel():
        product = addressable(product, out.get_device())
        steps, workspace = plan_steps(product, out, out.get_device())
        steps.queue(tune=True)
        # If an input was copied, the steps point at memory that is about to be freed.
        if signature is not None and product is checked:
            recent.remember(signature, steps, out, workspace)
    elif out.is_cpu:
        reference.multiply(product, out)
    elif not (out.is_cuda or out.is_meta):
        raise ValueError(f"gemm runs on NVIDIA GPUs and on the CPU, not on {out.device}")
    return out


def apart_from(product: Product, out: Tensor) -> Product:
    """Copies each of the product's inputs that writing `out` might change."""
    start, end = _span(out)
    for name in _INPUTS:
        tensor = getattr(product, name)
        if tensor is not None and tensor.data_ptr() < end and _span(tensor)[1] > start:
            bits = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor.detach()
            product = product._replace(**{name: bits.clone().view(tensor.dtype)})
    return product


def _span(tensor: Tensor) -> tuple[int, int]:
    """Returns the first address of a tensor, and one past its last."""
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize
