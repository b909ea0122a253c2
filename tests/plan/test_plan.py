import math

import pytest

from ssblast_gemm.detect import DeviceInfo
from ssblast_gemm.detect.probe import kernel_problem
from ssblast_gemm.solver import report
from ssblast_gemm.solver.planning.costs import Problem, Profile
from ssblast_gemm.solver.planning.forecast import Evidence, evidence_of
from ssblast_gemm.solver.planning.ladder import Ladder
from ssblast_gemm.solver.planning.methods import CHOLESKY, LU, QR, SHIFTED_CHOLESKY, UNPIVOTED_LU
from ssblast_gemm.solver.planning.plan import (
    Situation,
    best_case,
    cholesky_pays,
    gpu_is_faster,
    plan_after,
)
from ssblast_gemm.solver.planning.precisions import FP64, NARROW_DIGITS, PRECISIONS


def gpu(name, capability, sm_count, nvrtc=(13, 0)):
    problem = kernel_problem(capability, (13, 0), nvrtc, (capability,))
    return DeviceInfo(name, capability, 2**34, sm_count, 2**16, "13.0", problem)


CPU = DeviceInfo("CPU", (0, 0), 2**34, 8, kernel_problem="there is no GPU in use")
H100 = gpu("H100", (9, 0), 132)
GENERAL, DOMINANT = Profile(1e5, False), Profile(0.007, True)
LARGE = Problem(32768)


def plan_for(device, problem=LARGE, profile=GENERAL, precision="auto", **facts):
    return Ladder.planned(Situation(device, problem, profile, **facts), PRECISIONS.get(precision))


def after(device, failed, evidence, problem=LARGE):
    situation = Situation(device, problem, GENERAL).knowing(evidence)
    return plan_after(situation, PRECISIONS[failed], evidence.is_measured)


def precisions(device, problem=LARGE, profile=GENERAL, precision="auto"):
    """Lists what is tried on a matrix that fails in every low precision, and shows nothing."""
    names = [plan_for(device, problem, profile, precision).rungs[0].precision.name]
    while names[-1] != "fp64":
        evidence = evidence_of(None, problem.n, PRECISIONS[names[-1]], is_doomed=False)
        names.append(after(device, names[-1], evidence, problem)[0].precision.name)
    return names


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
        (gpu("RTX 5090", (12, 0), 170), "fp16x2", {"mxfp8", "nvfp4"}),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_the_gpu_and_the_matrix_pick_the_format(device, general, dominant):
    assert precisions(device)[0] == general
    assert precisions(device, profile=DOMINANT)[0] in dominant
    assert report.reason_for(plan_for(device))


def test_without_nvrtc_the_library_factors_and_the_reason_gives_the_cure():
    plan = plan_for(gpu("H100", (9, 0), 132, nvrtc=None), LARGE, DOMINANT)
    assert plan.rungs[0].precision.name == "fp32"
    assert "NVRTC" in report.reason_for(plan) and "cuda13" in report.reason_for(plan)


@pytest.mark.parametrize("device", [CPU, H100])
@pytest.mark.parametrize("problem", [Problem(100), Problem(4096, columns=4096)])
def test_float64_serves_small_systems_and_many_right_hand_sides(device, problem):
    assert best_case(device, problem, None).precision is FP64
    assert precisions(device, problem, DOMINANT) == ["fp64"]


@pytest.mark.parametrize("threads", [1, 2, 16, 64])
def test_more_threads_do_not_make_a_cpus_repeated_solves_worth_float32(threads):
    cpu = DeviceInfo("CPU", (0, 0), 2**34, threads, kernel_problem="there is no GPU in use")
    assert precisions(cpu, Problem(1500, solves=4)) == ["fp64"]


def test_a_named_precision_is_first_and_rungs_that_cannot_pay_are_skipped():
    assert precisions(H100, precision="nvfp4") == ["nvfp4", "fp16x2", "fp64"]
    assert precisions(H100, Problem(10), precision="fp8") == ["fp8", "fp64"]
    assert plan_for(H100, precision="fp64").rungs[-1].methods == (QR,)


def test_the_search_is_skipped_only_where_the_diagonal_leads():
    def methods(profile, problem=LARGE):
        return plan_for(H100, problem, profile).rungs[0].methods

    assert methods(DOMINANT) == (UNPIVOTED_LU, LU)
    assert methods(Profile(math.inf, False)) == (LU,)
    assert methods(DOMINANT, Problem(32768, is_positive=True)) == (CHOLESKY, SHIFTED_CHOLESKY)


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
        each.name for each in plan_for(H100, problem, profile, precision).rung.standby
    } == standby


def test_microscales_are_planned_for_only_where_they_run():
    b200 = gpu("B200", (10, 0), 148)
    assert plan_for(b200, LARGE, DOMINANT, microscales=False).rungs[0].precision.widened is None
    assert precisions(b200, LARGE._replace(is_complex=True), DOMINANT)[0] in ("fp8", "fp16")


RTX_4090 = gpu("RTX 4090", (8, 9), 128)


