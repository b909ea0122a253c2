from fractions import Fraction

import numpy as np
import pytest
import torch
from scipy.linalg import LinAlgWarning
from torch.autograd import gradcheck, gradgradcheck
from torch.autograd.functional import jacobian
from torch.func import grad, jacfwd, jacrev, vmap

import ssblast_gemm as sg


def normal(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.manual_seed(sum(shape)))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize(
    ("of_a", "of_b"), [((5, 3), (5,)), ((3, 5), (2, 3, 2)), ((3, 3), (3, 2)), ((2, 4, 2), (4, 1))]
)
def test_first_and_second_derivatives(of_a, of_b, dtype, device):
    inputs = [normal(*each, dtype=dtype).to(device).requires_grad_() for each in (of_a, of_b)]
    assert gradcheck(sg.lstsq, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(sg.lstsq, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("shape", [(5, 3), (3, 5)])
def test_transforms_agree_with_the_pseudoinverse(shape):
    stack, b = normal(2, *shape), normal(shape[0])

    def reference(a, b):
        return torch.linalg.pinv(a) @ b

    for transform, a in (
        (lambda f: jacrev(f, (0, 1)), stack[0]),
        (lambda f: jacfwd(f, (0, 1)), stack[0]),
        (lambda f: lambda *x: jacobian(f, x, vectorize=True, strategy="forward-mode"), stack[0]),
        (lambda f: vmap(grad(lambda *both: f(*both).square().sum()), (0, None)), stack),
    ):
        torch.testing.assert_close(transform(sg.lstsq)(a, b), transform(reference)(a, b))


def test_a_deficient_rank_has_a_gradient_for_b_and_an_error_for_a():
    a, b = normal(6, 2) @ normal(2, 4), normal(6).requires_grad_()
    with pytest.warns(LinAlgWarning, match="rank is 2 of 4"):
        x = sg.lstsq(a, b)
    x.sum().backward()
    torch.testing.assert_close(b.grad, torch.linalg.pinv(a).sum(0))
    assert gradcheck(lambda b: sg.lstsq(a, b, rcond=1e-9), [b], check_forward_ad=True)
    x = sg.lstsq(a.requires_grad_(), b, rcond=1e-9)
    with pytest.raises(torch.linalg.LinAlgError, match="rank 2 of 4, x has no derivative by A"):
        x.sum().backward()


@pytest.mark.parametrize(
    "change", [lambda a: a[::-1], lambda a: a * (1 + 1e-9), lambda a: torch.nan]
)
@pytest.mark.parametrize("rcond", [None, 0.9])
@pytest.mark.parametrize("shape", [(5, 3), (3, 5), (3, 3), (2, 600, 4)])
def test_a_buffer_that_is_refilled_before_the_backward_pass(shape, rcond, change):
    buffer, b = normal(*shape).numpy(), normal(shape[-2]).requires_grad_()
    a = torch.from_numpy(buffer)
    xs = sg.lstsq(a, b, rcond=rcond), sg.linalg.lstsq(a, b, rcond)[0]
    buffer[:] = change(buffer)
    for x in xs:
        with pytest.raises(ValueError, match="A has changed"):
            x.sum().backward()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("shape", [(5, 3), (3, 5), (2, 600, 4)])
def test_the_gradient_for_a_host_matrix_is_of_what_was_solved(device, shape, dtype):
    a, b = normal(*shape).to(dtype).requires_grad_(), normal(shape[-2])
    loss = sg.lstsq(a, b, device=device).sum()
    expected = torch.autograd.grad((torch.linalg.pinv(a.double()) @ b).sum(), a)
    torch.testing.assert_close(torch.autograd.grad(loss, a, retain_graph=True), expected)
    a.data.mul_(2)
    with pytest.raises(ValueError, match="A has changed"):
        loss.backward()


def exact_solution(a, b):
    """For an array of fractions with two rows or two columns."""
    is_tall = len(a) > a.shape[1]
    (p, q), (r, s) = a.T @ a if is_tall else a @ a.T
    inverse = np.array([[s, -q], [-r, p]]) / (p * s - q * r)
    return inverse @ a.T @ b if is_tall else a.T @ inverse @ b


@pytest.mark.parametrize("derivative", [jacfwd, jacrev])
@pytest.mark.parametrize("unit", [1e6, 1e9, 1e10])
@pytest.mark.parametrize("is_tall", [False, True])
def test_uneven_lines_do_not_spoil_the_derivative_by_a(device, is_tall, unit, derivative):
    a, b = np.array([[unit, 1, 2], [3 * unit, 1, 1]]), np.array([1.0, 2])
    a, b = (a.T, np.array([unit / 7, 1, 2])) if is_tall else (a, b)
    exact, exact_b = (np.vectorize(Fraction)(each) for each in (a, b))
    moved, step = exact.copy(), Fraction(1, 10**40)
    moved[0, 0] *= 1 + step
    expected = (exact_solution(moved, exact_b) - exact_solution(exact, exact_b)) / step
    found = derivative(sg.lstsq)(*(torch.tensor(each, device=device) for each in (a, b)))
    error = unit * found[:, 0, 0].numpy(force=True) - expected.astype(float)
    assert abs(error).max() <= 1e-5 * abs(expected).max()


def test_the_residues_have_a_second_derivative_where_a_residual_is_zero():
    a, b = torch.ones(4, 1, dtype=torch.float64), torch.tensor([1.0, 2, 2, 3], dtype=torch.float64)
    found = torch.autograd.functional.hessian(lambda b: sg.linalg.lstsq(a, b)[1], b)
    torch.testing.assert_close(found, 2 * torch.eye(4, dtype=torch.float64) - 0.5)
