"""What solve() takes, what it gives back, and what it refuses."""

import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose, assert_array_equal

import ssblast_gemm as sg
from tests.support.systems import M, V, assert_contract, make, normal


@pytest.mark.parametrize(
    ("a", "b", "error", "message"),
    [
        (None, V, ValueError, "A is None"),
        (M, None, ValueError, "b is None"),
        (np.ones((2, 3)), V, ValueError, "A must be square"),
        (V, V, ValueError, "A .*1-D"),
        (np.ones((2, 2, 3)), V, ValueError, "A must be square"),
        (np.empty((0, 0)), [], ValueError, "A is empty"),
        ([[1, 2], [3]], V, ValueError, "A .*shape"),
        (M, np.ones(3), ValueError, "b .*shape"),
        (M, np.ones((2, 1, 1)), ValueError, "b .*shape"),
        (M, 1.0, ValueError, "b .*shape"),
        (torch.empty(2, 2, device="meta"), V, ValueError, "A is on meta"),
        (M.astype(str), V, TypeError, "A holds text.*astype"),
        (M, V.astype(object), TypeError, "b holds Python objects.*astype"),
        (np.ma.array(M), V, TypeError, "A is masked.*filled"),
        (scipy.sparse.csr_array(M), V, TypeError, r"A\.toarray\(\)"),
        (torch.tensor(M).to_sparse(), V, TypeError, r"A\.to_dense\(\)"),
    ],
)
def test_unusable_operands(a, b, error, message):
    with pytest.raises(error, match=message):
        sg.solve(a, b)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *(("precision", value) for value in ("fp4", None)),
        ("assume_a", "sym"),
        *(("device", value) for value in ("tpu", "meta", "cuda:99")),
        *(("tol", value) for value in (0, -1e-8, float("nan"), "1e-8", True)),
    ],
)
def test_unusable_options(option, value):
    with pytest.raises(ValueError, match=option):
        sg.solve(M, V, **{option: value})


def test_options_are_keyword_only():
    with pytest.raises(TypeError):
        sg.solve(M, V, "fp16")


@pytest.mark.parametrize("dtype", ["u1", "i8", "u8", "f2", "f4", "g", ">f8", ">i4", "c8", "G"])
def test_numpy_types(device, dtype):
    x = sg.solve(M.astype(dtype), V.astype(dtype), device=device)
    assert x.dtype == (np.complex128 if np.dtype(dtype).kind == "c" else np.float64)
    assert_allclose(x, [1, 2], rtol=1e-15)


@pytest.mark.parametrize("dtype", [torch.int32, torch.bfloat16, torch.float8_e4m3fn])
def test_torch_types(device, dtype):
    x = sg.solve(torch.tensor(M, device=device).to(dtype), V)
    torch.testing.assert_close(x, torch.tensor([1.0, 2.0], dtype=torch.float64, device=device))


def test_the_result_is_of_the_kind_of_a_and_the_shape_of_b(device):
    on_device = torch.tensor(V, device=device)
    assert type(sg.solve(M.tolist(), on_device)) is np.ndarray
    assert sg.solve(torch.tensor(M), on_device, device=device).device.type == "cpu"
    assert sg.solve(torch.tensor(M, device=device), V, device="cpu").device.type == device
    assert sg.solve(M, V[:, None], device=device).shape == (2, 1)


def read_only_map(array, folder):
    np.save(path := folder / f"{array.ndim}.npy", array)
    return np.load(path, mmap_mode="r")


def unaligned(array, _):
    record = np.zeros(array.shape, [("pad", "u1"), ("value", array.dtype)])
    record["value"] = array
    return record["value"]


LAYOUTS = {
    "big-endian": lambda array, _: array.astype(">f8"),
    "Fortran": lambda array, _: np.asfortranarray(array),
    "reversed": lambda array, _: np.flip(np.flip(array).copy()),
    "every other": lambda array, _: np.kron(array, np.ones((2,) * array.ndim))[
        (slice(None, None, 2),) * array.ndim
    ],
    "read-only map": read_only_map,
    "unaligned": unaligned,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("n", "precision"), [(2, "auto"), (300, "fp16")])
def test_numpy_layouts_give_the_bits_of_a_clean_copy(device, tmp_path, layout, n, precision):
    a, b = make("shifted", n), normal(n)
    options = {"precision": precision, "device": device}
    x = sg.solve(LAYOUTS[layout](a, tmp_path), LAYOUTS[layout](b, tmp_path), **options)
    assert_array_equal(x, sg.solve(a, b, **options), strict=True)


VIEWS = {
    "mH": lambda z: z.mH,
    "conj": lambda z: z.conj(),
    "lazily negated": lambda z: z.conj().imag,
    "offset with a wider pitch": lambda z: z.real.contiguous()[1:, 1:],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(("n", "precision"), [(3, "auto"), (300, "fp16x2")])
def test_torch_views(device, view, n, precision):
    a = VIEWS[view](torch.tensor(make("complex", n), device=device))
    b = torch.tensor(normal(len(a), is_complex=True), device=device).conj()
    x = sg.solve(a, b, precision=precision)
    assert_contract(*(tensor.numpy(force=True) for tensor in (a, x, b)))


def test_a_large_column_major_matrix_that_is_used_in_place(device):
    a, b = np.asfortranarray(make("shifted", 2050)), normal(2050)
    factors = sg.factorize(a, device=device)
    assert_contract(a, factors.solve(b), b)
    assert_contract(a.T, factors.solve(b, trans="T"), b)


@pytest.mark.gpu
def test_host_input_that_is_staged_in_chunks():
    a, b = make("gaussian", 3001), normal(3001)
    x, report = sg.solve(a, b, device="cuda", return_report=True)
    assert_contract(a, x, b)
    assert report.device.startswith("cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("step", [1, -1])
def test_cupy(order, step):
    cupy = pytest.importorskip("cupy")
    a, b = cupy.array(make("complex", 300), order=order)[::step, ::step], cupy.array(normal(300, 2))
    x = sg.solve(a, b, precision="fp16x2")
    assert isinstance(x, cupy.ndarray)
    assert_contract(a.get(), x.get(), b.get())


def test_importing_leaves_cupy_triton_and_the_gpu_alone():
    script = """
import importlib.util, sys, torch
before = set(sys.modules)
import ssblast_gemm as sg
assert not {"cupy", "triton"} & (set(sys.modules) - before) and not torch.cuda.is_initialized()
assert sg.CUPY_AVAILABLE is (importlib.util.find_spec("cupy") is not None)
assert sg.TRITON_AVAILABLE is (importlib.util.find_spec("triton") is not None)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
