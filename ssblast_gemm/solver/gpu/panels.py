"""The launches that search a panel for its pivots: in a shortlist of its rows, or in all."""

import functools
import math
from ctypes import Structure

import torch

from ssblast_gemm.detect import describe_gpu
from ssblast_gemm.runtime import Launch, load_kernel
from ssblast_gemm.runtime.integers import ceil_div
from ssblast_gemm.solver.factor.blocked import MULTIPLIER_LIMIT, PANEL_WORDS, panel_columns
from ssblast_gemm.solver.gpu import params, sources
from ssblast_gemm.solver.gpu.packed import Words


@functools.cache
def _fits_cluster(device: int, panel: sources.Kernel) -> bool:
    kernel = load_kernel(panel.source, device)
    return kernel.max_active_clusters(panel.threads, panel.shared_bytes, sources.LARGEST_TEAM) > 0


class PanelSearch:
    """Builds the launches for panels of up to ``tallest`` rows.

    They leave the diagonal block in the work array, L in a column-major copy, and a list of moves.
    """

    def __init__(self, device: int, work: torch.dtype, tallest: int, has_clusters: bool) -> None:
        self._device, self._info, self._dtype = device, describe_gpu(device), work
        self._has_clusters = has_clusters
        self._largest_team = min(sources.LARGEST_TEAM, 2 ** int(math.log2(self._info.sm_count)))
        rows_of_thread = sources.panel_heights(work)[-1]
        self._most_in_registers = self._largest_team * sources.THREADS * rows_of_thread
        self._tallest = tallest
        blocks, self._largest_height = self.team(tallest)
        self.column_pitch = max(blocks * self._largest_height * sources.THREADS, tallest)
        #: The words that the launches need, zeroed, and the address that is given for them.
        self.scratch_words = sources.SHORTLIST_WORDS + sources.MAILBOX_WORDS
        self.scratch_words += PANEL_WORDS * (self.column_pitch + 2)
        self.scratch = 0

    @property
    def _mailbox(self) -> int:
        return self.scratch + 4 * sources.SHORTLIST_WORDS

    @property
    def moves(self) -> int:
        return self._mailbox + 4 * sources.MAILBOX_WORDS

    @property
    def columns(self) -> int:
        return self.moves + 8 * PANEL_WORDS

    def row_array(self) -> Words:
        """Describes the copy of L, which a swap must move too."""
        return self.columns, 1, self.column_pitch, PANEL_WORDS, False

    def kernels(self, lines: set[int]) -> tuple[list[sources.Kernel], list[sources.Kernel]]:
        """Lists the kernels for these panels, and those for taller ones if these are tall."""
        dtype, largest = self._dtype, self._largest_height
        full = {h: self._full_kernel(h, self._has_clusters) for h in sources.panel_heights(dtype)}
        listed = (
            sources.kernel("factor_shortlist", dtype),
            *(sources.shortlist_check(dtype, each) for each in lines),
        )
        tall = (
            [sources.kernel("factor_tall_panel", dtype)]
            if self._tallest > self._most_in_registers
            else []
        )
        own = [full[height] for height in full if height <= largest]
        taller = [full[height] for height in full if height > largest > 2]
        return [*own, *tall, *listed, sources.kernel("transpose_panel")], taller

    def team(self, rows: int) -> tuple[int, int]:
        """Returns the blocks that search all of so many rows, and the rows of each thread.

        For more rows than any team holds, it returns the largest.
        """
        for height in sources.panel_heights(self._dtype):
            if (blocks := ceil_div(rows, height * sources.THREADS)) <= self._largest_team:
                return max(2, 2 ** math.ceil(math.log2(blocks))), height
        return self._largest_team, height

    def arguments(
        self, corner: int, work_pitch: int, rows: int, alarm: int, shortlists: bool
    ) -> Structure:
        arrays = corner, self.columns, self.moves, self._mailbox, self.scratch * shortlists, alarm
        return params.PanelParams(*arrays, work_pitch, self.column_pitch, rows, MULTIPLIER_LIMIT)

    def start(self, arguments: Structure) -> list[Launch]:
        """Returns the launches that end with the search, which leaves most SMs free."""
        device, rows, early = self._device, arguments.rows, self._has_clusters
        if not arguments.shortlist:
            copy = sources.kernel("transpose_panel").prepare(
                device, arguments, rows // 32, overlap=early
            )
            return [copy, self._full_search(arguments)]
        # A row's class does not depend on the grid if that steps by whole rounds of classes.
        step = ceil_div(2 * panel_columns(self._dtype), sources.NOMINATED_ROWS)
        blocks = min(
            ceil_div(rows, sources.NOMINATED_ROWS), max(self._info.sm_count // step, 1) * step
        )
        return [
            sources.kernel("factor_shortlist", self._dtype).prepare(
                device, arguments, blocks, overlap=early
            )
        ]

    def finish(self, arguments: Structure, lines: int) -> list[Launch]:
        """Returns the launches that check a shortlist's pivots, and search all rows if need be."""
        if not arguments.shortlist:
            return []
        kernel, blocks = sources.shortlist_check(self._dtype, lines), arguments.rows // lines
        check = kernel.prepare(self._device, arguments, blocks, overlap=self._has_clusters)
        return [check, self._full_search(arguments)]

    def _full_search(self, arguments: Structure) -> Launch:
        if arguments.rows > self._most_in_registers:
            return self._tall_search(arguments)
        blocks, height = self.team(arguments.rows)
        team = {"cluster": blocks, "overlap": True} if self._in_cluster else {"cooperative": True}
        kernel = self._full_kernel(height, self._in_cluster)
        return kernel.prepare(self._device, arguments, blocks, **team)

    def _tall_search(self, arguments: Structure) -> Launch:
        blocks = min(self._info.sm_count, sources.THREADS)
        if arguments.rows > blocks * sources.THREADS * sources.TALL_ROWS:
            raise ValueError(f"{self._info.name} cannot search {arguments.rows} rows for a pivot")
        kernel = sources.kernel("factor_tall_panel", self._dtype)
        return kernel.prepare(self._device, arguments, blocks, cooperative=True)

    @functools.cached_property
    def _in_cluster(self) -> bool:
        largest = self._full_kernel(self._largest_height, True)
        return self._has_clusters and _fits_cluster(self._device, largest)

    def _full_kernel(self, height: int, in_cluster: bool) -> sources.Kernel:
        kernel = sources.panel(self._dtype, height, in_cluster)
        # Asking for all of an SM's shared memory gives each block an SM of its own.
        return kernel._replace(shared_bytes=self._info.shared_memory) if in_cluster else kernel
