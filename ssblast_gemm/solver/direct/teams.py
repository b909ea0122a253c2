"""Shares a batch out among a GPU's threads, and predicts its time. Pure functions of plain data."""

from __future__ import annotations

import enum
import functools
from typing import NamedTuple

from ssblast_gemm.detect import DeviceInfo
from ssblast_gemm.runtime.integers import ceil_div, round_up
from ssblast_gemm.solver.planning.costs import Problem, rates

#: At 128 registers a thread, this is also what one SM holds.
MOST_THREADS = 512
LARGEST_ORDER = 4096
_MOST_BLOCKS = 16
_LANES_BLOCK_THREADS = 128


class Scope(enum.IntEnum):
    """What a team is made of."""

    LANES = 0
    BLOCK = 1
    BLOCKS = 2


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
    is_work_shared: bool
    #: The columns from one update of the trailing matrix to the next.
    block: int = 128

    @property
    def teams_in_block(self) -> int:
        return self.threads // self.team.strip if self.team.scope is Scope.LANES else 1

    @property
    def vector_bytes(self) -> int:
        return self.size * (2 * self.team.element_bytes + 32)

    @property
    def shared_bytes(self) -> int:
        """A team's in each block. An odd number of vectors spreads teams over the banks."""
        vectors = self.vector_bytes * (self.team.scope is not Scope.BLOCKS)
        work = self.size * self.pitch * self.team.element_bytes * self.is_work_shared
        return (self.team.head_bytes + vectors + work) | 16

    @property
    def scratch_bytes(self) -> int:
        """A team's in global memory."""
        return round_up(128 + self.blocks * self.team.head_bytes + self.vector_bytes, 128)

    def in_global_memory(self) -> Arrangement:
        """Moves the work array out of shared memory."""
        padding = 128 // self.team.element_bytes if self.size % 128 == 0 else 0
        return self._replace(is_work_shared=False, pitch=self.size + padding)


def all_teams() -> list[Team]:
    """Lists every team that ``arrange`` may choose."""
    shapes = [(Scope.LANES, 4), (Scope.LANES, 8), (Scope.LANES, 16), (Scope.BLOCK, 16)]
    wide = [(Scope.LANES, 32), (Scope.BLOCK, 32), (Scope.BLOCKS, 32)]
    return [Team(*shape, False) for shape in shapes + wide] + [
        Team(*shape, True) for shape in [*shapes, (Scope.BLOCKS, 16)]
    ]


@functools.lru_cache(maxsize=256)
def arrange(device: DeviceInfo, problem: Problem, members: int, keeps: bool) -> Arrangement:
    """Arranges a solve. ``keeps`` says whether the factors outlive the launch."""
    n, columns, is_complex = problem.n, max(problem.columns, 1), problem.is_complex
    widest, sms = 16 if is_complex else 32, device.sm_count
    if n <= widest:
        size = max(4, 1 << (n - 1).bit_length())
        team, blocks, threads = Team(Scope.LANES, size, is_complex), 1, _LANES_BLOCK_THREADS
        resident = MOST_THREADS // threads
        groups = max(1, min(columns, sms * MOST_THREADS // size // members))
        teams = round_up(members * groups, threads // size)
    else:
        strip = 16 if n <= 112 else widest
        size = round_up(n, strip)
        blocks, resident = ceil_div(size, MOST_THREADS), max(1, MOST_THREADS // round_up(size, 32))
        groups = max(1, min(columns, sms * resident // blocks // members))
        jobs = members * groups
        # Threads and SMs that no job needs go to help with the passes and the updates.
        resident = min(resident, ceil_div(jobs, sms))
        threads = min(MOST_THREADS // resident // 32 * 32, 4 * size)
        if size > 256:
            blocks = max(blocks, min(sms // jobs, size // 64, _MOST_BLOCKS))
        team = Team(Scope.BLOCKS if blocks > 1 else Scope.BLOCK, strip, is_complex)
        teams = min(jobs, sms * resident // blocks)
    # One vector of padding puts neighbouring rows in different banks.
    pitch = size + 16 // team.element_bytes
    shared = Arrangement(team, size, pitch, groups, teams, blocks, threads, is_work_shared=True)
    needed = resident * (shared.shared_bytes * shared.teams_in_block + 1024)
    fits = blocks == 1 and needed <= device.shared_memory + 1024
    return shared if fits and not keeps else shared.in_global_memory()


def gpu_seconds(device: DeviceInfo, problem: Problem, members: int) -> float:
    """Predicts the time of a launch, as the larger of its latency and its arithmetic."""
    found, n = arrange(device, problem, members, False), problem.n
    jobs, columns = members * found.groups, ceil_div(problem.columns, found.groups)
    turns = ceil_div(jobs, found.teams)
    latency = turns * n * (0.8e-6 if found.blocks == 1 else 2e-6) * (1 + columns / 2)
    operations = (2 / 3 * n + 50 * columns + 10) * n**2 * (4 if problem.is_complex else 1)
    busy = min(found.teams * found.blocks / found.teams_in_block / device.sm_count, 1)
    return 60e-6 + latency + jobs * operations / (0.6 * busy * rates(device).fp64)
