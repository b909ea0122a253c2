"""The equilibrated system that refinement works on, and how errors in it are measured."""

from __future__ import annotations

import copy
import functools
from typing import NamedTuple

import numpy as np
import torch

from ssblast_gemm.runtime.arrays import wide_dtype
from ssblast_gemm.solver.factor.factors import Factors
from ssblast_gemm.solver.matrix.equilibrate import Scaling
from ssblast_gemm.solver.matrix.matrix import ChangeCheck
from ssblast_gemm.solver.matrix.passes import Passes
from ssblast_gemm.solver.planning.precisions import Precision
from ssblast_gemm.solver.refine.extended import extended_residual
from ssblast_gemm.solver.refine.vectors import Exponents, Vectors
from ssblast_gemm.solver.status import UNIT_ROUNDOFF

#: The first of so many parts of |A||x| is often enough to show that a residual is small.
_FLOOR_SHARE = 4


class Errors(NamedTuple):
    """The errors of an iterate, one for each right-hand side; NaN where it is not finite."""

    #: ‖r‖∞ / (‖A‖∞‖x‖∞), as given or as equilibrated, whichever is larger.
    normwise: np.ndarray
    #: max |r|ᵢ / (|A||x| + |b|)ᵢ, which no scaling changes.
    componentwise: np.ndarray
    #: ‖r‖∞ of the given system, but for a constant factor.
    given_residual: np.ndarray
    residual_norm: np.ndarray
    solution_norm: np.ndarray
    solution_largest: np.ndarray
    #: The step that led to x, as a fraction of x.
    correction: np.ndarray
    #: Times ‖Â⁻¹‖∞, this bounds the forward error in the caller's units.
    sensitivity: np.ndarray
    #: How much larger, beside ‖x‖∞, the column scales can make an error than it is beside ‖y‖∞.
    unit: np.ndarray
    #: See ``Sizes``.
    smallest_terms: np.ndarray


