"""What a solve tells its caller. Every error, warning and report gets its words here."""

import dataclasses
import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from numpy.linalg import LinAlgError
from scipy.linalg import LinAlgWarning

from ssblast_gemm.runtime.stopwatch import Stopwatch
from ssblast_gemm.runtime.warning import warn
from ssblast_gemm.solver.broadcast import Index, Layout
from ssblast_gemm.solver.planning.ladder import Ladder
from ssblast_gemm.solver.planning.methods import Method
from ssblast_gemm.solver.planning.plan import Rung
from ssblast_gemm.solver.planning.precisions import FP32, FP64, Precision
from ssblast_gemm.solver.status import Cause, Code, Figures, Status, Verdict

_USE_GEN = '; use assume_a="gen"'
_NO_QR = ", and QR, which would not be hurt by that, does not run across ranks"
#: Each verdict's message, with places for its figures.
_WORDS: dict[Code | Cause, str] = {
    Code.FINE: "converged",
    Code.UNSURE: "the scales are too uneven to estimate the forward error",
    Code.UNDETERMINED: "the forward error may be {:.1e} times x's largest entry",
    Code.UNSETTLED: "the last correction was {:.0%} of x",
    Code.UNDERFLOWS: "the solution underflows float64",
    Code.MISSES_BOUND: "the accuracy bound was missed: refinement {}",
    Code.NEARLY_SINGULAR: "A is singular to working precision (rcond = {:.1e})",
    Code.PIVOTS_GREW: "the pivots grew {:.0e} times" + _NO_QR,
    Code.OVERFLOWS: "x is not finite: it overflows float64, or A is singular",
    Code.SINGULAR: "A is singular: pivot {} of {} is exactly zero",
    Code.PIVOTS_OVERFLOW: "the pivots grew until pivot {} of {} overflowed" + _NO_QR,
    Code.NOT_DEFINITE: "A is not positive definite: its leading minor of order {} is not"
    + _USE_GEN,
    Code.DIAGONAL_NOT_POSITIVE: "A is not positive definite, but singular or indefinite: "
    "its diagonal is not positive" + _USE_GEN,
    Code.OFF_DIAGONAL_TOO_LARGE: "A is not positive definite: "
    "entries off its diagonal are too large" + _USE_GEN,
    Code.NOT_HERMITIAN: "A is not Hermitian: mirrored entries differ by {:.1e} of the diagonal"
    + _USE_GEN,
    Code.A_NOT_FINITE: "A contains {}",
    Code.B_NOT_FINITE: "b contains {}",
    Code.NOT_CONVERGED: "{}; fallback=True would go on to the next method",
    Code.CHANGED: "A has changed since it was factorized; factor it again, or pass a copy",
    Code.RANK_DEFICIENT: "A is rank-deficient: its numerical rank is {} of {}",
    Code.NO_DERIVATIVE: "A is rank-deficient: at rank {} of {}, x has no derivative by A; "
    "detach A, or add rows that regularize it",
    Code.UNSURE_COFACTORS: "the derivative of det may be inaccurate, as a is so uneven or so near "
    "to singular that rounding may outweigh it; scale its rows and columns",
    Cause.ZERO_PIVOT: "a pivot is zero",
    Cause.PIVOT_OVERFLOWS: "a pivot overflowed",
    Cause.PIVOT_NOT_POSITIVE: "a pivot is not positive",
    Cause.LARGE_MULTIPLIER: "a multiplier is over {:.0f}",
    Cause.GROWTH: "the pivots grew {:.0e} times",
    Cause.DOOMED: "the first {} pivots fall too far for it",
    Cause.OUT_OF_STEPS: "still short after {} steps",
    Cause.TOO_SLOW: "converging too slowly after {} steps",
    Cause.STALLED: "stalled at a backward error of {:.1e}, above {:.1e}",
    Cause.STALLED_COMPONENTWISE: "stalled at a componentwise error of {:.1e}",
    Cause.NOT_FINITE: "the solution is not finite",
    Cause.PROBE_STALLED: "a random right-hand side did not converge, so A may be singular",
    Cause.PROBE_TOO_SLOW: "a random right-hand side converged too slowly to show A definite",
    Cause.INDEFINITE: "A appears to be indefinite",
    Cause.MAY_LACK_RANK: "A may be rank-deficient",
    Cause.RESCALED: "{}, so A was rescaled by a matching",
    Cause.OUTGROWN: "converged, until more solves paid for better factors",
    Cause.OVERSPENT: "no longer paid",
    Cause.NO_CONTRACTION: "too far from A to precondition it",
    Cause.INEXACT: "replaced by float64 factors of A itself",
    Cause.SMALL_PIVOT: "a pivot is small",
    Cause.DETERMINANT_ERROR: "its determinant may be off by {:.0e}",
}
_VALUE_ERRORS = (Code.A_NOT_FINITE, Code.B_NOT_FINITE, Code.CHANGED)


