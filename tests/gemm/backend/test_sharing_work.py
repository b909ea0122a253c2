"""Hopper's ways to keep every SM busy: stream-K for the last wave, and ping-pong."""

import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ssblast_gemm.gemm import gemm
from ssblast_gemm.gemm.backend.geometry import plan_gemm, plan_launch
from ssblast_gemm.gemm.backend.prepared import prepare_gemm
from ssblast_gemm.gemm.descriptors.records import GemmDesc, LaunchSpec
from ssblast_gemm.gemm.families import FAMILIES
from ssblast_gemm.gemm.selection.cost_model import WITH_WORKSPACE, Limits, ranked, select
from ssblast_gemm.gemm.selection.stream_k import divide_last_wave
from ssblast_gemm.gemm.selection.targets import arch_target, device_target
from ssblast_gemm.gemm.tuning import configs, tuner
from tests.support.emulator import emulated_gpu
from tests.support.operands import Product

pytestmark = pytest.mark.timeout(120, method="thread")

HOPPER = arch_target("sm_90a")
#: Its 448 large tiles fill 3.4 waves of an H100.
UNEVEN = GemmDesc("bf16", 7168, 2048, 16384)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, force_family):
    if request.param == "cuda":
        force_family("hopper")
    with emulated_gpu(sm_count=24) if request.param == "cpu" else contextlib.nullcontext():
        yield request.param


def kernels_of(product, tile, ping_pong):
    """Lists the tile's fastest binary in each of its cluster shapes."""
    fitting = [
        kernel
        for kernel in FAMILIES["hopper"].kernels(product.desc.types)
        if (kernel.tile_m, kernel.tile_n, kernel.ping_pong) == (*tile, ping_pong)
    ]
    return [kernel for kernel in fitting if kernel.boxes == fitting[0].boxes]


def streamed_plan(product, kernel, teams, tails):
    """Gives tails of one step to the last wave, whose K is too short for them to pay."""
    desc, target = product.desc, device_target(0)
    plan = plan_launch(LaunchSpec(kernel, swizzle=2), desc, target, WITH_WORKSPACE)
    down = -(-desc.m // (kernel.tile_m * kernel.cluster_m))
    tiles = desc.members * down * -(-desc.n // (kernel.tile_n * kernel.cluster_n))
    assert kernel.streams and tiles % teams
    schedule = plan.schedule._replace(streamed=tiles % teams, tails=tails, tail_steps=1)
    grid = min(teams, tiles + schedule.streamed * tails) * plan.cluster
    return plan._replace(grid=grid, schedule=schedule)


@pytest.mark.parametrize(
    ("dtype", "tile", "ping_pong", "options"),
    [
        ("bf16", (128, 256), False, {"out": "bf16", "bias": "bf16"}),
        ("s8", (128, 224), False, {"alpha": 3, "beta": 1}),
        ("f16", (128, 192), True, {"beta": 1, "scales": ("row", "row")}),
        ("bf16", (128, 128), True, {"out": "bf16", "stacking": "batch"}),
        ("tf32", (128, 160), True, {}),
        ("bf16", (128, 176), True, {}),
    ],
)
def test_a_streamed_last_wave_is_exact(device, dtype, tile, ping_pong, options):
    """With 5 teams, whole waves come first and a team takes several tails. With 11, some idle."""
    product = Product(device, dtype, 270, 328, 600, **options)
    for kernel, teams, tails in zip(
        kernels_of(product, tile, ping_pong), (5, 11, 5), (3, 1, 2), strict=True
    ):
        plan = streamed_plan(product, kernel, teams, tails)
        prepared = prepare_gemm(0, plan, product.arguments)
        for _ in range(2):
            product.launch(prepared)
            assert product.wrong_elements() == 0, plan.schedule


@pytest.mark.parametrize("k", [40, 600])
def test_ping_pong_takes_any_number_of_tiles_and_steps(device, k):
    product = Product(device, "bf16", 270, 328, k, out="bf16", stacking="batch")
    for kernel in kernels_of(product, (128, 128), True):
        for sm_limit in (2, 14):
            product.check(LaunchSpec(kernel, swizzle=2), sm_limit=sm_limit)


@pytest.mark.parametrize("dtype", ["bf16xnvfp4", "f16xmxfp4"])
def test_weights_in_ping_pong_take_an_odd_number_of_steps(device, dtype):
    """Five steps in four splits leave some halves of the warps with no step at all."""
    product = Product(device, dtype, 13, 600, 640)
    kernel = kernels_of(product, (16, 128), True)[0]
    product.check(LaunchSpec(kernel), sm_limit=2)
    product.check(LaunchSpec(kernel, splits=4))


@settings(derandomize=True, deadline=None, max_examples=500, database=None)
@given(st.integers(1, 132), st.integers(0, 131), st.integers(1, 5000))
def test_every_share_has_a_step_and_the_workspace_is_bounded(teams, tiles, steps):
    streamed, tails, tail_steps, duration = divide_last_wave(tiles % teams, teams, steps)
    assert duration <= steps
    if streamed:
        assert streamed == tiles % teams
        assert tails >= 1 and tail_steps >= 1 and steps - tails * tail_steps >= 1
        assert streamed * tails <= 2 * teams


def test_only_a_launch_with_a_workspace_streams():
    spec = select(UNEVEN, HOPPER, WITH_WORKSPACE)
    assert 0 < plan_launch(spec, UNEVEN, HOPPER, WITH_WORKSPACE).tail_bytes < 36e6
    assert plan_launch(spec, UNEVEN, HOPPER, Limits()).tail_bytes == 0
    assert plan_gemm(UNEVEN, HOPPER).tail_bytes == 0


def test_a_tuning_file_keeps_ping_pong_beside_the_kernel():
    desc = GemmDesc("f16", 12288, 3072, 3072)
    spec = next(s for s in ranked(desc, HOPPER, WITH_WORKSPACE) if s.kernel.ping_pong)
    configs.add(configs.user_path(), configs.Tuned(HOPPER.model, desc, spec._replace(measured=1.0)))
    assert '}, "ping_pong": true' in configs.user_path().read_text()
    assert tuner.known_spec(desc, HOPPER) == spec._replace(measured=1.0)


@pytest.mark.gpu
def test_stream_k_repeats_bit_for_bit_in_graphs_and_beside_other_work(force_family, monkeypatch):
    force_family("hopper")
    monkeypatch.setenv(tuner.SETTING, "0")
    desc, target = UNEVEN._replace(k=8192), device_target(0)
    plan = plan_launch(tuner.known_spec(desc, target), desc, target, WITH_WORKSPACE)
    if not plan.schedule.streamed:
        pytest.skip("this shape fills the last wave of this GPU")
    a, b = (torch.randn(rows, desc.k, device="cuda").bfloat16() for rows in (desc.m, desc.n))
    first = gemm(a, b)
    torch.testing.assert_close(first, a.float() @ b.float().T, rtol=0, atol=0.05)
    graph, other = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        replayed = [gemm(a, b) for _ in range(2)]
    for _ in range(5):
        other.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(other):
            beside = gemm(a, b)
        graph.replay()
        torch.cuda.synchronize()
        assert all(torch.equal(first, each) for each in (beside, *replayed))
