"""Updates in int8 digits give the bits of an exact integer product, in every family."""

from fractions import Fraction

import pytest
import torch

from ssblast_gemm.gemm.backend.exact_product import Draws, ExactOperand
from ssblast_gemm.gemm.descriptors.operands import DIGIT_TYPES, Arguments, Window
from ssblast_gemm.gemm.descriptors.records import GemmDesc, LaunchSpec, Types
from ssblast_gemm.gemm.selection.catalog import family_for, kernels_for, sources_for
from ssblast_gemm.gemm.selection.cost_model import Limits, select_for_class
from ssblast_gemm.gemm.selection.targets import arch_target, device_target
from ssblast_gemm.gemm.updates import (
    Operand,
    Output,
    Scale,
    UpdateKernels,
    multiply_digits,
    runs_on_tensor_cores,
)
from tests.support.blackwell import HOSTS, modelled_blackwell
from tests.support.emulator import emulated_gpu
from tests.support.operands import Product

pytestmark = pytest.mark.timeout(120, method="thread")


def update(device, dtype, *shape):
    return Product(device, dtype, *shape, alpha=-1, beta=1)


def add_blocks(a, b):
    """Adds the scaled diagonals of each block of K to a float32 total, the two least together."""
    total = torch.zeros(a.shape[1], b.shape[1])
    for x, y in zip(a.split(128, dim=2), b.split(128, dim=2), strict=True):
        first = x[0] @ y[0].T
        total = ((total + (multiply_digits(x, y) - first)).float() + first).float()
    return total.double()


def narrow_update(device, m, n, k):
    """Has a float32 C and scales along K. Multiples of 16 lose no bits of the least diagonal."""
    draws, operands = Draws(device), []
    for rows in (m, n):
        scales = draws.scales_along_k(rows, k, 128).T.contiguous().T
        operands.append(ExactOperand("s8x3", "s8", 16 * draws.integers(-8, 7, 3, rows, k), scales))
    product = Product(device, "s8x3", m, n, k, out="f32", alpha=-1, beta=1, operands=operands)
    product.multiply = add_blocks
    return product


def launches(product):
    target = device_target(0)
    kernels = kernels_for(target, family_for(target, product.desc.dtype), product.desc.types)
    return [LaunchSpec(kernel, swizzle=2) for kernel in kernels]


def extreme_update(device, dtype, m, n):
    """Has the longest window, the largest digits, zeros, and scales over all of float32's range."""
    draws, operands = Draws("cpu"), []
    for rows in (m, n):
        digits = draws.integers(-128, 127, DIGIT_TYPES[dtype], rows, 2048)
        digits[:, 0], digits[:, 1], digits[:, 2], digits[:-1, 3] = -128, 127, 0, 0
        exponents = draws.integers(-126, 127, rows, 1).double()
        exponents[0], exponents[1] = -126, 127
        scales = exponents.exp2().float()
        operands.append(ExactOperand(dtype, "s8", digits.to(device), scales.to(device)))
    product = Product(device, dtype, m, n, 2048, alpha=-1, beta=1, operands=operands)
    product.before.zero_()  # Any other C would swallow the small products.
    return product


@pytest.mark.parametrize("count", DIGIT_TYPES.values())
def test_the_twin_rounds_an_integer_sum_once(count):
    a, b = Draws("cpu").integers(-128, 127, 2, count, 6, 2048).long()
    a[:, 0], b[:, 0], b[:, 1] = -128, -128, 127
    sums = [sum(a[i] @ b[d - i].T for i in range(d + 1)) for d in range(count)]
    if count == 6:
        sums[5] = (sums[5] + 128) // 256 * 256
    exact = [
        float(sum(Fraction(value, 256**d) for d, value in enumerate(diagonals)))
        for diagonals in torch.stack(sums).flatten(1).T.tolist()
    ]
    assert multiply_digits(a.double(), b.double()).flatten().tolist() == exact


