"""Estimates of the 2-norm condition from any factors, which can show that the rank is full."""

import math
from collections.abc import Callable

import numpy as np
import torch

from ssblast_gemm.solver.factor.factors import Factors
from ssblast_gemm.solver.least_squares.gram import Triangle
from ssblast_gemm.solver.least_squares.tall import TallMatrix, sent
from ssblast_gemm.solver.refine.estimates import probe
from ssblast_gemm.solver.status import LIMITS

#: So many steps on so many vectors make ``Limits.rank_margin`` safe.
_POWER_STEPS, _POWER_VECTORS = 4, 16


def _largest_eigenvalue(
    apply: Callable[[torch.Tensor], torch.Tensor], start: torch.Tensor
) -> float:
    for _ in range(_POWER_STEPS):
        start = apply(start / torch.linalg.vector_norm(start, dim=1, keepdim=True))
    return float(torch.linalg.vector_norm(start, dim=1).max())


def condition(matrix: TallMatrix, factors: Factors, units: np.ndarray) -> float:
    """Estimates the 2-norm condition of Â · diag(units) from below. NaN stands for a huge one."""
    start = probe(_POWER_VECTORS * matrix.n, matrix.dtype, matrix.device).view(-1, matrix.n)
    weights = sent(units, matrix.device)

    def times_gram(y: torch.Tensor) -> torch.Tensor:
        if isinstance(factors, Triangle):
            return y @ factors.upper.T @ factors.upper.conj()
        return matrix.sweep(y.new_zeros((len(y), matrix.m)), y)[1]

    top = _largest_eigenvalue(lambda y: times_gram(y * weights) * weights, start)
    bottom = _largest_eigenvalue(lambda y: factors.solve(y / weights, False) / weights, start)
    return math.sqrt(top * bottom)


def is_surely_full(matrix: TallMatrix, factors: Factors, units: np.ndarray, rcond: float) -> bool:
    """Tells whether every singular value of Â · diag(units) is well over rcond times the largest.

    Refinement must have shown that the factors are close to those of Â.
    """
    with np.errstate(all="ignore"):  # a unit may be tiny, or have underflowed
        start = probe(matrix.n, matrix.dtype, matrix.device) / sent(units, matrix.device)
        inverse = np.linalg.norm(factors.solve(start, False).numpy(force=True) / units)
        bound = float(np.sqrt(LIMITS.probe_safety * inverse) * np.linalg.norm(matrix.norms * units))
    return bound * rcond < 1 or condition(matrix, factors, units) * LIMITS.rank_margin * rcond < 1
