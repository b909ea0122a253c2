"""The probe, and what random vectors show of the inverse's norm and of the factors' errors."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch

from ssblast_gemm.solver.factor.factors import Factors
from ssblast_gemm.solver.refine.system import System
from ssblast_gemm.solver.status import LIMITS, UNIT_ROUNDOFF, Figures, Limits

#: The entries whose forward errors are estimated at one time.
_SLAB = 2**22
#: The most rows of the inverse that are computed, where an estimate could miss an error.
_CHECKED_ROWS = 512
#: Hutchinson's method takes this many vectors.
_SAMPLES = 32
#: The steps of the power method that looks for a residual which factors do not shrink.
_CONTRACTION_STEPS = 3


@functools.lru_cache(maxsize=16)
def probe(n: int, dtype: torch.dtype, device: torch.device, number: int = 0) -> torch.Tensor:
    """Returns a fixed N(0, 1) right-hand side, whose residual shows whether A is regular."""
    return _lasting_probe(1 << n.bit_length(), dtype, device, number)[:, :n]


@functools.cache  # neighbouring orders share one, and a caller's CUDA graph may hold its address
def _lasting_probe(n: int, dtype: torch.dtype, device: torch.device, number: int) -> torch.Tensor:
    # From NumPy, as torch refuses to draw inside a vectorized Jacobian.
    parts = np.random.default_rng(0x55B1A57 + number).standard_normal((1, n * dtype.itemsize // 8))
    values = parts.view(np.complex128) / math.sqrt(2) if dtype.is_complex else parts
    with torch.inference_mode(False):
        return torch.from_numpy(values).to(device)


@functools.lru_cache(maxsize=64)
def largest_of_probe(n: int, dtype: torch.dtype) -> float:
    return float(probe(n, dtype, torch.device("cpu")).abs().amax())


def log_inverse_norms(
    solve: Callable[[torch.Tensor, bool], torch.Tensor],
    transposed: bool,
    start: torch.Tensor,
    weights: torch.Tensor | float = 1.0,
    exponents: torch.Tensor | float = 0.0,
) -> torch.Tensor:
    """Estimates log₂ ‖diag(2^exponents) A⁻¹ diag(weights)‖∞ from below, by Hager's method.

    Each vector along the last axis is an estimate of its own. ``start`` is A⁻¹ diag(weights) times
    a random vector. Logarithms keep the figures in range. An overflow gives Inf or NaN.
    """
    x, norms = start, []
    for is_last in (False, True):
        largest = (x.abs().log2_() + exponents).argmax(-1, keepdim=True)
        unit = torch.zeros_like(x).scatter_(-1, largest, 1)
        row = solve(unit, not transposed)
        norms.append((row.abs() * weights).sum(-1).log2_() + (unit.real * exponents).sum(-1))
        if not is_last:
            x = solve(row.sgn().conj().resolve_conj() * weights, transposed)
    return torch.stack(norms).amax(0)


class ConditionEstimate:
    """Lower bounds on the condition, which start from the probe and go only as far as needed."""

    def __init__(
        self, system: System, factors: Factors, solution: torch.Tensor, size: float
    ) -> None:
        """``solution`` is the probe's, and ``size`` its largest entry."""
        self._system, self._factors, self._start = system, factors, solution
        #: At no cost, and usually about √n times too small.
        self.rough_inverse_norm = size / largest_of_probe(system.n, solution.dtype)
        self.rough = self._condition(self.rough_inverse_norm)

    def _condition(self, inverse_norm: float) -> float:
        # A solve that overflowed may leave NaN, which fails the comparison.
        condition = inverse_norm * self._system.norm
        return max(condition, 1.0) if condition > 0 else math.inf

    @functools.cached_property
    def _of_factors(self) -> float:
        solve = self._factors.solve
        return float(log_inverse_norms(solve, self._system.transposed, self._start).exp2())

    @property
    def full(self) -> float:
        return max(self.rough, self._condition(self._of_factors))

    @property
    def shortfall(self) -> float:
        """How much larger than the factors' inverse A's has been seen to be; at least 1."""
        return (
            max(1.0, self.rough_inverse_norm / self._of_factors) if self._of_factors else math.inf
        )

    @functools.cached_property
    def _probe_correction(self) -> float:
        system, y = self._system, self._start
        residual = system.residual(y, probe(system.n, y.dtype, y.device))[0]
        return float(self._factors.solve(residual, system.transposed).abs().amax() / y.abs().amax())

    def figures(self, limits: Limits, is_regular: bool) -> Figures:
        """Returns what the judge needs of A. ``is_regular`` is what the probe's residual showed."""
        growth = self._factors.growth
        if self.rough <= (limits.regular_condition if is_regular else limits.rough_condition):
            return Figures(self.rough, 0.0, growth)
        is_borderline = limits.rounded_condition <= self.full < limits.condition
        return Figures(self.full, self._probe_correction if is_borderline else 0.0, growth)


