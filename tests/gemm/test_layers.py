"""Batches, groups, epilogues, operand orders and quantised weights, through the public functions.

Expected values come from plain torch in float64, and owe nothing to the package's reference.
"""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from ssblast_gemm import gemm, grouped_gemm, quantize, to_blocked
from ssblast_gemm.gemm.diagnostics.samples import random_sample
from ssblast_gemm.gemm.formats.table import FORMATS
from tests.support.operands import awkward_views, oracle_operand

pytestmark = pytest.mark.timeout(120)

WEIGHT_FORMATS = [name for name, fmt in FORMATS.items() if fmt.weights]
E4M3 = torch.float8_e4m3fn
ACTIVATIONS = {
    None: lambda c: c,
    "relu": lambda c: c.clamp(min=0),
    "gelu": lambda c: c * (1 + torch.erf(c / math.sqrt(2))) / 2,
    "silu": lambda c: c * c.sigmoid(),
    "silu_gate": lambda c: c[..., 0::2] * c[..., 0::2].sigmoid() * c[..., 1::2],
}


def integers(device, *shape, dtype=torch.bfloat16):
    values = torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.float().to(device, dtype)


def powers(device, *shape):
    return integers(device, *shape, dtype=torch.float32).exp2()


def exact(a, b):
    return a.double() @ b.double().mT


def by_groups(a, b, bounds):
    return torch.cat([exact(a[i:j], w) for i, j, w in zip(bounds, bounds[1:], b, strict=False)])


def ends_on(device, *ends):
    return torch.tensor(ends, dtype=torch.int32, device=device)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_activation_follows_the_bias_and_comes_before_beta(device, activation):
    a, b, bias = integers(device, 70, 40), integers(device, 48, 40), integers(device, 48)
    sums = exact(a, b) / 8 + bias.double()
    expected = ACTIVATIONS[activation](sums)
    out = torch.full(expected.shape, 5.0, device=device)
    gemm(a, b, out=out, alpha=1 / 8, beta=-1, bias=bias, activation=activation)
    slack = 2**-19 * (sums.abs().max() ** 2 if activation == "silu_gate" else sums.abs() + 5)
    assert ((out - (expected - 5)).abs() <= slack).all()


def test_the_bias_is_added_before_rounding(device):
    a, bias = (
        torch.ones(8, 1025, device=device).bfloat16(),
        torch.full((8,), -1024.0, device=device),
    )
    assert (gemm(a, a, bias=bias, out_dtype=torch.bfloat16) == 1).all()


@pytest.mark.parametrize("activation", ["relu", "gelu", "silu"])
def test_an_activation_is_within_its_bound_everywhere_and_keeps_nan(device, activation):
    x = torch.cat([torch.linspace(-110, 110, 4093), torch.tensor([-3e38, 3e38, torch.nan])])
    empty = torch.empty(len(x), 0, device=device).half()
    found = gemm(empty[:1], empty, bias=x.to(device), activation=activation)[0].cpu()
    error = (found - ACTIVATIONS[activation](x.double())).abs()
    assert (error <= 2**-20 * x.abs())[:-1].all() and found[-1].isnan()


@pytest.mark.parametrize(
    ("a_lead", "b_lead"),
    [((3,), (3,)), ((2, 3), ()), ((), (3,)), ((2, 1), (3,)), ((1,), (1, 1)), ((0,), (1,))],
)
def test_leading_axes_broadcast(device, a_lead, b_lead):
    a, b = integers(device, *a_lead, 70, 40), integers(device, *b_lead, 24, 40)
    result = gemm(a, b)
    assert result.is_contiguous() and torch.equal(result.double(), exact(a, b))


def test_a_batch_may_have_any_strides_and_leaves_its_guards(device):
    a, b = integers(device, 2, 70, 3, 40).transpose(1, 2), integers(device, 2, 3, 40, 24).mT
    for order in [(0, 1, 2, 3), (0, 2, 1, 3), (3, 2, 1, 0)]:
        sizes = [(2, 3, 72, 40)[axis] for axis in order]
        arena = torch.full(sizes, 77.0, device=device).permute(order)
        out = arena[..., 1:-1, 8:-8]
        assert gemm(a, b, out=out, beta=1) is out
        assert torch.equal(out.double(), exact(a, b) + 77)
        out.fill_(77)
        assert (arena == 77).all()


