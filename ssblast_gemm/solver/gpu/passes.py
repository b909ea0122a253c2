"""The passes over A as fused kernels."""

from __future__ import annotations

from ctypes import Structure

import numpy as np
import torch

from ssblast_gemm.detect import describe_gpu
from ssblast_gemm.gemm.formats import ceil_div
from ssblast_gemm.runtime import KernelSource, current_stream, load_kernel, load_kernels
from ssblast_gemm.solver.gpu import sources
from ssblast_gemm.solver.passes import Passes, Scaled, Survey, parts

_WARPS = sources.THREADS // 32
# As in survey.cuh and product.cuh.
_SURVEY_ROWS, _PRODUCT_ROWS = 4, 2
#: With more vectors than these, the library's GEMM beats repeated passes.
_MOST_VECTORS, _MOST_ACCURATE_VECTORS = 2, 9


class GpuPasses(Passes):
    def __init__(self, device: int, is_complex: bool) -> None:
        self._device, self._is_complex = device, is_complex
        load_kernels(sources.pass_kernels(is_complex), device)

    def _launch(
        self, source: KernelSource, params: Structure, grid: tuple[int, ...], shared_bytes: int = 0
    ) -> None:
        kernel = load_kernel(source, self._device)
        launch = kernel.prepare(params, grid, sources.THREADS, shared_bytes=shared_bytes)
        launch(current_stream(self._device))

    def scan(self, matrix: torch.Tensor, checksum: bool) -> tuple[np.ndarray, np.ndarray | None]:
        values = parts(matrix)
        found = values.new_empty((2, len(values)))
        params = sources.ScanParams(
            values.data_ptr(), found.data_ptr(), values.stride(0), *values.shape
        )
        self._launch(sources.scan(), params, (ceil_div(len(values), _WARPS),))
        largest, sums = found.numpy(force=True)
        return largest, sums.view(np.int64)

    def survey(self, scaled: Scaled, narrow: torch.Tensor | None) -> Survey:
        n = len(scaled.matrix)
        found = scaled.rows.new_zeros((len(Survey._fields), n))
        params = sources.SurveyParams(
            *sources.addresses(*scaled, narrow, found),
            scaled.matrix.stride(0),
            0 if narrow is None else narrow.stride(0),
            n,
        )
        self._launch(
            sources.survey(self._is_complex), params, (ceil_div(n, _WARPS * _SURVEY_ROWS),)
        )
        return Survey(*found.numpy(force=True))

    def asymmetry(self, matrix: torch.Tensor, weights: torch.Tensor) -> float:
        largest = weights.new_zeros((), dtype=torch.float32)
        params = sources.AsymmetryParams(
            *sources.addresses(matrix, weights, largest), matrix.stride(0), len(matrix)
        )
        tiles = ceil_div(len(matrix), 32)
        source = sources.asymmetry(self._is_complex)
        self._launch(source, params, (tiles, tiles), 32 * 33 * matrix.itemsize)
        return float(largest)

    def multiply(self, scaled: Scaled, vectors: torch.Tensor, transposed: bool) -> torch.Tensor:
        if len(vectors) > _MOST_VECTORS:
            return super().multiply(scaled, vectors, transposed)
        return self._products(scaled, vectors, transposed, with_magnitudes=False)[0]

    def multiply_accurately(
        self, scaled: Scaled, vectors: torch.Tensor, transposed: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if len(vectors) > _MOST_ACCURATE_VECTORS:
            return super().multiply_accurately(scaled, vectors, transposed)
        products, magnitudes = self._products(scaled, vectors, transposed, with_magnitudes=True)
        return products, magnitudes

    def _products(
        self, scaled: Scaled, vectors: torch.Tensor, transposed: bool, with_magnitudes: bool
    ) -> list[torch.Tensor]:
        vectors = vectors.contiguous()
        count, n = vectors.shape
        blocks, splits = ceil_div(n, _WARPS * _PRODUCT_ROWS), 1
        if transposed:
            blocks = ceil_div(n, sources.THREADS)
            splits = min(
                ceil_div(32 * describe_gpu(self._device).sm_count, blocks), ceil_div(n, 64)
            )
        results = [vectors.new_empty((splits * count, n))]
        if with_magnitudes:
            results.append(scaled.rows.new_empty((splits * count, n)))
        inputs = (scaled.matrix, vectors, *scaled.oriented(transposed))
        params = sources.ProductParams(
            *sources.addresses(*inputs, results[0], results[-1]), scaled.matrix.stride(0), n, count
        )
        # Three complex vectors would not fit in the registers.
        together = 3 if with_magnitudes and count > 2 and not self._is_complex else 2
        source = sources.product(self._is_complex, transposed, together, with_magnitudes)
        self._launch(source, params, (blocks, splits, ceil_div(count, together)))
        if splits == 1:
            return results
        return [result.view(splits, count, n).sum(0) for result in results]
