"""The `ssblast-gemm` command."""

from ssblast_gemm.cli.app import main

__all__ = ["main"]
