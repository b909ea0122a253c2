"""Every tiling and type builds for every generation, with no spills and nothing serialised."""

import itertools
import re

import pytest

from ssblast_gemm.gemm.descriptors.operands import FP8_TYPES, OPERAND_BYTES, takes_scales_along_k
from ssblast_gemm.gemm.descriptors.records import SCALED_DIGITS, Features, GemmDesc, Types
from ssblast_gemm.gemm.families import FAMILIES
from ssblast_gemm.gemm.families.base import is_promoted
from ssblast_gemm.gemm.selection.catalog import (
    family_for,
    kernel_source,
    kernels_for,
    sources_for,
    sum_splits_source,
    sum_type,
)
from ssblast_gemm.gemm.selection.targets import arch_target
from ssblast_gemm.runtime import KernelSource, build_cubin

pytestmark = pytest.mark.compile


def covering_sources(target):
    """Pairs types with the tilings that they share, so that each is built at least once."""
    groups = {}
    for dtype in OPERAND_BYTES:
        family = family_for(target, dtype)
        for scales_along_k in (False, True) if dtype in FP8_TYPES else (False,):
            key = family.name, is_promoted(dtype), dtype == "f16x2"
            groups.setdefault(key, []).append((family, dtype, scales_along_k))
    for types in groups.values():
        count = max(len(types), len(binaries(target, *types[0])))
        for index, (family, dtype, scales_along_k) in zip(range(count), itertools.cycle(types)):
            kernels = binaries(target, family, dtype, scales_along_k)
            # The extra turns go to the last tiling, the smallest and the quickest to build.
            kernel = kernels[min(index, len(kernels) - 1)]
            out = ("bf16", "f16", sum_type(dtype))[min(index % 5, 2)]
            if not kernel.serves(GemmDesc(dtype, 0, 0, 0, out)):
                out = sum_type(dtype)
            yield kernel_source(kernel, Types(dtype, out, scales_along_k))


def binaries(target, family, dtype, scales_along_k):
    kernels = kernels_for(target, family, Types(dtype, scales_along_k=scales_along_k))
    return [kernel for kernel in kernels if kernel.cluster_m == kernel.cluster_n == 1]


def featured_sources():
    """Gives each feature, and each way to decode weights, the tile with the least room for it."""
    experts = Features("bf16", "silu_gate", "groups", b_transposed=True)
    for arch, types, tile in [
        ("sm_90a", Types("bf16", "bf16", False, experts), "128x256"),
        ("sm_90a", Types("e4m3", "bf16", False, Features("f32", "gelu", "batch")), "256x128"),
        ("sm_90a", Types("bf16xnvfp4", "bf16"), "256x128"),
        ("sm_90a", Types("f16xmxfp4"), "128x128"),
        ("sm_80", Types("bf16xe4m3", "bf16", True, Features(stacking="groups")), "64x128"),
        ("sm_75", Types("f16xnvfp4"), "32x128"),
    ]:
        yield arch, next(s for s in sources_for(arch_target(arch), types) if tile in s.name)


def cases():
    for arch, source in featured_sources():
        yield pytest.param(arch, source, id=f"{arch}-{source.name}")
    for arch, family in [
        ("sm_90a", ""),
        ("sm_89", ""),
        ("sm_80", ""),
        ("sm_75", ""),
        ("sm_120", "simt"),
    ]:
        for source in covering_sources(arch_target(arch, family)):
            yield pytest.param(arch, source, id=f"{arch}-{source.name}")
        for source in sources_for(arch_target(arch, family), Types("s8x4", "f64")):
            yield pytest.param(arch, source, id=f"{arch}-{source.name}")
    for arch in ("sm_75", "sm_89"):
        source = sources_for(arch_target(arch), SCALED_DIGITS)[0]
        yield pytest.param(arch, source, id=f"{arch}-{source.name}")
    yield pytest.param("sm_75", sum_splits_source(Types("s8", "bf16")), id="sum_splits")


@pytest.mark.parametrize(("arch", "source"), list(cases()))
def test_builds_cleanly(arch, source):
    _, log = build_cubin(source, arch, "--ptxas-options=-v")
    assert re.findall(r"(\d+) bytes spill stores", log) == ["0"]
    assert not re.search("warning|Performance Loss", log), log
    if "wgmma" in source.name and "_w4x" not in source.name:
        # setmaxnreg would wait forever for registers that the launch did not reserve.
        assert f"Used {128 if '_w12x' in source.name else 168} registers" in log


@pytest.mark.parametrize(
    ("arch", "header", "struct"),
    [("sm_90a", "wgmma_stages", "WgmmaStages"), ("sm_100a", "tcgen05_stages", "tcgen05::Stages")],
)
def test_python_knows_the_shared_memory_of_every_kernel(arch, header, struct):
    """Only some types are built with each tiling, so here their structs alone are."""
    target = arch_target(arch)
    configs = {
        re.search(r"struct Config \{.*?\};", source.text, re.DOTALL)[0]
        for dtype in FAMILIES[target.family].dtypes
        for along_k in {False, takes_scales_along_k(dtype)[1]}
        for source in sources_for(target, Types(dtype, sum_type(dtype), along_k))
    }
    check = f"static_assert(sizeof(gemm::{struct}<Config>) == Config::kSharedBytes);"
    text = "".join(f"namespace k{i} {{ {each} {check} }}\n" for i, each in enumerate(configs))
    source = KernelSource("sizes", f'#include "gemm/kernels/{header}.cuh"\n{text}')
    assert len(configs) > 50 and "warning" not in build_cubin(source, arch)[1]
