"""Chooses the precisions to try, in order. Pure functions of plain data."""

from __future__ import annotations

import enum
import functools
from typing import NamedTuple

from ssblast_gemm.detect import DeviceInfo
from ssblast_gemm.solver.planning import costs
from ssblast_gemm.solver.planning.costs import Problem
from ssblast_gemm.solver.planning.precisions import FP32, FP64, PRECISIONS, Precision
from ssblast_gemm.solver.report import Attempt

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
    """What the survey sees in the equilibrated matrix."""

    #: The largest ratio of a row's off-diagonal 2-norm to its diagonal entry.
    coupling: float
    #: Whether every row's largest entry is on the diagonal.
    diagonal_leads: bool
    largest: float = 1.0
    largest_off_diagonal: float = 1.0
    #: Whether a few entries make up most rows.
    is_sparse: bool = False
    #: For Cholesky: whether A differs from its Hermitian part by more than float64's rounding.
    is_asymmetric: bool = False


class Patience(NamedTuple):
    """Refinement may take ``steps``, and is judged by its rate after ``grace``."""

    steps: int = 200
    grace: int = 50


class Rung(NamedTuple):
    """One precision of the plan, and how to factor in it."""

    precision: Precision
    #: Each is tried if the one before it breaks down while factoring.
    methods: tuple[Method, ...]
    #: None for float64 factors of A itself, which need neither GMRES nor the probe's residual.
    patience: Patience | None = None

    def attempt(self, outcome: str) -> Attempt:
        """Returns the report's line for the first method."""
        return Attempt(self.precision.name, self.methods[0].value, outcome)


class Plan(NamedTuple):
    rungs: tuple[Rung, ...]
    reason: str
    #: The precisions whose kernels to get ready too, as a similar matrix of another size may
    #: take one of them. Empty where that would delay a quick solve for little.
    standby: tuple[Precision, ...] = ()


_BEST_CASE = Profile(coupling=0.0, diagonal_leads=True)
_GENERAL_CASE = Profile(coupling=1e6, diagonal_leads=False)


def _seconds(device: DeviceInfo, problem: Problem, profile: Profile, precision: Precision) -> float:
    pivots = not profile.diagonal_leads
    return costs.solve_seconds(device, problem, precision, profile.coupling, pivots)


def runs_kernels(device: DeviceInfo) -> bool:
    """Tells whether the blocked factorization is worth planning for on this device."""
    return device.has_tensor_cores and not device.kernel_problem


def _candidates(device: DeviceInfo, problem: Problem, microscales: bool = True) -> list[Precision]:
    """Lists the low precisions that ``auto`` weighs, most accurate first."""
    if not runs_kernels(device):
        return [FP32]
    is_native = microscales and costs.has_block_scaling(device) and not problem.is_complex
    names = ("fp32", "fp16x2", "fp16", *(("mxfp8", "nvfp4") if is_native else ("fp8",)))
    return [PRECISIONS[name] for name in names]


def _paying(
    device: DeviceInfo, problem: Problem, profile: Profile, microscales: bool = True
) -> dict[Precision, float]:
    """Returns the low precisions that are expected to beat float64, with their seconds."""
    limit = _seconds(device, problem, profile, FP64)
    if device.is_gpu and not runs_kernels(device):
        limit *= 1.3  # where the two tie, float32 still halves the memory
    candidates = _candidates(device, problem, microscales)
    seconds = {each: _seconds(device, problem, profile, each) for each in candidates}
    return {each: time for each, time in seconds.items() if time < limit}


def _fastest(paying: dict[Precision, float]) -> Precision:
    """The signal can mislead, so a near tie goes to the more accurate precision."""
    return next((each for each in paying if paying[each] <= 1.03 * min(paying.values())), FP64)


@functools.lru_cache(maxsize=256)
def best_case(device: DeviceInfo, problem: Problem, asked: Precision | None) -> Precision:
    """Returns the first precision for the easiest matrix of this shape, before A has been seen."""
    return asked or _fastest(_paying(device, problem, _BEST_CASE))


