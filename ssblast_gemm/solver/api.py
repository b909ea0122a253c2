"""The public ``solve`` and ``factorize``."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch

from ssblast_gemm.runtime.arrays import array_kind, as_kind, on_stream_of
from ssblast_gemm.solver import validate
from ssblast_gemm.solver.autograd import DifferentiableSolve, is_differentiated
from ssblast_gemm.solver.dispatch import Dispatcher
from ssblast_gemm.solver.planning.costs import Problem
from ssblast_gemm.solver.planning.placement import choose_device, describe, place
from ssblast_gemm.solver.report import SolveReport, Stopwatch
from ssblast_gemm.solver.scaling.passes import parts

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _not_compiled(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Like ``torch.compiler.disable``, without the second that importing the compiler takes."""
    target = function

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        nonlocal target
        if target is function and "torch._dynamo" in sys.modules:
            target = torch.compiler.disable(function)
        return target(*args, **kwargs)

    return call


@_not_compiled
def solve(
    A: Any,
    b: Any,
    *,
    precision: str = "auto",
    assume_a: str = "gen",
    device: str | torch.device | None = None,
    tol: float | None = None,
    fallback: bool = True,
    return_report: bool = False,
) -> Any:
    """Solves A x = b to float64 accuracy, from a factorization in a lower precision.

    For each column, ‖b − Ax‖∞ ≤ max(√n, 4) · 2⁻⁵³ · ‖A‖∞‖x‖∞, or there is a warning.

    Args:
        A: An (n, n) NumPy, CuPy or torch array, real or complex. It is never modified.
        b: The right-hand side, (n,) or (n, k).
        precision: Of the trailing updates that are tried first: "auto", "nvfp4", "mxfp8", "fp8",
            "fp16", "fp16x2", "fp32" or "fp64".
        assume_a: "gen", or "pos" for a Hermitian positive definite A.
        device: "cpu", "cuda" or "cuda:N". By default, where A is; for a host array, the current
            GPU if that is faster.
        tol: A backward error to stop at, in place of the default.
        fallback: If False, raise ConvergenceError instead of moving to a higher precision.
        return_report: Return ``(x, SolveReport)``.

    Returns:
        x in float64 or complex128, shaped like b, of A's kind and on A's device.

    Raises:
        ValueError, TypeError: An argument is unusable.
        numpy.linalg.LinAlgError: A is singular, or is not what ``assume_a`` says.
        MemoryError: The GPU has no room.

    Warns:
        scipy.linalg.LinAlgWarning: x may be inaccurate.
    """
    watch = Stopwatch(return_report)
    with _isolated(A):
        tol, matrix = validate.check_tol(tol), validate.check_matrix(A)
        right_side = validate.check_right_side(b, len(matrix))
        columns = right_side.numel() // len(matrix)
        factors = Factorization(A, matrix, columns, precision, assume_a, device, False, watch)
        return factors._solve(right_side, "N", tol, fallback, return_report, watch)


@_not_compiled
def factorize(
    A: Any,
    *,
    precision: str = "auto",
    assume_a: str = "gen",
    device: str | torch.device | None = None,
) -> Factorization:
    """Factors A once, for any number of solves. The arguments and errors are those of ``solve``."""
    watch = Stopwatch(False)
    with _isolated(A):
        matrix = validate.check_matrix(A)
        factors = Factorization(A, matrix, 1, precision, assume_a, device, True, watch)
        # With no right-hand side, this factors A and shows that it is regular.
        factors._solve(matrix.detach()[:, :0], "N", None, True, False, watch)
        return factors


