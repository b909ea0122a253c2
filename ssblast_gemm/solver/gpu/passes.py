"""The passes over A as fused kernels."""

import functools
from ctypes import Structure

import numpy as np
import torch

from ssblast_gemm.detect import describe_gpu
from ssblast_gemm.runtime import Launch, load_kernels
from ssblast_gemm.runtime.integers import ceil_div
from ssblast_gemm.runtime.powers import MODERATE
from ssblast_gemm.solver.gpu import params, sources
from ssblast_gemm.solver.gpu.digit_products import subtract_in_digits
from ssblast_gemm.solver.matrix.passes import Passes, checksum_weights
from ssblast_gemm.solver.matrix.scaled import Scaled, parts
from ssblast_gemm.solver.matrix.survey import SURVEYED, Survey
from ssblast_gemm.solver.planning.precisions import Precision

_WARPS = sources.THREADS // 32
#: With more vectors than these, the library's GEMM beats repeated passes.
_MOST_VECTORS, _MOST_ACCURATE_VECTORS = 2, 9
#: A diagonal entry that stands out among so many is guessed to be its row's largest.
_NEIGHBORS = 512


@functools.cache
def _load_passes(device: int, is_complex: bool) -> None:
    """Gets ready what every solve needs, whatever its factors."""
    kernels = [
        sources.kernel(name, sources.field(is_complex)) for name in ("survey", "summarize_survey")
    ]
    kernels += [
        *map(sources.kernel, ("scan_rows", "prepare_scratch")),
        sources.product(is_complex, False, 2, True),
    ]
    load_kernels([kernel.source for kernel in kernels], device)


def vectors_in_pass(count: int, is_complex: bool) -> int:
    """Counts the vectors that share a pass with magnitudes. Three complex ones would spill."""
    return 3 if count > 2 and not is_complex else 2


def product_grid(
    device: int,
    inputs: int,
    outputs: int,
    transposed: bool,
    count: int,
    together: int,
    most: int = 2**16,
) -> tuple[int, int, int]:
    """Returns the blocks of a product, its splits up to ``most``, and its groups of vectors."""
    if not transposed:
        return ceil_div(outputs, _WARPS * sources.PRODUCT_ROWS), 1, ceil_div(count, together)
    blocks = ceil_div(outputs, sources.THREADS)
    splits = min(ceil_div(32 * describe_gpu(device).sm_count, blocks), ceil_div(inputs, 64), most)
    return blocks, splits, ceil_div(count, together)


