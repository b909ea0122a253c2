"""Checks an operand's scales, and gives them the shapes that a `Product` has."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ssblast_gemm.gemm.descriptors.operands import FP8_TYPES
from ssblast_gemm.gemm.formats.product import SCALE_BLOCK, ShapeError
from ssblast_gemm.gemm.formats.table import SCALE_TILE_COLUMNS, SCALE_TILE_ROWS, Format
from ssblast_gemm.gemm.frontend.warning import warn_caller
from ssblast_gemm.runtime.integers import ceil_div


def checked_block_scales(scales: Tensor, argument: str, operand: Tensor, fmt: Format) -> Tensor:
    """Checks `sfa` or `sfb`, and returns the scales of each matrix as one axis."""
    *lead, rows, columns = operand.shape
    k = fmt.k_of(columns)
    if scales.dtype is not fmt.sf:
        raise TypeError(f"for {fmt.name}, {argument} must be {fmt.sf}, not {scales.dtype}")
    expected = fmt.blocked_scale_count(rows, k)
    if lead:
        is_laid_out = scales.ndim == 1 or list(scales.shape[: len(lead)]) == lead
        if not is_laid_out or scales.numel() != math.prod(lead) * expected:
            raise ShapeError(
                f"{argument} must have shape {(*lead, expected)}, not {tuple(scales.shape)}: stack "
                "what to_blocked() makes of each matrix's scales"
            )
    elif scales.numel() < expected:
        raise ValueError(
            f"{argument} must hold {expected} scales in the 128x4 blocked layout, not "
            f"{scales.numel()}; to_blocked() makes that layout"
        )
    elif expected and scales.numel() > expected and not _start_with_its_own(scales, operand, fmt):
        raise ValueError(
            f"{argument} holds {scales.numel()} scales, not the {expected} of {rows} x {k} values. "
            "If the operand was cut along K, cut its scales likewise before to_blocked(); if its "
            f"own come first, pass {argument}.flatten()[:{expected}]"
        )
    if expected and scales.shape == (*lead, rows, ceil_div(k, fmt.block)):
        warn_caller(
            f"{argument} has the shape of scales that are not blocked yet, but is read as blocked: "
            f"pass to_blocked({argument}), or flatten it if it is blocked already"
        )
    return scales.view(torch.uint8).reshape(*lead, expected if lead else scales.numel())


def _start_with_its_own(scales: Tensor, operand: Tensor, fmt: Format) -> bool:
    """Tells whether blocked scales that are too many cannot be those of a longer K.

    Such scales would be misread from the second tile of rows on. Any other surplus comes after the
    operand's own scales, and OpenGEMM programs may pass it with a contiguous operand.
    """
    rows, columns = operand.shape
    row_tiles = ceil_div(rows, SCALE_TILE_ROWS)
    own = fmt.blocked_scale_count(1, fmt.k_of(columns))  # for one tile of rows
    if not operand.is_contiguous():
        return False
    stored_rows = (operand.untyped_storage().nbytes() - operand.storage_offset()) // columns
    if row_tiles == 1 or scales.numel() == own * ceil_div(stored_rows, SCALE_TILE_ROWS):
        return True  # One tile, or the first rows of a matrix with all of that matrix's scales.
    tile = SCALE_TILE_ROWS * SCALE_TILE_COLUMNS
    longer = range(own + tile, scales.numel() // row_tiles + 1, tile)
    return all(scales.numel() % count for count in longer)


def checked_scale(scale: Tensor, argument: str, operand: Tensor, fmt: Format) -> Tensor:
    """Checks `scale_a` or `scale_b`, and returns a view with two axes for each matrix."""
    *lead, rows, columns = operand.shape
    if scale.dtype is not torch.float32:
        raise TypeError(f"{argument} must be torch.float32, not {scale.dtype}")
    if scale.numel() == 1:
        return scale.reshape(1, 1)
    blocks = ceil_div(fmt.k_of(columns), SCALE_BLOCK)
    along_k = [(rows, blocks), (ceil_div(rows, SCALE_BLOCK), blocks)] * (fmt.name in FP8_TYPES)
    own = tuple(scale.shape[len(lead) :])
    if list(scale.shape[: len(lead)]) == lead:
        if math.prod(own) == 1:
            return scale.reshape(*lead, 1, 1)
        if own in ((rows,), (rows, 1), (1, rows)):
            if own == (1, rows) and own in along_k:
                warn_caller(
                    f"{argument} of shape {own} is read as one scale per row; for one per "
                    f"128 x 128 block, expand it to {(rows, blocks)}"
                )
            return scale.reshape(*lead, rows, 1)
        if own in along_k:
            return scale
    forms = [f"one per matrix {tuple(lead)}"] * bool(lead) + [f"one per row {(*lead, rows)}"]
    for name, shape in zip(("row and 128 of K", "128 x 128 block"), along_k, strict=False):
        forms.append(f"one per {name} {(*lead, *shape)}")
    raise ShapeError(
        f"{argument} must hold one value, or {', or '.join(forms)}; "
        f"its shape is {tuple(scale.shape)}"
    )
