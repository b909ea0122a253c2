"""The path from a call's arrays to the kernels, on the emulator and on a GPU."""

import pytest
import torch

from ssblast_gemm import to_blocked
from ssblast_gemm.gemm.diagnostics.samples import Sample, random_sample
from ssblast_gemm.gemm.formats import reference
from ssblast_gemm.gemm.formats.table import FORMATS
from ssblast_gemm.gemm.frontend.steps import multiply
from tests.support.blackwell import modelled_blackwell
from tests.support.emulator import emulated_gpu

pytestmark = pytest.mark.timeout(120, method="thread")


def run(sample, **options):
    """Multiplies into NaN on GPU 0, and returns the result and what was queued."""
    product = sample.product(**options)
    out = sample.a.new_full(product.out_shape, torch.nan, dtype=product.out_dtype)
    return out, multiply(product, out, 0, tune=False)


def checked(sample, **options):
    out, queued = run(sample, **options)
    assert sample.error_ratio(out, **options) == 0
    return queued


@pytest.mark.parametrize(("arch", "copies"), [("sm_90a", 0), ("sm_80", 2)])
def test_transposed_operands_are_copied_only_before_hopper(arch, copies):
    sample = random_sample("f16", 72, 40, 50, "cpu", integers=True, batches=((2,), (2,)))
    with emulated_gpu(arch):
        queued = checked(sample, a=sample.a.mT.contiguous().mT, b=sample.b.mT.contiguous().mT)
    assert len(queued.steps.conversions) == copies


def test_a_batch_that_shares_b_is_one_tall_product(kernel_device):
    sample = random_sample("f16", 9, 40, 64, kernel_device, integers=True, batches=((2, 3), ()))
    queued = checked(sample, scale_a=torch.arange(54.0, device=kernel_device).reshape(2, 3, 9))
    assert (queued.steps.desc.m, queued.steps.desc.members) == (54, 1)


def test_stacks_are_widened_and_rows_in_no_group_are_cleared(kernel_device):
    sample = random_sample("nvfp4", 40, 24, 96, kernel_device, integers=True, batches=((), (3,)))
    options = {"ends": torch.tensor([9, 9, 30], dtype=torch.int32, device=kernel_device)}
    out, _ = run(sample, **options)
    assert sample.error_ratio(out, **options) == 0 and (out[30:] == 0).all()


@pytest.mark.parametrize("k", [100, 300])
def test_a_scale_may_serve_128_rows(kernel_device, k):
    sample = random_sample("e4m3", 140, 260, k, kernel_device, integers=True)
    scale_a, scale_b = (
        torch.arange(1.0, 1 + rows * -(-k // 128), device=kernel_device).reshape(rows, -1)
        for rows in (2, 3)
    )
    checked(sample, scale_a=scale_a, scale_b=scale_b)


@pytest.mark.parametrize("name", [name for name, fmt in FORMATS.items() if fmt.weights])
def test_every_code_of_a_weight_under_every_scale(kernel_device, name):
    fmt, codes = FORMATS[name].sides[1], torch.arange(256, dtype=torch.uint8)
    if fmt.block:
        b = (codes[:16] * 16 + codes[:16].flip(0)).repeat(256, 1)
        # The least and greatest powers of two take values out of float32's normal range.
        scales = codes if fmt.block == 16 else codes.where(codes == 255, codes.clamp(2, 251))
        sfb = to_blocked(scales[:, None].repeat(1, 32 // fmt.block).view(fmt.sf)).to(kernel_device)
    else:
        b, sfb = codes[:, None].repeat(1, 32), None
    a = torch.eye(32, dtype=FORMATS[name].a, device=kernel_device)
    sample = Sample(a, b.to(kernel_device).view(fmt.b), None, sfb, None, None, True)
    out, queued = run(sample, out_dtype=torch.float32)
    (piece,) = reference.pieces(sample.product())
    torch.testing.assert_close(out.double(), piece.sums(1), rtol=0, atol=0, equal_nan=True)
    assert name in queued.kernel and queued.workspace is None


@pytest.mark.parametrize(("m", "prefix"), [(8, "mma_sm89_bf16xnvfp4"), (260, "tcgen05_bf16_")])
def test_blackwell_widens_weights_only_for_a_tall_product(m, prefix):
    with modelled_blackwell("emulator"):
        sample = random_sample("bf16xnvfp4", m, 24, 48, "cpu", integers=True)
        assert checked(sample).kernel.startswith(prefix)