class GpuPasses(Passes):
    def __init__(
        self,
        device: int,
        is_complex: bool,
        largest_exponent: int = MODERATE,
        record: list[Launch] | None = None,
    ) -> None:
        """No scale that the passes choose has a larger exponent. ``record`` gets each launch."""
        self._device, self._is_complex = device, is_complex
        self._launch = functools.partial(sources.Kernel.launch, device=device, record=record)
        self.largest_exponent = largest_exponent
        self._float32 = sources.field(is_complex)
        _load_passes(device, is_complex)

    def _zeroed(self, array: torch.Tensor) -> torch.Tensor:
        """Fills an array with zeros by a launch of ours, so that it can be repeated."""
        arguments = params.ScratchParams(array.data_ptr(), 0, array.nbytes // 4)
        blocks = ceil_div(arguments.count, sources.THREADS)
        self._launch(sources.kernel("prepare_scratch"), arguments, blocks)
        return array

    def _scan(
        self,
        matrix: torch.Tensor,
        scales: torch.Tensor | None = None,
        checksum: bool = False,
        neighbors: int = 0,
    ) -> torch.Tensor:
        values = parts(matrix)
        n, width = values.shape
        found = values.new_empty((2, n), dtype=torch.int64)
        weights = checksum_weights(width, matrix.device) if checksum else None
        arrays = params.addresses(values, weights, found, scales)
        arguments = params.ScanParams(
            *arrays, values.stride(0), n, width, neighbors, self.largest_exponent
        )
        self._launch(sources.kernel("scan_rows"), arguments, ceil_div(n, _WARPS))
        return found

    def row_maxima(self, matrix: torch.Tensor) -> np.ndarray:
        return self._scan(matrix)[0].numpy(force=True).view(np.float64)

    def checksum(self, matrix: torch.Tensor) -> torch.Tensor:
        return self._scan(matrix, checksum=True)[1]

    def checking_product(
        self, scaled: Scaled, vectors: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None:
        if vectors.shape[0] > _MOST_VECTORS:
            return None
        checksums = vectors.new_empty(vectors.shape[1], dtype=torch.int64)
        products, magnitudes = self._products(scaled, vectors, False, True, checksums)
        return products, magnitudes, checksums

    def scale_rows(self, matrix: torch.Tensor) -> tuple[Scaled, torch.Tensor]:
        scales = matrix.new_empty(matrix.shape[0], dtype=torch.float64)
        return Scaled(matrix, scales), self._scan(matrix, scales)

    def guess_row_scales(self, matrix: torch.Tensor) -> tuple[Scaled, torch.Tensor] | None:
        if len(matrix) < 4 * _NEIGHBORS:
            return None
        scales = matrix.new_empty(matrix.shape[0], dtype=torch.float64)
        return Scaled(matrix, scales), self._scan(matrix, scales, neighbors=_NEIGHBORS)

    def scale_by_diagonal(self, matrix: torch.Tensor) -> tuple[Scaled, torch.Tensor, torch.Tensor]:
        n, stride = len(matrix), (matrix.stride(0) + 1) * matrix.itemsize // 8
        exponents, found = (matrix.new_empty((2, n), dtype=t) for t in (torch.int64, torch.float64))
        arrays = params.addresses(matrix, exponents, found)
        arguments = params.DiagonalScaleParams(*arrays, stride, n, self.largest_exponent)
        self._launch(sources.kernel("scale_by_diagonal"), arguments, ceil_div(n, sources.THREADS))
        scales, roots = found.unbind()
        return Scaled(matrix, scales, scales), exponents, roots

    def _survey(
        self,
        scaled: Scaled,
        first_row: int,
        found: torch.Tensor,
        work: torch.Tensor | None,
        *for_summary: torch.Tensor | None,
    ) -> Structure:
        """Queues the pass, and returns its arguments."""
        rows, n = scaled.matrix.shape
        pitch = scaled.matrix.stride(0)
        arrays = params.addresses(*scaled, work, found, *for_summary)
        pitches = pitch, 0 if work is None else work.stride(0)
        arguments = params.SurveyParams(*arrays, *pitches, n, first_row, rows)
        kernel = sources.kernel("survey", self._float32 if work is None else work.dtype)
        self._launch(kernel, arguments, ceil_div(rows, _WARPS * sources.SURVEY_ROWS))
        return arguments

    def measure(
        self, strip: Scaled, first_row: int, found: torch.Tensor, work: torch.Tensor | None
    ) -> None:
        self._survey(strip, first_row, found, work, None, None)

    def survey(
        self, scaled: Scaled, exponents: torch.Tensor, work: torch.Tensor | None
    ) -> tuple[Survey, torch.Tensor]:
        found = scaled.rows.new_empty((SURVEYED, exponents.shape[1]))
        return Survey(*self.queue_survey(scaled, exponents, work, found).tolist()), found[0]

    def queue_survey(
        self,
        scaled: Scaled,
        exponents: torch.Tensor,
        work: torch.Tensor | None,
        found: torch.Tensor,
    ) -> torch.Tensor:
        """Queues a survey, and returns its summary. ``found`` takes what ``measure`` finds."""
        summary = scaled.rows.new_empty(len(Survey._fields))
        arguments = self._survey(scaled, 0, self._zeroed(found), work, exponents, summary)
        self._launch(sources.kernel("summarize_survey", self._float32), arguments, 1)
        return summary

    def pad(self, work: torch.Tensor, n: int) -> None:
        arguments = params.PaddingParams(work.data_ptr(), n, len(work))
        self._launch(sources.kernel("pad_work", work.dtype), arguments, len(work) - n)

    def fill(self, scaled: Scaled, work: torch.Tensor) -> None:
        self.measure(scaled, 0, scaled.rows.new_zeros((SURVEYED, scaled.matrix.shape[1])), work)

    def fill_transposed(self, strip: Scaled, places: torch.Tensor, work: torch.Tensor) -> None:
        rows, n = strip.matrix.shape
        side = sources.transposed_tile(work.dtype)
        arrays = params.addresses(*strip, places, work)
        arguments = params.TransposeParams(*arrays, strip.matrix.stride(0), work.stride(0), rows, n)
        grid = ceil_div(n, side), ceil_div(rows, side)
        self._launch(sources.fill_transposed(work.dtype), arguments, grid)

    def balance(self, scaled: Scaled, exponents: torch.Tensor) -> Scaled:
        matrix, n = scaled.matrix, exponents.shape[1]
        kernels = first, rows, columns, choose = sources.balance_kernels(self._is_complex)
        load_kernels([kernel.source for kernel in kernels], self._device)
        # One array, so that whoever holds the scales can repeat these launches.
        scales, *sweeps = scaled.rows.new_empty((2 + 2 * sources.STARTS, n)).split(
            [2, *[sources.STARTS] * 2]
        )
        arrays = params.addresses(matrix, scaled.rows, *sweeps, exponents, scales)
        arguments = params.BalanceParams(*arrays, matrix.stride(0), n)
        by_columns = (arguments, ceil_div(n, 32))
        self._launch(first, *by_columns)
        for _ in range(2):
            self._launch(rows, arguments, ceil_div(n, _WARPS * sources.BALANCED_ROWS))
            self._launch(columns, *by_columns)
        self._launch(choose, arguments, 1)
        return Scaled(matrix, *scales.unbind())

    def asymmetry(self, matrix: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        largest = self._zeroed(weights.new_empty((), dtype=torch.float32))
        arguments = params.AsymmetryParams(
            *params.addresses(matrix, weights, largest), matrix.stride(0), len(matrix)
        )
        tiles = ceil_div(len(matrix), 32)
        kernel = sources.asymmetry(self._is_complex)
        self._launch(kernel, arguments, (tiles, tiles))
        return largest

    def multiply(self, scaled: Scaled, vectors: torch.Tensor, transposed: bool) -> torch.Tensor:
        if vectors.shape[0] > _MOST_VECTORS:
            return super().multiply(scaled, vectors, transposed)
        return self._products(scaled, vectors, transposed, with_magnitudes=False)[0]

    def accurate_product(
        self, scaled: Scaled, vectors: torch.Tensor, transposed: bool
    ) -> torch.Tensor:
        if vectors.shape[0] > _MOST_ACCURATE_VECTORS:
            return super().accurate_product(scaled, vectors, transposed)
        return self._products(scaled, vectors, transposed, with_magnitudes=True)[0]

    def multiply_accurately(
        self, scaled: Scaled, vectors: torch.Tensor, transposed: bool, is_rough: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if vectors.shape[0] > _MOST_ACCURATE_VECTORS:
            return super().multiply_accurately(scaled, vectors, transposed, is_rough)
        products, magnitudes = self._products(scaled, vectors, transposed, with_magnitudes=True)
        return products, magnitudes

    def less_product(
        self,
        b: torch.Tensor,
        scaled: Scaled,
        vectors: torch.Tensor,
        transposed: bool,
        digits: Precision,
    ) -> torch.Tensor:
        n = b.shape[1]
        matrix = scaled.matrix if transposed else scaled.matrix.T
        out = torch.nn.functional.pad(b, (0, n % 2))
        subtract_in_digits(self._device, digits, out, vectors, matrix, scaled.oriented(transposed))
        return out[:, :n].contiguous()

    def _products(
        self,
        scaled: Scaled,
        vectors: torch.Tensor,
        transposed: bool,
        with_magnitudes: bool,
        checksums: torch.Tensor | None = None,
    ) -> list[torch.Tensor]:
        vectors = vectors.contiguous()
        count, terms = vectors.shape
        n = scaled.matrix.shape[transposed]
        together = vectors_in_pass(count, self._is_complex) if with_magnitudes else 2
        grid = _, splits, _ = product_grid(self._device, terms, n, transposed, count, together)
        results = [vectors.new_empty((splits * count, n))]
        if with_magnitudes:
            results.append(scaled.rows.new_empty((splits * count, n)))
        kernel = sources.product(self._is_complex, transposed, together, with_magnitudes)
        weights = None
        if checksums is not None:
            kernel = sources.checking_product(self._is_complex)
            weights = checksum_weights(n * (1 + self._is_complex), vectors.device)
        inputs = scaled.matrix, vectors, *scaled.oriented(transposed)
        arrays = params.addresses(*inputs, results[0], results[-1], weights, checksums)
        arguments = params.ProductParams(*arrays, scaled.matrix.stride(0), terms, n, count)
        self._launch(kernel, arguments, grid)
        if splits == 1:
            return results
        return [result.view(splits, count, n).sum(0) for result in results]
