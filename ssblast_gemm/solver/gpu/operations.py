"""The blocked factorization's operations on the GPU.

They work on raw addresses and read nothing back, so the host stays ahead of the device. The next
solve of a padded size borrows the same memory, so its launches are kept, and replayed a block at a
time.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable
from ctypes import Structure
from typing import Any

import torch

from ssblast_gemm.detect import describe_gpu
from ssblast_gemm.runtime import (
    KernelSource,
    Launch,
    LaunchCache,
    Replay,
    current_stream,
    load_kernels,
    workspace,
)
from ssblast_gemm.runtime.integers import ceil_div, round_up
from ssblast_gemm.solver.factor.blocked import (
    MULTIPLIER_LIMIT,
    PANEL_WORDS,
    Inspection,
    Job,
    panel_columns,
)
from ssblast_gemm.solver.gpu import params, sources
from ssblast_gemm.solver.gpu.factors import GpuFactors
from ssblast_gemm.solver.gpu.packed import Words
from ssblast_gemm.solver.gpu.panels import PanelSearch
from ssblast_gemm.solver.gpu.updates import (
    LibraryUpdates,
    PackedUpdates,
    TileUpdates,
    Window,
    gpu_block,
    kind_of_updates,
    storage_for,
)
from ssblast_gemm.solver.planning import costs
from ssblast_gemm.solver.planning.precisions import Precision, Storage
from ssblast_gemm.solver.planning.shares import Block, whole_share

#: Updates by wgmma or tcgen05 leave this many SMs to the kernel of a broadcast, which would
#: otherwise wait for them. The SMs may lie anywhere, so they need not hold a cluster of NCCL's.
TRANSFER_SMS = 8
#: A shorter panel leaves SMs idle in large tiles.
_MOST_ROWS_IN_SMALL_TILES = 4608
#: Beside a panel of over so many rows, this much more of an update has been measured to fit.
_MOST_ROWS_AS_MODELLED, _MORE_LOOK_AHEAD = 8192, 1.4
#: A block's launches become a graph once they have been repeated so often.
_PLAIN_RUNS = 6
_kept_launches: LaunchCache[Hashable, dict[Hashable, Any]] = LaunchCache(32)


def _kept(build: Callable[[GpuOperations, int], list[Launch]]) -> Callable[[Any, int], None]:
    """Turns a method that builds a panel's launches into one that queues them."""

    @functools.wraps(build)
    def queue(self: GpuOperations, j: int) -> None:
        key = build.__name__, j, self.shortlists
        launches = self._launches.get(key)
        if launches is None:
            launches = self._launches[key] = build(self, j)
        self._queue(*launches)

    return queue


