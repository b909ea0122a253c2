import copy
import pickle
import subprocess
import sys
import warnings

import numpy as np
import pytest
import scipy.linalg
import torch
from numpy.testing import assert_allclose

from ssblast_gemm import gaussian_logpdf, linalg, lstsq
from tests.support.systems import M, V, assert_contract, normal, positive_definite


@pytest.mark.parametrize("targets", [(), (3,)])
def test_kernel_ridge_predicts_the_same(monkeypatch, targets):
    ridge = pytest.importorskip("sklearn.kernel_ridge")
    points, values, queries = normal(400, 4), normal(400, *targets, seed=2), normal(30, 4, seed=3)

    def predictions():
        return ridge.KernelRidge(alpha=1e-3, kernel="rbf").fit(points, values).predict(queries)

    expected = predictions()
    monkeypatch.setattr("sklearn.linear_model._ridge.linalg", linalg)
    assert_allclose(predictions(), expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("trans", [0, 1, 2])
def test_lu_solve_keeps_working_when_a_changes(trans, is_complex):
    a, b = normal(40, 40, is_complex=is_complex), normal(40, 2, seed=2)
    factors, solved = linalg.lu_factor(a), (a, a.T, a.conj().T)[trans].copy()
    a[:] = 0
    assert_contract(solved, linalg.lu_solve(factors, b, trans), b)


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("lower", [False, True])
def test_cho_factor_reads_one_triangle(lower, is_complex):
    a, b = positive_definite(30, is_complex), normal(30)
    given = (np.tril if lower else np.triu)(a)
    x = linalg.cho_solve(linalg.cho_factor(given, lower), b)
    assert_allclose(x, scipy.linalg.cho_solve(scipy.linalg.cho_factor(given, lower), b), rtol=1e-11)


def test_empty_factors_give_an_empty_x():
    assert linalg.lu_solve(linalg.lu_factor(np.empty((0, 0))), np.empty((0, 3))).shape == (0, 3)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copied_factors_keep_their_result_type(duplicate):
    x = linalg.lu_solve(duplicate(linalg.lu_factor(np.float32(M))), np.float32(V))
    assert x.dtype == np.float32 and x.tolist() == [1, 2]


@pytest.mark.parametrize("n", [30, 1500])
def test_float32_is_right_to_its_last_digits(device, n):
    a, b = (torch.tensor(normal(*shape), device=device).float() for shape in ((n, n), (n,)))
    x, exact = linalg.solve(a, b), torch.linalg.solve(a.double(), b.double())
    assert (x.dtype, x.device) == (a.dtype, a.device)
    assert (x - exact).abs().max() <= 2**-23 * exact.abs().max()


def test_float32_overflow_warns():
    with pytest.warns(linalg.LinAlgWarning, match="overflows float32"):
        linalg.solve(np.float32(M * 1e-30), np.float32(V * 1e30))


def test_float32_underflow_warns_for_a_column_and_not_for_an_entry():
    a, b = np.float32(M * 1e30), np.float32(np.outer(V, [1, 1e-30]))
    for solve in (linalg.solve, lambda a, b: linalg.lu_solve(linalg.lu_factor(a), b)):
        with pytest.warns(linalg.LinAlgWarning, match="underflows float32"):
            solve(a, b)
    x = linalg.solve(np.float32(np.diag([1, 2.0**100])), np.float32([1, 2.0**-100]))
    assert x.tolist() == [1, 0]


def test_float32_overflow_warns_under_vmap():
    with pytest.warns(linalg.LinAlgWarning, match="overflows float32"):
        torch.vmap(lambda b: linalg.solve(np.float32(M * 1e-30), b))(torch.eye(2) * 1e30)


@pytest.mark.parametrize("assume_a", ["gen", "pos", "sym", "tridiagonal"])
@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint16, np.uint32, np.uint64])
def test_integers_give_float64(dtype, assume_a):
    a, b = (3 * np.eye(2)).astype(dtype), np.ones(2, dtype)
    x = linalg.solve(a, b, assume_a=assume_a)
    np.testing.assert_array_equal(x, np.linalg.solve(a, b), strict=True)
    assert linalg.slogdet(a).logabsdet.dtype == np.float64


def test_a_modulus_beyond_the_types_range_is_not_inf():
    a = np.complex64(np.eye(2) * 3e38 * (1 + 1j))
    assert_allclose(linalg.solve(a, a[0], assume_a="sym"), [1, 0])


def test_a_scalar_can_be_factored():
    assert linalg.cho_solve(linalg.cho_factor(4.0), [2]).tolist() == [0.5]


@pytest.mark.parametrize("assume_a", ["her", "pos"])
def test_gradients_through_a_complex_triangle(assume_a):
    a = torch.tensor(positive_definite(3, True), requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda a: linalg.solve(a, normal(3), assume_a=assume_a), a, check_forward_ad=True
    )


def test_an_empty_batch_has_a_gradient():
    a = torch.zeros(0, 2, 2, requires_grad=True)
    assert torch.autograd.grad(linalg.inv(a).sum(), a)[0].shape == a.shape


@pytest.mark.parametrize("n", [3, 600])
def test_a_numpy_matrix_may_change_before_the_backward_pass(n):
    a, b = normal(n, n), torch.tensor(normal(n), requires_grad=True)
    total, original = linalg.solve(a, b).sum(), a.copy()
    a *= 2
    assert_contract(original.T, torch.autograd.grad(total, b)[0].numpy(), np.ones(n))


