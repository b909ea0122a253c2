"""Builds, caches and launches kernels, and exchanges arrays with NumPy, CuPy and torch."""

from ssblast_gemm.runtime.cache import cache_folder
from ssblast_gemm.runtime.compiler import CompileError, build_cubin, compile_all, compile_cubin
from ssblast_gemm.runtime.driver import CudaError
from ssblast_gemm.runtime.files import write_atomically
from ssblast_gemm.runtime.graph import Replay
from ssblast_gemm.runtime.launch import (
    Kernel,
    Launch,
    current_stream,
    load_kernel,
    load_kernels,
)
from ssblast_gemm.runtime.launch_cache import LaunchCache, forget_launches
from ssblast_gemm.runtime.layout import struct_of
from ssblast_gemm.runtime.source import KernelSource, entry_point

__all__ = [
    "CompileError",
    "CudaError",
    "Kernel",
    "KernelSource",
    "Launch",
    "LaunchCache",
    "Replay",
    "build_cubin",
    "cache_folder",
    "compile_all",
    "compile_cubin",
    "current_stream",
    "entry_point",
    "forget_launches",
    "load_kernel",
    "load_kernels",
    "struct_of",
    "write_atomically",
]
