"""Takes a call of `gemm` from its arguments to its launches."""
