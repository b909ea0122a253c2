"""Checks A's entries and scales its rows and columns by powers of two, which changes no digit."""

import enum
import math
from typing import NamedTuple, NoReturn

import torch

from ssblast_gemm.runtime.arrays import wide_dtype
from ssblast_gemm.runtime.memory import MemoryGuard
from ssblast_gemm.runtime.powers import (
    MODERATE,
    NO_EXPONENT,
    exponents_of,
    powers_of_two,
    times_power_of_two,
)
from ssblast_gemm.solver.matrix.matching import matching_exponents
from ssblast_gemm.solver.matrix.passes import Passes
from ssblast_gemm.solver.matrix.scaled import Scaled
from ssblast_gemm.solver.matrix.survey import Survey
from ssblast_gemm.solver.planning.costs import Profile
from ssblast_gemm.solver.status import LIMITS, Breakdown, Code, check_finite, rounding_asymmetry

_EVEN_BITS = math.log2(LIMITS.even_scales)
#: A larger matrix is matched only if few of its entries matter.
_LARGEST_DENSE_MATCHED = 512
#: A definite A's condition is about ‖A‖∞ / (largest entry − largest off the diagonal), or more.
#: Where that ratio is over this many n, float32 has failed on kernel matrices.
_HARD_ROWS = 8000


class Scales(enum.Enum):
    """The scalings that a GPU can make by itself."""

    #: By the rows' maxima.
    ROWS = enum.auto()
    #: Then, after a survey, by the 1-norms of rows and columns.
    BALANCED = enum.auto()
    #: The same with no such survey, for a matrix of which nothing will be known.
    BLIND = enum.auto()
    #: Both sides by the diagonal's inverse root.
    DIAGONAL = enum.auto()


class Scaling(NamedTuple):
    """A with its scales and its survey.

    ``scaled`` is diag(2^exponents[0]) @ A @ diag(2^exponents[1]).
    """

    scaled: Scaled
    exponents: torch.Tensor
    survey: Survey
    row_sums: torch.Tensor
    profile: Profile
    #: Whether ``scaled`` holds a copy of A at the scales, which the survey took for A itself.
    is_copy: bool
    #: The largest |aᵢⱼ − conj(aⱼᵢ)| / √(aᵢᵢ aⱼⱼ), where A is scaled for Cholesky.
    asymmetry: float = 0.0


def profile_of(survey: Survey, n: int) -> Profile:
    return Profile(
        coupling=min(survey.coupling, 1e100),
        diagonal_leads=survey.leading_diagonals == n,
        largest=survey.largest or 1.0,
        largest_off_diagonal=survey.largest_off_diagonal or 1.0,
        is_sparse=survey.short_rows > n / 2,
        has_near_rows=survey.norm > _HARD_ROWS * n * (survey.largest - survey.largest_off_diagonal),
    )


def _scaling(
    matrix: torch.Tensor,
    scaled: Scaled,
    exponents: torch.Tensor,
    survey: Survey,
    row_sums: torch.Tensor,
) -> Scaling:
    profile, is_copy = profile_of(survey, exponents.shape[1]), scaled.matrix is not matrix
    return Scaling(scaled, exponents, survey, row_sums, profile, is_copy)


def _is_extreme(survey: Survey, limit: int = MODERATE) -> bool:
    """Tells whether the scales are too large to be applied to vectors, so that A is copied."""
    highest = max(survey.highest_row, -survey.lowest_row)
    return highest > limit or survey.smallest_column_maximum < 2.0**-MODERATE


def _is_uneven(survey: Survey) -> bool:
    smallest = survey.smallest_column_maximum
    is_uneven = smallest < 1 / LIMITS.even_scales or survey.highest_column > _EVEN_BITS
    return is_uneven and smallest > 0 and survey.smallest_row_sum > 0


def has_even_scales(survey: Survey) -> bool:
    return survey.lowest_row == survey.highest_row and survey.lowest_column == survey.highest_column


