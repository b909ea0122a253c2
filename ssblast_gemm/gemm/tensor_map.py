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
_UNIT_STEPS = struct.pack(f"{_MAX_RANK}I", *[1] * _MAX_RANK)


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
_scratch_address = -(-ctypes.addressof(_scratch) // MAP_BYTES) * MAP_BYTES
_scratch_lock = threading.Lock()


def encode_tensor_map(desc: TensorMapDesc) -> bytes:
    """The map's 128 bytes. A CUDA context must be current."""
    rank = len(desc.sizes)
    with _scratch_lock:
        status = _encoder()(
            _scratch_address,
            desc.data_type,
            rank,
            desc.address,
            struct.pack(f"{rank}Q", *desc.sizes),
            struct.pack(f"{rank - 1}Q", *desc.strides),
            struct.pack(f"{rank}I", *desc.box),
            _UNIT_STEPS,
            0,  # Not interleaved.
            SWIZZLES[desc.swizzle_bytes],
            L2_PROMOTION,
            0,  # Zeros outside the tensor.
        )
        if status:
            raise CudaError(f"cuTensorMapEncodeTiled failed with CUDA error {status} on {desc}")
        return ctypes.string_at(_scratch_address, MAP_BYTES)
