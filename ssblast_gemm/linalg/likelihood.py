"""The Gaussian density's value, and the inverse that its gradient needs, for plain tensors."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ssblast_gemm.linalg.checks import Failures, check_square
from ssblast_gemm.linalg.placing import device_for, joined, mirrored, placed
from ssblast_gemm.linalg.roots import problem_of, roots_of
from ssblast_gemm.runtime.powers import powers_of_two
from ssblast_gemm.runtime.stopwatch import UNTIMED
from ssblast_gemm.solver.broadcast import layout_of
from ssblast_gemm.solver.dispatch import exact
from ssblast_gemm.solver.dispatch.climb import Dispatcher
from ssblast_gemm.solver.dispatch.member import Member, place
from ssblast_gemm.solver.factor.inverse import inverse_of_root
from ssblast_gemm.solver.gpu import tiles
from ssblast_gemm.solver.gpu.inverse_products import invert_root, subtract_rounded
from ssblast_gemm.solver.gpu.passes import GpuPasses
from ssblast_gemm.solver.matrix.passes import Passes
from ssblast_gemm.solver.matrix.placement import Route, describe
from ssblast_gemm.solver.planning import costs, plan
from ssblast_gemm.solver.planning.costs import Approach
from ssblast_gemm.solver.planning.precisions import DIGITS, FP64, Precision
from ssblast_gemm.solver.refine import estimates
from ssblast_gemm.solver.status import FINE, LIMITS, Breakdown, Code
from ssblast_gemm.solver.validate import Request

#: Up to this order, all members are checked and inverted at once.
_LARGEST_IN_BATCHES = 512
#: So many probes miss a factor of ten in the gradient's error in 2 of 10,000 cases at worst, which
#: is an error of rank one.
_PROBES = 4
#: What an inverse in digits adds to its products: the check, and for each column the cutting.
_CHECK_SECONDS, _COLUMN_SECONDS = 1e-3, 1e-6
#: What measuring the determinant and refining cost, in steps of refinement.
_STEPS_ON_DIGITS = 10


class Evaluation(NamedTuple):
    value: Tensor
    #: K⁻¹y, if the gradient is wanted.
    alpha: Tensor
    #: For each of K's members: Cholesky's upper triangle; and if its inverse may be a cheap one,
    #: the columns K⁻¹y that measure it.
    root: Tensor
    checks: Tensor


def check_arguments(K: Any, y: Any, is_complex: bool) -> None:
    check_square(K, "K")
    n = K.shape[-1]
    if is_complex:
        raise TypeError("K and y must be real")
    if not n:
        raise ValueError(f"K is empty: its shape is {tuple(K.shape)}")
    shapes = f"y has shape {tuple(y.shape)}, but K of shape {tuple(K.shape)}"
    if y.shape[-1:] != (n,):
        raise ValueError(f"{shapes} needs (..., {n})")
    axes = zip(K.shape[-3::-1], y.shape[-2::-1], strict=False)
    if any(i != j and 1 not in (i, j) for i, j in axes):
        raise ValueError(f"{shapes} has leading axes that do not broadcast with those")


def evaluate(
    k: Tensor, y: Tensor, atol: float | None, for_gradient: bool = False, gives_nan: bool = False
) -> Evaluation:
    """Evaluates the density for y of shape (..., n, 1)."""
    n, layout = k.shape[-1], layout_of(k.shape, y.shape)
    given = placed(k, device_for(k, problem_of(k))).reshape(-1, n, n)
    columns = layout.stacked(layout.fold(y, given.dtype, given.device, "N"))
    stack, asymmetry = _symmetric_part(given)
    is_cheap = atol is not None and len(stack) and bool(_paying_digits(stack))
    cheap = _by_digits(stack, columns, atol) if is_cheap and atol else None
    if cheap:
        root, logarithm, solved = cheap
        info, quadratic = logarithm.new_zeros(len(stack)), (columns * solved).sum(1)
        rcond = _smallest_pivot(stack, root)  # the solver has checked the condition
    else:
        root, info = roots_of(stack)
        logarithm = 2 * root.diagonal(0, 1, 2).log().sum(1)
        quadratic, solved, eigenvalue = _solve_with_probe(stack, root, columns, for_gradient)
        rcond = _smallest_pivot(stack, root).minimum(eigenvalue)
    value = -(quadratic + logarithm[:, None] + n * math.log(2 * math.pi)) / 2
    checks = solved if is_cheap else solved[..., :0]

    # Rounding moves the correlation matrix's pivots and eigenvalues by about √n · u.
    is_rounded = ~(rcond >= max(math.sqrt(n), 4) / LIMITS.condition)
    is_asymmetric, lost = ~(asymmetry <= LIMITS.asymmetry), None
    if (is_rounded | is_asymmetric | (info != 0) | ~value.isfinite().all(1)).any():
        failures = Failures(layout, gives_nan, "Ky")
        failures.note_nan(given, columns)
        failures.note(Code.NOT_HERMITIAN, asymmetry > LIMITS.asymmetry, asymmetry)
        failures.note(Code.NOT_DEFINITE, info != 0, info)
        failures.note(Code.NEARLY_SINGULAR, is_rounded, rcond)
        lost = failures.conclude()
        value = value.nan_to_num(-math.inf, neginf=-math.inf)  # where the quadratic overflows
    return Evaluation(
        layout.unfold(value[:, None], y[..., :1, :], "N", lost)[..., 0, 0],
        layout.unfold(solved, y, "N", lost),
        root.reshape(k.shape),
        checks.reshape(*k.shape[:-1], checks.shape[-1]).clone(),
    )


def _substitute(triangles: Tensor, columns: Tensor, is_upper: bool) -> Tensor:
    if len(triangles) == 1 and columns.numel() and (gpu := tiles.gpu_for(triangles)) is not None:
        return tiles.substitute(gpu, triangles[0], columns[0], is_upper)[0][None]
    return torch.linalg.solve_triangular(triangles, columns, upper=is_upper)


def _solve_with_probe(
    k: Tensor, root: Tensor, columns: Tensor, for_gradient: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns yᵀK⁻¹y, K⁻¹y if it is wanted, and a bound on the correlation's least eigenvalue.

    The bound is from a step of inverse iteration, as a singular K need have no small pivot.
    """
    deviations = k.diagonal(0, 1, 2).sqrt()[..., None]
    probe = estimates.probe(k.shape[1], k.dtype, k.device).T * deviations
    half = _substitute(root.mT, torch.cat([columns, probe], 2), is_upper=False)
    whole = _substitute(root, half if for_gradient else half[..., -1:], is_upper=True)
    squares = half.square().sum(1)
    eigenvalue = squares[:, -1] / (whole[..., -1:] * deviations).square().sum((1, 2))
    return squares[:, :-1], (whole if for_gradient else half)[..., :-1], eigenvalue.nan_to_num_(0)


