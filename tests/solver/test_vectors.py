"""The fused vector kernels against their torch twins."""

import numpy as np
import pytest
import torch

from benchmarks.families import make
from ssblast_gemm.solver.gpu.vectors import GpuVectors
from ssblast_gemm.solver.vectors import Vectors

pytestmark = pytest.mark.timeout(120)


@pytest.fixture(params=["gaussian", "complex"])
def vectors(request, kernel_device):
    """Makes (count, n) random vectors, for n up to 700."""
    rows = iter(make(request.param, 700, kernel_device))
    return lambda count, n: torch.stack([next(rows)[:n] for _ in range(count)])


def both(like):
    return Vectors(), GpuVectors(0, like.is_complex())


@pytest.mark.parametrize("n", [1, 700])
def test_scaling_is_exact_over_the_whole_range(vectors, n):
    b = vectors(4, n)
    b[1] *= 2.0**1000
    b[2] *= 2.0**-1060
    b[3] = 0
    exponents = torch.arange(n, device=b.device) % 7 * 100 - 300
    twin, fused = both(b)
    scaled, shifts = fused.scale(b, exponents)
    torch.testing.assert_close((scaled, shifts), twin.scale(b, exponents), rtol=0, atol=0)
    x, largest = fused.unscale(scaled, -exponents, shifts)
    assert torch.equal(x, b)
    np.testing.assert_array_equal(largest, twin.unscale(scaled, -exponents, shifts)[1])


def test_an_overflow_or_a_nan_shows_in_the_largest_parts(vectors):
    y = vectors(2, 700)
    y[0, 600], y[1, 5] = 2.0**100, np.nan
    zeros = torch.zeros(700, dtype=torch.int64, device=y.device)
    for operations in both(y):
        of_x, of_y = operations.unscale(y, zeros, zeros[:2, None] + 1000)[1]
        assert not np.isfinite(of_x).any()
        np.testing.assert_array_equal(of_y, [2.0**100, np.nan])


@pytest.mark.parametrize(("n", "room"), [(7, 7), (700, 10), (70, 61)])
def test_the_basis_is_orthonormal_and_spans_nearly_equal_vectors(vectors, n, room):
    given = vectors(2, n) + 1e-9 * torch.stack([vectors(2, n) for _ in range(room)])
    for operations in both(given):
        basis, coefficients = torch.empty_like(given), given.new_zeros((2, room, room))
        for known, w in enumerate(given):
            operations.orthogonalize(w, basis, coefficients, known)
        basis = basis.transpose(0, 1)
        assert (basis @ basis.mH - torch.eye(room, device=basis.device)).abs().max() < 1e-14
        assert (coefficients @ basis - given.transpose(0, 1)).abs().max() < 1e-14


@pytest.mark.parametrize("n", [1, 700])
def test_measured_sizes(vectors, n):
    residual, y, correction, b, terms = (vectors(4, n) for _ in range(5))
    magnitudes, weights = terms.abs(), vectors(2, n).abs()
    y[1, -1] = residual[1, 0] = np.nan
    residual[2] = b[2] = magnitudes[2] = 0
    correction[3] *= 1e-300
    twin, fused = (
        operations.measure(residual, y, correction, b, magnitudes, weights)
        for operations in both(b)
    )
    np.testing.assert_allclose(fused, twin, rtol=1e-14)
    assert np.isnan(fused.componentwise[1]) and fused.componentwise[2] == 0
