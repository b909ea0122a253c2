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


def batch_errors(a, x, b):
    """The same for the worst member of a batch, with x and b of shape (..., n, k).

    A small system's bound is only four roundings, so the residual is taken with more digits: the
    products of the operands' leading bits are exact.
    """
    n = a.shape[-1]
    a, b = a.to(x.dtype), b.to(x.dtype)
    a_head, x_head = _leading_bits(a, -1), _leading_bits(x, -2)
    residual = ((b - a_head @ x_head) - (a_head @ (x - x_head) + (a - a_head) @ x)).abs()
    norms = a.abs().sum(dim=-1).amax(dim=-1, keepdim=True)
    largest = residual.amax(dim=-2)
    normwise = float(torch.where(largest == 0, 0, largest / x.abs().amax(dim=-2) / norms).max())
    terms = (a.abs() @ x.abs() + b.abs()).clamp(min=2.0**-1022)
    return {
        "backward_error": normwise,
        "componentwise_error": float((residual / terms).max()),
        "meets_contract": normwise <= max(math.sqrt(n), 4) * 2.0**-53,
    }


def _leading_bits(values, axis):
    """Rounds to about 18 bits of the largest entry along the axis."""
    rounder = values.abs().amax(dim=axis, keepdim=True) * 2.0**35
    rounder = rounder * (1 + 1j) if values.is_complex() else rounder
    return values + rounder - rounder
