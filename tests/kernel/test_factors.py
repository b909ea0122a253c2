"""Refinement converges even with a dead update, so these tests judge ‖PA − LU‖."""

import pytest
import torch

from benchmarks.families import make
from ssblast_gemm.gemm.backend.windows import WindowedGemm
from ssblast_gemm.runtime import LaunchCache, forget_launches, launch, workspace
from ssblast_gemm.solver.factor import blocked, library, product_solver
from ssblast_gemm.solver.factor.library import LibraryCholesky, LibraryLu
from ssblast_gemm.solver.gpu import operations as gpu_operations
from ssblast_gemm.solver.gpu import sources
from ssblast_gemm.solver.planning.costs import Profile
from ssblast_gemm.solver.planning.methods import CHOLESKY, LU, UNPIVOTED_LU
from ssblast_gemm.solver.planning.precisions import PRECISIONS
from ssblast_gemm.solver.status import Breakdown
from tests.support.emulator import emulated_gpu
from tests.support.factoring import ROWS, factor_error, factored, triangles

pytestmark = pytest.mark.timeout(300)

# Rounding to nearest leaves a root-mean-square relative error near 0.4 of the unit roundoff, in
# each of two operands. For fp16x2 the float32 arithmetic around the update is the larger part.
ALLOWED = {
    "nvfp4": (2.0**-5, 2.0**-2),
    "mxfp8": (2.0**-6, 2.0**-4),
    "fp8": (2.0**-6, 2.0**-4),
    "fp16": (2.0**-13, 2.0**-11),
    "fp16x2": (2.0**-25, 2.0**-19),
    # Digits are rounded relative to a row's largest entry, and their smallest products dropped.
    **{f"int8x{count}": (2.0 ** (1 - 8 * count), 2.0 ** (6 - 8 * count)) for count in (3, 4, 5, 6)},
    "narrow int8x3": (2.0**-23, 2.0**-19),
    "fp64": (2.0**-55, 2.0**-48),
}
BLOCKED = [name for name, row in ROWS.items() if row.storage or row.is_wide]


def matrix_for(method, n, is_complex=False, device="cpu"):
    a = make("complex" if is_complex else "gaussian", n, device) / n**0.5
    if method is LU:
        return a
    a = a if method is UNPIVOTED_LU else (a + a.mH) / 2
    return a + 2.5 * torch.eye(n, device=device)


def assert_near_format(error, precision):
    low, high = ALLOWED[precision]
    assert low < error < high


METHODS = [LU, UNPIVOTED_LU, CHOLESKY]


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("precision", BLOCKED)
def test_twin_rounds_as_the_format_does(precision, method, is_complex):
    a = matrix_for(method, 450 if is_complex else 900, is_complex)
    assert_near_format(
        factor_error(a, factored(a, precision, method, kernels=False), precision), precision
    )


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize(("family", "last"), [("jitter", "int8x4"), ("easy", "int8x5")])
def test_cholesky_sheds_only_the_digits_that_it_does_not_need(device, family, last, is_complex):
    n, errors, used = 1600, [], []
    a = (make(family, n) if family == "jitter" else matrix_for(CHOLESKY, n)).to(device)
    if is_complex:
        phases = torch.exp(1j * torch.arange(n, device=device, dtype=torch.float64))
        a = phases[:, None] * a * phases.conj()
    for sheds in (False, True):
        options = {"kernels": a.is_cuda, "prepare": used.append, "sheds_digits": sheds}
        lower, upper = triangles(factored(a, "int8x5", CHOLESKY, **options), a)
        errors.append(torch.linalg.matrix_norm((lower @ upper)[:n, :n] - a))
    assert [operations.precision.name for operations in used] == ["int8x5", last]
    assert errors[1] < 1.5 * errors[0]


def check_kernels_against_twin(a, precision, method):
    factors = factored(a, precision, method, kernels=True)
    error = factor_error(a, factors, precision)
    twin_error = factor_error(a, factored(a, precision, method, kernels=False), precision)
    assert twin_error / 2 < error < 2 * twin_error
    assert_near_format(error, precision)
    assert sorted(factors.order.tolist()) == list(range(len(factors.work)))
    if method is LU:
        assert triangles(factors, a)[0].abs().max() <= blocked.MULTIPLIER_LIMIT


