"""The public ``Factorization``, on one device or across ranks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ssblast_gemm.runtime.arrays import as_kind
from ssblast_gemm.runtime.groups import Group
from ssblast_gemm.runtime.tracking import is_tracked, is_transformed, is_transforming
from ssblast_gemm.solver import pickling, validate
from ssblast_gemm.solver.autograd.determinants import Slogdet
from ssblast_gemm.solver.autograd.solves import tracked_solve
from ssblast_gemm.solver.factor.factors import Factors
from ssblast_gemm.solver.guards import isolated, public_call
from ssblast_gemm.solver.ranks import arguments
from ssblast_gemm.solver.report import SolveReport
from ssblast_gemm.solver.solver import Keeps, Solver
from ssblast_gemm.solver.validate import Request


def result_of(x: torch.Tensor, report: SolveReport | torch.Tensor | None, request: Request) -> Any:
    """Returns what a public solve does: x of A's kind, and the report or the codes."""
    if isinstance(report, torch.Tensor):
        return as_kind(x, request.kind), as_kind(report, request.kind)
    if spread := request.route.spread:
        x, report = arguments.first_ranks_result(spread.ranks, x, report, request)
    return (as_kind(x, request.kind), report) if request.wants_report else as_kind(x, request.kind)


def solve_together(A: Any, b: Any, group: Group, options: tuple[Any, ...]) -> Any:
    """Solves once on all ranks. ``options`` are the unchecked arguments of ``check_request``."""
    with isolated(A), group.ranks.together():
        rows, request = arguments.own_rows(group, A, validate.check_request(A, *options))
        right_side = arguments.right_side(b, request)
        return result_of(*Solver(request, Keeps.ONE_CALL).solve(rows, right_side, request), request)


class _State(NamedTuple):
    """All that ``update`` replaces, so that another thread sees all of it change at once."""

    given: Any
    matrix: torch.Tensor
    solver: Solver


