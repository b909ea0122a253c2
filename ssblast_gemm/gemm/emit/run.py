"""Builds an emitted file with nvcc, as it is on disk, and calls its entry point."""

from __future__ import annotations

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ssblast_gemm.detect import describe_gpu
from ssblast_gemm.gemm.backend.first_use import checked_target
from ssblast_gemm.gemm.conversion.exchange import copyable, hand_back
from ssblast_gemm.gemm.descriptors.operands import ALIGNMENT
from ssblast_gemm.gemm.descriptors.records import Types
from ssblast_gemm.gemm.emit.source_text import Tag
from ssblast_gemm.gemm.emit.writer import File, source_path_of
from ssblast_gemm.gemm.families import FAMILIES
from ssblast_gemm.gemm.formats.product import Product, ShapeError
from ssblast_gemm.gemm.formats.table import DTYPES, TYPE_NAMES
from ssblast_gemm.gemm.frontend.call import Call, with_tensors
from ssblast_gemm.gemm.frontend.eager import apart_from
from ssblast_gemm.gemm.frontend.gradients import dropped_gradients, warn_of
from ssblast_gemm.gemm.frontend.validation import check_dtypes, check_product, check_shapes
from ssblast_gemm.gemm.selection.targets import FAMILY_SETTING, target_of
from ssblast_gemm.gemm.selection.widening import feed_for
from ssblast_gemm.runtime import CompileError, CudaError, current_stream
from ssblast_gemm.runtime.arrays import on_stream_of
from ssblast_gemm.runtime.cache import digest_of, read_entry, write_entry

_WINDOWS = sys.platform == "win32"
_FLAGS = ("-O3", "-std=c++20", "--expt-relaxed-constexpr", "-shared")


class _Library(NamedTuple):
    multiply: Any
    last_error: Any


_libraries: dict[tuple[bytes, bytes], _Library] = {}
_building = threading.Lock()


def run_kernel(
    file: File, a: Any, b: Any, sfa: Any = None, sfb: Any = None, out: Any = None
) -> Any:
    """Runs a file that `emit_kernel` wrote, edits included, on the current stream.

    The first call after each change to the .cu or its .cuh builds them, which needs nvcc.

    Args:
        file: The .cu file, with or without that suffix.
        a, b, sfa, sfb: GPU arrays of the format and shape that the file was emitted for.
        out: An (M, N) array of the format's output type to write to.

    Returns:
        `out`, or a new row-major array of the same kind as `a`.
    """
    path = source_path_of(file)
    texts = read_pair(path)
    tag = Tag.parse(texts[0].decode(errors="replace"), path.name)
    call = Call(a, b, sfa, sfb, out)
    warn_of(dropped_gradients(call))
    with on_stream_of(a):
        call = with_tensors(call)
        product, result = _checked(tag, path, call), call.out
        _check_first_use(tag, path, texts[0], product.a.get_device())
        if result is None:
            result = product.a.new_empty((tag.m, tag.n), dtype=product.out_dtype)
        else:
            product = apart_from(product, result)
            torch.autograd.graph.increment_version(result)
        _call(_library(path, texts, tag), product, result)
        return hand_back(result, a, out)


def read_tag(file: File) -> Tag:
    """Reads the format, shape and architecture that a file was emitted for."""
    path = source_path_of(file)
    return Tag.parse(path.read_text(encoding="utf-8", errors="replace"), path.name)


def find_nvcc() -> str | None:
    """Finds nvcc under CUDA_HOME or CUDA_PATH, or else on the PATH or in its usual place."""
    homes = filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")))
    folders = [*(os.path.join(home, "bin") for home in homes), None, "/usr/local/cuda/bin"]
    return next(filter(None, (shutil.which("nvcc", path=folder) for folder in folders)), None)


def read_pair(path: Path) -> tuple[bytes, bytes]:
    """Reads the .cu and its .cuh. Contents show an edit that the files' dates might miss."""
    header = path.with_suffix(".cuh")
    return path.read_bytes(), header.read_bytes() if header.exists() else b""


def _checked(tag: Tag, path: Path, call: Call) -> Product:
    fmt, a = DTYPES[tag.name], call.a
    check_dtypes(a, call.b, fmt)
    check_shapes(a, call.b, fmt)
    atype, btype = (fmt.name, fmt.name) if fmt.block else (fmt.a_element, fmt.b_element)
    product = check_product(call._replace(atype=atype, btype=btype))
    found, expected = (product.m, product.n, product.k), (tag.m, tag.n, tag.k)
    if product.fmt is not fmt or found != expected:
        raise ShapeError(
            f"{path.name} takes {tag.name} with (M, N, K) = {expected}, "
            f"not {product.fmt.name} with {found}"
        )
    if product.out_dtype is not fmt.out:
        raise ValueError(f"{path.name} writes {fmt.out}, but out is {product.out_dtype}")
    if not a.is_cuda:
        raise TypeError(f"run_kernel takes arrays on a GPU, but these are on {a.device}")
    _check_architecture(tag, path, a.get_device())
    return product


