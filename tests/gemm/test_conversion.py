"""The conversion kernels and the GPU path of gemm(), run on the emulator and compiled by NVRTC."""

import pytest
import torch

from ssblast_gemm.gemm import (
    DTYPES,
    dequantize,
    pack,
    quantize,
    unpack,
)
from ssblast_gemm.gemm.conversion import launches
from ssblast_gemm.gemm.conversion.launches import DecodeJob, Rows
from ssblast_gemm.gemm.conversion.quantization import encode_matrix
from ssblast_gemm.gemm.diagnostics.precompile import sources_to_prebuild
from ssblast_gemm.gemm.diagnostics.samples import random_sample
from ssblast_gemm.gemm.formats.table import TYPE_NAMES
from ssblast_gemm.gemm.frontend import recent
from ssblast_gemm.gemm.frontend.call import Call
from ssblast_gemm.gemm.frontend.steps import multiply
from ssblast_gemm.gemm.frontend.validation import check_product
from ssblast_gemm.gemm.selection.targets import arch_target
from ssblast_gemm.gemm.selection.widening import feed_for
from ssblast_gemm.runtime import build_cubin, forget_launches
from tests.support.emulator import emulated_gpu

GUARD = 0x5A


def guarded(rows, columns, margin):
    """A view of bytes, and a check that nothing around it has changed."""
    arena = torch.full((rows + 2, columns + 2 * margin), GUARD, dtype=torch.uint8)
    view = arena[1:-1, margin : margin + columns]

    def is_intact():
        view.fill_(GUARD)
        return bool((arena == GUARD).all())

    return view, is_intact


def same_values(found, expected):
    return torch.allclose(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("nvfp4", torch.float32),
        ("mxfp8", torch.bfloat16),
        ("mxfp4", torch.float16),
        ("mxfp4", torch.float32),
        ("e3m2", torch.float32),
    ],
)
def test_the_kernels_give_the_bits_of_their_twins(name, dtype):
    fmt, generator = DTYPES[name], torch.Generator().manual_seed(0)
    with emulated_gpu("sm_75"):
        for k, margin in [(256, 16), (77, 3)]:
            sizes = torch.randint(-16, 10, (37, 1), generator=generator).float().exp2()
            steps = torch.randint(-48, 49, (37, k), generator=generator)  # many of them ties
            values = (steps * sizes / 8).to(dtype)
            values[:4, 5] = torch.tensor([torch.nan, -torch.inf, 1e-40, 3000])
            values[4] = 0
            ends = torch.tensor([[1e-40], [1.2e-38], [5e-38], [1e-35], [3.38e38]])
            values[5:10] = ends * (steps[5:10] / 48)
            if fmt.block:
                expected, expected_scales = encode_matrix(values, name)
                restored = dequantize(expected, expected_scales, name)[:, :k]
            else:
                expected, expected_scales = pack(values, name), torch.empty(37, 0).byte()
                restored = unpack(expected, name, k)

            codes, codes_intact = guarded(*expected.shape, margin)
            scales, scales_intact = guarded(*expected_scales.shape, margin)
            targets = Rows.of(codes), Rows.of(scales)
            launches.encode(0, fmt, TYPE_NAMES[dtype], values, *targets)(0)
            assert torch.equal(codes, expected.view(torch.uint8))
            assert torch.equal(scales, expected_scales.view(torch.uint8))

            decoded, decoded_intact = guarded(37, 4 * k, 4 * margin)
            job = DecodeJob(Rows.of(codes), Rows.of(decoded), Rows.of(scales), 37)
            launches.decode(0, fmt, "f32", job, DecodeJob())(0)
            assert same_values(decoded.view(torch.float32), restored)
            assert codes_intact() and scales_intact() and decoded_intact()


