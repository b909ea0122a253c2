"""Every tiling, type and epilogue of every family that this GPU can run."""

import pytest
import torch

from ssblast_gemm.gemm.descriptors.operands import OPERAND_BYTES, Arguments, Operand, Output
from ssblast_gemm.gemm.descriptors.records import GemmDesc, LaunchSpec, Types
from ssblast_gemm.gemm.frontend.launch import launch_gemm
from ssblast_gemm.gemm.selection.catalog import family_for, kernels_for, sources_for
from ssblast_gemm.gemm.selection.targets import device_target
from tests.support.operands import WINDOWED_SHAPE, WINDOWS, Product, product_of

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(120, method="thread")]


@pytest.fixture(params=["hopper", "ada", "ampere", "turing", "simt"])
def family(request, force_family):
    force_family(request.param)
    return request.param


@pytest.mark.parametrize(
    ("dtype", "scales"),
    [
        ("f16", (None, None)),
        ("f16x2", (None, None)),
        ("e4m3", ("row", "one")),
        ("e4m3", ("block", "block by row")),
    ],
)
def test_every_tiling(family, dtype, scales):
    product = Product("cuda", dtype, 777, 648, 1100, alpha=-2, beta=1, scales=scales)
    target = device_target(0)
    for kernel in kernels_for(target, family_for(target, dtype), product.desc.types):
        # Few SMs make each CTA take many tiles.
        product.check(LaunchSpec(kernel, swizzle=2), sm_limit=6)
        for splits in (3, 8):
            if splits <= kernel.max_splits:
                product.check(LaunchSpec(kernel, splits=splits))


@pytest.mark.parametrize("dtype", OPERAND_BYTES)
def test_every_type(family, dtype):
    Product("cuda", dtype, 257, 129, 130).check()


@pytest.mark.parametrize("dtype", ["bf16", "tf32", "s8", "e4m3xe5m2"])
def test_large_and_skinny(dtype):
    Product("cuda", dtype, 2100, 2200, 520).check()
    Product("cuda", dtype, 3, 1000, 4100).check()


@pytest.mark.parametrize("family", ["hopper", "turing"], indirect=True)
@pytest.mark.parametrize(
    ("dtype", "out"),
    [("f16", "f32"), ("f16", "bf16"), ("e4m3", "f16"), ("s8", "f32"), ("s8", "s32")],
)
def test_epilogues(family, dtype, out):
    scales = (None, None) if out == "s32" else ("row", "one")
    for layout, beta in [("aligned", 0), ("aligned", 1), ("unaligned", 3), ("transposed", 0)]:
        options = {"out": out, "alpha": 2, "beta": beta, "layout": layout}
        Product("cuda", dtype, 300, 264, 96, scales=scales, **options).check()
        Product("cuda", dtype, 5, 200, 2048, scales=scales[::-1], **options).check()


@pytest.mark.parametrize("shape", [(1, 1, 1), (17, 33, 8), (64, 64, 0)])
def test_tiny_shapes(family, shape):
    Product("cuda", "f16", *shape, beta=2).check()


@pytest.mark.parametrize("scales", [("block", None), ("row", "block"), ("block by row", "one")])
def test_block_scales_on_one_side(family, scales):
    Product("cuda", "e4m3", 200, 136, 700, scales=scales).check()


@pytest.mark.parametrize("shape", [(2048, 2048, 256), (4096, 128, 512), (64, 256, 2048)])
@pytest.mark.parametrize("options", [{}, {"sm_limit": 5}, {"overlap": True}])
def test_the_solver_gets_core_kernels(shape, options):
    product = Product("cuda", "f16x2", *shape, alpha=-1, beta=1)
    name = product.check(window=product.whole, **options)
    assert name in {
        source.name for source in sources_for(device_target(0), Types("f16x2"), core=True)
    }


@pytest.mark.parametrize(("dtype", "scale"), [("f16", None), ("f16x2", None), ("e4m3", "block")])
def test_only_the_window_is_read_and_written(family, dtype, scale):
    product = Product("cuda", dtype, *WINDOWED_SHAPE, alpha=-1, beta=1, scales=(scale, scale))
    for window in WINDOWS:
        for sm_limit in (0, 2):
            product.check(window=window, sm_limit=sm_limit)


def test_each_product_sees_the_one_before():
    """Consecutive launches overlap their start-up, which must not let one read too early."""
    n = 1024
    shift = torch.eye(n, device="cuda").roll(1, 0).half()
    x = torch.randint(-99, 100, (n, n), device="cuda").half()
    buffers = [x.clone(), torch.empty_like(x)]
    for turn in range(50):
        source, target = buffers[turn % 2].data_ptr(), buffers[1 - turn % 2].data_ptr()
        a, b = Operand(source, 2 * n), Operand(shift.data_ptr(), 2 * n)
        launch_gemm(
            0, GemmDesc("f16", n, n, n, "f16"), Arguments(a, b, Output(target, n, 1, "f16"))
        )
    assert torch.equal(buffers[0], x.roll(50, 1))


def test_f16x2_has_float32_accuracy(family):
    """On positive values, where a truncating accumulator's errors would all add up."""
    torch.manual_seed(0)
    x, y = torch.rand(2, 1536, 4096) + 1
    a, b = (torch.stack([v, v - v.half().float()]) for v in (x, y))
    error = product_of("f16x2", a, b) / (x.double() @ y.double().T) - 1
    assert error.mean().abs() < 2**-21
    assert error.abs().max() < 2**-17


@pytest.mark.parametrize(
    ("dtype", "element"), [("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)]
)
def test_every_fp8_code(family, dtype, element):
    codes = torch.arange(256, dtype=torch.uint8).view(element).float()
    a = codes[:, None]
    torch.testing.assert_close(
        product_of(dtype, a, a), a.double() @ a.double().T, rtol=0, atol=0, equal_nan=True
    )


def test_tf32_is_rounded_to_nearest(family):
    a = torch.tensor([[1 + 2**-10 - 2**-13], [1 + 2**-13]])
    one = torch.ones(1, 1)
    assert product_of("tf32", a, one).flatten().tolist() == [1 + 2**-10, 1]


def test_split_k_gives_the_same_bits_every_time(family):
    a, b = (torch.randn(rows, 16384) for rows in (48, 192))
    first = product_of("f16", a, b)
    assert all(torch.equal(first, product_of("f16", a, b)) for _ in range(10))
