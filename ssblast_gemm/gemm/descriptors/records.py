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
    WEIGHT_TYPES,
    Arguments,
    Output,
    alignment_of,
    elements_of,
    k_multiple_of,
    operand_bits,
    planes,
    sides_of,
    values_per_microscale,
)
from ssblast_gemm.gemm.formats.product import GATE, Shape, check_sizes, output_columns

#: A transposed operand is loaded in squares of this many rows and values of K.
SQUARE = 64


class Features(NamedTuple):
    """What a product has beyond a plain one. Each is built in, and costs other kernels nothing."""

    #: The type of the bias.
    bias: str = ""
    activation: str = ""
    #: "batch" or "groups".
    stacking: str = ""
    a_transposed: bool = False
    b_transposed: bool = False

    @classmethod
    def of(cls, arguments: Arguments) -> Features:
        a, b, stack = arguments.a, arguments.b, arguments.stack
        stacking = "groups" if stack.ends else "batch" if stack.members > 1 else ""
        return cls(arguments.bias.dtype, arguments.activation, stacking, a.transposed, b.transposed)

    @property
    def words(self) -> list[str]:
        """Lists the words that the features add to a kernel's name."""
        transposed = "a" * self.a_transposed + "b" * self.b_transposed
        words = self.bias and f"bias_{self.bias}", *self[1:3], transposed and f"t{transposed}"
        return [word for word in words if word]


PLAIN = Features()


class Types(NamedTuple):
    """What a kernel multiplies and writes. With a tiling, this fixes a binary."""

    dtype: str
    out: str = "f32"
    #: Whether float32 scales change every 128 of K.
    scales_along_k: bool = False
    features: Features = PLAIN


#: The one kind of digits that is added to float32: see kernels/digits.cuh.
SCALED_DIGITS = Types("s8x3", "f32", scales_along_k=True)


