"""Residuals with about 20 bits more than float64, from three ordinary matrix products.

In a long row the roundings of the products average out, and a compensated sum is far more accurate
than LU. In a row with few terms nothing averages, and refinement on such a residual can end with a
forward error well above LU's. Those matrices get this one.
"""

import torch

from ssblast_gemm.solver.matrix.passes import Passes
from ssblast_gemm.solver.matrix.scaled import Scaled, parts


def _leading(rows: torch.Tensor, bits: int, bound: float | None = None) -> torch.Tensor:
    """Rounds each row to that many bits of a bound on its entries: by default, its largest."""
    values = parts(rows)
    largest = values.new_tensor(bound) if bound else values.abs().amax(1, keepdim=True)
    largest.clamp_(min=2.0**-400)
    # Adding a number whose last place is the one wanted makes the adder round.
    rounder = largest / torch.frexp(largest).mantissa * 2.0 ** (53 - bits)
    return (values + rounder).sub_(rounder).view(rows.dtype)


def extended_residual(
    passes: Passes,
    scaled: Scaled,
    largest: float,
    vectors: torch.Tensor,
    b: torch.Tensor,
    transposed: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns b − Ax and |A||x|. The leading bits are so few that their product is exact.

    ``largest`` is the scaled matrix's largest entry.
    """
    vectors, n = passes.common(vectors), vectors.shape[1]
    bits = (52 - n.bit_length()) // 2
    leading, sizes = _leading(vectors, bits), vectors.abs()
    trailing = vectors - leading
    exact, rest = b.new_zeros((2, *b.shape))
    magnitudes = sizes.new_zeros(b.shape)
    for inputs, outputs, entries in passes.tiles(scaled, transposed):
        # The parts of a row must have the same last place, for their sum to be exact too.
        head = _leading(entries, bits, None if entries.shape[1] == n else largest)
        exact[:, outputs].addmm_(leading[:, inputs], head.T)
        rest[:, outputs].addmm_(trailing[:, inputs], head.T)
        rest[:, outputs].addmm_(vectors[:, inputs], (entries - head).T)
        magnitudes[:, outputs].addmm_(sizes[:, inputs], entries.abs().T)
    passes.total("an extended residual", exact, rest, magnitudes)
    return (b - exact).sub_(rest), magnitudes
