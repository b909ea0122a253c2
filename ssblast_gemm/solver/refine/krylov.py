"""Flexible GMRES's bases and least-squares problems, one for each right-hand side.

This is the plain torch twin; ``gpu/vectors.py`` has the kernels.
"""

from typing import NamedTuple

import numpy as np
import torch


class Progress(NamedTuple):
    """How far GMRES has come: one figure, or one column, for each right-hand side."""

    first_norms: np.ndarray
    targets: np.ndarray
    #: The steps up to the one that met the target, or before the one that broke down.
    taken: np.ndarray
    #: Before the first step and after each, the residual's norm as a fraction of its first.
    reductions: np.ndarray

    @property
    def is_open(self) -> np.ndarray:
        return (self.taken == len(self.reductions) - 1) & (self.reductions[-1] > self.targets)


class KrylovSpace:
    """Keeps A @ directions[:steps] = basis[:steps + 1] @ Hessenberg, for ``length`` steps."""

    def __init__(self, residual: torch.Tensor, length: int) -> None:
        count, n = residual.shape
        self.steps = 0
        self.basis = residual.new_empty((length + 1, count, n))
        self._directions = residual.new_empty((length, count, n))
        #: Row 0 holds ‖r‖ and ‖M⁻¹r‖ / ‖r‖; row k holds the Hessenberg matrix's column k − 1.
        self._coefficients = residual.new_empty((count, length + 1, length + 1))

    def extend(self, w: torch.Tensor, direction: torch.Tensor | None = None) -> None:
        """Adds w to the basis: first the residual, and then A times each new direction.

        A direction is M⁻¹ times the last basis vector.
        """
        self.steps += direction is not None
        j, coefficients = self.steps, self._coefficients
        if direction is not None:
            self._directions[j - 1] = direction
            old, projections = self.basis[:j], []
            for _ in range(2):  # classical Gram-Schmidt, twice
                projections.append(torch.linalg.vecdot(old, w))
                w = w - (projections[-1][..., None] * old).sum(0)
            coefficients[:, j, :j] = (projections[0] + projections[1]).T
            if j == 1:
                coefficients[:, 0, 1] = torch.linalg.vector_norm(direction, dim=1)
        size = torch.linalg.vector_norm(w, dim=1)
        coefficients[:, j, j] = size
        torch.div(w, size.clamp(min=2.0**-1000)[:, None], out=self.basis[j])

    def fit(self, aims: np.ndarray) -> Progress:
        """Minimizes each residual, down to a reduction of aims[0] + aims[1] · ‖M⁻¹r‖ / ‖r‖."""
        j, coefficients = self.steps, self._coefficients.numpy(force=True)
        hessenberg = np.tril(coefficients[:, 1 : j + 1, : j + 1], 1).swapaxes(1, 2)
        first_norms, amplification = coefficients[:, 0, :2].real.T
        with np.errstate(all="ignore"):
            targets = np.minimum(aims[0] + aims[1] * amplification, 0.1)
        # The triangle of [H | e₁] solves the least-squares problem of every step so far.
        augmented = np.zeros((len(targets), j + 1, j + 1), hessenberg.dtype)
        augmented[..., :j] = np.where(np.isfinite(hessenberg).all(1, keepdims=True), hessenberg, 0)
        augmented[:, 0, j] = 1
        triangle = np.asarray(np.linalg.qr(augmented, mode="r"))
        reductions = np.hypot.accumulate(np.abs(triangle[:, ::-1, j]), axis=1)[:, ::-1].T
        is_usable = triangle.diagonal(axis1=1, axis2=2)[:, :j].T != 0
        is_taken = np.logical_and.accumulate(is_usable & (reductions[:-1] > targets))
        rows = np.where(is_taken.T[..., None], triangle[:, :j], np.eye(j, j + 1))
        with np.errstate(all="ignore"):
            self._weights = (
                np.linalg.solve(rows[..., :j], rows[..., j:]) * first_norms[:, None, None]
            )
        taken = is_taken.sum(0)
        last_taken = np.minimum(np.arange(j + 1)[:, None], taken)
        return Progress(first_norms, targets, taken, np.take_along_axis(reductions, last_taken, 0))

    def combine(self, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns y plus the correction that ``fit`` found, and that correction."""
        weights = torch.from_numpy(self._weights).to(y.device).transpose(0, 1)
        # Directions past a breakdown have no weight, and may not be finite.
        correction = (self._directions[: self.steps] * weights).masked_fill_(weights == 0, 0).sum(0)
        return y + correction, correction

    def send_curvature(self, which: int) -> None:
        """Starts to read one right-hand side's figures for the next method. ``fit`` waits."""
        j = self.steps
        overlaps = self._directions[:j, which].conj() @ self.basis[: j + 1, which].T
        figures = torch.stack([overlaps, self._coefficients[which, 1 : j + 1, : j + 1]])
        self._curvature = figures.to("cpu", non_blocking=True)

    def has_negative_curvature(self, j: int) -> bool:
        """Tells whether zᴴAz < 0 for some z that is spanned by its first j directions."""
        if j == 0:
            return False
        overlaps, columns = self._curvature.numpy()[:, :j, : j + 1]
        projected = overlaps @ np.tril(columns, 1).T
        return bool(np.linalg.eigvalsh(projected + projected.conj().T)[0] < 0)
