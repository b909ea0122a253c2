"""Triangular solves with the blocked factorization's work array."""

from __future__ import annotations

import torch

from ssblast_gemm.detect import describe_gpu
from ssblast_gemm.runtime.integers import ceil_div
from ssblast_gemm.solver.factorization.lu import PANEL_FLOATS, Inspection, panel_columns
from ssblast_gemm.solver.gpu import sources
from ssblast_gemm.solver.scaling.passes import parts


def line_tile_bytes(is_complex: bool, lines: int) -> int:
    """The size of lines.cuh's LineTile."""
    panel = panel_columns(is_complex)
    return (36 * (panel // 8) ** 2 + lines * (panel + 1)) * (8 if is_complex else 4)


def _substitute_bytes(columns: int) -> int:
    return 18 * 512 * columns + 272


class GpuFactors:
    """Row i of L @ U is row ``order[i]`` of the matrix."""

    def __init__(
        self, device: int, work: torch.Tensor, order: torch.Tensor, inspection: Inspection
    ) -> None:
        self.work, self.order, self._device, self._inspection = work, order, device, inspection
        panel = panel_columns(work.is_complex())
        self._panels, self._pitch = len(work) // panel, parts(work).stride(0)
        self._inverses = work.new_empty((self._panels, 2, panel, panel))
        sources.launch(
            device,
            sources.invert(work.is_complex()),
            sources.InvertParams(work.data_ptr(), self._inverses.data_ptr(), self._pitch),
            (self._panels, panel // 32, 2),
            shared_bytes=line_tile_bytes(work.is_complex(), 32),
        )

    def check(self) -> None:
        self._inspection.check()

    def solve(self, vectors: torch.Tensor, transposed: bool) -> torch.Tensor:
        vectors = vectors.contiguous()
        count, n = vectors.shape
        is_wide = count > 2 and _substitute_bytes(8) <= describe_gpu(self._device).shared_memory
        columns = 8 if is_wide else 2
        blocks = 2 * self._panels * ceil_div(count, columns)
        progress = self.order.new_full((32 + blocks * columns * PANEL_FLOATS,), -1)
        solution = torch.empty_like(vectors)
        arrays = (self.work, self._inverses, self.order, vectors, solution, progress)
        params = sources.SubstituteParams(
            *sources.addresses(*arrays), self._pitch, n, self._panels, count
        )
        source = sources.substitute(self.work.is_complex(), columns, transposed)
        shared_bytes = _substitute_bytes(columns)
        sources.launch(self._device, source, params, blocks, sources.WIDE_THREADS, shared_bytes)
        return solution