class ConvergenceError(LinAlgError):
    """Refinement missed the accuracy bound, and ``fallback=False`` forbids a higher precision."""


class _TorchLinAlgError(LinAlgError, torch.linalg.LinAlgError):
    pass


class _TorchConvergenceError(ConvergenceError, _TorchLinAlgError):
    pass


# So that a traceback shows the name to catch.
_TorchLinAlgError.__name__, _TorchConvergenceError.__name__ = "LinAlgError", "ConvergenceError"


def words(verdict: Verdict) -> str:
    """Returns a verdict's message. One that has no figures ends where they would begin."""
    code, figures = verdict
    if code is Code.NOT_CONVERGED:
        figures = (_attempt(*figures),)
    elif code in (Code.A_NOT_FINITE, Code.B_NOT_FINITE):
        figures = ("NaN" if math.isnan(figures[0]) else "Inf",)
    elif not figures and "{" in _WORDS[code]:
        return _WORDS[code].partition(":")[0]
    quoted = (words(each) if isinstance(each, Verdict) else each for each in figures)
    return _WORDS[code].format(*quoted)


def _named(verdict: Verdict, layout: Layout | None, member: int, copy: int) -> str:
    """Puts the member's index before the message, unless the system is a single one."""
    if layout is None or not (layout.shape and layout.copies):
        return words(verdict)
    return f"member {layout.index_of(member, copy)}: {words(verdict)}"


def error(
    verdict: Verdict,
    layout: Layout | None = None,
    member: int = 0,
    copy: int = 0,
    is_torch: bool = False,
) -> ValueError:
    """Returns the error for a verdict. With ``is_torch``, a LinAlgError is one of torch's too."""
    message = _named(verdict, layout, member, copy)
    if verdict.code in _VALUE_ERRORS:
        return ValueError(message)
    if verdict.code is Code.NOT_CONVERGED:
        return (_TorchConvergenceError if is_torch else ConvergenceError)(message)
    return (_TorchLinAlgError if is_torch else LinAlgError)(message)


def warn_of(status: Status, layout: Layout) -> None:
    """Gives one warning for all members that have got NaN or may be inaccurate."""
    parts = []
    for is_lost, (member, copy, verdict) in sorted(status.first.items(), reverse=True):
        count = (status.lost if is_lost else (status.codes != 0) & ~status.lost).sum()
        is_counted = layout.shape and (is_lost or count > 1)
        whose = f" for {count:,} of {status.codes.size:,} members" if is_counted else ""
        outcome = "is NaN" if is_lost else "may be inaccurate"
        if verdict.code is Code.RANK_DEFICIENT and (status.codes == verdict.code).sum() == count:
            outcome = "is the shortest solution at such a rank"
        parts.append(f"{_named(verdict, layout, member, copy)}; x {outcome}{whose}")
    if parts:
        warn(". Also, ".join(parts), LinAlgWarning)


class Attempt(NamedTuple):
    """A factorization that was tried, and why it ended."""

    precision: str
    #: "LU", "LU without pivoting", "Cholesky", "shifted Cholesky" or "QR"; for least squares, also
    #: "Cholesky of the Gram matrix", "shifted Cholesky of the Gram matrix" and "QR of a sketch".
    method: str
    outcome: str

    def __str__(self) -> str:
        return f"{self.precision} {self.method}: {self.outcome}"


