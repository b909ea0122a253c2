"""Least squares under JAX's transforms."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array

from ssblast_gemm.linalg import fitting
from ssblast_gemm.linalg.traced.callbacks import (
    as_array,
    callback,
    matmul,
    result_type,
    where_finite,
)


def lstsq(a: Any, b: Any, cond: float | None, has_values: bool) -> tuple[Any, ...]:
    a, b = as_array("a", a), as_array("b", b)
    leading, dtype, is_vector = fitting.check_shapes(a, b), result_type(a, b), b.ndim == 1
    a, b = (jnp.asarray(each, dtype) for each in (a, b[:, None] if is_vector else b))
    a, b = (jnp.broadcast_to(each, (*leading, *each.shape[-2:])) for each in (a, b))
    (m, n), rcond = a.shape[-2:], fitting.rcond_of(cond, float(jnp.finfo(dtype).eps))
    x, ranks = _shortest(rcond, a, b)
    residues = jnp.empty((*leading, 0), a.real.dtype)
    if has_values and m > n:
        misses = b - matmul(a, x)
        residues = jnp.where(ranks[..., 0] == n, (misses * misses.conj()).real.sum(-2), jnp.nan)
        residues = residues[..., 0] if is_vector else residues
    values = jnp.linalg.svd(a, compute_uv=False) if has_values else None
    return x[..., 0] if is_vector else x, residues, ranks[..., 0, 0].astype(int), values


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _shortest(rcond: float, a: Array, b: Array) -> tuple[Array, Array]:
    """Returns the shortest x of least residual, and each rank as a matrix of one entry."""
    n = a.shape[-1]

    def work(both: torch.Tensor) -> list[torch.Tensor]:
        x, ranks, _ = fitting.solution_of(both[..., :n], both[..., n:], rcond, False)
        return [x, ranks.to(x.device, torch.float64)[..., None, None]]

    like_x = jax.ShapeDtypeStruct((*a.shape[:-2], n, b.shape[-1]), a.dtype)
    likes = [like_x, jax.ShapeDtypeStruct((*a.shape[:-2], 1, 1), a.real.dtype)]
    x, ranks = callback(functools.partial(where_finite, work), likes, jnp.concatenate([a, b], -1))
    return x, ranks


@_shortest.defjvp
def _(rcond: float, primals: Any, tangents: Any) -> Any:
    """Follows Golub and Pereyra's derivative of the pseudoinverse, at a constant rank."""
    (a, b), (of_a, of_b) = primals, tangents
    x, ranks = _shortest(rcond, a, b)
    is_tall = a.shape[-2] > a.shape[-1]
    wide = a.mT if is_tall else a  # which needs the smaller identity
    identity = jnp.eye(wide.shape[-2], dtype=a.dtype)
    identity = jnp.broadcast_to(identity, (*a.shape[:-2], *identity.shape))
    inverse = _shortest(rcond, wide, identity)[0]
    inverse = inverse.mT if is_tall else inverse
    adjoint, of_adjoint = inverse.mT.conj(), of_a.mT.conj()
    tilt = matmul(adjoint, matmul(of_adjoint, b - matmul(a, x)))
    turn = matmul(of_adjoint, matmul(adjoint, x))
    of_x = turn + matmul(inverse, of_b - matmul(of_a, x) + tilt - matmul(a, turn))
    return (x, ranks), (of_x, jnp.zeros_like(ranks))
