"""``linalg.lstsq`` beside SciPy's. tests/linalg runs SciPy's own tests on it."""

import numpy as np
import pytest
import scipy.linalg
import torch
from numpy.testing import assert_allclose

from benchmarks.lstsq_campaign import with_spectrum
from ssblast_gemm import linalg


@pytest.mark.parametrize("driver", [None, "gelsy"])
@pytest.mark.parametrize("columns", [(), (2,)])
@pytest.mark.parametrize(
    ("shape", "cond"), [((30, 5), None), ((30, 5), 0.2), ((5, 5), -1), ((5, 30), None)]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128])
def test_all_four_results_are_scipys(shape, cond, columns, driver, dtype):
    rng = np.random.default_rng(0)
    values = [1, 0.9, 0.8, 0.7, 0 if cond and cond > 0 else 0.1]
    a = with_spectrum(rng, *shape, np.array(values), dtype is np.complex128).astype(dtype)
    b = rng.standard_normal((shape[0], *columns)).astype(dtype)
    results = (f(a, b, cond, lapack_driver=driver) for f in (linalg.lstsq, scipy.linalg.lstsq))
    for ours, theirs in zip(*results, strict=True):
        assert type(ours) is type(theirs) and np.shape(ours) == np.shape(theirs)
        if np.size(ours) and ours is not None:
            assert np.result_type(ours) == np.result_type(theirs)
            assert_allclose(ours, theirs, atol=1000 * np.finfo(dtype).eps, rtol=0)


@pytest.mark.parametrize("condition", [2, 1e3, 1e7, 1e12, 1e18])
@pytest.mark.parametrize("shape", [(300, 20), (20, 300), (25, 20)])
def test_singular_values_are_as_accurate_as_lapacks(shape, condition, device):
    values = 2.0**400 * np.geomspace(1, 1 / condition, 20)
    a = torch.tensor(with_spectrum(np.random.default_rng(1), *shape, values), device=device)
    found = linalg.lstsq(a, a.sum(1))[3]
    assert_allclose(found.cpu(), values, rtol=0, atol=4e-15 * values[0])


def test_a_batch_with_a_deficient_member():
    a = np.random.default_rng(2).standard_normal((2, 1, 7, 3))
    a[1, :, :, 0], b = 0, np.ones((4, 7, 5))
    x, residues, rank, values = linalg.lstsq(a, b)
    assert_allclose(x, np.linalg.pinv(a) @ b, atol=1e-14)
    assert_allclose(values, np.linalg.svd(a, compute_uv=False).repeat(4, 1), atol=1e-14)
    assert_allclose(residues[0], ((b - a @ x)[0] ** 2).sum(-2))
    assert np.isnan(residues[1]).all() and rank.tolist() == [[3] * 4, [2] * 4]


def test_every_result_has_a_gradient_and_can_be_mapped():
    a, b = torch.randn(2, 6, 3, dtype=torch.float64, generator=torch.manual_seed(0)), torch.ones(6)

    def results(a, b):
        x, residues, _, values = linalg.lstsq(a, b)
        return x, residues, values

    assert torch.autograd.gradcheck(results, [a[0].requires_grad_(), b.double().requires_grad_()])
    torch.testing.assert_close(torch.vmap(linalg.lstsq, (0, None))(a, b), linalg.lstsq(a, b))


def test_an_unknown_driver_is_refused():
    with pytest.raises(ValueError, match="lapack_driver must be one of"):
        linalg.lstsq(np.eye(2), np.ones(2), lapack_driver="gels")


@pytest.mark.parametrize("is_wide", [False, True])
def test_an_empty_line_never_counts_towards_the_rank(is_wide):
    for seed in range(12):
        a = np.random.default_rng(seed).standard_normal((62, 60)) + 20 * np.eye(62, 60)
        a[:, 7 + seed] = 0
        a = a.T if is_wide else a
        x, _, rank, values = linalg.lstsq(a, np.ones(len(a)))
        assert rank == 59 and values[-1] == 0
        assert_allclose(x, np.linalg.pinv(a, 1e-10).sum(1), atol=1e-13)
