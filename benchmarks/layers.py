"""Times the products of real layers beside torch's: python -m benchmarks.layers

A ratio is torch's time over ours, so above 1 is faster. Each product is timed in bursts with
a cold L2 cache, and sustained. Nothing is tuned: every kernel is the cost model's choice, or a
shipped result's.
"""

import argparse
import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import torch
from torch.nn import functional

from benchmarks.gemm import host_time
from ssblast_gemm import gemm, grouped_gemm
from ssblast_gemm.gemm.diagnostics.comparison import METHODS, TURNS, time_contenders
from ssblast_gemm.gemm.diagnostics.samples import random_sample
from ssblast_gemm.gemm.formats.table import FORMATS
from ssblast_gemm.gemm.tuning.timing import cold_copies
from ssblast_gemm.gemm.tuning.tuner import SETTING

PAGE = Path(__file__).parents[1] / "docs" / "gemm-performance.md"


class Case(NamedTuple):
    name: str
    shape: tuple[int, int, int]
    out_dtype: torch.dtype = torch.bfloat16
    #: The operands whose columns are contiguous.
    transposed: str = ""
    bias: bool = False
    gate: bool = False
    batch: int = 0
    groups: int = 0

    @property
    def label(self):
        words = [" × ".join(map(str, self.shape)), *(f"{x} transposed" for x in self.transposed)]
        words += ["bias"] * self.bias + ["silu_gate"] * self.gate
        words += [f"batch of {self.batch}"] * bool(self.batch)
        return ", ".join(words + [f"{self.groups} groups"] * bool(self.groups))

    @property
    def multiply_adds(self):
        m, n, k = self.shape
        return max(self.batch, 1) * m * n * k


UNTUNED_SHAPES = (
    (3072, 5120, 7168),
    (6144, 6144, 6144),
    (5120, 5120, 5120),
    (4096, 11008, 4096),
    (4096, 4096, 11008),
    (8192, 14336, 4096),
    (2048, 7168, 7168),
    (7168, 2048, 16384),
    (12288, 3072, 3072),
    (16384, 6144, 2048),
    (2560, 10240, 2560),
    (10000, 4800, 3200),
    (2304, 6656, 5120),
)
#: Experts, and the rows of all together with N and K.
MIXTURES = (
    (8, (8192, 4096, 4096)),
    (32, (8192, 2880, 2880)),
    (128, (16384, 1536, 2048)),
    (128, (2048, 1536, 2048)),
)
CUBE = 4096, 4096, 4096
PARTS = {
    "untuned": [Case(x, shape, torch.float32) for shape in UNTUNED_SHAPES for x in ("bf16", "f16")],
    "orders": [Case("bf16", CUBE, transposed=which) for which in ("", "a", "b", "ab")],
    "epilogues": [
        Case(name, CUBE, bias=not gate, gate=gate)
        for gate in (False, True)
        for name in ("bf16", "e4m3")
    ],
    "batches": [
        Case("bf16", (768, 640, 1024), batch=48),
        Case("bf16", (2048, 2048, 2048), batch=8),
        Case("bf16", (1024, 1024, 128), batch=128),
        Case("bf16", (128, 128, 512), batch=512),
    ],
    "groups": [Case(x, shape, groups=count) for count, shape in MIXTURES for x in ("bf16", "e4m3")],
    "weights": [
        *(Case("bf16xnvfp4", (m, 8192, 8192)) for m in (1, 8, 16, 128, 4096)),
        *(Case(x, (m, 8192, 8192)) for x in ("bf16xmxfp4", "bf16xe4m3") for m in (16, 4096)),
    ],
}


def uneven_ends(groups, rows):
    """Draws sizes that differ widely, with every eighth 0. torch's fp8 needs multiples of 16."""
    shares = torch.empty(groups).exponential_(generator=torch.Generator().manual_seed(groups))
    shares[3::8] = 0
    return (shares.cumsum(0) / shares.sum() * rows / 16).round().mul(16).to("cuda", torch.int32)


def arguments_of(case, seed):
    """Draws the keyword arguments of our call."""
    m, n, _ = case.shape
    a_lead = (case.batch,) * bool(case.batch)
    b_lead = (case.groups,) if case.groups else a_lead
    sample = random_sample(case.name, *case.shape, seed=seed, batches=(a_lead, b_lead))
    arguments = {"a": sample.a, "b": sample.b, "sfb": sample.sfb, "out_dtype": case.out_dtype}
    arguments |= {x: arguments[x].mT.contiguous().mT for x in case.transposed}
    if case.name == "e4m3":
        # torch's grouped product takes a scale for each row, and its plain one is fastest with one.
        shapes = [(m,), (*b_lead, n)] if case.groups else [(), ()]
        arguments["scale_a"], arguments["scale_b"] = (torch.rand(s, device="cuda") for s in shapes)
    if case.bias:
        arguments["bias"] = torch.randn(n, device="cuda", dtype=case.out_dtype)
    if case.gate:
        arguments["activation"] = "silu_gate"
    if case.groups:
        arguments["ends"] = uneven_ends(case.groups, m)
    return arguments


