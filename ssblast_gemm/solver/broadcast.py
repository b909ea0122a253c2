"""Folds a b of any shape and type into columns for each of A's members, and unfolds x again."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch

Index = int | tuple[int, ...]


class Layout(NamedTuple):
    """How a stack of b is folded into (members, n, columns), with a member for each matrix.

    Along an axis where A is broadcast, the entries of the stack become copies: more columns of the
    same member.
    """

    #: The leading axes of x. They are () for a single system.
    shape: tuple[int, ...]
    #: The axes along which A varies, and the axes along which it is broadcast.
    own: tuple[int, ...]
    folded: tuple[int, ...]
    members: int
    copies: int
    #: The columns of each copy, and whether b has no axis for them.
    width: int
    is_vector: bool
    #: Whether b has the members' shape already, with at most one leading axis.
    is_folded: bool

    @property
    def columns(self) -> int:
        return self.copies * self.width

    def fold(
        self, b: torch.Tensor, dtype: torch.dtype, device: torch.device | None, op: str
    ) -> torch.Tensor:
        """Turns b into the members' columns, of A's wide type. A folded b keeps its shape.

        Only A and its plain transpose are solved with, so a conjugate goes on the vectors. A real A
        takes the real and imaginary parts of b as separate columns.
        """
        is_lazy = b.is_conj() or b.is_neg() or (op in "HC" and dtype.is_complex)
        if self.is_folded and b.dtype == dtype and not is_lazy:
            return b if b.device == device else b.to(device, non_blocking=b.is_cpu)
        b = b.to(device, torch.complex128 if b.is_complex() else dtype)
        b = b[:, None] if self.is_vector else b
        if b.dtype != dtype:
            b = torch.cat([b.real, b.imag], dim=-1)
        b = (b.conj() if op in "HC" else b).resolve_conj().resolve_neg()
        n, k = b.shape[-2:]
        if b.shape[:-2] != self.shape:
            b = b.expand(*self.shape, n, k)
        if self.folded:
            b = b.permute(*self.own, -2, *self.folded, -1)
        return b.reshape(self.members, n, self.copies * k)

    @staticmethod
    def stacked(columns: torch.Tensor) -> torch.Tensor:
        """Views folded columns with all three axes: (members, n, columns)."""
        columns = columns[:, None] if columns.ndim == 1 else columns
        return columns[None] if columns.ndim == 2 else columns

    def unfold(
        self, x: torch.Tensor, b: torch.Tensor, op: str, lost: np.ndarray | None = None
    ) -> torch.Tensor:
        """Undoes ``fold``, and returns a contiguous x. ``lost`` marks the copies that get NaN."""
        splits, conjugates = b.is_complex() and not x.is_complex(), op in "HC" and x.is_complex()
        has_lost = lost is not None and lost.any()
        if self.is_folded and not (splits or conjugates or has_lost):
            return (x if x.ndim == b.ndim else x[0] if b.ndim > 1 else x.flatten()).contiguous()
        x = self.stacked(x.conj().resolve_conj() if conjugates else x)
        x = self._unfolded(x, self.width * (1 + splits))
        if lost is not None and has_lost:
            marks = self.spread(torch.from_numpy(lost)).to(x.device)
            x = x.masked_fill(marks[..., None, None], torch.nan)
        x = torch.complex(*x.tensor_split(2, dim=-1)) if splits else x
        return x[..., 0] if self.is_vector else x

    def _unfolded(self, x: torch.Tensor, k: int) -> torch.Tensor:
        if not self.folded:
            return x.reshape(*self.shape, x.shape[1], k).contiguous()
        axes = (*self.own, len(self.shape), *self.folded, len(self.shape) + 1)
        sizes = (*self.shape, x.shape[1], k)
        x = x.reshape([sizes[axis] for axis in axes])
        return x.movedim(tuple(range(len(axes))), axes).contiguous()

    def spread(self, marks: torch.Tensor) -> torch.Tensor:
        """Turns a mark for each member and copy into one for each entry of x's leading axes."""
        return self._unfolded(marks[:, None], 1)[..., 0, 0]

    def index_of(self, member: int, copy: int = 0) -> Index:
        """Returns where a copy of a member is in x."""
        places: dict[int, np.intp] = {}
        for axes, number in ((self.own, member), (self.folded, copy)):
            sizes = [self.shape[axis] for axis in axes]
            places.update(zip(axes, np.unravel_index(number, sizes), strict=True))
        return _plain([int(places[axis]) for axis in range(len(self.shape))])

    def indices(self, marks: np.ndarray) -> tuple[Index, ...]:
        """Lists where the marked copies of the members are in x, in order."""
        if not self.shape:
            return ()
        return tuple(map(_plain, self.spread(torch.from_numpy(marks)).nonzero().tolist()))


def _plain(index: list[int]) -> Index:
    return index[0] if len(index) == 1 else tuple(index)


@functools.lru_cache(maxsize=256)
def layout_of(a_shape: tuple[int, ...], b_shape: tuple[int, ...]) -> Layout:
    """Applies NumPy 2's rule: a 1-D b is one vector for all, and any other is (..., n, k)."""
    n, leading = a_shape[-2], tuple(a_shape[:-2])
    shapes = f"b has shape {tuple(b_shape)}, but A of shape {tuple(a_shape)}"
    if not b_shape or b_shape[-2:][0] != n:
        is_stack = leading and tuple(b_shape) == (*leading, n)
        hint = "; for a vector to each member, pass b[..., None]" if is_stack else ""
        raise ValueError(f"{shapes} needs ({n},) or ({'..., ' if leading else ''}{n}, k){hint}")
    try:
        shape = np.broadcast_shapes(leading, tuple(b_shape[:-2])) if b_shape[:-2] else leading
    except ValueError:
        raise ValueError(f"{shapes} has leading axes that do not broadcast with those") from None
    of_a = (1,) * (len(shape) - len(leading)) + leading
    own = tuple(axis for axis, size in enumerate(shape) if of_a[axis] == size)
    folded = tuple(axis for axis in range(len(shape)) if axis not in own)
    members, copies = math.prod(leading), math.prod(shape[axis] for axis in folded)
    width, is_vector = (1, True) if len(b_shape) == 1 else (b_shape[-1], False)
    is_folded = len(leading) <= 1 and leading == tuple(b_shape[:-2])
    return Layout(shape, own, folded, members, copies, width, is_vector, is_folded)
