"""The price of a first call: with an empty kernel cache, and then at sizes not seen before."""

import gc
import multiprocessing
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

import ssblast_gemm as sg
from benchmarks.families import make
from benchmarks.solve_contenders import timed

#: The new sizes beyond n, as multiples of it. They are made odd, so as to have ragged edges.
_GROWTH = (1 + 1 / 64, 1 + 3 / 64, 1.1, 1.5, 2)


def measure_startup(family, n, device):
    """Each part runs in a new process, since a process holds its kernels in memory."""
    sizes = [n, *(int(n * growth) | 1 for growth in _GROWTH)]
    smaller = 3 * n // 4
    with tempfile.TemporaryDirectory() as cache:
        first_calls = partial(_in_new_process, _first_calls, cache, family, device)
        # Another size may take another precision, so this fills the cache for them all.
        compiling = first_calls([*sizes, smaller])[0]
        # The smaller system starts CUDA and torch's libraries.
        new_sizes = first_calls([smaller, *sizes])[1:]
    return [
        compiling | {"situation": "empty kernel cache"},
        *(record | {"situation": "new size"} for record in new_sizes),
    ]


def _in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return child.submit(function, *arguments).result()


def _first_calls(cache, family, device, sizes):
    os.environ["SSBLAST_GEMM_CACHE"] = cache
    return [_first_call(family, device, n) for n in sizes]


def _first_call(family, device, n):
    a = make(family, n, device)
    solve = partial(sg.solve, a, torch.randn(n, dtype=a.dtype, device=device))
    # A full collection is due now and then, whatever code runs, and takes 0.1 s with torch loaded.
    gc.collect()
    torch.cuda.empty_cache()
    first, *later = (timed(solve)[0] for _ in range(4))
    return {"n": n, "first": first, "warm": statistics.median(later)}
