"""Refinement's work on vectors, in plain torch. ``gpu/vectors.py`` has the fused kernels."""

from typing import NamedTuple

import numpy as np
import torch

from ssblast_gemm.runtime.powers import exponents_of, times_power_of_two
from ssblast_gemm.solver.matrix.scaled import parts
from ssblast_gemm.solver.refine.krylov import KrylovSpace


class Exponents(NamedTuple):
    """The exponents of a system's row and column scales."""

    rows: torch.Tensor
    columns: torch.Tensor
    lowest_row: int
    highest_column: int


class Sizes(NamedTuple):
    """The sizes of an iterate, one figure for each right-hand side. NaN wins in a maximum."""

    #: Largest entries.
    residual: np.ndarray
    solution: np.ndarray
    correction: np.ndarray
    #: Those of the given system, times 2^lowest_row and 2^−highest_column to keep them in range.
    given_residual: np.ndarray
    given_solution: np.ndarray
    #: max |r|ᵢ / (|A||x| + |b|)ᵢ
    componentwise: np.ndarray
    #: min (|A||x| + |b|)ᵢ, or 1 if that is less.
    smallest_terms: np.ndarray
    #: 2-norms.
    residual_norm: np.ndarray
    solution_norm: np.ndarray


class Vectors:
    """The operations on vectors. Every argument is contiguous."""

    def scale(self, b: torch.Tensor, exponents: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns b · 2^(exponents − shifts), and the shifts that bring each vector near 1."""
        shifts = exponents_of(b, exponents).amax(1, keepdim=True)
        return times_power_of_two(b, exponents - shifts), shifts

    def unscale(
        self, y: torch.Tensor, exponents: torch.Tensor, shifts: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns x = y · 2^(exponents + shifts), and each vector's largest part in x and y."""
        x = times_power_of_two(y, exponents + shifts)
        return x, torch.stack([parts(x), parts(y)]).abs_().amax(-1)

    def krylov_space(self, residual: torch.Tensor, length: int) -> KrylovSpace:
        return KrylovSpace(residual, length)

    def measure(
        self,
        residual: torch.Tensor,
        y: torch.Tensor,
        correction: torch.Tensor,
        b: torch.Tensor,
        magnitudes: torch.Tensor,
        exponents: Exponents,
    ) -> Sizes:
        """Reduces each vector to its sizes. ``magnitudes`` is |A||y|."""
        rows, columns, lowest_row, highest_column = exponents
        weights = torch.stack([lowest_row - rows, columns - highest_column]).double().exp2_()
        r, x, terms = residual.abs(), y.abs(), b.abs().add_(magnitudes)
        # The last use of each array overwrites it, as passes over memory set the time.
        largest = [r.amax(1), x.amax(1), correction.abs().amax(1)]
        norms = [torch.linalg.vector_norm(each, dim=1) for each in (r, x)]
        smallest = terms.amin(1).clamp_(max=1)
        relative = torch.div(r, terms.clamp_(min=2.0**-1022), out=terms).amax(1)
        given = [r.mul_(weights[0]).amax(1), x.mul_(weights[1]).amax(1)]
        found = torch.stack([*largest, *given, relative, smallest, *norms])
        return Sizes(*found.numpy(force=True))
