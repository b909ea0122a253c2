"""Draws random arguments for `gemm` in any format, and checks a result against float64."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ssblast_gemm.gemm.conversion.exchange import copyable
from ssblast_gemm.gemm.conversion.quantization import as_stored, encode_matrix, to_blocked
from ssblast_gemm.gemm.formats import reference
from ssblast_gemm.gemm.formats.product import Product, check_sizes
from ssblast_gemm.gemm.formats.table import FORMATS, SCALE_STORAGE, Format
from ssblast_gemm.gemm.frontend.call import Call
from ssblast_gemm.gemm.frontend.validation import check_product
from ssblast_gemm.runtime.integers import ceil_div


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
        worst = 0.0
        for piece in reference.pieces(product):
            found, sums = result[piece.place], piece.sums(product.alpha)
            added = None if previous is None else product.beta * previous[piece.place].double()
            exact = reference.activate(sums, product.activation) + (0 if added is None else added)
            if (self.integers and product.activation in ("", "relu")) or found.dtype is torch.int32:
                ratios = torch.where(found == _rounded(exact, found.dtype), 0.0, torch.inf)
            else:
                bound = reference.error_bound(product, piece, sums, added)
                ratios = (found.double() - exact).abs() / bound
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
    batches: tuple[tuple[int, ...], tuple[int, ...]] = ((), ()),
) -> Sample:
    """Draws normally distributed operands, or small integers under power-of-two block scales.

    `batches` are the leading axes of a and b.
    """
    check_sizes(m, n, k)
    fmt = FORMATS[name]
    generator = torch.Generator(device).manual_seed(seed)
    draw = _integer_operand if integers else _normal_operand
    (a, sfa), (b, sfb) = (
        _stacked([draw(side, element, (rows, k), generator) for _ in range(math.prod(lead))], lead)
        for side, element, rows, lead in zip(
            fmt.sides, (fmt.a_element, fmt.b_element), (m, n), batches, strict=True
        )
    )
    return Sample(a, b, sfa, sfb, fmt.a_element, fmt.b_element, integers)


def _stacked(
    operands: list[tuple[Tensor, Tensor | None]], lead: tuple[int, ...]
) -> tuple[Tensor, Tensor | None]:
    def stack(arrays: list[Tensor]) -> Tensor:
        return torch.stack([copyable(x) for x in arrays]).unflatten(0, lead).view(arrays[0].dtype)

    if not lead:
        return operands[0]
    scales = [each for _, each in operands if each is not None]
    return stack([each for each, _ in operands]), stack(scales) if scales else None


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
    packed, scales = encode_matrix(values, fmt.name)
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
