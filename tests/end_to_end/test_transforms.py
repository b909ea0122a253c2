"""torch.func, and torch's other ways to differentiate, beside torch.linalg."""

import pickle

import numpy as np
import pytest
import torch
from scipy.linalg import LinAlgWarning
from torch import func
from torch.autograd.functional import hessian, jacobian

import ssblast_gemm as sg
from ssblast_gemm.solver.refine import estimates
from tests.support.systems import normal

SOLVERS = {
    "solve": sg.solve,
    "factorize": lambda a, b: sg.factorize(a).solve(b),
    "linalg": sg.linalg.solve,
}
TRANSFORMS = {
    "grad": lambda f: func.grad(lambda *x: f(*x).square().sum(), (0, 1)),
    "jacrev": lambda f: func.jacrev(f, (0, 1)),
    "jacfwd": lambda f: func.jacfwd(f, (0, 1)),
    "hessian": lambda f: func.hessian(lambda *x: f(*x).square().sum(), (0, 1)),
    "vectorized": lambda f: lambda *x: jacobian(f, x, vectorize=True),
    "vectorized forward": lambda f: (
        lambda *x: jacobian(f, x, vectorize=True, strategy="forward-mode")
    ),
    "vectorized hessian": lambda f: (
        lambda *x: hessian(lambda *y: f(*y).square().sum(), x, vectorize=True)
    ),
}


def tensors(device, *shapes):
    return [torch.tensor(normal(*shape, seed=i), device=device) for i, shape in enumerate(shapes)]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("shapes", [((4, 4), (4,)), ((2, 3, 3), (2, 3, 2))], ids=["one", "batch"])
def test_derivatives_are_torchs(device, shapes, solver, transform):
    inputs, apply = tensors(device, *shapes), TRANSFORMS[transform]
    torch.testing.assert_close(apply(SOLVERS[solver])(*inputs), apply(torch.linalg.solve)(*inputs))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0), (2, 1)])
@pytest.mark.parametrize("transform", [lambda f: f, TRANSFORMS["grad"]], ids=["plain", "of grad"])
def test_vmap(device, transform, axes, solver):
    stacks = tensors(device, (4, 4, 4), (4, 4))
    inputs = [each[0] if axis is None else each for each, axis in zip(stacks, axes, strict=True)]
    expected = transform(lambda a, b: torch.linalg.inv(a) @ b)
    torch.testing.assert_close(
        func.vmap(transform(SOLVERS[solver]), axes)(*inputs), func.vmap(expected, axes)(*inputs)
    )


@pytest.mark.parametrize("inner", [func.jacfwd, func.hessian])
@pytest.mark.parametrize("is_complex", [False, True])
def test_forward_mode_of_forward_mode(device, inner, is_complex):
    a, b = tensors(device, (3, 3), (3,))
    phase = torch.exp(1j * a) if is_complex else 1

    def curvature(solve, det):
        def loss(a):
            return (solve(a * phase, b * a[0]).sum() + det(a * phase)).real

        return func.jacfwd(inner(loss))(a)

    expected = curvature(lambda a, b: a.inverse() @ b.to(a), lambda a: a[0] @ a[1].cross(a[2], 0))
    torch.testing.assert_close(curvature(sg.solve, sg.linalg.det), expected)


@pytest.mark.parametrize("transform", [func.vmap, func.jacrev])
def test_a_numpy_matrix_is_refused_with_the_cure(transform):
    with pytest.raises(TypeError, match="as_tensor"):
        transform(lambda b: sg.solve(np.eye(2), b))(torch.ones(2, 2))


def test_factors_from_outside_serve_inside(device):
    a, b = tensors(device, (5, 5), (3, 5))
    factors = sg.factorize(a)
    torch.testing.assert_close(func.vmap(factors.solve)(b), torch.linalg.solve(a, b.T).T)
    torch.testing.assert_close(func.jacrev(factors.solve)(b[0]), torch.linalg.inv(a))


@pytest.mark.parametrize("transform", [func.grad, func.jacfwd, func.hessian])
@pytest.mark.parametrize("slogdet", [sg.linalg.slogdet, lambda a: sg.factorize(a).slogdet()])
def test_determinants(device, slogdet, transform):
    (stack,) = tensors(device, (3, 4, 4))
    expected = torch.stack([transform(lambda a: a.det().abs().log())(a) for a in stack])
    torch.testing.assert_close(func.vmap(transform(lambda a: slogdet(a)[1]))(stack), expected)


@pytest.mark.parametrize("solver", SOLVERS)
def test_errors_are_torchs_and_numpys(device, solver):
    with pytest.raises(torch.linalg.LinAlgError, match="singular") as caught:
        SOLVERS[solver](torch.ones(3, 3, device=device), torch.ones(3))
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), np.linalg.LinAlgError)


def test_a_first_use_draws_no_random_numbers_that_a_vectorized_jacobian_forbids(device):
    def loss(a, b):
        factors = sg.factorize(a, precision="fp16x2")
        return factors.solve(b).sum() + factors.slogdet(atol=1.0)[1]

    estimates.probe.cache_clear()
    estimates._signs.cache_clear()
    inputs, apply = tensors(device, (5, 5), (5,)), TRANSFORMS["vectorized forward"]
    expected = apply(lambda a, b: torch.linalg.solve(a, b).sum() + a.det().abs().log())(*inputs)
    torch.testing.assert_close(apply(loss)(*inputs), expected)


def test_a_vectorized_jacobian_of_one_matrix_with_a_stack_of_vectors():
    a, b = torch.tensor(normal(2, 2)), torch.tensor(normal(3, 2, 1))
    ours, torchs = (
        jacobian(lambda a, solve=solve: solve(a, b), a, vectorize=True)
        for solve in (sg.solve, torch.linalg.solve)
    )
    torch.testing.assert_close(ours, torchs)


def test_a_gradient_that_overflows_spoils_no_later_one(route):
    a, b = 1e-10 * torch.eye(3).double(), torch.ones(3).double().requires_grad_()
    x = sg.solve(a, b, singular="nan", device=route)
    with pytest.warns(LinAlgWarning, match="not finite"):
        assert torch.autograd.grad(1e300 * x.sum(), b, retain_graph=True)[0].isnan().all()
    torch.testing.assert_close(torch.autograd.grad(x.sum(), b)[0], x.detach())
