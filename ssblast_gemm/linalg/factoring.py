"""SciPy's functions that make factors, and those that solve with them."""

from __future__ import annotations

from typing import Any

import numpy as np

from ssblast_gemm.linalg.checks import check_pivots, check_square
from ssblast_gemm.linalg.factors import Factors
from ssblast_gemm.linalg.operands import (
    is_inexact,
    is_traced_by_jax,
    matrix_operand,
    on_callers_stream,
    operand,
    system,
)
from ssblast_gemm.linalg.roots import cholesky_of, plain_factor
from ssblast_gemm.linalg.substitution import Checks, plain_solution, substitute
from ssblast_gemm.linalg.tracing import traced
from ssblast_gemm.linalg.triangles import CholeskyFactor, LuFactors, Triangle
from ssblast_gemm.runtime.tracking import any_marked
from ssblast_gemm.solver.guards import isolated, public_call

_OPS = {0: "N", 1: "T", 2: "H", "N": "N", "T": "T", "C": "H"}


def _op(trans: Any) -> str:
    if trans not in _OPS:
        raise ValueError(f"trans must be 0, 1 or 2, or 'N', 'T' or 'C'; got {trans!r}")
    return _OPS[trans]


def _refines(factors: Any, b: Any) -> bool:
    is_whole = isinstance(factors, Factors) and not is_traced_by_jax(b)
    return is_whole and factors._is_square


def _pair(factors: Any, names: str) -> Any:
    if not isinstance(factors, Factors | tuple | list) or len(factors) != 2:
        raise TypeError(f"expected the pair ({names}), not {type(factors).__name__}")
    return factors


def _solved(name: str, a: Any, b: Any, form: Triangle, checks_all: bool, op: str) -> Any:
    """Substitutes, for arrays of any library. ``name`` is a's."""
    if (plain := plain_solution(a, b, form, checks_all, op)) is not None:
        return plain
    with on_callers_stream(a, b):
        matrix, right_side, result = system(name, a, b)
        check_square(matrix, name)
        with isolated(matrix):
            x = substitute(matrix, right_side, form, Checks(checks_all), op)
            return result.made_from(x, right_side)


@public_call
def lu_factor(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    """Factors a matrix by LU with partial pivoting. A singular square one is an error."""
    return traced().lu_factor(a) if is_traced_by_jax(a) else Factors(a, None, check_finite)


@public_call
def lu_solve(
    lu_and_piv: Any, b: Any, trans: int = 0, overwrite_b: bool = False, check_finite: bool = True
) -> Any:
    """Solves a x = b, or with ``trans`` 1 or 2, aᵀ x = b or aᴴ x = b.

    What ``lu_factor`` returned is refined with. A plain ``(lu, piv)`` gets two triangular solves.
    """
    op = _op(trans)
    if _refines(lu_and_piv, b):
        return lu_and_piv._refined(b, op)
    lu, piv = _pair(lu_and_piv, "lu, piv")
    with on_callers_stream(lu, b):
        if not is_traced_by_jax(lu, piv, b):
            return _solved("lu", lu, b, LuFactors(_pivots(piv, lu)), False, op)
        return traced().lu_solve(lu, piv if is_traced_by_jax(piv) else _pivots(piv, lu), b, op)


def _pivots(piv: Any, lu: Any) -> Any:
    """Checks the pivots, as the libraries would read wherever those point."""
    lu = lu if hasattr(lu, "shape") else operand("lu", lu)[0]
    if type(piv) is not np.ndarray or piv.dtype != np.int32:
        piv = operand("piv", piv)[0]
    check_pivots(piv, lu, isinstance(piv, np.ndarray) or not is_inexact(piv))
    last = lu.shape[-1] - 1
    if isinstance(piv, np.ndarray):
        is_outside = piv.size > 0 and piv.view(np.uint32).max() > last
    else:
        is_outside = any_marked((piv < 0) | (piv > last))
    if is_outside:
        raise ValueError(f"piv must count from 0 to {last} as in SciPy; torch's counts from 1")
    return piv


@public_call
def cho_factor(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    """Factors a positive definite matrix for ``cho_solve``, from its upper or lower triangle."""
    if is_traced_by_jax(a):
        return traced().cholesky(a, bool(lower)), bool(lower)
    return Factors(a, bool(lower), check_finite)


@public_call
def cho_solve(
    c_and_lower: Any, b: Any, overwrite_b: bool = False, check_finite: bool = True
) -> Any:
    """Solves a x = b for a positive definite a.

    What ``cho_factor`` returned is refined with. A plain ``(c, lower)`` gets two triangular solves.
    """
    if _refines(c_and_lower, b):
        return c_and_lower._refined(b, "N")
    c, lower = _pair(c_and_lower, "c, lower")
    lower = lower if is_traced_by_jax(lower) else _one_flag(lower)
    if is_traced_by_jax(c, lower, b):
        return traced().cho_solve(c, lower, b)
    return _solved("c", c, b, CholeskyFactor(lower), check_finite, "N")


def _one_flag(lower: Any) -> bool:
    """Reads ``lower``, of which SciPy's ``cho_factor`` gives one for each member of a batch."""
    if isinstance(lower, int):
        return bool(lower)
    flags = operand("lower", lower)[0].bool()
    if flags.any() != flags.all() and flags.numel():
        raise ValueError("lower must be the same for all members of a batch")
    return bool(flags.any())


@public_call
def cholesky(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    """Returns U with Uᴴ U = a from a's upper triangle, or L with L Lᴴ = a from its lower one."""
    if is_traced_by_jax(a):
        return traced().cholesky(a, bool(lower))
    if (plain := plain_factor(a, bool(lower), check_finite)) is not None:
        return plain
    with on_callers_stream(a):
        matrix, result = matrix_operand(a)
        check_square(matrix)
        with isolated(matrix):
            factor = cholesky_of(matrix, bool(lower), check_finite)
            return result.made_from(factor, factor)


@public_call
def solve_triangular(
    a: Any,
    b: Any,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Any:
    """Solves a x = b with one triangle of a, or with ``trans`` 1 or 2, aᵀ x = b or aᴴ x = b."""
    op, form = _op(trans), Triangle(bool(lower), bool(unit_diagonal))
    if is_traced_by_jax(a, b):
        return traced().solve_triangular(a, b, op, form.is_lower, form.is_unit)
    return _solved("a", a, b, form, check_finite, op)
