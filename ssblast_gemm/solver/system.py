"""The equilibrated system that refinement works on, and how errors in it are measured."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from ssblast_gemm.solver.equilibrate import Equilibrated, largest_exponents, times_power_of_two
from ssblast_gemm.solver.extended import extended_residual
from ssblast_gemm.solver.passes import Passes


class Errors(NamedTuple):
    """One figure for each right-hand side; NaN where the iterate is not finite."""

    #: ‖r‖∞ / (‖A‖∞‖x‖∞), as given or as equilibrated, whichever is larger.
    normwise: np.ndarray
    #: max |r|ᵢ / (|A||x| + |b|)ᵢ, which no scaling changes.
    componentwise: np.ndarray
    residual_norm: np.ndarray
    solution_norm: np.ndarray
    #: The step that led to x, as a fraction of x.
    correction: np.ndarray


class System:
    """Â y = b̂, where Â is the equilibrated matrix or its transpose."""

    def __init__(self, matrix: Equilibrated, passes: Passes, transposed: bool) -> None:
        self.transposed, self._scaled, self._passes = transposed, matrix.scaled, passes
        self.n, self.has_extended_residual = len(matrix.row_sums), matrix.profile.is_sparse
        rows, columns = matrix.row_exponents, matrix.column_exponents
        if transposed:
            rows, columns = columns, rows
        device = self._scaled.matrix.device
        self._rows, self._columns = torch.from_numpy(np.stack([rows, columns])).to(device)

        # The given system's r and x are these weights times the equilibrated ones, up to constants
        # that may be out of range. So are the weights that turn Â's row sums into A's.
        weights = np.ldexp(
            1.0, [rows.min() - rows, columns - columns.max(), columns.min() - columns]
        )
        on_device = torch.from_numpy(weights).to(device)
        self._weights = on_device[:2, None]
        sums = np.stack([matrix.row_sums] * 2)
        if transposed or columns.any():
            vectors = torch.stack([torch.ones_like(on_device[2]), on_device[2]])
            vectors = vectors.to(self._scaled.matrix.dtype)
            sums = passes.multiply_accurately(self._scaled, vectors, transposed)[1].numpy(
                force=True
            )
        self.norm = float(sums[0].max())
        self._given_norm = float((sums[1] * weights[0]).max())
        #: The binary logarithm of the ratio of the largest column scale to the smallest.
        self.column_span = int(columns.max() - columns.min())

    def scale(self, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """b̂, with each right-hand side near 1 in size, and the exponents that undo that."""
        shifts = largest_exponents(b, self._rows, dim=1)[:, None]
        return times_power_of_two(b, self._rows - shifts), shifts

    def unscale(self, y: torch.Tensor, shifts: torch.Tensor) -> torch.Tensor:
        return times_power_of_two(y, self._columns + shifts)

    def multiply(self, vectors: torch.Tensor) -> torch.Tensor:
        return self._passes.multiply(self._scaled, vectors, self.transposed)

    def measure(
        self, y: torch.Tensor, b: torch.Tensor, correction: torch.Tensor
    ) -> tuple[torch.Tensor, Errors]:
        """The residual, recomputed from A, and the errors of y."""
        if self.has_extended_residual:
            residual, magnitudes = extended_residual(self._scaled, y, b, self.transposed)
        else:
            product, magnitudes = self._passes.multiply_accurately(self._scaled, y, self.transposed)
            residual = b - product
        sizes = torch.stack([residual, y, correction]).abs()
        relative = sizes[0] / magnitudes.add_(b.abs()).clamp_(min=2.0**-1022)
        found = torch.cat(
            [
                torch.cat([sizes, sizes[:2] * self._weights, relative[None]]).amax(-1),
                torch.linalg.vector_norm(sizes[:2], dim=-1),
            ]
        )
        r, x, step, given_r, given_x, componentwise, r_norm, x_norm = found.numpy(force=True)
        with np.errstate(all="ignore"):
            given = np.ldexp(given_r / given_x / self._given_norm, -self.column_span)
            normwise = np.where(r == 0, 0.0, np.maximum(r / x / self.norm, given))
            normwise[~np.isfinite(x)] = np.nan
            return residual, Errors(normwise, componentwise, r_norm, x_norm, step / x)
