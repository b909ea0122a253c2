"""The blocked factorization's operations on the GPU.

They work on raw addresses and read nothing back, so the host stays ahead of the device. torch's
allocator usually gives the next solve of a size the same addresses, so its launches are kept.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable
from typing import Any

import torch

from ssblast_gemm.detect import describe_gpu
from ssblast_gemm.runtime import Launch, LaunchCache, current_stream, load_kernel, load_kernels
from ssblast_gemm.runtime.integers import ceil_div, round_up
from ssblast_gemm.solver.factorization.factors import Breakdown
from ssblast_gemm.solver.factorization.lu import (
    MULTIPLIER_LIMIT,
    PANEL_WORDS,
    Inspection,
    Job,
    panel_columns,
)
from ssblast_gemm.solver.gpu import params, sources
from ssblast_gemm.solver.gpu.factors import GpuFactors
from ssblast_gemm.solver.gpu.packed import Words
from ssblast_gemm.solver.gpu.updates import LibraryUpdates, PackedUpdates, Window, storage_for
from ssblast_gemm.solver.planning import costs
from ssblast_gemm.solver.planning.plan import Method
from ssblast_gemm.solver.planning.precisions import Precision, Storage

_BORDER_METHODS = {Method.PIVOTED: 0, Method.UNPIVOTED: 1, Method.CHOLESKY: 2, Method.SHIFTED: 2}
_kept_launches: LaunchCache[Hashable, dict[Hashable, Any]] = LaunchCache(8)


@functools.cache
def _fits_cluster(device: int, panel: sources.Kernel) -> bool:
    kernel = load_kernel(panel.source, device)
    return kernel.max_active_clusters(panel.threads, panel.shared_bytes, sources.LARGEST_TEAM) > 0


def _replayed(build: Callable[[GpuOperations, int], list[Launch]]) -> Callable[[Any, int], None]:
    """Turns a method that builds a panel's launches into one that queues them."""

    @functools.wraps(build)
    def queue(self: GpuOperations, j: int) -> None:
        key = build.__name__, j
        launches = self._launches.get(key)
        if launches is None:
            launches = self._launches[key] = build(self, j)
        for launch in launches:
            launch(self._stream)

    return queue


