"""A or its transpose, whichever is tall, with its columns scaled and the passes that read it."""

from collections.abc import Iterator

import numpy as np
import torch

from ssblast_gemm.runtime.arrays import wide_dtype
from ssblast_gemm.runtime.integers import round_up
from ssblast_gemm.runtime.memory import free_bytes
from ssblast_gemm.runtime.powers import MODERATE, times_power_of_two
from ssblast_gemm.runtime.progress import ProgressBars
from ssblast_gemm.solver.least_squares import kernels
from ssblast_gemm.solver.matrix.host_rows import HostRows, Reading
from ssblast_gemm.solver.matrix.passes import Passes
from ssblast_gemm.solver.matrix.placement import Route, describe, is_plain, wide_copy
from ssblast_gemm.solver.matrix.scaled import Scaled
from ssblast_gemm.solver.planning.costs import SMALLEST_LEFT_ON_HOST
from ssblast_gemm.solver.planning.least_squares import working_bytes
from ssblast_gemm.solver.refine.estimates import probe
from ssblast_gemm.solver.status import Breakdown, Code, check_finite

#: The size of a slab of rows on a CPU and on a GPU, and the fewest rows that make a good product.
_SLAB_BYTES, _FEWEST_ROWS = (4 << 20, 64 << 20), 1024


