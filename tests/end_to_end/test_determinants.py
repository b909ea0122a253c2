import itertools
import math
import subprocess
import sys
import warnings
from fractions import Fraction

import numpy as np
import pytest
import scipy.linalg
import torch
from numpy.testing import assert_allclose

import ssblast_gemm as sg
from tests.support.systems import M, assert_contract, make, normal, positive_definite


def slogdet(a, device, atol=None, route=None, **options):
    factors = sg.factorize(torch.tensor(a, device=device), device=route, **options)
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


def test_a_determinant_beyond_float64s_range(route, device):
    a = normal(50, 50)
    found, _ = slogdet(a * 2.0**-1000, device, route=route)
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


def test_bad_calls_are_refused(route):
    a = torch.tensor(M, device=route.device)
    factors = sg.factorize(a, device=route)
    with pytest.raises(ValueError, match="atol"):
        factors.slogdet(atol=-1)
    a[0, 0] = 9
    with pytest.raises(ValueError, match="A has changed"):
        factors.slogdet()


@pytest.mark.parametrize("atol", [None, 1e-2])
@pytest.mark.parametrize("assume_a", ["gen", "pos"])
@pytest.mark.parametrize(("n", "jitter"), [(400, 1e-11), (1500, 3e-10)])
def test_a_skew_part_of_the_size_of_rounding_counts(device, n, jitter, assume_a, atol):
    points, signs = np.linspace(0, 1, n), np.triu(np.sign(normal(n, n)), 1)
    a = (
        np.exp(-2 * (points[:, None] - points) ** 2)
        + jitter * np.eye(n)
        + 5e-14 * (signs - signs.T)
    )
    found, _ = slogdet(a, device, atol, assume_a=assume_a)
    # The libraries' roundings differ by about as much, so the reference is this device's LU.
    pivots = torch.linalg.lu_factor(torch.tensor(a, device=device)).LU.diagonal()
    assert_allclose(found, [1, pivots.abs().log().sum().item()], rtol=0, atol=atol or 1e-3)


def exact_determinant(a):
    rows = [[Fraction(entry) for entry in row] for row in a]
    terms = (
        round(np.linalg.det(np.eye(len(a))[list(order)]))
        * math.prod(row[j] for row, j in zip(rows, order, strict=True))
        for order in itertools.permutations(range(len(a)))
    )
    return sum(terms)


@pytest.mark.parametrize("padding", [0, 200, 510])
@pytest.mark.parametrize(
    "a",
    [
        [[1, 1e20, 1e20], [1, 1, 2], [1, 2, 1]],
        [[1, 1, 1], [1, 1e-30, 2e-30], [1, 3e-30, 1e-30]],
        [[1e-300, 1e300, 1e300], [1e-300, 1, 2], [1e-300, 2, 1]],
    ],
)
def test_wild_units_at_every_size(device, a, padding):
    expected = float(exact_determinant(a))
    tensor = torch.tensor(scipy.linalg.block_diag(a, np.eye(padding)), device=device)
    assert_allclose(sg.linalg.det(tensor).item(), expected, rtol=1e-14)
    found = [each.item() for each in sg.linalg.slogdet(tensor)]
    assert_allclose(found, [np.sign(expected), np.log(abs(expected))], rtol=1e-14, atol=1e-14)


def test_entries_of_wild_sizes(device):
    rng = np.random.default_rng(0)
    a = rng.uniform(1, 9, (150, 4, 4)) * 10.0 ** rng.integers(-40, 40, (150, 4, 4))
    expected = [float(exact_determinant(each)) for each in a]
    assert_allclose(sg.linalg.det(torch.tensor(a, device=device)).cpu(), expected, rtol=1e-10)


