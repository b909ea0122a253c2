"""The passes over an A that no device holds whole: it is on the host, on several ranks, or both.

``matrix`` is then the rows that this process has. Scales, vectors and results are whole, and the
same on every rank.
"""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch

from ssblast_gemm.runtime.arrays import wide_dtype
from ssblast_gemm.runtime.integers import as_slice
from ssblast_gemm.runtime.powers import MODERATE, powers_of_two
from ssblast_gemm.runtime.ranks import Ranks
from ssblast_gemm.solver.matrix.host_rows import HostRows, Reading
from ssblast_gemm.solver.matrix.passes import Passes
from ssblast_gemm.solver.matrix.scaled import Scaled
from ssblast_gemm.solver.matrix.survey import SURVEYED, Survey, sampled_places
from ssblast_gemm.solver.planning.costs import MOST_HOST_VECTORS
from ssblast_gemm.solver.status import rounding_asymmetry

#: The entries of A that are sent at a time, to be set beside their mirror images.
_MIRRORED_ENTRIES = 2**23
#: The name by which the ranks agree on a product, without and with the transpose.
_PRODUCTS = "a product with A", "a product with Aᵀ"


class StripPasses(Passes):
    """Runs a device's passes on each strip of rows, and combines what they find."""

    def __init__(
        self,
        passes: Passes,
        device: torch.device,
        host_rows: HostRows | None,
        ranks: Ranks,
        rows: tuple[range, ...],
    ) -> None:
        """``rows`` are each rank's rows of A. Without ``host_rows``, they are on the device."""
        self._passes, self._device, self._host_rows = passes, device, host_rows
        self._ranks, self._rows = ranks, rows
        self.first_row, self._own = rows[ranks.rank].start, rows[ranks.rank]

    def strips(
        self, matrix: torch.Tensor, reading: Reading = Reading.KEPT_OR_SENT
    ) -> Iterator[tuple[slice, torch.Tensor]]:
        strips = self._host_rows.strips(matrix, reading) if self._host_rows else [(0, matrix)]
        for first, strip in strips if len(matrix) else ():
            yield slice(self.first_row + first, self.first_row + first + len(strip)), strip

    def _scaled_strips(
        self, scaled: Scaled, reading: Reading = Reading.KEPT_OR_SENT
    ) -> Iterator[tuple[slice, Scaled]]:
        for rows, strip in self.strips(scaled.matrix, reading):
            yield rows, scaled.of_strip(rows, strip)

    def _zeros(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self._device)

    def total(self, what: str, *tensors: torch.Tensor) -> None:
        self._ranks.total(what, *tensors)

    def maximize(self, what: str, tensor: torch.Tensor) -> None:
        self._ranks.maximize(what, tensor)

    def common(self, vectors: torch.Tensor) -> torch.Tensor:
        return self._ranks.from_first("the vectors of a product", vectors)

    def _of_each_row(
        self, what: str, dtype: torch.dtype, strips: Iterable[tuple[slice, torch.Tensor]]
    ) -> torch.Tensor:
        """Joins the figures that all ranks have found for the rows of their strips."""
        found = self._zeros(dtype, sum(map(len, self._rows)))
        for rows, figures in strips:
            found[rows] = figures
        self.total(what, found)
        return found

    def diagonal(self, matrix: torch.Tensor) -> torch.Tensor:
        own = as_slice(self._own), matrix.diagonal(self.first_row)
        return self._of_each_row("the diagonal", wide_dtype(matrix), [own])

    def row_maxima(self, matrix: torch.Tensor) -> np.ndarray:
        maxima = (
            (rows, torch.from_numpy(self._passes.row_maxima(strip)))
            for rows, strip in self.strips(matrix)
        )
        return self._of_each_row("the rows' maxima", torch.float64, maxima).numpy(force=True)

    def checksum(self, matrix: torch.Tensor) -> torch.Tensor:
        strips = self.strips(matrix, Reading.SENT)
        sums = ((rows, self._passes.checksum(strip)) for rows, strip in strips)
        return self._of_each_row("A's checksum", torch.int64, sums)

    def mirrored_sample(self, matrix: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
        rows = np.stack(np.broadcast_arrays(*sampled_places(matrix.shape[1])))
        columns, found = rows[::-1], self._zeros(wide_dtype(matrix), *rows.shape)
        is_own = (rows >= self._own.start) & (rows < self._own.stop)
        found[is_own.nonzero()] = matrix[rows[is_own] - self.first_row, columns[is_own]].to(found)
        self.total("some entries of A", found)
        return tuple(found.numpy(force=True))

    def scale_and_survey(
        self, matrix: torch.Tensor, work: torch.Tensor | None
    ) -> tuple[Scaled, torch.Tensor, Survey, torch.Tensor]:
        n = matrix.shape[1]
        exponents, found = self._zeros(torch.int64, 2, n), self._zeros(torch.float64, SURVEYED, n)
        for rows, strip in self.strips(matrix):  # each crosses the bus once for both
            scaled, exponents[:, rows] = self._passes.scale_rows(strip)
            self._passes.measure(scaled, rows.start, found, None if work is None else work[rows])
        self._combine_survey(found, exponents[0])
        scaled = Scaled(matrix, powers_of_two(exponents[0].clamp(-MODERATE, MODERATE)))
        return scaled, exponents, *self._summarize(scaled, exponents, found)

    def measure(
        self, strip: Scaled, first_row: int, found: torch.Tensor, work: torch.Tensor | None
    ) -> None:
        for rows, scaled in self._scaled_strips(strip):
            self._passes.measure(scaled, rows.start, found, None if work is None else work[rows])
        self._combine_survey(found)

    def _combine_survey(self, found: torch.Tensor, *of_rows: torch.Tensor) -> None:
        self.total("the survey", found[:3], found[4:], *of_rows)
        self.maximize("the columns' maxima", found[3])

    def fill(self, scaled: Scaled, work: torch.Tensor) -> None:
        for rows, strip in self._scaled_strips(scaled):
            self._passes.fill(strip, work[rows])

    def fill_transposed(self, strip: Scaled, places: torch.Tensor, work: torch.Tensor) -> None:
        for rows, scaled in self._scaled_strips(strip):
            self._passes.fill_transposed(scaled, places, work[:, rows.start - self.first_row :])

    def fill_hermitian_part(self, scaled: Scaled, places: torch.Tensor, work: torch.Tensor) -> None:
        """Fills ``work`` with (A + Aᴴ) / 2, scaled, with column j in row ``places[j]``."""
        own = as_slice(self._own)

        def write(columns: slice, entries: torch.Tensor, mirrored: torch.Tensor) -> None:
            mean = (entries + mirrored).mul_(scaled.rows[own, None] / 2)
            mean = mean if scaled.columns is None else mean.mul_(scaled.columns[columns])
            work[places[columns], : len(mean)] = mean.T.to(work.dtype)

        self._visit_mirrors(scaled.matrix, write)

    def asymmetry(self, matrix: torch.Tensor, weights: torch.Tensor) -> float:
        # Setting entries beside their mirror images sends all of A to every rank. So two products
        # first look whether any row of A − Aᴴ has more than rounding errors in it.
        n = matrix.shape[1]
        draw = torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, (1, n)))
        vector = (draw + draw.sign()).to(self._device, wide_dtype(matrix))
        scaled = Scaled(matrix, weights, weights)
        plain, transposed = (self.accurate_product(scaled, vector, t) for t in (False, True))
        if (seen := float((plain - transposed.conj()).abs().amax())) <= rounding_asymmetry(n):
            return seen
        largest, own = self._zeros(torch.float64, 1), as_slice(self._own)

        def compare(columns: slice, entries: torch.Tensor, mirrored: torch.Tensor) -> None:
            sizes = (entries - mirrored).abs().mul_(weights[own, None]).mul_(weights[columns])
            torch.maximum(largest, sizes.amax().nan_to_num_(math.inf, math.inf), out=largest)

        self._visit_mirrors(matrix, compare)
        self.maximize("the asymmetry", largest)
        return float(largest)

    def _visit_mirrors(
        self, matrix: torch.Tensor, visit: Callable[[slice, torch.Tensor, torch.Tensor], None]
    ) -> None:
        """Shows ``visit`` some columns at a time of this rank's rows of A, and of Aᴴ."""
        ranks, own, n = self._ranks, self._own, matrix.shape[1]
        height = max(1, min(_MIRRORED_ENTRIES // n, n // (4 * ranks.count)))
        buffer = self._zeros(wide_dtype(matrix), height, n)
        ranks.agree("A's mirror image")
        for owner, rows in enumerate(self._rows):
            for first in range(0, len(rows), height):
                some = rows[first : first + height]
                sent, columns = buffer[: len(some)], as_slice(some)
                with ranks.holding_back():
                    if owner == ranks.rank:
                        sent.copy_(matrix[first : first + height])
                ranks.broadcast(sent, owner)
                with ranks.holding_back():
                    if own:
                        entries = matrix[:, columns].to(sent)
                        visit(columns, entries, sent[:, own.start : own.stop].mH)

    def _terms(
        self,
        scaled: Scaled,
        vectors: torch.Tensor,
        transposed: bool,
        reading: Reading = Reading.KEPT_OR_SENT,
    ) -> Iterator[tuple[Scaled, torch.Tensor, slice]]:
        """Yields each strip, the part of the vectors that it takes, and where its product goes."""
        for rows, strip in self._scaled_strips(scaled, reading):
            yield (strip, vectors[:, rows], slice(None)) if transposed else (strip, vectors, rows)

    def multiply(self, scaled: Scaled, vectors: torch.Tensor, transposed: bool) -> torch.Tensor:
        are_few = len(vectors) <= MOST_HOST_VECTORS
        reading = Reading.KEPT_OR_LEFT if are_few else Reading.KEPT_OR_SENT
        products = vectors.new_zeros(vectors.shape)
        for strip, some, place in self._terms(scaled, vectors, transposed, reading):
            is_on_host = strip.matrix.device != some.device
            multiply = super().multiply if is_on_host else self._passes.multiply
            products[:, place].add_(multiply(strip, some, transposed))
        self.total(_PRODUCTS[transposed], products)
        return products

    def accurate_product(
        self, scaled: Scaled, vectors: torch.Tensor, transposed: bool
    ) -> torch.Tensor:
        products = vectors.new_zeros(vectors.shape)
        for strip, some, place in self._terms(scaled, self.common(vectors), transposed):
            products[:, place].add_(self._passes.accurate_product(strip, some, transposed))
        self.total(_PRODUCTS[transposed], products)
        return products

    def multiply_accurately(
        self, scaled: Scaled, vectors: torch.Tensor, transposed: bool, is_rough: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor]:
        products = vectors.new_zeros(vectors.shape)
        magnitudes = self._zeros(torch.float64, *vectors.shape)
        for strip, some, place in self._terms(scaled, self.common(vectors), transposed):
            sums, sizes = self._passes.multiply_accurately(strip, some, transposed, is_rough)
            products[:, place].add_(sums)
            magnitudes[:, place].add_(sizes)
        self.total(_PRODUCTS[transposed], products, magnitudes)
        return products, magnitudes