@pytest.mark.parametrize("b_lead", [(), (3,)])
def test_scales_and_bias_follow_their_operand(device, b_lead):
    a, b = (integers(device, *shape, dtype=E4M3) for shape in [(3, 130, 200), (*b_lead, 140, 200)])
    bias = integers(device, *b_lead, 140)

    def spread(scale, operand):
        """Gives a scale for each element, from those of its blocks."""
        rows, k = operand.shape[-2:]
        scale = scale.reshape(*scale.shape, *[1] * (operand.ndim - scale.ndim))
        down, across = (torch.arange(size, device=device) for size in (rows, k))
        down = down // (1 if scale.shape[-2] == rows else 128 if scale.shape[-2] > 1 else rows)
        across = across // (128 if scale.shape[-1] > 1 else k)
        return scale[..., down, :][..., across] * operand.float()

    for a_form, b_form in [((), (140,)), ((130,), ()), ((130, 2), (2, 2)), ((2, 2), (140, 1))]:
        scale_a, scale_b = powers(device, 3, *a_form), powers(device, *b_lead, *b_form)
        result = gemm(a, b, scale_a=scale_a, scale_b=scale_b, bias=bias)
        expected = exact(spread(scale_a, a), spread(scale_b, b)) + bias.unsqueeze(-2)
        assert torch.equal(result.double(), expected), (a_form, b_form)


def test_a_scale_may_be_a_number(device):
    a = integers(device, 9, 40)
    for factor in (2, 0.5, np.float64(4), 0, 2):
        result = gemm(a, a, scale_a=factor, scale_b=-3.0, alpha=2)
        assert torch.equal(result.double(), -6 * factor * exact(a, a))


def test_quantize_never_gives_block_scales_that_would_mean_rows(device):
    x = torch.tensor([448.0, 896.0], device=device).repeat_interleave(128).expand(2, 256)
    codes, scales = quantize(x, "e4m3", block=(128, 128))
    ones = torch.ones(1, 256, device=device).to(E4M3)
    assert gemm(codes, ones, scale_a=scales).flatten().tolist() == [128 * (448 + 896)] * 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3])
def test_groups_may_be_uneven_or_empty(family_device, dtype):
    bounds = [0, 0, 1, 200, 200, 217, 330]
    a, b = (integers(family_device, *shape, dtype=dtype) for shape in [(340, 96), (6, 72, 96)])
    ends, expected = ends_on(family_device, *bounds[1:]), by_groups(a, b, bounds)
    for _ in range(3):
        torch.full((340, 72), torch.nan, device=family_device)  # What the result may be put over.
        assert torch.equal(
            grouped_gemm(a, b, ends).double(), functional.pad(expected, (0, 0, 0, 10))
        )
    arena = torch.full((342, 88), 77.0, device=family_device)
    grouped_gemm(a, b, ends, out=arena[1:-1, 8:-8])
    assert torch.equal(arena.double(), functional.pad(expected, (8, 8, 1, 11), value=77))


@pytest.mark.filterwarnings("ignore:ends should rise")
@pytest.mark.parametrize(
    ("ends", "bounds"),
    [
        ((90, 20, 150), [0, 90, 90, 150]),
        ((-(2**31), 2**31 - 1, 7), [0, 0, 150, 150]),
        ((100, 151, 4000), [0, 100, 150, 150]),
    ],
)
def test_bad_ends_stay_inside_the_arrays(family_device, ends, bounds):
    a, b = integers(family_device, 150, 96), integers(family_device, 3, 72, 96)
    arena = torch.full((550, 88), 77.0, device=family_device)
    grouped_gemm(a, b, ends_on(family_device, *ends), out=arena[200:-200, 8:-8])
    expected = functional.pad(by_groups(a, b, bounds), (8, 8, 200, 200), value=77)
    assert torch.equal(arena.double(), expected)


def test_the_cpu_warns_of_bad_ends():
    with pytest.warns(UserWarning, match="ends should rise from 0 to at most M = 4"):
        grouped_gemm(torch.ones(4, 8), torch.ones(2, 3, 8), ends_on("cpu", 3, 2))


@pytest.mark.parametrize(("m", "groups", "k"), [(0, 2, 8), (5, 0, 8), (5, 2, 0)])
def test_groups_with_nothing_to_sum_give_zeros(device, m, groups, k):
    a, b = integers(device, m, k), integers(device, groups, 8, k)
    result = grouped_gemm(a, b, ends_on(device, *[m] * groups))
    assert result.shape == (m, 8) and not result.any()


