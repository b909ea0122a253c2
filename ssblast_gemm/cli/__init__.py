"""The `ssblast-gemm` command."""
