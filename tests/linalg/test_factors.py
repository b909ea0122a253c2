"""Factors that are handed out, and solves with them."""

import pickle
import warnings

import numpy as np
import pytest
import scipy.linalg
import torch
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.families import make
from ssblast_gemm import linalg
from ssblast_gemm.linalg import LinAlgError, LinAlgWarning
from ssblast_gemm.solver.matrix import matrix
from tests.support.systems import M, V, normal, positive_definite

both_fields = pytest.mark.parametrize("is_complex", [False, True])
both_triangles = pytest.mark.parametrize("lower", [False, True])


def with_nan_beside(a, lower):
    is_read = np.tri(len(a), dtype=bool)
    return np.where(is_read if lower else is_read.T, a, np.nan)


@both_fields
@both_triangles
@pytest.mark.parametrize("order", ["C", "F"])
def test_cholesky_is_scipys_and_reads_one_triangle(device, order, lower, is_complex):
    a = positive_definite(300, is_complex)
    given = torch.tensor(np.array(with_nan_beside(a, lower), order=order), device=device)
    factor = linalg.cholesky(given, lower, check_finite=False)
    assert factor.device == given.device and not factor.is_conj()
    assert_allclose(factor.cpu(), scipy.linalg.cholesky(a, lower), atol=1e-13)
    with pytest.raises(ValueError, match="NaN"):
        linalg.cholesky(given, lower)
    with pytest.raises(ValueError, match="NaN"):
        linalg.cholesky(given, not lower, check_finite=False)


@both_triangles
@pytest.mark.parametrize("order", ["C", "F"])
def test_real_numpy_arrays_get_the_same_results_and_errors(order, lower):
    a, b = positive_definite(9), normal(9)
    given = np.array(with_nan_beside(a, lower), order=order)
    factor = linalg.cholesky(given, lower, check_finite=False)
    assert_allclose(factor, scipy.linalg.cholesky(a, lower), atol=1e-14)
    for trans in (0, 1):
        x = linalg.solve_triangular(given, b, trans, lower, check_finite=False)
        assert_allclose(x, scipy.linalg.solve_triangular(a, b, trans, lower))
    with pytest.raises(ValueError, match="NaN"):
        linalg.cholesky(given, not lower, check_finite=False)
    with pytest.raises(ValueError, match="NaN"):
        linalg.solve_triangular(given, b, lower=lower)
    with pytest.raises(LinAlgError, match="not positive definite"):
        linalg.cholesky(-a, lower)
    with pytest.raises(LinAlgError, match="singular"):
        linalg.solve_triangular(0 * a, b)


@pytest.mark.gpu
@both_triangles
@pytest.mark.parametrize("n", [4000, 14000, 14336])
def test_a_large_cholesky_passes_lapacks_test(n, lower):
    a = make("jitter", n, "cuda")
    factor = linalg.cholesky(a, lower)
    root = factor.T if lower else factor
    assert not root.tril(-1).any()
    assert (root.T @ root - a).abs().sum(0).max() < 2**-53 * n * a.abs().sum(0).max()
    a[-5, -5] = -1
    with pytest.raises(LinAlgError, match=f"order {n - 4} is not$"):
        linalg.cholesky(a, lower)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("place", [(0, 0), (0, 2), (2, 2)])
def test_what_is_read_must_be_finite(device, place, bad):
    a = torch.eye(3, dtype=torch.float64, device=device)
    a[place] = bad
    with pytest.raises(ValueError, match="A contains"):
        linalg.cholesky(a, check_finite=False)
    with pytest.raises(ValueError, match="A contains"):
        linalg.solve_triangular(a, [1, 1, 1], check_finite=False)


def test_errors_name_the_member(device):
    a = torch.tensor([[[2.0, 1], [1, 2]], [[1, 2], [2, 0]]], device=device)
    with pytest.raises(LinAlgError, match=r"member 1: A is not positive definite.*2 is not$"):
        linalg.cholesky(a)
    for b in (V, np.zeros(2)):
        with pytest.raises(LinAlgError, match="member 1: A is singular: pivot 2 of 2"):
            linalg.solve_triangular(a, b)
    with pytest.raises(ValueError, match="member 1: b contains Inf"):
        linalg.solve_triangular(a[0], [[[1], [1]], [[1], [np.inf]]])
    with pytest.raises(LinAlgError, match="overflows float64"):
        linalg.solve_triangular(a[0].double() * 1e-200, V * 1e200)
    with pytest.raises(LinAlgError, match="member 1: A is singular"):
        torch.vmap(lambda a: linalg.solve_triangular(a, V))(a)


