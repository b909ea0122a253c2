"""What goes wrong on one rank is the same error on all, and leaves the group usable."""

import inspect
import itertools
import os
import re
import signal
import time
from unittest import mock

import numpy as np
import pytest
import scipy.linalg
import torch
from numpy.linalg import LinAlgError
from scipy.linalg import LinAlgWarning
from torch.overrides import TorchFunctionMode

import ssblast_gemm as sg
from ssblast_gemm.runtime.ranks import Ranks as SolverRanks
from ssblast_gemm.solver.factor.twin import TwinOperations
from tests.support import borderline
from tests.support.ranks import Ranks, own_rows
from tests.support.systems import assert_contract, make, normal, positive_definite, with_eigenvalues

N, COUNTS = 300, (140, 0, 160)
A, B = make("gaussian", N), normal(N)


def solve(group, a=A, b=B, on_last=(), **options):
    """``on_last`` has the arguments that differ on the last rank."""
    counts = COUNTS if len(a) == N else (1, 0, len(a) - 1)
    arguments = {"A": own_rows(group, a, counts), "b": b, **options}
    return sg.distributed.solve(
        **arguments | dict(on_last if group.rank() == 2 else ()), group=group
    )


def spoiled(array, value):
    array = array.copy()
    array.flat[-1] = value
    return array


@pytest.mark.parametrize(
    ("on_last", "kind", "message"),
    [
        ({"A": spoiled(A[140:], np.nan)}, ValueError, "^A contains NaN"),
        ({"A": spoiled(A[140:], np.inf)}, ValueError, "^A contains Inf"),
        ({"b": spoiled(B, np.nan)}, ValueError, "^rank 2: b contains NaN"),
        ({"b": spoiled(B, 7)}, ValueError, "b's checksum must be the same on every rank"),
        ({"b": B[:-1]}, ValueError, r"shape of b .* \(300,\) on rank 0 and \(299,\) on rank 2"),
        ({"A": A[141:]}, ValueError, r"300 columns, and the ranks have 140 \+ 0 \+ 159 = 299 rows"),
        ({"A": A[140:, 1:]}, ValueError, "columns .* 300 on rank 0 and 299 on rank 2"),
        ({"A": A[0]}, ValueError, r"^rank 2: A must be this rank's rows"),
        ({"A": None}, ValueError, "^rank 2: A is None"),
        ({"A": A[140:].astype(str)}, TypeError, "^rank 2: A holds text"),
        ({"precision": "fp16"}, ValueError, "precision .* auto on rank 0 and fp16 on rank 2"),
        ({"precision": "fp12"}, ValueError, "^rank 2: precision must be one of"),
        ({"assume_a": "pos"}, ValueError, "assume_a must be the same"),
        ({"tol": 1e-8}, ValueError, "tol must be the same"),
        ({"tol": 10**400}, OverflowError, "^rank 2: int too large"),
        ({"b": [torch.ones((), requires_grad=True)] * N}, TypeError, "^rank 2: b .* torch.stack"),
        ({"fallback": False}, ValueError, "fallback must be the same"),
        ({"return_report": True}, ValueError, "return_report must be the same"),
        ({"device": "tpu"}, ValueError, "^rank 2: device must be"),
    ],
)
def test_bad_input_on_one_rank(ranks, on_last, kind, message):
    with pytest.raises(kind, match=message):
        ranks.run(3, solve, on_last=on_last)
    assert_contract(A, ranks.run(3, solve), B)


def test_bad_input_on_all_ranks(ranks):
    with pytest.raises(ValueError, match=r"^b contains NaN"):
        ranks.run(3, solve, b=spoiled(B, np.nan))
    with pytest.raises(ValueError, match=r"^b has shape \(299,\)"):
        ranks.run(3, solve, b=B[1:])


@pytest.mark.parametrize("precision", ["auto", "fp16x2"])
def test_a_singular_matrix(ranks, precision):
    for a in (A * (np.arange(N) != 200), A * (np.arange(N) != 200)[:, None], np.zeros((N, N))):
        with pytest.raises(LinAlgError, match=r"^A is singular"):
            ranks.run(3, solve, a, precision=precision)
    dependent = np.random.default_rng(0).integers(-9, 10, (N, N)).astype(float)
    dependent[:, -1] = dependent[:, 0] + dependent[:, 1]
    for a in (dependent, scipy.linalg.hilbert(14)):
        with pytest.warns(LinAlgWarning, match="singular"):
            ranks.run(3, solve, a, a.sum(1), precision=precision)


@pytest.mark.parametrize("a", [A * (np.arange(N) != 200), spoiled(A, np.nan)])
def test_nan_in_place_of_an_error(ranks, a):
    with pytest.warns(LinAlgWarning, match="x is NaN"):
        assert np.isnan(ranks.run(3, solve, a, singular="nan")).all()


