"""Shares that the GPU's kernels factor: on the emulator over gloo, and on one GPU over NCCL."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch

import ssblast_gemm as sg
from ssblast_gemm.solver import introduction, shared_backend
from ssblast_gemm.solver.factorization.lu import panel_columns
from ssblast_gemm.solver.planning.precisions import PRECISIONS
from tests.support.emulator import emulated_gpu
from tests.support.ranks import Ranks, own_rows
from tests.support.systems import assert_contract, normal, positive_definite


@pytest.fixture(scope="module")
def nccl_ranks(tmp_path_factory):
    started = Ranks(3, tmp_path_factory.mktemp("nccl"), "nccl")
    yield started
    started.close()


def factor_and_solve(group, a, b, counts, arch, **options):
    """Returns what the factors alone make of b, then x, and the report."""
    with contextlib.ExitStack() as stack:
        # Narrow blocks, so that a small matrix fills both slots several times.
        narrow = mock.patch.object(
            shared_backend,
            "gpu_block",
            lambda _, work, p: (2 + 2 * p.is_wide) * panel_columns(work),
        )
        stack.enter_context(narrow)
        if arch:
            gpu = stack.enter_context(emulated_gpu(arch))
            stack.enter_context(mock.patch.object(introduction, "describe", lambda _: gpu.info))
        rows = torch.from_numpy(own_rows(group, a, counts)).to("cpu" if arch else "cuda:0")
        factors = sg.distributed.factorize(rows, group=group, **options)
        x, report = factors.solve(b, return_report=True)
        return factors.precondition(b).numpy(force=True), x.numpy(force=True), report


def check(ranks, arch, precision, method, is_complex, counts):
    n = sum(counts)
    a, b = positive_definite(n, is_complex), normal(n, is_complex=is_complex)
    if method != "Cholesky":
        a += normal(n, n) / n
    if method == "LU":
        a = np.random.default_rng(0).permutation(a)
    options = {"precision": precision, "assume_a": "pos" if method == "Cholesky" else "gen"}
    rough, x, report = ranks.run(len(counts), factor_and_solve, a, b, counts, arch, **options)
    assert_contract(a, x, b)
    assert [attempt[:2] for attempt in report.attempts] == [(precision, method)]
    assert bool(report.kernels) == bool(PRECISIONS[precision].storage)
    # Refinement would make up for a missing update, so the factors are judged alone too.
    roundoff = max(PRECISIONS[precision].roundoff, 8 * 2.0 ** (-53 if "64" in precision else -99))
    allowed = min(16 * roundoff, 0.1) if "fp4" not in precision else 0.2
    assert np.linalg.norm(rough - x) < allowed * np.linalg.norm(x)


@pytest.mark.parametrize(
    ("arch", "precision", "method", "is_complex", "counts"),
    [
        ("sm_90a", "fp16x2", "LU", False, (380, 0, 270)),
        ("sm_90a", "fp8", "LU without pivoting", False, (300, 100)),
        ("sm_90a", "fp16x2", "Cholesky", False, (300, 330)),
        ("sm_90a", "int8x6", "Cholesky", True, (140, 90)),
        ("sm_90a", "fp64", "LU", False, (290, 70)),
    ],
)
def test_on_the_emulator(ranks, arch, precision, method, is_complex, counts):
    check(ranks, arch, precision, method, is_complex, counts)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("method", ["LU", "LU without pivoting", "Cholesky"])
@pytest.mark.parametrize("is_complex", [False, True])
def test_on_a_gpu(nccl_ranks, precision, method, is_complex):
    counts = (700, 0, 450) if is_complex else (600, 900)
    check(nccl_ranks, None, precision, method, is_complex, counts)
