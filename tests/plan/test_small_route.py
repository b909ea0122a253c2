"""How the small route shares out a GPU, and when it is chosen. No GPU is needed."""

import itertools

import pytest

from ssblast_gemm.detect import DeviceInfo
from ssblast_gemm.solver.planning.costs import Problem
from ssblast_gemm.solver.small.route import is_worth_copying, suits_gpu
from ssblast_gemm.solver.small.teams import Scope, Team, arrange, gpu_seconds

H100 = DeviceInfo("H100", (9, 0), 80 << 30, 132, 227 << 10)
A100 = DeviceInfo("A100", (8, 0), 40 << 30, 108, 163 << 10)
RTX_4090 = DeviceInfo("RTX 4090", (8, 9), 24 << 30, 128, 99 << 10)
T4 = DeviceInfo("T4", (7, 5), 16 << 30, 40, 64 << 10)
CPU = DeviceInfo("CPU", (0, 0), 64 << 30, 16, kernel_problem="there is no GPU in use")
ORDERS = [*range(1, 50), *range(50, 600, 7), 1024, 1025, 3000, 4096]


def all_teams():
    """Lists every team that ``arrange`` may choose."""
    teams = [Team(Scope.BLOCK, 16, False)]
    for is_complex, widest in ((False, 32), (True, 16)):
        teams += [
            Team(Scope.LANES, each, is_complex)
            for each in (4, 8, 12, 16, 20, 24, 32)
            if each <= widest
        ]
        teams += [Team(scope, widest, is_complex) for scope in Scope if scope is not Scope.LANES]
    return teams


@pytest.mark.parametrize("gpu", [H100, A100, RTX_4090, T4], ids=lambda gpu: gpu.name)
def test_every_arrangement_can_be_launched(gpu):
    both = (False, True)
    for n, members, columns, is_complex, keeps in itertools.product(
        ORDERS, (1, 50, 300, 10**5), (0, 9), both, both
    ):
        plan = arrange(gpu, Problem(n, columns, is_complex), members, keeps)
        assert plan.team in all_teams() and plan.size >= n and plan.size % plan.team.strip == 0
        assert plan.shared_bytes * plan.teams_in_block <= gpu.shared_memory
        assert plan.threads % 32 == 0 and plan.size <= plan.threads * plan.blocks
        assert plan.teams > 0 and plan.teams % plan.teams_in_block == 0
        assert not (keeps and plan.is_work_shared)
        if plan.team.scope in (Scope.HELPED, Scope.BLOCKS):
            assert plan.threads == 512 and 1 < plan.blocks <= 16
            assert plan.teams * plan.blocks <= gpu.sm_count
        else:
            assert plan.blocks == 1 and plan.threads <= 512


@pytest.mark.parametrize(
    ("members", "n", "columns"), [(20_000, 64, 64), (10**7, 16, 16), (512, 128, 4000)]
)
@pytest.mark.parametrize("gpu", [RTX_4090, T4], ids=lambda gpu: gpu.name)
def test_no_launch_comes_near_the_two_seconds_of_a_display(gpu, members, n, columns):
    plan = arrange(gpu, Problem(n, columns), members, False)
    share = plan.jobs_in_launch / (members * plan.groups)
    assert 0.1 < share * gpu_seconds(gpu, Problem(n, columns), members) < 0.25


@pytest.mark.parametrize(("members", "n"), [(1, 8), (1, 700), (16_384, 32), (10**6, 8), (256, 512)])
def test_a_short_batch_is_one_launch(members, n):
    plan = arrange(H100, Problem(n), members, False)
    assert (plan.groups, plan.jobs_in_launch) == (1, members)


@pytest.mark.parametrize(
    ("gpu", "members", "n", "columns", "is_direct"),
    [
        (H100, 1, 512, 1, True),
        (H100, 1, 576, 1, True),
        (H100, 1, 640, 1, False),
        (H100, 1, 768, 8, False),
        (H100, 1, 768, 130, True),
        (H100, 1, 768, 400, False),
        (H100, 1, 1024, 1, False),
        (H100, 1, 1025, 1, False),
        (H100, 8, 4096, 1, True),
        (H100, 8, 4097, 1, False),
        (H100, 1, 3, 70_000, True),
        (H100, 1, 512, 20_000, False),
        (RTX_4090, 1, 64, 1, True),
        (RTX_4090, 512, 256, 1, True),
        (RTX_4090, 8, 4096, 1, False),
        (T4, 1000, 32, 1, True),
        (T4, 4, 2048, 1, False),
    ],
)
def test_the_direct_path_is_taken_only_where_it_wins(gpu, members, n, columns, is_direct):
    assert suits_gpu(gpu, Problem(n, columns), members, None) == is_direct


def test_host_input_is_copied_only_if_that_pays_and_it_fits():
    assert not is_worth_copying(H100, CPU, Problem(50), 1)
    assert is_worth_copying(H100, CPU, Problem(16), 5000)
    assert not is_worth_copying(T4, CPU, Problem(16), 10**7)
