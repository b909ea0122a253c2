"""Stored files still open. Those in released/ are as each version wrote them: never edit them."""

import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from ssblast_gemm import linalg, run_kernel
from ssblast_gemm.gemm.descriptors.records import GemmDesc, KernelDesc, LaunchSpec
from ssblast_gemm.gemm.diagnostics.samples import random_sample
from ssblast_gemm.gemm.emit import run
from ssblast_gemm.gemm.emit.source_text import Tag
from ssblast_gemm.gemm.selection.targets import arch_target
from ssblast_gemm.gemm.tuning import configs
from ssblast_gemm.gemm.tuning.tuner import known_spec, needs_tuning

RELEASED = Path(__file__).with_name("released")
TUNED = RELEASED / "ssblast_gemm_tuned_v1.json"

needs_nvcc = pytest.mark.skipif(run.find_nvcc() is None, reason="needs nvcc")


@pytest.mark.parametrize(
    ("arch", "model", "desc", "launch"),
    [
        (
            "sm_90a",
            "NVIDIA H200",
            GemmDesc("e4m3", 4096, 4096, 4096, "bf16", scales_along_k=True),
            "hopper 256×128, 4 stages, cluster 2×1, swizzle 4",
        ),
        (
            "sm_89",
            "NVIDIA GeForce RTX 4090",
            GemmDesc("f16", 16, 4096, 16384, tma_output=False, accumulates=True),
            "ada 64×64, 4 stages, K in 2 splits, swapped, swizzle 4",
        ),
    ],
)
def test_a_version_1_tuning_file_is_obeyed(tmp_path, monkeypatch, arch, model, desc, launch):
    shutil.copy(TUNED, tmp_path)
    monkeypatch.setenv("SSBLAST_GEMM_CONFIGS", str(tmp_path))
    target = arch_target(arch)._replace(model=model)
    assert known_spec(desc, target).describe() == launch
    assert not needs_tuning(desc, target)


def test_a_result_from_before_its_tile_could_split_k_is_obeyed(tmp_path, monkeypatch):
    desc, target = GemmDesc("bf16", 4096, 4096, 4096), arch_target("sm_100a")
    kernel = KernelDesc("blackwell", 128, 128, 128, 6, 4, 2, boxes=1, max_splits=1)
    monkeypatch.setenv("SSBLAST_GEMM_CONFIGS", str(tmp_path))
    spec = LaunchSpec(kernel, swizzle=4, measured=1e-4)
    configs.add(configs.user_path(), configs.Tuned(target.model, desc, spec))
    assert known_spec(desc, target).describe() == "blackwell 128×128, 6 stages, swizzle 4"


def test_it_is_written_back_byte_for_byte(tmp_path):
    configs.write(tmp_path / "copy.json", configs.read(TUNED))
    assert (tmp_path / "copy.json").read_bytes() == TUNED.read_bytes()


def test_version_1_pickles_solve_as_they_did():
    stored = pickle.loads((RELEASED / "factors_v1.pickle").read_bytes())
    x, report = stored["numpy"].solve([6, 8], return_report=True)
    assert (x.tolist(), report.precision) == ([1, 2], "fp16x2")
    x, report = stored["torch"].solve([3, 0], return_report=True)
    torch.testing.assert_close(x, torch.tensor([[2, 1j]], dtype=torch.complex128))
    assert (report.device, report.attempts[0].method) == ("cpu", "Cholesky")
    x = linalg.lu_solve(stored["linalg"], np.float32([6, 8]))
    assert (x.tolist(), x.dtype) == ([1, 2], np.float32)


@pytest.fixture
def emitted(tmp_path):
    with zipfile.ZipFile(RELEASED / "emitted_v1.zip") as archive:
        archive.extractall(tmp_path)
    return tmp_path / "k.cu"


def test_a_version_1_kernel_says_what_it_computes(emitted):
    assert run.read_tag(emitted) == Tag("f16", 70, 40, 100, "sm_75")


@needs_nvcc
def test_it_builds_and_has_the_entry_points_that_run_kernel_calls(emitted):
    library = run._library(emitted, run.read_pair(emitted), run.read_tag(emitted))
    library.multiply(16, 16, 8, None)
    assert library.last_error() == b"c must start on a 16-byte boundary"


@pytest.mark.gpu
@needs_nvcc
def test_it_runs(emitted):
    sample = random_sample("f16", 70, 40, 100, integers=True)
    assert torch.equal(
        run_kernel(emitted, sample.a, sample.b), sample.a.float() @ sample.b.float().T
    )
