"""Shares a batch out among a GPU's threads, and predicts its time. Pure functions of plain data."""

from __future__ import annotations

import enum
import functools
import math
from typing import NamedTuple

from ssblast_gemm.detect import DeviceInfo
from ssblast_gemm.runtime.integers import ceil_div, round_up
from ssblast_gemm.solver.planning.costs import Problem

#: At 128 registers a thread, this is also what one SM holds.
MOST_THREADS = 512
LARGEST_ORDER = 4096
_MOST_BLOCKS = 16
_LANES_BLOCK_THREADS = 128
#: The orders that a matrix of one strip is padded to. Each is a kernel of its own.
_LANES_STRIPS = (4, 8, 12, 16, 20, 24, 32)
#: Up to this order, the barriers between blocks cost more than their help saves.
_LARGEST_UNHELPED = 256
#: The shared memory that the driver keeps for each block.
_RESERVED_BYTES = 1024
#: Longer work is cut into launches of about this time. A GPU that drives a display is reset after
#: two seconds in one, and on any GPU Ctrl-C waits for its end.
_LAUNCH_SECONDS = 0.2
#: What refining one column takes: operations for each entry of A, and latency for each row.
_COLUMN_OPERATIONS, _COLUMN_ROW_SECONDS = 50, 0.45e-6


class Scope(enum.Enum):
    """What a team is made of; see team.cuh."""

    LANES = enum.auto()
    BLOCK = enum.auto()
    HELPED = enum.auto()
    BLOCKS = enum.auto()


class Team(NamedTuple):
    """The threads that solve one system, as far as the kernel is compiled for them."""

    scope: Scope
    #: The columns that are factored in registers at a time.
    strip: int
    is_complex: bool

    @property
    def element_bytes(self) -> int:
        return 16 if self.is_complex else 8

    @property
    def lanes(self) -> int:
        """The threads of a team of ``Scope.LANES``."""
        return 1 << (self.strip - 1).bit_length()

    @property
    def head_bytes(self) -> int:
        """The size of team.cuh's Head."""
        row = self.strip * self.element_bytes
        if self.scope is Scope.LANES:
            return 2 * (row + 16)
        return 32 * (row + 16 + 24)


