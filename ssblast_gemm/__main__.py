"""`python -m ssblast_gemm`: the command line, which with no arguments builds the kernels."""

import sys

from ssblast_gemm.cli import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["prebuild"]))
