import shutil

import pytest

from examples import (
    differentiable_solve,
    emitted_kernel,
    gaussian_process,
    helmholtz,
    newton,
    nvfp4_linear,
)

needs_nvcc = pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")


def test_helmholtz_converges_to_the_series_solution():
    coarse, fine = helmholtz.main(200), helmholtz.main(800)
    assert fine < min(1e-3, coarse / 3)


def test_gaussian_process_averages_the_noise_away():
    noise, error, coverage = gaussian_process.main(600)
    assert noise == pytest.approx(gaussian_process.NOISE, rel=0.1)
    assert error < gaussian_process.NOISE / 2
    assert coverage > 0.8


def test_newton_reaches_the_known_mean():
    assert newton.main(400) < 1e-13


def test_gradients_recover_the_albedos():
    assert differentiable_solve.main(60) < 1e-5


def test_nvfp4_layer_has_the_error_of_four_bits():
    # Each operand is rounded by about 10%, independently.
    assert 0.1 < nvfp4_linear.main(256) < 0.16


@needs_nvcc
def test_the_cpp_caller_links(tmp_path):
    assert b"mm_s8_256_384_512" in emitted_kernel.build(tmp_path, "sm_90a").read_bytes()


@needs_nvcc
@pytest.mark.gpu
def test_the_cpp_caller_gets_the_exact_product(tmp_path, capfd):
    emitted_kernel.main(tmp_path)
    assert "98304 of 98304" in capfd.readouterr().out
