"""The small route's two tries: from a scaling by maxima, and then from a better one.

Scaling by maxima can leave a sparse matrix in wild units looking singular. Curtis and Reid's
scaling undoes any choice of units, but costs a solve of its own.
"""

import numpy as np
import torch

from ssblast_gemm.detect import DeviceInfo
from ssblast_gemm.solver.small.findings import Findings, Stack
from ssblast_gemm.solver.small.kernel import KernelStack
from ssblast_gemm.solver.small.twin import TwinStack
from ssblast_gemm.solver.status import Code, Limits, limits_for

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


class SmallFactors:
    """The factors of a matrix or a stack on the small route. Every member gets the same tries."""

    def __init__(
        self, matrices: torch.Tensor, is_positive: bool, keeps: bool, info: DeviceInfo | None
    ) -> None:
        """``info`` is the device that a test has named, if any."""
        is_gpu = info.is_gpu if info else matrices.is_cuda
        self._first = (KernelStack if is_gpu else TwinStack)(matrices, is_positive, keeps)
        #: Whether factors have been kept, and the codes that the solve which made them gave.
        self.is_factored = False
        self._unfit: np.ndarray | None = None

    def solve(
        self, b: torch.Tensor, transposed: bool, limits: Limits, wants_figures: bool
    ) -> Findings:
        first = self._first
        x, codes, figures = found = first.solve(b, transposed, limits, wants_figures)
        if not self.is_factored:
            self.is_factored = first.keeps
            self._unfit = codes if first.keeps else None
        elif self._unfit is not None:  # kept factors are not judged again
            codes = self._unfit if codes is None else np.maximum(codes, self._unfit)
        if codes is None:
            return found
        members, n = len(codes), first.matrices.shape[-1]
        # Cholesky's scaling needs no second try.
        if first.is_positive or n > _LARGEST_RETRIED or codes.max() == Code.CHANGED:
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

    def precondition(self, b: torch.Tensor, transposed: bool) -> torch.Tensor | None:
        """Applies a single matrix's factors once, with no checks. Returns None for a stack."""
        is_single = self._first.matrices.ndim == 2 and self._unfit is None
        if is_single and isinstance(self._first, TwinStack):
            return self._first.precondition(b, transposed)
        return None
