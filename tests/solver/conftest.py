import pytest

from tests.emulator import emulated_gpu


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request):
    """Where to keep the tensors that the kernels of GPU 0 work on."""
    if request.param == "cuda":
        yield "cuda"
    else:
        with emulated_gpu("sm_90a", sm_count=4):
            yield "cpu"
