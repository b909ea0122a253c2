"""Checks a solution against the accuracy contract, sharing no code with the solver."""

import math

import torch

# Short sums keep the residual's own rounding well under the bound that it is held to.
_BLOCK = 256


def errors(a, x, b):
    """The worst column's normwise and componentwise backward errors, and the contract's verdict."""
    n = len(a)
    x, b = x.reshape(n, -1), b.reshape(n, -1)
    products, magnitudes, row_norms = [], b.abs(), 0
    for columns, rows in zip(a.split(_BLOCK, dim=1), x.split(_BLOCK), strict=True):
        products.append(columns @ rows)
        absolute = columns.abs()
        magnitudes = magnitudes + absolute @ rows.abs()
        row_norms = row_norms + absolute.sum(dim=1)
    residual = (b - torch.stack(products, dim=-1).sum(dim=-1)).abs()
    normwise = float((residual.amax(dim=0) / x.abs().amax(dim=0) / row_norms.max()).max())
    return {
        "backward_error": normwise,
        "componentwise_error": float((residual / magnitudes).max()),
        "meets_contract": normwise <= max(math.sqrt(n), 4) * 2.0**-53,
    }