@pytest.mark.parametrize("padding", [0, 600])
@pytest.mark.parametrize(
    ("a", "expected"),
    [
        (np.diag([2, 3, 5, 7]), 210),
        (np.diag([1e200 + 0j, 1e200]), complex(np.inf, 0)),
        (np.diag([2.0**900, 2.0**900, 2.0**-900, 2.0**-901]), 0.5),
        ([[1, 1e-320 + 1e-320j], [1, 0]], -1e-320 - 1e-320j),
        ([[1, 2], [2, 4]], 0),
    ],
)
def test_det_multiplies_the_pivots(device, a, expected, padding):
    tensor = torch.tensor(scipy.linalg.block_diag(a, np.eye(padding)), device=device)
    assert sg.linalg.det(tensor).item() == expected


def cofactors_of(a):
    n = len(a)
    minor = lambda i, j: np.delete(np.delete(a, i, 0), j, 1)  # noqa: E731
    return [[(-1) ** (i + j) * np.linalg.det(minor(i, j)) for j in range(n)] for i in range(n)]


SINGULAR = [
    [[3, 6], [1, 2 + 1e-13]],
    [[3, 6], [1, 2]],
    [[1, 2], [2, 4]],
    [[0, 1, 0], [0, 0, 1], [0, 0, 0]],
    [[1, 2, 3], [2, 4, 6], [3, 6, 9]],
    [[1j, 2, 3], [2j, 4, 6], [1, 1j, 0]],
    np.zeros((3, 3)),
    [[0]],
]


@pytest.mark.parametrize(
    "a", [*SINGULAR, np.array([[3, 6], [1, 2]]) * [[1e100], [1e-100]], M * 1e200]
)
def test_the_gradient_of_det_is_the_cofactors_at_any_rank(device, a):
    a = np.array(a) * 1.0
    leaf = torch.tensor(np.array([a, np.eye(len(a))]), device=device, requires_grad=True)
    gradient = torch.autograd.grad(sg.linalg.det(leaf).real.sum(), leaf)[0].numpy(force=True)
    assert_allclose(
        gradient[0], np.conj(cofactors_of(a)), rtol=1e-12, atol=1e-13 * (abs(a).max() < 10)
    )
    assert_allclose(gradient[1], np.eye(len(a)), atol=1e-15)


