"""Finds scales under which some permutation puts each row's and column's largest entry on the
diagonal: Olschowka and Neumaier's maximum-product scaling, in whole exponents.

Sweeps over norms cannot undo a bad scaling of a matrix that is mostly zeros. This can, but it runs
on the host and takes longer than a factorization, so it is tried only in place of a warning.
"""

import numpy as np
import scipy.sparse
import torch
from scipy.sparse import csgraph

from ssblast_gemm.runtime.powers import NO_EXPONENT, exponents_of
from ssblast_gemm.solver.matrix.passes import Passes

#: About this many entries are considered: all of a small matrix, and else each row's largest.
_MOST_ENTRIES = 2**21
_FEWEST_IN_ROW = 32
#: Bounds the entries visited while scales are relaxed. Stopping early leaves valid scales too.
_MOST_VISITS = 2**29


def matching_exponents(
    matrix: torch.Tensor, passes: Passes, exponents: torch.Tensor
) -> torch.Tensor | None:
    """Returns new row and column exponents, near the given ones; None if A has no matching."""
    n = matrix.shape[1]
    rows, columns, sizes = _largest_entries(matrix, passes, exponents)
    places = rows.astype(np.int32), columns.astype(np.int32)  # all that SciPy takes before 1.15
    costs = scipy.sparse.csr_array((sizes.max(initial=0) + 1.0 - sizes, places), (n, n))
    if (csgraph.maximum_bipartite_matching(costs) < 0).any():
        return None
    partner = csgraph.min_weight_full_bipartite_matching(costs)[1]
    matched = sizes[columns == partner[rows]]

    # With its matched entry scaled to 1, a row bounds the other columns' scales by its partner's.
    sources, slacks = partner[rows], matched[rows] - sizes
    lowered = _shortest_paths(sources, columns, slacks, n)
    raised = -_shortest_paths(columns, sources, slacks, n)
    # At either extreme many entries are as large as the diagonal, and halfway between few are.
    across = (lowered + raised) // 2
    change = np.array([-matched - across[partner], across])
    return exponents + torch.from_numpy(change).to(exponents.device)


def _largest_entries(matrix: torch.Tensor, passes: Passes, exponents: torch.Tensor) -> np.ndarray:
    """Lists rows, columns and scaled exponents of nonzero entries, in the order of the rows."""
    n = matrix.shape[1]
    down, across = exponents
    kept = min(n, max(_MOST_ENTRIES // n, _FEWEST_IN_ROW))
    found = exponents.new_zeros((2, n, kept))
    for rows, chunk in passes.chunks(matrix):
        found[:, rows] = torch.stack(exponents_of(chunk, down[rows, None] + across).topk(kept, 1))
    passes.total("the rows' largest entries", found)
    sizes, columns = found.numpy(force=True)
    is_entry = sizes != NO_EXPONENT
    return np.array([is_entry.nonzero()[0], columns[is_entry], sizes[is_entry]])


def _shortest_paths(
    sources: np.ndarray, targets: np.ndarray, lengths: np.ndarray, n: int
) -> np.ndarray:
    """Returns each node's distance from the nearest node, itself included, by Bellman and Ford."""
    order = np.argsort(targets, kind="stable")
    sources, lengths = sources[order], lengths[order]
    starts = np.searchsorted(targets[order], np.arange(n))
    distances = np.zeros(n, np.int64)
    for _ in range(min(n, _MOST_VISITS // len(sources))):
        before, distances = distances, np.minimum.reduceat(distances[sources] + lengths, starts)
        if np.array_equal(before, distances):
            break
    return distances
