"""Times linalg and gaussian_logpdf beside float64 torch, or JAX. Every answer is checked.

python -m benchmarks.linalg
python -m benchmarks.linalg --sizes 4096 --cases inv cholesky
python -m benchmarks.linalg --beside-scipy --sizes 500 2000
"""

import argparse
import functools
import itertools
import math
import os
import sys

import scipy.linalg
import torch

import ssblast_gemm as sg
from benchmarks.families import make
from benchmarks.timing import median_seconds


def _with_gradient(logpdf, k):
    k = k.detach().requires_grad_()
    value = logpdf(k)
    return value.detach(), torch.autograd.grad(value, k)[0]


def logpdf(k, y, atol=None):
    """`gaussian_logpdf` and its gradient, beside autograd through `cholesky`."""
    y = torch.linalg.cholesky(k) @ y

    def by_torch(k):
        lower = torch.linalg.cholesky(k)
        half = torch.linalg.solve_triangular(lower, y[:, None], upper=False)
        terms = half.square().sum() + len(y) * math.log(2 * math.pi)
        return -terms / 2 - lower.diagonal().log().sum()

    def difference(found, expected):
        if atol is not None and not abs(found[0] - expected[0]) <= atol:
            return math.inf
        pairs = zip(found, expected, strict=True)
        return max(float((x - exact).norm() / exact.norm()) for x, exact in pairs)

    return (
        lambda: _with_gradient(lambda k: sg.gaussian_logpdf(k, y, atol=atol), k),
        lambda: _with_gradient(by_torch, k),
        difference,
    )


def logpdf_atol(k, y):
    """The same with `atol=1e-2`."""
    return logpdf(k, y, 1e-2)


def inv(a, _):
    """`linalg.inv`."""
    return lambda: sg.linalg.inv(a), lambda: torch.linalg.inv(a), _relative


def inv_pos(k, _):
    """`linalg.inv` for `pos`, beside `cholesky` and `cholesky_inverse`."""
    return (
        lambda: sg.linalg.inv(k, assume_a="pos"),
        lambda: torch.cholesky_inverse(torch.linalg.cholesky(k)),
        _relative,
    )


def cholesky(k, _):
    """`linalg.cholesky`."""
    return lambda: sg.linalg.cholesky(k, lower=True), lambda: torch.linalg.cholesky(k), _relative


def triangular(k, b, check_finite=True):
    """`linalg.solve_triangular`, 1 column."""
    lower, b = torch.linalg.cholesky(k), b.reshape(len(k), -1)
    return (
        lambda: sg.linalg.solve_triangular(lower, b, lower=True, check_finite=check_finite),
        lambda: torch.linalg.solve_triangular(lower, b, upper=False),
        _relative,
    )


def unchecked(k, b):
    """The same with `check_finite=False`."""
    return triangular(k, b, False)


def triangular_n(k, _):
    """`linalg.solve_triangular`, n columns."""
    return triangular(k, torch.randn_like(k))


def numpy_pos(k, b):
    """`linalg.solve` for `pos` on NumPy arrays, beside our `solve`."""
    k, b = k.numpy(force=True), b.numpy(force=True)
    return (
        lambda: sg.linalg.solve(k, b, assume_a="pos"),
        lambda: sg.solve(k, b, assume_a="pos"),
        _relative,
    )


def update(a, b):
    """`update` and a solve, with each entry changed by 1e-6 of itself."""
    factors = sg.factorize(a)
    nearby = [a * (1 + 1e-6 * torch.randn_like(a)) for _ in range(2)]
    turns = itertools.cycle(nearby)

    def ours():
        factors.update(next(turns))
        return factors.solve(b)

    def peer():
        return torch.linalg.solve(nearby[0], b)

    def difference(*_):
        factors.update(nearby[0])
        return _relative(factors.solve(b), peer())

    return ours, peer, difference


def likelihood(a, b):
    """`factorize`, a solve and `slogdet(atol=1e-2)` of `kernel`, beside Cholesky."""

    def ours():
        factors = sg.factorize(a, assume_a="pos")
        return b @ factors.solve(b) + factors.slogdet(atol=1e-2)[1]

    def peer():
        lower = torch.linalg.cholesky(a)
        return b @ torch.cholesky_solve(b[:, None], lower)[:, 0] + 2 * lower.diagonal().log().sum()

    return ours, peer, _relative


def slogdet(a, _):
    """`linalg.slogdet`."""
    return lambda: sg.linalg.slogdet(a)[1], lambda: torch.linalg.slogdet(a)[1], _relative


