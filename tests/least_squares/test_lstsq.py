import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.linalg import LinAlgWarning

import ssblast_gemm as sg
from benchmarks import lstsq_campaign as campaign
from benchmarks.lstsq_campaign import BOUND, backward_error, with_spectrum
from ssblast_gemm.detect import DeviceInfo
from ssblast_gemm.runtime.arrays import CPU
from ssblast_gemm.solver.least_squares.householder import svd_by_eigenvalues
from ssblast_gemm.solver.matrix.placement import Route
from ssblast_gemm.solver.planning.precisions import PRECISIONS

GRAM, SKETCH = "Cholesky of the Gram matrix", "QR of a sketch"
SHIFTED = f"shifted {GRAM}"
#: A GPU's plan, with the twins of its kernels.
AS_ON_A_GPU = Route(
    CPU, info=DeviceInfo("a GPU", (9, 0), 2**36, 132, kernel_problem="it is absent")
)


def system(m, n, condition=3, is_complex=False, columns=()):
    rng = np.random.default_rng(0)
    a = with_spectrum(rng, m, n, np.geomspace(1, 1 / condition, min(m, n)), is_complex)
    return a, rng.standard_normal((m, *columns))


def close(x, expected, tolerance=1e-13):
    assert x.shape == expected.shape
    assert abs(x - expected).max(initial=0) <= tolerance * abs(expected).max(initial=0)


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_the_quick_part_of_the_campaign(first, device):
    route = AS_ON_A_GPU if device == "cpu" and first % 100 else device
    outcomes = [campaign.run(seed, route) for seed in range(first, first + 50)]
    assert [each for each in outcomes if each.verdict not in campaign.PASSING[:3:2]] == []


def test_the_campaigns_estimate_finds_the_normal_equations_out():
    a, _ = system(200, 20, 1e6)
    b = a @ np.ones(20)
    assert backward_error(a, np.linalg.solve(a.T @ a, a.T @ b), b) > 100 * BOUND
    assert backward_error(a, campaign.by_householder(a, b), b) < BOUND


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("shape", "is_complex"), [((900, 40), False), ((20, 700), True)])
def test_every_precision_solves_an_easy_matrix_at_once(precision, shape, is_complex, device):
    a, b = system(*shape, 1.5, is_complex, (2,))
    x, report = sg.lstsq(a, b, precision=precision, device=device, return_report=True)
    close(x, np.linalg.pinv(a) @ b)
    assert [each[:2] for each in report.attempts] == [(precision, GRAM)]
    assert report.backward_error <= BOUND and report.rank == min(shape)
    assert report.rcond == pytest.approx(1 / np.linalg.cond(a), rel=0.4)


@pytest.mark.parametrize(
    ("shape", "condition", "methods"),
    [
        ((600, 30), 1e6, [GRAM, GRAM]),
        ((3000, 30), 1e11, [GRAM, GRAM, SKETCH]),
        ((40, 30), 1e11, [GRAM, GRAM, SHIFTED]),
    ],
)
@pytest.mark.parametrize("residual", [0, 1e-9, 1])
def test_a_harder_matrix_climbs_no_further_than_it_must(
    shape, condition, methods, residual, device
):
    a, rest = system(*shape, condition)
    basis = np.linalg.qr(a)[0]
    b = a @ np.ones(30) + residual * (rest - basis @ (basis.T @ rest))
    route = AS_ON_A_GPU if device == "cpu" else device
    x, report = sg.lstsq(a, b, precision="fp16", device=route, return_report=True)
    assert [each.method for each in report.attempts] == methods
    assert backward_error(a, x, b) <= BOUND


@pytest.mark.parametrize("span", [10, 400, 1000])
def test_the_units_of_the_columns_do_not_matter(span, device):
    a, b = system(60, 9)
    units = 2.0 ** np.linspace(-span, span, 9).round()
    assert_allclose(sg.lstsq(a * units, b, device=device) * units, sg.lstsq(a, b), rtol=1e-12)