def _smallest_pivot(k: Tensor, root: Tensor) -> Tensor:
    return (root.diagonal(0, -2, -1).square() / k.diagonal(0, -2, -1)).amin(-1)


def _symmetric_part(k: Tensor) -> tuple[Tensor, Tensor]:
    """Returns (K + Kᵀ)/2 for a stack, and each member's largest |kᵢⱼ − kⱼᵢ| / √(kᵢᵢ kⱼⱼ)."""
    weights, k = k.diagonal(0, 1, 2).rsqrt(), k.mT if k.stride(1) == 1 else k
    if k.shape[1] > _LARGEST_IN_BATCHES and k.numel() and k.stride(2) == 1:
        gpu = _gpu_of(k)
        passes = Passes() if gpu is None else GpuPasses(gpu, False)
        found = [float(passes.asymmetry(*each)) for each in zip(k, weights, strict=True)]
        if all(each <= LIMITS.triangle_asymmetry for each in found):
            return k, weights.new_zeros(len(k))
        return torch.lerp(k, k.mT, 0.5), weights.new_tensor(found)
    mean = torch.lerp(k, k.mT, 0.5)
    asymmetry = (k - mean).abs_().mul_(weights[:, None]).amax(2).mul_(weights).amax(1)
    return mean, 2 * asymmetry


def _gpu_of(k: Tensor) -> int | None:
    """Returns the GPU that holds K, if it runs the kernels."""
    return k.device.index if k.is_cuda and plan.runs_kernels(describe(k.device)) else None


def _paying_digits(k: Tensor) -> list[Precision]:
    """Lists the digits in which an inverse gains more than its check costs, the fewest first."""
    if _gpu_of(k) is None:
        return []
    info, operations = describe(k.device), 2 / 3 * k.shape[-1] ** 3
    limit = (
        operations / costs.update_rate(info, FP64) - _CHECK_SECONDS - _COLUMN_SECONDS * k.shape[-1]
    )
    return [each for each in DIGITS if 1.3 * operations / costs.update_rate(info, each) < limit]


