"""Compiles the kernels ahead of their first use."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from ssblast_gemm.detect import describe_gpu, gpu_count, gpu_problem
from ssblast_gemm.gemm.diagnostics.precompile import IMPLS, sources_to_prebuild
from ssblast_gemm.gemm.selection.targets import device_target
from ssblast_gemm.runtime import KernelSource, cache_folder, compile_cubin
from ssblast_gemm.solver.gpu import sources, tiles
from ssblast_gemm.solver.gpu.updates import storage_for
from ssblast_gemm.solver.least_squares.kernels import packing_kernel, sweep_kernel
from ssblast_gemm.solver.planning.costs import Problem, has_float64_tiles
from ssblast_gemm.solver.planning.plan import as_run
from ssblast_gemm.solver.planning.precisions import NARROW_DIGITS, PRECISIONS
from ssblast_gemm.solver.small import teams
from ssblast_gemm.solver.small.kernel import kernel_source


def prebuild(impls: Iterable[str] = IMPLS, *, progress: bool = False) -> list[tuple[str, Path]]:
    """Compiles the solver's kernels for the current GPU, and `gemm`'s for each default output.

    Args:
        impls: "mm" for the dense formats and the solver, and "smm" for the block-scaled formats.
        progress: Whether to show a progress bar.

    Returns:
        Each of `impls` with the folder that holds its kernels.
    """
    from tqdm import tqdm

    impls = (impls,) if isinstance(impls, str) else tuple(impls)
    if not set(impls) <= set(IMPLS):
        raise ValueError(f"impls may hold 'mm' and 'smm', not {impls}")
    if gpu_count() == 0 or gpu_problem():
        raise RuntimeError(f"there is no GPU to build for: {gpu_problem() or 'none was found'}")
    target = device_target(torch.cuda.current_device())
    wanted = sources_to_prebuild(target, impls)
    if "mm" in impls:
        wanted = list(dict.fromkeys([*solver_sources(torch.cuda.current_device()), *wanted]))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        cubins = pool.map(lambda source: compile_cubin(source, target.arch), wanted)
        for _ in tqdm(cubins, "compiling", len(wanted), unit="kernel", disable=not progress):
            pass
    return [(impl, cache_folder()) for impl in impls]


def solver_sources(device: int) -> list[KernelSource]:
    """Lists what a solve may launch on a GPU: the small route, the updates and the rest."""
    gpu, both = describe_gpu(device), (False, True)
    orders = *range(1, 33), *range(48, teams.LARGEST_ORDER + 1, 16)
    found = [
        kernel_source(
            teams.arrange(gpu, Problem(n, 1, is_complex, is_positive), members, False).team,
            is_positive,
        )
        for n, members, is_complex, is_positive in itertools.product(orders, (1, 2**16), both, both)
        if n <= gpu.sm_count * teams.MOST_THREADS
    ]
    rows = [as_run(gpu, row) for row in PRECISIONS.values() if row.storage]
    updates = [storage_for(device, row, c)[1] for row in rows for c in both]
    found += [source for each in updates for source in each.sources()]
    found += tile_sources() if has_float64_tiles(gpu) else []
    return list(dict.fromkeys([*found, *blocked_sources(updates[0].can_overlap)]))


def tile_sources() -> list[KernelSource]:
    """Lists the kernels for float64 factors, substitutions and inverses."""
    both = (False, True)
    variants = [("factor", False, False), ("square", False, False)]
    variants += [("invert", False, each) for each in both]
    variants += [("solve", *each) for each in itertools.product(both, both)]
    found = [tiles.vector_kernel(), tiles.mirror_kernel(), *map(tiles.update_kernel, (32, 64))]
    found += [
        tiles.tile_kernel(task, height, *rest) for task, *rest in variants for height in (64, 128)
    ]
    return [kernel.source for kernel in found]


def blocked_sources(has_clusters: bool) -> list[KernelSource]:
    """Lists the solver's own kernels, but for those of the small route."""
    both = (False, True)
    found = [
        sources.kernel(name, work) for name, row in sources.TABLE.items() for work in row.types
    ]
    found += [sources.product(False, transposed, 3, True) for transposed in both]
    found += map(sources.digit_rows, (3, 4, 5))
    for c in both:
        found += [sources.asymmetry(c), sources.checking_product(c), *sources.balance_kernels(c)]
        found += [sources.product(c, transposed, 2, sizes) for transposed in both for sizes in both]
    for work in (torch.float32, torch.complex64, torch.float64, torch.complex128):
        found += [sources.invert(work), sources.fill_transposed(work)]
        found += [sources.shortlist_check(work, lines) for lines in sources.tile_lines(work, None)]
        found += [
            sources.panel(work, rows, each)
            for rows in sources.panel_heights(work)
            for each in {False, has_clusters}
        ]
        for row in (*PRECISIONS.values(), NARROW_DIGITS):
            if row.is_wide == (work.to_real() == torch.float64):
                storages = {row.storage, row.widened or row.storage}
                found += [
                    sources.border(work, each, lines)
                    for each in storages
                    for lines in sources.tile_lines(work, each)
                ]
        found += [sources.substitute(work, columns, t) for columns in (1, 2, 8) for t in both]
        if work.to_real() == torch.float32:
            found += [
                sources.substitute(work, columns, t, True) for columns in (1, 2) for t in both
            ]
    narrow = [
        row.widened or row.storage for row in PRECISIONS.values() if row.storage and not row.is_wide
    ]
    found += [packing_kernel(torch.float64, each) for each in narrow]
    found += [packing_kernel(torch.complex128, narrow[-1])]
    found += map(sweep_kernel, (torch.float64, torch.complex128))
    return list(dict.fromkeys(kernel.source for kernel in found))
