"""Solves with a triangle, or with factors that the caller holds, and checks the result.

Substitution is backward stable entry by entry, so nothing is scaled or refined.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ssblast_gemm.detect import gpu_count
from ssblast_gemm.linalg.checks import Failures, check_values, refuse_nan, sum_is_finite
from ssblast_gemm.linalg.placing import device_for, placed
from ssblast_gemm.linalg.triangles import Diagonal, Triangle
from ssblast_gemm.runtime.arrays import wide_dtype
from ssblast_gemm.runtime.tracking import is_tracked
from ssblast_gemm.solver.broadcast import Layout, layout_of
from ssblast_gemm.solver.gpu import tiles
from ssblast_gemm.solver.matrix.placement import CPU, describe
from ssblast_gemm.solver.planning import costs
from ssblast_gemm.solver.planning.costs import Problem
from ssblast_gemm.solver.refine import estimates
from ssblast_gemm.solver.status import LIMITS, UNIT_ROUNDOFF, Code, Figures, judge, limits_for

#: No GPU makes up for the transfers with fewer right-hand sides.
_FEWEST_COLUMNS_FOR_GPU = 64


class Checks(NamedTuple):
    """What a solve looks for, besides a zero pivot and an x that is not finite."""

    #: Whether NaN and Inf are also refused in the entries that are not read.
    all_entries: bool = False
    #: Whether to warn as ``solve`` does, and in which precision to judge the condition.
    condition: bool = False
    is_float32: bool = False
    gives_nan: bool = False


def substitute(a: Tensor, b: Tensor, form: Triangle, checks: Checks, op: str = "N") -> Tensor:
    """Solves op(A) x = b, where op is "N", "T" or "H". Shapes are those of ``solve``."""
    layout, is_followed = layout_of(a.shape, b.shape), is_tracked(a, b)
    if not (a.numel() and b.numel()):
        dtype = torch.promote_types(wide_dtype(a), wide_dtype(b))
        return a.to(b.device, dtype) @ b.to(dtype)  # which has x's shape, and a gradient
    device = _device_for(a, b, form)
    if is_followed and checks.condition:  # whose estimate costs more than these copies
        a, b = a.clone(), b.clone()  # so a change that torch cannot see spoils no gradient
    a = a.to(device, wide_dtype(a)) if is_followed else placed(a, device)
    if not is_followed and (x := _by_tiles(layout, form, checks, op, a, b)) is not None:
        return x
    stack, columns = _folded(layout, a, b, op)
    x = form.solve(stack, columns, op != "N")
    if not is_followed:
        # Whatever is wrong with b or with A shows in x, but for Inf on the diagonal. Only the
        # host's libraries may skip a zero pivot.
        has_pivots = a.is_cuda or stack.diagonal(0, 1, 2).all()
        checked = stack if checks.all_entries else stack.diagonal(0, 1, 2)
        is_fine = not checks.condition and has_pivots and sum_is_finite(x, checked)
        lost = None if is_fine else _judged(layout, form, checks, op, stack, columns, x)
        return layout.unfold(x, b, op, lost)
    x = layout.unfold(x, b, op)
    columnwise = (each[..., None] if b.ndim == 1 else each for each in (b, x))
    check_values(functools.partial(_judge_unfolded, form, checks, op), a, *columnwise)
    return x


def _by_tiles(
    layout: Layout, form: Triangle, checks: Checks, op: str, a: Tensor, b: Tensor
) -> Tensor | None:
    """Solves with one matrix by the kernels, where they are quicker. Returns None for any fault."""
    if a.ndim > 2 or not form.has_kernels or (gpu := tiles.gpu_for(a)) is None:
        return None
    columns = layout.fold(b, a.dtype, a.device, op)
    columns = columns[0] if columns.ndim > 2 else columns
    x, is_finite = form.by_tiles(gpu, a, columns, op != "N", checks.all_entries)
    unfolded = layout.unfold(x, b, op)
    if not is_finite:
        return None
    if checks.condition:
        _judged(layout, form, checks, op, a[None], layout.stacked(columns), layout.stacked(x))
    return unfolded


def plain_solution(a: Any, b: Any, form: Triangle, checks_all: bool, op: str) -> np.ndarray | None:
    """Solves one real NumPy system that no GPU would take, as making tensors could take longer.

    It returns None for any other system, and wherever ``substitute`` may have something to say.
    """
    is_plain = type(a) is type(b) is np.ndarray and a.dtype == b.dtype == np.float64
    if not (is_plain and b.ndim in (1, 2) and a.shape == (len(b),) * 2):
        return None
    if not b.size or (b.size >= len(b) * _FEWEST_COLUMNS_FOR_GPU and gpu_count()):
        return None
    x, diagonal = form.by_scipy(a, b, op != "N"), a.diagonal().copy()
    is_sound = np.isfinite(x).all() and np.isfinite(a if checks_all else diagonal).all()
    return x if is_sound and diagonal.all() else None


def _device_for(a: Tensor, b: Tensor, form: Triangle) -> torch.device:
    """Chooses a GPU if either array is there, or if b has columns enough for the transfers."""
    n = a.shape[-1]
    if a.is_cuda or b.is_cuda:
        return a.device if a.is_cuda else b.device
    if b.numel() < n * _FEWEST_COLUMNS_FOR_GPU or a.ndim > 2 or isinstance(form, Diagonal):
        return CPU
    problem = Problem(n, b.numel() // n, a.is_complex())
    device = device_for(a, problem)
    there, here = (describe(each).rates.fp64 for each in (device, CPU))
    saved = n * b.numel() * (1 + a.is_complex()) ** 2 * (1 / here - 1 / there)
    # x comes back through pageable memory, which the model of transfers leaves out.
    return device if saved > 3 * costs.transfer_seconds(problem) else CPU


def _folded(layout: Layout, a: Tensor, b: Tensor, op: str) -> tuple[Tensor, Tensor]:
    columns = layout.stacked(layout.fold(b, a.dtype, a.device, op))
    return a.reshape(-1, *a.shape[-2:]), columns


def _judge_unfolded(
    form: Triangle, checks: Checks, op: str, a: Tensor, b: Tensor, x: Tensor
) -> None:
    b = b.expand(x.shape).to(x.device, x.dtype)
    layout = layout_of(a.shape, b.shape)
    _judged(layout, form, checks, op, *_folded(layout, a, b, op), _folded(layout, a, x, op)[1])


def _judged(
    layout: Layout, form: Triangle, checks: Checks, op: str, a: Tensor, b: Tensor, x: Tensor
) -> np.ndarray:
    """Raises or warns for what has failed. Returns marks for what gets NaN."""
    failures, diagonal = Failures(layout, checks.gives_nan), a.diagonal(0, 1, 2)
    is_finite = sum_is_finite(x) and sum_is_finite(a if checks.all_entries else diagonal)
    if not is_finite:
        if checks.all_entries:
            refuse_nan(a)
        failures.note_nan(form.read(a), b)
    if not form.is_unit:
        failures.note_zero_pivots(a)
    if not is_finite:
        failures.note(Code.OVERFLOWS, failures.by_copy((~x.isfinite()).any(1)))
    if checks.condition and not isinstance(form, Diagonal):
        condition = _condition(form, a, x, op != "N")
        found = condition.numpy(force=True)
        figures = Figures(found, forward_error=UNIT_ROUNDOFF * found)
        codes = torch.from_numpy(judge(figures, limits_for(a.shape[1], None, checks.is_float32)))
        failures.note(Code.NEARLY_SINGULAR, codes == Code.NEARLY_SINGULAR, 1 / condition)
        failures.note(Code.UNDETERMINED, codes == Code.UNDETERMINED, UNIT_ROUNDOFF * condition)
    if checks.condition:
        underflows = (x.abs().amax(1) < LIMITS.smallest_x) & (b != 0).any(1)
        failures.note(Code.UNDERFLOWS, failures.by_copy(underflows))
    return failures.conclude()


def _condition(form: Triangle, a: Tensor, x: Tensor, transposed: bool) -> Tensor:
    """Estimates Skeel's ‖ |A⁻¹||A||x| ‖∞ / ‖x‖∞ for each member, over all of its columns."""
    sizes, entries = x.abs(), form.read(a).abs()
    sizes = (sizes / sizes.amax(1, keepdim=True)).nan_to_num_(0).amax(2, keepdim=True)
    weights = ((entries.mT if transposed else entries) @ sizes)[..., 0]

    def solve(vectors: Tensor, transposed: bool) -> Tensor:
        return form.solve(a, vectors[..., None], transposed)[..., 0]

    start = solve(estimates.probe(a.shape[1], a.dtype, a.device) * weights, transposed)
    norms = estimates.log_inverse_norms(solve, transposed, start, weights)
    return norms.exp2_().nan_to_num_(torch.inf, torch.inf)
