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
from ssblast_gemm.gemm.updates import (
    Output,
    PreparedGemm,
    UpdateKernels,
    WindowedGemm,
    runs_on_tensor_cores,
)
from ssblast_gemm.runtime import Launch, current_stream, load_kernel, load_kernels
from ssblast_gemm.runtime.integers import ceil_div, round_up
from ssblast_gemm.solver.factorization.factors import Breakdown
from ssblast_gemm.solver.factorization.lu import (
    MULTIPLIER_LIMIT,
    PANEL_WORDS,
    Inspection,
    Job,
    panel_columns,
)
from ssblast_gemm.solver.factorization.rounding import outer_scales
from ssblast_gemm.solver.gpu import params, sources
from ssblast_gemm.solver.gpu.factors import GpuFactors
from ssblast_gemm.solver.gpu.packed import PackedRing, Words, ring_bytes
from ssblast_gemm.solver.planning import costs
from ssblast_gemm.solver.planning.plan import Method
from ssblast_gemm.solver.planning.precisions import Precision, Storage

_BORDER_METHODS = {Method.PIVOTED: 0, Method.UNPIVOTED: 1, Method.CHOLESKY: 2, Method.SHIFTED: 2}


def runs_as_stored(device: int, precision: Precision) -> bool:
    """Tells whether the GPU's kernels take the precision without widening it."""
    storage = precision.storage
    return not (storage and precision.widened) or runs_on_tensor_cores(device, storage.dtype)


def _storage_for(
    device: int, precision: Precision, is_complex: bool
) -> tuple[Storage, UpdateKernels]:
    """Chooses the operands' storage. Microscales need panels that are 128 rows apart."""
    storage = precision.storage
    if precision.widened and (is_complex or not runs_as_stored(device, precision)):
        storage = precision.widened
    assert storage is not None
    scales_along_k = storage.scale_block > 0 and not storage.has_microscales
    return storage, UpdateKernels(device, storage.dtype, "f32", scales_along_k)


@functools.cache
def _fits_cluster(device: int, panel: sources.Kernel) -> bool:
    kernel = load_kernel(panel.source, device)
    return kernel.max_active_clusters(panel.threads, panel.shared_bytes, sources.LARGEST_TEAM) > 0


def _block_floats(floats: int, storage: Storage) -> int:
    """Chooses the K of trailing updates.

    A larger one hides the traffic of C, but the panels' own, slower updates grow with it.
    """
    return 512 if floats <= 6144 else 1024 if floats <= 12288 or storage.planes == 2 else 2048


