"""Checks the arguments of a product and says what was expected. Only metadata is read."""

from __future__ import annotations

import itertools
import math
import numbers
from typing import Any

import torch
from torch import Tensor

from ssblast_gemm.gemm.formats.product import (
    ACTIVATIONS,
    GATE,
    Product,
    Shape,
    ShapeError,
    check_sizes,
)
from ssblast_gemm.gemm.formats.table import DTYPES, FLOAT_OUTPUTS, FORMATS, Format, dtype_name
from ssblast_gemm.gemm.frontend.call import ARRAYS, Call
from ssblast_gemm.gemm.frontend.scales import checked_block_scales, checked_scale

#: The least number that rounds to infinity.
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103
#: The formats outside `DTYPES`, which the types of a, b and b's block scales identify.
_MIXED = {
    (fmt.a, fmt.b, fmt.sides[1].sf): fmt for name, fmt in FORMATS.items() if name not in DTYPES
}


def check_product(call: Call) -> Product:
    """Checks a call whose arrays are tensors, and works out its format, shape and output type."""
    a, b, fmt = call.a, call.b, check_format(call)
    m, n, k = check_shapes(a, b, fmt, stacked=True)
    for name in ARRAYS:
        if isinstance(array := getattr(call, name), Tensor) and array.device != a.device:
            raise ValueError(f"a is on {a.device} but {name} is on {array.device}")
    batch, out_dtype = checked_batch(a, b, call.ends), _checked_output_type(call, fmt)
    _check_epilogue(call.bias, call.activation, b)

    integer = out_dtype is torch.int32
    alpha = check_factor(call.alpha, "alpha", integer)
    beta = check_factor(call.beta, "beta", integer)
    if beta != 0 and call.out is None:
        raise ValueError("beta multiplies out, so pass out= too")
    scales = dict.fromkeys(("sfa", "sfb", "scale_a", "scale_b"))
    factors = []
    for letter, operand, side in zip("ab", (a, b), fmt.sides, strict=True):
        if side.block:
            name = f"sf{letter}"
            scales[name] = checked_block_scales(getattr(call, name), name, operand, side)
        name = f"scale_{letter}"
        if isinstance(scale := getattr(call, name), Tensor):
            scales[name] = checked_scale(scale, name, operand, side)
        elif scale is not None:
            factors.append(check_factor(scale, name, integer))
    if factors or not integer:
        alpha = _checked_product_of([alpha, *factors])

    sfa, sfb, scale_a, scale_b = scales.values()
    product = Product(
        *(fmt, m, n, k, a, b, sfa, sfb, scale_a, scale_b, alpha, beta, out_dtype),
        bias=call.bias,
        activation=call.activation or "",
        batch=batch,
        ends=call.ends,
        clears_rest=call.ends is not None and call.out is None,
    )
    if call.out is not None:
        _check_out(call.out, product.out_shape)
    return product


def check_format(call: Call) -> Format:
    """Finds the format that the operands are in."""
    if mixed := [fmt for key, fmt in _MIXED.items() if key[:2] == (call.a.dtype, call.b.dtype)]:
        return _checked_mixed_format(call, mixed)
    if (call.a.dtype.itemsize == 1) != (call.b.dtype.itemsize == 1):
        raise TypeError(
            f"there is no format with a in {call.a.dtype} and b in {call.b.dtype}; quantised "
            "weights go in b, as float8_e4m3fn or float4_e2m1fn_x2, with a in bfloat16 or float16"
        )
    if (call.sfa is None) != (call.sfb is None):
        raise TypeError("a block-scaled format takes both sfa and sfb, and a dense one neither")
    fmt = DTYPES[dtype_name(call.a, call.b, call.sfa, call.atype, call.btype)]
    check_dtypes(call.a, call.b, fmt)
    if fmt.block and call.sfa is None:
        raise TypeError(f"{fmt.name} is block-scaled: pass its scales as sfa and sfb")
    return fmt


