"""Encodes the descriptors through which TMA reads and writes matrices."""

from __future__ import annotations

import ctypes
import struct
import threading
from typing import NamedTuple

from ssblast_gemm.gemm.descriptors.params import MAP_BYTES
from ssblast_gemm.runtime.driver import CudaError, raw_function


class DataType(NamedTuple):
    """A value of CUtensorMapDataType."""

    code: int
    #: What follows CU_TENSOR_MAP_DATA_TYPE_ in C++.
    name: str
    bits: int


BYTES, WORDS = DataType(0, "UINT8", 8), DataType(4, "UINT64", 64)
#: For the types that are not moved as bytes. A tf32 map rounds float32 to nearest as it loads.
DATA_TYPES = {
    "s32": DataType(3, "INT32", 32),
    **dict.fromkeys(("f16", "f16x2"), DataType(6, "FLOAT16", 16)),
    "f32": DataType(7, "FLOAT32", 32),
    "f64": DataType(8, "FLOAT64", 64),
    "bf16": DataType(9, "BFLOAT16", 16),
    "tf32": DataType(11, "TFLOAT32", 32),
}
#: Blackwell's types that spread each 16 values over 16 bytes, by the bits of a value.
PADDED_DATA_TYPES = {4: DataType(14, "16U4_ALIGN16B", 4), 6: DataType(15, "16U6_ALIGN16B", 6)}
#: Values of CUtensorMapSwizzle, by width in bytes.
SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
#: Values of CUtensorMapL2promotion. Fetching 256 bytes pays only where rows start on as many, and
#: a box takes at least half of them.
_FETCH_128, _FETCH_256 = 2, 3

#: Drivers up to at least CUDA 13.3 set bit 85 of a map even where the tensor spans less than this,
#: and Blackwell then makes sporadic illegal accesses. NVIDIA's remedy is to clear the bit, which is
#: reserved on Hopper.
_SMALL_SPAN = 128 << 10
_LARGE_BYTE, _LARGE_BIT = divmod(85, 8)

# These are long enough for a stack. The driver reads only as much as a map's rank needs.
_pack_sizes, _pack_strides, _pack_box = (struct.Struct(code).pack for code in ("3Q", "2Q", "3I"))
_UNIT_STEPS = _pack_box(1, 1, 1)


class TensorMapDesc(NamedTuple):
    """The arguments of cuTensorMapEncodeTiled, for a matrix. Sizes are columns, then rows."""

    data_type: DataType
    address: int
    sizes: tuple[int, int]
    #: In bytes.
    pitch: int
    box: tuple[int, int]
    swizzle_bytes: int
    #: For a kernel that takes a stack: its matrices, and the bytes from one to the next.
    layers: tuple[int, int] | None = None

    @property
    def is_small(self) -> bool:
        """Tells whether the map needs bit 85 cleared."""
        columns, rows = self.sizes
        count, stride = self.layers or (1, 0)
        last_row = (count - 1) * stride + (rows - 1) * self.pitch
        return last_row + columns * self.data_type.bits // 8 < _SMALL_SPAN


# The driver writes only to aligned memory, so maps are encoded here and then copied.
_scratch = ctypes.create_string_buffer(2 * MAP_BYTES)
_padding = -ctypes.addressof(_scratch) % MAP_BYTES
_scratch_pointer = ctypes.byref(_scratch, _padding)
_encoded = memoryview(_scratch).cast("B")[_padding : _padding + MAP_BYTES]
_scratch_lock = threading.Lock()


def encode_tensor_maps(maps: dict[int, TensorMapDesc], array: memoryview) -> None:
    """Writes each map to its index in the array's bytes. A CUDA context must be current."""
    encode = raw_function("cuTensorMapEncodeTiled")
    with _scratch_lock:
        for index, view in maps.items():
            data_type, address, sizes, pitch, box, swizzle_bytes, layers = view
            count, stride = layers or (1, 0)
            status = encode(
                _scratch_pointer,
                data_type.code,
                3 if layers else 2,
                ctypes.c_void_p(address),
                _pack_sizes(*sizes, count),
                _pack_strides(pitch, stride),
                _pack_box(*box, 1),
                _UNIT_STEPS,
                0,  # Not interleaved.
                SWIZZLES[swizzle_bytes],
                _FETCH_128 if pitch % 256 or swizzle_bytes == 64 else _FETCH_256,
                0,  # Zeros outside the tensor.
            )
            if status:
                raise CudaError(f"encoding {view} failed with CUDA error {status}")
            if view.is_small:
                _encoded[_LARGE_BYTE] &= ~(1 << _LARGE_BIT)
            array[index * MAP_BYTES : (index + 1) * MAP_BYTES] = _encoded
