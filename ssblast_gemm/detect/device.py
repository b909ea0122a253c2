"""Describes a device, with its formats and rates, as a plain record. Nothing touches hardware."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import NamedTuple

Capability = tuple[int, int]


class Rates(NamedTuple):
    """The bytes, and the operations, that this package's kernels sustain in a second.

    From ``fp16`` on, 0 means that the kernels have no instruction for the format.
    """

    bandwidth: float
    fp64: float
    fp32: float
    fp16: float = 0
    int8: float = 0
    fp8: float = 0
    mxfp8: float = 0
    nvfp4: float = 0


class Generation(NamedTuple):
    """What the devices of one compute capability can do."""

    #: The formats that their tensor cores multiply without widening.
    formats: tuple[str, ...]
    #: For one SM, or one CPU thread, in units of 10⁹.
    unit_rates: Rates


_VOLTA = ("f16",)
_TURING = (*_VOLTA, "s8", "u8")
_AMPERE = (*_TURING, "bf16", "tf32")
_ADA = (*_AMPERE, "e4m3", "e5m2", "e4m3xe5m2")
_BLACKWELL = (*_ADA, "e3m2", "e2m3", "e2m1", "mxfp8", "mxfp4", "nvfp4")

#: A device takes the last row that is not newer than itself. Hopper's rates are fitted on an H100
#: and an H200. The others are estimates, scaled from published peaks. On an RTX 50, plain fp8 runs
#: through the block-scaled instruction, which a GeForce does not slow down for float32 sums.
GENERATIONS: dict[Capability, Generation] = {
    (0, 0): Generation((), Rates(8, 30, 60)),
    (3, 0): Generation((), Rates(12, 12, 250)),
    (6, 0): Generation((), Rates(10, 60, 120)),
    (6, 1): Generation((), Rates(13, 12, 300)),
    (7, 0): Generation(_VOLTA, Rates(10, 70, 140)),
    (7, 5): Generation(_TURING, Rates(8, 6, 150, 600, 1800)),
    (8, 0): Generation(_AMPERE, Rates(15, 130, 130, 1900, 3400)),
    (8, 6): Generation(_AMPERE, Rates(10, 6, 250, 700, 2100)),
    (8, 9): Generation(_ADA, Rates(7, 9, 350, 1100, 3300, 1760)),
    (9, 0): Generation(_ADA, Rates(23, 320, 310, 4900, 8700, 7840)),
    (10, 0): Generation(_BLACKWELL, Rates(45, 200, 380, 9000, 16000, 14400, 17100, 31500)),
    (10, 3): Generation(_BLACKWELL, Rates(45, 7, 380, 9000, 600, 14400, 17100, 31500)),
    (11, 0): Generation(_BLACKWELL, Rates(9, 9, 350, 1100, 3300, 1760)),
    (12, 0): Generation(_BLACKWELL, Rates(9, 9, 350, 1100, 3300, 3000, 3300, 4500)),
}

# The boards with a TU116 or TU117, which are capability 7.5 but have no tensor cores. The driver
# tells them from the rest of Turing only by name: GTX 16, MX450 and MX550, T400 to T2000, CMP 30HX.
_TURING_WITHOUT_TENSOR_CORES = re.compile(r"\b(GTX|MX ?\d{3}|T\d{3,4}|30HX)\b")


def _generation(capability: Capability) -> Generation:
    return GENERATIONS[max(known for known in GENERATIONS if known <= capability)]


def native_formats(capability: Capability) -> tuple[str, ...]:
    """Lists the formats that the tensor cores of this generation multiply without widening."""
    return _generation(capability).formats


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
        """Tells whether the GPU has tensor cores. A GTX 16 only imitates them, and slowly."""
        if self.capability == (7, 5):
            return not _TURING_WITHOUT_TENSOR_CORES.search(self.name)
        return self.capability >= (7, 0)

    @property
    def native_formats(self) -> tuple[str, ...]:
        return native_formats(self.capability) if self.has_tensor_cores else ()

    @functools.cached_property
    def rates(self) -> Rates:
        """Estimates what the whole device sustains."""
        unit = _generation(self.capability).unit_rates
        return Rates(*(1e9 * rate * self.sm_count for rate in unit))

    @property
    def arch(self) -> str:
        """Names the compiler's target, with the "a" for wgmma, tcgen05 or block-scaled mma.sync."""
        major, minor = self.capability
        return f"sm_{major}{minor}{'a' if major in (9, 10, 12) else ''}"
