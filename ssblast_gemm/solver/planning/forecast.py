"""Forecasts from a factorization's pivots which precisions refinement can converge from.

The measure is the *hardness*: times a precision's roundoff, it is the factor by which a step of
refinement reduces the error. Rounding errors grow with the 2-norm of the pivots so far and with √n,
and compete with the present pivot. A wrong forecast costs time, and never accuracy.
"""

import math
from typing import NamedTuple

import numpy as np

from ssblast_gemm.solver.planning.precisions import Precision

#: Pivots are averaged in runs of this many. GMRES makes up for a few small ones.
_RUN = 64
#: Fitted to the steps that refinement takes on the benchmark's matrices and others.
_HARDNESS_SCALE = 0.1
#: A trend is read from three equal stretches of the pivots, once this share of them is known.
_TREND_SHARE = 0.24
#: Up to this order, a factorization without a search is over before a trend would save much.
_LARGEST_QUICK = 8192
#: Pivots that are this many times the roundoff of those before them are not yet noise.
_CLEAN = 4
#: Refinement is not expected to converge if a step leaves this much of the error.
_FAILING_GAIN = 0.25


class Evidence(NamedTuple):
    """What a failed attempt has shown."""

    hardness: float
    #: False if the hardness is only a lower bound.
    is_measured: bool


def hardness(pivots: np.ndarray, n: int, precision: Precision) -> float:
    """Estimates the whole matrix's hardness from first pivots that ``precision`` computed."""
    runs = pivots[: min(len(pivots), n) // _RUN * _RUN].reshape(-1, _RUN)
    if not len(runs):
        return 0.0
    logs = np.log10(runs).mean(1, float)
    noises = np.log10(np.square(runs, dtype=float).sum(1).cumsum().clip(min=1e-300)) / 2
    drops = noises - logs
    is_clean = np.logical_and.accumulate(drops <= -math.log10(_CLEAN * precision.roundoff))
    decades = float(max(drops.max(), noises[-1] - _extrapolated(logs[is_clean], n / _RUN)))
    return _HARDNESS_SCALE * math.sqrt(n) * 10.0 ** min(decades, 100)


def evidence_of(pivots: np.ndarray | None, n: int, failed: Precision, is_doomed: bool) -> Evidence:
    """Sums up what an attempt's failure, and its pivots, say of the hardness."""
    least = _FAILING_GAIN / failed.roundoff
    if pivots is None or not failed.is_general:  # such a precision's errors swamp the pivots
        return Evidence(least, is_measured=False)
    # Later pivots may have sunk into the rounding errors, so the early trend counts too.
    early = whole = hardness(pivots, n, failed)
    if len(pivots) > n // 4:
        early = hardness(pivots[: n // 4], n, failed)
    # After an early end in float32 a guess is cheap, as a second one would end as early.
    is_measured = early > 10 * least or (is_doomed and not failed.is_wide)
    return Evidence(max(least, early, whole), is_measured)


def _extrapolated(logs: np.ndarray, count: float) -> float:
    """Returns the last pivot's logarithm if they fall geometrically, and else infinity.

    Pivots that follow a power law, as those of integral operators do, fall ever more slowly.
    """
    if len(logs) < max(_TREND_SHARE * count, 3):
        return math.inf
    length = len(logs) // 3
    first, second, third = logs[-3 * length :].reshape(3, -1).mean(1)
    if not third - second < min(second - first, 0):
        return math.inf
    return float(third + (third - second) * (count - len(logs) + length / 2) / length)


class Watch(NamedTuple):
    """Looks at an attempt's first pivots, to give it up if they forecast that it will fail."""

    n: int
    precision: Precision

    def looks_after(self, block: range, pivots: bool) -> bool:
        """Tells whether to look after a block: the first one, and the first to show a trend."""
        shows_trend = block.start < _TREND_SHARE * self.n <= block.stop
        return block.start == 0 or (shows_trend and (pivots or self.n > _LARGEST_QUICK))

    def is_doomed(self, pivots: np.ndarray, is_hermitian: bool, broke_down: bool = False) -> bool:
        # Cholesky fails once rounding reaches the smallest eigenvalue, and a breakdown soon after
        # such pivots is rounding's doing.
        limit = _FAILING_GAIN / (3 if is_hermitian else 1) / (30 if broke_down else 1)
        return hardness(pivots, self.n, self.precision) * self.precision.roundoff > limit
