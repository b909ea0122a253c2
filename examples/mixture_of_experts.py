"""A mixture-of-experts block in two launches of grouped_gemm. The host never waits for the GPU."""

import argparse

import torch

import ssblast_gemm as sg


class MixtureOfExperts(torch.nn.Module):
    """For inference: each token goes to its best `chosen` experts, which are gated networks."""

    def __init__(self, width, hidden, experts, chosen):
        super().__init__()
        self.chosen = chosen
        self.router = torch.nn.Linear(width, experts, bias=False)
        # The rows of `up` alternate between a gate and the value that it multiplies.
        self.up = torch.nn.Parameter(torch.randn(experts, 2 * hidden, width) / width**0.5)
        self.down = torch.nn.Parameter(torch.randn(experts, width, hidden) / hidden**0.5)

    def route(self, x):
        """Gives each token's experts, and their weights."""
        scores, experts = self.router(x).topk(self.chosen)
        return experts, scores.float().softmax(dim=1)

    @torch.no_grad()
    def forward(self, tokens):
        x = tokens.reshape(-1, tokens.shape[-1])
        experts, weights = self.route(x)
        in_order, order = experts.flatten().sort(stable=True)
        every = torch.arange(len(self.up), device=x.device)
        ends = torch.searchsorted(in_order, every, right=True, out_int32=True)

        rows = x[order // self.chosen]
        hidden = sg.grouped_gemm(rows, self.up, ends, activation="silu_gate", out_dtype=x.dtype)
        results = sg.grouped_gemm(hidden, self.down, ends)
        by_token = results[order.argsort()].unflatten(0, weights.shape)
        return (by_token * weights[..., None]).sum(dim=1).to(x.dtype).view(tokens.shape)


def by_a_loop(block, x):
    """Computes the same in float32, one expert at a time."""
    experts, weights = block.route(x)
    y = torch.zeros_like(x, dtype=torch.float32)
    for expert, (up, down) in enumerate(zip(block.up.float(), block.down.float(), strict=True)):
        tokens, places = (experts == expert).nonzero(as_tuple=True)
        both = x[tokens].float() @ up.T
        hidden = torch.nn.functional.silu(both[:, 0::2]) * both[:, 1::2]
        y[tokens] += weights[tokens, places, None] * (hidden @ down.T)
    return y


@torch.no_grad()
def main(width, tokens=512):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    block = MixtureOfExperts(width, width // 2, experts=16, chosen=2).to(device, torch.bfloat16)
    x = torch.randn(tokens, width, device=device, dtype=torch.bfloat16)
    exact = by_a_loop(block, x)
    error = ((block(x) - exact).norm() / exact.norm()).item()
    print(f"the output is within {error:.2%} of a loop over the experts in float32, in norm")
    return error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024, help="the block's width")
    main(parser.parse_args().size)
