"""Refinement's work on vectors, as one launch for each operation."""

from __future__ import annotations

from ctypes import Structure

import numpy as np
import torch

from ssblast_gemm.runtime import current_stream, load_kernel
from ssblast_gemm.solver.gpu import sources
from ssblast_gemm.solver.vectors import Sizes, Vectors

_SHARED_BYTES = 2048


class GpuVectors(Vectors):
    def __init__(self, device: int, is_complex: bool) -> None:
        self._device, self._sources = device, sources.vector_kernels(is_complex)

    def _launch(self, function: str, params: Structure, count: int) -> None:
        if count:
            kernel = load_kernel(self._sources[function], self._device)
            launch = kernel.prepare(params, count, sources.WIDE_THREADS, shared_bytes=_SHARED_BYTES)
            launch(current_stream(self._device))

    def scale(self, b: torch.Tensor, exponents: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        count, n = b.shape
        scaled, shifts = torch.empty_like(b), exponents.new_empty((count, 1))
        params = sources.ScaleParams(*sources.addresses(b, scaled, exponents, shifts, None), n)
        self._launch("scale_vectors", params, count)
        return scaled, shifts

    def unscale(
        self, y: torch.Tensor, exponents: torch.Tensor, shifts: torch.Tensor
    ) -> tuple[torch.Tensor, np.ndarray]:
        count, n = y.shape
        x, largest = torch.empty_like(y), y.new_empty((2, count), dtype=torch.float64)
        params = sources.ScaleParams(*sources.addresses(y, x, exponents, shifts, largest), n)
        self._launch("unscale_vectors", params, count)
        return x, largest.numpy(force=True)

    def orthogonalize(
        self, w: torch.Tensor, basis: torch.Tensor, coefficients: torch.Tensor, known: int
    ) -> None:
        room, count, n = basis.shape
        arrays = sources.addresses(w, basis, coefficients)
        self._launch("orthogonalize", sources.OrthogonalizeParams(*arrays, n, room, known), count)

    def measure(
        self,
        residual: torch.Tensor,
        y: torch.Tensor,
        correction: torch.Tensor,
        b: torch.Tensor,
        magnitudes: torch.Tensor,
        weights: torch.Tensor,
    ) -> Sizes:
        count, n = y.shape
        found = weights.new_empty((len(Sizes._fields), count))
        arrays = sources.addresses(residual, y, correction, b, magnitudes, weights, found)
        self._launch("measure_vectors", sources.MeasureParams(*arrays, n), count)
        return Sizes(*found.numpy(force=True))
