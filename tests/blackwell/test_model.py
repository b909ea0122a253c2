"""The Blackwell kernels are exact on the software model."""

import pytest

from ssblast_gemm.gemm.formats.table import DTYPES, TYPE_NAMES
from ssblast_gemm.gemm.selection.catalog import sum_type
from tests.support.blackwell import HOSTS, launch_of, modelled_blackwell, ragged_k
from tests.support.operands import WINDOWED_SHAPE, WINDOWS, Product

pytestmark = pytest.mark.timeout(120)

# The tile's width and the CTAs that share it.
TILES = [pytest.param(128, 1, id="single"), pytest.param(256, 2, id="pair")]


@pytest.fixture(params=HOSTS)
def device(request):
    with modelled_blackwell(request.param) as device:
        yield device


@pytest.mark.parametrize(("tile_n", "ctas"), TILES)
@pytest.mark.parametrize("name", DTYPES)
def test_every_format(device, name, tile_n, ctas):
    shape = 128 * ctas - 7, tile_n + 24, ragged_k(name, 2)
    product = Product(device, name, *shape, out=TYPE_NAMES[DTYPES[name].out], alpha=2)
    product.check(launch_of(product, tile_n, ctas, 1), sm_limit=ctas)


@pytest.mark.parametrize(("tile_n", "ctas"), TILES)
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("f16x2", None), ("e4m3", "block by row"), ("mxfp8", None), ("nvfp4", None)],
)
def test_the_solvers_updates(device, dtype, scale, tile_n, ctas):
    """They add to a strided float32 C, and go round the rings of stages and of accumulators."""
    shape = 100, 2 * tile_n + 4, ragged_k(dtype, 3)
    product = Product(device, dtype, *shape, alpha=2, beta=1, scales=(scale, scale))
    product.check(launch_of(product, tile_n, ctas, 1), sm_limit=ctas)


@pytest.mark.parametrize(("dtype", "scale"), [("f16", None), ("f16x2", None), ("e4m3", "block")])
def test_only_the_window_is_read_and_written(device, dtype, scale):
    product = Product(device, dtype, *WINDOWED_SHAPE, alpha=-1, beta=1, scales=(scale, scale))
    for window in WINDOWS:
        assert product.check(window=window, sm_limit=2).startswith("tcgen05")


@pytest.mark.parametrize(
    ("dtype", "out", "tile_n", "ctas", "swapped"),
    [
        ("nvfp4", "bf16", 256, 1, False),
        ("mxfp8", "f16", 128, 1, True),
        ("e4m3xe5m2", "f32", 256, 2, True),
        ("s8", "f32", 256, 1, False),
        ("u8", sum_type("u8"), 128, 1, False),
    ],
)
def test_unaligned_output_on_several_sms(device, dtype, out, tile_n, ctas, swapped):
    product = Product(
        device, dtype, 131, 259, ragged_k(dtype, 1), out=out, alpha=2, beta=1, layout="unaligned"
    )
    product.check(launch_of(product, tile_n, ctas, 0, swapped), sm_limit=4)


@pytest.mark.parametrize(("dtype", "scale"), [("nvfp4", None), ("e4m3", "block by row")])
def test_threads_in_the_opposite_order(dtype, scale):
    with modelled_blackwell("emulator", reverse_threads=True) as device:
        product = Product(
            device, dtype, 200, 260, ragged_k(dtype, 3), beta=1, scales=(scale, scale)
        )
        product.check(launch_of(product, 256, 2, 1), sm_limit=2)
