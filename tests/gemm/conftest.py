import pytest
import torch

from ssblast_gemm.gemm.families import FAMILIES


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in FAMILIES)])
def family_device(request, monkeypatch):
    """The CPU, then the GPU with each family that it can run."""
    if request.param == "cpu":
        return "cpu"
    major, minor = torch.cuda.get_device_capability()
    if not FAMILIES[request.param].runs_on(10 * major + minor):
        pytest.skip(f"this GPU cannot run the {request.param} family")
    monkeypatch.setenv("SSBLAST_GEMM_FAMILY", request.param)
    return "cuda"
