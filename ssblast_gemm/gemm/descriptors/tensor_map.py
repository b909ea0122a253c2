"""The descriptors that TMA reads and writes tensors through."""

from __future__ import annotations

import ctypes
import struct
import threading
from typing import NamedTuple

from ssblast_gemm.gemm.descriptors.params import MAP_BYTES
from ssblast_gemm.runtime.driver import CudaError, raw_function

#: Values of CUtensorMapDataType. A tf32 map rounds float32 to nearest as it loads.
DATA_TYPES = {"u8": 0, "s32": 3, "f16": 6, "f16x2": 6, "f32": 7, "bf16": 9, "tf32": 11}
#: Values of CUtensorMapSwizzle, by width in bytes.
SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
#: Values of CUtensorMapL2promotion. Fetching 256 bytes pays only where rows start on as many.
_FETCH_128, _FETCH_256 = 2, 3

_MAX_RANK = 5
#: What packs an array of 64-bit, or of 32-bit, numbers, by its length.
_PACK_64 = [struct.Struct(f"{length}Q").pack for length in range(_MAX_RANK + 1)]
_PACK_32 = [struct.Struct(f"{length}I").pack for length in range(_MAX_RANK + 1)]
_UNIT_STEPS = _PACK_32[_MAX_RANK](*[1] * _MAX_RANK)


class TensorMapDesc(NamedTuple):
    """The arguments of cuTensorMapEncodeTiled. Dimensions go from the innermost outwards."""

    data_type: int
    address: int
    sizes: tuple[int, ...]
    #: In bytes, for all dimensions but the innermost.
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle_bytes: int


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
        for index, (data_type, address, sizes, strides, box, swizzle_bytes) in maps.items():
            rank = len(sizes)
            status = encode(
                _scratch_pointer,
                data_type,
                rank,
                ctypes.c_void_p(address),
                _PACK_64[rank](*sizes),
                _PACK_64[rank - 1](*strides),
                _PACK_32[rank](*box),
                _UNIT_STEPS,
                0,  # Not interleaved.
                SWIZZLES[swizzle_bytes],
                _FETCH_128 if strides[0] % 256 else _FETCH_256,
                0,  # Zeros outside the tensor.
            )
            if status:
                raise CudaError(f"encoding {maps[index]} failed with CUDA error {status}")
            array[index * MAP_BYTES : (index + 1) * MAP_BYTES] = _encoded
