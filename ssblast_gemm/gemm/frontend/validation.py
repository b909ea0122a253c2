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
from ssblast_gemm.gemm.formats.table import (
    DTYPES,
    FLOAT_OUTPUTS,
    SCALE_TILE_COLUMNS,
    SCALE_TILE_ROWS,
    Format,
    dtype_name,
)
from ssblast_gemm.runtime.integers import ceil_div

#: The arguments of `gemm` that are arrays.
ARRAYS = ("a", "b", "sfa", "sfb", "out", "scale_a", "scale_b")
#: The least number that rounds to infinity.
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103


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
    """Raises TypeError unless the operands have the format's dtypes."""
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
    """Converts `alpha` or `beta` to a Python float, or to an int for an int32 output."""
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
    if expected and scales.numel() > expected and not _start_with_its_own(scales, operand, fmt):
        raise ValueError(
            f"{argument} holds {scales.numel()} scales, not the {expected} of {rows} x {k} values. "
            "If the operand was cut along K, cut its scales likewise before to_blocked(); if its "
            f"own come first, pass {argument}.flatten()[:{expected}]"
        )
    if expected and scales.shape == (rows, ceil_div(k, fmt.block)):
        warnings.warn(
            f"{argument} has the shape of scales that are not blocked yet, but is read as blocked: "
            f"pass to_blocked({argument}), or flatten it if it is blocked already",
            stacklevel=5,
        )


def _start_with_its_own(scales: Tensor, operand: Tensor, fmt: Format) -> bool:
    """Tells whether blocked scales that are too many cannot be those of a longer K.

    Such scales would be misread from the second tile of rows on. Any other surplus comes after the
    operand's own scales, and OpenGEMM programs may pass it with a contiguous operand.
    """
    rows, columns = operand.shape
    row_tiles = ceil_div(rows, SCALE_TILE_ROWS)
    own = fmt.blocked_scale_count(1, fmt.k_of(columns))  # for one tile of rows
    if not operand.is_contiguous():
        return False
    stored_rows = (operand.untyped_storage().nbytes() - operand.storage_offset()) // columns
    if row_tiles == 1 or scales.numel() == own * ceil_div(stored_rows, SCALE_TILE_ROWS):
        return True  # One tile, or the first rows of a matrix with all of that matrix's scales.
    tile = SCALE_TILE_ROWS * SCALE_TILE_COLUMNS
    longer = range(own + tile, scales.numel() // row_tiles + 1, tile)
    return all(scales.numel() % count for count in longer)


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
