"""Turning it on and off, the log, and everything around a call."""

import inspect
import multiprocessing
import pickle
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.linalg
import torch
from scipy.interpolate import RBFInterpolator
from scipy.linalg import cholesky as imported_earlier
from scipy.linalg.lapack import dgesv
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import ssblast_gemm as sg
from ssblast_gemm import accel
from ssblast_gemm.accel.gain import Factors, Size, Work, gains
from ssblast_gemm.detect import DeviceInfo, gpu_count

pytestmark = pytest.mark.filterwarnings("ignore:ssblast_gemm accelerates nothing")

A, B = np.eye(8) * 9 + 1, np.arange(8.0)
X = np.linalg.solve(A, B)
TENSORS = torch.tensor(A), torch.tensor(B)


def torch_solve(a, b):
    return torch.linalg.solve(a, b)


def test_earlier_names_are_covered_and_everything_is_restored(monkeypatch):
    def state():
        functions = dgesv, torch.linalg.solve, scipy.linalg.lapack.dgesv
        body = inspect.unwrap(scipy.linalg.solve)
        return [*map(id, functions), body.__code__, dict(vars(body)), list(sys.meta_path)]

    before, signature, held = state(), inspect.signature(scipy.linalg.solve), [np.linalg.inv]
    monkeypatch.setitem(sys.modules, "late", late := types.ModuleType("late"))
    with pytest.raises(KeyError), sg.accelerate(always=True) as log:
        imported_earlier(A), dgesv(A, B), held[0](A)
        late.solve = torch.linalg.solve
        held.append(torch.linalg.solve)
        assert inspect.signature(scipy.linalg.solve) == signature
        raise KeyError
    assert state() == before and late.solve is torch.linalg.solve
    assert np.allclose(held[1](*TENSORS), X)
    names = "scipy.linalg.cholesky", "scipy.linalg.lapack.dgesv", "numpy.linalg.inv"
    assert log.taken == dict.fromkeys(names, 1)


def test_blocks_nest_and_may_end_in_any_order():
    outer = sg.accelerate()
    np.linalg.solve(A, B)
    with sg.accelerate(always=True) as inner:
        np.linalg.solve(A, B)
        outer.close()
        np.linalg.solve(A, B)
    np.linalg.solve(A, B)
    assert (outer.left, outer.taken) == ({"numpy.linalg.solve": 1},) * 2
    assert (inner.left, inner.taken) == ({}, {"numpy.linalg.solve": 2})
    assert "left: too small" in str(outer)


def test_functions_can_still_be_pickled_and_looked_up():
    handlers = {np.linalg.solve: "numpy", torch.linalg.solve: "torch"}

    class Array:
        def __array_function__(self, function, *_):
            return handlers[function]

        @classmethod
        def __torch_function__(cls, function, *_):
            return handlers[function]

    with sg.accelerate(always=True):
        for function in (np.linalg.solve, scipy.linalg.solve, torch.linalg.solve):
            assert pickle.loads(pickle.dumps(function)) is function
        handlers = {np.linalg.solve: "numpy", torch.linalg.solve: "torch"}
        assert np.linalg.solve(Array(), B) == "numpy"
        assert torch.linalg.solve(Array(), TENSORS[1]) == "torch"


