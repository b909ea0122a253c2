"""A product with its kernel loaded and its arguments filled in, ready to be queued many times."""

from __future__ import annotations

import functools
from collections.abc import Callable
from ctypes import Structure
from typing import NamedTuple

import torch

from ssblast_gemm.gemm.backend.geometry import GemmPlan, plan_launch
from ssblast_gemm.gemm.descriptors.operands import Operand, Output, Scale
from ssblast_gemm.gemm.descriptors.params import params_of
from ssblast_gemm.gemm.descriptors.records import GemmDesc, LaunchSpec
from ssblast_gemm.gemm.descriptors.tensor_map import encode_tensor_maps
from ssblast_gemm.gemm.families import FAMILIES
from ssblast_gemm.gemm.selection.catalog import SUM_SPLITS_THREADS, sum_splits_source, sum_type
from ssblast_gemm.gemm.selection.cost_model import Limits
from ssblast_gemm.gemm.selection.targets import Target
from ssblast_gemm.runtime import Kernel, Launch, load_kernel


class PreparedGemm(NamedTuple):
    name: str
    #: Takes a stream handle.
    launch: Callable[[int], None]


def prepare_gemm(
    device: int,
    target: Target,
    spec: LaunchSpec,
    desc: GemmDesc,
    limits: Limits,
    a: Operand,
    b: Operand,
    c: Output,
    alpha: float,
    beta: float,
) -> PreparedGemm:
    if spec.splits > 1 and not FAMILIES[spec.kernel.family].uses_clusters:
        plan = plan_launch(spec, desc._replace(out=sum_type(desc.dtype)), target, limits)
        launch = _split_launch(device, plan, *plan.orient(a, b, c), alpha, beta)
    else:
        plan = plan_launch(spec, desc, target, limits)
        launch = _launch(device, plan, *plan.orient(a, b, c), alpha, beta)
    return PreparedGemm(plan.source.name, launch)


def load_with_params(
    device: int, plan: GemmPlan, a: Operand, b: Operand, c: Output, alpha: float, beta: float
) -> tuple[Kernel, Structure]:
    """The plan's kernel, and its argument for oriented matrices."""
    kernel = load_kernel(plan.source, device)
    params = params_of(plan.desc[1:4], a, b, c, alpha, beta, plan.schedule)
    if maps := plan.tensor_maps(a, b, c):
        with kernel.context:
            encode_tensor_maps(maps, memoryview(params).cast("B"))
    return kernel, params


def prepare_launch(kernel: Kernel, params: Structure, plan: GemmPlan) -> Launch:
    # These kernels always start early. Without `Params.overlap`, they wait before touching memory.
    early = FAMILIES[plan.kernel.family].uses_clusters
    return kernel.prepare(
        params,
        plan.grid,
        plan.threads,
        shared_bytes=plan.shared_bytes,
        cluster=plan.cluster,
        overlap=early,
    )


def _launch(
    device: int, plan: GemmPlan, a: Operand, b: Operand, c: Output, alpha: float, beta: float
) -> Launch:
    return prepare_launch(*load_with_params(device, plan, a, b, c, alpha, beta), plan)


def _split_launch(
    device: int, plan: GemmPlan, a: Operand, b: Operand, c: Output, alpha: float, beta: float
) -> Callable[[int], None]:
    """Two kernels: one leaves each part of K in a workspace, the other adds the parts up."""
    desc = plan.desc
    elements = desc.m * desc.n
    finisher = load_kernel(sum_splits_source(desc.dtype, c.dtype, desc.scales_along_k), device)
    # Scales along K belong to the first kernel, and all others to the second.
    factors = [x if desc.scales_along_k else x._replace(scale=Scale()) for x in (a, b)]

    @functools.lru_cache(maxsize=1)
    def steps(workspace: int) -> tuple[Launch, Launch]:
        partial_sums = Output(workspace, desc.n, 1, desc.out)
        params = params_of(desc[1:4], a, b, c, alpha, beta, plan.schedule, partial_sums=workspace)
        return (
            _launch(device, plan, factors[0], factors[1], partial_sums, 1, 0),
            finisher.prepare(params, -(-elements // SUM_SPLITS_THREADS), SUM_SPLITS_THREADS),
        )

    def launch(stream: int) -> None:
        # torch's allocator orders the reuse of this memory after the work on its current stream.
        workspace = torch.empty(plan.schedule.splits * elements, dtype=torch.int32, device=device)
        for step in steps(workspace.data_ptr()):
            step(stream)

    return launch
