"""Times a NumPy matrix that does not fit on the GPU beside its factors.

python -m benchmarks.left_on_host --size 32768 --limit 6 --scipy
python -m benchmarks.left_on_host --size 100000 --repeats 1
"""

import argparse
import time

import scipy.linalg
import torch

import ssblast_gemm as sg
from benchmarks.by_rows import make_rows, residual_and_norm, right_side, verdict
from ssblast_gemm.runtime.arrays import upload


def checked(a, x, b):
    x, b = (torch.from_numpy(each).cuda() for each in (x, b))
    strips = (upload(strip, x.device, x.dtype) for strip in torch.from_numpy(a).split(512))
    return verdict(*residual_and_norm(strips, x, b), x)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=32768)
    parser.add_argument("--limit", type=float, help="the GiB of GPU memory that torch may use")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--scipy", action="store_true", help="time SciPy's LU too")
    arguments = parser.parse_args()
    n = arguments.size
    a, b = make_rows("gaussian", n, range(n), "cuda", "cpu").numpy(), right_side(n, "cpu").numpy()
    torch.cuda.empty_cache()
    if arguments.limit:
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(arguments.limit * 2**30 / total)
    print(f"{torch.cuda.get_device_name()}, {torch.get_num_threads()} threads, n = {n:,}")
    for _ in range(arguments.repeats):
        start = time.perf_counter()
        x, report = sg.solve(a, b, return_report=True)
        seconds = time.perf_counter() - start
        print(
            f"solve: {seconds:.2f} s, {torch.cuda.max_memory_reserved() / 2**30:.2f} GiB reserved"
        )
    print(report, flush=True)
    print(checked(a, x, b), flush=True)
    if arguments.scipy:
        start = time.perf_counter()
        # scipy.linalg.solve has been seen to raise MemoryError at n = 32,768, with room to spare.
        x = scipy.linalg.lu_solve(scipy.linalg.lu_factor(a), b)
        peer = time.perf_counter() - start
        print(f"SciPy: {peer:.1f} s, {peer / seconds:.1f} times as long; {checked(a, x, b)}")


if __name__ == "__main__":
    main()
