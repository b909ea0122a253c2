"""The public ``solve`` and ``factorize``."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from ssblast_gemm.runtime.arrays import array_kind, as_kind
from ssblast_gemm.solver import validate
from ssblast_gemm.solver.autograd import DifferentiableSolve, is_differentiated
from ssblast_gemm.solver.batch import Batch
from ssblast_gemm.solver.direct.findings import Findings
from ssblast_gemm.solver.direct.route import Route, choose_route
from ssblast_gemm.solver.direct.shortcut import solve_as_given
from ssblast_gemm.solver.dispatch import Demand
from ssblast_gemm.solver.layout import Layout, layout_of
from ssblast_gemm.solver.options import Options
from ssblast_gemm.solver.planning.costs import Problem
from ssblast_gemm.solver.planning.placement import choose_device
from ssblast_gemm.solver.report import SolveReport, Stopwatch, warn
from ssblast_gemm.solver.surroundings import isolated, public_call

#: What ``factorize`` plans for.
_EXPECTED_SOLVES = 6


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
    singular: str = "raise",
    return_report: bool = False,
) -> Any:
    """Solves A x = b to float64 accuracy, from a factorization in a lower precision.

    For each member and column, ‖b − Ax‖∞ ≤ max(√n, 4) · 2⁻⁵³ · ‖A‖∞‖x‖∞, or there is a warning.

    Args:
        A: An (n, n) NumPy, CuPy or torch array, real or complex, or a batch (..., n, n). It is
            never modified.
        b: The right-hand side: (n,), which serves every member of a batch, or (..., n, k), whose
            leading axes broadcast with A's.
        precision: Of the trailing updates that are tried first: "auto", "nvfp4", "mxfp8", "fp8",
            "fp16", "fp16x2", "fp32", "int8x3" to "int8x6", or "fp64".
        assume_a: "gen", or "pos" for a Hermitian positive definite A.
        device: "cpu", "cuda" or "cuda:N". By default, where A is; for a host array, the current
            GPU if that is faster.
        tol: A backward error to stop at, in place of the default.
        fallback: If False, raise ConvergenceError instead of moving to a higher precision.
        singular: "raise", or "nan" to give NaN and one warning for the members that are singular
            or not finite, and solve the others.
        return_report: Return ``(x, SolveReport)``.

    Returns:
        x in float64 or complex128, of A's kind and on A's device. It is shaped like b, with the
        leading axes broadcast.

    Raises:
        ValueError, TypeError: An argument is unusable.
        numpy.linalg.LinAlgError: A is singular, or is not what ``assume_a`` says.
        MemoryError: The GPU or the host has no room.

    Warns:
        scipy.linalg.LinAlgWarning: x may be inaccurate.
    """
    tol = validate.check_tol(tol)
    with isolated(A):
        matrix = validate.check_matrix(A)
        right_side = _RightSide.of(b, matrix)
        options = Options.of(precision, assume_a, device, singular)
        if not (return_report or right_side.is_tracked):
            found = solve_as_given(matrix, right_side.tensor, options, tol)
            if found and not len(found.declined):
                return as_kind(found.x, array_kind(A))
            right_side = right_side._replace(found=found)
        demand = Demand(Stopwatch(return_report), tol, fallback)
        return Factorization(_Given(A, matrix), options, right_side)._solve(right_side, "N", demand)


@public_call
def factorize(
    A: Any,
    *,
    precision: str = "auto",
    assume_a: str = "gen",
    device: str | torch.device | None = None,
) -> Factorization:
    """Factors A once, for any number of solves. The arguments and errors are those of ``solve``."""
    with isolated(A):
        matrix = validate.check_matrix(A)
        factors = Factorization(_Given(A, matrix), Options.of(precision, assume_a, device), None)
        # With no right-hand side, this factors A and shows that it is regular.
        nothing = _RightSide.of(matrix.detach()[..., :0], matrix)
        factors._solve(nothing, "N", Demand(Stopwatch(False)))
        factors._batch.remember_matrices()
        return factors


class _Given(NamedTuple):
    """A as the caller passed it, and as a tensor."""

    array: Any
    matrix: torch.Tensor


class _RightSide(NamedTuple):
    """b as a tensor, and how it goes with A."""

    tensor: torch.Tensor
    layout: Layout
    #: Whether A or b wants a derivative.
    is_tracked: bool
    #: What the direct path has already made of it.
    found: Findings | None = None

    @classmethod
    def of(cls, b: Any, matrix: torch.Tensor) -> _RightSide:
        tensor = validate.check_right_side(b)
        is_tracked = is_differentiated(matrix) or is_differentiated(tensor)
        return cls(tensor, layout_of(matrix.shape, tensor.shape), is_tracked)


class Factorization:
    """The factors of A, made by ``factorize``. It refers to A, which must not change."""

    def __init__(self, given: _Given, options: Options, only: _RightSide | None) -> None:
        """Chooses the path and the device, for ``only`` that right-hand side or for many solves."""
        self._given, matrix = given
        self._kind, self._matrix = array_kind(self._given), matrix
        n, members = matrix.shape[-1], math.prod(matrix.shape[:-2])
        columns, solves, keeps = 1, _EXPECTED_SOLVES, True
        if only:
            columns = only.layout.copies * (only.tensor.shape[-1] if only.tensor.ndim > 1 else 1)
            solves, keeps = 1, only.is_tracked
        problem = Problem(n, columns, matrix.is_complex(), options.is_positive, solves)
        # The factors of a single matrix that are to last are the general path's.
        if members and (only or matrix.ndim > 2):
            route = choose_route(options.device, matrix.device, problem, members, options.precision)
        else:
            device = choose_device(options.device, matrix.device, problem, options.precision)
            route = Route(device, False)
        self._batch = Batch(matrix.detach().reshape(members, n, n), route, problem, options, keeps)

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
            return self._solve(_RightSide.of(b, self._matrix), trans, demand)

    @public_call
    def precondition(self, b: Any, *, trans: str = "N") -> Any:
        """Applies the factors once, as a preconditioner or for an inexact Newton step.

        Nothing is refined, checked or read back, so the result is only as good as the factors.
        A batch of small systems is solved in full, as that is one launch too.
        """
        with isolated(self._given):
            validate.check_choice("trans", trans, ("N", "T", "H"))
            demand = Demand(Stopwatch(False), refines=False)
            return self._solve(_RightSide.of(b, self._matrix), trans, demand)

    def __repr__(self) -> str:
        *leading, _, n = self._matrix.shape
        stack = f" for a batch of shape {tuple(leading)}" if leading else ""
        return f"<Factorization of order {n}{stack} on {self._batch.device}>"

    def as_linear_operator(self) -> Any:
        """Returns A⁻¹ as a ``LinearOperator``: CuPy's if A is a CuPy array, else SciPy's."""
        if self._matrix.ndim > 2:
            raise ValueError("a LinearOperator is one matrix, and A is a batch; factorize a member")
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

    def _solve(self, right_side: _RightSide, trans: str, demand: Demand) -> Any:
        (b, layout, is_tracked, found), matrix = right_side, self._matrix
        notes: list[tuple[SolveReport | None, np.ndarray | None]] = []

        def solver(columns: torch.Tensor, op: str) -> torch.Tensor:
            # Only A and its plain transpose are solved with; conjugates go on the vectors.
            columns = columns.detach().conj() if op in "HC" else columns.detach()
            # Later calls are for derivatives, which get no report.
            watch = Stopwatch(False) if notes else demand.watch
            asked = demand._replace(watch=watch, transposed=op in "TH")
            x, report, lost = self._batch.solve(columns, asked, layout, found)
            notes[:] = [(report, lost)]
            return x.conj().resolve_conj() if op in "HC" else x

        # A real A takes the real and imaginary parts of b as separate right-hand sides.
        splits = b.is_complex() and not matrix.is_complex()
        columns = b.to(self._batch.device, validate.wide_dtype(b if splits else matrix))
        columns = columns if b.ndim > 1 else columns[:, None]
        if splits:
            columns = torch.cat([columns.real, columns.imag], dim=-1)
        if is_tracked and self._kind != "torch":
            warn(
                f"b has a gradient, but x is a {self._kind} array as A is, so the gradient is "
                "dropped; pass torch.as_tensor(A) to keep it, or b.detach()",
                UserWarning,
            )
        if is_tracked:
            members = matrix.reshape(layout.members, *matrix.shape[-2:])
            x = DifferentiableSolve.apply(members, layout.fold(columns), solver, trans)
        else:
            x = solver(layout.fold(columns), trans)
        (report, lost), x = notes[0], layout.unfold(x, columns.shape[-1])
        if lost is not None:
            # Only now, so that a lost member's gradient is zero and spoils no other.
            is_lost = torch.from_numpy(layout.spread(lost)).to(x.device)
            x = x.masked_fill(is_lost[..., None, None], torch.nan)
        if splits:
            x = torch.complex(*x.tensor_split(2, dim=-1))
        x = as_kind((x if b.ndim > 1 else x[..., 0]).to(matrix.device), self._kind)
        return (x, report) if demand.watch.is_read else x
