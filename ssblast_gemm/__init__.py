"""Float64-accurate dense solves on low-precision tensor cores, and the GEMM kernels behind them."""

__version__ = "0.1.0"
