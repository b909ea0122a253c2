"""SciPy's ``lstsq``."""

from typing import Any

import torch

from ssblast_gemm.linalg.fitting import check_shapes, rcond_of, solution_of
from ssblast_gemm.linalg.operands import (
    is_traced_by_jax,
    on_callers_stream,
    system,
)
from ssblast_gemm.linalg.tracing import traced
from ssblast_gemm.runtime.tracking import is_transforming
from ssblast_gemm.solver import validate
from ssblast_gemm.solver.guards import public_call

_DRIVERS = ("gelsd", "gelsy", "gelss")


@public_call
def lstsq(
    a: Any,
    b: Any,
    cond: float | None = None,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    lapack_driver: str | None = None,
) -> tuple[Any, Any, Any, Any]:
    """Returns x, the residues, the rank and the singular values, as ``scipy.linalg.lstsq`` does.

    The singular values take longer than x. "gelsy" goes without them and without the residues, as
    in SciPy. Nothing is overwritten, and NaN or Inf is always refused.
    """
    driver = "gelsd" if lapack_driver is None else lapack_driver
    has_values = validate.check_choice("lapack_driver", driver, _DRIVERS) != "gelsy"
    if is_traced_by_jax(a, b):
        return traced().lstsq(a, b, cond, has_values)
    with on_callers_stream(a, b):
        matrix, right_side, result = system("a", a, b)
        result = result.widened_for_integers(matrix, right_side)
        real, leading = result.typed(result.dtype.to_real()), check_shapes(matrix, right_side)
        rcond = rcond_of(cond, torch.finfo(real.dtype).eps)
        x, ranks, values = solution_of(matrix, right_side, rcond, has_values)
        (m, n), ranks = matrix.shape[-2:], ranks.expand(leading)
        residues = x.real.new_empty((*leading, 0))
        if not n or (has_values and m > n and (is_transforming() or (ranks == n).any())):
            residues = _residues(matrix, x, right_side, ranks == n)
        if values is not None:
            # As with a vector x, only a loss beside the largest entry is worth a warning.
            values = real.made_from(values.expand(*leading, -1).clone(), values.flatten())
        rank = real.exactly(ranks.clone()) if leading or is_transforming() else int(ranks)
        return result.made_from(x, right_side), real.made_from(residues), rank, values


def _residues(
    a: torch.Tensor, x: torch.Tensor, b: torch.Tensor, is_full: torch.Tensor
) -> torch.Tensor:
    """Returns each column's ‖b − Ax‖², with NaN for the members of a batch that lack full rank."""
    columns, x = (b, x) if b.ndim > 1 else (b[:, None], x[..., None])
    residual = columns.to(x.device, x.dtype) - a.to(x.dtype) @ x
    sums = (residual * residual.conj()).real.sum(-2)  # abs has no second derivative at zero
    sums = torch.where(is_full.to(x.device)[..., None], sums, torch.nan)
    return sums if b.ndim > 1 else sums[..., 0]
