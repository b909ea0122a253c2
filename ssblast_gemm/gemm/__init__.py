"""Tensor-core matrix products in 14 formats, and the conversions that feed them."""

from ssblast_gemm.gemm.api import gemm
from ssblast_gemm.gemm.emit import emit_kernel
from ssblast_gemm.gemm.formats import DTYPES, dtype_name
from ssblast_gemm.gemm.precompile import prebuild
from ssblast_gemm.gemm.quantization import dequantize, pack, quantize, to_blocked, unpack
from ssblast_gemm.gemm.run import run_kernel

__all__ = [
    "DTYPES",
    "dequantize",
    "dtype_name",
    "emit_kernel",
    "gemm",
    "pack",
    "prebuild",
    "quantize",
    "run_kernel",
    "to_blocked",
    "unpack",
]