def gpu_is_faster(
    gpu: DeviceInfo, cpu: DeviceInfo, problem: Problem, asked: Precision | None
) -> bool:
    """Tells whether a matrix on the host is solved sooner on the GPU, with its transfer."""
    if asked and asked.storage:
        return not gpu.kernel_problem

    def best(device: DeviceInfo) -> float:
        choices = [asked] if asked else [FP64, *_candidates(device, problem)]
        return min(_seconds(device, problem, _GENERAL_CASE, each) for each in choices)

    return best(gpu) + costs.transfer_seconds(problem) < best(cpu)


def _methods(problem: Problem, profile: Profile, precision: Precision) -> tuple[Method, ...]:
    if problem.is_positive:
        return Method.CHOLESKY, Method.SHIFTED
    if precision.storage and profile.diagonal_leads:
        return Method.UNPIVOTED, Method.PIVOTED
    return (Method.PIVOTED,)


def float64_rungs(problem: Problem, profile: Profile) -> list[Rung]:
    """Returns the rungs that end every plan."""
    rungs = [Rung(FP64, (Method.PIVOTED,)), Rung(FP64, (Method.QR,))]
    if problem.is_positive:
        patience = Patience(steps=30, grace=4) if profile.is_asymmetric else None
        rungs.insert(0, Rung(FP64, (Method.CHOLESKY,), patience))
    return rungs


def make_plan(
    device: DeviceInfo,
    problem: Problem,
    profile: Profile,
    asked: Precision | None,
    microscales: bool = True,
) -> Plan:
    """Plans a solve. ``microscales`` is False once the kernels that apply them have failed."""
    paying = _paying(device, problem, profile, microscales)
    first = asked or _fastest(paying)

    def rung(precision: Precision) -> Rung:
        methods = _methods(problem, profile, precision)
        if precision is asked:
            return Rung(precision, methods, Patience())
        # Go on for as long as starting again in float64 would take.
        steps = _seconds(device, problem, profile, FP64) / costs.step_seconds(device, problem)
        return Rung(precision, methods, Patience(round(min(max(steps, 20), 200)), grace=4))

    # After a miss the signal has misled, so only a precision for general matrices is worth a try.
    low = [first]
    if not first.is_general:
        low.append(_fastest(_paying(device, problem, _GENERAL_CASE)))
    rungs = (*(rung(each) for each in low if each is not FP64), *float64_rungs(problem, profile))
    is_large = not asked and problem.n >= _SMALLEST_WITH_STANDBY
    standby = tuple(each for each in paying if each is not first and each.storage and is_large)
    return Plan(rungs, _reason(device, problem, profile, asked, first), standby)


def _reason(
    device: DeviceInfo,
    problem: Problem,
    profile: Profile,
    asked: Precision | None,
    first: Precision,
) -> str:
    if asked:
        reason = f"{asked.name} was asked for"
        if asked.storage and device.kernel_problem:
            reason += f"; its rounding is emulated on the CPU, as {device.kernel_problem}"
        return reason
    library = "cuSOLVER" if device.is_gpu else "LAPACK"
    if first is FP64:
        reason = (
            f"at n = {problem.n} with {problem.columns} right-hand side(s), refinement would cost "
            f"more than a low precision saves, so {library} factors in float64"
        )
    elif first is FP32:
        reason = f"{library} factors in float32"
    else:
        verdict = "does not carry" if first.is_general else "carries"
        reason = (
            f"the diagonal {verdict} the matrix (off-diagonal norm up to {profile.coupling:.2g} "
            f"times its entry), so {first.name} is expected to be fastest on {device.name}"
        )
    if device.kernel_problem:
        return f"{reason}; {device.kernel_problem}"
    return reason if device.has_tensor_cores else f"{reason}; {device.name} has no tensor cores"
