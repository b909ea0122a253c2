"""Times small systems and batches beside torch and CuPy, or SciPy and NumPy on the CPU.

python -m benchmarks.batches
python -m benchmarks.batches --device cpu
python -m benchmarks.batches --cases 1x100 4096x64 512x32x8 --assume-a pos

A case is members x n, or members x n x columns. Matrices are Gaussian. Every answer is checked.
"""

import argparse
import statistics
import sys

import numpy as np
import scipy.linalg
import torch

import ssblast_gemm as sg
from benchmarks.accuracy import batch_errors
from benchmarks.solve_contenders import timed

_ORDERS = (2, 8, 16, 24, 32, 48, 64, 100)
CASES = {
    "cuda": [
        *(f"1x{n}" for n in (*_ORDERS, 128, 200, 256, 300, 400, 512, 700)),
        *("65536x3", "65536x8", "32768x12", "16384x17", "65536x17", "16384x32", "8192x40"),
        *("4096x64", "2048x100", "2048x128", "1024x180", "512x256", "256x350", "128x512", "64x700"),
        *("64x1024", "16x2048", "8x4096", "16x64", "16x256", "4096x32x8", "4096x32x32"),
    ],
    "cpu": [
        *(f"1x{n}" for n in (*_ORDERS, 200, 500)),
        *("50000x3", "5000x16", "500x64", "20x256", "500x32x32"),
    ],
}
#: A call is repeated for this long, and at least three times.
_SECONDS = 0.03
#: A peer's answer need only be plausible, as it is not refined.
_PEER_BACKWARD_ERROR = 1e-13


def make_systems(case, device, is_complex=False, is_positive=False):
    """Returns A and b. A single system has no leading axis."""
    members, n, columns = (*map(int, case.split("x")), 1)[:3]
    leading, rng = (members,) * (members > 1), torch.Generator(device).manual_seed(0)
    like = {"dtype": torch.complex128 if is_complex else torch.float64, "device": device}
    a, b = (torch.randn(*leading, n, k, generator=rng, **like) for k in (n, columns))
    return a @ a.mH / n + torch.eye(n, **like) if is_positive else a, b


def contenders(a, b, assume_a):
    """Returns a call for each solver, with ours first. Each has its own kind of array."""
    device = None if a.is_cuda else "cpu"
    if not a.is_cuda:
        a, b = a.numpy(), b.numpy()
        peer = {"scipy": lambda: scipy.linalg.solve(a, b, assume_a=assume_a)}
        if a.ndim > 2:
            peer = {"numpy": lambda: np.linalg.solve(a, b)}
    elif assume_a == "pos":
        peer = {"torch": lambda: torch.cholesky_solve(b, torch.linalg.cholesky(a))}
    else:
        peer = {"torch": lambda: torch.linalg.solve(a, b)}
        if a.ndim > 2 and sg.CUPY_AVAILABLE:
            import cupy

            arrays = cupy.from_dlpack(a), cupy.from_dlpack(b)
            peer["cupy"] = lambda: cupy.linalg.solve(*arrays)
    return {"ours": lambda: sg.solve(a, b, assume_a=assume_a, device=device), **peer}


def median_seconds(call):
    """Times warm calls, and returns their median and the answer."""
    x, times = call(), []
    while len(times) < 3 or sum(times) < _SECONDS:
        times.append(timed(call)[0])
    return statistics.median(times), x


def measure(a, b, assume_a):
    """Returns each solver's seconds, and the names of those whose answer was wrong."""
    seconds, wrong = {}, []
    for name, call in contenders(a, b, assume_a).items():
        seconds[name], x = median_seconds(call)
        found = batch_errors(a, torch.from_dlpack(x), b)
        is_plausible = found["backward_error"] < _PEER_BACKWARD_ERROR
        if not (found["meets_contract"] if name == "ours" else is_plausible):
            wrong.append(name)
    return seconds, wrong


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=CASES, default=default_device)
    parser.add_argument("--cases", nargs="+", metavar="CASE")
    parser.add_argument("--assume-a", choices=("gen", "pos"), default="gen")
    parser.add_argument("--complex", action="store_true")
    arguments = parser.parse_args(argv)
    device, assume_a, has_failed = arguments.device, arguments.assume_a, False
    print(
        torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} threads"
    )
    print("| case | ours, ms | peers, ms | the faster peer over ours |\n|---|---|---|---|")
    for case in arguments.cases or CASES[device]:
        a, b = make_systems(case, device, arguments.complex, assume_a == "pos")
        seconds, wrong = measure(a, b, assume_a)
        ours = seconds.pop("ours")
        peers = ", ".join(f"{name} {1e3 * time:.3g}" for name, time in seconds.items())
        verdict = f"WRONG: {', '.join(wrong)}" if wrong else f"{min(seconds.values()) / ours:.2f}"
        print(f"| {case} | {1e3 * ours:.3g} | {peers} | {verdict} |", flush=True)
        has_failed |= bool(wrong)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
