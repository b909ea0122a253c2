"""Draws random arguments for `gemm` in any format, and checks a result against float64."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ssblast_gemm.gemm.conversion.quantization import as_stored, quantize, to_blocked
from ssblast_gemm.gemm.formats import reference
from ssblast_gemm.gemm.formats.product import Product, check_sizes
from ssblast_gemm.gemm.formats.table import DTYPES, SCALE_STORAGE, Format
from ssblast_gemm.gemm.frontend.validation import Call, check_product
from ssblast_gemm.runtime.integers import ceil_div

_CHECKED_ELEMENTS = 2**25  # of the result at one time


@dataclass(frozen=True)
class Sample:
    """The operands of one product. With `integers`, every kernel must sum them exactly."""

    a: Tensor
    b: Tensor
    sfa: Tensor | None
    sfb: Tensor | None
    atype: str
    btype: str
    integers: bool

    @property
    def arguments(self) -> dict[str, Any]:
        """Gives the operands as keyword arguments of `gemm`."""
        return {name: getattr(self, name) for name in ("a", "b", "sfa", "sfb", "atype", "btype")}

    def product(self, **options: Any) -> Product:
        """Checks the operands, with more of `gemm`'s arguments or others in their place."""
        return check_product(Call(**self.arguments | options))

    def error_ratio(self, result: Tensor, previous: Tensor | None = None, **options: Any) -> float:
        """Measures the worst element's error over its bound: at most 1 passes, and NaN gives Inf.

        `options` are those that `gemm` was given, and `previous` is what `out` held before.
        """
        product = self.product(out=result, **options)
        if result.numel() == 0:
            return 0.0
        a, b = reference.operand_values(product)
        worst = 0.0
        step = max(1, _CHECKED_ELEMENTS // product.n)
        for start in range(0, product.m, step):
            rows = slice(start, start + step)
            added = None if previous is None else product.beta * previous[rows].double()
            exact = product.alpha * (a[rows] @ b.T) + (0 if added is None else added)
            if self.integers or result.dtype is torch.int32:
                ratios = torch.where(result[rows] == _rounded(exact, result.dtype), 0.0, torch.inf)
            else:
                bound = reference.error_bound(product, a[rows], b, exact, added)
                ratios = (result[rows].double() - exact).abs() / bound
            worst = max(worst, ratios.nan_to_num(torch.inf, torch.inf).max().item())
        return worst


def random_sample(
    name: str,
    m: int,
    n: int,
    k: int,
    device: str | torch.device = "cuda",
    seed: int = 0,
    *,
    integers: bool = False,
) -> Sample:
    """Draws normally distributed operands, or small integers under power-of-two block scales."""
    check_sizes(m, n, k)
    fmt = DTYPES[name]
    generator = torch.Generator(device).manual_seed(seed)
    draw = _integer_operand if integers else _normal_operand
    a, sfa = draw(fmt, fmt.a_element, (m, k), generator)
    b, sfb = draw(fmt, fmt.b_element, (n, k), generator)
    return Sample(a, b, sfa, sfb, fmt.a_element, fmt.b_element, integers)


def _rounded(exact: Tensor, dtype: torch.dtype) -> Tensor:
    return exact.long().int() if dtype is torch.int32 else exact.to(dtype)


def _integers(low: int, high: int, shape: tuple[int, int], generator: torch.Generator) -> Tensor:
    return torch.randint(
        low, high + 1, shape, generator=generator, device=generator.device, dtype=torch.float32
    )


def _normal_operand(
    fmt: Format, element: str, shape: tuple[int, int], generator: torch.Generator
) -> tuple[Tensor, Tensor | None]:
    if fmt.out is torch.int32:
        limits = torch.iinfo(fmt.a)
        return _integers(limits.min, limits.max, shape, generator).to(fmt.a), None
    values = torch.randn(shape, generator=generator, device=generator.device, dtype=torch.float32)
    if not fmt.block:
        return as_stored(values, element), None
    packed, scales = quantize(values, fmt.name)
    return packed, to_blocked(scales)


def _integer_operand(
    fmt: Format, element: str, shape: tuple[int, int], generator: torch.Generator
) -> tuple[Tensor, Tensor | None]:
    stored = as_stored(_integers(0 if element == "u8" else -3, 3, shape, generator), element)
    if fmt.scale_element is None:
        return stored, None
    rows, k = shape
    scales = _integers(0, 2, (rows, ceil_div(k, fmt.block)), generator).exp2()
    return stored.view(fmt.a), to_blocked(scales.to(SCALE_STORAGE[fmt.scale_element]))