@pytest.mark.gpu
@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("precision", BLOCKED)
def test_gpu_matches_twin(monkeypatch, precision, method, is_complex):
    if precision == "narrow int8x3":  # only GPUs with these kernels take it
        monkeypatch.setenv("SSBLAST_GEMM_FAMILY", "turing" if is_complex else "ada")
    a = matrix_for(method, 900 if is_complex else 1700, is_complex, "cuda")
    check_kernels_against_twin(a, precision, method)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["ada", "ampere", "turing", "simt"])
@pytest.mark.parametrize("precision", ["fp8", "fp16x2", "int8x3", "narrow int8x3", "int8x6"])
def test_older_families_match_twin(monkeypatch, family, precision):
    monkeypatch.setenv("SSBLAST_GEMM_FAMILY", family)
    check_kernels_against_twin(matrix_for(LU, 1200, device="cuda"), precision, METHODS[0])


@pytest.mark.parametrize(
    ("arch", "precision", "method", "n", "is_complex"),
    [
        ("sm_90a", "fp8", LU, 1100, False),
        ("sm_90a", "fp16x2", LU, 250, True),
        ("sm_90a", "fp16x2", UNPIVOTED_LU, 380, False),
        ("sm_90a", "nvfp4", CHOLESKY, 330, True),
        ("sm_75", "fp16", LU, 600, False),
        ("sm_90a", "fp64", LU, 300, False),
        ("sm_75", "fp64", LU, 200, True),
        ("sm_90a", "fp64", CHOLESKY, 150, True),
        ("sm_90a", "int8x4", LU, 700, False),
        ("sm_90a", "int8x6", CHOLESKY, 300, True),
        ("sm_75", "int8x3", UNPIVOTED_LU, 260, False),
        ("sm_75", "narrow int8x3", CHOLESKY, 190, True),
    ],
)
def test_emulated_kernels_match_twin(arch, precision, method, n, is_complex):
    with emulated_gpu(arch, sm_count=2 if arch == "sm_75" else 4, reverse_threads=is_complex):
        check_kernels_against_twin(matrix_for(method, n, is_complex), precision, method)


def search_all_rows(operations):
    operations.shortlists = False


def largest_multiplier(factors, a):
    return float(triangles(factors, a)[0].abs().max())


@pytest.mark.parametrize("precision", ["fp16x2", "fp64"])
@pytest.mark.parametrize("is_complex", [False, True])
def test_a_full_search_is_partial_pivoting(kernel_device, precision, is_complex):
    a = matrix_for(LU, 190 if is_complex else 380, is_complex, kernel_device)
    factors = factored(a, precision, LU, kernels=True, prepare=search_all_rows)
    assert_near_format(factor_error(a, factors, precision), precision)
    assert largest_multiplier(factors, a) <= (2**0.5 if is_complex else 1) * (1 + 1e-6)


@pytest.mark.parametrize("precision", ["fp16x2", "fp64"])
@pytest.mark.parametrize("shortlists", [False, True])
def test_a_panel_may_be_taller_than_registers_hold(
    kernel_device, monkeypatch, precision, shortlists
):
    # The first panels are then too tall, and the last is not.
    monkeypatch.setattr(sources, "LARGEST_TEAM", 2)
    monkeypatch.setattr(sources, "panel_heights", lambda _: (1,))
    monkeypatch.setattr(gpu_operations, "_kept_launches", LaunchCache(8))
    a = matrix_for(LU, 640, device=kernel_device)
    prepare = (lambda _: None) if shortlists else search_all_rows
    factors = factored(a, precision, LU, kernels=True, prepare=prepare)
    assert_near_format(factor_error(a, factors, precision), precision)
    assert (largest_multiplier(factors, a) <= 1 + 1e-6) != shortlists


def test_the_kernels_pick_the_twins_pivots_from_a_shortlist(kernel_device):
    a = matrix_for(LU, 640, device=kernel_device)
    ours, twins = (factored(a, "fp64", LU, kernels=k) for k in (True, False))
    assert ours.order[:64].tolist() == twins.order[:64].tolist()
    assert 1 < largest_multiplier(ours, a) < 4