@both_fields
@both_triangles
@pytest.mark.parametrize("unit", [False, True])
@pytest.mark.parametrize("trans", [0, "T", 2])
@pytest.mark.parametrize("n", [6, 130])
def test_solve_triangular_is_scipys(device, n, trans, unit, lower, is_complex):
    a = normal(2, 1, n, n, is_complex=is_complex) / n + 2 * np.eye(n)
    a = a.swapaxes(-1, -2) if unit else a
    b = normal(3, n, 2, is_complex=True, seed=2)
    x = linalg.solve_triangular(torch.tensor(a, device=device), b, trans, lower, unit).cpu()
    for i, j in np.ndindex(2, 3):
        expected = scipy.linalg.solve_triangular(a[i, 0], b[j], trans, lower, unit)
        assert_allclose(x[i, j], expected, rtol=1e-11)


@both_fields
@pytest.mark.parametrize("shape", [(40, 40), (5, 8), (8, 5)])
def test_lu_unpacks_as_scipys(device, shape, is_complex):
    a = normal(*shape, is_complex=is_complex) * np.logspace(0, 3, shape[0])[:, None]
    factors = linalg.lu_factor(torch.tensor(a, device=device))
    for each in (factors, pickle.loads(pickle.dumps(factors))):
        (lu, piv), expected = each, scipy.linalg.lu_factor(a)
        assert len(each) == 2 and each[0] is lu and piv.dtype == torch.int32
        assert_allclose(lu.cpu(), expected[0], rtol=1e-9)
        assert_array_equal(piv.cpu(), expected[1])


@both_fields
@pytest.mark.parametrize("trans", [0, 1, 2])
@pytest.mark.parametrize("n", [9, 130])
def test_lu_solve_takes_plain_factors(n, trans, is_complex):
    a, b = normal(3, n, n, is_complex=is_complex), normal(n, is_complex=True, seed=2)
    expected = [scipy.linalg.lu_solve(scipy.linalg.lu_factor(each), b, trans) for each in a]
    assert_allclose(linalg.lu_solve(tuple(linalg.lu_factor(a)), b, trans), expected, atol=1e-11)
    assert_allclose(linalg.lu_solve(scipy.linalg.lu_factor(a[0]), b, trans), expected[0])
    assert_allclose(scipy.linalg.lu_solve(linalg.lu_factor(a[0]), b, trans), expected[0])


def test_unusable_factors_are_refused():
    with pytest.raises(ValueError, match="counts from 1"):
        linalg.lu_solve(torch.linalg.lu_factor(torch.tensor(M)), V)
    with pytest.raises(ValueError, match=r"integers of shape \(2,\)"):
        linalg.lu_solve((M, [0]), V)
    with pytest.raises(ValueError, match="square"):
        linalg.lu_solve(linalg.lu_factor(normal(2, 3)), V)
    with pytest.raises(TypeError, match=r"the pair \(c, lower\)"):
        linalg.cho_solve(M, V)


@both_fields
@both_triangles
def test_cho_factor_unpacks_and_cho_solve_takes_the_pair(lower, is_complex):
    a, b = positive_definite(130, is_complex), normal(130)
    factors = linalg.cho_factor(np.tril(a) if lower else np.triu(a), lower)
    c, flag = pickle.loads(pickle.dumps(factors))
    assert flag is lower
    assert_allclose(c, scipy.linalg.cholesky(a, lower), atol=1e-14)
    for pair in ((c, flag), scipy.linalg.cho_factor(a, lower)):
        assert_allclose(linalg.cho_solve(pair, b), np.linalg.solve(a, b), rtol=1e-11)


@both_fields
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: linalg.cholesky(a) @ b,
        lambda a, b: linalg.cholesky(a, lower=True) @ b,
        lambda a, b: linalg.solve_triangular(a, b, "C", lower=True),
        lambda a, b: linalg.solve(a, b, assume_a="upper triangular"),
        lambda a, b: linalg.solve(a, b, assume_a="diagonal"),
        lambda a, b: linalg.cho_solve(tuple(linalg.cho_factor(a)), b),
        lambda a, b: linalg.lu_solve(tuple(linalg.lu_factor(a)), b, 1),
    ],
)
def test_derivatives_and_vmap(function, is_complex):
    a = torch.tensor(positive_definite(3, is_complex), requires_grad=True)
    b = torch.tensor(normal(3, is_complex=is_complex), requires_grad=True)
    assert torch.autograd.gradcheck(function, (a, b), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, (a, b), fast_mode=True)
    mapped = torch.vmap(function, (0, None))(torch.stack([a, 2 * a]), b)
    torch.testing.assert_close(mapped[1], function(2 * a, b))

    table = torch.vmap(torch.vmap(function, (0, None)), (None, 0))(a[None], b[None])
    torch.testing.assert_close(table[0, 0], function(a, b))
    gradients = (torch.autograd.grad(x.real.sum(), a)[0] for x in (table, function(a, b)))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("assume_a", ["lower triangular", "upper triangular", "diagonal"])
