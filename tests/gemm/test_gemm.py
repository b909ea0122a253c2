"""Results of the public gemm(), element by element, on the CPU and on every kernel family."""

import numpy as np
import pytest
import torch

from ssblast_gemm.gemm import DTYPES, gemm, to_blocked
from ssblast_gemm.gemm.diagnostics.samples import random_sample
from tests.support.operands import oracle_operand

pytestmark = pytest.mark.timeout(120)

SHAPES = [(1, 1, 1), (17, 33, 8), (257, 129, 130), (1, 520, 1024), (384, 256, 512), (5, 7, 0)]


def documented_error(name, k):
    if name in ("s8", "u8"):
        return 0
    error = (k + 8) * 2.0**-23
    if name == "tf32":
        error += 2.0**-9
    if name in ("e4m3", "e5m2", "e4m3xe5m2", "e3m2", "e2m3", "e2m1"):
        error += (min(k, 128) + 4) * 2.0**-13
    return error


@pytest.mark.parametrize("name", DTYPES)
def test_every_element_is_within_the_documented_bound(family_device, name):
    fmt, rng = DTYPES[name], np.random.default_rng(0)
    m, n, k = 257, 129, 328
    a, sfa, a64 = oracle_operand(fmt, fmt.a_element, fmt.a, (m, k), family_device, rng)
    b, sfb, b64 = oracle_operand(fmt, fmt.b_element, fmt.b, (n, k), family_device, rng)
    result = gemm(a, b, sfa, sfb, atype=name if fmt.a == torch.uint8 else None)
    assert result.dtype == fmt.out and result.is_contiguous() and result.device == a.device

    exact = a64 @ b64.T
    bound = documented_error(name, k) * (np.abs(a64) @ np.abs(b64).T)
    if fmt.out != torch.int32:
        bound += torch.finfo(fmt.out).eps / 2 * (np.abs(exact) + bound)
    error = np.abs(result.double().cpu().numpy() - exact)
    assert (error <= bound).all()
    # The worst case is far from the usual one, so rounding must also be small on average.
    assert np.linalg.norm(error) <= 2.0**-8 * np.linalg.norm(exact)


@pytest.mark.parametrize("name", DTYPES)
def test_small_integers_are_exact_and_guards_stay_untouched(family_device, name):
    for m, n, k in SHAPES:
        sample = random_sample(name, m, n, k, family_device, integers=True)
        arena = torch.full((m + 2, n + 16), 77, dtype=DTYPES[name].out, device=family_device)
        out = arena[1:-1, 8:-8]
        assert gemm(**sample.arguments, out=out) is out
        assert sample.error_ratio(out) == 0, (m, n, k)
        out.fill_(77)
        assert (arena == 77).all(), (m, n, k)


@pytest.mark.parametrize("name", ["bf16", "s8", "e4m3", "nvfp4"])
def test_alpha_and_beta_update_a_strided_output(family_device, name):
    sample = random_sample(name, 130, 72, 96, family_device, integers=True)
    arena = torch.randint(-9, 9, (144, 260), device=family_device).to(DTYPES[name].out)
    for out in [arena[:130, :72], arena[1:131, 1:73], arena[::2, ::2].T]:
        for options in [{"alpha": -1, "beta": 1}, {"alpha": 2, "beta": -3}]:
            previous = out.copy_(out.remainder(7)).clone()
            gemm(**sample.arguments, out=out, **options)
            assert sample.error_ratio(out, previous, **options) == 0, (out.stride(), options)


@pytest.mark.parametrize("name", ["f16", "s8", "e4m3", "e4m3xe5m2", "nvfp4"])
def test_operand_scales_multiply_their_rows_and_blocks(family_device, name):
    m, n, k = 130, 72, 300
    sample = random_sample(name, m, n, k, family_device, integers=True)

    def powers(*shape):
        return torch.randint(-2, 3, shape, device=family_device).float().exp2()

    pairs = [(powers(), None), (powers(m), powers(1)), (powers(m, 2)[:, :1], powers(1, n))]
    if name.startswith("e4m3"):
        pairs += [(powers(m, 3), powers(3, n).T), (powers(m), powers(n, 3))]
    for scale_a, scale_b in pairs:
        options = {"scale_a": scale_a, "scale_b": scale_b, "alpha": 0.5}
        result = gemm(**sample.arguments, **options, out_dtype=torch.float32)
        assert sample.error_ratio(result, **options) == 0, scale_a.shape


