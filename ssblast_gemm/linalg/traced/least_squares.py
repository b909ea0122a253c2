"""Least squares under JAX's transforms."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from ssblast_gemm.linalg import fitting
from ssblast_gemm.linalg.traced.callbacks import as_array, callback, matmul, result_type, words_of


def lstsq(a: Any, b: Any, cond: float | None, has_values: bool) -> tuple[Any, ...]:
    a, b = as_array("a", a), as_array("b", b)
    leading, dtype, is_vector = fitting.check_shapes(a, b), result_type(a, b), b.ndim == 1
    # As outside a transform, a float64 constant sets the cutoff, in 32-bit mode too.
    is_wide = any(each.dtype in (np.float64, np.complex128) for each in (a, b))
    rcond = fitting.rcond_of(cond, float(jnp.finfo(np.float64 if is_wide else dtype).eps))
    a, b = (
        (np if isinstance(each, np.ndarray) else jnp).broadcast_to(each, leading + each.shape[-2:])
        for each in (a, b[:, None] if is_vector else b)
    )
    x, ranks = _shortest(rcond, dtype, a, b)
    a, b, (m, n) = jnp.asarray(a, dtype), jnp.asarray(b, dtype), a.shape[-2:]
    residues = jnp.empty((*leading, 0), a.real.dtype)
    if has_values and m > n:
        misses = b - matmul(a, x)
        residues = jnp.where(ranks[..., 0] == n, (misses * misses.conj()).real.sum(-2), jnp.nan)
        residues = residues[..., 0] if is_vector else residues
    values = jnp.linalg.svd(a, compute_uv=False) if has_values else None
    return x[..., 0] if is_vector else x, residues, ranks[..., 0, 0].astype(int), values


def _shortest(rcond: float, dtype: Any, a: Any, b: Any) -> list[Array]:
    """Returns the shortest x of least residual, and each rank as a matrix of one entry."""
    (*leading, m, n), constants = a.shape, (words_of(a, dtype), words_of(b, dtype))
    constant_a = a if isinstance(a, np.ndarray) else None
    like_x = jax.ShapeDtypeStruct((*leading, n, b.shape[-1]), dtype)
    likes = [like_x, jax.ShapeDtypeStruct((*leading, 1, 1), jnp.finfo(dtype).dtype)]

    def work(a: torch.Tensor, b: torch.Tensor) -> list[torch.Tensor]:
        x, ranks, _ = fitting.solution_of(a, b, rcond, False, gives_nan=True)
        return [x, ranks.to(x.device, torch.float64)[..., None, None]]

    @jax.custom_jvp
    def solution(*arrays: Array) -> list[Array]:
        exact = (x if words is None else words for x, words in zip(arrays, constants, strict=True))
        return callback(work, likes, *exact)

    @solution.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        """Follows Golub and Pereyra's derivative of the pseudoinverse, at a constant rank."""
        (a, b), (of_a, of_b), (x, ranks) = primals, tangents, solution(*primals)
        # A wide matrix needs the smaller identity.
        wide = a if constant_a is None else constant_a
        wide = wide.swapaxes(-1, -2) if m > n else wide
        identity = jnp.broadcast_to(jnp.eye(min(m, n)), (*leading, min(m, n), min(m, n)))
        inverse = _shortest(rcond, dtype, wide, identity)[0]
        inverse = inverse.mT if m > n else inverse
        adjoint, of_adjoint = inverse.mT.conj(), of_a.mT.conj()
        tilt = matmul(adjoint, matmul(of_adjoint, b - matmul(a, x)))
        turn = matmul(of_adjoint, matmul(adjoint, x))
        of_x = turn + matmul(inverse, of_b - matmul(of_a, x) + tilt - matmul(a, turn))
        return [x, ranks], [of_x, jnp.zeros_like(ranks)]

    return solution(jnp.asarray(a, dtype), jnp.asarray(b, dtype))
