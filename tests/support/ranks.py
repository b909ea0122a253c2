"""A group of processes on the loopback interface, which runs one function after another.

Starting ranks takes far longer than a small solve, so tests share them.
"""

import contextlib
import datetime
import multiprocessing
import os
import warnings
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

#: A hang fails a test after this long.
PATIENCE = 60


class Outcome(NamedTuple):
    """What a function has done on one rank."""

    value: object
    error: BaseException | None
    warnings: list[tuple[type, str]]


def loopback_environment(rank=None):
    """Keeps gloo and NCCL on this machine. With a host name each, NCCL ranks can share one GPU."""
    names = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return names if rank is None else names | {"NCCL_HOSTID": f"rank{rank}"}


def _serve(rank, count, backend, store, timeout, pipe):
    os.environ.update(loopback_environment(rank))
    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):
        # With more ranks than cores, gloo's woken threads would spin on locks of those they oust.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    limit = datetime.timedelta(seconds=timeout)
    dist.init_process_group(backend, f"file://{store}", limit, count, rank)
    groups = [dist.new_group(range(size), limit) for size in range(1, count)] + [dist.group.WORLD]
    while task := pipe.recv():
        size, function, arguments, options = task
        value = error = None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                value = function(groups[size - 1], *arguments, **options)
            except Exception as raised:  # noqa: BLE001 - the test raises or examines it
                error = raised
        pipe.send(Outcome(value, error, [(each.category, str(each.message)) for each in caught]))
    dist.destroy_process_group()


class Ranks:
    """``count`` processes, of which the first few make up each smaller group."""

    def __init__(self, count, folder, backend="gloo", timeout=PATIENCE / 2):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["ssblast_gemm", "tests.support.systems"])
        self._pipes, self.processes = [], []
        for rank in range(count):
            ours, theirs = context.Pipe()
            arguments = rank, count, backend, folder / "store", timeout, theirs
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def outcomes(self, size, function, *arguments, **options):
        """Calls function(group, ...) on a group of that size. A rank that has died gives None."""
        for pipe in self._pipes[:size]:
            pipe.send((size, function, arguments, options))
        found = []
        for rank, pipe in enumerate(self._pipes[:size]):
            assert pipe.poll(PATIENCE), f"rank {rank} hangs"
            try:
                found.append(pipe.recv())
            except (EOFError, ConnectionResetError):
                found.append(None)
        return found

    def run(self, size, function, *arguments, **options):
        """Returns, warns and raises as the function has, after checking that all ranks agree."""
        first, *others = self.outcomes(size, function, *arguments, **options)
        for other in others:
            assert repr(other.error) == repr(first.error), (first.error, other.error)
            assert other.warnings == first.warnings
            np.testing.assert_equal(other.value, first.value)
        for category, message in first.warnings:
            warnings.warn(message, category, stacklevel=2)
        if first.error:
            raise first.error
        return first.value

    def close(self):
        for pipe in self._pipes:
            with contextlib.suppress(OSError):
                pipe.send(None)
        for process in self.processes:
            process.join(5)
            process.kill()


def own_rows(group, a, counts):
    """Returns this rank's rows, given each rank's number of them."""
    return a[sum(counts[: group.rank()]) :][: counts[group.rank()]]
