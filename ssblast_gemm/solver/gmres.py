"""One cycle of right-preconditioned flexible GMRES, on several right-hand sides at once.

The vectors stay on the device. The small least-squares problems are solved on the host, from one
read-back a step.
"""

from __future__ import annotations

import numpy as np
import torch

from ssblast_gemm.solver.factors import Factors
from ssblast_gemm.solver.system import System

_TINY = 2.0**-1000


def _norms(vectors: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)


class Cycle:
    def __init__(self, system: System, factors: Factors, residual: torch.Tensor, length: int):
        self._system, self._factors = system, factors
        count, n = residual.shape
        self._basis = residual.new_empty((length + 1, count, n))
        self._directions = residual.new_empty((length, count, n))
        self._sizes = _norms(residual)
        torch.div(residual, self._sizes.clamp(min=_TINY), out=self._basis[0])

        dtype = np.complex128 if residual.is_complex() else np.float64
        self._hessenberg = np.zeros((count, length + 1, length), dtype)
        # rotations @ hessenberg is upper triangular.
        self._rotations = np.tile(np.eye(length + 1, dtype=dtype), (count, 1, 1))
        #: The steps that each right-hand side has taken.
        self._taken = np.zeros(count, int)
        self.steps = 0
        #: After each step, each residual's norm as a fraction of its first.
        self.reductions = [np.ones(count)]
        #: ‖M⁻¹r‖ / ‖r‖, from the first step.
        self.amplification = np.ones(count)

    def step(self, active: np.ndarray) -> None:
        """Right-hand sides that are not active ride along, and keep the solution they have."""
        j = self.steps
        direction = self._factors.solve(self._basis[j], self._system.transposed)
        w, basis = self._system.multiply(direction), self._basis[: j + 1]
        self._directions[j] = direction
        projections = []
        for _ in range(2):  # classical Gram-Schmidt, twice
            projections.append(torch.linalg.vecdot(basis, w))
            w -= (projections[-1][..., None] * basis).sum(0)
        size = _norms(w)
        torch.div(w, size.clamp(min=_TINY), out=self._basis[j + 1])
        figures = [projections[0] + projections[1], size.T] + [_norms(direction).T] * (j == 0)
        found = torch.cat(figures).numpy(force=True)
        if j == 0:
            self.amplification = found[-1].real
        self._extend(found[: j + 2].T, active)

    def _extend(self, column: np.ndarray, active: np.ndarray) -> None:
        j = self.steps
        self.steps += 1
        rows = self._rotations[:, j : j + 2, : j + 2]
        with np.errstate(all="ignore"):
            a, b = (rows @ column[..., None])[..., 0].T
            length = np.hypot(np.abs(a), np.abs(b))
            usable = active & (length > 0) & (length < np.inf)
            cosine, sine = np.where(usable, a / length, 1), np.where(usable, b / length, 0)
        rows[:] = (
            np.array([[cosine.conj(), sine.conj()], [-sine, cosine]]).transpose(2, 0, 1) @ rows
        )
        self._hessenberg[usable, : j + 2, j] = column[usable]
        self._taken += usable
        kept = np.where(active, np.nan, self.reductions[-1])
        self.reductions.append(np.where(usable, np.abs(rows[:, 1, 0]), kept))

    def correction(self) -> torch.Tensor:
        j = self.steps
        triangle = np.triu(self._rotations[:, :j, : j + 1] @ self._hessenberg[:, : j + 1, :j])
        unused = np.arange(j) >= self._taken[:, None]
        diagonal = np.einsum("kii->ki", triangle)
        unused |= diagonal == 0
        diagonal[unused] = 1
        weights = np.linalg.solve(
            triangle, np.where(unused, 0, self._rotations[:, :j, 0])[..., None]
        )
        on_device = torch.from_numpy(weights).to(self._basis.device).transpose(0, 1)
        return (on_device * self._sizes * self._directions[:j]).sum(0)

    def found_negative_curvature(self, which: int) -> bool:
        """Whether zᴴAz < 0 for some z among one right-hand side's directions."""
        j = self._taken[which]
        if j == 0:
            return False
        overlaps = self._directions[:j, which].conj() @ self._basis[: j + 1, which].T
        projected = overlaps.numpy(force=True) @ self._hessenberg[which, : j + 1, :j]
        return bool(np.linalg.eigvalsh(projected + projected.conj().T)[0] < 0)
