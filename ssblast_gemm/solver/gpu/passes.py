"""The passes over A as fused kernels."""

from __future__ import annotations

import functools

import numpy as np
import torch

from ssblast_gemm.detect import describe_gpu
from ssblast_gemm.runtime import load_kernels
from ssblast_gemm.runtime.integers import ceil_div
from ssblast_gemm.solver.gpu import sources
from ssblast_gemm.solver.scaling.passes import Passes, Scaled, Survey, parts

_WARPS = sources.THREADS // 32
# As in the kernels.
_SURVEY_ROWS, _PRODUCT_ROWS, _BALANCED_ROWS, _STARTS = 4, 2, 4, 3
#: With more vectors than these, the library's GEMM beats repeated passes.
_MOST_VECTORS, _MOST_ACCURATE_VECTORS = 2, 9


class GpuPasses(Passes):
    def __init__(self, device: int, is_complex: bool) -> None:
        self._device, self._is_complex = device, is_complex
        self._launch = functools.partial(sources.launch, device)
        load_kernels(sources.pass_kernels(is_complex), device)

    def _scan(self, matrix: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
        values = parts(matrix)
        n, width = values.shape
        found = values.new_empty((2, n), dtype=torch.int64)
        arrays = sources.addresses(values, found, scales)
        params = sources.ScanParams(*arrays, values.stride(0), n, width)
        self._launch(sources.scan(), params, ceil_div(n, _WARPS))
        return found

    def scan(self, matrix: torch.Tensor, checksum: bool) -> tuple[np.ndarray, np.ndarray | None]:
        largest, sums = self._scan(matrix, None).numpy(force=True)
        return largest.view(np.float64), sums

    def scale_rows(self, matrix: torch.Tensor) -> tuple[Scaled, torch.Tensor]:
        scales = matrix.new_empty(matrix.shape[0], dtype=torch.float64)
        return Scaled(matrix, scales), self._scan(matrix, scales)

    def survey(
        self, scaled: Scaled, exponents: torch.Tensor, narrow: torch.Tensor | None
    ) -> Survey:
        n = exponents.shape[1]
        found, summary = scaled.rows.new_zeros((5, n)), scaled.rows.new_empty(len(Survey._fields))
        params = sources.SurveyParams(
            *sources.addresses(*scaled, narrow, found, exponents, summary),
            scaled.matrix.stride(0),
            0 if narrow is None else narrow.stride(0),
            n,
        )
        self._launch(sources.survey(self._is_complex), params, ceil_div(n, _WARPS * _SURVEY_ROWS))
        self._launch(sources.summarize_survey(), params, 1, sources.WIDE_THREADS)
        return Survey(*summary.tolist())

    def balance(self, scaled: Scaled, exponents: torch.Tensor) -> Scaled:
        matrix, n = scaled.matrix, exponents.shape[1]
        kernels = first, rows, columns, choose = sources.balance_kernels(self._is_complex)
        load_kernels(kernels, self._device)
        sweeps = [scaled.rows.new_empty((_STARTS, n)) for _ in range(2)]
        scales = scaled.rows.new_empty((2, n))
        arrays = sources.addresses(matrix, scaled.rows, *sweeps, exponents, scales)
        params = sources.BalanceParams(*arrays, matrix.stride(0), n)
        by_columns = (params, ceil_div(n, 32), sources.WIDE_THREADS, 16 * _STARTS * 32 * 8)
        self._launch(first, *by_columns)
        for _ in range(2):
            self._launch(rows, params, ceil_div(n, _WARPS * _BALANCED_ROWS))
            self._launch(columns, *by_columns)
        self._launch(choose, params, 1, sources.WIDE_THREADS)
        return Scaled(matrix, *scales.unbind())

    def asymmetry(self, matrix: torch.Tensor, weights: torch.Tensor) -> float:
        largest = weights.new_zeros((), dtype=torch.float32)
        params = sources.AsymmetryParams(
            *sources.addresses(matrix, weights, largest), matrix.stride(0), len(matrix)
        )
        tiles = ceil_div(len(matrix), 32)
        source = sources.asymmetry(self._is_complex)
        self._launch(source, params, (tiles, tiles), shared_bytes=32 * 33 * matrix.itemsize)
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
