"""The forms of matrix that need no factoring, and the libraries' substitutions with them.

Each takes a float64 stack of shape (members, n, n), and columns of shape (members, n, k).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from numpy import ndarray
from scipy.linalg import get_lapack_funcs
from torch import Tensor

from ssblast_gemm.linalg.placing import joined, suits_scipy
from ssblast_gemm.runtime.arrays import as_kind
from ssblast_gemm.runtime.tracking import is_transforming
from ssblast_gemm.solver.gpu import tiles


@dataclass
class Triangle:
    """One triangle of a matrix. With ``is_unit``, its diagonal is taken to be ones."""

    is_lower: bool = False
    is_unit: bool = False
    has_kernels: ClassVar[bool] = True

    def read(self, a: Tensor) -> Tensor:
        """Returns the entries that are read, with no others but zeros."""
        return a.tril(-self.is_unit) if self.is_lower else a.triu(int(self.is_unit))

    def solve(self, a: Tensor, b: Tensor, transposed: bool) -> Tensor:
        """Solves with the matrix, or with its plain transpose."""
        if not suits_scipy(a, b):
            return self.by_torch(a, b, transposed)
        members = enumerate(zip(a.numpy(force=True), b.numpy(force=True), strict=True))
        return joined(
            [torch.from_numpy(self.by_scipy(*pair, transposed, i)) for i, pair in members]
        )

    def by_torch(self, a: Tensor, b: Tensor, transposed: bool) -> Tensor:
        a, upper = a.mT if transposed else a, self.is_lower == transposed
        return torch.linalg.solve_triangular(a, b, upper=upper, unitriangular=self.is_unit)

    def by_scipy(self, a: ndarray, b: ndarray, transposed: bool, member: int = 0) -> ndarray:
        flips = not a.flags.f_contiguous
        flags = self.is_lower != flips, transposed != flips, self.is_unit
        return get_lapack_funcs("trtrs", (a,))(a.T if flips else a, b, *flags)[0]

    def by_tiles(
        self, gpu: int, a: Tensor, b: Tensor, transposed: bool, checks_all: bool
    ) -> tuple[Tensor, Tensor]:
        """Solves with one real matrix. Also returns the kernels' flag for what is finite."""
        a, is_upper = a.T if transposed else a, self.is_lower == transposed
        return tiles.substitute(gpu, a, b, is_upper, self.is_unit, checks_all)


class Diagonal(Triangle):
    has_kernels = False

    def read(self, a: Tensor) -> Tensor:
        return a.diagonal(0, 1, 2)[..., None]

    def solve(self, a: Tensor, b: Tensor, transposed: bool) -> Tensor:
        return b / self.read(a)


class CholeskyFactor(Triangle):
    """Stands for L Lᴴ, or for Uᴴ U. It is never solved transposed."""

    def by_torch(self, a: Tensor, b: Tensor, transposed: bool) -> Tensor:
        return self._twice(super().by_torch, a, b).resolve_conj()

    def by_scipy(self, a: ndarray, b: ndarray, transposed: bool, member: int = 0) -> ndarray:
        return self._twice(super().by_scipy, a, b)

    def by_tiles(
        self, gpu: int, a: Tensor, b: Tensor, transposed: bool, checks_all: bool
    ) -> tuple[Tensor, Tensor]:
        half = super().by_tiles(gpu, a, b, not self.is_lower, False)[0]  # whose faults reach x
        return super().by_tiles(gpu, a, half, self.is_lower, checks_all)

    def _twice(self, solve: Callable[[Any, Any, bool], Any], a: Any, b: Any) -> Any:
        for is_adjoint in (not self.is_lower, self.is_lower):
            b = solve(a, b.conj(), True).conj() if is_adjoint else solve(a, b, False)
        return b


class LuFactors(Triangle):
    """Stands for P L U. ``pivots`` are SciPy's, in NumPy or in torch, and have been checked."""

    has_kernels = False

    def __init__(self, pivots: Any) -> None:
        super().__init__()
        self._pivots = pivots

    def read(self, a: Tensor) -> Tensor:
        return a

    def by_torch(self, a: Tensor, b: Tensor, transposed: bool) -> Tensor:
        swaps = torch.as_tensor(self._pivots + 1, device=a.device).int().reshape(a.shape[:2])
        if is_transforming():  # vmap's rule for lu_solve gives a wrong x for such stacks
            rows, lower = torch.lu_unpack(a.detach(), swaps, False)[0], Triangle(True, True)
            if transposed:
                return rows @ lower.by_torch(a, super().by_torch(a, b, True), True)
            return super().by_torch(a, lower.by_torch(a, rows.mT @ b, False), False)
        if transposed:
            return torch.linalg.lu_solve(a, swaps, b.conj(), adjoint=True).conj().resolve_conj()
        return torch.linalg.lu_solve(a, swaps, b)

    def by_scipy(self, a: ndarray, b: ndarray, transposed: bool, member: int = 0) -> ndarray:
        pivots = as_kind(self._pivots, "numpy") if torch.is_tensor(self._pivots) else self._pivots
        own = pivots.reshape(-1, len(a))[member].copy()  # SciPy counts them up in place
        return get_lapack_funcs("getrs", (a,))(a, own, b, transposed)[0]


#: The values of ``assume_a`` that name one of these.
STRUCTURES = {
    "lower triangular": Triangle(is_lower=True),
    "upper triangular": Triangle(),
    "diagonal": Diagonal(),
}
