"""Times GPU work fairly: candidates take turns, so that drift in clocks and heat hits all alike."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence

import torch

_MAX_REPEATS = 200
_COLD_BYTES = 128 << 20
_MAX_COPIES = 8


def cold_copies(operand_bytes: int) -> int:
    """Counts the sets of operands to use in rotation, so as not to time the L2 cache."""
    return min(-(-_COLD_BYTES // max(operand_bytes, 1)), _MAX_COPIES)


def _seconds(work: Callable[[], object], repeats: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    # The GPU is busy with this one while the first timed call is queued.
    work()
    start.record()
    for _ in range(repeats):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def time_in_turns(
    works: Sequence[Callable[[], object]], *, turns: int = 5, turn_seconds: float = 0.005
) -> list[float]:
    """Measures the median seconds of a call of each, queued back to back on the current stream."""
    repeats = [
        max(1, min(round(turn_seconds / max(_seconds(work, 1), 1e-6)), _MAX_REPEATS))
        for work in works
    ]
    samples: list[list[float]] = [[] for _ in works]
    for turn in range(turns):
        order = range(len(works))
        for index in reversed(order) if turn % 2 else order:
            samples[index].append(_seconds(works[index], repeats[index]))
    return [statistics.median(sample) for sample in samples]


def as_graph(calls: Sequence[Callable[[], object]]) -> Callable[[], None]:
    """Captures the calls as one CUDA graph, whose replay leaves the host's time out."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        # Compiling, tuning and cuBLAS's set-up must not happen during the capture.
        for call in dict.fromkeys(calls):
            call()
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return graph.replay
