"""A trainable linear layer whose three products are in fp8: e4m3 values, and e5m2 gradients."""

import argparse

import torch

import ssblast_gemm as sg


def fp8_product(a, b, a_format="e4m3", **options):
    """Computes a @ b.T, with a scale for each 128 values along the sum."""
    (a, scale_a), (b, scale_b) = sg.quantize(a, a_format), sg.quantize(b, "e4m3")
    return sg.gemm(a, b, scale_a=scale_a, scale_b=scale_b, **options)


class Fp8Product(torch.autograd.Function):
    """x @ weight.T + bias, for a 2-D x."""

    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight)
        return fp8_product(x, weight, bias=bias, out_dtype=x.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        to_x, to_weight, to_bias = ctx.needs_input_grad
        return (
            fp8_product(gradient, weight.T, "e5m2") if to_x else None,
            fp8_product(gradient.T, x.T, "e5m2") if to_weight else None,
            gradient.sum(dim=0) if to_bias else None,
        )


class Fp8Linear(torch.nn.Linear):
    """Keeps its parameters as torch.nn.Linear does, and rounds them for each product."""

    def forward(self, x):
        y = Fp8Product.apply(x.reshape(-1, self.in_features), self.weight, self.bias)
        return y.reshape(*x.shape[:-1], self.out_features)


def final_loss(linear, width, steps):
    """Fits a network of such layers to a noisy linear map. The noise alone has a loss of 0.25."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch.nn.Sequential(linear(width, width), torch.nn.GELU(), linear(width, width))
    optimizer = torch.optim.Adam(model.to(device).parameters(), lr=1 / width)
    teacher = torch.randn(width, width, device=device) / width**0.5
    for _ in range(steps):
        x = torch.randn(4 * width, width, device=device)
        loss = torch.nn.functional.mse_loss(model(x), x @ teacher + torch.randn_like(x) / 2)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


def main(width, steps=100):
    ours, plain = (final_loss(linear, width, steps) for linear in (Fp8Linear, torch.nn.Linear))
    print(f"after {steps} steps, the loss is {ours:.3f}; training in float32 gives {plain:.3f}")
    return ours, plain


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=256, help="the layers' width")
    main(parser.parse_args().size)
