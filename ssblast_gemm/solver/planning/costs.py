"""A cost model of the solver, over plain data.

The constants are fitted on an H100 and an H200. Other GPUs are scaled from their published rates.
The model only has to rank the choices; accuracy never depends on it.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from ssblast_gemm.detect import DeviceInfo
from ssblast_gemm.solver.planning.precisions import FP32, FP64, Precision


class Problem(NamedTuple):
    """The shape of a solve."""

    n: int
    columns: int = 1
    is_complex: bool = False
    is_positive: bool = False


class Rates(NamedTuple):
    """Sustained operations, and bytes, a second."""

    fp64: float
    fp32: float
    fp16: float
    bandwidth: float


# For one SM, or one CPU thread. A GPU takes the last entry that is not newer than itself.
_UNIT_RATES = {
    (0, 0): Rates(30e9, 60e9, 0, 8e9),
    (3, 0): Rates(12e9, 250e9, 0, 12e9),
    (6, 0): Rates(60e9, 120e9, 0, 10e9),
    (6, 1): Rates(12e9, 300e9, 0, 13e9),
    (7, 0): Rates(70e9, 140e9, 0, 10e9),
    (7, 5): Rates(6e9, 150e9, 600e9, 8e9),
    (8, 0): Rates(130e9, 130e9, 1900e9, 15e9),
    (8, 6): Rates(6e9, 250e9, 700e9, 10e9),
    (8, 9): Rates(9e9, 350e9, 1100e9, 7e9),
    (9, 0): Rates(320e9, 310e9, 4900e9, 23e9),
    (10, 0): Rates(200e9, 380e9, 9000e9, 45e9),
    (10, 3): Rates(7e9, 380e9, 9000e9, 45e9),
    (11, 0): Rates(9e9, 350e9, 1100e9, 9e9),
}

_HOST_LINK = 25e9
#: What launches and read-backs add to any solve on a GPU.
_GPU_CALL_SECONDS = 1.5e-3


@functools.cache
def rates(device: DeviceInfo) -> Rates:
    unit = _UNIT_RATES[max(known for known in _UNIT_RATES if known <= device.capability)]
    return Rates(*(rate * device.sm_count for rate in unit))


def has_block_scaling(device: DeviceInfo) -> bool:
    """Tells whether the library has block-scaled kernels for this GPU."""
    return device.capability[0] == 10


def update_rate(device: DeviceInfo, precision: Precision) -> float:
    """Returns the operations a second of a precision's updates. Widened ones run as fp16 does."""
    assert precision.storage is not None
    speedups = {"e4m3": 1.6} if "e4m3" in device.native_formats else {}
    if has_block_scaling(device):
        speedups |= {"mxfp8": 1.9, "nvfp4": 3.5}
    return (
        rates(device).fp16 * speedups.get(precision.storage.dtype, 1) / precision.storage.products
    )


def panel_column_seconds(device: DeviceInfo, rows: float) -> float:
    """Returns the pivoting panel's time for one column."""
    return (0.8e-6 if device.capability[0] in (9, 10) else 2.5e-6) + rows * 60e-12


@functools.lru_cache(maxsize=256)
def factor_seconds(
    device: DeviceInfo, problem: Problem, precision: Precision, pivots: bool
) -> float:
    n, reals = problem.n, 1 + problem.is_complex
    operations = (1 if problem.is_positive else 2) / 3 * n**3 * reals**2
    if precision.storage is None:
        latency = min(2.5e-6 + n * 1.2e-10, 5e-6) * (1 if pivots else 0.3) if device.is_gpu else 0
        return operations / getattr(rates(device), precision.name) + n * latency
    latency = 0.45e-6 * reals + (panel_column_seconds(device, n / 2) if pivots else 0)
    return operations / update_rate(device, precision) + n * latency


@functools.lru_cache(maxsize=256)
def step_seconds(device: DeviceInfo, problem: Problem) -> float:
    """Returns the time of a step: a product with A and two triangular solves, with the probe."""
    rate, reals = rates(device), 1 + problem.is_complex
    elements, columns = problem.n**2 * reals, problem.columns + 1
    arithmetic = 2 * elements * reals * columns * (1 / rate.fp64 + 2 / rate.fp32)
    return max(12 * elements / rate.bandwidth, arithmetic) + (0.15e-3 if device.is_gpu else 0.25e-3)


def expected_steps(n: int, precision: Precision, coupling: float) -> float:
    """Predicts the steps of refinement from ``Profile.coupling``."""
    gain = precision.roundoff * coupling * max(coupling, 1) / 6
    if precision.is_general:
        gain = min(gain, 1.5e-7 * n, 5e-3)  # with pivoting, the diagonal no longer says anything
    if gain > 0.2:
        return math.inf
    return round(-16 / math.log10(max(gain, 2e-5)))


def first_run(device: DeviceInfo, problem: Problem, precision: Precision, coupling: float) -> int:
    """Returns the steps to queue before a read-back: several, if one too many costs little."""
    if not device.is_gpu or step_seconds(device, problem) > 0.6e-3:
        return 1
    return int(min(expected_steps(problem.n, precision, coupling), 5))


def solve_seconds(
    device: DeviceInfo, problem: Problem, precision: Precision, coupling: float, pivots: bool
) -> float:
    """Returns the time to factor and refine."""
    steps = 2 if precision is FP64 else 2 + expected_steps(problem.n, precision, coupling)
    pivots = not problem.is_positive and (pivots or precision.storage is None)
    step = step_seconds(device, problem)
    if precision is FP32 and device.is_gpu:
        # Its triangles are widened a block of rows at a time, for the library's float64 solves.
        step += 20 * problem.n**2 / rates(device).bandwidth + problem.n * 0.4e-6
    return factor_seconds(device, problem, precision, pivots) + steps * step


def transfer_seconds(problem: Problem) -> float:
    elements = problem.n * (problem.n + 2 * problem.columns) * (1 + problem.is_complex)
    return 8 * elements / _HOST_LINK + _GPU_CALL_SECONDS
