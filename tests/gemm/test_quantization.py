import ml_dtypes
import numpy as np
import pytest
import torch

from ssblast_gemm.gemm import DTYPES, dequantize, gemm, pack, quantize, to_blocked, unpack

ORACLES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
PACKED = ["e3m2", "e2m3", "e2m1"]
SCALED = ["nvfp4", "mxfp8", "mxfp4"]
INPUTS = [torch.float32, torch.bfloat16, torch.float16]


def as_bytes(tensor):
    return tensor.view(torch.uint8).cpu().numpy()


def rounded(values, element):
    largest = float(ml_dtypes.finfo(ORACLES[element]).max)
    return np.clip(values, -largest, largest).astype(ORACLES[element])


def as_bit_stream(codes, bits):
    stream = np.unpackbits(codes.view(np.uint8)[..., None], axis=2, bitorder="little")[..., :bits]
    return np.packbits(stream.reshape(len(codes), -1), axis=1, bitorder="little")


def hard_values(element):
    """Every value, every tie, and the float32 on either side of each."""
    bits = ml_dtypes.finfo(ORACLES[element]).bits
    values = np.arange(2**bits, dtype=np.uint8).view(ORACLES[element]).astype(np.float32)
    values = values[np.isfinite(values)]
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2])
    return np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])


def spread_values(rows, k, dtype=torch.float32):
    generator = torch.Generator().manual_seed(rows + k)
    sizes = torch.randint(-14, 9, (rows, 1), generator=generator).float().exp2()
    sizes[0] = 1  # nvfp4 refuses a tensor that lies mostly outside its range.
    return (torch.randn(rows, k, generator=generator) * sizes).to(dtype)


def quantize_with_ml_dtypes(values, name):
    fmt = DTYPES[name]
    rows, k = values.shape
    blocks = np.pad(values, [(0, 0), (0, -k % fmt.block)]).reshape(rows, -1, fmt.block)
    ratios = np.abs(blocks).max(axis=2) / np.float32(6 if fmt.bits == 4 else 448)
    if name == "nvfp4":
        scales = ratios.astype(ml_dtypes.float8_e4m3fn)
    else:
        powers = np.exp2(np.ceil(np.log2(np.maximum(ratios.astype(np.float64), 2.0**-127))))
        powers[np.abs(blocks).max(axis=2) < 2.0**-126] = 2.0**-99
        scales = powers.astype(ml_dtypes.float8_e8m0fnu)
    divisors = scales.astype(np.float32)[..., None]
    quotients = np.divide(blocks, divisors, out=np.zeros_like(blocks), where=divisors > 0)
    codes = rounded(quotients, fmt.a_element)
    restored = (codes.astype(np.float32) * divisors).reshape(rows, -1)[:, :k]
    return as_bit_stream(codes.reshape(rows, -1)[:, :k], fmt.bits), scales, restored


def assert_quantizes_as_ml_dtypes(values, name):
    packed, scales = quantize(values, name)
    assert (packed.dtype, scales.dtype) == (DTYPES[name].a, DTYPES[name].sf)
    expected = quantize_with_ml_dtypes(values.float().cpu().numpy(), name)
    np.testing.assert_array_equal(as_bytes(scales), expected[1].view(np.uint8))
    np.testing.assert_array_equal(as_bytes(packed), expected[0])
    restored = dequantize(packed, scales, name)[:, : values.shape[1]]
    assert restored.dtype == torch.float32 and restored.device == values.device
    np.testing.assert_array_equal(restored.cpu().numpy(), expected[2])


@pytest.mark.parametrize("element", PACKED)
def test_pack_rounds_as_ml_dtypes_at_every_tie(device, element):
    extremes = np.float32([1e-45, -1e-40, 3e38, -1e3, np.inf, -np.inf])
    values = np.concatenate([hard_values(element), extremes])[None]
    packed = pack(torch.from_numpy(values).to(device), element)
    expected = rounded(values, element)
    np.testing.assert_array_equal(as_bytes(packed), as_bit_stream(expected, DTYPES[element].bits))
    restored = unpack(packed, element, values.shape[1]).cpu().numpy()
    np.testing.assert_array_equal(restored.view(np.int32), expected.astype("f").view(np.int32))


