"""One cycle of right-preconditioned flexible GMRES, on several right-hand sides at once.

The Arnoldi process stays on the device. The small least-squares problems are solved on the host,
from one read-back after each run of steps.
"""

from __future__ import annotations

import numpy as np
import torch

from ssblast_gemm.solver.factors import Factors
from ssblast_gemm.solver.system import System


class Cycle:
    def __init__(self, system: System, factors: Factors, residual: torch.Tensor, length: int):
        self._system, self._factors = system, factors
        count, n = residual.shape
        self._basis = residual.new_empty((length + 1, count, n))
        #: Row 0 holds ‖r‖ and ‖M⁻¹r‖ / ‖r‖; the others are the Hessenberg matrix's columns.
        self._coefficients = residual.new_zeros((count, length + 1, length + 1))
        self._directions: list[torch.Tensor] = []
        system.vectors.orthogonalize(residual, self._basis, self._coefficients, 0)
        self.steps = 0

    def extend(self, steps: int) -> None:
        system, vectors = self._system, self._system.vectors
        for _ in range(steps):
            direction = self._factors.solve(self._basis[self.steps], system.transposed)
            self._directions.append(direction)
            self.steps += 1
            w = system.multiply(direction)
            vectors.orthogonalize(w, self._basis, self._coefficients, self.steps)
            if self.steps == 1:
                self._coefficients[:, 0, 1] = torch.linalg.vector_norm(direction, dim=1)
        j = self.steps
        found = self._coefficients.numpy(force=True)[:, : j + 1, : j + 1]
        self.first_norms, self.amplification = found[:, 0, :2].real.T
        columns = np.where(np.isfinite(found[:, 1:]).all(2, keepdims=True), found[:, 1:], 0)
        self._hessenberg = columns.swapaxes(1, 2)
        # The triangle of [H | e₁] solves the least-squares problem of every step so far.
        augmented = np.zeros_like(found)
        augmented[:, :, :j], augmented[:, 0, j] = self._hessenberg, 1
        self._triangle = np.asarray(np.linalg.qr(augmented, mode="r"))

    def stop_at(self, targets: np.ndarray) -> np.ndarray:
        """Ends each right-hand side where it met its target or broke down. Says which go on."""
        j = self.steps
        left = np.abs(self._triangle[:, ::-1, j])
        reductions = np.hypot.accumulate(left, axis=1)[:, ::-1].T
        is_usable = self._triangle.diagonal(axis1=1, axis2=2)[:, :j].T != 0
        is_taken = np.logical_and.accumulate(is_usable & (reductions[:-1] > targets))
        self._taken = is_taken.sum(0)
        #: After each step, each residual's norm as a fraction of its first.
        self.reductions = reductions[
            np.minimum(np.arange(j + 1)[:, None], self._taken), np.arange(len(targets))
        ]
        return is_taken[-1] & (self.reductions[-1] > targets)

    def correction(self) -> torch.Tensor:
        j = self.steps
        is_taken = np.arange(j) < self._taken[:, None]
        rows = np.where(is_taken[..., None], self._triangle[:, :j], np.eye(j, j + 1))
        weights = np.linalg.solve(rows[..., :j], rows[..., j:])
        with np.errstate(all="ignore"):
            weights *= self.first_norms[:, None, None]
        on_device = torch.from_numpy(weights).to(self._basis.device)
        return torch.stack(self._directions, dim=1).mul_(on_device).sum(1)

    def found_negative_curvature(self, which: int) -> bool:
        """Whether zᴴAz < 0 for some z among one right-hand side's directions."""
        j = self._taken[which]
        if j == 0:
            return False
        directions = torch.stack([direction[which] for direction in self._directions[:j]])
        overlaps = directions.conj() @ self._basis[: j + 1, which].T
        projected = overlaps.numpy(force=True) @ self._hessenberg[which, : j + 1, :j]
        return bool(np.linalg.eigvalsh(projected + projected.conj().T)[0] < 0)
