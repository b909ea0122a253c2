"""The small route's two tries: from a scaling by maxima, and then from a better one.

Scaling by maxima can leave a sparse matrix in wild units looking singular. Curtis and Reid's
scaling undoes any choice of units, but costs a solve of its own.
"""

import numpy as np
import torch

from ssblast_gemm.solver import report
from ssblast_gemm.solver.small.findings import Findings, Stack
from ssblast_gemm.solver.status import Code, Limits, Verdict, limits_for

#: A larger member's second try would take about as long as the blocked route.
_LARGEST_RETRIED = 512
#: Keeps the least-squares problem regular, as a constant can move between rows and columns.
_DAMPING = 1e-6


def column_scales(matrices: torch.Tensor, kind: type[Stack]) -> torch.Tensor:
    """Returns Curtis and Reid's column scales, which are at least 1.

    With row scales, they bring the nonzero entries' logarithms nearest to 0 in least squares.
    """
    sizes = matrices.abs()
    pattern = (sizes != 0).double()
    logarithms = sizes.log2_().nan_to_num_(0, 0, 0)
    # The normal equations, with the rows' unknowns eliminated.
    means = pattern / pattern.sum(2, keepdim=True).clamp_(min=1)
    normal = torch.diag_embed(pattern.sum(1) + _DAMPING) - pattern.mT @ means
    right_side = means.mT @ logarithms.sum(2, keepdim=True) - logarithms.sum(1)[..., None]
    limits = limits_for(matrices.shape[-1], 1e-8, has_margin=True)
    exponents = kind(normal, False, False).solve(right_side, False, limits, False).x
    exponents = (exponents - exponents.amin(1, keepdim=True)).nan_to_num_().clamp_(0, 1000)
    return exponents[..., 0].exp2_()


def solve(
    first: Stack, b: torch.Tensor, transposed: bool, limits: Limits, wants_figures: bool
) -> Findings:
    """Solves as ``Stack.solve`` does, with the same tries for every member.

    Raises ValueError if the matrices have changed since they were factored.
    """
    x, codes, figures = found = first.solve(b, transposed, limits, wants_figures)
    if first.keeps and not first.is_factored:
        first.is_factored, first.unfit = True, codes
    elif first.unfit is not None:  # kept factors are not judged again
        codes = first.unfit if codes is None else np.maximum(codes, first.unfit)
    if codes is None:
        return found
    if codes.max() == Code.CHANGED:
        raise report.error(Verdict(Code.CHANGED))
    members, n = len(codes), first.matrices.shape[-1]
    if first.is_positive or n > _LARGEST_RETRIED:  # Cholesky's scaling needs no second try
        return Findings(x, codes, figures)

    chosen = torch.from_numpy(codes.nonzero()[0]).to(b.device)
    shape = members, n, b.numel() // (members * n)
    matrices = first.matrices.detach().reshape(members, n, n)[chosen]
    matrices = matrices.mT if transposed else matrices
    second = type(first)(matrices, False, False, column_scales(matrices, type(first)))
    again = second.solve(b.reshape(shape)[chosen], False, limits, wants_figures)
    x.view(shape)[chosen] = again.x
    if figures is not None and again.figures is not None:
        figures[chosen] = again.figures
    if again.codes is None:
        return Findings(x, None, figures)
    codes = codes.copy()
    codes[codes != 0] = again.codes
    return Findings(x, codes, figures)
