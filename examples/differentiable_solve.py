"""An inverse problem: recover a slab's albedo by differentiating through a dense solve.

Light u in a scattering slab obeys u = source + albedo * K u. The backward pass solves with the
transpose, on the factors of the forward pass.
"""

import argparse

import torch

import ssblast_gemm as sg


def main(n):
    like = {"dtype": torch.float64, "device": "cuda" if torch.cuda.is_available() else "cpu"}
    depth = (torch.arange(n, **like) + 0.5) / n
    scattering = 2.5 / n * torch.exp(-5 * (depth[:, None] - depth).abs())
    source = torch.exp(-5 * depth)

    def light(albedos):
        """For the albedo at the front and at the back, with a straight line between them."""
        albedo = torch.lerp(albedos[0], albedos[1], depth)
        return sg.solve(torch.eye(n, **like) - albedo[:, None] * scattering, source)

    true = torch.tensor([0.9, 0.4], **like)
    measured = light(true)
    albedos = torch.full((2,), 0.5, requires_grad=True, **like)
    optimizer = torch.optim.LBFGS([albedos], line_search_fn="strong_wolfe", tolerance_change=1e-14)

    def misfit():
        optimizer.zero_grad()
        loss = (light(albedos) / measured - 1).square().mean()
        loss.backward()
        return loss

    optimizer.step(misfit)
    error = (albedos - true).abs().max().item()
    print(f"recovered the albedos {albedos.tolist()}, within {error:.1e} of {true.tolist()}")
    return error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1000, help="layers of the slab")
    main(parser.parse_args().size)
