"""The equilibrated system that refinement works on, and how errors in it are measured."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from ssblast_gemm.solver.refinement.extended import extended_residual
from ssblast_gemm.solver.refinement.vectors import Exponents, Vectors
from ssblast_gemm.solver.scaling.equilibrate import Equilibrated
from ssblast_gemm.solver.scaling.passes import Passes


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
        self.n, self.has_extended_residual = matrix.exponents.shape[1], matrix.profile.is_sparse
        survey, (rows, columns) = matrix.survey, matrix.exponents.unbind()
        row_range = int(survey.lowest_row), int(survey.highest_row)
        column_range = int(survey.lowest_column), int(survey.highest_column)
        if transposed:
            rows, columns, row_range, column_range = columns, rows, column_range, row_range
        self._exponents = Exponents(rows, columns, row_range[0], column_range[1])
        #: The binary logarithm of the ratio of the largest column scale to the smallest.
        self.column_span = column_range[1] - column_range[0]
        if transposed or matrix.given_norm is None:
            self.norm, self._given_norm = self._norms()
        else:
            self.norm, self._given_norm = survey.norm, matrix.given_norm

    def _norms(self) -> tuple[float, float]:
        """‖Â‖∞, and ‖A‖∞ at the lowest row and column exponents, which keep it in range."""
        rows, columns, *_ = self._exponents
        down, across = ((e.min() - e).double().exp2_() for e in (rows, columns))
        vectors = torch.stack([torch.ones_like(across), across]).to(self._scaled.matrix.dtype)
        sums = self._passes.multiply_accurately(self._scaled, vectors, self.transposed)[1]
        sums[1] *= down
        norm, given_norm = sums.amax(1).tolist()
        return norm, given_norm

    def scale(self, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """b̂, with each right-hand side near 1 in size, and the exponents that undo that."""
        return self.vectors.scale(b, self._exponents.rows)

    def unscale(self, y: torch.Tensor, shifts: torch.Tensor) -> tuple[torch.Tensor, np.ndarray]:
        """x, and each solution's largest part in x and in y."""
        return self.vectors.unscale(y, self._exponents.columns, shifts)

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
        sizes = self.vectors.measure(residual, y, correction, b, magnitudes, self._exponents)
        r, x = sizes.residual, sizes.solution
        with np.errstate(all="ignore"):
            given = sizes.given_residual / sizes.given_solution / self._given_norm
            given = np.ldexp(given, -self.column_span)
            normwise = np.where(r == 0, 0.0, np.maximum(r / x / self.norm, given))
            normwise[~np.isfinite(x)] = np.nan
            step = sizes.correction / x
        norms = sizes.residual_norm, sizes.solution_norm
        return residual, Errors(normwise, sizes.componentwise, *norms, step)
