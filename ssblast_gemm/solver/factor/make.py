"""Prepares the work array that a rung of the plan starts from, and factors it by a library."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch

from ssblast_gemm.runtime.integers import round_up
from ssblast_gemm.runtime.memory import MemoryGuard
from ssblast_gemm.solver.factor import blocked
from ssblast_gemm.solver.factor.factors import Factors
from ssblast_gemm.solver.factor.library import LibraryCholesky, LibraryLu, LibraryQr
from ssblast_gemm.solver.matrix.equilibrate import Scaling
from ssblast_gemm.solver.matrix.matrix import Matrix
from ssblast_gemm.solver.matrix.scaled import take_hermitian_part
from ssblast_gemm.solver.planning.costs import Approach, Profile
from ssblast_gemm.solver.planning.methods import QR
from ssblast_gemm.solver.planning.plan import Rung
from ssblast_gemm.solver.planning.precisions import FP64, Precision

#: At these orders, Python takes longer to prepare a factorization's launches than a GPU to run
#: them. So the work array grows by this many panels at a time, which is at most a block.
_ORDERS_THAT_SHARE, _SHARED_PANELS = range(513, 8193), 4


class Operations(blocked.Operations, Protocol):
    """A device's operations, which also wrap up their result."""

    def factors(self, inspection: blocked.Inspection) -> Factors: ...


OperationsFor = Callable[[torch.Tensor, blocked.Job], Operations]


class WorkLayout(NamedTuple):
    """The shape and the type of a work array."""

    size: int
    #: Where A's last panel ends.
    end: int
    dtype: torch.dtype


def work_layout(matrix: Matrix, approach: Approach) -> WorkLayout:
    """Pads A to whole panels for the kernels, and further where that lets orders share launches."""
    n, dtype = matrix.n, matrix.work_dtype(approach.precision)
    panel = blocked.panel_columns(dtype) if approach.is_blocked else 1
    is_shared = approach.is_blocked and matrix.borrows and n in _ORDERS_THAT_SHARE
    size = round_up(n, _SHARED_PANELS * panel if is_shared else panel)
    return WorkLayout(size, round_up(n, panel), dtype)


def new_work(matrix: Matrix, approach: Approach) -> torch.Tensor:
    """Returns a work array that is empty but for its padding, which is a part of the identity."""
    n, size = matrix.n, work_layout(matrix, approach).size
    work = matrix.allocate(size, size, approach.precision)
    if size > n:
        matrix.passes.pad(work, n)
    return work


def takes_work_array(approach: Approach) -> bool:
    """Tells whether an approach starts from a row-major work array, which the survey can fill."""
    return approach.is_blocked or approach.precision is not FP64


def shift_of(profile: Profile, precision: Precision) -> float:
    """Returns what shifted Cholesky multiplies the diagonal by."""
    # About the 2-norm of the rounding errors, which is what moves the eigenvalues.
    return 1 + 4 * precision.roundoff * (1 + profile.coupling)


def job_of(matrix: Matrix, scaling: Scaling, rung: Rung) -> blocked.Job:
    return blocked.Job(
        rung.precision,
        rung.method,
        scaling.profile,
        rung.watch,
        scaling.row_sums,
        rung.sheds_digits,
        bars=matrix.bars,
        standby=rung.standby,
        # A shortlist's larger errors may cost a step, which over the bus outweighs a full search.
        tries_shortlists=not matrix.is_streamed,
        end=None if matrix.spread else work_layout(matrix, rung.approach).end,
    )


def filled(matrix: Matrix, scaling: Scaling, rung: Rung, work: torch.Tensor | None) -> torch.Tensor:
    """Returns the work array that the rung's first method starts from.

    ``work`` is one of the right layout that holds the scaled matrix, if there is one.
    """
    if work is None:
        work = new_work(matrix, rung.approach)
        matrix.passes.fill(scaling.scaled, work)
    if scaling.profile.is_asymmetric and rung.method.is_hermitian:
        take_hermitian_part(work)
    if rung.method.shifts:
        work.diagonal().mul_(shift_of(scaling.profile, rung.precision))
    return work


def by_library(matrix: Matrix, scaling: Scaling, rung: Rung, work: torch.Tensor | None) -> Factors:
    """Factors by LAPACK or cuSOLVER, with ``work`` as for ``filled``. Raises Breakdown."""
    method, largest = rung.method, scaling.profile.largest
    if rung.precision is FP64 and not method.is_hermitian:
        # These have the last word on a zero pivot, so they search the rows of A itself.
        work = matrix.passes.write(scaling.scaled, matrix.allocate(matrix.n, matrix.n, FP64).T)
        with MemoryGuard("the float64 factorization", 0, matrix.device):
            return LibraryQr(work) if method is QR else LibraryLu(work, largest)
    # Row-major memory is the column-major transpose, which saves a pass.
    work = filled(matrix, scaling, rung, work).T
    with MemoryGuard("the factorization", 0, matrix.device):
        factors = LibraryCholesky(work) if method.is_hermitian else LibraryLu(work, largest)
    return factors.transposed()
