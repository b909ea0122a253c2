"""Time solve() beside its peers in one run, and write solve.json, solve.md and solve.png.

python -m benchmarks.solve
python -m benchmarks.solve --cases families --sizes 16384 --contenders auto torch irs-f16
"""

import argparse
import dataclasses
import gc
import itertools
import os
import platform
import sys
import time
from pathlib import Path
from unittest import mock

import scipy
import torch
from tqdm import tqdm

import ssblast_gemm as sg
from benchmarks import solve_report
from benchmarks.families import FAMILIES, make
from benchmarks.irs import IRS_MODES
from benchmarks.solve_cases import CASES, PEERS, PRECISIONS
from benchmarks.solve_contenders import Stopwatch
from benchmarks.solve_startup import measure_startup

_STARTUP = dataclasses.replace(CASES["families"], families=("gaussian", "dominant"), sizes=(16384,))


def parse_arguments(argv):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--cases", nargs="+", choices=[*CASES, "startup"], help="default: all that can run here")
    add("--sizes", nargs="+", type=int, metavar="N", help="in place of each case's own")
    add("--families", nargs="+", metavar="NAME", help=f"likewise: {', '.join(FAMILIES)}")
    add("--contenders", nargs="+", choices=[*PRECISIONS, *PEERS], help="likewise")
    add("--device", choices=["cuda", "cpu"], help="likewise")
    add("--repeats", type=int, default=3, help="timed calls after the first (default: 3)")
    add("--slow", type=float, default=1.0, metavar="SECONDS", help="time a slower call once")
    add("--scipy-limit", type=int, default=4096, metavar="N", help="largest n beside a GPU")
    add(
        "--deadline",
        type=float,
        default=float("inf"),
        metavar="SECONDS",
        help="start no cell later",
    )
    add("--seed", type=int, default=0)
    add("--output", type=Path, default=Path("build/solve"), metavar="STEM")
    add("--plot", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args(argv)
    has_gpu = torch.cuda.is_available()
    on_cpu = [name for name, case in CASES.items() if case.device == "cpu"]
    arguments.cases = arguments.cases or ([*CASES, "startup"] if has_gpu else on_cpu)
    if not has_gpu and any(case.device == "cuda" for _, case in _cases(arguments)):
        parser.error("these cases need a GPU; --device cpu runs them without one")
    return arguments


def _cases(arguments):
    options = ("sizes", "families", "contenders", "device")
    overrides = {name: value for name in options if (value := getattr(arguments, name))}
    for name in arguments.cases:
        yield name, dataclasses.replace(CASES.get(name, _STARTUP), **overrides)


def _can_run(contender, case, n, scipy_limit):
    if case.device == "cpu":
        return contender != "cupy" and contender not in IRS_MODES
    if contender == "scipy":
        return n <= scipy_limit
    if contender == "cupy":
        return sg.CUPY_AVAILABLE
    return not (contender in IRS_MODES and case.from_host)


def _hardware(device):
    if device == "cuda":
        return torch.cuda.get_device_name()
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(models, platform.processor())}, {os.cpu_count()} logical cores"


def _software():
    cuda = f", CUDA {torch.version.cuda}" if torch.version.cuda else ""
    return (
        f"ssblast_gemm {sg.__version__}, torch {torch.__version__}{cuda}, SciPy {scipy.__version__}"
    )


def measure_cell(case, family, n, stopwatch, arguments):
    a = make(family, n, case.device, arguments.seed)
    shape = (n,) if case.right_hand_sides == 1 else (n, case.right_hand_sides or n)
    rng = torch.Generator(case.device).manual_seed(arguments.seed + 1)
    b = torch.randn(shape, generator=rng, dtype=a.dtype, device=a.device)
    forced = {"SSBLAST_GEMM_FAMILY": case.kernel_family} if case.kernel_family else {}
    with mock.patch.dict(os.environ, forced):
        return {
            name: stopwatch.measure(name, a, b, case)
            for name in case.contenders
            if _can_run(name, case, n, arguments.scipy_limit)
        }


def main(argv=None):
    arguments = parse_arguments(argv)
    gc.freeze()  # a full collection takes 0.1 s with torch loaded
    stop = time.monotonic() + arguments.deadline
    stopwatch = Stopwatch(arguments.repeats, arguments.slow)
    plan = [
        (name, case, family, n)
        for name, case in _cases(arguments)
        for n, family in itertools.product(case.sizes, case.families)
    ]
    cells = []
    for name, case, family, n in tqdm(plan, unit="cell", disable=None):
        if time.monotonic() > stop:
            tqdm.write(f"The deadline passed with {len(plan) - len(cells)} cells left.")
            break
        torch.cuda.empty_cache()
        cell = {"case": name, "family": family, "n": n}
        cell |= {"hardware": _hardware(case.device), "software": _software()}
        if name == "startup":
            cell["startup"] = measure_startup(family, n, case.device)
        else:
            cell["results"] = measure_cell(case, family, n, stopwatch, arguments)
        cells.append(cell)
        solve_report.save(cells, arguments.output)
        tqdm.write(solve_report.summary(cell))
        sys.stdout.flush()
    if arguments.plot and cells:
        solve_report.plot(cells, arguments.output)
    print(f"Wrote {arguments.output}.*")
    ours = (
        result
        for cell in cells
        for contender, result in cell.get("results", {}).items()
        if contender in PRECISIONS
    )
    return 0 if all(result.get("meets_contract") for result in ours) else 1


if __name__ == "__main__":
    sys.exit(main())
