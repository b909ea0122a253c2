"""Factors and solves with no wait for the GPU, as ``solve_ex`` does.

Nothing can be decided from the data, so every step that some matrix needs is always taken.
"""

import torch

from ssblast_gemm.detect import DeviceInfo, describe_gpu
from ssblast_gemm.runtime.arrays import wide_dtype
from ssblast_gemm.solver.broadcast import Layout
from ssblast_gemm.solver.factor.blocked import Job, Looks
from ssblast_gemm.solver.gpu.passes import GpuPasses
from ssblast_gemm.solver.gpu.program import Program
from ssblast_gemm.solver.gpu.rounds import Shape
from ssblast_gemm.solver.matrix.equilibrate import Scales
from ssblast_gemm.solver.matrix.matrix import Matrix
from ssblast_gemm.solver.matrix.placement import Route, is_plain, wide_copy
from ssblast_gemm.solver.planning.costs import Problem, Profile
from ssblast_gemm.solver.planning.ladder import Schedule
from ssblast_gemm.solver.planning.methods import CHOLESKY, LU
from ssblast_gemm.solver.planning.plan import Patience, as_run
from ssblast_gemm.solver.planning.precisions import FP64, Precision
from ssblast_gemm.solver.small.kernel import KernelStack
from ssblast_gemm.solver.small.route import suits_gpu
from ssblast_gemm.solver.status import Code, limits_for
from ssblast_gemm.solver.validate import Request

#: A is never copied to scale it, so a product's terms must stay in range under a row's scale.
_LARGEST_EXPONENT = 960
#: What balancing leaves of any matrix.
_PROFILE = Profile(coupling=1e3, diagonal_leads=False)
_COLUMNS_IN_PROGRAM = 63


def gpu_for(a: torch.Tensor, route: Route) -> DeviceInfo | None:
    """Returns the GPU that holds A, if its kernels can solve there."""
    if route.spread or route.device not in (None, a.device) or not a.numel():
        return None
    info = route.info or (describe_gpu(a.device.index) if a.is_cuda else None)
    return info if info and not info.kernel_problem else None


def _schedule(precision: Precision, is_positive: bool) -> Schedule:
    """Returns a schedule whose ``expected_steps`` are all the rounds that there will be."""
    if precision is FP64:
        return Schedule(is_exact=True, is_plain=True, patience=Patience(4), expected_steps=4)
    rounds = 16 if precision.is_general else 40
    return Schedule(
        patience=Patience(rounds - 4, rounds),
        checks_definiteness=is_positive,
        roundoff=precision.roundoff,
        expected_steps=rounds,
    )


class _BlockedMember:
    """One matrix with its scales, its survey and its factors, all on the device."""

    def __init__(
        self, a: torch.Tensor, gpu: DeviceInfo, problem: Problem, precision: Precision
    ) -> None:
        is_positive = problem.is_positive
        self._limit = _LARGEST_EXPONENT >> is_positive
        passes = GpuPasses(a.device.index or 0, problem.is_complex, self._limit)
        self._matrix = matrix = Matrix(a, Route(a.device), problem, precision, passes, gpu)
        self._checksum = passes.checksum(matrix.entries) if problem.is_lasting else None
        job = Job(precision, CHOLESKY if is_positive else LU, _PROFILE, looks=Looks.NEVER)
        self._program = Program(matrix, Scales.DIAGONAL if is_positive else Scales.BLIND, job)
        self._schedule = _schedule(precision, is_positive)

    def solve(self, b: torch.Tensor, transposed: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Solves for the rows of b. Returns x, and the worst code of any row."""
        transposed, factors = transposed != self._matrix.is_transposed, self._program.factors
        solutions, codes, limits = [], [], limits_for(b.shape[1], None)
        for some in b.contiguous().split(_COLUMNS_IN_PROGRAM):
            rounds = self._program.rounds(
                self._matrix.entries,
                Shape(len(some), True, transposed, False, self._schedule, limits),
                work=factors.work.data_ptr(),
                work_pitch=factors.work.stride(0),
                is_work_wide=factors.real_bytes == 8,
                largest_exponent=self._limit,
            )
            solutions.append(rounds.queue(some, self._schedule.expected_steps))
            rounds.estimate()
            rounds.conclude()
            codes.append(rounds.codes.amax(0, keepdim=True))
        code = codes[0] if len(codes) == 1 else torch.cat(codes).amax(0, keepdim=True)
        if self._checksum is not None:
            has_changed = self._matrix.passes.checksum(self._matrix.entries) != self._checksum
            code.masked_fill_(has_changed.any(), Code.CHANGED.value)
        return solutions[0] if len(solutions) == 1 else torch.cat(solutions), code


class UnwatchedFactors:
    """The factors of a matrix or a stack, of which the host knows nothing."""

    def __init__(
        self,
        stacks: list[torch.Tensor],
        gpu: DeviceInfo,
        request: Request,
        columns: int,
        keeps: bool,
    ) -> None:
        """``stacks`` are A's members in order, and ``keeps`` whether there will be more solves."""
        a, precision = stacks[0], as_run(gpu, request.precision or FP64)
        self._device, self._dtype = a.device, wide_dtype(a)
        problem = Problem(a.shape[-1], columns, a.is_complex(), request.is_positive)
        is_small = request.route.is_small
        is_small = suits_gpu(gpu, problem, len(a), None) if is_small is None else is_small
        self._small, self._unfit = None, None
        self._members: list[_BlockedMember] = []
        if is_small and precision is FP64 and len(stacks) == 1:
            a = a if is_plain(a, a.device) else wide_copy(a, a.device)
            self._small = KernelStack(a, request.is_positive, keeps)
            self._limits = limits_for(problem.n, None, has_margin=True)
            if keeps:  # kept factors are not judged again
                self._unfit = self._small.queue(a[..., :0], False, self._limits)[1]
        else:
            options = gpu, problem._replace(solves=1 + keeps), precision
            self._members = [_BlockedMember(each, *options) for some in stacks for each in some]

    def solve(self, b: torch.Tensor, layout: Layout, op: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Solves op(A) x = b. Returns x, and a code for each entry of its leading axes."""
        given, is_bad = b, None
        if layout.copies > 1:  # they are columns of one member, and must not spoil each other
            is_bad = ~b.isfinite().flatten(-2).all(-1)
            b = b.masked_fill(is_bad[..., None, None], 0)
        columns = layout.stacked(layout.fold(b, self._dtype, self._device, op))
        if self._small:
            x, codes = self._small.queue(columns, op in "TH", self._limits)
            codes = codes if self._unfit is None else codes.maximum(self._unfit)
        else:
            pairs = zip(self._members, columns, strict=True)
            solved = [member.solve(own.T, op in "TH") for member, own in pairs]
            rows, each = zip(*solved, strict=True)
            x = rows[0][None] if len(rows) == 1 else torch.stack(rows)
            codes = each[0] if len(rows) == 1 else torch.cat(each)
            x = x.mT
        codes = layout.spread(codes.int()[:, None].expand(-1, layout.copies))
        if is_bad is not None:
            codes = codes.masked_fill(is_bad.to(self._device), Code.B_NOT_FINITE.value)
        x = layout.unfold(x, given, op)
        is_lost = codes.bool().view(codes.shape + (1,) * (x.ndim - codes.ndim))
        return x.masked_fill_(is_lost, complex("nan+nanj") if x.is_complex() else torch.nan), codes
