"""The device's own refinement, beside the host's loop, which is its twin."""

import warnings
from unittest import mock

import numpy as np
import pytest
import torch

import ssblast_gemm as sg
from benchmarks.accuracy import errors
from benchmarks.families import make
from ssblast_gemm.solver.dispatch.member import Member
from ssblast_gemm.solver.gpu.rounds import Rounds
from ssblast_gemm.solver.refine.attempt import refine_on_host


def by_both_loops(call):
    with mock.patch.object(Rounds, "read", autospec=True, side_effect=Rounds.read) as reads:
        on_device = call()
    assert reads.called
    with mock.patch.object(Member, "refiner", staticmethod(refine_on_host)):
        return on_device, call()


@pytest.mark.parametrize(
    ("family", "precision", "assume_a", "columns"),
    [
        ("gaussian", "fp16x2", "gen", 1),
        ("gaussian", "fp64", "gen", 3),
        ("dominant", "fp16", "gen", 1),
        ("scaled", "fp16x2", "gen", 2),
        ("complex", "fp16x2", "gen", 1),
        ("kernel", "fp16x2", "pos", 1),
        ("kernel", "fp64", "pos", 1),
    ],
)
def test_both_loops_give_the_same_result(blocked, family, precision, assume_a, columns):
    a, b = (
        make(family, 150, blocked.device),
        make("gaussian", 150, blocked.device, seed=1)[:, :columns],
    )
    options = {"precision": precision, "assume_a": assume_a, "device": blocked}
    (x, ours), (_, theirs) = by_both_loops(lambda: sg.solve(a, b, **options, return_report=True))
    assert errors(a, x, b)["meets_contract"]
    assert (ours.precision, ours.attempts) == (theirs.precision, theirs.attempts)
    assert abs(ours.iterations - theirs.iterations) <= 2
    assert ours.rcond == pytest.approx(theirs.rcond, rel=0.01)
    assert torch.equal(x, sg.solve(a, b, **options))


@pytest.mark.parametrize("precision", ["fp16x2", "fp64"])
@pytest.mark.parametrize("smallest", [1e-9, 1e-14, 1e-15, 0])
def test_both_loops_give_the_same_signal(blocked, precision, smallest):
    left, values, right = torch.linalg.svd(make("gaussian", 100, blocked.device))
    values[-1] = smallest * values[0]
    a = (left * values) @ right

    def outcome():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            x = sg.solve(a, a.sum(1), precision=precision, device=blocked, singular="nan")
        return [each.category for each in caught], bool(x.isnan().any())

    ours, theirs = by_both_loops(outcome)
    assert ours == theirs
    assert bool(ours[0]) == (smallest < 1e-15) or 1e-15 <= smallest <= 1e-14


def test_an_indefinite_matrix_is_refused(blocked):
    values, vectors = torch.linalg.eigh(make("kernel", 140, blocked.device))
    values[0] = -1e-9
    a = (vectors * values) @ vectors.T
    with pytest.raises(np.linalg.LinAlgError, match="not positive definite"):
        sg.solve((a + a.T) / 2, a[0], assume_a="pos", precision="fp16x2", device=blocked)


@pytest.mark.parametrize("precision", ["fp16x2", "fp64"])
@pytest.mark.parametrize("trans", ["N", "T"])
def test_kept_factors_reuse_their_program_and_wait_once(blocked, precision, trans):
    a, sides = make("gaussian", 140, blocked.device), make("gaussian", 140, blocked.device, seed=1)
    factors = sg.factorize(a, precision=precision, device=blocked)
    first = factors.solve(sides[0], trans=trans)
    assert errors(a.T if trans == "T" else a, first, sides[0])["meets_contract"]
    with (
        mock.patch.object(Rounds, "__init__", side_effect=AssertionError),
        mock.patch.object(Rounds, "read", autospec=True, side_effect=Rounds.read) as reads,
    ):
        for _ in range(5):
            assert torch.equal(factors.solve(sides[0], trans=trans), first)
        assert reads.call_count == 5
        assert not factors.solve(0 * sides[1], trans=trans).any()
        assert torch.equal(factors.solve(2.0**-700 * sides[0], trans=trans), 2.0**-700 * first)
        with pytest.raises(ValueError, match="NaN"):
            factors.solve(sides[1] * torch.nan, trans=trans)
    factors.solve(sides[0], trans=trans)
    a[5, 6] += 1e-9
    with pytest.raises(ValueError, match="A has changed"):
        factors.solve(sides[0], trans=trans)
