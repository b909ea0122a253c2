"""Factor once and solve many, and the gradients that reuse the factors."""

import numpy as np
import pytest
import scipy.sparse.linalg
import torch
from numpy.linalg import LinAlgError
from numpy.testing import assert_allclose
from scipy.linalg import LinAlgWarning
from torch.autograd import gradcheck, gradgradcheck

import ssblast_gemm as sg
from ssblast_gemm.solver import solver
from ssblast_gemm.solver.dispatch import outcome
from ssblast_gemm.solver.matrix.placement import Route
from tests.support.systems import M, V, assert_contract, make, normal, positive_definite


@pytest.mark.parametrize("precision", ["fp16x2", "fp32", "fp64"])
@pytest.mark.parametrize("assume_a", ["gen", "pos"])
@pytest.mark.parametrize("is_complex", [False, True])
def test_one_factorization_serves_every_transpose(device, precision, assume_a, is_complex):
    a = positive_definite(260, is_complex)
    if assume_a == "gen":
        a = make("complex" if is_complex else "scaled", 260)
    factors = sg.factorize(a, precision=precision, assume_a=assume_a, device=device)
    for trans, operator in {"N": a, "T": a.T, "H": a.conj().T}.items():
        for b in (normal(260), normal(260, 3, is_complex=True)):
            x, report = factors.solve(b, trans=trans, return_report=True)
            assert_contract(operator, x, b)
            assert report.precision == precision
            assert "factor" not in report.seconds


@pytest.mark.parametrize("n", [1, 2, 128])
@pytest.mark.parametrize("assume_a", ["gen", "pos"])
@pytest.mark.parametrize("is_complex", [False, True])
def test_a_small_matrix_on_the_cpu_keeps_the_small_routes_factors(n, assume_a, is_complex):
    units = np.geomspace(1, 1e3, n)
    a = positive_definite(n, is_complex) * units * units[:, None]
    a = a if assume_a == "pos" else a * normal(n)
    factors = sg.factorize(a, assume_a=assume_a, device="cpu")
    for trans, operator in {"N": a, "T": a.T, "H": a.conj().T}.items():
        for b in (normal(n), normal(n, 3, is_complex=True)):
            x, report = factors.solve(b, trans=trans, return_report=True)
            assert_contract(operator, x, b)
            assert "small" in report.seconds and "refine" not in report.seconds
            rough = factors.precondition(b, trans=trans)
            assert (rough.shape, rough.dtype) == (x.shape, x.dtype)
            assert_allclose(rough, x, rtol=0, atol=1e-10 * np.abs(x).max())


def test_a_small_matrix_that_the_small_route_passes_on_stays_on_the_blocked_one():
    a = M * 2.0**-1000
    factors = sg.factorize(a, device="cpu")
    x, report = factors.solve(V, return_report=True)
    for found in (x, factors.precondition(V)):
        assert_allclose(found * 2.0**-1000, [1, 2], rtol=1e-15)
    assert "small" not in report.seconds
    a *= 2
    with pytest.raises(ValueError, match="A has changed"):
        factors.solve(V)


@pytest.mark.parametrize("a", [M.copy(order="F"), M.astype(np.float32)], ids=["order", "type"])
def test_a_matrix_that_was_copied_may_be_changed(route, a):
    given = a.copy(order="K")
    factors = sg.factorize(given, device=route)
    given[:] = 0
    assert_allclose(factors.solve(V), [1, 2], rtol=1e-15)


@pytest.mark.parametrize("columns", [8, 9, 64, 65])
def test_many_right_hand_sides(device, columns):
    a, b = make("gaussian", 300), normal(300, columns) * np.geomspace(1e-30, 1e30, columns)
    assert_contract(a, sg.factorize(a, precision="fp16x2", device=device).solve(b), b)


def test_factorize_refuses_what_solve_refuses(route):
    with pytest.raises(LinAlgError, match="singular"):
        sg.factorize([[1, 2], [2, 4]], precision="fp16", device=route.device)
    factors = sg.factorize(M, device=route)
    with pytest.raises(ValueError, match="trans"):
        factors.solve(V, trans="C")
    with pytest.raises(ValueError, match="b contains NaN"):
        factors.solve([1, np.nan])
    assert_allclose(factors.solve(V), [1, 2], rtol=1e-15)