def sent(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copies a small array to the device, without waiting for the work that is queued there."""
    return torch.from_numpy(array).to(device, non_blocking=True)


def scaled_by(values: torch.Tensor, exponents: np.ndarray) -> torch.Tensor:
    """Multiplies by powers of two whose exponents are on the host."""
    if abs(exponents).max(initial=0) > 1022:
        return times_power_of_two(values, sent(exponents, values.device).long())
    return values * sent(np.ldexp(1.0, exponents), values.device)


class TallMatrix:
    """Stands for Â = B · diag(2^exponents), where B is A or, if A is wide, its transpose.

    Vectors are the rows of a tensor, as in all of the solver.
    """

    #: Of Â's columns: from ½ to 1, or 0, until ``scale_evenly``.
    norms: np.ndarray

    def __init__(self, given: torch.Tensor, route: Route, columns: int) -> None:
        """Puts A on the route's device if it fits beside that many right-hand sides."""
        assert route.device is not None
        self.device = device = route.device
        self.info, self.dtype = route.info or describe(device), wide_dtype(given)
        #: The GPU whose kernels run, or None for their twins.
        self.gpu = None if self.info.kernel_problem else device.index or 0
        self.is_transposed = len(given) < given.shape[1]
        entries = given.T if self.is_transposed else given
        self.host_rows = None
        self.m, self.n = m, n = entries.shape
        #: Long sums may lift a zero to this fraction of the largest singular value.
        self.noise = m * 2.0**-52
        size = m * n * self.dtype.itemsize
        needed = working_bytes(m, n, columns, self.dtype.itemsize)
        is_large = given.is_cpu and device.type == "cuda" and size >= SMALLEST_LEFT_ON_HOST
        # The last rung takes a second copy.
        if route.stays_on_host or (is_large and free_bytes(device) < 2 * size + needed):
            self.host_rows = HostRows(entries, device, self.dtype, ProgressBars(True))
            self.host_rows.leave_room(needed)
        elif entries.device != device:
            by_columns = entries.stride(0) == 1
            entries = wide_copy(entries.T, device).T if by_columns else wide_copy(entries, device)
        #: As they were given, unless they have been moved to the device.
        self.entries = entries
        rows = _SLAB_BYTES[device.type == "cuda"] // (n * self.dtype.itemsize)
        self.slab_rows = round_up(max(rows, _FEWEST_ROWS), 256)
        self.exponents, self._scales_strips = np.zeros(n, np.int32), False

    def survey(self, gram: torch.Tensor | None) -> bool:
        """Checks the entries and scales the columns. Raises Breakdown.

        ``gram`` is B's Gram matrix, which spares a pass. Returns whether that would be in range.
        """
        if gram is None:
            norms = self._column_norms(2)
        else:
            norms = np.sqrt(gram.diagonal().real.numpy(force=True))
        if not (is_moderate := 2.0**-MODERATE < norms.min() <= norms.max() < 2.0**MODERATE):
            # Squares may have left the range. Halves have a finite modulus.
            self._use(np.full(self.n, -1, np.int32), in_strips=True)
            largest = self._column_norms(np.inf)
            check_finite(Code.A_NOT_FINITE, largest.max())
            self._use(-np.frexp(largest)[1] - 1, in_strips=True)
            norms = self._column_norms(2)
        self.norms, exponents = np.frexp(norms)
        exponents = self.exponents - exponents
        # A zero column takes the scale of the largest.
        self._use(np.where(norms > 0, exponents, exponents[norms > 0].min(initial=2200)))
        return is_moderate

    def _column_norms(self, order: float) -> np.ndarray:
        norm = torch.linalg.vector_norm
        found = [norm(strip, order, dim=0) for _, strip in self.strips()]
        return (norm(torch.stack(found), order, dim=0) if found[1:] else found[0]).numpy(force=True)

    def _use(self, exponents: np.ndarray, in_strips: bool = False) -> None:
        """Takes the columns' scales. Moderate ones go on the vectors, and others on the strips."""
        self.exponents = exponents
        self._scales_strips = in_strips or abs(exponents).max() > MODERATE
        scales = np.ldexp(1.0, exponents * (not self._scales_strips))
        #: What the columns of a strip must still be multiplied by.
        self.scales = sent(scales, self.device)
        #: What ``check_unchanged`` has seen first at these scales.
        self._seen: torch.Tensor | None = None

    @property
    def units(self) -> np.ndarray:
        """What Â's columns must be multiplied by to give a multiple of B. The largest is 1."""
        return np.ldexp(1.0, self.exponents.min() - self.exponents)

    def scale_evenly(self) -> None:
        """Makes Â a multiple of B, as the shortest solution depends on the caller's units."""
        self.norms = self.norms * self.units
        self._use(np.full_like(self.exponents, self.exponents.min()))

    def strips(self, height: int | None = None) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yields runs of at most that many rows, in float64, each after its place."""
        entries = self.entries
        is_ready = is_plain(entries, self.device) and 1 in entries.stride()
        if self._scales_strips or not is_ready:
            height = min(height or self.m, self.slab_rows)
        streamed = self.host_rows and self.host_rows.strips(entries, Reading.KEPT_OR_SENT)
        for first, part in streamed or [(0, entries)]:
            for strip in part.split(height) if height else [part]:
                if not is_ready:
                    strip = strip.to(self.dtype).resolve_conj().resolve_neg()
                    strip = strip if 1 in strip.stride() else strip.contiguous()
                strip = scaled_by(strip, self.exponents) if self._scales_strips else strip
                yield slice(first, first + len(strip)), strip
                first += len(strip)

    def check_unchanged(self, product: torch.Tensor | None = None) -> None:
        """Raises Breakdown if −Â times the probe has moved by more than rounding since last time.

        Refinement forms that ``product`` anyway, while a checksum would take a pass of its own.
        """
        y = probe(self.n, self.dtype, self.device)
        product = self.sweep(y.new_zeros((1, self.m)), y)[0] if product is None else product
        if self._seen is None:
            self._seen = product.clone()
            return
        rounding = (self.n + 2) * 2.0**-51 * np.linalg.norm(self.norms) * y.norm()
        if not (product - self._seen).norm() <= rounding:
            raise Breakdown(Code.CHANGED)

    def sweep(self, c: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns r = c − Ây and Âᴴr, for contiguous vectors, from one pass if it can."""
        r, total, twin = torch.empty_like(c), None, Passes()
        for rows, strip in self.strips():
            own = r[:, rows]
            if self.gpu is not None and kernels.can_sweep(self.info, strip, len(y)):
                s = kernels.sweep(self.gpu, self.info, strip, self.scales, c[:, rows], y, own)
            else:
                scaled = Scaled(strip.T, self.scales)
                torch.sub(c[:, rows], twin.multiply(scaled, y, True), out=own)
                s = twin.accurate_product(scaled, own.conj_physical(), False).conj_physical()
            total = s if total is None else total.add_(s)
        assert total is not None
        return r, total
