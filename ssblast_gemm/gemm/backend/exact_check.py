"""Checks every kernel of one `Types` on exact products. first_use.py decides when, and where."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ssblast_gemm.gemm.backend.exact_product import MEMBERS, Draws, ExactProduct
from ssblast_gemm.gemm.backend.geometry import plan_launch
from ssblast_gemm.gemm.backend.prepared import PreparedGemm, prepare_gemm
from ssblast_gemm.gemm.backend.windows import WindowedGemm
from ssblast_gemm.gemm.descriptors.operands import DIGIT_TYPES, Window, k_multiple_of
from ssblast_gemm.gemm.descriptors.records import PLAIN, Features, KernelDesc, LaunchSpec, Types
from ssblast_gemm.gemm.formats.product import SCALE_BLOCK, output_columns
from ssblast_gemm.gemm.formats.table import TORCH_TYPES
from ssblast_gemm.gemm.selection.catalog import family_for, kernels_for
from ssblast_gemm.gemm.selection.cost_model import Limits
from ssblast_gemm.gemm.selection.targets import Target, device_target
from ssblast_gemm.runtime import Launch, Replay
from ssblast_gemm.runtime.integers import ceil_div, round_up

#: `main` prints this and a kernel's name before it runs it, and PASSED after the last.
RUNNING, PASSED = "running ", "passed"
#: The exit status of `main` when the GPU has no room. It says nothing about the kernels.
NO_MEMORY = 3
#: Part of a verdict's name. Raise it when the check asks more, so that old passes do not count.
CHECK_VERSION = 2

#: Ragged, and long enough to go round every ring of stages, and for the largest cluster to split K.
#: On so few SMs, each CTA also takes more tiles than it has accumulators.
_M, _N, _STAGES, _SMS = 700, 848, 16, 4
#: One ends inside a tile and halfway through the longest stage; the other runs to the edges. They
#: share no element, so their launches may overlap.
_WINDOWS = (
    Window(range(128, 352), range(256, 544), range(256, 384)),
    Window(range(384, _M), range(128, _N), range(256)),
)


class Case(NamedTuple):
    """Work to check, and the product that it computes."""

    product: ExactProduct
    prepared: PreparedGemm
    #: The parts of the product that the work computes, if not the whole.
    windows: tuple[Window, ...] = ()


def memory_of(device: int) -> torch.device:
    """Names where the GPU's tensors live."""
    return torch.device("cuda", device)


def cases(device: int, types: Types) -> Iterator[Case]:
    """Lists every way in which the kernels for these types are launched.

    Each runs in both operand orders, with and without beta, with each split of K, on windows, and
    from a CUDA graph.
    """
    target, memory = device_target(device), memory_of(device)
    family = family_for(target, types.dtype)
    kernels, core = (kernels_for(target, family, types, core) for core in (False, True))
    least_k = max(window.inner.stop for window in _WINDOWS) + 1
    if types.dtype in DIGIT_TYPES:
        # They only run on windows, where their pairs alone go round the stages.
        for dtype in DIGIT_TYPES:
            product = _product(types._replace(dtype=dtype), least_k, 1, memory)
            yield from _window_cases(device, target, product, core)
        return
    k = max(least_k, _STAGES * family.tile_k(kernels[0], types.dtype) + 40)
    for beta in (0, 1):
        product = _product(types, k, beta, memory)
        yield from _whole_cases(device, target, product, kernels)
    if types.out == "f32" and types.features == PLAIN:
        yield from _window_cases(device, target, product, core)


def main() -> int:
    """Checks the device and types that the command line names, and returns the exit status."""
    index = sys.argv[-2]
    dtype, out, scales_along_k, features = json.loads(sys.argv[-1])
    types = Types(dtype, out, scales_along_k, Features(*features))
    if (memory := memory_of(int(index))).type == "cuda":
        torch.cuda.set_device(memory)
    try:
        for product, prepared, windows in cases(int(index), types):
            print(RUNNING + prepared.name, flush=True)
            product.launch(prepared)
            if wrong := product.wrong_elements(*windows):
                print(f"{wrong} elements are wrong", file=sys.stderr)
                return 1
    except torch.OutOfMemoryError:
        print("the GPU is out of memory", file=sys.stderr)
        return NO_MEMORY
    print(PASSED)
    return 0


def _product(types: Types, k: int, beta: int, device: torch.device) -> ExactProduct:
    draws, k, features = Draws(device), round_up(k, k_multiple_of(types.dtype)), types.features

    def scales(_: int, rows: int) -> Tensor | None:
        return draws.scales_along_k(rows, k, SCALE_BLOCK) if types.scales_along_k else None

    operands = draws.operands(types, (_M, _N, k), scales)
    batch = (MEMBERS,) if features.stacking == "batch" else ()
    arena = torch.empty((*batch, _M + 1, _N + 128), dtype=TORCH_TYPES[types.out], device=device)
    c = arena[..., :_M, : output_columns(_N, features.activation)]
    return ExactProduct(types.dtype, operands, c, (2, beta), features)


def _whole_cases(
    device: int, target: Target, product: ExactProduct, kernels: tuple[KernelDesc, ...]
) -> Iterator[Case]:
    desc = product.desc
    family = family_for(target, desc.dtype)
    stacking = desc.features.stacking
    may_split = stacking != "groups" if family.uses_clusters else not stacking

    def prepare(spec: LaunchSpec) -> PreparedGemm:
        plan = plan_launch(spec, desc, target, Limits(sm_limit=_SMS))
        name, launch = prepare_gemm(device, plan, product.arguments)
        return PreparedGemm(name + f" with K in {spec.splits} splits" * (spec.splits > 1), launch)

    for swapped in (False, True) if desc.can_swap else (False,):
        seen = desc.swapped() if swapped else desc
        for kernel in (kernel for kernel in kernels if kernel.serves(seen)):
            steps = ceil_div(desc.k, family.tile_k(kernel, desc.dtype))
            most = max(1, min(kernel.max_splits, steps // 2)) if may_split else 1
            specs = [LaunchSpec(kernel, swapped, 1 + more, swizzle=2) for more in range(most)]
            for spec in specs if desc.accumulates else specs[:1]:
                yield Case(product, prepare(spec))
            if not desc.accumulates:
                # Without beta, a second launch gives the same C. A workspace needs torch's graphs.
                prepared = prepare(specs[-1] if family.uses_clusters else specs[0])
                yield Case(product, _in_a_graph([prepared, prepared]))


def _window_cases(
    device: int, target: Target, product: ExactProduct, kernels: tuple[KernelDesc, ...]
) -> Iterator[Case]:
    """Runs kernels as the solver does, which also lets some launches overlap the one before."""
    windowed = WindowedGemm(device, target, product.desc, product.arguments)
    for kernel in kernels:
        spec = LaunchSpec(kernel, swizzle=2)
        launches = [
            PreparedGemm(*windowed.prepare(*window, _SMS, overlap, spec=spec))
            for overlap, window in zip((False, True), _WINDOWS, strict=True)
        ]
        for prepared, window in zip(launches, _WINDOWS, strict=True):
            yield Case(product, prepared, (window,))
        yield Case(product, _in_a_graph(launches), _WINDOWS)


def _in_a_graph(steps: list[PreparedGemm]) -> PreparedGemm:
    """Joins single launches of one kernel in a CUDA graph, as the solver replays its own."""
    launches = [cast(Launch, step.launch) for step in steps]
    return PreparedGemm(f"{steps[0].name} in a graph", Replay(launches))
