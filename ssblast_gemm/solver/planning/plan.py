"""Chooses the precisions to try, in order. Pure functions of plain data."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from ssblast_gemm.detect import DeviceInfo
from ssblast_gemm.runtime.integers import round_up
from ssblast_gemm.solver.planning import costs
from ssblast_gemm.solver.planning.costs import Approach, Problem, Profile
from ssblast_gemm.solver.planning.forecast import Evidence, Watch, evidence_of
from ssblast_gemm.solver.planning.methods import (
    CHOLESKY,
    LU,
    QR,
    SHIFTED_CHOLESKY,
    UNPIVOTED_LU,
    Method,
)
from ssblast_gemm.solver.planning.precisions import (
    DIGITS,
    FP32,
    FP64,
    NARROW_DIGITS,
    PRECISIONS,
    Precision,
)
from ssblast_gemm.solver.status import Cause, Code

_Result = TypeVar("_Result")
_SMALLEST_WITH_STANDBY = 8192
#: Below this order the library factors in float64, which needs no kernels to be compiled.
_SMALLEST_BLOCKED_FLOAT64 = 768
#: Below this order a look at the pivots costs more than it can save.
_SMALLEST_WATCHED = 2048
#: Past this order, the first pivots end a doomed attempt soon enough, and tell more.
_LARGEST_SKIPPED = 8192
#: Up to this coupling, a matrix is not expected to be hard for a low precision.
_SAFE_COUPLING = 2
#: From this many right-hand sides in all, more digits may pay on an easy matrix.
_FEWEST_FOR_DIGITS = 4
#: Better factors are chosen as if for this many more solves.
_LATER_SOLVES = 32
#: The next precision is chosen for a matrix this much harder than the evidence says.
_MARGIN = 8
#: Pivots that have ended one Cholesky usually let the next shed digits.
_SHARE_AFTER_SHEDDING = 0.75
#: Beyond this many steps, int8x3 on float32 takes over two more than fp16x2, and a matrix that is a
#: little harder than it looks loses all that the quicker updates gain.
_MOST_NARROW_STEPS = 8
#: No matrix that is harder has a solution in float64.
_HARDEST = 1e15


class Patience(NamedTuple):
    """Refinement may take ``steps``, and is judged by its rate after ``grace``."""

    steps: int = 200
    grace: int = 50


class Rung(NamedTuple):
    """One precision of the plan, and how to factor in it."""

    precision: Precision
    #: Each method is tried if the one before it breaks down while factoring.
    methods: tuple[Method, ...]
    #: Whether the blocked algorithm factors, and not a library.
    is_blocked: bool = False
    #: Whether these are float64 factors of A itself, and not of its Hermitian part.
    is_exact: bool = False
    patience: Patience = Patience()
    watch: Watch | None = None
    #: Whether Cholesky may go on in fewer digits once the matrix that is left has become small.
    sheds_digits: bool = False
    #: Whether a doubt under these factors stands. Only the library's float64 factors by the method
    #: that was asked for decide, so that the verdict is the same whatever was tried before.
    decides: bool = False
    #: Whether nothing can follow, so that its x stands, with a warning if need be.
    is_last: bool = False
    #: Whether the factors are those of an earlier matrix.
    is_inherited: bool = False
    #: The precisions whose kernels to get ready too, as a similar matrix of another size may take
    #: one of them. Empty where that would delay a quick solve for little.
    standby: tuple[Precision, ...] = ()
    #: Whether the plan starts here because an attempt in float32 would likely be lost.
    skips_float32: bool = False

    @property
    def method(self) -> Method:
        return self.methods[0]

    @property
    def approach(self) -> Approach:
        return Approach(self.precision, self.is_blocked, self.methods[0].searches)

    def is_final(self, code: Code | Cause, has_failed: bool, may_escalate: bool) -> bool:
        """Tells whether a verdict under these factors stands, or better ones must decide.

        ``has_failed`` is whether refinement has missed the bound. ``may_escalate`` is whether the
        caller lets a mere doubt about x lead to a higher precision.
        """
        if self.is_last or has_failed:
            return self.is_last
        if self.decides or code in (Code.FINE, Code.UNDERFLOWS, Code.OVERFLOWS):
            return True
        if code in (Code.UNSURE, Code.NEARLY_SINGULAR) or self.is_exact:
            return False
        return not (may_escalate or self.is_inherited)


class Situation(NamedTuple):
    """All that a plan depends on. ``problem.is_positive`` may be a guess."""

    device: DeviceInfo
    problem: Problem
    #: As ``Profile.rounded`` gives it.
    profile: Profile
    #: Whether Cholesky was noticed and not asked for, so that LU follows where it breaks down.
    is_guessed: bool = False
    #: False once the kernels that apply microscales have failed their check.
    microscales: bool = True

    def guessing(self, is_positive: bool) -> Situation:
        """Returns the situation with a guess that A is positive definite made, or taken back."""
        problem = self.problem._replace(is_positive=is_positive)
        profile = self.profile._replace(is_asymmetric=False)
        return self._replace(problem=problem, profile=profile, is_guessed=is_positive)

    def knowing(self, evidence: Evidence) -> Situation:
        """Returns the situation after a failure, in which the coupling is no longer believed."""
        hardness = max(self.profile.hardness, _MARGIN * evidence.hardness)
        profile = self.profile._replace(coupling=1e6, hardness=hardness)
        return self._replace(profile=profile.rounded())


_BEST_CASE = Profile(coupling=0.0, diagonal_leads=True)
_GENERAL_CASE = Profile(coupling=1e6, diagonal_leads=False)


@functools.lru_cache(maxsize=256)
def _padded(device: DeviceInfo, problem: Problem) -> Problem:
    """Rounds n up to whole panels where those set the time, so that neighbours share a plan."""
    is_padded = costs.suits_program(device, problem)
    return problem._replace(n=round_up(problem.n, 128)) if is_padded else problem


def _shared_by_neighbours(plan: Callable[..., _Result]) -> Callable[..., _Result]:
    """Caches a function of a situation, which it pads so that neighbouring orders share it."""
    cached = functools.lru_cache(maxsize=256)(plan)

    @functools.wraps(plan)
    def padding(situation: Situation, *others: Any) -> _Result:
        return cached(situation._replace(problem=_padded(*situation[:2])), *others)

    return padding


def runs_kernels(device: DeviceInfo) -> bool:
    """Tells whether the blocked factorization is worth planning for on this device."""
    return device.has_tensor_cores and not device.kernel_problem


def as_run(device: DeviceInfo, precision: Precision) -> Precision:
    """Returns the precision with the work array that suits the device."""
    is_narrow = precision is DIGITS[0] and runs_kernels(device) and costs.narrows_digits(device)
    return NARROW_DIGITS if is_narrow else precision


def _approach(situation: Situation, precision: Precision) -> Approach:
    device, problem, profile, *_ = situation
    library = Approach(precision, False, not problem.is_positive)
    blocked = Approach(precision, True, library.pivots and not profile.diagonal_leads)
    if problem.ranks:  # no library factors a share
        return blocked
    if precision is FP64 and costs.prefers_float64(device, problem):
        return blocked
    if precision is FP64 and runs_kernels(device) and problem.n >= _SMALLEST_BLOCKED_FLOAT64:
        return min(
            library, blocked, key=lambda each: costs.solve_seconds(device, problem, each, profile)
        )
    return blocked if precision.storage else library


def _seconds(situation: Situation, precision: Precision) -> float:
    device, problem, profile, *_ = situation
    return costs.solve_seconds(device, problem, _approach(situation, precision), profile)


def _candidates(situation: Situation) -> list[Precision]:
    """Lists the precisions that ``auto`` weighs for a first attempt, most accurate first."""
    device, problem, profile, _, microscales = situation
    if not runs_kernels(device):
        return [FP32]
    is_native = microscales and costs.has_block_scaling(device) and not problem.is_complex
    names = ["fp32", "fp16x2", "fp16", *(("mxfp8", "nvfp4") if is_native else ("fp8",))]
    # Digits need plentiful memory: for their float64 work array, or for that of the next attempt.
    memory = device.memory * (problem.ranks or 1)
    is_plentiful = 32 * problem.n**2 * (1 + problem.is_complex) < memory
    if problem.float64_fits and (is_plentiful or problem.is_streamed):
        has_many = problem.is_streamed or problem.columns * problem.solves >= _FEWEST_FOR_DIGITS
        names[2:2] = ["int8x6", "int8x5", "int8x4", "int8x3"] if has_many else ["int8x3"]
    rows = [as_run(device, PRECISIONS[name]) for name in names]
    is_easy = costs.expected_steps(problem.n, NARROW_DIGITS, profile) <= _MOST_NARROW_STEPS
    return [row for row in rows if is_easy or row is not NARROW_DIGITS]


def _paying(situation: Situation) -> dict[Precision, float]:
    """Returns the low precisions that are expected to beat float64, with their seconds."""
    device, problem, *_ = situation
    if costs.prefers_float64(device, problem):
        return {}
    limit = _seconds(situation, FP64) if problem.float64_fits else math.inf
    if device.is_gpu and not runs_kernels(device):
        limit *= 1.3  # where the two tie, float32 still halves the memory
    seconds = {each: _seconds(situation, each) for each in _candidates(situation)}
    # Digits save no memory, so they must save time clearly.
    return {each: time for each, time in seconds.items() if time < limit * (1 - 0.1 * each.is_wide)}


def _fastest(paying: dict[Precision, float]) -> Precision:
    """Picks the fastest. The signal can mislead, so a near tie goes to the earlier one."""
    return next((each for each in paying if paying[each] <= 1.03 * min(paying.values())), FP64)


@functools.lru_cache(maxsize=256)
def best_case(device: DeviceInfo, problem: Problem, asked: Precision | None) -> Approach:
    """Returns the first attempt for the easiest matrix of this shape, before A has been seen."""
    if (padded := _padded(device, problem)) != problem:
        return best_case(device, padded, asked)
    situation = Situation(device, problem, _BEST_CASE)
    return _approach(situation, as_run(device, asked) if asked else _fastest(_paying(situation)))


@functools.lru_cache(maxsize=256)
def gpu_is_faster(
    gpu: DeviceInfo, cpu: DeviceInfo, problem: Problem, asked: Precision | None
) -> bool:
    """Tells whether a matrix on the host is solved sooner on the GPU, with its transfer."""
    if asked and asked.storage:
        return not gpu.kernel_problem

    def best(device: DeviceInfo) -> float:
        situation = Situation(device, problem, _GENERAL_CASE)
        choices = [asked] if asked else [FP64, *_candidates(situation)]
        return min(_seconds(situation, each) for each in choices)

    return best(gpu) + costs.transfer_seconds(problem) < best(cpu)


def may_guess(situation: Situation, asked: Precision | None) -> bool:
    """Tells whether the choice of Cholesky is left to the plan."""
    return not (asked or situation.problem.is_positive)


@_shared_by_neighbours
def cholesky_pays(situation: Situation) -> bool:
    """Tells whether Cholesky would save more than checking that A is Hermitian costs."""
    device, problem, profile, *_ = situation
    positive = situation.guessing(True)
    if costs.prefers_float64(device, positive.problem):
        return profile.diagonal_leads and profile.coupling > _SAFE_COUPLING
    general, halved = (_seconds(each, _fastest(_paying(each))) for each in (situation, positive))
    check = 2 * costs.step_seconds(device, problem, Approach(FP64, True, False))
    return general - halved > check


def _methods(situation: Situation, approach: Approach) -> tuple[Method, ...]:
    if situation.is_guessed:
        return CHOLESKY, LU
    if situation.problem.is_positive:
        return (CHOLESKY,) if approach.precision is FP64 else (CHOLESKY, SHIFTED_CHOLESKY)
    return (LU,) if approach.pivots else (UNPIVOTED_LU, LU)


def float64_rungs(situation: Situation) -> tuple[Rung, ...]:
    """Returns the rungs that end every plan. The library has the last word on a breakdown.

    Across ranks the blocked algorithm has it, and there is no QR.
    """
    is_exact, patience = not situation.profile.is_asymmetric, Patience(steps=30, grace=4)
    approach = _approach(situation, FP64)
    methods = _methods(situation, approach)
    if situation.problem.ranks:
        last = Rung(FP64, (LU,), is_blocked=True, is_exact=True, is_last=True)
        first = Rung(FP64, methods[:1], True, is_exact, patience)
        return (last,) if first.method is LU else (first, last)
    rungs = [
        Rung(FP64, (LU,), is_exact=True, decides=True),
        Rung(FP64, (QR,), is_exact=True, is_last=True),
    ]
    if situation.problem.is_positive and not (situation.is_guessed and approach.is_blocked):
        decides = is_exact and not situation.is_guessed
        rungs.insert(0, Rung(FP64, (CHOLESKY,), False, is_exact, patience, decides=decides))
    if approach.is_blocked:
        rungs.insert(0, Rung(FP64, methods, True, is_exact, patience))
    return tuple(rungs)


def _rungs(situation: Situation, precision: Precision, is_asked: bool = False) -> tuple[Rung, ...]:
    if precision is FP64:
        return float64_rungs(situation)
    device, problem, profile, *_ = situation
    approach = _approach(situation, precision)
    rung = Rung(precision, _methods(situation, approach), approach.is_blocked)
    if is_asked or (precision.is_general and not problem.float64_fits):
        return (rung,)
    # Go on for as long as starting again in float64 would take.
    step = costs.step_seconds(device, problem, approach)
    steps = round(min(max(_seconds(situation, FP64) / problem.solves / step, 20), 200))
    is_watched = approach.is_blocked and precision.is_general and profile.coupling > _SAFE_COUPLING
    watch = Watch(problem.n, precision) if is_watched and problem.n >= _SMALLEST_WATCHED else None
    return (rung._replace(patience=Patience(steps, grace=4), watch=watch, sheds_digits=True),)


def _dooms_float32(situation: Situation) -> bool:
    """Tells whether an attempt in float32 would likely be lost, at a large part of the time."""
    device, problem, profile, is_guessed, _ = situation
    is_hard = problem.is_positive and profile.has_near_rows and not is_guessed
    is_small = problem.n <= _LARGEST_SKIPPED and problem.float64_fits
    return is_hard and is_small and runs_kernels(device)


@_shared_by_neighbours
def make_plan(situation: Situation, asked: Precision | None) -> tuple[Rung, ...]:
    """Plans the first attempt. ``plan_after`` gives what follows a low precision."""
    paying = {} if asked else _paying(situation)
    first = as_run(situation.device, asked) if asked else _fastest(paying)
    if not (asked or first.is_wide) and _dooms_float32(situation):
        evidence = evidence_of(None, situation.problem.n, first, is_doomed=False)
        rung, *later = plan_after(situation.knowing(evidence), first, False)
        return rung._replace(skips_float32=True), *later
    standby: tuple[Precision, ...] = ()
    if situation.problem.n >= _SMALLEST_WITH_STANDBY:
        others = (each for each in paying if each is not first and each.storage)
        standby = tuple(each for each in others if each.is_wide == first.is_wide)
    rung, *later = _rungs(situation, first, is_asked=bool(asked))
    return rung._replace(standby=standby), *later


@_shared_by_neighbours
def plan_after(situation: Situation, failed: Precision, is_measured: bool) -> tuple[Rung, ...]:
    """Plans the attempt after one in a low precision, by the least expected time."""
    if failed.is_general and costs.prefers_float64(*situation[:2], is_hard=True):
        return float64_rungs(situation)
    last_resort = _seconds(situation, FP64)

    def expected_seconds(precision: Precision) -> float:
        seconds = _seconds(situation, precision)
        if situation.problem.is_positive and precision in DIGITS:
            seconds *= _SHARE_AFTER_SHEDDING
        if precision is FP64 or is_measured or not failed.is_general or math.isinf(seconds):
            return seconds
        # The hardness is taken to be anywhere above the evidence, evenly in its logarithm.
        reach, least = 0.2 / precision.roundoff, max(situation.profile.hardness / _MARGIN, 1)
        return seconds + last_resort * max(math.log(_HARDEST / reach, _HARDEST / least), 0)

    choices = [FP32] if not runs_kernels(situation.device) else PRECISIONS.values()
    step = 16 if failed.is_general else 1
    if failed.is_general and not failed.is_wide and situation.problem.is_positive:
        # Pivots that sink into float32's rounding hide how far they fall, and Cholesky can shed a
        # spare digit.
        step *= 256
    better = [p for p in choices if p.is_general and step * p.roundoff < failed.roundoff]
    narrow = [] if situation.problem.float64_fits else [p for p in better if not p.is_wide]
    return _rungs(situation, min(narrow or [FP64, *better], key=expected_seconds))


def _quickest_wide(situation: Situation, choices: Iterable[Precision]) -> tuple[Rung, ...]:
    """Plans the quickest of float64 and the choices that have a float64 work array."""
    wide = [FP64, *(each for each in choices if each.is_wide)]
    return _rungs(situation, min(wide, key=lambda each: _seconds(situation, each)))


def plan_within(situation: Situation, roundoff: float) -> tuple[Rung, ...]:
    """Plans the quickest factors with at most the given roundoff, or else float64 ones."""
    choices = DIGITS if runs_kernels(situation.device) else ()
    return _quickest_wide(situation, (each for each in choices if each.roundoff <= roundoff))


@functools.lru_cache(maxsize=64)
def better_factors(situation: Situation, present: Rung) -> tuple[tuple[Rung, ...], float, float]:
    """Plans the factors for many more solves like the situation's.

    Returns their rungs, the seconds that they take, and the seconds that they save in one solve.
    """
    device, problem, profile, *_ = situation
    later = situation._replace(problem=problem._replace(solves=_LATER_SOLVES))
    rungs = _quickest_wide(later, _candidates(later))
    now, then = (
        costs.refinement_seconds(device, problem, rung.approach, profile)
        for rung in (present, rungs[0])
    )
    return rungs, costs.factor_seconds(device, problem, rungs[0].approach), now - then
