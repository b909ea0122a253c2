import pytest
import torch

from ssblast_gemm.gemm import DTYPES
from ssblast_gemm.gemm.diagnostics.selftest import selftest, selftest_cases
from ssblast_gemm.gemm.formats import reference


@pytest.mark.timeout(300)
def test_every_format_passes(device):
    checks = list(selftest(device))
    assert [(check.name, check.shape) for check in checks] == selftest_cases()
    assert {check.name for check in checks} == set(DTYPES)
    assert [check for check in checks if not check.passed] == []


def test_an_element_that_is_never_written_fails(monkeypatch):
    multiply = reference.multiply

    def skip_the_last_element(product, out):
        whole = torch.empty_like(out)
        multiply(product, whole)
        out.flatten()[:-1] = whole.flatten()[:-1]

    monkeypatch.setattr(reference, "multiply", skip_the_last_element)
    assert not next(selftest("cpu")).passed
