"""Checks and times the launches for one product, on scratch matrices."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import torch

from ssblast_gemm.gemm.backend.geometry import plan_launch
from ssblast_gemm.gemm.backend.prepared import prepare_gemm
from ssblast_gemm.gemm.backend.synthetic import SyntheticOperand
from ssblast_gemm.gemm.descriptors.operands import (
    INTEGER_TYPES,
    Arguments,
    Output,
    elements_of,
    values_per_microscale,
)
from ssblast_gemm.gemm.descriptors.records import GemmDesc, LaunchSpec
from ssblast_gemm.gemm.formats.product import SCALE_BLOCK
from ssblast_gemm.gemm.formats.table import TORCH_TYPES
from ssblast_gemm.gemm.selection.cost_model import WITH_WORKSPACE
from ssblast_gemm.gemm.selection.targets import Target
from ssblast_gemm.gemm.tuning.timing import cold_copies
from ssblast_gemm.runtime import current_stream
from ssblast_gemm.runtime.integers import ceil_div


class Trial:
    """The matrices and random numbers of one tuning, so that the caller's are never touched."""

    def __init__(self, desc: GemmDesc, target: Target, device: int) -> None:
        self._desc, self._target = desc, target
        self._device = torch.device("cuda", device)
        self._generator = torch.Generator(self._device).manual_seed(0)
        a_element, b_element = elements_of(desc.dtype)
        self._pairs = [
            (self._operand(desc.m, a_element), self._operand(desc.n, b_element))
            for _ in range(cold_copies(desc.operand_bytes))
        ]
        self._c = torch.zeros((desc.m, desc.n), dtype=TORCH_TYPES[desc.out], device=self._device)

    def runner(self, spec: LaunchSpec) -> Callable[[], None]:
        """Makes a function that queues the product, on each pair of operands in turn."""
        desc, index = self._desc, self._device.index
        plan = plan_launch(spec, desc, self._target, WITH_WORKSPACE)
        c, beta = Output(self._c.data_ptr(), desc.n, 1, desc.out), float(desc.accumulates)
        arguments = (Arguments(a.operand, b.operand, c, 1, beta) for a, b in self._pairs)
        launches = itertools.cycle([prepare_gemm(index, plan, each) for each in arguments])
        return lambda: next(launches).launch(current_stream(index))

    def correct(self, specs: list[LaunchSpec]) -> list[LaunchSpec]:
        """Keeps the launches that get every element exactly right on operands of -1, 0 and 1."""
        a, b = (self._fill_with_signs(operand) for operand in self._pairs[0])
        # C starts at 1, which is either overwritten or added to.
        with torch.autocast("cuda", enabled=False):
            expected = (a @ b.T).add_(float(self._desc.accumulates)).to(self._c.dtype)

        def passes(spec: LaunchSpec) -> bool:
            self._c.fill_(1)
            self.runner(spec)()
            return torch.equal(self._c, expected)

        return list(filter(passes, specs))

    def randomize(self) -> None:
        """Fills the operands for timing: real data draws more power, and so runs slower."""
        for operand in itertools.chain.from_iterable(self._pairs):
            values = self._zeros(*operand.shape)
            if self._desc.dtype in INTEGER_TYPES:
                limits = torch.iinfo(TORCH_TYPES[operand.element])
                operand.fill(values.random_(limits.min, limits.max + 1, generator=self._generator))
            else:
                operand.fill(values.normal_(generator=self._generator))

    def _zeros(self, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.float32, device=self._device)

    def _operand(self, rows: int, element: str) -> SyntheticOperand:
        """Makes an operand of zeros, with unit scales where its type has any."""
        desc, scales = self._desc, None
        if block := values_per_microscale(desc.dtype) or desc.scales_along_k * SCALE_BLOCK:
            scales = self._zeros(ceil_div(desc.k, block), rows).add_(1).T
        return SyntheticOperand(desc.dtype, element, self._zeros(1, rows, desc.k), scales)

    def _fill_with_signs(self, operand: SyntheticOperand) -> torch.Tensor:
        least = 0 if operand.element == "u8" else -1
        signs = self._zeros(*operand.shape).random_(least, 2, generator=self._generator)
        operand.fill(signs)
        return signs[0]
