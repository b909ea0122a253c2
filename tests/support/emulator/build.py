"""Builds the emulator and kernels as shared libraries with g++, cached on disk by content."""

import functools
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock

from ssblast_gemm.runtime import CompileError, cache_folder
from ssblast_gemm.runtime.cache import digest_of

HERE = Path(__file__).parent
_CACHE = cache_folder() / "emulator"

_FLAGS = ["-std=c++20", "-shared", "-fPIC", "-ffp-contract=off", f"-I{HERE / 'include'}"]
# A fortified longjmp refuses to change stacks.
_CORE_FLAGS = ["-O2", "-U_FORTIFY_SOURCE"]
_KERNEL_FLAGS = [
    "-O1",
    "-w",
    "-Wno-psabi",
    "-fno-strict-aliasing",
    "-fno-gnu-unique",
    "-fsanitize=alignment,bounds",
    "-fno-sanitize-recover=all",
    "-DSSBLAST_EMULATOR",
    *(f"-includecuda_{part}.h" for part in ("threads", "math")),
]

_ENTRY = """
template <class Params>
void emulator_call(void (*kernel)(Params), const void* bytes) {{
  struct Copy {{ Params params; }} copy;
  memcpy(&copy, bytes, sizeof copy);
  kernel(copy.params);
}}
template <class Params>
constexpr unsigned emulator_size(void (*)(Params)) {{ return sizeof(Params); }}

extern "C" void emulator_kernel(const void* params) {{ emulator_call({name}, params); }}
extern "C" unsigned emulator_params_size() {{ return emulator_size({name}); }}
"""


def require_gxx():
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the kernel emulator needs Linux and g++")


def _read(*patterns):
    return [file.read_bytes() for pattern in patterns for file in sorted(HERE.glob(pattern))]


def _run_gxx(folder, *arguments):
    run = subprocess.run(["g++", *_FLAGS, *arguments], cwd=folder, capture_output=True, text=True)
    if run.returncode:
        raise CompileError(f"g++ failed:\n{run.stderr[:6000]}")


def _cached(name, build):
    """``build(folder)`` leaves library.so in a temporary folder."""
    library = _CACHE / f"{name}.so"
    _CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            with tempfile.TemporaryDirectory(dir=_CACHE) as folder:
                build(Path(folder))
                Path(folder, "library.so").replace(library)
    return library


@functools.cache
def build_core():
    def build(folder):
        _run_gxx(folder, *_CORE_FLAGS, *HERE.glob("*.cpp"), "-o", "library.so")

    return _cached(f"core-{digest_of(_read('*.cpp', '*.h', 'include/*.h'), _CORE_FLAGS)}", build)


def build_kernel(source, arch):
    """The twins in include/ come before the package's headers of the same path."""
    require_gxx()
    headers = source.headers()
    twins = _read("include/**/*.h", *(f"include/{path}" for path in headers))
    flags = [*_KERNEL_FLAGS, f"-D__CUDA_ARCH__={re.search(r'[0-9]+', arch)[0]}0"]

    def build(folder):
        for path, text in headers.items():
            (folder / "src" / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / "src" / path).write_text(text, encoding="utf-8")
        text = source.text + _ENTRY.format(name=source.name)
        (folder / "kernel.cpp").write_text(text, encoding="utf-8")
        _run_gxx(folder, *flags, "-Isrc", "-c", "kernel.cpp")
        # Linked apart, so that the sanitizer's handlers are the emulator's and not its library's.
        _run_gxx(folder, "kernel.o", "-Wl,-Bsymbolic", "-o", "library.so")

    return _cached(f"{source.name}-{digest_of(source.text, headers, twins, flags, _ENTRY)}", build)
