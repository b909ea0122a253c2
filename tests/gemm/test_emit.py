import ctypes
import errno
import itertools
import os
import re
import shlex
import subprocess

import pytest
import torch

from ssblast_gemm.gemm import DTYPES, emit_kernel, gemm, run_kernel
from ssblast_gemm.gemm.diagnostics.samples import random_sample
from ssblast_gemm.gemm.emit import run
from ssblast_gemm.gemm.emit.run import find_nvcc, read_tag
from ssblast_gemm.gemm.emit.source_text import Tag
from ssblast_gemm.runtime import CompileError
from ssblast_gemm.runtime.source import PACKAGE_ROOT

ARCHITECTURES = [
    "sm_75",
    "sm_80",
    "sm_86",
    "sm_89",
    "sm_90a",
    "sm_100a",
    "sm_103a",
    "sm_120",
    "sm_120a",
]
SHAPE = {"m": 256, "n": 384, "k": 512}

needs_nvcc = pytest.mark.skipif(find_nvcc() is None, reason="needs nvcc")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def emit_for(sample, **options):
    return emit_kernel(**sample.arguments, file="k", **options)


def run_on(sample, **options):
    return run_kernel("k.cu", sample.a, sample.b, sample.sfa, sample.sfb, **options)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_format_emits_a_pair_that_stands_alone(tmp_path, arch):
    for name, fmt in DTYPES.items():
        source, header = emit_kernel(**SHAPE, atype=name, arch=arch)
        stem = f"{name}_256_384_512"
        assert (tmp_path / f"{stem}.cu").read_text() == source
        assert (tmp_path / f"{stem}.cuh").read_text() == header
        assert re.findall(r'#include "(.*)"', source + header) == [f"{stem}.cuh"]
        assert f'extern "C" void {fmt.impl}_{stem}(' in source
        assert read_tag(stem) == Tag(name, 256, 384, 512, arch)


def test_the_kernel_is_the_package_source_with_its_comments():
    _, header = emit_kernel(**SHAPE, atype="bf16", arch="sm_90a")
    original = (PACKAGE_ROOT / "gemm/kernels/wgmma_gemm.cuh").read_text()
    assert original[original.index("namespace gemm") :].strip() in header


def test_meta_tensors_and_element_names_give_the_same_text():
    a = torch.empty(256, 256, dtype=torch.float4_e2m1fn_x2, device="meta")
    b = torch.empty(384, 256, dtype=torch.float4_e2m1fn_x2, device="meta")
    scales = torch.empty(0, dtype=torch.float8_e4m3fn, device="meta")
    texts = emit_kernel(a, b, scales, scales)
    assert texts == emit_kernel(**SHAPE, atype="e2m1", sftype="ue4m3")
    assert read_tag("nvfp4_256_384_512.cu").arch == "sm_100a"


@pytest.mark.parametrize(
    ("file", "stem"), [("k", "k"), ("k.cu", "k"), ("new/k.v2", "new/k.v2"), ("é k.cuh", "é k")]
)
def test_file_names(tmp_path, file, stem):
    emit_kernel(**SHAPE, atype="e4m3", btype="e5m2", file=tmp_path / file)
    written = {path for path in tmp_path.rglob("*") if path.is_file()}
    assert written == {tmp_path / f"{stem}.cu", tmp_path / f"{stem}.cuh"}


@pytest.mark.parametrize(
    "character", ["\r", "\n", "\v", "\0", "\x85", "\u2028", "\udcff", '"', "\\", "$", "`"]
)
def test_a_name_that_would_become_code_is_refused(tmp_path, character):
    with pytest.raises(ValueError, match=r"#include|shell"):
        emit_kernel(**SHAPE, atype="f16", file=f"a{character}int x;")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "argument"), [("a b", "a b"), ("it's; b&", "it's; b&"), ("*", "*"), ("-k", "./-k")]
)
def test_a_shell_reads_the_name_in_the_nvcc_line_as_one_word(name, argument):
    source, _ = emit_kernel(**SHAPE, atype="f16", file=name)
    words = re.search("-fPIC (.*)", source)[1]
    assert shlex.split(words) == [f"{argument}.cu", "-o", f"{argument}.so"]
    assert "'" in words or name == "-k"


