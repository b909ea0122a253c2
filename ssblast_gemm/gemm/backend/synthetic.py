"""Lays made-up values out as the kernels load them, for the tuner and the first-use check."""

from __future__ import annotations

import torch
from torch import Tensor

from ssblast_gemm.gemm.conversion.quantization import as_stored, to_blocked
from ssblast_gemm.gemm.descriptors.operands import Operand, Scale, alignment_of, operand_bits
from ssblast_gemm.gemm.formats.table import BLOCK_SCALED, SCALE_TILE_ROWS
from ssblast_gemm.runtime.integers import ceil_div, round_up

#: NaN in every float type that has one, and zero in none.
_POISON = 0xFF


class SyntheticOperand:
    """An operand that owns its memory. Every byte that a kernel must not use is poisoned."""

    def __init__(
        self,
        dtype: str,
        element: str,
        planes: Tensor,
        scales: Tensor | None,
        margin: int = 0,
        transposed: bool = False,
    ) -> None:
        """Stores (planes, rows, K) float32 values on their device, side by side in each row.

        ``scales`` are the block scales of a format that has them, else float32 factors with any
        strides. With a ``margin``, that many bytes lie around each row, and a row above and below.
        """
        self.shape, self.element, self._transposed = planes.shape, element, transposed
        count, rows, k = planes.mT.shape if transposed else planes.shape
        row_bytes, edge = ceil_div(k * operand_bits(dtype), 8), min(margin, 1)
        plane_bytes = round_up(row_bytes, alignment_of(dtype))
        pitch = count * plane_bytes + 2 * margin
        memory = planes.new_full((rows + 2 * edge, pitch), _POISON, dtype=torch.uint8)
        inside = memory[edge : edge + rows, margin : pitch - margin]
        self._planes = inside.unflatten(1, (count, plane_bytes))[..., :row_bytes].unbind(1)
        self.fill(planes)

        address = memory.data_ptr() + edge * pitch + margin
        low = address + plane_bytes if count > 1 else 0
        self.operand = Operand(address, pitch, low=low, transposed=transposed)
        self._scales = scales
        if scales is not None and dtype in BLOCK_SCALED:
            self._scales = to_blocked(scales.cpu().to(BLOCK_SCALED[dtype].sf)).to(planes.device)
            self.operand = self.operand._replace(
                microscales=self._scales.data_ptr(),
                microscale_pitch=self._scales.numel() // ceil_div(rows, SCALE_TILE_ROWS),
            )
        elif scales is not None:
            self.operand = self.operand._replace(scale=Scale.of(scales, self.shape[1]))

    def fill(self, planes: Tensor) -> None:
        """Replaces the values."""
        for target, values in zip(
            self._planes, planes.mT if self._transposed else planes, strict=True
        ):
            if target.numel():
                target.copy_(as_stored(values, self.element).contiguous().view(torch.uint8))
