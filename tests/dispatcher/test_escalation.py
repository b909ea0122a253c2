"""The dispatcher, with factors that fail on cue."""

import pytest
import torch
from numpy.linalg import LinAlgError
from scipy.linalg import LinAlgWarning

import ssblast_gemm as sg
from benchmarks.families import make
from ssblast_gemm.solver.dispatch.member import Member
from ssblast_gemm.solver.refine.attempt import Factored
from ssblast_gemm.solver.solver import Keeps, Solver
from ssblast_gemm.solver.status import Breakdown, Cause, Code
from ssblast_gemm.solver.validate import check_request
from tests.support.cued import CuedFactors, dense

N = 300
A = make("dominant", N)
B = A.sum(dim=1)


def raising(error):
    def cue(_):
        raise error

    return cue


CUES = {
    "good": CuedFactors,
    "useless": lambda a: CuedFactors(make("gaussian", N)),
    "NaN": lambda a: CuedFactors(a * torch.nan),
    "breaks": raising(Breakdown(Cause.ZERO_PIVOT)),
    "breaks late": lambda a: CuedFactors(a, Cause.ZERO_PIVOT),
    "singular": raising(Breakdown(Code.SINGULAR, 7, N)),
}


@pytest.fixture
def dispatcher_on(monkeypatch):
    """Returns a solver whose factors follow the cues, and the attempts that it makes."""

    def solver_for(*cues):
        cues, tried = iter(cues), []

        def factor(member, *_):
            if member.factored is None:
                rung = member.ladder.rung
                tried.append(f"{rung.precision.name} {rung.method.name}")
                member.factored = Factored(CUES[next(cues)](dense(member.scaling.scaled)))
            return member.factored

        monkeypatch.setattr(Member, "factor", factor)
        return Solver(check_request(A, "fp16", "gen", "cpu"), Keeps.FOR_DERIVATIVES), tried

    return solver_for


def solve(solver, trans="N", fallback=True):
    return solver.solve(A, B, solver.request.for_solve(trans, None, fallback, True))


UNPIVOTED = "fp16 LU without pivoting"


@pytest.mark.parametrize(
    ("cues", "expected"),
    [
        (["good"], [UNPIVOTED]),
        (["breaks", "good"], [UNPIVOTED, "fp16 LU"]),
        (["breaks late", "good"], [UNPIVOTED, "fp16 LU"]),
        (["breaks", "breaks", "good"], [UNPIVOTED, "fp16 LU", "fp64 LU"]),
        (["useless", "good"], [UNPIVOTED, "fp64 LU"]),
        (["NaN", "useless", "good"], [UNPIVOTED, "fp64 LU", "fp64 QR"]),
        (["useless", "breaks", "good"], [UNPIVOTED, "fp64 LU", "fp64 QR"]),
    ],
)
def test_a_breakdown_changes_the_method_and_a_miss_the_precision(dispatcher_on, cues, expected):
    dispatcher, tried = dispatcher_on(*cues)
    x, report = solve(dispatcher)
    assert tried == expected == [f"{each.precision} {each.method}" for each in report.attempts]
    assert [each.outcome == "converged" for each in report.attempts] == [c == "good" for c in cues]
    assert (x - 1).abs().max() < 1e-14


def test_later_solves_keep_the_rung_that_was_reached(dispatcher_on):
    dispatcher, tried = dispatcher_on("useless", "good")
    first, second = solve(dispatcher)[1], solve(dispatcher, "T")[1]
    assert len(tried) == 2
    assert first.attempts == second.attempts


def test_without_fallback_only_the_method_may_change(dispatcher_on):
    dispatcher, tried = dispatcher_on("breaks", "useless", "good")
    with pytest.raises(sg.ConvergenceError, match="fp16 LU: "):
        solve(dispatcher, fallback=False)
    assert len(tried) == 2
    assert solve(dispatcher)[1].precision == "fp64"


def test_the_last_rung_doubts_or_raises(dispatcher_on):
    dispatcher, _ = dispatcher_on("useless", "useless", "useless")
    with pytest.warns(LinAlgWarning, match="bound was missed"):
        solve(dispatcher)
    with pytest.raises(LinAlgError, match="not finite"):
        solve(dispatcher_on("NaN", "NaN", "NaN")[0])


def test_float64_factors_have_the_last_word_on_a_well_scaled_matrix(dispatcher_on):
    dispatcher, tried = dispatcher_on("useless", "singular")
    with pytest.raises(LinAlgError, match="pivot 7 of"):
        solve(dispatcher)
    assert len(tried) == 2
