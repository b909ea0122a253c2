"""The plan of a GPU with slow float64, carried out by the twins."""

import pytest
import torch

from benchmarks.accuracy import errors
from benchmarks.families import make
from ssblast_gemm.detect import DeviceInfo, describe_cpu
from ssblast_gemm.solver import dispatch
from ssblast_gemm.solver.backend import Backend
from ssblast_gemm.solver.dispatch import Demand, Dispatcher
from ssblast_gemm.solver.planning import plan
from ssblast_gemm.solver.planning.costs import Problem
from ssblast_gemm.solver.report import Stopwatch

N = 1280


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(plan, "_SMALLEST_WATCHED", 0)
    monkeypatch.setattr(dispatch, "cholesky_pays", lambda _: True)


def attempts_on(a):
    backend, b = Backend(a, describe_cpu()), a[:, :9].sum(dim=1)
    # So few SMs make arithmetic dear, as it is for a large matrix on a whole GPU.
    backend.info = DeviceInfo("card", (8, 9), 2**32, 1, 2**16)
    answer = Dispatcher(backend, Problem(N), None).solve(b[None], Demand(Stopwatch(True)))
    assert errors(a, answer.x[0], b)["meets_contract"]
    return answer.report.attempts


@pytest.mark.parametrize(("family", "method"), [("jitter", "Cholesky"), ("cond1e10", "LU")])
def test_float32_is_given_up_early_for_digits_that_then_suffice(family, method):
    first, second = attempts_on(make(family, N))
    assert first.precision == "fp16x2" and "pivots fall too far" in first.outcome
    assert second.precision.startswith("int8") and second.method == method


def uneven(a):
    units = 2.0 ** (torch.arange(N) % 9)
    return a * units * units[:, None]


def with_one_entry_changed(a):
    a[700, 3] += 0.01
    return a


@pytest.mark.parametrize(
    ("change", "methods"),
    [
        (lambda a: a, ["Cholesky"]),
        (uneven, ["Cholesky"]),
        (with_one_entry_changed, ["LU without pivoting"]),
        (lambda a: a - 0.5 * torch.eye(N), ["Cholesky", "LU"]),
    ],
    ids=["definite", "uneven", "not Hermitian", "indefinite"],
)
def test_a_guess_of_cholesky_changes_no_outcome(change, methods):
    assert [attempt.method for attempt in attempts_on(change(make("kernel", N)))] == methods
