"""The emulated cuTensorMapEncodeTiled, which holds its caller to the driver's documented limits."""

import ctypes
import struct

from tests.support.emulator.kernel import KernelError

# By CUtensorMapDataType.
_ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4)


def encode_tiled(target, data_type, rank, address, sizes, strides, box, _steps, _mix, swizzle, *_):
    if rank != 2:
        raise KernelError("only two-dimensional tensor maps are emulated")
    address = address.value
    sizes, box = struct.unpack("2Q", sizes), struct.unpack("2I", box)
    (pitch,) = struct.unpack("Q", strides)
    element_bytes = _ELEMENT_BYTES[data_type]
    width = 16 << swizzle if swizzle else 0
    box_bytes = box[0] * element_bytes
    rules = {
        "a 16-byte-aligned address": address and address % 16 == 0,
        "a pitch that is a multiple of 16 and under 2^40": pitch % 16 == 0 and pitch < 2**40,
        "sizes from 1 to 2^32": min(sizes) >= 1 and max(sizes) <= 2**32,
        "box sides from 1 to 256": min(box) >= 1 and max(box) <= 256,
        "box rows that are a multiple of 16 bytes": box_bytes % 16 == 0,
        "box rows as wide as the swizzle": width in (0, box_bytes),
    }
    for rule, holds in rules.items():
        if not holds:
            raise KernelError(f"a tensor map needs {rule}")
    # Like the drivers that have the fault, it marks every tensor as large.
    shape = *sizes, pitch, *box, element_bytes, width, data_type
    fields = struct.pack("2Q3q5i68x", address, 1 << 21, *shape)
    ctypes.memmove(target, fields, len(fields))
    return 0
