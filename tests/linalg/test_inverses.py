import numpy as np
import pytest
import scipy.linalg
import torch
from numpy.linalg import LinAlgError
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import LinAlgWarning

from ssblast_gemm import linalg
from tests.support.systems import make, normal, positive_definite

pytestmark = pytest.mark.filterwarnings("error::scipy.linalg.LinAlgWarning")


def inverse_on(device, a, **options):
    return linalg.inv(torch.tensor(a, device=device), **options).numpy(force=True)


def rbf_kernel(n):
    points = np.random.default_rng(0).random((n, 3))
    return np.exp(-2 * ((points[:, None] - points) ** 2).sum(2))


@pytest.mark.parametrize("assume_a", ["gen", "pos"])
@pytest.mark.parametrize("n", [100, 600, 1100])
def test_products_with_it_are_as_good_as_lapacks(device, n, assume_a):
    a = rbf_kernel(n) + 1e-6 * np.eye(n)
    b, inverse = a.sum(1), inverse_on(device, a, assume_a=assume_a)
    ours, *lapacks = (
        max(abs(x @ b - 1).max(), abs(b @ x - 1).max())
        for x in (inverse, np.linalg.inv(a), scipy.linalg.inv(a))
    )
    assert ours <= 10 * max(lapacks)
    assert assume_a == "gen" or np.array_equal(inverse, inverse.T)


@pytest.mark.parametrize("shape", [(1, 1), (3, 2, 5, 5), (530, 530)])
def test_a_complex_positive_one_is_exactly_hermitian(device, shape):
    a = np.broadcast_to(positive_definite(shape[-1], True), shape)
    inverse = inverse_on(device, a, assume_a="pos")
    assert_array_equal(inverse, inverse.conj().swapaxes(-1, -2))
    assert_allclose(inverse, np.linalg.inv(a), atol=1e-13)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("n", [6, 40, 520, 2100])
def test_units_do_not_spoil_it(device, n, order):
    core = scipy.linalg.toeplitz([4.0, -1] + [0] * (n - 2), [4.0, 2] + [0] * (n - 2))
    rows, columns = 2.0 ** np.random.default_rng(n).integers(-100, 100, (2, n))
    inverse = inverse_on(device, np.array(core * rows[:, None] * columns, order=order))
    expected = np.linalg.inv(core) / columns[:, None] / rows
    assert abs(inverse - expected).max() <= 1e-10 * abs(expected).max()


@pytest.mark.parametrize("n", [2, 600])
def test_its_signals_are_those_of_a_solve(device, n):
    def inverse_with(block, **options):
        a = scipy.linalg.block_diag(np.eye(n - 2), block)
        return inverse_on(device, np.array([np.eye(n), a]), **options)

    with pytest.raises(LinAlgError, match="member 1: A is singular"):
        inverse_with([[1, 2], [2, 4]])
    with pytest.raises(LinAlgError, match="member 1: A is not positive definite"):
        inverse_with([[1, 2], [2, 1]], assume_a="pos")
    with pytest.raises(LinAlgError, match="member 1: x is not finite"):
        inverse_with([[1e-310, 0], [0, 1]])
    with pytest.raises(ValueError, match="member 1: A contains NaN"):
        inverse_with([[1, 2], [np.nan, 4]])
    with pytest.warns(LinAlgWarning, match="member 1: A is singular to working precision"):
        inverse_with([[1, 1], [1, 1 + 2**-52]])


@pytest.mark.parametrize("assume_a", ["gen", "pos"])
@pytest.mark.parametrize("is_complex", [False, True])
def test_its_derivatives(is_complex, assume_a):
    def inverse(a):
        return linalg.inv(a, assume_a=assume_a)

    a = torch.tensor(np.array([positive_definite(3, is_complex)] * 2), requires_grad=True)
    assert torch.autograd.gradcheck(inverse, a, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(inverse, a)


@pytest.mark.parametrize("n", [3, 600])
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_a_numpy_matrix_that_is_singular_in_float32_gets_scipys_warning(n, dtype):
    block = np.arange(1, 10).reshape(3, 3) / 10
    a, b = (
        scipy.linalg.block_diag(make("shifted", n)[3:, 3:], block).astype(dtype),
        normal(n).astype(dtype),
    )
    for call in (lambda: linalg.solve(a, b), lambda: linalg.inv(a)):
        with pytest.warns(LinAlgWarning, match="singular to working precision"):
            assert call().dtype == dtype
    assert linalg.solve(a, b.astype(complex)).dtype == complex
    assert_allclose(linalg.inv(np.diag([1, 1e30]).astype(dtype)), np.diag([1, 1e-30]), rtol=1e-7)


def test_scales_that_span_more_than_float64_does():
    core, units = np.array([[2.0, 1], [1, 2]]), np.array([1e-80, 1e82])
    inverse = linalg.inv(core * units * units[:, None], assume_a="pos")
    assert_allclose(inverse, np.linalg.inv(core) / units / units[:, None], rtol=1e-14)
