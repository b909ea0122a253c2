"""The memory in which a solve's launches say which of their jobs are not fine."""

import numpy as np
import torch

from ssblast_gemm.runtime import pinned


class HostCodes(pinned.HostBytes):
    """One byte for the whole solve, and then one for each job.

    The kernel writes only for a job that is not fine. So if all is well, one byte is read.
    """

    def address_for(self, jobs: int) -> int:
        """Makes zeroed room for a solve, and returns the address to give its launches."""
        address = self.address(1 + jobs)
        if self.bytes[0]:  # not in ``collect``, which an interrupt may have cut short
            self.bytes.fill(0)
        return address

    def collect(self, jobs: int, device: int, stream: int) -> np.ndarray | None:
        """Waits for a launch, and returns the first jobs' codes; None if all are fine."""
        pinned.wait_for(device, stream)
        return self.bytes[1 : jobs + 1].copy() if self.bytes[0] else None


class DeviceCodes:
    """The same bytes on the device, for one solve that nobody waits for."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def address_for(self, jobs: int) -> int:
        self.bytes = torch.zeros(1 + jobs, dtype=torch.uint8, device=self._device)
        return self.bytes.data_ptr()

    def collect(self, jobs: int, device: int, stream: int) -> None:
        return None
