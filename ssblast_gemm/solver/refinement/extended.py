"""Residuals with about 20 bits more than float64, from three ordinary matrix products.

In a long row the roundings of the products average out, and a compensated sum is far more accurate
than LU. In a row with few terms nothing averages, and refinement on such a residual can end with a
forward error well above LU's. Those matrices get this one.
"""

from __future__ import annotations

import torch

from ssblast_gemm.solver.scaling.passes import Scaled, parts, row_chunks


def _leading(rows: torch.Tensor, bits: int) -> torch.Tensor:
    """Rounds each row to that many bits of its largest entry."""
    values = parts(rows)
    largest = values.abs().amax(1, keepdim=True).clamp_(min=2.0**-400)
    # Adding a number whose last place is the one wanted makes the adder round.
    rounder = largest / torch.frexp(largest).mantissa * 2.0 ** (53 - bits)
    return (values + rounder).sub_(rounder).view(rows.dtype)


def extended_residual(
    scaled: Scaled, vectors: torch.Tensor, b: torch.Tensor, transposed: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns b − Ax and |A||x|. The leading bits are so few that their product is exact."""
    if transposed:
        columns = torch.ones_like(scaled.rows) if scaled.columns is None else scaled.columns
        scaled = Scaled(scaled.matrix.T, columns, scaled.rows)
    bits = (52 - len(scaled.matrix).bit_length()) // 2
    leading, sizes = _leading(vectors, bits), vectors.abs()
    trailing = vectors - leading
    residual, magnitudes = torch.empty_like(b), torch.empty_like(sizes)
    for rows in row_chunks(scaled.matrix):
        chunk = scaled.write_to(b.new_empty(scaled.matrix[rows].shape), rows)
        head = _leading(chunk, bits)
        rest = trailing @ head.T + vectors @ (chunk - head).T
        residual[:, rows] = (b[:, rows] - leading @ head.T) - rest
        magnitudes[:, rows] = sizes @ chunk.abs().T
    return residual, magnitudes
