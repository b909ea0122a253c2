"""The table of precisions. A new one is a row here, and a packer in pack.cuh and rounding.py."""

from typing import NamedTuple


class Storage(NamedTuple):
    """How the blocked factorization keeps the operands of its updates."""

    #: The operand type of the GEMM that multiplies them.
    dtype: str
    #: The packing struct in pack.cuh.
    packer: str
    bits: int
    #: The terms whose sum stands for a value.
    planes: int = 1
    #: The values along K that share a scale, where scales are stored.
    scale_block: int = 0

    @property
    def has_microscales(self) -> bool:
        """Whether the tensor cores apply the scales, which are bytes in the 128x4 layout."""
        return self.dtype in ("mxfp8", "nvfp4")

    @property
    def is_digits(self) -> bool:
        """Whether the planes are 8-bit digits. Without a scale block, a scale serves a block."""
        return self.dtype.startswith("s8")

    @property
    def products(self) -> int:
        """The pairs of planes that an update multiplies."""
        return self.planes * (self.planes + 1) // 2


class Precision(NamedTuple):
    """The arithmetic of a factorization's updates."""

    name: str
    #: The relative error of one operand; for digits, relative to its row's largest.
    roundoff: float
    #: None where a library multiplies the work array as it is.
    storage: Storage | None = None
    #: The same values for tensor cores that cannot apply microscales.
    widened: Storage | None = None
    #: Whether it suits a matrix that its diagonal does not carry.
    is_general: bool = True
    #: Whether the work array is float64, and not float32.
    is_wide: bool = False
    alias: str | None = None

    def __repr__(self) -> str:
        return self.name

    @property
    def term_error(self) -> float:
        """For digits, a bound on the error in a product's term, over its rows' largest entries.

        A row's largest entry is at least 63 units. Each operand is rounded by half of its last
        digit, and each of the s − 1 largest products that are dropped is at most 64 times that.
        """
        assert self.storage is not None
        return (self.storage.planes + 1) * 65 / 63**2 * 256.0 ** (1 - self.storage.planes)


def _microscaled(name: str, roundoff: float, types: str, bits: int, block: int) -> Precision:
    storage = Storage(name, f"BlockScaledFormat<{types}>", bits, scale_block=block)
    widened = Storage("bf16", f"WidenedFormat<{types}>", 16)
    return Precision(name, roundoff, storage, widened, is_general=False)


def _digits(count: int) -> Precision:
    storage = Storage(f"s8x{count}", f"DigitFormat<{count}>", 8, planes=count)
    return Precision(f"int8x{count}", 2.0 ** (2 - 8 * count), storage, is_wide=True)


_FP8 = Storage("e4m3", "Fp8Format", 8, scale_block=128)

PRECISIONS = {
    row.name: row
    for row in (
        _microscaled("nvfp4", 2.0**-2, "small_floats::E2M1, small_floats::UE4M3", 4, 16),
        _microscaled("mxfp8", 2.0**-4, "small_floats::E4M3, small_floats::UE8M0", 8, 32),
        Precision("fp8", 2.0**-4, _FP8, is_general=False, alias="e4m3"),
        Precision(
            "fp16", 2.0**-11, Storage("f16", "HalfFormat<1>", 16), is_general=False, alias="f16"
        ),
        Precision("fp16x2", 2.0**-22, Storage("f16x2", "HalfFormat<2>", 16, planes=2)),
        Precision("fp32", 2.0**-24),
        *map(_digits, (3, 4, 5, 6)),
        Precision("fp64", 2.0**-53, is_wide=True),
    )
}
FP32, FP64 = PRECISIONS["fp32"], PRECISIONS["fp64"]
DIGITS = tuple(row for row in PRECISIONS.values() if row.storage and row.storage.is_digits)
#: int8x3 on a float32 work array, for GPUs whose float64 panels would undo its gain. Its
#: roundoff is relative to a typical entry, so that the plan can weigh it against fp16x2.
NARROW_DIGITS = Precision("int8x3", 2.0**-20, Storage("s8x3", "ScaledDigitFormat", 8, 3, 128))
