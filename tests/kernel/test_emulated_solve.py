"""Whole solves through the GPU's host code and kernels, on the emulator."""

from unittest import mock

import pytest
import torch

import ssblast_gemm as sg
from benchmarks.accuracy import errors
from benchmarks.families import make
from ssblast_gemm.precompile import solver_sources
from ssblast_gemm.solver.gpu.vectors import GpuVectors
from tests.support.emulator import emulated_gpu


@pytest.fixture
def gpu():
    with emulated_gpu("sm_90a") as emulated:
        yield emulated


@pytest.mark.parametrize(
    ("family", "precision", "assume_a", "gemm", "first_step"),
    [
        ("dominant", "fp8", "gen", "e4m3", "factor_diagonal"),
        ("scaled", "fp16x2", "gen", "f16x2", "factor_panel"),
        ("kernel", "fp16x2", "pos", "f16x2", "factor_diagonal"),
    ],
)
def test_solve(gpu, family, precision, assume_a, gemm, first_step):
    a, b = make(family, 270), make("gaussian", 270, seed=1)[0]
    x, report = sg.solve(
        a, b, precision=precision, assume_a=assume_a, device=gpu.route(), return_report=True
    )
    assert errors(a, x, b)["meets_contract"]
    assert (report.precision, len(report.attempts)) == (precision, 1)
    assert report.iterations <= 7
    assert report.kernels and all(gemm in name for name in report.kernels)
    assert any(name.startswith(first_step) for name in gpu.launched)
    assert set(gpu.launched) <= {source.name for source in solver_sources(0)}


@pytest.mark.parametrize("family", ["gaussian", "complex"])
def test_float64_factors_take_no_residual_for_the_probe(gpu, family):
    a, b = make(family, 70), make(family, 70, seed=1)[:, :3]
    factors = sg.factorize(a, precision="fp64", device=gpu.route())
    assert not any(name.startswith("measure_vectors") for name in gpu.launched)
    for x in (factors.solve(b), sg.solve(a, b, precision="fp64", device=gpu.route())):
        assert errors(a, x, b)["meets_contract"]
    assert any(name.startswith("measure_vectors") for name in gpu.launched)


@pytest.mark.parametrize("family", ["gaussian", "complex"])
def test_one_small_singular_value_costs_few_steps(gpu, family):
    left, values, right = torch.linalg.svd(make(family, 200))
    values[-1] = 2e-6 * values[0]
    a, b = (left * values) @ right, make(family, 200, seed=1)[0]
    x, report = sg.solve(a, b, precision="fp16x2", device=gpu.route(), return_report=True)
    assert errors(a, x, b)["meets_contract"]
    assert report.iterations <= 5


def test_an_interrupted_solve_leaves_no_checksum_behind(gpu):
    a = make("gaussian", 70)
    factors = sg.factorize(a, precision="fp64", device=gpu.route())
    with (
        mock.patch.object(GpuVectors, "unscale", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        factors.solve(a[0].clone())
    a[3, 4] += 1
    with pytest.raises(ValueError, match="A has changed"):
        factors.slogdet()
