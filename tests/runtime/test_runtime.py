import ctypes
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ssblast_gemm import runtime
from ssblast_gemm.runtime import CompileError, KernelSource, arrays, cache, compiler, launch
from ssblast_gemm.runtime.driver import driver

FILL = KernelSource(
    "fill",
    "struct Params { int* out; int value; };\n"
    'extern "C" __global__ void fill(Params p) { p.out[blockIdx.x] = p.value; }',
)


class Params(ctypes.Structure):
    _fields_ = (("out", ctypes.c_void_p), ("value", ctypes.c_int))


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """The sources that NVRTC has been run on, starting from an empty cache."""
    monkeypatch.setenv("SSBLAST_GEMM_CACHE", str(tmp_path / "cache"))
    seen, build = [], compiler.build_cubin
    monkeypatch.setattr(compiler, "build_cubin", lambda *a: seen.append(a) or build(*a))
    return seen


@pytest.mark.compile
def test_a_kernel_is_built_once_for_each_text_and_architecture(builds):
    first = runtime.compile_cubin(FILL, "sm_80")
    assert runtime.compile_all([FILL, FILL], "sm_80") == [first, first] and len(builds) == 1
    runtime.compile_cubin(FILL, "sm_75")
    runtime.compile_cubin(FILL._replace(text=FILL.text + "\n"), "sm_80")
    assert len(builds) == 3


@pytest.mark.compile
@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b"", lambda b: b[:-1] + b"\x55"])
def test_a_damaged_entry_is_rebuilt(builds, damage):
    cubin = runtime.compile_cubin(FILL, "sm_80")
    (entry,) = (cache.cache_folder() / "kernels").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert runtime.compile_cubin(FILL, "sm_80") == cubin and len(builds) == 2


@pytest.mark.compile
def test_an_unwritable_cache_is_reported_and_done_without(builds, caplog):
    cache.cache_folder().write_text("a file is in the way")
    assert runtime.compile_cubin(FILL, "sm_80").startswith(b"\x7fELF")
    assert "SSBLAST_GEMM_CACHE" in caplog.text


@pytest.mark.compile
def test_racing_writers_leave_one_whole_entry(builds):
    with ThreadPoolExecutor(8) as pool:
        cubins = set(pool.map(runtime.compile_cubin, [FILL] * 8, ["sm_80"] * 8))
    (entry,) = (cache.cache_folder() / "kernels").iterdir()
    assert cubins == {cache.read_entry(f"kernels/{entry.name}")}


@pytest.mark.compile
def test_errors_quote_the_compiler():
    with pytest.raises(CompileError, match="nonsense"):
        runtime.build_cubin(KernelSource("k", "nonsense here;"), "sm_80")


def test_headers_come_after_what_they_include():
    headers = list(KernelSource("k", '#include "gemm/kernels/align.cuh"').headers())
    assert headers == ["gemm/kernels/fragment.cuh", "gemm/kernels/align.cuh"]


@pytest.mark.compile
def test_launch_configurations_are_laid_out_as_the_bindings_expect():
    cuda = driver()
    attributes = launch._attributes(16, True, True)
    packed = launch._on_stream(launch._config((32, 2), 128, 1024, attributes), 1 << 40)
    memory = ctypes.create_string_buffer(packed)
    config = cuda.CUlaunchConfig(ctypes.addressof(memory))
    assert (config.gridDimX, config.gridDimY, config.gridDimZ) == (32, 2, 1)
    assert (config.blockDimX, config.blockDimY, config.blockDimZ) == (128, 1, 1)
    assert (config.sharedMemBytes, int(config.hStream), config.numAttrs) == (1024, 1 << 40, 3)
    # The bindings list only attributes that they were given, so the array is walked by hand.
    (first,) = struct.unpack_from("P", packed, 40)
    cluster, overlap, cooperative = (cuda.CUlaunchAttribute(first + 72 * i) for i in range(3))
    names = cuda.CUlaunchAttributeID
    assert cluster.id == names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    assert overlap.id == names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    assert cooperative.id == names.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
    sides = cluster.value.clusterDim
    assert (sides.x, sides.y, sides.z) == (16, 1, 1)
    assert overlap.value.programmaticStreamSerializationAllowed == 1
    assert cooperative.value.cooperative == 1


@pytest.mark.gpu
def test_a_refused_launch_names_the_kernel_and_the_error():
    too_many_threads = runtime.load_kernel(FILL, 0).prepare(Params(0, 0), 1, 2048)
    with pytest.raises(runtime.CudaError, match=f"launching {FILL.name} failed with CUDA_ERROR_"):
        too_many_threads(runtime.current_stream(0))


@pytest.mark.gpu
def test_launch_from_a_thread_that_has_no_context():
    out = torch.zeros(5, dtype=torch.int32, device="cuda")
    fill = runtime.load_kernel(FILL, 0).prepare(Params(out.data_ptr(), 7), 4, 1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(fill, runtime.current_stream(0)).result()
    assert out.tolist() == [7, 7, 7, 7, 0]


@pytest.mark.filterwarnings("error")
def test_numpy_layouts():
    a = np.arange(12.0).reshape(3, 4)
    frozen = np.broadcast_to(a, a.shape)
    for view in (a, a.T, a[::2, ::2], frozen):
        assert arrays.as_tensor(view).data_ptr() == a.ctypes.data
    for awkward in (a[::-1], a.astype(">f8")):
        assert arrays.as_tensor(awkward).tolist() == awkward.tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3001, 5000), (7, 500, 1001), (30, 50), (3, 4, 5)])
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_upload_at_once_or_in_chunks(shape, dtype):
    whole = torch.rand(shape, dtype=dtype)
    for matrix in (whole, whole[..., 1:], whole.mH, whole.conj().imag, whole.pin_memory()):
        wide = torch.promote_types(matrix.dtype, torch.float64)
        uploaded = arrays.upload(matrix, torch.device("cuda", 0), wide)
        assert uploaded.is_contiguous() and not (uploaded.is_conj() or uploaded.is_neg())
        assert uploaded.dtype == wide and torch.equal(uploaded.cpu(), matrix.to(wide))


def test_a_kernel_is_loaded_while_another_is_still_being_built(monkeypatch, tmp_path):
    slow, quick = (FILL._replace(name=name) for name in ("slow", "quick"))
    may_finish = threading.Event()

    def build(source, arch):
        assert source is quick or may_finish.wait(20)
        return source.name.encode(), ""

    monkeypatch.setenv("SSBLAST_GEMM_CACHE", str(tmp_path))
    monkeypatch.setattr(compiler, "build_cubin", build)
    monkeypatch.setattr(launch, "Kernel", lambda name, cubin, device: cubin)
    monkeypatch.setattr(launch, "describe_gpu", lambda _: SimpleNamespace(arch="sm_80"))
    for table in ("_loaded", "_builds"):
        monkeypatch.setattr(launch, table, {})
    launch.load_kernels([slow, quick], 0)
    assert launch.load_kernel(quick, 0) == b"quick"
    may_finish.set()
    assert launch.load_kernel(slow, 0) == b"slow"
