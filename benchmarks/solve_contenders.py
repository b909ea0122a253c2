"""Each solver behind one interface, and the timing that all of them get."""

import functools
import statistics
import time
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import scipy.linalg
import torch

import ssblast_gemm as sg
from benchmarks.accuracy import errors
from benchmarks.irs import IRS_MODES, CusolverError, irs_solver
from benchmarks.solve_cases import PRECISIONS

_FAILURES = (
    CusolverError,
    MemoryError,
    np.linalg.LinAlgError,
    torch.linalg.LinAlgError,
    torch.OutOfMemoryError,
)
_WARM_UP_ORDER = 1024
_QUICK_CALLS = 50
_QUICK_SECONDS = 0.03


class Contender(NamedTuple):
    run: Callable
    """Returns x, and what the solver says about how it got there."""
    prepare: Callable = lambda: None
    """Untimed work before each run."""
    explain: Callable = dict
    """More to record, from an untimed call after the others."""


def timed(run):
    """Wall time of one call, with the GPU idle before and after, and the call's result."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    synchronize()
    start = time.perf_counter()
    result = run()
    synchronize()
    return time.perf_counter() - start, result


class Stopwatch:
    """Takes the median of `repeats` calls after a first one, and more calls where they are quick.

    A call of over `slow_seconds` is timed once. For a peer that is its first call at this size,
    made with its library loaded and its memory pool already grown.
    """

    def __init__(self, repeats, slow_seconds):
        self._repeats = repeats
        self._slow_seconds = slow_seconds
        self._loaded = set()

    def measure(self, name, a, b, case):
        try:
            self._load(name, a, b, case)
            with _contender(name, a, b, case) as contender:
                x, record = self._time(contender, name in PRECISIONS, a.is_cuda)
                x = torch.from_dlpack(x).to(a.device)
                # Of very many columns, a spread of about 64 is checked.
                x, b = (each.reshape(len(a), -1) for each in (x, b))
                step = max(1, b.shape[1] // 64)
                return record | errors(a, x[:, ::step], b[:, ::step])
        except _FAILURES as error:
            return {"error": f"{type(error).__name__}: {str(error).splitlines()[0]}"}

    def _load(self, name, a, b, case):
        key = (name, a.dtype, a.device, case.assume_a)
        if name not in PRECISIONS and key not in self._loaded:
            self._loaded.add(key)
            order = min(len(a), _WARM_UP_ORDER)
            with _contender(name, a[:order, :order].contiguous(), b[:order], case) as contender:
                contender.prepare()
                contender.run()

    def _time(self, contender, is_ours, on_gpu):
        def once():
            contender.prepare()
            return timed(contender.run)

        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
            held = torch.cuda.memory_allocated()
        calls = [once()]
        record = {"first_seconds": calls[0][0]}
        if is_ours or calls[0][0] <= self._slow_seconds:
            calls = [once()]
            while self._wants_more([seconds for seconds, _ in calls]):
                calls.append(once())
        if on_gpu and is_ours:
            record["peak_bytes"] = torch.cuda.max_memory_allocated() - held
        times = [seconds for seconds, _ in calls]
        x, details = calls[times.index(statistics.median_low(times))][1]
        record |= contender.explain()
        return x, {"seconds": statistics.median(times), "samples": times, **record, **details}

    def _wants_more(self, times):
        if times[0] > self._slow_seconds:
            return False
        is_quick = sum(times) < _QUICK_SECONDS and len(times) < _QUICK_CALLS
        return len(times) < self._repeats or is_quick


def _from_report(report):
    return {
        "precision": report.precision,
        "iterations": report.iterations,
        "kernels": list(report.kernels),
        "attempts": [str(attempt) for attempt in report.attempts],
        "reason": report.reason,
        "phases": dict(report.seconds),
    }


def _contender(name, a, b, case):
    if name in IRS_MODES:
        return _irs(a, b, name)
    if name in PRECISIONS:
        return _ours(a, b, case, name)
    peers = {"torch": _torch, "torch-f32": _torch_float32, "cupy": _cupy, "scipy": _scipy}
    return peers[name](a, b, case)


def _on_host(*tensors):
    return [tensor.cpu().numpy() for tensor in tensors]


def _reusing(factorize, b, case):
    """Times several solves by the function that `factorize` returns, with or without that call."""
    kept = None if case.times_factoring else factorize()

    def run():
        solve = kept or factorize()
        for _ in range(case.solves):
            x = solve(b)
        return x, {}

    return Contender(run)


@contextmanager
def _ours(a, b, case, precision):
    # The default device for host input is part of what is measured, unless the CPU is asked for.
    options = {"precision": precision, "assume_a": case.assume_a}
    if case.device == "cpu":
        options["device"] = "cpu"
    operands = _on_host(a, b) if case.from_host else (a, b)
    if case.solves:

        def factorize():
            return sg.factorize(operands[0], **options).solve

        def explain():
            return _from_report(factorize()(operands[1], return_report=True)[1])

        yield _reusing(factorize, operands[1], case)._replace(explain=explain)
        return
    # A report costs a condition estimate, which the plain call and the peers do not make.
    yield Contender(
        lambda: (sg.solve(*operands, **options), {}),
        explain=lambda: _from_report(sg.solve(*operands, **options, return_report=True)[1]),
    )


@contextmanager
def _torch(a, b, case):
    def solve(a, b):
        if case.assume_a == "pos":
            return torch.cholesky_solve(b.reshape(len(b), -1), torch.linalg.cholesky(a))
        return torch.linalg.solve(a, b)

    def factorize():
        if case.assume_a == "pos":
            return functools.partial(torch.cholesky_solve, input2=torch.linalg.cholesky(a))
        return functools.partial(torch.linalg.lu_solve, *torch.linalg.lu_factor(a))

    torch.empty_like(a)  # grows the memory pool
    if case.solves:
        yield _reusing(factorize, b.reshape(len(b), -1), case)
    elif case.from_host:
        host = _on_host(a, b)
        yield Contender(
            lambda: (solve(*(torch.from_numpy(x).to(a.device) for x in host)).cpu(), {})
        )
    else:
        yield Contender(lambda: (solve(a, b), {}))


@contextmanager
def _torch_float32(a, b, case):
    """A float32 LU with float64 refinement, by the rules of LAPACK's dsgesv."""
    low, columns = torch.complex64 if a.is_complex() else torch.float32, b.reshape(len(b), -1)

    def run():
        bound = len(a) ** 0.5 * 2.0**-53 * torch.linalg.vector_norm(a, 1, dim=1).max()
        factors, x, residual = torch.linalg.lu_factor(a.to(low)), 0, columns
        for step in range(1, 31):
            x = x + torch.linalg.lu_solve(*factors, residual.to(low)).to(a.dtype)
            residual = columns - a @ x
            if (residual.abs().amax(0) <= bound * x.abs().amax(0)).all():
                return x, {"iterations": step}
        return torch.linalg.solve(a, columns), {"fell_back": True}

    yield Contender(run)


