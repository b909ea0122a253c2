"""Batches through solve() and factorize(): shapes, hard members, reports and gradients."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.linalg
import torch
from numpy.linalg import LinAlgError
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import LinAlgWarning
from torch.autograd import gradcheck, gradgradcheck

import ssblast_gemm as sg
from ssblast_gemm.solver.dispatch.member import Member, place
from ssblast_gemm.solver.small import route
from tests.support.batches import assert_each_meets_contract, matrices, stack, with_condition
from tests.support.systems import M, V, normal

pytestmark = pytest.mark.timeout(120)


@pytest.fixture
def dispatched(monkeypatch):
    """The matrices that have gone down the blocked route."""
    seen = []
    monkeypatch.setattr(
        "ssblast_gemm.solver.solver.place", lambda a, *rest: seen.append(a) or place(a, *rest)
    )
    return seen


@pytest.mark.parametrize("assume_a", ["gen", "pos"])
@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize(("members", "n"), [(700, 1), (700, 2), (900, 16), (9, 65), (2, 140)])
def test_each_member_meets_the_contract(device, dispatched, members, n, is_complex, assume_a):
    scales = 10.0 ** (30 * stack(members, 1, 1, device=device))
    a = matrices(members, n, is_complex, assume_a == "pos", device) * scales
    b = stack(members, n, 2, is_complex=is_complex, device=device)
    given = a.clone(), b.clone()
    x = sg.solve(a, b, assume_a=assume_a)
    assert assert_each_meets_contract(a, x, b)["componentwise_error"] <= 2.0**-51
    assert torch.equal(a, given[0]) and torch.equal(b, given[1]) and not dispatched


@pytest.mark.parametrize(
    ("of_a", "of_b"),
    [
        ((5,), (3,)),
        ((3,), (3, 3)),
        ((5,), (1, 3, 2)),
        ((), (4, 2, 3, 1)),
        ((2, 1), (4, 3, 2)),
        ((1,), (3,)),
        ((0,), (3,)),
        ((2, 0), (2, 1, 3, 2)),
        ((), (0, 3, 1)),
        ((4,), (3, 0)),
    ],
)
@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_shapes_follow_numpy(device, of_a, of_b, precision):
    a, b = normal(*of_a, 3, 3), normal(*of_b, is_complex=True)
    # NumPy 1 follows NumPy 2's rule only if b has as many axes as a.
    expected = np.linalg.solve(a, np.array(b if b.ndim > 1 else b[:, None], ndmin=a.ndim))
    expected = expected if b.ndim > 1 else expected[..., 0]
    options = {"device": device, "precision": precision}
    x, report = sg.solve(a, b, return_report=True, **options)
    for found in (x, sg.factorize(a, **options).solve(b)):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert_allclose(found, expected, atol=1e-11)
    assert report.failed == ()


def test_one_matrix_with_a_stack_of_b_is_factored_once(device, dispatched):
    a, b = matrices(2, 20, device=device)[:, None], stack(6, 20, 1, device=device)
    x, report = sg.solve(a, b, precision="fp16x2", return_report=True)
    assert_each_meets_contract(a, x, b)
    assert len(dispatched) == 2 and report.precision == "fp16x2"


VIEWS = {
    "float32": lambda z: z.real.float(),
    "integers": lambda z: (100 * z.real).int(),
    "complex64": lambda z: z.cfloat(),
    "mH": lambda z: z.mH,
    "lazily negated": lambda z: z.conj().imag,
    "members innermost": lambda z: z.permute(2, 3, 0, 1).contiguous().permute(2, 3, 0, 1),
    "leading axes swapped": lambda z: z.transpose(0, 1),
    "a window": lambda z: z.real[:, ::2, 1:, :-1],
    "expanded": lambda z: z[:1, :1].expand(z.shape),
}


@pytest.mark.parametrize("view", VIEWS)
def test_types_and_strides_give_the_bits_of_a_clean_copy(device, view):
    a = VIEWS[view](stack(3, 4, 6, 6, is_complex=True, device=device))
    b = stack(2, a.shape[-1], is_complex=True, device=device).mH
    clean = [torch.from_numpy(np.array(each.numpy(force=True), order="C")) for each in (a, b)]
    x = sg.solve(a, b)
    assert_each_meets_contract(a, x, b)
    assert torch.equal(x.cpu(), sg.solve(*clean, device=device))


def test_numpy_layouts(device):
    a, b = normal(4, 5, 5), normal(4, 5, 1)
    odd = np.asfortranarray(a[::-1]).astype(">f8")[::-1]
    assert_array_equal(sg.solve(odd, b.tolist(), device=device), sg.solve(a, b, device=device))


@pytest.mark.gpu
def test_cupy_on_a_side_stream():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        a, b = cupy.array(normal(50, 40, 40)) * 2, cupy.array(normal(50, 40, 1))
        x = sg.solve(a, b)
        assert isinstance(x, cupy.ndarray)
        assert_each_meets_contract(a.get(), x.get(), b.get())


@pytest.mark.gpu
def test_host_input_goes_to_the_gpu_only_if_that_pays():
    for members, expected in ((10, "cpu"), (3000, "cuda:0")):
        a, b = normal(members, 32, 32), normal(32, 1)
        x, report = sg.solve(a, b, return_report=True)
        assert_each_meets_contract(a, x, b)
        assert report.device == expected


@pytest.mark.gpu
def test_a_batch_filled_on_a_busy_side_stream():
    source, b = matrices(64, 20, device="cuda"), stack(64, 20, 1, device="cuda")
    a, expected = torch.zeros_like(source), sg.solve(source, b)
    with torch.cuda.stream(torch.cuda.Stream()):
        for exponent in range(50):
            torch.cuda._sleep(1_000_000)
            torch.mul(source, 2.0**exponent, out=a)
            assert torch.equal(sg.solve(a, b) * 2.0**exponent, expected)


def test_threads_do_not_hear_each_others_alarms(device):
    start = threading.Barrier(4)

    def work(number):
        a, b = matrices(30, 5, device=device), stack(30, 5, 1, device=device)
        a[number] = torch.nan if number % 2 else a[number]
        start.wait()
        for _ in range(20):
            if number % 2:
                with pytest.raises(ValueError, match=f"member {number}: A contains NaN"):
                    sg.solve(a, b)
            else:
                assert_each_meets_contract(a, sg.solve(a, b), b)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def among_easy(a, b):
    """A batch of three whose member 1 is this system."""
    a, b = np.asarray(a), np.reshape(b, (len(b), -1))
    return np.array([np.eye(len(a)), a, np.eye(len(a))]), np.array([b * 0 + 1, b, b * 0 + 2])


def growing(n):
    a = np.eye(n) - np.tri(n, k=-1)
    a[:, -1] = 1
    return a


UNITS = 10.0 ** np.random.default_rng(0).choice([-10, 10], 40)
BAND = scipy.linalg.toeplitz([4.0, -1] + [0] * 38)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ([[1, 1], [1, 1 + 2**-30]], [2, 2 + 2**-30], [1, 1]),
        (M * 1e-200, V * 1e-200, [1, 2]),
        (M * 1e200, V * 1e200, [1, 2]),
        (M * 2.0**-1040, V * 2.0**-1040, [1, 2]),
        (M, np.outer(V, [1, 1e-30, 0]), np.outer([1, 2], [1, 1e-30, 0])),
        (M, 1j * V, [1j, 2j]),
        ([[2, 1j], [1j, 2]], [2 + 1j, 2 + 1j], [1, 1]),
        (np.eye(3), [1e308, 1, 1e-308], [1e308, 1, 1e-308]),
        (growing(128), growing(128) @ np.arange(1, 129), np.arange(1, 129)),
        (0.3 + np.eye(100), np.ones(100), np.full(100, 1 / 31)),
        (BAND * UNITS, BAND.sum(axis=1), 1 / UNITS),
    ],
)
def test_a_hard_member_is_solved_with_no_signal(device, a, b, expected):
    x = sg.solve(*among_easy(a, b), device=device)
    assert_allclose(x[1], np.reshape(expected, x[1].shape), rtol=1e-12)
    assert (x[0] == 1).all() and (x[2] == 2).all()


@pytest.mark.parametrize(
    ("a", "b", "assume_a", "error", "message"),
    [
        (np.zeros((2, 2)), V, "gen", LinAlgError, "A is singular"),
        ([[1, 2], [2, 4]], V, "gen", LinAlgError, "A is singular"),
        (M * 1e-300, V * 1e300, "gen", LinAlgError, "x is not finite"),
        ([[4, 1], [2, np.nan]], V, "gen", ValueError, "A contains NaN"),
        (M, V, "pos", LinAlgError, "A is not Hermitian"),
        ([[1, 2], [2, 1]], V, "pos", LinAlgError, "A is not positive definite"),
    ],
)
@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_a_bad_member_is_named_or_gets_nan(device, a, b, assume_a, error, message, precision):
    a, b = among_easy(a, b)
    options = {"device": device, "assume_a": assume_a, "precision": precision}
    with pytest.raises(error, match=f"^member 1: {message}"):
        sg.solve(a, b, **options)
    with pytest.warns(LinAlgWarning, match=f"^member 1: {message}.*NaN for 1 of 3") as caught:
        x, report = sg.solve(a, b, singular="nan", return_report=True, **options)
    assert len(caught) == 1 and report.failed == (1,) and report.rcond == 1
    assert np.isnan(x[1]).all() and (x[0] == 1).all() and (x[2] == 2).all()


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (scipy.linalg.hilbert(14), np.ones(14), "singular to working precision"),
        ([[3, 1e-25], [15, 2e-25]], [1, 5], "forward error"),
        (M * 1e300, V * 1e-300, "underflows"),
    ],
)
def test_doubtful_members_share_one_warning(device, a, b, message):
    a, b = (np.array([each, each]) for each in among_easy(a, b))
    with pytest.warns(LinAlgWarning, match=rf"^member \(0, 1\): .*{message}.*2 of 6") as caught:
        x, report = sg.solve(a, b, device=device, return_report=True)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert report.failed == ((0, 1), (1, 1)) and "(1, 1)" in str(report)
    assert np.isfinite(x).all()


def test_many_hopeless_members_take_no_loop(device, dispatched):
    a, b = matrices(600, 8), stack(600, 8, 1)
    a[0::12], a[1::12, 2], a[2::12, :, 5], a[3::12, 7, 7] = 0, 0, 0, torch.inf
    a[4::12, 3], a[5::12, :, 0], b[6::12, 0] = a[4::12, 6], a[5::12, :, 1:4].sum(2), torch.nan
    is_bad = torch.arange(600) % 12 < 7
    with pytest.warns(LinAlgWarning, match="^member 0: A is singular.*350 of 600"):
        x, report = sg.solve(a.to(device), b, singular="nan", return_report=True)
    assert report.failed == tuple(is_bad.nonzero().ravel().tolist()) and len(dispatched) < 3
    assert x[is_bad].isnan().all()
    assert_each_meets_contract(a[~is_bad], x[~is_bad].cpu(), b[~is_bad])


@pytest.mark.parametrize("condition", [1e6, 1e12])
def test_ill_scaled_and_ill_conditioned_members_take_no_loop(device, dispatched, condition):
    rows, columns = 10.0 ** (4 * stack(2, 1000, 12, 1))
    a, b = with_condition(1000, 12, condition), stack(1000, 12, 1)
    if condition < 1e10:
        a, b = a * rows * columns.mT, b * rows
    assert_each_meets_contract(a, sg.solve(a, b, device=device), b)
    assert not dispatched


def test_sparse_members_in_wild_units_take_no_loop(device, dispatched):
    rows, columns = 10.0 ** (10 * stack(2, 300, 40, 1))
    a, y = torch.from_numpy(BAND) * rows * columns.mT, stack(300, 40, 1, seed=1)
    a[::2], columns[::2] = torch.from_numpy(BAND), 1
    b = a @ (y / columns)
    x, report = sg.solve(a, b, device=device, return_report=True)
    for found in (x, sg.factorize(a, device=device).solve(b)):
        assert_allclose(found * columns, y, atol=1e-13, rtol=0)
    assert report.backward_error < 2.0**-52 and not dispatched


@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_one_bad_entry_of_a_stack_of_b_spoils_only_itself(device, precision):
    b = np.tile(V[:, None], (4, 1, 2))
    b[2, 1, 0] = np.inf
    with pytest.raises(ValueError, match=r"^member 2: b contains Inf"):
        sg.solve(M, b, device=device, precision=precision)
    with pytest.warns(LinAlgWarning, match="^member 2: b contains Inf.*1 of 4"):
        x = sg.solve(M, b, device=device, precision=precision, singular="nan")
    assert np.isnan(x[2]).all()
    assert_allclose(np.delete(x, 2, axis=0), np.tile([[1], [2]], (3, 1, 2)), rtol=1e-15)


@pytest.mark.parametrize("a", [[[1, 2], [2, 4]], [[1, 2], [np.inf, 4]], scipy.linalg.hilbert(14)])
def test_a_single_matrix_may_get_nan(device, a):
    with pytest.warns(LinAlgWarning, match="^A (is singular|contains).*x is NaN$"):
        assert np.isnan(sg.solve(a, np.ones(len(a)), device=device, singular="nan")).all()
    with pytest.raises(ValueError, match="singular must be one of raise, nan"):
        sg.solve(M, V, singular="ignore")


@pytest.mark.parametrize("assume_a", ["gen", "pos"])
def test_the_report_describes_the_worst_member(device, assume_a):
    a, b = matrices(40, 30, is_positive=True), stack(40, 30, 2)
    a[17] = with_condition(1, 30, 1e9, is_positive=True)
    x, report = sg.solve(a, b, device=device, assume_a=assume_a, return_report=True)
    assert torch.equal(x, sg.solve(a, b, device=device, assume_a=assume_a))
    assert 0.25 < report.backward_error / assert_each_meets_contract(a, x, b)["backward_error"] < 4
    assert 0.1 < report.rcond * torch.linalg.cond(a[17], torch.inf) < 10
    assert 1e-9 < report.forward_error < 1e-5
    assert (report.precision, report.device[:3], report.failed) == ("fp64", device[:3], ())
    assert (len(report.history), report.history[-1]) == (report.iterations, report.backward_error)


@pytest.mark.parametrize("precision", ["auto", "fp32"])
@pytest.mark.parametrize(("is_complex", "assume_a"), [(False, "gen"), (True, "gen"), (True, "pos")])
def test_factorize(device, precision, is_complex, assume_a):
    a = matrices(4, 35, is_complex, assume_a == "pos", device)
    a[2] *= 2.0**-950  # beyond the small route's range
    factors = sg.factorize(a, precision=precision, assume_a=assume_a)
    b = stack(3, 4, 35, 2, is_complex=True, device=device)
    for trans, operator in {"N": a, "T": a.mT, "H": a.mH}.items():
        x = factors.solve(b, trans=trans)
        assert_each_meets_contract(operator, x, b)
    torch.testing.assert_close(factors.precondition(b, trans="H"), x, rtol=0.02, atol=0)
    with pytest.raises(ValueError, match="batch"):
        factors.as_linear_operator()
    a[3, 5, :2] = a[3, 5, :2].flip(0)
    with pytest.raises(ValueError, match="A has changed"):
        factors.solve(b)


def test_factors_that_meet_very_many_columns_give_way_to_the_blocked_route(dispatched, monkeypatch):
    monkeypatch.setattr(route, "_MOST_HOST_ENTRIES", 13_000)
    a, b = matrices(2, 130), stack(2, 130, 101)
    factors = sg.factorize(a)
    for columns, expected in ((100, 0), (101, 2), (101, 2), (1, 2)):
        assert_each_meets_contract(a, factors.solve(b[..., :columns]), b[..., :columns])
        assert len(dispatched) == expected
    a[1, 0, 0] = 0
    with pytest.raises(ValueError, match="A has changed"):
        factors.solve(b)


def test_factorize_names_a_singular_or_doubtful_member(device):
    with pytest.raises(LinAlgError, match=r"^member 1: A is singular"):
        sg.factorize(among_easy([[1, 2], [2, 4]], V)[0], device=device)
    a, b = among_easy(scipy.linalg.hilbert(14), np.zeros(14))
    with pytest.warns(LinAlgWarning, match="^member 1: A is singular"):
        factors = sg.factorize(a, device=device)
    with pytest.warns(LinAlgWarning, match="^member 1: A is singular"):
        factors.solve(b)


@pytest.mark.parametrize(
    ("of_a", "of_b", "is_complex"), [((2,), (3,), False), ((2, 1), (2, 3, 2), True)]
)
def test_gradcheck(device, of_a, of_b, is_complex):
    a = stack(*of_a, 3, 3, is_complex=is_complex, device=device).requires_grad_()
    b = stack(*of_b, is_complex=True, device=device, seed=1).requires_grad_()
    for solve in (sg.solve, lambda a, b: sg.factorize(a).solve(b, trans="T")):
        assert gradcheck(solve, (a, b), fast_mode=True, check_forward_ad=True)
        assert gradgradcheck(solve, (a, b), fast_mode=True)


def test_a_member_that_got_nan_spoils_no_gradient(device):
    a, b = matrices(4, 3, device=device), stack(3, device=device).requires_grad_()
    a[1], a[2, 0, 0] = 0, torch.nan
    with pytest.warns(LinAlgWarning, match="2 of 4"):
        x = sg.solve(a.requires_grad_(), b, singular="nan")
    expected = torch.linalg.solve(a[[0, 3]], b[:, None])
    ours, theirs = (torch.autograd.grad(each.nansum(), (a, b)) for each in (x, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-12, rtol=1e-12)


def test_factorize_names_a_member_by_its_leading_axes(device):
    a = torch.tensor(normal(3, 2, 4, 4), device=device)
    a[1, 0] = 0
    with pytest.raises(np.linalg.LinAlgError, match=r"member \(1, 0\)"):
        sg.factorize(a)


@pytest.mark.parametrize("scale", [1, 1j])
def test_one_b_that_overflows_spoils_no_other(device, scale):
    a, b = (
        torch.tensor(each, device=device)
        for each in (1e-20 * normal(4, 4), scale * normal(5, 4, 2))
    )
    expected = sg.solve(a, b)
    b[3] *= 1e300
    with pytest.raises(np.linalg.LinAlgError, match="member 3"):
        sg.solve(a, b)
    with pytest.warns(LinAlgWarning, match="member 3.* 1 of 5"):
        x = sg.solve(a, b, singular="nan")
    assert x[3].isnan().all()
    torch.testing.assert_close(x[[0, 1, 2, 4]], expected[[0, 1, 2, 4]])


def test_a_members_factors_are_freed_before_the_next_are_made(device, monkeypatch):
    made, alive, start = [], [], Member.__init__

    def counting(member, *given):
        alive.append(sum(each() is not None for each in made))
        made.append(weakref.ref(member))
        start(member, *given)

    monkeypatch.setattr(Member, "__init__", counting)
    a = torch.randn(4, 40, 40, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    a[1], a[2, 0, 0] = 0, torch.nan
    gc.disable()
    try:
        with pytest.warns(LinAlgWarning, match="2 of 4"):
            sg.solve(a.to(device), a[0, 0].to(device), precision="fp16x2", singular="nan")
    finally:
        gc.enable()
    assert alive == [0] * 4
