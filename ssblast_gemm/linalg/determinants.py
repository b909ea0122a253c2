"""A determinant's derivatives, to any order and at any rank."""

import dataclasses
from typing import Any

import torch
from numpy.linalg import LinAlgError
from scipy.linalg import LinAlgWarning
from torch import Tensor

from ssblast_gemm.runtime.arrays import wide_dtype
from ssblast_gemm.runtime.tracking import (
    any_marked,
    is_tracked,
    save,
    saved_for_jvp,
    vectorized_stack,
)
from ssblast_gemm.runtime.warning import warn
from ssblast_gemm.solver import report
from ssblast_gemm.solver.autograd.determinants import Invert
from ssblast_gemm.solver.factor.determinant import Determinant
from ssblast_gemm.solver.guards import public_call
from ssblast_gemm.solver.small.library import ScaledStack
from ssblast_gemm.solver.solver import Keeps, Solver
from ssblast_gemm.solver.status import LIMITS, UNIT_ROUNDOFF, Code, Verdict
from ssblast_gemm.solver.validate import Request

#: Up to this order, n more SVDs for each derivative of the cofactors take little time.
_LARGEST_BY_MINORS = 16


class Det(torch.autograd.Function):
    """Returns A's determinant. Its derivative is the matrix of cofactors."""

    @staticmethod
    def forward(a: Tensor, solver: Solver) -> Tensor:
        return solver.determinant(a, None).value().detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], determinant: Tensor) -> None:
        a, ctx.solver = inputs
        save(ctx, a, determinant)

    @staticmethod
    @public_call  # as a compiled training step may run the backward pass too
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor, None]:
        a, determinant = ctx.saved_tensors
        cofactors = cofactors_of(a, determinant, ctx.solver)
        return (weight[..., None, None] * cofactors.conj()).to(a.dtype), None

    @staticmethod
    def jvp(ctx: Any, of_a: Tensor, _: None) -> Tensor:
        with saved_for_jvp(ctx) as (a, determinant):
            return (cofactors_of(a, determinant, ctx.solver) * of_a).sum((-2, -1))

    @staticmethod
    def vmap(_: Any, axes: tuple[int, ...], a: Tensor, solver: Solver) -> tuple[Tensor, int]:
        a = a.movedim(axes[0], 0)
        return Det.apply(a, solver.of_stack(a.shape)), 0


def cofactors_of(a: Tensor, determinant: Tensor, solver: Solver) -> Tensor:
    """Returns each member's cofactors, with derivatives of their own."""
    found = _cofactors(a, determinant, solver)
    if not (is_tracked(a) and any_marked(is_uneven := _is_uneven(a))):
        return found
    # The inverse's derivative leaves zeros to cancellation, whose errors such scales would lift.
    if a.shape[-1] > _LARGEST_BY_MINORS:
        return _WarnedIfDifferentiated.apply(found, is_uneven)
    exact = Cofactors.apply(a.to(found.dtype), found.detach())[0]
    return exact.where(is_uneven[..., None, None], found)


class _WarnedIfDifferentiated(torch.autograd.Function):
    """Returns the cofactors as they are. Their derivative warns if any matrix is marked."""

    generate_vmap_rule = True

    @staticmethod
    def forward(cofactors: Tensor, marks: Tensor) -> Tensor:
        return cofactors.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], _: Tensor) -> None:
        save(ctx, inputs[1])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        _warn_of(*ctx.saved_tensors)
        return upstream, None

    @staticmethod
    def jvp(ctx: Any, of_cofactors: Tensor, _: None) -> Tensor:
        _warn_of(*ctx.saved_tensors)
        return of_cofactors


def check_change_by_inverse(a: Tensor, determinant: Tensor, cofactors: Tensor) -> None:
    """Warns unless a's inverse serves for the derivative of its cofactors."""
    inverse = (cofactors / determinant[..., None, None]).mT
    _warn_of(_is_uneven(a) | (~_is_well_posed(a, inverse) & (determinant != 0)))


def _warn_of(is_doubted: Tensor) -> None:
    if any_marked(is_doubted):
        warn(report.words(Verdict(Code.UNSURE_COFACTORS)), LinAlgWarning)


def _is_uneven(a: Tensor) -> Tensor:
    sizes = a.detach().abs()
    rows = sizes.amax(-1)
    columns = (sizes / rows[..., None]).amax(-2)
    return rows.amax(-1) / rows.amin(-1) / columns.amin(-1) > LIMITS.even_cofactor_scales


def _cofactors(a: Tensor, determinant: Tensor, solver: Solver) -> Tensor:
    """Takes each member's cofactors from its inverse where that serves, and else from its SVD."""
    size, quiet = determinant.abs(), dataclasses.replace(solver.request, warns=False)
    serves = (size >= 2.0**-1022) & (size < torch.inf)
    if not any_marked(~serves):
        inverse = Invert.apply(a, solver, quiet.for_codes())  # which is NaN if it is in any doubt
        if not any_marked(~_is_well_posed(a, inverse)):
            return determinant[..., None, None] * inverse.mT

    def inverse_of(marks: Tensor, request: Request) -> Tensor:
        marked = a.where(marks[..., None, None], torch.eye(a.shape[-1], device=a.device))
        return Invert.apply(marked, Solver(request, Keeps.ONE_CALL), request)

    by_svd, is_doubted = Cofactors.apply(a.to(wide_dtype(a)), None)
    try:
        serves = serves & _is_well_posed(a, inverse_of(serves, quiet))
    except LinAlgError:  # an inverse overflows
        serves = torch.zeros_like(serves)
    _warn_of(is_doubted & ~serves)
    # An SVD is accurate only in norm, so even a doubtful inverse is better. It gives its warning.
    by_inverse = (
        determinant.where(serves, 0)[..., None, None] * inverse_of(serves, solver.request).mT
    )
    return by_inverse.where(serves[..., None, None], by_svd)


