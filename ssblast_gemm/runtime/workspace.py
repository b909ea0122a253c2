"""Lends large arrays for the length of a call, and keeps their memory for the next.

Calls of neighbouring sizes then get the same addresses, whatever the caller has allocated in
between, so that prepared launches serve again. The last call may also leave its program here.
"""

from __future__ import annotations

import dataclasses
import math
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch

from ssblast_gemm.runtime.integers import round_up
from ssblast_gemm.runtime.launch import current_stream
from ssblast_gemm.runtime.launch_cache import LaunchCache

#: The most that stays allocated between calls, on all devices together.
KEPT_BYTES = 512 << 20
#: Smaller blocks have a power of two for their size, and larger ones a multiple of this.
_COARSEST = 64 << 20


@dataclasses.dataclass(eq=False)
class _Block:
    #: The purpose, the device, the stream and the size.
    key: tuple[str, torch.device, int, int]
    storage: torch.UntypedStorage

    @property
    def is_free(self) -> bool:
        """Whether no tensor refers to it. Its stream keeps later work behind what is queued."""
        return torch._C._storage_Use_Count(self.storage._cdata) == 1


#: The block that was lent last is at the end.
_blocks: list[_Block] = []
#: The place of the program that was left, which is empty while a call runs it.
_left: LaunchCache[Hashable, list[Any]] = LaunchCache(1)
_lock = threading.RLock()


def _size_of_blocks() -> int:
    return sum(each.key[-1] for each in _blocks)


def borrow(
    purpose: str, shape: tuple[int, int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """Returns an empty matrix, whose memory nobody else gets until all of its views are gone."""
    size = math.prod(shape) * dtype.itemsize
    size = min(1 << (size - 1).bit_length(), round_up(size, _COARSEST))
    # What a capture allocates must belong to its graph.
    if device.type != "cuda" or 2 * size > KEPT_BYTES or torch.cuda.is_current_stream_capturing():
        return torch.empty(shape, dtype=dtype, device=device)
    key = purpose, device, current_stream(device.index), size
    with _lock:
        _left.clear()  # which frees its blocks
        places = (i for i, each in enumerate(_blocks) if each.key == key and each.is_free)
        if (place := next(places, None)) is not None:
            _blocks.append(_blocks.pop(place))
        else:
            while size + _size_of_blocks() > KEPT_BYTES:
                del _blocks[0]
            _blocks.append(_Block(key, torch.UntypedStorage(size, device=device)))
        return torch.empty(0, dtype=dtype, device=device).set_(
            _blocks[-1].storage, 0, shape, (shape[1], 1)
        )


def leave(key: Hashable, program: object, arrays: Iterable[torch.Tensor]) -> None:
    """Keeps a program that holds those arrays until the next ``borrow``, if there is room."""
    held = {each.data_ptr(): each.nbytes() for each in map(torch.Tensor.untyped_storage, arrays)}
    with _lock:
        _left.clear()
        own = sum(held.values())
        if own > KEPT_BYTES:
            return
        others = [each for each in _blocks if each.storage.data_ptr() not in held]
        while own + sum(each.key[-1] for each in others) > KEPT_BYTES:
            _blocks.remove(others.pop(0))
        _left[key] = [program]


def take(key: Hashable) -> tuple[Any, Callable[[Any], None]] | None:
    """Takes the program that was left under that key, so that no other thread gets it.

    With it comes the call that puts it back, unless a ``borrow`` has come in between.
    """
    with _lock:
        place = _left.get(key)
        return (place.pop(), place.append) if place else None


def release() -> bool:
    """Gives up all kept memory; what is in use goes with its tensors. Tells if there was any."""
    with _lock:
        had_any = bool(_blocks or _left)
        _left.clear()
        _blocks.clear()
    return had_any
