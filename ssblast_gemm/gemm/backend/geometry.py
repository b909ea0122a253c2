"""Turns a chosen launch into its geometry and arguments. Needs no GPU."""

from __future__ import annotations

import functools
from typing import NamedTuple

from ssblast_gemm.gemm.descriptors.operands import Operand, Output
from ssblast_gemm.gemm.descriptors.records import GemmDesc, KernelDesc, LaunchSpec
from ssblast_gemm.gemm.descriptors.tensor_map import TensorMapDesc
from ssblast_gemm.gemm.families import FAMILIES
from ssblast_gemm.gemm.selection.catalog import kernel_source
from ssblast_gemm.gemm.selection.cost_model import Limits, select
from ssblast_gemm.gemm.selection.targets import Target
from ssblast_gemm.runtime import KernelSource


class Schedule(NamedTuple):
    """As in kernels/params.cuh."""

    cluster_m: int
    cluster_n: int
    splits: int
    swizzle: int


class GemmPlan(NamedTuple):
    """One launch of a GEMM kernel, but for the addresses."""

    #: The product as the kernel sees it: M and N are exchanged if ``swapped``.
    desc: GemmDesc
    swapped: bool
    kernel: KernelDesc
    source: KernelSource
    grid: int
    threads: int
    cluster: int
    shared_bytes: int
    schedule: Schedule

    def orient(self, a: Operand, b: Operand, c: Output) -> tuple[Operand, Operand, Output]:
        """The caller's matrices as the kernel sees them."""
        if self.swapped:
            return b, a, Output(c.address, c.column_stride, c.row_stride, c.dtype)
        return a, b, c

    def tensor_maps(self, a: Operand, b: Operand, c: Output) -> dict[int, TensorMapDesc]:
        """The maps of oriented matrices, by their index in ``params.MAP_FIELDS``."""
        return FAMILIES[self.kernel.family].tensor_maps(self.kernel, self.desc, a, b, c)


def plan_gemm(desc: GemmDesc, target: Target) -> GemmPlan:
    """The cost model's choice among the launches that are one kernel and need no workspace."""
    return plan_launch(select(desc, target), desc, target, Limits())


def plan_launch(spec: LaunchSpec, desc: GemmDesc, target: Target, limits: Limits) -> GemmPlan:
    kernel = spec.kernel
    family = FAMILIES[kernel.family]
    if spec.swapped:
        desc = desc.swapped()
    groups_m = -(-desc.m // (kernel.tile_m * kernel.cluster_m))
    groups = groups_m * -(-desc.n // (kernel.tile_n * kernel.cluster_n))
    group_size = kernel.cluster_m * kernel.cluster_n * spec.splits
    # A cluster that shares K does one tile only. Without clusters, the hardware hands out tiles.
    if spec.splits == 1 and family.uses_clusters:
        groups = min(groups, limits.sm_count(target) // group_size)
    source, threads, shared_bytes = _binary(kernel, desc.dtype, desc.out, desc.scales_along_k)
    return GemmPlan(
        desc,
        spec.swapped,
        kernel,
        source,
        groups * group_size,
        threads,
        group_size if family.uses_clusters else 1,
        shared_bytes,
        Schedule(kernel.cluster_m, kernel.cluster_n, spec.splits, min(spec.swizzle, groups_m)),
    )


@functools.cache
def _binary(
    kernel: KernelDesc, dtype: str, out: str, scales_along_k: bool
) -> tuple[KernelSource, int, int]:
    """A kernel's source, threads and shared bytes."""
    family, source = FAMILIES[kernel.family], kernel_source(kernel, dtype, out, scales_along_k)
    return source, family.threads(kernel), family.shared_bytes(kernel, dtype, scales_along_k)
