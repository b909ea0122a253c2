"""Where the GPU's time goes in one warm solve, by kernel.

python -m benchmarks.solve_profile gaussian 32768
"""

import argparse
import collections
import functools
import re

import torch
from torch.profiler import ProfilerActivity, profile

import ssblast_gemm as sg
from benchmarks.families import make


def kernel_times(run):
    """Returns each kind of kernel's launches, its ms, and those not hidden behind another."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        run()
    events = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    totals = collections.defaultdict(lambda: [0, 0.0, 0.0])
    busy_until = 0
    for event in sorted(events, key=lambda event: event.time_range.start):
        start, end = event.time_range.start, event.time_range.end
        ours = re.fullmatch(r"([a-z_]+?)(_(e|f|fp|mxfp|nvfp|bf|s)?\d.*)?", event.name)
        total = totals[ours[1] if ours else "torch and its libraries"]
        total[0] += 1
        total[1] += (end - start) / 1e3
        total[2] += max(0, end - max(start, busy_until)) / 1e3
        busy_until = max(busy_until, end)
    return totals


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family")
    parser.add_argument("n", type=int)
    parser.add_argument("--assume-a", default="gen")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--columns", type=int, default=1)
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        parser.exit(1, "this profile needs an NVIDIA GPU\n")
    a = make(options.family, options.n, "cuda")
    b = torch.randn(options.n, options.columns, dtype=a.dtype, device=a.device)
    run = functools.partial(sg.solve, a, b, assume_a=options.assume_a, precision=options.precision)
    run()
    totals = kernel_times(run)
    print(f"{options.family}, n = {options.n}, {torch.cuda.get_device_name()}")
    print(f"{'kernel':32}{'launches':>9}{'ms':>9}{'exposed':>9}")
    for name, (launches, spent, exposed) in sorted(totals.items(), key=lambda item: -item[1][2]):
        print(f"{name:32}{launches:9}{spent:9.1f}{exposed:9.1f}")


if __name__ == "__main__":
    main()