@pytest.mark.parametrize(
    ("arch", "family", "dtype", "index", "shape"),
    [
        ("sm_90a", "", "s8x3", 1, (200, 420, 256)),
        ("sm_90a", "", "s8x6", 0, (70, 210, 384)),
        ("sm_90a", "", "s8x4", 5, (140, 210, 128)),
        ("sm_90a", "", "s8x5", 6, (100, 140, 256)),
        ("sm_89", "", "s8x4", 0, (140, 100, 256)),
        ("sm_80", "", "s8x6", 1, (100, 40, 128)),
        ("sm_75", "", "s8x3", 0, (140, 100, 128)),
        ("sm_75", "", "s8x5", 1, (70, 40, 256)),
        ("sm_80", "simt", "s8x6", 0, (70, 40, 128)),
    ],
)
def test_each_tiling_on_the_emulator(monkeypatch, arch, family, dtype, index, shape):
    """Each CTA takes several tiles, so that deferred pieces leave during the next."""
    monkeypatch.setenv("SSBLAST_GEMM_FAMILY", family)
    with emulated_gpu(arch, reverse_threads=bool(index % 2)):
        product = update("cpu", dtype, *shape)
        spec = launches(product)[index]
        sms = spec.kernel.cluster_m * spec.kernel.cluster_n
        product.check(spec, window=product.whole, sm_limit=sms)


@pytest.mark.parametrize(("family", "index"), [("ada", 0), ("turing", 1), ("simt", 0)])
def test_three_digits_update_float32_on_the_emulator(monkeypatch, family, index):
    monkeypatch.setenv("SSBLAST_GEMM_FAMILY", family)
    with emulated_gpu("sm_89"):
        product = narrow_update("cpu", 170, 140, 384)
        window = Window(range(32, 170), range(32, 140), range(128, 384))
        product.check(launches(product)[index], window=window, sm_limit=1)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_89"])
def test_windows_and_extreme_values_on_the_emulator(arch):
    with emulated_gpu(arch):
        product = update("cpu", "s8x4", 100, 110, 512)
        product.check(window=Window(range(32, 64), range(32, 96), range(128, 384)))
        product.check(window=Window(range(64, 100), range(96, 110), range(384, 512)))
        longest = extreme_update("cpu", "s8x6", 8, 8)
        longest.check(launches(longest)[-3 if arch == "sm_90a" else -1], window=longest.whole)


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize(("dtype", "index"), [("s8x3", 0), ("s8x6", 1)])
def test_blackwell_on_its_model(host, dtype, index):
    with modelled_blackwell(host) as device:
        product = update(device, dtype, 170, 170, 384)
        window = Window(range(32, 170), range(32, 170), range(128, 384 - 128 * index))
        name = product.check(launches(product)[index], window=window, sm_limit=2 - index)
    assert name.startswith("tcgen05_digits")


def test_the_solver_gets_them_through_its_interface():
    with emulated_gpu("sm_103a") as gpu:
        product = update("cpu", "s8x5", 32, 32, 256)
        a, b, c, alpha = product.arguments[:4]
        kernels = UpdateKernels(0, "s8x5", "f64", False)
        product.launch(kernels.on_windows((32, 32, 256), a, b, c, alpha).prepare(*product.whole))
        assert runs_on_tensor_cores(0, "s8x5") and product.wrong_elements() == 0
    assert gpu.launched[0].startswith("mma_sm89_digits")
    assert gpu.launched[0] in [source.name for source in kernels.sources()]


@pytest.mark.parametrize("arch", ["sm_75", "sm_86", "sm_90a", "sm_100a", "sm_103a", "sm_120"])
def test_all_counts_share_two_or_three_binaries(arch):
    sources = {
        tuple(sources_for(arch_target(arch), Types(dtype, "f64"), core=True))
        for dtype in DIGIT_TYPES
    }
    assert len(sources) == 1 and len(sources.pop()) in (2, 3)