def test_our_own_calls_are_not_taken():
    ours = types.FunctionType(torch_solve.__code__, {"__name__": "ssblast_gemm.x", "torch": torch})
    with sg.accelerate(always=True) as log:
        ours(*TENSORS), sg.solve(A, B), sg.linalg.inv(A), sg.lstsq(np.vstack([A, A]), [*B, *B])
    assert (log.taken, log.left) == ({}, {})


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "transformed",
    [
        lambda: torch.compile(torch_solve, fullgraph=True, backend="aot_eager"),
        lambda: torch.compile(
            lambda a, b: torch.from_numpy(np.linalg.solve(a.numpy(), b.numpy())),
            fullgraph=True,
            backend="aot_eager",
        ),
        lambda: torch.jit.script(torch_solve),
        lambda: torch.jit.trace(torch_solve, (2 * TENSORS[0], TENSORS[1] + 1), check_trace=False),
        lambda: make_fx(torch_solve)(2 * TENSORS[0], TENSORS[1] + 1),
        lambda: torch.fx.symbolic_trace(torch_solve),
        lambda: lambda a, b: torch.vmap(torch_solve)(a[None], b[None])[0],
    ],
    ids=["compile", "compile numpy", "script", "trace", "make_fx", "fx", "vmap"],
)
def test_torchs_compilers_and_transforms_see_the_original(transformed):
    with sg.accelerate(always=True) as log:
        function = transformed()
        assert np.allclose(function(*TENSORS), X)
    assert not log.taken
    assert np.allclose(function(*TENSORS), X)


def test_a_checkpoint_may_be_differentiated_after_the_block():
    b = TENSORS[1].clone().requires_grad_()
    with sg.accelerate(always=True):
        x = checkpoint(torch_solve, TENSORS[0], b, use_reentrant=False)
    assert np.allclose(torch.autograd.grad(x, b, TENSORS[1])[0], X)


def test_torchs_default_device_does_not_reach_our_arrays():
    with sg.accelerate(always=True) as log, torch.device("meta"):
        results = np.linalg.inv(A) @ B, torch_solve(*TENSORS)
    assert all(np.allclose(each, X) for each in results) and log.taken.total() == 2


def test_threads_get_their_own_results_and_refusals():
    def work(scale):
        if scale:
            return np.linalg.solve(scale * A, B) * scale
        with pytest.raises(np.linalg.LinAlgError, match="Singular matrix"):
            np.linalg.solve(0 * A, B)
        return X

    with sg.accelerate(always=True) as log, ThreadPoolExecutor(4) as pool:
        assert np.allclose(list(pool.map(work, [0, 1, 2, 3] * 10)), X)
    assert (log.taken.total(), log.left.total()) == (30, 10)


def solve_in_worker():
    with sg.accelerate(always=True) as log:
        return np.linalg.solve(A, B), str(log)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_uses_the_original():
    with sg.accelerate(always=True):
        np.linalg.solve(A, B)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            x, log = pool.apply(solve_in_worker)
    assert np.array_equal(x, X) and "left: in a forked process" in log


