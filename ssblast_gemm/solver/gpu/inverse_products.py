"""Chooses how an inverse is made, and runs its products in int8 digits where float64 is slow."""

from functools import partial

import torch

from ssblast_gemm.solver.factor.inverse import inverse_of_lu, inverse_of_root
from ssblast_gemm.solver.factor.product_solver import Subtract, subtract_in_float64
from ssblast_gemm.solver.gpu import tiles
from ssblast_gemm.solver.gpu.digit_products import subtract_in_digits
from ssblast_gemm.solver.matrix.placement import describe
from ssblast_gemm.solver.planning import costs, plan
from ssblast_gemm.solver.planning.precisions import FP64, PRECISIONS, Precision

#: The leading bits of an entry, counted from its line's largest, fit into three digits. The product
#: of two such parts is then exact in five, and four give the rest to float64's roundoff.
_LEADING_BITS, _EXACT, _REST = 22, PRECISIONS["int8x5"], PRECISIONS["int8x4"]
#: A product with fewer multiplications gains less from digits than cutting them costs.
_FEWEST_IN_DIGITS = 2**28


def invert_lu(lu: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """Inverts a scaled matrix, whose row ``order[i]`` is row i of L U."""
    if (gpu := tiles.gpu_for(lu)) is not None:
        return tiles.inverse_of_lu(gpu, lu, order)
    return inverse_of_lu(lu, order, products_for(lu))


def invert_root(root: torch.Tensor) -> torch.Tensor:
    """Inverts Rᴴ R for an upper triangle R. The result is exactly Hermitian."""
    if (gpu := tiles.gpu_for(root)) is not None:
        return tiles.inverse_of_root(gpu, root)
    subtract = products_for(root)
    # The scales of digits have float32's range, and the root may not have been scaled.
    if subtract is not subtract_in_float64 and root.diagonal().real.log2().abs().amax() > 40:
        subtract = subtract_in_float64
    return inverse_of_root(root, subtract)


def products_for(matrix: torch.Tensor) -> Subtract:
    """Returns the quickest products that are as accurate as float64's, for a scaled matrix."""
    if not plan.runs_kernels(info := describe(matrix.device)):
        return subtract_in_float64
    seconds = 1 / costs.update_rate(info, _EXACT) + 2 / costs.update_rate(info, _REST)
    pays = 2 * seconds < 1 / costs.update_rate(info, FP64)
    return partial(subtract_in_parts, matrix.get_device()) if pays else subtract_in_float64


def subtract_rounded(
    gpu: int, digits: Precision, out: torch.Tensor, left: torch.Tensor, right: torch.Tensor
) -> None:
    """Subtracts a real product in those digits, from an ``out`` of any alignment."""
    if len(left) * right.numel() < _FEWEST_IN_DIGITS:
        return subtract_in_float64(out, left, right)
    if not (out.storage_offset() | out.stride(0) | out.shape[1]) % 2:
        return subtract_in_digits(gpu, digits, out, left, right)
    padded = out.new_zeros((len(out), out.shape[1] + out.shape[1] % 2))
    subtract_in_digits(gpu, digits, padded, left, right)
    out += padded[:, : out.shape[1]]


def subtract_in_parts(gpu: int, out: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """Subtracts a real or complex product to float64's accuracy, as three products of digits."""
    if len(left) * right.numel() < _FEWEST_IN_DIGITS:
        return subtract_in_float64(out, left, right)
    if out.is_complex():  # each entry of the right operand becomes a real 2×2 block
        right = torch.stack([right, 1j * right], 1).flatten(0, 1)
        out, left, right = (torch.view_as_real(each).flatten(1) for each in (out, left, right))
    # Digits count from a line's largest entry, so each term's two factors are first made alike.
    balance = _power_above((_power_above(right, 1).T / _power_above(left, 0)).sqrt_(), 0)
    left, right = left * balance, right / balance.T
    high_left, high_right = _leading_part(left, 1), _leading_part(right, 0)
    subtract_rounded(gpu, _EXACT, out, high_left, high_right)
    subtract_rounded(gpu, _REST, out, left.sub_(high_left), right)
    subtract_rounded(gpu, _REST, out, high_left, right.sub_(high_right))


def _power_above(matrix: torch.Tensor, axis: int) -> torch.Tensor:
    """Returns a power of two that is above each line's entries, and at most twice their largest."""
    largest = torch.linalg.vector_norm(matrix, torch.inf, axis, keepdim=True).clamp_(min=2.0**-500)
    return largest / torch.frexp(largest).mantissa


def _leading_part(matrix: torch.Tensor, axis: int) -> torch.Tensor:
    """Rounds each line to its leading bits, by adding a number whose last place is theirs."""
    shift = _power_above(matrix, axis).mul_(1.5 * 2.0 ** (52 - _LEADING_BITS))
    return (matrix + shift).sub_(shift)
