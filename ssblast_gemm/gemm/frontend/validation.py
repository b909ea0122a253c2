"""Checks the arguments of a product and says what was expected. Only metadata is read."""

from __future__ import annotations

import math
import numbers
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ssblast_gemm.gemm.conversion.exchange import as_tensor, check_writable
from ssblast_gemm.gemm.descriptors.operands import FP8_TYPES
from ssblast_gemm.gemm.formats.product import SCALE_BLOCK, Product, Shape, ShapeError, check_sizes
from ssblast_gemm.gemm.formats.table import DTYPES, FLOAT_OUTPUTS, Format, dtype_name
from ssblast_gemm.runtime.integers import ceil_div

#: The arguments of `gemm` that are arrays.
ARRAYS = ("a", "b", "sfa", "sfb", "out", "scale_a", "scale_b")


class Call(NamedTuple):
    """The arguments of `gemm`, in its order and not yet checked."""

    a: Any
    b: Any
    sfa: Any = None
    sfb: Any = None
    out: Any = None
    atype: str | None = None
    btype: str | None = None
    alpha: float = 1
    beta: float = 0
    scale_a: Any = None
    scale_b: Any = None
    out_dtype: torch.dtype | None = None


def with_tensors(call: Call) -> Call:
    """Replaces each of the call's arrays by a plain tensor, on the same memory where it can."""
    check_writable(call.out)
    given = (name for name in ARRAYS if name in ("a", "b") or getattr(call, name) is not None)
    tensors: dict[str, Any] = {name: as_tensor(getattr(call, name), name) for name in given}
    return call._replace(**tensors)


def check_product(call: Call) -> Product:
    """Checks a call whose arrays are tensors, and works out its format, shape and output type."""
    a, b, sfa, sfb, out, _, _, alpha, beta, scale_a, scale_b, out_dtype = call
    if (sfa is None) != (sfb is None):
        raise TypeError("a block-scaled format takes both sfa and sfb, and a dense one neither")
    fmt = check_format(call)
    m, n, k = check_shapes(a, b, fmt)
    device = a.device
    if b.device != device:
        raise ValueError(f"a is on {device} but b is on {b.device}")
    if sfa is not None and sfb is not None:
        _check_block_scales(sfa, "sfa", a, fmt)
        _check_block_scales(sfb, "sfb", b, fmt)

    if out is not None:
        _check_out(out, m, n, out_dtype, device)
        out_dtype = out.dtype
    if out_dtype is None:
        out_dtype = fmt.out
    elif out_dtype is not fmt.out and out_dtype not in FLOAT_OUTPUTS:
        allowed = ", ".join(map(str, dict.fromkeys((fmt.out, *FLOAT_OUTPUTS))))
        raise ValueError(f"the output of {fmt.name} must be one of {allowed}, not {out_dtype}")

    integer = out_dtype is torch.int32
    alpha, beta = check_factor(alpha, "alpha", integer), check_factor(beta, "beta", integer)
    if beta != 0 and out is None:
        raise ValueError("beta multiplies out, so pass out= too")
    for name, scale in (("scale_a", scale_a), ("scale_b", scale_b)):
        if integer and scale is not None:
            raise ValueError(f"{name} needs a floating-point output: pass out_dtype=torch.float32")
    if scale_a is not None:
        scale_a = _checked_scale(scale_a, "scale_a", a, fmt)
    if scale_b is not None:
        scale_b = _checked_scale(scale_b, "scale_b", b, fmt)
    return Product(fmt, m, n, k, a, b, sfa, sfb, scale_a, scale_b, alpha, beta, out_dtype)


def check_format(call: Call) -> Format:
    """Finds the format that the operands are in."""
    fmt = DTYPES[dtype_name(call.a, call.b, call.sfa, call.atype, call.btype)]
    check_dtypes(call.a, call.b, fmt)
    if fmt.block and call.sfa is None:
        raise TypeError(f"{fmt.name} is block-scaled: pass its scales as sfa and sfb")
    return fmt


def check_dtypes(a: Tensor, b: Tensor, fmt: Format) -> None:
    for argument, found, expected in (("a", a.dtype, fmt.a), ("b", b.dtype, fmt.b)):
        if found != expected:
            raise TypeError(f"for {fmt.name}, {argument} must be {expected}, not {found}")