@pytest.mark.parametrize(
    ("shape", "tile", "cluster"),
    [
        ((16384, 16384, 1024), (128, 128), 2),
        ((16384, 128, 896), (128, 128), None),
        ((128, 4096, 256), (64, 64), None),
    ],
)
def test_hopper_takes_the_tile_that_fills_it(shape, tile, cluster):
    desc = GemmDesc("s8x4", *shape, "f64", tma_output=False, accumulates=True)
    spec = select_for_class(desc, arch_target("sm_90a"), Limits(core=True))
    assert (spec.kernel.tile_m, spec.kernel.tile_n, spec.splits) == (*tile, 1)
    assert cluster in (None, spec.kernel.cluster_m * spec.kernel.cluster_n)


ROWS = Operand(4096, 768, Scale(64, 1), low=4096 + 256)


@pytest.mark.parametrize(
    ("shape", "change", "message"),
    [
        ((8, 8, 256), {"c": Output(256, 8, 1, "f16")}, "no kernel multiplies s8x3 into f16"),
        ((8, 8, 256), {"c": Output(256, 8, 1, "f32")}, "no kernel multiplies s8x3 into f32"),
        ((8, 8, 256), {"a": ROWS._replace(scale=Scale(64, 1, 8))}, "scales along K"),
        ((8, 8, 192), {}, "multiple of 128"),
        ((8, 8, 2**15), {}, "at most 16384"),
        ((8, 8, 128), {}, "planes that follow each other"),
        ((8, 8, 256), {"b": ROWS._replace(pitch=512)}, "planes that follow each other"),
        ((8, 8, 256), {"a": ROWS._replace(scale=Scale())}, "one for each row"),
        ((8, 8, 256), {"c": Output(256, 9, 1, "f64")}, "whole units of 16 bytes"),
        ((8, 7, 256), {}, "whole units of 16 bytes"),
        ((8, 8, 256), {"alpha": 3}, "power of two"),
        ((8, 8, 256), {"alpha": 2.0**-130}, "power of two"),
        ((8, 8, 256), {"beta": 0}, "beta of 1"),
    ],
)
def test_what_the_kernels_would_misread_is_refused(shape, change, message):
    arguments = Arguments(ROWS, ROWS, Output(256, 8, 1, "f64"), -1, 1)._replace(**change)
    with pytest.raises(ValueError, match=message):
        GemmDesc.of("s8x3", shape, arguments).check(arguments)


@pytest.fixture(params=["hopper", "ada", "turing", "simt"])
def family(request, force_family):
    force_family(request.param)


@pytest.mark.gpu
@pytest.mark.usefixtures("family")
@pytest.mark.parametrize("dtype", DIGIT_TYPES)
def test_every_kernel_on_the_gpu(dtype):
    product = update("cuda", dtype, 430, 660, 1024)
    windows = (
        product.whole,
        Window(range(32, 288), range(64, 480), range(128, 256)),
        Window(range(128, 430), range(512, 660), range(512, 896)),
    )
    for spec in launches(product):
        for window in windows:
            # On few SMs each CTA takes many tiles.
            product.check(spec, window=window, sm_limit=4, overlap=window is windows[1])


@pytest.mark.gpu
@pytest.mark.usefixtures("family")
@pytest.mark.parametrize("dtype", ["s8x3", "s8x6"])
def test_extreme_digits_and_scales_on_the_gpu(dtype):
    product = extreme_update("cuda", dtype, 140, 200)
    for spec in launches(product):
        product.check(spec, window=product.whole)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ada", "turing", "simt"])
def test_three_digits_update_float32_on_the_gpu(force_family, name):
    force_family(name)
    product = narrow_update("cuda", 430, 660, 1024)
    for spec in launches(product):
        for window in (product.whole, Window(range(32, 288), range(64, 480), range(128, 256))):
            product.check(spec, window=window, sm_limit=4)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4096, 3072, 256), (8192, 128, 512), (128, 8192, 128)])
def test_the_cost_models_choice_on_all_sms_gives_the_same_bits_every_time(shape):
    product = update("cuda", "s8x4", *shape)
    name = product.check(window=product.whole)
    assert name in [source.name for source in UpdateKernels(0, "s8x4", "f64", False).sources()]
    first = product.c.clone()
    for _ in range(5):
        product.run(window=product.whole, overlap=True)
        assert torch.equal(product.c, first)
