"""Multiplies operands in int8 digits in plain torch, as the twin of kernels/digits.cuh."""

from __future__ import annotations

from torch import Tensor


def multiply_digits(a: Tensor, b: Tensor) -> Tensor:
    """Sums 256**-(i + j) * a[i] @ b[j].T over i + j < s, to the same bits as the kernels.

    `a` and `b` are float64 digits, (s, rows, K). The sum is exact until its one rounding to
    float64, except that the least diagonal of six digits is first rounded to a multiple of 256.
    """
    count = len(a)
    diagonals = [sum((a[i] @ b[d - i].T for i in range(d)), a[d] @ b[0].T) for d in range(count)]
    if count == 6:
        diagonals[5] = (diagonals[5] / 256 + 0.5).floor() * 256
    first, *others = (diagonal * 256.0**-d for d, diagonal in enumerate(diagonals))
    # Three diagonals fit in a float64, so only the last addition rounds.
    return sum(others[:2], first) + sum(others[2:])