@pytest.mark.parametrize("element", PACKED)
@pytest.mark.parametrize("dtype", INPUTS[1:])
def test_pack_reads_every_16_bit_float(device, element, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype).reshape(256, 256)
    expected = rounded(values.float().nan_to_num(0.0).numpy(), element)
    found = as_bytes(pack(values.to(device), element))
    np.testing.assert_array_equal(found, as_bit_stream(expected, DTYPES[element].bits))


@pytest.mark.parametrize("element", PACKED)
def test_pack_and_unpack_take_any_k(device, element):
    for k in [1, 2, 3, 5, 16, 31, 130]:
        values = torch.randn(7, k, generator=torch.Generator().manual_seed(k)) * 3
        packed, expected = pack(values.to(device), element), rounded(values.numpy(), element)
        bit_stream = as_bit_stream(expected, DTYPES[element].bits)
        np.testing.assert_array_equal(as_bytes(packed), bit_stream)
        for count in (k, k // 2):
            found = unpack(packed, element, count).cpu()
            np.testing.assert_array_equal(found, expected[:, :count].astype("f"))


@pytest.mark.parametrize("name", SCALED)
@pytest.mark.parametrize("dtype", INPUTS)
def test_quantize_matches_ml_dtypes(device, name, dtype):
    for rows, k in [(1, 1), (3, 33), (130, 48), (257, 512)]:
        assert_quantizes_as_ml_dtypes(spread_values(rows, k, dtype).to(device), name)


@pytest.mark.parametrize("name", SCALED)
def test_quantize_rounds_ties_under_every_scale(device, name):
    fmt = DTYPES[name]
    points = hard_values(fmt.a_element)
    largest = np.float32(6 if fmt.bits == 4 else 448)
    pairs = np.stack([np.full_like(points, largest), points.clip(-largest, largest)], axis=1)
    if name == "nvfp4":
        scales = np.arange(1, 127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype("f")
    else:
        scales = np.exp2(np.arange(-137, 119, 3, dtype=np.float32))
    values = torch.from_numpy(scales[:, None] * pairs.reshape(1, -1))
    assert_quantizes_as_ml_dtypes(values.to(device), name)


@pytest.mark.parametrize("name", SCALED)
def test_quantize_takes_any_view(device, name):
    big = spread_values(80, 200).to(device)
    for view in [big.T, big[::2, ::3], big[1:, 1:], big[:1].expand(5, 200), big.double()]:
        assert_quantizes_as_ml_dtypes(view, name)


@pytest.mark.parametrize("name", SCALED)
@pytest.mark.parametrize("value", [0.0, 1e-40])
def test_a_vanishing_block_gets_a_finite_scale_and_exact_zeros(device, name, value):
    packed, scales = quantize(torch.full((2, 64), value, device=device), name)
    assert scales.float().isfinite().all()
    assert not as_bytes(packed).any()
    assert (dequantize(packed, scales, name) == 0).all()


def round_trip(x, name):
    if name == "nvfp4":
        packed, scales, outer = quantize(x, name, outer=True)
        return dequantize(packed, scales, name) * outer
    if name in SCALED:
        return dequantize(*quantize(x, name), name)
    codes, scales = quantize(x, name)
    return codes.float() * scales


@pytest.mark.parametrize("dtype", INPUTS[:2])
@pytest.mark.parametrize(
    ("name", "error"),
    [("nvfp4", 0.11), ("mxfp4", 0.18), ("mxfp8", 0.04), ("e4m3", 0.04), ("e5m2", 0.07)],
)
def test_every_format_holds_both_ends_of_the_normal_range(device, name, error, dtype):
    unit = 2 * torch.rand(4, 128, generator=torch.Generator().manual_seed(0)).double() - 1
    unit[:, ::32], unit[:, 48] = 1, -1
    limits = torch.finfo(dtype)
    for size in (limits.smallest_normal, 1e-37, 1e-35, 1e-31, 1e30, 3e38, limits.max):
        x = (size * unit).to(device, dtype)
        assert (round_trip(x, name).double() - x).norm() < error * x.double().norm(), size


@pytest.mark.parametrize("name", ["mxfp4", "mxfp8"])
@pytest.mark.parametrize("size", [2e-38, 1e-33])
def test_gemm_multiplies_the_least_scales(device, name, size):
    x, w = torch.randn(2, 40, 128, generator=torch.Generator().manual_seed(0)).to(device)
    (a, sfa), (b, sfb) = quantize(size * x, name), quantize(w / (4 * size), name)
    found = gemm(a, b, to_blocked(sfa), to_blocked(sfb), out_dtype=torch.float32)
    assert (4 * found - x @ w.T).norm() < (0.2 if name == "mxfp4" else 0.05) * (x @ w.T).norm()


@pytest.mark.parametrize(
    ("name", "value"),
    [(name, value) for name in SCALED for value in (np.nan, -np.inf)] + [("nvfp4", 3000.0)],
)
def test_a_value_that_cannot_be_held_turns_its_block_to_nan(device, name, value):
    values = torch.ones(2, 96, device=device)
    values[0], values[1, 63] = 2000, value
    expected = torch.zeros(2, 96, dtype=torch.bool)
    expected[1, 64 - DTYPES[name].block : 64] = True
    assert torch.equal(dequantize(*quantize(values, name), name).isnan().cpu(), expected)


@pytest.mark.parametrize("name", SCALED)
def test_dequantize_reads_every_code_under_every_scale(device, name):
    fmt = DTYPES[name]
    count = 128 if name == "nvfp4" else 256
    codes = np.tile(np.arange(256, dtype=np.uint8) % np.uint16(2**fmt.bits), (count, 1))
    codes = codes.astype(np.uint8)
    scales = np.tile(np.arange(count, dtype=np.uint8)[:, None], (1, 256 // fmt.block))
    scale_type = ml_dtypes.float8_e4m3fn if name == "nvfp4" else ml_dtypes.float8_e8m0fnu
    with np.errstate(over="ignore"):
        factors = scales[:, :1].view(scale_type).astype("f")
        expected = codes.view(ORACLES[fmt.a_element]).astype("f") * factors
    packed = torch.from_numpy(as_bit_stream(codes, fmt.bits)).to(device).view(fmt.a)
    found = dequantize(packed, torch.from_numpy(scales).to(device).view(fmt.sf), name)
    np.testing.assert_array_equal(found.cpu(), expected)


@pytest.mark.parametrize("shape", [(1, 1), (128, 4), (130, 9), (300, 5)])
def test_to_blocked_follows_the_cublas_layout(device, shape):
    scales = np.random.default_rng(0).integers(1, 255, shape, dtype=np.uint8)
    across = -(-shape[1] // 4)
    expected = np.zeros(512 * -(-shape[0] // 128) * across, np.uint8)
    r, j = np.indices(shape)
    tile = across * (r // 128) + j // 4
    expected[512 * tile + 16 * (r % 32) + 4 * (r % 128 // 32) + j % 4] = scales
    blocked = to_blocked(torch.from_numpy(scales).to(device).view(torch.float8_e8m0fnu))
    assert blocked.dtype == torch.float8_e8m0fnu
    np.testing.assert_array_equal(as_bytes(blocked), expected)


@pytest.mark.parametrize("shape", [(0, 64), (3, 0)])
def test_empty_input_gives_empty_output(device, shape):
    values = torch.empty(shape, device=device)
    packed, scales = quantize(values, "nvfp4")
    assert dequantize(packed, scales, "nvfp4").shape == shape
    assert to_blocked(scales).shape == (0,)
    assert unpack(pack(values, "e3m2"), "e3m2", shape[1]).shape == shape


def test_numpy_arrays_come_back_as_numpy_where_it_has_the_type():
    values = np.float32([[0.5, -6, 1.5, 3]])
    packed = pack(values, "e2m1")
    assert isinstance(packed, np.ndarray) and packed.tolist() == [[0xF1, 0x53]]
    np.testing.assert_array_equal(unpack(packed, "e2m1", 4), values)
    np.testing.assert_array_equal(dequantize(*quantize(values, "mxfp4"), "mxfp4"), values)


@pytest.mark.parametrize("name", ["nvfp4", "mxfp8"])
def test_conversions_stay_in_one_compiled_graph(device, name):
    def convert(x):
        packed, scales = quantize(x, name)
        blocked = to_blocked(scales)
        small = unpack(pack(x, "e2m3"), "e2m3", 64)
        return dequantize(packed, scales, name), small, gemm(packed, packed, blocked, blocked)

    torch.compiler.reset()
    values = spread_values(4, 64).to(device)
    compiled = torch.compile(convert, fullgraph=True)
    assert all(map(torch.equal, compiled(values), convert(values)))


ONES = torch.ones(4, 64)
BYTES = torch.ones(4, 32, dtype=torch.uint8)
FP4, FP4_SCALES = quantize(ONES, "nvfp4")


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (quantize, (ONES, "e3m2"), ValueError, "nvfp4, mxfp8, mxfp4"),
        (quantize, (ONES[0], "nvfp4"), ValueError, "x must be 2-D"),
        (quantize, (ONES.cfloat(), "nvfp4"), TypeError, "real"),
        (quantize, ([[1.0]], "nvfp4"), TypeError, "not list"),
        (pack, (ONES, "e4m3"), ValueError, "e3m2, e2m3, e2m1"),
        (unpack, (BYTES, "e2m1", 65), ValueError, "0 to 64"),
        (unpack, (ONES, "e2m1", 4), TypeError, "uint8"),
        (dequantize, (FP4, FP4_SCALES, "mxfp4"), TypeError, "float8_e8m0fnu"),
        (dequantize, (FP4, to_blocked(FP4_SCALES), "nvfp4"), ValueError, r"\(4, 4\)"),
        (to_blocked, (BYTES[0],), ValueError, "scales must be 2-D"),
    ],
)
def test_bad_input_is_explained(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(*arguments)


FP8_BLOCKS = [(1, 128), (128, 128), (1, None), None]


@pytest.mark.parametrize("block", FP8_BLOCKS)
@pytest.mark.parametrize(("name", "largest"), [("e4m3", 448), ("e5m2", 57344)])
def test_fp8_blocks_fill_the_range_and_round_to_nearest(device, name, largest, block):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(200, 300, generator=generator) * torch.rand(200, 1, generator=generator)
    codes, scales = (each.cpu() for each in quantize(x.to(device), name, block=block))
    height, width = (size or 300 for size in block or (None, None))
    assert scales.shape == ((-(-200 // height), -(-300 // width)) if block else ())
    for i, rows in enumerate(torch.arange(200).split(height)):
        for j, columns in enumerate(torch.arange(300).split(width)):
            values, scale = x[rows][:, columns], scales[i, j] if block else scales
            assert scale == values.abs().max() / largest
            expected = (values / scale).clamp(-largest, largest).to(codes.dtype)
            assert torch.equal(codes.float()[rows][:, columns], expected.float())


@pytest.mark.parametrize("block", FP8_BLOCKS)
def test_fp8_scales_of_zero_tiny_bad_and_empty_blocks(device, block):
    def quantized(value, shape=(3, 130)):
        codes, scales = quantize(torch.full(shape, value, device=device), "e4m3", block=block)
        return codes.float(), scales

    for value in (0.0, 1e-40):
        codes, scales = quantized(value)
        assert (scales == 2.0**-126).all() and codes.any() == bool(value)
    for value in (torch.inf, torch.nan):
        codes, scales = quantized(value)
        assert scales.isnan().all() and not codes.any()
    for shape in ((0, 130), (3, 0)):
        codes, scales = quantized(1.0, shape)
        assert codes.shape == shape and scales.isfinite().all()


@pytest.mark.parametrize(
    ("name", "block", "message"), [("e4m3", (1, 64), "must be one of"), ("nvfp4", None, "its own")]
)
def test_an_unknown_block_is_refused(name, block, message):
    with pytest.raises(ValueError, match=message):
        quantize(torch.ones(2, 2), name, block=block)
