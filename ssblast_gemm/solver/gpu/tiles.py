"""Cholesky's factor, substitution and inverses for real float64 matrices, in a launch for each.

Nothing here waits. With a result comes a flag on the device, which is zero if the result, or an
entry that was to be checked, is not finite. The libraries then have the last word.
"""

import functools
from ctypes import Structure, c_int, c_longlong, c_void_p

import torch
from torch import Tensor

from ssblast_gemm.detect import describe_gpu
from ssblast_gemm.runtime import Launch, current_stream, struct_of
from ssblast_gemm.runtime.integers import ceil_div, round_up
from ssblast_gemm.solver.gpu import sources
from ssblast_gemm.solver.planning.costs import has_float64_tiles

_COLUMNS, _THREADS = sources.TILE_COLUMNS, sources.TILE_THREADS
#: Below this order the libraries take so little time that compiling a kernel would not be repaid.
_SMALLEST = 513
#: From the first size, the operands' traffic counts for more than the chain of diagonal blocks.
#: A solve then goes in strips of the second.
_LARGE, _STRIP = 6144, 1024
#: Up to so many columns are each solved as a vector.
_MOST_VECTORS = 8

_View = struct_of("View", (c_void_p, "first"), (c_longlong, "line_pitch column_pitch"))
_TileParams = struct_of(
    "TileParams",
    (_View, "source right result"),
    (c_void_p, "progress"),
    (c_int, "lines columns group is_upper is_unit checks_all"),
)
_VectorParams = struct_of(
    "VectorParams",
    (_View, "matrix source"),
    (c_void_p, "words"),
    (c_int, "n vectors is_upper is_unit checks_all"),
)
_UpdateParams = struct_of(
    "UpdateParams", (_View, "result left right"), (c_int, "lines columns depth")
)
_MirrorParams = struct_of(
    "MirrorParams", (_View, "source result"), (c_int, "n is_upper keeps_faults")
)


def gpu_for(matrix: Tensor) -> int | None:
    """Returns the GPU that holds a matrix or a stack, if these kernels beat the libraries there."""
    if not matrix.is_cuda or matrix.dtype != torch.float64 or matrix.shape[-1] < _SMALLEST:
        return None
    return matrix.get_device() if has_float64_tiles(describe_gpu(matrix.get_device())) else None


@functools.cache
def tile_kernel(task: str, height: int, transposed: bool, right_transposed: bool) -> sources.Kernel:
    name = f"{task}_{height}_{'nt'[transposed]}{'nt'[right_transposed]}"
    variant = f"solver::Task::{task}, {height}, " + f"{transposed}, {right_transposed}".lower()
    resident = 3 if height == 64 else 2
    function = sources.Function("tiles/tiles", "make_tiles", _TileParams, _THREADS, resident)
    corner_bytes = 8 * _COLUMNS * (height + _COLUMNS + 5)
    return function.kernel(torch.float64, corner_bytes + 16, **{name: variant})


@functools.cache
def vector_kernel() -> sources.Kernel:
    function = sources.Function("tiles/vector", "solve_vector", _VectorParams, resident=2)
    return function.kernel(None, 37 << 10)


@functools.cache
def mirror_kernel() -> sources.Kernel:
    return sources.Function("tiles/mirror", "mirror_triangle", _MirrorParams).kernel(None, 17 << 10)


@functools.cache
def update_kernel(height: int) -> sources.Kernel:
    function = sources.Function("tiles/update", "subtract_tiles", _UpdateParams, _THREADS, 3)
    return function.kernel(torch.float64, 56 << 10, **{str(height): height})


def _view(matrix: Tensor) -> Structure:
    return _View(matrix.data_ptr(), *matrix.stride())


def _new(like: Tensor, rows: int, columns: int) -> Tensor:
    """Returns an empty matrix whose rows are whole 16-byte units."""
    padded = like.new_empty((rows, round_up(columns, 2)))
    return padded[:, :columns] if columns % 2 else padded


def _launch(
    gpu: int, task: str, source: Tensor, right: Tensor, x: Tensor, *options: bool
) -> Tensor:
    """Makes x as tiles.cuh describes, with its three options in order. Returns the flag."""
    near, far = sorted(right.stride())
    if near != 1 or far % 2 or right.data_ptr() % 16:
        right = _new(right, *right.shape).copy_(right)
    lines, n = x.shape
    is_large = min(x.shape) >= _LARGE
    height = 128 if is_large or task == "factor" else 64
    # A group's blocks share lines while they keep in step. Those that wait for each other drift
    # apart, unless they start together as a cluster.
    group, cluster = (1, 1) if not is_large else (8, 1) if task == "square" else (2, 2)
    tiles = ceil_div(lines, height)
    progress = x.new_full((2 + tiles,), -1, dtype=torch.int32)
    views = map(_view, (source, right, x))
    arguments = _TileParams(*views, progress.data_ptr(), lines, n, group, *options)
    kernel = tile_kernel(task, height, x.stride(1) != 1, right.stride(1) != 1)
    blocks = tiles * group * ceil_div(n, _COLUMNS * group)
    kernel.prepare(gpu, arguments, blocks, cluster=cluster)(current_stream(gpu))
    return progress[1]


