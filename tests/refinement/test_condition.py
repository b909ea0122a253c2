import numpy as np
import pytest
from scipy.linalg import LinAlgWarning

import ssblast_gemm as sg


@pytest.mark.parametrize("n", [100, 700, 1100])
def test_an_inverse_too_large_to_measure_still_warns(device, n):
    # The inverse has entries up to 2^(n - 1), so the probe's norm, or the probe itself, overflows.
    a = np.eye(n) - 2 * np.eye(n, k=1)
    with pytest.warns(LinAlgWarning, match="singular to working precision"):
        _, report = sg.solve(a, a @ np.ones(n), device=device, return_report=True)
    assert report.rcond < 2.0**-90


@pytest.mark.parametrize("precision", ["fp16x2", "fp64"])
def test_the_estimate_is_near_the_truth(device, precision):
    a = np.random.default_rng(0).choice([-1.0, 1.0], (300, 300))
    _, report = sg.solve(a, a[0], precision=precision, device=device, return_report=True)
    assert 0.9 < report.rcond * np.linalg.cond(a, np.inf) < 3
