"""The price of a first call: with an empty kernel cache, and then at a size not seen before."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

import ssblast_gemm as sg
from benchmarks.families import make
from benchmarks.solve_contenders import timed


def measure_startup(family, n, device):
    """Runs in a new process, since this one holds its kernels in memory."""
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, spawn) as child:
        return child.submit(_first_calls, family, n, device, cache).result()


def _first_calls(family, n, device, cache):
    os.environ["SSBLAST_GEMM_CACHE"] = cache
    records = []
    # The second size is larger, so its memory is new too, and odd, so it has ragged edges.
    for situation, order in (("empty kernel cache", n), ("new size", (n + n // 16) | 1)):
        a = make(family, order, device)
        solve = partial(sg.solve, a, torch.randn(order, dtype=a.dtype, device=device))
        first, warm = (timed(solve)[0] for _ in range(2))
        records.append({"situation": situation, "n": order, "first": first, "warm": warm})
    return records
