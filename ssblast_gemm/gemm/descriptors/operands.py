"""Describes what the back end is given: raw device addresses, strides and element types."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

#: Bytes of one element, for each operand type that the kernels load. ``f16x2`` is a high and a
#: low float16 plane; ``e4m3xe5m2`` is an e4m3 A with an e5m2 B, and ``e5m2xe4m3`` the reverse.
OPERAND_BYTES = {
    "f16": 2,
    "bf16": 2,
    "tf32": 4,
    "s8": 1,
    "u8": 1,
    "e4m3": 1,
    "e5m2": 1,
    "e4m3xe5m2": 1,
    "e5m2xe4m3": 1,
    "f16x2": 2,
}


class BlackwellType(NamedTuple):
    """A type that only Blackwell's kernels load as it is stored."""

    bits: int
    #: K is a positive multiple of this.
    k_multiple: int
    #: Of addresses and pitches, in bytes.
    alignment: int
    values_per_microscale: int = 0


# TMA spreads unscaled fp6 and fp4 over bytes only in whole boxes, from rows aligned to 32 bytes.
# An instruction takes 64 values of scaled fp4, and would multiply a padding scale, perhaps NaN.
BLACKWELL_TYPES = {
    "e3m2": BlackwellType(6, 128, 32),
    "e2m3": BlackwellType(6, 128, 32),
    "e2m1": BlackwellType(4, 128, 32),
    "nvfp4": BlackwellType(4, 64, 16, 16),
    "mxfp8": BlackwellType(8, 1, 16, 32),
    "mxfp4": BlackwellType(4, 64, 16, 32),
}
FP8_TYPES = frozenset({"e4m3", "e5m2", "e4m3xe5m2", "e5m2xe4m3"})
INTEGER_TYPES = frozenset({"s8", "u8"})
#: Rows of several planes of int8 digits, by their number: see kernels/digits.cuh. One binary serves
#: them all. They are only for the solver's updates, and only they are added to float64.
DIGIT_TYPES = {f"s8x{count}": count for count in range(3, 7)}
#: Their K is whole stages, and so short that six products of it sum within int32.
DIGIT_K_MULTIPLE, MAX_DIGIT_K = 128, 16384
OUTPUT_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "s32": 4, "f64": 8}

#: Operand addresses and pitches are multiples of this many bytes.
ALIGNMENT = 16

_ELEMENT_PAIRS = {
    "f16x2": ("f16", "f16"),
    "e4m3xe5m2": ("e4m3", "e5m2"),
    "e5m2xe4m3": ("e5m2", "e4m3"),
    "nvfp4": ("e2m1", "e2m1"),
    "mxfp8": ("e4m3", "e4m3"),
    "mxfp4": ("e2m1", "e2m1"),
    **dict.fromkeys(DIGIT_TYPES, ("s8", "s8")),
}


def elements_of(dtype: str) -> tuple[str, str]:
    """Names the element types of A and B."""
    return _ELEMENT_PAIRS.get(dtype, (dtype, dtype))


def planes(dtype: str) -> int:
    """Counts the matrices that make up one operand."""
    return 2 if dtype == "f16x2" else DIGIT_TYPES.get(dtype, 1)


def operand_bits(dtype: str) -> int:
    """Counts the bits of one value in one plane."""
    if dtype in BLACKWELL_TYPES:
        return BLACKWELL_TYPES[dtype].bits
    return 8 if dtype in DIGIT_TYPES else 8 * OPERAND_BYTES[dtype]


def alignment_of(dtype: str) -> int:
    """Gives the bytes of which an operand's address and pitch are multiples."""
    return BLACKWELL_TYPES[dtype].alignment if dtype in BLACKWELL_TYPES else ALIGNMENT


def k_multiple_of(dtype: str) -> int:
    """Gives the number of which K is a multiple."""
    if dtype in BLACKWELL_TYPES:
        return BLACKWELL_TYPES[dtype].k_multiple
    return DIGIT_K_MULTIPLE if dtype in DIGIT_TYPES else 1


def values_per_microscale(dtype: str) -> int:
    """Counts the values under a block scale that the tensor cores apply; 0 if there is none."""
    return BLACKWELL_TYPES[dtype].values_per_microscale if dtype in BLACKWELL_TYPES else 0


class Scale(NamedTuple):
    """Float32 factors of an operand.

    Row ``r``, K block ``j`` is multiplied by element ``r * row_stride + j * block_stride``. Both
    strides are 0 for a single value. Only 8-bit floats may have a ``block_stride``.
    """

    address: int = 0
    row_stride: int = 0
    block_stride: int = 0

    @classmethod
    def of(cls, factors: Tensor | None) -> Scale:
        """Describes a tensor of one value, or of shape (rows,), (rows, 1) or (rows, blocks)."""
        if factors is None or factors.numel() == 0:
            return cls()
        if factors.numel() == 1:
            return cls(factors.data_ptr())
        along_k = factors.ndim == 2 and factors.shape[1] > 1
        return cls(factors.data_ptr(), factors.stride(0), factors.stride(1) if along_k else 0)


class Operand(NamedTuple):
    """A matrix whose rows are contiguous along K and ``pitch`` bytes apart.

    Nothing past element K of a row is used, so K needs no padding.
    """

    address: int
    pitch: int
    scale: Scale = Scale()
    #: The second plane of f16x2 or of digits, with the same pitch.
    low: int = 0
    #: The 128x4-blocked scales of nvfp4, mxfp8 and mxfp4, for kernels that take them natively.
    microscales: int = 0
    #: The bytes from the scales of 128 rows to those of the next 128; 0 if they follow at once.
    microscale_pitch: int = 0


class Output(NamedTuple):
    """The matrix C. Strides count elements; no two elements may overlap."""

    address: int
    row_stride: int
    column_stride: int = 1
    dtype: str = "f32"


class Arguments(NamedTuple):
    """The matrices and factors of C = alpha * A @ B.T + beta * C."""

    a: Operand
    b: Operand
    c: Output
    alpha: float = 1
    beta: float = 0

    def swapped(self) -> Arguments:
        """Rearranges them for Cᵀ = B Aᵀ."""
        a, b, c, alpha, beta = self
        return Arguments(
            b, a, Output(c.address, c.column_stride, c.row_stride, c.dtype), alpha, beta
        )


class Window(NamedTuple):
    """The rows and columns of C that a launch updates, and the range of K that it sums."""

    rows: range
    columns: range
    inner: range
