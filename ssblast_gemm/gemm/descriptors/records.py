"""Defines the records of kernel selection: a product, a kernel, and a way to launch it."""

from __future__ import annotations

import math
from typing import NamedTuple

from ssblast_gemm.gemm.descriptors.operands import (
    ALIGNMENT,
    BLACKWELL_TYPES,
    DIGIT_TYPES,
    FP8_TYPES,
    INTEGER_TYPES,
    MAX_DIGIT_K,
    OPERAND_BYTES,
    OUTPUT_BYTES,
    Arguments,
    Output,
    alignment_of,
    k_multiple_of,
    operand_bits,
    planes,
    values_per_microscale,
)
from ssblast_gemm.gemm.formats.product import Shape, check_sizes


class Types(NamedTuple):
    """The types that a kernel multiplies and writes. With a tiling, they fix a binary."""

    dtype: str
    out: str = "f32"
    #: Whether float32 scales change every 128 of K.
    scales_along_k: bool = False


class GemmDesc(NamedTuple):
    """A product, reduced to what decides which kernel serves it and how fast."""

    dtype: str
    m: int
    n: int
    k: int
    out: str = "f32"
    scales_along_k: bool = False
    #: Whether TMA can write C: see ``is_tma_output``.
    tma_output: bool = True
    #: Whether beta is nonzero.
    accumulates: bool = False

    @classmethod
    def of(cls, dtype: str, shape: Shape, arguments: Arguments) -> GemmDesc:
        """Describes the product of these matrices."""
        a, b, c, _, beta = arguments
        along_k = bool(a.scale.block_stride or b.scale.block_stride)
        return cls(dtype, *shape, c.dtype, along_k, is_tma_output(c, shape[1], beta), beta != 0)

    @property
    def types(self) -> Types:
        return Types(self.dtype, self.out, self.scales_along_k)

    @property
    def operand_bytes(self) -> int:
        return (self.m + self.n) * self.k * operand_bits(self.dtype) // 8 * planes(self.dtype)

    def with_shape(self, m: int, n: int, k: int) -> GemmDesc:
        """Describes a product of the same kind, faster than ``_replace`` does."""
        return GemmDesc(self.dtype, m, n, k, *self[4:])

    def check(self, arguments: Arguments) -> None:
        """Raises ValueError on what would make a kernel fault or misread its operands."""
        dtype, a, b = self.dtype, arguments.a, arguments.b
        is_known = dtype in OPERAND_BYTES or dtype in BLACKWELL_TYPES or dtype in DIGIT_TYPES
        is_paired = self.out in OUTPUT_BYTES and (self.out == "f64") == (dtype in DIGIT_TYPES)
        if not (is_known and is_paired):
            raise ValueError(f"no kernel multiplies {dtype} into {self.out}")
        if self.out == "s32" and dtype not in INTEGER_TYPES:
            raise ValueError(f"an s32 output needs integer operands, not {dtype}")
        if self.scales_along_k and dtype not in FP8_TYPES:
            raise ValueError(f"only 8-bit floats take scales along K, not {dtype}")
        check_sizes(self.m, self.n, self.k)
        alignment, multiple = alignment_of(dtype), k_multiple_of(dtype)
        if self.k and (a.address | a.pitch | a.low | b.address | b.pitch | b.low) % alignment:
            raise ValueError(f"operand addresses and pitches must be multiples of {alignment}")
        if self.k % multiple or (self.k == 0 and dtype not in OPERAND_BYTES):
            raise ValueError(f"K must be a positive multiple of {multiple} in {dtype}")
        for x in (a, b) if values_per_microscale(dtype) else ():
            if not x.microscales or (x.microscales | x.microscale_pitch) % ALIGNMENT:
                raise ValueError(f"{dtype} needs block scales aligned to {ALIGNMENT} bytes")
        if dtype in DIGIT_TYPES:
            self._check_digits(arguments)

    def _check_digits(self, arguments: Arguments) -> None:
        a, b, c, alpha, beta = arguments
        rules = {
            f"a K of at most {MAX_DIGIT_K}": self.k <= MAX_DIGIT_K,
            "planes that follow each other within a row": all(
                x.low - x.address == self.k and x.pitch >= planes(self.dtype) * self.k
                for x in (a, b)
            ),
            "contiguous scales, one for each row": all(
                x.scale.address and x.scale.row_stride == 1 for x in (a, b)
            ),
            f"a row-major C whose rows are whole units of {ALIGNMENT} bytes": _has_whole_rows(
                c, self.n
            ),
            "an alpha that is a power of two in float32": abs(math.frexp(alpha)[0]) == 0.5
            and 2.0**-126 <= abs(alpha) <= 2.0**127,
            "a beta of 1": beta == 1,
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(f"{self.dtype} needs {rule}")

    def swapped(self) -> GemmDesc:
        """Describes the product as Cᵀ = B Aᵀ, which puts a short M on the MMA's short side."""
        dtype = "e5m2xe4m3" if self.dtype == "e4m3xe5m2" else self.dtype
        return GemmDesc(
            dtype, self.n, self.m, self.k, self.out, self.scales_along_k, False, self.accumulates
        )


def is_tma_output(c: Output, n: int, beta: float) -> bool:
    """Tells whether TMA can write C: whole 16-byte units, replaced or added to unrounded."""
    return _has_whole_rows(c, n) and (beta == 0 or (beta == 1 and OUTPUT_BYTES[c.dtype] == 4))


def _has_whole_rows(c: Output, n: int) -> bool:
    size = OUTPUT_BYTES[c.dtype]
    is_aligned = (c.address | c.row_stride * size | n * size) % ALIGNMENT == 0
    return c.column_stride == 1 and c.row_stride >= n and is_aligned


class KernelDesc(NamedTuple):
    """A tiling of one family's MMA instruction. With the element types, it fixes a binary."""

    family: str
    tile_m: int
    tile_n: int
    #: The K of one stage, in bytes of each plane.
    row_bytes: int
    stages: int
    #: How the warps that multiply divide the tile.
    warps_m: int
    warps_n: int = 1
    #: Each warp's buffers for TMA stores; with none, it stores from registers.
    boxes: int = 0
    #: Neighbouring tiles that share their loads. These are arguments of the launch.
    cluster_m: int = 1
    cluster_n: int = 1
    max_splits: int = 1
    #: The pieces, of 16 to 64 columns, of a finished tile that are stored during the next one.
    deferred: int = 0

    def serves(self, desc: GemmDesc) -> bool:
        """Tells whether this kernel, from its family's list for the type, can write that C."""
        if not self.boxes:
            return True
        return desc.tma_output and self.tile_n * OUTPUT_BYTES[desc.out] % 128 == 0


class LaunchSpec(NamedTuple):
    """A kernel with its run-time choices, and what they cost in seconds."""

    kernel: KernelDesc
    swapped: bool = False
    splits: int = 1
    #: The height, in clusters, of the bands in which C is walked.
    swizzle: int = 8
    estimated: float = 0.0
    measured: float | None = None

    def describe(self) -> str:
        """Says in a few words what is launched."""
        kernel = self.kernel
        words = [f"{kernel.family} {kernel.tile_m}×{kernel.tile_n}", f"{kernel.stages} stages"]
        if kernel.cluster_m * kernel.cluster_n > 1:
            words.append(f"cluster {kernel.cluster_m}×{kernel.cluster_n}")
        if self.splits > 1:
            words.append(f"K in {self.splits} splits")
        if self.swapped:
            words.append("swapped")
        return ", ".join([*words, f"swizzle {self.swizzle}"])
