"""``solve_ex``, which gives a code and NaN where ``solve`` gives an error or a warning."""

import contextlib
import warnings
from unittest import mock

import numpy as np
import pytest
import torch

import ssblast_gemm as sg
from benchmarks.accuracy import errors
from benchmarks.families import make
from ssblast_gemm.solver import validate
from ssblast_gemm.solver.gpu.rounds import Rounds
from ssblast_gemm.solver.matrix.placement import Route
from ssblast_gemm.solver.status import Code
from tests.support.emulator import emulated_gpu

pytestmark = pytest.mark.filterwarnings("error::scipy.linalg.LinAlgWarning")
N = 70
_GPU = [pytest.param(f"cuda {route}", marks=pytest.mark.gpu) for route in ("small", "blocked")]


@pytest.fixture(params=["cpu host", "emulated small", "emulated blocked", *_GPU])
def device(request):
    """Where the tensors are. The route is forced for the length of the test."""
    place, route = request.param.split()
    with contextlib.ExitStack() as stack:
        info = stack.enter_context(emulated_gpu()).info if place == "emulated" else None
        if route != "host":
            forced = Route(None, route == "small", info)
            stack.enter_context(mock.patch.object(validate, "_ANY_ROUTE", forced))
            # Requests are cached with their route.
            validate._request.cache_clear()
            stack.callback(validate._request.cache_clear)
        yield "cuda" if place == "cuda" else "cpu"


def side(device, *shape):
    return torch.randn(shape or N, generator=torch.Generator().manual_seed(3)).double().to(device)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gaussian", {}),
        ("scaled", {}),
        ("complex", {}),
        ("cond1e11", {}),
        ("kernel", {"assume_a": "pos"}),
        ("gaussian", {"precision": "fp16x2"}),
        ("kernel", {"assume_a": "pos", "precision": "fp16x2"}),
    ],
)
def test_a_regular_system_is_solved(device, family, options):
    a, b = make(family, N, device), side(device)
    with mock.patch.object(Rounds, "read", side_effect=AssertionError):
        x, info = sg.solve_ex(a, b, **options)
    assert (info.shape, info.dtype, info.device, int(info)) == ((), torch.int32, a.device, 0)
    assert errors(a, x, b.to(a.dtype))["meets_contract"]


def spoil(kind, a, b):
    if kind == "equal rows":
        a[5], b[5] = a[9], b[9]
    elif kind == "zero column":
        a[:, 7] = 0
    elif kind == "low rank":
        a.copy_(a[:, :-1] @ a[:-1])
        b.copy_(a.sum(1, keepdim=True))
    elif kind == "overflow":
        a *= 1e-200
        b *= 1e200
    elif kind == "underflow":
        a *= 1e200
        b *= 1e-200
    else:
        (a if kind.endswith("A") else b)[3:4] = float(kind.split()[0])


@pytest.mark.parametrize(
    "kind",
    ["equal rows", "zero column", "low rank", "overflow", "underflow", "nan in A", "inf in b"],
)
@pytest.mark.parametrize("precision", ["auto", "fp16x2"])
def test_a_bad_member_gets_nan_and_spoils_no_other(device, kind, precision):
    a = torch.stack([make("gaussian", N, device, seed) for seed in range(2)])
    b = side(device, 2, N, 1)
    spoil(kind, a[0], b[0])
    x, info = sg.solve_ex(a, b, precision=precision)
    assert info[0] > 0 and x[0].isnan().all()
    assert info[1] == 0 and errors(a[1], x[1], b[1])["meets_contract"]


@pytest.mark.parametrize("kind", ["indefinite", "asymmetric", "negative diagonal"])
def test_pos_is_checked(device, kind):
    a = make("kernel", N, device)
    if kind == "indefinite":
        a -= 1.01 * torch.linalg.eigvalsh(a)[0] * torch.eye(N, device=device)
    else:
        a[2, 40 if kind == "asymmetric" else 2] -= 2
    x, info = sg.solve_ex(a, side(device), assume_a="pos")
    assert info > 0 and x.isnan().all()


@pytest.mark.parametrize("exponent", [-1030, -900, -300, 300, 1015])
def test_extreme_units_are_solved_or_flagged(device, exponent):
    a, b = make("gaussian", N, device).float().double(), side(device)
    x, info = sg.solve_ex(a * 2.0**exponent, b * 2.0**exponent)
    assert info == 0 or (abs(exponent) > 300 and x.isnan().all())
    assert info != 0 or torch.allclose(x, torch.linalg.solve(a, b), rtol=1e-7, atol=0)


