"""Runs the package's real kernel source on the CPU. docs/emulator.md says what that shows.

with emulated_gpu("sm_90a") as gpu:
    load_kernel(source, 0).prepare(params_of_cpu_tensors, grid, threads)(0)
"""

import contextlib
import dataclasses
import functools
import sys
from concurrent.futures import Future
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from ssblast_gemm.detect import DeviceInfo, probe
from ssblast_gemm.gemm.descriptors import tensor_map
from ssblast_gemm.runtime import forget_launches, graph, launch, pinned
from ssblast_gemm.solver.matrix.placement import CPU, Route
from tests.support.emulator.build import build_kernel, require_gxx
from tests.support.emulator.kernel import EmulatedKernel, KernelError
from tests.support.emulator.tma import encode_tiled

__all__ = ["EmulatedGpu", "KernelError", "emulated_gpu", "forget_devices"]

_SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99}


@dataclasses.dataclass
class EmulatedGpu:
    info: DeviceInfo
    #: Whether each block's threads take their turns from the last to the first.
    reverse_threads: bool = False
    #: Whether all blocks run at once, as they always do in a cooperative launch.
    all_resident: bool = False
    #: How long one thread may compute without waiting before it counts as stuck.
    patience_ms: int = 10_000
    #: The names of the kernels that have run.
    launched: list[str] = dataclasses.field(default_factory=list)

    def route(self, is_small=False):
        """What to pass as ``device``, so that this GPU solves with host tensors."""
        return Route(CPU, is_small, self.info)


def forget_devices():
    """Empties the package's caches, as many hold kernels or facts about a GPU."""
    forget_launches()
    for name, module in list(sys.modules.items()):
        if name.startswith("ssblast_gemm"):
            for value in vars(module).values():
                if hasattr(type(value), "cache_clear"):
                    value.cache_clear()


def _built_at_once(sources, arch, **_):
    builds = [Future() for _ in sources]
    for source, build in zip(sources, builds, strict=True):
        build.set_result(build_kernel(source, arch))
    return builds


def _on_host(allocate):
    """Workspaces are asked for by device number."""

    def allocate_on_host(*sizes, device=None, **options):
        return allocate(*sizes, device="cpu" if device == 0 else device, **options)

    return allocate_on_host


@contextlib.contextmanager
def emulated_gpu(arch="sm_90a", *, sm_count=4, **options):
    """Makes device 0 an emulated GPU whose memory is the host's; tensors stay CPU tensors."""
    require_gxx()
    number = int(arch.removeprefix("sm_").removesuffix("a"))
    capability = divmod(number, 10)
    info = DeviceInfo(f"emulated {arch}", capability, 2**34, sm_count, _SHARED_KIB[number] * 1024)
    gpu = EmulatedGpu(info, **options)
    properties = SimpleNamespace(
        name=info.name,
        major=capability[0],
        minor=capability[1],
        total_memory=info.memory,
        multi_processor_count=sm_count,
        shared_memory_per_block_optin=info.shared_memory,
    )
    replacements = (
        (launch, "Kernel", functools.partial(EmulatedKernel, gpu)),
        (launch, "compile_cubin", build_kernel),
        (launch, "start_compiling", _built_at_once),
        (launch, "_loaded", {}),
        (launch, "_builds", {}),
        (graph, "driver_has_edges", lambda: False),
        (tensor_map, "raw_function", {"cuTensorMapEncodeTiled": encode_tiled}.__getitem__),
        (pinned, "_zeros", lambda count: np.zeros(count, np.uint8)),
        (pinned, "wait_for", lambda *_: None),
        (probe, "kernel_problem", lambda *_: None),
        (torch, "empty", _on_host(torch.empty)),
        (torch.cuda, "get_device_properties", lambda _: properties),
        (torch.cuda, "is_current_stream_capturing", lambda: False),
    )
    with contextlib.ExitStack() as stack:
        stack.callback(forget_devices)
        forget_devices()
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        # CPU builds of torch lack this one.
        stream = mock.patch.object(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, create=True)
        stack.enter_context(stream)
        yield gpu
