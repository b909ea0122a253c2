"""A where the solve reads it: on its device, left on the host, or in shares on several ranks."""

from __future__ import annotations

from typing import TypeVar

import torch

from ssblast_gemm.detect import DeviceInfo
from ssblast_gemm.runtime import workspace
from ssblast_gemm.runtime.arrays import wide_dtype
from ssblast_gemm.runtime.memory import MemoryGuard, free_bytes
from ssblast_gemm.runtime.progress import ProgressBars
from ssblast_gemm.runtime.ranks import Ranks
from ssblast_gemm.solver.matrix.host_rows import HostRows
from ssblast_gemm.solver.matrix.passes import Passes
from ssblast_gemm.solver.matrix.placement import (
    CPU,
    Route,
    factors_fit,
    is_plain,
    leaves_no_room,
    wide_copy,
)
from ssblast_gemm.solver.matrix.streamed import StripPasses
from ssblast_gemm.solver.planning.costs import BASIS_BYTES, STRIP_BYTES, Problem, scratch_bytes
from ssblast_gemm.solver.planning.precisions import FP32, Precision
from ssblast_gemm.solver.status import Breakdown, Code

_Value = TypeVar("_Value")
#: From this order, a column-major A is used as the transpose of a row-major one instead of copied.
_SMALLEST_TRANSPOSED = 2048


class Matrix:
    """A, or this rank's rows of it, with the passes that read it."""

    def __init__(
        self,
        given: torch.Tensor,
        route: Route,
        problem: Problem,
        precision: Precision | None,
        passes: Passes,
        info: DeviceInfo,
    ) -> None:
        """Puts A on the route's device, unless it is on the host and too large for that."""
        assert route.device is not None
        self.device, self.spread = device, spread = route.device, route.spread
        self.n, self.dtype, self.info = problem.n, wide_dtype(given), info
        #: The GPU whose kernels run, or None for their twins.
        self.gpu = None if info.kernel_problem else device.index or 0
        self.bars = ProgressBars(spread is None or spread.ranks.rank == 0)
        #: Whether ``entries`` is the transpose of A.
        self.is_transposed = not spread and self.n >= _SMALLEST_TRANSPOSED and given.stride(0) == 1
        entries = given.T if self.is_transposed else given
        self.host_rows = None
        is_usable = is_plain(entries, device) and entries.stride(1) == 1
        if route.stays_on_host or (
            not is_usable and leaves_no_room(entries, device, problem, precision)
        ):
            self.host_rows = HostRows(entries, device, self.dtype, self.bars)
        elif not is_usable:
            entries = wide_copy(entries, device)
        #: In float64 with contiguous rows, or as it was given if it stays on the host.
        self.entries, self.passes = entries, passes
        #: Whether the caller can change the entries. On one rank it holds for all, as a check of
        #: them takes every rank.
        self.is_callers = spread is not None or entries.data_ptr() == given.data_ptr()
        #: What the first check of the entries has found.
        self.checksum: torch.Tensor | None = None
        #: Whether work arrays are borrowed, which lasting factors' should not be.
        self.borrows = self.is_resident and not problem.is_lasting
        #: Whether every pass crosses the bus, and whether a float64 work array has room.
        self.is_streamed, self.float64_fits = False, True
        if spread or self.host_rows:
            ranks, rows = spread[:2] if spread else (Ranks(None, CPU), (range(self.n),))
            self.passes = StripPasses(passes, device, self.host_rows, ranks, rows)
            streams, fits = zip(*self.of_each_rank("memory", self._what_fits()), strict=True)
            self.is_streamed, self.float64_fits = any(streams), all(fits)

    @property
    def is_resident(self) -> bool:
        """Whether one GPU holds all of A, and runs the kernels."""
        return self.gpu is not None and not (self.spread or self.host_rows)

    def is_like(self, other: Matrix) -> bool:
        """Tells whether the two matrices' factors take the same vectors."""
        return (self.n, self.dtype, self.device) == (other.n, other.dtype, other.device)

    def of_each_rank(self, what: str, value: _Value) -> list[_Value]:
        return self.spread.ranks.gather(what, value) if self.spread else [value]

    def _what_fits(self) -> tuple[bool, bool]:
        shape, device = self.entries.shape, self.device
        if not self.host_rows:
            return False, factors_fit(shape, self.dtype, device, 0)
        copy = self.entries.numel() * self.dtype.itemsize
        all_is_kept = factors_fit(shape, self.work_dtype(FP32), device, copy)
        return not all_is_kept, factors_fit(shape, self.dtype, device, 3 * STRIP_BYTES)

    def check_unchanged(self, checksum: torch.Tensor | None = None) -> None:
        """Raises Breakdown if A differs from what the first call saw.

        ``checksum`` is A's present one, if another pass has taken it.
        """
        found = self.passes.checksum(self.entries) if checksum is None else checksum
        if self.checksum is None:
            self.checksum = found
        elif found is not self.checksum and not torch.equal(found, self.checksum):
            raise Breakdown(Code.CHANGED)

    def leave_room(self, needed: int) -> None:
        """Lets the device keep as much of an A on the host as leaves ``needed`` bytes free."""
        if self.host_rows:
            self.host_rows.leave_room(needed)

    def has_room_for_float64(self) -> bool:
        """Tells whether a float64 work array would leave as much memory free again."""
        needed = 2 * self.entries.numel() * self.dtype.itemsize
        return all(self.of_each_rank("memory", free_bytes(self.device, needed) >= needed))

    def work_dtype(self, precision: Precision) -> torch.dtype:
        if precision.is_wide:
            return self.dtype
        return torch.complex64 if self.dtype.is_complex else torch.float32

    def allocate(self, rows: int, columns: int, precision: Precision) -> torch.Tensor:
        """Returns an empty work array, if there is room for it and for the scratch."""
        dtype = self.work_dtype(precision)
        scratch = scratch_bytes(rows, dtype.is_complex)
        if self.host_rows:
            self.host_rows.release()
        purpose = f"the {'float64' if precision.is_wide else 'low-precision'} factorization"
        needed = rows * columns * dtype.itemsize + (scratch if precision.storage else 0)
        with MemoryGuard(purpose, needed, self.device):
            if self.borrows:
                work = workspace.borrow("work", (rows, columns), dtype, self.device)
            else:
                work = torch.empty((rows, columns), dtype=dtype, device=self.device)
        self.leave_room(scratch + BASIS_BYTES)
        return work


class ChangeCheck:
    """One call's check that A is still what was factored. It rides in a residual where it can."""

    def __init__(self, matrix: Matrix, is_due: bool) -> None:
        self.matrix, self.is_due = matrix, is_due

    def run(self, checksum: torch.Tensor | None = None) -> None:
        """Raises Breakdown if A has changed. ``checksum`` is A's, if another pass has taken it."""
        if self.is_due:
            self.matrix.check_unchanged(checksum)
            self.is_due = False
