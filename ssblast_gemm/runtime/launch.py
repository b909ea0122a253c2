"""Loads cubins and launches them on torch's streams."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Iterable
from concurrent.futures import Future

import torch

from ssblast_gemm.detect import describe_gpu
from ssblast_gemm.runtime.compiler import compile_cubin, start_compiling
from ssblast_gemm.runtime.driver import checked, device_context, driver, raw_function
from ssblast_gemm.runtime.source import KernelSource

Grid = int | tuple[int, ...]
_Attributes = ctypes.Array[ctypes.c_char]

#: CUlaunchConfig: the grid, the block, the shared bytes, the stream, and the attributes.
_CONFIG = struct.Struct("7IPPI0P")
#: CUlaunchAttribute: its ID, and the words of its value that are used here.
_ATTRIBUTE = struct.Struct("i4x3I52x")
_STREAM_START, _STREAM_END = struct.calcsize("7I0P"), struct.calcsize("7IP")
_POINTER = struct.Struct("P")
#: Values of CUlaunchAttributeID.
_COOPERATIVE, _CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 2, 4, 6


def current_stream(device: int) -> int:
    """Returns the handle of torch's current stream, microseconds sooner than the public call."""
    return torch._C._cuda_getCurrentRawStream(device)


class Kernel:
    """A kernel loaded on one GPU, allowed all of its shared memory and the largest clusters."""

    def __init__(self, name: str, cubin: bytes, device: int) -> None:
        self.name, self.context = name, device_context(device)
        cuda, action, info = driver(), f"loading {name}", describe_gpu(device)
        attribute = cuda.CUfunction_attribute
        with self.context:
            self._module = checked(action, *cuda.cuModuleLoadData(cubin))
            self.function = checked(action, *cuda.cuModuleGetFunction(self._module, name.encode()))
            limits = {attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: info.shared_memory}
            if info.capability >= (9, 0):
                limits[attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED] = 1
            for key, value in limits.items():
                checked(action, *cuda.cuFuncSetAttribute(self.function, key, value))
        self.handle = ctypes.c_void_p(int(self.function))

    def prepare(
        self,
        params: ctypes.Structure,
        grid: Grid,
        threads: int,
        shared_bytes: int = 0,
        *,
        cluster: int = 1,
        overlap: bool = False,
        cooperative: bool = False,
    ) -> Launch:
        """Makes a launch to fire any number of times, with a copy of ``params``.

        ``overlap`` lets it start once the previous kernel allows it (sm_90 and later).
        """
        attributes = _attributes(cluster, overlap, cooperative)
        config = _config(grid, threads, shared_bytes, attributes)
        return Launch(self, bytes(params), config, attributes)

    def max_active_clusters(self, threads: int, shared_bytes: int, cluster: int) -> int:
        """Counts the clusters of this kind that the GPU holds at once; 0 if it cannot hold one."""
        attributes, count = _attributes(cluster, False, False), ctypes.c_int()
        config = _config(cluster, threads, shared_bytes, attributes)
        with self.context:
            query = raw_function("cuOccupancyMaxActiveClusters")
            status = query(ctypes.byref(count), self.handle, config)
        if status == driver().CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE:
            return 0
        return checked(f"sizing {self.name}", status, count.value)


class Launch:
    """A kernel with its grid and argument, which is queued by calling it with a stream handle."""

    # A factorization keeps hundreds, so each holds bytes, which the garbage collector ignores.
    __slots__ = ("_attributes", "_config", "arguments", "kernel", "params")

    def __init__(
        self, kernel: Kernel, params: bytes, config: bytes, attributes: _Attributes
    ) -> None:
        self.kernel, self._config = kernel, config
        #: The driver's list of pointers to the arguments, of which there is one.
        self.arguments = bytes(ctypes.c_char_p(params))
        # The arguments and the configuration point into these.
        self.params, self._attributes = params, attributes

    def with_params(self, params: ctypes.Structure | bytes) -> Launch:
        """Returns the same launch with a copy of another argument."""
        return Launch(self.kernel, bytes(params), self._config, self._attributes)

    @property
    def shape(self) -> tuple[int, ...]:
        """The three sides of the grid, those of a block, and the shared bytes."""
        return _CONFIG.unpack(self._config)[:7]

    def attributes(self) -> tuple[dict[int, bytes], bool]:
        """Returns the kernel's own attributes by their IDs, and whether it may start early."""
        count = len(self._attributes) // _ATTRIBUTE.size
        records = struct.iter_unpack("i4x64s", self._attributes.raw[: count * _ATTRIBUTE.size])
        values = dict(records)
        return values, values.pop(_PROGRAMMATIC_STREAM_SERIALIZATION, None) is not None

    def __call__(self, stream: int) -> None:
        kernel = self.kernel
        config = _on_stream(self._config, stream) if stream else self._config
        arguments = config, kernel.handle, self.arguments, None
        if status := kernel.context.call("cuLaunchKernelEx", *arguments):
            checked(f"launching {kernel.name}", status)


def _on_stream(config: bytes, stream: int) -> bytes:
    return config[:_STREAM_START] + _POINTER.pack(stream) + config[_STREAM_END:]


def _config(grid: Grid, threads: int, shared_bytes: int, attributes: _Attributes) -> bytes:
    """Packs a CUlaunchConfig for the default stream."""
    x, y, z = (grid, 1, 1) if isinstance(grid, int) else (*grid, 1, 1)[:3]
    address, count = ctypes.addressof(attributes), len(attributes) // _ATTRIBUTE.size
    return _CONFIG.pack(x, y, z, threads, 1, 1, shared_bytes, 0, address, count)


@functools.cache
def _attributes(cluster: int, overlap: bool, cooperative: bool) -> _Attributes:
    attributes = [
        _ATTRIBUTE.pack(*fields)
        for is_wanted, *fields in (
            (cluster > 1, _CLUSTER_DIMENSION, cluster, 1, 1),
            (overlap, _PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0),
            (cooperative, _COOPERATIVE, 1, 0, 0),
        )
        if is_wanted
    ]
    return ctypes.create_string_buffer(b"".join(attributes))


_loaded: dict[tuple[KernelSource, int], Kernel] = {}
#: One for each kernel, so that threads build different ones side by side, and each only once.
_building: dict[KernelSource, threading.Lock] = {}
#: The cubins that ``load_kernels`` has started to build.
_builds: dict[tuple[KernelSource, int], Future[bytes]] = {}
_loading = threading.Lock()


def load_kernel(source: KernelSource, device: int) -> Kernel:
    """Returns the kernel, after building and loading it on first use."""
    key = source, device
    if key not in _loaded:
        with _building.setdefault(source, threading.Lock()):
            if key not in _loaded:
                build = _builds.pop(key, None)
                if build and not build.cancel():
                    cubin = build.result()
                else:  # ahead of any that still wait for their turn
                    cubin = compile_cubin(source, describe_gpu(device).arch)
                _loaded[key] = Kernel(source.name, cubin, device)
    return _loaded[key]


def load_kernels(sources: Iterable[KernelSource], device: int) -> None:
    """Loads the kernels that are cached, and starts to build the others, the first first.

    It says so if there are any, and does not wait for them. ``load_kernel`` waits for its own.
    """
    with _loading:
        keys = [(source, device) for source in sources]
        keys = [key for key in keys if key not in _loaded and key not in _builds]
        builds = start_compiling([key[0] for key in keys], describe_gpu(device).arch, announce=True)
        _builds.update(zip(keys, builds, strict=True))
    for key, build in zip(keys, builds, strict=True):
        if build.done():
            load_kernel(*key)
