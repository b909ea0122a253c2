"""Float64-accurate dense solves on low-precision tensor cores, and the GEMM kernels behind them."""

# This binds `gemm` to the function. The subpackage is loaded by then, so no later import undoes it.
from ssblast_gemm.gemm import (
    DTYPES,
    dequantize,
    dtype_name,
    emit_kernel,
    gemm,
    pack,
    prebuild,
    quantize,
    run_kernel,
    to_blocked,
    unpack,
)

__version__ = "0.1.0"

__all__ = [
    "DTYPES",
    "__version__",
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
