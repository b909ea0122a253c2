"""Finds, many at a time, the members that no route could solve."""

import numpy as np
import torch

from ssblast_gemm.solver.small.findings import unit_probe
from ssblast_gemm.solver.small.twin import chunks
from ssblast_gemm.solver.small.twin_factors import ScaledFactors, largest
from ssblast_gemm.solver.status import LIMITS, Code, Figures, Status, Verdict, judge

#: Larger members are not looked at on the host, as the dispatcher is as quick.
_LARGEST_ORDER = 256


def _not_finite(code: Code, entries: torch.Tensor) -> Verdict:
    return Verdict(code, (np.nan if entries.isnan().any() else np.inf,))


def without_bad_copies(b: torch.Tensor, status: Status) -> torch.Tensor:
    """Notes as lost each copy whose b has NaN or Inf. Returns b, or a copy with zeros for them."""
    copies = b.unflatten(2, (status.codes.shape[1], -1))
    is_finite = copies.isfinite().all((1, 3))
    members, bad = (~is_finite).numpy(force=True).nonzero()
    if not len(members):
        return b
    status.note(_not_finite(Code.B_NOT_FINITE, copies[members[0], :, bad[0]]), True, members, bad)
    return torch.where(is_finite[:, None, :, None], copies, 0).flatten(2)


def note_hopeless(
    matrices: torch.Tensor, members: np.ndarray, is_positive: bool, status: Status
) -> np.ndarray:
    """Notes as lost the members that are not finite, singular or not definite, and marks them."""
    is_bad, n = ~matrices.isfinite().all((1, 2)).numpy(force=True), matrices.shape[1]
    status.note(_not_finite(Code.A_NOT_FINITE, matrices[is_bad.argmax()]), True, members[is_bad])
    if n > _LARGEST_ORDER:
        return is_bad
    stack = matrices.numpy(force=True)
    test = _is_indefinite if is_positive else _is_singular
    with np.errstate(all="ignore"):
        marks = [test(stack[run]) for run in chunks(len(stack), n, 1)]
    is_hopeless = ~is_bad & np.concatenate(marks)
    code = Code.NOT_DEFINITE if is_positive else Code.SINGULAR
    status.note(Verdict(code), True, members[is_hopeless])
    return is_bad | is_hopeless


def _is_indefinite(a: np.ndarray) -> np.ndarray:
    """Marks the matrices whose scales are in range, and on which Cholesky breaks down."""
    factors = ScaledFactors(a, True)
    return np.ravel(factors.has_broken_down & np.isfinite(largest(factors.rows)))


def _is_singular(a: np.ndarray) -> np.ndarray:
    """Marks the matrices that the judge calls singular, and that have a null vector entry by entry.

    Such a vector shows that no other scaling could change the verdict.
    """
    factors = ScaledFactors(a, False)
    factors.lift_zero_pivots(2.0**-70)
    probe = np.tile(unit_probe(a.shape[1], a.dtype.kind == "c"), (len(a), 1, 1))
    has_null_vector = np.zeros(len(a), bool)
    for transposed in (True, False):
        solution = factors.solve(probe, transposed)
        z = solution / largest(abs(solution))
        z[abs(z) < LIMITS.null_noise] = 0
        matrix = factors.scaled if transposed else factors.scaled.swapaxes(1, 2)
        product, terms = factors.multiply(z, matrix), factors.multiply(abs(z), abs(matrix))
        has_null_vector |= (abs(product) <= LIMITS.null_residual * terms).all((1, 2))
    norm = abs(factors.scaled).sum(2).max(1, initial=1)
    condition = norm * factors.inverse_norm(solution, False).ravel()
    return has_null_vector & (judge(Figures(condition), LIMITS) == Code.NEARLY_SINGULAR)