CHANGES = {
    "one bit": lambda a: a[-1, -1].copy_(a[-1, -1].nextafter(a.new_zeros(()))),
    "every sign": lambda a: a.neg_(),
    "two rows swapped": lambda a: a[:2].copy_(a[:2].flip(0)),
    "two columns swapped": lambda a: a[:, :2].copy_(a[:, :2].flip(1)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("precision", ["fp16x2", "fp64"])
@pytest.mark.parametrize("n", [99, 130])  # on the CPU, one for each path
def test_a_changed_matrix_is_noticed(device, change, precision, n):
    a = torch.tensor(make("gaussian", n), device=device)
    factors = sg.factorize(a, precision=precision)
    CHANGES[change](a)
    with pytest.raises(ValueError, match="A has changed"):
        factors.solve(normal(n))


def test_as_a_scipy_operator(route, device):
    a, b = make("complex", 100), normal(100, 2, is_complex=True)
    operator = sg.factorize(torch.tensor(a, device=device), device=route).as_linear_operator()
    assert_contract(a, operator @ b, b)
    assert_contract(a.conj().T, operator.H @ b[:, 0], b[:, 0])
    nearest = scipy.sparse.linalg.eigs(a, 1, sigma=0, OPinv=operator, return_eigenvectors=False)
    assert_allclose(nearest, min(np.linalg.eigvals(a), key=abs), rtol=1e-9)


@pytest.mark.gpu
def test_as_a_cupy_operator():
    cupy = pytest.importorskip("cupy")
    from cupyx.scipy.sparse.linalg import LinearOperator

    a, b = make("gaussian", 100), normal(100)
    operator = sg.factorize(cupy.array(a)).as_linear_operator()
    assert isinstance(operator, LinearOperator)
    assert_contract(a, (operator @ cupy.array(b)).get(), b)
    assert_contract(a.T, operator.rmatvec(cupy.array(b)).get(), b)


def leaf(array, device):
    return torch.tensor(array, device=device, requires_grad=True)


@pytest.mark.parametrize("trans", "NTH")
@pytest.mark.parametrize(("a_complex", "b_complex"), [(False, False), (False, True), (True, False)])
def test_gradcheck(device, trans, a_complex, b_complex):
    def solve(a, b):
        return sg.factorize(a).solve(b, trans=trans)

    a = leaf(normal(3, 3, is_complex=a_complex), device)
    b = leaf(normal(3, 2, is_complex=b_complex), device)
    assert gradcheck(solve, (a, b), fast_mode=True, check_forward_ad=True)
    assert gradgradcheck(solve, (a, b), fast_mode=True)


@pytest.mark.parametrize("assume_a", ["gen", "pos"])
def test_gradients_through_low_precision_factors_match_torch(device, assume_a):
    a, b = leaf(positive_definite(200, is_complex=True), device), leaf(normal(200) + 0j, device)
    ours, theirs = (
        torch.autograd.grad(x.abs().sum(), (a, b))
        for x in (sg.solve(a, b, precision="fp16", assume_a=assume_a), torch.linalg.solve(a, b))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-11, rtol=0)


def test_gradients_have_the_type_of_their_leaf(device):
    a = leaf(M.astype(np.float32), device)
    sg.solve(a, V).sum().backward()
    torch.testing.assert_close(a.grad, torch.tensor([[-0.1, -0.2], [-0.3, -0.6]], device=device))


def test_a_gradient_that_is_not_finite_is_passed_on(device):
    b = leaf(V, device)
    (sg.solve(torch.tensor(M, device=device), b).sum() * torch.inf).backward()
    assert not b.grad.isfinite().any()


@pytest.mark.parametrize("precision", ["fp16x2", "fp64"])
def test_no_right_hand_side_takes_no_iteration(route, precision):
    factors = sg.factorize(make("gaussian", 20), precision=precision, device=route)
    x, report = factors.solve(np.empty((20, 0)), return_report=True)
    assert (x.shape, report.iterations) == ((20, 0), 0)


@pytest.mark.parametrize("trans", "NTH")
@pytest.mark.parametrize(("precision", "least", "most"), [("fp16", 1e-7, 1e-2), ("fp64", 0, 1e-13)])
def test_precondition_applies_the_factors_once(device, trans, precision, least, most):
    a = (positive_definite(300, True) + 0.1j) * np.geomspace(1e-9, 1e9, 300)[:, None]
    operator, x = {"N": a, "T": a.T, "H": a.conj().T}[trans], normal(300, 2)
    x *= 1 if trans == "N" else np.geomspace(1e9, 1e-9, 300)[:, None]
    found = sg.factorize(a, precision=precision, device=device).precondition(
        operator @ x, trans=trans
    )
    assert least <= np.abs(found - x).max() / np.abs(x).max() < most


def test_precondition_checks_neither_a_nor_b(route, device):
    a = torch.tensor(M, device=device)
    factors = sg.factorize(a, device=None if a.is_cuda else route)  # no GPU keeps it small
    a.zero_()
    assert_allclose(factors.precondition(V).cpu(), [1, 2], rtol=1e-15)
    assert factors.precondition([1, np.nan]).isnan().any()


@pytest.mark.parametrize("precision", ["fp16x2", "int8x5", "fp64"])
def test_a_bad_solve_leaves_the_factors_as_they_were(device, precision):
    a, b = torch.tensor(make("gaussian", 200), device=device), normal(200)
    factors = sg.factorize(a, precision=precision)
    for bad in (np.nan, np.inf):
        with pytest.raises(ValueError, match="b contains"):
            factors.solve(np.append(b[1:], bad))
    a.neg_()
    with pytest.raises(ValueError, match="A has changed"):
        factors.solve(b)
    a.neg_()
    x, report = factors.solve(b, return_report=True)
    assert_contract(a.cpu().numpy(), x.cpu().numpy(), b)
    assert len(report.attempts) == 1 and "factor" not in report.seconds


@pytest.mark.parametrize("columns", [1, 3000])
def test_auto_moves_to_better_factors_once_they_pay(monkeypatch, columns):
    monkeypatch.setattr(solver, "_EXPECTED_SOLVES", 1)
    a, b = make("shifted", 1500), normal(1500, columns)
    factors, used = sg.factorize(a, device="cpu"), []
    while len(used) < 40 and "fp64" not in used:
        x, report = factors.solve(b, return_report=True)
        used.append(report.precision)
    assert_contract(a, x[:, ::100], b[:, ::100])
    assert [attempt.precision for attempt in report.attempts] == ["fp32", "fp64"]
    assert (len(used) == 1) == (columns > 1)


@pytest.mark.parametrize("trans", "NH")
@pytest.mark.parametrize("precision", ["fp16x2", "int8x5", "fp64"])
def test_slabs_of_right_hand_sides(monkeypatch, device, precision, trans):
    monkeypatch.setattr(outcome, "_SLAB_BYTES", (80_000, 80_000))
    a, b = make("complex", 100), normal(100, 170, is_complex=True)
    factors = sg.factorize(a, precision=precision, device=Route(torch.device(device), False))
    x, report = factors.solve(b, trans=trans, return_report=True)
    assert assert_contract(a if trans == "N" else a.conj().T, x, b)["componentwise_error"] < 1e-15
    assert x.flags.c_contiguous and report.precision == precision
    b[-1, -1] = np.nan
    with pytest.raises(ValueError, match="b contains NaN"):
        factors.solve(b)


def test_a_copy_that_overflows_in_a_slab_spoils_no_other(monkeypatch, device):
    monkeypatch.setattr(outcome, "_SLAB_BYTES", (80_000, 80_000))
    a, b = 1e-10 * make("dominant", 100), normal(7, 100, 40)
    b[4, 0, 39] = 1e308
    with pytest.warns(LinAlgWarning, match="member 4: x is not finite.*1 of 7"):
        x = sg.solve(a, b, singular="nan", device=Route(torch.device(device), False))
    assert np.isnan(x[4]).all()
    for copy in (0, 3, 5, 6):
        assert_contract(a, x[copy], b[copy])
