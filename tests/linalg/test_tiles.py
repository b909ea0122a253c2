"""The kernels that make float64 factors, substitutions and inverses in one launch."""

import itertools
from functools import partial

import pytest
import torch
from numpy.linalg import LinAlgError
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

from benchmarks.families import make
from ssblast_gemm import gaussian_logpdf, linalg
from ssblast_gemm.precompile import tile_sources
from ssblast_gemm.runtime.compiler import build_cubin
from ssblast_gemm.solver.gpu import tiles
from ssblast_gemm.solver.small import library

U = 2.0**-53


@pytest.fixture(params=[64, 128])
def n(request, monkeypatch, kernel_device):
    """An odd order of a few tiles, of either height."""
    monkeypatch.setattr(tiles, "_LARGE", 1 if request.param == 128 else 10**6)
    monkeypatch.setattr(tiles, "_STRIP", 128)
    return 139 if kernel_device == "cpu" else 2187


def _nan_outside(a, is_upper, is_unit=False):
    is_read = torch.ones_like(a, dtype=torch.bool).triu(int(is_unit))
    return a.where(is_read if is_upper else is_read.T, torch.nan)


def test_choleskys_factor_is_as_accurate_as_lapacks(kernel_device, n):
    k = make("jitter", n, kernel_device)
    factor, is_finite = tiles.cholesky(0, _nan_outside(k, False), checks_all=False)
    assert is_finite and torch.equal(factor, factor.tril())
    assert (factor @ factor.T - k).abs().max() <= n * U * k.max()
    assert torch.equal(tiles.cholesky(0, k.tril().T.contiguous().T, True)[0], factor)


def test_choleskys_flag_is_for_a_pivot_and_for_any_entry(kernel_device):
    for place, entry in ((69, 69), 0.0), ((3, 68), torch.inf), ((3, 4), torch.nan):
        k = torch.eye(70, dtype=torch.float64, device=kernel_device)
        k[place] = entry
        assert not tiles.cholesky(0, k, checks_all=True)[1]
        assert bool(tiles.cholesky(0, k, checks_all=False)[1]) == (entry != 0)


@pytest.mark.parametrize("columns", [3, 9])
def test_substitution_is_backward_stable_entry_by_entry(kernel_device, n, columns):
    n += columns == 9
    lu = torch.linalg.lu_factor(make("jitter", n, kernel_device))[0]
    b = make("gaussian", n, kernel_device)[:, :columns]
    for is_upper, transposed in itertools.product((False, True), repeat=2):
        a, is_unit = lu.T if transposed else lu, is_upper == transposed
        x, is_finite = tiles.substitute(0, _nan_outside(a, is_upper, is_unit), b, is_upper, is_unit)
        read = a.triu() if is_upper else a.tril()
        read.diagonal().fill_(1) if is_unit else None
        assert is_finite and ((read @ x - b).abs() <= n * U * (read.abs() @ x.abs())).all()


@pytest.mark.parametrize("columns", [1, 9])
def test_a_substitutions_flag_is_for_a_pivot_and_for_any_entry(kernel_device, columns):
    b = torch.zeros((70, columns), dtype=torch.float64, device=kernel_device)
    for place, entry in (
        ((9, 9), 0),
        ((9, 9), torch.inf),
        ((68, 3), torch.inf),
        ((3, 68), torch.nan),
    ):
        a = torch.eye(70, dtype=torch.float64, device=kernel_device)
        a[place] = entry
        assert not tiles.substitute(0, a, b, False, checks_all=True)[1]
        assert bool(tiles.substitute(0, a, b, False)[1]) == (place[0] < place[1])


def test_inverses_have_the_residuals_of_lapacks(kernel_device, n):
    k, a = (make(family, n, kernel_device) for family in ("kernel", "gaussian"))
    inverse = tiles.inverse_of_root(0, _nan_outside(torch.linalg.cholesky(k).T, True))
    assert torch.equal(inverse, inverse.T)
    rows, lower, upper = torch.linalg.lu(a)
    lu = lower.tril(-1) + upper
    for matrix, x in (k, inverse), (a, tiles.inverse_of_lu(0, lu, rows.argmax(0))):
        residual = x @ matrix - torch.eye(n, device=kernel_device)
        assert residual.abs().max() <= n * U * (x.abs() @ matrix.abs()).max()


