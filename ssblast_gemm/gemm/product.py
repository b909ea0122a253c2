"""A product of plain tensors: checks it, finds it an output, and runs it where it is."""

from __future__ import annotations

import torch
from torch import Tensor

from ssblast_gemm.gemm import dispatch, reference
from ssblast_gemm.gemm.validation import Product, check_product

_INPUTS = ("a", "b", "sfa", "sfb", "scale_a", "scale_b")


def run_product(product: Product, out: Tensor, tune: bool = True) -> str:
    """Writes the product to `out`, which overlaps no input, and names the kernel that ran."""
    if out.is_meta or product.m == 0 or product.n == 0:
        return "none"
    if out.is_cuda:
        return dispatch.multiply(product, out, out.get_device(), tune)
    if not out.is_cpu:
        raise ValueError(f"gemm runs on NVIDIA GPUs and on the CPU, not on {out.device}")
    reference.multiply(product, out)
    return "float64 on the CPU"


def gemm_on_tensors(
    a: Tensor,
    b: Tensor,
    sfa: Tensor | None,
    sfb: Tensor | None,
    out: Tensor | None,
    atype: str | None,
    btype: str | None,
    alpha: float,
    beta: float,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    product = check_product(
        a, b, sfa, sfb, out, atype, btype, alpha, beta, scale_a, scale_b, out_dtype
    )
    if out is None:
        out = a.new_empty((product.m, product.n), dtype=product.out_dtype)
    else:
        product = apart_from(product, out)
        torch.autograd.graph.increment_version(out)
    run_product(product, out)
    return out


def apart_from(product: Product, out: Tensor) -> Product:
    """The product with a copy of each input that writing `out` might change."""
    start, end = _span(out)
    for name in _INPUTS:
        tensor = getattr(product, name)
        if tensor is not None and tensor.data_ptr() < end and _span(tensor)[1] > start:
            bits = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor.detach()
            product = product._replace(**{name: bits.clone().view(tensor.dtype)})  # type: ignore[arg-type]
    return product


def _span(tensor: Tensor) -> tuple[int, int]:
    """The first address of a tensor, and one past its last."""
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize
