"""Builds products of small integers, which every kernel must get exactly right."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ssblast_gemm.gemm.backend.prepared import PreparedGemm
from ssblast_gemm.gemm.backend.synthetic import SyntheticOperand
from ssblast_gemm.gemm.descriptors.operands import (
    DIGIT_TYPES,
    Arguments,
    Bias,
    Output,
    Stack,
    Window,
    elements_of,
    member_stride_of,
    planes,
    sides_of,
    values_per_microscale,
)
from ssblast_gemm.gemm.descriptors.records import PLAIN, Features, GemmDesc, Types
from ssblast_gemm.gemm.formats.digits import multiply_digits
from ssblast_gemm.gemm.formats.product import SCALE_BLOCK, Shape
from ssblast_gemm.gemm.formats.reference import activate, activation_error, group_rows
from ssblast_gemm.gemm.formats.table import SCALE_TILE_ROWS, TORCH_TYPES, TYPE_NAMES
from ssblast_gemm.runtime import current_stream
from ssblast_gemm.runtime.integers import ceil_div, round_up

#: The bytes around each row of an operand.
_MARGIN = 96
_GUARD = 77
#: The members of a batch, or the groups, in an exact product.
MEMBERS = 3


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
        self,
        dtype: str,
        element: str,
        shape: tuple[int, int],
        scales: Tensor | None = None,
        transposed: bool = False,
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
        return ExactOperand(dtype, element, values, scales, transposed)

    def operands(
        self, types: Types, shape: Shape, scales: Callable[[int, int], Tensor | None]
    ) -> tuple[ExactOperand, ExactOperand]:
        """Draws A and B. ``scales(side, rows)`` gives the float32 scales of each.

        The members of a stack lie below each other, each starting on a chunk of block scales.
        """
        m, n, k = shape
        features = types.features
        sides, elements = sides_of(types.dtype), elements_of(types.dtype)

        def draw(side: int, rows: int, is_stacked: bool, transposed: bool) -> ExactOperand:
            step = round_up(rows, SCALE_TILE_ROWS) if is_stacked else 0
            rows += (MEMBERS - 1) * step
            own = self.operand(
                sides[side], elements[side], (rows, k), scales(side, rows), transposed
            )
            own.divide(step)
            return own

        return (
            draw(0, m, features.stacking == "batch", features.a_transposed),
            draw(1, n, bool(features.stacking), features.b_transposed),
        )


class ExactOperand(SyntheticOperand):
    """An operand that also keeps its values, in float64 on the CPU."""

    def __init__(
        self,
        dtype: str,
        element: str,
        planes: Tensor,
        scales: Tensor | None,
        transposed: bool = False,
    ) -> None:
        super().__init__(dtype, element, planes, scales, _MARGIN, transposed)
        _, self.rows, k = planes.shape
        self._step = 0
        #: The values with their scales along K, and the factor of each row.
        self._values = planes.cpu().double()
        self._factors = torch.ones(self.rows, 1, device="cpu").double()
        if scales is not None and scales.shape[1] > 1:
            block = values_per_microscale(dtype) or SCALE_BLOCK
            self._values *= scales.cpu().repeat_interleave(block, dim=1)[:, :k]
        elif scales is not None:
            self._factors *= scales.cpu()

    def divide(self, step: int) -> None:
        """Makes the operand a stack whose members start every ``step`` rows; 0 changes nothing."""
        self._step, self.rows, whole = step, self.rows - (MEMBERS - 1) * step, self.operand
        self.operand = whole._replace(
            scale=whole.scale._replace(member_stride=step * whole.scale.row_stride),
            member_stride=step * (2 if whole.transposed else whole.pitch),
            microscale_stride=step // SCALE_TILE_ROWS * whole.microscale_pitch,
        )

    def part(self, member: int, rows: range, inner: range) -> tuple[Tensor, Tensor]:
        """Returns the planes of some rows of a member, and the factors of those rows."""
        own = slice(member * self._step + rows.start, member * self._step + rows.stop)
        return self._values[:, own, inner.start : inner.stop], self._factors[own]


class ExactProduct:
    """A product on the back end, with the expected result computed on the CPU."""

    def __init__(
        self,
        dtype: str,
        operands: Sequence[ExactOperand],
        c: Tensor,
        factors: tuple[float, float],
        features: Features = PLAIN,
    ) -> None:
        """Sets up the product. ``c`` views a larger tensor, whose other elements are guards."""
        self.a, self.b = operands
        self.c = c
        m, n, k = self.a.rows, self.b.rows, self.a.shape[2]
        draws, bias, stack = Draws("cpu"), Bias(), Stack()
        self.before = draws.integers(-9, 9, *c.shape).double()
        self._bias = draws.integers(-9, 9, MEMBERS, n) * bool(features.bias)
        if features.bias:
            self._bias = self._bias.to(c.device, TORCH_TYPES[features.bias])
            bias = Bias(self._bias.data_ptr(), n, dtype=features.bias)
        if features.stacking == "groups":
            # The second group is empty, as its end decreases, and the last rows are in none.
            ends = [m // 5 + 1, -1, m - m // 9]
            self._ends = torch.tensor(ends, dtype=torch.int32, device=c.device)
            stack = Stack(self._ends.data_ptr(), MEMBERS)
        elif features.stacking:
            stack = Stack(members=MEMBERS)
        output = Output(
            c.data_ptr(), c.stride(-2), c.stride(-1), TYPE_NAMES[c.dtype], member_stride_of(c)
        )
        plain = Arguments(self.a.operand, self.b.operand, output, *factors)
        self.arguments = plain._replace(bias=bias, activation=features.activation, stack=stack)
        self.desc = GemmDesc.of(dtype, (m, n, k), self.arguments)
        self.whole = Window(range(m), range(n), range(k))
        self._arena = c.new_empty(0).set_(c.untyped_storage())
        #: The least and the most that the arena may hold, by the windows that were launched.
        self._limits: dict[tuple[Window, ...], list[Tensor]] = {}

    def reset(self) -> None:
        """Fills C with its first values, or with NaN if it must not be read, amid guard values."""
        self._arena.fill_(_GUARD)
        if self.desc.accumulates or self.arguments.stack.ends:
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

    def wrong_elements(self, *windows: Window) -> int:
        """Counts the wrong elements of C, and the guards that changed, after launches.

        The launches covered ``windows``, which share no element, or else the whole product.
        """
        if windows not in self._limits:
            result, slack = self.before.clone(), torch.zeros_like(self.before)
            for window in windows or (self.whole,):
                self._apply(window, result, slack)
            # Only the smooth activations have any slack. Rounding keeps the order of values.
            self._limits[windows] = [self._amid_guards(result + sign * slack) for sign in (-1, 1)]
        least, most = self._limits[windows]
        found = self._arena.cpu()
        return int((~((least <= found) & (found <= most))).sum())

    def _apply(self, window: Window, result: Tensor, slack: Tensor) -> None:
        """Does to ``result`` what a launch on the window does to C, and bounds its error."""
        rows, columns, inner = window
        _, _, _, alpha, beta, _, activation, stack = self.arguments
        groups = group_rows(self._ends.tolist(), len(rows)) if stack.ends else None
        for member in range(stack.members):
            own = groups[member] if groups else rows
            a, a_factors = self.a.part(member, own, inner)
            b, b_factors = self.b.part(member, columns, inner)
            sums = alpha * a_factors * b_factors.T * self.multiply(a, b)
            sums += self._bias[member, columns.start : columns.stop].cpu()
            place = slice(own.start, own.stop), slice(columns.start, columns.stop)
            index = (member, *place) if result.ndim == 3 else place
            result[index] = activate(sums, activation) + beta * result[index]
            slack[index] = activation_error(sums, torch.zeros_like(sums), activation)

    def _amid_guards(self, values: Tensor) -> Tensor:
        arena = torch.full_like(self._arena, _GUARD, device="cpu")
        arena.as_strided(self.c.shape, self.c.stride(), self.c.storage_offset()).copy_(values)
        return arena

    def multiply(self, a: Tensor, b: Tensor) -> Tensor:
        """Multiplies planes as the kernels do, without the products that they leave out."""
        if self.desc.dtype in DIGIT_TYPES:
            return multiply_digits(a, b)
        return a.sum(dim=0) @ b[0].T + a[0] @ b[1:].sum(dim=0).T