def test_a_wide_matrix_has_full_rank_whatever_the_units_of_its_columns(device):
    a = np.array([[1e-30, 1, 0], [0, 1, 1e-30]])
    x, report = sg.lstsq(a, np.array([1.0, -1]), device=device, return_report=True)
    assert_allclose(x[::2], [1e30, -1e30], rtol=1e-14)
    assert report.rank == 2


def test_in_qr_light_rows_still_count_beside_heavy_ones(device):
    a = np.array([[0, 2, 1], [1e20, 1e20, 0], [1e20, 0, 1e20], [0, 1, 1]])
    route = AS_ON_A_GPU if device == "cpu" else device
    x, report = sg.lstsq(a, a @ [1.0, 2, 3], rcond=1e-30, device=route, return_report=True)
    assert report.attempts[-1].method == "QR"
    assert_allclose(x, [1, 2, 3], rtol=1e-12)


@pytest.mark.parametrize("precision", ["auto", "fp16", "fp8"])
@pytest.mark.parametrize("shape", [(400, 12), (12, 12), (12, 50)])
def test_a_deficient_rank_gives_the_shortest_x_and_one_warning(shape, precision, device):
    rng = np.random.default_rng(1)
    a = with_spectrum(rng, *shape, np.linspace(1, 2, 11), True) * np.geomspace(1, 100, shape[1])
    b = a @ rng.standard_normal((shape[1], 2)) + [0, 1]
    with pytest.warns(LinAlgWarning, match="rank is 11 of 12; x is the shortest") as caught:
        x, report = sg.lstsq(a, b, precision=precision, device=device, return_report=True)
    close(x, np.linalg.pinv(a, 1e-10) @ b, 1e-11)
    assert (len(caught), report.rank, caught[0].filename) == (1, 11, __file__)
    assert report.backward_error < 4 * BOUND


@pytest.mark.parametrize("is_complex", [False, True])
def test_a_large_deficient_matrix(is_complex, device):
    values = np.geomspace(1, 1e-3, 120)
    a = with_spectrum(np.random.default_rng(4), 300, 130, values, is_complex)
    close(
        sg.lstsq(a, np.ones(300), rcond=1e-9, device=device), np.linalg.pinv(a, 1e-9).sum(1), 1e-10
    )
    square = torch.tensor(np.linalg.qr(a, mode="r"), device=device)
    left, found, right = svd_by_eigenvalues(square)
    assert_allclose(found.cpu(), np.r_[values, np.zeros(10)], rtol=0, atol=4e-15)
    torch.testing.assert_close((left * found) @ right, square, rtol=0, atol=1e-14)


def test_a_report_changes_no_bit_of_x():
    a, b = system(900, 40, 10)
    x, report = sg.lstsq(a, b, precision="fp16", return_report=True)
    assert (x == sg.lstsq(a, b, precision="fp16")).all()
    assert report.history == tuple(sorted(report.history, reverse=True)) and report.iterations > 3


def test_a_zero_b_hides_no_deficiency_and_a_zero_a_gives_zeros():
    for a, rank in ((np.ones((40, 2)), 1), (np.zeros((40, 2)), 0)):
        with pytest.warns(LinAlgWarning, match=f"rank is {rank} of 2"):
            x, report = sg.lstsq(a, np.full(40, 1 - rank), precision="fp16", return_report=True)
        assert (x.tolist(), report.rank) == ([0, 0], rank)


@pytest.mark.parametrize(("rcond", "rank"), [(0, 6), (0.9e-5, 6), (1.1e-5, 5), (0.03, 2), (1, 0)])
@pytest.mark.parametrize("shape", [(80, 6), (6, 80)])
def test_rcond_cuts_the_singular_values_off_in_silence(shape, rcond, rank, device):
    a, b = system(*shape, 1e5)
    x, report = sg.lstsq(a, b, rcond=rcond, device=device, return_report=True)
    close(x, np.linalg.pinv(a, rcond) @ b, 1e-9)
    assert report.rank == rank


