"""Plain factors, and solves with them, under JAX's transforms."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array

from ssblast_gemm.linalg.checks import check_pivots, check_square
from ssblast_gemm.linalg.operands import is_traced_by_jax
from ssblast_gemm.linalg.roots import cholesky_of
from ssblast_gemm.linalg.traced.callbacks import (
    as_array,
    as_square,
    callback,
    mark_lost,
    matmul,
    read,
    result_type,
)
from ssblast_gemm.linalg.traced.solves import TRIANGLES, solve_triangular, solvers_of
from ssblast_gemm.solver.broadcast import layout_of


def _on_columns(solve: Callable[[Any], Array], a: Any, b: Any) -> Array:
    """Gives a vector an axis for its columns, as between two solves a batch of it is no matrix."""
    check_square(a)
    layout_of(a.shape, b.shape)
    return solve(b) if b.ndim > 1 else solve(b[:, None])[..., 0]


def cho_solve(c: Any, lower: Any, b: Any) -> Array:
    c, b = as_array("c", c), as_array("b", b)
    if is_traced_by_jax(lower):  # as it is once the pair has been an argument or a carry
        c = jnp.where(lower[..., None, None], c, c.swapaxes(-1, -2).conj())
    elif not lower:
        c = c.swapaxes(-1, -2).conj()
    return _on_columns(
        lambda b: solve_triangular(c, solve_triangular(c, b, "N", True), "H", True), c, b
    )


def lu_solve(lu: Any, piv: Any, b: Any, op: str) -> Array:
    lu, piv, b = as_array("lu", lu), as_array("piv", piv), as_array("b", b)
    check_pivots(piv, lu, jnp.issubdtype(piv.dtype, jnp.integer))
    order = jax.lax.linalg.lu_pivots_to_permutation(jnp.asarray(piv, jnp.int32), lu.shape[-1])

    def rows(x: Any, order: Array) -> Array:
        x, index = jnp.broadcast_arrays(x, order[..., None])
        return jnp.take_along_axis(x, index, -2)

    def solve(b: Any) -> Array:
        if op == "N":
            half = solve_triangular(lu, rows(b, order), op, True, is_unit=True)
            return solve_triangular(lu, half, op, False)
        half = solve_triangular(lu, b, op, False)
        return rows(solve_triangular(lu, half, op, True, is_unit=True), order.argsort())

    return _on_columns(solve, lu, b)


def lu_factor(a: Array) -> tuple[Array, Array]:
    """Factors by JAX's own call of the library, which is the one that gives SciPy's pivots."""

    def marked(lu: torch.Tensor) -> torch.Tensor:
        is_lost = mark_lost(lu, checks_pivots=lu.shape[-1] == lu.shape[-2])
        return torch.where(is_lost, torch.nan, 1.0).to(lu.dtype)

    lu, piv, _ = jax.lax.linalg.lu(jnp.atleast_2d(a.astype(result_type(a))))
    return lu * callback(marked, [lu[..., :1, :1]], jax.lax.stop_gradient(lu))[0], piv


def cholesky(a: Array, lower: bool) -> Array:
    a = as_square(jnp.atleast_2d(a))

    @jax.custom_jvp
    def factor(a: Array) -> Array:
        return callback(lambda a: cholesky_of(a, True, False, gives_nan=True), [a], a)[0]

    @factor.defjvp
    def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
        found, linear = factor(*primals), solvers_of(TRIANGLES[True], False, False)[1]
        half = linear(found, read(tangents[0], "hermitian", True))
        whole = jnp.tril(linear(found, half.mT.conj()))
        return found, matmul(found, jnp.where(jnp.eye(a.shape[-1], dtype=bool), whole / 2, whole))

    return factor(a) if lower else factor(a.mT).mT