@pytest.mark.parametrize("name", ["nvfp4", "e2m3", "bf16xmxfp4"])
def test_each_member_is_the_product_of_its_own_packed_operands(device, name):
    batch = random_sample(name, 140, 72, 128, device, integers=True, batches=((3,), (3,))).arguments

    def pick(a_index, b_index):
        indices = {"a": a_index, "sfa": a_index, "b": b_index, "sfb": b_index}
        return batch | {k: batch[k][i] for k, i in indices.items() if batch[k] is not None}

    assert torch.equal(gemm(**batch), torch.stack([gemm(**pick(i, i)) for i in range(3)]))
    bounds = [0, 50, 50, 140]
    rows = [gemm(**pick(0, g))[bounds[g] : bounds[g + 1]] for g in range(3)]
    grouped = grouped_gemm(**pick(0, ...), ends=ends_on(device, *bounds[1:]))
    assert torch.equal(grouped, torch.cat(rows))


def test_every_operand_order_gives_the_same_product(device):
    a, b = integers(device, 200, 136), integers(device, 264, 136)
    for x in (a, a.T.contiguous().T):
        for y in (b, b.T.contiguous().T):
            assert torch.equal(gemm(x, y).double(), exact(a, b))


@pytest.mark.parametrize("name", [*WEIGHT_FORMATS, "e5m2xe4m3"])
def test_mixed_formats_are_within_the_documented_bound(device, name):
    fmt, rng, (m, n, k) = FORMATS[name], np.random.default_rng(0), (13, 200, 328)
    a, _, a64 = oracle_operand(fmt.sides[0], fmt.a_element, fmt.a, (m, k), device, rng)
    b, sfb, b64 = oracle_operand(fmt.sides[1], fmt.b_element, fmt.b, (n, k), device, rng)
    result = gemm(a, b, sfb=sfb)
    assert result.dtype == (a.dtype if fmt.weights else torch.float32)
    epsilon = (k + 8) * 2.0**-23 + (0 if fmt.weights else 132 * 2.0**-13)
    bound = epsilon * (np.abs(a64) @ np.abs(b64).T)
    bound += torch.finfo(result.dtype).eps / 2 * (np.abs(a64 @ b64.T) + bound)
    assert (np.abs(result.double().cpu().numpy() - a64 @ b64.T) <= bound).all()


def test_weights_may_be_views_and_k_may_be_odd(device):
    sample = random_sample("bf16xnvfp4", 9, 70, 101, device, integers=True)
    for a, b in zip(awkward_views(sample.a), awkward_views(sample.b), strict=True):
        assert sample.error_ratio(gemm(a, b, sfb=sample.sfb)) == 0


def layer(x, w, ends, bias, factor=0.5):
    codes, scales = quantize(x, "e4m3")
    weights, weight_scales = quantize(w.flatten(end_dim=1), "mxfp4")
    hidden = gemm(
        codes, w.to(E4M3), scale_a=scales, scale_b=factor, bias=bias, activation="silu_gate"
    )
    out = x.new_ones(len(x), w.shape[1])
    grouped_gemm(x, w, ends, out=out, beta=1, activation="relu")
    return hidden, out, grouped_gemm(x, w, ends), gemm(x, weights, sfb=to_blocked(weight_scales))


def test_torch_compile_keeps_one_graph(device):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for m in (24, 40, 56):  # the later ones are traced with a symbolic M and factor
        x, w = integers(device, m, 256), integers(device, 2, 16, 256)
        arguments = x, w, ends_on(device, 7, m - 1), integers(device, 16), 1 / m
        assert all(map(torch.equal, compiled(*arguments), layer(*arguments)))


def test_torch_compile_takes_numpy_numbers():
    def scores(a, factor):
        return gemm(a, a, scale_a=1 / np.sqrt(a.shape[1]), alpha=factor)

    compiled, a = torch.compile(scores, backend="aot_eager"), integers("cpu", 5, 16)
    for factor in np.float32([2, 3]):
        assert torch.equal(compiled(a, factor).double(), exact(a, a) * float(factor) / 4)


