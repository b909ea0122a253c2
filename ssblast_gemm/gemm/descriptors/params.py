"""The mirror of kernels/params.cuh."""

from __future__ import annotations

import ctypes
import struct

from ssblast_gemm.gemm.descriptors.operands import Operand, Output

#: The C++ names of ``Params.maps``, in order.
MAP_FIELDS = ("a_maps[0]", "a_maps[1]", "b_maps[0]", "b_maps[1]", "c_map")
A_MAP, A_SECOND_MAP, B_MAP, B_SECOND_MAP, C_MAP = range(5)
MAP_BYTES = 128

# In the notation of the struct module, which fills them faster than ctypes does.
_SCALE = "Qqq"
_OPERAND = f"Qq {_SCALE} QQq"
_OUTPUT = "Qqq"
_WINDOW = "3i 3i"
_PROBLEM = f"{_WINDOW} {_OPERAND} {_OPERAND} {_OUTPUT} 2f 2i"
_SCHEDULE_AND_OVERLAP = "4i i"

_WINDOW_START = len(MAP_FIELDS) * MAP_BYTES
_SCHEDULE_START = _WINDOW_START + struct.calcsize(_PROBLEM)
_PARAMS = struct.Struct(f"{_WINDOW_START}x {_PROBLEM} {_SCHEDULE_AND_OVERLAP} Q")
_pack_window = struct.Struct(_WINDOW).pack_into
_pack_schedule = struct.Struct(_SCHEDULE_AND_OVERLAP).pack_into
#: The tensor maps align the C++ struct, and so round its size.
_ALIGNMENT = 64


class Params(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * (_PARAMS.size + -_PARAMS.size % _ALIGNMENT)),)


def params_of(
    shape: tuple[int, int, int],
    a: Operand,
    b: Operand,
    c: Output,
    alpha: float,
    beta: float,
    schedule: tuple[int, int, int, int],
    partial_sums: int = 0,
) -> Params:
    """Everything but the tensor maps, which are left zero."""
    integers = (int(alpha), int(beta)) if c.dtype == "s32" else (0, 0)
    operands = (*a[:2], *a.scale, *a[3:], *b[:2], *b.scale, *b[3:])
    problem = (*shape, 0, 0, 0, *operands, *c[:3], alpha, beta, *integers)
    params = Params()
    _PARAMS.pack_into(params, 0, *problem, *schedule, False, partial_sums)
    return params


def set_window(
    params: Params,
    rows: range,
    columns: range,
    inner: range,
    schedule: tuple[int, int, int, int],
    overlap: bool,
) -> None:
    ends = rows.stop, columns.stop, inner.stop
    _pack_window(params, _WINDOW_START, *ends, rows.start, columns.start, inner.start)
    _pack_schedule(params, _SCHEDULE_START, *schedule, overlap)
