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

N = 140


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
        ("gaussian", "gen", "fp64", 1),
        ("dominant", "gen", "fp16", 3),
        ("complex", "gen", "fp16x2", 2),
        ("kernel", "pos", "fp16x2", 1),
    ],
)
def test_a_like_matrix_is_solved_with_one_wait(blocked, family, assume_a, precision, columns):
    options = {"precision": precision, "assume_a": assume_a, "device": blocked}
    systems = []
    for seed, n in enumerate((N, N, N + 1)):
        a = make(family, n, blocked.device, seed)
        systems.append((a, make(family, n, blocked.device, 9)[:, :columns]))
    expected = []
    for system in systems:
        forget_launches()
        expected.append(outcome(*system, **options))
    for index in (0, 1, 0, 2):
        with (
            without_dispatcher(),
            mock.patch.object(pinned, "wait_for", wraps=pinned.wait_for) as waits,
        ):
            assert outcome(*systems[index], **options) == expected[index]
        assert waits.call_count <= 1 + (index == 0)


def unlike(kind, a):
    scales = torch.logspace(-9, 9, N, dtype=a.dtype, device=a.device)
    if kind == "columns":
        return a * scales
    if kind == "both sides":
        return a * scales * scales[:, None]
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
    ("assume_a", "kind"),
    [
        *(("gen", each) for each in ("columns", "huge", "diagonal", "sparse", "singular", "NaN")),
        *(("pos", each) for each in ("both sides", "huge", "asymmetric", "indefinite", "NaN")),
    ],
)
def test_a_wrong_guess_changes_nothing(blocked, assume_a, kind):
    options = {"precision": "fp16x2", "assume_a": assume_a, "device": blocked}
    usual = make("kernel" if assume_a == "pos" else "gaussian", N, blocked.device)
    a, b = unlike(kind, usual.clone()), usual[:, 1].clone()
    expected = outcome(a, b, **options)
    forget_launches()
    outcome(usual, b, **options)
    with without_dispatcher():
        outcome(usual, b, **options)
    assert outcome(a, b, **options) == expected


def test_guesses_grow_rare_while_they_fail(blocked):
    a, b = make("gaussian", 40, blocked.device), make("gaussian", 40, blocked.device, 1)[0]
    with mock.patch.object(workspace, "place_of", wraps=workspace.place_of) as guesses:
        for each in [a, a + 50 * torch.eye(40, device=a.device)] * 6:
            sg.solve(each, b, precision="fp16x2", device=blocked)
    assert guesses.call_count <= 4


def test_a_kept_program_does_not_hold_the_matrix(blocked):
    a, b = make("gaussian", 40, blocked.device), make("gaussian", 40, blocked.device, 1)[0]
    for _ in range(3):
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
    for before in ("gaussian", "kernel", "dominant"):
        for family in families:
            forget_launches()
            for each in (before, before, before, family, family, family):
                assert outcome(make(each, n, "cuda"), b) == expected[each], (before, family)
