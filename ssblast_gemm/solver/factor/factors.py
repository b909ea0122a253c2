"""What the solver needs of a factorization, and the blocked algorithm's factors."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np
import scipy.sparse
import torch
from scipy.sparse import csgraph

from ssblast_gemm.runtime.arrays import wide_dtype
from ssblast_gemm.solver.factor.blocked import Inspection
from ssblast_gemm.solver.matrix.matrix import Matrix
from ssblast_gemm.solver.planning.precisions import Precision

#: Inverts the matrix whose rows, in the order given second, are those of the packed L U.
InvertLu = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Factors:
    """An approximate inverse of the scaled matrix."""

    #: The size of the real type that they are solved in.
    real_bytes: int
    #: The largest pivot over the matrix's largest entry, where no growth has ended the attempt.
    growth = 0.0
    #: The precision of the last updates, if Cholesky has gone on in fewer digits than it began in.
    shed_to: Precision | None = None

    def solve(self, vectors: torch.Tensor, transposed: bool) -> torch.Tensor:
        """Applies the inverse, or its plain transpose, to float64 vectors."""
        raise NotImplementedError

    def solve_in_digits(
        self, vectors: torch.Tensor, transposed: bool, digits: Precision
    ) -> torch.Tensor:
        """Solves for many real vectors. The off-diagonal products may run in ``digits``."""
        return self.solve(vectors, transposed)

    def check(self) -> None:
        """Raises Breakdown. This may wait for the device, so work is best queued before it."""

    def pivots(self) -> np.ndarray | None:
        """Returns the pivots' sizes, if they have been read."""
        return None

    def diagonal(self) -> torch.Tensor:
        """Returns float64 numbers whose product is the determinant of the factors' product."""
        raise NotImplementedError

    def root(self, n: int) -> torch.Tensor:
        """Returns Cholesky's factors as an upper triangle R, such that their product is Rᴴ R."""
        raise NotImplementedError

    def inverse(self, matrix: Matrix, invert: InvertLu) -> torch.Tensor:
        """Returns the inverse of the factors' product, by backward stable triangular solves."""
        return self.solve(torch.eye(matrix.n, dtype=matrix.dtype, device=matrix.device), False).T

    def transposed(self) -> Factors:
        return Adapted(self, True, None)

    def rescaled(self, changes: torch.Tensor) -> Factors:
        """Adapts the factors to scales whose exponents are smaller by ``changes``."""
        return Adapted(self, False, changes)


class Adapted(Factors):
    """The factors of a matrix, from those of its transpose or from those at other scales."""

    def __init__(self, base: Factors, is_transposed: bool, changes: torch.Tensor | None) -> None:
        self._base, self._is_transposed, self._changes = base, is_transposed, changes
        self._scales = None if changes is None else changes.double().exp2().unbind()
        self.real_bytes, self.growth, self.shed_to = base.real_bytes, base.growth, base.shed_to

    def solve(self, vectors: torch.Tensor, transposed: bool) -> torch.Tensor:
        if self._scales is None:
            return self._base.solve(vectors, transposed != self._is_transposed)
        before, after = reversed(self._scales) if transposed else self._scales
        return self._base.solve(vectors * before, transposed != self._is_transposed).mul_(after)

    def pivots(self) -> np.ndarray | None:
        return self._base.pivots()

    def diagonal(self) -> torch.Tensor:
        assert self._changes is None
        return self._base.diagonal()

    def root(self, n: int) -> torch.Tensor:
        assert self._changes is None
        return self._base.root(n).conj() if self._is_transposed else self._base.root(n)

    def transposed(self) -> Factors:
        changes = None if self._changes is None else self._changes.flip(0)
        return Adapted(self._base, not self._is_transposed, changes)

    def rescaled(self, changes: torch.Tensor) -> Factors:
        total = changes if self._changes is None else self._changes + changes
        return Adapted(self._base, self._is_transposed, total)


class BlockedFactors(Factors):
    """Solves with the work array, in which row i of L @ U is row ``order[i]`` of the matrix."""

    def __init__(self, work: torch.Tensor, order: torch.Tensor, inspection: Inspection) -> None:
        self.work, self.order, self._inspection = work, order, inspection
        self.real_bytes, self.shed_to = work.dtype.to_real().itemsize, inspection.shed_to

    def check(self) -> None:
        self._inspection.check()

    def pivots(self) -> np.ndarray:
        return self._inspection.pivots

    def diagonal(self) -> torch.Tensor:
        return signed(self.work.diagonal(), swaps_in(self.order))

    def solve(self, vectors: torch.Tensor, transposed: bool) -> torch.Tensor:
        n, solve = vectors.shape[1], torch.linalg.solve_triangular
        x = self.work.new_zeros((len(self.work), len(vectors)))
        x[:n] = vectors.T
        if transposed:
            x = solve(self.work.T, x, upper=False)
            x = solve(self.work.T, x, upper=True, unitriangular=True)[self.order.argsort()]
        else:
            x = solve(self.work, x[self.order], upper=False, unitriangular=True)
            x = solve(self.work, x, upper=True)
        return x[:n].T.to(vectors.device, vectors.dtype).contiguous()

    def root(self, n: int) -> torch.Tensor:
        upper = self.work[:n, :n].triu().to(wide_dtype(self.work))  # which is D Lᴴ
        return upper.div_(upper.diagonal().real.sqrt()[:, None])

    def inverse(self, matrix: Matrix, invert: InvertLu) -> torch.Tensor:
        n = matrix.n
        return invert(self.work[:n, :n], self.order[:n]).to(matrix.device)


def signed(diagonal: torch.Tensor, swaps: int) -> torch.Tensor:
    """Returns a float64 copy of U's diagonal, with the sign of that many row swaps in it."""
    diagonal = diagonal.to(wide_dtype(diagonal), copy=True)
    diagonal[0] *= (-1) ** swaps
    return diagonal


def swapped(rows: Iterable[int], swaps: torch.Tensor) -> list[int]:
    """Returns the rows in their order after LAPACK's swaps, which count from 1."""
    order = list(rows)
    for row, pivot in enumerate(swaps.tolist()):
        order[row], order[pivot - 1] = order[pivot - 1], order[row]
    return order


def swaps_in(order: torch.Tensor) -> int:
    """Counts the swaps that make up a permutation: one less than its length for each cycle."""
    n, targets = len(order), order.numpy(force=True)
    if (np.diff(targets) == 1).all():
        return 0
    graph = scipy.sparse.csr_array((np.ones(n), targets, np.arange(n + 1)), (n, n))
    return n - csgraph.connected_components(graph, return_labels=False)
