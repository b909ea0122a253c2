"""Gaussian-process regression: fit by marginal likelihood, then predict with variances."""

import argparse

import torch

import ssblast_gemm as sg

NOISE = 0.1


def truth(points):
    return torch.sin(2 * points[:, 0]) * torch.cos(points[:, 1])


def covariance(left, right, length, signal):
    return signal**2 * torch.exp(torch.cdist(left, right).square() / (-2 * length**2))


def factorize_covariance(points, length, signal, noise):
    gram = covariance(points, points, length, signal)
    return sg.factorize(gram + torch.diag(noise.square().expand(len(points))), assume_a="pos")


def fit(points, observed):
    """Returns the length, signal and noise that make the observations likeliest."""
    logarithms = observed.new_tensor([1.0, 1.0, 0.3]).log().requires_grad_()
    optimizer = torch.optim.LBFGS([logarithms], line_search_fn="strong_wolfe", max_eval=15)

    def negative_log_likelihood():
        optimizer.zero_grad()
        factors = factorize_covariance(points, *logarithms.exp())
        loss = (observed @ factors.solve(observed) + factors.slogdet()[1]) / (2 * len(points))
        loss.backward()
        return loss

    optimizer.step(negative_log_likelihood)
    return logarithms.detach().exp()


def main(n, queries=64):
    torch.manual_seed(0)
    like = {"dtype": torch.float64, "device": "cuda" if torch.cuda.is_available() else "cpu"}
    train, test = (6 * torch.rand(count, 2, **like) - 3 for count in (n, queries))
    observed = truth(train) + NOISE * torch.randn(n, **like)

    length, signal, noise = fit(train, observed)
    factors = factorize_covariance(train, length, signal, noise)
    cross = covariance(train, test, length, signal)
    mean = factors.solve(observed) @ cross
    deviation = (signal**2 - (cross * factors.solve(cross)).sum(dim=0)).sqrt()

    misses = mean - truth(test)
    error = misses.square().mean().sqrt().item()
    coverage = (misses.abs() < 2 * deviation).double().mean().item()
    print(f"fitted: length {length:.3f}, signal {signal:.3f}, noise {noise:.3f}")
    print(f"{n} observations with noise {NOISE}: the mean is off by {error:.3f} (RMS)")
    print(f"{coverage:.0%} of the true values lie within two standard deviations")
    return noise.item(), error, coverage


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2000, help="observations")
    main(parser.parse_args().size)