def _by_digits(k: Tensor, sides: Tensor, atol: float) -> tuple[Tensor, ...] | None:
    """Returns each member's root, log det K and K⁻¹ times ``sides``, from factors in digits.

    It returns None where those would not pay, and leaves any doubt or error to float64 factors.
    """
    info, problem = describe(k.device), problem_of(k)._replace(columns=sides.shape[2])
    # The logarithm's error is about n roundoffs over the smallest pivot, which is not yet known.
    wide = (each for each in DIGITS if plan.as_run(info, each).is_wide)  # as the root must be
    digits = next((each for each in wide if 256 * problem.n * each.roundoff <= atol), None)
    if digits is None:
        return None
    approach = Approach(digits, True, False)
    seconds = costs.factor_seconds(info, problem, approach)
    seconds += _STEPS_ON_DIGITS * costs.step_seconds(info, problem, approach)
    if seconds > costs.factor_seconds(info, problem, Approach(FP64, True, False)):
        return None
    found = []
    for matrix, vectors in zip(k, sides, strict=True):
        if not (own := member_by_digits(matrix, vectors, atol, digits, Route(k.device))):
            return None
        found.append(own)
    return tuple(joined(each) for each in zip(*found, strict=True))


def member_by_digits(
    k: Tensor, sides: Tensor, atol: float, digits: Precision, route: Route
) -> tuple[Tensor, Tensor, Tensor] | None:
    """Factors in those digits, or in more if the determinant's measured error asks for them."""
    k = mirrored(k, True, True, is_own=False)  # or for float64 factors the solver would turn to LU
    try:
        problem = problem_of(k)._replace(columns=sides.shape[1])
        member = Member(place(k, route, problem, digits), problem, digits, UNTIMED)
        dispatcher = Dispatcher(member, Request(is_positive=True), UNTIMED, False)
        sign, logarithm = exact.determinant(dispatcher, atol).sign_and_logarithm()
        solved, verdict, _ = dispatcher.solve(sides.T)
        is_sound = sign == 1 and verdict is FINE and member.ladder.rung.method.is_hermitian
        if solved is None or not is_sound:
            return None
        root = member.factor(dispatcher.request).factors.root(len(k)).to(k.device)
    except Breakdown:
        return None
    return root.mul_(powers_of_two(-member.scaling.exponents[1])), logarithm.to(k.device), solved.T


def invert(k: Tensor, root: Tensor, checks: Tensor) -> Tensor:
    """Returns the inverse of each member's symmetric part, from what ``evaluate`` has kept."""
    n = k.shape[-1]
    if n <= _LARGEST_IN_BATCHES or not k.numel():
        identity = torch.eye(n, dtype=root.dtype, device=root.device)
        half = torch.linalg.solve_triangular(root, identity, upper=True, left=False)
        return half @ half.mT
    stacks = (each.reshape(k.numel() // n**2, *each.shape[-2:]) for each in (k, root, checks))
    return joined([_invert_member(*each) for each in zip(*stacks, strict=True)]).reshape(k.shape)


def _is_near(k: Tensor, inverse: Tensor, alpha: Tensor) -> bool:
    """Measures an inverse's error against the mean gradient, by a step of refinement on probes."""
    probes = torch.cat([estimates.probe(len(k), k.dtype, k.device, i) for i in range(_PROBES)])
    solved = probes @ inverse
    residual = probes - solved @ k
    gradient = probes @ alpha @ alpha.T / alpha.shape[1] - solved
    # The step shows the error only if the inverse shrinks a residual.
    shrinks = 2 * residual.norm() <= probes.norm()
    return bool(shrinks & ((residual @ inverse).norm() <= LIMITS.gradient_error * gradient.norm()))


def _invert_member(k: Tensor, root: Tensor, checks: Tensor) -> Tensor:
    if checks.numel() and (gpu := _gpu_of(root)) is not None:
        pivot = float((root.diagonal().square() / k.diagonal().to(root.device)).amin())
        enough = (
            each for each in _paying_digits(root) if each.roundoff < LIMITS.gradient_error * pivot
        )
        if digits := next(enough, None):
            inverse = inverse_of_root(root, partial(subtract_rounded, gpu, digits), is_rough=True)
        else:
            inverse = invert_root(root)
        if _is_near(placed(k, root.device), inverse, checks):
            return inverse
        del inverse
        root = roots_of(_symmetric_part(placed(k, root.device)[None])[0])[0][0]
    return invert_root(root)
