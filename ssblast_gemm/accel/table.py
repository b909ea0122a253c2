"""Says which function is served by which of ``linalg``, and gives results its conventions.

Each server takes a ``Call`` and then the original's arguments. Any that it lacks, such as torch's
``out``, leaves the call.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import scipy
import torch

from ssblast_gemm import linalg
from ssblast_gemm.accel import log
from ssblast_gemm.accel.call import Call, overwritten
from ssblast_gemm.accel.gain import Factors, Work
from ssblast_gemm.accel.log import Left
from ssblast_gemm.linalg.checks import refuse_nan
from ssblast_gemm.linalg.structure import as_read, check_structure
from ssblast_gemm.runtime.arrays import as_tensor, wide_dtype
from ssblast_gemm.runtime.tracking import is_tracked

_LU_ALONE = Work(Factors.EXACT)
_LU = Work(Factors.EXACT, returns_matrix=True)
_CHOLESKY = _LU._replace(is_positive=True)
_INVERSE = _LU._replace(cubes=(4 / 3, 4 / 3))
_TWO_TRIANGLES, _ONE_TRIANGLE = Work(Factors.GIVEN), Work(Factors.GIVEN, triangles=1)
#: The originals take a QR factorization, and we a Gram matrix.
_LEAST_SQUARES = Work(Factors.EXACT, is_positive=True, cubes=(1, 2))
_WITH_SINGULAR_VALUES = _LEAST_SQUARES._replace(cubes=(2, 2))
_DENSE = ("general", "symmetric", "hermitian", "positive definite")
#: Its module is private, and has moved between versions.
_NumpySlogdet = type(np.linalg.slogdet(np.eye(1)))
_SCIPY = tuple(map(int, scipy.__version__.split(".")[:2]))
#: SciPy has rewritten its functions in turn, which has changed their results' layouts and types.
_SOLUTION_ORDER: Literal["C", "F"] = "C" if _SCIPY >= (1, 17) else "F"


def _leave_if(condition: Any, reason: str = log.ARGUMENTS) -> None:
    if condition:
        raise Left(reason)


def _is_positive(assume_a: Any) -> bool:
    """Leaves a band or a triangle to SciPy, which solves it in far fewer operations."""
    structure = check_structure(assume_a)
    _leave_if(structure not in _DENSE or assume_a == "banded")
    return structure == "positive definite"


def _numpy_solve(call: Call, /, a: Any, b: Any) -> Any:
    call.admit(Work(Factors.ROUGH), a, b)
    _leave_if(a.ndim > 2 and b.ndim != a.ndim)  # NumPy 1 and 2 disagree about such a b
    return call.give(as_tensor(linalg.solve(a, b)))


def _scipy_solve(
    call: Call,
    /,
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> Any:
    call.admit(Work(Factors.ROUGH, _is_positive(assume_a)), a, b)
    _leave_if(overwritten(a, overwrite_a) is not None, log.IN_PLACE)
    _leave_if(transposed and (np.iscomplexobj(a) or np.iscomplexobj(b)))
    x = linalg.solve(
        a, b, lower, check_finite=check_finite, assume_a=assume_a, transposed=transposed
    )
    return call.give(as_tensor(x), _SOLUTION_ORDER, overwritten(b, overwrite_b))


def _torch_solve(call: Call, /, A: Any, B: Any, *, left: bool = True) -> Any:
    _leave_if(not left)
    call.admit(Work(Factors.ROUGH), A, B)
    if A.ndim > 2 and B.shape == A.shape[:-1]:  # a vector for each member
        return call.give(linalg.solve(A, B[..., None])[..., 0])
    return call.give(linalg.solve(A, B), "F" if B.ndim > 1 else "C")


def _numpy_inv(call: Call, /, a: Any) -> Any:
    return call.give(linalg.inv(call.take(_INVERSE, a)))


def _scipy_inv(
    call: Call,
    /,
    a: Any,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    assume_a: str | None = None,
    lower: bool = False,
) -> Any:
    call.admit(_INVERSE._replace(is_positive=_is_positive(assume_a)), a)
    # Only as a NumPy array is it judged in float32's precision, as SciPy judges it.
    matrix = a if a.real.itemsize == 4 else call.moved(a)
    inverse = linalg.inv(matrix, check_finite=check_finite, assume_a=assume_a, lower=lower)
    return call.give(as_tensor(inverse), _SOLUTION_ORDER, overwritten(a, overwrite_a))


def _torch_inv(call: Call, /, A: Any) -> Any:
    return call.give(linalg.inv(call.take(_INVERSE, A)), "F")


def _numpy_slogdet(call: Call, /, a: Any) -> Any:
    return _NumpySlogdet(*map(call.give, linalg.slogdet(call.take(_LU_ALONE, a))))


def _torch_slogdet(call: Call, /, A: Any) -> Any:
    parts = map(call.give, linalg.slogdet(call.take(_LU_ALONE, A)))
    return torch.return_types.linalg_slogdet(tuple(parts))  # type: ignore[attr-defined]


def _numpy_det(call: Call, /, a: Any) -> Any:
    matrix = call.take(_LU_ALONE, a)
    sign, logarithm = map(call.give, linalg.slogdet(matrix.to(wide_dtype(matrix))))
    return (sign * np.exp(logarithm)).astype(a.dtype)  # as NumPy does, so it warns of overflow


def _scipy_det(call: Call, /, a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    _leave_if(overwrite_a, log.IN_PLACE)
    return call.give(linalg.det(call.take(_LU_ALONE, a)))


def _torch_det(call: Call, /, A: Any) -> Any:
    return call.give(linalg.det(call.take(_LU_ALONE, A)).to(A.dtype))


def _numpy_cholesky(call: Call, a: Any, /, *, upper: bool = False) -> Any:
    return call.give(linalg.cholesky(call.take(_CHOLESKY, a), not upper, check_finite=False))


def _scipy_cholesky(
    call: Call, /, a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    factor = linalg.cholesky(call.take(_CHOLESKY, a), lower, check_finite=check_finite)
    # By columns, or ``cho_solve`` would transpose it for ten times as long as it solves.
    return call.give(factor, "F", overwritten(a, overwrite_a, _SCIPY >= (1, 18)))


def _scipy_cho_factor(
    call: Call, /, a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    matrix = call.take(_CHOLESKY, a)
    factor = linalg.cholesky(matrix, lower, check_finite=check_finite)
    into = overwritten(a, overwrite_a, _SCIPY >= (1, 18))
    if into is not None or _SCIPY < (1, 18):
        factor += matrix.triu(1) if lower else matrix.tril(-1)  # which LAPACK does not touch
    return call.give(factor, "F", into), np.array(lower) if _SCIPY >= (1, 18) else lower


def _torch_cholesky(call: Call, /, input: Any, *, upper: bool = False) -> Any:
    call.admit(_CHOLESKY, input)
    _leave_if(is_tracked(input), log.GRADIENT)  # torch's is symmetric, and SciPy reads a triangle
    return call.give(linalg.cholesky(call.moved(input), not upper, check_finite=False), "F")


def _lu(matrix: torch.Tensor) -> tuple[torch.Tensor, Any]:
    """Returns LAPACK's factors and pivots, without those that ``linalg`` adds for refinement."""
    refuse_nan(matrix)
    lu, pivots, _ = torch.linalg.lu_factor_ex(matrix)
    # Where rounding has left a tiny pivot, the original may find a zero, and say so.
    smallest, largest = lu.diagonal().abs().aminmax()
    _leave_if(not smallest > len(lu) ** 0.5 * torch.finfo(lu.dtype).eps * largest, log.SINGULAR)
    return lu, pivots.numpy(force=True) - 1


