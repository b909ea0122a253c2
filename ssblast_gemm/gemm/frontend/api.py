"""Implements `gemm` and `grouped_gemm`: a call goes to tracing, a recent launch or eager.py."""

from __future__ import annotations

from typing import Any

from ssblast_gemm.gemm.conversion.exchange import hand_back
from ssblast_gemm.gemm.formats.table import torch_dtype_of
from ssblast_gemm.gemm.frontend import recent, tracing
from ssblast_gemm.gemm.frontend.call import ARRAYS, Call, with_tensors
from ssblast_gemm.gemm.frontend.eager import gemm_on_tensors
from ssblast_gemm.gemm.frontend.gradients import dropped_gradients, needs_gradient, warn_of
from ssblast_gemm.runtime.arrays import array_kind, on_stream_of
from ssblast_gemm.runtime.tracing import is_traced
from ssblast_gemm.runtime.tracking import is_transforming

_OPTIONS = ("atype", "btype", "alpha", "beta", "out_dtype", "activation")


def gemm(
    a: Any,
    b: Any,
    sfa: Any = None,
    sfb: Any = None,
    out: Any = None,
    atype: str | None = None,
    btype: str | None = None,
    *,
    alpha: float = 1,
    beta: float = 0,
    scale_a: Any = None,
    scale_b: Any = None,
    out_dtype: Any = None,
    bias: Any = None,
    activation: str | None = None,
) -> Any:
    """Computes `activation(alpha * a @ b.T + bias) + beta * out`.

    The operands are in one of the formats of `DTYPES`, or `a` is e5m2 and `b` e4m3, or `a` is
    bfloat16 or float16 and `b` is quantised weights in e4m3, nvfp4 or mxfp4.

    On a GPU the work is queued on the current stream. No gradient is recorded: in grad mode, an
    input that requires one draws a warning, and such an `out` is an error.

    Args:
        a: (..., M, K) torch, CuPy or NumPy array, with any strides. fp6 and fp4 are packed along K.
        b: (..., N, K), likewise. The leading axes of the two broadcast.
        sfa, sfb: The scales of nvfp4, mxfp8 and mxfp4, in the layout of `to_blocked`, after their
            operand's leading axes.
        out: An array of the result's shape to write to. It is not read if `beta` is 0.
        atype: What a uint8 `a` holds: "u8", "e3m2", "e2m3" or "e2m1".
        btype: What `b` holds. It defaults to `atype` if both have the same dtype.
        alpha, beta: Numbers; integers if the output is int32.
        scale_a, scale_b: Factors of the operands: a number, or float32 on their device. That is one
            value, or after the operand's leading axes one per matrix, one per row, or for e4m3 and
            e5m2 one per row and 128 of K or one per 128 x 128 block. A shape that could mean two
            of these is refused.
        out_dtype: float32, bfloat16 or float16, or int32 for integer operands. The default is
            that of `out`, or else the format's; with quantised weights, that of `a`.
        bias: (N,), or with `b`'s leading axes. It is added in float32.
        activation: "relu", "gelu", "silu", or "silu_gate", which is silu(c[:, 0::2]) * c[:, 1::2]
            and has N / 2 columns.

    Returns:
        `out`, or a new row-major array of the same kind as `a`.
    """
    arrays = a, b, sfa, sfb, out, scale_a, scale_b, bias, None
    return _multiply(arrays, atype, btype, alpha, beta, out_dtype, activation)


def grouped_gemm(
    a: Any,
    b: Any,
    ends: Any,
    sfa: Any = None,
    sfb: Any = None,
    out: Any = None,
    *,
    atype: str | None = None,
    btype: str | None = None,
    alpha: float = 1,
    beta: float = 0,
    scale_a: Any = None,
    scale_b: Any = None,
    out_dtype: Any = None,
    bias: Any = None,
    activation: str | None = None,
) -> Any:
    """Multiplies each group of `a`'s rows by its own matrix of `b`, in one launch.

    Rows after the last group are zero in a new result, and are left as they are in `out`.

    Args:
        a: (M, K).
        b: (G, N, K).
        ends: (G,) int32, on the operands' device. Group g is the rows `ends[g - 1]:ends[g]`, and
            may be empty. An end counts as at least the one before it, and at most M.

    The other arguments, and the result, are as for `gemm`.
    """
    if ends is None:
        raise TypeError("ends must be an int32 array, not None")
    arrays = a, b, sfa, sfb, out, scale_a, scale_b, bias, ends
    return _multiply(arrays, atype, btype, alpha, beta, out_dtype, activation)


def _multiply(
    arrays: tuple[Any, ...],
    atype: str | None,
    btype: str | None,
    alpha: float,
    beta: float,
    out_dtype: Any,
    activation: str | None,
) -> Any:
    """Runs a product whose arrays are in the order of `ARRAYS`.

    It takes them loose because building a `Call` would slow a repeated call down.
    """
    if out_dtype is not None:
        out_dtype = torch_dtype_of(out_dtype, "out_dtype")
    a, out, options = arrays[0], arrays[4], (atype, btype, alpha, beta, out_dtype, activation)
    if is_traced(a) or (is_transforming() and array_kind(a) == "torch"):
        return tracing.record(_call(arrays, options))
    signature = recent.signature_of(arrays, options)
    # A wrapped tensor has no memory of its own for a kernel to read. It has no signature either,
    # so a repeated call does not pay for the search.
    if signature is None and any(map(is_traced, arrays)):
        return tracing.record(_call(arrays, options))
    if needs_gradient(arrays):
        warn_of(dropped_gradients(_call(arrays, options)))
    if signature is not None and (result := recent.repeat(signature, out)) is not None:
        return result

    with on_stream_of(a):
        return hand_back(gemm_on_tensors(with_tensors(_call(arrays, options)), signature), a, out)


def _call(arrays: tuple[Any, ...], options: tuple[Any, ...]) -> Call:
    return Call(**dict(zip((*_OPTIONS, *ARRAYS), (*options, *arrays), strict=True)))
