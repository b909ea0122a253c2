"""The blocked factorization's operations on the GPU.

They work on raw addresses and read nothing back, so the host stays ahead of the device. torch's
allocator usually gives the next solve of a size the same addresses, so its launches are kept.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable
from ctypes import Structure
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
from ssblast_gemm.runtime import KernelSource, Launch, current_stream, load_kernel, load_kernels
from ssblast_gemm.runtime.integers import ceil_div, round_up
from ssblast_gemm.solver.factorization.factors import Breakdown
from ssblast_gemm.solver.factorization.lu import (
    MULTIPLIER_LIMIT,
    PANEL_FLOATS,
    Inspection,
    panel_columns,
)
from ssblast_gemm.solver.factorization.rounding import outer_scales
from ssblast_gemm.solver.gpu import sources
from ssblast_gemm.solver.gpu.factors import GpuFactors, line_tile_bytes
from ssblast_gemm.solver.gpu.packed import PackedRing, Words, ring_bytes
from ssblast_gemm.solver.planning import costs
from ssblast_gemm.solver.planning.plan import Method, Profile

# As in the kernels.
_LARGEST_TEAM, _PANEL_BYTES, _MAILBOX_WORDS = 16, 48 << 10, 4 + 2 * 256 * 4
_BORDER_METHODS = {Method.PIVOTED: 0, Method.UNPIVOTED: 1, Method.CHOLESKY: 2, Method.SHIFTED: 2}


def _storage_for(device: int, precision: str, is_complex: bool) -> tuple[str, UpdateKernels]:
    """Block scales stay packed only where the GEMM takes them, and panels are 128 rows apart."""
    name, storage = precision, sources.STORAGE[precision]
    if storage.has_blocked_scales and (is_complex or not runs_on_tensor_cores(device, precision)):
        name = f"{precision}_widened"
    return name, UpdateKernels(device, sources.STORAGE[name].dtype, "f32", name == "fp8")


@functools.cache
def _fits_cluster(device: int, source: KernelSource) -> bool:
    kernel = load_kernel(source, device)
    return kernel.max_active_clusters(sources.THREADS, _PANEL_BYTES, _LARGEST_TEAM) > 0


def _block_floats(floats: int, storage: sources.Storage) -> int:
    """The K of trailing updates. A larger one hides the traffic of C, but the panels' own
    updates, which are slower, grow with it."""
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
        precision: str,
        method: Method,
        profile: Profile,
        kernels: dict[str, None],
        standby: tuple[str, ...] = (),
    ) -> None:
        self.work, self._device, self._method, self._kernels = work, device, method, kernels
        self._info, self._stream = describe_gpu(device), current_stream(device)
        self._precision, self._is_complex = precision, work.is_complex()
        self._size, self._parts = len(work), 1 + work.is_complex()
        self._address, self._pitch = work.data_ptr(), work.stride(0) * self._parts
        name, target = _storage_for(device, precision, self._is_complex)
        self._storage, self._target = sources.STORAGE[name], target
        self.panel = panel_columns(self._is_complex)
        self.block = _block_floats(self._size * self._parts, self._storage) // self._parts

        scales = outer_scales(precision, profile, method.is_cholesky)
        self._alpha = -1 / (scales[0] * scales[1])
        self._lines = 64 if line_tile_bytes(self._is_complex, 64) <= target.shared_memory else 32
        self._border = sources.border(self._is_complex, name, self._lines)
        self._overlaps = target.can_overlap
        self._in_cluster = self._overlaps
        self._allocate(scales)

        addresses = self._address, self._pitch, self._memory.data_ptr()
        problem = self._size, self._is_complex, precision, method, scales
        self._launches = _kept_launches(target.identity, addresses, problem)
        if not self._launches:
            self._load_kernels(standby)
        if method is Method.PIVOTED and self._in_cluster:
            tallest = sources.panel(self._is_complex, self._team(self._size)[1], True)
            self._in_cluster = _fits_cluster(device, tallest)

    def _allocate(self, scales: tuple[float, float]) -> None:
        """One block for all, as torch reuses the addresses of large blocks more steadily."""
        self._column_pitch = 0
        if self._method is Method.PIVOTED:
            self._column_pitch = math.prod(self._team(self._size)) * sources.THREADS
        depth, heights = 2 * self.block * self._parts, (self._size, self._size * self._parts)
        lower, upper = (ring_bytes(self._storage, rows, depth) // 4 for rows in heights)
        columns, moves = PANEL_FLOATS * self._column_pitch, 2 * self.panel + _MAILBOX_WORDS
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

    def _load_kernels(self, standby: tuple[str, ...]) -> None:
        """All at once, so that those not yet compiled are built side by side."""
        if self._target.is_slow_to_ready:
            standby = ()  # each precision's check takes seconds
        wanted = self._own_sources()
        for precision in (self._precision, *standby):
            name, target = _storage_for(self._device, precision, self._is_complex)
            wanted += target.sources()
            wanted.append(sources.border(self._is_complex, name, self._lines))
        load_kernels(wanted, self._device)

    def _own_sources(self) -> list[KernelSource]:
        c = self._is_complex
        found = [sources.invert(c), sources.substitute(c, 2, False)]
        if self._method is not Method.PIVOTED:
            return [*found, sources.diagonal(c)]
        # A large solve builds them all, so that the next size does not wait for the compiler.
        tallest = self._team(self._size)[1]
        heights = [h for h in sources.panel_heights(c) if h <= tallest or tallest > 2]
        panels = [sources.panel(c, height, self._in_cluster) for height in heights]
        return [*panels, *found, sources.transpose_panel(), sources.swap(c)]

    def _team(self, rows: int) -> tuple[int, int]:
        """The panel's blocks, and the rows of each thread."""
        most = min(_LARGEST_TEAM, 2 ** int(math.log2(self._info.sm_count)))
        for height in sources.panel_heights(self._is_complex):
            if (blocks := ceil_div(rows, height * sources.THREADS)) <= most:
                return max(2, 2 ** math.ceil(math.log2(blocks))), height
        raise Breakdown(f"the pivoting panel cannot hold {rows} rows on this GPU")

    def _at(self, row: int, column: int) -> int:
        return self._address + 4 * (row * self._pitch + column * self._parts)

    def _prepare(
        self,
        source: KernelSource,
        params: Structure,
        blocks: int,
        shared_bytes: int,
        threads: int = sources.THREADS,
    ) -> Launch:
        kernel = load_kernel(source, self._device)
        return kernel.prepare(params, blocks, threads, shared_bytes=shared_bytes)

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
        parts, overlap = self._parts, beside_panel and self._overlaps
        busy = self._team(len(rows))[0] if overlap and self._method is Method.PIVOTED else 2
        sm_limit = max(2, self._info.sm_count - busy) if overlap else 0
        floats = range(columns.start * parts, columns.stop * parts)
        first_k = inner.start * parts % self._lower.depth
        in_ring = range(first_k, first_k + len(inner) * parts)
        return self._updates.prepare(rows, floats, in_ring, sm_limit, overlap)

    @functools.cached_property
    def _updates(self) -> WindowedGemm:
        shape = self._size, self._size * self._parts, self._lower.depth
        matrices = self._lower.operand(), self._upper.operand(), Output(self._address, self._pitch)
        return self._target.on_windows(shape, *matrices, self._alpha)

    @_replayed
    def factor_panel(self, j: int) -> list[Launch]:
        rows, mailbox = self._size - j, self._moves + 8 * self.panel
        params = sources.PanelParams(
            self._at(j, j),
            self._columns_address,
            self._moves,
            mailbox,
            self._pitch,
            self._column_pitch,
            rows,
        )
        transpose = self._prepare(sources.transpose_panel(), params, rows // 32, 32 * 129 * 4)
        blocks, height = self._team(rows)
        source = sources.panel(self._is_complex, height, self._in_cluster)
        panel = load_kernel(source, self._device).prepare(
            params,
            blocks,
            sources.THREADS,
            # Asking for all of an SM's shared memory gives each block an SM of its own.
            shared_bytes=self._info.shared_memory if self._in_cluster else _PANEL_BYTES,
            cluster=blocks if self._in_cluster else 1,
            cooperative=not self._in_cluster,
        )
        return [transpose, panel]

    @_replayed
    def swap_rows(self, j: int) -> list[Launch]:
        right = j + self.panel
        arrays: list[Words] = [
            (self._at(j, 0), self._pitch, 1, j * self._parts, False),
            (self._at(j, right), self._pitch, 1, (self._size - right) * self._parts, False),
            (self._columns_address, 1, self._column_pitch, PANEL_FLOATS, False),
            (self._order.data_ptr() + 4 * j, 1, 1, 1, False),
            *self._lower.words(j),
        ]
        blocks, records = 0, []
        for array in arrays:
            blocks += (array[3] + 31) // 32
            records.append((*array, blocks))
        params = sources.SwapParams(self._moves, tuple(records))
        source = sources.swap(self._is_complex)
        return [self._prepare(source, params, blocks, 0, sources.WIDE_THREADS)]

    @_replayed
    def factor_diagonal(self, j: int) -> list[Launch]:
        params = sources.DiagonalParams(
            self._at(j, j), self._too_large, self._pitch, MULTIPLIER_LIMIT
        )
        return [self._prepare(sources.diagonal(self._is_complex), params, 1, 2048)]

    @_replayed
    def finish_border(self, j: int) -> list[Launch]:
        right, method = j + self.panel, _BORDER_METHODS[self._method]
        tiles = (self._size - right) // self._lines
        if not tiles:
            return []
        params = sources.BorderParams(
            self._at(j, j),
            self._columns_address,
            self._too_large,
            self._pitch,
            self._column_pitch,
            tiles,
            method,
            MULTIPLIER_LIMIT,
            self._lower.target(right, j * self._parts),
            self._upper.target(right, j * self._parts),
        )
        sides = 1 if method == _BORDER_METHODS[Method.CHOLESKY] else 2
        shared_bytes = line_tile_bytes(self._is_complex, self._lines)
        return [self._prepare(self._border, params, sides * tiles, shared_bytes)]

    def look_ahead_columns(self, rows: int) -> int:
        if not self._overlaps:
            return 0
        seconds = PANEL_FLOATS * costs.panel_column_seconds(self._info, rows)
        free = max(0.0, 1 - _LARGEST_TEAM / self._info.sm_count)
        operations = free * seconds * costs.update_rate(self._info, self._precision)
        return round_up(1 + int(operations / (2 * rows * self.block * self._parts**2)), 128)

    def too_large(self) -> torch.Tensor:
        return self._memory[-1:]

    def factors(self, inspection: Inspection) -> GpuFactors:
        return GpuFactors(self._device, self.work, self._order.clone(), inspection)
