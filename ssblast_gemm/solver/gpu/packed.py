"""The packed rows of L, or columns of U, of the last two blocks, as GEMM operands."""

from ctypes import Structure

import torch

from ssblast_gemm.gemm.updates import Operand, Scale
from ssblast_gemm.solver.gpu.params import Packed
from ssblast_gemm.solver.planning.precisions import Storage

#: A window's K is a multiple of this. The digit packers fill the rest with zeros.
K_STEP = 128
#: An array of words for swap.cuh: address, row stride, word stride, width, and if it is blocked.
Words = tuple[int, int, int, int, bool]


def _code_bytes(storage: Storage, depth: int) -> int:
    return depth * storage.bits // 8 * storage.planes


def _scale_count(storage: Storage, depth: int) -> int:
    return depth // storage.scale_block if storage.scale_block else 2 * storage.is_digits


def ring_bytes(storage: Storage, rows: int, depth: int) -> int:
    scales = _scale_count(storage, depth)
    # Scales are float32, [K block][row]; microscales are bytes, in the 128x4 layout.
    return rows * (_code_bytes(storage, depth) + scales * (1 if storage.has_microscales else 4))


class PackedRing:
    """One packed operand. Positions along K count real numbers, and wrap around at ``depth``."""

    def __init__(
        self, address: int, storage: Storage, rows: int, depth: int, outer_scale: float
    ) -> None:
        self._storage, self._rows, self.depth = storage, rows, depth
        self._outer_scale = outer_scale
        self._pitch = _code_bytes(storage, depth)
        self._scale_count = _scale_count(storage, depth)
        self._scale_pitch = 128 * self._scale_count
        self._codes, self._scales = address, address + rows * self._pitch

    def _codes_at(self, row: int, k: int) -> int:
        return self._codes + row * self._pitch + k % self.depth * self._storage.bits // 8

    def _scales_at(self, row: int, k: int) -> int:
        block = k % self.depth * self._scale_count // self.depth
        if self._storage.has_microscales:
            return self._scales + row // 128 * self._scale_pitch + block // 4 * 512
        return self._scales + 4 * (block * self._rows + row)

    def operand(self, k: int, row: int = 0) -> Operand:
        """Returns the ring from ``row`` down; if a scale serves a block, with those of k's."""
        codes, scales = self._codes_at(row, 0), self._scales_at(row, 0)
        pitch, storage = self._pitch, self._storage
        if storage.has_microscales:
            return Operand(codes, pitch, microscales=scales, microscale_pitch=self._scale_pitch)
        low = codes + pitch // storage.planes if storage.planes > 1 else 0
        if storage.scale_block:
            return Operand(codes, pitch, Scale(scales, 1, self._rows), low)
        scale = Scale(self._scales_at(row, k), 1) if storage.is_digits else Scale()
        return Operand(codes, pitch, scale, low)

    def target(self, first_row: int, k: int, panel_reals: int) -> Structure:
        """Returns where the border kernel packs the panel at ``k``."""
        codes, scales = self._codes_at(0, k), self._scales_at(0, k)
        earlier_panels = k % (self.depth // 2) // panel_reals
        pitches = self._pitch, self._scale_pitch
        return Packed(codes, scales, *pitches, first_row, earlier_panels, self._outer_scale)

    def words(self, row: int) -> list[Words]:
        """Lists all that belongs to the rows from ``row`` down."""
        width, scales = self._pitch // 4, self._scales_at(row, 0)
        codes = (self._codes_at(row, 0), width, 1, width, False)
        if self._storage.has_microscales:
            return [codes, (scales, self._scale_pitch // 4, 128, self._scale_count // 4, True)]
        return [codes, (scales, 1, self._rows, self._scale_count, False)]

    def parcel(self, memory: torch.Tensor, row: int, k: range) -> list[torch.Tensor]:
        """Returns one block from ``row`` down, as views of the words that hold the ring."""
        storage, rows, slot = self._storage, self._rows, k.start // (self.depth // 2)
        words = memory[(self._codes - memory.data_ptr()) // 4 :]
        words = words[: ring_bytes(storage, rows, self.depth) // 4]
        codes, scales = words.tensor_split([rows * self._pitch // 4])
        parcel = [
            codes.view(rows, storage.planes, 2, -1)[row:, :, slot, : len(k) * storage.bits // 32]
        ]
        if storage.has_microscales:
            parcel.append(scales.view(rows // 128, 2, -1)[row // 128 :, slot])
        elif self._scale_count:
            parcel.append(scales.view(2, -1, rows)[slot, :, row:])
        return parcel
