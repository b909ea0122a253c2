"""Emits an int8 kernel, links it into call_emitted.cpp with nvcc, and runs that on the GPU."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

import torch

import ssblast_gemm as sg

CALLER = Path(__file__).with_name("call_emitted.cpp")


def current_arch():
    major, minor = torch.cuda.get_device_capability()
    return f"sm_{major}{minor}{'a' if major in (9, 10) else ''}"


def build(folder, arch):
    kernel, program = folder / "s8_256_384_512.cu", folder / "call_emitted"
    sg.emit_kernel(m=256, n=384, k=512, atype="s8", file=kernel, arch=arch)
    target = f"-gencode=arch={arch.replace('sm', 'compute')},code={arch}"
    flags = ["-O3", "-std=c++20", target, "--expt-relaxed-constexpr"]
    subprocess.run(["nvcc", *flags, CALLER, kernel, "-o", program], check=True)
    return program


def main(folder):
    if not torch.cuda.is_available():
        print(f"built {build(folder, 'sm_90a')} for an H100; there is no GPU here to run it")
        return
    subprocess.run([build(folder, current_arch())], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/emitted"))
    folder = parser.parse_args().folder
    if shutil.which("nvcc") is None:
        sys.exit("this example needs nvcc, from the CUDA toolkit")
    main(folder)
