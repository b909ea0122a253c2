"""Solves with one wait, on the guess that A needs the same attempt as the last matrix like it.

The attempt is queued before its survey is read. It stands only if the survey and the pivots would
have led the dispatcher to the very same launches, so a guess changes the time and never x.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Hashable
from typing import NamedTuple

import torch

from ssblast_gemm.detect import DeviceInfo
from ssblast_gemm.gemm.updates import forced_family
from ssblast_gemm.runtime import LaunchCache, current_stream, workspace
from ssblast_gemm.solver.dispatch.member import Member
from ssblast_gemm.solver.factor.blocked import LARGEST_WITH_LATE_LOOKS, Job, Looks
from ssblast_gemm.solver.factor.rounding import outer_scales
from ssblast_gemm.solver.gpu.program import Program
from ssblast_gemm.solver.gpu.rounds import Rounds, Shape
from ssblast_gemm.solver.gpu.updates import runs_as_stored
from ssblast_gemm.solver.matrix import equilibrate
from ssblast_gemm.solver.matrix.equilibrate import Scales
from ssblast_gemm.solver.matrix.matrix import Matrix
from ssblast_gemm.solver.matrix.survey import Survey
from ssblast_gemm.solver.planning import plan
from ssblast_gemm.solver.planning.costs import Problem, Profile, has_few_columns
from ssblast_gemm.solver.planning.ladder import Ladder, Schedule
from ssblast_gemm.solver.planning.plan import Rung, Situation
from ssblast_gemm.solver.planning.precisions import DIGITS, Precision
from ssblast_gemm.solver.status import Breakdown, Limits, limits_for, rounding_asymmetry
from ssblast_gemm.solver.validate import Request

#: A wrong guess wastes an attempt. So after each, the next waits four times as long, up to this
#: many solves.
_LONGEST_PAUSE = 64


@dataclasses.dataclass
class _Habit:
    """What a program's matrices of one kind and rough size have been like."""

    scales: Scales
    profile: Profile
    looks_hermitian: bool
    steps: int
    #: The dispatcher's solves that are to go well before the next guess, and after the last miss.
    pause: int = 0
    last_pause: int = 0


_habits: LaunchCache[Hashable, _Habit] = LaunchCache(64)


def _kind(gpu: int | None, n: int, dtype: torch.dtype, request: Request) -> Hashable:
    precision = request.precision and request.precision.name
    return gpu, n.bit_length(), dtype, request.is_positive, precision


@functools.lru_cache(maxsize=256)
def _first_attempt(
    situation: Situation, looks_hermitian: bool, asked: Precision | None, tol: float | None
) -> tuple[Rung, Schedule] | None:
    """Plans as the dispatcher does. Returns None unless a program can do all of the attempt."""
    if looks_hermitian and plan.may_guess(situation, asked) and plan.cholesky_pays(situation):
        situation = situation.guessing(True)
    ladder = Ladder.planned(situation, asked)
    rung = ladder.rung
    may_shed = rung.sheds_digits and rung.method.is_hermitian and rung.precision in DIGITS[1:]
    if situation.profile.is_sparse or not rung.is_blocked or may_shed:
        return None
    schedule = ladder.schedule(situation.problem.columns + 1, tol, False, True)
    return rung, schedule.with_probe()


def note(member: Member, request: Request, steps: int) -> None:
    """Remembers a matrix whose first attempt the device has refined and found fine."""
    matrix, scaling = member.matrix, member.scaling
    scales = Scales.ROWS if scaling.scaled.columns is None else Scales.BALANCED
    if scaling.is_copy or (scales is Scales.BALANCED and member.ladder.situation.is_guessed):
        return
    scales = Scales.DIAGONAL if request.is_positive else scales
    seen = scales, scaling.profile, scaling.survey.looks_hermitian > 0, steps
    habit = _habits.keep(_kind(matrix.gpu, matrix.n, matrix.dtype, request), _Habit(*seen))
    habit.scales, habit.profile, habit.looks_hermitian, habit.steps = seen
    habit.pause = max(habit.pause - 1, 0)


class _Attempt(NamedTuple):
    """All that decides an attempt's launches."""

    scales: Scales
    rung: Rung
    schedule: Schedule
    outer_scales: tuple[float, float]

    def factors_as(self, other: _Attempt) -> bool:
        """Tells whether the two differ at most in how they refine."""
        return self._replace(schedule=other.schedule) == other