def float32(a, b):
    """`linalg.solve` in float32, beside torch's in float32."""
    a, b = a.float(), b.float()
    exact = torch.linalg.solve(a.double(), b.double())
    return (
        lambda: sg.linalg.solve(a, b),
        lambda: torch.linalg.solve(a, b),
        lambda x, _: _relative(x, exact),
    )


def jax_jit(a, b):
    """`linalg.solve` under `jax.jit`, beside `jax.numpy.linalg.solve`."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    jax.config.update("jax_enable_x64", True)
    arrays = jax.dlpack.from_dlpack(a), jax.dlpack.from_dlpack(b)
    ours, peer = jax.jit(sg.linalg.solve), jax.jit(jax.numpy.linalg.solve)
    return (
        lambda: ours(*arrays).block_until_ready(),
        lambda: peer(*arrays).block_until_ready(),
        _relative,
    )


def _relative(found, expected):
    return float(abs(found - expected).max() / abs(expected).max())


#: Each case, with the family of its matrix.
_FAMILIES = {
    **dict.fromkeys((logpdf, logpdf_atol, inv_pos, cholesky, triangular, unchecked), "kernel"),
    **dict.fromkeys((triangular_n, numpy_pos, likelihood), "kernel"),
    **dict.fromkeys((inv, slogdet, update, float32, jax_jit), "gaussian"),
}
CASES = {case.__name__: case for case in _FAMILIES}
_LARGEST_DIFFERENCE, _LARGEST_WITH_ATOL = 1e-6, 1e-3


def beside_torch(names, n, device):
    """Yields a label, our call, the peer's, their comparison and its limit, for each case."""
    for case in map(CASES.get, names):
        a = make(_FAMILIES[case], n, device)
        limit = _LARGEST_WITH_ATOL if case is logpdf_atol else _LARGEST_DIFFERENCE
        yield case.__doc__, *case(a, torch.randn_like(a[0])), limit


def beside_scipy(n):
    """Yields the same for the functions that hand out or take plain factors, on NumPy arrays."""
    k, b = (make(family, n).numpy() for family in ("kernel", "gaussian"))
    upper, lu = scipy.linalg.cholesky(k), scipy.linalg.lu_factor(b)
    calls = {
        "`cholesky`": lambda linalg: linalg.cholesky(k),
        "`cholesky`, lower": lambda linalg: linalg.cholesky(k, lower=True),
        "`solve_triangular`, 1 column": lambda linalg: linalg.solve_triangular(upper, b[0]),
        "`solve_triangular`, n columns": lambda linalg: linalg.solve_triangular(upper, b),
        "`cho_solve` of a pair": lambda linalg: linalg.cho_solve((upper, False), b[0]),
        "`lu_solve` of a pair": lambda linalg: linalg.lu_solve(lu, b[0]),
        "`cho_factor`, unpacked": lambda linalg: linalg.cho_factor(k)[0].diagonal(),
        "`lu_factor`, unpacked": lambda linalg: linalg.lu_factor(b)[0],
        "`lu_factor` and `lu_solve`": lambda linalg: linalg.lu_solve(linalg.lu_factor(b), k[0]),
        "`cho_factor` and `cho_solve`": lambda linalg: linalg.cho_solve(linalg.cho_factor(k), b[0]),
        "`inv`": lambda linalg: linalg.inv(b),
    }
    for label, call in calls.items():
        pair = (functools.partial(call, each) for each in (sg.linalg, scipy.linalg))
        yield label, *pair, _relative, _LARGEST_DIFFERENCE


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sizes", type=int, nargs="+", default=[4096, 16384])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--beside-scipy", action="store_true", help="time NumPy input instead")
    arguments = parser.parse_args(argv)
    device, has_failed = "cuda" if torch.cuda.is_available() else "cpu", False
    print(torch.cuda.get_device_name() if device == "cuda" else "CPU")
    print("| case | n | ours, ms | peer, ms | gain | difference |\n|---|---|---|---|---|---|")
    for n in arguments.sizes:
        cases = (
            beside_scipy(n) if arguments.beside_scipy else beside_torch(arguments.cases, n, device)
        )
        for label, *calls, compare, limit in cases:
            (ours, x), (peer, y) = map(median_seconds, calls)
            difference = compare(x, y)
            times = f"{1e3 * ours:.3g} | {1e3 * peer:.3g} | {peer / ours:.2f}"
            print(f"| {label} | {n:,} | {times} | {difference:.0e} |", flush=True)
            has_failed |= not difference < limit
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
