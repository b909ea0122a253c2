"""The blocked factorization's updates on the GPU: by gemm's kernels, or by cuBLAS in float64."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from ctypes import Structure
from typing import NamedTuple

import torch

from ssblast_gemm.detect import describe_gpu
from ssblast_gemm.gemm.updates import Output, UpdateKernels, WindowedGemm, runs_on_tensor_cores
from ssblast_gemm.runtime.integers import round_up
from ssblast_gemm.solver.factorization.lu import Job, panel_columns
from ssblast_gemm.solver.factorization.rounding import outer_scales
from ssblast_gemm.solver.gpu.packed import PackedRing, Words, ring_bytes
from ssblast_gemm.solver.gpu.params import Packed
from ssblast_gemm.solver.planning import costs
from ssblast_gemm.solver.planning.precisions import Precision, Storage

#: A window's K is a multiple of this. The digit packer fills the rest with zeros.
_K_STEP = 128


def runs_as_stored(device: int, precision: Precision) -> bool:
    """Tells whether the GPU's kernels take the precision without widening it."""
    storage = precision.storage
    return not (storage and precision.widened) or runs_on_tensor_cores(device, storage.dtype)


def storage_for(
    device: int, precision: Precision, is_complex: bool
) -> tuple[Storage, UpdateKernels]:
    """Chooses the operands' storage. Microscales need panels that are 128 rows apart."""
    storage = precision.storage
    if precision.widened and (is_complex or not runs_as_stored(device, precision)):
        storage = precision.widened
    assert storage is not None
    scales_along_k = storage.scale_block > 0 and not storage.has_microscales
    out = "f64" if precision.is_wide else "f32"
    return storage, UpdateKernels(device, storage.dtype, out, scales_along_k)


class Window(NamedTuple):
    """The part of the work array that an update changes, and the columns of L that it uses."""

    rows: range
    columns: range
    inner: range


class LibraryUpdates:
    """Updates in float64, which cuBLAS makes from the work array itself."""

    storage: Storage | None = None
    #: The memory for the packed operands: the words wanted, and the address that is given.
    scratch_words = scratch = 0
    can_overlap = False

    def __init__(self, device: int, work: torch.Tensor, job: Job) -> None:
        info = describe_gpu(device)
        self._work, self._reals = work, 1 + work.is_complex()
        self._pitch, self._offset = work.stride(0), work.storage_offset()
        self.block = costs.block_reals(work.shape[0] * self._reals, job.precision) // self._reals
        self.shared_memory, self.has_clusters = info.shared_memory, costs.has_clusters(info)
        #: Equal for two objects whose launches are the same, at the same addresses.
        self.identity: Hashable = device

    def row_arrays(self, row: int) -> list[Words]:
        """Lists the packed arrays that a swap must move too, from ``row`` down."""
        return []

    def targets(self, j: int) -> tuple[Structure, Structure]:
        """Returns where the border kernel packs the L and the U of the panel at ``j``."""
        return Packed(), Packed()

    def subtract(self, window: Window) -> None:
        rows, columns, inner = window
        self._at(rows, columns).addmm_(self._at(rows, inner), self._at(inner, columns), alpha=-1)

    def _at(self, rows: range, columns: range) -> torch.Tensor:
        """Returns a view of the work array, in less time than slicing takes."""
        offset = self._offset + rows.start * self._pitch + columns.start
        return self._work.as_strided((len(rows), len(columns)), (self._pitch, 1), offset)


class PackedUpdates(LibraryUpdates):
    """Updates by gemm's kernels, from the rows of L and columns of U that the border has packed."""

    storage: Storage

    def __init__(self, device: int, work: torch.Tensor, job: Job) -> None:
        super().__init__(device, work, job)
        self.storage, self.gemm = storage_for(device, job.precision, work.is_complex())
        self.shared_memory = self.gemm.shared_memory
        self.can_overlap = self.has_clusters = self.gemm.can_overlap
        self._scales, self._depth = outer_scales(job), 2 * self.block * self._reals
        self.identity = self.gemm.identity, self._scales
        self._heights = work.shape[0], work.shape[0] * self._reals
        self._bytes = [ring_bytes(self.storage, rows, self._depth) for rows in self._heights]
        #: Real Cholesky multiplies L √D by its own transpose.
        self._is_one_array = job.method.is_cholesky and not work.is_complex()
        self.scratch_words = sum(self._bytes[: 1 if self._is_one_array else 2]) // 4
        self._windowed: dict[int, WindowedGemm] = {}

    @functools.cached_property
    def _rings(self) -> list[PackedRing]:
        """L's and U's, which are needed only while launches are built."""
        starts = self.scratch, self.scratch + (0 if self._is_one_array else self._bytes[0])
        places = zip(starts, self._heights, self._scales, strict=True)
        return [
            PackedRing(start, self.storage, rows, self._depth, scale)
            for start, rows, scale in places
        ]

    def row_arrays(self, row: int) -> list[Words]:
        return self._rings[0].words(row)

    def targets(self, j: int) -> tuple[Structure, Structure]:
        panel = panel_columns(self._work.dtype)
        place = j + panel, j * self._reals, panel * self._reals
        return self._rings[0].target(*place), self._rings[1].target(*place)

    def prepare(
        self, window: Window, sm_limit: int, overlap: bool
    ) -> tuple[str, Callable[[int], None]]:
        """Returns the name of the update's kernel, and its launch."""
        rows, columns, inner = window
        first_k = inner.start * self._reals % self._depth
        in_ring = range(first_k, first_k + round_up(len(inner) * self._reals, _K_STEP))
        reals = range(columns.start * self._reals, columns.stop * self._reals)
        return self._gemm_at(first_k).prepare(rows, reals, in_ring, sm_limit, overlap)

    def _gemm_at(self, first_k: int) -> WindowedGemm:
        k = first_k if self.storage.is_digits else 0
        if k not in self._windowed:
            out = "f64" if self.storage.is_digits else "f32"
            c = Output(self._work.data_ptr(), self._work.stride(0) * self._reals, 1, out)
            operands = self._rings[0].operand(k), self._rings[1].operand(k)
            alpha = -1 / (self._scales[0] * self._scales[1])
            shape = (*self._heights, self._depth)
            self._windowed[k] = self.gemm.on_windows(shape, *operands, c, alpha)
        return self._windowed[k]
