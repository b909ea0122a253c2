"""Estimates, on one GPU, the time of a `gaussian` solve on many.

python -m benchmarks.distributed_estimate
python -m benchmarks.distributed_estimate --cases 8x200000 16x200000

A case is ranks x n. One rank's share is factored at its true size, with made-up blocks in place of
the others', and each step is timed. All ranks' steps are then played against each other, with each
broadcast taking its counted bytes over the link's rate. Nothing is solved, and no link is measured.
"""

import argparse
import itertools
import math
import time

import numpy as np
import torch

from ssblast_gemm.runtime.ranks import Ranks
from ssblast_gemm.solver.factor import blocked
from ssblast_gemm.solver.gpu.operations import GpuOperations
from ssblast_gemm.solver.gpu.passes import GpuPasses
from ssblast_gemm.solver.gpu.updates import gpu_block
from ssblast_gemm.solver.matrix.scaled import Scaled
from ssblast_gemm.solver.planning.costs import Profile
from ssblast_gemm.solver.planning.methods import LU
from ssblast_gemm.solver.planning.precisions import PRECISIONS
from ssblast_gemm.solver.planning.shares import share_of
from ssblast_gemm.solver.ranks.exchange import Exchange
from ssblast_gemm.solver.ranks.factors import SharedFactors
from ssblast_gemm.solver.ranks.make import narrowed_block

#: The same bytes for each rank; and then n = 200,000 on more ranks.
CASES = ("2x100000", "4x141000", "8x200000", "16x283000", "32x400000", "64x566000")
CASES += ("16x200000", "32x200000", "64x200000")
#: Assumed: a broadcast's bytes a second, and the seconds of a small collective.
LINKS = {"NVLink": (150e9, 20e-6), "PCIe": (20e9, 40e-6)}
#: Assumed: the triangular solves of refinement, and the passes over A with the survey's.
SOLVES, PASSES = 10, 15
#: The order at which one GPU's rate is taken.
REFERENCE = 100_000
_PRECISION = PRECISIONS["fp16x2"]


class _SilentRanks(Ranks):
    """Counts the bytes of each broadcast, and sends nothing."""

    def __init__(self):
        super().__init__(None, torch.device("cpu"))
        self.sizes = []

    def broadcast(self, tensor, source, waits=True):
        self.sizes.append(tensor.nbytes)


class _Rehearsal(Exchange):
    """Marks when each block is expected, received or sent, and makes up those that are received."""

    def __init__(self, operations, ranks):
        super().__init__(operations, ranks, operations.work.device)
        self.marks, self._outgoing = [], self._message
        # The order, identities for the diagonal blocks' L, and small multipliers in every bit.
        self._incoming = torch.empty_like(self._message)
        if len(self._incoming):
            self._incoming.view(torch.float16).normal_()
            self._incoming[: 4 * (operations.share.size + operations.share.block * 128)] = 0

    def mark(self, what):
        self.marks.append((what, torch.cuda.Event(enable_timing=True)))
        self.marks[-1][1].record()

    def send(self, block):
        self._message = self._outgoing
        super().send(block)
        self.mark("sent")

    def expect(self, block):
        self.mark("expected")
        super().expect(block)

    def receive(self, block, method):
        self.mark("received")
        self._message, order = self._incoming, self._operations.order
        swapped = self._incoming[: order.nbytes].view(order.dtype).copy_(order)
        own, count = block.columns, len(block.columns)
        if own.stop + count <= len(order):
            swapped[own.start : own.stop], swapped[-count:] = (
                order[-count:],
                order[own.start : own.stop],
            )
        super().receive(block, method)

    def evidence(self, end, job):
        return (torch.arange(1 + end) > 0).float()