@contextlib.contextmanager
def _isolated(a: Any) -> Iterator[None]:
    """On the caller's stream, and out of reach of the caller's autocast."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(on_stream_of(a))
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


class Factorization:
    """The factors of A, made by ``factorize``. It refers to A, which must not change."""

    def __init__(
        self,
        given: Any,
        matrix: torch.Tensor,
        columns: int,
        precision: str,
        assume_a: str,
        device: Any,
        outlives_call: bool,
        watch: Stopwatch,
    ) -> None:
        precision = validate.check_precision(precision)
        is_positive = validate.check_choice("assume_a", assume_a, ("gen", "pos")) == "pos"
        problem = Problem(len(matrix), columns, matrix.is_complex(), is_positive)
        self._given, self._kind, self._matrix = given, array_kind(given), matrix
        self._device = choose_device(device, matrix.device, problem, precision)
        is_rounded = matrix.is_floating_point() or matrix.is_complex()
        roundoff = torch.finfo(matrix.dtype).eps / 2 if is_rounded else 0.0
        with watch.phase("copy"):
            stored, self._is_transposed = place(matrix, self._device)
        with watch.phase("survey"):
            self._dispatcher = Dispatcher(
                stored, describe(self._device), problem, precision, roundoff, outlives_call
            )

    @_not_compiled
    def solve(
        self,
        b: Any,
        *,
        trans: str = "N",
        tol: float | None = None,
        fallback: bool = True,
        return_report: bool = False,
    ) -> Any:
        """Solves A x = b, or with ``trans`` "T" or "H", Aᵀ x = b or Aᴴ x = b.

        A solve that needs a higher precision factors A again, and later solves use those factors.
        Raises ValueError if A has changed.
        """
        watch = Stopwatch(return_report)
        with _isolated(self._given):
            validate.check_choice("trans", trans, ("N", "T", "H"))
            tol, right_side = (
                validate.check_tol(tol),
                validate.check_right_side(b, len(self._matrix)),
            )
            with watch.phase("checksum"):
                self._dispatcher.check_unchanged()
            return self._solve(right_side, trans, tol, fallback, return_report, watch)

    def __repr__(self) -> str:
        return f"<Factorization of order {len(self._matrix)} on {self._device}>"

    def as_linear_operator(self) -> Any:
        """A⁻¹ as a ``LinearOperator``: CuPy's if A is a CuPy array, else SciPy's."""
        if self._kind == "cupy":
            from cupyx.scipy.sparse.linalg import LinearOperator
        else:
            from scipy.sparse.linalg import LinearOperator

        def applying(trans: str) -> Callable[[Any], Any]:
            def apply(b: Any) -> Any:
                x = self.solve(b, trans=trans)
                return as_kind(x, "numpy") if self._kind == "torch" else x

            return apply

        return LinearOperator(
            tuple(self._matrix.shape),
            matvec=applying("N"),
            matmat=applying("N"),
            rmatvec=applying("H"),
            rmatmat=applying("H"),
            dtype=np.complex128 if self._matrix.is_complex() else np.float64,
        )

    def _solve(
        self,
        b: torch.Tensor,
        trans: str,
        tol: float | None,
        fallback: bool,
        return_report: bool,
        watch: Stopwatch,
    ) -> Any:
        matrix, n = self._matrix, len(self._matrix)
        reporters: list[Callable[[], SolveReport]] = []

        def solver(columns: torch.Tensor, op: str) -> torch.Tensor:
            # Only A and its plain transpose are solved with; conjugates go on the vectors.
            rows = columns.detach().T.conj() if op in "HC" else columns.detach().T
            rows = rows.resolve_conj().resolve_neg().contiguous()
            if rows.numel():
                validate.check_finite("b", float(parts(rows).abs().amax()))
            transposed = (op in "TH") != self._is_transposed
            x, reporter = self._dispatcher.solve(rows, transposed, tol, fallback, watch)
            reporters[:] = [reporter]
            return (x.conj() if op in "HC" else x).T.resolve_conj().contiguous()

        # A real A takes the real and imaginary parts of b as separate right-hand sides.
        splits = b.is_complex() and not matrix.is_complex()
        columns = b.to(self._device, validate.wide_dtype(b if splits else matrix))
        columns = columns if b.ndim == 2 else columns[:, None]
        if splits:
            columns = torch.cat([columns.real, columns.imag], dim=1)
        if is_differentiated(matrix) or is_differentiated(b):
            x = DifferentiableSolve.apply(matrix, columns, solver, trans)
        else:
            x = solver(columns, trans)
        if splits:
            x = torch.complex(*x.tensor_split(2, dim=1))
        x = as_kind((x if b.ndim == 2 else x.reshape(n)).to(matrix.device), self._kind)
        return (x, reporters[0]()) if return_report else x