def _checked_mixed_format(call: Call, candidates: list[Format]) -> Format:
    a, b = call.a.dtype, call.b.dtype
    fmt = _MIXED.get((a, b, None if call.sfb is None else call.sfb.dtype))
    if fmt is None or call.sfa is not None:
        known = [
            f"{side.sf} for {side.name}" for _, side in (c.sides for c in candidates) if side.sf
        ]
        expected = f"sfb= alone, in {' or '.join(known)}" if known else "scale_a and scale_b"
        raise TypeError(f"a in {a} with b in {b} takes its scales as {expected}")
    if call.atype not in (None, fmt.a_element):
        raise TypeError(f"a is {fmt.a_element}, not {call.atype!r}")
    if call.btype not in (None, fmt.b_element, fmt.sides[1].name):
        raise TypeError(f"b is {fmt.b_element}, not {call.btype!r}")
    return fmt


def check_dtypes(a: Tensor, b: Tensor, fmt: Format) -> None:
    """Raises TypeError unless the operands have the format's dtypes."""
    for argument, found, expected in (("a", a.dtype, fmt.a), ("b", b.dtype, fmt.b)):
        if found != expected:
            raise TypeError(f"for {fmt.name}, {argument} must be {expected}, not {found}")


def check_shapes(a: Tensor, b: Tensor, fmt: Format, *, stacked: bool = False) -> Shape:
    """Checks that the operands' matrices fit together, and returns M, N and K."""
    shapes = f"{tuple(a.shape)} and {tuple(b.shape)}"
    expected = "expected a of shape (M, K) and b of shape (N, K)"
    if min(a.ndim, b.ndim) < 2 or (not stacked and max(a.ndim, b.ndim) > 2):
        raise ShapeError(f"{expected}, not {shapes}")
    m, a_columns = a.shape[-2:]
    n, b_columns = b.shape[-2:]
    k = fmt.k_of(a_columns)
    if fmt.weights and fmt.weights.bits < 8:
        if b_columns != fmt.weights.columns(k):
            stored = f"{fmt.weights.columns(k)} bytes a row"
            raise ShapeError(f"{expected}, packed in {stored}, not {shapes}")
    elif b_columns != a_columns:
        cure = f"; for a @ b, pass b.{'T' if b.ndim == 2 else 'mT'}" if a_columns == n else ""
        raise ShapeError(f"{expected}, not {shapes}{cure}")
    check_sizes(m, n, k)
    return m, n, k


def check_factor(value: Any, argument: str, integer: bool) -> float:
    """Converts a factor to a Python float, or to an int for an int32 output."""
    is_real = type(value) in (int, float) or isinstance(value, numbers.Real)
    if not is_real:
        raise TypeError(
            f"{argument} must be a real number, not {type(value).__name__}; "
            "a factor held in a tensor goes in scale_a"
        )
    # An integer or a fraction may be too large for a float.
    magnitude: Any = abs(value if isinstance(value, numbers.Rational) else float(value))
    if _FLOAT32_OVERFLOW <= magnitude < math.inf:
        raise ValueError(f"{argument} is used as a float32, so it must be under 3.4e38 in size")
    if not integer:
        return float(value)
    if not (-(2**31) <= value < 2**31 and value == int(value)):
        raise ValueError(
            f"with an int32 output, {argument} must be a 32-bit integer, not {value}; "
            "or pass out_dtype=torch.float32"
        )
    return int(value)


def _checked_product_of(factors: list[float]) -> float:
    """Multiplies alpha by the scales that are numbers, as the kernels take one float32 for all."""
    what = "alpha times the scales that are numbers" if factors[1:] else "alpha"
    product = math.prod(factors)
    if all(factors) and abs(product) < torch.finfo(torch.float32).smallest_normal:
        raise ValueError(f"{what} is used as a float32, so it must be at least 1.2e-38 in size")
    return check_factor(product, what, integer=False)


