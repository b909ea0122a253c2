"""Solves with one wait, on the guess that A needs the same attempt as the last matrix like it.

The attempt is queued before its survey is read. It stands only if the survey and the pivots would
have led the dispatcher to the very same launches, so a guess changes the time and never x.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from ssblast_gemm.gemm.updates import forced_family
from ssblast_gemm.runtime import LaunchCache, current_stream, workspace
from ssblast_gemm.solver.dispatch.member import Member
from ssblast_gemm.solver.factor.blocked import LARGEST_WITH_LATE_LOOKS, Job, Looks
from ssblast_gemm.solver.factor.rounding import outer_scales
from ssblast_gemm.solver.gpu.program import Program, Scales
from ssblast_gemm.solver.gpu.rounds import Rounds, Shape
from ssblast_gemm.solver.gpu.updates import runs_as_stored
from ssblast_gemm.solver.matrix import equilibrate
from ssblast_gemm.solver.matrix.matrix import Matrix
from ssblast_gemm.solver.matrix.passes import Survey
from ssblast_gemm.solver.planning import plan
from ssblast_gemm.solver.planning.costs import PROGRAM_VECTORS, Problem, Profile
from ssblast_gemm.solver.planning.ladder import Ladder, Schedule
from ssblast_gemm.solver.planning.plan import Rung, Situation
from ssblast_gemm.solver.planning.precisions import Precision
from ssblast_gemm.solver.status import Breakdown, limits_for, rounding_asymmetry
from ssblast_gemm.solver.validate import Request

#: A wrong guess wastes an attempt. So after each, the next waits four times as long, up to this
#: many solves.
_LONGEST_PAUSE = 64


@dataclasses.dataclass
class _Habit:
    """What a program's matrices of one kind and rough size have been like."""

    profile: Profile
    looks_hermitian: bool
    steps: int
    #: The dispatcher's solves that are to go well before the next guess, and after the last miss.
    pause: int = 0
    last_pause: int = 0


_habits: LaunchCache[Hashable, _Habit] = LaunchCache(64)


class _Attempt(NamedTuple):
    """All that a plan leaves to an attempt's launches."""

    rung: Rung
    schedule: Schedule
    outer_scales: tuple[float, float] = (1.0, 1.0)


class _Guess(NamedTuple):
    """An attempt that has been queued, and may be again."""

    attempt: _Attempt
    program: Program
    rounds: Rounds


def _kind(gpu: int | None, n: int, dtype: torch.dtype, request: Request) -> Hashable:
    precision = request.precision and request.precision.name
    return gpu, n.bit_length(), dtype, request.is_positive, precision


@functools.lru_cache(maxsize=256)
def _first_attempt(
    situation: Situation, looks_hermitian: bool, asked: Precision | None, tol: float | None
) -> _Attempt | None:
    """Plans as the dispatcher does. Returns None unless a program can do all of the attempt."""
    if looks_hermitian and plan.may_guess(situation, asked) and plan.cholesky_pays(situation):
        situation = situation.guessing(True)
    ladder = Ladder.planned(situation, asked)
    if situation.profile.is_sparse or not ladder.rung.is_blocked:
        return None
    return _Attempt(ladder.rung, ladder.schedule(situation.problem.columns + 1, tol, False, True))


def note(matrix: Matrix, request: Request, survey: Survey, steps: int) -> None:
    """Remembers a matrix whose first attempt the device has refined and found fine."""
    if equilibrate.is_scaled_at_once(survey, matrix.n, request.is_positive):
        seen = equilibrate.profile_of(survey, matrix.n), survey.looks_hermitian > 0, steps
        habit = _habits.keep(_kind(matrix.gpu, matrix.n, matrix.dtype, request), _Habit(*seen))
        habit.profile, habit.looks_hermitian, habit.steps = seen
        habit.pause = max(habit.pause - 1, 0)


def _planned(
    matrix: Matrix, problem: Problem, request: Request, profile: Profile, looks_hermitian: bool
) -> tuple[_Attempt, Job] | None:
    situation = Situation(matrix.info, problem, profile.rounded())
    if not (attempt := _first_attempt(situation, looks_hermitian, request.precision, request.tol)):
        return None
    rung, schedule, _ = attempt
    job = Job(rung.precision, rung.method, profile, rung.watch, looks=Looks.LATER)
    return _Attempt(rung, schedule, outer_scales(job)), job


