"""A linear layer with nvfp4 weights and activations: 4.5 bits a weight."""

import argparse

import torch

import ssblast_gemm as sg

LARGEST_NVFP4 = 6.0 * 448.0  # the largest e2m1 value times the largest e4m3 block scale


def to_nvfp4(x):
    """Codes, block scales, and an outer scale that brings x into the range of the two."""
    outer = (x.abs().max().float() / LARGEST_NVFP4).clamp(min=torch.finfo(torch.float32).tiny)
    codes, scales = sg.quantize(x / outer, "nvfp4")
    return codes, sg.to_blocked(scales), outer


class Nvfp4Linear(torch.nn.Module):
    """For inference, in place of a torch.nn.Linear whose input width is a multiple of 16."""

    def __init__(self, linear):
        super().__init__()
        self.codes, self.scales, self.outer = map(torch.nn.Buffer, to_nvfp4(linear.weight.detach()))
        self.bias = linear.bias

    def forward(self, x):
        codes, scales, outer = to_nvfp4(x.flatten(end_dim=-2))
        y = sg.gemm(
            codes,
            self.codes,
            scales,
            self.scales,
            scale_a=outer,
            scale_b=self.outer,
            out_dtype=x.dtype,
        )
        y = y.unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias


@torch.no_grad()
def main(width, tokens=256):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    linear = torch.nn.Linear(width, width, device=device)
    layer = Nvfp4Linear(linear)
    x = torch.randn(2, tokens // 2, width, device=device)

    exact = linear(x)
    error = ((layer(x) - exact).norm() / exact.norm()).item()
    bits = 8 * sum(buffer.nbytes for buffer in layer.buffers()) / linear.weight.numel()
    print(f"{bits:.2f} bits a weight; the output is within {error:.1%} of float32's, in norm")
    return error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2048, help="the layer's width")
    main(parser.parse_args().size)
