import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

from benchmarks.families import make
from ssblast_gemm import gaussian_logpdf
from ssblast_gemm.linalg import LinAlgError, LinAlgWarning
from tests.support.systems import normal, positive_definite


def by_torch(k, y):
    return torch.distributions.MultivariateNormal(0 * y.detach(), (k + k.mT) / 2).log_prob(y)


def value_and_gradients(function, k, y):
    k, y = k.clone().requires_grad_(), y.clone().requires_grad_()
    value = function(k, y)
    weights = torch.arange(1.0, 1 + value.numel(), device=k.device).reshape(value.shape)
    return value.detach(), *torch.autograd.grad((value * weights).sum(), (k, y))


def covariances(*leading, n=4):
    halves = torch.tensor(normal(*leading, n, n))
    return halves @ halves.mT + torch.eye(n)


def test_numpy_gives_scipys_number():
    k, y = positive_definite(30), normal(30)
    value = gaussian_logpdf(k, y)
    assert type(value) is np.float64
    assert_allclose(value, multivariate_normal(cov=k).logpdf(y), rtol=1e-13)


@pytest.mark.parametrize(
    ("of_k", "of_y"), [((), ()), ((), (3,)), ((3,), ()), ((3,), (3,)), ((2, 1), (5, 1, 3))]
)
def test_leading_axes_broadcast(device, of_k, of_y):
    k, y = covariances(*of_k).to(device), torch.tensor(normal(*of_y, 4, seed=2), device=device)
    found, expected = (value_and_gradients(each, k, y) for each in (gaussian_logpdf, by_torch))
    torch.testing.assert_close(found, expected, rtol=1e-11, atol=1e-12)


def test_an_empty_batch_gives_no_values():
    assert gaussian_logpdf(np.empty((0, 3, 3)), np.ones(3)).shape == (0,)
    assert gaussian_logpdf(np.eye(3), np.ones((0, 3))).shape == (0,)


@pytest.mark.parametrize(("family", "error"), [("kernel", 1e-11), ("jitter", 1e-6)])
def test_it_is_as_accurate_as_cholesky(device, family, error):
    k = make(family, 700, device)
    y = torch.linalg.cholesky(k) @ torch.tensor(normal(700), device=device)
    found, expected = (value_and_gradients(each, k, y) for each in (gaussian_logpdf, by_torch))
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= error * theirs.norm()


def test_derivatives_to_second_order_in_both_modes():
    k, y = covariances(2, n=3).requires_grad_(), torch.tensor(normal(3), requires_grad=True)
    assert torch.autograd.gradcheck(gaussian_logpdf, (k, y), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(gaussian_logpdf, (k, y), check_fwd_over_rev=True)


@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
@pytest.mark.parametrize("inner", [torch.func.jacfwd, torch.func.jacrev])
def test_torch_func_nests_to_third_order(inner, outer):
    k, y, at = covariances(), torch.tensor(normal(4)), torch.tensor([0.3, 0.7], dtype=torch.float64)

    def derivative(function):
        return outer(outer(inner(lambda t: function(k + t[0] ** 2 * k @ k, y * t[1].exp()))))(at)

    def plainly(k, y):
        factor = torch.linalg.cholesky(k)
        half = torch.linalg.solve_triangular(factor, y[:, None], upper=False)
        return -half.square().sum() / 2 - factor.diagonal().log().sum()

    torch.testing.assert_close(derivative(gaussian_logpdf), derivative(plainly))


@pytest.mark.parametrize(("of_k", "of_y"), [((), ()), ((), (3,)), ((2, 1), (3,))])
def test_a_vectorized_jacobian_in_forward_mode(of_k, of_y):
    jacobian, at = (
        torch.autograd.functional.jacobian,
        (covariances(*of_k), torch.tensor(normal(*of_y, 4))),
    )
    found = jacobian(gaussian_logpdf, at, vectorize=True, strategy="forward-mode")
    torch.testing.assert_close(found, jacobian(by_torch, at))


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
def test_vmap_of_the_gradient(axes):
    k, y = covariances(3), torch.tensor(normal(3, 2, 4, seed=2))
    k, y = (each[0] if axis is None else each for each, axis in zip((k, y), axes, strict=True))
    gradient = torch.func.grad(lambda k, y: gaussian_logpdf(k, y).sum(), (0, 1))
    last = (each if axis is None else each[2] for each, axis in zip((k, y), axes, strict=True))
    found = [each[2] for each in torch.vmap(gradient, axes)(k, y)]
    torch.testing.assert_close(found, list(gradient(*last)))


@pytest.mark.parametrize(
    ("k", "y", "error", "words"),
    [
        ([[1, 2], [2, 1]], [1, 1], LinAlgError, "K is not positive definite.*2 is not$"),
        ([[1, 0], [0, -1]], [1, 1], LinAlgError, "K is not positive definite"),
        ([[1, 0], [0.5, 1]], [1, 1], LinAlgError, "K is not Hermitian"),
        ([[1, np.nan], [0, 1]], [1, 1], ValueError, "K contains NaN"),
        (np.eye(2), [[1, 1], [1, np.inf]], ValueError, "member 1: y contains Inf"),
        (np.eye(2), [[1], [1]], ValueError, r"needs \(..., 2\)"),
        ([np.eye(2)] * 2, np.ones((3, 2)), ValueError, "do not broadcast"),
        (np.eye(2), [1, 1j], TypeError, "real"),
    ],
)
def test_bad_input_is_named(k, y, error, words):
    with pytest.raises(error, match=words):
        gaussian_logpdf(k, y)


def test_a_covariance_that_is_singular_but_for_rounding_warns():
    with pytest.warns(LinAlgWarning, match="singular to working precision"):
        gaussian_logpdf([[1, 1], [1, 1 + 2**-52]], [1, 2])


@pytest.mark.filterwarnings("error::scipy.linalg.LinAlgWarning")
@pytest.mark.parametrize("n", [3, 8, 30, 200])
def test_no_singular_covariance_passes_in_silence(device, n):
    for half in np.random.default_rng(0).integers(-9, 10, (40, n, n - 1)):
        with pytest.raises((LinAlgError, LinAlgWarning)):
            gaussian_logpdf(torch.tensor(half @ half.T, device=device), np.ones(n))


@pytest.mark.filterwarnings("error::scipy.linalg.LinAlgWarning")
def test_uneven_units_and_a_small_jitter_give_no_warning():
    points, units = np.linspace(0, 1, 600), np.logspace(-100, 100, 600)
    k = np.exp(-(np.subtract.outer(points, points) ** 2)) + 1e-12 * np.eye(600)
    assert np.isfinite(gaussian_logpdf(k * np.outer(units, units), units))
