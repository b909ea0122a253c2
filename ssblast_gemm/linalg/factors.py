"""What ``lu_factor`` and ``cho_factor`` return."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from scipy.linalg import get_lapack_funcs

from ssblast_gemm.linalg.checks import refuse_nan
from ssblast_gemm.linalg.held import HeldFactors
from ssblast_gemm.linalg.operands import (
    Result,
    matrix_operand,
    on_callers_stream,
    operand,
    tolerance_for,
)
from ssblast_gemm.linalg.placing import device_for, placed, suits_scipy
from ssblast_gemm.linalg.roots import cholesky_of
from ssblast_gemm.linalg.tensors import matrix_as_read
from ssblast_gemm.runtime.arrays import wide_dtype
from ssblast_gemm.runtime.tracking import is_tracked
from ssblast_gemm.solver import Factorization, pickling
from ssblast_gemm.solver.guards import isolated, public_call
from ssblast_gemm.solver.planning.costs import Problem


class Factors:
    """What ``lu_factor`` and ``cho_factor`` return. It holds a copy of a, for refinement.

    Unpacked or indexed, it is SciPy's ``(lu, piv)`` or ``(c, lower)``, which is made at first use.
    """

    def __init__(self, a: Any, lower: bool | None, check_finite: bool) -> None:
        """``lower`` names the triangle that Cholesky reads, and is None for LU."""
        self._lower = lower
        self._factorization: Factorization | None = None
        self._plain: tuple[Any, Any] | None = None
        with on_callers_stream(a):
            given, self._result = matrix_operand(a)
            if self._result.kind == "jax":
                _register_with_jax()
            self._held = HeldFactors.of(given, lower)
            if self._held:
                self._matrix = torch.from_numpy(self._held.matrix)
                return
            # As with SciPy's factors, the caller may go on to change a.
            self._matrix = (
                given.clone()
                if lower is None
                else matrix_as_read(given, "positive definite", lower, check_finite)
            )
            # One of the two forms is made now, for its errors. On the host, Cholesky's plain factor
            # takes a fraction of the other's time.
            if lower is not None and suits_scipy(self._matrix):
                self._pair()
            elif self._factors() is None:
                refuse_nan(self._matrix)

    @property
    def _is_square(self) -> bool:
        return self._matrix.numel() > 0 and self._matrix.shape[-2] == self._matrix.shape[-1]

    def _factors(self) -> Factorization | None:
        """Returns the factors that are refined with. An empty or a rectangular a has none."""
        if self._factorization is None and self._is_square:
            lower, held = self._lower, self._held
            if held and lower is not None:
                self._matrix = matrix_as_read(self._matrix, "positive definite", lower, False)
            options = "auto", "gen" if lower is None else "pos", None
            self._factorization = Factorization(self._matrix, options, held=held)
        return self._factorization

    def __getstate__(self) -> dict[str, Any]:
        kind, device, dtype = self._result
        shape, factors = tuple(self._matrix.shape), self._factors()
        state = {"kind": kind, "home": str(device), "dtype": dtype, "shape": shape}
        if factors is None:
            state["matrix"] = self._matrix.to(wide_dtype(self._matrix)).numpy(force=True)
        return {"version": pickling.VERSION, "factors": factors, "lower": self._lower, **state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.check_version(state)
        factors: Factorization | None = state["factors"]
        self._factorization, self._plain, self._lower = factors, None, state.get("lower")
        self._held = None
        if factors is not None:
            _, self._matrix, solver = factors._state
            self._lower = bool(self._lower) if solver.request.is_positive else None
        else:
            self._matrix = torch.from_numpy(np.reshape(state.get("matrix", ()), state["shape"]))
        kind, home = state["kind"], pickling.nearest_device(state["home"])
        is_here = kind in sys.modules and (kind != "cupy" or home.type == "cuda")
        self._result = Result(kind if is_here else "numpy", home, state["dtype"])

    @public_call
    def _pair(self) -> tuple[Any, Any]:
        if self._plain is not None:
            return self._plain
        a, lower, result, held = self._matrix, self._lower, self._result, self._held
        # The pair is kept, so its gradient must not depend on the mode of its first use.
        with isolated(a), torch.inference_mode(False), torch.enable_grad():
            if held:
                # The caller's pivots are a copy, as LAPACK would read wherever those point.
                factors = torch.from_numpy(held.array)
                pivots = None if held.swaps is None else torch.from_numpy(held.swaps.copy())
            elif lower is None:
                factors, pivots = _lu_of(a)
            else:
                factors, pivots = cholesky_of(a, lower, check_finite=False), None
            second = lower if pivots is None else result.exactly(pivots)
            self._plain = result.made_from(factors, factors), second
        return self._plain

    def __iter__(self) -> Iterator[Any]:
        return iter(self._pair())

    def __getitem__(self, index: Any) -> Any:
        return self._pair()[index]

    def __len__(self) -> int:
        return 2

    def _refined(self, b: Any, op: str) -> Any:
        factors = self._factors()
        assert factors is not None
        with on_callers_stream(b):
            right_side, of_b = operand("b", b)
            result = self._result.joined(of_b)
            x = factors.solve(right_side, trans=op, tol=tolerance_for(result.dtype))
            return result.made_from(x, right_side)


@functools.cache
def _register_with_jax() -> None:
    """Lets factors be an argument of a transformed function, inside which they are a plain pair."""
    tree_util = sys.modules["jax"].tree_util
    tree_util.register_pytree_node(Factors, lambda x: (tuple(x), None), lambda _, pair: tuple(pair))


def _lu_of(a: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Factors by the library, as the solver's scales and shortlists would choose other pivots."""
    device = device_for(a, Problem(min(a.shape[-2:]), is_complex=a.is_complex()))
    a = a.to(wide_dtype(a)) if is_tracked(a) else placed(a, device)
    if a.is_cpu and a.ndim == 2 and a.numel() and not is_tracked(a):
        lu, pivots, _ = get_lapack_funcs("getrf", (a.numpy(force=True),))(a.numpy(force=True))
        return torch.from_numpy(lu), torch.from_numpy(pivots)
    lu, pivots, _ = torch.linalg.lu_factor_ex(a)
    return lu, pivots - 1
