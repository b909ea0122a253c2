"""Every function of the table, beside its original."""

import copy
import pkgutil
import warnings

import numpy as np
import pytest
import scipy.linalg
import torch

from ssblast_gemm import accelerate
from ssblast_gemm.accel.table import TABLE

N = 12


def random(shape, dtype, seed=0):
    values = np.random.default_rng(seed).standard_normal((2, *shape))
    return (values[0] + 1j * values[1] if np.dtype(dtype).kind == "c" else values[0]).astype(dtype)


def general(dtype, leading=()):
    """Its pivots are beyond doubt, and are not on the diagonal."""
    return np.roll(random((*leading, N, N), dtype) + 4 * N * np.eye(N, dtype=dtype), 1, -2)


def one_triangle(dtype, lower):
    """A positive definite matrix, with other numbers in the triangle that is not read."""
    a = general(dtype) @ general(dtype).conj().T
    return np.tril(a) + np.triu(a * 0 + 7, 1) if lower else np.triu(a) + np.tril(a * 0 + 7, -1)


def calls(dtype):
    """Yields each function's name, with arguments that it serves."""
    a, vector, columns = general(dtype), random((N,), dtype), random((N, 3), dtype)
    stack, tall = general(dtype, (2,)), random((3 * N, N), dtype)
    for package in ("numpy", "scipy", "torch"):
        for each in (a,) if package == "scipy" else (a, stack):
            for name in ("inv", "det") if package == "scipy" else ("inv", "det", "slogdet"):
                yield f"{package}.linalg.{name}", (each / 40,), {}
        for b in (vector, columns):
            yield f"{package}.linalg.solve", (a, b), {}
        for b in (random((3 * N,), dtype, 1), random((3 * N, 2), dtype, 1)):
            yield (
                f"{package}.linalg.lstsq",
                (tall, b),
                {} if package == "scipy" else {"rcond": None},
            )
    yield "scipy.linalg.lstsq", (tall, tall[:, 0] + 1), {"lapack_driver": "gelsy"}
    for package in ("numpy", "torch"):
        yield f"{package}.linalg.solve", (stack, random((2, N, 3), dtype)), {}
        yield f"{package}.linalg.cholesky", (one_triangle(dtype, True),), {}
    yield "torch.linalg.solve", (stack, random((2, N), dtype)), {}
    yield "torch.linalg.cholesky", (one_triangle(dtype, False),), {"upper": True}
    for overwrites in (False, True):
        of_a, of_b = {"overwrite_a": overwrites}, {"overwrite_b": overwrites}
        yield "scipy.linalg.inv", (a,), of_a
        yield "scipy.linalg.lu_factor", (a,), of_a
        for b in (vector, columns):
            yield "scipy.linalg.solve", (a, b), of_b
            yield "scipy.linalg.lu_solve", (scipy.linalg.lu_factor(a), b, 2), of_b
            if dtype == np.float64:
                yield "scipy.linalg.lapack.dgesv", (a, b), of_a | of_b
        for lower in (False, True):
            half = one_triangle(dtype, lower)
            yield "scipy.linalg.cholesky", (half, lower), of_a
            yield "scipy.linalg.cho_factor", (half, lower), of_a
            yield "scipy.linalg.cho_solve", (scipy.linalg.cho_factor(half, lower), columns), of_b
            yield "scipy.linalg.solve", (half, vector, lower), {"assume_a": "pos"}
            yield "scipy.linalg.solve_triangular", (half, columns, "T", lower), of_b


def prepared(argument, name, order, device):
    if not isinstance(argument, np.ndarray):
        return copy.deepcopy(argument)
    array = np.array(argument, order=order)
    return torch.from_numpy(array).to(device) if name.startswith("torch") else array


def assert_same(found, expected, tolerance):
    assert type(found) is type(expected)
    if isinstance(expected, tuple | list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, tolerance)
    elif isinstance(expected, torch.Tensor):
        assert found.device == expected.device
        assert_same(found.numpy(force=True), expected.numpy(force=True), tolerance)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(
            found, expected, 0, tolerance * np.nanmax(abs(np.asarray(expected)), initial=0)
        )
    else:
        assert found == expected


def layout(result):
    """Compiled callers may insist on it, and LAPACK would copy a factor that has another."""
    first = result[0] if isinstance(result, tuple) else result
    return first.stride() if isinstance(first, torch.Tensor) else first.strides


def test_every_function_is_tried():
    assert {name for name, *_ in calls(np.float64)} == set(TABLE)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128])
@pytest.mark.parametrize("name", TABLE)
def test_results_and_overwritten_arguments_are_the_originals(name, dtype, order, device):
    for _, args, kwargs in (each for each in calls(dtype) if each[0] == name):
        theirs, ours = ([prepared(each, name, order, device) for each in args] for _ in range(2))
        expected = pkgutil.resolve_name(name)(*theirs, **kwargs)
        with accelerate(always=True) as log:
            found = pkgutil.resolve_name(name)(*ours, **kwargs)
        assert (log.taken, log.left) == ({name: 1}, {}), log
        assert_same((found, ours), (expected, theirs), 100 * np.finfo(dtype).eps)
        if name in ("scipy.linalg.cholesky", "scipy.linalg.cho_factor"):
            factor = found[0] if isinstance(found, tuple) else found
            assert factor is ours[0] or factor.flags.f_contiguous
        elif "lstsq" not in name and np.shape(args[-1]) != (2, N):  # those give views
            assert layout(found) == layout(expected)


