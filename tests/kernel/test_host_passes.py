"""The plain passes' own shortcuts."""

from fractions import Fraction

import numpy as np
import pytest
import torch

from benchmarks.families import make
from ssblast_gemm.solver.matrix.passes import Passes
from ssblast_gemm.solver.matrix.scaled import Scaled


@pytest.mark.parametrize("threads", [4, 16, 256])
def test_the_checksum_outlasts_a_change_of_threads(monkeypatch, threads):
    a = make("gaussian", 1500)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    expected = Passes().checksum(a)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    np.testing.assert_array_equal(Passes().checksum(a), expected)


@pytest.mark.parametrize("count", [0, 1, 4, 5])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("family", ["gaussian", "complex"])
@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (64, 64), (301, 290)])
def test_products_in_blocks_match_plain_ones(family, shape, transposed, count):
    rows, columns = (2.0 ** torch.arange(size).remainder(7).double() for size in shape)
    scaled = Scaled(make(family, 310)[2 : 2 + shape[0], 1 : 1 + shape[1]], rows, 1 / columns)
    x = make(family, 310, seed=1)[:count, : shape[not transposed]]
    product = Passes().multiply(scaled, x, transposed)
    magnitudes = Passes().magnitudes(scaled, x, transposed, is_rough=False)
    found = Passes().accurate_product(scaled, x, transposed)
    assert found.shape == product.shape and ((found - product).abs() <= 1e-15 * magnitudes).all()


@pytest.mark.parametrize("transposed", [False, True])
def test_equal_terms_do_not_pile_up_rounding(transposed):
    n = 1000
    ones, exact = torch.ones((1, n), dtype=torch.float64), float(Fraction(0.3) * n)
    scaled = Scaled(0.3 * ones.expand(n, n).contiguous(), ones[0])
    product = Passes().accurate_product(scaled, ones, transposed)
    assert (product - exact).abs().max() <= n**0.5 / 2 * 2.0**-53 * exact
