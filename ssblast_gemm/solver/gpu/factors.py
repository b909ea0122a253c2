"""Triangular solves with the blocked factorization's work array."""

from __future__ import annotations

import functools

import torch

from ssblast_gemm.detect import describe_gpu
from ssblast_gemm.runtime import Launch, current_stream
from ssblast_gemm.runtime.integers import ceil_div
from ssblast_gemm.solver.factor.blocked import PANEL_WORDS, Inspection, panel_columns
from ssblast_gemm.solver.factor.factors import BlockedFactors
from ssblast_gemm.solver.factor.product_solver import ProductSolver, subtract_in_float64
from ssblast_gemm.solver.gpu import params, sources
from ssblast_gemm.solver.gpu.digit_products import subtract_in_digits
from ssblast_gemm.solver.planning.precisions import Precision

#: With more float64 vectors than this, matrix products are faster.
_MOST_VECTORS = 48
#: A product with fewer multiplications gains less from digits than packing them costs.
_FEWEST_IN_DIGITS = 2**31


class GpuFactors(BlockedFactors):
    """The blocked algorithm's factors on a GPU, with their diagonal blocks inverted."""

    def __init__(
        self,
        device: int,
        work: torch.Tensor,
        order: torch.Tensor,
        inspection: Inspection,
        widens: bool,
    ) -> None:
        """``widens`` says whether the second solve for one or two vectors is in float64."""
        super().__init__(work, torch.empty_like(order), inspection)
        self.device, self._widens, panel = device, widens, panel_columns(work.dtype)
        self._panels, self._pitch = work.shape[0] // panel, work.stride(0) * work.itemsize // 4
        self._inverses = work.new_empty((self._panels, 2, panel, panel))
        #: All that the factors hold.
        self.arrays = work, self._inverses, self.order
        arguments = params.InvertParams(
            *params.addresses(*self.arrays[:2], order, self.order), self._pitch
        )
        self.inversion = sources.invert(work.dtype).follow(
            device, arguments, (self._panels, panel // 32, 2)
        )
        self.inversion(current_stream(device))

    @functools.cached_property
    def _by_products(self) -> ProductSolver:
        return ProductSolver(self.work, self.order, self._inverses)

    def solve_in_digits(
        self, vectors: torch.Tensor, transposed: bool, digits: Precision
    ) -> torch.Tensor:
        def subtract(out: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
            if len(left) * right.numel() < _FEWEST_IN_DIGITS:
                return subtract_in_float64(out, left, right)
            subtract_in_digits(self.device, digits, out, left, right)

        return self._by_products.solve(vectors.contiguous(), transposed, subtract)

    def solve(self, vectors: torch.Tensor, transposed: bool) -> torch.Tensor:
        vectors = vectors.contiguous()
        count, n = vectors.shape
        if not count:
            return vectors
        if count > _MOST_VECTORS and self.real_bytes == 8:
            return self._by_products.solve(vectors, transposed)
        progress = self.order.new_full((self.substitution(count, transposed)[2],), -1)
        solution = torch.empty_like(vectors)
        arrays = params.addresses(vectors, solution, progress)
        self.prepare((count, n), arrays, transposed)(current_stream(self.device))
        return solution

    def substitution(self, count: int, transposed: bool) -> tuple[sources.Kernel, int, int]:
        """Returns the kernel for that many vectors, its blocks, and the words of its flags."""
        dtype, columns, widens = self.work.dtype, min(count, 2), self._widens and count <= 2
        if count > 2:
            room = describe_gpu(self.device).shared_memory
            columns = 8 if sources.substitute(dtype, 8, transposed).shared_bytes <= room else 2
        blocks = 2 * self._panels * ceil_div(count, columns)
        words = 32 + blocks // 2 * columns * PANEL_WORDS * (2 + widens)
        return sources.substitute(dtype, columns, transposed, widens), blocks, words

    def prepare(
        self, shape: tuple[int, int], addresses: list[int], transposed: bool, demand: int = 0
    ) -> Launch:
        """Prepares a solve, given the addresses of its input, its output and its flags."""
        count, n = shape
        kernel, blocks, _ = self.substitution(count, transposed)
        arrays = *params.addresses(self.work, self._inverses, self.order), *addresses
        arguments = params.SubstituteParams(*arrays, self._pitch, n, self._panels, count, demand)
        return kernel.follow(self.device, arguments, blocks)