@contextmanager
def _cupy(a, b, case):
    import cupy
    import cupyx.lapack

    solve = cupyx.lapack.posv if case.assume_a == "pos" else cupy.linalg.solve
    torch.cuda.empty_cache()
    try:
        cupy.empty(a.nbytes, cupy.uint8)  # grows the memory pool
        if case.from_host:
            host = _on_host(a, b)
            yield Contender(lambda: (solve(*map(cupy.asarray, host)).get(), {}))
        else:
            operands = cupy.from_dlpack(a), cupy.from_dlpack(b)
            yield Contender(lambda: (solve(*operands), {}))
    finally:
        cupy.get_default_memory_pool().free_all_blocks()


@contextmanager
def _scipy(a, b, case):
    host = _on_host(a, b)

    def factorize():
        return functools.partial(scipy.linalg.lu_solve, scipy.linalg.lu_factor(host[0]))

    if case.solves:
        yield _reusing(factorize, host[1], case)
    else:
        yield Contender(lambda: (scipy.linalg.solve(*host, assume_a=case.assume_a), {}))


@contextmanager
def _irs(a, b, mode):
    torch.cuda.empty_cache()
    with irs_solver(a, b, mode) as (prepare, solve):

        def run():
            x, iterations = solve()
            return x, {"iterations": iterations, "fell_back": iterations < 0}

        yield Contender(run, prepare)
