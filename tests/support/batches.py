"""Stacks of systems, and the check of the accuracy contract for each member."""

import torch

from benchmarks.accuracy import batch_errors


def stack(*shape, is_complex=False, device="cpu", seed=0):
    dtype = torch.complex128 if is_complex else torch.float64
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, dtype=dtype, generator=generator).to(device)


def matrices(members, n, is_complex=False, is_positive=False, device="cpu"):
    a = stack(members, n, n, is_complex=is_complex, device=device, seed=n)
    return a @ a.mH / n + torch.eye(n, device=device) if is_positive else a


def with_condition(members, n, condition, is_positive=False):
    left, right = (torch.linalg.qr(stack(members, n, n, seed=seed)).Q for seed in (1, 2))
    values = condition ** -torch.linspace(0, 1, n, dtype=torch.float64)
    return left * values @ (left if is_positive else right).mT


def assert_each_meets_contract(a, x, b):
    found = batch_errors(*(torch.as_tensor(array) for array in (a, x, b)))
    assert found["meets_contract"], found
    return found