@functools.lru_cache(maxsize=8)
def _kept_launches(*all_that_they_depend_on: Hashable) -> dict[Hashable, Any]:
    return {}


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
        self._precision, self._method, self._dtype = job.precision, job.method, work.dtype
        self._size, self._reals = len(work), 1 + work.is_complex()
        self._address, self._pitch = work.data_ptr(), work.stride(0) * self._reals
        self._storage, self._gemm = _storage_for(device, job.precision, work.is_complex())
        self.panel = panel_columns(work.dtype)
        self.block = _block_floats(self._size * self._reals, self._storage) // self._reals

        scales = outer_scales(job)
        self._alpha = -1 / (scales[0] * scales[1])
        fits_64 = sources.line_tile_bytes(work.dtype, 64) <= self._gemm.shared_memory
        self._lines = 64 if fits_64 else 32
        self._overlaps = self._in_cluster = self._gemm.can_overlap
        self._allocate(scales)

        addresses = self._address, self._pitch, self._memory.data_ptr()
        shape = self._size, work.dtype, job.precision, job.method, scales
        self._launches = _kept_launches(self._gemm.identity, addresses, shape)
        if not self._launches:
            self._load_kernels(standby)
        if job.method is Method.PIVOTED and self._in_cluster:
            self._in_cluster = _fits_cluster(device, self._panel_kernel(self._team(self._size)[1]))

    def _allocate(self, scales: tuple[float, float]) -> None:
        """Allocates all scratch as one block, as torch reuses large blocks more steadily."""
        self._column_pitch = 0
        if self._method is Method.PIVOTED:
            self._column_pitch = math.prod(self._team(self._size)) * sources.THREADS
        depth, heights = 2 * self.block * self._reals, (self._size, self._size * self._reals)
        lower, upper = (ring_bytes(self._storage, rows, depth) // 4 for rows in heights)
        columns, moves = PANEL_WORDS * self._column_pitch, 2 * self.panel + sources.MAILBOX_WORDS
        # Where each array starts, in words. The last is the flag for a large multiplier.
        starts = list(itertools.accumulate((0, lower, upper, self._size, columns, moves)))
        self._memory = self.work.new_empty(starts[-1] + 1, dtype=torch.int32)
        self._memory[starts[3] :].zero_()
        self._order = torch.arange(self._size, out=self._memory[starts[2] : starts[3]])
        at = [self._memory.data_ptr() + 4 * start for start in starts]
        self._columns_address, self._moves, self._too_large = at[3:]
        self._lower, self._upper = (
            PackedRing(at[i], self._storage, heights[i], depth, scales[i]) for i in range(2)
        )

    def _load_kernels(self, standby: tuple[Precision, ...]) -> None:
        """Loads all kernels at once, so that those not yet compiled are built side by side."""
        wanted = [kernel.source for kernel in self._own_kernels()]
        for precision in (self._precision, *(() if self._gemm.is_slow_to_ready else standby)):
            storage, gemm = _storage_for(self._device, precision, self._dtype.is_complex)
            wanted += [*gemm.sources(), sources.border(self._dtype, storage, self._lines).source]
        load_kernels(wanted, self._device)

    def _own_kernels(self) -> list[sources.Kernel]:
        dtype = self._dtype
        found = [sources.invert(dtype), sources.substitute(dtype, 2, False)]
        if self._method is not Method.PIVOTED:
            return [*found, sources.diagonal(dtype)]
        # A large solve builds them all, so that the next size does not wait for the compiler.
        tallest = self._team(self._size)[1]
        heights = [h for h in sources.panel_heights(dtype) if h <= tallest or tallest > 2]
        panels = map(self._panel_kernel, heights)
        return [*panels, *found, sources.transpose_panel(), sources.swap(dtype)]

    def _panel_kernel(self, height: int) -> sources.Kernel:
        kernel = sources.panel(self._dtype, height, self._in_cluster)
        # Asking for all of an SM's shared memory gives each block an SM of its own.
        return (
            kernel._replace(shared_bytes=self._info.shared_memory) if self._in_cluster else kernel
        )

    def _team(self, rows: int) -> tuple[int, int]:
        """Returns the panel's blocks, and the rows of each thread."""
        most = min(sources.LARGEST_TEAM, 2 ** int(math.log2(self._info.sm_count)))
        for height in sources.panel_heights(self._dtype):
            if (blocks := ceil_div(rows, height * sources.THREADS)) <= most:
                return max(2, 2 ** math.ceil(math.log2(blocks))), height
        raise Breakdown(f"the pivoting panel cannot hold {rows} rows on this GPU")

    def _at(self, row: int, column: int) -> int:
        return self._address + 4 * (row * self._pitch + column * self._reals)

    def update(self, rows: range, columns: range, inner: range, beside_panel: bool) -> None:
        key = rows, columns, inner, beside_panel
        product = self._launches.get(key)
        if product is None:
            product = self._launches[key] = self._product(*key)
        product.launch(self._stream)
        self._kernels[product.name] = None

    def _product(
        self, rows: range, columns: range, inner: range, beside_panel: bool
    ) -> PreparedGemm:
        reals, overlap = self._reals, beside_panel and self._overlaps
        busy = self._team(len(rows))[0] if overlap and self._method is Method.PIVOTED else 2
        sm_limit = max(2, self._info.sm_count - busy) if overlap else 0
        floats = range(columns.start * reals, columns.stop * reals)
        first_k = inner.start * reals % self._lower.depth
        in_ring = range(first_k, first_k + len(inner) * reals)
        return self._updates.prepare(rows, floats, in_ring, sm_limit, overlap)

    @functools.cached_property
    def _updates(self) -> WindowedGemm:
        shape = self._size, self._size * self._reals, self._lower.depth
        matrices = self._lower.operand(), self._upper.operand(), Output(self._address, self._pitch)
        return self._gemm.on_windows(shape, *matrices, self._alpha)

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
            self._panel_kernel(height).prepare(self._device, arguments, blocks, **team),
        ]

    @_replayed
    def swap_rows(self, j: int) -> list[Launch]:
        right = j + self.panel
        arrays: list[Words] = [
            (self._at(j, 0), self._pitch, 1, j * self._reals, False),
            (self._at(j, right), self._pitch, 1, (self._size - right) * self._reals, False),
            (self._columns_address, 1, self._column_pitch, PANEL_WORDS, False),
            (self._order.data_ptr() + 4 * j, 1, 1, 1, False),
            *self._lower.words(j),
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
            self._lower.target(right, j * self._reals),
            self._upper.target(right, j * self._reals),
        )
        sides = 1 if method == _BORDER_METHODS[Method.CHOLESKY] else 2
        kernel = sources.border(self._dtype, self._storage, self._lines)
        return [kernel.prepare(self._device, arguments, sides * tiles)]

    def look_ahead_columns(self, rows: int) -> int:
        if not self._overlaps:
            return 0
        seconds = PANEL_WORDS * costs.panel_column_seconds(self._info, rows)
        free = max(0.0, 1 - sources.LARGEST_TEAM / self._info.sm_count)
        operations = free * seconds * costs.update_rate(self._info, self._precision)
        return round_up(1 + int(operations / (2 * rows * self.block * self._reals**2)), 128)

    def too_large(self) -> torch.Tensor:
        return self._memory[-1:]

    def factors(self, inspection: Inspection) -> GpuFactors:
        return GpuFactors(self._device, self.work, self._order.clone(), inspection)
