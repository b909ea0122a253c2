"""Makes a rung's factors across ranks, each of which holds some of A's rows.

A rank's rows of A are its columns of Aᵀ. So Aᵀ is factored: A never moves, and a panel and its
search for pivots are on one rank.
"""

import math

import numpy as np
import torch

from ssblast_gemm.solver.factor import blocked
from ssblast_gemm.solver.factor.factors import Factors
from ssblast_gemm.solver.factor.make import OperationsFor, job_of, shift_of
from ssblast_gemm.solver.factor.twin import twin_block
from ssblast_gemm.solver.gpu.updates import gpu_block
from ssblast_gemm.solver.matrix.equilibrate import Scaling
from ssblast_gemm.solver.matrix.matrix import Matrix
from ssblast_gemm.solver.matrix.streamed import StripPasses
from ssblast_gemm.solver.planning.methods import Method
from ssblast_gemm.solver.planning.plan import Rung
from ssblast_gemm.solver.planning.precisions import FP64, Precision
from ssblast_gemm.solver.planning.shares import Share, share_of
from ssblast_gemm.solver.ranks.exchange import Exchange
from ssblast_gemm.solver.ranks.factors import SharedFactors
from ssblast_gemm.solver.status import Breakdown, Cause, Code

#: Every rank holds three blocks of L with all their rows: two packed, and one in transit. Blocks
#: are narrowed to keep them within so many bytes, but not to fewer than so many real columns.
_MOST_BLOCK_BYTES, _NARROWEST_BLOCK = 5 << 28, 512
#: With no library to ask, these breakdowns in float64 are final.
_FINAL = {Cause.ZERO_PIVOT: Code.SINGULAR, Cause.PIVOT_OVERFLOWS: Code.PIVOTS_OVERFLOW}


def narrowed_block(
    block: int, n: int, work: torch.dtype, precision: Precision, method: Method
) -> int:
    """Halves a block's columns while the blocks that every rank holds take too much memory."""
    reals, storage = 1 + work.is_complex, precision.storage
    operands = 3 if work.is_complex and method.is_hermitian else 1
    entry = operands * reals * storage.planes * storage.bits if storage else 8 * work.itemsize
    bits = 3 * n * entry
    while block * bits > 8 * _MOST_BLOCK_BYTES and block * reals > _NARROWEST_BLOCK:
        block //= 2
    return block


def factor_across_ranks(
    matrix: Matrix, scaling: Scaling, rung: Rung, operations_for: OperationsFor
) -> Factors:
    """Factors by the blocked algorithm, on all ranks together. Each raises the same Breakdown."""
    assert matrix.spread is not None
    ranks, rows, info = matrix.spread
    dtype = matrix.work_dtype(rung.precision)
    block = twin_block(dtype) if info.kernel_problem else gpu_block(matrix.n, dtype, rung.precision)
    if ranks.count > 1:
        block = narrowed_block(block, matrix.n, dtype, rung.precision, rung.method)
    share = share_of(rows, ranks.rank, blocked.panel_columns(dtype), block)
    job = job_of(matrix, scaling, rung)._replace(share=share)
    if rung.is_last:
        job = job._replace(largest_growth=math.inf)
    operations = operations_for(_transposed_work(matrix, scaling, rung, share), job)
    try:
        peers = Exchange(operations, ranks, matrix.device)
        inspection = blocked.BlockedAlgorithm(operations, job, peers).run()
        inspection.check()
    except Breakdown as breakdown:
        cause, figures = breakdown.verdict
        if rung.precision is FP64 and cause is Cause.PIVOT_NOT_POSITIVE:
            raise Breakdown(Code.NOT_DEFINITE, *figures) from None
        if rung.is_last and cause in _FINAL:
            raise Breakdown(_FINAL[cause], *figures, matrix.n) from None
        raise
    if share.is_whole:
        factors = operations.factors(inspection)
    else:
        work, order = operations.work.to(matrix.device), operations.order.long().to(matrix.device)
        pivots, is_hermitian = inspection.pivots, rung.method.is_hermitian
        factors = SharedFactors(work, order, share, ranks, pivots, is_hermitian)
    factors.growth = inspection.pivots.max() / scaling.profile.largest if rung.is_last else 0.0
    factors.shed_to = inspection.shed_to
    return factors.transposed()


def _transposed_work(matrix: Matrix, scaling: Scaling, rung: Rung, share: Share) -> torch.Tensor:
    """Returns this rank's columns of the scaled Aᵀ, padded with columns of the identity."""
    passes, count = matrix.passes, len(matrix.entries)
    assert isinstance(passes, StripPasses)
    # A rank with no rows gets a panel that nothing uses, so that no array is empty.
    work = matrix.allocate(share.size, share.width or share.panel, rung.precision)
    places, padding, diagonal = (
        torch.from_numpy(each).to(matrix.device)
        for each in (share.places, np.flatnonzero(share.rows_of_a < 0), share.own_columns)
    )
    work[:, count:] = work[padding] = 0
    if scaling.profile.is_asymmetric and rung.method.is_hermitian:
        passes.fill_hermitian_part(scaling.scaled, places, work)
    else:
        passes.fill_transposed(scaling.scaled, places, work)
    columns = torch.arange(share.width, device=matrix.device)
    work[diagonal[count:], columns[count:]] = 1
    if rung.method.shifts:
        work[diagonal, columns] *= shift_of(scaling.profile, rung.precision)
    return work