@pytest.fixture
def k(monkeypatch, kernel_device):
    """A covariance that the public functions give to the kernels."""
    if kernel_device == "cuda":
        return make("kernel", 1201, "cuda")
    monkeypatch.setattr(tiles, "gpu_for", lambda a: None if a.is_complex() else 0)
    monkeypatch.setattr(library, "LARGEST_ORDER", 0)
    return make("kernel", 67)


@pytest.mark.parametrize("lower", [False, True])
def test_the_public_functions_agree_with_torch(k, lower):
    factor = linalg.cholesky(_nan_outside(k, not lower), lower, check_finite=False)
    assert_close(factor, torch.linalg.cholesky(k, upper=not lower), rtol=0, atol=1e-11)
    for b in k[0], k[:, 1:2], k[:, :5] * (1 + 2j), k[:4].T.expand(2, -1, -1):
        x = linalg.solve_triangular(factor, b, "C", lower)
        assert_close(factor.T.to(b.dtype) @ x, b, rtol=0, atol=1e-11)
        assert_close(k.to(b.dtype) @ linalg.cho_solve((factor, lower), b), b, rtol=0, atol=1e-11)
    scales = torch.logspace(-9, 9, len(k), dtype=k.dtype, device=k.device)
    inverse = linalg.inv(k * scales * scales[:, None], assume_a="pos", lower=lower)
    assert_close(inverse * scales * scales[:, None], torch.linalg.inv(k), rtol=0, atol=1e-8)
    value = gaussian_logpdf(k.requires_grad_(), k[0].detach())
    expected = MultivariateNormal(0 * k[0].detach(), k).log_prob(k[0].detach())
    assert_close(value, expected, rtol=1e-11, atol=0)
    assert_close(*(torch.autograd.grad(each, k)[0] for each in (value, expected)))


def test_the_libraries_have_the_last_word(k):
    a = k.clone()
    a[0, -1] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        linalg.cholesky(a, lower=True)
    with pytest.raises(ValueError, match="NaN"):
        linalg.solve_triangular(a, k[0], lower=True)
    for function in partial(linalg.solve, b=k[0]), linalg.inv:
        with pytest.raises(ValueError, match="NaN"):
            function(a, assume_a="pos", lower=True)
    k[5, 5] = 0
    with pytest.raises(LinAlgError, match="6"):
        linalg.cholesky(k)
    with pytest.raises(LinAlgError, match="singular"):
        linalg.solve_triangular(k, k[:, :2])
    subnormal = torch.eye(len(k), dtype=k.dtype, device=k.device) * 2.0**-1040
    assert linalg.cholesky(subnormal)[-1, -1].item() == pytest.approx(2.0**-520, abs=0)


@pytest.mark.parametrize("is_upper", [False, True])
def test_a_mirror_keeps_the_faults_that_are_to_be_refused(kernel_device, is_upper):
    k = make("kernel", 70, kernel_device)
    k = (k + k.T) / 2
    given = k.triu() if is_upper else k.tril()
    given[(60, 2) if is_upper else (2, 60)] = torch.inf
    tiles.mirror(0, given, is_upper, True, out := torch.empty_like(k))
    assert torch.equal(out, k.where(given.isfinite(), given))
    tiles.mirror(0, given, is_upper, False, given)
    assert torch.equal(given, k)


@pytest.mark.compile
def test_the_kernels_compile_without_spilling():
    for source in tile_sources():
        if not source.name.endswith(("64_nn", "_tt", "_nt")):  # which add no instruction
            assert " 0 bytes spill stores" in build_cubin(source, "sm_90a", "--ptxas-options=-v")[1]
