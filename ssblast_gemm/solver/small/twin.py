"""The small route on the CPU, for many members at once. It is the kernel's twin."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from ssblast_gemm.solver.matrix.passes import Passes
from ssblast_gemm.solver.matrix.scaled import slices
from ssblast_gemm.solver.small.findings import (
    CONDITION,
    FORWARD_ERROR,
    HISTORY,
    STEPS,
    Findings,
    Stack,
    unit_probe,
)
from ssblast_gemm.solver.small.twin_factors import ScaledFactors, largest
from ssblast_gemm.solver.status import (
    LIMITS,
    UNIT_ROUNDOFF,
    Code,
    Figure,
    Figures,
    Limits,
    hidden_error,
    judge,
)

#: Members are taken in chunks of about this many entries, whose temporaries stay in the cache.
_CHUNK_ENTRIES = 1 << 17
#: Columns are taken in slabs of so many entries of b, but of no fewer than so many columns.
_SLAB_ENTRIES, _NARROWEST_SLAB = 1 << 16, 512
#: Larger matrices are factored singly: torch's batched LU can hang on them in a threaded MKL.
_LARGEST_STACKED = 128


def chunks(members: int, n: int, columns: int) -> Sequence[slice]:
    """Splits the members into runs that are worked on together."""
    step = max(1, _CHUNK_ENTRIES // (n * (n + 4 * columns))) if n <= _LARGEST_STACKED else 1
    return slices(members, step)


def _slabs(members: int, n: int, columns: int) -> Sequence[slice]:
    """Splits a chunk's columns. There is a slab even if there are none, to judge the factors."""
    step = max(_SLAB_ENTRIES // n, _NARROWEST_SLAB) // members or 1
    return slices(columns or 1, step)


def _all(marks: Figure) -> bool:
    """Tells whether every mark is set, in a fraction of the time that NumPy's ``all`` takes."""
    return bool(marks) if marks.size == 1 else np.count_nonzero(marks) == marks.size


class TwinStack(Stack):
    """A stack of matrices on the CPU, which LAPACK factors."""

    _kept: Sequence[tuple[slice, ScaledFactors]] = ()

    def _take_checksum(self) -> bytes:
        return Passes().checksum(self.matrices.flatten(0, -2).contiguous()).numpy().tobytes()

    def _factor(self, a: np.ndarray, columns: int) -> Iterator[tuple[slice, ScaledFactors]]:
        for chunk in chunks(len(a), a.shape[1], columns):
            start = None if self.start is None else self.start[chunk, None].numpy()
            yield chunk, ScaledFactors(a[chunk], self.is_positive, start)

    def solve(
        self, b: torch.Tensor, transposed: bool, limits: Limits, wants_figures: bool
    ) -> Findings:
        a, given = self.matrices.numpy(force=True), b.numpy(force=True)
        x = solutions = np.empty(given.shape, a.dtype)
        if a.ndim == 2:
            a, given, solutions = a[None], *(v.reshape(1, len(a), -1) for v in (given, x))
        members, n, columns = given.shape
        if self.keeps and not self._kept:
            self._checksum = self._take_checksum()
        elif self.keeps and self._take_checksum() != self._checksum:
            return Findings(torch.from_numpy(x), np.full(members, Code.CHANGED, np.uint8), None)
        probe = unit_probe(n, a.dtype.kind == "c")
        figures = np.zeros((members, HISTORY + limits.most_steps)) if wants_figures else None
        codes = None
        with np.errstate(all="ignore"):
            parts = self._kept or self._factor(a, columns)
            if self.keeps:
                parts = self._kept = list(parts)
            for chunk, factors in parts:
                own = None if figures is None else figures[chunk].copy()
                systems = _Systems(factors, transposed, probe, limits, own)
                for slab in _slabs(len(factors.scaled), n, columns):
                    rows, own_codes = systems.solve(given[chunk, :, slab].swapaxes(1, 2))
                    solutions[chunk, :, slab] = rows.swapaxes(1, 2)
                    if np.count_nonzero(own_codes):
                        codes = np.zeros(members, np.uint8) if codes is None else codes
                        worst_codes = np.reshape(own_codes, (len(rows), -1)).max(1)
                        codes[chunk] = np.maximum(codes[chunk], worst_codes)
                    if figures is not None and own is not None:
                        np.maximum(figures[chunk], own, out=figures[chunk])
        worst = None if figures is None else torch.from_numpy(figures)
        return Findings(torch.from_numpy(x), codes, worst)

    def precondition(self, b: torch.Tensor, transposed: bool) -> torch.Tensor | None:
        if self.matrices.ndim > 2 or self.unfit is not None or not self._kept:
            return None
        ((_, factors),) = self._kept
        before, after = factors.oriented(transposed)
        with np.errstate(all="ignore"):
            rows = b.numpy(force=True).reshape(1, before.size, -1).swapaxes(1, 2)
            rows = factors.solve(rows * before, transposed) * after
        return torch.from_numpy(rows.swapaxes(1, 2))


class _Systems:
    """The scaled systems Â y = b̂ of a chunk, or their transposes."""

    def __init__(
        self,
        factors: ScaledFactors,
        transposed: bool,
        probe: np.ndarray,
        limits: Limits,
        figures: np.ndarray | None,
    ) -> None:
        """``figures`` is filled in by each solve, if it is given."""
        self._factors, self._transposed, self._probe = factors, transposed, probe
        self._limits, self._figures = limits, figures
        matrix, n = factors.scaled, len(probe)
        # Numbers with this few leading bits have exact dot products, as in extended.py.
        bits = (48 - n.bit_length()) // 2
        self._rounder = 2.0 ** (53 - bits) * (1 + 1j if matrix.dtype.kind == "c" else 1)
        # One allocation, which malloc keeps for the next solve. Three would be faulted in again,
        # which doubles a solve's time from n = 300.
        room, head, tail = np.empty((3, *matrix.shape), matrix.dtype)
        sizes = np.abs(matrix, out=np.ndarray(matrix.shape, np.float64, room))
        np.add(matrix, self._rounder, out=head)
        head -= self._rounder
        np.subtract(matrix, head, out=tail)
        self._rows, self._columns = factors.oriented(transposed)
        # Vectors are rows, so they multiply the operator's transpose.
        parts = (part if transposed else part.swapaxes(1, 2) for part in (sizes, head, tail))
        self._sizes, self._head, self._tail = parts
        self._norm = largest(factors.multiply(np.sign(self._columns), self._sizes))

    def solve(self, b: np.ndarray) -> tuple[np.ndarray, Figure]:
        """Returns x, and the code of each of its vectors."""
        factors, limits = self._factors, self._limits
        first = np.empty((len(b), b.shape[1] + 1, b.shape[2]), b.dtype)
        first[:, 0] = self._probe
        scaled_b = np.multiply(b, self._rows, out=first[:, 1:])
        first = factors.solve(first, self._transposed)

        # Pivots that have grown make the factors that much less like A.
        norm, rough = np.maximum(self._norm, factors.largest_pivot), largest(abs(first[:, :1]))
        condition = rough * norm
        if self._figures is not None or not _all(condition <= limits.rough_condition):
            inverse_norm = np.maximum(rough, factors.inverse_norm(first[:, :1], self._transposed))
            condition = np.where(
                condition <= limits.rough_condition, condition, inverse_norm * norm
            )
            self._record(CONDITION, inverse_norm * self._norm)
        is_sure = ~factors.has_broken_down & (factors.asymmetry <= limits.asymmetry)
        x, errors = b, ()
        if b.size:
            is_sure = is_sure & (condition < limits.condition)
            y, r, terms, is_sure = self._refine(scaled_b, first[:, 1:], is_sure)
            if not _all(is_safe := terms >= limits.smallest_terms):
                is_sure = is_sure & (is_safe | (b == 0)).all(2, keepdims=True)
            x, errors = y * self._columns, self._errors(abs(y), r, terms, rough, is_sure)
        codes = judge(Figures(condition, 0.0, factors.largest_pivot, 0.0, 0.0, *errors), limits)
        return x, codes if _all(is_sure) else np.maximum(codes, ~is_sure * Code.UNSURE.value)

    def _record(self, places: int | slice, values: Figure) -> None:
        """Notes each member's worst, for the report."""
        if self._figures is not None:
            self._figures.T[places] = np.reshape(values, (len(self._figures), -1)).max(1)

    def _residual(self, b: np.ndarray, y: np.ndarray, largest_y: Figure) -> np.ndarray:
        """Returns b̂ − Ây with about 20 bits more than float64."""
        rounder = largest_y * self._rounder
        leading, times = y + rounder - rounder, self._factors.multiply
        rest = times(y - leading, self._head) + times(y, self._tail)
        return (b - times(leading, self._head)) - rest

    def _backward_error(self, r: np.ndarray, y: np.ndarray) -> Figure:
        """Returns the backward error, as scaled or as given if that is larger, from |r| and |y|."""
        down = 1 / self._rows
        down /= largest(down)
        given_norm = largest(self._factors.multiply(1 / self._columns, self._sizes) * down)
        given = largest(r * down) / largest(y * self._columns) / given_norm
        largest_r = largest(r)
        return np.where(largest_r == 0, 0, np.maximum(largest_r / largest(y) / self._norm, given))

    def _refine(self, b: np.ndarray, y: np.ndarray, is_fine: Figure) -> tuple[Figure, ...]:
        """Refines as refine.cuh does. Returns y, |r|, |Â||y| + |b̂|, and which have converged."""
        limits, goes_on, has_converged = self._limits, is_fine, np.False_
        correction, componentwise, steps = None, np.inf, 0
        for step in range(1, limits.most_steps + 1):
            sizes = abs(y)
            largest_y = largest(sizes)
            residual = self._residual(b, y, largest_y)
            if self._figures is not None:
                self._record(STEPS, steps := steps + goes_on)
                error = self._backward_error(abs(residual), sizes)
                self._record(slice(HISTORY + step - 1, None), error)
            if step >= limits.fewest_steps:
                r, last = abs(residual), componentwise
                terms = self._factors.multiply(sizes, self._sizes) + abs(b)
                componentwise = largest(r / np.maximum(terms, limits.smallest_terms))
                # |b̂| is about |Â||y| at most, so this meets the bound under every scaling.
                meets = componentwise <= min(
                    limits.backward_error / 2.01, LIMITS.componentwise_goal
                )
                if not _all(meets):
                    error = self._backward_error(r, sizes)
                    has_stalled = self._has_even_columns() & (componentwise > last / 2)
                    is_polished = has_stalled | (componentwise <= limits.componentwise_goal)
                    meets = meets | (is_polished & (error <= limits.backward_error))
                    goes_on = goes_on & (error < 1)
                if correction is not None:
                    meets = meets & (largest(abs(correction)) <= limits.correction * largest_y)
                has_converged, goes_on = has_converged | (goes_on & meets), goes_on & ~meets
                if _all(~goes_on):
                    break
            correction = self._factors.solve(residual, self._transposed)
            y = y + correction if _all(goes_on) else np.where(goes_on, y + correction, y)
        return y, r, terms, has_converged

    def _has_even_columns(self) -> Figure:
        return largest(self._columns) * largest(1 / self._columns) <= self._limits.even_scales

    def _errors(
        self, y: np.ndarray, r: np.ndarray, terms: np.ndarray, rough: Figure, is_sure: Figure
    ) -> tuple[Figure, ...]:
        """Returns the forward error, what it may hide, and x's size, given magnitudes.

        The error is estimated only for a report, or where the cheap bound is too large.
        """
        limits, factors = self._limits, self._factors
        largest_y, largest_x, top = largest(y), largest(y * self._columns), largest(self._columns)
        unit, is_zero = largest_y / largest_x * top, largest_y == 0
        doubt = largest(r) / largest_y + 2 * UNIT_ROUNDOFF * self._norm
        bound = doubt * unit * rough * limits.probe_safety
        bound, largest_x = np.where(is_zero, 0, bound), np.where(is_zero, 1, largest_x)
        is_small = bound <= limits.forward_error
        if self._figures is None and _all(is_small | ~is_sure):
            return bound, 0.0, largest_x
        weights = (r + UNIT_ROUNDOFF * terms) / largest_y + limits.underflow
        start = factors.solve(self._probe * weights, self._transposed)
        errors = factors.inverse_norm(start, self._transposed, weights, self._columns / top) * unit
        self._record(FORWARD_ERROR, np.where(is_zero, 0, errors))
        hidden = hidden_error(bound, unit, UNIT_ROUNDOFF * rough * self._norm)
        return np.where(is_small, bound, errors), np.where(is_small, 0, hidden), largest_x
