"""What a solve tells its caller."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import math
import textwrap
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from numpy.linalg import LinAlgError

#: How every error and warning about a singular matrix starts.
SINGULAR = "A is singular"


class ConvergenceError(LinAlgError):
    """Refinement missed the accuracy bound, and ``fallback=False`` forbids a higher precision."""


class _TorchLinAlgError(LinAlgError, torch.linalg.LinAlgError):
    pass


class _TorchConvergenceError(ConvergenceError, _TorchLinAlgError):
    pass


def for_torch(error: LinAlgError) -> LinAlgError:
    """Returns the same error in a class that handlers of ``torch.linalg.LinAlgError`` catch too."""
    kind = _TorchConvergenceError if isinstance(error, ConvergenceError) else _TorchLinAlgError
    return kind(*error.args)


# So that a traceback shows the name to catch.
_TorchLinAlgError.__name__, _TorchConvergenceError.__name__ = "LinAlgError", "ConvergenceError"


def warn(message: str, category: type[Warning]) -> None:
    """Warns at the caller's own line, however deep the call has gone."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(("ssblast_gemm.", "torch.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


@functools.cache
def warn_once(message: str) -> None:
    warn(message, RuntimeWarning)


class Attempt(NamedTuple):
    """A factorization that was tried, and why it ended."""

    precision: str
    #: "LU", "LU without pivoting", "Cholesky", "shifted Cholesky" or "QR".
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

    #: Of the trailing updates of the factors that gave x.
    precision: str
    device: str
    #: How often those factors were applied.
    iterations: int
    #: The worst column's ‖b − Ax‖∞ / (‖A‖∞‖x‖∞), as given or as equilibrated, whichever is larger.
    backward_error: float
    #: The backward error after each iteration: measured at restarts, GMRES's estimate between.
    history: tuple[float, ...]
    #: An estimate of 1 / (‖A‖∞‖A⁻¹‖∞) for the equilibrated matrix.
    rcond: float
    attempts: tuple[Attempt, ...]
    #: The GEMM kernels that ran, in any attempt.
    kernels: tuple[str, ...]
    reason: str
    seconds: dict[str, float]
    #: An estimate of the worst column's ‖x − exact‖∞ / ‖x‖∞, in the caller's units.
    forward_error: float = math.nan
    #: The members of a batch that got NaN or a warning, as indices into x's leading axes.
    failed: tuple[int | tuple[int, ...], ...] = ()

    def __str__(self) -> str:
        phases = ", ".join(f"{phase} {1e3 * spent:.1f}" for phase, spent in self.seconds.items())
        rows = {
            "precision": [self.precision],
            "device": [self.device],
            "iterations": [str(self.iterations)],
            "backward error": [f"{self.backward_error:.1e}"],
            "forward error": [f"{self.forward_error:.1e}"],
            "rcond": [f"{self.rcond:.1e}"],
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


def worst_of(
    reports: list[SolveReport], seconds: dict[str, float], failed: tuple[int | tuple[int, ...], ...]
) -> SolveReport:
    """Merges the reports of a batch's members."""
    return dataclasses.replace(
        max(reports, key=lambda report: report.forward_error),
        backward_error=max(report.backward_error for report in reports),
        rcond=min(report.rcond for report in reports),
        seconds=dict(seconds),
        failed=failed,
    )


class Stopwatch:
    """Keeps the wall time by phase, if ``is_read``. Each phase must then wait for its GPU work."""

    def __init__(self, is_read: bool) -> None:
        self.is_read = is_read
        self.seconds: dict[str, float] = {}

    def phase(self, name: str) -> contextlib.AbstractContextManager[None]:
        return self._timed(name) if self.is_read else contextlib.nullcontext()

    @contextlib.contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - start
