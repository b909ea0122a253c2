"""Matrices that are made and checked by rows, as no device holds them whole."""

import math

import torch

FAMILIES = ("gaussian", "complex", "jitter")
#: Rows are drawn in runs of this many, so that a matrix does not depend on how it is cut.
_RUN = 512


def make_rows(family, n, rows, device, home=None):
    """Returns those rows of a family of families.py, drawn on `device` and kept on `home`."""
    dtype = torch.complex128 if family == "complex" else torch.float64
    out = torch.empty((len(rows), n), dtype=dtype, device=home or device)
    staging = out.device.type == "cpu" and torch.device(device).type == "cuda"
    staging = torch.empty((_RUN, n), dtype=dtype, pin_memory=True) if staging else None
    rng = torch.Generator(device).manual_seed(0)
    points = torch.rand(n, 3, generator=rng, dtype=torch.float64, device=device)
    for first in range(rows.start // _RUN * _RUN, rows.stop, _RUN):
        if family == "jitter":
            squares = (points[first : first + _RUN, None] - points).square_().sum(2)
            run = squares.div_(-0.18).exp_()
            run.diagonal(first).add_(1e-6)
        else:
            run = torch.randn(
                _RUN, n, generator=rng.manual_seed(1 + first), dtype=dtype, device=device
            )
        run = run[max(rows.start - first, 0) : rows.stop - first]
        run = run if staging is None else staging[: len(run)].copy_(run)
        out[max(first - rows.start, 0) :][: len(run)] = run
    return out


def right_side(n, device):
    rng = torch.Generator().manual_seed(1)
    return torch.randn(n, generator=rng, dtype=torch.float64).to(device)


def residual_and_norm(strips, x, b):
    """Returns ‖b − Ax‖∞ and ‖A‖∞ over strips of rows, given the same rows of b."""
    found, first = x.new_zeros(2, dtype=torch.float64), 0
    for strip in strips:
        residual = b[first : first + len(strip)] - (strip * x).sum(1)
        sizes = torch.stack([residual.abs().amax(), strip.abs().sum(1).amax()])
        found, first = torch.maximum(found, sizes), first + len(strip)
    return found


def verdict(residual, norm, x):
    error = float(residual / norm / x.abs().amax())
    meets = error <= max(math.sqrt(len(x)), 4) * 2.0**-53
    return f"backward error {error:.1e} ({'meets' if meets else 'MISSES'} the contract)"
