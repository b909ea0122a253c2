"""Turns kernel sources into cubins with NVRTC, through the disk cache."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ssblast_gemm.detect.probe import INSTALL_NVRTC, nvrtc_version
from ssblast_gemm.runtime.cache import cache_folder, digest_of, read_entry, write_entry
from ssblast_gemm.runtime.source import KernelSource

_OPTIONS = ("--std=c++20", "--device-as-default-execution-space")

_log = logging.getLogger("ssblast_gemm")


class CompileError(RuntimeError):
    """NVRTC is missing, or rejected a kernel."""


def _checked(status: Any, *results: Any) -> Any:
    if status:
        raise CompileError(f"NVRTC failed with {status.name}")
    return results[0] if results else None


def build_cubin(source: KernelSource, arch: str, *extra_options: str) -> tuple[bytes, str]:
    """Compiles a kernel without the cache, and returns the cubin and the compiler's log."""
    if nvrtc_version() is None:
        raise CompileError(f"NVRTC was not found; {INSTALL_NVRTC}")
    from cuda.bindings import nvrtc

    headers = source.headers()
    program = _checked(
        *nvrtc.nvrtcCreateProgram(
            source.text.encode(),
            f"{source.name}.cu".encode(),
            len(headers),
            [text.encode() for text in headers.values()],
            [path.encode() for path in headers],
        )
    )
    try:
        options = [o.encode() for o in (f"--gpu-architecture={arch}", *_OPTIONS, *extra_options)]
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        raw_log = bytearray(_checked(*nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(*nvrtc.nvrtcGetProgramLog(program, raw_log))
        log = raw_log.decode(errors="replace").rstrip("\0\n")
        if failed:
            raise CompileError(f"{source.name} does not compile for {arch}:\n{log}")
        cubin = bytearray(_checked(*nvrtc.nvrtcGetCUBINSize(program)))
        _checked(*nvrtc.nvrtcGetCUBIN(program, cubin))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return bytes(cubin), log


def _entry_name(source: KernelSource, arch: str) -> str:
    digest = digest_of(source.text, source.headers(), nvrtc_version(), _OPTIONS)
    return f"kernels/{source.name}-{arch}-{digest}"


def compile_cubin(source: KernelSource, arch: str) -> bytes:
    """Returns the kernel's cubin from the cache, after building it if it is not there."""
    name = _entry_name(source, arch)
    cubin = read_entry(name)
    if cubin is None:
        cubin, _ = build_cubin(source, arch)
        write_entry(name, cubin)
    return cubin


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def start_compiling(
    sources: Iterable[KernelSource], arch: str, *, announce: bool = False
) -> list[Future[bytes]]:
    """Returns each kernel's cubin to come. Those not cached are built side by side, in order."""
    sources = list(sources)
    cubins = {source: read_entry(_entry_name(source, arch)) for source in sources}
    if announce and (missing := sum(cubin is None for cubin in cubins.values())):
        _log.warning(
            "ssblast_gemm: compiling %d kernels for %s, once; they are kept in %s",
            *(missing, arch, cache_folder()),
        )
    pool, builds = ThreadPoolExecutor(usable_cores()), {}
    for source, cubin in cubins.items():
        builds[source] = Future() if cubin else pool.submit(compile_cubin, source, arch)
        if cubin:
            builds[source].set_result(cubin)
    pool.shutdown(wait=False)
    return [builds[source] for source in sources]


def compile_all(
    sources: Iterable[KernelSource], arch: str, *, announce: bool = False
) -> list[bytes]:
    """Returns the cubins in order, and builds those that are not cached side by side."""
    return [build.result() for build in start_compiling(sources, arch, announce=announce)]
