"""The equilibrated system that refinement works on, and how errors in it are measured."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from ssblast_gemm.solver.equilibrate import Equilibrated
from ssblast_gemm.solver.extended import extended_residual
from ssblast_gemm.solver.passes import Passes
from ssblast_gemm.solver.vectors import Vectors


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

    def __init__(
        self, matrix: Equilibrated, passes: Passes, vectors: Vectors, transposed: bool
    ) -> None:
        self.transposed, self.vectors = transposed, vectors
        self._scaled, self._passes = matrix.scaled, passes
        self.n, self.has_extended_residual = len(matrix.row_sums), matrix.profile.is_sparse
        rows, columns = matrix.row_exponents, matrix.column_exponents
        if transposed:
            rows, columns = columns, rows
        #: The binary logarithm of the ratio of the largest column scale to the smallest.
        self.column_span = int(columns.max() - columns.min())

        # The given system's r and x are these weights times the equilibrated ones, up to constants
        # that may be out of range.
        weights = np.ldexp(1.0, np.array([rows.min() - rows, columns - columns.max()], np.int32))
        together = np.stack([rows, columns, *weights.view(np.int64)])  # for a single transfer
        on_device = torch.from_numpy(together).to(self._scaled.matrix.device)
        self._rows, self._columns = on_device[0], on_device[1]
        self._weights = on_device[2:].view(torch.float64)

        sums, even_sums = self._row_sums(matrix, columns)
        self.norm = float(sums.max())
        self._given_norm = float((even_sums * weights[0]).max())

    def _row_sums(self, matrix: Equilibrated, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of Â, and those if every column had the smallest column scale."""
        even_sums = matrix.even_row_sums if self.column_span else matrix.row_sums
        if not self.transposed and even_sums is not None:
            return matrix.row_sums, even_sums
        weights = np.stack([np.ones(self.n), np.ldexp(1.0, columns.min() - columns)])
        vectors = torch.from_numpy(weights).to(self._scaled.matrix)
        sums = self._passes.multiply_accurately(self._scaled, vectors, self.transposed)[1]
        return tuple(sums.numpy(force=True))

    def scale(self, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """b̂, with each right-hand side near 1 in size, and the exponents that undo that."""
        return self.vectors.scale(b, self._rows)

    def unscale(self, y: torch.Tensor, shifts: torch.Tensor) -> tuple[torch.Tensor, np.ndarray]:
        """x, and each solution's largest part in x and in y."""
        return self.vectors.unscale(y, self._columns, shifts)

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
        sizes = self.vectors.measure(residual, y, correction, b, magnitudes, self._weights)
        r, x = sizes.residual, sizes.solution
        with np.errstate(all="ignore"):
            given = sizes.weighted_residual / sizes.weighted_solution / self._given_norm
            given = np.ldexp(given, -self.column_span)
            normwise = np.where(r == 0, 0.0, np.maximum(r / x / self.norm, given))
            normwise[~np.isfinite(x)] = np.nan
            step = sizes.correction / x
        norms = sizes.residual_norm, sizes.solution_norm
        return residual, Errors(normwise, sizes.componentwise, *norms, step)
