"""What is timed for a case. A program returns its seconds, and each (A, x, b) to be checked."""

import functools
import gc
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import torch

import ssblast_gemm as sg
from benchmarks.accuracy import batch_errors, errors
from benchmarks.families import make
from benchmarks.irs import IRS_MODES, CusolverError, irs_solver
from benchmarks.solve_contenders import CONTENDERS, names_for, options_for
from benchmarks.timing import median_seconds, timed


class CaptureError(RuntimeError):
    pass


_FAILURES = (
    CaptureError,
    CusolverError,
    MemoryError,
    np.linalg.LinAlgError,
    torch.linalg.LinAlgError,
    torch.OutOfMemoryError,
)
#: Up to this order the bound is only a few roundings, so the check needs a longer residual.
_LARGEST_CHECKED_CLOSELY = 768
_MOST_CHECKED_COLUMNS = 64


def make_system(case):
    """Returns A, and b as (n, k). A batch's have a leading axis."""
    n, rng = case.n, torch.Generator(case.device).manual_seed(1)
    dtype = torch.complex128 if case.family == "complex" else torch.float64
    random = functools.partial(torch.randn, generator=rng, dtype=dtype, device=case.device)
    if case.members == 1:
        return make(case.family, n, case.device), random(n, case.columns)
    a = random(case.members, n, n)
    if case.assume_a == "pos":
        a = a @ a.mH / n + torch.eye(n, device=case.device)
    return a, random(case.members, n, case.columns)


def _one_solve(name, case, a, b):
    if name in IRS_MODES:
        with irs_solver(a, b, name) as (prepare, run):
            seconds, (x, _) = median_seconds(run, prepare)
    else:
        solve, _, take = CONTENDERS[name](case)
        seconds, x = median_seconds(functools.partial(solve, take(a), take(b)))
    return seconds, [(a, x, b)]


def _growing_sizes(name, case, *_):
    """Sums the first call at each size. Two sizes outside the range load the kernels first."""
    solve, _, take = CONTENDERS[name](case)
    steps = (-1, case.solves, *range(case.solves))
    systems = [make_system(case._replace(n=case.n + step * case.step)) for step in steps]
    calls = [timed(functools.partial(solve, take(a), take(b))) for a, b in systems]
    solved = [(a, x, b) for (a, b), (_, x) in zip(systems, calls, strict=True)]
    return sum(seconds for seconds, _ in calls[2:]), solved


def _several_solves(name, case, a, b, times_factoring):
    _, factorize, take = CONTENDERS[name](case)
    matrix, right_side = take(a), take(b)
    kept = None if times_factoring else factorize(matrix)

    def run():
        solve = kept or factorize(matrix)
        return [solve(right_side) for _ in range(case.solves)][-1]

    seconds, x = median_seconds(run)
    return seconds, [(a, x, b)]


def _gradient(name, case, a, b):
    solve, _, take = CONTENDERS[name](case)
    leaf, right_side = a.detach().requires_grad_(), take(b)

    def run():
        x = solve(leaf, right_side)
        torch.autograd.grad(x, leaf, right_side)
        return x.detach()

    seconds, x = median_seconds(run)
    return seconds, [(a, x, b)]


def _graph(name, case, a, b):
    """Replays `solve_ex` from a CUDA graph. The contender "torch" calls its own eagerly."""
    solve_ex = sg.solve_ex if name == "ours" else torch.linalg.solve_ex
    call = functools.partial(solve_ex, a, b[:, 0])
    if name == "torch":
        seconds, (x, _) = median_seconds(call)
        return seconds, [(a, x, b)]
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call()
        try:
            with torch.cuda.graph(graph, stream=stream):
                x, _ = call()
        except RuntimeError as error:
            raise CaptureError(error) from error
    return median_seconds(graph.replay)[0], [(a, x, b)]


def _first_call(name, case, a, b):
    solve, _, take = CONTENDERS[name](case)
    gc.collect()  # a full collection takes 0.1 s with torch loaded, and may be due
    seconds, x = timed(functools.partial(solve, take(a), take(b)))
    return seconds, [(a, x, b)]


PROGRAMS = {
    "one solve": _one_solve,
    "growing sizes": _growing_sizes,
    "more solves": functools.partial(_several_solves, times_factoring=False),
    "factor and solve": functools.partial(_several_solves, times_factoring=True),
    "gradient": _gradient,
    "graph": _graph,
    "first call": _first_call,
    "empty caches": _first_call,
}


def _errors(a, x, b):
    x = torch.from_dlpack(x).to(a.device).reshape(b.shape)
    some = slice(None, None, max(1, b.shape[-1] // _MOST_CHECKED_COLUMNS))
    check = batch_errors if a.ndim > 2 or len(a) <= _LARGEST_CHECKED_CLOSELY else errors
    return check(a, x[..., some], b[..., some])


def _result(name, case, a, b):
    try:
        seconds, solved = PROGRAMS[case.program](name, case, a, b)
    except _FAILURES as error:
        return {"error": f"{type(error).__name__}: {str(error).splitlines()[0]}"}
    found = [_errors(*system) for system in solved]
    result = {
        "seconds": seconds,
        "backward_error": float(np.max([each["backward_error"] for each in found])),
        "meets_contract": all(each["meets_contract"] for each in found),
    }
    if name == "ours" and case.program == "one solve":
        # A report costs a condition estimate, so it comes from a call that is not timed.
        take = CONTENDERS[name](case).take
        report = sg.solve(take(a), take(b), **options_for(case), return_report=True)[1]
        result |= {"precision": report.precision, "steps": report.iterations}
    return result


def _measure_here(case, environment):
    with mock.patch.dict(os.environ, environment):
        a, b = make_system(case)
        return {name: _result(name, case, a, b) for name in names_for(case)}


def measure(case):
    """Returns each contender's seconds and backward error, or the error that it raised."""
    environment = {"SSBLAST_GEMM_FAMILY": case.kernel_family} if case.kernel_family else {}
    # A process holds its kernels in memory, and a capture that fails may leave it unusable.
    if not environment and case.program not in ("first call", "empty caches", "graph"):
        return _measure_here(case, {})
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with tempfile.TemporaryDirectory() as empty, ProcessPoolExecutor(1, context) as child:
        if case.program == "empty caches":
            environment |= {"SSBLAST_GEMM_CACHE": empty, "CUDA_CACHE_DISABLE": "1"}
        return child.submit(_measure_here, case, environment).result()
