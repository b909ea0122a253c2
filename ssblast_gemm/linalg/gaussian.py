"""The public ``gaussian_logpdf``, and its derivatives in closed form."""

from typing import Any

import torch
from torch import Tensor

from ssblast_gemm.linalg import likelihood
from ssblast_gemm.linalg.checks import stacked
from ssblast_gemm.linalg.operands import is_traced_by_jax, on_callers_stream, operand
from ssblast_gemm.linalg.tracing import traced
from ssblast_gemm.runtime.tracking import is_tracked, save, saved_for_jvp
from ssblast_gemm.solver.broadcast import layout_of
from ssblast_gemm.solver.guards import isolated, public_call
from ssblast_gemm.solver.validate import check_atol


@public_call
def gaussian_logpdf(K: Any, y: Any, *, atol: float | None = None) -> Any:
    """Returns log N(y; 0, K), from one factorization of K.

    Its gradient for K is ½(ααᵀ − K⁻¹) with α = K⁻¹y, and for y it is −α.

    Args:
        K: A real, symmetric positive definite (n, n) NumPy, CuPy, torch or JAX array, or a batch
            (..., n, n). It is never modified.
        y: Real observations of shape (..., n), whose leading axes broadcast with K's.
        atol: An error that the value may have. Cheaper factors and products then serve, if the
            value is measured to be within it, and the gradient within 10⁻³ of its Frobenius norm.
            By default both are as accurate as float64 Cholesky's.

    Returns:
        The density's logarithm in float64, shaped like the leading axes.

    Raises:
        ValueError, TypeError: An argument is unusable.
        numpy.linalg.LinAlgError: K is not symmetric, or not positive definite.

    Warns:
        scipy.linalg.LinAlgWarning: K is singular to working precision.
    """
    atol = check_atol(atol)
    if is_traced_by_jax(K, y):
        return traced().gaussian_logpdf(K, y, atol)
    with on_callers_stream(K, y):
        (matrix, of_k), (vectors, of_y) = operand("K", K), operand("y", y)
        likelihood.check_arguments(matrix, vectors, matrix.is_complex() or vectors.is_complex())
        with isolated(matrix):
            if is_tracked(matrix, vectors):
                # torch would not notice a change to another library's array.
                matrix = matrix.to(torch.float64, copy=of_k.kind != "torch")
                columns = vectors.to(matrix.device, torch.float64, copy=of_y.kind != "torch")
                value = _LogDensity.apply(matrix, columns[..., None], atol)[0]
            else:
                value = likelihood.evaluate(matrix, vectors[..., None], atol).value
        return of_k.joined(of_y).typed(torch.float64).made_from(value)


def _symmetric(matrix: Tensor) -> Tensor:
    return (matrix + matrix.mT) / 2


def _folded(k: Tensor, columns: Tensor) -> Tensor:
    """Turns stacks (..., n, 1) into one matrix for each of K's members."""
    layout = layout_of(k.shape, columns.shape)
    folded = layout.stacked(layout.fold(columns, k.dtype, k.device, "N"))
    return folded.reshape(*k.shape[:-1], layout.copies)


def _times(k: Tensor, columns: Tensor) -> Tensor:
    """Multiplies, with no copy of K for each of the vectors that share it."""
    # Not by einsum, which ``jacobian(vectorize=True)`` cannot batch.
    layout = layout_of(k.shape, columns.shape)
    product = (k @ _folded(k, columns)).reshape(layout.members, k.shape[-1], layout.copies)
    return layout.unfold(product, columns, "N")


class _LogDensity(torch.autograd.Function):
    """Returns the value for y of shape (..., n, 1), and then what its derivatives start from."""

    @staticmethod
    def forward(k: Tensor, y: Tensor, atol: float | None) -> tuple[Tensor, ...]:
        found = likelihood.evaluate(k, y, atol, for_gradient=True)
        # The root stays on the device that made it.
        return *(each.to(k.device).detach() for each in found[:2]), *map(Tensor.detach, found[2:])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> None:
        ctx.mark_non_differentiable(*outputs[1:])
        ctx.set_materialize_grads(False)
        save(ctx, *inputs[:2], *outputs[1:])

    @staticmethod
    @public_call  # as a compiled training step may run the backward pass too
    def backward(ctx: Any, weight: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if weight is None:
            return None, None, None
        k, y, alpha, *factored = ctx.saved_tensors
        weight, for_k = weight[..., None, None], None
        if ctx.needs_input_grad[0] or is_tracked(k, y):
            inverse, alpha = _inverse_and_alpha(k, y, alpha, *factored)
        if ctx.needs_input_grad[0]:
            total = weight.sum_to_size(*k.shape[:-2], 1, 1)
            outer = _folded(k, alpha * (weight / 2)) @ _folded(k, alpha).mT
            for_k = torch.addcmul(outer, inverse, total, value=-0.5)
        return for_k, (-weight * alpha).sum_to_size(y.shape), None

    @staticmethod
    def jvp(ctx: Any, of_k: Tensor | None, of_y: Tensor | None, _: None) -> tuple[Any, ...]:
        with saved_for_jvp(ctx) as saved:
            inverse, alpha = _inverse_and_alpha(*saved)
            change = 0 if of_y is None else -(alpha * of_y).sum((-2, -1))
            if of_k is not None:
                quadratic = (alpha * _times(of_k, alpha)).sum((-2, -1))
                change = change + (quadratic - (inverse * of_k).sum((-2, -1))) / 2
            return change, None, None, None

    @staticmethod
    def vmap(_: Any, axes: tuple[int | None, ...], k: Tensor, y: Tensor, atol: float | None) -> Any:
        own = [*k.shape]
        value, alpha, *factored = _LogDensity.apply(*stacked(axes[:2], k, y), atol)
        if axes[0] is not None:
            own.insert(0, own.pop(axes[0]))
        factored = [each.reshape(*own[:-1], each.shape[-1]) for each in factored]
        axis = None if axes[0] is None else 0
        return (value, alpha, *factored), (0, 0, axis, axis)


def _inverse_and_alpha(
    k: Tensor, y: Tensor, alpha: Tensor, *factored: Tensor
) -> tuple[Tensor, ...]:
    """Returns K⁻¹ and K⁻¹y as functions of K and y, given the latter's value."""
    inverse = _Inverse.apply(k, *factored)
    if is_tracked(k, y):
        residual = y - (_times(k, alpha) + _times(k.mT, alpha)) / 2
        alpha = alpha + _times(inverse, residual - residual.detach())
    return inverse, alpha


class _Inverse(torch.autograd.Function):
    """Returns the inverse of K's symmetric part, from what ``likelihood.evaluate`` has kept."""

    @staticmethod
    def forward(k: Tensor, root: Tensor, checks: Tensor) -> Tensor:
        with isolated(k):
            return likelihood.invert(k, root, checks).to(k.device).detach()

    @staticmethod
    def setup_context(ctx: Any, _: tuple[Tensor, ...], inverse: Tensor) -> None:
        save(ctx, inverse)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        (inverse,) = ctx.saved_tensors
        return -(inverse @ _symmetric(upstream) @ inverse), None, None

    @staticmethod
    def jvp(ctx: Any, of_k: Tensor, *_: Tensor) -> Tensor:
        with saved_for_jvp(ctx) as (inverse,):
            return -(inverse @ _symmetric(of_k) @ inverse)

    @staticmethod
    def vmap(_: Any, axes: tuple[int, ...], *matrices: Tensor) -> tuple[Tensor, int]:
        return _Inverse.apply(*stacked(axes, *matrices)), 0
