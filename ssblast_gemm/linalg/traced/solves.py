"""Solves, substitutions and inverses under JAX's transforms."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from ssblast_gemm.linalg.checks import check_square
from ssblast_gemm.linalg.structure import as_division
from ssblast_gemm.linalg.substitution import Checks, substitute
from ssblast_gemm.linalg.tensors import invert_tensor, solve_tensors
from ssblast_gemm.linalg.traced.callbacks import (
    as_array,
    as_square,
    callback,
    matmul,
    read,
    result_type,
    words_of,
)
from ssblast_gemm.linalg.triangles import STRUCTURES
from ssblast_gemm.solver.broadcast import layout_of

TRIANGLES = {True: "lower triangular", False: "upper triangular"}


def solve(a: Any, b: Any, structure: str, lower: bool, transposed: bool) -> Array:
    a, b = as_array("a", a), as_array("b", b)
    a = a if a.ndim > 1 else a.reshape(1, -1)
    check_square(a)
    if a.shape != (1,) * a.ndim:
        return _solve(a, b, structure, lower, transposed)
    a, b, shape = as_division(a, b)
    return _solve(a, b, structure, lower, transposed).reshape(shape)


def solvers_of(
    structure: str, transposed: bool, estimates: bool, exact_a: np.ndarray | None = None
) -> tuple[Callable[..., Array], Callable[[Array, Array], Array]]:
    """Returns a solve that is a bare callback, and one that JAX knows to be linear in b."""

    def solved(
        a: Array, b: Array, exact_b: np.ndarray | None = None, transposes: bool = transposed
    ) -> Array:
        result = torch.from_numpy(np.empty(0, b.dtype)).dtype

        def work(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
            if form := STRUCTURES.get(structure):
                checks = Checks(condition=estimates, gives_nan=True)
                return substitute(a, b, form, checks, "T" if transposes else "N")
            a, is_positive = a.mT if transposes else a, structure == "positive definite"
            return solve_tensors(a, b, is_positive, result, gives_nan=True)

        arrays = a if exact_a is None else exact_a, b if exact_b is None else exact_b
        return callback(work, [b], *arrays)[0]

    def linear(a: Array, b: Array) -> Array:
        return jax.lax.custom_linear_solve(
            functools.partial(matmul, a.mT if transposed else a),
            b,
            lambda _, right: solved(a, right),
            lambda _, right: solved(a, right, transposes=not transposed),
        )

    return solved, linear


def _solve(
    a: Any, b: Any, structure: str, lower: bool, transposed: bool, estimates: bool = True
) -> Array:
    leading, is_vector = layout_of(a.shape, b.shape).shape, b.ndim == 1
    b, dtype = b[:, None] if is_vector else b, result_type(a, b)
    # With equally many axes, those that vmap adds in front line up.
    shape, a = (*leading, *b.shape[-2:]), a[(None,) * (len(leading) + 2 - a.ndim)]
    a = read(a if isinstance(a, np.ndarray) else a.astype(dtype), structure, lower)
    b = (np if isinstance(b, np.ndarray) else jnp).broadcast_to(b, shape)
    solved, linear = solvers_of(structure, transposed, estimates, words_of(a, dtype))
    exact_b = words_of(b, dtype)

    @jax.custom_jvp
    def solution(a: Array, b: Array) -> Array:
        return solved(a, b, exact_b)

    @solution.defjvp
    def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
        (a, b), (of_a, of_b) = primals, tangents
        x = solution(a, b)
        return x, linear(a, of_b - matmul(of_a.mT if transposed else of_a, x))

    x = solution(jnp.asarray(a, dtype), jnp.asarray(b, dtype))
    return x[..., 0] if is_vector else x


def solve_triangular(a: Any, b: Any, op: str, lower: bool, is_unit: bool = False) -> Array:
    a, b = as_array("a", a), as_array("b", b)
    check_square(a)
    if is_unit:
        a = (np if isinstance(a, np.ndarray) else jnp).where(np.eye(a.shape[-1], dtype=bool), 1, a)
    return _solve(a.conj() if op == "H" else a, b, TRIANGLES[lower], lower, op != "N", False)


def inv(a: Array, structure: str, lower: bool) -> Array:
    a = as_square(a)
    if structure in STRUCTURES:
        return _solve(a, jnp.eye(a.shape[-1], dtype=a.dtype), structure, lower, False)

    @jax.custom_jvp
    def inverse(a: Array) -> Array:
        is_positive = structure == "positive definite"
        return callback(lambda a: invert_tensor(a, is_positive, gives_nan=True), [a], a)[0]

    @inverse.defjvp
    def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
        x = inverse(*primals)
        return x, -matmul(matmul(x, tangents[0]), x)

    return inverse(read(a, structure, lower))
