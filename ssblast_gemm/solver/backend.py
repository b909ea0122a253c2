"""Makes the factorization that a rung of the plan names, with what the device has."""

from __future__ import annotations

import numpy as np
import torch

from ssblast_gemm.detect import DeviceInfo
from ssblast_gemm.runtime.integers import round_up
from ssblast_gemm.solver.factorization import lu
from ssblast_gemm.solver.factorization.factors import (
    Factors,
    LibraryCholesky,
    LibraryLu,
    LibraryQr,
    Transposed,
)
from ssblast_gemm.solver.factorization.twin import TwinOperations
from ssblast_gemm.solver.gpu.operations import GpuOperations
from ssblast_gemm.solver.gpu.passes import GpuPasses
from ssblast_gemm.solver.gpu.updates import runs_as_stored
from ssblast_gemm.solver.gpu.vectors import GpuVectors
from ssblast_gemm.solver.planning.costs import Approach, Problem
from ssblast_gemm.solver.planning.memory import MemoryGuard, free_bytes
from ssblast_gemm.solver.planning.plan import Method, Rung, best_case
from ssblast_gemm.solver.planning.precisions import FP32, FP64, Precision
from ssblast_gemm.solver.refinement.host_vectors import HostVectors
from ssblast_gemm.solver.refinement.vectors import Vectors
from ssblast_gemm.solver.report import warn_once
from ssblast_gemm.solver.scaling import equilibrate
from ssblast_gemm.solver.scaling.equilibrate import Equilibrated
from ssblast_gemm.solver.scaling.passes import Passes, take_hermitian_part
from ssblast_gemm.solver.validate import CHANGED

#: An upper bound on the packed operands and the scratch of a blocked factorization, for each row.
_SCRATCH_ROW_BYTES = 25_000