def _solve(gpu: int, source: Tensor, a: Tensor, x: Tensor, is_upper: bool, is_unit: bool) -> Tensor:
    """Solves with a triangle for each line. A large one's off-diagonal strips are cuBLAS's."""
    if min(x.shape) < _LARGE:
        return _launch(gpu, "solve", source, a, x, is_upper, is_unit)
    for start in range(0, len(a), _STRIP)[:: -1 if is_upper else 1]:
        own = slice(start, start + _STRIP)
        done = slice(own.stop, None) if is_upper else slice(start)
        strip = torch.addmm(source[:, own], x[:, done], a[own, done].T, alpha=-1, out=x[:, own])
        is_finite = _launch(gpu, "solve", strip, a[own, own], strip, is_upper, is_unit)
    return is_finite  # as every earlier strip's faults reach the last


def cholesky(gpu: int, lower: Tensor, checks_all: bool) -> tuple[Tensor, Tensor]:
    """Returns L from a lower triangle with any strides, and the flag."""
    factor = _new(lower, *lower.shape)
    return factor, _launch(gpu, "factor", lower, factor, factor, False, False, checks_all)


def substitute(
    gpu: int, a: Tensor, b: Tensor, is_upper: bool, is_unit: bool = False, checks_all: bool = False
) -> tuple[Tensor, Tensor]:
    """Solves with one triangle of a, for a vector or for columns. Returns x and the flag."""
    n = b.shape[0]
    if (count := b.numel() // n) > _MOST_VECTORS:
        x = _new(b, *b.shape)
        is_finite = _solve(gpu, b.T, a, x.T, is_upper, is_unit)
        return x, is_finite * a.sum().isfinite() if checks_all else is_finite
    words = b.new_full((n * count + 1, 2), -1, dtype=torch.int32)
    views = _view(a), _View(b.data_ptr(), b.stride(-1), b.stride(0))
    arguments = _VectorParams(*views, words.data_ptr(), n, count, is_upper, is_unit, checks_all)
    vector_kernel().launch(arguments, ceil_div(n, _COLUMNS) * count, gpu)
    return words.view(b.dtype).as_strided(b.shape, (count, 1)[: b.ndim]), words[-1, 1]


def prepare_update(gpu: int, out: Tensor, left: Tensor, right: Tensor) -> Launch:
    """Prepares out −= left @ right for row-major windows of whole tiles."""
    lines, columns = out.shape
    arguments = _UpdateParams(*map(_view, (out, left, right.T)), lines, columns, len(right))
    # A panel has too few tiles for all SMs, so there smaller ones end sooner, with the same sums.
    height = 32 if lines * columns <= describe_gpu(gpu).sm_count * _COLUMNS**2 else 64
    grid = columns // _COLUMNS, lines // height
    return update_kernel(height).prepare(gpu, arguments, grid, overlap=True)


def mirror(gpu: int, a: Tensor, is_upper: bool, keeps_faults: bool, out: Tensor) -> None:
    """Completes one triangle of a. With ``keeps_faults``, NaN and Inf stay in the other."""
    arguments = _MirrorParams(_view(a), _view(out), len(a), is_upper, keeps_faults)
    mirror_kernel().launch(arguments, (ceil_div(len(a), 32),) * 2, gpu)


def _invert_upper(gpu: int, upper: Tensor) -> Tensor:
    x = _new(upper, *upper.shape)
    _launch(gpu, "invert", x, upper.T, x)
    return x


def inverse_of_lu(gpu: int, lu: Tensor, order: Tensor) -> Tensor:
    """Inverts the matrix whose row ``order[i]`` is row i of L U."""
    x = _invert_upper(gpu, lu)
    _solve(gpu, x, lu.T, x, True, True)
    return x.gather(1, order.long().argsort().expand_as(x))


def inverse_of_root(gpu: int, root: Tensor) -> Tensor:
    """Inverts Rᵀ R for an upper triangle R. The result is exactly symmetric."""
    x, inverse = _invert_upper(gpu, root), root.new_empty(root.shape)
    _launch(gpu, "square", x, x, inverse)
    return inverse
