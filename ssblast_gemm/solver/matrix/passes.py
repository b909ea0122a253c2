"""The passes over A, in plain torch. ``gpu/passes.py`` has the fused kernels.

Vectors are the rows of a (count, n) tensor, here and in all of the solver.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, SupportsFloat

import numpy as np
import torch

from ssblast_gemm.runtime.arrays import wide_dtype
from ssblast_gemm.runtime.powers import MODERATE, powers_of_two
from ssblast_gemm.solver.matrix.scaled import Scaled, parts, row_chunks, times
from ssblast_gemm.solver.matrix.survey import (
    SURVEYED,
    Survey,
    looks_hermitian,
    sampled_places,
    summary_of,
)
from ssblast_gemm.solver.planning.precisions import Precision

#: With fewer vectors, a product in a smaller type saves nothing.
_FEWEST_ROUGH = 32
#: With more vectors, the sums of a product's blocks outgrow the cache if all are held at once.
_MOST_IN_ONE_PRODUCT = 4


def _within(outer: slice, inner: slice) -> slice:
    """Turns a run of a strip's rows into one of A's, given the strip's own rows of A."""
    return slice(outer.start + inner.start, outer.start + inner.stop)


def checksum_weights(width: int, device: torch.device) -> torch.Tensor:
    """Returns a fixed, random, odd 64-bit number for each column."""
    return _lasting_weights(1 << width.bit_length(), device)[:width]


@functools.cache  # a caller's CUDA graph may hold their address
def _lasting_weights(width: int, device: torch.device) -> torch.Tensor:
    weights = np.random.default_rng(0).integers(-(2**63), 2**63, width) | 1
    with torch.inference_mode(False):
        return torch.from_numpy(weights).to(device)


def _magnitudes_in_place(values: torch.Tensor) -> torch.Tensor:
    return values.abs() if values.is_complex() else values.abs_()


