"""Tensor-core matrix products in 14 formats, and the conversions that feed them."""

from ssblast_gemm.gemm.formats import DTYPES, dtype_name
from ssblast_gemm.gemm.quantization import dequantize, pack, quantize, to_blocked, unpack

__all__ = ["DTYPES", "dequantize", "dtype_name", "pack", "quantize", "to_blocked", "unpack"]
