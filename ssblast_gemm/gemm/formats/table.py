"""Defines the GEMM formats and their element types, and finds the format of operands."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ssblast_gemm.runtime.integers import ceil_div, round_up


@dataclass(frozen=True)
class SmallFloat:
    """A signed float of 8 bits or fewer, with subnormals and the usual exponent bias."""

    exponent_bits: int
    mantissa_bits: int
    largest: float

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def bias(self) -> int:
        return 2 ** (self.exponent_bits - 1) - 1


SMALL_FLOATS = {
    "e4m3": SmallFloat(4, 3, 448.0),
    "e5m2": SmallFloat(5, 2, 57344.0),
    "e3m2": SmallFloat(3, 2, 28.0),
    "e2m3": SmallFloat(2, 3, 7.5),
    "e2m1": SmallFloat(2, 1, 6.0),
}
PACKED_ELEMENTS = ("e3m2", "e2m3", "e2m1")

# The torch dtype that stores each element; fp6 and fp4 are packed densely in bytes.
STORAGE = {
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "tf32": torch.float32,
    "s8": torch.int8,
    "u8": torch.uint8,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    **dict.fromkeys(PACKED_ELEMENTS, torch.uint8),
}
# The back end's names for the types of results, and of what is quantized.
TYPE_NAMES = {
    torch.float32: "f32",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.int32: "s32",
    torch.float64: "f64",
}
FLOAT_OUTPUTS = (torch.float32, torch.bfloat16, torch.float16)
#: The torch dtype for each of the back end's names, of elements and of results.
TORCH_TYPES = STORAGE | {name: dtype for dtype, name in TYPE_NAMES.items()}
SCALE_STORAGE = {"ue4m3": torch.float8_e4m3fn, "ue8m0": torch.float8_e8m0fnu}
_VALUES_PER_SCALE = {"ue4m3": 16, "ue8m0": 32}

# The blocked scale layout is made of tiles of this many rows and scales per row.
SCALE_TILE_ROWS = 128
SCALE_TILE_COLUMNS = 4


def element_bits(element: str) -> int:
    if element in SMALL_FLOATS:
        return SMALL_FLOATS[element].bits
    return 8 * STORAGE[element].itemsize


@dataclass(frozen=True, eq=False)
class Format:
    """A format's operand, scale and output types. Its first six fields are public."""

    impl: str  # "mm" is dense, "smm" block-scaled
    a: torch.dtype
    b: torch.dtype
    bits: int  # per value; under 8, values are packed along K
    out: torch.dtype
    sf: torch.dtype | None
    name: str
    a_element: str
    b_element: str
    scale_element: str | None
    block: int  # values per scale; 0 when dense
    #: If b is quantised weights, the format that they are in. The fields above are then a's.
    weights: Format | None = None

    @property
    def sides(self) -> tuple[Format, Format]:
        """Gives the formats that describe how a and b are stored."""
        return self, self.weights or self

    def columns(self, k: int) -> int:
        """Counts the columns of a tensor that stores `k` values per row."""
        return ceil_div(k * self.bits, 8) if self.bits < 8 else k

    def k_of(self, columns: int) -> int:
        """Counts the values that a stored row of `columns` elements holds."""
        return columns * 8 // self.bits if self.bits < 8 else columns

    def blocked_scale_count(self, rows: int, k: int) -> int:
        """Counts an operand's scales in the blocked layout, padding included."""
        per_row = round_up(ceil_div(k, self.block), SCALE_TILE_COLUMNS)
        return round_up(rows, SCALE_TILE_ROWS) * per_row


def _dense(a: str, b: str | None = None, *, out: torch.dtype = torch.float32) -> Format:
    name = f"{a}x{b}" if b else a
    b = b or a
    return Format("mm", STORAGE[a], STORAGE[b], element_bits(a), out, None, name, a, b, None, 0)


def _block_scaled(name: str, element: str, scale: str) -> Format:
    stored = torch.float4_e2m1fn_x2 if element == "e2m1" else STORAGE[element]
    public = ("smm", stored, stored, element_bits(element), torch.bfloat16, SCALE_STORAGE[scale])
    return Format(*public, name, element, element, scale, _VALUES_PER_SCALE[scale])


DTYPES: dict[str, Format] = {
    fmt.name: fmt
    for fmt in (
        _dense("bf16"),
        _dense("f16"),
        _dense("tf32"),
        _dense("s8", out=torch.int32),
        _dense("u8", out=torch.int32),
        _dense("e4m3"),
        _dense("e5m2"),
        _dense("e3m2"),
        _dense("e2m3"),
        _dense("e2m1"),
        _dense("e4m3", "e5m2"),
        _block_scaled("nvfp4", "e2m1", "ue4m3"),
        _block_scaled("mxfp8", "e4m3", "ue8m0"),
        _block_scaled("mxfp4", "e2m1", "ue8m0"),
    )
}
BLOCK_SCALED = {name: fmt for name, fmt in DTYPES.items() if fmt.block}


def _with_weights(a: str, b: str) -> Format:
    weights = DTYPES[b]
    layer = replace(DTYPES[a], name=f"{a}x{b}", out=STORAGE[a])
    return replace(layer, b=weights.b, b_element=weights.b_element, weights=weights)