def test_the_result_is_a_tensor_if_either_input_is(device):
    b = torch.tensor(V, device=device, requires_grad=True)
    x = linalg.solve(M, b)
    assert x.device == b.device
    assert_allclose(torch.autograd.grad(x.sum(), b)[0].cpu(), np.linalg.solve(M.T, np.ones(2)))


@pytest.mark.gpu
def test_cupy_comes_back_as_cupy():
    cupy = pytest.importorskip("cupy")
    a, b = cupy.asarray(M), cupy.asarray(V)
    for x in (linalg.solve(a, b), linalg.lu_solve(linalg.lu_factor(a), b), linalg.inv(a) @ b):
        assert isinstance(x, cupy.ndarray)
        assert_allclose(x.get(), [1, 2])
    assert_allclose(linalg.det(a).get(), 10)


def test_nan_that_is_read_is_refused_whatever_check_finite_says():
    a = np.array([[2, 1], [np.nan, 2]])
    with pytest.raises(ValueError, match="NaN"):
        linalg.solve(a, V, check_finite=False)
    with pytest.raises(ValueError, match="NaN"):
        linalg.solve(a, V, assume_a="pos")
    assert_allclose(linalg.solve(a, [3, 3], assume_a="pos", check_finite=False), [1, 1])


@pytest.mark.parametrize("n", [3, 600])
def test_a_singular_member_has_determinant_zero(device, n):
    a = normal(2, n, n)
    a[1, :, 1] = 0
    sign, logarithm = linalg.slogdet(torch.tensor(a, device=device))
    assert_allclose([sign.cpu(), logarithm.cpu()], np.linalg.slogdet(a), rtol=1e-12)


def test_jax_is_not_imported_for_other_arrays():
    program = "import sys; from ssblast_gemm import linalg; linalg.solve([[2.0]], [1.0]); "
    assert (
        subprocess.check_output(
            [sys.executable, "-c", program + "print('jax' in sys.modules)"]
        ).strip()
        == b"False"
    )


def test_the_gradient_of_det_is_exact_for_a_triangle_with_two_tiny_singular_values():
    steps = np.eye(70) - np.triu(np.ones((70, 70)), 1)
    a = scipy.linalg.block_diag(steps, steps)
    leaf = torch.tensor(np.array([a, 0 * a]), requires_grad=True)
    with pytest.warns(linalg.LinAlgWarning, match="member 0: A is singular to working precision"):
        linalg.det(leaf).sum().backward()
    assert_allclose(leaf.grad, [scipy.linalg.solve_triangular(a, np.eye(140)).T, 0 * a], rtol=1e-13)


@pytest.mark.parametrize(
    "function",
    [
        linalg.det,
        lambda a: gaussian_logpdf(a, a[0]),
        lambda a: linalg.slogdet(a)[1],
        lambda a: linalg.solve(a, a[0]).sum(),
        lambda a: lstsq(a, a[0]).sum(),
    ],
)
def test_torch_compile_stays_out_of_a_backward_pass(function):
    def step(a):
        return torch.autograd.grad(function(a), a)

    a, graphs = torch.tensor(positive_definite(4), requires_grad=True), []
    torch.compiler.reset()
    compiled = torch.compile(step, backend=lambda graph, _: graphs.append(graph) or graph)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Dynamo's own
        torch.testing.assert_close(compiled(a), step(a), rtol=0, atol=0)
    assert len(graphs) <= 2  # the function's own operations, before our call and after it


@pytest.mark.parametrize(
    ("function", "a", "expected"),
    [
        (lstsq, [[1.0], [1.0]], [[-4], [-3]]),
        (lambda a, b: lstsq(a, torch.from_numpy(b)), [[1.0], [1.0]], [[-4], [-3]]),
        (lambda a, b: linalg.lstsq(a, b)[0], [[1.0], [1.0]], [[-4], [-3]]),
        (lambda a, b: linalg.solve(a, b, assume_a="diagonal"), np.eye(2), np.diag([-6, -8])),
    ],
)
def test_a_numpy_b_may_be_refilled_before_the_backward_pass(function, a, expected):
    a, b = torch.tensor(a, dtype=torch.float64, requires_grad=True), np.array([6.0, 8.0])
    x = function(a, b)
    b[:] = 0
    assert_allclose(torch.autograd.grad(x.sum(), a)[0], expected, rtol=1e-14)


@pytest.mark.parametrize("assume_a", ["lower triangular", "upper triangular", "diagonal"])
@pytest.mark.parametrize("unseen", [False, True])
def test_tensors_may_be_refilled_before_a_substitutions_backward_pass(assume_a, unseen):
    a = torch.tensor([[2.0, 0], [0, 4]], dtype=torch.float64, requires_grad=True)
    b = torch.tensor([6.0, 8], dtype=torch.float64, requires_grad=True)
    x, inverse = linalg.solve(a, b, assume_a=assume_a), linalg.inv(a, assume_a=assume_a)
    for each in (a, b):
        (each.data if unseen else each.detach()).mul_(3)
    for_a, for_b = torch.autograd.grad(x.sum(), (a, b))
    assert_allclose([for_a.diag(), for_b], [[-1.5, -0.5], [0.5, 0.25]], rtol=1e-15)
    assert_allclose(
        torch.autograd.grad(inverse.trace(), a)[0].diag(), [-1 / 4, -1 / 16], rtol=1e-15
    )


def test_lstsq_fits_boolean_labels():
    x, residues, _, _ = linalg.lstsq(np.ones((4, 1)), np.array([True, False, True, False]))
    assert_allclose([x[0], residues], [0.5, 1], rtol=1e-15)
