"""Launches the kernels of least squares: the sweep, and the Gram matrix in a packed format."""

import functools
from collections.abc import Hashable
from ctypes import c_int, c_longlong, c_void_p

import torch

from ssblast_gemm.detect import DeviceInfo
from ssblast_gemm.gemm.updates import Output, PreparedWindow
from ssblast_gemm.runtime import LaunchCache, current_stream, struct_of
from ssblast_gemm.runtime.integers import ceil_div
from ssblast_gemm.solver.gpu import sources
from ssblast_gemm.solver.gpu.packed import K_STEP, PackedRing, ring_bytes
from ssblast_gemm.solver.gpu.params import Packed, addresses
from ssblast_gemm.solver.gpu.updates import storage_for
from ssblast_gemm.solver.planning.precisions import Precision, Storage

#: Puts columns of unit norm inside the range of every small format.
OUTER_SCALE = 2.0**11
_SWEEP_BYTES = 16 * sources.SWEPT_REALS * sources.WIDE_THREADS + 4096
#: With more vectors, the library's two products beat repeated sweeps.
_MOST_SWEPT = 4

_SweepParams = struct_of(
    "SweepParams",
    (c_void_p, "matrix scales right_side solution residual sums"),
    (c_longlong, "pitch vector_pitch"),
    (c_int, "rows n count team"),
)
_ColumnsParams = struct_of(
    "ColumnsParams",
    (c_void_p, "matrix scales"),
    (c_longlong, "row_stride column_stride"),
    (c_int, "rows n code_step scale_step"),
    (Packed, "to"),
)
_prepared: LaunchCache[Hashable, list[PreparedWindow]] = LaunchCache(32)


@functools.cache
def sweep_kernel(dtype: torch.dtype) -> sources.Kernel:
    function = sources.Function("sweep", "sweep", _SweepParams, sources.WIDE_THREADS, 1)
    return function.kernel(dtype, _SWEEP_BYTES)


@functools.cache
def packing_kernel(dtype: torch.dtype, storage: Storage) -> sources.Kernel:
    name = "".join(filter(str.isalnum, storage.packer))
    function = sources.Function("gram", "pack_columns", _ColumnsParams)
    shared_bytes = 4 * sources.PACKED_LINES * (K_STEP + 4)
    return function.kernel(dtype, shared_bytes, **{name: f"solver::{storage.packer}"})


def _team(strip: torch.Tensor) -> int:
    threads = ceil_div(strip.shape[1] * strip.itemsize, 8 * sources.SWEPT_REALS)
    return 1 << (threads - 1).bit_length()


def can_sweep(gpu: DeviceInfo, strip: torch.Tensor, count: int) -> bool:
    """Tells whether the sweep's kernel takes these rows, with that many vectors."""
    fits = _team(strip) <= sources.WIDE_THREADS and gpu.shared_memory >= _SWEEP_BYTES
    return fits and strip.stride(1) == 1 and count <= _MOST_SWEPT


def sweep(
    device: int,
    gpu: DeviceInfo,
    strip: torch.Tensor,
    scales: torch.Tensor,
    c: torch.Tensor,
    y: torch.Tensor,
    r: torch.Tensor,
) -> torch.Tensor:
    """Writes c − Ây to r, which has c's strides, and returns Âᴴr. Â is the scaled strip."""
    rows, n = strip.shape
    count = len(y)
    team = _team(strip)
    teams = sources.WIDE_THREADS // team
    blocks = min(gpu.sm_count, ceil_div(rows, 8 * teams))
    sums = y.new_empty((blocks * teams, count, n))
    arrays = addresses(strip, scales, c, y, r, sums)
    arguments = _SweepParams(*arrays, strip.stride(0), c.stride(0), rows, n, count, team)
    sweep_kernel(strip.dtype).launch(arguments, (blocks, ceil_div(count, 2)), device)
    return sums.sum(0).mul_(scales)


class PackedGram:
    """Adds slabs of up to ``depth`` rows to a real float32 Gram matrix of whole panels."""

    def __init__(
        self, device: int, gram: torch.Tensor, precision: Precision, depth: int, width: int
    ) -> None:
        """The lower triangle is formed in block columns of that width."""
        self._device, self._gram, self._width = device, gram, width
        self._storage, self._gemm = storage_for(device, precision, False)
        self._memory = gram.new_empty(ring_bytes(self._storage, len(gram), depth), dtype=torch.int8)
        self._ring = PackedRing(
            self._memory.data_ptr(), self._storage, len(gram), depth, OUTER_SCALE
        )

    def add(self, slab: torch.Tensor, scales: torch.Tensor, kernels: dict[str, None]) -> None:
        """Adds the scaled slab's Gram matrix. The GEMM kernels become keys of ``kernels``."""
        first, second = (self._ring.target(0, k, K_STEP) for k in (0, K_STEP))
        steps = second.codes - first.codes, second.scales - first.scales
        strides = (stride * slab.itemsize // 8 for stride in slab.stride())
        arguments = _ColumnsParams(*addresses(slab, scales), *strides, *slab.shape, *steps, first)
        grid = len(self._gram) // sources.PACKED_LINES, ceil_div(len(slab), K_STEP)
        packing_kernel(slab.dtype, self._storage).launch(arguments, grid, self._device)
        for product in self._products(range(grid[1] * K_STEP)):
            product.launch(current_stream(self._device))
            kernels[product.name] = None

    def _products(self, inner: range) -> list[PreparedWindow]:
        size, operand = len(self._gram), self._ring.operand(0)
        c = Output(self._gram.data_ptr(), size, 1, "f32")
        key = self._gemm.identity, operand, c, inner
        if products := _prepared.get(key):
            return products
        shape, every = (size, size, self._ring.depth), range(size)
        gemm = self._gemm.on_windows(shape, operand, operand, c, OUTER_SCALE**-2)
        starts = every[:: self._width]
        return _prepared.keep(
            key, [gemm.prepare(every[j:], every[j:][: self._width], inner) for j in starts]
        )
