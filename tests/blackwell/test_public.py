"""gemm(), selection and tuning reach the Blackwell kernels with the right arguments."""

import pytest

from ssblast_gemm.gemm import DTYPES
from ssblast_gemm.gemm.descriptors.operands import Arguments, Operand, Output
from ssblast_gemm.gemm.descriptors.records import GemmDesc
from ssblast_gemm.gemm.selection.cost_model import ranked, select
from ssblast_gemm.gemm.selection.targets import arch_target, device_target
from ssblast_gemm.gemm.selection.widening import feed_for
from ssblast_gemm.gemm.tuning.trial import Trial
from tests.support.blackwell import HOSTS, modelled_blackwell, random_product

pytestmark = pytest.mark.timeout(120)

B200 = arch_target("sm_100a")


@pytest.mark.parametrize("name", DTYPES)
def test_every_format_is_loaded_as_stored(name):
    assert feed_for(DTYPES[name], 4096, B200).dtype == name
    assert select(GemmDesc(name, 8192, 8192, 4096), B200).kernel.cluster_m == 2


@pytest.mark.parametrize(("name", "width"), [("bf16", 32), ("nvfp4", 64)])
def test_a_skinny_product_gets_a_narrow_tile_and_splits_k(name, width):
    spec = select(GemmDesc(name, 8, 4096, 16384), B200)
    assert spec.swapped and spec.kernel.tile_n == width and spec.splits > 1


@pytest.mark.parametrize(
    ("name", "k", "loaded"),
    [("e3m2", 64, "e4m3"), ("nvfp4", 96, "bf16"), ("mxfp8", 33, "mxfp8"), ("mxfp8", 0, "bf16")],
)
def test_what_k_rules_out_is_widened(name, k, loaded):
    assert feed_for(DTYPES[name], k, B200).dtype == loaded


@pytest.mark.parametrize(
    ("name", "k", "operand", "complaint"),
    [
        ("nvfp4", 96, Operand(256, 64, microscales=512), "multiple of 64"),
        ("e2m1", 128, Operand(256, 80), "multiples of 32"),
        ("mxfp8", 128, Operand(256, 128), "needs block scales"),
    ],
)
def test_the_back_end_refuses_what_tma_cannot_load(name, k, operand, complaint):
    with pytest.raises(ValueError, match=complaint):
        GemmDesc(name, 8, 8, k).check(Arguments(operand, operand, Output(256, 8)))


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize(
    ("name", "m", "k"), [("nvfp4", 130, 320), ("mxfp8", 3, 130), ("e2m3", 130, 128)]
)
def test_gemm_meets_its_bound_on_random_values(host, name, m, k):
    with modelled_blackwell(host) as device:
        kernel, error_ratio = random_product(name, m, 136, k, device)
    assert kernel.startswith(f"tcgen05_{name}")
    assert error_ratio <= 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["nvfp4", "e3m2"])
def test_tuning_can_try_the_blackwell_types(name):
    desc = GemmDesc(name, 128, 128, 128)
    with modelled_blackwell("hopper"):
        best = ranked(desc, device_target(0))[:1]
        trial = Trial(desc, device_target(0), 0)
        assert trial.correct(best) == best
        trial.randomize()
