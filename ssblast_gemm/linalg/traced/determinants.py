"""Determinants under JAX's transforms."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from ssblast_gemm.linalg.checks import check_square
from ssblast_gemm.linalg.determinants import Det, check_change_by_inverse, cofactors_of
from ssblast_gemm.linalg.tensors import determinant_of
from ssblast_gemm.linalg.traced.callbacks import (
    as_square,
    callback,
    matmul,
    result_type,
    where_finite,
)
from ssblast_gemm.linalg.traced.solves import inv
from ssblast_gemm.runtime.arrays import wide_dtype
from ssblast_gemm.solver.autograd.determinants import Slogdet
from ssblast_gemm.solver.planning.precisions import FP64
from ssblast_gemm.solver.solver import Keeps, Solver
from ssblast_gemm.solver.validate import Request


def _trace_of_change(a: Array, of_a: Array) -> Array:
    return (inv(a, "general", False).mT * of_a).sum((-2, -1))


def slogdet(a: Array) -> tuple[Array, Array]:
    a = as_square(a)
    if not a.size:
        return jnp.ones(a.shape[:-2], a.dtype), jnp.zeros(a.shape[:-2], a.real.dtype)
    return _slogdet(a)


@jax.custom_jvp
def _slogdet(a: Array) -> tuple[Array, Array]:
    def work(a: torch.Tensor) -> list[torch.Tensor]:
        return [each[..., None, None] for each in determinant_of(a, Slogdet, None)]

    corner = a[..., :1, :1]
    sign, logarithm = callback(functools.partial(where_finite, work), [corner, corner.real], a)
    return sign[..., 0, 0], logarithm[..., 0, 0]


@_slogdet.defjvp
def _(primals: Any, tangents: Any) -> Any:
    (sign, logarithm), trace = _slogdet(*primals), _trace_of_change(*primals, *tangents)
    turn = trace - trace.real.astype(trace.dtype)
    return (sign, logarithm), (turn * sign, trace.real)


def det(a: Array) -> Array:
    """Returns the determinant in the widest type that JAX's mode has, as outside a transform."""
    check_square(a)
    a = a.astype(result_type(a, np.empty(0)))
    return _det(a) if a.size else jnp.ones(a.shape[:-2], a.dtype)


@jax.custom_jvp
def _det(a: Array) -> Array:
    def work(a: torch.Tensor) -> list[torch.Tensor]:
        return [determinant_of(a, Det)[..., None, None]]

    return callback(functools.partial(where_finite, work), [a[..., :1, :1]], a)[0][..., 0, 0]


@_det.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _det(*primals), (_cofactors(False, *primals) * tangents[0]).sum((-2, -1))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _cofactors(is_differentiated: bool, a: Array) -> Array:
    def work(a: torch.Tensor) -> list[torch.Tensor]:
        a, solver = a.to(wide_dtype(a)), Solver(Request(FP64), Keeps.FOR_DERIVATIVES)
        found = cofactors_of(a, determinant := Det.apply(a, solver), solver)
        if is_differentiated:
            check_change_by_inverse(a, determinant, found)
        return [found]

    return callback(functools.partial(where_finite, work), [a], a)[0]


@_cofactors.defjvp
def _(_: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    found = _cofactors(True, *primals)
    change = matmul(inv(primals[0], "general", False), *tangents)
    trace = jnp.trace(change, axis1=-2, axis2=-1)[..., None, None]
    return found, trace * found - matmul(found, change.mT)
