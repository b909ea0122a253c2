"""Systems with known solutions, and the check of the accuracy contract."""

import numpy as np
import scipy.linalg
import torch

from benchmarks import families, solve_cases
from benchmarks.accuracy import errors

UNIT_ROUNDOFF = 2.0**-53
PRECISIONS = solve_cases.PRECISIONS[1:]
M = np.array([[4.0, 1], [2, 3]])
V = np.array([6.0, 8])


def make(family, n, seed=0):
    return families.make(family, n, seed=seed).numpy()


def normal(*shape, is_complex=False, seed=1):
    real, imaginary = np.random.default_rng(seed).standard_normal((2, *shape))
    return real + 1j * imaginary if is_complex else real


def positive_definite(n, is_complex=False):
    root = normal(n, n, is_complex=is_complex, seed=2)
    return root @ root.conj().T / n + np.eye(n)


def with_eigenvalues(values):
    basis = np.linalg.qr(normal(len(values), len(values))).Q
    a = (basis * values) @ basis.T
    return (a + a.T) / 2


def embedded(a, b, n=300):
    """A system whose last unknowns are those of a x = b, large enough for the blocked path.

    Its other block is positive definite, and on the scale of a and of each column of b.
    """
    a, b = np.asarray(a), np.asarray(b)
    block = positive_definite(n)
    block *= (np.nanmax(np.abs(a[np.isfinite(a)])) or 1) / block.max()
    above = np.multiply.outer(np.linspace(0.5, 1, n), np.abs(b).max(axis=0))
    return scipy.linalg.block_diag(block, a), np.concatenate([above, b])


def assert_contract(a, x, b):
    dtype = np.result_type(a, b, np.float64)
    assert (x.dtype, x.shape) == (dtype, b.shape)
    found = errors(*(torch.from_numpy(np.array(array, dtype)) for array in (a, x, b)))
    assert found["meets_contract"], found
    return found