class Arrangement(NamedTuple):
    """A launch of the kernel. A job is a member with every ``groups``-th of its columns."""

    team: Team
    #: The order of the work array, and the elements from one of its rows to the next.
    size: int
    pitch: int
    groups: int
    #: The teams that are launched, the blocks of each, and the threads of each block.
    teams: int
    blocks: int
    threads: int
    #: The columns from one update of the trailing matrix to the next.
    block: int = 0
    is_work_shared: bool = False
    #: The most jobs in one launch.
    jobs_in_launch: int = 0

    @property
    def teams_in_block(self) -> int:
        return self.threads // self.team.lanes if self.team.scope is Scope.LANES else 1

    @property
    def vector_bytes(self) -> int:
        return self.size * (2 * self.team.element_bytes + 32)

    @property
    def shared_bytes(self) -> int:
        """A team's shared memory in each block. Odd multiples of 16 spread over the banks."""
        vectors = self.vector_bytes * (self.blocks == 1)
        work = self.size * self.pitch * self.team.element_bytes * self.is_work_shared
        return (self.team.head_bytes + vectors + work) | 16

    @property
    def scratch_bytes(self) -> int:
        """A team's scratch space in global memory."""
        return round_up(128 + self.blocks * self.team.head_bytes + self.vector_bytes, 128)

    def with_shared_work(self) -> Arrangement:
        """Moves the work array to shared memory, where padding spreads its rows over the banks."""
        return self._replace(is_work_shared=True, pitch=self.size + 16 // self.team.element_bytes)


@functools.lru_cache(maxsize=256)
def arrange(device: DeviceInfo, problem: Problem, members: int, keeps: bool) -> Arrangement:
    """Arranges a solve. ``keeps`` says whether the factors outlive the launch."""
    plan = _in_one_launch(device, problem, members, keeps)
    at_once = _jobs_at_once(device, plan)
    rounds = max(1, int(_LAUNCH_SECONDS / _seconds(device, problem, plan, at_once)))
    most, jobs = rounds * at_once, members * plan.groups  # whole rounds leave no team idle
    return plan._replace(teams=min(plan.teams, most), jobs_in_launch=min(jobs, most))


def _in_one_launch(device: DeviceInfo, problem: Problem, members: int, keeps: bool) -> Arrangement:
    if problem.n <= (16 if problem.is_complex else 32):
        plan = _in_lanes(device, problem, members)
        return plan if keeps else plan.with_shared_work()
    plan = _in_blocks(device, problem, members)
    if keeps or plan.blocks > 1:
        return plan
    # Shared memory is worth fewer blocks to an SM, as long as one can hide another's waiting.
    shared, wanted = plan.with_shared_work(), ceil_div(plan.teams, device.sm_count)
    fitting = (device.shared_memory + _RESERVED_BYTES) // (shared.shared_bytes + _RESERVED_BYTES)
    if fitting < min(wanted, 2):
        return plan
    resident = min(wanted, fitting)
    teams = min(plan.teams, resident * device.sm_count)
    return shared._replace(teams=teams, threads=_block_threads(plan.size, resident))


def _groups(device: DeviceInfo, problem: Problem, members: int, room: int) -> int:
    """Counts a member's jobs: as many as fit the GPU at once, or more if one outlasts a launch."""
    arithmetic = room * _arithmetic_seconds(device, problem, _COLUMN_OPERATIONS)
    seconds = problem.columns * (problem.n * _COLUMN_ROW_SECONDS + arithmetic)
    return max(1, min(problem.columns, max(room // members, math.ceil(seconds / _LAUNCH_SECONDS))))


def _in_lanes(device: DeviceInfo, problem: Problem, members: int) -> Arrangement:
    size = next(strip for strip in _LANES_STRIPS if strip >= problem.n)
    team = Team(Scope.LANES, size, problem.is_complex)
    groups = _groups(device, problem, members, device.sm_count * MOST_THREADS // team.lanes)
    teams = round_up(members * groups, _LANES_BLOCK_THREADS // team.lanes)
    return Arrangement(team, size, size, groups, teams, 1, _LANES_BLOCK_THREADS)


def _block_threads(size: int, resident: int) -> int:
    """Counts a block's threads. Any that no row needs help with the passes and the updates."""
    return min(MOST_THREADS // resident, 8 * size) // 32 * 32


def _in_blocks(device: DeviceInfo, problem: Problem, members: int) -> Arrangement:
    strip = 16 if problem.is_complex or problem.n <= _LARGEST_UNHELPED else 32
    size, sms = round_up(problem.n, strip), device.sm_count
    blocks, resident = ceil_div(size, MOST_THREADS), max(1, MOST_THREADS // round_up(size, 32))
    groups = _groups(device, problem, members, sms * resident // blocks)
    jobs = members * groups
    resident = min(resident, ceil_div(jobs, sms))
    if size > _LARGEST_UNHELPED:
        blocks = max(blocks, min(sms // jobs, size // 64, _MOST_BLOCKS))
    scope = Scope.BLOCKS if size > MOST_THREADS else Scope.HELPED if blocks > 1 else Scope.BLOCK
    # Deep updates save bandwidth, and shallow ones latency.
    block = strip if scope is Scope.HELPED else 64 if size <= _LARGEST_UNHELPED else 128
    team, teams = Team(scope, strip, problem.is_complex), min(jobs, sms * resident // blocks)
    threads = _block_threads(size, resident)
    return Arrangement(team, size, size, groups, teams, blocks, threads, block)


def _jobs_at_once(device: DeviceInfo, plan: Arrangement) -> int:
    if plan.team.scope is Scope.LANES:
        return min(plan.teams, device.sm_count * MOST_THREADS // plan.team.lanes)
    return plan.teams


def _arithmetic_seconds(device: DeviceInfo, problem: Problem, operations: float) -> float:
    """Predicts the whole GPU's time for ``operations`` on each entry of a member."""
    return operations * problem.n**2 * (4 if problem.is_complex else 1) / (0.5 * device.rates.fp64)


def _seconds(device: DeviceInfo, problem: Problem, plan: Arrangement, jobs: int) -> float:
    """Predicts the time of some jobs, as the latency of their steps plus their arithmetic."""
    n, columns = problem.n, ceil_div(problem.columns, plan.groups)
    factoring = 2e-6 if plan.team.scope is Scope.BLOCKS else 0.9e-6
    latency = n * (factoring + columns * _COLUMN_ROW_SECONDS)
    arithmetic = _arithmetic_seconds(device, problem, 2 / 3 * n + _COLUMN_OPERATIONS * columns + 10)
    busy = min(plan.teams * plan.blocks / plan.teams_in_block / device.sm_count, 1)
    return ceil_div(jobs, _jobs_at_once(device, plan)) * latency + jobs * arithmetic / busy


def gpu_seconds(device: DeviceInfo, problem: Problem, members: int) -> float:
    """Predicts the time of a call. The constants are fitted on an H100."""
    plan = arrange(device, problem, members, False)
    return 100e-6 + _seconds(device, problem, plan, members * plan.groups)
