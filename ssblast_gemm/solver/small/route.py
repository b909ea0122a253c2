"""Decides whether a solve takes the small route, and on which device."""

import functools

import torch

from ssblast_gemm.detect import DeviceInfo, describe_cpu, describe_gpu, gpu_count
from ssblast_gemm.runtime.warning import warn_once
from ssblast_gemm.solver.matrix.placement import CPU, Route, choose_device
from ssblast_gemm.solver.planning import costs
from ssblast_gemm.solver.planning.costs import Problem, Profile
from ssblast_gemm.solver.planning.plan import best_case
from ssblast_gemm.solver.planning.precisions import FP64, Precision
from ssblast_gemm.solver.small import teams

#: The largest order on the CPU, and of a single system on a GPU.
_LARGEST_ON_HOST, _LARGEST_SINGLE = 512, 768
#: The largest order of one matrix's Factorization on the CPU. Past it, ``slogdet``, which factors
#: again, costs more than the solves gain.
_LARGEST_LASTING = 128
#: On the CPU, the blocked route's fewer products win if a member is past this order, and its b past
#: this many entries.
_LARGEST_FOR_ANY_COLUMNS, _MOST_HOST_ENTRIES = 128, 1 << 20
#: No GPU wins with fewer entries of A than this, so CUDA is not started to find out.
_FEWEST_ENTRIES_FOR_GPU = 1 << 16
#: For a member that a batch passes on, the CPU is quicker up to this order, and compiles nothing.
_LARGEST_SENT_TO_HOST = 256
#: What the blocked route spends on any matrix, beyond the model of its factors and steps.
_GENERAL_SECONDS = 2.5e-3
_PAGEABLE_BYTES_A_SECOND = 7e9


def _general_seconds(device: DeviceInfo, problem: Problem, precision: Precision | None) -> float:
    """Predicts the time of the easiest matrix, which errs on the blocked route's side."""
    approach, easiest = best_case(device, problem, precision), Profile(0.0, diagonal_leads=True)
    return _GENERAL_SECONDS + costs.solve_seconds(device, problem, approach, easiest)


@functools.lru_cache(maxsize=256)
def suits_gpu(gpu: DeviceInfo, problem: Problem, members: int, precision: Precision | None) -> bool:
    """Tells whether one launch beats taking the members down the blocked route one by one."""
    largest = teams.LARGEST_ORDER if members > 1 else _LARGEST_SINGLE
    if gpu.kernel_problem or problem.n > min(largest, gpu.sm_count * teams.MOST_THREADS):
        return False
    if members == 1 and precision is None and costs.suits_program(gpu, problem):
        return False
    general = members * _general_seconds(gpu, problem, precision)
    return teams.gpu_seconds(gpu, problem, members) < general


def suits_host(problem: Problem) -> bool:
    has_few_columns = problem.n * problem.columns <= _MOST_HOST_ENTRIES
    return problem.n <= (_LARGEST_ON_HOST if has_few_columns else _LARGEST_FOR_ANY_COLUMNS)


def is_worth_copying(gpu: DeviceInfo, cpu: DeviceInfo, problem: Problem, members: int) -> bool:
    """Tells whether the small route is sooner on the GPU, with its transfers, than on the CPU."""
    entries = members * problem.n * (problem.n + 2 * problem.columns) * (1 + problem.is_complex)
    if 32 * entries > gpu.memory or not suits_gpu(gpu, problem, members, None):
        return False
    operations = 2 / 3 * problem.n * entries * (1 + problem.is_complex)
    on_host = 200e-6 + 20e-9 * entries + operations / cpu.rates.fp64
    transfers = 100e-6 + 8 * entries / _PAGEABLE_BYTES_A_SECOND
    return teams.gpu_seconds(gpu, problem, members) + transfers < on_host


def choose_route(
    asked: Route, a: torch.Tensor, problem: Problem, members: int, precision: Precision | None
) -> Route:
    """Chooses the device, and whether to start on the small route."""
    if asked.spread:
        return asked
    requested, home, is_float64 = asked.device, a.device, precision is None or precision is FP64
    if asked.is_small is not None or not members:
        device = choose_device(requested, home, problem, precision)
        return asked._replace(device=device, is_small=asked.is_small and is_float64)
    if not is_float64 or (problem.is_lasting and a.ndim == 2):
        # On a GPU, only the blocked route can apply one matrix's factors without a read-back.
        device = choose_device(requested, home, problem, precision)
        return Route(device, is_float64 and device == CPU and problem.n <= _LARGEST_LASTING)
    if requested is None and home != CPU:
        return _route_at_home(home, problem, members, precision)
    if requested is None:
        if members * problem.n**2 >= _FEWEST_ENTRIES_FOR_GPU and gpu_count():
            index = torch.cuda.current_device()
            if is_worth_copying(describe_gpu(index), describe_cpu(), problem, members):
                requested = torch.device("cuda", index)
        if requested is None and suits_host(problem):
            return Route(CPU, True)
    device = choose_device(requested, home, problem, precision)
    return _route_on(device, problem, members, precision)


@functools.lru_cache(maxsize=256)
def _route_at_home(
    home: torch.device, problem: Problem, members: int, precision: Precision | None
) -> Route:
    """Routes a batch that is on a GPU. Unlike any other route, it depends on no setting."""
    return _route_on(choose_device(None, home, problem, precision), problem, members, precision)


def _route_on(
    device: torch.device, problem: Problem, members: int, precision: Precision | None
) -> Route:
    """Routes a solve in float64, or on ``auto``, whose device has been chosen."""
    if device == CPU:
        return Route(CPU, suits_host(problem))
    gpu = describe_gpu(device.index)
    if gpu.kernel_problem and members > 1 and suits_host(problem):
        warn_once(f"solving batches of small systems on the CPU: {gpu.kernel_problem}")
        return Route(CPU, True)
    return Route(device, suits_gpu(gpu, problem, members, precision))


def is_outgrown(device: torch.device, problem: Problem, members: int, columns: int) -> bool:
    """Tells whether the blocked route solves for ``columns`` sooner than kept small factors do."""
    problem = problem._replace(columns=columns, solves=1)
    return not _route_on(device, problem, members, None).is_small


def route_after(route: Route, n: int, members: int, columns: int) -> Route:
    """Returns the route of a member that is dispatched, given the one that its batch began on."""
    is_quick_on_host = n * max(n, columns) <= _LARGEST_SENT_TO_HOST**2
    return Route(CPU) if route.is_small and members > 1 and is_quick_on_host else route
