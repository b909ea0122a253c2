"""Compiles the GEMM and conversion kernels ahead of their first use."""

from __future__ import annotations

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from ssblast_gemm.detect import gpu_count, gpu_problem
from ssblast_gemm.gemm.conversion import launches
from ssblast_gemm.gemm.descriptors.records import Types
from ssblast_gemm.gemm.formats.table import DTYPES, TYPE_NAMES
from ssblast_gemm.gemm.selection import catalog
from ssblast_gemm.gemm.selection.targets import Target, device_target
from ssblast_gemm.gemm.selection.widening import feed_for
from ssblast_gemm.runtime import KernelSource, cache_folder, compile_cubin

_IMPLS = ("mm", "smm")


def prebuild(impls: Iterable[str] = _IMPLS, *, progress: bool = False) -> list[tuple[str, Path]]:
    """Compiles what `gemm` may run on the current GPU for each format's default output.

    Args:
        impls: "mm" for the dense formats and "smm" for the block-scaled ones.
        progress: Whether to show a progress bar.

    Returns:
        Each of `impls` with the folder that holds its kernels.
    """
    from tqdm import tqdm

    impls = (impls,) if isinstance(impls, str) else tuple(impls)
    if not set(impls) <= set(_IMPLS):
        raise ValueError(f"impls may hold 'mm' and 'smm', not {impls}")
    if gpu_count() == 0 or gpu_problem():
        raise RuntimeError(f"there is no GPU to build for: {gpu_problem() or 'none was found'}")
    target = device_target(torch.cuda.current_device())
    sources = sources_to_prebuild(target, impls)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        cubins = pool.map(lambda source: compile_cubin(source, target.arch), sources)
        for _ in tqdm(cubins, "compiling", len(sources), unit="kernel", disable=not progress):
            pass
    return [(impl, cache_folder()) for impl in impls]


def sources_to_prebuild(target: Target, impls: Iterable[str] = _IMPLS) -> list[KernelSource]:
    """Lists the conversion kernels, and the GEMM kernels of these kinds of format."""
    sources = launches.all_sources(target)
    for fmt in DTYPES.values():
        if fmt.impl in impls:
            # Whether fp6 and fp4 are widened may depend on K.
            for dtype in dict.fromkeys(feed_for(fmt, k, target).dtype for k in (128, 32)):
                sources += catalog.sources_for(target, Types(dtype, TYPE_NAMES[fmt.out]))
    return list(dict.fromkeys(sources))
