"""The small route's kernel with each kind of team, beside its twin on the CPU."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import scipy.linalg
import torch
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks import signals
from ssblast_gemm.runtime import compile_cubin, pinned
from ssblast_gemm.solver.small import kernel, teams, twin
from ssblast_gemm.solver.small.findings import CONDITION, FORWARD_ERROR, HISTORY, STEPS
from ssblast_gemm.solver.small.kernel import KernelStack
from ssblast_gemm.solver.small.teams import Scope, Team
from ssblast_gemm.solver.small.tries import column_scales
from ssblast_gemm.solver.small.twin import TwinStack
from ssblast_gemm.solver.status import Code, limits_for
from tests.support.batches import assert_each_meets_contract, matrices, stack, with_condition
from tests.support.emulator import emulated_gpu

pytestmark = pytest.mark.timeout(120)


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    """Where to keep the tensors that the kernel works on."""
    with contextlib.nullcontext() if request.param == "cuda" else emulated_gpu():
        yield "cuda" if request.param == "cuda" else "cpu"


def run(stack, b, transposed, tol, wants_figures):
    return stack.solve(b, transposed, limits_for(b.shape[1], tol, has_margin=True), wants_figures)


def solve(a, b, is_positive=False, tol=None, kind=KernelStack):
    return run(kind(a, is_positive, False), b, False, tol, True)


def check_against_twin(a, b, is_positive=False):
    # Refinement would hide poor factors, so they must reach this tolerance without it.
    tol = 2.0**-46
    found, twin = (
        solve(a, b, is_positive, tol),
        solve(a.cpu(), b.cpu(), is_positive, tol, TwinStack),
    )
    assert not len(found.declined) and not len(twin.declined)
    assert (found.figures[:, STEPS] == 1).all()
    assert_allclose(found.figures[:, CONDITION].cpu(), twin.figures[:, CONDITION], rtol=0.3)
    assert_allclose(found.figures[:, FORWARD_ERROR].cpu(), twin.figures[:, FORWARD_ERROR], rtol=8)
    size = twin.x.abs().amax(1, keepdim=True)
    assert ((found.x.cpu() - twin.x).abs() <= 1e-9 * size).all()


@pytest.mark.parametrize(
    ("members", "n", "is_complex", "is_positive"),
    [
        *((37, n, False, False) for n in (1, 3, 8)),
        *((5, n, False, False) for n in (9, 13, 17, 24, 32, 33, 70)),
        (1, 170, False, False),
        (9, 7, True, False),
        (2, 37, True, False),
        (9, 6, False, True),
        (5, 19, False, True),
        (2, 150, True, True),
    ],
)
def test_factors_and_figures_match_the_twin(where, members, n, is_complex, is_positive):
    a = matrices(members, n, is_complex, is_positive, where)
    check_against_twin(a, stack(members, n, 1, is_complex=is_complex, device=where), is_positive)


@pytest.mark.parametrize("reverse_threads", [False, True])
@pytest.mark.parametrize(("arch", "n"), [("sm_90a", 7), ("sm_90a", 50), ("sm_75", 40)])
def test_the_contract_in_either_order_of_threads(arch, n, reverse_threads):
    a, b = matrices(6, n), stack(6, n, 3)
    with emulated_gpu(arch, reverse_threads=reverse_threads, sm_count=1):
        found = solve(a, b)
    assert not len(found.declined)
    assert assert_each_meets_contract(a, found.x, b)["componentwise_error"] < 2.0**-52


@pytest.mark.parametrize(("n", "team"), [(290, "helped"), (530, "blocks")])
def test_a_team_of_several_blocks(n, team):
    a, b = matrices(1, n), stack(1, n, 1)
    with emulated_gpu(sm_count=2, reverse_threads=True) as device:
        found = run(KernelStack(a, False, False), b, False, 2.0**-46, False)
    assert device.launched == [f"solve_small_lu_{team}_32"] and not len(found.declined)
    assert (found.x - torch.linalg.solve(a, b)).abs().max() < 1e-10 * found.x.abs().max()


@pytest.mark.gpu
@pytest.mark.parametrize("is_positive", [False, True])
@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize(
    ("members", "n"),
    [
        *((9000, n) for n in (4, 11, 15, 18, 23, 31)),
        *((1500, 65), (300, 130), (1, 500), (140, 257), (3, 1100)),
    ],
)
def test_full_grids_give_the_same_bits_twice(members, n, is_complex, is_positive):
    a = matrices(members, n, is_complex, is_positive, "cuda")
    b = stack(members, n, 2, is_complex=is_complex, device="cuda")
    found, unrefined = solve(a, b, is_positive), solve(a, b, is_positive, 2.0**-45)
    assert not len(found.declined) and (unrefined.figures[:, STEPS] == 1).all()
    assert_each_meets_contract(a, found.x, b)
    assert torch.equal(run(KernelStack(a, is_positive, False), b, False, None, False).x, found.x)


@pytest.mark.parametrize(("n", "is_complex"), [(7, False), (7, True), (20, False), (40, False)])
def test_kept_factors_serve_the_transpose_until_a_changes(where, n, is_complex):
    a = matrices(3, n + 1, is_complex, device=where).mT[:, 1:, :n]
    a *= 2.0 ** torch.arange(n, device=where)[:, None]
    b = stack(3, 2, n, is_complex=is_complex, device=where).mT
    solver = KernelStack(a, False, True)
    for transposed in (False, True, False):
        found = run(solver, b, transposed, None, False)
        assert found.codes is None
        assert_each_meets_contract(a.mT if transposed else a, found.x, b)
    a[2, 0, :2] = a[2, 0, :2].flip(0)
    assert run(solver, b, False, None, False).codes[2] == Code.CHANGED


@contextlib.contextmanager
def shortest_launches():
    with mock.patch.object(teams, "_LAUNCH_SECONDS", 1e-9):
        try:
            teams.arrange.cache_clear(), kernel._launch_for.cache_clear()
            yield
        finally:
            teams.arrange.cache_clear(), kernel._launch_for.cache_clear()


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize(("members", "n"), [(150, 7), (19, 40)])
def test_a_long_batch_gives_the_same_bits_in_several_launches(where, members, n, keeps):
    members *= 1 if where == "cpu" else 200
    a, b = matrices(members, n, device=where), stack(members, n, 2, device=where)
    a[1, 0], b[-1, 0, 1] = 0, torch.nan
    whole = run(KernelStack(a, False, keeps), b, False, None, True)
    with (
        shortest_launches(),
        mock.patch.object(pinned, "wait_for", wraps=pinned.wait_for) as wait,
    ):
        found = run(KernelStack(a, False, keeps), b, False, None, True)
    assert wait.call_count > 1 + keeps
    assert_array_equal(found.declined, [1, members - 1])
    assert torch.equal(found.x[2:-1], whole.x[2:-1])
    assert torch.equal(found.figures[2:-1], whole.figures[2:-1])


def test_teams_of_several_blocks_go_on_in_a_second_launch():
    a, b = matrices(2, 520), stack(2, 520, 1)
    with emulated_gpu(sm_count=2) as device, shortest_launches():
        found = run(KernelStack(a, False, False), b, False, 2.0**-46, False)
    assert device.launched == ["solve_small_lu_blocks_32"] * 2 and not len(found.declined)
    assert (found.x - torch.linalg.solve(a, b)).abs().max() < 1e-10 * found.x.abs().max()


def test_an_interrupted_solve_leaves_no_verdict_to_the_next():
    a, b = matrices(3, 7), stack(3, 7, 1)
    with emulated_gpu():
        interrupt = mock.patch.object(pinned, "wait_for", side_effect=KeyboardInterrupt)
        with interrupt, pytest.raises(KeyboardInterrupt):
            solve(0 * a, b)
        assert not len(solve(a, b).declined)


@pytest.mark.parametrize("kind", [KernelStack, TwinStack])
@pytest.mark.parametrize("n", [14, 40])
def test_hard_members_are_declined_and_change_no_other(where, kind, n):
    a, b = matrices(12, n), stack(12, n, 1)
    where = where if kind is KernelStack else "cpu"
    clean = solve(a.to(where), b.to(where), kind=kind)
    a[0, -1, -1], a[1, 0, 1], a[2, 3], a[3, :, 3] = torch.nan, torch.inf, 0, 0
    a[5, :, -1] = a[5, :, 0] + a[5, :, 1]
    a[6] = torch.from_numpy(scipy.linalg.hilbert(n))
    b[7, -1] = torch.nan
    a[8], b[8] = a[8] * 1e200, b[8] * 1e-200
    a[9], b[9] = a[9] * 1e-200, b[9] * 1e200
    # The first unknown's column is so small that b does not determine it.
    a[10, :, 0] *= 1e-25
    b[10] = a[10].sum(1, keepdim=True)
    found = solve(a.to(where), b.to(where), kind=kind)
    assert_array_equal(found.declined, [0, 1, 2, 3, 5, 6, 7, 8, 9, 10])
    assert torch.equal(found.x[[4, 11]], clean.x[[4, 11]])


@pytest.mark.parametrize("kind", [KernelStack, TwinStack])
@pytest.mark.parametrize("n", [8, 40])
def test_awkward_members_are_not_declined(where, kind, n):
    a, b = matrices(7, n), stack(7, n, 1)
    rows, columns = 10.0 ** (20 * stack(2, n)).clamp(-40, 40)
    a[0], b[0] = a[0] * rows[:, None] * columns, b[0] * rows[:, None]
    a[1], b[1] = a[1] * 1e-250, b[1] * 1e-200
    a[2], a[3], b[4] = with_condition(1, n, 1e8), with_condition(1, n, 1e12), 0
    # Most of these solutions are exact zeros, whose equations have no terms to be judged by.
    a[5], b[5] = a[5].tril() + 4 * torch.eye(n), torch.eye(n)[:, -2:-1]
    b[6] = a[6, :, :1]
    where = where if kind is KernelStack else "cpu"
    found = solve(a.to(where), b.to(where), kind=kind)
    assert not len(found.declined)
    assert_each_meets_contract(a, found.x.cpu(), b)


@pytest.mark.parametrize(("members", "n"), [(1, 3), (1, 20), (5, 8)])
def test_every_slab_of_columns_counts_on_the_cpu(monkeypatch, members, n):
    a, b = matrices(members, n), stack(members, n, 700)
    # Only one column, in a slab that is neither first nor last, leaves its small unknown in doubt.
    a[:, :, 0] *= 1e-8
    b[:, :, 300] = a.sum(2)
    whole = solve(a, b, kind=TwinStack)
    monkeypatch.setattr(twin, "_SLAB_ENTRIES", 0)
    monkeypatch.setattr(twin, "_NARROWEST_SLAB", 200)
    found = solve(a, b, kind=TwinStack)
    assert not len(found.declined) and found.figures[:, FORWARD_ERROR].min() > 1e-10
    assert_allclose(found.figures[:, :HISTORY], whole.figures[:, :HISTORY], rtol=0.5)
    assert_each_meets_contract(a, found.x, b)
    b[0, 1, 0] = b[-1, 1, 300] = torch.nan
    assert set(solve(a, b, kind=TwinStack).declined) == {0, members - 1}


def test_a_start_for_the_scaling_undoes_wild_units(where):
    band = torch.from_numpy(scipy.linalg.toeplitz([4.0, -1] + [0] * 38))
    a, b = (band * 10.0 ** (20 * stack(3, 1, 40))).to(where), stack(3, 40, 1, device=where)
    assert len(solve(a, b).declined) == 3
    found = run(KernelStack(a, False, False, column_scales(a, KernelStack)), b, False, None, True)
    assert not len(found.declined) and found.figures[:, CONDITION].max() < 100


@pytest.mark.parametrize("kind", [KernelStack, TwinStack])
@pytest.mark.parametrize("n", [6, 40])
def test_cholesky_declines_what_is_not_definite_or_not_hermitian(where, kind, n):
    a, b = matrices(6, n, is_positive=True), stack(6, n, 1)
    a[0], a[1, 0, -1] = -a[0], a[1, 0, -1] + 0.01
    a[2] -= (torch.linalg.eigvalsh(a[2])[0] + 1e-9) * torch.eye(n)
    a[3] += 1e-5 * stack(n, n)
    a[4] = with_condition(1, n, 1e11, is_positive=True)
    where = where if kind is KernelStack else "cpu"
    found = solve(a.to(where), b.to(where), is_positive=True, kind=kind)
    assert_array_equal(found.declined, [0, 1, 2])
    assert_each_meets_contract(a[3:], found.x[3:].cpu(), b[3:])


def test_the_campaigns_find_no_fault_in_what_is_accepted(where):
    def accepted(a, b, is_positive=False):
        a, b = (
            torch.from_numpy(np.array(each, a.dtype)).to(where)[None] for each in (a, b[:, None])
        )
        found = run(KernelStack(a, is_positive, False), b, False, None, False)
        return None if len(found.declined) else found.x.numpy(force=True).ravel()

    count = 2000 if where == "cuda" else 200
    for a, b, assume_a in map(signals.singular_system, range(count)):
        if where == "cuda" or (len(a) <= 8 and assume_a == "gen" and np.isrealobj(a)):
            assert accepted(a, b, assume_a == "pos") is None
    systems = [(a, b, accepted(a, b)) for a, b in map(signals.scaled_system, range(count // 5))]
    outcomes = [signals.judge(a, b, x, False) for a, b, x in systems if x is not None]
    assert len(outcomes) > len(systems) / 3 and not any(map(str.isupper, outcomes))


@pytest.mark.compile
@pytest.mark.parametrize(
    ("arch", "team", "is_positive"),
    [
        ("sm_75", Team(Scope.BLOCK, 16, False), False),
        ("sm_80", Team(Scope.HELPED, 16, True), True),
        ("sm_90a", Team(Scope.LANES, 8, False), False),
        ("sm_90a", Team(Scope.BLOCKS, 32, False), True),
        ("sm_100a", Team(Scope.BLOCK, 16, True), False),
    ],
)
def test_each_scope_and_instruction_compiles(arch, team, is_positive):
    assert compile_cubin(kernel.kernel_source(team, is_positive), arch).startswith(b"\x7fELF")