class GpuOperations:
    """Implements ``lu.Operations``. The GEMM kernels that run become keys of ``kernels``."""

    def __init__(
        self,
        device: int,
        work: torch.Tensor,
        job: Job,
        kernels: dict[str, None],
        standby: tuple[Precision, ...] = (),
    ) -> None:
        self.work, self._device, self._kernels = work, device, kernels
        self._info, self._stream = describe_gpu(device), current_stream(device)
        self._job, self._method, self._dtype = job, job.method, work.dtype
        self._size, self._words = work.shape[0], work.itemsize // 4
        self._address, self._pitch = work.data_ptr(), work.stride(0) * self._words
        kind = PackedUpdates if job.precision.storage else LibraryUpdates
        self._updates, self.precision = kind(device, work, job), job.precision
        self.panel, self.block = panel_columns(work.dtype), self._updates.block
        self._allocate()
        self._recall_launches(standby)

    def _recall_launches(self, standby: tuple[Precision, ...]) -> None:
        self._updates.scratch = self._memory.data_ptr()
        addresses = self._address, self._pitch, self._updates.scratch, self._too_large
        shape = self._size, self.block, self._dtype, self.precision, self._method
        key = self._updates.identity, addresses, shape
        self._launches = _kept_launches.get(key) or _kept_launches.keep(key, {})
        if not self._launches:
            self._load_kernels(standby)

    def use_precision(self, precision: Precision) -> None:
        self._updates = PackedUpdates(
            self._device, self.work, self._job._replace(precision=precision)
        )
        self.precision = precision
        self._recall_launches(())

    def _allocate(self) -> None:
        """Allocates all scratch as one block, as torch reuses large blocks more steadily."""
        self._column_pitch = 0
        if self._method is Method.PIVOTED:
            self._column_pitch = math.prod(self._team(self._size)) * sources.THREADS
        columns, moves = PANEL_WORDS * self._column_pitch, 2 * self.panel + sources.MAILBOX_WORDS
        # Where each array starts, in words. The last is the flag for a large multiplier.
        sizes = self._updates.scratch_words, self._size, columns, moves
        _, order, panel, *_ = starts = [0, *itertools.accumulate(sizes)]
        self._memory = self.work.new_empty(starts[-1] + 1, dtype=torch.int32)
        self._memory[panel:].zero_()
        self.order = torch.arange(self._size, out=self._memory[order:panel])
        at = [self._memory.data_ptr() + 4 * start for start in starts]
        self._columns_address, self._moves, self._too_large = at[2:]

    def _load_kernels(self, standby: tuple[Precision, ...]) -> None:
        """Loads all kernels at once, so that those not yet compiled are built side by side."""
        kernels, wanted = [*self._own_kernels(), self._border(self._updates.storage)], []
        if isinstance(self._updates, PackedUpdates):
            wanted += self._updates.gemm.sources()
            for precision in () if self._updates.gemm.is_slow_to_ready else standby:
                storage, gemm = storage_for(self._device, precision, self._dtype.is_complex)
                wanted += gemm.sources()
                kernels.append(self._border(storage))
        load_kernels([*(kernel.source for kernel in kernels), *wanted], self._device)

    @functools.cached_property
    def _lines(self) -> int:
        most = max(sources.tile_lines(self._dtype, self._updates.storage))
        fits = sources.line_tile_bytes(self._dtype, most) <= self._updates.shared_memory
        return most if fits else 32

    def _border(self, storage: Storage | None) -> sources.Kernel:
        return sources.border(self._dtype, storage, self._lines)

    def _own_kernels(self) -> list[sources.Kernel]:
        dtype = self._dtype
        found = [sources.invert(dtype), sources.substitute(dtype, 2, False)]
        if self._method is not Method.PIVOTED:
            return [*found, sources.diagonal(dtype)]
        # A large solve builds them all, so that the next size does not wait for the compiler.
        tallest = self._team(self._size)[1]
        heights = [h for h in sources.panel_heights(dtype) if h <= tallest or tallest > 2]
        panels = (self._panel_kernel(height, self._updates.has_clusters) for height in heights)
        return [*panels, *found, sources.transpose_panel(), sources.swap(dtype)]

    @functools.cached_property
    def _in_cluster(self) -> bool:
        tallest = self._team(self._size)[1]
        has_clusters = self._updates.has_clusters
        return has_clusters and _fits_cluster(self._device, self._panel_kernel(tallest, True))

    def _panel_kernel(self, height: int, in_cluster: bool) -> sources.Kernel:
        kernel = sources.panel(self._dtype, height, in_cluster)
        # Asking for all of an SM's shared memory gives each block an SM of its own.
        return kernel._replace(shared_bytes=self._info.shared_memory) if in_cluster else kernel

    def _team(self, rows: int) -> tuple[int, int]:
        """Returns the panel's blocks, and the rows of each thread."""
        most = min(sources.LARGEST_TEAM, 2 ** int(math.log2(self._info.sm_count)))
        for height in sources.panel_heights(self._dtype):
            if (blocks := ceil_div(rows, height * sources.THREADS)) <= most:
                return max(2, 2 ** math.ceil(math.log2(blocks))), height
        raise Breakdown(f"the pivoting panel cannot hold {rows} rows on this GPU")

    def _at(self, row: int, column: int) -> int:
        return self._address + 4 * (row * self._pitch + column * self._words)

    def update(self, rows: range, columns: range, inner: range, beside_panel: bool) -> None:
        if not isinstance(self._updates, PackedUpdates):
            return self._updates.subtract(Window(rows, columns, inner))
        key = rows, columns, inner, beside_panel
        product = self._launches.get(key)
        if product is None:
            overlap = beside_panel and self._updates.can_overlap
            busy = self._team(len(rows))[0] if overlap and self._method is Method.PIVOTED else 2
            sm_limit = max(2, self._info.sm_count - busy) if overlap else 0
            product = self._updates.prepare(Window(rows, columns, inner), sm_limit, overlap)
            self._launches[key] = product
        name, launch = product
        launch(self._stream)
        self._kernels[name] = None

    @_replayed
    def factor_panel(self, j: int) -> list[Launch]:
        rows, mailbox = self._size - j, self._moves + 8 * self.panel
        arguments = params.PanelParams(
            self._at(j, j),
            self._columns_address,
            self._moves,
            mailbox,
            self._pitch,
            self._column_pitch,
            rows,
        )
        transpose = sources.transpose_panel().prepare(self._device, arguments, rows // 32)
        blocks, height = self._team(rows)
        team = {"cluster": blocks} if self._in_cluster else {"cooperative": True}
        return [
            transpose,
            self._panel_kernel(height, self._in_cluster).prepare(
                self._device, arguments, blocks, **team
            ),
        ]

    @_replayed
    def swap_rows(self, j: int) -> list[Launch]:
        right = j + self.panel
        arrays: list[Words] = [
            (self._at(j, 0), self._pitch, 1, j * self._words, False),
            (self._at(j, right), self._pitch, 1, (self._size - right) * self._words, False),
            (self._columns_address, 1, self._column_pitch, PANEL_WORDS, False),
            (self.order.data_ptr() + 4 * j, 1, 1, 1, False),
            *self._updates.row_arrays(j),
        ]
        blocks, records = 0, []
        for array in arrays:
            blocks += (array[3] + 31) // 32
            records.append((*array, blocks))
        arguments = params.SwapParams(self._moves, tuple(records))
        return [sources.swap(self._dtype).prepare(self._device, arguments, blocks)]

    @_replayed
    def factor_diagonal(self, j: int) -> list[Launch]:
        arguments = params.DiagonalParams(
            self._at(j, j), self._too_large, self._pitch, MULTIPLIER_LIMIT
        )
        return [sources.diagonal(self._dtype).prepare(self._device, arguments, 1)]

    @_replayed
    def finish_border(self, j: int) -> list[Launch]:
        right, method = j + self.panel, _BORDER_METHODS[self._method]
        tiles = (self._size - right) // self._lines
        if not tiles:
            return []
        arguments = params.BorderParams(
            self._at(j, j),
            self._columns_address,
            self._too_large,
            self._pitch,
            self._column_pitch,
            tiles,
            method,
            MULTIPLIER_LIMIT,
            *self._updates.targets(j),
        )
        sides = 1 if method == _BORDER_METHODS[Method.CHOLESKY] else 2
        kernel = self._border(self._updates.storage)
        return [kernel.prepare(self._device, arguments, sides * tiles)]

    def look_ahead_columns(self, rows: int) -> int:
        if not self._updates.can_overlap:
            return 0
        seconds = costs.panel_seconds(self._info, rows, self.precision.is_wide)
        free = max(0.0, 1 - sources.LARGEST_TEAM / self._info.sm_count)
        operations = free * seconds * costs.update_rate(self._info, self.precision)
        per_column = (8 if self._dtype.is_complex else 2) * rows * self.block
        return round_up(1 + int(operations / per_column), 128)

    def too_large(self) -> torch.Tensor:
        return self._memory[-1:]

    def factors(self, inspection: Inspection) -> GpuFactors:
        return GpuFactors(self._device, self.work, self.order.clone(), inspection)