@pytest.mark.parametrize("kernels", [False, True])
def test_a_failed_shortlist_leads_to_a_full_search(kernel_device, kernels):
    # No entry of the row that the second column needs stands out until the first is eliminated.
    a = torch.eye(384, dtype=torch.float64, device=kernel_device)
    a[:2, :2], a[257, 1] = a.new_tensor([[1, 1], [1, 1 + 1e-3]]), 0.5
    factors = factored(a, "fp16x2", LU, kernels=kernels)
    assert factors.order[1] == 257
    assert largest_multiplier(factors, a) <= 1


@pytest.mark.parametrize(("family", "goes_on"), [("sine", False), ("gaussian", True)])
def test_shortlists_are_given_up_where_they_keep_failing(device, family, goes_on):
    a, used = make(family, 2048, device), []
    factors = factored(a, "fp16x2", LU, kernels=a.is_cuda, prepare=used.append)
    assert used[0].shortlists == goes_on
    assert factor_error(a, factors, "fp16x2") < ALLOWED["fp16x2"][1]


def test_skipped_shortlists_leave_partial_pivoting(kernel_device):
    a = make("sine", 500, kernel_device)
    factors = factored(a, "fp64", LU, kernels=True)
    assert factor_error(a, factors, "fp64") < ALLOWED["fp64"][1]
    assert triangles(factors, a)[0][:, 192:256].abs().max() <= 1.01


@pytest.mark.parametrize("rule", [("_ORDERS_WITH_FULL_START", [1024]), ("_TALLEST_LISTED", 768)])
def test_a_large_matrix_starts_with_full_searches(monkeypatch, rule):
    monkeypatch.setattr(blocked, *rule)
    a = make("gaussian", 1024)
    lower, _ = triangles(factored(a, "fp16x2", LU, kernels=False), a)
    assert lower[:, :256].abs().max() <= 1 < lower[:, 256:512].abs().max()


def test_the_schedule_knows_how_tall_a_panel_fits_in_registers():
    for work in (torch.float32, torch.complex64):
        rows = sources.LARGEST_TEAM * sources.THREADS * sources.panel_heights(work)[-1]
        assert rows == blocked._ROWS_IN_REGISTERS * blocked.panel_columns(work)


@pytest.mark.parametrize("precision", BLOCKED)
def test_a_zeroed_update_is_caught(device, precision):
    def zero_updates(operations):
        operations.update = lambda *_, **__: None

    a = matrix_for(UNPIVOTED_LU, 500, device=device)
    factors = factored(a, precision, METHODS[1], kernels=device == "cuda", prepare=zero_updates)
    assert factor_error(a, factors, precision) > 2 * ALLOWED[precision][1]


def test_library_float32_factors(device):
    def error(a):
        factors = LibraryLu(a.float().T.contiguous().T, 1.0)
        p, lower, upper = (m.double() for m in torch.lu_unpack(factors.lu, factors.swaps))
        return float(torch.linalg.matrix_norm(a - p @ lower @ upper) / torch.linalg.matrix_norm(a))

    a = make("gaussian", 500)
    assert 2.0**-24 < error(a.to(device)) < min(2 * error(a), 500 * 2.0**-24)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128])
def test_library_factors_solve_for_one_vector_as_for_several(dtype, transposed):
    family = "complex" if dtype.is_complex else "gaussian"
    a, b = make(family, 60), make(family, 60, seed=1)[:2]
    factors, given = LibraryLu(a.to(dtype).T.contiguous().T, 1.0), b.clone()
    one, several = factors.solve(b[:1], transposed), factors.solve(b, transposed)
    assert (one - several[:1]).abs().max() < 1e3 * torch.finfo(dtype).eps * one.abs().max()
    assert one.dtype == b.dtype and torch.equal(b, given)


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize(("transposed", "count"), [(False, 1), (True, 2), (False, 11), (True, 9)])
@pytest.mark.parametrize(("precision", "error"), [("fp16x2", 2e-5), ("fp64", 1e-13)])
def test_triangular_solves(kernel_device, is_complex, transposed, count, precision, error):
    a = matrix_for(UNPIVOTED_LU, 150 if is_complex else 300, is_complex, kernel_device)
    a = a[torch.randperm(len(a), generator=torch.Generator().manual_seed(0))]
    factors = factored(a, precision, LU, kernels=True)
    x = make("complex" if is_complex else "gaussian", len(a), kernel_device, seed=1)[:count]
    solved = factors.solve(x @ (a if transposed else a.T), transposed)
    assert (solved - x).abs().max() < error