class _Planner(NamedTuple):
    """Turns what is seen of a matrix into the first attempt for one call."""

    gpu: DeviceInfo
    problem: Problem
    request: Request

    def plan(
        self, scales: Scales, profile: Profile, looks_hermitian: bool
    ) -> tuple[_Attempt, Job] | None:
        situation, request = Situation(self.gpu, self.problem, profile.rounded()), self.request
        if not (
            found := _first_attempt(situation, looks_hermitian, request.precision, request.tol)
        ):
            return None
        rung, schedule = found
        job = Job(rung.precision, rung.method, profile, rung.watch, looks=Looks.LATER)
        return _Attempt(scales, rung, schedule, outer_scales(job)), job

    def due(self, first: Survey, last: Survey, asymmetry: float) -> _Attempt | None:
        """Returns the attempt that the dispatcher would make after these surveys, or None."""
        n, is_positive = self.problem.n, self.problem.is_positive
        scales = equilibrate.scales_due(first, n, is_positive)
        if not (scales and asymmetry <= rounding_asymmetry(n) and last.norm < math.inf):
            return None
        found = self.plan(scales, equilibrate.profile_of(last, n), last.looks_hermitian > 0)
        if not found:
            return None
        # A matrix that turns out to be Hermitian is scaled again, unless its scales are even.
        is_noticed = found[1].method.is_hermitian and not is_positive
        return None if is_noticed and not equilibrate.has_even_scales(last) else found[0]


class _Call(NamedTuple):
    """What a call must share with the last, for all of its launches to serve again."""

    problem: Problem
    pitch: int
    tol: float | None
    limits: Limits


class _Guess:
    """An attempt that is queued as it is made, and may be queued again."""

    def __init__(self, program: Program, matrix: Matrix, attempt: _Attempt, call: _Call) -> None:
        """``program`` has been queued for that matrix."""
        self.program, self.attempt, self.call = program, attempt, call
        shape = Shape(call.problem.columns, True, False, False, attempt.schedule, call.limits)
        self.rounds = program.rounds(matrix.entries, shape)

    def solve(
        self, b: torch.Tensor, steps: int, planner: _Planner
    ) -> tuple[torch.Tensor, int] | None:
        """Refines, waits and checks the guess. Returns x and its steps, if x stands."""
        looks, first = self.program.looks, self.program.first_survey
        for look in looks:
            look.send()
        first = None if first is None else first.to("cpu", non_blocking=True)
        x = self.rounds.begin(b, steps)
        reading = self.rounds.read()

        last = Survey(*reading.survey[:])
        due = planner.due(
            last if first is None else Survey(*first.tolist()), last, reading.asymmetry
        )
        try:
            for look in looks:
                look.check()
        except Breakdown:
            return None
        if due != self.attempt or any(look.wants_full_search for look in looks[:-1]):
            return None
        columns = self.rounds.finish(reading)
        return None if any(c.code for c in columns) else (x, max(c.steps for c in columns))


def solve(
    matrix: Matrix, problem: Problem, request: Request, b: torch.Tensor
) -> torch.Tensor | None:
    """Solves for the contiguous rows of b. Returns None if there is no guess, or it is wrong."""
    a, gpu, n = matrix.entries, matrix.gpu or 0, problem.n
    habit = _habits.get(kind := _kind(gpu, n, a.dtype, request))
    is_served = has_few_columns(matrix.info, problem) and n <= LARGEST_WITH_LATE_LOOKS
    if not (habit and is_served and matrix.is_resident) or habit.pause or matrix.is_transposed:
        return None
    planner = _Planner(matrix.info, problem, request)
    call = _Call(problem, a.stride(0), request.tol, limits_for(n, request.tol, request.is_float32))
    key = kind, current_stream(gpu), forced_family()
    guess, put_back = workspace.take(key) or (None, None)
    if guess and guess.call == call:
        guess.program.repeat(a, guess.rounds)
    else:
        planned = planner.plan(habit.scales, habit.profile, habit.looks_hermitian)
        if not (planned and runs_as_stored(gpu, planned[1].precision)):
            return None
        attempt, job = planned
        if guess and guess.attempt.factors_as(attempt) and guess.program.fits(matrix):
            program = guess.program
            program.repeat_for_neighbour(matrix)
        else:
            guess = put_back = None  # which frees its workspace for the new program
            program = Program(matrix, attempt.scales, job)
        guess, put_back = _Guess(program, matrix, attempt, call), None

    if not (solved := guess.solve(b, habit.steps, planner)):
        habit.pause = habit.last_pause = min(4 * habit.last_pause or 1, _LONGEST_PAUSE)
        return None
    x, habit.steps = solved
    habit.last_pause //= 2
    if put_back:
        put_back(guess)
    elif guess.program.can_repeat:
        workspace.leave(key, guess, [*guess.program.arrays, *guess.rounds.arrays])
    return x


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
    limits = limits_for(matrix.n, request.tol, request.is_float32)
    if shape != Shape(columns, False, transposed, matrix.is_callers, shape.schedule, limits):
        return None
    member.reconsider(columns)
    if not member.factored:
        return None
    x = rounds.begin(b, member.factored.fewest_steps)
    return None if any(each.code for each in rounds.finish(rounds.read())) else x