class GemmDesc(NamedTuple):
    """A product, reduced to what decides which kernel serves it and how fast."""

    dtype: str
    #: For groups, the rows of all together.
    m: int
    n: int
    k: int
    out: str = "f32"
    scales_along_k: bool = False
    #: Whether TMA can write C: see ``is_tma_output``.
    tma_output: bool = True
    #: Whether beta is nonzero.
    accumulates: bool = False
    features: Features = PLAIN
    members: int = 1

    @classmethod
    def of(cls, dtype: str, shape: Shape, arguments: Arguments) -> GemmDesc:
        """Describes the product of these matrices."""
        a, b, c, _, beta, _, activation, stack = arguments
        along_k = a.scale.is_along_k or b.scale.is_along_k
        # The rows at a group's end are stored in TMA's place, but not added.
        by_tma = is_tma_output(c, output_columns(shape[1], activation), beta)
        by_tma = by_tma and not (stack.ends and beta)
        features = Features.of(arguments)
        return cls(dtype, *shape, c.dtype, along_k, by_tma, beta != 0, features, stack.members)

    @property
    def types(self) -> Types:
        return Types(self.dtype, self.out, self.scales_along_k, self.features)

    @property
    def operand_bytes(self) -> int:
        """Counts the bytes of one member's operands."""
        a_bits, b_bits = map(operand_bits, sides_of(self.dtype))
        return (self.m * a_bits + self.n * b_bits) * self.k // 8 * planes(self.dtype)

    def output_bytes(self, columns: int) -> int:
        """Counts the bytes in a row of C that so many columns of the product give."""
        return output_columns(columns, self.features.activation) * OUTPUT_BYTES[self.out]

    def with_shape(self, m: int, n: int, k: int) -> GemmDesc:
        """Describes a product of the same kind, faster than ``_replace`` does."""
        return GemmDesc(self.dtype, m, n, k, *self[4:])

    def check(self, arguments: Arguments) -> None:
        """Raises ValueError on what would make a kernel fault or misread its operands."""
        dtype, a, b = self.dtype, arguments.a, arguments.b
        takes_any_k = dtype in OPERAND_BYTES or dtype in WEIGHT_TYPES
        is_known = takes_any_k or dtype in BLACKWELL_TYPES or dtype in DIGIT_TYPES
        is_paired = self.out in OUTPUT_BYTES and (self.out == "f64") == (dtype in DIGIT_TYPES)
        has_scaled_digits = self.types == SCALED_DIGITS
        if not (is_known and is_paired) and not has_scaled_digits:
            raise ValueError(f"no kernel multiplies {dtype} into {self.out}")
        if self.out == "s32" and dtype not in INTEGER_TYPES:
            raise ValueError(f"an s32 output needs integer operands, not {dtype}")
        check_sizes(self.m, self.n, self.k)
        alignment, multiple = alignment_of(dtype), k_multiple_of(dtype)
        if self.k % multiple or not (self.k or takes_any_k):
            raise ValueError(f"K must be a positive multiple of {multiple} in {dtype}")
        for x, side in zip((a, b), sides_of(dtype), strict=True):
            if x.scale.is_along_k and side not in FP8_TYPES and not has_scaled_digits:
                raise ValueError(f"only 8-bit floats take scales along K, not {side}")
            if self.k and (x.address | x.pitch | x.low | x.member_stride) % alignment:
                raise ValueError(f"operand addresses and pitches must be multiples of {alignment}")
            places = x.microscales | x.microscale_pitch | x.microscale_stride
            has_scales = x.microscales and x.microscale_pitch and places % ALIGNMENT == 0
            if self.k and values_per_microscale(side) and not has_scales:
                raise ValueError(f"{dtype} needs block scales aligned to {ALIGNMENT} bytes")
        if a.transposed and arguments.stack.ends:
            raise ValueError("groups need rows of A that are contiguous, as they start at any row")
        if dtype in DIGIT_TYPES:
            self._check_digits(arguments)

    def _check_digits(self, arguments: Arguments) -> None:
        a, b, c, alpha, beta = arguments[:5]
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
            "a plain product": self.features == PLAIN,
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(f"{self.dtype} needs {rule}")

    @property
    def can_swap(self) -> bool:
        """Tells whether a kernel can compute the product as Cᵀ = B Aᵀ."""
        is_one_sided = self.features.activation == GATE or self.features.stacking == "groups"
        return not (is_one_sided or self.dtype in DIGIT_TYPES or self.dtype in WEIGHT_TYPES)

    def swapped(self) -> GemmDesc:
        """Describes the product as Cᵀ = B Aᵀ, which puts a short M on the MMA's short side."""
        dtype, features = "x".join(reversed(elements_of(self.dtype))), self.features
        return self._replace(
            dtype=dtype if dtype in FP8_TYPES else self.dtype,
            m=self.n,
            n=self.m,
            tma_output=False,
            features=features._replace(
                a_transposed=features.b_transposed, b_transposed=features.a_transposed
            ),
        )


def is_tma_output(c: Output, n: int, beta: float) -> bool:
    """Tells whether TMA can write C: whole 16-byte units, replaced or added to unrounded."""
    return _has_whole_rows(c, n) and (beta == 0 or (beta == 1 and OUTPUT_BYTES[c.dtype] == 4))


def _has_whole_rows(c: Output, n: int) -> bool:
    size = OUTPUT_BYTES[c.dtype]
    is_aligned = (c.address | (c.row_stride | c.member_stride | n) * size) % ALIGNMENT == 0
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
    #: Whether the warpgroups take tiles in turn, or with quantised weights, stages.
    ping_pong: bool = False
    #: Whether the last wave of tiles can share out its K: see selection/stream_k.py.
    streams: bool = False

    def serves(self, desc: GemmDesc) -> bool:
        """Tells whether this kernel, one of its family's for the type, can read B and write C."""
        if desc.features.b_transposed and self.tile_n % SQUARE:
            return False
        return not self.boxes or (desc.tma_output and desc.output_bytes(self.tile_n) % 64 == 0)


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
        if kernel.ping_pong:
            words.append("ping-pong")
        if kernel.cluster_m * kernel.cluster_n > 1:
            words.append(f"cluster {kernel.cluster_m}×{kernel.cluster_n}")
        if self.splits > 1:
            words.append(f"K in {self.splits} splits")
        if self.swapped:
            words.append("swapped")
        return ", ".join([*words, f"swizzle {self.swizzle}"])
