"""The kernels' own source, run on the CPU: one case for each path through it."""

import pytest

from ssblast_gemm.gemm.selection.targets import FAMILY_SETTING
from tests.support.emulator import emulated_gpu
from tests.support.operands import WINDOWED_SHAPE, WINDOWS, Product, launches

pytestmark = pytest.mark.timeout(120, method="thread")

BLOCKS = {"scales": ("block", "block by row")}


@pytest.mark.parametrize(
    ("arch", "dtype", "tile", "options"),
    [
        ("sm_90a", "bf16", (128, 256), {"out": "bf16", "scales": ("row", "row")}),
        ("sm_90a", "f16x2", (128, 128), {"alpha": -1, "beta": 1}),
        ("sm_90a", "e4m3", (192, 128), {"beta": 1, **BLOCKS}),
        ("sm_90a", "e4m3", (256, 128), {}),
        ("sm_90a", "e5m2", (128, 160), {"beta": 1, **BLOCKS}),
        ("sm_90a", "tf32", (128, 224), {"scales": ("row", "row")}),
        ("sm_90a", "f16", (128, 96), {"out": "f16"}),
        ("sm_90a", "s8", (64, 64), {"alpha": 3, "beta": 2, "layout": "unaligned"}),
        ("sm_89", "e4m3xe5m2", (128, 128), BLOCKS),
        ("sm_80", "f16x2", (64, 64), {"beta": 2, "layout": "transposed"}),
        ("sm_80", "tf32", (128, 256), {"out": "f16", "scales": ("one", "row")}),
        ("sm_80", "f16", (64, 64), {"beta": 1}),
        ("sm_89", "s8", (128, 128), {}),
        ("sm_75", "e4m3", (64, 64), BLOCKS),
        ("sm_75", "u8", (128, 128), {"beta": 1}),
        ("sm_75", "bf16", (64, 64), {"scales": ("row", None)}),
    ],
)
def test_tilings(arch, dtype, tile, options):
    with emulated_gpu(arch):
        product = Product("cpu", dtype, 270, 264, 390, **options)
        specs = list(launches(product, tile))
        assert specs
        for spec in specs:
            product.check(spec, sm_limit=2)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_swapped_operands(arch):
    with emulated_gpu(arch):
        product = Product("cpu", "e4m3xe5m2", 5, 150, 400, beta=2, scales=("row", "one"))
        names = {product.check(spec) for spec in launches(product, (64, 16), swapped=True)}
    assert len(names) == 1
    assert "e5m2xe4m3" in names.pop()


@pytest.mark.parametrize(
    ("arch", "dtype", "options"),
    [
        ("sm_90a", "f16x2", {}),
        ("sm_90a", "e4m3", BLOCKS),
        ("sm_89", "e4m3", BLOCKS),
        ("sm_80", "f16", {}),
        ("sm_75", "bf16", {}),
    ],
)
@pytest.mark.parametrize("sm_count", [2, 32])
def test_only_the_window_is_read_and_written(arch, dtype, options, sm_count):
    """Few SMs take large tiles, which reach past the window; many split K."""
    with emulated_gpu(arch, sm_count=sm_count):
        product = Product("cpu", dtype, *WINDOWED_SHAPE, alpha=-1, beta=1, **options)
        for window in WINDOWS:
            product.check(window=window)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("edges", [(16, 256), (0, 208)])
def test_a_window_that_tma_would_overrun_is_refused(axis, edges):
    with emulated_gpu() as gpu:
        product = Product("cpu", "f16", *WINDOWED_SHAPE, beta=1)
        window = [range(*edges) if i == axis else side for i, side in enumerate(product.whole)]
        with pytest.raises(ValueError, match="is not aligned"):
            product.run(window=window)
    assert not gpu.launched


def test_k_of_zero_scales_c():
    with emulated_gpu():
        assert Product("cpu", "bf16", 9, 70, 0, beta=3).check().startswith("simt")


def test_the_setting_forces_a_family(monkeypatch):
    with emulated_gpu() as gpu:
        product = Product("cpu", "f16x2", 64, 64, 64, beta=1)
        names = [product.check(window=product.whole)]
        monkeypatch.setenv(FAMILY_SETTING, "ampere")
        names.append(product.check(window=product.whole))
    assert names == gpu.launched
    assert [name.split("_f16x2")[0] for name in names] == ["wgmma", "mma_sm80"]
