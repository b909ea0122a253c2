"""Scratch matrices on which the launches for one product are checked and timed."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import torch

from ssblast_gemm.gemm.descriptors import GemmDesc, LaunchSpec
from ssblast_gemm.gemm.instantiate import elements_of
from ssblast_gemm.gemm.operands import (
    ALIGNMENT,
    INTEGER_TYPES,
    OPERAND_BYTES,
    SCALE_BLOCK,
    Operand,
    Output,
    Scale,
)
from ssblast_gemm.gemm.prepared import prepare_gemm
from ssblast_gemm.gemm.selection import Limits
from ssblast_gemm.gemm.targets import Target
from ssblast_gemm.gemm.timing import cold_copies
from ssblast_gemm.runtime import current_stream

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


class _Matrix:
    """One operand, with unit scales and a zero low plane where its type has them."""

    def __init__(self, desc: GemmDesc, rows: int, dtype: torch.dtype, device: torch.device) -> None:
        step = ALIGNMENT // OPERAND_BYTES[desc.dtype]
        shape = (rows, -(-desc.k // step) * step)
        self.values = torch.empty(shape, dtype=dtype, device=device)
        self.low = torch.zeros_like(self.values) if desc.dtype == "f16x2" else None
        blocks = -(-desc.k // SCALE_BLOCK)
        self.scales = torch.ones((blocks, rows), device=device) if desc.block_scaled else None
        self.operand = Operand(
            self.values.data_ptr(),
            shape[1] * OPERAND_BYTES[desc.dtype],
            Scale() if self.scales is None else Scale(self.scales.data_ptr(), 1, rows),
            0 if self.low is None else self.low.data_ptr(),
        )


class Trial:
    """Owns its matrices and its random numbers, so the caller's are never touched."""

    def __init__(self, desc: GemmDesc, target: Target, device: int) -> None:
        self._desc, self._target = desc, target
        self._device = torch.device("cuda", device)
        self._generator = torch.Generator(self._device).manual_seed(0)
        operand_bytes = (desc.m + desc.n) * desc.k * OPERAND_BYTES[desc.dtype]
        a_type, b_type = operand_types(desc.dtype)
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
        a, b = (self._fill_with_signs(matrix.values) for matrix in self._pairs[0])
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
                    plane.copy_(self._scratch_like(plane).normal_(generator=self._generator))

    def _scratch_like(self, values: torch.Tensor) -> torch.Tensor:
        return torch.empty(values.shape, dtype=torch.float32, device=self._device)

    def _fill_with_signs(self, values: torch.Tensor) -> torch.Tensor:
        least = 0 if values.dtype == torch.uint8 else -1
        signs = self._scratch_like(values).random_(least, 2, generator=self._generator)
        values.copy_(signs)
        return signs[:, : self._desc.k]