def solve(
    matrix: Matrix, problem: Problem, request: Request, b: torch.Tensor
) -> torch.Tensor | None:
    """Solves for the contiguous rows of b. Returns None if there is no guess, or it is wrong."""
    a, gpu, n = matrix.entries, matrix.gpu or 0, problem.n
    habit = _habits.get(kind := _kind(gpu, n, a.dtype, request))
    is_served = 0 < problem.columns < PROGRAM_VECTORS and n <= LARGEST_WITH_LATE_LOOKS
    if not (habit and is_served and matrix.is_resident) or habit.pause or matrix.is_transposed:
        return None
    asked = problem.columns, request.tol, request.is_float32
    key = kind, n, a.stride(0), asked, current_stream(gpu), forced_family()
    place = workspace.place_of(key)
    try:
        guess = place.pop()
    except IndexError:
        if not (guess := _queued(matrix, problem, request, habit)):
            return None
        is_new = True
    else:
        guess.program.repeat(a, guess.rounds)
        is_new = False
    for look in guess.program.looks:
        look.send()
    x = guess.rounds.begin(b, habit.steps)
    reading = guess.rounds.read()

    if _was_due(guess, reading, matrix, problem, request):
        columns = guess.rounds.finish(reading)
        if not any(each.code for each in columns):
            habit.steps = max(each.steps for each in columns)
            habit.last_pause //= 2
            if not is_new:
                place.append(guess)
            elif guess.program.can_repeat:
                workspace.leave(key, guess, [*guess.program.arrays, *guess.rounds.arrays])
            return x
    habit.pause = habit.last_pause = min(4 * habit.last_pause or 1, _LONGEST_PAUSE)
    return None


def _queued(matrix: Matrix, problem: Problem, request: Request, habit: _Habit) -> _Guess | None:
    planned = _planned(matrix, problem, request, habit.profile, habit.looks_hermitian)
    if not (planned and runs_as_stored(matrix.gpu or 0, planned[1].precision)):
        return None
    (attempt, job), limits = planned, limits_for(problem.n, request.tol, request.is_float32)
    program = Program(matrix, Scales.DIAGONAL if problem.is_positive else Scales.ROWS, job)
    shape = Shape(problem.columns, True, False, False, attempt.schedule, limits)
    return _Guess(attempt, program, program.rounds(matrix.entries, shape))


def _was_due(
    guess: _Guess, reading: Any, matrix: Matrix, problem: Problem, request: Request
) -> bool:
    """Tells whether the dispatcher would have made the same launches, had it seen all in time."""
    survey, n, looks = Survey(*reading.survey), problem.n, guess.program.looks
    is_noticed = guess.attempt.rung.method.is_hermitian and not problem.is_positive
    if not (
        equilibrate.is_scaled_at_once(survey, n, problem.is_positive)
        and reading.asymmetry <= rounding_asymmetry(n)
        and (equilibrate.has_even_scales(survey) or not is_noticed)
    ):
        return False
    profile = equilibrate.profile_of(survey, n)
    due = _planned(matrix, problem, request, profile, survey.looks_hermitian > 0)
    try:
        for look in looks:
            look.check()
    except Breakdown:
        return False
    is_steered = any(look.wants_full_search for look in looks[:-1])
    return due is not None and due[0] == guess.attempt and not is_steered


def solve_again(
    member: Member, request: Request, b: torch.Tensor, columns: int
) -> torch.Tensor | None:
    """Repeats the last refinement on kept factors, if it suits. Returns None unless x is fine."""
    if not member.factored or member.ladder.rung.is_inherited:
        return None
    rounds, matrix = member.factored.rounds, member.matrix
    if not isinstance(rounds, Rounds):
        return None
    shape, transposed = rounds.shape, (request.op in "TH") != matrix.is_transposed
    asked = (
        columns,
        transposed,
        matrix.is_callers,
        limits_for(matrix.n, request.tol, request.is_float32),
    )
    if (shape.columns, shape.transposed, shape.takes_checksum, shape.limits) != asked:
        return None
    member.reconsider(columns)
    if not member.factored:
        return None
    x = rounds.begin(b, member.factored.fewest_steps)
    return None if any(each.code for each in rounds.finish(rounds.read())) else x