def test_a_lack_of_memory_leaves_the_call(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(sg.linalg, "solve", fail)
    with sg.accelerate(always=True) as log:
        assert np.array_equal(np.linalg.solve(A, B), X)
    assert "left: out of memory" in str(log)


def test_a_function_that_has_moved_is_skipped_and_logged(monkeypatch):
    monkeypatch.delattr(scipy.linalg, "det")
    with sg.accelerate(always=True) as log:
        scipy.linalg.inv(A)
    assert "scipy.linalg.det is not hooked" in str(log) and log.taken


def test_an_interpolator_with_a_repeated_point_fails_as_without_it():
    def outcome():
        try:
            return RBFInterpolator(points, points[:, 0] + np.arange(31))(points).tolist()
        except np.linalg.LinAlgError as error:
            return str(error)

    points = np.random.default_rng(0).random((30, 2))[[*range(30), 7]]
    expected = outcome()
    with sg.accelerate(always=True) as log:
        assert outcome() == expected
    assert "left: singular" in str(log)


def test_the_ipython_extension_loads_and_unloads():
    shell = type("Shell", (), {"user_ns": {}})()
    accel.load_ipython_extension(shell)
    np.linalg.solve(A, B)
    accel.unload_ipython_extension(shell)
    np.linalg.solve(A, B)
    assert shell.user_ns["ssblast_gemm_log"].left == {"numpy.linalg.solve": 1}


HOST, H100 = DeviceInfo("CPU", (0, 0), 2**37, 16), DeviceInfo("H100", (9, 0), 2**36, 132)
SOLVE, TRIANGLES = Work(Factors.ROUGH), Work(Factors.GIVEN)


@pytest.mark.parametrize(
    ("home", "work", "n", "columns", "members", "expected"),
    [
        (HOST, SOLVE, 400, 1, 1, False),
        (HOST, SOLVE, 2000, 1, 1, True),
        (HOST, Work(Factors.EXACT, True, returns_matrix=True), 3000, 0, 1, True),
        (HOST, SOLVE, 32, 1, 10_000, True),
        (HOST, TRIANGLES, 8000, 1, 1, False),
        (HOST, TRIANGLES, 5000, 5000, 1, True),
        (H100, SOLVE, 500, 1, 1, False),
        (H100, SOLVE, 4096, 1, 1, True),
        (H100, SOLVE, 4096, 4096, 1, False),
        (H100, Work(Factors.EXACT, is_positive=True), 4096, 0, 1, False),
    ],
)
def test_the_model_counts_transfers_and_known_losses(home, work, n, columns, members, expected):
    assert gains(home, H100, work, Size(n, n, columns, members, False, False)) == expected


def test_cuda_is_not_started_for_a_little_work(monkeypatch):
    monkeypatch.setattr(accel.call, "has_gpu", lambda: True)
    monkeypatch.setattr(accel.call, "_seconds_left_cold", 0.0)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    with sg.accelerate() as log:
        np.linalg.solve(np.eye(600), np.ones(600))
    assert "left: starting the GPU would cost more" in str(log)


@pytest.mark.gpu
def test_a_large_solve_is_taken_and_a_cheap_one_is_left():
    a = torch.randn(4096, 4096, dtype=torch.float64, device="cuda").cpu().numpy()
    with sg.accelerate() as log:
        x = scipy.linalg.lu_solve(scipy.linalg.lu_factor(a), a[:, 0])
    assert np.allclose(x, np.eye(4096)[0], atol=1e-8)
    assert (log.taken, log.left) == ({"scipy.linalg.lu_factor": 1}, {"scipy.linalg.lu_solve": 1})


SCRIPT = """
import sys
import numpy as np
import neighbour
from scipy.interpolate import RBFInterpolator

assert __name__ == "__main__" and not {"gpytorch", "sklearn", "jax"} & set(sys.modules)
for _ in range(2):
    np.linalg.solve(np.eye(600), np.ones(600))
RBFInterpolator(np.eye(3), np.ones(3), kernel="linear")
print(sys.argv[1:])
sys.exit(3)
"""


def test_the_command_runs_a_script_as_python_does(tmp_path):
    (folder := tmp_path / "folder").mkdir()
    (folder / "script.py").write_text(SCRIPT)
    (folder / "neighbour.py").touch()
    arguments = ["--", "--profile", "-h"]
    command = [
        sys.executable,
        "-m",
        "ssblast_gemm.accel",
        "--profile",
        "folder/script.py",
        *arguments,
    ]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (ran.returncode, ran.stdout) == (3, f"{arguments}\n")
    *_, row, interpolation = ran.stderr.splitlines()
    assert interpolation.startswith("scipy.linalg.lapack.d")
    assert row.split()[:2] == ["numpy.linalg.solve", "2"]
    if not gpu_count():
        assert ran.stderr.count("RuntimeWarning") == 1 and row.endswith("no usable GPU")


AT_EXIT = """
import atexit, pickle, sys
class Model: ...
atexit.register(lambda: print(sys.argv, sys.path[0], pickle.dumps(Model())))
"""


@pytest.mark.parametrize("program", [["folder/__main__.py"], ["folder"], ["-m", "folder"]])
def test_the_program_is_still_the_main_module_at_exit(tmp_path, program):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/__main__.py").write_text(AT_EXIT)
    plain, accelerated = (
        subprocess.check_output([sys.executable, *options, *program], cwd=tmp_path)
        for options in ([], ["-m", "ssblast_gemm.accel", "--always"])
    )
    assert accelerated == plain and b"Model" in plain
