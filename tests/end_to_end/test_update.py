import numpy as np
import pytest
import torch
from numpy.linalg import LinAlgError
from numpy.testing import assert_allclose
from scipy.linalg import LinAlgWarning

import ssblast_gemm as sg
from tests.support.systems import M, V, assert_contract, make, normal, positive_definite

N = 600
B = normal(N, seed=5)


def perturbed(a, size, seed=3):
    change = normal(*a.shape, seed=seed)
    return a * (1 + size * (change + change.swapaxes(-1, -2)))


def reuses_factors(factors, a):
    """Checks a solve for a, and tells whether an earlier matrix's factors gave it."""
    x, report = factors.solve(B, return_report=True)
    assert_contract(a, x, B)
    return "earlier matrix" in report.attempts[-1].outcome


@pytest.mark.parametrize("precision", ["fp16x2", "int8x4", "fp64"])
@pytest.mark.parametrize(
    ("family", "assume_a"),
    [("gaussian", "gen"), ("scaled", "gen"), ("complex", "gen"), ("kernel", "pos")],
)
def test_old_factors_give_the_new_matrixs_answer(device, family, assume_a, precision):
    a = make(family, N)
    factors = sg.factorize(a, precision=precision, assume_a=assume_a, device=device)
    factors.update(new := perturbed(a, 1e-10))
    x, report = factors.solve(B, trans="T", return_report=True)
    assert_contract(new.T, x, B)
    assert report.attempts[0].outcome.rpartition("factors: ")[2] in ("converged", "no longer paid")
    assert "earlier matrix" in report.attempts[0].outcome


def test_the_same_array_changed_in_place(device):
    a = torch.tensor(make("gaussian", N), device=device)
    factors = sg.factorize(a)
    a.diagonal().add_(1e-7)
    with pytest.raises(ValueError, match="A has changed"):
        factors.solve(B)
    factors.update(a)
    assert_contract(a.cpu().numpy(), factors.solve(B).cpu().numpy(), B)


@pytest.mark.parametrize("precision", ["auto", "fp16x2"])
@pytest.mark.parametrize("family", ["uniform", "cond1e12", "complex"])
def test_an_unrelated_matrix_gets_its_own_factors(device, family, precision):
    factors = sg.factorize(make("gaussian", N), precision=precision, device=device)
    factors.update(new := make(family, N, seed=1))
    assert not reuses_factors(factors, new)


def test_factors_are_replaced_once_they_stop_paying(device):
    a = make("gaussian", N)
    factors = sg.factorize(a, device=device)
    factors.update(new := perturbed(a, 1e-6))
    reused = [reuses_factors(factors, new) for _ in range(40)]
    assert not reused[-1] and reused == sorted(reused, reverse=True)


def test_a_drifting_matrix_with_drifting_scales(device):
    a = make("gaussian", N)
    factors = sg.factorize(a, precision="fp16x2", device=device)
    for step in range(8):
        a = perturbed(a, 1e-5, step) * 1.5 ** np.linspace(-1, 1, N)
        factors.update(np.asfortranarray(a) if step % 2 else a)
        assert_contract(a, factors.solve(B), B)


@pytest.mark.parametrize("precision", ["fp16x2", "fp64"])
def test_a_matrix_that_becomes_singular_is_noticed(device, precision):
    singular = make("gaussian", N)
    singular[:, 7] = singular[:, 3]
    a = perturbed(singular, 1e-2)
    factors = sg.factorize(a, precision=precision, device=device)
    with pytest.raises((LinAlgError, LinAlgWarning), match="singular"):
        factors.update(singular)
    assert_contract(a, factors.solve(B), B)


def test_a_matrix_that_becomes_indefinite_is_noticed(device):
    a = positive_definite(N)
    values, vectors = np.linalg.eigh(a)
    factors = sg.factorize(a, assume_a="pos", device=device)
    with pytest.raises(LinAlgError, match="not positive definite"):
        factors.update(a - 1.5 * values[0] * np.outer(vectors[:, 0], vectors[:, 0]))


def test_the_determinant_is_the_new_matrixs(device):
    a = make("gaussian", N)
    factors = sg.factorize(a, precision="fp64", device=device)
    factors.update(new := perturbed(a, 1e-6))
    assert_allclose(factors.slogdet(), np.linalg.slogdet(new), rtol=1e-12)


def test_a_batch(device):
    a, b = normal(5, 8, 8), normal(5, 8, 2, seed=2)
    factors = sg.factorize(a, device=device)
    factors.update(new := perturbed(a, 0.1))
    assert_allclose(factors.solve(b), np.linalg.solve(new, b), rtol=1e-10)


@pytest.mark.parametrize(("new", "cause"), [(np.eye(3), "shape"), (M * np.nan, "NaN")])
def test_after_a_refusal_the_old_matrix_stands(route, new, cause):
    factors = sg.factorize(M, device=route)
    with pytest.raises(ValueError, match=cause):
        factors.update(new)
    assert factors.solve(V).tolist() == [1, 2]


def test_gradients_belong_to_the_matrix_of_each_solve():
    matrices = [torch.tensor(each, requires_grad=True) for each in (M, M + 0.25)]
    factors = sg.factorize(matrices[0])
    total = factors.solve(V).sum()
    factors.update(matrices[1])
    expected = sum(torch.linalg.solve(each, torch.tensor(V)).sum() for each in matrices)
    torch.testing.assert_close(
        torch.autograd.grad(total + factors.solve(V).sum(), matrices),
        torch.autograd.grad(expected, matrices),
    )


@pytest.mark.parametrize("trans", "NT")
def test_a_change_with_no_eigenvalue_still_ends_the_old_preconditioner(device, trans):
    a = torch.eye(200, dtype=torch.float64, device=device)
    factors, b, new = sg.factorize(a), a[:, :2], a.clone()
    new[0, 1] = 50
    factors.update(new)
    x = factors.precondition(b, trans=trans)
    assert (b - (new.T if trans == "T" else new) @ x).abs().max() < 0.1