def _checked_output_type(call: Call, fmt: Format) -> torch.dtype:
    out_dtype = call.out_dtype
    if call.out is not None:
        if out_dtype is not None and out_dtype is not call.out.dtype:
            raise ValueError(f"out is {call.out.dtype} but out_dtype is {out_dtype}")
        out_dtype = call.out.dtype
    if out_dtype is None:
        out_dtype = fmt.out
    elif out_dtype is not fmt.out and out_dtype not in FLOAT_OUTPUTS:
        allowed = ", ".join(map(str, dict.fromkeys((fmt.out, *FLOAT_OUTPUTS))))
        raise ValueError(f"the output of {fmt.name} must be one of {allowed}, not {out_dtype}")
    for name in ("scale_a", "scale_b", "bias", "activation") if out_dtype is torch.int32 else ():
        if getattr(call, name) is not None:
            raise ValueError(f"{name} needs a floating-point output: pass out_dtype=torch.float32")
    return out_dtype


def checked_batch(a: Tensor, b: Tensor, ends: Tensor | None) -> tuple[int, ...]:
    """Works out the result's leading axes, of which groups have none."""
    shapes = f"{tuple(a.shape)} and {tuple(b.shape)}"
    if ends is None:
        axes = list(itertools.zip_longest(a.shape[-3::-1], b.shape[-3::-1], fillvalue=1))[::-1]
        if any(x != y and 1 not in (x, y) for x, y in axes):
            raise ShapeError(f"the leading axes of a and b must broadcast, but they are {shapes}")
        return tuple(y if x == 1 else x for x, y in axes)
    if (a.ndim, b.ndim) != (2, 3):
        raise ShapeError(f"expected a of shape (M, K) and b of shape (G, N, K), not {shapes}")
    if ends.dtype is not torch.int32:
        raise TypeError(f"ends must be torch.int32, not {ends.dtype}")
    if ends.shape != b.shape[:1]:
        raise ShapeError(
            f"ends must have shape {(len(b),)}, with the row at which each of b's groups ends, not "
            f"{tuple(ends.shape)}"
        )
    return ()


def _check_epilogue(bias: Tensor | None, activation: Any, b: Tensor) -> None:
    n = b.shape[-2]
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        names = ", ".join(map(repr, ACTIVATIONS))
        raise ValueError(f"activation must be None or one of {names}, not {activation!r}")
    if activation == GATE and n % 2:
        raise ShapeError(f"{GATE} takes the rows of b in pairs, so N must be even, not {n}")
    if bias is None:
        return
    if bias.dtype not in FLOAT_OUTPUTS:
        raise TypeError(f"bias must be float32, bfloat16 or float16, not {bias.dtype}")
    shapes = dict.fromkeys([(n,), tuple(b.shape[:-1])])
    if tuple(bias.shape) not in shapes:
        expected = " or ".join(map(str, shapes))
        raise ShapeError(f"bias must have shape {expected}, not {tuple(bias.shape)}")


def _check_out(out: Tensor, shape: tuple[int, ...]) -> None:
    if out.shape != shape:
        raise ShapeError(f"out must have shape {shape}, not {tuple(out.shape)}")
    if not out.is_contiguous() and _elements_overlap(out):
        raise ValueError(f"elements of out share memory: its strides are {out.stride()}")


def _elements_overlap(out: Tensor) -> bool:
    """Tells whether two have one address. With over two axes, any that interleave count as such."""
    axes = sorted(
        (step, size) for step, size in zip(out.stride(), out.shape, strict=True) if size > 1
    )
    if len(axes) == 2 and axes[0][0]:
        # The nearest pair with one address is lcm(strides) along a column and along a row.
        common = math.lcm(axes[0][0], axes[1][0])
        return all(common // step < size for step, size in axes)
    spans = itertools.accumulate((step * (size - 1) for step, size in axes), initial=0)
    return any(step <= span for (step, _), span in zip(axes, spans, strict=False))
