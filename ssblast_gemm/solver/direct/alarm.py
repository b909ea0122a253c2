"""The one word that the host reads after a launch."""

from __future__ import annotations

import ctypes
import threading

import torch

from ssblast_gemm.runtime.driver import checked, device_context, raw_function


class Alarm(threading.local):
    """A word of pinned memory for each thread. A kernel sets it directly, so nothing is copied."""

    def __init__(self) -> None:
        self._memory = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=True)
        self.address = self._memory.data_ptr()
        self._word = ctypes.c_uint.from_address(self.address)

    def has_rung(self, device: int, stream: int) -> bool:
        """Waits for the stream, tells whether the word was set, and clears it."""
        with device_context(device):
            status = raw_function("cuStreamSynchronize")(ctypes.c_void_p(stream))
        checked("the direct solve", status)
        was_set, self._word.value = self._word.value, 0
        return bool(was_set)