@pytest.mark.parametrize("failing", [1, 2])
def test_a_full_disk_leaves_the_old_pair(tmp_path, monkeypatch, failing):
    old = emit_kernel(**SHAPE, atype="f16", file="k")
    writes = itertools.count(1)

    def sync_until_full(_):
        if next(writes) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", sync_until_full)
    with pytest.raises(OSError, match=r"No space left on device: 'k\.cuh?'"):
        emit_kernel(**SHAPE, atype="s8", file="k")
    assert tuple(path.read_text() for path in sorted(tmp_path.iterdir())) == old


def test_no_header_is_written_without_its_source(tmp_path):
    (tmp_path / "k.cu").mkdir()
    with pytest.raises(OSError, match=r"k\.cu'"):
        emit_kernel(**SHAPE, atype="f16", file="k")
    assert [path.name for path in tmp_path.iterdir()] == ["k.cu"]


def test_a_replaced_file_keeps_its_link_and_permissions(tmp_path):
    real = tmp_path / "real"
    real.touch(0o600)
    (tmp_path / "k.cu").symlink_to(real)
    source, _ = emit_kernel(**SHAPE, atype="f16", file="k")
    assert real.read_text() == source and real.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"k": None}, ValueError, "pass m, n and k"),
        ({"m": 0}, ValueError, "m must be from 1"),
        ({"m": 2**30, "n": 2**30}, ValueError, "fits on no GPU"),
        ({"n": 2.5}, TypeError, "n must be an integer"),
        ({"atype": "f64"}, TypeError, "no format 'f64'"),
        ({"atype": "e2m1", "k": 33}, ValueError, "pad k to 34"),
        ({"atype": "e4m3", "sfb": torch.ones(512)}, TypeError, "both sfa and sfb"),
        ({"arch": "sm_60"}, ValueError, "arch must be one of"),
        ({"a": torch.ones(8, 8).half(), "b": torch.ones(8, 8).half()}, ValueError, r"\(8, 8, 8\)"),
        ({"a": torch.ones(8, 8).half()}, TypeError, "b must be"),
    ],
)
def test_bad_input_is_explained_and_nothing_is_written(tmp_path, arguments, error, message):
    with pytest.raises(error, match=message):
        emit_kernel(**{**SHAPE, "atype": "f16"} | arguments)
    assert not list(tmp_path.iterdir())


def test_run_kernel_says_what_the_file_takes(tmp_path):
    sample = random_sample("f16", 8, 8, 8, "cpu")
    with pytest.raises(FileNotFoundError):
        run_on(sample)
    source, _ = emit_for(sample)
    with pytest.raises(TypeError, match="on a GPU"):
        run_on(sample)
    with pytest.raises(ValueError, match="out requires a gradient"):
        run_on(sample, out=torch.ones(8, 8, requires_grad=True))
    with pytest.raises(TypeError, match=r"\(8, 8, 8\), not f16 with \(9, 8, 8\)"):
        run_on(random_sample("f16", 9, 8, 8, "cpu"))
    with pytest.raises(TypeError, match=r"must be torch\.float16"):
        run_on(random_sample("bf16", 8, 8, 8, "cpu"))
    (tmp_path / "k.cu").write_text(source.replace("version 1", "version 2"))
    with pytest.raises(ValueError, match="later ssblast_gemm"):
        run_on(sample)
    (tmp_path / "k.cu").write_text("int main() {}")
    with pytest.raises(ValueError, match="line that emit_kernel writes"):
        run_on(sample)