def _check_architecture(tag: Tag, path: Path, device: int) -> None:
    gpu = describe_gpu(device)
    major, minor = divmod(int(tag.arch.removeprefix("sm_").rstrip("af")), 10)
    # Only a target with a suffix uses instructions that later GPUs lack.
    if gpu.capability < (major, minor) or (not tag.arch[-1].isdigit() and gpu.arch != tag.arch):
        raise ValueError(
            f"{path.name} was emitted for {tag.arch}, which {gpu.name} cannot run; "
            f"emit it with arch={gpu.arch!r}"
        )


def _check_first_use(tag: Tag, path: Path, source: bytes, device: int) -> None:
    """Refuses a file whose kernel has never run on its GPU, if gemm() may not use it either."""
    fmt, target = DTYPES[tag.name], target_of(describe_gpu(device))
    family = FAMILIES[target.family]
    if not family.needs_first_use_check or f"#define {family.prefix}_".encode() not in source:
        return
    dtype = feed_for(fmt, tag.k, target).dtype
    if checked_target(device, Types(dtype, TYPE_NAMES[fmt.out])).family != target.family:
        raise RuntimeError(
            f"{path.name} uses the {family.prefix} kernels, which failed their check on this GPU "
            f"or are turned off by {FAMILY_SETTING}; emit it with arch='sm_89' to use Ada's"
        )


def _call(library: _Library, product: Product, out: Tensor) -> None:
    inputs = [product.a, product.b, product.sfa, product.sfb]
    dense = [_dense(tensor) for tensor in inputs if tensor is not None]
    target = out if _is_dense(out) else out.new_empty(out.shape)
    addresses = (tensor.data_ptr() for tensor in (*dense, target))
    library.multiply(*addresses, current_stream(out.get_device()))
    if error := library.last_error():
        raise CudaError(error.decode())
    if target is not out:
        out.detach().copy_(target)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0


def _dense(tensor: Tensor) -> Tensor:
    if _is_dense(tensor):
        return tensor
    return copyable(tensor).clone(memory_format=torch.contiguous_format)


def _library(path: Path, texts: tuple[bytes, bytes], tag: Tag) -> _Library:
    with _building:
        if texts not in _libraries:
            _libraries[texts] = _load(build(path, texts, tag), tag)
        return _libraries[texts]


def build(path: Path, texts: tuple[bytes, bytes], tag: Tag) -> bytes:
    """Builds the shared library, or takes it from the cache if these very texts were built."""
    if _WINDOWS:
        platform = ["-Xlinker", f"/EXPORT:{tag.entry_point},/EXPORT:{tag.entry_point}_error"]
    else:
        platform = ["-Xcompiler", "-fPIC"]
    # A plain architecture also gets PTX, so that later GPUs can run it.
    flags = [*_FLAGS, f"-arch={tag.arch}" if tag.arch[-1].isdigit() else tag.gencode, *platform]
    nvcc = find_nvcc()
    if nvcc is None:
        raise CompileError(
            "run_kernel needs nvcc, from the CUDA Toolkit 12.8 or later: put it on the PATH or "
            "set CUDA_HOME. gemm() needs no nvcc."
        )
    digest = digest_of(texts, flags, os.path.realpath(nvcc))
    name = f"emitted/{tag.entry_point}-{digest}"
    binary = read_entry(name)
    if binary is None:
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "kernel.dll" if _WINDOWS else "kernel.so")
            # nvcc hands its arguments to a shell, so the folder's name is not among them.
            command = [os.path.abspath(nvcc), *flags, f"./{path.name}", "-o", str(output)]
            nvcc_run = subprocess.run(
                command, cwd=path.parent, capture_output=True, text=True, errors="replace"
            )
            if nvcc_run.returncode:
                log = nvcc_run.stderr + nvcc_run.stdout
                raise CompileError(f"{path.name} does not compile:\n{log}")
            binary = output.read_bytes()
        if read_pair(path) == texts:  # not edited while nvcc ran
            write_entry(name, binary)
    return binary


def _load(binary: bytes, tag: Tag) -> _Library:
    # Loaded from a copy of its own, which no other process can replace while it is mapped.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        copy = Path(folder, "kernel.dll" if _WINDOWS else "kernel.so")
        copy.write_bytes(binary)
        library = ctypes.CDLL(str(copy))
    multiply, last_error = library[tag.entry_point], library[f"{tag.entry_point}_error"]
    multiply.argtypes = [ctypes.c_void_p] * (6 if DTYPES[tag.name].block else 4)
    multiply.restype, last_error.restype = None, ctypes.c_char_p
    return _Library(multiply, last_error)
