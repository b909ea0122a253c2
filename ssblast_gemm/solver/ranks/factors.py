"""Triangular solves with factors whose columns are shared among ranks.

A sweep takes one small collective for each block. Between two, every rank multiplies the block's
rows of its own columns, so all read their shares at the same time.
"""

import functools
from collections.abc import Iterator

import numpy as np
import torch

from ssblast_gemm.runtime.arrays import wide_dtype
from ssblast_gemm.runtime.integers import as_slice
from ssblast_gemm.runtime.products import add_product
from ssblast_gemm.runtime.ranks import Ranks
from ssblast_gemm.solver.factor.factors import Factors, signed, swaps_in
from ssblast_gemm.solver.planning.shares import Block, Share


class SharedFactors(Factors):
    """Solves with the matrix whose columns, in a share's order, have been factored.

    Row i of L @ U is row ``order[i]`` of it. Of Cholesky's factors, only L and D are there.
    """

    def __init__(
        self,
        work: torch.Tensor,
        order: torch.Tensor,
        share: Share,
        ranks: Ranks,
        pivots: np.ndarray,
        is_hermitian: bool,
    ) -> None:
        self._work, self._order, self._share, self._ranks = work, order, share, ranks
        self._pivots, self._is_hermitian = pivots, is_hermitian
        self.real_bytes = work.dtype.to_real().itemsize
        self._places, self._own_columns = (
            torch.from_numpy(each).to(work.device) for each in (share.places, share.own_columns)
        )

    def pivots(self) -> np.ndarray:
        return self._pivots

    def _own_diagonal(self) -> torch.Tensor:
        columns = torch.arange(self._share.width, device=self._work.device)
        return self._work[self._own_columns, columns]

    def diagonal(self) -> torch.Tensor:
        diagonal = self._work.new_zeros(self._share.size)
        diagonal[self._own_columns] = self._own_diagonal()
        self._ranks.total("the determinant", diagonal)
        return signed(diagonal, swaps_in(self._order))

    def solve(self, vectors: torch.Tensor, transposed: bool) -> torch.Tensor:
        b = self._work.new_zeros((len(vectors), self._share.size))
        b[:, self._places] = vectors.to(b.dtype)
        if self._is_hermitian:  # L D Lᴴ, whose transpose is its conjugate
            own = self._solve_plainly(b.conj_physical() if transposed else b, is_upper=False)
            x = self._solve_transposed((own / self._own_diagonal().real).conj_physical_(), False)
            x = x if transposed else x.conj_physical_()
        elif transposed:
            half = self._solve_transposed(b[:, self._own_columns], is_upper=True)
            x = b
            x[:, self._order] = self._solve_transposed(half[:, self._own_columns], is_upper=False)
        else:
            half = self._whole(self._solve_plainly(b[:, self._order], is_upper=False))
            x = self._whole(self._solve_plainly(half, is_upper=True))
        return x[:, self._places].to(vectors.dtype)

    def _whole(self, own: torch.Tensor) -> torch.Tensor:
        """Joins the ranks' entries of each vector."""
        whole = own.new_zeros((len(own), self._share.size))
        whole[:, self._own_columns] = own
        self._ranks.total("half of a solve", whole)
        return whole

    def _sweep(
        self, count: int, is_upper: bool, transposed: bool
    ) -> Iterator[tuple[Block, slice, torch.Tensor, torch.Tensor]]:
        """Yields the blocks in the order in which ``count`` vectors are solved with a triangle.

        With each come this rank's columns of the triangle beside the block's diagonal part, their
        entries in the block's rows, and a buffer for the vectors' entries in the block.
        """
        flat, blocks = self._work.new_zeros(count * self._share.block), self._share.blocks
        self._ranks.agree("a triangular solve", count, is_upper, transposed)
        for block in blocks if is_upper == transposed else reversed(blocks):
            beside, width = as_slice(block.after if is_upper else block.before), len(block.columns)
            buffer = flat[: count * width].view(count, width)
            yield block, beside, self._work[as_slice(block.columns), beside], buffer

    def _solve_plainly(self, b: torch.Tensor, is_upper: bool) -> torch.Tensor:
        """Solves T x = b, and returns this rank's entries of x. The others' sums come to them."""
        own, ranks = b.new_zeros((len(b), self._share.width)), self._ranks
        for block, known, entries, rest in self._sweep(len(b), is_upper, False):
            with ranks.holding_back():
                rest[:] = b[:, as_slice(block.columns)] if block.here else 0
                add_product(rest, own[:, known], entries.T, -1)
            ranks.add_up(rest)
            with ranks.holding_back():
                if block.here:
                    self._divide(own[:, as_slice(block.here)], rest, block, is_upper, False)
        return own

    def _solve_transposed(self, own: torch.Tensor, is_upper: bool) -> torch.Tensor:
        """Solves Tᵀ x = b, given this rank's entries of b, which it overwrites."""
        x, ranks = own.new_empty((len(own), self._share.size)), self._ranks
        for block, later, entries, solved in self._sweep(len(own), is_upper, True):
            with ranks.holding_back():
                if here := block.here:
                    self._divide(solved.zero_(), own[:, as_slice(here)], block, is_upper, True)
            ranks.broadcast(solved, block.owner)
            with ranks.holding_back():
                add_product(own[:, later], solved, entries, -1)
                x[:, as_slice(block.columns)] = solved
        return x

    def _divide(
        self, out: torch.Tensor, b: torch.Tensor, block: Block, is_upper: bool, transposed: bool
    ) -> None:
        """Solves with a triangle of the block's diagonal part, into an array of zeros.

        An inverse is quicker, but only substitution is stable enough for float64 factors.
        """
        if self.real_bytes == 8:
            out.copy_(self._substitute(b, block, is_upper, transposed))
        else:
            inverse = self._inverses[block.columns.start, is_upper]
            add_product(out, b, inverse if transposed else inverse.T, 1)

    def _substitute(
        self, b: torch.Tensor, block: Block, is_upper: bool, transposed: bool
    ) -> torch.Tensor:
        corner = self._work[as_slice(block.columns), as_slice(block.here)].to(b.dtype)
        corner = corner if transposed else corner.T
        upper = is_upper == transposed
        solve = torch.linalg.solve_triangular
        return solve(corner, b, upper=upper, left=False, unitriangular=not is_upper)

    @functools.cached_property
    def _inverses(self) -> dict[tuple[int, bool], torch.Tensor]:
        """The inverted diagonal parts, made at the first solve, once the scratch is freed."""
        work, found = self._work, {}
        for block in self._share.own_blocks:
            identity = torch.eye(len(block.here), dtype=wide_dtype(work), device=work.device)
            for is_upper in (False,) if self._is_hermitian else (False, True):
                inverse = self._substitute(identity, block, is_upper, True)
                found[block.columns.start, is_upper] = inverse.to(work.dtype)
        return found
