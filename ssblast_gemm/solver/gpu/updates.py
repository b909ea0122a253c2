"""The blocked factorization's updates on the GPU: by gemm's kernels, by tiles or by cuBLAS."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from ctypes import Structure
from typing import NamedTuple

import torch

from ssblast_gemm.detect import describe_gpu
from ssblast_gemm.gemm.updates import (
    Output,
    PreparedWindow,
    UpdateKernels,
    WindowedGemm,
    runs_on_tensor_cores,
)
from ssblast_gemm.runtime import Launch
from ssblast_gemm.runtime.integers import round_up
from ssblast_gemm.runtime.products import add_product
from ssblast_gemm.solver.factor.blocked import Job, Looks
from ssblast_gemm.solver.factor.rounding import outer_scales
from ssblast_gemm.solver.factor.unpacked import UnpackedLower
from ssblast_gemm.solver.gpu import tiles
from ssblast_gemm.solver.gpu.packed import K_STEP, PackedRing, Words, ring_bytes
from ssblast_gemm.solver.gpu.params import Packed, addresses
from ssblast_gemm.solver.planning import costs
from ssblast_gemm.solver.planning.precisions import Precision, Storage
from ssblast_gemm.solver.planning.shares import Block, Share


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


def kind_of_updates(work: torch.Tensor, job: Job) -> type[LibraryUpdates | PackedUpdates]:
    if job.precision.storage:
        return PackedUpdates
    # A job with no looks is made to be captured, and cuBLAS's calls then cost the host nothing.
    is_moderate = len(work) <= costs.LARGEST_IN_TILES and job.looks is not Looks.NEVER
    is_real = work.is_cuda and work.dtype == torch.float64
    has_tiles = is_real and costs.has_float64_tiles(describe_gpu(work.get_device()))
    return TileUpdates if is_moderate and has_tiles and not job.share else LibraryUpdates


class Window(NamedTuple):
    """The part of the work array that an update changes, and the columns of L that it uses."""

    rows: range
    columns: range
    inner: range


def gpu_block(size: int, work: torch.dtype, precision: Precision) -> int:
    """Returns the columns of a block."""
    reals = 1 + work.is_complex
    return costs.block_reals(size * reals, precision) // reals


class Updates:
    """What the border and the swap need to know of the updates' operands."""

    storage: Storage | None = None
    #: The memory for the packed operands: the words wanted, and the address that is given.
    scratch_words = scratch = 0
    can_overlap = False
    #: Equal for two objects whose launches are the same, at the same addresses.
    identity: Hashable

    def __init__(self, device: int, work: torch.Tensor, job: Job, share: Share) -> None:
        info = describe_gpu(device)
        self._work, self._reals, self._share = work, 1 + work.is_complex(), share
        self._is_hermitian = job.method.is_hermitian
        self.shared_memory, self.has_clusters = info.shared_memory, costs.has_clusters(info)

    def row_arrays(self, row: int) -> list[Words]:
        """Lists the arrays of L that a swap must move too, from ``row`` down."""
        raise NotImplementedError

    def targets(self, j: int) -> tuple[Structure, Structure]:
        """Returns where the border kernel packs the L and the U of the panel at ``j``."""
        return Packed(), Packed()

    def parcel(self, block: Block, scratch: torch.Tensor) -> list[torch.Tensor]:
        """Lists the arrays that hold a block's part of the operands."""
        raise NotImplementedError


class LibraryUpdates(Updates):
    """Updates that cuBLAS makes from the work array itself: float64, or float32 on a share."""

    def __init__(self, device: int, work: torch.Tensor, job: Job, share: Share) -> None:
        super().__init__(device, work, job, share)
        self._pitch, self._offset = work.stride(0), work.storage_offset()
        self._lower = UnpackedLower(work, share)
        self.identity = device, *addresses(self._lower.received)

    def row_arrays(self, row: int) -> list[Words]:
        if (received := self._lower.received) is None:
            return []
        width = received[0].nbytes // 4
        return [(received[row].data_ptr(), width, 1, width, False)]

    def parcel(self, block: Block, scratch: torch.Tensor) -> list[torch.Tensor]:
        return self._lower.parcel(block)

    def subtract(self, window: Window) -> None:
        rows, columns, inner = window
        target, lower = self._at(rows, columns), self._lower.at(rows, inner)
        if self._is_hermitian and not self._share.is_whole:
            upper = (lower[: len(columns)] * self._lower.pivots(inner).real).mH
        else:
            upper = self._at(inner, columns)
        add_product(target, lower, upper, -1)

    def _at(self, rows: range, columns: range) -> torch.Tensor:
        """Returns a view of the work array, in less time than slicing takes."""
        offset = self._offset + rows.start * self._pitch + columns.start
        return self._work.as_strided((len(rows), len(columns)), (self._pitch, 1), offset)


