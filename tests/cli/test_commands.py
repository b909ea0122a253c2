import re
import shutil
from pathlib import Path

import pytest

import ssblast_gemm as sg
from ssblast_gemm import detect
from ssblast_gemm.cli import kernels
from ssblast_gemm.gemm.diagnostics.selftest import Check
from ssblast_gemm.gemm.tuning import configs

COMMANDS = ["demo", "solve", "info", "selftest", "prebuild", "tune", "bench", "emit", "run"]
needs_nvcc = pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(detect, "gpu_count", lambda: 0)
    monkeypatch.setattr(detect, "gpu_problem", lambda index=0: None)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_option_is_documented(cli, command):
    assert command in cli.succeeds("")[0]
    manual = (Path(__file__).parents[2] / "docs" / "cli.md").read_text(encoding="utf-8")
    options = set(re.findall(r"--[a-z-]+", cli.succeeds(f"{command} --help")[0]))
    assert {option for option in options if option not in manual} == set()


def test_version(cli):
    assert cli.succeeds("--version")[0] == f"ssblast-gemm {sg.__version__}\n"


def test_demo_reports_two_solves_beside_float64(cli, device):
    out, _ = cli.succeeds(f"demo --size 300 --precision fp16x2 --device {device}")
    errors = [float(error) for error in re.findall(r"ms +backward error (\S+)", out)]
    assert len(errors) == 4
    assert max(errors) < 2e-15
    assert "fp16x2" in out


def test_demo_refuses_a_size_beyond_memory(cli):
    assert "bytes of memory" in cli.fails("demo --size 10000000 --device cpu")


@pytest.mark.parametrize("problem", [None, "NVRTC was not found"])
def test_info_describes_each_gpu(cli, monkeypatch, problem):
    gpu = detect.DeviceInfo("H100", (9, 0), 80 << 30, 132, 227 << 10, "13.0", problem)
    monkeypatch.setattr(detect, "gpu_count", lambda: 2)
    monkeypatch.setattr(detect, "gpu_problem", lambda index=0: None)
    monkeypatch.setattr(detect, "describe_gpu", lambda index: gpu)
    out, _ = cli.succeeds("info")
    for fact in ("cuda:1: H100", "80.0 GiB", "227 KiB", "e4m3", problem or "built for sm_90a"):
        assert fact in out


def test_an_unusable_gpu_is_explained(cli, monkeypatch, no_gpu):
    monkeypatch.setattr(detect, "gpu_problem", lambda index=0: "the driver is too old")
    assert "no GPU in use: the driver is too old" in cli.succeeds("info")[0]
    assert "using the CPU, since the driver is too old" in cli.succeeds("demo --size 8")[1]


@pytest.mark.parametrize("command", ["prebuild", "tune", "bench"])
def test_commands_that_need_a_gpu_say_so(cli, no_gpu, command):
    assert "needs an NVIDIA GPU" in cli.fails(command)


def test_selftest_passes(cli, device):
    out, _ = cli.succeeds(f"selftest --device {device}")
    assert {line.split()[0] for line in out.splitlines() if " ok " in line} == set(sg.DTYPES)


def test_selftest_fails_if_one_check_does(cli, monkeypatch):
    wrong = Check("bf16", (1, 1, 1), "reference", 7.0, False)
    monkeypatch.setattr(kernels, "selftest", lambda device: [wrong])
    status, out, _ = cli.run("selftest --device cpu")
    assert status == 1
    assert "7.000  FAILED" in out


def test_emit(cli, folder):
    out, _ = cli.succeeds("emit --dtype nvfp4 --shape 256 128 512")
    assert "smm_nvfp4_256_128_512 for sm_100a" in out
    assert (folder / "nvfp4_256_128_512.cuh").exists()
    cli.succeeds("emit --dtype e4m3xe5m2 --shape 64 64 64 --file out/k --arch sm_90a")
    assert "mm_e4m3xe5m2_64_64_64" in (folder / "out" / "k.cu").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("slove", "invalid choice"),
        ("emit --dtype bf16", "required: --shape"),
        ("emit --dtype fp5 --shape 1 1 1", "invalid choice"),
        ("emit --dtype bf16 --shape 1 0 1", "not a positive integer"),
        ("emit --dtype bf16 --shape 1 1 1 --arch hopper", "hopper"),
        ("run", "name the emitted file"),
        ("run --dtype s8 --shape 1 2 3", "s8_1_2_3.cu: No such file"),
        ("run k --dtype f16", "k.cu is for bf16 8 x 8 x 8"),
        ("run k.cu", "needs an NVIDIA GPU"),
    ],
)
def test_bad_input_is_one_line(cli, no_gpu, command, message):
    cli.succeeds("emit --dtype bf16 --shape 8 8 8 --file k --arch sm_80")
    assert message in cli.fails(command)


@pytest.mark.gpu
def test_bench(cli):
    out, _ = cli.succeeds("bench --dtype bf16 nvfp4 u8 --shape 256 256 256 --shape 3 130 64")
    rows = out.splitlines()[2:]
    assert [row.split()[0] for row in rows] == ["bf16", "bf16", "nvfp4", "nvfp4", "u8", "u8"]
    assert rows[0].endswith("x")
    assert rows[2].endswith("(cuBLAS in bf16)")


@pytest.mark.gpu
def test_a_wrong_result_is_not_timed(cli, monkeypatch):
    monkeypatch.setattr(kernels, "gemm", lambda out, **_: out.zero_())
    status, out, err = cli.run("bench --shape 64 64 64")
    assert (status, "bf16" in out) == (1, False)
    assert "bf16 64 x 64 x 64 is wrong" in err


@pytest.mark.gpu
def test_tune_saves_its_winner(cli, folder, monkeypatch):
    monkeypatch.setenv("SSBLAST_GEMM_CONFIGS", str(folder))
    out, _ = cli.succeeds("tune --dtype f16 --shape 512 512 512")
    assert "the winner first" in out
    assert len(configs.read(configs.user_path())) == 1


@needs_nvcc
@pytest.mark.gpu
def test_run_checks_and_times_an_emitted_file(cli, folder):
    product = "--dtype f16 --shape 256 256 256"
    cli.succeeds(f"emit {product} --arch {detect.describe_gpu(0).arch}")
    assert re.search(r"f16 +256 x 256 x 256 .*\dx$", cli.succeeds(f"run {product}")[0])

    with (folder / "f16_256_256_256.cu").open("a") as source:
        source.write("#error a slip\n")
    status, _, err = cli.run("run f16_256_256_256")
    assert status == 1
    assert "a slip" in err