def outcome(name, args, kwargs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = pkgutil.resolve_name(name)(*args, **kwargs)
        except (ValueError, TypeError, RuntimeError) as error:
            result = (type(error), str(error), error.__context__)
    return result, [(each.category, str(each.message)) for each in caught]


A, B, ONES = general(np.float64), random((N,), np.float64), np.ones((N, N))
NAN, HILBERT = np.where(np.eye(N), np.nan, A), scipy.linalg.hilbert(N + 4)
TENSORS = torch.tensor(A), torch.tensor(B)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize(
    ("name", "args", "kwargs", "reason"),
    [
        ("numpy.linalg.solve", (ONES, B), {}, "singular"),
        ("numpy.linalg.solve", (HILBERT, HILBERT[0]), {}, "singular"),
        ("scipy.linalg.solve", (HILBERT, HILBERT[0]), {}, "singular"),
        ("scipy.linalg.inv", (HILBERT[:7, :7].astype(np.float32),), {}, "singular"),
        ("scipy.linalg.lu_factor", (ONES,), {}, "singular"),
        ("scipy.linalg.lapack.dgesv", (ONES, B), {}, "singular"),
        ("scipy.linalg.cholesky", (-np.asfortranarray(ONES),), {"overwrite_a": True}, "definite"),
        ("scipy.linalg.solve_triangular", (ONES - np.eye(N), B), {}, "singular"),
        ("torch.linalg.inv", (torch.tensor(ONES),), {}, "singular"),
        ("numpy.linalg.lstsq", (np.ones((2 * N, N)), np.ones(2 * N), None), {}, "singular"),
        ("torch.linalg.lstsq", (torch.eye(2 * N, N), torch.ones(2 * N), 1.0), {}, "options"),
        ("scipy.linalg.cho_solve", ((A, "L"), B), {}, "refused"),
        ("numpy.linalg.solve", (NAN, B), {}, "NaN"),
        ("scipy.linalg.solve", (NAN, B), {}, "NaN"),
        ("numpy.linalg.solve", (A, B[1:]), {}, "refused"),
        ("numpy.linalg.solve", (A[1:], B), {}, "shapes"),
        ("scipy.linalg.solve", (A,), {}, "options"),
        ("numpy.linalg.inv", (np.ones((0, 0)),), {}, "shapes"),
        ("scipy.linalg.solve", (A + 0j, B), {"transposed": True}, "options"),
        ("scipy.linalg.solve", (A, B), {"assume_a": "diagonal"}, "options"),
        ("scipy.linalg.solve", (np.asfortranarray(A), B), {"overwrite_a": True}, "own work"),
        ("torch.linalg.solve", TENSORS, {"out": torch.empty(N, dtype=torch.float64)}, "options"),
        ("torch.linalg.solve", (TENSORS[0], TENSORS[0]), {"left": False}, "options"),
        ("torch.linalg.solve", (TENSORS[0], TENSORS[1].float()), {}, "not plain"),
        ("torch.linalg.solve", (A, B), {}, "not plain"),
        ("numpy.linalg.inv", (A.view(np.matrix),), {}, "not plain"),
        ("numpy.linalg.inv", (A.astype(np.int16),), {}, "not plain"),
        ("numpy.linalg.inv", (A.astype(np.float16),), {}, "not plain"),
        ("numpy.linalg.solve", (A, list(B)), {}, "not plain"),
    ],
)
def test_a_call_that_is_left_ends_exactly_as_without_it(name, args, kwargs, reason):
    theirs, ours = copy.deepcopy((args, kwargs)), copy.deepcopy((args, kwargs))
    expected = outcome(name, *theirs)
    with accelerate(always=True) as log:
        found = outcome(name, *ours)
    assert (log.taken, log.left) == ({}, {name: 1})
    assert reason in str(log)
    assert_same(found, expected, 0)
    assert_same((ours[0], [*ours[1].values()]), (theirs[0], [*theirs[1].values()]), 0)


def test_numpys_determinant_still_warns_of_overflow():
    with accelerate(always=True) as log, pytest.warns(RuntimeWarning, match="overflow"):
        assert np.linalg.det(1e100 * np.eye(N)) == np.inf
    assert log.taken == {"numpy.linalg.det": 1}


@pytest.mark.parametrize("name", ["solve", "inv", "det", "slogdet", "cholesky", "lstsq"])
def test_first_and_second_derivatives_are_torchs(name, device):
    def derivatives():
        a = torch.tensor(A.T @ A / 2000, device=device)
        a = (torch.cat([a, a.flip(0)]) if name == "lstsq" else a).requires_grad_()
        b = [a.detach()[:, :2].cos().requires_grad_()] if name in ("solve", "lstsq") else []
        result = getattr(torch.linalg, name)(a, *b)
        result = result[name == "slogdet"] if isinstance(result, tuple) else result
        first = torch.autograd.grad(result.sin().sum(), [a, *b], create_graph=True)
        return first, torch.autograd.grad(first[0].square().sum(), [a, *b])

    expected = derivatives()
    with accelerate(always=True) as log:
        assert_same(derivatives(), expected, 1e-12)
    assert bool(log.taken) == (name not in ("cholesky", "lstsq"))


def test_torchs_lstsq_takes_a_lazy_conjugate():
    a = torch.tensor(random((3 * N, N), np.complex128)).conj()
    with accelerate(always=True) as log:
        found = torch.linalg.lstsq(a, a[:, :1])
    assert log.taken and found.rank == N
    torch.testing.assert_close(found.solution, torch.eye(N, 1, dtype=a.dtype))


def test_a_result_without_a_gradient_may_be_changed_in_place():
    scale = torch.tensor(2.0, requires_grad=True)
    with accelerate(always=True) as log, torch.no_grad():
        inverse = torch.linalg.inv(torch.eye(N) / 2)
    inverse.mul_(scale).sum().backward()
    assert log.taken and scale.grad == 2 * N
