"""Refinement's work on vectors, in plain torch. ``gpu/vectors.py`` has the fused kernels."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from ssblast_gemm.solver.equilibrate import largest_exponents, times_power_of_two
from ssblast_gemm.solver.passes import parts


class Sizes(NamedTuple):
    """One figure for each right-hand side. NaN wins in a maximum."""

    #: Largest entries.
    residual: np.ndarray
    solution: np.ndarray
    correction: np.ndarray
    weighted_residual: np.ndarray
    weighted_solution: np.ndarray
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

    def orthogonalize(
        self, w: torch.Tensor, basis: torch.Tensor, coefficients: torch.Tensor, known: int
    ) -> None:
        """Extends each orthonormal ``basis[:known, i]`` by what is new in ``w[i]``.

        Then w[i] = coefficients[i, known, :known + 1] @ basis[:known + 1, i].
        """
        if known:
            old, projections = basis[:known], []
            for _ in range(2):  # classical Gram-Schmidt, twice
                projections.append(torch.linalg.vecdot(old, w))
                w = w - (projections[-1][..., None] * old).sum(0)
            coefficients[:, known, :known] = (projections[0] + projections[1]).T
        size = torch.linalg.vector_norm(w, dim=1)
        coefficients[:, known, known] = size
        torch.div(w, size.clamp(min=2.0**-1000)[:, None], out=basis[known])

    def measure(
        self,
        residual: torch.Tensor,
        y: torch.Tensor,
        correction: torch.Tensor,
        b: torch.Tensor,
        magnitudes: torch.Tensor,
        weights: torch.Tensor,
    ) -> Sizes:
        """``magnitudes`` is |A||y|. ``weights`` has a row for the residual and one for y."""
        sizes = torch.stack([residual, y, correction]).abs()
        relative = sizes[0] / b.abs().add_(magnitudes).clamp_(min=2.0**-1022)
        weighted = sizes[:2] * weights[:, None]
        largest = [sizes.amax(-1), weighted.amax(-1), relative.amax(-1)[None]]
        found = torch.cat([*largest, torch.linalg.vector_norm(sizes[:2], dim=-1)])
        return Sizes(*found.numpy(force=True))