class GpuOperations:
    """Implements ``blocked.Operations``. The GEMM kernels that run become keys of ``kernels``."""

    def __init__(self, device: int, work: torch.Tensor, job: Job, kernels: dict[str, None]) -> None:
        self.work, self._device, self._kernels = work, device, kernels
        self._info, self._stream = describe_gpu(device), current_stream(device)
        self._job, self._method, self._dtype = job, job.method, work.dtype
        self._size, self._words = work.shape[0], work.itemsize // 4
        self._address, self._pitch = work.data_ptr(), work.stride(0) * self._words
        self.panel, self.precision = panel_columns(work.dtype), job.precision
        self.share = job.share or whole_share(
            self._size, self.panel, gpu_block(self._size, work.dtype, job.precision)
        )
        kind = kind_of_updates(work, job)
        self._updates: LibraryUpdates | PackedUpdates = kind(device, work, job, self.share)
        self.shortlists = job.method.searches
        self._widens = costs.widens_solves(self._info, job.precision, job.method.searches)
        #: What has been queued, and whether that is all, as cuBLAS's launches are out of sight.
        self.steps: list[Any] = []
        self.records_all = kind is not LibraryUpdates
        #: The names of the GEMM kernels since ``repeat`` was last called.
        self._names: dict[str, None] = {}
        self._allocate()
        self._recall_launches(job.standby)

    def _queue(self, *steps: Launch | Replay) -> None:
        for step in steps:
            step(self._stream)
        self.steps += steps

    def _recall_launches(self, standby: tuple[Precision, ...]) -> None:
        self._updates.scratch = self._memory.data_ptr()
        addresses = self._address, self._pitch, self._updates.scratch, self._alarm
        shape = self.share, self._dtype, self.precision, self._method
        key = self._updates.identity, addresses, shape
        self._launches = _kept_launches.get(key) or _kept_launches.keep(key, {})
        if not self._launches:
            self._load_kernels(standby)

    def use_precision(self, precision: Precision) -> None:
        job = self._job._replace(precision=precision)
        self._updates = PackedUpdates(self._device, self.work, job, self.share)
        self.precision = precision
        self._recall_launches(())

    def _allocate(self) -> None:
        """Allocates all scratch as one block, as torch reuses large blocks more steadily."""
        searches = self._search.scratch_words if self._method.searches else 0
        corners = 0 if self.share.is_whole else self.share.block * PANEL_WORDS
        # Where each array starts, in words. The last is the alarm.
        sizes = self._updates.scratch_words, corners, self._size, searches
        self._corners_start, order, search, alarm = itertools.accumulate(sizes)
        lend = torch.empty if self._job.share else functools.partial(workspace.borrow, "scratch")
        self._memory = lend((1, alarm + 1), dtype=torch.int32, device=self.work.device)[0]
        self.order, count = self._memory[order:search], alarm + 1 - order
        arguments = params.ScratchParams(self.order.data_ptr(), self._size, count)
        blocks = ceil_div(count, sources.THREADS)
        self._queue(sources.kernel("prepare_scratch").follow(self._device, arguments, blocks))
        self._alarm = self._memory.data_ptr() + 4 * alarm
        if searches:
            self._search.scratch = self._memory.data_ptr() + 4 * search

    @functools.cached_property
    def _search(self) -> PanelSearch:
        return PanelSearch(self._device, self._dtype, self._size, self._updates.has_clusters)

    def _load_kernels(self, standby: tuple[Precision, ...]) -> None:
        """Gets all kernels ready at once, and then those that the next matrix is likely to need."""
        dtype, updates = self._dtype, self._updates
        kernels: list[sources.Kernel] = []
        later: list[sources.Kernel] = []
        if self.share.is_whole and self._job.row_sums is not None:  # it is to be refined
            field = sources.field(dtype.is_complex)
            kernels += [
                sources.kernel(f"{step}_refinement", field) for step in ("steer", "conclude")
            ]
        kernels += self._borders(updates.storage)
        if self._method.searches:
            own, later = self._search.kernels(self._all_lines())
            kernels += [*own, sources.kernel("swap_rows", dtype)]
        else:
            kernels.append(sources.kernel("factor_diagonal", dtype))
        kernels += [sources.kernel("gather_evidence", dtype), sources.kernel("pad_work", dtype)]
        if self.share.is_whole:
            kernels += [sources.invert(dtype), sources.substitute(dtype, 2, False, self._widens)]
            later.append(sources.substitute(dtype, 1, False, self._widens))
        products: list[KernelSource] = []
        if isinstance(updates, PackedUpdates):
            products += reversed(updates.gemm.sources())  # the smallest tiles serve any order
            for precision in () if updates.gemm.is_slow_to_ready else standby:
                storage, gemm = storage_for(self._device, precision, dtype.is_complex)
                products += gemm.sources()
                later += self._borders(storage)
        first, last = ([kernel.source for kernel in each] for each in (kernels, later))
        load_kernels([*first, *products, *last], self._device)

    def _lines(self, j: int) -> int:
        """Returns the lines in a tile of the panel at ``j``."""
        most = max(sources.tile_lines(self._dtype, self._updates.storage))
        fits = sources.line_tile_bytes(self._dtype, most) <= self._updates.shared_memory
        return most if fits and self._size - j > _MOST_ROWS_IN_SMALL_TILES else 32

    def _all_lines(self) -> set[int]:
        return {self._lines(0), self._lines(self._size)}

    def _borders(self, storage: Storage | None) -> list[sources.Kernel]:
        return [sources.border(self._dtype, storage, lines) for lines in self._all_lines()]

    def _at(self, row: int, column: int) -> int:
        return self._address + 4 * (row * self._pitch + column * self._words)

    def _corner(self, j: int) -> int:
        return self._at(j, self.share.local(j))

    def _busy_sms(self, rows: int) -> int:
        """Counts the SMs that a panel keeps from the update beside it."""
        searches_all = self._method.searches and not self.shortlists
        return self._search.team(rows)[0] if searches_all else 2

    def repeat(self, key: Hashable, steps: Callable[[], None]) -> None:
        key = key, self.shortlists
        if kept := self._launches.get(key):
            self._queue(kept[0])
            return self._kernels.update(kept[1])
        first, self._names = len(self.steps), {}
        steps()
        if self.records_all:
            self.steps[first:] = [Replay(self.steps[first:], _PLAIN_RUNS)]
            self._launches[key] = self.steps[first], self._names.copy()

    def update(self, rows: range, columns: range, inner: range, beside_panel: bool = False) -> None:
        if not (rows and columns and inner):
            return
        if not isinstance(self._updates, PackedUpdates | TileUpdates):
            return self._updates.subtract(Window(rows, columns, inner))
        key = rows, columns, inner, beside_panel, self.shortlists
        product = self._launches.get(key)
        if product is None:
            overlap = beside_panel and self._updates.can_overlap
            spared = 0 if self.share.is_whole else TRANSFER_SMS
            spared = self._busy_sms(len(rows)) if overlap else spared
            sm_limit = max(2, self._info.sm_count - spared) if spared else 0
            product = self._updates.prepare(Window(rows, columns, inner), sm_limit, overlap)
            self._launches[key] = product
        name, launch = product
        self._queue(launch)
        if name:
            self._kernels[name] = self._names[name] = None

    def _panel_arguments(self, j: int) -> Structure:
        place = self._corner(j), self._pitch, self._size - j
        return self._search.arguments(*place, self._alarm, self.shortlists)

    @_kept
    def factor_panel(self, j: int) -> list[Launch]:
        return self._search.start(self._panel_arguments(j))

    @_kept
    def swap_rows(self, j: int) -> list[Launch]:
        left, right = self.share.local(j), self.share.local(j) + self.panel
        arrays: list[Words] = [
            self._search.row_array(),
            (self.order.data_ptr() + 4 * j, 1, 1, 1, False),
            *self._updates.row_arrays(j),
            (self._at(j, 0), self._pitch, 1, left * self._words, False),
            (self._at(j, right), self._pitch, 1, (self.share.width - right) * self._words, False),
        ]
        blocks, records = 0, []
        for array in arrays:
            _, _, stride, width, _ = array
            adjacent = sources.ADJACENT_WORDS * (
                sources.VECTOR_WORDS if width >= sources.LONG_ROW else 1
            )
            blocks += ceil_div(width, adjacent if stride == 1 else sources.STRIDED_WORDS)
            records.append((*array, blocks))
        arguments = params.SwapParams(self._search.moves, tuple(records))
        swap = self._chained(sources.kernel("swap_rows", self._dtype), arguments, blocks)
        return [*self._search.finish(self._panel_arguments(j), self._lines(j)), swap]

    def _chained(self, kernel: sources.Kernel, arguments: Structure, blocks: int) -> Launch:
        """Prepares a kernel that begins with ``follow_previous_kernel``."""
        return kernel.prepare(self._device, arguments, blocks, overlap=self._updates.has_clusters)

    @_kept
    def factor_diagonal(self, j: int) -> list[Launch]:
        arguments = params.DiagonalParams(
            self._corner(j), self._alarm, self._pitch, MULTIPLIER_LIMIT
        )
        return [self._chained(sources.kernel("factor_diagonal", self._dtype), arguments, 1)]

    @_kept
    def finish_border(self, j: int) -> list[Launch]:
        share, below = self.share, j + self.panel
        if below == self._size:
            return []
        block = share.block_at(j)
        right = share.local(below)
        is_hermitian = self._method.is_hermitian
        corner, corner_pitch = self._corner(j), self._pitch
        if not block.here:
            corner = self._corners(block)[(j - block.columns.start) // self.panel].data_ptr()
            corner_pitch = PANEL_WORDS
        lines = self._lines(j)
        upper_tiles = 0 if is_hermitian else (share.width - right) // lines
        lower_tiles = (self._size - below) // lines if block.here else 0
        search = self._search if self._method.searches else None
        arguments = params.BorderParams(
            corner,
            self._at(j, right) if share.is_whole or not is_hermitian else 0,
            search.columns if search else 0,
            self._alarm,
            corner_pitch,
            self._pitch,
            search.column_pitch if search else 0,
            upper_tiles,
            self._method.border,
            MULTIPLIER_LIMIT,
            *self._updates.targets(j),
        )
        kernel = sources.border(self._dtype, self._updates.storage, lines)
        return [self._chained(kernel, arguments, upper_tiles + lower_tiles)]

    def _corners(self, block: Block) -> torch.Tensor:
        """Returns the diagonal blocks of a block's panels, which for another rank's are copies."""
        panel, count = self.panel, len(block.columns) // self.panel
        if block.here:
            square = self.work[block.columns.start :, block.here.start :]
            pitch = square.stride(0)
            return square.as_strided((count, panel, panel), (panel * (pitch + 1), pitch, 1))
        words = self._memory[self._corners_start :][: count * panel * PANEL_WORDS]
        return words.view(self._dtype).view(count, panel, panel)

    def parcel(self, block: Block) -> list[torch.Tensor]:
        corners = [] if self._method.is_hermitian else [self._corners(block)]
        return [*corners, *self._updates.parcel(block, self._memory)]

    def look_ahead_columns(self, rows: int) -> int:
        if not self._updates.can_overlap:
            return 0
        seconds = costs.panel_seconds(self._info, rows, self.precision.is_wide, self.shortlists)
        free = max(0.0, 1 - self._busy_sms(rows) / self._info.sm_count)
        seconds *= _MORE_LOOK_AHEAD if rows > _MOST_ROWS_AS_MODELLED else 1
        operations = free * seconds * costs.update_rate(self._info, self.precision)
        per_column = (8 if self._dtype.is_complex else 2) * rows * self.share.block
        return round_up(1 + int(operations / per_column), 128)

    def evidence(self, end: int, row_sums: torch.Tensor | None) -> torch.Tensor:
        found = self.work.new_empty(1 + end)
        last_row = 0 if row_sums is None else len(row_sums) - 1
        arrays = *params.addresses(self.work, self.order, row_sums), self._alarm, found.data_ptr()
        arguments = params.EvidenceParams(*arrays, self._pitch, end, last_row)
        blocks = 1 + end // sources.THREADS
        self._queue(
            sources.kernel("gather_evidence", self._dtype).follow(self._device, arguments, blocks)
        )
        return found

    def factors(self, inspection: Inspection) -> GpuFactors:
        used = slice(self._job.end)
        arrays = self.work[used, used], self.order[used]
        factors = GpuFactors(self._device, *arrays, inspection, self._widens)
        self.steps.append(factors.inversion)
        return factors
