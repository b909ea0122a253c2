"""The Gaussian density under JAX's transforms."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from ssblast_gemm.linalg import likelihood
from ssblast_gemm.linalg.traced.callbacks import as_array, callback, matmul, result_type, words_of


def gaussian_logpdf(k: Any, y: Any, atol: float | None) -> Array:
    k, y, dtype = as_array("K", k), as_array("y", y), result_type(np.empty(0))
    likelihood.check_arguments(k, y, jnp.iscomplexobj(k) or jnp.iscomplexobj(y))
    shape = (*np.broadcast_shapes(k.shape[:-2], y.shape[:-1]), k.shape[-1], 1)
    k, y = k[(None,) * (len(shape) - k.ndim)], y[(None,) * (len(shape) - y.ndim - 1)][..., None]
    constants = words_of(k, dtype), words_of(y, dtype)
    like_value, like_alpha = (
        jax.ShapeDtypeStruct(each, dtype) for each in ((*shape[:-2], 1, 1), shape)
    )

    def evaluated(for_gradient: bool, *arrays: Array) -> list[Array]:
        def work(k: torch.Tensor, y: torch.Tensor) -> Any:
            value, alpha, *factored = likelihood.evaluate(k, y, atol, for_gradient, gives_nan=True)
            value = value[..., None, None]
            return (value, alpha, likelihood.invert(k, *factored)) if for_gradient else value

        exact = (x if words is None else words for x, words in zip(arrays, constants, strict=True))
        likes = [like_value, like_alpha, arrays[0]] if for_gradient else [like_value]
        return callback(work, likes, *exact)

    @jax.custom_jvp
    def value(k: Array, y: Array) -> Array:
        return evaluated(False, k, y)[0]

    @jax.custom_jvp
    def with_parts(k: Array, y: Array) -> list[Array]:
        """Returns the value, K⁻¹y and K⁻¹, whose derivatives need nothing more."""
        return evaluated(True, k, y)

    def of_value(parts: list[Array], of_k: Array, of_y: Array) -> Array:
        _, alpha, inverse = parts
        terms = alpha * (matmul(of_k, alpha) / 2 - of_y)
        return terms.sum(-2, keepdims=True) - (inverse * of_k).sum((-2, -1), keepdims=True) / 2

    @value.defjvp
    def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
        parts = with_parts(*primals)
        return parts[0], of_value(parts, *tangents)

    @with_parts.defjvp
    def _(primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
        _, alpha, inverse = parts = with_parts(*primals)
        of_k, of_y = (tangents[0] + tangents[0].mT) / 2, tangents[1]
        of_alpha = matmul(inverse, of_y - matmul(of_k, alpha))
        of_inverse = -matmul(matmul(inverse, of_k), inverse)
        return parts, [of_value(parts, of_k, of_y), of_alpha, of_inverse]

    return value(jnp.asarray(k, dtype), jnp.asarray(y, dtype))[..., 0, 0]
