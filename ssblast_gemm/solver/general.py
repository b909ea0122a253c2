"""The general path for one matrix, of any size and however hard: place, survey, dispatch."""

from __future__ import annotations

import torch

from ssblast_gemm.solver.backend import Backend
from ssblast_gemm.solver.dispatch import Answer, Demand, Dispatcher
from ssblast_gemm.solver.planning.costs import Problem
from ssblast_gemm.solver.planning.placement import describe, place
from ssblast_gemm.solver.planning.precisions import Precision
from ssblast_gemm.solver.report import Stopwatch


class GeneralSolver:
    """One matrix on its device, and the factors that its solves have reached."""

    def __init__(
        self,
        matrix: torch.Tensor,
        device: torch.device,
        problem: Problem,
        precision: Precision | None,
        watch: Stopwatch,
    ) -> None:
        """Places and surveys A, and plans. ``precision`` is the first to try, or None."""
        self._device = device
        with watch.phase("copy"):
            stored, self._is_transposed = place(matrix, device)
        self._shares_matrix = stored.data_ptr() == matrix.data_ptr()
        with watch.phase("survey"):
            self._backend = Backend(stored, describe(device))
            self._dispatcher = Dispatcher(self._backend, problem, precision)

    def remember_matrix(self) -> None:
        """Makes later solves refuse a changed A. A copy that was made for them cannot change."""
        if self._shares_matrix:
            self._backend.remember_matrix()

    def solve(self, b: torch.Tensor, demand: Demand) -> Answer:
        """Solves for each column of b. x has a column for each, and is on b's device."""
        asked = demand._replace(transposed=demand.transposed != self._is_transposed)
        apply = self._dispatcher.solve if demand.refines else self._dispatcher.precondition
        answer = apply(b.T.to(self._device), asked)
        return answer._replace(x=answer.x.T.to(b.device))