@pytest.mark.parametrize("precision", ["auto", "fp16x2"])
def test_a_matrix_that_is_not_as_assumed(ranks, precision):
    asymmetric = positive_definite(N)
    asymmetric[3, 290] += 0.01
    indefinite = with_eigenvalues(np.append(np.linspace(1, 2, N - 1), -5e-9))
    for a, message in ((asymmetric, "not Hermitian"), (indefinite, "not positive definite")):
        with pytest.raises(LinAlgError, match=message):
            ranks.run(3, solve, a, assume_a="pos", precision=precision)


def test_without_a_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        sg.distributed.solve(A, B)


def call_differently(group):
    factors = sg.distributed.factorize(own_rows(group, A, (100, 200)), group=group)
    return factors.slogdet() if group.rank() else factors.solve(B)


def test_ranks_that_make_different_calls(ranks):
    with pytest.raises(RuntimeError, match="must make the same calls"):
        ranks.run(2, call_differently)


def use_different_factors(group, method):
    both = [sg.distributed.factorize(own_rows(group, a, (100, 200)), group=group) for a in (A, A.T)]
    with pytest.raises(RuntimeError, match=r"must make the same calls.*matrix \d"):
        getattr(both[group.rank()], method)(B)
    return both[0].solve(B)


@pytest.mark.parametrize("method", ["solve", "precondition"])
def test_ranks_that_use_different_factors(ranks, method):
    assert_contract(A, ranks.run(2, use_different_factors, method), B)


class Exhaustion(TorchFunctionMode):
    """Lets so many calls of torch allocate, and fails the next."""

    ALLOCATING = re.compile(r"(new_)?(empty|zeros)(_like)?|clone|cat|mul|matmul|eye|argsort")

    def __init__(self, allowed):
        super().__init__()
        self.left = allowed

    def __torch_function__(self, function, types, arguments=(), options=None):
        # The few bytes that the ranks agree through are taken to be there.
        caller = inspect.currentframe().f_back.f_code
        is_spared = caller.co_name == "all_gather_object" or caller is SolverRanks.__init__.__code__
        if self.ALLOCATING.fullmatch(function.__name__) and not is_spared:
            self.left -= 1
            if self.left == -1:
                raise torch.OutOfMemoryError("out of memory, on cue")
        return function(*arguments, **(options or {}))


def run_out_of_memory(group, a, poor_rank, step, **options):
    """Fails every ``step``-th allocation of a solve in turn, and counts the errors."""
    for errors in itertools.count():
        try:
            with Exhaustion(errors * step if group.rank() == poor_rank else -1):
                return errors, solve(group, a, **options)
        except MemoryError as error:
            assert str(error).startswith(f"rank {poor_rank}: ")


@pytest.mark.parametrize(("poor_rank", "assume_a"), [(0, "gen"), (2, "gen"), (2, "pos")])
def test_a_lack_of_memory_at_any_point(ranks, poor_rank, assume_a):
    a = A if assume_a == "gen" else positive_definite(N) + 1e-6 * A
    errors, x = ranks.run(
        3,
        run_out_of_memory,
        a,
        poor_rank,
        4,
        assume_a=assume_a,
        precision="fp16x2",
    )
    assert errors > 15
    assert_contract(a, x, B)


def reuse_after_lack_of_memory(group):
    factors = sg.distributed.factorize(own_rows(group, A, COUNTS), group=group, precision="fp16x2")
    with pytest.raises(MemoryError), Exhaustion(20 if group.rank() == 2 else -1):
        factors.solve(B)
    return factors.solve(B)


def test_factors_outlive_a_lack_of_memory(ranks):
    assert_contract(A, ranks.run(3, reuse_after_lack_of_memory), B)


def die_while_factoring(group):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch.object(
        TwinOperations, "factor_panel", die if group.rank() == 2 else TwinOperations.factor_panel
    ):
        return solve(group)


def test_a_rank_that_dies_ends_the_others(tmp_path):
    doomed = Ranks(3, tmp_path, timeout=5)
    try:
        assert_contract(A, doomed.run(3, solve), B)
        start = time.monotonic()
        *others, dead = doomed.outcomes(3, die_while_factoring)
        assert time.monotonic() - start < 30
    finally:
        doomed.close()
    assert dead is None
    assert all(isinstance(outcome.error, RuntimeError) for outcome in others)


def solve_borderline(group, name, singular):
    a, b, assume_a, *_ = borderline.CASES[name]
    rows = own_rows(group, a, (1, len(a) - 1))
    options = {"group": group, "assume_a": assume_a, "singular": singular}
    return borderline.outcome_of(name, lambda: sg.distributed.solve(rows, b, **options))


@pytest.mark.parametrize("singular", ["raise", "nan"])
@pytest.mark.parametrize("name", borderline.CASES)
def test_a_borderline_system_has_the_outcome_of_every_other_route(ranks, name, singular):
    found = ranks.run(2, solve_borderline, name, singular)
    assert found == borderline.expected_outcome(name, singular)