@pytest.mark.parametrize(
    ("name", "block"),
    [("e4m3", (1, 128)), ("e5m2", (128, 128)), ("e4m3", (1, None)), ("e4m3", None)],
)
def test_the_fp8_kernels_give_the_bits_of_their_twin(name, block):
    values = torch.randn(140, 261, generator=torch.Generator().manual_seed(0)).bfloat16()
    if block:
        values[0, 5], values[139] = torch.inf, 0
    expected, expected_scales = quantize(values, name, block=block)
    scales = torch.atleast_2d(expected_scales * (block != (1, 128)))
    codes, is_intact = guarded(140, 261, 3)
    with emulated_gpu("sm_75"):
        launches.encode_fp8(0, name, "bf16", values, Rows.of(codes), Rows.of(scales), block)(0)
    assert torch.equal(codes, expected.view(torch.uint8)) and is_intact()
    assert same_values(scales, expected_scales)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32])
def test_align_copies_any_view_and_pads_it_with_zeros(dtype):
    big = torch.randint(1, 100, (150, 290), dtype=dtype)
    with emulated_gpu("sm_75"):
        for view in [big[1:, 1:], big.T, big[::2, ::3], big[:1].expand(5, 290)]:
            rows, columns = view.shape
            copy, is_intact = guarded(rows, 304 * dtype.itemsize, 16)
            launches.align(0, view, Rows.of(copy))[0](0)
            assert torch.equal(copy.view(dtype)[:, :columns], view)
            assert not copy.view(dtype)[:, columns:].any() and is_intact()


@pytest.mark.parametrize(
    ("name", "arch", "widened_to"),
    [
        ("e2m3", "sm_90a", "e4m3"),
        ("mxfp8", "sm_90a", "bf16"),
        ("nvfp4", "sm_75", "f16"),
        ("f16", "sm_90a", None),
    ],
)
def test_operands_are_widened_or_aligned_on_their_way_to_the_kernel(name, arch, widened_to):
    sample = random_sample(name, 131, 40, 140, "cpu", integers=True)
    transposed = sample.b.view(torch.uint8 if widened_to else torch.int16).T.contiguous().T
    options = {"scale_a": torch.arange(131.0), "scale_b": torch.tensor([0.5])}
    out = torch.full((131, 40), torch.nan)
    arguments = sample.arguments | {"b": transposed.view(sample.b.dtype), "out": out}
    with emulated_gpu(arch) as gpu:
        kernel = multiply(check_product(Call(**arguments, **options)), out, 0, tune=False).kernel
    assert sample.error_ratio(out, **options) == 0
    assert f"_{widened_to or name}_" in kernel
    assert (f"decode_{name}_to_{widened_to}" in gpu.launched) == bool(widened_to)


def test_a_remembered_call_runs_again_until_launches_are_forgotten():
    a, out = torch.ones(40, 64, dtype=torch.float16), torch.empty(40, 40)
    signature = recent.signature_of((a, a, out), ())
    with emulated_gpu("sm_90a") as gpu:
        assert recent.repeat(signature, out) is None
        queued = multiply(check_product(Call(a, a, out=out)), out, 0, tune=True)
        recent.remember(signature, queued.steps, out, queued.workspace)
        a *= 2
        assert recent.repeat(signature, out) is out and (out == 256).all()
        forget_launches()
        assert recent.repeat(signature, out) is None and len(gpu.launched) == 2


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_89", "sm_90a", "sm_100a", "sm_120"])
def test_formats_stay_on_tensor_cores_wherever_an_exact_type_has_them(arch):
    target = arch_target(arch)
    on_simt = {
        name
        for name, fmt in DTYPES.items()
        if feed_for(fmt, 96, target).dtype not in target.tensor_core_types
    }
    assert on_simt == ({"bf16", "tf32", "mxfp8", "mxfp4"} if arch == "sm_75" else set())


def test_prebuild_covers_conversions_and_what_they_feed():
    names = [source.name for source in sources_to_prebuild(arch_target("sm_90a"), ["smm"])]
    assert "decode_nvfp4_to_bf16" in names and "encode_f16_to_mxfp8" in names
    assert any(name.startswith("wgmma_bf16_bf16_") for name in names)
    assert not any(name.startswith("wgmma_s8_") for name in names)


@pytest.mark.compile
@pytest.mark.parametrize("arch", ["sm_75", "sm_100a"])
def test_every_conversion_compiles_without_local_memory(arch):
    for source in launches.all_sources(arch_target(arch)):
        _, log = build_cubin(source, arch, "--ptxas-options=-v")
        assert " 0 bytes stack frame" in log and "warning" not in log, log
