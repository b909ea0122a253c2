"""The back end's entry point for the public gemm(). The solver uses windows.py."""

from __future__ import annotations

from typing import Any

import torch

from ssblast_gemm.gemm.backend.first_use import checked_target
from ssblast_gemm.gemm.backend.prepared import PreparedGemm, prepare_gemm
from ssblast_gemm.gemm.descriptors.operands import Operand, Output
from ssblast_gemm.gemm.descriptors.records import GemmDesc
from ssblast_gemm.gemm.selection.cost_model import Limits
from ssblast_gemm.gemm.selection.targets import forced_family
from ssblast_gemm.gemm.tuning import tuner as tuning

#: Each takes about 2 KB.
_MAX_PREPARED = 16384
_prepared: dict[tuple[object, ...], PreparedGemm] = {}
#: Everything that holds on to prepared launches.
LAUNCH_CACHES: list[dict[Any, Any]] = [_prepared]


def launch_gemm(
    device: int,
    stream: int,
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
) -> str:
    """Queues C = alpha * A[m, k] @ B[n, k].T + beta * C, and returns the kernel's name.

    ``stream`` must be torch's current one on ``device``. If C is empty, so is the name. With
    ``tune``, kernels are measured first if the shape is large and unseen.
    """
    key = device, dtype, m, n, k, a, b, c, alpha, beta, tune, forced_family()
    prepared = _prepared.get(key)
    if prepared is None:
        if m == 0 or n == 0:
            return ""
        desc = GemmDesc.of(dtype, m, n, k, a, b, c, beta)
        desc.check(a, b)
        target = checked_target(device, dtype, desc.out, desc.scales_along_k)
        settled = True
        if tune and tuning.needs_tuning(desc, target):
            with torch.cuda.device(device):
                settled = not torch.cuda.is_current_stream_capturing()
            if settled:
                tuning.tune_on_first_use(desc, target, device)
        spec, limits = tuning.known_spec(desc, target), Limits(workspace=True)
        prepared = prepare_gemm(device, target, spec, desc, limits, a, b, c, alpha, beta)
        if settled:
            if len(_prepared) >= _MAX_PREPARED:
                _prepared.clear()
            _prepared[key] = prepared
    prepared.launch(stream)
    return prepared.name


def settled_launch(device: int, *product: object) -> PreparedGemm | None:
    """What ``launch_gemm(device, stream, *product, tune=True)`` will run from now on, if known."""
    return _prepared.get((device, *product, True, forced_family()))


def forget_launches() -> None:
    """Makes later calls choose their kernels afresh."""
    for cache in LAUNCH_CACHES:
        cache.clear()