def _is_well_posed(a: Tensor, inverse: Tensor) -> Tensor:
    return (a * inverse.mT).abs().sum(-1).mean(-1) <= LIMITS.determinant_condition


class Cofactors(torch.autograd.Function):
    """Returns the cofactors of float64 matrices of any rank, from the SVD of the scaled matrix.

    With them comes a mark for each matrix whose cofactors are in doubt. If the cofactors are
    ``known`` already, this only gives them their derivatives.
    """

    @staticmethod
    def forward(a: Tensor, known: Tensor | None) -> tuple[Tensor, Tensor]:
        if known is not None:
            return known.clone(), a.new_zeros(a.shape[:-2], dtype=torch.bool)
        if vectorized := vectorized_stack(a):
            level, stack = vectorized
            found, marks = Cofactors.forward(stack, None)
            return torch._add_batch_dim(found, 0, level), torch._add_batch_dim(marks, 0, level)
        scaled = ScaledStack.of(a)
        left, values, right = torch.linalg.svd(scaled.entries)
        # Each singular value's cofactor is the product of the others, here over the largest such.
        ratios = (values[..., -1:] / values).nan_to_num_(0)
        ratios[..., -1] = 1
        phase = torch.stack([_phase(each) for each in (left, right)], -1).prod(-1, keepdim=True)
        largest = Determinant.of(
            torch.cat([phase, values[..., :-1]], -1), -(scaled.rows + scaled.columns).sum(-1)
        )
        scales = scaled.rows[..., None] + scaled.columns[..., None, :]
        # The scales could make the rounding of a plain zero larger than every other entry.
        is_zero = _minors_with_zero_row(a) | _minors_with_zero_row(a.mT).mT
        shares = ((left * ratios[..., None, :]) @ right).conj().masked_fill(is_zero, 0)
        cofactors = Determinant(
            largest.mantissa[..., None, None] * shares, largest.exponent[..., None, None] + scales
        )
        return cofactors.value(), _is_doubted(shares, values, scales, is_zero)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Tensor, Tensor]) -> None:
        ctx.mark_non_differentiable(outputs[1])
        save(ctx, inputs[0])

    @staticmethod
    @public_call
    def backward(ctx: Any, upstream: Tensor, _: None) -> tuple[Tensor, None]:
        # The determinant's Hessian is symmetric.
        return _change_of_cofactors(ctx.saved_tensors[0], upstream.conj()).conj(), None

    @staticmethod
    def jvp(ctx: Any, of_a: Tensor, _: Any) -> tuple[Tensor, None]:
        with saved_for_jvp(ctx) as (a,):
            return _change_of_cofactors(a, of_a), None

    @staticmethod
    def vmap(_: Any, axes: tuple[int, ...], *given: Any) -> tuple[Any, tuple[int, int]]:
        a, known = (
            each if each is None else each.movedim(i, 0)
            for each, i in zip(given, axes, strict=True)
        )
        return Cofactors.apply(a, known), (0, 0)


def _is_doubted(shares: Tensor, values: Tensor, scales: Tensor, is_zero: Tensor) -> Tensor:
    """Marks each matrix whose scales, which are exponents, lift the SVD's error too far.

    ``shares`` are the scaled matrix's cofactors over their 2-norm, and ``values`` its σ.
    """
    error = 4 * UNIT_ROUNDOFF * values[..., 0] / values[..., -2:][..., 0]
    highest = scales.double().masked_fill(is_zero, -torch.inf).amax((-2, -1))
    largest = (shares.abs().log2() + scales).amax((-2, -1))
    is_uneven = (highest - scales.amin((-2, -1))).exp2() > LIMITS.even_cofactor_scales
    return is_uneven & ~(error <= LIMITS.cofactor_error * (largest - highest).exp2())


def _minors_with_zero_row(a: Tensor) -> Tensor:
    """Marks each entry without whose row and column the matrix has a row of zeros."""
    is_used = a != 0
    is_emptied = is_used.sum(-1, keepdim=True) == is_used
    return is_emptied.sum(-2, keepdim=True) > is_emptied


def _phase(unitary: Tensor) -> Tensor:
    """Returns the determinant of a unitary matrix."""
    return Solver(Request(), Keeps.ONE_CALL).determinant(unitary, None).mantissa.sgn()


def _change_of_cofactors(a: Tensor, change: Tensor) -> Tensor:
    """Differentiates the cofactors, which are linear in each column but their own."""
    # Each column of the change comes in at the size of a's rows, or one would swamp the other.
    with torch.no_grad():
        rows = a.abs().amax(-1, keepdim=True)
        rows = rows.where(rows > 0, rows.amax(-2, keepdim=True))
        sizes = (change.abs() / rows.where(rows > 0, 1)).amax(-2, keepdim=True)
        sizes = sizes.where(sizes != 0, 1)
    change = (change / sizes).where(sizes.isfinite(), 0)  # NaN comes back with the sizes
    is_replaced = torch.eye(a.shape[-1], dtype=torch.bool, device=a.device)[:, None, :]
    replaced = torch.where(is_replaced, change[..., None, :, :], a[..., None, :, :])
    cofactors, is_doubted = Cofactors.apply(replaced, None)
    _warn_of(is_doubted & (change != 0).any(-2))
    return torch.where(is_replaced, 0, cofactors * sizes.mT[..., None]).sum(-3)
