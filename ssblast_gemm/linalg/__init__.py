"""SciPy's solves and factorizations: ``from ssblast_gemm import linalg`` replaces SciPy's.

They take NumPy, CuPy, torch or JAX arrays, and return the same kind. docs/linalg.md lists what
differs from SciPy. Any other name of ``scipy.linalg`` is SciPy's own.
"""

from typing import Any as _Any

import scipy.linalg as _scipy
from numpy.linalg import LinAlgError
from scipy.linalg import LinAlgWarning

from ssblast_gemm.linalg.factoring import (
    cho_factor,
    cho_solve,
    cholesky,
    lu_factor,
    lu_solve,
    solve_triangular,
)
from ssblast_gemm.linalg.functions import det, inv, slogdet, solve
from ssblast_gemm.linalg.least_squares import lstsq

__all__ = [
    "LinAlgError",
    "LinAlgWarning",
    "cho_factor",
    "cho_solve",
    "cholesky",
    "det",
    "inv",
    "lstsq",
    "lu_factor",
    "lu_solve",
    "slogdet",
    "solve",
    "solve_triangular",
]
__all__ += [name for name in _scipy.__all__ if name not in __all__]


def __getattr__(name: str) -> _Any:
    if name.startswith("_") or not hasattr(_scipy, name):
        raise AttributeError(f"neither {__name__} nor scipy.linalg has the attribute {name!r}")
    return getattr(_scipy, name)


def __dir__() -> list[str]:
    return __all__
