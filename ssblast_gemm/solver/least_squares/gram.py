"""Factors of the Gram matrix ÂᴴÂ: from Â in any precision, or from a sketch of it."""

from __future__ import annotations

import functools
import math

import torch

from ssblast_gemm.runtime.integers import ceil_div, round_up
from ssblast_gemm.runtime.products import add_product
from ssblast_gemm.solver.factor.blocked import PANEL_WORDS, BlockedAlgorithm, Job
from ssblast_gemm.solver.factor.factors import Factors
from ssblast_gemm.solver.factor.inverse import invert_upper
from ssblast_gemm.solver.factor.library import LibraryCholesky
from ssblast_gemm.solver.factor.product_solver import subtract_in_float64
from ssblast_gemm.solver.factor.rounding import rounded_terms
from ssblast_gemm.solver.gpu.digit_products import subtract_in_digits
from ssblast_gemm.solver.gpu.operations import GpuOperations
from ssblast_gemm.solver.least_squares.kernels import OUTER_SCALE, PackedGram
from ssblast_gemm.solver.least_squares.tall import TallMatrix
from ssblast_gemm.solver.matrix.scaled import parts, slices
from ssblast_gemm.solver.planning.costs import Profile
from ssblast_gemm.solver.planning.least_squares import SKETCH_ROWS
from ssblast_gemm.solver.planning.methods import CHOLESKY
from ssblast_gemm.solver.planning.precisions import PRECISIONS, Precision
from ssblast_gemm.solver.status import Breakdown, Cause

#: The tensor cores truncate their sums, which a longer K would begin to show.
_MOST_PACKED_ROWS = 16384
#: The packed products do not split K, so narrower block columns would leave most SMs idle.
_NARROWEST_PACKED = 2048
#: Over the rounding errors of a float64 Gram matrix and its factor, as a fraction of its norm.
_SHIFT = 2.0**-47
#: The rows of the sketch that each row of Â is added to.
_SKETCH_COPIES = 4
#: The square of a smaller shift would drown in the rounding errors of a Gram matrix.
_SMALLEST_ADDED_SHIFT = 2.0**-18
_NARROW_CHOLESKY = Job(PRECISIONS["fp16x2"], CHOLESKY, Profile(1e6, diagonal_leads=True))


class Triangle(Factors):
    """An upper triangle R in float64, with RᴴR close to the Gram matrix."""

    def __init__(self, upper: torch.Tensor, is_squared: bool = False) -> None:
        """``is_squared`` says that R comes from a Gram matrix, and so has half of its digits."""
        self.upper, self.is_squared = upper, is_squared

    @classmethod
    def of_gram(cls, gram: torch.Tensor) -> Triangle:
        """Factors in place, given the lower triangle. Raises Breakdown."""
        lower = gram if gram.T.is_contiguous() else gram.T.contiguous().T
        try:
            return cls(LibraryCholesky(lower).root(len(lower)), is_squared=True)
        except Breakdown:
            raise Breakdown(Cause.PIVOT_NOT_POSITIVE) from None

    @functools.cached_property
    def right_inverse(self) -> torch.Tensor:
        """An X for which RX, and so ÂX, is right to a roundoff times the condition.

        That is all that a preconditioner needs, and products are far quicker than substitution.
        """
        return invert_upper(self.upper.T.flip(0, 1), subtract_in_float64).flip(0, 1).T

    def solve(self, vectors: torch.Tensor, transposed: bool) -> torch.Tensor:
        return vectors @ self.right_inverse.conj() @ self.right_inverse.T

    def shifted(self, shifts: torch.Tensor) -> Triangle:
        """Returns the triangle of RᴴR + diag(shifts)²."""
        if self.is_squared or shifts.min() > _SMALLEST_ADDED_SHIFT:
            gram = self.upper.mH @ self.upper
            gram.diagonal().add_(shifts.square())
            return Triangle.of_gram(gram)
        return Triangle(torch.linalg.qr(torch.cat([self.upper, shifts.diag()]), mode="r").R)


def _block_width(size: int) -> int:
    """Chooses the block columns of a triangle. Narrower ones save work, but fill a GPU less."""
    return round_up(ceil_div(size, 8), 2 * PANEL_WORDS)


def _add_lower(gram: torch.Tensor, slab: torch.Tensor) -> None:
    n = slab.shape[1]
    for own in slices(n, _block_width(n)):
        add_product(gram[own.start : n, own], slab[:, own.start :].mH, slab[:, own], 1)


