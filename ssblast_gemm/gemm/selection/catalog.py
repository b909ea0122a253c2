"""Lists the kernels that exist for a target, and their sources."""

from __future__ import annotations

import functools

from ssblast_gemm.gemm.descriptors.instantiate import instantiate, type_constants
from ssblast_gemm.gemm.descriptors.operands import DIGIT_TYPES, INTEGER_TYPES
from ssblast_gemm.gemm.descriptors.records import GemmDesc, KernelDesc, Types
from ssblast_gemm.gemm.families import FAMILIES
from ssblast_gemm.gemm.families.base import Family
from ssblast_gemm.gemm.selection.targets import Target
from ssblast_gemm.runtime import KernelSource

SUM_SPLITS_THREADS = 256


def family_for(target: Target, dtype: str, k: int = 1) -> Family:
    """Picks the target's family if it takes the type, else its fallback. SIMT serves K = 0."""
    family = FAMILIES[target.family if k > 0 else "simt"]
    if dtype not in family.dtypes:
        family = FAMILIES[family.fallback]
    if dtype not in family.dtypes:
        raise ValueError(f"the {target.family} kernels cannot load {dtype}; widen it first")
    return family


@functools.cache
def kernels_for(
    target: Target, family: Family, types: Types, core: bool = False
) -> tuple[KernelDesc, ...]:
    """Lists the family's kernels that fit the target's shared memory."""
    return tuple(
        kernel
        for kernel in family.kernels(types)
        if family.shared_bytes(kernel, types) <= target.shared_memory
        and (not core or family.is_core(kernel, types.dtype))
    )


def sum_type(dtype: str) -> str:
    """Names the type that a product of such operands is summed in."""
    if dtype in DIGIT_TYPES:
        return "f64"
    return "s32" if dtype in INTEGER_TYPES else "f32"


@functools.cache
def kernel_source(kernel: KernelDesc, types: Types) -> KernelSource:
    return FAMILIES[kernel.family].source(kernel, types)


@functools.cache
def sum_splits_source(types: Types) -> KernelSource:
    """Writes the kernel that finishes a split K whose partial sums are in global memory."""
    summed = types._replace(dtype=sum_type(types.dtype), scales_along_k=False)
    name = "_".join(["sum_splits", summed.dtype, types.out, *types.features.words])
    return instantiate(name, "sum_splits", SUM_SPLITS_THREADS, type_constants(summed))


def sources_for(target: Target, types: Types, core: bool = False) -> list[KernelSource]:
    """Lists every binary that may run for these types, whatever the shape and the strides of C.

    With ``core``, lists those that a ``WindowedGemm`` may run on an aligned C with beta 0 or 1.
    """
    family = family_for(target, types.dtype)
    desc = GemmDesc(types.dtype, 0, 0, 0, types.out, types.scales_along_k, features=types.features)
    kernels = [k for k in kernels_for(target, family, types, core) if k.serves(desc)]
    sources = [kernel_source(kernel, types) for kernel in kernels]
    if not (core or family.uses_clusters) and any(kernel.max_splits > 1 for kernel in kernels):
        sources.append(sum_splits_source(types))
    return list(dict.fromkeys(sources))
