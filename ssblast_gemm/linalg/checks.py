"""Errors and warnings for work that does not go through the solver, in the solver's words."""

import cmath
import functools
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ssblast_gemm.runtime.tracking import any_marked, is_transforming
from ssblast_gemm.solver import report
from ssblast_gemm.solver.broadcast import Layout
from ssblast_gemm.solver.status import Code, Status, Verdict


def check_square(a: Any, name: str = "a") -> None:
    if a.ndim < 2:
        raise ValueError(f"{name} must be at least two-dimensional, but has shape {tuple(a.shape)}")
    if a.shape[-1] != a.shape[-2]:
        raise ValueError(f"{name} must be square, but has shape {tuple(a.shape)}")


def check_pivots(piv: Any, lu: Any, are_integers: bool) -> None:
    check_square(lu, "lu")
    if 0 in lu.shape:
        return
    if not are_integers or piv.shape != lu.shape[:-1]:
        raise ValueError(
            f"piv must be integers of shape {tuple(lu.shape[:-1])}, but is {piv.dtype} "
            f"with shape {tuple(piv.shape)}"
        )


def sum_is_finite(*arrays: Tensor) -> bool:
    """Tells with one wait that all entries are finite. A sum that overflows also gives False."""
    if arrays[0].is_cuda:
        return cmath.isfinite(functools.reduce(torch.add, map(torch.sum, arrays)).item())
    with np.errstate(all="ignore"):  # torch's threads would compete with those of SciPy's BLAS
        return cmath.isfinite(sum(each.numpy(force=True).sum() for each in arrays))


def refuse_nan(a: Tensor, name: str = "a") -> None:
    # A sum takes one pass and no memory. Only if it is not finite, that may be its own overflow.
    if any_marked(~a.detach().sum().isfinite()) and any_marked(~a.isfinite()):
        raise ValueError(f"{name} contains NaN or Inf")


class Failures:
    """Raises the first error among the members, or with ``gives_nan`` collects them all."""

    def __init__(self, layout: Layout, gives_nan: bool, names: str = "Ab") -> None:
        """``names`` has the letters by which the caller knows the matrix and the vectors."""
        self._layout, self._gives_nan = layout, gives_nan
        self._names = dict(zip("Ab", names, strict=True))
        self._status = Status(layout.members, layout.copies)

    def note(self, code: Code, marks: Tensor, figures: Tensor | None = None, *more: int) -> None:
        """Gives the code to what is marked: members, or members and their copies.

        The message quotes the first one's entry of ``figures``, and then ``more``.
        """
        found = marks.numpy(force=True)
        found = (found if found.ndim > 1 else found[:, None]) & ~self._status.lost
        members, copies = np.nonzero(found)
        if not len(members):
            return
        first = int(members[0]), int(copies[0])
        quoted = () if figures is None else (figures[first[: figures.ndim]].item(), *more)
        verdict = Verdict(code, quoted)
        if code >= Code.OVERFLOWS and not self._gives_nan:
            error = report.error(verdict, self._layout, *first, is_torch=True)
            # What follows a semicolon is advice about the arguments of ``solve``.
            words = str(error).partition(";")[0]
            raise type(error)(re.sub(r"\b[Ab]\b", lambda name: self._names[name[0]], words))
        self._status.note(verdict, code.is_lost(self._gives_nan), members, copies)

    def note_nan(self, a: Tensor, b: Tensor | None = None) -> None:
        """Looks for NaN and Inf in a stack of matrices, and in the columns of each copy."""
        largest = torch.linalg.vector_norm(_real(a).flatten(1), math.inf, 1)
        self.note(Code.A_NOT_FINITE, ~largest.isfinite(), largest)
        if b is not None and b.numel():
            largest = self.by_copy(_real(b).abs().amax((1, 3)))
            self.note(Code.B_NOT_FINITE, ~largest.isfinite(), largest)

    def note_zero_pivots(self, triangles: Tensor) -> None:
        is_zero = triangles.diagonal(0, 1, 2) == 0
        self.note(Code.SINGULAR, is_zero.any(1), is_zero.byte().argmax(1) + 1, is_zero.shape[1])

    def by_copy(self, of_columns: Tensor) -> Tensor:
        """Returns the largest figure among each copy's columns."""
        return of_columns.unflatten(1, (self._layout.copies, -1)).amax(2)

    def conclude(self) -> np.ndarray:
        """Gives the one warning, if any. Returns marks for the members and copies that get NaN."""
        report.warn_of(self._status, self._layout)
        return self._status.lost


def _real(values: Tensor) -> Tensor:
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values[..., None]


class _Opaque(torch.autograd.Function):
    @staticmethod
    def forward(check: Callable[..., None], *matrices: Tensor) -> None:
        check(*matrices)

    @staticmethod
    def setup_context(*_: Any) -> None:
        """Saves nothing, as the arguments are detached."""

    @staticmethod
    def vmap(_: Any, axes: Any, check: Callable[..., None], *matrices: Tensor) -> Any:
        return _Opaque.apply(check, *stacked(axes[1:], *matrices)), None


def stacked(axes: tuple[int | None, ...], *matrices: Tensor) -> list[Tensor]:
    """Brings ``vmap``'s axis to the front of stacks of matrices, so that they still broadcast."""
    pairs = zip(matrices, axes, strict=True)
    moved = [each[None] if axis is None else each.movedim(axis, 0) for each, axis in pairs]
    ndim = max(each.ndim for each in moved)
    return [each[(slice(None), *[None] * (ndim - each.ndim))] for each in moved]


def check_values(check: Callable[..., None], *matrices: Tensor) -> None:
    """Runs a check on the values of stacks of matrices, which ``torch.func`` would hide."""
    apply = _Opaque.apply if is_transforming() else _Opaque.forward
    apply(check, *(each.detach() for each in matrices))
