"""What the survey finds of a matrix. This is the twin of kernels/survey.cuh's summary."""

from typing import Any, NamedTuple

import numpy as np

#: A row is short if about this many of its entries matter.
_FEW_TERMS = 32
_SAMPLED_ROWS, _SAMPLED_ASYMMETRY = 512, 1e-10
#: The figures that ``Passes.measure`` finds for each row or column.
SURVEYED = 6


class Survey(NamedTuple):
    """What one pass measures of the scaled matrix's magnitudes, and of its scales' exponents."""

    #: The largest row sum. It is not finite if an entry is not.
    norm: float
    largest: float
    largest_off_diagonal: float
    #: The largest ratio of a row's off-diagonal 2-norm to its diagonal entry.
    coupling: float
    highest_row: float
    highest_column: float
    smallest_row_sum: float
    smallest_column_maximum: float
    lowest_row: float
    lowest_column: float
    #: How many rows have their largest entry on the diagonal, and how many have few that matter.
    leading_diagonals: float
    short_rows: float
    #: ``norm`` if all rows had the lowest of their exponents, and all columns of theirs.
    given_norm: float
    #: Whether a sample of A, as given, is that of a Hermitian matrix with a positive diagonal.
    looks_hermitian: float


def sampled_places(n: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns some rows, and three columns for each, of which the first is on the diagonal."""
    rows = np.arange(_SAMPLED_ROWS) * n // _SAMPLED_ROWS
    return rows, np.array([rows, np.maximum(rows - 1, 0), n - 1 - rows])


def looks_hermitian(entries: Any, mirrored: Any) -> bool:
    diagonal = entries[0].real
    with np.errstate(all="ignore"):
        matches = abs(entries - mirrored.conj())[1:] <= _SAMPLED_ASYMMETRY * diagonal
    return bool((matches & (diagonal > 0)).all())


def summary_of(
    found: np.ndarray, rows: np.ndarray, columns: np.ndarray, is_mirrored: bool
) -> Survey:
    """Reduces what ``Passes.measure`` has found, given the exponents of the scales."""
    sums, norms, tops, column_tops, diagonal, given_sums = found
    with np.errstate(all="ignore"):
        couplings = np.where(diagonal > 0, norms / diagonal, np.inf)
        largest = np.array([sums, column_tops, tops, couplings, rows, columns]).max(1)
        smallest = np.array([sums, column_tops, rows, columns]).min(1)
        # (1-norm / 2-norm)² counts the entries that matter. The row's largest is left out, wherever
        # it stands; where that cancels, what is left is taken to be the rounding error.
        without_top = np.maximum(norms**2 + diagonal**2 - tops**2, 2.0**-20 * tops**2)
        rest = np.where(diagonal < tops, without_top, norms**2)
        is_short = sums - np.maximum(diagonal, tops) <= np.sqrt(_FEW_TERMS * rest)
        counts = np.array([diagonal > tops, is_short]).sum(1)
        given_norm = np.ldexp(given_sums, (smallest[2:].sum() - rows).astype(np.int32)).max()
    return Survey(*map(float, (*largest, *smallest, *counts, given_norm, is_mirrored)))