def _real_gram(matrix: TallMatrix, precision: Precision, kernels: dict[str, None]) -> torch.Tensor:
    """Forms the lower triangle for real and imaginary parts as columns, in whole panels."""
    size = round_up(matrix.n * (1 + matrix.dtype.is_complex), PANEL_WORDS)
    dtype = torch.float64 if precision.is_wide else torch.float32
    gram, gpu = matrix.scales.new_zeros((size, size), dtype=dtype), matrix.gpu
    width = max(_block_width(size), _NARROWEST_PACKED)
    if gpu is not None and precision.storage and not precision.is_wide:
        depth = min(4 * matrix.slab_rows, _MOST_PACKED_ROWS, round_up(matrix.m, 256))
        packed = PackedGram(gpu, gram, precision, depth, width)
        for _, slab in matrix.strips(depth):
            packed.add(slab, matrix.scales, kernels)
        return gram
    for _, slab in matrix.strips(matrix.slab_rows):
        lines = parts((slab * matrix.scales).contiguous()).T.to(dtype)
        if gpu is not None and precision.storage:
            lines = lines.contiguous()
            for j in range(0, len(lines), width):
                out, right = gram[j : len(lines), j : j + width], lines[j : j + width].T
                subtract_in_digits(gpu, precision, out, -lines[j:], right, names=kernels)
        elif precision.storage:  # the kernels' twin
            lines = torch.nn.functional.pad(lines * OUTER_SCALE, (0, -len(slab) % PANEL_WORDS))
            lines = torch.stack(rounded_terms(lines.contiguous(), precision)).sum(0) / OUTER_SCALE
            _add_lower(gram, lines.T)
        else:
            _add_lower(gram, lines.T)
    return gram


def of_strips(matrix: TallMatrix) -> torch.Tensor:
    """Forms the lower triangle of the Gram matrix in float64, without the strips' scales."""
    gram = torch.zeros((matrix.n, matrix.n), dtype=matrix.dtype, device=matrix.device).T
    for _, strip in matrix.strips():
        _add_lower(gram, strip)
    return gram


def in_float64(matrix: TallMatrix, formed: torch.Tensor, shifts: bool) -> Triangle:
    """Factors the result of ``of_strips``, and leaves it as it is. Raises Breakdown.

    With a shift, the factor exists at any condition. It is then only good enough to improve on.
    """
    gram = (formed * matrix.scales).mul_(matrix.scales[:, None])
    if not shifts:
        return Triangle.of_gram(gram)
    gram.diagonal().add_(torch.linalg.vector_norm(gram), alpha=_SHIFT)
    return improved(matrix, Triangle.of_gram(gram))


def in_low_precision(matrix: TallMatrix, precision: Precision, kernels: dict[str, None]) -> Factors:
    """Forms the Gram matrix and factors it. Raises Breakdown, as may the factors' ``check``.

    The GEMM kernels that run become keys of ``kernels``.
    """
    n = matrix.n
    gram = _real_gram(matrix, precision, kernels)
    if matrix.dtype.is_complex:
        gram = torch.complex(gram[::2, ::2] + gram[1::2, 1::2], gram[::2, 1::2] - gram[1::2, ::2])
    if matrix.gpu is None or precision.is_wide:
        return Triangle.of_gram(gram[:n, :n].to(matrix.dtype))
    gram.diagonal()[n:] = 1
    operations = GpuOperations(matrix.gpu, gram, _NARROW_CHOLESKY, kernels)
    return operations.factors(BlockedAlgorithm(operations, _NARROW_CHOLESKY).run())


def improved(matrix: TallMatrix, rough: Triangle, substitutes: bool = False) -> Triangle:
    """Returns a better triangle, from the Gram matrix of ÂR⁻¹. Raises Breakdown.

    If it ``substitutes``, which takes longer, the result is as backward stable as QR's.
    """
    n, scales = matrix.n, matrix.scales
    gram = rough.upper.new_zeros((n, n)).T
    factor = rough.upper / scales if substitutes else rough.right_inverse * scales[:, None]
    for _, slab in matrix.strips(2 * matrix.slab_rows):
        if substitutes:
            even = torch.linalg.solve_triangular(factor, slab, upper=True, left=False)
        else:
            even = slab.new_empty(slab.shape)
            for own in slices(n, _block_width(n)):
                torch.mm(slab[:, : own.stop], factor[: own.stop, own], out=even[:, own])
        _add_lower(gram, even)
        del even  # so that the next slab takes its place
    return Triangle(Triangle.of_gram(gram).upper @ rough.upper)


def of_sketch(matrix: TallMatrix, rcond: float) -> Triangle:
    """Factors a sparse sketch of Â by QR, and improves on that. Raises Breakdown.

    It gives up early if a pivot shows that the condition is well past 1 / ``rcond``.
    """
    height, device = SKETCH_ROWS * matrix.n + 16, matrix.device
    generator = torch.Generator(device).manual_seed(0)
    sketch = matrix.scales.new_zeros((height, matrix.n), dtype=matrix.dtype)
    for _, slab in matrix.strips(2 * matrix.slab_rows):
        # Each row of the sketch gathers its terms, as a scatter's sums would have no fixed order.
        # Places past the slab's copies get no weight.
        copies = _SKETCH_COPIES * len(slab)
        places = torch.randperm(round_up(copies, height), generator=generator, device=device)
        weights = torch.rand(len(places), generator=generator, device=device, dtype=torch.float64)
        weights = weights.sub_(0.5).sign_().mul_(places < copies).view(height, -1)
        rows, entries = (places % len(slab)).view(height, -1), parts(slab.contiguous())
        parts(sketch).add_(
            torch.nn.functional.embedding_bag(rows, entries, mode="sum", per_sample_weights=weights)
        )
    upper = torch.linalg.qr(sketch.mul_(matrix.scales), mode="r").R
    if not upper.diagonal().abs().min() > rcond * math.sqrt(_SKETCH_COPIES) / 16:
        raise Breakdown(Cause.MAY_LACK_RANK)
    return improved(matrix, Triangle(upper))
