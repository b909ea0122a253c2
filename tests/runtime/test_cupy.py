"""CuPy's arrays work whatever their memory and stream."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import ssblast_gemm as sg
from ssblast_gemm.runtime import arrays

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(180)]

VALUES = np.random.default_rng(0).integers(-3, 4, (130, 130)) + 40 * np.eye(130)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def filled_late(cupy, source):
    """Copies `source` behind other work on CuPy's current stream."""
    array, busy = cupy.zeros_like(source), cupy.ones(2**25)
    for _ in range(20):
        busy *= 1
    array += source
    return array


def check_gemm_and_solve(cupy):
    source = cupy.asarray(VALUES)
    for _ in range(5):
        half = filled_late(cupy, source.astype(cupy.float16))
        np.testing.assert_array_equal(sg.gemm(half, half).get(), VALUES @ VALUES.T)
        out = filled_late(cupy, source.astype(cupy.float32))
        assert sg.gemm(half[::-1], half, out=out, beta=1) is out
        np.testing.assert_array_equal(out.get(), VALUES[::-1] @ VALUES.T + VALUES)
        a = filled_late(cupy, source)
        np.testing.assert_allclose(sg.solve(a, a.sum(axis=1)).get(), 1, rtol=1e-12)


@pytest.mark.parametrize("stream", ["null", "ptds", "non-blocking"])
def test_each_kind_of_stream_in_several_threads(cupy, stream):
    def work(_):
        with getattr(cupy.cuda.Stream, stream, None) or cupy.cuda.Stream(non_blocking=True):
            check_gemm_and_solve(cupy)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


@pytest.mark.usefixtures("cupy")
def test_the_setting_that_makes_streams_per_thread():
    program = f"import cupy, runpy; runpy.run_path({__file__!r})['check_gemm_and_solve'](cupy)"
    environment = {**os.environ, "CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}
    child = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert child.returncode == 0, child.stderr.decode()


def test_managed_memory_is_used_in_place(cupy):
    with cupy.cuda.using_allocator(cupy.cuda.MemoryPool(cupy.cuda.malloc_managed).malloc):
        array = cupy.asarray(VALUES)
        tensor = arrays.as_tensor(array)
        assert tensor.is_cuda and tensor.data_ptr() == array.data.ptr
        check_gemm_and_solve(cupy)


@pytest.mark.parametrize("stream", ["ptds", "non-blocking"])
def test_an_exchange_orders_the_two_libraries_streams(cupy, stream):
    theirs = getattr(cupy.cuda.Stream, stream, None) or cupy.cuda.Stream(non_blocking=True)
    with theirs, torch.cuda.stream(torch.cuda.Stream()):
        array = filled_late(cupy, cupy.asarray(VALUES))
        seen = arrays.as_tensor(array).clone()
        torch.cuda._sleep(50_000_000)
        np.testing.assert_array_equal(arrays.as_kind(2 * seen, "cupy").get(), 2 * VALUES)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "complex128"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_types_and_shapes_go_there_and_back(cupy, dtype, shape):
    array = cupy.ones(shape, dtype).T
    back = arrays.as_kind(arrays.as_tensor(array), "cupy")
    assert (back.dtype, back.shape) == (array.dtype, array.shape) and (back == array).all()
