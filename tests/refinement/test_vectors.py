"""The fused vector kernels against their torch twins."""

import numpy as np
import pytest
import torch

from benchmarks.families import make
from ssblast_gemm.solver.gpu.vectors import GpuVectors
from ssblast_gemm.solver.refine.vectors import Exponents, Vectors

pytestmark = pytest.mark.timeout(120)


@pytest.fixture(params=["gaussian", "complex"])
def vectors(request, kernel_device):
    """Makes (count, n) random vectors, for n up to 700."""
    rows = iter(make(request.param, 700, kernel_device))
    return lambda count, n: torch.stack([next(rows)[:n] for _ in range(count)])


def both(like):
    return Vectors(), GpuVectors(0, like.is_complex())


@pytest.fixture
def quick(vectors):
    return both(vectors(1, 1))[1]


@pytest.mark.parametrize("n", [1, 700])
def test_scaling_is_exact_over_the_whole_range(vectors, quick, n):
    b = vectors(4, n)
    b[1] *= 2.0**1000
    b[2] *= 2.0**-1060
    b[3] = 0
    exponents = torch.arange(n, device=b.device) % 7 * 100 - 300
    twin = Vectors()
    scaled, shifts = quick.scale(b, exponents)
    torch.testing.assert_close((scaled, shifts), twin.scale(b, exponents), rtol=0, atol=0)
    x, largest = quick.unscale(scaled, -exponents, shifts)
    assert torch.equal(x, b)
    assert torch.equal(largest, twin.unscale(scaled, -exponents, shifts)[1])


def test_an_overflow_or_a_nan_shows_in_the_largest_parts(vectors, quick):
    y = vectors(2, 700)
    y[0, 600], y[1, 5] = 2.0**100, np.nan
    zeros = torch.zeros(700, dtype=torch.int64, device=y.device)
    for operations in (Vectors(), quick):
        of_x, of_y = operations.unscale(y, zeros, zeros[:2, None] + 1000)[1].numpy(force=True)
        assert not np.isfinite(of_x).any()
        np.testing.assert_array_equal(of_y, [2.0**100, np.nan])


@pytest.mark.parametrize(("n", "length"), [(7, 6), (700, 9), (70, 60)])
def test_the_basis_of_nearly_equal_vectors_is_orthonormal(vectors, n, length):
    given = vectors(2, n) + 1e-9 * torch.stack([vectors(2, n) for _ in range(length + 1)])
    for operations in both(given):
        space = operations.krylov_space(given[0], length)
        space.extend(given[0])
        for w in given[1:]:
            space.extend(w, w)
        basis = space.basis.transpose(0, 1)
        assert (basis @ basis.mH - torch.eye(length + 1, device=basis.device)).abs().max() < 1e-14


def test_gmres_stops_each_right_hand_side_at_its_own_target(vectors):
    n, steps = 60, 12
    a = vectors(n, n) / 40
    a.diagonal().add_(1)
    b, y = vectors(5, n), vectors(5, n)
    b[3] = 0
    aims = np.array([[1e-3, 0, 0, 1e-3, 0], [0, 1e-6 / 2, 0, 0, 0]])
    found = []
    for operations in both(b):
        space = operations.krylov_space(b, steps)
        space.extend(b)
        for step in range(steps):
            direction = 2 * space.basis[step]
            product = direction @ a.T
            if step == 4:
                product[4, 0] = np.nan
            space.extend(product, direction)
        progress = space.fit(aims)
        assert progress.is_open.tolist() == [False, False, True, False, False]
        assert progress.taken[2:].tolist() == [steps, 0, 4]
        for i, target in enumerate([1e-3, 1e-6]):
            before, last = progress.reductions[progress.taken[i] - 1 :, i][:2]
            assert progress.reductions[-1, i] == last <= target < before
        candidate, correction = space.combine(y)
        assert torch.equal(candidate, y + correction)
        left = torch.linalg.vector_norm(b - correction @ a.T, dim=1).numpy(force=True)
        np.testing.assert_allclose(left, progress.reductions[-1] * progress.first_norms, 1e-4)
        found.append(progress.reductions)
    np.testing.assert_allclose(*found, rtol=1e-5)


@pytest.mark.parametrize("n", [1, 700])
def test_measured_sizes(vectors, quick, n):
    residual, y, correction, b, terms = (vectors(4, n) for _ in range(5))
    magnitudes, rows = terms.abs(), torch.arange(n, device=b.device) % 9
    y[1, -1] = residual[1, 0] = np.nan
    residual[2] = b[2] = magnitudes[2] = 0
    correction[3] *= 1e-300
    twin, found = (
        operations.measure(
            residual, y, correction, b, magnitudes, Exponents(rows, -3 * rows, -2, 5)
        )
        for operations in (Vectors(), quick)
    )
    np.testing.assert_allclose(found, twin, rtol=1e-14)
    assert np.isnan(found.componentwise[1]) and found.componentwise[2] == 0
