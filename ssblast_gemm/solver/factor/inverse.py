"""The inverse of a product of triangles, as LAPACK's ``getri`` and ``potri`` make it.

Nearly all the work is in large products. The diagonal blocks are solved with, and not inverted:
a product with their inverses would lose digits to their condition.
"""

from collections.abc import Sequence

import torch

from ssblast_gemm.solver.factor.product_solver import Subtract, diagonal_blocks
from ssblast_gemm.solver.matrix.scaled import slices

#: The columns of a strip, on a CPU and on a GPU. Wider ones make quicker products, but multiply
#: more zeros. Copies go in wider strips on a GPU, where each costs the host a launch.
_NARROW, _WIDE, _COPIED = (128, 512), (128, 1024), (128, 2048)


def _strips(matrix: torch.Tensor, widths: tuple[int, int]) -> Sequence[slice]:
    return slices(matrix.shape[-1], widths[matrix.is_cuda])


def _sweep(x: torch.Tensor) -> Sequence[slice]:
    return _strips(x, _WIDE if len(x) > 8192 else _NARROW)


def invert_upper(upper: torch.Tensor, subtract: Subtract, is_rough: bool = False) -> torch.Tensor:
    """Solves X U = I. What is below U's diagonal is not read.

    With ``is_rough``, where the products keep few digits anyway, the diagonal blocks are inverted.
    """
    x = torch.eye(len(upper), dtype=upper.dtype, device=upper.device)
    runs = _strips(x, _NARROW) if is_rough else _sweep(x)
    side, solve = runs[0].stop, torch.linalg.solve_triangular
    blocks = diagonal_blocks(upper, side)
    inverses = solve(blocks, x[:side, :side], upper=True).unbind() if is_rough else ()
    for number, own in enumerate(runs):
        columns, corner, rest = x[: own.stop, own], upper[own, own], slice(own.stop, None)
        if number < len(inverses):  # a short last block has none
            columns.copy_(columns @ inverses[number])
        else:
            pivots = corner.diagonal()  # cuBLAS is up to twice as quick without their divisions
            unit = corner / pivots[:, None]
            solved = solve(unit, columns, upper=True, left=False, unitriangular=True)
            torch.div(solved, pivots, out=columns)
        subtract(x[: own.stop, rest], columns, upper[own, rest])
    return x


def inverse_of_lu(lu: torch.Tensor, order: torch.Tensor, subtract: Subtract) -> torch.Tensor:
    """Inverts the matrix whose row ``order[i]`` is row i of L U, in 4n³/3 operations."""
    x = invert_upper(lu, subtract)
    for own in reversed(_sweep(x)):
        solved = torch.linalg.solve_triangular(
            lu[own, own], x[:, own], upper=False, left=False, unitriangular=True
        )
        subtract(x[:, : own.start], x[:, own].copy_(solved), lu[own, : own.start])
    return x.gather(1, order.long().argsort().expand_as(x))


def inverse_of_root(root: torch.Tensor, subtract: Subtract, is_rough: bool = False) -> torch.Tensor:
    """Inverts Rᴴ R for an upper triangle R, in 2n³/3 operations. It is exactly Hermitian."""
    x = invert_upper(root, subtract, is_rough)
    inverse = torch.zeros_like(x)
    for own in _sweep(x):
        rows = x[: own.stop, own.start :]
        subtract(inverse[own, : own.stop], -rows[own], rows.mH)
    return mirror_lower(inverse, inverse, conjugates=True)


def mirror_lower(lower: torch.Tensor, out: torch.Tensor, conjugates: bool) -> torch.Tensor:
    """Writes the Hermitian or symmetric matrices that have that lower triangle, maybe in place."""
    runs = _strips(lower, _COPIED)
    is_lower = lower.new_ones((runs[0].stop,) * 2, dtype=torch.bool).tril_()
    for own in runs:
        before, width = slice(own.start), own.stop - own.start
        left, corner = lower[..., own, before], lower[..., own, own]
        if out is not lower:
            out[..., own, before] = left
        out[..., before, own] = left.mH if conjugates else left.mT
        mirror = corner.mH if conjugates else corner.mT
        out[..., own, own] = corner.where(is_lower[:width, :width], mirror)
    if conjugates and out.is_complex():
        out.diagonal(0, -2, -1).imag.zero_()
    return out
