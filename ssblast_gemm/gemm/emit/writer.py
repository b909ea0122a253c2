"""Writes the kernel for one format and shape as a standalone .cu and .cuh pair."""

from __future__ import annotations

import operator
import os
import unicodedata
from pathlib import Path
from typing import Any

from ssblast_gemm.gemm.conversion.exchange import as_tensor
from ssblast_gemm.gemm.emit.source_text import Tag, emitted_texts
from ssblast_gemm.gemm.formats.product import MAX_SIZE
from ssblast_gemm.gemm.formats.table import DTYPES, dtype_name
from ssblast_gemm.gemm.frontend.validation import check_dtypes, check_shapes
from ssblast_gemm.gemm.selection.targets import Target, arch_target, device_target
from ssblast_gemm.runtime.files import write_together

DEFAULT_ARCH = "sm_100a"
# Also keeps the number of tiles within a grid.
_MAX_OUTPUT_ELEMENTS = 2**40
#: Unicode's control characters, line and paragraph separators, and undecodable bytes.
_NOT_TEXT = ("Cc", "Zl", "Zp", "Cs")

File = str | os.PathLike[str]


def emit_kernel(
    a: Any = None,
    b: Any = None,
    sfa: Any = None,
    sfb: Any = None,
    file: File | None = None,
    atype: str | None = None,
    btype: str | None = None,
    m: int | None = None,
    n: int | None = None,
    k: int | None = None,
    sftype: str | None = None,
    *,
    arch: str | None = None,
) -> tuple[str, str]:
    """Writes a standalone CUDA kernel for one format and shape. Needs no GPU and no compiler.

    Args:
        a, b, sfa, sfb: Operands as for `gemm`. Only shapes and dtypes are read, so meta tensors
            work. Without them, pass `m`, `n`, `k` and `atype`.
        file: Where to write, with or without ".cu". The default is `<format>_<M>_<N>_<K>`.
        atype, btype, sftype: Element names, as for `dtype_name`.
        m, n, k: The shape. `k` counts values, not packed bytes.
        arch: Such as "sm_90a". The default is the operands' GPU, or else "sm_100a".

    Returns:
        The texts of `<file>.cu` and `<file>.cuh`.
    """
    fmt = DTYPES[dtype_name(a, b, sfa, atype, btype, sftype)]
    if sfb is not None and not fmt.block:
        raise TypeError("a block-scaled format takes both sfa and sfb, and a dense one neither")
    shape, device = (m, n, k), None
    if a is not None or b is not None:
        a, b = as_tensor(a, "a"), as_tensor(b, "b")
        check_dtypes(a, b, fmt)
        found = check_shapes(a, b, fmt)
        if any(given not in (None, size) for given, size in zip(shape, found, strict=True)):
            raise ValueError(f"the operands have (m, n, k) = {found}, but {shape} was passed")
        shape = found
        device = a.device.index if a.is_cuda else None
    m, n, k = (_checked_size(size, name) for size, name in zip(shape, "mnk", strict=True))
    if m * n > _MAX_OUTPUT_ELEMENTS:
        raise ValueError(f"an output of {m} x {n} elements fits on no GPU")
    if fmt.k_of(fmt.columns(k)) != k:
        raise ValueError(
            f"{fmt.name} packs rows into whole bytes, which cannot hold exactly k={k} values; "
            f"pad k to {fmt.k_of(fmt.columns(k))}"
        )

    target = _target(arch, device)
    source_path, header_path = emitted_paths(file, fmt.name, m, n, k)
    source, header = emitted_texts(Tag(fmt.name, m, n, k, target.arch), target, header_path.name)
    write_together({header_path: header, source_path: source})
    return source, header


def emitted_paths(file: File | None, name: str, m: int, n: int, k: int) -> tuple[Path, Path]:
    """Names the .cu and .cuh files that `emit_kernel` writes."""
    source = source_path_of(file or f"{name}_{m}_{n}_{k}")
    return source, source.with_suffix(".cuh")


def source_path_of(file: File) -> Path:
    """Returns the .cu file's path. Refuses a name that would not stay text where it is used."""
    path = Path(file)
    for character in path.name:
        if character in '"\\' or unicodedata.category(character) in _NOT_TEXT:
            raise ValueError(
                f"{path.name!r} cannot be named in a C++ #include, for its {character!r}"
            )
        if character in "$`":
            raise ValueError(f"nvcc would let a shell expand the {character} in {path.name!r}")
    if path.suffix in (".cu", ".cuh"):
        return path.with_suffix(".cu")
    return path.with_name(f"{path.name}.cu")


def _checked_size(size: int | None, argument: str) -> int:
    if size is None:
        raise ValueError("without operands, pass m, n and k")
    if not hasattr(size, "__index__"):
        raise TypeError(f"{argument} must be an integer, not {size!r}")
    size = operator.index(size)
    least = 0 if argument == "k" else 1
    if not least <= size <= MAX_SIZE:
        raise ValueError(f"{argument} must be from {least} to {MAX_SIZE}, not {size}")
    return size


def _target(arch: str | None, device: int | None) -> Target:
    if arch is None and device is not None:
        return device_target(device)
    return arch_target(DEFAULT_ARCH if arch is None else arch)
