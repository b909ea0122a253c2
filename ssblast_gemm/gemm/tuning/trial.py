"""Scratch matrices on which the launches for one product are checked and timed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import torch

from ssblast_gemm.gemm.backend.prepared import prepare_gemm
from ssblast_gemm.gemm.conversion.quantization import pack
from ssblast_gemm.gemm.descriptors.instantiate import elements_of
from ssblast_gemm.gemm.descriptors.operands import (
    ALIGNMENT,
    BLACKWELL_TYPES,
    INTEGER_TYPES,
    SCALE_BLOCK,
    Operand,
    Output,
    Scale,
    operand_bits,
)
from ssblast_gemm.gemm.descriptors.records import GemmDesc, LaunchSpec
from ssblast_gemm.gemm.formats.table import BLOCK_SCALED
from ssblast_gemm.gemm.selection.cost_model import Limits
from ssblast_gemm.gemm.selection.targets import Target
from ssblast_gemm.gemm.tuning.timing import cold_copies
from ssblast_gemm.runtime import current_stream
from ssblast_gemm.runtime.integers import round_up

TORCH_TYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "tf32": torch.float32,
    "s8": torch.int8,
    "u8": torch.uint8,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "f32": torch.float32,
    "s32": torch.int32,
}
_LIMITS = Limits(workspace=True)


def operand_types(dtype: str) -> tuple[torch.dtype, torch.dtype]:
    a, b = elements_of(dtype)
    return TORCH_TYPES[a], TORCH_TYPES[b]


def stored(values: torch.Tensor, element: str) -> torch.Tensor:
    """Float32 values as a kernel loads them."""
    return pack(values, element) if element in BLACKWELL_TYPES else values.to(TORCH_TYPES[element])


class _Matrix:
    """One operand, with unit scales and a zero low plane where its type has them."""

    def __init__(self, desc: GemmDesc, rows: int, element: str, device: torch.device) -> None:
        self.element, bits = element, operand_bits(desc.dtype)
        self.shape = (rows, round_up(desc.k, 8 * ALIGNMENT // math.gcd(bits, 8 * ALIGNMENT)))
        self.values = stored(torch.zeros(self.shape, dtype=torch.float32, device=device), element)
        self.low = torch.zeros_like(self.values) if desc.dtype == "f16x2" else None
        self.operand = Operand(
            self.values.data_ptr(),
            self.shape[1] * bits // 8,
            low=0 if self.low is None else self.low.data_ptr(),
        )
        if desc.scales_along_k:
            blocks = -(-desc.k // SCALE_BLOCK)
            self.scales = torch.ones((blocks, rows), dtype=torch.float32, device=device)
            self.operand = self.operand._replace(scale=Scale(self.scales.data_ptr(), 1, rows))
        elif fmt := BLOCK_SCALED.get(desc.dtype):
            count = fmt.blocked_scale_count(rows, desc.k)
            self.scales = torch.ones(count, dtype=fmt.sf).to(device)
            self.operand = self.operand._replace(microscales=self.scales.data_ptr())


class Trial:
    """Owns its matrices and its random numbers, so the caller's are never touched."""

    def __init__(self, desc: GemmDesc, target: Target, device: int) -> None:
        self._desc, self._target = desc, target
        self._device = torch.device("cuda", device)
        self._generator = torch.Generator(self._device).manual_seed(0)
        operand_bytes = (desc.m + desc.n) * desc.k * operand_bits(desc.dtype) // 8
        a_type, b_type = elements_of(desc.dtype)
        self._pairs = [
            (
                _Matrix(desc, desc.m, a_type, self._device),
                _Matrix(desc, desc.n, b_type, self._device),
            )
            for _ in range(cold_copies(operand_bytes))
        ]
        self._c = torch.zeros((desc.m, desc.n), dtype=TORCH_TYPES[desc.out], device=self._device)

    def runner(self, spec: LaunchSpec) -> Callable[[], None]:
        """A function that queues the product, on the first operands and then on each next pair."""
        desc, index = self._desc, self._device.index
        c = Output(self._c.data_ptr(), desc.n, 1, desc.out)
        beta = float(desc.accumulates)
        launches = itertools.cycle(
            [
                prepare_gemm(
                    index, self._target, spec, desc, _LIMITS, a.operand, b.operand, c, 1, beta
                )
                for a, b in self._pairs
            ]
        )
        return lambda: next(launches).launch(current_stream(index))

    def correct(self, specs: list[LaunchSpec]) -> list[LaunchSpec]:
        """Those that get every element exactly right on operands of -1, 0 and 1."""
        a, b = (self._fill_with_signs(matrix) for matrix in self._pairs[0])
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
        for matrix in itertools.chain.from_iterable(self._pairs):
            for plane in (matrix.values, matrix.low):
                if plane is None:
                    continue
                if self._desc.dtype in INTEGER_TYPES:
                    plane.view(torch.uint8).random_(generator=self._generator)
                else:
                    normal = self._scratch_for(matrix).normal_(generator=self._generator)
                    plane.copy_(stored(normal, matrix.element))

    def _scratch_for(self, matrix: _Matrix) -> torch.Tensor:
        return torch.empty(matrix.shape, dtype=torch.float32, device=self._device)

    def _fill_with_signs(self, matrix: _Matrix) -> torch.Tensor:
        least = 0 if matrix.element == "u8" else -1
        signs = self._scratch_for(matrix).random_(least, 2, generator=self._generator)
        matrix.values.copy_(stored(signs, matrix.element))
        return signs[:, : self._desc.k]
