"""Chooses the precisions to try, in order. Pure functions of plain data."""

from __future__ import annotations

import enum
import functools
from typing import NamedTuple

from ssblast_gemm.detect import DeviceInfo
from ssblast_gemm.solver.planning import costs
from ssblast_gemm.solver.planning.costs import Problem

#: The precisions of the library's own blocked factorization.
BLOCKED = ("nvfp4", "mxfp8", "fp8", "fp16", "fp16x2")
_SMALLEST_WITH_STANDBY = 8192


class Method(enum.Enum):
    PIVOTED = "LU"
    UNPIVOTED = "LU without pivoting"
    CHOLESKY = "Cholesky"
    SHIFTED = "shifted Cholesky"
    QR = "QR"

    @property
    def is_cholesky(self) -> bool:
        return self in (Method.CHOLESKY, Method.SHIFTED)


class Profile(NamedTuple):
    """What one pass sees in the equilibrated matrix."""

    #: The largest ratio of a row's off-diagonal 2-norm to its diagonal entry.
    coupling: float
    #: Whether every row's largest entry is on the diagonal.
    diagonal_leads: bool
    largest: float = 1.0
    largest_off_diagonal: float = 1.0
    #: Whether a few entries make up most rows.
    is_sparse: bool = False


class Patience(NamedTuple):
    """Refinement may take ``steps``, and is judged by its rate after ``grace``."""

    steps: int
    grace: int


class Rung(NamedTuple):
    precision: str
    #: Each is tried if the one before it breaks down while factoring.
    methods: tuple[Method, ...]
    patience: Patience = Patience(200, 50)


class Plan(NamedTuple):
    rungs: tuple[Rung, ...]
    reason: str
    #: The precisions whose kernels to get ready too, as a similar matrix of another size may
    #: take one of them. Empty where that would delay a quick solve for little.
    standby: tuple[str, ...] = ()


_BEST_CASE = Profile(coupling=0.0, diagonal_leads=True)
_GENERAL_CASE = Profile(coupling=1e6, diagonal_leads=False)


def _seconds(device: DeviceInfo, problem: Problem, profile: Profile, precision: str) -> float:
    pivots = not profile.diagonal_leads
    return costs.solve_seconds(device, problem, precision, profile.coupling, pivots)


def _candidates(device: DeviceInfo) -> tuple[str, ...]:
    """Most accurate first."""
    if device.kernel_problem:
        return ("fp32",)
    narrow = ("mxfp8", "nvfp4") if costs.has_block_scaling(device) else ("fp8",)
    return ("fp16x2", "fp16", *narrow)


def _paying(device: DeviceInfo, problem: Problem, profile: Profile) -> dict[str, float]:
    """The low precisions that are expected to beat float64, with their seconds."""
    limit = _seconds(device, problem, profile, "fp64")
    if device.is_gpu and device.kernel_problem:
        limit *= 1.3  # where the two tie, float32 still halves the memory
    seconds = {name: _seconds(device, problem, profile, name) for name in _candidates(device)}
    return {name: time for name, time in seconds.items() if time < limit}


@functools.lru_cache(maxsize=256)
def may_narrow(device: DeviceInfo, problem: Problem, precision: str) -> bool:
    """Whether any matrix of this shape would be factored in a low precision."""
    if precision != "auto":
        return precision != "fp64"
    return bool(_paying(device, problem, _BEST_CASE))


def gpu_is_faster(gpu: DeviceInfo, cpu: DeviceInfo, problem: Problem, precision: str) -> bool:
    """For a matrix on the host, with its transfer."""
    if precision in BLOCKED:
        return not gpu.kernel_problem

    def best(device: DeviceInfo) -> float:
        names = ("fp64", *_candidates(device)) if precision == "auto" else (precision,)
        return min(_seconds(device, problem, _GENERAL_CASE, name) for name in names)

    return best(gpu) + costs.transfer_seconds(problem) < best(cpu)


def _methods(problem: Problem, profile: Profile, precision: str) -> tuple[Method, ...]:
    if problem.is_positive:
        return (Method.CHOLESKY,) if precision == "fp64" else (Method.CHOLESKY, Method.SHIFTED)
    if precision in BLOCKED and profile.diagonal_leads:
        return (Method.UNPIVOTED, Method.PIVOTED)
    return (Method.PIVOTED,)


def make_plan(device: DeviceInfo, problem: Problem, profile: Profile, precision: str) -> Plan:
    paying = _paying(device, problem, profile)
    first = precision
    if precision == "auto":
        # The signal can mislead, so a near tie goes to the more accurate precision.
        near_best = (name for name in paying if paying[name] <= 1.03 * min(paying.values()))
        first = next(near_best, "fp64")

    def rung(name: str) -> Rung:
        methods = _methods(problem, profile, name)
        if name in (precision, "fp64"):
            return Rung(name, methods)
        # Go on for as long as starting again in float64 would take.
        steps = _seconds(device, problem, profile, "fp64") / costs.step_seconds(device, problem)
        return Rung(name, methods, Patience(round(min(max(steps, 20), 200)), grace=4))

    # After a miss the signal has misled, so only a precision for general matrices is worth a try.
    names = [first]
    if first not in ("fp16x2", "fp32", "fp64"):
        names += _paying(device, problem, _GENERAL_CASE)
    rungs = (*map(rung, dict.fromkeys([*names, "fp64"])), Rung("fp64", (Method.QR,)))
    is_large = precision == "auto" and problem.n >= _SMALLEST_WITH_STANDBY
    standby = tuple(name for name in paying if name != first) if is_large else ()
    return Plan(rungs, _reason(device, problem, profile, precision, first), standby)


def _reason(device: DeviceInfo, problem: Problem, profile: Profile, asked: str, first: str) -> str:
    if asked != "auto":
        reason = f"{asked} was asked for"
        if asked in BLOCKED and device.kernel_problem:
            reason += f"; its rounding is emulated on the CPU, as {device.kernel_problem}"
        return reason
    library = "cuSOLVER" if device.is_gpu else "LAPACK"
    if first == "fp64":
        reason = (
            f"at n = {problem.n} with {problem.columns} right-hand side(s), refinement would cost "
            f"more than a low precision saves, so {library} factors in float64"
        )
    elif first == "fp32":
        reason = f"{library} factors in float32"
    else:
        verdict = "carries" if first != "fp16x2" else "does not carry"
        reason = (
            f"the diagonal {verdict} the matrix (off-diagonal norm up to {profile.coupling:.2g} "
            f"times its entry), so {first} is expected to be fastest on {device.name}"
        )
    return f"{reason}; {device.kernel_problem}" if device.kernel_problem else reason