def test_scales_mean_what_the_documentation_says(device):
    a = torch.ones(2, 256, device=device).to(torch.float8_e4m3fn)
    scale_a = torch.tensor([[1.0, 2.0], [4.0, 8.0]], device=device)
    scale_b = torch.tensor([1.0, -1.0], device=device)
    assert gemm(a, a, scale_a=scale_a, scale_b=scale_b).tolist() == [[384, -384], [1536, -1536]]


@pytest.mark.parametrize("out_dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["f16", "mxfp8"])
def test_each_output_type_is_rounded_from_float32(device, name, out_dtype):
    sample = random_sample(name, 130, 72, 96, device)
    result = gemm(**sample.arguments, out_dtype=out_dtype)
    assert result.dtype == out_dtype and sample.error_ratio(result) <= 1


def test_out_is_not_read_when_beta_is_zero(family_device):
    for k in (0, 64):
        sample = random_sample("bf16", 130, 72, k, family_device, integers=True)
        out = torch.full((130, 72), torch.nan, device=family_device)
        assert sample.error_ratio(gemm(**sample.arguments, out=out)) == 0


def test_long_positive_fp8_sums_stay_within_the_bound(family_device):
    a = torch.rand(64, 32768, device=family_device).add(0.5).to(torch.float8_e4m3fn)
    exact = a.double() @ a.double().T
    worst = ((gemm(a, a) - exact).abs() / exact).max()
    # An accumulator that is never promoted loses over 10% here.
    assert worst <= min(documented_error("e4m3", 32768), 2.0**-8)


def test_nvfp4_is_exact_under_its_least_and_greatest_scales(family_device):
    halves_and_sixes = torch.tensor([[0x01] + [0] * 7, [0x07] + [0] * 7], dtype=torch.uint8)
    a = halves_and_sixes.to(family_device).view(torch.float4_e2m1fn_x2)
    scales = to_blocked(torch.tensor([[2.0**-9], [448.0]]).to(torch.float8_e4m3fn).to(a.device))
    values = torch.tensor([2.0**-10, 2688.0], device=family_device)
    assert torch.equal(gemm(a, a, scales, scales, out_dtype=torch.float32), values.outer(values))


@pytest.mark.parametrize("name", ["tf32", "e5m2", "mxfp8"])
def test_a_nan_reaches_its_row_and_no_other(family_device, name):
    sample = random_sample(name, 40, 24, 64, family_device)
    sample.a[3, 5] = torch.nan
    assert gemm(**sample.arguments).isnan().sum(dim=1).tolist() == [0] * 3 + [24] + [0] * 36


def test_integer_sums_wrap(device):
    a = torch.full((1, 40000), 255, dtype=torch.uint8, device=device)
    assert gemm(a, a, atype="u8").item() == 40000 * 255**2 - 2**32


@pytest.mark.parametrize("name", ["bf16", "e4m3", "mxfp4"])
def test_repeated_calls_give_the_same_bits(family_device, name):
    sample = random_sample(name, 16, 256, 8192, family_device)
    first = gemm(**sample.arguments)
    assert sample.error_ratio(first) <= 1
    assert all(torch.equal(gemm(**sample.arguments), first) for _ in range(5))


def test_the_check_itself_rejects_a_wrong_element():
    for integers in (False, True):
        sample = random_sample("bf16", 9, 9, 64, "cpu", integers=integers)
        for fault in (0.01, torch.nan):
            result = gemm(**sample.arguments)
            result[8, 8] += fault
            assert sample.error_ratio(result) > 1
