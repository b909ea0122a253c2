"""Times a product beside cuBLAS. Nothing that computes a caller's result comes through here."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from ssblast_gemm.gemm.diagnostics.samples import Sample, random_sample
from ssblast_gemm.gemm.formats.table import DTYPES
from ssblast_gemm.gemm.tuning.timing import as_graph, cold_copies, time_in_bursts, time_in_turns

#: Short products are replayed this many at a time, to spread the cost of launching a graph.
_CALLS_PER_GRAPH = 24
_LONG_PRODUCT = 1 << 35
#: Enough for most of them to come after the GPU has settled at its power limit. Each side goes
#: first in half of them.
TURNS = 24
#: One call at a time, as ``triton.testing.do_bench`` has it, or back to back at the power limit.
Method = Literal["bursts", "sustained"]
METHODS: tuple[Method, ...] = get_args(Method)


class Comparison(NamedTuple):
    """The times of one product in our kernels and in cuBLAS."""

    seconds: float
    #: None where cuBLAS, as torch exposes it, has no such product.
    cublas_seconds: float | None
    #: The format that cuBLAS was timed in: the same, or bf16 for one that it lacks.
    cublas_format: str


def _tf32_product(a: Tensor, b: Tensor, out: Tensor) -> None:
    allowed = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        torch.mm(a, b, out=out)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = allowed


def cublas_call(name: str, sample: Sample, out: Tensor) -> Callable[[], object] | None:
    """Makes a call of the same product in cuBLAS, with the same sums and output, if it has one."""
    a, b = sample.a, sample.b.T
    m, k = a.shape
    n = b.shape[1]
    capability = torch.cuda.get_device_capability(a.device)
    if name == "f16" or (name == "bf16" and capability >= (8, 0)):
        if out.dtype == a.dtype:
            return functools.partial(torch.mm, a, b, out=out)
        return functools.partial(torch.mm, a, b, out_dtype=out.dtype, out=out)
    if name == "tf32":
        return functools.partial(_tf32_product, a, b, out)
    if name == "s8" and m > 16 and k % 8 == 0 and n % 8 == 0:
        return functools.partial(torch._int_mm, a, b, out=out)
    if name in ("e4m3", "e4m3xe5m2") and capability >= (8, 9) and k % 16 == 0 and n % 16 == 0:
        one = torch.ones((), device=a.device)
        return functools.partial(torch._scaled_mm, a, b, one, one, out_dtype=out.dtype, out=out)
    return None


def compare_with_cublas(
    name: str,
    m: int,
    n: int,
    k: int,
    product: Callable[[Sample, Tensor], object],
    *,
    turns: int = TURNS,
    method: Method = "sustained",
) -> Comparison:
    """Measures the GPU time of ``product(sample, out)`` and of cuBLAS, on the current device.

    Both run in turns, on random operands in enough copies to defeat the L2 cache.
    """
    fmt = DTYPES[name]
    copies = cold_copies((m + n) * k * fmt.bits // 8)
    samples = [random_sample(name, m, n, k, seed=seed) for seed in range(copies)]
    out = torch.empty((m, n), dtype=fmt.out, device="cuda")
    contenders: list[list[Callable[[], object]]] = [
        [functools.partial(product, sample, out) for sample in samples]
    ]

    peer = "bf16" if fmt.block or fmt.bits < 8 else name
    if peer != name:
        samples = [random_sample(peer, m, n, k, seed=seed) for seed in range(copies)]
    if peer_calls := [call for sample in samples if (call := cublas_call(peer, sample, out))]:
        contenders.append(peer_calls)

    times = time_contenders(contenders, m * n * k, turns, method)
    return Comparison(times[0], times[1] if peer_calls else None, peer)


def time_contenders(
    contenders: Sequence[list[Callable[[], object]]],
    multiply_adds: int,
    turns: int = TURNS,
    method: Method = "sustained",
) -> list[float]:
    """Measures the GPU time of one call of each. Each has a call for every copy of the operands."""
    if method == "bursts":
        return time_in_bursts([calls[0] for calls in contenders], turns=turns)
    copies = len(contenders[0])
    rounds = 1 if multiply_adds >= _LONG_PRODUCT else max(1, _CALLS_PER_GRAPH // copies)
    graphs = [as_graph(calls * rounds) for calls in contenders]
    return [seconds / (copies * rounds) for seconds in time_in_turns(graphs, turns=turns)]