@pytest.mark.gpu
def test_a_captured_graph_reads_new_ends():
    x, w = torch.randn(40, 256).to("cuda", torch.bfloat16), integers("cuda", 2, 16, 256)
    arguments = x, w, ends_on("cuda", 7, 40), integers("cuda", 16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = layer(*arguments)
    arguments[2].copy_(ends_on("cuda", 30, 33))
    graph.replay()
    assert all(map(torch.equal, results, layer(*arguments)))


def test_numpy_groups_and_batches():
    a, b = np.arange(12, dtype="f").reshape(3, 4), np.arange(16, dtype="f").reshape(2, 2, 4)
    products = a @ b.transpose(0, 2, 1)
    np.testing.assert_array_equal(gemm(a, b, bias=np.ones(2, "f")), products + 1)
    result = grouped_gemm(a, b, np.array([1, 3], np.int32))
    np.testing.assert_array_equal(result, np.concatenate([products[0, :1], products[1, 1:]]))


def test_a_bias_that_requires_a_gradient_draws_a_warning():
    with pytest.warns(UserWarning, match="no gradient flows from this product to bias"):
        gemm(A, B, bias=torch.ones(6, requires_grad=True))


A, B = torch.ones(4, 64, dtype=torch.float16), torch.ones(6, 64, dtype=torch.float16)
STACK, INT8 = B.expand(3, 6, 64), torch.ones(4, 64, dtype=torch.int8)
FP4, UNBLOCKED = quantize(B, "nvfp4")
BLOCKED = to_blocked(UNBLOCKED)
FP8, SCALES = quantize(B, "e4m3")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"a": A.expand(2, 4, 64), "b": STACK}, ValueError, "must broadcast"),
        ({"b": STACK.mT}, ValueError, "pass b.mT"),
        ({"b": STACK, "out": torch.empty(4, 6)}, ValueError, r"shape \(3, 4, 6\)"),
        ({"b": STACK, "out": torch.empty(4, 6).expand(3, 4, 6)}, ValueError, "share memory"),
        ({"b": STACK, "scale_b": torch.ones(6)}, ValueError, r"matrix \(3,\), .* row \(3, 6\)"),
        ({"b": B.to(E4M3), "scale_b": torch.ones(2, 2)}, ValueError, r"128 block \(1, 1\)"),
        ({"scale_a": 1e30, "scale_b": 1e30}, ValueError, "alpha times the scales"),
        ({"alpha": 1e-50}, ValueError, "alpha is used as a float32, so it must be at least"),
        ({"scale_a": 1e-30, "scale_b": 1e-30}, ValueError, "at least 1.2e-38"),
        ({"bias": torch.ones(4)}, ValueError, r"bias must have shape \(6,\)"),
        ({"bias": torch.ones(6).double()}, TypeError, "bias must be float32"),
        ({"bias": torch.ones(6, device="meta")}, ValueError, "bias is on meta"),
        ({"activation": "tanh"}, ValueError, "one of 'relu', 'gelu'"),
        ({"b": B[:5], "activation": "silu_gate"}, ValueError, "N must be even"),
        ({"activation": "silu_gate", "out": torch.empty(4, 6)}, ValueError, r"shape \(4, 3\)"),
        ({"a": INT8, "b": INT8, "activation": "relu"}, ValueError, "floating-point output"),
        ({"a": INT8, "b": INT8, "scale_a": 2}, ValueError, "floating-point output"),
        ({"b": FP4}, TypeError, "sfb= alone, in torch.float8_e4m3fn for nvfp4"),
        ({"a": A.float(), "b": FP4, "sfb": BLOCKED}, TypeError, "with a in bfloat16 or float16"),
        ({"a": A.to(E4M3)}, TypeError, "quantised weights go in b"),
        ({"a": FP8, "b": FP8, "sfa": SCALES, "sfb": SCALES}, TypeError, "go in scale_a"),
        ({"b": FP4, "sfa": BLOCKED}, TypeError, "sfb= alone"),
        ({"b": B.to(E4M3), "sfb": BLOCKED}, TypeError, "as scale_a and scale_b"),
        ({"b": FP4, "sfb": BLOCKED, "btype": "mxfp4"}, TypeError, "not 'mxfp4'"),
        ({"a": A[:, :32], "b": FP4, "sfb": BLOCKED}, ValueError, "16 bytes a row"),
        ({"b": FP4.expand(3, 6, 32), "sfb": BLOCKED}, ValueError, r"shape \(3, 512\)"),
        ({"b": STACK, "ends": None}, TypeError, "ends must be an int32 array"),
        ({"b": STACK, "ends": [1, 2, 4]}, TypeError, "ends must be a torch"),
        ({"b": STACK, "ends": torch.tensor([1, 2, 4])}, TypeError, "torch.int32"),
        ({"b": STACK, "ends": ends_on("cpu", 0, 1, 2, 4)}, ValueError, r"shape \(3,\)"),
        ({"ends": ends_on("cpu", 4)}, ValueError, r"b of shape \(G, N, K\)"),
    ],
)
def test_bad_input_is_explained(arguments, error, message):
    with pytest.raises(error, match=message):
        (grouped_gemm if "ends" in arguments else gemm)(**{"a": A, "b": B} | arguments)
