"""The descriptors that TMA reads and writes tensors through."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable
from typing import NamedTuple

from ssblast_gemm.gemm.params import MAP_BYTES
from ssblast_gemm.runtime.launch import CudaError, checked, driver

#: Values of CUtensorMapDataType. A tf32 map rounds float32 to nearest as it loads.
DATA_TYPES = {"u8": 0, "s32": 3, "f16": 6, "f16x2": 6, "f32": 7, "bf16": 9, "tf32": 11}
#: Values of CUtensorMapSwizzle, by width in bytes.
SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
#: CU_TENSOR_MAP_L2_PROMOTION_L2_256B
L2_PROMOTION = 3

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


@functools.cache
def _encoder() -> Callable[..., int]:
    # Called through ctypes, because cuda-bindings takes several times as long to wrap the arrays.
    name = "cuTensorMapEncodeTiled"
    address = checked(f"finding {name}", *driver().cuGetProcAddress(name.encode(), 12000, 0))
    pointer, array, word = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint
    arguments = (pointer, word, word, pointer, array, array, array, array, word, word, word, word)
    return ctypes.CFUNCTYPE(ctypes.c_int, *arguments)(int(address))


_scratch = ctypes.create_string_buffer(2 * MAP_BYTES)
_padding = -ctypes.addressof(_scratch) % MAP_BYTES
_scratch_address = ctypes.addressof(_scratch) + _padding
_encoded = memoryview(_scratch)[_padding : _padding + MAP_BYTES]
_scratch_lock = threading.Lock()


def encode_tensor_map(desc: TensorMapDesc) -> bytes:
    """The map's 128 bytes. A CUDA context must be current."""
    data_type, address, sizes, strides, box, swizzle_bytes = desc
    rank = len(sizes)
    with _scratch_lock:
        status = _encoder()(
            _scratch_address,
            data_type,
            rank,
            address,
            _PACK_64[rank](*sizes),
            _PACK_64[rank - 1](*strides),
            _PACK_32[rank](*box),
            _UNIT_STEPS,
            0,  # Not interleaved.
            SWIZZLES[swizzle_bytes],
            L2_PROMOTION,
            0,  # Zeros outside the tensor.
        )
        if status:
            raise CudaError(f"cuTensorMapEncodeTiled failed with CUDA error {status} on {desc}")
        return _encoded.tobytes()