@pytest.mark.parametrize("a", [*SINGULAR, normal(3, 3), normal(2, 2, is_complex=True)])
def test_higher_derivatives_of_det_at_any_rank(a):
    leaf = torch.tensor(np.array(a) * 1.0, requires_grad=True)
    assert torch.autograd.gradcheck(sg.linalg.det, leaf, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(sg.linalg.det, leaf, check_fwd_over_rev=True, atol=1e-4)


@pytest.mark.parametrize("scale", [1e-30, 1e-12, 1e12, 1e30])
@pytest.mark.parametrize("derivative", [torch.func.grad, torch.func.hessian])
@pytest.mark.parametrize(
    "a", [[[0, 0, 0], [4, 5, 6], [7, 8, 10]], [[-2, 0, 3e-7], [-9e14, 0, 0], [9e13, 0, 0]]]
)
def test_derivatives_of_det_with_a_line_of_zeros_at_any_scale(a, derivative, scale):
    a = torch.tensor(a, dtype=torch.float64) * scale
    expected = derivative(lambda a: a[0] @ torch.linalg.cross(a[1], a[2]))(a)
    assert (derivative(sg.linalg.det)(a) - expected).abs().max() <= 1e-13 * expected.abs().max()


@pytest.mark.parametrize("decades", [5, 20, 40])
def test_no_gradient_of_det_is_wrong_in_silence(device, decades):
    rng, silent = np.random.default_rng(0), 0
    for _ in range(60):
        a = rng.integers(-2, 3, (3, 3)) * 10 ** rng.uniform(-decades, decades, (3, 3))
        a[2] = a[0] * 2.0 ** rng.integers(-3 * decades, 3 * decades)
        leaf = torch.tensor(a, device=device, requires_grad=True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = torch.autograd.grad(sg.linalg.det(leaf), leaf)[0].numpy(force=True)
        if not any(each.category is scipy.linalg.LinAlgWarning for each in caught):
            exact = np.vectorize(Fraction)(a)
            expected = np.cross(exact[[1, 2, 0]], exact[[2, 0, 1]]).astype(float)
            assert abs(found - expected).max() <= 1e-5 * abs(expected).max() or not expected.any()
            silent += 1
    assert silent >= 15


@pytest.mark.parametrize("decades", [2, 6, 12])
def test_no_second_derivative_of_det_is_wrong_in_silence(device, decades):
    rng, silent = np.random.default_rng(0), 0
    for _ in range(12):
        rows, columns = 10.0 ** rng.integers(-decades, decades + 1, (2, 3))
        a = torch.tensor(rng.integers(-3, 4, (3, 3)) * rows[:, None] * columns, device=device)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = torch.func.hessian(sg.linalg.det)(a)
        if not any(each.category is scipy.linalg.LinAlgWarning for each in caught):
            expected = torch.func.hessian(lambda a: a[0] @ torch.linalg.cross(a[1], a[2]))(a)
            assert (found - expected).abs().max() <= 1e-6 * expected.abs().max()
            silent += 1
    assert silent >= 6


def change_of_gradient(det, a, direction):
    return torch.func.jvp(torch.func.grad(det), (a,), (direction,))[1]


@pytest.mark.parametrize("size", [1e-20, 1e-12, 1, 1e15, math.nan])
@pytest.mark.parametrize("diagonal", [[1e5, 1, 1], [1e21, 1e16, 1e16], [1, 1, 0]])
def test_a_second_derivative_of_det_is_linear_in_its_direction(diagonal, size):
    a = torch.tensor(diagonal, dtype=torch.float64).diag()
    direction = size * torch.arange(1, 10, dtype=torch.float64).view(3, 3)
    expected = change_of_gradient(lambda a: a[0] @ torch.linalg.cross(a[1], a[2]), a, direction)
    found = change_of_gradient(sg.linalg.det, a, direction)
    assert_allclose(found, expected, atol=1e-13 * float(expected.abs().nan_to_num().max()))


@pytest.mark.parametrize("outer", [torch.func.jacrev, torch.func.jacfwd])
def test_a_large_uneven_matrix_warns_only_of_its_second_derivative(outer):
    a = torch.tensor(np.eye(20) + normal(20, 20) / 20) * torch.tensor([1e6] + 19 * [1.0])
    gradient = torch.func.grad(sg.linalg.det)
    torch.testing.assert_close(gradient(a), torch.func.grad(torch.linalg.det)(a))
    with pytest.warns(scipy.linalg.LinAlgWarning, match="derivative of det may be inaccurate"):
        found = outer(lambda a: gradient(a)[0, 0])(a)
    torch.testing.assert_close(
        found, outer(lambda a: torch.func.grad(torch.linalg.det)(a)[0, 0])(a)
    )


def test_a_vectorized_hessian_of_det_near_a_singular_matrix():
    a = torch.tensor([[1, 2], [2, 4.0001]], dtype=torch.float64)
    found = torch.autograd.functional.hessian(sg.linalg.det, a, vectorize=True)
    assert_allclose(found.reshape(4, 4), np.fliplr(np.diag([1, -1, -1, 1])), atol=1e-14)


def test_a_singular_member_spoils_no_other_members_gradient(device):
    a = torch.tensor(np.array([M, [[1, 2], [2, 4]]]), device=device, requires_grad=True)
    first, second = (torch.autograd.grad(sg.linalg.slogdet(a)[1][i], a)[0].cpu() for i in (0, 1))
    assert_allclose(first, [np.linalg.inv(M).T, np.zeros((2, 2))], rtol=1e-15)
    assert second[1].isnan().all() and not second[0].any()


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 0)])
def test_an_empty_batch_has_an_empty_gradient(shape):
    a = torch.zeros(shape, dtype=torch.float64, requires_grad=True)
    results = [sg.linalg.det(a), sg.linalg.slogdet(a)[1], sg.linalg.inv(a)]
    for result in results + [sg.factorize(a).slogdet()[1] for _ in range(shape[1] > 0)]:
        assert torch.autograd.grad(result.sum(), a)[0].shape == shape