@needs_nvcc
def test_files_that_share_a_kernel_link_into_one_library(tmp_path):
    for file, m in (("first", 256), ("second", 255)):
        emit_kernel(m=m, n=384, k=512, atype="nvfp4", arch="sm_90a", file=file)
    (tmp_path / "user.cu").write_text('#include "first.cuh"\n#include "second.cuh"\n')
    flags = "-O3 -std=c++20 -gencode=arch=compute_90a,code=sm_90a --expt-relaxed-constexpr -shared"
    files = "-Xcompiler -fPIC first.cu second.cu user.cu -o k.so"
    subprocess.run([find_nvcc(), *flags.split(), *files.split()], check=True)

    library = ctypes.CDLL(str(tmp_path / "k.so"))
    library.smm_nvfp4_255_384_512(*[ctypes.c_void_p(8)] * 5, None)
    failed, other = library.smm_nvfp4_255_384_512_error, library.smm_nvfp4_256_384_512_error
    failed.restype = other.restype = ctypes.c_char_p
    assert (failed(), other()) == (b"sfa must start on a 16-byte boundary", None)


@needs_nvcc
@pytest.mark.parametrize(("name", "arch", "k"), [("s8", "sm_75", 130), ("e3m2", "sm_120", 0)])
def test_a_build_is_cached_by_content(tmp_path, monkeypatch, name, arch, k):
    monkeypatch.setenv("SSBLAST_GEMM_CACHE", str(tmp_path / "cache"))
    # nvcc itself would expand the folder's name.
    path = tmp_path / "$HOME `false`" / "-k 2.cu"
    emit_kernel(m=3, n=129, k=k, atype=name, arch=arch, file=path)
    tag = read_tag(path)
    binary = run.build(path, run.read_pair(path), tag)
    with monkeypatch.context() as patch:
        patch.delattr(subprocess, "run")
        assert run.build(path, run.read_pair(path), tag) == binary
    path.with_suffix(".cuh").write_text("#error edited")
    with pytest.raises(CompileError, match="edited"):
        run.build(path, run.read_pair(path), tag)


@pytest.mark.gpu
@needs_nvcc
@pytest.mark.timeout(180)
@pytest.mark.parametrize(
    ("name", "shape", "arch"),
    [
        *((name, (1024, 1536, 512), None) for name in DTYPES),
        ("f16", (257, 129, 130), None),
        ("e4m3xe5m2", (3, 1024, 4096), None),
        ("mxfp8", (5, 7, 0), None),
        ("nvfp4", (257, 129, 130), "sm_75"),
    ],
)
def test_an_emitted_kernel_matches_gemm(name, shape, arch):
    exact = random_sample(name, *shape, integers=True)
    emit_for(exact, arch=arch)
    assert torch.equal(run_on(exact), gemm(**exact.arguments))
    rounded = random_sample(name, *shape)
    assert rounded.error_ratio(run_on(rounded)) <= 1


@pytest.mark.gpu
@needs_nvcc
@pytest.mark.timeout(180)
def test_run_kernel_follows_edits_views_and_graph_capture(tmp_path):
    sample = random_sample("bf16", 130, 72, 100, integers=True)
    source, _ = emit_for(sample)
    expected = gemm(**sample.arguments)
    out = torch.empty(72, 130, device="cuda").T
    assert run_kernel("k", sample.a.T.contiguous().T, sample.b, out=out) is out
    assert torch.equal(out, expected)

    (tmp_path / "k.cu").write_text(source.replace(".alpha = 1", ".alpha = 2"))
    assert torch.equal(run_on(sample), 2 * expected)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run_on(sample)
    sample.a.neg_()
    graph.replay()
    assert torch.equal(result, -2 * expected)


@pytest.mark.gpu
def test_a_file_for_another_gpu_is_refused():
    sample = random_sample("f16", 8, 8, 8)
    emit_for(sample, arch="sm_100a" if torch.cuda.get_device_capability()[0] == 9 else "sm_90a")
    with pytest.raises(ValueError, match="emit it with arch="):
        run_on(sample)