class Factorization:
    """The factors of A, made by ``factorize``. It refers to A, which only ``update`` may change.

    Threads may share it. If A is spread over ranks, all of them must call each method together.
    """

    # Pickles name the class by this, which no later layout changes.
    __module__ = "ssblast_gemm"

    def __init__(
        self,
        A: Any,
        options: tuple[Any, ...],
        group: Group | None = None,
        held: Factors | None = None,
    ) -> None:
        """Use ``factorize``. ``options`` are its unchecked precision, assume_a and device."""
        self._options, self._group = options, group
        with isolated(A), group.ranks.together() if group else contextlib.nullcontext():
            state = self._factored(A, None, held)
        self._state = state

    def _factored(self, A: Any, earlier: _State | None, held: Factors | None = None) -> _State:
        request = validate.check_request(A, *self._options)
        if self._group:
            matrix, request = arguments.own_rows(self._group, A, request)
        else:
            matrix = validate.check_matrix(A)
        shape = self._shape_of(matrix)
        if earlier and shape != (before := self._shape_of(earlier.matrix)):
            raise ValueError(
                f"A has shape {shape}, but the factors are of shape {before}; call factorize"
            )
        solver = Solver(request, Keeps.FOR_CALLER, earlier.solver if earlier else None, held)
        if is_transforming():
            tracked_solve(solver, matrix, matrix.detach()[..., :0], request)
        else:
            solver.factor(matrix)
        return _State(A, matrix, solver)

    def _shape_of(self, matrix: torch.Tensor) -> tuple[int, ...]:
        return (matrix.shape[1],) * 2 if self._group else tuple(matrix.shape)

    def _call_on(self, state: _State) -> contextlib.AbstractContextManager[object]:
        return self._together(state, self._group) if self._group else isolated(state.given)

    @contextlib.contextmanager
    def _together(self, state: _State, group: Group) -> Iterator[None]:
        try:
            with isolated(state.given), group.ranks.together():
                yield
        except MemoryError:
            state.solver.forget()  # the ranks may have stopped at different steps
            raise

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
        The other arguments and the result are those of ``ssblast_gemm.solve``.

        Raises:
            ValueError: A has changed since it was factored.
        """
        _, matrix, solver = state = self._state
        with self._call_on(state):
            request = solver.request.for_solve(trans, tol, fallback, return_report)
            right_side = self._right_side(b, request)
            _check_parameter(state)
            if is_tracked(matrix, right_side):
                return result_of(*tracked_solve(solver, matrix, right_side, request), request)
            return result_of(*solver.solve(matrix, right_side, request), request)

    @public_call
    def solve_ex(self, b: Any, *, trans: str = "N") -> tuple[Any, Any]:
        """Solves with no wait for the GPU, and returns what ``ssblast_gemm.solve_ex`` does.

        On a GPU, the first call waits once and makes factors of its own. They last until
        ``update``, after which a captured graph must not be replayed.
        """
        if self._group:
            raise TypeError("solve_ex cannot serve factors that are shared among ranks; call solve")
        given, matrix, solver = self._state
        with isolated(given, may_capture=True):
            request = solver.request.for_solve(trans).for_codes()
            right_side = validate.check_array("b", b)
            solve = tracked_solve if is_tracked(matrix, right_side) else Solver.solve
            if not (matrix.is_cuda and torch.cuda.is_current_stream_capturing()):
                _check_parameter(self._state)
            return result_of(*solve(solver, matrix, right_side, request), request)

    @public_call
    def precondition(self, b: Any, *, trans: str = "N") -> Any:
        """Applies the factors once, as a preconditioner or for an inexact Newton step.

        Nothing is refined, checked or read back, so the result is only as good as the factors. The
        first call after ``update`` tests the old factors, and replaces them unless one step leaves
        under a tenth of a residual. A batch of small systems is solved in full, in one launch.
        """
        _, matrix, solver = state = self._state
        with self._call_on(state):
            request = solver.request.for_solve(trans, refines=False)
            right_side = self._right_side(b, request)
            solve = tracked_solve if is_tracked(matrix, right_side) else Solver.solve
            return result_of(*solve(solver, matrix, right_side, request), request)

    def _right_side(self, b: Any, request: Request) -> torch.Tensor:
        return arguments.right_side(b, request) if self._group else validate.check_array("b", b)

    @public_call
    def update(self, A: Any) -> None:
        """Takes a new matrix of the same shape, or the same array changed in place.

        The old factors serve for as long as refining with them costs less than new ones. The
        accuracy and the errors are those of ``factorize``. After an error, the old A still stands.
        """
        with self._call_on(self._state._replace(given=A)):
            state = self._factored(A, self._state)
        self._state = state

    @public_call
    def slogdet(self, *, atol: float | None = None) -> tuple[Any, Any]:
        """Returns the sign of A's determinant, and the logarithm of its modulus.

        They are as accurate as float64 LU's, so A is factored again if need be. With ``atol``,
        cheaper factors serve if the logarithm's error is measured to be under it.
        """
        _, matrix, solver = state = self._state
        with self._call_on(state):
            atol = validate.check_atol(atol)
            if self._group:
                arguments.check_same(self._group.ranks, "slogdet", {"atol": atol})
            _check_parameter(state)
            sign, logarithm = Slogdet.apply(matrix, solver, atol)
            if (kind := solver.request.kind) == "torch":
                return sign, logarithm
            return as_kind(sign, kind)[()], as_kind(logarithm, kind)[()]

    def __getstate__(self) -> dict[str, Any]:
        if self._group:
            raise TypeError(
                "factors that are shared among ranks cannot be pickled or copied; "
                "save each rank's rows, and call factorize again"
            )
        given, matrix, solver = self._state
        with isolated(given):
            return pickling.state_of(solver.stacks(matrix, checks=True), matrix, solver.request)

    def __setstate__(self, state: dict[str, Any]) -> None:
        given, self._options = pickling.restored(state)
        self._group = None
        solver = Solver(validate.check_request(given, *self._options), Keeps.FOR_CALLER)
        self._state = _State(given, validate.check_matrix(given), solver)

    def __repr__(self) -> str:
        *leading, _, n = self._state.matrix.shape
        device = self._state.solver.device
        stack = f" for a batch of shape {tuple(leading)}" if leading else ""
        shared = f", shared by {self._group.ranks.count} rank(s)" if self._group else ""
        where = f"on {device}" if device else "to be made"
        return f"<Factorization of order {n}{stack} {where}{shared}>"

    def as_linear_operator(self) -> Any:
        """Returns A⁻¹ as a ``LinearOperator``: CuPy's if A is a CuPy array, else SciPy's."""
        matrix, kind = self._state.matrix, self._state.solver.request.kind
        if matrix.ndim > 2:
            raise ValueError("a LinearOperator is one matrix, and A is a batch; factorize a member")
        if kind == "cupy":
            from cupyx.scipy.sparse.linalg import LinearOperator
        else:
            from scipy.sparse.linalg import LinearOperator

        def applying(trans: str) -> Callable[[Any], Any]:
            def apply(b: Any) -> Any:
                x = self.solve(b, trans=trans)
                return as_kind(x, "numpy") if kind == "torch" else x

            return apply

        return LinearOperator(
            (matrix.shape[1],) * 2,
            matvec=applying("N"),
            matmat=applying("N"),
            rmatvec=applying("H"),
            rmatmat=applying("H"),
            dtype=np.complex128 if matrix.is_complex() else np.float64,
        )


def _check_parameter(state: _State) -> None:
    """Refuses a changed A that has a gradient, even if the factors are those of a copy.

    Otherwise x would be the old matrix's, and its gradient would go to the new one.
    """
    if state.matrix.requires_grad and not is_transformed(state.matrix):
        state.solver.check_copies(state.matrix)
