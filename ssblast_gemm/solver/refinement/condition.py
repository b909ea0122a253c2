"""The probe, and the condition estimate that starts from its solution."""

from __future__ import annotations

import functools

import torch

from ssblast_gemm.solver.factorization.factors import Factors
from ssblast_gemm.solver.refinement.system import System

#: At or below this, no digit of x can be trusted.
SINGULAR_RCOND = 2.0**-52
#: The probe alone has been seen 2,000 times too hopeful; below this the estimate is completed.
_SUSPECT_RCOND = 1e-9


@functools.lru_cache(maxsize=16)
def probe(n: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A fixed N(0, 1) right-hand side. A small residual for b does not prove A regular, as b may
    lie in its range; a random vector does not."""
    generator = torch.Generator().manual_seed(0x55B1A57)
    with torch.inference_mode(False):
        return torch.randn((1, n), generator=generator, dtype=dtype, device="cpu").to(device)


class ConditionEstimate:
    """Lower bounds on ‖A⁻¹‖∞ by Hager's method, taken only as far as they are needed."""

    def __init__(self, system: System, factors: Factors, probe_solution: torch.Tensor) -> None:
        self._system, self._factors, self._start = system, factors, probe_solution

    def _reciprocal(self, inverse_norm: torch.Tensor) -> float:
        # A solve that overflowed may leave NaN, which fails the comparison.
        condition = float(inverse_norm) * self._system.norm
        return min(1 / condition, 1.0) if condition > 0 else 0.0

    @functools.cached_property
    def _from_probe(self) -> float:
        start = self._start
        right_side = probe(self._system.n, start.dtype, start.device)
        return self._reciprocal(start.abs().amax() / right_side.abs().amax())

    @functools.cached_property
    def rcond(self) -> float:
        x, transposed, norms = self._start, self._system.transposed, []
        for last in (False, True):
            unit = torch.zeros_like(x).scatter_(1, x.abs().argmax(1, keepdim=True), 1)
            row = self._factors.solve(unit, not transposed)
            norms.append(row.abs().sum())
            if not last:
                x = self._factors.solve(row.sgn().conj().resolve_conj(), transposed)
        return min(self._from_probe, self._reciprocal(torch.stack(norms).amax()))

    @property
    def is_singular(self) -> bool:
        return self._from_probe < _SUSPECT_RCOND and self.rcond <= SINGULAR_RCOND
