"""The kernel's descriptors, and the layouts that it and the model assume, are CUTLASS's."""

import importlib.util
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from ssblast_gemm.gemm import DTYPES, to_blocked
from ssblast_gemm.gemm.emit.run import find_nvcc
from ssblast_gemm.runtime.source import PACKAGE_ROOT
from tests.support.blackwell import MODEL


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    """The (ours, theirs) pairs that cutlass_oracle.cpp prints, by name."""
    cutlass = importlib.util.find_spec("cutlass_library")
    if not (cutlass and find_nvcc() and shutil.which("g++")):
        pytest.skip(
            "needs g++, the CUDA Toolkit and `pip install --no-deps nvidia-cutlass==4.2.0.0`"
        )
    program = tmp_path_factory.mktemp("oracle") / "oracle"
    folders = (Path(cutlass.origin).parent / "source/include", PACKAGE_ROOT, MODEL)
    source = Path(__file__).with_name("cutlass_oracle.cpp")
    # nvcc only adds the toolkit's headers: this is a host program, and links no CUDA library.
    flags = ["-std=c++17", "-w", "-cudart=none", *(f"-I{folder}" for folder in folders)]
    subprocess.run([find_nvcc(), *flags, source, "-o", program], check=True)
    found = {}
    for line in subprocess.check_output([program], text=True).splitlines():
        if not line.startswith("ERROR: cast_smem_ptr_to_uint"):
            name, ours, theirs = line.split()
            found.setdefault(name.partition("/")[0], []).append((int(ours), int(theirs)))
    return found


@pytest.mark.parametrize(
    "name",
    [
        *DTYPES,
        "e5m2xe4m3",
        "operand_descriptor",
        "chunk_descriptor",
        "swizzle",
        "transposes",
        "transposed_descriptor",
        "transposed_swizzle",
        "mxfp8_scales",
        "mxfp4_scales",
        "nvfp4_scales",
    ],
)
def test_agrees(facts, name):
    ours, theirs = zip(*facts[name], strict=True)
    assert list(map(hex, ours)) == list(map(hex, theirs))


def test_to_blocked_agrees(facts):
    scales = torch.randint(255, (256, 8), generator=torch.manual_seed(0), dtype=torch.uint8)
    blocked = to_blocked(scales.view(torch.float8_e8m0fnu)).view(torch.uint8)
    indices, offsets = torch.tensor(facts["blocked"]).T
    assert torch.equal(blocked[offsets], scales.flatten()[indices])
