"""What must come from the factors themselves, as no refinement can repair it."""

import torch

from ssblast_gemm.runtime.memory import MemoryGuard
from ssblast_gemm.runtime.powers import MODERATE, powers_of_two, times_power_of_two
from ssblast_gemm.solver.dispatch.climb import Dispatcher
from ssblast_gemm.solver.dispatch.member import Member
from ssblast_gemm.solver.dispatch.outcome import Answer
from ssblast_gemm.solver.factor.determinant import Determinant
from ssblast_gemm.solver.factor.factors import Factors
from ssblast_gemm.solver.factor.library import LibraryCholesky
from ssblast_gemm.solver.gpu import tiles
from ssblast_gemm.solver.gpu.inverse_products import invert_lu, invert_root
from ssblast_gemm.solver.matrix.scaled import row_chunks, take_hermitian_part
from ssblast_gemm.solver.planning import plan
from ssblast_gemm.solver.planning.precisions import FP64
from ssblast_gemm.solver.refine import estimates
from ssblast_gemm.solver.refine.attempt import Factored
from ssblast_gemm.solver.status import (
    FINE,
    LIMITS,
    UNIT_ROUNDOFF,
    Breakdown,
    Cause,
    Code,
    Figures,
    Verdict,
    judge,
    verdict_on,
)


def faithful_factors(
    dispatcher: Dispatcher, atol: float | None
) -> tuple[Factors, torch.Tensor | None]:
    """Returns float64 factors of A itself, or with ``atol`` any whose determinant is as near.

    With the latter comes the ratio of A's determinant to theirs. Errors raise Breakdown.
    """
    member = dispatcher.member
    dispatcher.change_check.run()
    while True:
        rung = member.ladder.rung
        is_hermitian = member.scaling.asymmetry <= LIMITS.rounded_asymmetry
        is_faithful = rung.is_exact and (is_hermitian or not rung.method.is_hermitian)
        roundoff, why = 0.0, Verdict(Cause.INEXACT)
        if is_faithful or not (atol is None or rung.is_inherited):
            try:
                factors = member.factor(dispatcher.request).factors
                factors.check()
            except Breakdown as breakdown:
                error = dispatcher.after_breakdown(breakdown.verdict, breakdown.pivots)
                is_singular = breakdown.verdict.code is Code.SINGULAR
                if error and not (is_singular and _match(member, breakdown.verdict)):
                    raise
                continue
            if is_faithful:
                is_suspect = _has_small_pivot(member, factors)
                if not (is_suspect and _match(member, Verdict(Cause.SMALL_PIVOT))):
                    return factors, None
                del factors
                continue
            assert atol is not None
            ratio, error_bound = estimates.determinant_ratio(member.system(False), factors)
            if error_bound <= atol:
                return factors, ratio
            del factors
            why = Verdict(Cause.DETERMINANT_ERROR, (error_bound,))
            roundoff = rung.precision.roundoff * atol / (8 * error_bound) if error_bound < 1 else 0
        member.ladder = member.ladder if is_hermitian else member.ladder.without_cholesky()
        member.move_to(plan.plan_within(member.ladder.situation, roundoff), why)


def _has_small_pivot(member: Member, factors: Factors) -> bool:
    if member.scaling.profile.diagonal_leads:  # which spares a wait
        return False
    sizes = factors.diagonal().abs() if (read := factors.pivots()) is None else read
    return float(sizes.min()) < LIMITS.small_pivot * member.scaling.profile.largest


def _match(member: Member, why: Verdict) -> bool:
    # A leading diagonal is the matching already.
    return not member.scaling.profile.diagonal_leads and member.match(why)


def determinant(dispatcher: Dispatcher, atol: float | None) -> Determinant:
    """Returns A's determinant, which is zero if float64 LU meets a zero pivot."""
    try:
        factors, ratio = faithful_factors(dispatcher, atol)
    except Breakdown as breakdown:
        if breakdown.verdict.code is not Code.SINGULAR:
            raise
        return Determinant.of(torch.zeros(1, dtype=dispatcher.matrix.dtype, device="cpu"), 0)
    pivots = factors.diagonal().cpu()
    pivots = pivots if ratio is None else torch.cat([pivots, ratio.cpu()])
    return Determinant.of(pivots, -int(dispatcher.member.scaling.exponents.sum()))


