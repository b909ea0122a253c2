"""Describes a product of tensors that has passed its checks, and the limits on its shape."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ssblast_gemm.gemm.formats.table import Format

#: The largest M, N or K: the kernels count in 32 bits, up to the end of the last tile.
MAX_SIZE = 2**31 - 1024
#: The span of K that shares one float32 scale, where there are scales along K.
SCALE_BLOCK = 128

Shape = tuple[int, int, int]


class ShapeError(TypeError, ValueError):
    """A wrong shape. NumPy code expects a ValueError for that, and OpenGEMM code a TypeError."""


class Product(NamedTuple):
    """The checked arguments of `alpha * (scale_a * a) @ (scale_b * b).T + beta * out`.

    `scale_a` and `scale_b` hold one value, or are (rows,), (rows, 1) or (rows, blocks of K).
    """

    fmt: Format
    m: int
    n: int
    k: int
    a: Tensor
    b: Tensor
    sfa: Tensor | None
    sfb: Tensor | None
    scale_a: Tensor | None
    scale_b: Tensor | None
    alpha: float
    beta: float
    out_dtype: torch.dtype


def check_sizes(m: int, n: int, k: int) -> None:
    """Raises ValueError unless M, N and K are within what the kernels can count."""
    if min(m, n, k) < 0 or max(m, n, k) > MAX_SIZE:
        raise ValueError(f"M, N and K must be from 0 to {MAX_SIZE}, not {m}, {n} and {k}")
