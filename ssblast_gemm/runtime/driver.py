"""Wraps the CUDA driver: its bindings, its errors, and the context that calls need."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

#: Asking for a function as this CUDA version had it fixes its signature.
_ABI_VERSION = 12000


class CudaError(RuntimeError):
    """A call into the CUDA driver failed."""


@functools.cache
def driver() -> Any:
    """Imports the driver's bindings on first use, as a CPU-only install may lack them."""
    from cuda.bindings import driver as bindings

    return bindings


def checked(action: str, status: int, *results: Any) -> Any:
    """Unwraps a binding's ``(status, result)``, or a raw function's status."""
    if status:
        raise CudaError(f"{action} failed with {driver().CUresult(status).name}")
    return results[0] if results else None


@functools.cache
def raw_function(name: str, version: int = _ABI_VERSION) -> Callable[..., int]:
    """Finds a driver function to call directly, where the bindings would take most of the time.

    Nothing is converted: an int is passed as a C int, and bytes as a pointer to them.
    """
    address = checked(f"finding {name}", *driver().cuGetProcAddress(name.encode(), version, 0))
    return ctypes.CFUNCTYPE(ctypes.c_int)(int(address))


class DeviceContext:
    """A GPU's context, to make current: a new thread has none, and another GPU's may be."""

    def __init__(self, device: int) -> None:
        torch.cuda.init()
        gpu = checked("opening the GPU", *driver().cuDeviceGet(device))
        context = checked("opening the GPU", *driver().cuDevicePrimaryCtxRetain(gpu))
        self.handle = ctypes.c_void_p(int(context))
        self._popped = ctypes.byref(ctypes.c_void_p())
        self._get_current, self._push, self._pop = (
            raw_function(f"cuCtx{verb}Current") for verb in ("Get", "Push", "Pop")
        )

    def call(self, name: str, *arguments: object) -> int:
        """Calls a driver function in this context, which is usually current, for its status."""
        current = ctypes.c_void_p()
        self._get_current(ctypes.byref(current))
        if current.value == self.handle.value:
            return raw_function(name)(*arguments)
        with self:
            return raw_function(name)(*arguments)

    def __enter__(self) -> None:
        if status := self._push(self.handle):
            checked("selecting the GPU", status)

    def __exit__(self, *exception: object) -> None:
        self._pop(self._popped)


@functools.cache
def device_context(device: int) -> DeviceContext:
    return DeviceContext(device)


def is_exclusive(device: int) -> bool:
    """Tells whether the GPU is in the mode that lets only one process use it at a time."""
    cuda, action = driver(), "reading the GPU's compute mode"
    gpu = checked(action, *cuda.cuDeviceGet(device))
    attribute = cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_MODE
    mode = checked(action, *cuda.cuDeviceGetAttribute(attribute, gpu))
    return mode == cuda.CUcomputemode.CU_COMPUTEMODE_EXCLUSIVE_PROCESS