def _scipy_lu_factor(
    call: Call, /, a: Any, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    lu, pivots = _lu(call.take(_LU, a))
    return call.give(lu, "F", overwritten(a, overwrite_a)), pivots


def _scipy_dgesv(
    call: Call, /, a: Any, b: Any, overwrite_a: bool = False, overwrite_b: bool = False
) -> Any:
    matrix, right_side = call.take(_LU, a, b), call.moved(b)
    _leave_if(not a.dtype == b.dtype == np.float64)
    into_a, into_b = overwritten(a, overwrite_a), overwritten(b, overwrite_b)
    lu, pivots = _lu(matrix)
    # Both are by columns already, so nothing can run out of memory once a has been overwritten.
    x = linalg.lu_solve((lu, pivots), right_side).t().contiguous().t()
    return call.give(lu, "F", into_a), pivots, call.give(x, "F", into_b), 0


def interpolators_dsysv(
    call: Call, /, a: Any, b: Any, *, overwrite_a: bool = False, overwrite_b: bool = False
) -> Any:
    """Serves ``RBFInterpolator`` alone, as it discards the factors, which LU cannot give."""
    matrix = as_read(torch, call.take(_LU_ALONE, a, b), "symmetric", lower=False)
    return None, None, call.give(linalg.lu_solve(_lu(matrix), call.moved(b)), "F"), 0


def _scipy_lu_solve(
    call: Call,
    /,
    lu_and_piv: Any,
    b: Any,
    trans: int = 0,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Any:
    _leave_if(not isinstance(lu_and_piv, tuple | list), log.NOT_PLAIN)
    lu, pivots = lu_and_piv
    matrix, right_side = call.take(_TWO_TRIANGLES, lu, b), call.moved(b)
    x = linalg.lu_solve((matrix, pivots), right_side, trans, check_finite=check_finite)
    return call.give(x, "F", overwritten(b, overwrite_b))


def _scipy_cho_solve(
    call: Call, /, c_and_lower: Any, b: Any, overwrite_b: bool = False, check_finite: bool = True
) -> Any:
    _leave_if(not isinstance(c_and_lower, tuple | list), log.NOT_PLAIN)
    c, lower = c_and_lower
    matrix, right_side = call.take(_TWO_TRIANGLES, c, b), call.moved(b)
    x = linalg.cho_solve((matrix, lower), right_side, check_finite=check_finite)
    return call.give(x, "F", overwritten(b, overwrite_b))


def _scipy_solve_triangular(
    call: Call,
    /,
    a: Any,
    b: Any,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Any:
    operands = call.take(_ONE_TRIANGLE, a, b), call.moved(b)
    x = linalg.solve_triangular(*operands, trans, lower, unit_diagonal, check_finite=check_finite)
    return call.give(x, "F", overwritten(b, overwrite_b))


def _fitted(call: Call, work: Work, a: Any, b: Any, cond: Any, driver: str | None) -> Any:
    """Returns SciPy's four results, if a is tall and has full rank."""
    call.admit(work, a, b, is_tall=True)
    _leave_if(a.ndim > 2 or b.ndim > 2)
    _leave_if(cond is not None and cond >= 1)  # which each of LAPACK's drivers reads in its own way
    operands = call.moved(a), call.moved(b)
    _leave_if(is_tracked(*operands), log.GRADIENT)
    x, residues, rank, values = linalg.lstsq(*operands, cond, lapack_driver=driver)
    _leave_if(rank < a.shape[1], log.SINGULAR)
    return x, residues, rank, values


def _numpy_lstsq(call: Call, /, a: Any, b: Any, rcond: Any = None) -> Any:
    cond = 2.0**-52 * max(np.shape(a), default=1) if rcond is None else rcond
    x, residues, rank, values = _fitted(call, _WITH_SINGULAR_VALUES, a, b, cond, None)
    return call.give(x), call.give(residues.reshape(-1)), np.intc(rank), call.give(values)


def _scipy_lstsq(
    call: Call,
    /,
    a: Any,
    b: Any,
    cond: Any = None,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    lapack_driver: str | None = None,
) -> Any:
    _leave_if(overwrite_a or overwrite_b, log.IN_PLACE)
    x, residues, rank, values = _fitted(call, _WITH_SINGULAR_VALUES, a, b, cond, lapack_driver)
    residues = call.give(residues.to(x.dtype) if values is None or _SCIPY >= (1, 18) else residues)
    if _SCIPY >= (1, 18):
        residues, rank = np.asarray(residues), np.int64(rank)
    return call.give(x, "F"), residues, rank, None if values is None else call.give(values)


def _torch_lstsq(call: Call, /, input: Any, b: Any, rcond: Any = None) -> Any:
    call.check_tensors(input, b)
    cond = torch.finfo(input.dtype).eps * max(input.shape, default=1) if rcond is None else rcond
    x, _, rank, _ = _fitted(call, _LEAST_SQUARES, input, b, cond, "gelsy")
    x, none = call.give(x, "F"), input.real.new_empty(0)
    if input.is_cuda:  # its driver gives residuals, and the CPU's gives the rank
        rest = (b - input @ x).abs().square().sum(0).reshape(-1), none.long(), none
    else:
        rest = none, none.new_tensor(rank, dtype=torch.int64), none
    return torch.return_types.linalg_lstsq((x, *rest))  # type: ignore[attr-defined]


#: On given factors, only many columns repay the transfer.
SIZED_BY_B = ("scipy.linalg.cho_solve", "scipy.linalg.lu_solve", "scipy.linalg.solve_triangular")
TABLE: dict[str, Callable[..., Any]] = {
    "numpy.linalg.cholesky": _numpy_cholesky,
    "numpy.linalg.det": _numpy_det,
    "numpy.linalg.inv": _numpy_inv,
    "numpy.linalg.lstsq": _numpy_lstsq,
    "numpy.linalg.slogdet": _numpy_slogdet,
    "numpy.linalg.solve": _numpy_solve,
    "scipy.linalg.cho_factor": _scipy_cho_factor,
    "scipy.linalg.cho_solve": _scipy_cho_solve,
    "scipy.linalg.cholesky": _scipy_cholesky,
    "scipy.linalg.det": _scipy_det,
    "scipy.linalg.inv": _scipy_inv,
    "scipy.linalg.lapack.dgesv": _scipy_dgesv,
    "scipy.linalg.lstsq": _scipy_lstsq,
    "scipy.linalg.lu_factor": _scipy_lu_factor,
    "scipy.linalg.lu_solve": _scipy_lu_solve,
    "scipy.linalg.solve": _scipy_solve,
    "scipy.linalg.solve_triangular": _scipy_solve_triangular,
    "torch.linalg.cholesky": _torch_cholesky,
    "torch.linalg.det": _torch_det,
    "torch.linalg.inv": _torch_inv,
    "torch.linalg.lstsq": _torch_lstsq,
    "torch.linalg.slogdet": _torch_slogdet,
    "torch.linalg.solve": _torch_solve,
}
