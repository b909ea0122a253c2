"""Implements `info`, which prints the software, the devices, and what each can do."""

import argparse
import platform

import numpy as np
import scipy
import torch

from ssblast_gemm import __version__, detect
from ssblast_gemm.cli.console import Commands, add_command
from ssblast_gemm.gemm.tuning import configs
from ssblast_gemm.runtime import cache_folder


def add_commands(commands: Commands) -> None:
    add_command(commands, "info", _run, "show the software, the GPUs and what they can do")


def _run(_: argparse.Namespace) -> int:
    _print_section(f"ssblast_gemm {__version__}", _software())
    cpu = detect.describe_cpu()
    _print_section(f"cpu: {cpu.name}", {"memory": _gibibytes(cpu), "threads": cpu.sm_count})
    for index in range(detect.gpu_count()):
        gpu = detect.describe_gpu(index)
        problem = detect.gpu_problem(index) or gpu.kernel_problem
        _print_section(f"cuda:{index}: {gpu.name}", _gpu(gpu, problem))
    if detect.gpu_count() == 0:
        print(f"no GPU in use: {detect.gpu_problem() or 'none was found'}")
    return 0


def _software() -> dict[str, object]:
    nvrtc = detect.nvrtc_version()
    return {
        "Python": f"{platform.python_version()} on {platform.system()}",
        "torch": torch.__version__,
        "NumPy": np.__version__,
        "SciPy": scipy.__version__,
        "CuPy": "installed" if detect.is_installed("cupy") else "not installed",
        "NVRTC": ".".join(map(str, nvrtc)) if nvrtc else "not found",
        "kernel cache": cache_folder(),
        "tuning results": configs.user_path(),
    }


def _gpu(gpu: detect.DeviceInfo, problem: str | None) -> dict[str, object]:
    return {
        "capability": ".".join(map(str, gpu.capability)),
        "memory": _gibibytes(gpu),
        "SMs": gpu.sm_count,
        "shared memory": f"{gpu.shared_memory // 1024} KiB a block",
        "driver": f"CUDA {gpu.driver}",
        "native formats": " ".join(gpu.native_formats) or "none",
        "kernels": f"not available: {problem}" if problem else f"built for {gpu.arch}",
    }


def _gibibytes(device: detect.DeviceInfo) -> str:
    return f"{device.memory / 2**30:.1f} GiB"


def _print_section(title: str, facts: dict[str, object]) -> None:
    print(title)
    for name, value in facts.items():
        print(f"  {name:<16}{value}")
