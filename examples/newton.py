"""Newton's method for Chandrasekhar's H-equation, whose dense Jacobian changes at each step.

`update` keeps the old factors for as long as they pay, and each step is still exact to float64.
"""

import argparse
import math

import torch

import ssblast_gemm as sg

ALBEDO = 0.9


def main(n):
    like = {"dtype": torch.float64, "device": "cuda" if torch.cuda.is_available() else "cpu"}
    cosine = (torch.arange(n, **like) + 0.5) / n
    scattering = ALBEDO / (2 * n) * cosine[:, None] / (cosine[:, None] + cosine)

    h, factors = torch.ones(n, **like), None
    for number in range(1, 21):
        image = 1 / (1 - scattering @ h)
        jacobian = torch.eye(n, **like) - image.square()[:, None] * scattering
        if factors is None:
            factors = sg.factorize(jacobian)
        else:
            factors.update(jacobian)
        step, report = factors.solve(image - h, return_report=True)
        h += step
        print(f"step {number}: {step.abs().max():.1e}, {report.attempts[-1]}")
        if step.abs().max() < 1e-10:
            break

    error = abs(h.mean().item() - 2 / (1 + math.sqrt(1 - ALBEDO)))
    print(f"the mean of H is within {error:.1e} of its exact value")
    return error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4000, help="directions")
    main(parser.parse_args().size)
