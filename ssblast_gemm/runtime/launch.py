"""Loads cubins and launches them on torch's streams."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Iterable
from typing import Any

import torch

from ssblast_gemm.detect import describe_gpu
from ssblast_gemm.runtime.compiler import compile_all, compile_cubin
from ssblast_gemm.runtime.source import KernelSource

Grid = int | tuple[int, ...]


class CudaError(RuntimeError):
    """A call into the CUDA driver failed."""


@functools.cache
def driver() -> Any:
    """The driver's bindings, imported on first use: a CPU-only install may lack them."""
    from cuda.bindings import driver as bindings

    return bindings


def checked(action: str, status: Any, *results: Any) -> Any:
    """Unwraps a binding's ``(status, result)``."""
    if status:
        raise CudaError(f"{action} failed with {status.name}")
    return results[0] if results else None


def current_stream(device: int) -> int:
    """The handle of torch's current stream. The public call takes several microseconds more."""
    return torch._C._cuda_getCurrentRawStream(device)


@functools.cache
def _primary_context(device: int) -> Any:
    torch.cuda.init()
    handle = checked("opening the GPU", *driver().cuDeviceGet(device))
    return checked("opening the GPU", *driver().cuDevicePrimaryCtxRetain(handle))


class DeviceContext:
    """Makes a GPU's context current; a new thread has none, and another GPU's may be."""

    def __init__(self, device: int) -> None:
        self._context = _primary_context(device)

    def __enter__(self) -> None:
        checked("selecting the GPU", *driver().cuCtxPushCurrent(self._context))

    def __exit__(self, *exception: object) -> None:
        driver().cuCtxPopCurrent()


class Kernel:
    """A kernel loaded on one GPU, allowed all of its shared memory and the largest clusters."""

    def __init__(self, name: str, cubin: bytes, device: int) -> None:
        self.name, self.device = name, device
        cuda, action, info = driver(), f"loading {name}", describe_gpu(device)
        attribute = cuda.CUfunction_attribute
        with DeviceContext(device):
            self._module = checked(action, *cuda.cuModuleLoadData(cubin))
            self.function = checked(action, *cuda.cuModuleGetFunction(self._module, name.encode()))
            limits = {attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: info.shared_memory}
            if info.capability >= (9, 0):
                limits[attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED] = 1
            for key, value in limits.items():
                checked(action, *cuda.cuFuncSetAttribute(self.function, key, value))

    def prepare(
        self,
        params: ctypes.Structure,
        grid: Grid,
        threads: int,
        *,
        shared_bytes: int = 0,
        cluster: int = 1,
        overlap: bool = False,
        cooperative: bool = False,
    ) -> Launch:
        """A launch to fire any number of times; each reads ``params`` as it then is.

        ``overlap`` lets it start once the previous kernel allows it (sm_90 and later).
        """
        return Launch(self, params, (grid, threads, shared_bytes, cluster, overlap, cooperative))

    def max_active_clusters(self, threads: int, shared_bytes: int, cluster: int) -> int:
        """How many such clusters the GPU holds at once; 0 if it cannot hold one."""
        cuda = driver()
        config = _config(0, cluster, threads, shared_bytes, cluster, False, False)
        with DeviceContext(self.device):
            status, count = cuda.cuOccupancyMaxActiveClusters(self.function, config)
        if status == cuda.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE:
            return 0
        return checked(f"sizing {self.name}", status, count)


class Launch:
    """Call it with a stream handle."""

    __slots__ = ("_arguments", "_kernel", "_shape", "params")

    def __init__(self, kernel: Kernel, params: ctypes.Structure, shape: tuple[Any, ...]) -> None:
        self.params, self._kernel, self._shape = params, kernel, shape
        self._arguments = ctypes.c_void_p(ctypes.addressof(params))

    def __call__(self, stream: int) -> None:
        cuda, kernel = driver(), self._kernel
        call = (
            _config(stream, *self._shape),
            kernel.function,
            ctypes.addressof(self._arguments),
            0,
        )
        if int(cuda.cuCtxGetCurrent()[1]) == int(_primary_context(kernel.device)):
            (status,) = cuda.cuLaunchKernelEx(*call)
        else:
            with DeviceContext(kernel.device):
                (status,) = cuda.cuLaunchKernelEx(*call)
        if status:
            checked(f"launching {kernel.name}", status)


@functools.lru_cache(maxsize=8192)
def _config(
    stream: int,
    grid: Grid,
    threads: int,
    shared_bytes: int,
    cluster: int,
    overlap: bool,
    cooperative: bool,
) -> Any:
    cuda = driver()
    config = cuda.CUlaunchConfig()
    sides = (grid,) if isinstance(grid, int) else grid
    config.gridDimX, config.gridDimY, config.gridDimZ = (*sides, 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    config.hStream = cuda.CUstream(stream)
    if attributes := _attributes(cluster, overlap, cooperative):
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


@functools.cache
def _attributes(cluster: int, overlap: bool, cooperative: bool) -> list[Any]:
    cuda = driver()
    attributes = []

    def add(name: str) -> Any:
        attributes.append(cuda.CUlaunchAttribute())
        attributes[-1].id = getattr(cuda.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
        return attributes[-1].value

    if cluster > 1:
        sides = add("CLUSTER_DIMENSION").clusterDim
        sides.x, sides.y, sides.z = cluster, 1, 1
    if overlap:
        add("PROGRAMMATIC_STREAM_SERIALIZATION").programmaticStreamSerializationAllowed = 1
    if cooperative:
        add("COOPERATIVE").cooperative = 1
    return attributes


_loaded: dict[tuple[KernelSource, int], Kernel] = {}
_loading = threading.Lock()


def load_kernel(source: KernelSource, device: int) -> Kernel:
    """The kernel, built and loaded on first use."""
    key = source, device
    if key not in _loaded:
        with _loading:
            if key not in _loaded:
                cubin = compile_cubin(source, describe_gpu(device).arch)
                _loaded[key] = Kernel(source.name, cubin, device)
    return _loaded[key]


def load_kernels(sources: Iterable[KernelSource], device: int) -> None:
    """Gets several kernels ready at once, and says so when that means a wait."""
    with _loading:
        if wanted := [source for source in sources if (source, device) not in _loaded]:
            cubins = compile_all(wanted, describe_gpu(device).arch, announce=True)
            for source, cubin in zip(wanted, cubins, strict=True):
                _loaded[source, device] = Kernel(source.name, cubin, device)
