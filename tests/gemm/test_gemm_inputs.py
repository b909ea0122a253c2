"""What gemm() accepts: views, other array types, streams, graphs; and what it refuses."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor

from ssblast_gemm.gemm import DTYPES, emit_kernel, gemm, quantize, to_blocked
from ssblast_gemm.gemm.diagnostics.samples import random_sample
from tests.support.operands import awkward_views

pytestmark = pytest.mark.timeout(120)


@pytest.mark.parametrize("name", ["f16", "tf32", "s8", "e4m3", "e3m2", "nvfp4", "mxfp8"])
@pytest.mark.parametrize("k", [64, 204])
def test_views_give_what_aligned_copies_give(device, name, k):
    sample = random_sample(name, 64, 70, k, device, integers=True)
    views = zip(awkward_views(sample.a), reversed(awkward_views(sample.b)), strict=True)
    for a, b in views:
        assert sample.error_ratio(gemm(**sample.arguments | {"a": a, "b": b})) == 0, a.stride()


def test_broadcast_and_lazily_negated_operands(device):
    row = torch.arange(32.0, device=device)
    negated = torch.complex(row, row).reshape(1, 32).conj().imag
    column = row.reshape(32, 1).expand(32, 32)
    for a in [row.expand(5, 32), column, negated, row.unfold(0, 8, 4)]:
        b = torch.ones(3, a.shape[1], device=device)
        assert torch.equal(gemm(a, b).double(), a.double() @ b.double().T)
    ones = torch.ones(32, 8, device=device)
    assert torch.equal(gemm(ones, ones, scale_a=negated), -8 * column)
    out = torch.zeros(32, 32, dtype=torch.complex64, device=device).conj().imag
    assert (gemm(ones, ones, out=out) == 8).all()


def test_block_scales_may_be_strided_or_longer_than_needed(device):
    sample = random_sample("mxfp4", 130, 70, 128, device, integers=True)
    sfa = sample.sfa.view(torch.uint8).repeat_interleave(2)[::2].view(sample.sfa.dtype)
    sfb = sample.sfb.view(torch.uint8).repeat(2).reshape(-1, 16).view(sample.sfb.dtype)
    assert sample.error_ratio(gemm(sample.a, sample.b, sfa, sfb)) == 0


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("rows", [129, 256, 384])
@pytest.mark.parametrize("k", [128, 256, 384])
def test_the_scales_of_a_longer_k_are_refused(name, rows, k):
    whole, short = (random_sample(name, rows, rows, length, "cpu") for length in (512, k))
    cut = whole.a.view(torch.uint8)[:, : DTYPES[name].columns(k)]
    for bits in (cut, cut.clone(memory_format=torch.contiguous_format), cut.contiguous()[:129]):
        a = bits.view(whole.a.dtype)
        with pytest.raises(ValueError, match=r"sfa holds \d+ scales, .* cut along K"):
            gemm(a, a, whole.sfa, whole.sfa)
        with pytest.raises(ValueError, match="sfb holds"):
            gemm(short.a, a, short.sfa, whole.sfa)


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_surplus_scales_that_follow_the_operands_own_are_taken(device, name):
    sample = random_sample(name, 512, 256, 256, device, integers=True)
    whole = gemm(**sample.arguments)
    for rows in (100, 256, 300):
        assert torch.equal(gemm(sample.a[:rows], sample.b, sample.sfa, sample.sfb), whole[:rows])
    for spare in (16, 512):
        padded = torch.cat([sample.sfb.view(torch.uint8)] * 2)[: len(sample.sfb) + spare]
        assert torch.equal(
            gemm(sample.a, sample.b, sample.sfa, padded.view(DTYPES[name].sf)), whole
        )


def test_scales_for_more_rows_than_follow_a_view_are_refused():
    sample = random_sample("mxfp8", 512, 8, 256, "cpu")
    with pytest.raises(ValueError, match="sfa holds"):
        gemm(sample.a[256:], sample.b, sample.sfa, sample.sfb)


@pytest.mark.parametrize("axis", range(3))
def test_one_size_limit_holds_for_gemm_and_emit_kernel(tmp_path, axis):
    def operands(size):
        m, n, k = (size if i == axis else 1 for i in range(3))
        return [torch.empty(rows, k, dtype=torch.int8, device="meta") for rows in (m, n)]

    largest, file = 2**31 - 1024, tmp_path / "k"
    assert gemm(*operands(largest)).numel() == (largest if axis < 2 else 1)
    assert str(largest) in emit_kernel(*operands(largest), file=file)[0]
    sizes = {name: largest + 1 if i == axis else 1 for i, name in enumerate("mnk")}
    for call in (
        lambda: gemm(*operands(largest + 1)),
        lambda: emit_kernel(*operands(largest + 1), file=file),
        lambda: emit_kernel(**sizes, atype="s8", file=file),
    ):
        with pytest.raises(ValueError, match=f"to {largest}, not"):
            call()


@pytest.mark.parametrize("name", ["f16", "nvfp4"])
def test_a_repeated_call_sees_new_values_and_leaves_old_results(device, name):
    samples = [random_sample(name, 70, 40, 100, device, seed, integers=True) for seed in range(4)]
    reused = random_sample(name, 70, 40, 100, device).arguments
    results = []
    for sample in 3 * samples:
        for argument, tensor in reused.items():
            if isinstance(tensor, torch.Tensor):
                tensor.view(torch.uint8).copy_(sample.arguments[argument].view(torch.uint8))
        gemm(**reused)  # freed at once, so the next call has the same addresses
        results.append(gemm(**reused))
    assert all(s.error_ratio(r) == 0 for s, r in zip(3 * samples, results, strict=True))


def test_one_address_may_hold_different_operands_in_turn(device):
    square = torch.randint(-3, 4, (32, 32), device=device).float()
    out = torch.empty(32, 32, device=device)
    for _ in range(2):
        for a, alpha in [(square, 1), (square.T, 1), (square, 2), (square[:, :16], 1)]:
            expected = alpha * a.double() @ a.double().T
            assert torch.equal(gemm(a, a, out=out, alpha=alpha).double(), expected)
            scale = square[:1, 0].expand(32)
            assert torch.equal(gemm(a, a, scale_a=scale, alpha=alpha).double(), scale * expected)
        square += 1


def test_out_may_overlap_the_operands(device):
    matrix = torch.randint(-3, 4, (512, 512), device=device).float()
    expected = matrix.double() @ matrix.double().T * matrix[:, :1].double()
    assert torch.equal(gemm(matrix, matrix, out=matrix, scale_a=matrix[:, 0]).double(), expected)


@pytest.mark.parametrize("shape", [(0, 5, 64), (5, 0, 64), (0, 0, 0)])
@pytest.mark.parametrize("name", ["f16", "e2m3", "nvfp4"])
def test_an_empty_product_is_empty(device, name, shape):
    result = gemm(**random_sample(name, *shape, device).arguments)
    assert result.shape == shape[:2] and result.dtype == DTYPES[name].out


def test_no_gradient_is_recorded_and_autograd_sees_the_write(device):
    a = torch.ones(8, 8, device=device, requires_grad=True)
    out = torch.ones(8, 8, device=device)
    loss = (a * out).sum()
    with pytest.warns(UserWarning, match="no gradient"):
        assert not gemm(a, a).requires_grad
        gemm(a, a, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert (gemm(a, a, out=torch.empty(8, 8, device=device)) == 8).all()


@pytest.mark.parametrize("name", ["a", "b", "scale_a", "scale_b"])
def test_a_dropped_gradient_draws_a_warning_on_a_repeated_call_too(device, name):
    arguments = {key: torch.ones(8, 8, device=device) for key in ("a", "b", "out")}
    arguments |= {key: torch.ones(8, device=device) for key in ("scale_a", "scale_b")}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        gemm(**arguments)
        arguments[name].requires_grad_()
        with torch.no_grad():
            gemm(**arguments)
    with pytest.warns(UserWarning, match=rf"to {name}; .*torch\.no_grad") as caught:
        assert (gemm(**arguments) == 8).all()
    assert [warning.filename for warning in caught] == [__file__]


def test_an_out_that_autograd_follows_is_refused_and_left_alone(device):
    a, leaf = torch.ones(8, 8, device=device), torch.ones(8, 8, device=device, requires_grad=True)
    for out in (leaf, 2 * leaf, leaf.T):
        before = out.detach().clone()
        with pytest.raises(ValueError, match="out requires a gradient"):
            gemm(a, a, out=out)
        assert torch.equal(out, before)
    with torch.no_grad():
        assert (gemm(a, a, out=leaf) == 8).all()
    with pytest.raises(ValueError, match="out requires a gradient"):
        gemm(a, a, out=leaf)  # The same call, which is now remembered.


def test_compiled_code_warns_and_refuses_alike():
    a, leaf = torch.ones(8, 8), torch.ones(8, 8, requires_grad=True)
    torch.compiler.reset()
    whole = torch.compile(lambda x: gemm(a, x, alpha=2**100), fullgraph=True, backend="aot_eager")
    with pytest.warns(UserWarning, match="no gradient flows from this product to b"):
        assert (whole(leaf) == 2.0**103).all()
    with pytest.raises(ValueError, match="out requires a gradient"):
        torch.compile(lambda x: gemm(a, a, out=2 * x), backend="aot_eager")(leaf)


@pytest.mark.parametrize("factor", [10**30, -(2**63), Fraction(10**40, 10**10), np.uint64(2**63)])
def test_a_large_factor_of_any_real_type(device, factor):
    a, out = torch.ones(1, 1, device=device), torch.ones(1, 1, device=device)
    assert gemm(a, a, out=out, alpha=factor, beta=factor).item() == np.float32(2 * float(factor))


def test_fake_tensors_launch_nothing():
    with FakeTensorMode():
        a = torch.empty(3, 64, device="cuda")
        packed, scales = quantize(a, "mxfp4")
        result = gemm(packed, packed, to_blocked(scales), to_blocked(scales))
    assert (result.shape, result.dtype, result.is_cuda) == ((3, 3), torch.bfloat16, True)


@pytest.mark.parametrize(("name", "expected"), [("b", 14), ("scale_a", 14), ("bias", 10)])
def test_any_array_may_be_a_wrapped_tensor(device, name, expected):
    shapes = {"a": (3, 4), "b": (2, 4), "scale_a": (3,), "bias": (2,)}
    arrays = {key: torch.ones(shape, device=device) for key, shape in shapes.items()}
    arrays["bias"] *= 2
    arrays[name] = TwoTensor(arrays[name], 3 * arrays[name])
    result = gemm(**arrays)
    assert (result.a == 6).all() and (result.b == expected).all()


def test_out_may_have_been_made_in_inference_mode(device):
    with torch.inference_mode():
        out = torch.ones(2, 2, device=device)
    a = torch.ones(2, 3, device=device)
    assert (gemm(a, a, out=out, beta=1) == 4).all()
    assert not gemm(a, a).is_inference()


def test_meta_tensors_give_a_meta_result():
    a = torch.empty(3, 8, dtype=torch.int8, device="meta")
    result = gemm(a, a[:2])
    assert (result.shape, result.dtype, result.is_meta) == ((3, 2), torch.int32, True)


@pytest.mark.parametrize(
    "dtype", [np.float16, np.float32, ">f4", np.int8, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]
)
def test_numpy_in_numpy_out(dtype):
    values = np.random.default_rng(0).integers(-3, 4, (9, 20))
    a = values.astype(dtype)
    a.flags.writeable = False
    result = gemm(a[::-1, ::-1], a[:4])
    assert isinstance(result, np.ndarray)
    np.testing.assert_array_equal(result, values[::-1, ::-1] @ values[:4].T)


def test_bfloat16_may_be_big_endian():
    a = np.arange(4).reshape(2, 2).astype(ml_dtypes.bfloat16)
    swapped = a.view("u2").byteswap().view(a.dtype.newbyteorder())
    gemm(swapped, a, out=swapped)
    assert swapped.view("u2").byteswap().view(a.dtype).tolist() == [[1, 3], [3, 13]]


def test_a_numpy_out_is_written_in_place():
    a = np.arange(12, dtype=np.float32).reshape(3, 4)
    for out in [np.ones((3, 6), "f")[:, ::2], np.ones((3, 3), "f")[::-1], np.ones((3, 3), ">f4")]:
        assert gemm(a, a, out=out, beta=1) is out
        np.testing.assert_array_equal(out, a @ a.T + 1)
    assert gemm(a, a, out_dtype=np.float16).dtype == np.float16


@pytest.mark.parametrize("name", ["bf16", "e2m1", "nvfp4"])
def test_torch_compile_keeps_one_graph(device, name):
    def layer(a, b, sfa, sfb, atype, btype):
        first = gemm(a, b, sfa, sfb, atype=atype, btype=btype, alpha=2, out_dtype=torch.float32)
        total = first + 1
        gemm(a, b, sfa, sfb, total, atype, btype, beta=-1)
        return first, total

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for m in (24, 40, 200):  # the later ones are traced with a symbolic M
        arguments = random_sample(name, m, 16, 64, device, integers=True).arguments
        assert all(map(torch.equal, compiled(**arguments), layer(**arguments)))


def test_threads_may_call_at_once(device):
    def worst_error(seed):
        sample = random_sample("mxfp4", 130, 70, 128, device, seed, integers=True)
        return max(sample.error_ratio(gemm(**sample.arguments)) for _ in range(5))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(worst_error, range(8))) == [0] * 8


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["bf16", "nvfp4"])
def test_the_current_stream_is_used(name):
    sample = random_sample(name, 256, 256, 256, integers=True)
    late = torch.zeros_like(sample.a.view(torch.uint8))
    gemm(**sample.arguments)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        late.copy_(sample.a.view(torch.uint8))
        result = gemm(**sample.arguments | {"a": late.view(sample.a.dtype)})
    torch.cuda.synchronize()
    assert sample.error_ratio(result) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["bf16", "e3m2", "nvfp4"])
@pytest.mark.parametrize("shape", [(250, 130, 100), (8, 256, 8192)])
def test_a_captured_graph_replays_on_new_values(name, shape):
    first, second = (random_sample(name, *shape, seed=seed, integers=True) for seed in (0, 1))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = gemm(**first.arguments)
    for argument, tensor in first.arguments.items():
        if isinstance(tensor, torch.Tensor):
            tensor.view(torch.uint8).copy_(second.arguments[argument].view(torch.uint8))
    graph.replay()
    assert second.error_ratio(result) == 0


@pytest.mark.gpu
def test_cupy_in_cupy_out_on_its_stream():
    cupy = pytest.importorskip("cupy")
    values = np.random.default_rng(0).integers(-3, 4, (130, 72))
    source, busy = cupy.asarray(values, cupy.float16), cupy.ones(2**26)
    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(10):
            a = cupy.zeros_like(source)
            for _ in range(10):
                busy *= 1
            a += source
            result, out = gemm(a[::-1], a), cupy.ones((130, 130), cupy.float32)[::-1]
            assert gemm(a, a, out=out, beta=1) is out
            assert isinstance(result, cupy.ndarray)
            np.testing.assert_array_equal(result.get(), values[::-1] @ values.T)
            np.testing.assert_array_equal(out.get(), values @ values.T + 1)


@pytest.mark.gpu
def test_an_output_past_two_to_the_31_elements():
    n = 46_400
    if torch.cuda.mem_get_info()[0] < 3 * n * n:
        pytest.skip("needs 6.5 GB of free GPU memory")
    sample = random_sample("bf16", n, n, 16, integers=True)
    out = torch.full((n, n), torch.nan, dtype=torch.bfloat16, device="cuda")
    assert sample.error_ratio(gemm(**sample.arguments, out=out)) == 0


@pytest.mark.gpu
def test_operands_on_different_devices_are_refused():
    with pytest.raises(ValueError, match="a is on cuda:0 but b is on cpu"):
        gemm(torch.ones(8, 8, device="cuda:0"), torch.ones(8, 8))


A, B = torch.ones(4, 64, dtype=torch.float16), torch.ones(6, 64, dtype=torch.float16)
INT8 = torch.ones(4, 64, dtype=torch.int8)
FP4, UNBLOCKED = quantize(A, "nvfp4")
BLOCKED = to_blocked(UNBLOCKED)
READ_ONLY = np.broadcast_to(np.zeros((4, 6), np.float32), (4, 6))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"a": None}, TypeError, "a must be a torch, CuPy or NumPy array"),
        ({"a": A[0]}, ValueError, r"shape \(M, K\)"),
        ({"b": B.T}, TypeError, "pass b.T"),
        ({"b": B[:, :32]}, ValueError, r"not \(4, 64\) and \(6, 32\)"),
        ({"a": A.double(), "b": B.double()}, TypeError, "float64"),
        ({"a": A.to_sparse()}, TypeError, "dense"),
        ({"a": np.ma.masked_array(A.numpy())}, TypeError, "masked"),
        ({"atype": "bf16"}, TypeError, "a must be torch.bfloat16"),
        ({"a": INT8.byte(), "b": INT8.byte()}, TypeError, "atype="),
        ({"a": FP4, "b": FP4, "sfa": BLOCKED}, TypeError, "both sfa and sfb"),
        ({"a": FP4, "b": FP4, "atype": "nvfp4"}, TypeError, "pass its scales"),
        ({"a": FP4, "b": FP4, "sfa": BLOCKED, "sfb": UNBLOCKED}, ValueError, "sfb must hold 512"),
        ({"a": FP4, "b": FP4, "sfa": BLOCKED, "sfb": A}, TypeError, "sfb must be torch.float8"),
        ({"out": torch.empty(6, 4)}, ValueError, r"shape \(4, 6\)"),
        ({"out": torch.empty(4, 6).double()}, ValueError, "must be one of torch.float32"),
        ({"out": torch.empty(4, 6), "out_dtype": torch.float16}, ValueError, "out_dtype is"),
        ({"out": torch.empty(6).expand(4, 6)}, ValueError, "share memory"),
        ({"out": torch.empty(12).unfold(0, 6, 2)}, ValueError, "share memory"),
        ({"out": READ_ONLY}, ValueError, "read-only"),
        ({"out_dtype": torch.int32}, ValueError, "must be one of"),
        ({"beta": 1}, ValueError, "pass out="),
        ({"alpha": torch.ones(1)}, TypeError, "scale_a"),
        ({"alpha": 10**5000}, ValueError, "alpha is used as a float32"),
        ({"alpha": Fraction(10**400, 3)}, ValueError, "alpha is used as a float32"),
        ({"beta": -1e39, "out": torch.ones(4, 6)}, ValueError, "beta is used as a float32"),
        ({"a": INT8, "b": INT8, "alpha": 10**30}, ValueError, "32-bit integer"),
        ({"a": INT8, "b": INT8, "alpha": 0.5}, ValueError, "32-bit integer"),
        ({"a": INT8, "b": INT8, "scale_a": torch.ones(1)}, ValueError, "out_dtype=torch.float32"),
        ({"scale_a": [2.0]}, TypeError, "scale_a must be a torch"),
        ({"scale_a": torch.ones(4).double()}, TypeError, "torch.float32"),
        ({"scale_b": torch.ones(4)}, ValueError, r"one per row \(6,\)"),
    ],
)
def test_bad_input_is_explained(arguments, error, message):
    with pytest.raises(error, match=message):
        gemm(**{"a": A, "b": B} | arguments)


def test_a_dropped_tangent_draws_a_warning(device):
    a = torch.ones(32, 32, dtype=torch.float16, device=device)
    with forward_ad.dual_level(), pytest.warns(UserWarning, match="no gradient flows .* to b"):
        gemm(a, forward_ad.make_dual(a, a))


def test_vmap_gives_the_batch(device):
    a = torch.arange(3.0, device=device).half()[:, None, None].expand(3, 32, 32).contiguous()
    assert torch.equal(torch.vmap(lambda each: gemm(each, a[1]))(a).float(), 32 * a.float())
