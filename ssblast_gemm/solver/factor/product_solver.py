"""Triangular solves for many right-hand sides, as matrix products.

A library's triangular solve spends much of its time in the diagonal blocks, one after another. With
those inverted once, and the rest halved again and again, nearly all the work is in large products.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ssblast_gemm.runtime.integers import ceil_div

#: An inverse loses digits to its block's condition, which refinement then has to make up.
_BLOCK = 512
#: Subtracts the second matrix times the third from the first.
Subtract = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], object]


def subtract_in_float64(out: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    out.addmm_(left, right, alpha=-1)


def diagonal_blocks(matrices: torch.Tensor, side: int) -> torch.Tensor:
    """Views the whole blocks along the diagonal of each matrix, by an axis before the last two."""
    *leading, size, _ = matrices.shape
    *strides, down, across = matrices.stride()
    shape = (*leading, size // side, side, side)
    return matrices.as_strided(shape, (*strides, side * (down + across), down, across))


def _inverted_blocks(work: torch.Tensor, of_panels: torch.Tensor) -> torch.Tensor:
    """Inverts the diagonal blocks of L and of Uᵀ, by doubling their panels' inverses."""
    panels, _, side, _ = of_panels.shape
    whole = len(work) // _BLOCK
    shape = 2, ceil_div(len(work), _BLOCK), _BLOCK, _BLOCK
    blocks, inverses = work.new_zeros(shape), work.new_zeros(shape)
    blocks[0, :whole] = diagonal_blocks(work, _BLOCK)
    if rest := len(work) % _BLOCK:
        blocks[0, whole, :rest, :rest] = work[-rest:, -rest:]
    blocks[1] = blocks[0].mT
    padded = work.new_zeros((2, shape[1] * _BLOCK // side, side, side))
    padded[0, :panels], padded[1, :panels] = of_panels[:, 0], of_panels[:, 1].mT
    diagonal_blocks(inverses, side).copy_(padded.unflatten(1, (-1, _BLOCK // side)))
    while side < _BLOCK:
        pairs, given = (diagonal_blocks(each, 2 * side) for each in (inverses, blocks))
        first, second = pairs[..., :side, :side], pairs[..., side:, side:]
        pairs[..., side:, :side].sub_(second @ (given[..., side:, :side] @ first))
        side *= 2
    return inverses


class _Sweep(NamedTuple):
    """Solves x @ triangle = b, which it overwrites. Going forward, it is the upper triangle."""

    triangle: torch.Tensor
    inverses: torch.Tensor
    is_forward: bool
    subtract: Subtract

    def __call__(self, b: torch.Tensor) -> torch.Tensor:
        x = torch.empty_like(b)
        self._solve(b, x, range(0, b.shape[1], _BLOCK))
        return x

    def _solve(self, b: torch.Tensor, x: torch.Tensor, starts: range) -> None:
        if len(starts) == 1:
            own = slice(starts.start, starts.stop)
            size = min(_BLOCK, b.shape[1] - starts.start)
            torch.mm(b[:, own], self.inverses[starts.start // _BLOCK, :size, :size], out=x[:, own])
            return
        halves = starts[: len(starts) // 2], starts[len(starts) // 2 :]
        first, second = halves if self.is_forward else halves[::-1]
        known, rest = slice(first.start, first.stop), slice(second.start, second.stop)
        self._solve(b, x, first)
        self.subtract(b[:, rest], x[:, known], self.triangle[known, rest])
        self._solve(b, x, second)


class ProductSolver:
    """Solves with a padded float64 work array, in which row i of L @ U is row ``order[i]`` of A."""

    def __init__(self, work: torch.Tensor, order: torch.Tensor, of_panels: torch.Tensor) -> None:
        """``of_panels`` has the inverses of each panel's corner of L, and of U."""
        self._work, self._order = work, order.long()
        self._of_lower, transposes = _inverted_blocks(work, of_panels)
        self._of_upper = transposes.mT

    def solve(
        self, vectors: torch.Tensor, transposed: bool, subtract: Subtract = subtract_in_float64
    ) -> torch.Tensor:
        n, x, work = vectors.shape[1], vectors, self._work
        if n < len(work):
            x = torch.nn.functional.pad(x, (0, len(work) - n))
        if transposed:
            half = _Sweep(work, self._of_upper, True, subtract)(x.clone())
            return _Sweep(work, self._of_lower, False, subtract)(half)[:, self._order.argsort()[:n]]
        half = _Sweep(work.T, self._of_lower.mT, True, subtract)(x[:, self._order])
        return _Sweep(work.T, self._of_upper.mT, False, subtract)(half)[:, :n].contiguous()