@pytest.mark.parametrize("where", [(1, 0), (34, 33), (100, 3), (127, 126), (250, 3)])
def test_a_large_multiplier_ends_the_unpivoted_attempt(kernel_device, where):
    a = torch.eye(256, dtype=torch.float64, device=kernel_device)
    a[where[1], where[1]], a[where] = 0.01, 0.5
    for kernels in (False, True):
        with pytest.raises(Breakdown, match="LARGE_MULTIPLIER"):
            factored(a, "fp16x2", UNPIVOTED_LU, kernels=kernels)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("method", [LU, CHOLESKY])
def test_float32_factors_solved_in_float64(monkeypatch, device, method, transposed):
    monkeypatch.setattr(library, "_solving_dtype", lambda _: torch.complex128)
    monkeypatch.setattr(library, "_WIDENED_ROWS", 64)
    a = matrix_for(method, 150, True, device)
    columns = a.to(torch.complex64).T.contiguous().T
    factors = LibraryLu(columns, 1.0) if method is LU else LibraryCholesky(columns)
    x = make("complex", 150, device, seed=1)[:3]
    assert (factors.solve(x @ (a if transposed else a.T), transposed) - x).abs().max() < 1e-3


def test_launches_are_kept_only_for_the_same_work_at_the_same_addresses(monkeypatch, kernel_device):
    work = torch.empty((256, 256), device=kernel_device)
    scratch = torch.empty(2**21, dtype=torch.int32, device=kernel_device)
    monkeypatch.setattr(workspace, "borrow", lambda _, shape, **__: scratch[None, : shape[1]])
    built, prepare = [], WindowedGemm.prepare
    monkeypatch.setattr(WindowedGemm, "prepare", lambda *a: built.append(a) or prepare(*a))
    forget_launches()
    for precision, method, scale, is_new in [
        ("fp16x2", LU, 1, True),
        ("fp16x2", LU, -1, False),
        ("fp16x2", LU, 2**20, True),
        ("fp16x2", UNPIVOTED_LU, 1, True),
        ("fp16", UNPIVOTED_LU, 1, True),
    ]:
        a = scale * matrix_for(method, 256, device=kernel_device)
        profile = Profile(1.0, False, largest=float(a.abs().max()))
        built.clear()
        job = blocked.Job(PRECISIONS[precision], method, profile)
        operations = gpu_operations.GpuOperations(0, work.copy_(a), job, {})
        factors = operations.factors(blocked.BlockedAlgorithm(operations, job).run())
        assert bool(built) == is_new
        assert_near_format(factor_error(a, factors, precision), precision)


def test_a_precision_that_stands_by_has_nothing_left_to_compile(monkeypatch, kernel_device):
    a = matrix_for(UNPIVOTED_LU, 256, device=kernel_device)
    monkeypatch.setattr(launch, "_loaded", {})
    forget_launches()
    job = blocked.Job(PRECISIONS["fp16"], UNPIVOTED_LU, Profile(1.0, True), row_sums=a.sum(1))
    gpu_operations.GpuOperations(0, a.float(), job._replace(standby=(PRECISIONS["fp8"],)), {})
    started = {*launch._loaded, *launch._builds}
    factored(a, "fp8", UNPIVOTED_LU, kernels=True)
    assert set(launch._loaded) <= started


@pytest.mark.parametrize("n", [256, 300])
@pytest.mark.parametrize("transposed", [False, True])
def test_solves_by_products(monkeypatch, device, transposed, n):
    monkeypatch.setattr(product_solver, "_BLOCK", 128)
    a, x = make("complex", n), make("complex", n, seed=1)[:50]
    factors, b = factored(a, "fp64", LU, kernels=False), x @ (a if transposed else a.T)
    starts = range(0, len(factors.work), blocked.panel_columns(a.dtype))
    corners = (slice(start, start + starts.step) for start in starts)
    sides = [torch.stack(triangles(factors, a))[:, own, own].inverse() for own in corners]
    arrays = factors.work, factors.order, torch.stack(sides)
    solver = product_solver.ProductSolver(*(each.to(device) for each in arrays))
    given = b.to(device, copy=True)
    assert (solver.solve(given, transposed).cpu() - x).abs().max() < 1e-10
    assert torch.equal(given.cpu(), b)
