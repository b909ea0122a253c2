"""A matrix with its scales, and the ways in which passes go over an array."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch


class Scaled(NamedTuple):
    """Stands for diag(rows) @ matrix @ diag(columns), which is formed only to be factored."""

    matrix: torch.Tensor
    rows: torch.Tensor
    columns: torch.Tensor | None = None

    def oriented(self, transposed: bool) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """Returns the scales of a product's input and of its output."""
        return (self.rows, self.columns) if transposed else (self.columns, self.rows)

    def of_strip(self, rows: slice, strip: torch.Tensor) -> Scaled:
        """Gives ``strip``, which holds the given rows of the matrix, their scales."""
        return Scaled(strip, self.rows[rows], self.columns)

    def transpose(self) -> Scaled:
        across = self.rows.new_ones(self.matrix.shape[1]) if self.columns is None else self.columns
        return Scaled(self.matrix.T, across, self.rows)

    def write_to(self, out: torch.Tensor, rows: slice = slice(None)) -> torch.Tensor:
        torch.mul(self.matrix[rows], self.rows[rows, None], out=out)
        return out if self.columns is None else out.mul_(self.columns)


def parts(tensor: torch.Tensor) -> torch.Tensor:
    """Views real and imaginary parts side by side along the last axis."""
    return torch.view_as_real(tensor).flatten(-2) if tensor.is_complex() else tensor


@functools.lru_cache(maxsize=64)
def slices(length: int, step: int) -> Sequence[slice]:
    """Cuts the indices below ``length`` into runs of ``step``. The last may be shorter."""
    return tuple(slice(start, min(start + step, length)) for start in range(0, length, step))


def row_chunks(matrix: torch.Tensor) -> Sequence[slice]:
    """Lists runs of rows whose temporaries fit the cores' caches, or are small for a GPU."""
    entries = 2**24 if matrix.is_cuda else 2**16 * min(max(torch.get_num_threads(), 4), 32)
    return slices(len(matrix), max(8, entries // matrix.shape[1]))


def are_equal(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """Compares two stacks, of any types and devices, a few rows at a time."""
    if (ours.data_ptr(), ours.stride()[1:]) == (theirs.data_ptr(), theirs.stride()[1:]):
        return True
    chunks = row_chunks(ours.flatten(0, 1)[: ours.shape[1]])
    return all(torch.equal(ours[:, rows], theirs[:, rows].to(ours)) for rows in chunks)


def take_hermitian_part(matrix: torch.Tensor) -> None:
    """Replaces a matrix by the mean of itself and its conjugate transpose."""
    for rows in row_chunks(matrix):
        right = slice(rows.start, None)
        mean = (matrix[rows, right] + matrix[right, rows].mH).div_(2)
        matrix[rows, right], matrix[right, rows] = mean, mean.mH


def times(vectors: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
    return vectors if scale is None else vectors * scale
