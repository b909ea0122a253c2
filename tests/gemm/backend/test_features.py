"""Epilogues, stacks, transposed operands and quantised weights are exact in every family."""

import pytest

from tests.support.blackwell import HOSTS, modelled_blackwell
from tests.support.emulator import emulated_gpu
from tests.support.operands import Product, launches

pytestmark = pytest.mark.timeout(120, method="thread")

GATE = {"activation": "silu_gate"}
BATCH, GROUPS = {"stacking": "batch"}, {"stacking": "groups"}
TURNED = {"a_transposed": True, "b_transposed": True}
ROWS, BLOCKS = {"scales": ("row", "row")}, {"scales": ("block", "block by row")}
BLOCKS_OF_B = {"scales": ("row", "block")}
ARCHS = {"hopper": "sm_90a", "ada": "sm_89", "ampere": "sm_80", "turing": "sm_75", "simt": "sm_75"}

#: Each case has several features, so that few kernels are built.
CASES = [
    ("hopper", "bf16", (128, 256), {"out": "bf16", "b_transposed": True, **GATE, **GROUPS}),
    ("hopper", "f16", (128, 192), {"beta": 1, "activation": "relu", **BATCH, **TURNED}),
    ("hopper", "bf16", (128, 160), {"out": "bf16", "bias": "bf16", **GROUPS}),
    ("hopper", "e4m3", (128, 128), {"bias": "f32", "activation": "gelu", **BLOCKS, **BATCH}),
    ("hopper", "e5m2xe4m3", (64, 64), {"beta": 2, **ROWS, **GATE, **GROUPS}),
    ("hopper", "bf16xnvfp4", (256, 128), {"out": "bf16", "bias": "f16", **ROWS, **GROUPS}),
    ("hopper", "f16xnvfp4", (16, 128), {"beta": 1, **GATE}),
    ("hopper", "bf16xmxfp4", (32, 128), BATCH),
    ("hopper", "f16xmxfp4", (64, 128), {"layout": "transposed"}),
    ("hopper", "bf16xe4m3", (128, 128), BLOCKS_OF_B),
    ("ada", "e4m3", (64, 64), {"bias": "bf16", **BLOCKS, **GATE}),
    ("ada", "f16xe4m3", (64, 128), {"activation": "silu", **BLOCKS_OF_B}),
    ("ampere", "bf16", (128, 128), {"out": "f16", "bias": "f32", **ROWS, **BATCH}),
    ("ampere", "bf16xnvfp4", (16, 128), {"beta": 1, **GROUPS}),
    ("turing", "f16xmxfp4", (32, 128), BATCH),
    ("simt", "bf16xnvfp4", (64, 64), {"bias": "f32", **GATE, **GROUPS}),
]
BLACKWELL_CASES = [
    ("bf16", (128, 256), {"out": "bf16", "bias": "bf16", **BATCH, **TURNED}),
    ("nvfp4", (128, 128), {"out": "bf16", **GATE, **GROUPS}),
    ("mxfp8", (128, 64), {"beta": 1, "activation": "relu", **GROUPS}),
    ("e4m3", (128, 32), {"bias": "f32", **BLOCKS}),
    ("e2m3", (128, 128), BATCH),
]


def check_each_launch(product, tile, swapped=False):
    specs = list(launches(product, tile, swapped))
    assert specs
    for spec in specs:
        product.check(spec, sm_limit=2)  # Each CTA takes several tiles, and several members.


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, family, force_family):
    """Makes GPU 0 run the case's family, and names where its tensors are kept."""
    if request.param == "cuda":
        force_family(family)
        yield "cuda"
    else:
        with emulated_gpu(ARCHS[family]):
            force_family(family)
            yield "cpu"


@pytest.mark.parametrize(("family", "dtype", "tile", "options"), CASES)
def test_features(device, dtype, tile, options):
    m = 2 * tile[0] + 14 if options.get("stacking") == "groups" else tile[0] + 14
    check_each_launch(Product(device, dtype, m, tile[1] + 16, 300, **options), tile)


@pytest.mark.parametrize("family", ["hopper", "ampere"])
def test_a_bias_follows_swapped_operands(device, family):
    options = {"bias": "f16", "activation": "relu", "b_transposed": family == "hopper"}
    check_each_launch(Product(device, "f16", 5, 150, 400, **options), (64, 16), swapped=True)


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize(("dtype", "tile", "options"), BLACKWELL_CASES)
def test_blackwell_on_its_model(host, dtype, tile, options):
    m = 170 if options.get("stacking") == "groups" else 20
    n = 144 if tile[1] in (64, 256) else tile[1] // 2 + 32
    with modelled_blackwell(host) as device:
        check_each_launch(
            Product(device, dtype, m, n, 384 if tile[1] < 256 else 72, **options), tile
        )
