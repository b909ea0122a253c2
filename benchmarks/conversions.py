"""Times quantize, pack and their inverses beside a plain copy, and the host time of gemm().

python -m benchmarks.conversions [--size 8192]
"""

import argparse
import statistics
import time
from functools import partial

import torch

import ssblast_gemm as sg
from ssblast_gemm.gemm.conversion import launches
from ssblast_gemm.gemm.conversion.launches import DecodeJob, Rows
from ssblast_gemm.gemm.diagnostics.samples import random_sample
from ssblast_gemm.gemm.formats.table import TYPE_NAMES
from ssblast_gemm.runtime import current_stream


def device_seconds(call, calls=10, repeats=5):
    """The median time of a call within a replayed graph, which leaves the host out."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            call()
    times = []
    for _ in range(repeats + 1):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / calls / 1e3)
    return statistics.median(times[1:])


def host_seconds(call, calls=200, repeats=7):
    """The median time to queue a call, with too few calls to fill the launch queue."""
    times = []
    for _ in range(repeats + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def widening(name, packed, scales, dtype):
    """The launch by which gemm() widens an operand, and its output."""
    fmt, (rows, columns) = sg.DTYPES[name], packed.shape
    wide = torch.empty(rows, fmt.k_of(columns), dtype=dtype, device="cuda")
    device = wide.get_device()
    blocked = None if scales is None else sg.to_blocked(scales)

    def call():
        factors = Rows() if scales is None else Rows.blocked(blocked.data_ptr(), scales.shape[1])
        job = DecodeJob(Rows.of(packed), Rows.of(wide), factors, rows)
        launch = launches.decode(device, fmt, TYPE_NAMES.get(dtype, "e4m3"), job, DecodeJob())
        launch(current_stream(device))

    return call, wide


def conversions(size):
    """Each conversion's label, its call, and the tensors that it reads and writes."""
    x = torch.randn(size, size, device="cuda")
    yield "copy", partial(torch.neg, x), (x, x)
    for name in ("nvfp4", "mxfp8", "mxfp4", "e3m2", "e2m1"):
        scaled = sg.DTYPES[name].sf is not None
        encode = sg.quantize if scaled else sg.pack
        stored = encode(x, name) if scaled else (encode(x, name),)
        for values in (x, x.bfloat16(), x.half()):
            label = f"{encode.__name__} {TYPE_NAMES[values.dtype]} to {name}"
            yield label, partial(encode, values, name), (values, *stored)
        if scaled:
            yield f"dequantize {name}", partial(sg.dequantize, *stored, name), (x, *stored)
            call, wide = widening(name, *stored, torch.bfloat16)
        else:
            yield f"unpack {name}", partial(sg.unpack, *stored, name, size), (x, *stored)
            call, wide = widening(name, *stored, None, torch.float8_e4m3fn)
        yield f"widen {name}", call, (wide, *stored)
    for view in (x.T, x.half().T, x.char().T):
        call = partial(launches.with_contiguous_columns, x.get_device(), view)
        yield f"transpose {8 * view.itemsize}-bit", call, (view, view)


def host_calls():
    for name in ("bf16", "e4m3", "nvfp4"):
        arguments = random_sample(name, 256, 256, 256).arguments
        yield f"gemm {name}", partial(sg.gemm, **arguments)
        yield f"gemm {name}, out=", partial(sg.gemm, **arguments, out=sg.gemm(**arguments))
    a = torch.randn(256, 256, device="cuda").bfloat16()
    yield "torch.mm bf16", partial(torch.mm, a, a.T)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=8192, help="rows, and values in each")
    size = parser.parse_args().size
    print(f"{torch.cuda.get_device_name()}, {size} x {size}\n")
    print(f"{'':26}{'µs':>8}{'GB/s':>8}{'of copy':>9}")
    copy_rate = None
    for label, call, tensors in conversions(size):
        seconds = device_seconds(call)
        rate = sum(tensor.nbytes for tensor in tensors) / seconds
        copy_rate = copy_rate or rate
        print(f"{label:26}{seconds * 1e6:8.1f}{rate / 1e9:8.0f}{rate / copy_rate:9.2f}")
    print("\nHost time of a warm call at 256 x 256 x 256, µs")
    for label, call in host_calls():
        print(f"{label:26}{host_seconds(call) * 1e6:8.1f}")


if __name__ == "__main__":
    main()
