"""SciPy's functions for square systems: ``from ssblast_gemm import linalg`` replaces SciPy's.

They take NumPy, CuPy, torch or JAX arrays, and return the same kind. docs/linalg.md lists what
differs from SciPy.
"""

from numpy.linalg import LinAlgError
from scipy.linalg import LinAlgWarning

from ssblast_gemm.linalg.factors import cho_factor, cho_solve, lu_factor, lu_solve
from ssblast_gemm.linalg.functions import det, inv, slogdet, solve

__all__ = [
    "LinAlgError",
    "LinAlgWarning",
    "cho_factor",
    "cho_solve",
    "det",
    "inv",
    "lu_factor",
    "lu_solve",
    "slogdet",
    "solve",
]