def test_rcond_applies_to_the_matrix_in_the_callers_units():
    x = sg.lstsq(np.array([[1, 0], [0, 1e-9], [0, 0]]), np.ones(3), rcond=1e-6)
    assert_allclose(x, [1, 0], atol=1e-15)


@pytest.mark.parametrize(
    ("of_a", "of_b"),
    [
        ((3, 9, 4), (9,)),
        ((3, 4, 9), (3, 4, 2)),
        ((9, 4), (2, 3, 9, 2)),
        ((2, 1, 9, 4), (3, 9, 1)),
        ((1, 9, 4), (1, 9, 2)),
        ((0, 9, 4), (9,)),
        ((9, 4), (9, 0)),
        ((4, 9), (4, 0)),
        ((1, 1), (1,)),
    ],
)
def test_batches_broadcast_as_for_solve(of_a, of_b, device):
    rng = np.random.default_rng(2)
    a, b = rng.standard_normal(of_a), rng.standard_normal(of_b) * (1 + 2j)
    for right_side in (b, b.real):
        x, _ = sg.lstsq(a, right_side, device=device, return_report=True)
        close(x, np.linalg.pinv(a) @ right_side)


def test_a_batch_names_its_deficient_members():
    a = np.random.default_rng(3).standard_normal((4, 9, 3))
    a[1::2, :, 0] = 0
    with pytest.warns(LinAlgWarning, match="member 1: .* 2 of 3.* for 2 of 4 members"):
        x, report = sg.lstsq(a, np.ones(9), return_report=True)
    close(x, np.linalg.pinv(a) @ np.ones(9))
    assert (report.rank, report.failed) == (2, (1, 3))


@pytest.mark.parametrize("precision", ["fp16", "fp64"])
@pytest.mark.parametrize(
    "view",
    [
        lambda a: a.conj(),
        lambda a: a.mH,
        lambda a: a[::2, 1::3],
        lambda a: a.imag,
        lambda a: a.real.float(),
        lambda a: (9 * a.real).int(),
        lambda a: a.T.contiguous().T[3:],
        lambda a: a[:, :1],
    ],
)
def test_any_type_and_strides_are_read_and_left_alone(view, precision, device):
    whole = torch.randn(1500, 12, dtype=torch.complex128, generator=torch.manual_seed(0)).to(device)
    a = view(whole)
    b, before = whole[: len(a), 0].real, whole.clone()
    x = sg.lstsq(a, b, precision=precision)
    close(x.numpy(force=True), np.linalg.pinv(a.to(x.dtype).numpy(force=True)) @ b.cpu().numpy())
    assert x.device == a.device and torch.equal(whole, before)
    assert torch.equal(x, sg.lstsq(a, b, precision=precision))


@pytest.mark.parametrize(("shape", "condition"), [((700, 9), 3), ((900, 9), 1e10), ((9, 40), 1e10)])
def test_a_matrix_may_stay_on_the_host(shape, condition, device):
    a, b = system(*shape, condition)
    route = Route(torch.device(device), stays_on_host=True)
    x, report = sg.lstsq(a, b, precision="fp16", device=route, return_report=True)
    assert backward_error(a, x, b) <= BOUND and "left on the host" in report.reason


A, B = np.arange(6.0).reshape(3, 2), np.ones(3)


@pytest.mark.parametrize(
    ("a", "b", "options", "kind", "message"),
    [
        (A * [1, np.nan], B, {}, ValueError, "A contains NaN"),
        (A.T + np.array([0, 0, np.inf]), B[:2], {}, ValueError, "A contains Inf"),
        (A, B * [1, np.inf, 1], {}, ValueError, "b contains Inf"),
        (np.stack([A, A * np.nan]), B, {}, ValueError, "member 1: A contains NaN"),
        (A, B[:2], {}, ValueError, r"needs \(3,\) or \(3, k\)"),
        (B, B, {}, ValueError, "A must be a matrix"),
        (A[:, :0], B, {}, ValueError, "A is empty"),
        (A.astype(str), B, {}, TypeError, "A holds text"),
        (A, B, {"rcond": -1}, ValueError, "rcond must be"),
        (A, B, {"rcond": np.nan}, ValueError, "rcond must be"),
        (A, B, {"precision": "fp4"}, ValueError, "precision must be"),
        (A, B, {"device": "tpu"}, ValueError, "device must be"),
        (A * 1e-300, B * 1e300, {}, np.linalg.LinAlgError, "overflows"),
    ],
)
def test_bad_input_gets_the_errors_of_solve(a, b, options, kind, message):
    with pytest.raises(kind, match=message):
        sg.lstsq(a, b, **options)