def _seconds(call):
    call()
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def rehearse(count, n):
    """Returns the share, the seconds before each mark, the messages' bytes, the seconds of a pass
    over the rank's rows and of a solve, and the peak of memory beyond the work array."""
    rows = tuple(range(n * rank // count, n * (rank + 1) // count) for rank in range(count))
    block = gpu_block(n, torch.float32, _PRECISION)
    if count > 1:
        block = narrowed_block(block, n, torch.float32, _PRECISION, LU)
    share, ranks = share_of(rows, 0, 128, block), _SilentRanks()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    work = torch.empty(share.size, share.width, device="cuda").normal_(std=0.2)
    job = blocked.Job(_PRECISION, LU, Profile(1e3, False), share=share)
    operations = GpuOperations(0, work, job, {})
    peers = _Rehearsal(operations, ranks)
    peers.mark("start")
    blocked.BlockedAlgorithm(operations, job, peers).run()
    peers.mark("end")
    torch.cuda.synchronize()
    extra = torch.cuda.max_memory_allocated() - work.nbytes - peers._incoming.nbytes
    marks, sizes, order = peers.marks, list(ranks.sizes), operations.order.long()
    steps = [(a[0], b[0], a[1].elapsed_time(b[1]) / 1e3) for a, b in itertools.pairwise(marks)]
    del operations, peers

    vectors = torch.ones(2, n, dtype=torch.float64, device="cuda")
    strip = Scaled(torch.randn(4096, n, dtype=torch.float64, device="cuda"), vectors[0])
    one_pass = _seconds(lambda: GpuPasses(0, False).multiply(strip, vectors, False))
    factors = SharedFactors(work, order, share, ranks, np.ones(1), False)
    # One GPU's solves take about as long as its passes over half as many bytes.
    one_pass *= len(rows[0]) / 4096
    one_solve = _seconds(lambda: factors.solve(vectors, True)) if count > 1 else one_pass / 2
    return share, steps, sizes, one_pass, one_solve, extra


def _by_block(steps, blocks):
    """Returns each kind of step's seconds for every block, between those that this rank took."""
    seen, number = {}, -1
    for before, after, seconds in steps:
        number += after in ("sent", "received")
        kind = {"received": "update", "sent": "factor"}.get(after)
        kind = kind or {"received": "rows", "sent": "late"}.get(before)
        seen.setdefault(kind, []).append((number, seconds))
    # With two ranks, a block's rows are always followed by the next block, and timed with it.
    seen.setdefault("rows", [(0, 0.0)])
    return {kind: np.interp(range(blocks), *zip(*each, strict=True)) for kind, each in seen.items()}


def play(share, steps, sizes, count, link):
    """Returns the seconds of the factorization. A broadcast starts when all ranks are in it."""
    (rate, latency), blocks = link, share.blocks
    spent, clocks = _by_block(steps, len(blocks)), np.zeros(count)
    for k, block in enumerate(blocks):
        owner, ready = block.owner, clocks.copy()
        ready[owner] += spent["factor"][k]
        arrival = ready.max() + latency + sizes[k] / rate
        clocks = np.maximum(clocks + (spent["update"][k] if k else 0), arrival) + spent["rows"][k]
        if blocks[k + 1 :]:  # the next owner's "factor" has its rows in it
            clocks[blocks[k + 1].owner] -= spent["rows"][k]
        clocks[owner] = max(ready[owner] + spent["late"][k], arrival)
    return clocks.max()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", default=CASES)
    cases = [tuple(map(int, case.split("x"))) for case in parser.parse_args().cases]
    rehearse(2, 8192)  # loads the kernels
    _, steps, _, one_pass, one_solve, _ = rehearse(1, REFERENCE)
    cubic, quadratic = math.fsum(step[2] for step in steps), PASSES * one_pass + SOLVES * one_solve
    print(
        f"{torch.cuda.get_device_name()} alone, n = {REFERENCE:,}: {cubic:.2f} + {quadratic:.2f} s"
    )
    print("| GPUs | n | block | GB sent | GB received | GiB of scratch | factor | refine |", end="")
    print("".join(f" {name} |" for name in LINKS))
    print("|---" * (8 + len(LINKS)) + "|")
    for count, n in cases:
        share, steps, sizes, one_pass, one_solve, extra = rehearse(count, n)
        alone = cubic * (n / REFERENCE) ** 3 + quadratic * (n / REFERENCE) ** 2
        sent = sum(size for size, block in zip(sizes, share.blocks, strict=True) if block.here)
        refining = PASSES * one_pass + SOLVES * one_solve
        cells = [
            count,
            f"{n:,}",
            share.block,
            f"{sent / 1e9:.1f}",
            f"{(sum(sizes) - sent) / 1e9:.0f}",
        ]
        cells += [f"{extra / 2**30:.2f}", f"{sum(s[2] for s in steps):.2f} s", f"{refining:.2f} s"]
        for link in LINKS.values():
            total = play(share, steps, sizes, count, link) + refining
            total += SOLVES * 2 * len(share.blocks) * link[1]
            cells.append(f"{total:.1f} s, {alone / count / total:.0%}")
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
