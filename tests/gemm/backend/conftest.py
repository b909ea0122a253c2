import pytest

from ssblast_gemm.detect import describe_gpu
from ssblast_gemm.gemm.families import FAMILIES
from ssblast_gemm.gemm.selection.targets import FAMILY_SETTING
from ssblast_gemm.runtime import forget_launches


@pytest.fixture(autouse=True)
def private_tuning_results(tmp_path, monkeypatch):
    monkeypatch.setenv("SSBLAST_GEMM_CONFIGS", str(tmp_path))
    forget_launches()


@pytest.fixture
def force_family(monkeypatch):
    def force(name):
        major, minor = describe_gpu(0).capability
        if not FAMILIES[name].runs_on(10 * major + minor):
            pytest.skip(f"this GPU cannot run the {name} family")
        monkeypatch.setenv(FAMILY_SETTING, name)

    return force
