import pytest

from ssblast_gemm.detect import gpu_count, gpu_problem, nvrtc_version
from tests.support.emulator import emulated_gpu


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (gpu_count() == 0 or gpu_problem()):
        pytest.skip(f"needs an NVIDIA GPU: {gpu_problem() or 'none was found'}")
    if item.get_closest_marker("compile") and nvrtc_version() is None:
        pytest.skip("needs NVRTC, which the cuda12 and cuda13 extras install")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request):
    """Where to keep the tensors that the kernels of GPU 0 work on."""
    if request.param == "cuda":
        yield "cuda"
    else:
        with emulated_gpu("sm_90a", sm_count=4):
            yield "cpu"