def test_a_triangle_is_solved_whatever_its_units(device, assume_a):
    n, keep = 50, {"l": np.tril, "u": np.triu, "d": lambda a: np.diag(np.diag(a))}[assume_a[0]]
    a, x = normal(n, n) + 8 * np.eye(n), normal(n)
    rows, columns = 2.0 ** np.random.default_rng(0).integers(-200, 200, (2, n))
    scaled = torch.tensor(a * rows[:, None] * columns, device=device)
    found = linalg.solve(scaled, keep(a) @ x * rows, assume_a=assume_a)
    assert_allclose(found.cpu().numpy() * columns, x, rtol=1e-11)
    inverse = linalg.inv(scaled, assume_a=assume_a).cpu().numpy()
    assert_allclose(inverse * columns[:, None] * rows, np.linalg.inv(keep(a)), atol=1e-14)


def test_an_ill_conditioned_triangle_warns_in_solve(device):
    a = np.eye(80) - np.triu(np.ones((80, 80)), 1)
    with pytest.warns(LinAlgWarning, match="singular to working precision"):
        linalg.solve(torch.tensor(a, device=device), a @ normal(80), assume_a="upper triangular")


@pytest.mark.parametrize("assume_a", ["upper triangular", "diagonal"])
def test_a_triangles_x_that_underflows_warns_in_solve(assume_a):
    with pytest.warns(LinAlgWarning, match="underflows"):
        linalg.solve(M * 1e300, V * 1e-300, assume_a=assume_a)
    assert not linalg.solve(M, 0 * V, assume_a=assume_a).any()


def test_numpy_factors_are_constants_to_torch_func():
    gradient = torch.func.grad(lambda b: linalg.lu_solve(tuple(linalg.lu_factor(M)), b).sum())
    assert_allclose(gradient(torch.ones(2).double()), [0.1, 0.3], rtol=1e-14)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_pair_that_was_first_used_without_gradients_still_has_one(mode):
    a = torch.tensor([[4.0]], requires_grad=True)
    factors = linalg.cho_factor(a)
    with mode():
        assert factors[0] == 2
    assert torch.autograd.grad(factors[0], a)[0] == 0.25


def test_any_other_name_is_scipys():
    from ssblast_gemm.linalg import eigh, lapack

    assert (eigh, lapack) == (scipy.linalg.eigh, scipy.linalg.lapack)
    assert set(scipy.linalg.__all__) <= set(dir(linalg))
    with pytest.raises(AttributeError, match="neither"):
        _ = linalg.no_such_name


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("is_complex", [False, True])
def test_host_factors_are_made_once_for_both_uses(monkeypatch, is_complex, order):
    monkeypatch.setattr("ssblast_gemm.solver.factor.make.by_library", None)
    monkeypatch.setattr(matrix, "_SMALLEST_TRANSPOSED", 1)
    k, b = np.array(positive_definite(400, is_complex), order=order), normal(400, 2)
    a = np.array(np.roll(k, 1, 0) * np.logspace(0, 3, 400), order=order)
    factors = linalg.lu_factor(a)
    for ours, theirs in zip(factors, scipy.linalg.lu_factor(a), strict=True):
        assert_allclose(ours, theirs, rtol=0, atol=1e-13 * abs(theirs).max())
    for trans, solved in enumerate((a, a.T, a.conj().T)):
        assert_allclose(solved @ linalg.lu_solve(linalg.lu_factor(a), b, trans), b, atol=1e-9)
    for lower in (False, True):
        factors = linalg.cho_factor(
            np.array(np.tril(k) if lower else np.triu(k), order=order), lower
        )
        assert_allclose(k @ linalg.cho_solve(factors, b), b, atol=1e-9)
        assert_allclose(factors[0], scipy.linalg.cholesky(k, lower), atol=1e-12)


@pytest.mark.parametrize("entry", [0, 3, np.nan])
def test_a_change_to_the_pair_does_not_reach_a_refined_solve(entry):
    k, b = positive_definite(150, False), normal(150)
    for factor, solve in (linalg.lu_factor, linalg.lu_solve), (linalg.cho_factor, linalg.cho_solve):
        factors = factor(k)
        factors[0][...] = entry
        assert_allclose(k @ solve(factors, b), b, atol=1e-9)


def test_a_large_lu_factor_still_speaks_at_once():
    a = normal(150, 150)
    a[-1] = a[0] + 1e-16 * a[1]
    with pytest.raises((LinAlgError, LinAlgWarning)), warnings.catch_warnings():
        warnings.simplefilter("error")
        linalg.lu_factor(a)
    a[3, 140] = np.inf
    with pytest.raises(ValueError, match="Inf"):
        linalg.lu_factor(a)


@pytest.mark.parametrize("n", [4, 200])
def test_torchs_default_device_does_not_reach_numpy_input(n):
    a = positive_definite(n)
    with torch.device("meta"):
        solved = [
            linalg.lu_solve(tuple(linalg.lu_factor(a + 0j)), a[:, 0]),
            linalg.cho_solve(linalg.cho_factor(a), a[:, 0]),
            linalg.lstsq(a[None], a[:, 0])[0][0],
        ]
    assert_allclose(solved, [np.eye(n)[0]] * 3, atol=1e-12)
