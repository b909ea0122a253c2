"""Implements the public `gemm`, which sends a call to tracing, a recent launch or eager.py."""

from __future__ import annotations

from typing import Any

from ssblast_gemm.gemm.conversion.exchange import hand_back
from ssblast_gemm.gemm.formats.table import torch_dtype_of
from ssblast_gemm.gemm.frontend import recent, tracing
from ssblast_gemm.gemm.frontend.eager import gemm_on_tensors
from ssblast_gemm.gemm.frontend.gradients import dropped_gradients, needs_gradient, warn_of
from ssblast_gemm.gemm.frontend.validation import Call, with_tensors
from ssblast_gemm.runtime.arrays import on_stream_of
from ssblast_gemm.runtime.tracing import is_traced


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
) -> Any:
    """Computes `alpha * a @ b.T + beta * out` in one of the formats of `DTYPES`.

    On a GPU the work is queued on the current stream. No gradient is recorded: in grad mode, an
    input that requires one draws a warning, and such an `out` is an error.

    Args:
        a: (M, K) torch, CuPy or NumPy array, with any strides. fp6 and fp4 are packed along K.
        b: (N, K), likewise.
        sfa, sfb: The scales of nvfp4, mxfp8 and mxfp4, in the layout of `to_blocked`.
        out: An (M, N) array to write to. It is not read if `beta` is 0.
        atype: What a uint8 `a` holds: "u8", "e3m2", "e2m3" or "e2m1".
        btype: What `b` holds. It defaults to `atype` if both have the same dtype.
        alpha, beta: Numbers; integers if the output is int32.
        scale_a, scale_b: float32 factors of the operands, on their device: one value, one per
            row, or for e4m3 and e5m2 one per row and 128 of K.
        out_dtype: float32, bfloat16 or float16, or int32 for integer operands. The default is
            that of `out`, or else the format's.

    Returns:
        `out`, or a new row-major array of the same kind as `a`.
    """
    if out_dtype is not None:
        out_dtype = torch_dtype_of(out_dtype, "out_dtype")
    arguments = a, b, sfa, sfb, out, atype, btype, alpha, beta, scale_a, scale_b, out_dtype
    if is_traced(a):
        return tracing.record(Call(*arguments))
    arrays = a, b, sfa, sfb, out, scale_a, scale_b
    if needs_gradient(arrays):
        warn_of(dropped_gradients(Call(*arguments)))
    signature = recent.signature_of(arrays, (atype, btype, alpha, beta, out_dtype))
    if signature is not None and (result := recent.repeat(signature, out)) is not None:
        return result

    with on_stream_of(a):
        return hand_back(gemm_on_tensors(with_tensors(Call(*arguments)), signature), a, out)
