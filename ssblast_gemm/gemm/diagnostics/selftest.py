"""Runs every format on one device and compares each element with float64."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ssblast_gemm.gemm.diagnostics.samples import random_sample
from ssblast_gemm.gemm.formats import reference
from ssblast_gemm.gemm.formats.product import Shape
from ssblast_gemm.gemm.formats.table import DTYPES
from ssblast_gemm.gemm.frontend import steps

# Whole tiles, ragged edges in every direction, and a long sum for a few rows.
_SHAPES = ((512, 768, 512), (257, 129, 130), (3, 256, 4096))


class Check(NamedTuple):
    """The outcome of one format on one shape."""

    name: str
    shape: Shape
    #: The kernel that ran.
    kernel: str
    #: The worst element's error over its bound; infinite if small integers were not exact.
    error_ratio: float
    passed: bool


def selftest_cases() -> list[tuple[str, Shape]]:
    """Lists the formats and shapes that `selftest` runs."""
    return [(name, shape) for name in DTYPES for shape in _SHAPES]


def selftest(device: str | torch.device | None = None) -> Iterator[Check]:
    """Runs each of `selftest_cases`, on the current GPU by default, else on the CPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    for name, shape in selftest_cases():
        worst = 0.0
        for integers in (True, False):
            sample = random_sample(name, *shape, device, integers=integers)
            product = sample.product()
            # Poisoned, so that an element that is never written fails.
            result = torch.full(shape[:2], 2**30, dtype=product.out_dtype, device=device)
            if result.is_cuda:
                kernel = steps.multiply(product, result, result.get_device(), tune=False).kernel
            else:
                kernel = "float64 on the CPU"
                reference.multiply(product, result)
            worst = max(worst, sample.error_ratio(result))
        yield Check(name, shape, kernel, worst, worst <= 1)