def test_the_ends_of_the_range():
    for scale in (3e307, 2.0**-1070):
        assert_allclose(sg.lstsq(A * scale, A[:, 1] * scale), [0, 1], atol=1e-14)
        assert_allclose(
            sg.lstsq(A.T * scale * 1j, B[:2] * scale), sg.lstsq(A.T * 1j, B[:2]), atol=1e-14
        )
    with pytest.warns(LinAlgWarning, match="underflows"):
        sg.lstsq(A * 1e300, B * 1e-300)


def test_solve_reports_its_rank_and_names_lstsq():
    assert sg.solve(np.eye(3), B, return_report=True)[1].rank == 3
    assert sg.solve(np.eye(3), B, precision="fp16", return_report=True)[1].rank == 3
    with pytest.raises(ValueError, match=r"must be square.*lstsq"):
        sg.solve(A, B)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_memory_beyond_a_is_small(precision):
    a = torch.randn(1 << 19, 256, dtype=torch.float64, device="cuda")
    a[:, 0] = a[:, 1] + 1e-8 * a[:, 0]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    report = sg.lstsq(a, a.sum(1), precision=precision, return_report=True)[1]
    assert report.attempts[-1].method != "QR"
    assert torch.cuda.max_memory_allocated() - before < a.nbytes / 3


@pytest.mark.parametrize("tiny", [1e-310, 1e-320])
def test_a_complex_matrix_with_subnormal_rows(tiny):
    a = np.array([[1, 1, 1], [0, 1j, 1], [0, 1, 2j], [0, 1, 0]]) * np.c_[[1, tiny, tiny, tiny]]
    with pytest.warns(LinAlgWarning, match="rank is 1 of 3"):
        close(sg.lstsq(a, np.ones(4)), np.full(3, 1 / 3))
    close(sg.lstsq(a.T, np.ones(3), rcond=1e-9), np.eye(4)[0])


def dummy_variables(m):
    """Returns an intercept beside four sorted indicators, a b, and the shortest x that fits it."""
    groups, means = np.sort(np.random.default_rng(m).integers(4, size=m)), np.array([1.0, 2, 3, 7])
    return np.c_[np.ones(m), np.eye(4)[groups]], means[groups], np.r_[2.6, means - 2.6]


@pytest.mark.parametrize("phase", [1, 0.6 + 0.8j])
@pytest.mark.parametrize("rcond", [2.0**-52, 1e-14, 1e-9])
@pytest.mark.parametrize("m", [300, 30_000, 200_000])
def test_long_sums_raise_neither_the_rank_nor_the_error(m, rcond, phase):
    a, b, expected = dummy_variables(m)
    x, report = sg.lstsq(a * phase, b, rcond=rcond, return_report=True)
    assert report.rank == 4 and report.backward_error <= BOUND
    close(x * phase, expected, 1e-14)
    x, _, rank, values = sg.linalg.lstsq(a * phase, b, rcond)
    assert rank == 4 and values[-1] <= BOUND * values[0]
    close(x * phase, expected, 1e-14)


@pytest.mark.parametrize("is_wide", [False, True])
def test_a_deficient_x_is_refined(is_wide):
    a, b, x = dummy_variables(30_000)
    with pytest.warns(LinAlgWarning, match="rank is 4 of 5"):
        report = sg.lstsq(*((a.T, a.T @ b) if is_wide else (a, a @ x)), return_report=True)[1]
    assert report.backward_error <= BOUND
