"""The small route on a GPU: one launch of kernels/small/solve.cuh, or several if it is long."""

import functools
from ctypes import Structure, c_int, c_longlong, c_void_p
from typing import NamedTuple

import numpy as np
import torch

from ssblast_gemm.detect import describe_gpu
from ssblast_gemm.runtime import KernelSource, Launch, current_stream, load_kernel, struct_of
from ssblast_gemm.runtime.memory import MemoryGuard
from ssblast_gemm.solver.gpu.params import LimitsParams, addresses, limits_params
from ssblast_gemm.solver.gpu.sources import Function
from ssblast_gemm.solver.planning.costs import Problem
from ssblast_gemm.solver.small.codes import DeviceCodes, HostCodes
from ssblast_gemm.solver.small.findings import HISTORY, Findings, Stack, unit_probe
from ssblast_gemm.solver.small.teams import MOST_THREADS, Arrangement, Team, arrange
from ssblast_gemm.solver.status import Code, Limits

SmallParams = struct_of(
    "SmallParams",
    (c_void_p, "a b x probe start work scratch kept_rows kept_members figures codes"),
    (c_longlong * 3, "a_strides b_strides"),
    (LimitsParams, "limits"),
    (c_int, "first_job end_job"),
    (c_int, "n columns groups pitch block team_blocks shared_bytes scratch_bytes"),
    (c_int, "is_factored transposed"),
)
#: The sizes of solve.cuh's KeptRow and KeptMember.
_KEPT_ROW_BYTES, _KEPT_MEMBER_BYTES = 32, 48


@functools.cache
def kernel_source(team: Team, is_positive: bool) -> KernelSource:
    """Returns the kernel for a team. It serves any n that the team can take."""
    method = "cholesky" if is_positive else "lu"
    scope = f"solver::small::Scope::k{team.scope.name.title()}"
    arguments = f"{str(is_positive).lower()}, {team.strip}, {scope}"
    variant = {f"{method}_{team.scope.name.lower()}_{team.strip}": arguments}
    function = Function("small/solve", "solve_small", SmallParams, MOST_THREADS, resident=1)
    field = torch.complex64 if team.is_complex else torch.float32
    source = function.kernel(field, team.head_bytes, **variant).source
    assumed = (
        f"static_assert(solver::kChanged == {Code.CHANGED.value});\n"
        f"static_assert(solver::kHistoryFigure == {HISTORY});\n"
        f"static_assert(sizeof(solver::KeptRow) == {_KEPT_ROW_BYTES});\n"
        f"static_assert(sizeof(solver::KeptMember) == {_KEPT_MEMBER_BYTES});\n"
    )
    return source._replace(text=source.text + assumed)


@functools.cache
def _host_codes() -> HostCodes:
    return HostCodes()


@functools.cache  # a caller's CUDA graph may hold its address
def _lasting_probe(device: torch.device, n: int, is_complex: bool) -> torch.Tensor:
    return torch.from_numpy(unit_probe(n, is_complex)).to(device)


class _Launch(NamedTuple):
    """All of a launch that its shape decides, so that a small solve spends no time on it."""

    plan: Arrangement
    members: int
    #: With no array but the probe.
    arguments: Structure
    launch: Launch


@functools.lru_cache(maxsize=256)
def _launch_for(
    device: torch.device,
    shape: tuple[int, ...],
    strides: tuple[tuple[int, ...], tuple[int, ...]],
    kind: tuple[bool, bool, bool],
    limits: Limits,
) -> _Launch:
    """Takes b's shape, A's and b's strides, and whether A is complex, positive and kept."""
    is_complex, is_positive, keeps = kind
    of_a, of_b = strides
    index = device.index or 0
    members, n, columns = shape if len(shape) == 3 else (1, *shape, 1)[:3]
    problem = Problem(n, columns, is_complex, is_positive)
    plan = arrange(describe_gpu(index), problem, members, keeps)
    arguments = SmallParams(
        probe=_lasting_probe(device, n, problem.is_complex).data_ptr(),
        a_strides=(0, *of_a)[-3:],
        b_strides=of_b if len(shape) == 3 else (0, *of_b),
        limits=limits_params(limits),
        n=n,
        columns=problem.columns,
        end_job=plan.jobs_in_launch,
        groups=plan.groups,
        pitch=plan.pitch,
        block=plan.block,
        team_blocks=plan.blocks,
        shared_bytes=plan.shared_bytes,
        scratch_bytes=plan.scratch_bytes,
    )
    launch = load_kernel(kernel_source(plan.team, is_positive), index).prepare(
        arguments,
        grid=plan.teams // plan.teams_in_block * plan.blocks,
        threads=plan.threads,
        shared_bytes=plan.shared_bytes * plan.teams_in_block,
        cooperative=plan.blocks > 1,
    )
    return _Launch(plan, members, arguments, launch)