class Backend:
    """A on its device, with the kernels or their twins that work on it."""

    def __init__(self, matrix: torch.Tensor, info: DeviceInfo) -> None:
        self.matrix, self.info = matrix, info
        self._device = None if info.kernel_problem else matrix.device.index or 0
        self.passes, self.vectors = Passes(), Vectors() if matrix.is_cuda else HostVectors()
        if self._device is not None:
            self.passes = GpuPasses(self._device, matrix.is_complex())
            self.vectors = GpuVectors(self._device, matrix.is_complex())
        #: The names of the GEMM kernels that have run, as keys.
        self.kernels: dict[str, None] = {}
        #: What the report's reason should add about the latest factors.
        self.remark = ""
        #: See ``Plan.standby``.
        self.standby: tuple[Precision, ...] = ()
        #: The work array that the survey filled, until the first factorization takes it.
        self._filled: torch.Tensor | None = None
        self._checksum: np.ndarray | None = None

    def is_like(self, other: Backend) -> bool:
        """Tells whether the two matrices' factors take the same vectors."""
        ours, theirs = self.matrix, other.matrix
        return (ours.shape, ours.dtype, ours.device) == (theirs.shape, theirs.dtype, theirs.device)

    def remember_matrix(self) -> None:
        """Takes the checksum that ``check_unchanged`` compares with."""
        self._checksum = self.passes.checksum(self.matrix)

    def expect_check(self) -> None:
        """Lets the next pass over A take the checksum for ``check_unchanged``."""
        if self._checksum is not None:
            self.passes.expect_checksum(self.matrix)

    def check_unchanged(self) -> None:
        """Raises ValueError if A differs from what was remembered."""
        if self._checksum is None:
            return
        if not np.array_equal(self.passes.checksum(self.matrix), self._checksum):
            raise ValueError(CHANGED)

    def has_room_for_float64(self) -> bool:
        """Tells whether a float64 work array would leave as much memory free again."""
        needed = 2 * self.matrix.nbytes
        return free_bytes(self.matrix.device, needed) >= needed

    def equilibrate(
        self, problem: Problem, asked: Precision | None, fills_work: bool
    ) -> Equilibrated:
        """Checks and scales A, and may fill the work array that the first attempt likely wants."""
        likely, info = best_case(self.info, problem, asked), self.info
        could_have_kernels = info.has_tensor_cores and info.capability >= (7, 5)
        if (
            could_have_kernels
            and info.kernel_problem
            and likely.precision is not FP64
            and asked is not FP32
        ):
            warn_once(f"solving without the tensor-core kernels: {info.kernel_problem}")
        if fills_work and (likely.is_blocked or likely.precision is FP32):
            self._filled = self._new_work(likely)
        scale = equilibrate.equilibrate_positive if problem.is_positive else equilibrate.equilibrate
        return scale(self.matrix, self.passes, self._filled)

    def as_hermitian(self, matrix: Equilibrated) -> Equilibrated | None:
        """Returns A scaled for Cholesky, or None if it is not Hermitian with a leading diagonal."""
        found = equilibrate.as_hermitian(self.matrix, self.passes, matrix)
        if found is not matrix and found is not None:
            self._filled = None
        return found

    def rescale(self, matrix: Equilibrated) -> Equilibrated | None:
        """Scales A by a matching, if that is affordable and would change anything."""
        return equilibrate.by_matching(self.matrix, self.passes, matrix)

    def runs_as_stored(self, precision: Precision) -> bool:
        """Tells whether the GPU's kernels take the precision without widening it."""
        return self._device is None or runs_as_stored(self._device, precision)

    def _work_layout(self, approach: Approach) -> tuple[int, torch.dtype]:
        """Returns the work array's order, which is whole panels for the kernels, and its type."""
        dtype = self.matrix.dtype
        if not approach.precision.is_wide:
            dtype = torch.complex64 if dtype.is_complex else torch.float32
        panel = lu.panel_columns(dtype) if approach.is_blocked else 1
        return round_up(self.matrix.shape[0], panel), dtype

    def _new_work(self, approach: Approach) -> torch.Tensor:
        n, (size, dtype), precision = (
            self.matrix.shape[0],
            self._work_layout(approach),
            approach.precision,
        )
        scratch = _SCRATCH_ROW_BYTES * (1 + dtype.is_complex) if precision.storage else 0
        purpose = f"the {'float64' if precision.is_wide else 'low-precision'} factorization"
        with MemoryGuard(purpose, size * (size * dtype.itemsize + scratch), self.matrix.device):
            work = self.matrix.new_empty((size, size), dtype=dtype)
        if size > n:
            work[n:] = work[:n, n:] = 0
            work.diagonal()[n:] = 1
        return work

    def _filled_work(self, matrix: Equilibrated, approach: Approach) -> torch.Tensor:
        work, self._filled = self._filled, None
        if work is None or (work.shape[0], work.dtype) != self._work_layout(approach):
            del work
            work = self._new_work(approach)
            self.passes.fill(matrix.scaled, work)
        return work

    def factor(self, matrix: Equilibrated, rung: Rung) -> Factors:
        """Factors by the rung's first method.

        Raises Breakdown, as may the factors' ``check``. The library's float64 LU raises
        LinAlgError at a zero pivot, and its Cholesky NotDefinite.
        """
        precision, method, self.remark = rung.precision, rung.methods[0], ""
        if precision is FP64 and not rung.is_blocked:
            self._filled = None
            return self._factor_by_library(matrix, method)
        work = self._filled_work(matrix, rung.approach)
        if matrix.profile.is_asymmetric and method.is_cholesky:
            take_hermitian_part(work)
        if method is Method.SHIFTED:
            # About the 2-norm of the rounding errors, which is what moves the eigenvalues.
            work.diagonal().mul_(1 + 4 * precision.roundoff * (1 + matrix.profile.coupling))
        if not rung.is_blocked:
            # Row-major memory is the column-major transpose, which saves a pass.
            if method is Method.PIVOTED:
                return Transposed(LibraryLu(work.T, matrix.profile.largest))
            return Transposed(LibraryCholesky(work.T))
        job = lu.Job(
            precision, method, matrix.profile, rung.watch, matrix.row_sums, rung.sheds_digits
        )
        operations = (
            TwinOperations(work.cpu(), job)
            if self._device is None
            else GpuOperations(self._device, work, job, self.kernels, self.standby)
        )
        self.standby = ()  # they share the first attempt's type of work array
        inspection = lu.factor(operations, job)
        if operations.precision is not precision:
            self.remark = (
                f"; once its pivots had fallen, {precision} went on in {operations.precision}"
            )
        return operations.factors(inspection)

    def _factor_by_library(self, matrix: Equilibrated, method: Method) -> Factors:
        a = self.matrix
        with MemoryGuard("the float64 factorization", a.numel() * a.itemsize, a.device):
            if method is Method.CHOLESKY:
                # The transpose of a Hermitian matrix serves as well, and is quicker to write.
                rows = matrix.scaled.write_to(a.new_empty(a.shape))
                if matrix.profile.is_asymmetric:
                    take_hermitian_part(rows)
                return Transposed(LibraryCholesky(rows.T))
            columns = matrix.scaled.write_to(a.new_empty(a.shape).T)
            return (
                LibraryQr(columns)
                if method is Method.QR
                else LibraryLu(columns, matrix.profile.largest)
            )
