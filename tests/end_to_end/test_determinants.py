import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import ssblast_gemm as sg
from tests.support.systems import M, assert_contract, make, normal, positive_definite


def slogdet(a, device, atol=None, **options):
    factors = sg.factorize(torch.tensor(a, device=device), **options)
    return [each.cpu().numpy() for each in factors.slogdet(atol=atol)], factors


def precision_of(factors, n):
    return factors.solve(torch.ones(n), return_report=True)[1].precision


@pytest.mark.parametrize("precision", ["auto", "fp8", "fp16x2", "int8x4", "fp64"])
@pytest.mark.parametrize("family", ["gaussian", "scaled", "kernel", "complex"])
def test_it_is_float64s_whatever_the_factors_were(device, family, precision):
    a = make(family, 600)
    found, factors = slogdet(a, device, precision=precision)
    assert_allclose(found, np.linalg.slogdet(a), rtol=1e-11)
    assert_contract(a, factors.solve(torch.ones(600)).cpu().numpy(), np.ones(600))


@pytest.mark.parametrize("atol", [10, 1e-2, 1e-7])
@pytest.mark.parametrize(
    ("family", "assume_a", "precision"),
    [
        ("kernel", "pos", "fp16"),
        ("kernel", "pos", "fp16x2"),
        ("jitter", "pos", "int8x5"),
        ("gaussian", "gen", "fp16"),
        ("gaussian", "gen", "fp16x2"),
        ("complex", "gen", "fp16x2"),
        ("cond1e5", "gen", "fp32"),
    ],
)
def test_atol_holds(device, family, assume_a, precision, atol):
    a = make(family, 700)
    found, _ = slogdet(a, device, atol, precision=precision, assume_a=assume_a)
    sign, logarithm = np.linalg.slogdet(a)
    assert abs(found[1] - logarithm) <= atol and abs(found[0] - sign) <= min(atol, 0.5)


def test_cheap_factors_serve_where_they_are_within_atol(device):
    _, factors = slogdet(make("dominant", 700), device, 1e-2, precision="fp16x2")
    assert precision_of(factors, 700) == "fp16x2"


def test_pos_gives_the_determinant_of_a_as_given(device):
    a = positive_definite(300) + 1e-4 * np.triu(normal(300, 300), 1)
    assert_allclose(slogdet(a, device, assume_a="pos")[0], np.linalg.slogdet(a), rtol=1e-12)


@pytest.mark.usefixtures("either_path")
def test_a_determinant_beyond_float64s_range(device):
    a = normal(50, 50)
    found, _ = slogdet(a * 2.0**-1000, device)
    assert_allclose(found, np.linalg.slogdet(a) + np.array([0, -50_000 * np.log(2)]), rtol=1e-14)


@pytest.mark.parametrize("shape", [(2, 3, 5, 5), (2, 530, 530), (0, 4, 4)])
@pytest.mark.parametrize("is_complex", [False, True])
def test_batches(device, shape, is_complex):
    a = normal(*shape, is_complex=is_complex)
    assert_allclose(slogdet(a, device)[0], np.linalg.slogdet(a), rtol=1e-11)


def test_a_batch_does_not_hang_in_a_threaded_mkl():
    program = (
        "import torch, ssblast_gemm as sg; torch.set_num_threads(2); "
        "a = torch.rand(4, 300, 300).triu(1) + torch.eye(300); "
        "print(sg.linalg.det(a.flip(1)).tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120)
    assert printed.strip() == "[1.0, 1.0, 1.0, 1.0]"


@pytest.mark.parametrize(
    ("a", "sign"),
    [
        ([[1e-170, 1e170], [2e-170, 1e170]], -1),
        ([[1e-170, 2e-170], [1e170, 1e170]], -1),
        ([[1e-200, 0], [1e200, 1e200]], 1),
        (np.array([[1e-17, 1, 1], [1, 1, 2], [1, 0, 2]]) * [1e30, 1, 1e-30], -1),
    ],
)
@pytest.mark.parametrize("order", ["C", "F"])
def test_units_do_not_spoil_a_small_determinant(device, a, sign, order):
    a = np.array(a, order=order)
    assert_allclose(slogdet(a[None], device)[0], [[sign], [0]], atol=1e-13)
    assert_allclose(sg.linalg.det(torch.from_numpy(a).to(device)).item(), sign, rtol=1e-13)


def test_no_atol_accepts_factors_that_may_have_the_wrong_sign():
    a = make("gaussian", 300)
    found, _ = slogdet(a, "cpu", np.inf, precision="fp8")
    assert_allclose(found, np.linalg.slogdet(a), atol=1)


@pytest.mark.parametrize("shape", [(4, 4), (2, 3, 3)])
@pytest.mark.parametrize("is_complex", [False, True])
def test_its_derivatives(shape, is_complex):
    def outputs(a):
        sign, logarithm = sg.factorize(a).slogdet()
        return (sign, logarithm) if is_complex else logarithm

    a = torch.tensor(normal(*shape, is_complex=is_complex), requires_grad=True)
    assert torch.autograd.gradcheck(outputs, a, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(outputs, a)


def test_numpy_gets_scalars():
    sign, logarithm = sg.factorize(M[::-1]).slogdet()
    assert isinstance(logarithm, np.float64) and (sign, logarithm) == (
        -1,
        pytest.approx(np.log(10)),
    )


@pytest.mark.usefixtures("either_path")
def test_bad_calls_are_refused():
    a = M.copy()
    factors = sg.factorize(a)
    with pytest.raises(ValueError, match="atol"):
        factors.slogdet(atol=-1)
    a[0, 0] = 9
    with pytest.raises(ValueError, match="A has changed"):
        factors.slogdet()
