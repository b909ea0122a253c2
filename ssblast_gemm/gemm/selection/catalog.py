"""Which kernels exist for a target, and their sources."""

from __future__ import annotations

import functools

from ssblast_gemm.gemm.descriptors.instantiate import element_constants, instantiate
from ssblast_gemm.gemm.descriptors.operands import FP8_TYPES, INTEGER_TYPES, OPERAND_BYTES
from ssblast_gemm.gemm.descriptors.records import GemmDesc, KernelDesc
from ssblast_gemm.gemm.families import FAMILIES
from ssblast_gemm.gemm.families.base import Family
from ssblast_gemm.gemm.selection.targets import Target
from ssblast_gemm.runtime import KernelSource

SUM_SPLITS_THREADS = 256


def family_for(target: Target, dtype: str, k: int = 1) -> Family:
    """The target's family if it takes the type, else its fallback. SIMT serves K = 0."""
    family = FAMILIES[target.family if k > 0 else "simt"]
    if dtype not in family.types:
        family = FAMILIES[family.fallback]
    if dtype not in family.types:
        raise ValueError(f"the {target.family} kernels cannot load {dtype}; widen it first")
    return family


@functools.cache
def kernels_for(
    target: Target, family: Family, dtype: str, scales_along_k: bool, core: bool = False
) -> tuple[KernelDesc, ...]:
    """The family's kernels that fit the target's shared memory."""
    return tuple(
        kernel
        for kernel in family.kernels(dtype, scales_along_k)
        if family.shared_bytes(kernel, dtype, scales_along_k) <= target.shared_memory
        and (not core or family.is_core(kernel, dtype))
    )


def sum_type(dtype: str) -> str:
    """The type that a product of such operands is summed in."""
    return "s32" if dtype in INTEGER_TYPES else "f32"


@functools.cache
def kernel_source(kernel: KernelDesc, dtype: str, out: str, scales_along_k: bool) -> KernelSource:
    return FAMILIES[kernel.family].source(kernel, dtype, out, scales_along_k)


@functools.cache
def sum_splits_source(dtype: str, out: str, scales_along_k: bool) -> KernelSource:
    """The kernel that finishes a split K whose partial sums are in global memory."""
    summed = sum_type(dtype)
    name = f"sum_splits_{summed}_{out}" + ("_scaled" if scales_along_k else "")
    constants = element_constants(summed, out, scales_along_k)
    return instantiate(name, "sum_splits", SUM_SPLITS_THREADS, constants)


def sources_for(
    target: Target, dtype: str, out: str, scales_along_k: bool = False, core: bool = False
) -> list[KernelSource]:
    """Every binary that may run for these types, whatever the shape and the strides of C."""
    family = family_for(target, dtype)
    desc = GemmDesc(dtype, 0, 0, 0, out, scales_along_k)
    kernels = [
        k for k in kernels_for(target, family, dtype, scales_along_k, core) if k.serves(desc)
    ]
    sources = [kernel_source(kernel, dtype, out, scales_along_k) for kernel in kernels]
    if not core and not family.uses_clusters:
        sources.append(sum_splits_source(dtype, out, scales_along_k))
    return list(dict.fromkeys(sources))


def core_sources(target: Target, dtype: str, scales_along_k: bool = False) -> list[KernelSource]:
    """What a ``WindowedGemm`` may run on an aligned float32 C with beta 0 or 1."""
    return sources_for(target, dtype, "f32", scales_along_k, core=True)


def all_sources(target: Target) -> list[KernelSource]:
    """Every tiling of every operand type, with the output that it is summed in."""
    sources = [
        source
        for dtype in (*OPERAND_BYTES, *sorted(target.tensor_core_types - OPERAND_BYTES.keys()))
        for scales_along_k in ((False, True) if dtype in FP8_TYPES else (False,))
        for source in sources_for(target, dtype, sum_type(dtype), scales_along_k)
    ]
    return list(dict.fromkeys(sources))