def invert(dispatcher: Dispatcher) -> Answer:
    """Inverts A from its float64 factors, and checks the result on the probe from both sides.

    The answer's rows are the inverse's columns. They are not refined, which would make their errors
    independent, and so spoil the inverse's products with vectors.
    """
    member, matrix = dispatcher.member, dispatcher.matrix
    if not member.factored and member.ladder.rung.precision is FP64:
        situation = member.ladder.situation  # the factors are chosen for their own speed alone
        problem = situation.problem._replace(solves=0)
        member.move_to(plan.float64_rungs(situation._replace(problem=problem)), None)
        _try_tiles(member)
    inverse, rung, scaling = _scaled_inverse(dispatcher), member.ladder.rung, member.scaling
    if _is_beyond_doubt(dispatcher, inverse):
        down, across = powers_of_two(scaling.exponents)
        if scaling.survey.lowest_column == scaling.survey.highest_column:
            inverse.mul_(down * across)
        else:
            inverse.mul_(across[:, None]).mul_(down)
        return Answer(inverse if matrix.is_transposed else inverse.T)

    probe, solved, verdict = estimates.probe(matrix.n, matrix.dtype, matrix.device), [], FINE
    for transposed in (False, True):
        dispatcher.transposed = transposed
        x, verdict, _ = dispatcher.solve(probe)
        if x is None:
            return Answer(None, verdict)
        solved.append(x[0])
        if verdict is not FINE:
            break
    if member.ladder.rung != rung or member.scaling is not scaling:
        del inverse
        inverse = _scaled_inverse(dispatcher)
    down, across = member.scaling.exponents
    for rows in row_chunks(inverse):
        inverse[rows] = times_power_of_two(inverse[rows], across[rows, None] + down)
    if verdict is FINE:
        exact = torch.stack(solved)
        errors = torch.stack([inverse @ probe[0], probe[0] @ inverse]).sub_(exact).abs().amax(1)
        error = float((errors / exact.abs().amax(1)).amax())
        verdict = verdict_on(Figures(forward_error=error), dispatcher.limits)
    return Answer(inverse if matrix.is_transposed else inverse.T, verdict)


def _try_tiles(member: Member) -> None:
    """Takes Cholesky's factor from one launch, where that suits A and finds no fault."""
    entries, scales, _ = member.scaling.scaled
    situation = member.ladder.situation
    is_declared = situation.problem.is_positive and not situation.is_guessed
    is_hermitian = member.scaling.asymmetry <= LIMITS.rounded_asymmetry
    is_served = is_declared and is_hermitian and not member.matrix.spread
    if is_served and (gpu := tiles.gpu_for(entries)) is not None:
        member.work = None
        lower, is_finite = tiles.cholesky(gpu, entries, checks_all=False)
        factors = LibraryCholesky(lower.mul_(scales[:, None]), is_factored=True)
        member.factored = Factored(factors) if is_finite else None


def _scaled_inverse(dispatcher: Dispatcher) -> torch.Tensor:
    member, matrix = dispatcher.member, dispatcher.matrix
    factors, needed = faithful_factors(dispatcher, None)[0], 2 * matrix.n**2 * matrix.dtype.itemsize
    matrix.leave_room(needed)
    with MemoryGuard("the inverse", needed, matrix.device):
        if member.ladder.rung.method.is_hermitian and not matrix.spread:
            return invert_root(factors.root(matrix.n)).to(matrix.device)
        inverse = factors.inverse(matrix, invert_lu)
        if member.ladder.situation.problem.is_positive and not member.scaling.asymmetry:
            take_hermitian_part(inverse)
        return inverse


def _is_beyond_doubt(dispatcher: Dispatcher, inverse: torch.Tensor) -> bool:
    """Tells from the scaled inverse itself, with no solve, that it would pass on any route."""
    survey = dispatcher.member.scaling.survey
    exponents = survey.lowest_row, survey.highest_row, survey.lowest_column, survey.highest_column
    if max(map(abs, exponents)) > MODERATE or dispatcher.matrix.spread:
        return False
    passes, scaled = dispatcher.matrix.passes, dispatcher.member.scaling.scaled
    probe = estimates.probe(len(inverse), inverse.dtype, inverse.device)
    found = [torch.linalg.vector_norm(inverse, 1, 1).amax()]
    sides = 1 if dispatcher.member.ladder.rung.method.is_hermitian else 2
    for transposed, applied in enumerate((inverse.T, inverse)[:sides]):
        x = probe @ applied
        correction = (probe - passes.multiply(scaled, x, bool(transposed))) @ applied
        found.append(correction.abs().amax() / x.abs().amax())
    norm, *corrections = torch.stack(found).tolist()
    # An error may fall where the scales are largest.
    spread = survey.highest_row - survey.lowest_row + survey.highest_column - survey.lowest_column
    condition, unit = norm * survey.norm, 2.0 ** min(spread, 1023)
    error = unit * LIMITS.probe_safety * (UNIT_ROUNDOFF * condition + sum(corrections))
    limits = dispatcher.limits._replace(condition=dispatcher.limits.condition / 2)
    return not judge(Figures(condition, forward_error=error), limits)