def test_each_copy_of_a_member_has_its_own_code(device):
    a, b = make("gaussian", N, device), side(device, 3, N, 2) * (1 + 2j)
    b[1, 4, 1] = torch.nan
    x, info = sg.solve_ex(a.T, b)
    assert info.tolist() == [0, Code.B_NOT_FINITE, 0] and x[1].isnan().all()
    assert torch.allclose(x[::2], torch.linalg.solve(a.T.to(b.dtype), b[::2]))


def test_a_named_precision_does_not_give_way(device):
    x, info = sg.solve_ex(make("cond1e13", 200, device), side(device, 200), precision="fp16")
    assert info > 0 and x.isnan().all()


def test_kept_factors(device):
    a, b = make("complex", N, device), side(device).to(torch.complex128)
    factors = sg.factorize(a)
    for trans, matrix in (("H", a.mH), ("N", a), ("T", a.T)):
        x, info = factors.solve_ex(b, trans=trans)
        assert info == 0 and errors(matrix.resolve_conj(), x, b)["meets_contract"]
    assert factors.solve_ex(b * torch.inf)[1] > 0
    assert factors.solve_ex(b)[1] == 0
    a[1, 2] += 1e-9
    if validate._ANY_ROUTE.is_small is None:
        with pytest.raises(ValueError, match="A has changed"):
            factors.solve_ex(b)
    else:
        assert factors.solve_ex(b)[1] == Code.CHANGED


def test_gradients(device):
    a, b = make("gaussian", N, device).requires_grad_(), side(device).requires_grad_()
    ours = torch.autograd.grad(sg.solve_ex(a, b)[0].square().sum(), (a, b))
    theirs = torch.autograd.grad(torch.linalg.solve(a, b).square().sum(), (a, b))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("weight", [0, 2.0**-700, 2.0**-950, 2.0**-1040])
def test_a_gradient_that_vanishes_is_not_nan(device, weight):
    a = torch.tensor([[4.0, 0], [2, 2]], dtype=torch.float64, device=device)
    b = a[1].clone().requires_grad_()
    x, info = sg.solve_ex(a, b)
    (weight * x[1]).backward()
    assert not info and b.grad.tolist() == [-weight / 4, weight / 2]


def test_a_second_derivative_at_a_gradient_of_zero():
    a, b = 1e-80 * torch.eye(2).double(), torch.zeros(2).double()
    found = torch.func.hessian(lambda b: sg.solve_ex(a, b)[0].square().sum())(b)
    torch.testing.assert_close(found, 2e160 * torch.eye(2).double())


def test_numpy_vmap_and_empty_stacks():
    x, info = sg.solve_ex(np.array([np.eye(2), np.ones((2, 2))]), [1, 2])
    assert info.dtype == np.int32 and (info > 0).tolist() == [False, True]
    assert x[0].tolist() == [1, 2]
    x, info = torch.vmap(sg.solve_ex)(torch.eye(2).expand(3, 2, 2), torch.ones(3, 2))
    assert info.tolist() == [0, 0, 0] and x.eq(1).all()
    assert sg.solve_ex(torch.ones(0, 2, 2), torch.ones(2))[1].shape == (0,)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("n", "options"), [(100, {}), (600, {}), (900, {}), (1500, {"precision": "fp16x2"})]
)
@pytest.mark.parametrize("keeps", [False, True])
def test_a_captured_graph_solves_new_data(n, options, keeps):
    a, b = make("gaussian", n, "cuda"), side("cuda", n)
    factors = sg.factorize(a, **options) if keeps else None

    def call():
        return factors.solve_ex(b) if keeps else sg.solve_ex(a, b, **options)

    call()
    warnings.filterwarnings("ignore", "Synchronization debug mode")
    try:
        torch.cuda.set_sync_debug_mode("error")
        call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        x, info = call()
    for seed in (1, 2):
        b.normal_()
        if not keeps:
            a.copy_(make("gaussian", n, "cuda", seed))
        sg.solve(make("gaussian", n, "cuda", 9), b)
        graph.replay()
        assert info == 0 and errors(a, x, b)["meets_contract"]
    a[1] = a[0]
    graph.replay()
    assert info > 0 and x.isnan().all()
