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

GATE = "silu_gate"
ACTIVATIONS = ("relu", "gelu", "silu", GATE)
#: A product's input arrays, with the number of axes that each has for one matrix.
MATRIX_AXES = {"a": 2, "b": 2, "sfa": 1, "sfb": 1, "scale_a": 2, "scale_b": 2, "bias": 1}

Shape = tuple[int, int, int]


class ShapeError(TypeError, ValueError):
    """A wrong shape. NumPy code expects a ValueError for that, and OpenGEMM code a TypeError."""


class Product(NamedTuple):
    """The checked arguments of `gemm` or `grouped_gemm`.

    After any leading axes, which broadcast, the arrays have the axes that `MATRIX_AXES` counts.
    `sfa` and `sfb` are flat. `scale_a` and `scale_b` have one row, one for each of the operand's,
    or one for each 128; and one column, or one for each 128 of K. Numbers are part of `alpha`.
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
    bias: Tensor | None = None
    activation: str = ""
    #: The leading axes of the result.
    batch: tuple[int, ...] = ()
    #: For groups, where the rows end that each matrix of b multiplies.
    ends: Tensor | None = None
    #: Whether rows that are in no group are set to zero, or else left alone.
    clears_rest: bool = False

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.batch, self.m, output_columns(self.n, self.activation))


def output_columns(n: int, activation: str | None) -> int:
    """Counts the columns of the result. A gate makes one of each two of the product's."""
    return n // 2 if activation == GATE else n


def check_sizes(m: int, n: int, k: int) -> None:
    """Raises ValueError unless M, N and K are within what the kernels can count."""
    if min(m, n, k) < 0 or max(m, n, k) > MAX_SIZE:
        raise ValueError(f"M, N and K must be from 0 to {MAX_SIZE}, not {m}, {n} and {k}")