def torch_call(case, arguments):
    """Makes torch's call for the same product; for quantised weights, on bfloat16 ones."""
    a, b, bias, ends = (arguments.get(name) for name in ("a", "b", "bias", "ends"))
    if FORMATS[case.name].weights:
        b = torch.randn(case.shape[1:], device="cuda", dtype=a.dtype)
    if case.name == "e4m3":
        operands = a, b.mT, arguments["scale_a"], arguments["scale_b"]
        function = partial(torch._scaled_grouped_mm, offs=ends) if case.groups else torch._scaled_mm
        product = partial(function, *operands, bias=bias, out_dtype=case.out_dtype)
    elif case.groups:
        product = partial(torch._grouped_mm, a, b.mT, ends)
    elif case.batch:
        product = partial(torch.bmm, a, b.mT)
    elif case.out_dtype is torch.float32:
        product = partial(torch.mm, a, b.T, out_dtype=case.out_dtype)
    else:
        product = partial(functional.linear, a, b, bias)
    # glu stands in for a fused silu gate, which eager torch lacks: it moves the same bytes.
    return (lambda: functional.glu(product())) if case.gate else product


def contenders_of(case):
    """Makes our calls and torch's, on enough copies of the operands to defeat the L2 cache."""
    copies = [arguments_of(case, 0)]
    count = cold_copies(copies[0]["a"].nbytes + copies[0]["b"].nbytes)
    copies += [arguments_of(case, seed) for seed in range(1, count)]
    ours = [partial(grouped_gemm if case.groups else gemm, **each) for each in copies]
    return ours, [torch_call(case, each) for each in copies]


def by_do_bench(contenders):
    """Times with Triton's function as it comes, once in each order, and takes the means."""
    from triton.testing import do_bench

    ours, theirs = (calls[0] for calls in contenders)
    first, second, third, fourth = (do_bench(call) / 1e3 for call in (ours, theirs, theirs, ours))
    return (first + fourth) / 2, (second + third) / 2


def table(cases, times, machine):
    """Lays out a part, with a column for each format. `times` has both sides' for each method."""
    ratios = {case: [theirs / ours for ours, theirs in times[case]] for case in cases}

    def spelled(numbers):
        return " / ".join(f"{number:.3f}" for number in numbers)

    cells = {
        (x.label, x.name): f"{spelled(ratios[x])} ({1e6 * times[x][0][0]:,.1f})" for x in cases
    }
    labels, names = (dict.fromkeys(each) for each in zip(*cells, strict=True))
    rows = [["M × N × K", *names], ["---"] * (1 + len(names))]
    rows += [[label, *(cells.get((label, name), "") for name in names)] for label in labels]
    means = spelled(map(geometric_mean, zip(*ratios.values(), strict=True)))
    lines = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return f"{lines}\n*The geometric mean is {means}. {machine}.*\n"


def write_tables(page, tables):
    """Replaces each of the tables that the page has a marked place for."""
    text = page.read_text(encoding="utf-8")
    for name, new in tables.items():
        start, end = f"<!-- benchmarks.layers: {name} -->\n", "<!-- end -->"
        place = f"{re.escape(start)}.*?{end}"
        text = re.sub(place, f"{start}\n{new}\n{end}", text, flags=re.DOTALL)
    page.write_text(text, encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--turns", type=int, default=TURNS, help="for each contender and method")
    parser.add_argument("--do-bench", action="store_true", help="time by Triton's do_bench instead")
    parser.add_argument("--write", action="store_true", help=f"put the tables in {PAGE.name}")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "this benchmark needs an NVIDIA GPU\n")
    os.environ[SETTING] = "0"
    contenders = {case: contenders_of(case) for part in options.parts for case in PARTS[part]}
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # Compiles side by side.
        list(pool.map(lambda calls: calls[0][0]().shape, contenders.values()))
    times = {case: [] for case in contenders}
    # Bursts come first, while the GPU is rested. It then stays at its power limit for the rest.
    for method in [None] if options.do_bench else METHODS:
        for case, calls in contenders.items():
            times[case].append(
                time_contenders(calls, case.multiply_adds, options.turns, method)
                if method
                else by_do_bench(calls)
            )
    machine = f"{torch.cuda.get_device_name()}; torch {torch.__version__}"
    suffix = " by do_bench" * options.do_bench
    tables = {part + suffix: table(PARTS[part], times, machine) for part in options.parts}
    for name, text in tables.items():
        print(f"### {name}\n\n{text}")
    if options.write:
        write_tables(PAGE, tables)
    if not options.do_bench:
        host_time()


if __name__ == "__main__":
    main()
