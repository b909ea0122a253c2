"""Gaussian-process regression: one Cholesky factorisation gives the mean and the variance."""

import argparse

import torch

import ssblast_gemm as sg

NOISE = 0.1


def truth(points):
    return torch.sin(2 * points[:, 0]) * torch.cos(points[:, 1])


def covariance(left, right):
    return torch.cdist(left, right).square_().div_(-2).exp_()


def main(n, queries=64):
    torch.manual_seed(0)
    like = {"dtype": torch.float64, "device": "cuda" if torch.cuda.is_available() else "cpu"}
    train, test = (6 * torch.rand(count, 2, **like) - 3 for count in (n, queries))
    observed = truth(train) + NOISE * torch.randn(n, **like)

    gram = covariance(train, train)
    gram.diagonal().add_(NOISE**2)
    factors = sg.factorize(gram, assume_a="pos")
    weights, report = factors.solve(observed, return_report=True)

    cross = covariance(train, test)
    mean = weights @ cross
    deviation = (1 - (cross * factors.solve(cross)).sum(dim=0)).sqrt()

    misses = mean - truth(test)
    error = misses.square().mean().sqrt().item()
    coverage = (misses.abs() < 2 * deviation).double().mean().item()
    print(report)
    print(f"{n} observations with noise {NOISE}: the mean is off by {error:.3f} (RMS)")
    print(f"{coverage:.0%} of the true values lie within two standard deviations")
    return error, coverage


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4000, help="observations")
    main(parser.parse_args().size)
