"""Cholesky's factor and its derivatives. A root is an upper triangle R with Rᴴ R = A."""

from typing import Any

import numpy as np
import torch
from scipy.linalg import get_lapack_funcs
from scipy.linalg.lapack import dpotrf
from torch import Tensor

from ssblast_gemm.detect import gpu_count
from ssblast_gemm.linalg.checks import Failures, refuse_nan, sum_is_finite
from ssblast_gemm.linalg.placing import device_for, joined, placed, suits_scipy
from ssblast_gemm.runtime.arrays import wide_dtype
from ssblast_gemm.runtime.tracking import is_tracked, save, saved_for_jvp
from ssblast_gemm.solver.broadcast import layout_of
from ssblast_gemm.solver.gpu import tiles
from ssblast_gemm.solver.planning.costs import Problem
from ssblast_gemm.solver.status import Code


def problem_of(a: Tensor) -> Problem:
    return Problem(a.shape[-1], is_complex=a.is_complex(), is_positive=True)


def plain_factor(a: Any, lower: bool, check_finite: bool) -> np.ndarray | None:
    """Factors one real NumPy matrix where there is no GPU, with no time spent on making tensors.

    It returns None for any other matrix, and wherever ``cholesky_of`` has something to say.
    """
    is_plain = type(a) is np.ndarray and a.dtype == np.float64 and a.ndim == 2
    if not (is_plain and len(a) == a.shape[1] > 0) or gpu_count():
        return None
    flips = not a.flags.f_contiguous
    factor, info = dpotrf(a.T if flips else a, lower != flips)
    is_finite = np.isfinite(a if check_finite else factor.diagonal()).all()
    return None if info or not is_finite else factor.T if flips else factor


def _root_by_scipy(lower: Tensor) -> tuple[Tensor, int]:
    matrix, flips = lower.numpy(force=True), lower.stride(1) == 1
    factor, info = get_lapack_funcs("potrf", (matrix,))(matrix.T if flips else matrix, not flips)
    return torch.from_numpy(factor if flips else factor.T).conj(), info


def _roots_by_tiles(lower: Tensor, checks_all: bool) -> Tensor | None:
    """Factors by the kernel, where that is quicker. Returns None for any fault that it finds."""
    is_single = lower.numel() == lower.shape[-1] ** 2
    if not is_single or (gpu := tiles.gpu_for(lower)) is None:
        return None
    factor, is_finite = tiles.cholesky(gpu, lower.reshape(lower.shape[-2:]), checks_all)
    roots = factor.contiguous().view(lower.shape).mT
    return roots if is_finite else None


def _roots_by_library(lower: Tensor) -> tuple[Tensor, Tensor]:
    if suits_scipy(lower):
        roots, orders = zip(*map(_root_by_scipy, lower), strict=True)
        return joined(roots), torch.tensor(orders, device=lower.device)
    # The libraries are quicker with the lower triangle.
    factors, info = torch.linalg.cholesky_ex(lower)
    return factors.mH, info


def roots_of(lower: Tensor) -> tuple[Tensor, Tensor]:
    """Factors a float64 stack from its lower triangles. It also returns LAPACK's ``info``."""
    if (roots := _roots_by_tiles(lower, checks_all=False)) is None:
        return _roots_by_library(lower)
    return roots, roots.new_zeros(1, dtype=torch.int32)


def _upper_factor(a: Tensor, lower: bool, check_finite: bool, gives_nan: bool) -> Tensor:
    """Returns R if the lower triangle is read, and else its conjugate."""
    n, a = a.shape[-1], placed(a, device_for(a, problem_of(a)))
    read = a if lower else a.mT
    if (roots := _roots_by_tiles(read, check_finite)) is not None:
        return roots
    roots, info = _roots_by_library(read := read.reshape(-1, n, n))
    # NaN or Inf in the triangle that is read reaches the diagonal, if it ends nothing before.
    pivots = roots.diagonal(0, 1, 2).masked_fill(info[:, None] != 0, torch.nan)
    if not sum_is_finite(pivots, *[a] * check_finite):
        if check_finite and not gives_nan:
            refuse_nan(a)
        failures = Failures(layout_of(a.shape, (n,)), gives_nan)
        failures.note_nan(read.tril())
        failures.note(Code.NOT_DEFINITE, info != 0, info)
        roots = roots.resolve_conj()
        roots[torch.from_numpy(failures.conclude()[:, 0])] = torch.nan
    return roots.reshape(a.shape)


def cholesky_of(a: Tensor, lower: bool, check_finite: bool, gives_nan: bool = False) -> Tensor:
    """Returns SciPy's factor in float64. An untracked one stays on the device that made it."""
    if not a.numel():
        return a.to(wide_dtype(a), copy=True)
    if is_tracked(a):
        factor = _Cholesky.apply(a if lower else a.mT, check_finite)
        return factor if lower else factor.mT
    root = _upper_factor(a, lower, check_finite, gives_nan)
    return (root.mH if lower else root.conj()).resolve_conj()


def _halved(matrix: Tensor) -> Tensor:
    """Returns the lower triangle, with half of the diagonal's real part."""
    return matrix.tril(-1) + (matrix.diagonal(0, -2, -1).real / 2).diag_embed()


class _Cholesky(torch.autograd.Function):
    """Returns L from A's lower triangle, which so takes the whole gradient."""

    @staticmethod
    def forward(a: Tensor, check_finite: bool) -> Tensor:
        return _upper_factor(a, True, check_finite, False).mH.resolve_conj().to(a.device).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], factor: Tensor) -> None:
        ctx.dtype = inputs[0].dtype
        save(ctx, factor)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        factor, solve = ctx.saved_tensors[0], torch.linalg.solve_triangular
        half = solve(factor.mH, _halved(factor.mH @ upstream.tril()), upper=True)
        whole = solve(factor, half, upper=False, left=False)
        return _halved(whole + whole.mH).to(ctx.dtype), None

    @staticmethod
    def jvp(ctx: Any, of_a: Tensor, _: None) -> Tensor:
        solve = torch.linalg.solve_triangular
        with saved_for_jvp(ctx) as (factor,):
            change = _halved(of_a.to(factor.dtype))
            half = solve(factor, change + change.mH, upper=False)
            return factor @ _halved(solve(factor.mH, half, upper=True, left=False))

    @staticmethod
    def vmap(_: Any, axes: tuple[int, ...], a: Tensor, check_finite: bool) -> tuple[Tensor, int]:
        return _Cholesky.apply(a.movedim(axes[0], 0), check_finite), 0
