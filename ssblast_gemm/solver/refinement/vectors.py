"""Refinement's work on vectors, in plain torch. ``gpu/vectors.py`` has the fused kernels."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from ssblast_gemm.solver.refinement.krylov import KrylovSpace
from ssblast_gemm.solver.scaling.passes import parts
from ssblast_gemm.solver.scaling.powers import largest_exponents, times_power_of_two


class Exponents(NamedTuple):
    """Of a system's row and column scales."""

    rows: torch.Tensor
    columns: torch.Tensor
    lowest_row: int
    highest_column: int


class Sizes(NamedTuple):
    """One figure for each right-hand side. NaN wins in a maximum."""

    #: Largest entries.
    residual: np.ndarray
    solution: np.ndarray
    correction: np.ndarray
    #: Those of the given system, times 2^lowest_row and 2^−highest_column to keep them in range.
    given_residual: np.ndarray
    given_solution: np.ndarray
    #: max |r|ᵢ / (|A||x| + |b|)ᵢ
    componentwise: np.ndarray
    #: 2-norms.
    residual_norm: np.ndarray
    solution_norm: np.ndarray


class Vectors:
    """Every argument is contiguous."""

    def scale(self, b: torch.Tensor, exponents: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """b · 2^(exponents − shifts), and the shifts that bring each vector near 1 in size."""
        shifts = largest_exponents(b, exponents, dim=1)[:, None]
        return times_power_of_two(b, exponents - shifts), shifts

    def unscale(
        self, y: torch.Tensor, exponents: torch.Tensor, shifts: torch.Tensor
    ) -> tuple[torch.Tensor, np.ndarray]:
        """x = y · 2^(exponents + shifts), and each vector's largest part in x and in y."""
        x = times_power_of_two(y, exponents + shifts)
        return x, torch.stack([parts(x), parts(y)]).abs_().amax(-1).numpy(force=True)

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
        """``magnitudes`` is |A||y|."""
        sizes = torch.stack([residual, y, correction]).abs()
        relative = sizes[0] / b.abs().add_(magnitudes).clamp_(min=2.0**-1022)
        rows, columns, lowest_row, highest_column = exponents
        weights = torch.stack([lowest_row - rows, columns - highest_column]).double().exp2_()
        largest = [sizes.amax(-1), (sizes[:2] * weights[:, None]).amax(-1), relative.amax(-1)[None]]
        found = torch.cat([*largest, torch.linalg.vector_norm(sizes[:2], dim=-1)])
        return Sizes(*found.numpy(force=True))
