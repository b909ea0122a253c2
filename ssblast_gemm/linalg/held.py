"""LAPACK's factors of one host matrix, which are both handed out and refined with."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from ssblast_gemm.linalg.placing import device_for, suits_scipy
from ssblast_gemm.linalg.triangles import CholeskyFactor, LuFactors
from ssblast_gemm.runtime.arrays import CPU
from ssblast_gemm.solver.factor.factors import Factors
from ssblast_gemm.solver.planning.costs import Problem
from ssblast_gemm.solver.refine import estimates
from ssblast_gemm.solver.status import LIMITS

#: Up to this order both arrays are one allocation. malloc would give two back to the system when
#: they are freed, and the next call's page faults would take as long as its factorization.
_LARGEST_IN_ONE_BLOCK = 1448


class HeldFactors(Factors):
    """A float64 copy of a matrix, and its factors in SciPy's form, as the solver applies them."""

    real_bytes = 8

    def __init__(self, a: np.ndarray, lower: bool | None) -> None:
        """``lower`` names the triangle that Cholesky reads, and is None for LU."""
        dtype, flips = np.promote_types(a.dtype, np.float64), not a.flags.f_contiguous
        if len(a) <= _LARGEST_IN_ONE_BLOCK:
            copy, work = np.empty((2, *a.shape), dtype)
        else:
            copy, work = np.empty(a.shape, dtype), np.empty(a.shape, dtype)
        self.matrix, self.swaps = copy if flips else copy.T, None
        self.matrix[...] = a
        # By torch, as refinement is: SciPy's threads would still spin while torch's want the cores.
        # Its Cholesky is quicker for the upper triangle of a column-major array.
        self.array, columns = work if lower else work.T, torch.from_numpy(work.T)
        torch.from_numpy(self.array).copy_(torch.from_numpy(self.matrix))
        info = torch.empty((), dtype=torch.int32, device=CPU)
        if lower is None:
            swaps = info.new_empty(len(a))
            torch.linalg.lu_factor_ex(columns, out=(columns, swaps, info))
            self.swaps = swaps.numpy() - 1
        else:
            torch.linalg.cholesky_ex(columns, upper=True, out=(columns, info))
        self._form = LuFactors(self.swaps) if lower is None else CholeskyFactor(lower)
        self._info = int(info)

    @classmethod
    def of(cls, a: Tensor, lower: bool | None) -> HeldFactors | None:
        """Factors one square matrix that would not go to a GPU. Returns None for any other.

        It also does so wherever the solver might have an error or a warning to give.
        """
        is_suited = a.shape == (len(a),) * 2 and suits_scipy(a) and a.itemsize >= 4
        problem = Problem(len(a), 1, a.is_complex(), lower is not None)
        if not is_suited or a.requires_grad or device_for(a, problem, None) != a.device:
            return None
        held = cls(a.numpy(force=True), lower)
        return held if held._is_sound() else None

    def _is_sound(self) -> bool:
        entries, n = self.matrix.ravel("K").view(np.float64), len(self.matrix)
        norm = math.sqrt(torch.dot(*[torch.from_numpy(entries)] * 2))
        if self._info or not 0 < norm < np.inf:
            return False
        if self.swaps is None:
            return bool(np.isfinite(self.array.diagonal()).all())
        probe = estimates.probe(n, torch.float64, CPU).numpy()[0]
        condition = norm * float(abs(self._form.by_scipy(self.array, probe, False)).max())
        has_grown = not abs(self.array.diagonal()).max() < LIMITS.growth * norm / n
        return not has_grown and LIMITS.probe_safety * condition < LIMITS.rounded_condition

    def solve(self, vectors: Tensor, transposed: bool) -> Tensor:
        # A Hermitian matrix's transpose is its conjugate.
        turn = torch.conj_physical if transposed and self.swaps is None else torch.Tensor.detach
        x = self._form.by_torch(
            torch.from_numpy(self.array)[None], turn(vectors).T[None], transposed
        )
        return turn(x[0].T).contiguous()
