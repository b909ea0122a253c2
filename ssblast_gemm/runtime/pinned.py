"""Host memory that kernels write to directly, so that a result needs a wait and no copy."""

from __future__ import annotations

import ctypes
import threading

import numpy as np
import torch

from ssblast_gemm.runtime.driver import checked, device_context


def _zeros(count: int) -> np.ndarray:
    return torch.zeros(count, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()


def wait_for(device: int, stream: int) -> None:
    """Waits until a stream has done all that is queued on it."""
    if status := device_context(device).call("cuStreamSynchronize", ctypes.c_void_p(stream)):
        checked("waiting for the GPU", status)


class HostBytes(threading.local):
    """Each thread's own bytes, which start as zeros."""

    bytes, _address = np.empty(0, np.uint8), 0

    def address(self, count: int) -> int:
        """Makes room for that many bytes, and returns the address to give a kernel."""
        if len(self.bytes) < count:
            self.bytes = _zeros(1 << max(count.bit_length(), 12))
            self._address = self.bytes.ctypes.data
        return self._address
