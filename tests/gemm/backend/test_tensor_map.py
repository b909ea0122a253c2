"""A small tensor's map has bit 85 cleared. The emulator also traps on any launch that forgets."""

import pytest

from ssblast_gemm.gemm.descriptors.tensor_map import (
    BYTES,
    DATA_TYPES,
    PADDED_DATA_TYPES,
    WORDS,
    TensorMapDesc,
    encode_tensor_maps,
)
from tests.support.emulator import emulated_gpu


@pytest.mark.parametrize(
    ("data_type", "sizes", "pitch", "is_small"),
    [
        (BYTES, (1023, 128), 1024, True),
        (BYTES, (1024, 128), 1024, False),
        (BYTES, (16, 129), 1024, False),
        (DATA_TYPES["f16"], (512, 128), 1024, False),
        (DATA_TYPES["f32"], (32767, 1), 2**20, True),
        (WORDS, (576, 6), 5120, True),
    ],
)
def test_bit_85_is_cleared_under_128_kib(data_type, sizes, pitch, is_small):
    encoded = memoryview(bytearray(128))
    with emulated_gpu():
        encode_tensor_maps({0: TensorMapDesc(data_type, 256, sizes, pitch, (16, 1), 0)}, encoded)
    assert encoded.cast("Q")[1] == (0 if is_small else 1 << 21)


def test_packed_values_count_by_their_bits():
    fp4, fp6 = (
        TensorMapDesc(data_type, 256, (2**18 - 128, 1), 2**20, (128, 1), 128)
        for data_type in PADDED_DATA_TYPES.values()
    )
    assert fp4.is_small and not fp6.is_small