class System:
    """The system Â y = b̂, where Â is the equilibrated matrix or its transpose."""

    def __init__(self, matrix: Scaling, passes: Passes, vectors: Vectors, transposed: bool) -> None:
        self.transposed, self.vectors = transposed, vectors
        self.scaled, self._passes, self._largest = matrix.scaled, passes, matrix.profile.largest
        self.dtype = wide_dtype(matrix.scaled.matrix)
        self.n, self.has_extended_residual = matrix.exponents.shape[1], matrix.profile.is_sparse
        survey = matrix.survey
        rows, columns = matrix.exponents.unbind()
        row_range = int(survey.lowest_row), int(survey.highest_row)
        column_range = int(survey.lowest_column), int(survey.highest_column)
        if transposed:
            rows, columns, row_range, column_range = columns, rows, column_range, row_range
        self.exponents = Exponents(rows, columns, row_range[0], column_range[1])
        #: The binary logarithm of the ratio of the largest column scale to the smallest.
        self.column_span = column_range[1] - column_range[0]
        self.has_moderate_columns = survey.highest_column - survey.lowest_column <= 16
        #: Returns Ây, with the error of an ordinary product.
        self.multiply = functools.partial(passes.multiply, matrix.scaled, transposed=transposed)
        #: A check of A that the next residual is to make, which only ``checking`` sets.
        self.check: ChangeCheck | None = None
        is_surveyed = not (transposed or matrix.is_copy)
        self.norm, self.given_norm = (
            (survey.norm, survey.given_norm) if is_surveyed else self._norms()
        )

    def _norms(self) -> tuple[float, float]:
        """Returns ‖Â‖∞, and ‖A‖∞ at the lowest row and column exponents, to keep it in range."""
        rows, columns, *_ = self.exponents
        down, across = ((e.min() - e).double().exp2_() for e in (rows, columns))
        vectors = torch.stack([torch.ones_like(across), across]).to(self.dtype)
        sums = self._passes.multiply_accurately(self.scaled, vectors, self.transposed)[1]
        sums[1] *= down
        norm, given_norm = sums.amax(1).tolist()
        return norm, given_norm

    def checking(self, check: ChangeCheck) -> System:
        """Returns the system for one solve, whose first residual makes that check if it can."""
        if not check.is_due or self.transposed or self.scaled.matrix is not check.matrix.entries:
            return self
        system = copy.copy(self)
        system.check = check
        return system

    def precondition(self, factors: Factors, b: torch.Tensor) -> torch.Tensor:
        """Applies the factors once, in the caller's units, and reads nothing back."""
        scaled, shifts = self.vectors.scale(b, self.exponents.rows)
        y = factors.solve(scaled, self.transposed)
        return self.vectors.unscale(y, self.exponents.columns, shifts)[0]

    def residual(
        self, y: torch.Tensor, b: torch.Tensor, is_rough: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns b̂ − Ây, recomputed from A, and |Â||y|, which ``is_rough`` lets be 1% off."""
        if self.has_extended_residual:
            return extended_residual(
                self._passes, self.scaled, self._largest, y, b, self.transposed
            )
        check = self.check
        if check and check.is_due and (found := self._passes.checking_product(self.scaled, y)):
            product, magnitudes, checksum = found
            check.run(checksum)
        else:
            product, magnitudes = self._passes.multiply_accurately(
                self.scaled, y, self.transposed, is_rough
            )
        return b - product, magnitudes

    def times_rows(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns rows @ Â, and the same product of their magnitudes."""
        return self._passes.multiply_accurately(self.scaled, rows, not self.transposed)

    def bare_residual(self, y: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """Returns b̂ − Ây, recomputed from A."""
        if self.has_extended_residual:
            return self.residual(y, b)[0]
        return b - self._passes.accurate_product(self.scaled, y, self.transposed)

    def measure_step(
        self,
        before: tuple[torch.Tensor, torch.Tensor],
        y: torch.Tensor,
        b: torch.Tensor,
        digits: Precision,
        hoped: float,
    ) -> tuple[torch.Tensor, Errors]:
        """Returns y's residual and errors, from a nearby iterate and its residual.

        Only the step between them is multiplied, in digits, and the normwise error includes a bound
        on what those lose. A componentwise error under ``hoped`` may be overstated up to it.
        """
        passes, scaled, transposed = self._passes, self.scaled, self.transposed
        step = y - before[0]
        residual = passes.less_product(before[1], scaled, step, transposed, digits)
        for terms in (self.n // _FLOOR_SHARE, self.n):
            sizes = passes.magnitudes(scaled, y[:, :terms], transposed, self.has_moderate_columns)
            errors = self.errors(residual, sizes, y, b, step, self.step_error(digits))
            if (errors.componentwise <= hoped).all():
                break
        return residual, errors

    def step_error(self, digits: Precision) -> float:
        """Bounds the error in an entry of Âd in digits, for a d whose largest entry is 1."""
        return self.n * self._largest * digits.term_error

    def errors(
        self,
        residual: torch.Tensor,
        magnitudes: torch.Tensor,
        y: torch.Tensor,
        b: torch.Tensor,
        correction: torch.Tensor,
        step_error: float = 0.0,
    ) -> Errors:
        """Measures y, given its residual, |Â||y|, and the correction that has led to it."""
        sizes = self.vectors.measure(residual, y, correction, b, magnitudes, self.exponents)
        r, given_r, x = sizes.residual, sizes.given_residual, sizes.solution
        with np.errstate(all="ignore"):
            if step_error:
                r, given_r = (each + step_error * sizes.correction for each in (r, given_r))
            given = given_r / sizes.given_solution / self.given_norm
            given = np.ldexp(given, -self.column_span)
            normwise = np.where(r == 0, 0.0, np.maximum(r / x / self.norm, given))
            normwise[~np.isfinite(x)] = np.nan
            step = sizes.correction / x
            doubt = r + 2 * UNIT_ROUNDOFF * self.norm * x
            sensitivity = np.where(doubt == 0, 0.0, doubt / sizes.given_solution)
            unit = x / sizes.given_solution
        return Errors(
            normwise=normwise,
            componentwise=sizes.componentwise,
            given_residual=given_r,
            residual_norm=sizes.residual_norm,
            solution_norm=sizes.solution_norm,
            solution_largest=x,
            correction=step,
            sensitivity=sensitivity,
            unit=unit,
            smallest_terms=sizes.smallest_terms,
        )