@pytest.mark.parametrize(
    ("device", "hardness", "expected"),
    [
        (H100, 2e6, {"int8x4", "int8x5"}),
        (H100, 1e8, {"int8x5"}),
        (H100, 1e13, {"fp64"}),
        (RTX_4090, 2e6, {"int8x4", "int8x5"}),
        (RTX_4090, 1e11, {"int8x6"}),
        (RTX_4090, 1e15, {"fp64"}),
        (gpu("B300", (10, 3), 148), 1e8, {"int8x5"}),
        (CPU, 2e6, {"fp64"}),
    ],
)
def test_a_measured_hardness_picks_the_digits(device, hardness, expected):
    failed = "fp16x2" if device.is_gpu else "fp32"
    assert after(device, failed, Evidence(hardness, True))[0].precision.name in expected


def test_an_unexplained_failure_goes_to_float64_unless_that_is_slow():
    assert precisions(H100) == ["fp16x2", "fp64"]
    assert precisions(RTX_4090) == ["fp16x2", "int8x6", "fp64"]


GEFORCES = [gpu("RTX 2080", (7, 5), 46), RTX_4090, gpu("RTX 5090", (12, 0), 170)]
COVARIANCE, KERNEL = Problem(16384, is_positive=True), Profile(55, True)


@pytest.mark.parametrize("device", GEFORCES, ids=lambda device: device.name)
@pytest.mark.parametrize("precision", ["auto", "int8x3"])
def test_a_geforce_puts_three_digits_on_a_float32_work_array(device, precision):
    ladder = plan_for(device, COVARIANCE, KERNEL, precision)
    assert (ladder.rung.precision.name, ladder.rung.precision.is_wide) == ("int8x3", False)
    assert "int8x3" in report.reason_for(ladder)


@pytest.mark.parametrize(
    "device",
    [CPU, H100, gpu("A100", (8, 0), 108), gpu("B200", (10, 0), 148), gpu("GTX 1660", (7, 5), 24)],
    ids=lambda device: device.name,
)
def test_other_devices_keep_three_digits_on_float64(device):
    assert plan_for(device, COVARIANCE, KERNEL, "int8x3").rung.precision.is_wide
    assert plan_for(device, COVARIANCE, KERNEL).rung.precision is not NARROW_DIGITS


def test_a_geforce_keeps_fp16x2_where_no_float64_work_array_could_follow():
    assert precisions(RTX_4090, COVARIANCE._replace(float64_fits=False), KERNEL)[0] == "fp16x2"


@pytest.mark.parametrize("device", GEFORCES, ids=lambda device: device.name)
@pytest.mark.parametrize(("n", "expected"), [(16384, "int8x3"), (26000, "fp16x2")])
def test_a_geforce_pivots_in_three_digits_where_they_repay_their_steps(device, n, expected):
    assert precisions(device, Problem(n))[0] == expected


@pytest.mark.parametrize("n", [600, 1024, 1900])
def test_a_moderate_covariance_starts_in_float64_on_hopper(n):
    covariance, problem = Profile(10.0, True), Problem(n, is_positive=True)
    rung = plan_for(H100, problem, covariance).rung
    assert (rung.precision, rung.is_blocked) == (FP64, True)
    assert cholesky_pays(Situation(H100, Problem(n), covariance))
    assert not cholesky_pays(Situation(H100, Problem(n), DOMINANT))
    assert plan_for(RTX_4090, problem, covariance).rung.precision is not FP64


def test_the_library_has_the_last_word_in_float64():
    rungs = plan_for(H100, precision="fp64").rungs
    assert [rung.is_blocked for rung in rungs] == [True, False, False]
    assert not any(rung.is_blocked for rung in plan_for(H100, Problem(200)).rungs)


def test_only_auto_watches_the_pivots():
    assert plan_for(H100).rungs[0].watch
    assert not plan_for(H100, precision="fp16x2").rungs[0].watch


def test_cholesky_is_guessed_where_it_saves_more_than_the_check_costs():
    assert cholesky_pays(Situation(H100, LARGE, Profile(40, True)))
    assert not cholesky_pays(Situation(H100, Problem(100), Profile(40, True)))


@pytest.mark.parametrize("n", [16384, 32768, 60000])
def test_a_cholesky_that_float32_has_failed_gets_a_spare_digit(n):
    problem, evidence = Problem(n, is_positive=True), Evidence(1e6, is_measured=True)
    assert after(H100, "fp16x2", evidence, problem)[0].precision.name == "int8x5"


@pytest.mark.parametrize(
    ("n", "facts", "expected"),
    [
        (2048, {}, "fp64"),
        (4096, {}, "fp64"),
        (8192, {}, "int8x6"),
        (16384, {}, "fp16x2"),
        (4096, {"is_guessed": True}, "fp16x2"),
        (4096, {"precision": "fp16x2"}, "fp16x2"),
    ],
)
def test_a_definite_matrix_with_near_rows_skips_float32(n, facts, expected):
    ladder = plan_for(
        H100, Problem(n, is_positive=True), Profile(30, True, has_near_rows=True), **facts
    )
    assert ladder.rung.precision.name == expected
    assert ("float32 may fail" in report.reason_for(ladder)) == (expected != "fp16x2")
