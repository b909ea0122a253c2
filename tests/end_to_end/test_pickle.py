import copy
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import ssblast_gemm as sg
from tests.support.systems import M, V, normal, positive_definite


@pytest.fixture(params=["pickle", "deepcopy"])
def duplicate(request):
    return copy.deepcopy if request.param == "deepcopy" else lambda x: pickle.loads(pickle.dumps(x))


def test_a_copy_has_the_options_and_its_own_matrix(duplicate, device):
    a, b = torch.tensor(positive_definite(300), device=device), normal(300)
    factors = sg.factorize(a, precision="fp16x2", assume_a="pos")
    expected, twin = factors.solve(b), duplicate(factors)
    a.zero_()
    x, report = twin.solve(b, return_report=True)
    torch.testing.assert_close(x, expected, rtol=0, atol=1e-13)
    assert (report.precision, report.attempts[0].method) == ("fp16x2", "Cholesky")


@pytest.mark.parametrize("shape", [(4, 4), (3, 4, 4), (2, 1100, 1100)])
def test_what_was_factored_is_stored_and_not_a_changed_original(duplicate, shape):
    a = np.float32(normal(*shape))
    factors, b = sg.factorize(a), normal(shape[-1])
    expected = factors.solve(b)
    a *= 2
    assert_allclose(duplicate(duplicate(factors)).solve(b), expected, rtol=1e-8)


def test_a_matrix_that_has_changed_is_not_stored():
    a = M.copy()
    factors = sg.factorize(a)
    a[0, 0] = 7
    with pytest.raises(ValueError, match="A has changed"):
        pickle.dumps(factors)


def test_a_gpu_that_is_not_here_is_replaced():
    state = sg.factorize(torch.tensor(M)).__getstate__() | {"home": "cuda:99", "device": "cuda:99"}
    factors = sg.Factorization.__new__(sg.Factorization)
    factors.__setstate__(state)
    assert factors.solve(V).tolist() == [1, 2]


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match=r"format 2.*upgrade"):
        sg.Factorization.__new__(sg.Factorization).__setstate__({"version": 2})


@pytest.mark.gpu
def test_cupy_stays_cupy(duplicate):
    cupy = pytest.importorskip("cupy")
    assert duplicate(sg.factorize(cupy.asarray(M))).solve(V).get().tolist() == [1, 2]
