"""What the small route's kernel and its twin have in common: their input and their result."""

import functools
from typing import NamedTuple

import numpy as np
import torch

from ssblast_gemm.solver import report
from ssblast_gemm.solver.planning.methods import CHOLESKY, LU
from ssblast_gemm.solver.refine.estimates import probe
from ssblast_gemm.solver.report import SolveReport
from ssblast_gemm.solver.status import Figures, Limits

#: The columns of a member's figures. The history has one for each step that may be taken, and
#: repeats its last value to the end.
CONDITION, FORWARD_ERROR, STEPS, HISTORY = range(4)


@functools.lru_cache(maxsize=64)
def unit_probe(n: int, is_complex: bool) -> np.ndarray:
    """Returns the probe with a largest entry of 1, so that its solution's is a bound on ‖A⁻¹‖∞."""
    dtype = torch.complex128 if is_complex else torch.float64
    vector = probe(n, dtype, torch.device("cpu")).numpy()[0]
    return vector / abs(vector).max()


class Findings(NamedTuple):
    """The result of a solve on the small route."""

    #: The solutions, shaped like b. They are garbage for a member that is not fine.
    x: torch.Tensor
    #: Each member's code, by limits with a margin; None if all are fine.
    codes: np.ndarray | None
    #: A row for each member, if they were asked for.
    figures: torch.Tensor | None

    @property
    def declined(self) -> np.ndarray:
        """The members that are not fine, in order."""
        return np.empty(0, np.intp) if self.codes is None else self.codes.nonzero()[0]


class Stack:
    """Float64 matrices with any strides, which the first solve factors."""

    #: Whether factors have been kept, and the codes that the solve which made them gave.
    is_factored = False
    unfit: np.ndarray | None = None

    def __init__(
        self,
        matrices: torch.Tensor,
        is_positive: bool,
        keeps: bool,
        start: torch.Tensor | None = None,
    ) -> None:
        """``keeps`` says whether later solves will want the factors.

        ``start`` has LU's column scales, (members, n) and at least 1, for the rows' maxima.
        """
        self.matrices, self.is_positive = matrices, is_positive
        self.keeps, self.start = keeps, start

    def solve(
        self, b: torch.Tensor, transposed: bool, limits: Limits, wants_figures: bool
    ) -> Findings:
        """Solves for b of shape (members, n, columns). The first call must not be transposed.

        A single matrix may also come without the first axis, with b of shape (n,) or (n, columns).
        """
        raise NotImplementedError

    def precondition(self, b: torch.Tensor, transposed: bool) -> torch.Tensor | None:
        """Applies kept factors once, with no checks. Returns None where a solve must serve."""
        return None


def report_of(found: Findings, is_positive: bool) -> SolveReport | None:
    """Describes the members that were fine by the worst of each figure, if any were recorded."""
    if found.figures is None or len(found.declined) == len(found.figures):
        return None
    declined = torch.from_numpy(found.declined).to(found.figures.device)
    worst = found.figures.index_fill(0, declined, 0).amax(0).tolist()
    condition, error = max(worst[CONDITION], 1.0), worst[FORWARD_ERROR]
    figures = Figures(condition, backward_error=worst[-1], forward_error=error)
    history = worst[HISTORY:][: int(worst[STEPS])]
    return report.of_small_route(CHOLESKY if is_positive else LU, found.x.device, figures, history)
