"""Where float64 is slow, int8x3 updates a float32 work array."""

import pytest
import torch

import ssblast_gemm as sg
from benchmarks.accuracy import errors
from benchmarks.families import make
from ssblast_gemm.detect import DeviceInfo
from ssblast_gemm.precompile import solver_sources
from ssblast_gemm.solver.matrix.placement import Route
from ssblast_gemm.solver.planning import costs
from ssblast_gemm.solver.planning.precisions import NARROW_DIGITS
from tests.support.emulator import emulated_gpu

pytestmark = pytest.mark.timeout(300)

CARDS = {
    "ada": DeviceInfo("RTX 4090", (8, 9), 24 << 30, 128, 99 << 10),
    "turing": DeviceInfo("RTX 2080 Ti", (7, 5), 11 << 30, 68, 64 << 10),
}


def is_in_narrow_digits(report):
    kernels = report.kernels and all("_digits_f32_" in name for name in report.kernels)
    return kernels and (report.precision, len(report.attempts)) == ("int8x3", 1)


def test_a_whole_solve_on_the_emulator():
    a, b = make("gaussian", 400), make("gaussian", 400, seed=1)[0]
    with emulated_gpu("sm_75", sm_count=2) as gpu:
        x, report = sg.solve(a, b, precision="int8x3", device=gpu.route(), return_report=True)
        assert set(gpu.launched) <= {source.name for source in solver_sources(0)}
    assert errors(a, x, b)["meets_contract"]
    assert is_in_narrow_digits(report) and report.iterations <= 5


@pytest.fixture(params=CARDS)
def route(request, monkeypatch):
    """Plans for a GeForce, and runs its kernels, with its float32 triangular solves."""
    monkeypatch.setenv("SSBLAST_GEMM_FAMILY", request.param)
    monkeypatch.setattr(costs, "widens_solves", lambda *_: False)
    return Route(torch.device("cuda", 0), False, CARDS[request.param])


def solved(route, family, n, **options):
    a = make(family, n, "cuda")
    b = torch.randn(n, generator=torch.Generator().manual_seed(1), dtype=a.dtype).cuda()
    x, report = sg.solve(a, b, device=route, return_report=True, **options)
    assert errors(a, x, b)["meets_contract"]
    return report


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "assume_a"), [("gaussian", "gen"), ("kernel", "gen"), ("kernel", "pos")]
)
def test_auto_takes_it_and_adds_at_most_two_steps_to_fp16x2(route, family, assume_a):
    digits, halves = (
        solved(route, family, 16384, precision=name, assume_a=assume_a)
        for name in ("auto", "fp16x2")
    )
    assert is_in_narrow_digits(digits)
    assert digits.iterations <= halves.iterations + 2


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "n"), [("gaussian", 16384), ("complex", 8192)])
def test_the_plan_foresees_its_steps_on_a_random_matrix(route, family, n):
    digits = solved(route, family, n, precision="int8x3")
    expected = costs.expected_steps(n, NARROW_DIGITS, costs.Profile(1e6, diagonal_leads=False))
    assert is_in_narrow_digits(digits) and digits.iterations <= expected + 2


@pytest.mark.gpu
def test_a_matrix_that_is_too_hard_for_it_gets_more_digits(route):
    report = solved(route, "jitter", 16384, assume_a="pos")
    assert report.precision in ("int8x4", "int8x5", "int8x6")
