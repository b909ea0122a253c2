"""Products of real float64 matrices to a few int8 digits, which is enough for small corrections."""

from collections.abc import Hashable

import torch

from ssblast_gemm.gemm.updates import Operand, Output, PreparedWindow, Scale, UpdateKernels
from ssblast_gemm.runtime import LaunchCache, current_stream
from ssblast_gemm.runtime.integers import round_up
from ssblast_gemm.solver.gpu import params, sources
from ssblast_gemm.solver.gpu.packed import K_STEP
from ssblast_gemm.solver.planning.precisions import Precision

#: The side of the squares of the right operand that are packed at a time.
_SIDE = sources.LONGEST_DIGIT_ROW
_prepared: LaunchCache[Hashable, PreparedWindow] = LaunchCache(512)


def subtract_in_digits(
    device: int,
    digits: Precision,
    out: torch.Tensor,
    left: torch.Tensor,
    right: torch.Tensor,
    scales: tuple[torch.Tensor | None, torch.Tensor | None] = (None, None),
    names: dict[str, None] | None = None,
) -> None:
    """Subtracts left @ right from ``out``, whose rows are contiguous and whole 16-byte units.

    ``scales`` are those of right's rows and of its columns. ``out`` may have columns to spare.
    The GEMM kernels that run become keys of ``names``.
    """
    assert digits.storage is not None
    planes = digits.storage.planes
    count, width = out.shape
    kernels = UpdateKernels(device, digits.storage.dtype, "f64", False)
    for k in range(0, left.shape[1], _SIDE):
        inner = slice(k, k + _SIDE)
        a, a_memory = _packed(device, planes, count, left[:, inner])
        for start in range(0, width, _SIDE):
            own, rows = slice(start, start + _SIDE), min(_SIDE, width - start)
            sides = _part(scales[1], own), _part(scales[0], inner)
            b, b_memory = _packed(device, planes, rows, right[inner, own].T, *sides)
            c = Output(out.data_ptr() + 8 * start, out.stride(0), 1, "f64")
            shape = count, rows, a.pitch // planes
            key = kernels.identity, shape, a, b, c
            if (product := _prepared.get(key)) is None:
                whole = range(count), range(rows), range(shape[2])
                product = kernels.on_windows(shape, a, b, c, -1.0).prepare(*whole)
                _prepared.keep(key, product)
            product.launch(current_stream(device))
            if names is not None:
                names[product.name] = None
            del b_memory  # so that the next square takes its place
        del a_memory


def _part(scales: torch.Tensor | None, part: slice) -> torch.Tensor | None:
    return None if scales is None else scales[part]


def _packed(
    device: int,
    planes: int,
    rows: int,
    matrix: torch.Tensor,
    row_scales: torch.Tensor | None = None,
    column_scales: torch.Tensor | None = None,
) -> tuple[Operand, torch.Tensor]:
    """Returns the matrix as an operand of that many rows, and the memory that holds it."""
    matrix = matrix if matrix.stride(1) == 1 else matrix.contiguous()
    depth = round_up(matrix.shape[1], K_STEP)
    memory = matrix.new_empty(rows * (planes * depth + 4), dtype=torch.uint8)
    codes, scales = memory.data_ptr(), memory.data_ptr() + rows * planes * depth
    inputs = params.addresses(matrix, row_scales, column_scales)
    sizes = matrix.stride(0), *matrix.shape, depth
    arguments = params.DigitRowsParams(*inputs, codes, scales, *sizes)
    sources.digit_rows(planes).launch(arguments, rows, device)
    return Operand(codes, planes * depth, Scale(scales, 1), low=codes + depth), memory
