"""Checks A's entries and scales its rows and columns by powers of two, which changes no digit."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import torch
from numpy.linalg import LinAlgError

from ssblast_gemm.solver.passes import Passes, Scaled, Survey, row_chunks
from ssblast_gemm.solver.placement import memory_for
from ssblast_gemm.solver.plan import Profile
from ssblast_gemm.solver.validate import check_finite

#: Scales up to 2 to this power are applied to vectors. Beyond, a product could leave float64's
#: range, so A is copied at its scale.
_MODERATE = 300
#: Columns whose maxima are within this factor of each other are left as they are.
_EVEN_COLUMNS = 16
_FEW_TERMS = 32
#: Stands for the exponent of zero.
_NO_EXPONENT = -10_000


@dataclass(frozen=True)
class Equilibrated:
    """``scaled`` is diag(2^row_exponents) @ A @ diag(2^column_exponents)."""

    scaled: Scaled
    row_exponents: np.ndarray
    column_exponents: np.ndarray
    row_sums: np.ndarray
    profile: Profile
    #: The row sums if every column had the smallest column scale, where a pass has seen them.
    even_row_sums: np.ndarray | None = None


def times_power_of_two(values: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
    """Exact, also where 2^exponents itself is out of range, unlike ``torch.ldexp``."""
    first = exponents.clamp(-1022, 1023)
    halves = torch.stack([first, (exponents - first).clamp(-1022, 1023)])
    powers = ((halves + 1023) << 52).view(torch.float64)
    return values * powers[0] * powers[1]


def largest_exponents(values: torch.Tensor, exponents: torch.Tensor, dim: int) -> torch.Tensor:
    """The exponent of the largest of values · 2^exponents along ``dim``, which may not exist."""
    sizes = torch.view_as_real(values).abs().amax(-1) if values.is_complex() else values
    own = torch.frexp(sizes).exponent + exponents
    return own.masked_fill_(sizes == 0, _NO_EXPONENT).amax(dim)


def _inverse_exponents(sizes: np.ndarray) -> np.ndarray:
    return -np.frexp(sizes)[1].astype(np.int64)


def _scaled(matrix: torch.Tensor, rows: np.ndarray, columns: np.ndarray) -> Scaled:
    def powers(exponents: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.ldexp(1.0, exponents)).to(matrix.device)

    return Scaled(matrix, powers(rows), powers(columns) if columns.any() else None)


def _copy_at_scale(matrix: torch.Tensor, rows: np.ndarray, columns: np.ndarray) -> torch.Tensor:
    with memory_for("a rescaled copy of A", matrix.numel() * matrix.itemsize, matrix.device):
        copy = matrix.new_empty(matrix.shape)
        down, across = (torch.from_numpy(e).to(matrix.device) for e in (rows, columns))
        for chunk in row_chunks(matrix):
            copy[chunk] = times_power_of_two(matrix[chunk], down[chunk, None] + across)
    return copy


def _column_exponents(matrix: torch.Tensor, rows: np.ndarray) -> np.ndarray:
    """By exponents alone, as the row-scaled entries may underflow."""
    down = torch.from_numpy(rows).to(matrix.device)
    chunks = [largest_exponents(matrix[c], down[c, None], dim=0) for c in row_chunks(matrix)]
    largest = torch.stack(chunks).amax(0)
    return (-largest).masked_fill_(largest == _NO_EXPONENT, 0).numpy(force=True)


def _balance(scaled: Scaled, passes: Passes) -> tuple[np.ndarray, np.ndarray]:
    """Row and column exponents that bring 1-norms near one, on top of the scales given.

    Scaling rows by their maxima buries the structure of a matrix with uneven columns. Two sweeps
    recover it if they start well, so three starts run together. The best has the largest product
    of scales, and so the largest determinant.
    """
    matrix = scaled.matrix
    limit = 2.0**_MODERATE

    def inverse_sums(weights: torch.Tensor, transposed: bool) -> torch.Tensor:
        sums = passes.multiply_accurately(scaled, weights.to(matrix.dtype), transposed)[1]
        return sums.reciprocal_().clamp_(1 / limit, limit)

    ones = torch.ones_like(scaled.rows)
    by_sums = inverse_sums(1 / scaled.rows[None], transposed=True)[0]
    by_diagonal = matrix.diagonal().abs().rsqrt().nan_to_num_(posinf=1.0).clamp_(1 / limit, limit)
    columns = torch.stack([ones, by_sums, by_diagonal])
    for _ in range(2):
        rows = inverse_sums(columns, transposed=False)
        columns = inverse_sums(rows, transposed=True)
    logarithms = torch.stack([rows, columns], dim=1).log2_().numpy(force=True)
    best = logarithms[logarithms.sum(axis=(1, 2)).argmax()]
    # Only products matter, so the smallest column scale is made 1.
    best += best[1].min() * np.array([[1], [-1]])
    return tuple(np.rint(best).astype(np.int64))


def _profile(survey: Survey) -> Profile:
    diagonal = survey.diagonal
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        coupling = float((survey.off_diagonal_norms / diagonal).max())
    # (1-norm / 2-norm)² counts the entries that matter.
    is_short = survey.row_sums - diagonal <= _FEW_TERMS**0.5 * survey.off_diagonal_norms
    return Profile(
        coupling=min(coupling, 1e100) if diagonal.all() else math.inf,
        diagonal_leads=bool((diagonal > survey.off_diagonal_maxima).all()),
        largest=float(survey.column_maxima.max()) or 1.0,
        largest_off_diagonal=float(survey.off_diagonal_maxima.max()) or 1.0,
        is_sparse=bool(is_short.mean() > 0.5),
    )


def equilibrate(matrix: torch.Tensor, passes: Passes, narrow: torch.Tensor | None) -> Equilibrated:
    """Rows by their maxima; then, if the columns are uneven, both by their 1-norms."""
    row_maxima, _ = passes.scan(matrix, checksum=False)
    check_finite("A", row_maxima.max())
    rows = _inverse_exponents(row_maxima)
    columns = np.zeros_like(rows)
    survey = None
    if np.abs(rows).max() <= _MODERATE:
        scaled = _scaled(matrix, rows, columns)
        survey = passes.survey(scaled, narrow)
    own_rows = rows  # the part that `scaled` applies
    if survey is None or survey.column_maxima.min() < 2.0**-_MODERATE:
        columns, own_rows = _column_exponents(matrix, rows), np.zeros_like(rows)
        scaled = _scaled(_copy_at_scale(matrix, rows, columns), own_rows, own_rows)
        survey = passes.survey(scaled, narrow)
    smallest, even_sums = survey.column_maxima.min(), None
    is_uneven = _EVEN_COLUMNS * smallest < 1 or 2.0 ** min(columns.max(), 99) > _EVEN_COLUMNS
    if is_uneven and smallest > 0 and row_maxima.all():
        more_rows, more_columns = _balance(scaled, passes)
        scaled = _scaled(scaled.matrix, own_rows + more_rows, more_columns)
        if not columns.any():
            even_sums = np.ldexp(survey.row_sums, more_rows + more_columns.min())
        rows, columns = rows + more_rows, columns + more_columns
        survey = passes.survey(scaled, narrow)
    return Equilibrated(scaled, rows, columns, survey.row_sums, _profile(survey), even_sums)


def equilibrate_positive(
    matrix: torch.Tensor, passes: Passes, narrow: torch.Tensor | None, input_roundoff: float
) -> Equilibrated:
    """Both sides by the diagonal's inverse root, after checking that A may be definite."""

    def refuse(cause: str) -> NoReturn:
        # A NaN or an Inf fails these checks too, so it is looked for only now.
        check_finite("A", passes.scan(matrix, checksum=False)[0].max())
        raise LinAlgError(f'A is not {cause}; use assume_a="gen"')

    diagonal = matrix.diagonal().real.numpy(force=True)
    if not ((diagonal > 0) & (diagonal < np.inf)).all():
        refuse("positive definite: its diagonal is not positive")
    asymmetry = passes.asymmetry(matrix, torch.from_numpy(diagonal**-0.5).to(matrix.device))
    if not asymmetry <= max(16 * input_roundoff, max(len(matrix), 256) * 2.0**-51):
        refuse(f"Hermitian: mirrored entries differ by {asymmetry:.1e} of the diagonal")
    exponents = own = _inverse_exponents(diagonal) // 2
    if np.abs(exponents).max() > _MODERATE // 2:
        matrix, own = _copy_at_scale(matrix, exponents, exponents), np.zeros_like(exponents)
    scaled = _scaled(matrix, own, own)
    survey = passes.survey(scaled, narrow)
    if not survey.row_sums.max() < 2 * len(matrix):  # the scaled diagonal is below 1
        refuse("positive definite: entries off its diagonal are too large")
    return Equilibrated(scaled, exponents, exponents, survey.row_sums, _profile(survey))