@dataclass(frozen=True)
class SolveReport:
    """How x was reached. The wording of ``kernels``, ``reason`` and ``seconds`` may change.

    For a batch, the errors and ``rcond`` are the worst of any member that has an x, and the other
    fields describe the member with the largest forward error.
    """

    #: The precision of the trailing updates of the factors that gave x.
    precision: str
    #: The device of the factors that gave x.
    device: str
    #: How often the factors that gave x were applied.
    iterations: int
    #: The worst column's ‖b − Ax‖∞ / (‖A‖∞‖x‖∞), as given or as equilibrated, whichever is larger.
    backward_error: float
    #: The backward error after each iteration: measured at restarts, GMRES's estimate between.
    history: tuple[float, ...]
    #: An estimate of 1 / (‖A‖∞‖A⁻¹‖∞) for the equilibrated matrix.
    rcond: float
    #: ``(precision, method, outcome)`` for each factorization that was tried.
    attempts: tuple[Attempt, ...]
    #: The GEMM kernels that ran, in any attempt.
    kernels: tuple[str, ...]
    #: Why the plan chose as it did.
    reason: str
    #: The wall time of each phase.
    seconds: dict[str, float]
    #: An estimate of the worst column's ‖x − exact‖∞ / ‖x‖∞, in the caller's units.
    forward_error: float = math.nan
    #: The members of a batch that got NaN or a warning, as indices into x's leading axes.
    failed: tuple[Index, ...] = ()
    #: The numerical rank that ``lstsq`` used, and n for ``solve``; for a batch, the lowest.
    rank: int = 0

    def __str__(self) -> str:
        phases = ", ".join(f"{phase} {1e3 * spent:.1f}" for phase, spent in self.seconds.items())
        rows = {
            "precision": [self.precision],
            "device": [self.device],
            "iterations": [str(self.iterations)],
            "backward error": [f"{self.backward_error:.1e}"],
            "forward error": [f"{self.forward_error:.1e}"],
            "rcond": [f"{self.rcond:.1e}"],
            "rank": [str(self.rank)],
            "attempts": [str(attempt) for attempt in self.attempts],
            "failed": [textwrap.shorten(", ".join(map(str, self.failed)), 80)] * bool(self.failed),
            "kernels": list(self.kernels) or ["none"],
            "reason": [self.reason],
            "time": [f"{1e3 * sum(self.seconds.values()):.1f} ms ({phases})"],
        }
        return "\n".join(
            f"{'' if i else label:16}{line}"
            for label, lines in rows.items()
            for i, line in enumerate(lines)
        )


def _attempt(rung: Rung, verdict: Verdict | None) -> Attempt:
    outcome = words(verdict or Verdict(Code.FINE))
    whose = "the earlier matrix's factors: " if rung.is_inherited else ""
    return Attempt(rung.precision.name, rung.method.name, whose + outcome)


def of_attempts(
    rungs: Sequence[tuple[Rung, Verdict | None]],
    device: torch.device | None,
    figures: Figures,
    history: Sequence[float],
    reason: str,
    kernels: tuple[str, ...] = (),
    kept_fraction: float | None = None,
    rank: int = 0,
) -> SolveReport:
    """Describes a solve, given each rung that was tried and why it ended.

    ``kept_fraction`` is for an A that was left on the host.
    """
    attempts = tuple(_attempt(*each) for each in rungs)
    if kept_fraction is not None:
        kept = f"{kept_fraction:.0%} of it was also kept on {device}"
        reason += f"; A was left on the host for lack of memory, and {kept}"
    return SolveReport(
        precision=attempts[-1].precision if attempts else FP64.name,
        device=str(device),
        iterations=len(history),
        backward_error=figures.backward_error,
        history=tuple(history),
        rcond=1 / figures.condition,
        attempts=attempts,
        kernels=kernels,
        reason=reason,
        seconds={},
        forward_error=figures.forward_error,
        rank=rank,
    )


