"""The emulated counterpart of the runtime's Kernel."""

import contextlib
import ctypes
import functools
import math
from ctypes import c_uint, c_void_p

from tests.support.emulator.build import build_core


class KernelError(RuntimeError):
    """A launch was illegal, trapped or deadlocked."""


class _Launch(ctypes.Structure):
    _fields_ = (
        ("kernel", c_void_p),
        ("params", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("cluster", c_uint * 3),
        ("shared_bytes", c_uint),
        ("all_resident", c_uint),
        ("reverse_threads", c_uint),
        ("patience_ms", c_uint),
    )


@functools.cache
def _core():
    # PyDLL keeps the GIL, so launches from several threads take turns.
    core = ctypes.PyDLL(str(build_core()), ctypes.RTLD_GLOBAL)
    core.emulator_launch.restype = ctypes.c_char_p
    return core


class EmulatedKernel:
    def __init__(self, gpu, name, library, device):
        self.name, self.context, self._gpu = name, contextlib.nullcontext(), gpu
        _core()
        self._library = ctypes.CDLL(str(library))

    def prepare(
        self, params, grid, threads, shared_bytes=0, *, cluster=1, overlap=False, cooperative=False
    ):
        sides = (*((grid,) if isinstance(grid, int) else grid), 1, 1)[:3]
        info = self._gpu.info
        size = self._library.emulator_params_size()
        rules = {
            f"a struct of {size} bytes": ctypes.sizeof(params) == size,
            "a grid within CUDA's limits": min(sides) > 0 and max(sides[1:]) < 2**16,
            "1 to 1024 threads": 1 <= threads <= 1024,
            f"at most {info.shared_memory} shared bytes": shared_bytes <= info.shared_memory,
            "whole clusters of at most 16": cluster <= 16 and sides[0] % cluster == 0,
            "sm_90 for clusters or overlap": info.capability >= (9, 0)
            or (cluster == 1 and not overlap),
            "a cooperative grid that fits": not cooperative
            or math.prod(sides) <= self.max_active_clusters(threads, shared_bytes, 1),
        }
        for rule, holds in rules.items():
            if not holds:
                raise KernelError(f"a launch of {self.name} needs {rule}")
        kernel = ctypes.cast(self._library.emulator_kernel, c_void_p)
        shape = sides, (threads, 1, 1), (cluster, 1, 1), shared_bytes, cooperative
        return EmulatedLaunch(self._gpu, self.name, params, _Launch(kernel, None, *shape))

    def max_active_clusters(self, threads, shared_bytes, cluster):
        info = self._gpu.info
        blocks_per_sm = min(2048 // threads, (info.shared_memory + 1024) // (shared_bytes + 1024))
        return info.sm_count * blocks_per_sm // cluster if cluster <= 16 else 0


class EmulatedLaunch:
    def __init__(self, gpu, name, params, request):
        self.params = bytes(params)
        self._gpu, self._name, self._request = gpu, name, request

    def with_params(self, params):
        return EmulatedLaunch(self._gpu, self._name, params, self._request)

    def __call__(self, stream):
        """Runs the whole grid before it returns, whatever the stream."""
        request = _Launch.from_buffer_copy(self._request)
        params = ctypes.create_string_buffer(self.params)
        request.params = ctypes.addressof(params)
        request.all_resident |= self._gpu.all_resident
        request.reverse_threads = self._gpu.reverse_threads
        request.patience_ms = self._gpu.patience_ms
        self._gpu.launched.append(self._name)
        if error := _core().emulator_launch(ctypes.byref(request)):
            raise KernelError(f"{self._name}: {error.decode()}")
