"""A first attempt that is queued on a guess: it waits once, and never changes x or a signal."""

import gc
import warnings
import weakref
from unittest import mock

import numpy as np
import pytest
import torch

import ssblast_gemm as sg
from benchmarks.families import make
from ssblast_gemm.runtime import forget_launches, pinned, workspace
from ssblast_gemm.solver.dispatch.member import Member
from ssblast_gemm.solver.gpu.program import Program
from ssblast_gemm.solver.gpu.rounds import Rounds
from tests.support.systems import assert_contract

N = 100


def outcome(a, b, **options):
    """Returns the bytes of x and the warnings, or the error."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            x = sg.solve(a, b, **options)
        except (ValueError, np.linalg.LinAlgError) as error:
            return str(error)
    return x.cpu().numpy().tobytes(), [str(each.message) for each in caught]


def without_dispatcher():
    return mock.patch.object(Member, "__init__", side_effect=AssertionError)


@pytest.mark.parametrize(
    ("family", "assume_a", "precision", "columns"),
    [
        ("gaussian", "gen", "fp16x2", 1),
        ("dominant", "gen", "fp16", 3),
        ("scaled", "gen", "fp16x2", 1),
        ("complex", "gen", "fp16x2", 2),
        ("kernel", "pos", "fp64", 1),
        ("kernel", "pos", "int8x4", 1),
        ("gaussian", "gen", "fp16x2", 5),
        ("kernel", "pos", "fp64", 11),
    ],
)
def test_a_like_matrix_is_solved_with_one_wait(blocked, family, assume_a, precision, columns):
    options = {"precision": precision, "assume_a": assume_a, "device": blocked}
    a, sides = make(family, 131, blocked.device), make(family, 131, blocked.device, 9)[:, :columns]
    systems = [(a, sides), (4 * a, sides)]
    if family != "scaled":  # once it is balanced, another's largest entry may have another exponent
        systems.append((make(family, 130, blocked.device, 2), sides[1:]))
    expected = []
    for system in systems:
        forget_launches()
        expected.append(outcome(*system, **options))
    for index in range(len(systems)):
        with (
            without_dispatcher(),
            mock.patch.object(pinned, "wait_for", wraps=pinned.wait_for) as waits,
        ):
            assert outcome(*systems[index], **options) == expected[index]
        assert waits.call_count <= 1 + (index == 0)


@pytest.mark.parametrize(
    ("family", "assume_a", "precision", "orders"),
    [
        ("gaussian", "gen", "fp16x2", (140, 255, 129)),
        ("gaussian", "gen", "int8x4", (130, 192, 129, 160)),
        ("complex", "gen", "fp16x2", (140, 130, 192)),
        ("kernel", "pos", "fp16x2", (200, 131, 255)),
    ],
)
def test_neighbouring_orders_share_the_launches_that_factor(
    blocked, family, assume_a, precision, orders
):
    options = {"precision": precision, "assume_a": assume_a, "device": blocked}
    whole = make(family, max(orders), blocked.device)
    systems = [(whole[:n, :n].clone(), whole[0, :n].clone()) for n in orders]
    expected = []
    for system in systems[::-1]:
        forget_launches()
        expected.insert(0, outcome(*system, **options))
    with without_dispatcher():
        assert outcome(*systems[0], **options) == expected[0]
        with mock.patch.object(Program, "__init__", side_effect=AssertionError):
            for index in [*range(1, len(orders)), -1, 0]:
                assert outcome(*systems[index], **options) == expected[index]


@pytest.mark.parametrize(
    ("family", "assume_a", "precision"),
    [("gaussian", "gen", "fp64"), ("kernel", "pos", "fp64"), ("complex", "gen", "fp16x2")],
)
def test_orders_that_end_in_different_panels_share_a_work_array(
    blocked, family, assume_a, precision
):
    options = {"precision": precision, "assume_a": assume_a, "device": blocked}
    whole = make(family, 590, blocked.device)
    larger, smaller = ((whole[:n, :n].clone(), whole[0, :n].clone()) for n in (590, 513))
    expected = outcome(*smaller, **options)
    forget_launches()
    with mock.patch.object(workspace, "borrow", wraps=workspace.borrow) as borrow:
        x = sg.solve(*larger, **options)
        with without_dispatcher():
            assert outcome(*smaller, **options) == expected
    assert {each.args[1] for each in borrow.mock_calls if each.args[0] == "work"} == {(768, 768)}
    assert_contract(*(each.cpu().numpy() for each in (larger[0], x, larger[1])))


@pytest.mark.parametrize("family", ["cond1e11", "cond1e12", "cond1e14", "cond1e17"])
def test_the_device_settles_an_ill_conditioned_solve_as_the_host_would(blocked, family):
    a, b = make(family, N, blocked.device), make("gaussian", N, blocked.device, 1)[0]
    with mock.patch.object(Rounds, "estimate"):
        expected = outcome(a, b, precision="fp64", device=blocked)
    assert outcome(a, b, precision="fp64", device=blocked) == expected
    assert bool(expected[1]) == (family == "cond1e17")
    if family <= "cond1e12":
        with without_dispatcher():
            assert outcome(a, b, precision="fp64", device=blocked) == expected


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((N,), torch.float32), ((N, 2), torch.float16), ((2, N, 1), torch.float64)],
)
def test_a_guess_serves_a_b_of_any_type_and_shape(blocked, shape, dtype):
    a = make("gaussian", N, blocked.device)
    b = torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0)).to(a.device)
    expected = outcome(a, b, precision="fp16x2", device=blocked)
    with without_dispatcher():
        assert outcome(a, b, precision="fp16x2", device=blocked) == expected


def unlike(kind, a):
    scales = torch.logspace(-9, 9, N, dtype=a.dtype, device=a.device)
    if kind == "columns":
        return a * scales
    if kind == "both sides":
        return a * scales * scales[:, None]
    if kind == "even":
        return make("gaussian", N, a.device)
    if kind == "huge":
        return a * 1e200
    if kind == "diagonal":
        return a + 100 * torch.eye(N, device=a.device)
    if kind == "sparse":
        return a.tril(1).triu(-1) + 3 * torch.eye(N, device=a.device)
    if kind == "singular":
        a[3], a[:, 3] = a[8].clone(), a[:, 8].clone()
        a[3, 3] = a[3, 8] = a[8, 3] = a[8, 8]
    elif kind == "asymmetric":
        a[5, 77] += 1e-7
    elif kind == "indefinite":
        a[70, 70] = 1e-4
    elif kind == "NaN":
        a[5, 77] = torch.nan
    return a


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *(
            ("gaussian", each)
            for each in ("columns", "huge", "diagonal", "sparse", "singular", "NaN")
        ),
        *(("kernel", each) for each in ("both sides", "huge", "asymmetric", "indefinite", "NaN")),
        *(("scaled", each) for each in ("even", "huge")),
    ],
)
def test_a_wrong_guess_changes_nothing(blocked, family, kind):
    assume_a = "pos" if family == "kernel" else "gen"
    options = {"precision": "fp16x2", "assume_a": assume_a, "device": blocked}
    usual = make(family, N, blocked.device)
    a, b = unlike(kind, usual.clone()), make("gaussian", N, blocked.device, 1)[0]
    expected = outcome(a, b, **options)
    forget_launches()
    outcome(usual, b, **options)
    with mock.patch.object(workspace, "take", wraps=workspace.take) as guesses:
        assert outcome(a, b, **options) == expected
    assert guesses.called


def test_guesses_grow_rare_while_they_fail(blocked):
    a, b = make("gaussian", N, blocked.device), make("gaussian", N, blocked.device, 1)[0]
    with mock.patch.object(workspace, "take", wraps=workspace.take) as guesses:
        for each in [a, a + 100 * torch.eye(N, device=a.device)] * 6:
            sg.solve(each, b, precision="fp16x2", device=blocked)
    assert 1 <= guesses.call_count <= 4


def test_a_kept_program_does_not_hold_the_matrix(blocked):
    a, b = make("gaussian", N, blocked.device), make("gaussian", N, blocked.device, 1)[0]
    sg.solve(a, b, precision="fp16x2", device=blocked)
    for _ in range(2):
        with without_dispatcher():
            sg.solve(a, b, precision="fp16x2", device=blocked)
    memory = weakref.ref(a.untyped_storage())
    del a
    gc.collect()
    assert memory() is None


@pytest.mark.gpu
@pytest.mark.parametrize("n", [900, 2100, 4200])
def test_the_plans_own_choices_are_guessed_alike(n):
    b = make("gaussian", n, "cuda", 5)[0].clone()
    families = "gaussian", "kernel", "dominant", "sine", "cond1e10", "bem", "scaled", "jitter"
    expected = {}
    for family in families:
        forget_launches()
        expected[family] = outcome(make(family, n, "cuda"), b)
    for before in ("gaussian", "kernel", "dominant", "scaled"):
        for family in families:
            forget_launches()
            for each in (before, before, before, family, family, family):
                assert outcome(make(each, n, "cuda"), b) == expected[each], (before, family)