#: All that `gemm` multiplies. `DTYPES` is public, and keeps the keys that it was released with.
FORMATS = DTYPES | {
    fmt.name: fmt
    for fmt in (
        _dense("e5m2", "e4m3"),
        *(_with_weights(a, b) for a in ("bf16", "f16") for b in ("e4m3", "nvfp4", "mxfp4")),
    )
}

# uint8 is left out: it stores four different elements, so it names none.
_ELEMENT_OF_DTYPE = {dtype: name for name, dtype in STORAGE.items() if dtype != torch.uint8}


def dtype_name(
    a: Any = None,
    b: Any = None,
    sfa: Any = None,
    atype: str | None = None,
    btype: str | None = None,
    sftype: str | None = None,
) -> str:
    """Returns the `DTYPES` key for these operands, or for these element names.

    Args:
        a, b: The operands. Only their dtypes are read.
        sfa: The scales of `a`, for a block-scaled format.
        atype: The element of `a`, such as "bf16" or "e2m1". A uint8 operand needs it.
        btype: The element of `b`. It defaults to `atype` if both have the same dtype.
        sftype: "ue4m3" or "ue8m0", to name a block-scaled format without its scales.

    Raises:
        TypeError: The arguments name no format.
    """
    a_dtype, b_dtype = _dtype_of(a, "a"), _dtype_of(b, "b")
    if sfa is not None:
        return _block_scaled_name(a_dtype, _dtype_of(sfa, "sfa"), atype, btype)
    if sftype is not None:
        if atype is None and a_dtype is not None:
            atype = "e2m1" if a_dtype == torch.float4_e2m1fn_x2 else _element_of(a_dtype, "a")
        return _block_scaled_name_of_elements(atype, btype, sftype)
    if a_dtype is not None:
        atype = atype or _element_of(a_dtype, "a")
        if btype is None and b_dtype is not None and b_dtype != a_dtype:
            btype = _element_of(b_dtype, "b")
    if atype is None:
        raise TypeError("pass operands, or atype= (with sftype= for a block-scaled format)")
    name = atype if btype in (None, atype) else f"{atype}x{btype}"
    if name not in DTYPES:
        where = " in DTYPES, so only gemm and grouped_gemm take it" if name in FORMATS else ""
        raise TypeError(f"there is no format {name!r}{where}; DTYPES has {', '.join(DTYPES)}")
    return name


def torch_dtype_of(dtype: Any, argument: str) -> torch.dtype:
    """Converts a torch, NumPy, CuPy or ml_dtypes type to torch's. All use the same names."""
    if isinstance(dtype, torch.dtype):
        return dtype
    found = getattr(torch, np.dtype(dtype).name, None)
    if not isinstance(found, torch.dtype):
        raise TypeError(f"{argument} has dtype {dtype}, which no format uses")
    return found


def _dtype_of(array: Any, argument: str) -> torch.dtype | None:
    if array is None:
        return None
    dtype = getattr(array, "dtype", None)
    if dtype is None:
        raise TypeError(
            f"{argument} must be a torch, CuPy or NumPy array, not {type(array).__name__}"
        )
    return torch_dtype_of(dtype, argument)


def _element_of(dtype: torch.dtype, argument: str) -> str:
    if dtype in _ELEMENT_OF_DTYPE:
        return _ELEMENT_OF_DTYPE[dtype]
    if dtype == torch.uint8:
        cure = f"say what it holds with {argument}type='u8', 'e3m2', 'e2m3' or 'e2m1'"
    elif dtype == torch.float4_e2m1fn_x2:
        cure = "pass its scales as sfa and sfb, or view it as uint8 and pass atype='e2m1'"
    else:
        cure = f"expected uint8 or one of {', '.join(map(str, _ELEMENT_OF_DTYPE))}"
    raise TypeError(f"{argument} has dtype {dtype}: {cure}")


def _block_scaled_name(
    operand: torch.dtype | None, scales: torch.dtype | None, atype: str | None, btype: str | None
) -> str:
    for name, fmt in BLOCK_SCALED.items():
        if (fmt.a, fmt.sf) == (operand, scales):
            for given in (atype, btype):
                if given not in (None, name, fmt.a_element):
                    raise TypeError(f"the operands are {name}, which does not hold {given!r}")
            return name
    known = "; ".join(f"{name} is {e.a} with {e.sf}" for name, e in BLOCK_SCALED.items())
    cure = "; float32 scales go in scale_a and scale_b" if scales is torch.float32 else ""
    raise TypeError(f"no format has {operand} operands with {scales} scales: {known}{cure}")


def _block_scaled_name_of_elements(atype: str | None, btype: str | None, sftype: str) -> str:
    for name, fmt in BLOCK_SCALED.items():
        if (fmt.a_element, fmt.scale_element) == (atype, sftype) and btype in (None, atype):
            return name
    known = "; ".join(
        f"{name} is {e.a_element} with {e.scale_element}" for name, e in BLOCK_SCALED.items()
    )
    raise TypeError(f"no format has atype={atype!r}, btype={btype!r}, sftype={sftype!r}: {known}")