class KernelStack(Stack):
    """Matrices on a GPU."""

    #: The work arrays, and what goes with their rows and their members.
    _kept: tuple[torch.Tensor, ...] = ()

    def queue(
        self, b: torch.Tensor, transposed: bool, limits: Limits
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Solves with no wait, and returns x and each member's code."""
        codes = DeviceCodes(b.device)
        x, of_jobs = self.solve(b, transposed, limits, False, codes).x, codes.bytes[1:]
        return x, of_jobs if len(of_jobs) == len(b) else of_jobs.view(len(b), -1).amax(1)

    def solve(
        self,
        b: torch.Tensor,
        transposed: bool,
        limits: Limits,
        wants_figures: bool,
        on_device: DeviceCodes | None = None,
    ) -> Findings:
        a, is_factored = self.matrices, bool(self._kept)
        device, kind = a.device, (a.is_complex(), self.is_positive, self.keeps)
        known = _launch_for(device, b.shape, (a.stride(), b.stride()), kind, limits)
        plan, members, arguments, launch = known
        index = device.index or 0
        if self.keeps and not is_factored and plan.groups > 1:
            # Several teams will read each member's factors, so one makes them first.
            no_columns = (b[:, None] if b.ndim == 1 else b)[..., :0]
            unfit = self.solve(no_columns, False, limits, False).codes
            found = self.solve(b, transposed, limits, wants_figures)
            if unfit is None or found.codes is None:
                return found if unfit is None else found._replace(codes=unfit)
            return found._replace(codes=np.maximum(unfit, found.codes))

        p, codes = SmallParams.from_buffer_copy(arguments), on_device or _host_codes()
        x = torch.empty_like(b, memory_format=torch.contiguous_format)
        p.a, p.b, p.x = a.data_ptr(), b.data_ptr(), x.data_ptr()
        if self.start is not None:
            p.start = self.start.data_ptr()
        p.is_factored, p.transposed = is_factored, transposed
        jobs = members * plan.groups
        p.codes = codes.address_for(jobs)
        if not plan.is_work_shared:
            work = self._kept or self._allocate(plan, members)
            p.work, p.kept_rows, p.kept_members = addresses(*work)
        if plan.blocks > 1:
            scratch = a.new_zeros(plan.teams * plan.scratch_bytes, dtype=torch.uint8)
            p.scratch = scratch.data_ptr()
        if wants_figures:
            width = HISTORY + p.limits.most_steps
            figures = a.new_zeros((members, plan.groups, width), dtype=torch.float64)
            p.figures = figures.data_ptr()
        stream = current_stream(index)
        while True:
            launch.with_params(p)(stream)
            # Each is waited for, since Windows times launches that are queued together as one.
            of_jobs = codes.collect(jobs, index, stream)
            if p.end_job == jobs:
                break
            p.first_job, p.end_job = p.end_job, min(p.end_job + plan.jobs_in_launch, jobs)

        of_members = None if of_jobs is None else of_jobs.reshape(members, plan.groups).max(1)
        return Findings(x, of_members, figures.amax(1) if wants_figures else None)

    def _allocate(self, plan: Arrangement, members: int) -> tuple[torch.Tensor | None, ...]:
        """Returns the work arrays, and what goes with them if they are kept."""
        a = self.matrices
        elements = (members if self.keeps else plan.teams) * plan.size * plan.pitch
        with MemoryGuard("the float64 factorization", elements * a.itemsize, a.device):
            work = a.new_empty(elements)
            if not self.keeps:
                return work, None, None
            sizes = members * plan.size * _KEPT_ROW_BYTES, members * _KEPT_MEMBER_BYTES
            self._kept = work, *(a.new_empty(size, dtype=torch.uint8) for size in sizes)
        return self._kept
