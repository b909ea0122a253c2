"""Makes the factorization that a rung of the plan names, with what the device has."""

from __future__ import annotations

import math

import torch

from ssblast_gemm.detect import DeviceInfo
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
from ssblast_gemm.solver.gpu.vectors import GpuVectors
from ssblast_gemm.solver.planning.costs import ROUNDOFF
from ssblast_gemm.solver.planning.placement import memory_for
from ssblast_gemm.solver.planning.plan import Method
from ssblast_gemm.solver.refinement.host_vectors import HostVectors
from ssblast_gemm.solver.refinement.vectors import Vectors
from ssblast_gemm.solver.scaling.equilibrate import Equilibrated
from ssblast_gemm.solver.scaling.passes import Passes

#: An upper bound on the packed operands and the scratch of a blocked factorization, for each row.
_SCRATCH_ROW_BYTES = 20_000


class Backend:
    def __init__(self, matrix: torch.Tensor, info: DeviceInfo, is_blocked: bool) -> None:
        """``is_blocked`` says whether the low precisions to come are the library's own."""
        self._matrix, self._is_blocked = matrix, is_blocked
        self._device = None if info.kernel_problem else matrix.device.index or 0
        self.passes, self.vectors = Passes(), Vectors() if matrix.is_cuda else HostVectors()
        if self._device is not None:
            self.passes = GpuPasses(self._device, matrix.is_complex())
            self.vectors = GpuVectors(self._device, matrix.is_complex())
        #: The names of the GEMM kernels that have run, as keys.
        self.kernels: dict[str, None] = {}
        #: See ``Plan.standby``.
        self.standby: tuple[str, ...] = ()
        self._filled: torch.Tensor | None = None

    def reserve_work(self) -> torch.Tensor:
        """The float32 array for the first attempt, which the caller's survey of A fills."""
        self._filled = self._new_work(self._is_blocked)
        return self._filled

    def _new_work(self, padded: bool) -> torch.Tensor:
        n, is_complex = len(self._matrix), self._matrix.is_complex()
        panel = lu.panel_columns(is_complex) if padded else 1
        size = math.ceil(n / panel) * panel
        dtype = torch.complex64 if is_complex else torch.float32
        needed = size * (size * dtype.itemsize + _SCRATCH_ROW_BYTES * (1 + is_complex) * padded)
        with memory_for("the low-precision factorization", needed, self._matrix.device):
            work = self._matrix.new_empty((size, size), dtype=dtype)
        if size > n:
            work[n:] = work[:n, n:] = 0
            work.diagonal()[n:] = 1
        return work

    def factor(self, matrix: Equilibrated, precision: str, method: Method) -> Factors:
        """May raise Breakdown, as may the factors' ``check``; in float64, LinAlgError."""
        work, self._filled = self._filled, None
        if precision == "fp64":
            del work
            return self._factor_wide(matrix, method)
        if work is None:
            work = self._new_work(padded=precision != "fp32")
            self.passes.survey(matrix.scaled, matrix.exponents, work)
        if method is Method.SHIFTED:
            # About the 2-norm of the rounding errors, which is what moves the eigenvalues.
            shift = 4 * ROUNDOFF[precision] * (1 + matrix.profile.coupling)
            work.diagonal().mul_(1 + shift)
        if precision == "fp32":
            # Row-major memory is the column-major transpose, which saves a pass.
            if method is Method.PIVOTED:
                return Transposed(LibraryLu(work.T, matrix.profile.largest))
            return Transposed(LibraryCholesky(work.T))
        if self._device is None:
            twin = TwinOperations(work.cpu(), precision, method, matrix.profile)
            lu.factor(twin, method).check()
            return twin
        operations = GpuOperations(
            self._device, work, precision, method, matrix.profile, self.kernels, self.standby
        )
        return operations.factors(lu.factor(operations, method))

    def _factor_wide(self, matrix: Equilibrated, method: Method) -> Factors:
        a = self._matrix
        with memory_for("the float64 factorization", a.numel() * a.itemsize, a.device):
            columns = matrix.scaled.write_to(a.new_empty(a.shape).T)
            if method is Method.QR:
                return LibraryQr(columns)
            if method is Method.CHOLESKY:
                return LibraryCholesky(columns)
            return LibraryLu(columns, matrix.profile.largest)
