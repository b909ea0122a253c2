"""Products of small integers, which kernels must get exactly right. first_use.py runs this."""

from __future__ import annotations

import sys
from collections.abc import Iterator

import torch
from torch import Tensor

from ssblast_gemm.gemm.backend.first_use import NO_MEMORY, PASSED, RUNNING, Types
from ssblast_gemm.gemm.backend.prepared import PreparedGemm, prepare_gemm
from ssblast_gemm.gemm.conversion.quantization import to_blocked
from ssblast_gemm.gemm.descriptors.instantiate import elements_of
from ssblast_gemm.gemm.descriptors.operands import (
    BLACKWELL_TYPES,
    OUTPUT_BYTES,
    SCALE_BLOCK,
    Operand,
    Output,
    Scale,
    values_per_microscale,
)
from ssblast_gemm.gemm.descriptors.records import GemmDesc, LaunchSpec
from ssblast_gemm.gemm.formats.table import DTYPES, SCALE_STORAGE
from ssblast_gemm.gemm.selection.catalog import family_for, kernels_for
from ssblast_gemm.gemm.selection.cost_model import Limits
from ssblast_gemm.gemm.selection.targets import Target, device_target
from ssblast_gemm.gemm.tuning.trial import TORCH_TYPES, stored
from ssblast_gemm.runtime import current_stream
from ssblast_gemm.runtime.integers import ceil_div, round_up

#: Operands are the first K values of longer rows, and C the first N of longer ones.
_MARGIN = 128
#: Ragged, and long enough to go round every ring of stages. On so few SMs, each CTA also takes more
#: tiles than it has accumulators.
_M, _N, _STAGES, _SMS = 700, 840, 9, 4


class ExactProduct:
    """C = 2 A Bᵀ (+ C), with the expected result computed on the CPU in float64."""

    def __init__(self, desc: GemmDesc, device: torch.device) -> None:
        self.desc, self._device = desc, device
        self._generator = torch.Generator().manual_seed(0)
        self._held: list[Tensor] = []
        a_element, b_element = elements_of(desc.dtype)
        self._a, a, a_low = self._operand(desc.m, a_element)
        self._b, b, b_low = self._operand(desc.n, b_element)
        self._start = self._integers(-3, 3, desc.m + 1, desc.n + _MARGIN).to(TORCH_TYPES[desc.out])
        expected = self._start.double()
        inside = expected[: desc.m, : desc.n]
        inside.mul_(desc.accumulates).add_((a + a_low) @ b.T + a @ b_low.T, alpha=2)
        self._expected = expected.to(self._start.dtype)
        self._c = torch.empty_like(self._start, device=device)

    def prepare(self, target: Target, spec: LaunchSpec, limits: Limits) -> PreparedGemm:
        desc = self.desc
        c = Output(self._c.data_ptr(), self._c.stride(0), 1, desc.out)
        operands = self._a, self._b, c, 2, int(desc.accumulates)
        return prepare_gemm(self._device.index or 0, target, spec, desc, limits, *operands)

    def wrong_elements(self, prepared: PreparedGemm) -> int:
        """Counts those around C too, which must stay as they were."""
        self._c.copy_(self._start)
        prepared.launch(current_stream(self._device.index or 0))
        return int((self._c.cpu() != self._expected).sum())

    def _integers(self, least: int, most: int, rows: int, columns: int) -> Tensor:
        shape = rows, columns
        return torch.randint(least, most + 1, shape, generator=self._generator, dtype=torch.float32)

    def _hold(self, tensor: Tensor) -> int:
        self._held.append(tensor.to(self._device))
        return self._held[-1].data_ptr()

    def _operand(self, rows: int, element: str) -> tuple[Operand, Tensor, Tensor]:
        """The operand, and the values of its high and low planes."""
        desc = self.desc
        columns = round_up(desc.k, _MARGIN) + _MARGIN
        values = self._integers(0 if element == "u8" else -3, 3, rows, columns)
        low = torch.zeros_like(values)
        data = stored(values, element)
        operand = Operand(self._hold(data), data.stride(0) * data.itemsize)
        if desc.dtype == "f16x2":
            low = self._integers(-3, 3, rows, columns)
            operand = operand._replace(low=self._hold(low.half()))
        elif block := values_per_microscale(desc.dtype) or desc.scales_along_k * SCALE_BLOCK:
            scales = self._integers(-1, 1, rows, columns // block).exp2()
            scales[:, ceil_div(desc.k, block) :] = torch.nan
            values = values * scales.repeat_interleave(block, dim=1)
            operand = self._with_scales(operand, scales)
        return operand, values[:, : desc.k].double(), low[:, : desc.k].double()

    def _with_scales(self, operand: Operand, scales: Tensor) -> Operand:
        if self.desc.scales_along_k:
            return operand._replace(scale=Scale(self._hold(scales), scales.shape[1], 1))
        blocked = to_blocked(scales.to(SCALE_STORAGE[str(DTYPES[self.desc.dtype].scale_element)]))
        pitch = blocked.numel() // ceil_div(len(scales), 128)
        return operand._replace(microscales=self._hold(blocked), microscale_pitch=pitch)


def launches_to_check(
    target: Target, types: Types, device: torch.device
) -> Iterator[tuple[ExactProduct, PreparedGemm]]:
    """Each of the group's kernels, in both operand orders, with and without beta."""
    family = family_for(target, types.dtype)
    kernels = kernels_for(target, family, types.dtype, types.scales_along_k)
    multiple = BLACKWELL_TYPES[types.dtype].k_multiple if types.dtype in BLACKWELL_TYPES else 1
    k = round_up(_STAGES * family.tile_k(kernels[0], types.dtype) + 40, multiple)
    for accumulates in (False, True):
        tma_output = not accumulates or OUTPUT_BYTES[types.out] == 4
        desc = GemmDesc(types.dtype, _M, _N, k, *types[1:], tma_output, accumulates)
        product = ExactProduct(desc, device)
        for swapped, seen in ((False, desc), (True, desc.swapped())):
            for kernel in (kernel for kernel in kernels if kernel.serves(seen)):
                spec = LaunchSpec(kernel, swapped, swizzle=2)
                yield product, product.prepare(target, spec, Limits(sm_limit=_SMS))


def main(device: torch.device, types: Types) -> int:
    try:
        for product, prepared in launches_to_check(device_target(device.index or 0), types, device):
            print(RUNNING + prepared.name, flush=True)
            if wrong := product.wrong_elements(prepared):
                print(f"{wrong} elements are wrong", file=sys.stderr)
                return 1
    except torch.OutOfMemoryError:
        print("the GPU is out of memory", file=sys.stderr)
        return NO_MEMORY
    print(PASSED)
    return 0


if __name__ == "__main__":
    index, dtype, out, scales_along_k = sys.argv[1:]
    torch.cuda.set_device(int(index))
    sys.exit(main(torch.device("cuda", int(index)), Types(dtype, out, scales_along_k == "1")))
