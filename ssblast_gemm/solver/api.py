"""The public ``solve`` and ``factorize``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from ssblast_gemm.runtime.arrays import array_kind, as_kind
from ssblast_gemm.solver import validate
from ssblast_gemm.solver.autograd import DifferentiableSolve, is_differentiated
from ssblast_gemm.solver.backend import Backend
from ssblast_gemm.solver.dispatch import Demand, Dispatcher
from ssblast_gemm.solver.planning.costs import Problem
from ssblast_gemm.solver.planning.placement import choose_device, describe, place
from ssblast_gemm.solver.planning.precisions import PRECISIONS, Precision
from ssblast_gemm.solver.report import SolveReport, Stopwatch, warn
from ssblast_gemm.solver.surroundings import isolated, public_call

#: What ``precision`` may be, with None for the plan's choice.
_PRECISION_NAMES: dict[str, Precision | None] = {"auto": None, **PRECISIONS}
_ALIASES = {row.alias: name for name, row in PRECISIONS.items() if row.alias}
#: What ``factorize`` plans for.
_EXPECTED_SOLVES = 6


class _Options(NamedTuple):
    """The checked options that decide how A is factored."""

    precision: Precision | None
    is_positive: bool
    device: torch.device | None

    @classmethod
    def of(cls, precision: Any, assume_a: Any, device: Any) -> _Options:
        name = _ALIASES.get(str(precision), precision)
        return cls(
            _PRECISION_NAMES[validate.check_choice("precision", name, tuple(_PRECISION_NAMES))],
            validate.check_choice("assume_a", assume_a, ("gen", "pos")) == "pos",
            validate.check_device(device),
        )


@public_call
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
            "fp16", "fp16x2", "fp32", "int8x3" to "int8x6", or "fp64".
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
        MemoryError: The GPU or the host has no room.

    Warns:
        scipy.linalg.LinAlgWarning: x may be inaccurate.
    """
    demand = Demand(Stopwatch(return_report), validate.check_tol(tol), fallback)
    with isolated(A):
        matrix = validate.check_matrix(A)
        right_side = validate.check_right_side(b, len(matrix))
        options, columns = (
            _Options.of(precision, assume_a, device),
            right_side.numel() // len(matrix),
        )
        factors = Factorization(_Given(A, matrix), options, columns, demand.watch)
        return factors._solve(right_side, "N", demand)


@public_call
def factorize(
    A: Any,
    *,
    precision: str = "auto",
    assume_a: str = "gen",
    device: str | torch.device | None = None,
) -> Factorization:
    """Factors A once, for any number of solves. The arguments and errors are those of ``solve``."""
    demand = Demand(Stopwatch(False))
    with isolated(A):
        given = _Given(A, validate.check_matrix(A))
        factors = Factorization(given, _Options.of(precision, assume_a, device), None, demand.watch)
        # With no right-hand side, this factors A and shows that it is regular.
        factors._solve(given.matrix.detach()[:, :0], "N", demand)
        # A copy that was made for the solver cannot change.
        if factors._shares_matrix:
            factors._backend.remember_matrix()
        return factors


class _Given(NamedTuple):
    """A as the caller passed it, and as a tensor."""

    array: Any
    matrix: torch.Tensor


class Factorization:
    """The factors of A, made by ``factorize``. It refers to A, which must not change."""

    def __init__(
        self, given: _Given, options: _Options, columns: int | None, watch: Stopwatch
    ) -> None:
        """Places and surveys A, and plans for that many right-hand sides, or for several solves."""
        self._given, matrix = given
        self._kind, self._matrix = array_kind(self._given), matrix
        columns, solves = (1, _EXPECTED_SOLVES) if columns is None else (columns, 1)
        problem = Problem(len(matrix), columns, matrix.is_complex(), options.is_positive, solves)
        self._device = choose_device(options.device, matrix.device, problem, options.precision)
        with watch.phase("copy"):
            stored, self._is_transposed = place(matrix, self._device)
        self._shares_matrix = stored.data_ptr() == matrix.data_ptr()
        with watch.phase("survey"):
            self._backend = Backend(stored, describe(self._device))
            self._dispatcher = Dispatcher(self._backend, problem, options.precision)

    @public_call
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
        demand = Demand(Stopwatch(return_report), validate.check_tol(tol), fallback)
        with isolated(self._given):
            validate.check_choice("trans", trans, ("N", "T", "H"))
            right_side = validate.check_right_side(b, len(self._matrix))
            return self._solve(right_side, trans, demand)

    @public_call
    def precondition(self, b: Any, *, trans: str = "N") -> Any:
        """Applies the factors once, as a preconditioner or for an inexact Newton step.

        Nothing is refined, checked or read back, so the result is only as good as the factors.
        """
        with isolated(self._given):
            validate.check_choice("trans", trans, ("N", "T", "H"))
            right_side = validate.check_right_side(b, len(self._matrix))
            return self._solve(right_side, trans, Demand(Stopwatch(False)), refines=False)

    def __repr__(self) -> str:
        return f"<Factorization of order {len(self._matrix)} on {self._device}>"

    def as_linear_operator(self) -> Any:
        """Returns A⁻¹ as a ``LinearOperator``: CuPy's if A is a CuPy array, else SciPy's."""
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

    def _solve(self, b: torch.Tensor, trans: str, demand: Demand, refines: bool = True) -> Any:
        matrix, n = self._matrix, len(self._matrix)
        reports: list[SolveReport | None] = []

        def solver(columns: torch.Tensor, op: str) -> torch.Tensor:
            # Only A and its plain transpose are solved with; conjugates go on the vectors.
            rows = columns.detach().T.conj() if op in "HC" else columns.detach().T
            transposed = (op in "TH") != self._is_transposed
            # Later calls are for derivatives, which get no report.
            watch = Stopwatch(False) if reports else demand.watch
            asked = demand._replace(watch=watch, transposed=transposed)
            apply = self._dispatcher.solve if refines else self._dispatcher.precondition
            x, _, report = apply(rows, asked)
            reports[:] = [report]
            return (x.conj() if op in "HC" else x).T.resolve_conj().contiguous()

        # A real A takes the real and imaginary parts of b as separate right-hand sides.
        splits = b.is_complex() and not matrix.is_complex()
        columns = b.to(self._device, validate.wide_dtype(b if splits else matrix))
        columns = columns if b.ndim == 2 else columns[:, None]
        if splits:
            columns = torch.cat([columns.real, columns.imag], dim=1)
        is_tracked = is_differentiated(matrix) or is_differentiated(b)
        if is_tracked and self._kind != "torch":
            warn(
                f"b has a gradient, but x is a {self._kind} array as A is, so the gradient is "
                "dropped; pass torch.as_tensor(A) to keep it, or b.detach()",
                UserWarning,
            )
        if is_tracked:
            x = DifferentiableSolve.apply(matrix, columns, solver, trans)
        else:
            x = solver(columns, trans)
        if splits:
            x = torch.complex(*x.tensor_split(2, dim=1))
        x = as_kind((x if b.ndim == 2 else x.reshape(n)).to(matrix.device), self._kind)
        return (x, reports[0]) if demand.watch.is_read else x
