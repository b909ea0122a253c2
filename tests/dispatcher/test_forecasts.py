"""The plan of a GPU with slow float64, carried out by the twins."""

import pytest
import torch

import ssblast_gemm as sg
from benchmarks.accuracy import errors
from benchmarks.families import make
from ssblast_gemm.detect import DeviceInfo
from ssblast_gemm.solver.dispatch import member
from ssblast_gemm.solver.factor.twin import TwinOperations
from ssblast_gemm.solver.matrix.passes import Passes
from ssblast_gemm.solver.matrix.placement import CPU, Route
from ssblast_gemm.solver.planning import plan
from ssblast_gemm.solver.refine.vectors import Vectors

N = 1280


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(plan, "_SMALLEST_WATCHED", 0)
    monkeypatch.setattr(plan, "cholesky_pays", lambda _: True)
    monkeypatch.setattr(member, "GpuPasses", lambda *_: Passes())
    monkeypatch.setattr(member, "GpuVectors", lambda *_: Vectors())
    monkeypatch.setattr(member, "GpuOperations", lambda _, *given, **__: TwinOperations(*given))


def attempts_on(a, **options):
    # So few SMs make arithmetic dear, as it is for a large matrix on a whole GPU.
    route, b = Route(CPU, False, DeviceInfo("card", (8, 9), 2**32, 1, 2**16)), a[:, :9].sum(dim=1)
    x, report = sg.solve(a, b, device=route, return_report=True, **options)
    assert errors(a, x, b)["meets_contract"]
    return report.attempts


@pytest.mark.parametrize(("family", "method"), [("jitter", "Cholesky"), ("cond1e10", "LU")])
def test_float32_is_given_up_early_for_digits_that_then_suffice(family, method):
    first, second = attempts_on(make(family, N))
    # On such a card, int8x3 has a float32 work array too.
    assert first.precision in ("fp16x2", "int8x3") and "pivots fall too far" in first.outcome
    assert second.precision.startswith("int8") and second.method == method


def test_the_survey_spares_a_definite_matrix_with_near_rows_the_lost_attempt():
    a = make("jitter", N)
    a[1], a[:, 1] = a[0].clone(), a[0].clone()
    a[1, 1], a[0, 1], a[1, 0] = 1 + 1e-6, 1, 1
    (only,) = attempts_on(a, assume_a="pos")
    assert only.precision == "int8x6"
    assert attempts_on(make("kernel", N), assume_a="pos")[0].precision in ("fp16x2", "int8x3")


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
