"""Our solver and its peers behind one interface, and the choice of peers for a case."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg
import torch

import ssblast_gemm as sg

#: From this order, cuSOLVER's IRS solver runs in f16 alone, since its failures are slow.
_LARGE_ORDER = 16384
#: Below this order, IRS is not timed.
_SMALLEST_IRS = 1024


class Contender(NamedTuple):
    """Each function takes A, or b as (..., n, k), after `take` has converted them."""

    solve: Callable
    #: Returns the function that solves for a b.
    factorize: Callable | None = None
    take: Callable = lambda tensor: tensor


def names_for(case):
    """Returns the contenders of a case, with ours first."""
    if case.program in ("first call", "empty caches"):
        return ["ours"]
    if case.program == "gradient":
        return ["ours", "torch"]
    if case.device == "cpu":
        return ["ours", "numpy"] if case.members > 1 else ["ours", "scipy", "torch"]
    if case.kernel_family:
        return ["ours", "torch-f32"]
    if case.program != "one solve":
        return ["ours", "torch", *["torch-graph"] * (case.program == "graph")]
    cupy = ["cupy"] * (sg.CUPY_AVAILABLE and case.n < _LARGE_ORDER)
    if case.from_host:
        return ["ours", "torch", *cupy, "scipy"]
    if case.assume_a == "pos" or case.precision != "auto":
        return ["ours", "torch"]
    if case.members > 1 or case.columns > 1 or case.n < _SMALLEST_IRS:
        return ["ours", "torch", *cupy]
    return ["ours", "torch", *cupy, "irs-f16", *["irs-tf32", "irs-f32"] * (case.n < _LARGE_ORDER)]


def _to_numpy(tensor):
    return tensor.cpu().numpy()


def options_for(case):
    """Returns our keywords. The choice of a device for host input is timed too."""
    device = {"device": "cpu"} if case.device == "cpu" else {}
    return {"precision": case.precision, "assume_a": case.assume_a, **device}


def _ours(case):
    options = options_for(case)

    def take(tensor):
        tensor = tensor[:, 0] if tensor.shape[1:] == (1,) else tensor  # one b is a vector
        return _to_numpy(tensor) if case.from_host else tensor

    return Contender(
        functools.partial(sg.solve, **options), lambda a: sg.factorize(a, **options).solve, take
    )


def _torch(case):
    def factorize(a):
        if case.assume_a == "pos":
            return functools.partial(torch.cholesky_solve, input2=torch.linalg.cholesky(a))
        return functools.partial(torch.linalg.lu_solve, *torch.linalg.lu_factor(a))

    solve = (lambda a, b: factorize(a)(b)) if case.assume_a == "pos" else torch.linalg.solve
    if case.from_host and case.device == "cuda":
        return Contender(lambda a, b: solve(a.cuda(), b.cuda()).cpu(), take=torch.Tensor.cpu)
    return Contender(solve, factorize)


def _refine_float32(a, b):
    """Solves by a float32 LU with float64 refinement, by the rules of LAPACK's dsgesv."""
    bound = len(a) ** 0.5 * 2.0**-53 * torch.linalg.vector_norm(a, 1, dim=1).max()
    factors, x, residual = torch.linalg.lu_factor(a.float()), 0, b
    for _ in range(30):
        x = x + torch.linalg.lu_solve(*factors, residual.float()).double()
        residual = b - a @ x
        if (residual.abs().amax(0) <= bound * x.abs().amax(0)).all():
            return x
    return torch.linalg.solve(a, b)


def _cupy(case):
    import cupy

    if case.from_host:
        return Contender(
            lambda a, b: cupy.linalg.solve(cupy.asarray(a), cupy.asarray(b)).get(), take=_to_numpy
        )
    return Contender(cupy.linalg.solve, take=cupy.from_dlpack)


def _scipy(case):
    return Contender(
        functools.partial(scipy.linalg.solve, assume_a=case.assume_a),
        lambda a: functools.partial(scipy.linalg.lu_solve, scipy.linalg.lu_factor(a)),
        _to_numpy,
    )


#: Each makes the contender for a case. cuSOLVER's IRS solver, which has a workspace, is in irs.py.
CONTENDERS = {
    "ours": _ours,
    "torch": _torch,
    "torch-f32": lambda _: Contender(_refine_float32),
    "cupy": _cupy,
    "scipy": _scipy,
    "numpy": lambda _: Contender(np.linalg.solve, take=_to_numpy),
}