def forward_errors(
    system: System,
    factors: Factors,
    y: torch.Tensor,
    b: torch.Tensor,
    log_units: torch.Tensor,
    checks_rows: bool,
) -> torch.Tensor:
    """Estimates ‖x − exact‖∞ / ‖x‖∞ for each solution y of the scaled system, at five solves each.

    As LAPACK's ``ferr``, it is ‖ |A⁻¹| g ‖∞ / ‖x‖∞, where g is the residual plus its own rounding.
    ``log_units`` is log₂ of what turns a column-scaled error in y into a fraction of ‖x‖∞. With
    ``checks_rows``, the errors of the unknowns with the largest scales are bounded one by one.
    """
    found, exponents = [], system.exponents.columns.double()
    if checks_rows:
        chosen = exponents.topk(min(system.n, _CHECKED_ROWS)).indices
        bounds = _bounds_on_rows(system, factors, chosen)
    slabs = (each.split(max(1, _SLAB // system.n)) for each in (y, b))
    for some_y, some_b in zip(*slabs, strict=True):
        residual, magnitudes = system.residual(some_y, some_b)
        doubts = residual.abs() + UNIT_ROUNDOFF * (magnitudes + some_b.abs())
        doubts += LIMITS.underflow * some_y.abs().amax(1, keepdim=True).clamp_(min=1)
        # Near 1, so that they fit float32 factors.
        largest = doubts.amax(1, keepdim=True)
        doubts /= largest
        start = factors.solve(probe(system.n, y.dtype, y.device) * doubts, system.transposed)
        norms = log_inverse_norms(factors.solve, system.transposed, start, doubts, exponents)
        if checks_rows:
            norms = norms.maximum(((doubts @ bounds.T).log2_() + exponents[chosen]).amax(1))
        found.append(norms + largest[:, 0].log2())
    return (torch.cat(found) + log_units).exp2_().nan_to_num_(torch.inf, torch.inf)


def _bounds_on_rows(system: System, factors: Factors, chosen: torch.Tensor) -> torch.Tensor:
    """Bounds some rows of |Â⁻¹| entry by entry, however small the entries are.

    Computed rows R can lose those to rounding. With S = |I − RÂ|, the true ones are at most
    (I + S + S² + …) |R|. That is a proof if all rows are chosen, and else leaves out the others.
    """
    identity = chosen.new_zeros((len(chosen), system.n), dtype=system.dtype).scatter_(
        1, chosen[:, None], 1
    )
    rows = factors.solve(identity, not system.transposed)
    products, magnitudes = system.times_rows(rows)
    defect = ((identity - products).abs() + UNIT_ROUNDOFF * magnitudes)[:, chosen]
    bounds = rows.abs()
    for _ in range(6):  # 64 terms, which is as far as float64's range goes
        bounds, defect = bounds + defect @ bounds, defect @ defect
    return bounds


def contraction(system: System, factors: Factors) -> float:
    """Estimates the largest fraction of a residual that one step of plain refinement leaves.

    That is ‖I − ÂM⁻¹‖₂. One random residual would miss a change of low rank, so the power method
    follows it up, with the adjoint in turn.
    """
    residual, sizes = probe(system.n, system.dtype, system.exponents.rows.device), []
    for step in range(_CONTRACTION_STEPS):
        unit = residual.conj_physical() / torch.linalg.vector_norm(residual).clamp_(min=2.0**-500)
        if step % 2:
            residual = unit - factors.solve(system.times_rows(unit)[0], not system.transposed)
        else:
            residual = unit - system.multiply(factors.solve(unit, system.transposed))
        sizes.append(torch.linalg.vector_norm(residual))
    return float(torch.stack(sizes).amax())


@functools.lru_cache(maxsize=4)
def _signs(n: int, device: torch.device) -> torch.Tensor:
    bits = np.random.default_rng(0).integers(2, size=(_SAMPLES, n), dtype=np.int8)
    with torch.inference_mode(False):
        return torch.from_numpy(2 * bits - 1).to(device)


def determinant_ratio(system: System, factors: Factors) -> tuple[torch.Tensor, float]:
    """Estimates det A / det M, where M is the factors' product, and the error of its logarithm.

    With E = A M⁻¹ − I, the logarithm is tr E − tr E²/2 + …. Hutchinson's method estimates tr E
    from vectors of random signs. The rest is at most ‖E‖²_F, while that is small.
    """
    signs = _signs(system.n, system.exponents.rows.device).to(system.dtype)
    defects = system.multiply(factors.solve(signs, False)).sub_(signs)
    sums = torch.stack([torch.linalg.vecdot(each, defects) for each in (signs, defects)])
    traces, squares = sums.numpy(force=True)
    ratio, defect = sums[0].mean(0, keepdim=True).exp(), math.sqrt(squares.real.mean())
    if not defect <= LIMITS.determinant_defect:
        return ratio, math.inf
    standard_error = float(np.std(traces, ddof=1)) / math.sqrt(_SAMPLES)
    return ratio, LIMITS.standard_errors * standard_error + defect**2
