"""Inverses and likelihoods whose products or factors are in int8 digits."""

import functools

import numpy as np
import pytest
import torch

from benchmarks.families import make
from ssblast_gemm import gaussian_logpdf, linalg
from ssblast_gemm.linalg import likelihood
from ssblast_gemm.solver.factor.inverse import inverse_of_root
from ssblast_gemm.solver.factor.product_solver import subtract_in_float64
from ssblast_gemm.solver.gpu import inverse_products
from ssblast_gemm.solver.matrix.placement import CPU, Route
from ssblast_gemm.solver.planning.precisions import PRECISIONS


@pytest.mark.parametrize("family", ["gaussian", "complex"])
def test_three_products_of_digits_are_as_accurate_as_float64(monkeypatch, kernel_device, family):
    monkeypatch.setattr(inverse_products, "_FEWEST_IN_DIGITS", 1)
    # As between a triangle and its inverse, the terms' factors have opposite scales.
    a, scales = make(family, 60), torch.logspace(0, 12, 60, dtype=torch.float64)
    left, right = a[:9] * scales, a[:, 20:31] / scales[:, None]
    out = a.new_zeros((9, 11), device=kernel_device)
    inverse_products.subtract_in_parts(0, out, left.to(kernel_device), right.to(kernel_device))
    error = out.cpu().numpy() + left.numpy().astype(np.clongdouble) @ right.numpy()
    assert (abs(error) <= 2**-50 * (left.abs() @ right.abs()).numpy()).all()


@pytest.mark.gpu
@pytest.mark.parametrize("assume_a", ["gen", "pos"])
def test_an_inverse_in_digits_is_as_good_as_the_librarys(monkeypatch, assume_a):
    in_parts = functools.partial(inverse_products.subtract_in_parts, 0)
    monkeypatch.setattr(inverse_products, "products_for", lambda _: in_parts)
    monkeypatch.setattr(inverse_products.tiles, "gpu_for", lambda _: None)
    a = make("jitter", 3001, "cuda")
    b = a.sum(1)
    ours, theirs = (
        max((x @ b - 1).abs().max(), (b @ x - 1).abs().max())
        for x in (linalg.inv(a, assume_a=assume_a), torch.linalg.inv(a))
    )
    assert ours <= 10 * theirs


def test_a_rough_inverse_loses_few_digits():
    k = make("kernel", 300)
    inverse = inverse_of_root(linalg.cholesky(k), subtract_in_float64, is_rough=True)
    assert (inverse @ k - torch.eye(300)).abs().max() < 1e-10


@pytest.mark.parametrize("name", ["int8x3", "int8x5"])
def test_factors_in_digits_are_measured_and_replaced_if_need_be(name):
    k, y, atol = make("kernel", 600) * 1e6, make("gaussian", 600)[:, :2], 1e-5
    digits = PRECISIONS[name]
    root, logarithm, solved = likelihood.member_by_digits(k, y, atol, digits, Route(CPU))
    assert abs(logarithm - torch.logdet(k)) <= atol
    assert (root.T @ root - k).abs().max() <= 1e-7 * k.max()
    assert (k @ solved - y).abs().max() <= 1e-13 * (k @ solved.abs()).max()
    assert likelihood.member_by_digits(-k, y, atol, digits, Route(CPU)) is None


@pytest.mark.gpu
@pytest.mark.parametrize("has_cheap_factors", [False, True])
@pytest.mark.parametrize("family", ["kernel", "jitter"])
def test_atol_bounds_the_value_and_the_gradient(monkeypatch, family, has_cheap_factors):
    monkeypatch.setattr(likelihood, "_STEPS_ON_DIGITS", -1000 if has_cheap_factors else 1000)
    monkeypatch.setattr(likelihood, "_COLUMN_SECONDS", 0)
    k = make(family, 9001, "cuda")
    y = torch.linalg.cholesky(k) @ torch.randn_like(k[0])
    values = [gaussian_logpdf(k.requires_grad_(), y, atol=atol) for atol in (1e-2, None)]
    cheap, accurate = (torch.autograd.grad(value, k)[0] for value in values)
    assert abs(values[0] - values[1]) <= 1e-2
    assert (cheap - accurate).norm() <= 1e-3 * accurate.norm()