def of_small_route(
    method: Method, device: torch.device, figures: Figures, history: Sequence[float]
) -> SolveReport:
    reason = "small systems are solved directly in float64"
    return of_attempts([(Rung(FP64, (method,)), None)], device, figures, history, reason)


def of_ladder(
    ladder: Ladder,
    failure: Verdict | None,
    device: torch.device,
    figures: Figures,
    history: Sequence[float],
    kernels: tuple[str, ...],
    shed_to: Precision | None,
    kept_fraction: float | None,
) -> SolveReport:
    """Describes a dispatched solve."""
    rung, ranks = ladder.rung, ladder.situation.problem.ranks
    reason = "the earlier matrix's factors still pay" if rung.is_inherited else reason_for(ladder)
    if ranks:
        reason += f"; the rows of A are on {ranks} rank(s)"
    if shed_to:
        reason += f"; once its pivots had fallen, {rung.precision} went on in {shed_to}"
    rungs = *ladder.ended, (rung, failure)
    return of_attempts(rungs, device, figures, history, reason, kernels, kept_fraction)


def least_squares_reason(first: Rung, asked: Precision | None) -> str:
    """Says why a least-squares solve began on that rung."""
    if first.is_last:
        return "A has a line of zeros, and only QR decides a rank"
    why = "was asked for" if asked else "is expected to be fastest"
    return f"a Gram matrix in {first.precision.name} {why}"


def reason_for(ladder: Ladder) -> str:
    """Says why the plan chose its first attempt."""
    (device, problem, profile, *_), rung = ladder.start
    asked = ladder.asked
    if asked:
        is_emulated = asked.storage and device.kernel_problem
        emulated = f"; its rounding is emulated on the CPU, as {device.kernel_problem}"
        return f"{asked.name} was asked for{emulated if is_emulated else ''}"
    first = rung.precision
    library = "cuSOLVER" if device.is_gpu else "LAPACK"
    library = "the blocked algorithm" if rung.is_blocked else library
    if rung.skips_float32:
        reason = f"two rows are so near that float32 may fail, so {library} factors in {first}"
    elif first is FP64:
        reason = (
            f"at n = {problem.n} with {problem.columns} right-hand side(s), refinement would cost "
            f"more than a low precision saves, so {library} factors in float64"
        )
    elif first is FP32:
        reason = f"{library} factors in float32"
    elif first.is_wide:
        reason = f"{first.name} needs the fewest steps for its cost on {device.name}"
    else:
        coupling = float(f"{profile.coupling:.1g}")
        size = "over 1000" if profile.coupling >= 1e3 else f"up to about {coupling:g}"
        reason = (
            f"the diagonal {'does not carry' if first.is_general else 'carries'} the matrix "
            f"(off-diagonal norm {size} times its entry), so {first.name} is expected to be "
            f"fastest on {device.name}"
        )
    if device.kernel_problem:
        return f"{reason}; {device.kernel_problem}"
    return reason if device.has_tensor_cores else f"{reason}; {device.name} has no tensor cores"


def merged(reports: Sequence[SolveReport | None]) -> SolveReport | None:
    """Describes the worst of several members or slabs; None if there is no report among them."""
    found = [each for each in reports if each]
    if not found:
        return None
    return dataclasses.replace(
        max(found, key=lambda each: each.forward_error),
        backward_error=max(each.backward_error for each in found),
        rcond=min(each.rcond for each in found),
        rank=min(each.rank for each in found),
    )


def of_call(
    reports: Sequence[SolveReport | None],
    watch: Stopwatch,
    device: torch.device | None,
    failed: tuple[Index, ...],
    order: int | None,
) -> SolveReport:
    """Describes a whole call, given the reports of the members that have an x.

    ``order`` is that of a square system, and so its rank.
    """
    unknown = Figures(math.nan, backward_error=math.nan, forward_error=math.nan)
    worst = merged(reports) or of_attempts((), device, unknown, (), "nothing was solved")
    return dataclasses.replace(worst, seconds=watch.stop(), failed=failed, rank=order or worst.rank)
