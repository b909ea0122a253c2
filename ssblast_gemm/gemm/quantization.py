"""The public conversions: quantize, dequantize, pack, unpack and to_blocked."""

from __future__ import annotations

import torch

from ssblast_gemm.gemm import encoding
from ssblast_gemm.gemm.formats import BLOCK_SCALED, SMALL_FLOATS


def quantize(x: torch.Tensor, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    entry = BLOCK_SCALED[name]
    assert entry.sf is not None
    packed, scales = encoding.quantize_blocks(x.detach().float(), entry)
    return packed.view(entry.a), scales.view(entry.sf)


def dequantize(packed: torch.Tensor, scales: torch.Tensor, name: str) -> torch.Tensor:
    stored = packed.view(torch.uint8), scales.view(torch.uint8)
    return encoding.dequantize_blocks(*stored, BLOCK_SCALED[name], torch.float32)


def pack(x: torch.Tensor, elem: str) -> torch.Tensor:
    return encoding.pack_codes(encoding.encode(x.detach().float(), elem), SMALL_FLOATS[elem].bits)


def unpack(packed: torch.Tensor, elem: str, k: int) -> torch.Tensor:
    return encoding.decode(encoding.unpack_codes(packed, SMALL_FLOATS[elem].bits, k), elem)


def to_blocked(scales: torch.Tensor) -> torch.Tensor:
    return encoding.block_scales(scales.view(torch.uint8)).view(scales.dtype)
