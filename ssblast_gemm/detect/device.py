"""Describes a device as a plain record. Nothing here touches hardware."""

from __future__ import annotations

import re
from dataclasses import dataclass

Capability = tuple[int, int]

_FORMATS_SINCE: dict[Capability, tuple[str, ...]] = {
    (7, 0): ("f16",),
    (7, 5): ("s8", "u8"),
    (8, 0): ("bf16", "tf32"),
    (8, 9): ("e4m3", "e5m2", "e4m3xe5m2"),
    (10, 0): ("e3m2", "e2m3", "e2m1", "mxfp8", "mxfp4", "nvfp4"),
}

# The boards with a TU116 or TU117, which are capability 7.5 but have no tensor cores. The driver
# tells them from the rest of Turing only by name: GTX 16, MX450 and MX550, T400 to T2000, CMP 30HX.
_TURING_WITHOUT_TENSOR_CORES = re.compile(r"\b(GTX|MX ?\d{3}|T\d{3,4}|30HX)\b")


def native_formats(capability: Capability) -> tuple[str, ...]:
    """Lists the formats that the tensor cores of this generation multiply without widening."""
    return tuple(
        name for since, names in _FORMATS_SINCE.items() if capability >= since for name in names
    )


@dataclass(frozen=True)
class DeviceInfo:
    """A GPU, or the CPU, whose capability is (0, 0) and whose ``sm_count`` counts threads."""

    name: str
    capability: Capability
    #: Total bytes.
    memory: int
    sm_count: int
    #: The most bytes that one block can be given.
    shared_memory: int = 0
    #: The newest CUDA version that the driver runs, as in "13.0".
    driver: str = ""
    #: Why the library's own kernels cannot run here, and the cure; None when they can.
    kernel_problem: str | None = None

    @property
    def is_gpu(self) -> bool:
        return self.capability > (0, 0)

    @property
    def has_tensor_cores(self) -> bool:
        """Tells whether it has them. A GTX 16 runs their instructions, but slower than float32."""
        if self.capability == (7, 5):
            return not _TURING_WITHOUT_TENSOR_CORES.search(self.name)
        return self.capability >= (7, 0)

    @property
    def native_formats(self) -> tuple[str, ...]:
        return native_formats(self.capability) if self.has_tensor_cores else ()

    @property
    def arch(self) -> str:
        """Names the compiler's target, with the "a" that unlocks wgmma and tcgen05."""
        major, minor = self.capability
        return f"sm_{major}{minor}{'a' if major in (9, 10) else ''}"
