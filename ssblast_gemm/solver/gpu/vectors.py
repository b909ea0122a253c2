"""Refinement's work on vectors, as one launch for each operation."""

from collections.abc import Callable
from ctypes import Structure

import numpy as np
import torch

from ssblast_gemm.solver.gpu import params, sources
from ssblast_gemm.solver.refine.krylov import KrylovSpace, Progress
from ssblast_gemm.solver.refine.vectors import Exponents, Sizes, Vectors


class GpuVectors(Vectors):
    def __init__(self, device: int, is_complex: bool) -> None:
        self._device, self._field = device, sources.field(is_complex)

    def _launch(self, name: str, arguments: Structure, count: int) -> None:
        sources.kernel(name, self._field).launch(arguments, count, self._device)

    def scale(self, b: torch.Tensor, exponents: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        count, n = b.shape
        scaled, shifts = torch.empty_like(b), exponents.new_empty((count, 1))
        arguments = params.ScaleParams(*params.addresses(b, scaled, exponents, shifts, None), n)
        self._launch("scale_vectors", arguments, count)
        return scaled, shifts

    def unscale(
        self, y: torch.Tensor, exponents: torch.Tensor, shifts: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        count, n = y.shape
        x, largest = torch.empty_like(y), y.new_empty((2, count), dtype=torch.float64)
        arguments = params.ScaleParams(*params.addresses(y, x, exponents, shifts, largest), n)
        self._launch("unscale_vectors", arguments, count)
        return x, largest

    def krylov_space(self, residual: torch.Tensor, length: int) -> KrylovSpace:
        return _GpuKrylovSpace(residual, length, self._launch)

    def measure(
        self,
        residual: torch.Tensor,
        y: torch.Tensor,
        correction: torch.Tensor,
        b: torch.Tensor,
        magnitudes: torch.Tensor,
        exponents: Exponents,
    ) -> Sizes:
        count, n = y.shape
        found = magnitudes.new_empty((len(Sizes._fields), count))
        arrays = params.addresses(residual, y, correction, b, magnitudes, *exponents[:2], found)
        self._launch("measure_vectors", params.MeasureParams(*arrays, n, *exponents[2:]), count)
        return Sizes(*found.numpy(force=True))


class _GpuKrylovSpace(KrylovSpace):
    def __init__(self, residual: torch.Tensor, length: int, launch: Callable[..., None]) -> None:
        self._count, n = residual.shape
        self._launch = launch
        self._triangle = residual.new_empty((self._count, length + 1, length + 1))
        self._arguments = params.KrylovParams(
            triangle=self._triangle.data_ptr(), n=n, room=length + 1
        )
        super().__init__(residual, length)

    def extend(self, w: torch.Tensor, direction: torch.Tensor | None = None) -> None:
        self.steps += direction is not None
        p = self._arguments
        arrays = params.addresses(self.basis, self._directions, self._coefficients, w, direction)
        p.basis, p.directions, p.coefficients, p.input, p.direction = arrays
        p.steps = self.steps
        self._launch("orthogonalize", p, self._count)

    def fit(self, aims: np.ndarray) -> Progress:
        on_device = torch.from_numpy(aims).to(self.basis.device, non_blocking=True)
        found = on_device.new_empty((4 + self.steps, self._count))
        self._arguments.aims, self._arguments.progress = params.addresses(on_device, found)
        self._launch("fit_directions", self._arguments, self._count)
        rows = found.numpy(force=True)
        return Progress(rows[0], rows[1], rows[2].astype(int), rows[3:])

    def combine(self, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        results = y.new_empty((2, *y.shape))
        self._arguments.input, self._arguments.output = params.addresses(y, results)
        self._launch("combine_directions", self._arguments, self._count)
        candidate, correction = results.unbind()
        return candidate, correction
