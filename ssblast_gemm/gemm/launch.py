"""The back end's entry point, shared by the public gemm() and the solver."""

from __future__ import annotations

from typing import Any

import torch

from ssblast_gemm.gemm import tuning
from ssblast_gemm.gemm.descriptors import GemmDesc
from ssblast_gemm.gemm.first_use import checked_target
from ssblast_gemm.gemm.operands import Operand, Output
from ssblast_gemm.gemm.prepared import PreparedGemm, prepare_gemm
from ssblast_gemm.gemm.selection import Limits, select
from ssblast_gemm.gemm.targets import forced_family

#: Room for all the products of a few large solves; each takes about 2 KB.
_MAX_PREPARED = 16384
_prepared: dict[tuple[object, ...], PreparedGemm] = {}
#: Everything that holds on to prepared launches.
LAUNCH_CACHES: list[dict[Any, Any]] = [_prepared]


def launch_gemm(device: int, stream: int, *product: Any, **options: Any) -> str:
    """Queues the product that ``find_gemm`` describes, and returns the kernel's name."""
    prepared = find_gemm(device, *product, **options)
    prepared.launch(stream)
    return prepared.name


def find_gemm(
    device: int,
    dtype: str,
    m: int,
    n: int,
    k: int,
    a: Operand,
    b: Operand,
    c: Output,
    alpha: float = 1.0,
    beta: float = 0.0,
    *,
    tune: bool = False,
    core: bool = False,
    sm_limit: int = 0,
    overlap: bool = False,
) -> PreparedGemm:
    """The launch of C = alpha * A[m, k] @ B[n, k].T + beta * C.

    If C is empty, it does nothing and its name is empty. It must go to torch's current stream on
    ``device`` unless ``core`` is set.

    Args:
        tune: Measure kernels first if the shape is large and unseen.
        core: Use only the kernels of ``catalog.core_sources``, chosen by the cost model, and
            allocate nothing.
        sm_limit: From sm_90, leave all SMs but this many free.
        overlap: From sm_90, start as soon as the previous kernel on the stream allows it, without
            waiting for its results. Later work waits for both.
    """
    key = (
        device,
        dtype,
        m,
        n,
        k,
        a,
        b,
        c,
        alpha,
        beta,
        tune,
        core,
        sm_limit,
        overlap,
        forced_family(),
    )
    prepared = _prepared.get(key)
    if prepared is None:
        if m == 0 or n == 0:
            return PreparedGemm("", lambda stream: None)
        desc = GemmDesc.of(dtype, m, n, k, a, b, c, beta)
        desc.check(a, b)
        target = checked_target(device, dtype, desc.out, desc.block_scaled)
        limits = Limits(core, not (core or sm_limit), sm_limit)
        settled = True
        if core or sm_limit:
            spec = select(desc, target, limits)
        else:
            if tune and tuning.needs_tuning(desc, target):
                with torch.cuda.device(device):
                    settled = not torch.cuda.is_current_stream_capturing()
                if settled:
                    tuning.tune_on_first_use(desc, target, device)
            spec = tuning.known_spec(desc, target)
        prepared = prepare_gemm(device, target, spec, desc, limits, a, b, c, alpha, beta, overlap)
        if settled:
            if len(_prepared) >= _MAX_PREPARED:
                _prepared.clear()
            _prepared[key] = prepared
    return prepared


def settled_launch(device: int, *product: object) -> PreparedGemm | None:
    """What ``launch_gemm(device, stream, *product, tune=True)`` will run from now on, if known."""
    return _prepared.get((device, *product, True, False, 0, False, forced_family()))


def forget_launches() -> None:
    """Makes later calls choose their kernels afresh."""
    for cache in LAUNCH_CACHES:
        cache.clear()