def _summed_in_blocks(vectors: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """Computes vectors @ matrix.T from short dot products.

    Blocks of about 2√n terms keep even a sum of equal ones well inside the contract's √n roundings.
    """
    count, terms = vectors.shape
    block = max(2 * math.isqrt(terms) // 8 * 8, 8)
    # A few long sums would leave a GPU waiting for its many launches.
    are_few = matrix.is_cuda and len(matrix) < terms and count * matrix.numel() <= block << 23
    if count <= _MOST_IN_ONE_PRODUCT or are_few:
        blocks, whole = (terms // block, block), terms // block * block
        left, right = vectors[:, :whole].unflatten(1, blocks), matrix.T[:whole].unflatten(0, blocks)
        sums = torch.bmm(left.transpose(0, 1), right).sum(0)
        return sums.add_(vectors[:, whole:] @ matrix.T[whole:])
    product = vectors.new_zeros((count, len(matrix)))
    for left, right in zip(vectors.split(block, 1), matrix.T.split(block), strict=True):
        # cuBLAS adds a finished block to the sum; a CPU's BLAS may add term by term.
        if product.is_cuda:
            product.addmm_(left, right)
        else:
            product += left @ right
    return product


class Passes:
    """The operations that read all of A."""

    _scratch: torch.Tensor | None = None
    #: The row of A at which ``matrix`` starts. ``streamed.py`` has passes for a part of A.
    first_row = 0

    def strips(self, matrix: torch.Tensor) -> Iterable[tuple[slice, torch.Tensor]]:
        """Yields this process's rows of A on the device, in as few strips as there is room for."""
        return [(slice(0, len(matrix)), matrix)]

    def chunks(self, matrix: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yields short runs of this process's rows of A. The caller combines what ranks find."""
        for rows, strip in self.strips(matrix):
            yield from ((_within(rows, some), strip[some]) for some in row_chunks(strip))

    def tiles(
        self, scaled: Scaled, transposed: bool
    ) -> Iterator[tuple[slice, slice, torch.Tensor]]:
        """Yields this process's rows of the scaled matrix, or their transpose, in tiles.

        Each tile comes after the entries of a vector that it takes, and the entries that it gives.
        """
        for rows, strip in self.strips(scaled.matrix):
            part = scaled.of_strip(rows, strip)
            part = part.transpose() if transposed else part
            for some in row_chunks(part.matrix):
                tile = part.write_to(strip.new_empty(part.matrix[some].shape), some)
                yield (rows, some, tile) if transposed else (slice(None), _within(rows, some), tile)

    def total(self, what: str, *tensors: torch.Tensor) -> None:
        """Adds to each tensor what other ranks have found in their rows."""

    def maximize(self, what: str, tensor: torch.Tensor) -> None:
        """Replaces the tensor by its maximum over the ranks."""

    def common(self, vectors: torch.Tensor) -> torch.Tensor:
        """Returns the vectors as every rank is to multiply them."""
        return vectors

    def diagonal(self, matrix: torch.Tensor) -> torch.Tensor:
        return matrix.diagonal()

    def write(self, scaled: Scaled, out: torch.Tensor) -> torch.Tensor:
        """Copies the scaled matrix to an array of its own type, in any layout."""
        for rows, strip in self.strips(scaled.matrix):
            scaled.of_strip(rows, strip).write_to(out[rows])
        return out

    def _temporary(self, like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Returns scratch space. A CPU keeps it, as faulting in pages takes longer than a pass."""
        size = like.numel() * dtype.itemsize
        if like.is_cuda:
            return torch.empty_like(like, dtype=dtype)
        if self._scratch is None or len(self._scratch) < size:
            with torch.inference_mode(False):
                self._scratch = like.new_empty(size, dtype=torch.uint8)
        flat = self._scratch[:size].view(dtype)
        return flat.view(like.shape) if like.stride(1) == 1 else flat.view(like.T.shape).T

    def _scaled_chunks(self, strip: Scaled) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yields short runs of a strip's rows, scaled. Each may overwrite the one before."""
        matrix = strip.matrix
        for rows in row_chunks(matrix):
            yield rows, strip.write_to(self._temporary(matrix[rows], matrix.dtype), rows)

    def row_maxima(self, matrix: torch.Tensor) -> np.ndarray:
        """Returns each row's largest real or imaginary part, where NaN wins."""
        values = parts(matrix)
        return torch.maximum(values.amax(1), -values.amin(1)).numpy(force=True)  # abs() would copy

    def checksum(self, matrix: torch.Tensor) -> torch.Tensor:
        """Returns each row's sum of its folded bits times random odd weights, modulo 2⁶⁴.

        The fold moves the sign and the exponent down, where a product keeps at least 33 bits of
        the weight. So a change to a row is missed with a chance of about 2⁻³² at most.
        """
        words = parts(matrix).view(torch.int64)
        weights, sums = checksum_weights(words.shape[1], matrix.device), []
        for rows in row_chunks(words):
            chunk = words[rows]
            folded = torch.bitwise_right_shift(chunk, 32, out=self._temporary(chunk, chunk.dtype))
            sums.append(folded.bitwise_and_(0xFFFFFFFF).bitwise_xor_(chunk).mul_(weights).sum(1))
        return torch.cat(sums)

    def checking_product(
        self, scaled: Scaled, vectors: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None:
        """Returns Ax, |A||x| and the checksum from one pass, or None if no pass takes all three."""
        return None

    def scale_rows(self, matrix: torch.Tensor) -> tuple[Scaled, torch.Tensor]:
        """Scales rows by their maxima, as far as is moderate, and returns the exponents too."""
        rows = -np.frexp(self.row_maxima(matrix))[1]
        scales = np.ldexp(1.0, rows.clip(-MODERATE, MODERATE))
        exponents = torch.from_numpy(np.array([rows, 0 * rows], np.int64)).to(matrix.device)
        return Scaled(matrix, torch.from_numpy(scales).to(matrix.device)), exponents

    def guess_row_scales(self, matrix: torch.Tensor) -> tuple[Scaled, torch.Tensor] | None:
        """Scales rows without reading all of each, if it can. Some scales may be too large."""
        return None

    def scale_by_diagonal(self, matrix: torch.Tensor) -> tuple[Scaled, torch.Tensor, torch.Tensor]:
        """Scales both sides by about diagonal^−½, as far as is moderate.

        It also returns the exponents, and diagonal^−½: NaN unless it is finite and positive.
        """
        on_device = self.diagonal(matrix).real
        diagonal = on_device.numpy(force=True)
        diagonal = np.where((diagonal > 0) & (diagonal < np.inf), diagonal, np.nan)
        # They stay int32 for ldexp, which takes nothing wider on Windows before NumPy 2.
        halves = -np.frexp(np.nan_to_num(diagonal))[1] // 2
        powers = np.ldexp(1.0, halves.clip(-MODERATE, MODERATE))
        found = powers, np.array([halves, halves], np.int64), diagonal**-0.5
        scales, exponents, roots = (torch.from_numpy(each).to(on_device.device) for each in found)
        return Scaled(matrix, scales, scales), exponents, roots

    def survey(
        self, scaled: Scaled, exponents: torch.Tensor, work: torch.Tensor | None
    ) -> tuple[Survey, torch.Tensor]:
        """Measures the scaled matrix, and on the way copies it into ``work``'s corner.

        The rows' 1-norms are returned too.
        """
        found = scaled.rows.new_zeros((SURVEYED, exponents.shape[1]))
        self.measure(scaled, self.first_row, found, work)
        return self._summarize(scaled, exponents, found)

    def scale_and_survey(
        self, matrix: torch.Tensor, work: torch.Tensor | None
    ) -> tuple[Scaled, torch.Tensor, Survey, torch.Tensor]:
        """Scales rows and surveys A. Returns the results of ``scale_rows`` and ``survey``."""
        scales = self.scale_rows(matrix)
        return *scales, *self.survey(*scales, work)

    def _summarize(
        self, scaled: Scaled, exponents: torch.Tensor, found: torch.Tensor
    ) -> tuple[Survey, torch.Tensor]:
        down, across = exponents.numpy(force=True)
        is_mirrored = looks_hermitian(*self.mirrored_sample(scaled.matrix))
        return summary_of(found.numpy(force=True), down, across, is_mirrored), found[0]

    def measure(
        self, strip: Scaled, first_row: int, found: torch.Tensor, work: torch.Tensor | None
    ) -> None:
        """Makes the survey's pass over the rows from ``first_row``, which ``work`` starts at too.

        ``found`` gets the rows' 1-norms; their off-diagonal 2-norms and maxima; the columns' maxima
        so far; the diagonal's magnitudes; and the rows' 1-norms without the column scales.
        """
        count, n = strip.matrix.shape
        own = found[:, first_row : first_row + count]
        for rows, chunk in self._scaled_chunks(strip):
            if work is not None:
                work[rows, :n] = chunk
            sizes = _magnitudes_in_place(chunk)
            torch.sum(sizes, 1, out=own[0, rows])
            own[5, rows] = own[0, rows] if strip.columns is None else sizes @ (1 / strip.columns)
            torch.maximum(found[3], sizes.amax(0), out=found[3])
            diagonal = sizes.diagonal(first_row + rows.start)
            own[4, rows] = diagonal
            diagonal.zero_()
            torch.linalg.vector_norm(sizes, dim=1, out=own[1, rows])
            torch.amax(sizes, 1, out=own[2, rows])

    def mirrored_sample(self, matrix: torch.Tensor) -> tuple[Any, Any]:
        """Returns A's entries at ``sampled_places``, and their mirror images."""
        rows, columns = sampled_places(len(matrix))
        host = matrix if matrix.is_cuda else matrix.numpy()
        return host[rows, columns], host[columns, rows]

    def pad(self, work: torch.Tensor, n: int) -> None:
        """Makes the rows and columns of a contiguous square, from n on, those of the identity."""
        work[n:] = work[:n, n:] = 0
        work.diagonal()[n:] = 1

    def fill(self, scaled: Scaled, work: torch.Tensor) -> None:
        """Copies the scaled matrix, or a strip of it, into ``work``'s corner."""
        for rows, chunk in self._scaled_chunks(scaled):
            work[rows, : chunk.shape[1]] = chunk

    def fill_transposed(self, strip: Scaled, places: torch.Tensor, work: torch.Tensor) -> None:
        """Copies column j of the scaled strip to the start of ``work``'s row ``places[j]``."""
        for rows, chunk in self._scaled_chunks(strip):
            work[places, rows] = chunk.T.to(work.dtype)

    def balance(self, scaled: Scaled, exponents: torch.Tensor) -> Scaled:
        """Brings the 1-norms of a row-scaled matrix near one, and updates ``exponents``.

        Scaling rows by their maxima buries the structure of a matrix with uneven columns. Two
        sweeps recover it if they start well, so three starts run together. The best has the
        largest product of scales, and so the largest determinant.
        """
        matrix, limits = scaled.matrix, (2.0**-MODERATE, 2.0**MODERATE)

        def inverse_sums(weights: torch.Tensor, transposed: bool) -> torch.Tensor:
            sums = self.multiply_accurately(scaled, weights.to(wide_dtype(matrix)), transposed)[1]
            return sums.reciprocal_().clamp_(*limits)

        by_sums = inverse_sums(1 / scaled.rows[None], transposed=True)[0]
        by_diagonal = self.diagonal(matrix).abs().rsqrt().nan_to_num_(posinf=1.0).clamp_(*limits)
        columns = torch.stack([torch.ones_like(by_sums), by_sums, by_diagonal])
        for _ in range(2):
            rows = inverse_sums(columns, transposed=False)
            columns = inverse_sums(rows, transposed=True)
        logarithms = torch.stack([rows, columns], dim=1).log2_()
        down, across = logarithms[logarithms.sum((1, 2)).argmax()]
        # Only products matter, so the smallest column scale is made 1.
        more = torch.stack([down + across.min(), across - across.min()]).round_().long()
        exponents += more
        return Scaled(matrix, scaled.rows * powers_of_two(more[0]), powers_of_two(more[1]))

    def asymmetry(self, matrix: torch.Tensor, weights: torch.Tensor) -> SupportsFloat:
        """Returns the largest |a_ij − conj(a_ji)| · weights_i · weights_j, to be read later."""
        largest = [
            ((matrix[rows] - matrix[:, rows].mH).abs() * weights[rows, None] * weights).amax()
            for rows in row_chunks(matrix)
        ]
        return torch.stack(largest).amax()

    def multiply(self, scaled: Scaled, vectors: torch.Tensor, transposed: bool) -> torch.Tensor:
        """Returns Ax, with the error of an ordinary product. A may be on the host."""
        before, after = scaled.oriented(transposed)
        matrix = scaled.matrix if transposed else scaled.matrix.T
        return times((times(vectors, before).to(matrix.device) @ matrix).to(vectors.device), after)

    def accurate_product(
        self, scaled: Scaled, vectors: torch.Tensor, transposed: bool
    ) -> torch.Tensor:
        """Returns Ax, with an error that hardly grows with n."""
        before, after = scaled.oriented(transposed)
        matrix = scaled.matrix.T if transposed else scaled.matrix
        return times(_summed_in_blocks(times(vectors, before), matrix), after)

    def multiply_accurately(
        self, scaled: Scaled, vectors: torch.Tensor, transposed: bool, is_rough: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns Ax, with an error that hardly grows with n, and |A||x|.

        With ``is_rough``, two digits of |A||x| suffice, and terms below 2⁻¹²⁰ may be dropped.
        """
        if len(vectors) != 1:
            products = self.accurate_product(scaled, vectors, transposed)
            return products, self.magnitudes(scaled, vectors, transposed, is_rough)
        # For one vector, both sums run over the same terms, which torch adds pairwise.
        before, after = scaled.oriented(transposed)
        matrix = scaled.matrix.T if transposed else scaled.matrix
        vector, sums, sizes = times(vectors, before), [], []
        for rows in row_chunks(matrix):
            chunk = matrix[rows]
            terms = torch.mul(chunk, vector, out=self._temporary(chunk, chunk.dtype))
            sums.append(terms.sum(1))
            sizes.append(_magnitudes_in_place(terms).sum(1))
        return times(torch.cat(sums)[None], after), times(torch.cat(sizes)[None], after)

    def less_product(
        self,
        b: torch.Tensor,
        scaled: Scaled,
        vectors: torch.Tensor,
        transposed: bool,
        digits: Precision,
    ) -> torch.Tensor:
        """Returns b − Ax for many real vectors. The product may run in ``digits``."""
        return b - self.accurate_product(scaled, vectors, transposed)

    def magnitudes(
        self, scaled: Scaled, vectors: torch.Tensor, transposed: bool, is_rough: bool
    ) -> torch.Tensor:
        """Returns |A||x| alone, for an A that is all on the device. Short vectors end in zeros."""
        terms = vectors.shape[1]
        matrix, down, across = scaled
        if transposed:
            scaled = Scaled(matrix[:terms], down[:terms], across)
        else:
            scaled = Scaled(matrix[:, :terms], down, None if across is None else across[:terms])
        # On a GPU, float32 would obey torch's TF32 switch.
        rough = torch.bfloat16 if vectors.is_cuda else torch.float32
        dtype = rough if is_rough and len(vectors) >= _FEWEST_ROUGH else torch.float64
        sizes = times(vectors.abs(), None if transposed else scaled.columns).to(dtype)
        sums = scaled.rows.new_zeros((len(vectors), scaled.matrix.shape[transposed]))
        for rows in row_chunks(scaled.matrix):
            chunk = scaled.matrix[rows]
            chunk = chunk.abs() if chunk.is_complex() else chunk
            block = torch.mul(chunk, scaled.rows[rows, None], out=self._temporary(chunk, dtype))
            if transposed:
                sums += sizes[:, rows] @ block.abs_()
            else:
                sums[:, rows] = sizes @ block.abs_().T
        return times(sums, scaled.columns if transposed else None)
