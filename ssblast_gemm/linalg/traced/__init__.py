"""linalg's functions and their derivatives under JAX's ``jit``, ``grad``, ``vmap`` and ``scan``.

A member that fails gets NaN and a warning, as an error would end the whole computation. Only a call
with a traced argument imports this, and so JAX.
"""

from ssblast_gemm.linalg.traced.determinants import det, slogdet
from ssblast_gemm.linalg.traced.factors import cho_solve, cholesky, lu_factor, lu_solve
from ssblast_gemm.linalg.traced.gaussian import gaussian_logpdf
from ssblast_gemm.linalg.traced.least_squares import lstsq
from ssblast_gemm.linalg.traced.solves import inv, solve, solve_triangular

__all__ = [
    "cho_solve",
    "cholesky",
    "det",
    "gaussian_logpdf",
    "inv",
    "lstsq",
    "lu_factor",
    "lu_solve",
    "slogdet",
    "solve",
    "solve_triangular",
]
