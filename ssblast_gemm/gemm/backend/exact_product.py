"""Builds products of small integers, which every kernel must get exactly right."""

from __future__ import annotations

import torch
from torch import Tensor

from ssblast_gemm.gemm.backend.prepared import PreparedGemm
from ssblast_gemm.gemm.backend.synthetic import SyntheticOperand
from ssblast_gemm.gemm.descriptors.operands import (
    DIGIT_TYPES,
    Arguments,
    Output,
    Window,
    planes,
    values_per_microscale,
)
from ssblast_gemm.gemm.descriptors.records import GemmDesc
from ssblast_gemm.gemm.formats.digits import multiply_digits
from ssblast_gemm.gemm.formats.product import SCALE_BLOCK
from ssblast_gemm.gemm.formats.table import TYPE_NAMES
from ssblast_gemm.runtime import current_stream
from ssblast_gemm.runtime.integers import ceil_div

#: The bytes around each row of an operand.
_MARGIN = 96
_GUARD = 77


class Draws:
    """A source of repeatable random numbers, whatever torch's defaults and seed are."""

    def __init__(self, device: torch.device | str, seed: int = 0) -> None:
        self._device, self._generator = device, torch.Generator().manual_seed(seed)

    def integers(self, least: int, most: int, *shape: int) -> Tensor:
        """Draws float32 integers."""
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        return values.random_(least, most + 1, generator=self._generator).to(self._device)

    def scales(self, rows: int, columns: int) -> Tensor:
        """Draws powers of two, which keep a product exact."""
        return self.integers(-1, 1, rows, columns).exp2()

    def scales_along_k(self, rows: int, k: int, block: int) -> Tensor:
        """Draws a scale for each block of K, then NaN for blocks that a kernel must not use."""
        scales = self.scales(rows, ceil_div(k, block) + 4)
        scales[:, -4:] = torch.nan
        return scales

    def operand(
        self, dtype: str, element: str, shape: tuple[int, int], scales: Tensor | None = None
    ) -> ExactOperand:
        """Draws an operand of small integers or of any digits, with the scales that it needs."""
        if dtype in DIGIT_TYPES:
            digits = self.integers(-128, 127, planes(dtype), *shape)
            return ExactOperand(
                dtype, element, digits, self.scales(shape[0], 1) if scales is None else scales
            )
        values = self.integers(0 if element == "u8" else -3, 3, planes(dtype), *shape)
        if dtype == "f16x2":
            values[1] /= 8
        if block := values_per_microscale(dtype):
            scales = self.scales_along_k(*shape, block)
        return ExactOperand(dtype, element, values, scales)


class ExactOperand(SyntheticOperand):
    """An operand that also keeps its values, in float64 on the CPU."""

    def __init__(self, dtype: str, element: str, planes: Tensor, scales: Tensor | None) -> None:
        super().__init__(dtype, element, planes, scales, _MARGIN)
        _, rows, k = planes.shape
        #: The values with their scales along K, and the factor of each row.
        self.planes, self.factors = (
            planes.cpu().double(),
            torch.ones(rows, 1, device="cpu").double(),
        )
        if scales is not None and scales.shape[1] > 1:
            block = values_per_microscale(dtype) or SCALE_BLOCK
            self.planes *= scales.cpu().repeat_interleave(block, dim=1)[:, :k]
        elif scales is not None:
            self.factors *= scales.cpu()


class ExactProduct:
    """C = alpha * A @ B.T + beta * C, with the expected result computed on the CPU."""

    def __init__(
        self,
        dtype: str,
        operands: tuple[ExactOperand, ExactOperand],
        c: Tensor,
        factors: tuple[float, float],
    ) -> None:
        """Takes C as a view of a larger tensor, whose other elements must stay as they are."""
        (self.a, self.b), self.c = operands, c
        output = Output(c.data_ptr(), c.stride(0), c.stride(1), TYPE_NAMES[c.dtype])
        self.arguments = Arguments(self.a.operand, self.b.operand, output, *factors)
        m, n, k = len(c), c.shape[1], self.a.shape[2]
        self.desc = GemmDesc.of(dtype, (m, n, k), self.arguments)
        self.whole = Window(range(m), range(n), range(k))
        self.before = Draws("cpu").integers(-9, 9, m, n).double()
        self._arena = c.new_empty(0).set_(c.untyped_storage())

    def reset(self) -> None:
        """Fills C with its first values, or with NaN if it must not be read, amid guard values."""
        self._arena.fill_(_GUARD)
        if self.desc.accumulates:
            self.c.copy_(self.before)
        elif self.c.is_floating_point():
            self.c.fill_(torch.nan)
        if self.c.is_cuda:
            # A launch that overlaps would not wait for this.
            torch.cuda.current_stream(self.c.device).synchronize()

    def launch(self, prepared: PreparedGemm) -> None:
        """Queues a launch on a fresh C."""
        self.reset()
        prepared.launch(current_stream(self.c.device.index or 0))

    def wrong_elements(self, window: Window | None = None) -> int:
        """Counts the elements of C that are wrong after a launch, and the guards that changed."""
        rows, columns, inner = (slice(side.start, side.stop) for side in window or self.whole)
        _, _, _, alpha, beta = self.arguments
        result = self.before.clone()
        a, b = self.a.planes[:, rows, inner], self.b.planes[:, columns, inner]
        factors = alpha * self.a.factors[rows] * self.b.factors[columns].T
        result[rows, columns] = factors * self.multiply(a, b) + beta * result[rows, columns]
        expected = torch.full_like(self._arena, _GUARD, device="cpu")
        expected.as_strided(self.c.shape, self.c.stride(), self.c.storage_offset()).copy_(result)
        return int((self._arena.cpu() != expected).sum())

    def multiply(self, a: Tensor, b: Tensor) -> Tensor:
        """Multiplies planes as the kernels do, without the products that they leave out."""
        if self.desc.dtype in DIGIT_TYPES:
            return multiply_digits(a, b)
        return a.sum(dim=0) @ b[0].T + a[0] @ b[1:].sum(dim=0).T