class TileUpdates(LibraryUpdates):
    """Float64 updates that can be replayed, for orders at which the host would hold up cuBLAS."""

    def prepare(self, window: Window, sm_limit: int, overlap: bool) -> tuple[None, Launch]:
        """Returns the launch, with no name, as it is not one of gemm's kernels."""
        rows, columns, inner = window
        views = self._at(rows, columns), self._at(rows, inner), self._at(inner, columns)
        return None, tiles.prepare_update(self._work.get_device(), *views)


class PackedUpdates(Updates):
    """Updates by gemm's kernels, from the rows of L and columns of U that the border has packed.

    Cholesky's owner of a block packs both from L, so there U has all columns, and not the share's.
    """

    storage: Storage

    def __init__(self, device: int, work: torch.Tensor, job: Job, share: Share) -> None:
        super().__init__(device, work, job, share)
        self.storage, self.gemm = storage_for(device, job.precision, work.is_complex())
        self.shared_memory = self.gemm.shared_memory
        self.can_overlap = self.has_clusters = self.gemm.can_overlap
        self._scales, self._depth = outer_scales(job), 2 * share.block * self._reals
        self.identity = self.gemm.identity, self._scales
        self._heights = share.size, work.shape[0 if self._is_hermitian else 1] * self._reals
        self._bytes = [ring_bytes(self.storage, rows, self._depth) for rows in self._heights]
        #: Real Cholesky multiplies L √D by its own transpose.
        self._is_one_array = self._is_hermitian and not work.is_complex()
        self.scratch_words = sum(self._bytes[: 1 if self._is_one_array else 2]) // 4
        self._windowed: dict[tuple[int, int], WindowedGemm] = {}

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
        share = self._share
        lower, upper = self._rings
        below = j + share.panel
        along_k = share.packed_at(j) * self._reals, share.panel * self._reals
        beside = below if self._is_hermitian else share.local(below)
        return lower.target(below, *along_k), upper.target(beside, *along_k)

    def _in_ring(self, inner: range) -> range:
        first_k = self._share.packed_at(inner.start) * self._reals
        return range(first_k, first_k + round_up(len(inner) * self._reals, K_STEP))

    def parcel(self, block: Block, scratch: torch.Tensor) -> list[torch.Tensor]:
        lower, upper = self._rings
        k = self._in_ring(block.columns)
        parcel = lower.parcel(scratch, block.columns.start, k)
        if self._is_hermitian and not self._is_one_array:
            parcel += upper.parcel(scratch, block.columns.stop * self._reals, k)
        return parcel

    def prepare(self, window: Window, sm_limit: int, overlap: bool) -> PreparedWindow:
        rows, columns, inner = window
        in_ring, skipped = self._in_ring(inner), rows.start - columns.start
        reals = range(columns.start * self._reals, columns.stop * self._reals)
        gemm = self._gemm_at(in_ring.start, skipped if self._is_hermitian else 0)
        return gemm.prepare(rows, reals, in_ring, sm_limit, overlap)

    def _gemm_at(self, first_k: int, skipped: int) -> WindowedGemm:
        """Returns the product in which the work array's column 0 is U's column ``skipped``."""
        work, reals = self._work, self._reals
        # Only digits on float64 have other scales for each block of the ring.
        k, out = (first_k, "f64") if work.dtype.to_real() == torch.float64 else (0, "f32")
        if (k, skipped) not in self._windowed:
            c = Output(work.data_ptr(), work.stride(0) * reals, 1, out)
            operands = self._rings[0].operand(k), self._rings[1].operand(k, skipped * reals)
            alpha = -1 / (self._scales[0] * self._scales[1])
            shape = work.shape[0], work.shape[1] * reals, self._depth
            self._windowed[k, skipped] = self.gemm.on_windows(shape, *operands, c, alpha)
        return self._windowed[k, skipped]