def check_shapes(a: Tensor, b: Tensor, fmt: Format) -> Shape:
    """Checks that the operands fit together, and returns M, N and K."""
    a_shape, b_shape = a.shape, b.shape
    if len(a_shape) != 2 or len(b_shape) != 2 or a_shape[1] != b_shape[1]:
        transposed = len(a_shape) == len(b_shape) == 2 and a_shape[1] == b_shape[0]
        raise ShapeError(
            f"expected a of shape (M, K) and b of shape (N, K), not {tuple(a_shape)} and "
            f"{tuple(b_shape)}" + ("; for a @ b, pass b.T" if transposed else "")
        )
    m, n, k = a_shape[0], b_shape[0], fmt.k_of(a_shape[1])
    check_sizes(m, n, k)
    return m, n, k


def check_factor(value: Any, argument: str, integer: bool) -> float:
    """`alpha` or `beta` as a Python number."""
    if type(value) is not int and type(value) is not float:
        if not isinstance(value, numbers.Real):
            raise TypeError(
                f"{argument} must be a real number, not {type(value).__name__}; "
                "a factor held in a tensor goes in scale_a"
            )
        value = float(value)
    if not integer:
        return value
    if not (-(2**31) <= value < 2**31 and value == int(value)):
        raise ValueError(
            f"with an int32 output, {argument} must be a 32-bit integer, not {value}; "
            "or pass out_dtype=torch.float32"
        )
    return int(value)


def _check_block_scales(scales: Tensor, argument: str, operand: Tensor, fmt: Format) -> None:
    rows, k, device = len(operand), fmt.k_of(operand.shape[1]), operand.device
    if scales.dtype is not fmt.sf:
        raise TypeError(f"for {fmt.name}, {argument} must be {fmt.sf}, not {scales.dtype}")
    if scales.device != device:
        raise ValueError(f"a is on {device} but {argument} is on {scales.device}")
    expected = fmt.blocked_scale_count(rows, k)
    if scales.numel() < expected:
        raise ValueError(
            f"{argument} must hold {expected} scales in the 128x4 blocked layout, not "
            f"{scales.numel()}; to_blocked() makes that layout"
        )
    if expected and scales.shape == (rows, ceil_div(k, fmt.block)):
        warnings.warn(
            f"{argument} has the shape of scales that are not blocked yet, but is read as blocked: "
            f"pass to_blocked({argument}), or flatten it if it is blocked already",
            stacklevel=5,
        )


def _check_out(
    out: Tensor, m: int, n: int, out_dtype: torch.dtype | None, device: torch.device
) -> None:
    if out.shape != (m, n):
        raise ShapeError(f"out must have shape {(m, n)}, not {tuple(out.shape)}")
    if out.device != device:
        raise ValueError(f"a is on {device} but out is on {out.device}")
    if out_dtype is not None and out_dtype is not out.dtype:
        raise ValueError(f"out is {out.dtype} but out_dtype is {out_dtype}")
    if not out.is_contiguous() and _elements_overlap(m, n, *out.stride()):
        raise ValueError(f"elements of out share memory: its strides are {out.stride()}")


def _elements_overlap(m: int, n: int, row_stride: int, column_stride: int) -> bool:
    if row_stride == 0 or column_stride == 0:
        return (row_stride == 0 and m > 1) or (column_stride == 0 and n > 1)
    # The nearest pair with one address is lcm(strides) along a column and along a row.
    common = math.lcm(row_stride, column_stride)
    return common // row_stride < m and common // column_stride < n


def _checked_scale(scale: Tensor, argument: str, operand: Tensor, fmt: Format) -> Tensor:
    rows, k, device = len(operand), fmt.k_of(operand.shape[1]), operand.device
    if scale.dtype is not torch.float32:
        raise TypeError(f"{argument} must be torch.float32, not {scale.dtype}")
    if scale.device != device:
        raise ValueError(f"a is on {device} but {argument} is on {scale.device}")
    shape = scale.shape
    if scale.numel() == 1 or shape == (rows,) or shape == (rows, 1):
        return scale
    blocked = (rows, ceil_div(k, SCALE_BLOCK))
    if fmt.name in FP8_TYPES and shape == blocked:
        return scale
    if shape == (1, rows):
        return scale.T
    per_block = f", or one per row and 128 of K {blocked}" if fmt.name in FP8_TYPES else ""
    raise ShapeError(
        f"{argument} must hold one value, or one per row {(rows,)}{per_block}; "
        f"its shape is {tuple(shape)}"
    )
