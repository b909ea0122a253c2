"""Small corrections to many right-hand sides, in int8 digits."""

import pytest
import torch

import ssblast_gemm as sg
from benchmarks.accuracy import errors
from benchmarks.families import make
from ssblast_gemm.solver.factor import product_solver
from ssblast_gemm.solver.factor.rounding import rounded_terms
from ssblast_gemm.solver.gpu import digit_products
from ssblast_gemm.solver.gpu import factors as gpu_factors
from ssblast_gemm.solver.planning import costs
from ssblast_gemm.solver.planning.precisions import PRECISIONS
from tests.support.emulator import emulated_gpu


@pytest.mark.parametrize(("name", "is_column_major"), [("int8x3", True), ("int8x5", False)])
def test_a_product_is_that_of_the_rounded_rows(monkeypatch, kernel_device, name, is_column_major):
    monkeypatch.setattr(digit_products, "_SIDE", 256)
    digits, (count, terms, columns) = PRECISIONS[name], (9, 300, 271)
    left, right = make("scaled", terms)[:count], make("uniform", terms, seed=1)[:, :columns]
    right = right.T.contiguous().T if is_column_major else right
    down, across = (2.0 ** (torch.arange(n).double() % 7) for n in (terms, columns))
    guarded = torch.zeros(count + 1, columns + 3, dtype=torch.float64, device=kernel_device)
    *operands, down_there, across_there = (x.to(kernel_device) for x in (left, right, down, across))
    out = guarded[:count, : columns + 1]
    digit_products.subtract_in_digits(0, digits, out, *operands, (down_there, across_there))

    right, expected = right * down[:, None] * across, 0
    for part in (slice(256), slice(256, None)):
        a, b = rounded_terms(left[:, part], digits), rounded_terms(right[part].T, digits)
        expected -= sum(a[i] @ b[j].T for i in range(len(a)) for j in range(len(a) - i))
    found, sizes = out.cpu()[:, :columns], left.abs().amax(1)[:, None] * right.abs().amax(0)
    assert ((found - expected).abs() <= 2.0**-46 * sizes).all()
    assert ((found + left @ right).abs() <= terms * digits.term_error * sizes).all()
    assert not guarded[count:].any() and not guarded[:, columns:].any()


@pytest.mark.parametrize("name", ["int8x3", "int8x4", "int8x5"])
def test_the_bound_on_a_term_holds_where_errors_add_up(name):
    digits = PRECISIONS[name]
    # The smallest first digit, and then the largest.
    value = 64 + sum(-127.99 * 256.0**-i for i in range(1, digits.storage.planes + 1)) + 0.004
    terms = [term.item() for term in rounded_terms(torch.tensor([[value]], dtype=float), digits)]
    product = sum(x * y for i, x in enumerate(terms) for y in terms[: len(terms) - i])
    assert 0 < abs(product - value**2) <= digits.term_error * value**2


@pytest.mark.parametrize(("family", "is_small"), [("gaussian", True), ("cond1e13", False)])
def test_only_a_small_correction_goes_in_digits(monkeypatch, family, is_small):
    for module, name, value in (
        (costs, "_FEWEST_COLUMNS_IN_DIGITS", 1),
        (costs, "_FEWEST_PRODUCTS_IN_DIGITS", 1),
        (gpu_factors, "_FEWEST_IN_DIGITS", 1),
        (product_solver, "_BLOCK", 128),
    ):
        monkeypatch.setattr(module, name, value)
    a, b = make(family, 191), make("gaussian", 191, seed=1)[:, : costs.MOST_PROGRAM_VECTORS + 1]
    with emulated_gpu("sm_90a") as gpu:
        factors = sg.factorize(a, precision="int8x6", device=gpu.route())
        gpu.launched.clear()
        x = factors.solve(b)
    assert errors(a, x, b)["meets_contract"]
    assert any(name.startswith("cut_into_digits") for name in gpu.launched) == is_small
    assert gpu.launched.count("measure_vectors") == 1 or not is_small


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "n", "trans"),
    [
        ("gaussian", 4501, "N"),
        ("gaussian", 4501, "T"),
        ("bem", 4096, "N"),
        ("jitter", 4096, "N"),
    ],
)
def test_many_columns_are_as_accurate_as_few(family, n, trans):
    a = make(family, n, "cuda")
    factors, op = sg.factorize(a, precision="fp64"), a.T if trans == "T" else a
    b = op @ make("gaussian", n, "cuda", seed=1)[:, :700]
    x = factors.solve(b, trans=trans)
    assert errors(op, x[:, ::50], b[:, ::50])["meets_contract"]
    assert ((b - op @ x).abs() / (op.abs() @ x.abs())).max() < 2.0**-49