def scales_due(survey: Survey, n: int, is_positive: bool) -> Scales | None:
    """Says from A's first survey how it will be scaled; None if that takes the host's help."""
    if is_positive:
        is_plain = survey.norm < 2 * n and not _is_extreme(survey, MODERATE // 2)
        return Scales.DIAGONAL if is_plain else None
    if not (survey.largest < 2 and survey.norm < math.inf) or _is_extreme(survey):
        return None
    return Scales.BALANCED if _is_uneven(survey) else Scales.ROWS


def _copy_at_scale(matrix: torch.Tensor, passes: Passes, exponents: torch.Tensor) -> Scaled:
    dtype = wide_dtype(matrix)
    with MemoryGuard("a rescaled copy of A", matrix.numel() * dtype.itemsize, matrix.device):
        copy = matrix.new_empty(matrix.shape, dtype=dtype)
        down, across = exponents
        for rows, chunk in passes.chunks(matrix):
            target = copy[rows.start - passes.first_row :][: len(chunk)]
            target.copy_(times_power_of_two(chunk, down[rows, None] + across))
    return Scaled(copy, torch.ones_like(down, dtype=torch.float64))


def _column_exponents(matrix: torch.Tensor, passes: Passes, down: torch.Tensor) -> torch.Tensor:
    """Scales columns by their maxima. It works on exponents, as scaled entries may underflow."""
    largest = torch.full_like(down, NO_EXPONENT)
    for rows, chunk in passes.chunks(matrix):
        torch.maximum(largest, exponents_of(chunk, down[rows, None]).amax(0), out=largest)
    passes.maximize("the columns' exponents", largest)
    return (-largest).masked_fill_(largest == NO_EXPONENT, 0)


def equilibrate(matrix: torch.Tensor, passes: Passes, work: torch.Tensor | None) -> Scaling:
    """Scales rows by their maxima; then, if the columns are uneven, both by their 1-norms."""
    # A leading diagonal spares the pass that would find the maxima.
    if guess := passes.guess_row_scales(matrix):
        scaled, exponents = guess
        survey, row_sums = passes.survey(*guess, work)
    if not (guess and survey.largest < 2):
        scaled, exponents, survey, row_sums = passes.scale_and_survey(matrix, work)
    if not math.isfinite(survey.norm):
        check_finite(Code.A_NOT_FINITE, passes.row_maxima(matrix).max())
    if _is_extreme(survey):
        exponents[1] = _column_exponents(matrix, passes, exponents[0])
        scaled = _copy_at_scale(matrix, passes, exponents)
        survey, row_sums = passes.survey(scaled, exponents, work)
    if _is_uneven(survey):
        scaled = passes.balance(scaled, exponents)
        survey, row_sums = passes.survey(scaled, exponents, work)
    return _scaling(matrix, scaled, exponents, survey, row_sums)


def equilibrate_positive(
    matrix: torch.Tensor, passes: Passes, work: torch.Tensor | None
) -> Scaling:
    """Scales both sides by the diagonal's inverse root, after checking that A may be definite."""

    def refuse(code: Code, *figures: float) -> NoReturn:
        # A NaN or an Inf fails these checks too, so it is looked for only now.
        check_finite(Code.A_NOT_FINITE, passes.row_maxima(matrix).max())
        raise Breakdown(code, *figures)

    scaled, exponents, roots = passes.scale_by_diagonal(matrix)
    mismatch = passes.asymmetry(matrix, roots)
    survey, row_sums = passes.survey(scaled, exponents, work)
    if not (asymmetry := float(mismatch)) <= LIMITS.asymmetry:
        if roots.isnan().any():
            refuse(Code.DIAGONAL_NOT_POSITIVE)
        refuse(Code.NOT_HERMITIAN, asymmetry)
    if _is_extreme(survey, MODERATE // 2):
        scaled = _copy_at_scale(matrix, passes, exponents)
        survey, row_sums = passes.survey(scaled, exponents, work)
    if not survey.norm < 2 * len(roots):  # the scaled diagonal is below 1
        refuse(Code.OFF_DIAGONAL_TOO_LARGE)
    found = _scaling(matrix, scaled, exponents, survey, row_sums)
    profile = found.profile._replace(is_asymmetric=asymmetry > rounding_asymmetry(len(roots)))
    return found._replace(profile=profile, asymmetry=asymmetry)


def as_hermitian(matrix: torch.Tensor, passes: Passes, before: Scaling) -> Scaling | None:
    """Returns A scaled alike on both sides, if it is Hermitian and may be positive definite."""
    if has_even_scales(before.survey):
        weights = passes.scale_by_diagonal(matrix)[2]
        asymmetry = float(passes.asymmetry(matrix, weights))
        is_hermitian = asymmetry <= rounding_asymmetry(len(weights))
        return before._replace(asymmetry=asymmetry) if is_hermitian else None
    try:
        found = equilibrate_positive(matrix, passes, None)
    except Breakdown:
        return None
    # No entry of a definite matrix exceeds its diagonal, so LU could go on at these scales.
    return None if found.profile.is_asymmetric or found.profile.largest > 1 else found


def by_matching(matrix: torch.Tensor, passes: Passes, before: Scaling) -> Scaling | None:
    """Scales A by a maximum-product matching. Returns None where it would not help."""
    if matrix.shape[1] > _LARGEST_DENSE_MATCHED and not before.profile.is_sparse:
        return None
    exponents = matching_exponents(matrix, passes, before.exponents)
    if exponents is None:
        return None
    change = exponents - before.exponents
    if (change.amax(1) - change.amin(1)).amax() <= _EVEN_BITS:
        return None
    exponents += exponents[1].amin() * exponents.new_tensor([[1], [-1]])
    if exponents.abs().amax() > MODERATE // 2:
        scaled = _copy_at_scale(matrix, passes, exponents)
    else:
        scaled = Scaled(matrix, *powers_of_two(exponents))
    return _scaling(matrix, scaled, exponents, *passes.survey(scaled, exponents, None))
