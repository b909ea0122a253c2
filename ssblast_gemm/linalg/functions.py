"""SciPy's ``solve``, ``inv`` and ``det``, and NumPy's ``slogdet``."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ssblast_gemm.linalg.checks import check_square
from ssblast_gemm.linalg.determinants import Det
from ssblast_gemm.linalg.operands import (
    is_traced_by_jax,
    on_callers_stream,
    operand,
    system,
)
from ssblast_gemm.linalg.structure import as_division, check_structure
from ssblast_gemm.linalg.substitution import Checks, substitute
from ssblast_gemm.linalg.tensors import (
    determinant_of,
    invert_tensor,
    matrix_as_read,
    solve_tensors,
)
from ssblast_gemm.linalg.tracing import traced
from ssblast_gemm.linalg.triangles import STRUCTURES
from ssblast_gemm.runtime.arrays import wide_dtype
from ssblast_gemm.solver.autograd.determinants import Slogdet
from ssblast_gemm.solver.guards import isolated, public_call


class SlogdetResult(NamedTuple):
    sign: Any
    logabsdet: Any


@public_call
def solve(
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> Any:
    """Solves a @ x = b, or with ``transposed`` a.T @ x = b, as ``scipy.linalg.solve`` does.

    Nothing is overwritten, and NaN or Inf in an entry that is read is always refused.
    """
    structure = check_structure(assume_a)
    if is_traced_by_jax(a, b):
        return traced().solve(a, b, structure, lower, transposed)
    with on_callers_stream(a, b):
        matrix, right_side, result = system("a", a, b)
        result, shape = result.widened_for_integers(matrix, right_side), None
        matrix = matrix if matrix.ndim > 1 else matrix.reshape(1, -1)
        check_square(matrix)
        if matrix.numel() == 1:
            matrix, right_side, shape = as_division(matrix, right_side)
        if form := STRUCTURES.get(structure):
            checks = Checks(check_finite, True, result.is_numpy_float32)
            with isolated(matrix):
                x = substitute(matrix, right_side, form, checks, "T" if transposed else "N")
        else:
            columns = right_side.shape[-1] if right_side.ndim > 1 else 1
            matrix = matrix_as_read(matrix, structure, lower, check_finite, columns)
            x = solve_tensors(
                matrix.mT if transposed else matrix,
                right_side,
                structure == "positive definite",
                result.dtype,
                result.is_numpy_float32,
            )
        x = result.made_from(x, right_side)
        return x if shape is None else x.reshape(shape)


@public_call
def inv(
    a: Any,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    assume_a: str | None = None,
    lower: bool = False,
) -> Any:
    """Inverts a from its float64 factors, as ``scipy.linalg.inv`` does, and checks the result."""
    structure = check_structure(assume_a)
    if is_traced_by_jax(a):
        return traced().inv(a, structure, lower)
    with on_callers_stream(a):
        matrix, result = operand("a", a)
        check_square(matrix)
        n, is_positive = matrix.shape[-1], structure == "positive definite"
        if form := STRUCTURES.get(structure):
            checks = Checks(check_finite, True, result.is_numpy_float32)
            identity = torch.eye(n, dtype=torch.float64, device=matrix.device)
            with isolated(matrix):
                inverse = substitute(matrix, identity, form, checks)
        else:
            matrix = matrix_as_read(matrix, structure, lower, check_finite, n)
            inverse = invert_tensor(matrix, is_positive, result.is_numpy_float32)
        return result.made_from(inverse, inverse)


def _of_no_entries(a: torch.Tensor) -> torch.Tensor:
    """Returns a zero for each matrix of an empty stack, or for each empty one, with a gradient."""
    return a.to(wide_dtype(a)).sum((-2, -1))


@public_call
def slogdet(a: Any) -> SlogdetResult:
    """Returns the determinant's sign and the logarithm of its modulus, from float64 factors.

    As with ``numpy.linalg.slogdet``, a zero pivot gives 0 and -inf.
    """
    if is_traced_by_jax(a):
        return SlogdetResult(*traced().slogdet(a))
    with on_callers_stream(a):
        matrix, result = operand("a", a)
        check_square(matrix)
        if matrix.numel():
            sign, logarithm = determinant_of(matrix, Slogdet, None)
        else:
            sign, logarithm = _of_no_entries(matrix).detach() + 1, _of_no_entries(matrix).real
        result = result.widened_for_integers(matrix)
        return SlogdetResult(
            result.made_from(sign), result.typed(result.dtype.to_real()).made_from(logarithm)
        )


@public_call
def det(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    """Returns the determinant in float64 or complex128, as ``scipy.linalg.det`` does."""
    if is_traced_by_jax(a):
        return traced().det(a)
    with on_callers_stream(a):
        matrix, result = operand("a", a)
        check_square(matrix)
        determinant = determinant_of(matrix, Det) if matrix.numel() else _of_no_entries(matrix) + 1
        return result.typed(determinant.dtype).made_from(determinant)
