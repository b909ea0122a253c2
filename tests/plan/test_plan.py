import math

import pytest

from ssblast_gemm.detect import DeviceInfo
from ssblast_gemm.detect.probe import kernel_problem
from ssblast_gemm.solver.planning.costs import Problem
from ssblast_gemm.solver.planning.plan import Method, Profile, best_case, gpu_is_faster, make_plan
from ssblast_gemm.solver.planning.precisions import FP64, PRECISIONS


def gpu(name, capability, sm_count, nvrtc=(13, 0)):
    problem = kernel_problem(capability, (13, 0), nvrtc, (capability,))
    return DeviceInfo(name, capability, 2**34, sm_count, 2**16, "13.0", problem)


CPU = DeviceInfo("CPU", (0, 0), 2**34, 8, kernel_problem="there is no GPU in use")
H100 = gpu("H100", (9, 0), 132)
GENERAL, DOMINANT = Profile(1e5, False), Profile(0.007, True)
LARGE = Problem(32768)


def precisions(device, problem=LARGE, profile=GENERAL, precision="auto"):
    return [
        rung.precision.name
        for rung in make_plan(device, problem, profile, PRECISIONS.get(precision)).rungs
    ]


@pytest.mark.parametrize(
    ("device", "general", "dominant"),
    [
        (CPU, "fp32", {"fp32"}),
        (gpu("GTX 1080", (6, 1), 20), "fp32", {"fp32"}),
        (gpu("NVIDIA GeForce GTX 1660 Ti", (7, 5), 24), "fp32", {"fp32"}),
        (gpu("RTX 2080", (7, 5), 46), "fp16x2", {"fp16"}),
        (gpu("A100", (8, 0), 108), "fp16x2", {"fp16"}),
        (gpu("RTX 3090", (8, 6), 82), "fp16x2", {"fp16"}),
        (gpu("RTX 4090", (8, 9), 128), "fp16x2", {"fp8"}),
        (H100, "fp16x2", {"fp8"}),
        (gpu("B200", (10, 0), 148), "fp16x2", {"mxfp8", "nvfp4"}),
        (gpu("RTX 5090", (12, 0), 170), "fp16x2", {"fp8"}),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_the_gpu_and_the_matrix_pick_the_format(device, general, dominant):
    assert precisions(device) == [general, "fp64", "fp64"]
    assert precisions(device, profile=DOMINANT)[0] in dominant
    assert make_plan(device, LARGE, GENERAL, None).reason


def test_without_nvrtc_the_library_factors_and_the_reason_gives_the_cure():
    plan = make_plan(gpu("H100", (9, 0), 132, nvrtc=None), LARGE, DOMINANT, None)
    assert plan.rungs[0].precision.name == "fp32"
    assert "NVRTC" in plan.reason and "cuda13" in plan.reason


@pytest.mark.parametrize("device", [CPU, H100])
@pytest.mark.parametrize("problem", [Problem(100), Problem(4096, columns=4096)])
def test_float64_serves_small_systems_and_many_right_hand_sides(device, problem):
    assert best_case(device, problem, None) is FP64
    assert precisions(device, problem, DOMINANT) == ["fp64", "fp64"]


def test_a_named_precision_is_first_and_rungs_that_cannot_pay_are_skipped():
    assert precisions(H100, precision="nvfp4") == ["nvfp4", "fp16x2", "fp64", "fp64"]
    assert precisions(H100, Problem(10), precision="fp8") == ["fp8", "fp64", "fp64"]
    assert make_plan(H100, LARGE, GENERAL, FP64).rungs[-1].methods == (Method.QR,)


def test_the_search_is_skipped_only_where_the_diagonal_leads():
    def methods(profile, problem=LARGE):
        return make_plan(H100, problem, profile, None).rungs[0].methods

    assert methods(DOMINANT) == (Method.UNPIVOTED, Method.PIVOTED)
    assert methods(Profile(math.inf, False)) == (Method.PIVOTED,)
    assert methods(DOMINANT, Problem(32768, is_positive=True)) == (Method.CHOLESKY, Method.SHIFTED)


def test_host_input_goes_to_the_gpu_once_that_repays_the_copy():
    assert not gpu_is_faster(H100, CPU, Problem(256), None)
    assert gpu_is_faster(H100, CPU, Problem(4096), None)


@pytest.mark.parametrize(
    ("problem", "profile", "precision", "standby"),
    [
        (LARGE, DOMINANT, "auto", {"fp16", "fp16x2"}),
        (LARGE, GENERAL, "auto", set()),
        (LARGE, DOMINANT, "fp8", set()),
        (Problem(4096), DOMINANT, "auto", set()),
    ],
)
def test_which_other_kernels_stand_by(problem, profile, precision, standby):
    assert {
        each.name for each in make_plan(H100, problem, profile, PRECISIONS.get(precision)).standby
    } == standby


def test_microscales_are_planned_for_only_where_they_run():
    b200 = gpu("B200", (10, 0), 148)
    assert (
        make_plan(b200, LARGE, DOMINANT, None, microscales=False).rungs[0].precision.widened is None
    )
    assert precisions(b200, LARGE._replace(is_complex=True), DOMINANT)[0] in ("fp8", "fp16")
