"""Triangular solves for many right-hand sides, as matrix products.

A library's triangular solve spends much of its time in the diagonal blocks, one after another. With
those inverted once, nearly all the work is in large products.
"""

from __future__ import annotations

import torch

#: An inverse loses digits to its block's condition, which refinement then has to make up.
_BLOCK = 512


def _inverted(lower: torch.Tensor) -> torch.Tensor:
    """Inverts a stack of lower triangles by halves, so that this too is mostly products."""
    half = lower.shape[-1] // 2
    if half <= 16:
        identity = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
        return torch.linalg.solve_triangular(lower, identity, upper=False)
    first, second = _inverted(torch.cat([lower[:, :half, :half], lower[:, half:, half:]])).chunk(2)
    inverse = torch.zeros_like(lower)
    inverse[:, :half, :half], inverse[:, half:, half:] = first, second
    inverse[:, half:, :half] -= second @ (lower[:, half:, :half] @ first)
    return inverse


class ProductSolver:
    """Solves with a padded float64 work array, in which row i of L @ U is row ``order[i]`` of A."""

    def __init__(self, work: torch.Tensor, order: torch.Tensor) -> None:
        self._work, self._order = work, order.long()
        self._blocks = [slice(start, start + _BLOCK) for start in range(0, len(work), _BLOCK)]
        identity = torch.eye(_BLOCK, dtype=work.dtype, device=work.device)
        corners = identity.repeat(len(self._blocks), 1, 1)
        for corner, own in zip(corners, self._blocks, strict=True):
            size = len(work[own])
            corner[:size, :size] = work[own, own]
        triangles = torch.cat([corners.tril(-1) + identity, corners.mT])
        self._of_lower, transposes = _inverted(triangles).chunk(2)
        self._of_upper = transposes.mT

    def solve(self, vectors: torch.Tensor, transposed: bool) -> torch.Tensor:
        n, x = vectors.shape[1], vectors
        if n < len(self._work):
            x = torch.nn.functional.pad(x, (0, len(self._work) - n))
        if transposed:
            half = self._sweep(self._work, self._of_upper, x.clone(), is_forward=True)
            x = self._sweep(self._work, self._of_lower, half, is_forward=False)
            return x[:, self._order.argsort()[:n]]
        half = self._sweep(self._work.T, self._of_lower.mT, x[:, self._order], is_forward=True)
        x = self._sweep(self._work.T, self._of_upper.mT, half, is_forward=False)
        return x[:, :n].contiguous()

    def _sweep(
        self, triangle: torch.Tensor, inverses: torch.Tensor, b: torch.Tensor, is_forward: bool
    ) -> torch.Tensor:
        """Solves x @ triangle = b, which it overwrites. Going forward, it is the upper triangle."""
        x, steps = torch.empty_like(b), list(zip(self._blocks, inverses, strict=True))
        for own, inverse in steps if is_forward else reversed(steps):
            known = b[:, own]
            size, rest = known.shape[1], slice(own.stop, None) if is_forward else slice(own.start)
            solved = torch.mm(known, inverse[:size, :size], out=x[:, own])
            b[:, rest].addmm_(solved, triangle[own, rest], alpha=-1)
        return x
