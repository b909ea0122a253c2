"""A kernel builds only if its argument and constants are what Python takes them to be."""

import subprocess
from ctypes import c_float, c_int, c_longlong, c_short, c_void_p

import pytest

from ssblast_gemm.gemm.emit.run import find_nvcc
from ssblast_gemm.runtime import CompileError, build_cubin, entry_point, struct_of
from ssblast_gemm.runtime.source import PACKAGE_ROOT
from tests.support.emulator.build import build_kernel

DECLARATIONS = """
namespace demo {
constexpr int kWidth = 32;
struct Row { void* words; int width, height; };
struct Params { Row rows[2]; int count; float factor; };
__device__ void run(const Params&) {}
}
"""
ROW = (c_void_p, "words"), (c_int, "width height")
TAIL = (c_int, "count"), (c_float, "factor")


def source(row=ROW, tail=TAIL, width=32):
    mirror = struct_of("Params", (struct_of("Row", *row) * 2, "rows"), *tail)
    kernel = entry_point(
        "k", "runtime/kernels/ptx/sync.cuh", "demo::run", mirror, "32", {"kWidth": width}
    )
    return kernel._replace(text=DECLARATIONS + kernel.text)


def with_nvcc(kernel, folder):
    if find_nvcc() is None:
        pytest.skip("needs nvcc")
    (folder / "k.cu").write_text(kernel.text)
    command = [find_nvcc(), "-std=c++20", f"-I{PACKAGE_ROOT}", "-ptx", "k.cu"]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if run.returncode:
        raise CompileError(run.stderr)
    return folder / "k.ptx"


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(lambda k, _: build_cubin(k, "sm_80"), marks=pytest.mark.compile, id="nvrtc"),
        pytest.param(lambda k, _: build_kernel(k, "sm_80"), id="emulator"),
        pytest.param(with_nvcc, id="nvcc"),
    ],
)
def test_every_compiler_finds_fields_exchanged_inside_an_array(build, tmp_path):
    assert build(source(), tmp_path)
    with pytest.raises(CompileError, match=r"rows\[0\].height differs from its Python mirror"):
        build(source(row=((c_void_p, "words"), (c_int, "height width"))), tmp_path)


@pytest.mark.compile
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tail": TAIL[::-1]}, "factor differs"),
        ({"tail": ((c_short, "count"), TAIL[1])}, "count differs"),
        ({"tail": ((c_longlong, "count"),)}, "count differs"),
        ({"tail": ((c_int, "count extra"),)}, 'no member "extra"'),
        ({"tail": ()}, "static assertion"),
        ({"width": 64}, "kWidth == 64"),
    ],
)
def test_any_other_difference_fails_to_build(change, message):
    with pytest.raises(CompileError, match=message):
        build_cubin(source(**change), "sm_80")
