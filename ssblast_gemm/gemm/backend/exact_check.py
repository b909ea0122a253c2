"""Runs every kernel for some types on exact products. first_use.py decides when, and where."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from typing import NamedTuple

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
from ssblast_gemm.runtime.integers import round_up

#: `main` prints this and a kernel's name before it runs it, and PASSED after the last.
RUNNING, PASSED = "running ", "passed"
#: Its exit status when the GPU has no room for the check, which says nothing about the kernels.
NO_MEMORY = 3

#: Ragged, and long enough to go round every ring of stages. On so few SMs, each CTA also takes more
#: tiles than it has accumulators.
_M, _N, _STAGES, _SMS = 700, 848, 9, 4
_LONGEST_STAGE = 256
#: One ends inside a tile and halfway through the longest stage; the other runs to the edges.
_WINDOWS = (
    Window(range(128, 416), range(256, 544), range(256, 384)),
    Window(range(384, _M), range(128, _N), range(256)),
)


class Case(NamedTuple):
    """A launch to check, and the product that it computes."""

    product: ExactProduct
    prepared: PreparedGemm
    window: Window | None = None


def memory_of(device: int) -> torch.device:
    """Names where the GPU's tensors live."""
    return torch.device("cuda", device)


def cases(device: int, types: Types) -> Iterator[Case]:
    """Lists each kernel in both operand orders, with and without beta, and then on windows."""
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
    index, (dtype, out, scales_along_k, features) = sys.argv[-2], json.loads(sys.argv[-1])
    types = Types(dtype, out, scales_along_k, Features(*features))
    if (memory := memory_of(int(index))).type == "cuda":
        torch.cuda.set_device(memory)
    try:
        for product, prepared, window in cases(int(index), types):
            print(RUNNING + prepared.name, flush=True)
            product.launch(prepared)
            if wrong := product.wrong_elements(window):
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
    for swapped in (False, True) if desc.can_swap else (False,):
        seen = desc.swapped() if swapped else desc
        for kernel in (kernel for kernel in kernels if kernel.serves(seen)):
            # Each kernel runs with and without beta, and K is split in one of the two.
            may_split = desc.accumulates and desc.features.stacking != "groups"
            splits = min(kernel.max_splits, 2) if may_split and desc.k > _LONGEST_STAGE else 1
            spec = LaunchSpec(kernel, swapped, splits, swizzle=2)
            plan = plan_launch(spec, desc, target, Limits(sm_limit=_SMS))
            yield Case(product, prepare_gemm(device, plan, product.arguments))


def _window_cases(
    device: int, target: Target, product: ExactProduct, kernels: tuple[KernelDesc, ...]
) -> Iterator[Case]:
    """Runs kernels as the solver does, which also lets some launches overlap the one before."""
    windowed = WindowedGemm(device, target, product.desc, product.arguments)
    for kernel in kernels:
        for overlap, window in zip((False, True), _WINDOWS, strict=True):
            spec = LaunchSpec(kernel, swizzle=2)
            prepared = PreparedGemm(*windowed.prepare(*window, _SMS, overlap, spec=spec))
            yield Case(product, prepared, window)
