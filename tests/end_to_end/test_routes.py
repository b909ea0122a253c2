"""The same borderline systems down every route, with one outcome."""

import functools
import sys

import numpy as np
import pytest
import scipy.linalg
import torch

import ssblast_gemm as sg
from benchmarks import families
from tests.support.borderline import CASES, expected_outcome, outcome_of
from tests.support.emulator import emulated_gpu
from tests.support.systems import PRECISIONS, make, normal

cases = pytest.mark.parametrize("name", CASES)
either_policy = pytest.mark.parametrize("singular", ["raise", "nan"])


def assert_outcome(name, singular, solve):
    """``solve`` takes A, b and the options, and returns the case's own x."""
    a, b, assume_a, *_ = CASES[name]
    found = outcome_of(name, lambda: solve(a, b, assume_a=assume_a, singular=singular))
    assert found == expected_outcome(name, singular)


@cases
@either_policy
def test_alone_on_either_route(route, name, singular):
    assert_outcome(name, singular, lambda a, b, **options: sg.solve(a, b, device=route, **options))


@cases
@either_policy
@pytest.mark.parametrize("precision", PRECISIONS)
def test_in_each_precision(device, name, singular, precision):
    def solve(a, b, **options):
        return sg.solve(a, b, device=device, precision=precision, **options)

    assert_outcome(name, singular, solve)


@cases
@either_policy
@pytest.mark.parametrize(("copies", "others"), [(1, 2), (2, 0), (5, 40)])
def test_in_a_batch(device, name, singular, copies, others):
    def solve(a, b, **options):
        stack = np.array([np.eye(len(a))] * others + [a] * copies)
        return sg.solve(stack, b, device=device, **options)[-1]

    assert_outcome(name, singular, solve)


@cases
@pytest.mark.parametrize("n", [130, 900])
def test_as_a_block_of_a_large_matrix(device, name, n):
    def solve(a, b, **options):
        # The other unknowns are zero, so that they flatter no error.
        large = scipy.linalg.block_diag(np.eye(n - len(a)), a)
        return sg.solve(large, np.append(np.zeros(n - len(a)), b), device=device, **options)[
            -len(a) :
        ]

    assert_outcome(name, "nan", solve)


@cases
def test_on_kept_factors(route, name):
    def solve(a, b, assume_a, singular):
        return sg.factorize(a, assume_a=assume_a, device=route).solve(b)

    assert_outcome(name, "raise", solve)


@pytest.mark.parametrize(("is_small", "precision"), [(True, "auto"), (False, "fp16x2")])
def test_in_the_kernels_on_the_emulator(is_small, precision):
    with emulated_gpu() as gpu:
        for name in (
            name for name, case in CASES.items() if len(case.a) <= 4 and case.assume_a == "gen"
        ):

            def solve(a, b, **options):
                return sg.solve(a, b, device=gpu.route(is_small), precision=precision, **options)

            assert_outcome(name, "nan", solve)


@cases
def test_on_blocked_float64_factors_whose_errors_the_device_estimates(blocked, name):
    def solve(a, b, **options):
        return sg.solve(a, b, device=blocked, precision="fp64", **options)

    assert_outcome(name, "nan", solve)


def deepest_frames(call):
    """Returns the most frames of the package that are on the stack at once."""
    deepest = []

    def look(frame, event, _):
        if event == "call":
            names = []
            while frame:
                names += [frame.f_code.co_name] * frame.f_globals.get("__name__", "").startswith(
                    "ssblast_gemm"
                )
                frame = frame.f_back
            deepest[:] = max(deepest, names, key=len)

    sys.setprofile(look)
    try:
        call()
    finally:
        sys.setprofile(None)
    return deepest[::-1]


@pytest.mark.parametrize("n", [100, 1024, 1500])
def test_a_warm_solve_on_the_host_is_at_most_twelve_frames_deep(n):
    a, b = (torch.tensor(each) for each in (make("gaussian", n), normal(n)))
    factors = sg.factorize(a, precision="fp64")
    for call in (lambda: sg.solve(a, b), lambda: factors.solve(b)):
        for _ in range(6):
            call()
        frames = deepest_frames(call)
        assert len(frames) <= 12, " ".join(frames)


def test_a_repeated_solve_on_a_gpu_is_at_most_twelve_frames_deep(blocked):
    a = torch.tensor(make("gaussian", 100), device=blocked.device)
    call = functools.partial(sg.solve, a, a[0], precision="fp16x2", device=blocked)
    for _ in range(2):
        call()
    frames = deepest_frames(call)
    assert len(frames) <= 12, " ".join(frames)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "assume_a"), [("gaussian", "gen"), ("kernel", "pos")])
def test_a_solve_too_large_for_a_guess_is_at_most_twelve_frames_deep(family, assume_a):
    a = families.make(family, 9000, "cuda")
    call = functools.partial(sg.solve, a, a[0], assume_a=assume_a)
    for _ in range(10):
        call()
    frames = deepest_frames(call)
    assert len(frames) <= 12, " ".join(frames)
