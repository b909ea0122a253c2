"""solve() among the caller's settings, streams, threads, processes and memory."""

import contextlib
import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import ssblast_gemm as sg
from benchmarks import families
from benchmarks.accuracy import errors
from ssblast_gemm.solver.dispatch import climb


def system(family, n, device, seed=0):
    a = families.make(family, n, device, seed)
    return a, a[:, : n // 2 + 1].sum(dim=1)


@contextlib.contextmanager
def setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
        assert read() == value
    finally:
        write(before)


def matmul_precision(value):
    return setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, value)


SETTINGS = {
    "TF32": lambda device: matmul_precision("high"),
    "bfloat16 products": lambda device: matmul_precision("medium"),
    "autocast": torch.autocast,
    "default dtype": lambda _: setting(
        torch.get_default_dtype, torch.set_default_dtype, torch.float64
    ),
    "default device": torch.device,
    "another default device": lambda _: torch.device("meta"),
    "inference mode": lambda _: torch.inference_mode(),
}


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("precision", ["fp16x2", "fp32"])
def test_the_callers_settings_neither_matter_nor_change(device, name, precision):
    a, b = system("gaussian", 300, device)
    expected, state = sg.solve(a, b, precision=precision), torch.get_rng_state()
    with SETTINGS[name](device):
        x = sg.solve(a, b, precision=precision)
    assert torch.equal(x, expected)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.gpu
def test_a_large_host_array_crosses_under_a_default_gpu():
    a, b = (each.numpy() for each in system("gaussian", 3000, "cpu"))
    with torch.device("cuda"):
        x = sg.solve(a, b, device="cuda")
    assert np.array_equal(x, sg.solve(a, b, device="cuda"))


def test_numpy_may_be_told_to_raise_on_underflow():
    growing = np.eye(40) - np.tril(np.ones((40, 40)), -1)
    growing[:, -1] = 1
    b, units = np.random.default_rng(0).standard_normal((40, 3)), np.array([1e-200, 1e200])
    calls = (
        lambda: sg.solve(growing, b, precision="fp16x2"),
        lambda: sg.lstsq(b[:, :2] * units, b[:, 2]),
    )
    for call in calls:
        with np.errstate(all="raise"):
            x = call()
        assert np.array_equal(x, call())


@pytest.mark.parametrize("n", [5, 700])
def test_results_may_be_changed_in_place_as_torchs_may(device, n):
    a, b = system("gaussian", n, device)
    with torch.no_grad():
        factors = sg.factorize(a)
        results = [sg.solve(a, b), sg.solve_ex(a, b)[0], sg.lstsq(a, b), factors.solve(b)]
        results += factors.precondition(b), *factors.slogdet()
    for result in results:
        assert result.mul_(torch.tensor(2.0, requires_grad=True)).requires_grad


def test_inside_a_compiled_function(device):
    a, b = system("gaussian", 20, device)
    doubled = torch.compile(lambda a, b: 2 * sg.solve(a, b), backend="eager")
    assert torch.equal(doubled(a, b), 2 * sg.solve(a, b))


def test_eight_threads_at_once(device):
    start = threading.Barrier(8)
    shared_a, _ = system("gaussian", 200, device)
    shared = sg.factorize(shared_a, precision="fp16x2")

    def work(seed):
        a, b = system("shifted", 200, device, seed)
        start.wait()
        own = errors(a, sg.solve(a, b, precision="mxfp8", fallback=False), b)
        return own["meets_contract"] and errors(shared_a, shared.solve(b), b)["meets_contract"]

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_nothing_keeps_the_matrix_alive(device):
    a, b = system("gaussian", 150, device)
    gc.disable()  # a reference cycle would hold gigabytes until the next collection
    try:
        result = sg.solve(a, b, precision="fp8", return_report=True)
        storage = weakref.ref(a.untyped_storage())
        del a
        assert storage() is None, result
    finally:
        gc.enable()


@pytest.mark.gpu
def test_a_hundred_calls_do_not_grow_memory():
    a, b = system("gaussian", 600, "cuda")
    held = []
    for _ in range(100):
        sg.solve(a, b, precision="fp16x2")
        held.append(torch.cuda.memory_allocated())
    assert max(held[2:]) <= held[1]


def test_a_matrix_that_cannot_fit_is_refused_with_the_bytes(device):
    huge = torch.ones((), device=device).expand(10**6, 10**6)
    with pytest.raises(MemoryError, match=r"needs [\d,]+ bytes.* [\d,]+ are free"):
        sg.solve(huge, huge[0])


