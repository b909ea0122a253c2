"""The emulated cuTensorMapEncodeTiled, which holds its caller to the driver's documented limits."""

import ctypes
import struct

from tests.support.emulator.kernel import KernelError

# By CUtensorMapDataType.
_ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4)


def encode_tiled(target, data_type, rank, address, sizes, strides, box, _steps, _mix, swizzle, *_):
    address = address.value
    sizes, box = struct.unpack_from(f"{rank}Q", sizes), struct.unpack_from(f"{rank}I", box)
    if rank not in (2, 3) or box[2:] not in ((), (1,)):
        raise KernelError("only boxes of one matrix are emulated")
    pitch, layer_stride = (*struct.unpack_from(f"{rank - 1}Q", strides), 0)[:2]
    element_bytes = _ELEMENT_BYTES[data_type]
    width = 16 << swizzle if swizzle else 0
    box_bytes = box[0] * element_bytes
    rules = {
        "a 16-byte-aligned address": address and address % 16 == 0,
        "strides that are multiples of 16 and under 2^40": all(
            stride % 16 == 0 and stride < 2**40 for stride in (pitch, layer_stride)
        ),
        "sizes from 1 to 2^32": min(sizes) >= 1 and max(sizes) <= 2**32,
        "box sides from 1 to 256": min(box) >= 1 and max(box) <= 256,
        "box rows that are a multiple of 16 bytes": box_bytes % 16 == 0,
        "box rows as wide as the swizzle": width in (0, box_bytes),
    }
    for rule, holds in rules.items():
        if not holds:
            raise KernelError(f"a tensor map needs {rule}")
    # Like the drivers that have the fault, it marks every tensor as large.
    shape = *(*sizes, 1)[:3], pitch, layer_stride, *box[:2], element_bytes, width, data_type, rank
    fields = struct.pack("2Q5q6i48x", address, 1 << 21, *shape)
    ctypes.memmove(target, fields, len(fields))
    return 0
