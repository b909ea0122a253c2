"""The model catches faults that are planted in the kernel."""

import subprocess
import sys
from pathlib import Path

import pytest

from ssblast_gemm.detect import describe_gpu
from tests.support.blackwell.faults import FAULTS, outcome
from tests.support.emulator import KernelError

pytestmark = pytest.mark.timeout(120)


@pytest.mark.parametrize("name", FAULTS)
def test_on_the_emulator(name):
    try:
        report = outcome("emulator", name)
    except KernelError as error:
        report = str(error)
    assert FAULTS[name][1] in report


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["wrong_scale_id", "wrong_swizzle", "no_wait_for_sums", "no_wait_for_writers"]
)
def test_on_hopper(name):
    if describe_gpu(0).capability != (9, 0):
        pytest.skip("the model runs on a Hopper GPU")
    child = subprocess.run(
        [sys.executable, "-m", "tests.support.blackwell.faults", name],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert FAULTS[name][1] in child.stdout + child.stderr
