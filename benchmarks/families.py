"""The matrix families on which the solver's speed and accuracy are measured."""

import math

import torch

FAMILIES = {
    "gaussian": "independent N(0, 1) entries; needs pivoting",
    "uniform": "uniform in [-1/2, 1/2), as in HPL",
    "scaled": "gaussian with rows and columns scaled by 1e-8 to 1e8",
    "kernel": "Gaussian-process covariance: RBF in 8 dimensions, noise variance 0.01",
    "bem": "first-kind boundary elements on an ellipsoid",
    "shifted": "gaussian / sqrt(n) + 2I: well conditioned, far from diagonally dominant",
    "dominant": "uniform with the row's 1-norm on the diagonal, as in HPL-MxP",
    "shuffled": "dominant with its rows in random order",
    "sine": "the discrete sine transform: orthogonal, and hard on a pivot search",
    "jitter": "a noise-free Gaussian process: RBF in 3 dimensions, 1e-6 on the diagonal",
    "spline": "thin-plate interpolation: symmetric, indefinite, with a zero diagonal",
    "complex": "complex128 with independent standard normal entries",
    "cond1e4": "singular values spaced evenly in the logarithm; any cond<number> is accepted",
}

# cdist's temporaries are several times its result, which would not fit at the largest sizes.
_DISTANCE_ROWS = 8192


def make(family, n, device="cpu", seed=0):
    """Return the (n, n) matrix of `family`: float64, or complex128 for "complex"."""
    rng = torch.Generator(device).manual_seed(seed)
    like = {"device": device, "dtype": torch.float64}
    if family == "gaussian":
        return torch.randn(n, n, generator=rng, **like)
    if family == "complex":
        return torch.randn(n, n, generator=rng, device=device, dtype=torch.complex128)
    if family == "uniform":
        return torch.rand(n, n, generator=rng, **like).sub_(0.5)
    if family == "dominant":
        a = make("uniform", n, device, seed)
        a.diagonal().copy_(torch.linalg.vector_norm(a, 1, dim=1))
        return a
    if family == "shuffled":
        return make("dominant", n, device, seed)[torch.randperm(n, generator=rng, device=device)]
    if family == "sine":
        index = torch.arange(1, n + 1, **like)
        return torch.outer(index, index).mul_(math.pi / (n + 1)).sin_()
    if family == "shifted":
        a = make("gaussian", n, device, seed).div_(math.sqrt(n))
        a.diagonal().add_(2.0)
        return a
    if family == "kernel":
        a = _distances(torch.randn(n, 8, generator=rng, **like)).square_().div_(-8.0).exp_()
        a.diagonal().fill_(1.01)
        return a
    if family == "bem":
        a = _distances(_ellipsoid_points(n, device)).reciprocal_()
        a.diagonal().fill_(1.5 * math.sqrt(n))
        return a
    if family in ("jitter", "spline"):
        a = _distances(torch.rand(n, 3, generator=rng, **like)).fill_diagonal_(0)
        if family == "spline":
            return torch.xlogy(a.square(), a, out=a)
        a.square_().div_(-0.18).exp_().diagonal().add_(1e-6)
        return a
    if family == "scaled":
        rows, columns = 10.0 ** (16 * torch.rand(2, n, generator=rng, **like) - 8)
        return make("gaussian", n, device, seed).mul_(rows[:, None]).mul_(columns)
    if family.startswith("cond"):
        decades = math.log10(float(family.removeprefix("cond")))
        left, right = (torch.linalg.qr(torch.randn(n, n, generator=rng, **like)).Q for _ in "UV")
        return (left * torch.logspace(0, -decades, n, **like)) @ right
    raise ValueError(f"unknown family {family!r}; choose from {', '.join(FAMILIES)}")


def _distances(points):
    distances = points.new_empty(len(points), len(points))
    for rows, out in zip(
        points.split(_DISTANCE_ROWS), distances.split(_DISTANCE_ROWS), strict=True
    ):
        out.copy_(torch.cdist(rows, points))
    return distances


def _ellipsoid_points(n, device):
    """A Fibonacci lattice on the ellipsoid with semi-axes 1, 0.8 and 0.6."""
    index = torch.arange(n, device=device, dtype=torch.float64) + 0.5
    z = 1 - 2 * index / n
    angle = math.pi * (1 + math.sqrt(5)) * index
    radius = (1 - z * z).sqrt()
    return torch.stack([radius * angle.cos(), 0.8 * radius * angle.sin(), 0.6 * z], dim=1)