# In a process of its own, as what other tests have left in torch's pool would serve the solve.
TOO_LITTLE_MEMORY = """
import gc, resource, sys, psutil, pytest, torch, ssblast_gemm as sg
from benchmarks.accuracy import errors
device, precision, n = sys.argv[1], sys.argv[2], int(sys.argv[3])
a = torch.randn(n, n, dtype=torch.float64, device=device)
b = a.sum(dim=1)
sg.solve(a[:300, :300], b[:300], precision=precision)
gc.disable()
def limit(extra):
    if device == "cuda":
        torch.cuda.empty_cache()
        allowed = (torch.cuda.memory_reserved() + extra) / torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min(allowed, 1.0))
    else:
        allowed = psutil.Process().memory_info().vms + extra
        resource.setrlimit(resource.RLIMIT_AS, (allowed, resource.RLIM_INFINITY))
limit(n * n)
with pytest.raises(MemoryError, match="factorization needs"):
    sg.solve(a, b, precision=precision)
if device == "cuda":
    limit(9 * n * n)
    held = torch.cuda.memory_allocated()
    with pytest.raises(MemoryError) as caught:
        sg.solve(a, a[:, : n // 4], precision=precision)
    assert torch.cuda.memory_allocated() < held + 2**20
limit(2**42)
assert errors(a, sg.solve(a, b, precision=precision), b)["meets_contract"]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
@pytest.mark.parametrize("is_low", [True, False])
def test_too_little_memory_is_an_error_and_the_next_call_works(device, is_low):
    low, n = ("fp16x2", "6000") if device == "cuda" else ("fp32", "3000")
    command = [sys.executable, "-c", TOO_LITTLE_MEMORY, device, low if is_low else "fp64", n]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])


@pytest.mark.filterwarnings("error")
def test_a_solve_leaves_numpys_error_state_in_other_threads_alone():
    a, b = system("gaussian", 50, "cpu")
    with np.errstate(all="ignore"), ThreadPoolExecutor(1) as pool:
        for _ in range(50):
            pool.submit(sg.solve, a, b, precision="fp32").result()
        assert np.isnan(np.float64(0) / np.float64(0))


def test_a_memory_error_holds_no_factors_while_it_is_handled(monkeypatch):
    made = []

    def run_out(factored, *_):
        made.append(weakref.ref(factored.factors))
        torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr(climb, "refine", run_out)
    gc.disable()
    try:
        with pytest.raises(MemoryError, match="refinement needs") as caught:
            sg.solve(*system("gaussian", 50, "cpu"), precision="fp32")
        assert made[0]() is None, caught
    finally:
        gc.enable()


@pytest.mark.gpu
def test_a_cuda_graph_capture_is_refused_and_can_go_on():
    (a, b), graph = system("gaussian", 20, "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(RuntimeError, match="cannot be captured"):
            sg.solve(a, b)
        doubled = 2 * b
    graph.replay()
    assert torch.equal(doubled, 2 * b)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["torch", "cupy"])
def test_a_matrix_filled_on_a_busy_side_stream(kind):
    source, b = system("shifted", 520, "cuda")
    expected = torch.linalg.solve(source, b)
    a, side = torch.zeros_like(source), torch.cuda.Stream()
    given, on_side = a, torch.cuda.stream(side)
    if kind == "cupy":
        cupy = pytest.importorskip("cupy")
        on_side = cupy.cuda.Stream(non_blocking=True)
        given, side = cupy.from_dlpack(a), torch.cuda.ExternalStream(on_side.ptr)
    for scale in range(1, 51):
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(5_000_000)
            torch.mul(source, scale, out=a)
        with on_side:
            x = sg.solve(given, b, precision="fp16") * scale
        torch.cuda.synchronize()
        torch.testing.assert_close(torch.from_dlpack(x), expected, atol=1e-12, rtol=0)


@pytest.mark.gpu
def test_past_two_to_the_31_elements_with_a_pivot_from_the_last_row():
    n = 46_400
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 14 * n * n:
        pytest.skip("needs 30 GB of GPU memory")
    a, b = system("gaussian", n, "cuda")
    a[:, 0] *= 2.0**-3
    a[-1, 0] = 4
    x = sg.solve(a, b, precision="fp16x2", fallback=False)
    assert errors(a, x, b)["meets_contract"]
    del a
    torch.cuda.empty_cache()


FIRST_CALL = """
import torch, ssblast_gemm as sg
a = torch.randn(300, 300, dtype=torch.float64, device="cuda") + 40 * torch.eye(300, device="cuda")
x, report = sg.solve(a, a.sum(dim=1), precision="fp16", return_report=True)
assert report.kernels and (x - 1).abs().max() < 1e-13
"""


def start_first_call(cache):
    settings = {"SSBLAST_GEMM_CACHE": str(cache), "OMP_NUM_THREADS": "1"}
    return subprocess.Popen([sys.executable, "-c", FIRST_CALL], env=os.environ | settings)


@pytest.mark.gpu
def test_processes_share_an_empty_cache_and_rebuild_a_truncated_one(tmp_path):
    assert [child.wait() for child in [start_first_call(tmp_path) for _ in range(8)]] == [0] * 8
    sizes = {path: path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()}
    assert sizes
    for path, size in sizes.items():
        os.truncate(path, size // 2)
    assert start_first_call(tmp_path).wait() == 0
    assert all(path.stat().st_size > size // 2 for path, size in sizes.items())


@pytest.mark.gpu
def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "file").touch()
    assert start_first_call(tmp_path / "file" / "cache").wait() == 0
