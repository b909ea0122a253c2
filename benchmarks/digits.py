"""Times the solver's updates in int8 digits beside float64: python -m benchmarks.digits

A figure is 2MNK over the time, in TFLOP/s, for C -= A @ B.T with a float64 C. The first table has
the cost model's kernel, and the second each kernel in turn.
"""

import argparse
import functools

import torch

from benchmarks.gemm import print_row
from ssblast_gemm.gemm.backend.first_use import checked_target
from ssblast_gemm.gemm.descriptors.operands import DIGIT_TYPES
from ssblast_gemm.gemm.descriptors.records import LaunchSpec, Types
from ssblast_gemm.gemm.selection.catalog import family_for, kernel_source, kernels_for
from ssblast_gemm.gemm.tuning.timing import as_graph, time_in_turns
from ssblast_gemm.gemm.updates import Operand, Output, Scale, UpdateKernels
from ssblast_gemm.runtime import current_stream, load_kernels

#: Trailing updates, then those within a block of columns.
SHAPES = (
    (4096, 4096, 512),
    (8192, 8192, 1024),
    (16384, 16384, 1024),
    (16384, 16384, 2048),
    (32768, 32768, 1024),
    (4096, 128, 384),
    (16384, 128, 128),
    (16384, 128, 896),
    (128, 16384, 512),
    (32768, 128, 512),
)
BY_KERNEL = (("s8x3", SHAPES[2]), ("s8x4", SHAPES[2]), ("s8x6", SHAPES[2]), ("s8x4", SHAPES[7]))
#: Shorter products run this many to a CUDA graph, which leaves the host's time out.
_SHORT, _CALLS_PER_GRAPH = 2**32, 10


class Update:
    """Random digits and a C, for one shape."""

    def __init__(self, dtype, shape, c):
        m, n, k = self._shape = shape
        self._digits = torch.randint(
            -128, 128, (m + n, DIGIT_TYPES[dtype] * k), dtype=torch.int8, device="cuda"
        )
        self._scales = torch.full((max(m, n),), 2.0**-12, device="cuda")
        a, b = (
            Operand(x.data_ptr(), x.stride(0), Scale(self._scales.data_ptr(), 1), x.data_ptr() + k)
            for x in self._digits.split([m, n])
        )
        output = Output(c.data_ptr(), c.stride(0), 1, "f64")
        self._windows = UpdateKernels(0, dtype, "f64", False).on_windows(shape, a, b, output, -1)

    def call(self, spec=None):
        prepared = self._windows.prepare(*map(range, self._shape), spec=spec)
        return lambda: prepared.launch(current_stream(0))


def rates(shape, calls):
    """Times the calls in turns, and returns their TFLOP/s as text."""
    m, n, k = shape
    count = _CALLS_PER_GRAPH if m * n * k < _SHORT else 1
    works = [as_graph([call] * count) for call in calls] if count > 1 else calls
    times = time_in_turns(works, turns=3, turn_seconds=0.01)
    return [f"{2e-12 * m * n * k * count / seconds:.1f}" for seconds in times]


def by_shape():
    print_row("M × N × K", *DIGIT_TYPES, "torch.addmm")
    print_row(*["---"] * (2 + len(DIGIT_TYPES)))
    for shape in SHAPES:
        m, n, k = shape
        if 12 * m * n > torch.cuda.mem_get_info()[0]:
            print_row(" × ".join(map(str, shape)), "too large for the free memory")
            continue
        c, a, b = (
            torch.randn(size, dtype=torch.float64, device="cuda")
            for size in ((m, n), (m, k), (k, n))
        )
        updates = [Update(dtype, shape, c) for dtype in DIGIT_TYPES]
        calls = [
            *(update.call() for update in updates),
            functools.partial(c.addmm_, a, b, alpha=-1),
        ]
        print_row(" × ".join(map(str, shape)), *rates(shape, calls))


def by_kernel(specs):
    columns = []
    for dtype, shape in BY_KERNEL:
        c = torch.zeros(shape[:2], dtype=torch.float64, device="cuda")
        update = Update(dtype, shape, c)
        columns.append(rates(shape, [update.call(spec) for spec in specs]))
    print_row("kernel", *(f"{dtype}, {' × '.join(map(str, shape))}" for dtype, shape in BY_KERNEL))
    print_row(*["---"] * (1 + len(BY_KERNEL)))
    for spec, *cells in zip(specs, *columns, strict=True):
        print_row(f"{spec.describe()}, {spec.kernel.deferred} deferred", *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument(
        "--also",
        nargs=3,
        type=int,
        action="append",
        default=[],
        metavar=("WIDTH", "DEFERRED", "SWIZZLE"),
        help="on Hopper, one more row: the first clustered kernel with these in place of its own",
    )
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "this benchmark needs an NVIDIA GPU\n")
    types = Types("s8x4", "f64")
    target = checked_target(0, types)
    kernels = kernels_for(target, family_for(target, types.dtype), types)
    specs = [
        LaunchSpec(kernel, swizzle=2048 // (kernel.tile_m * kernel.cluster_m)) for kernel in kernels
    ]
    for width, deferred, swizzle in arguments.also:
        specs.append(
            LaunchSpec(kernels[1]._replace(tile_n=width, deferred=deferred), swizzle=swizzle)
        )
    load_kernels({kernel_source(spec.kernel, types) for spec in specs}, 0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    by_shape()
    print()
    by_kernel(specs)


if __name__ == "__main__":
    main()
