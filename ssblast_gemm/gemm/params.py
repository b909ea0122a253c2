"""The mirror of kernels/params.cuh."""

from __future__ import annotations

import ctypes
from ctypes import c_float, c_int, c_longlong, c_uint64

#: The C++ names of ``Params.maps``, in order.
MAP_FIELDS = ("a_maps[0]", "a_maps[1]", "b_maps[0]", "b_maps[1]", "c_map")
A_MAP, A_SECOND_MAP, B_MAP, B_SECOND_MAP, C_MAP = range(5)
MAP_BYTES = 128


class _Scale(ctypes.Structure):
    _fields_ = (("data", c_uint64), ("row_stride", c_longlong), ("block_stride", c_longlong))


class _Operand(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("pitch", c_longlong),
        ("scale", _Scale),
        ("low", c_uint64),
        ("microscales", c_uint64),
        ("microscale_pitch", c_longlong),
    )


class _Output(ctypes.Structure):
    _fields_ = (("data", c_uint64), ("row_stride", c_longlong), ("column_stride", c_longlong))


class _Problem(ctypes.Structure):
    _fields_ = (
        ("m", c_int),
        ("n", c_int),
        ("k", c_int),
        ("a", _Operand),
        ("b", _Operand),
        ("c", _Output),
        ("alpha", c_float),
        ("beta", c_float),
        ("integer_alpha", c_int),
        ("integer_beta", c_int),
    )


class _Schedule(ctypes.Structure):
    _fields_ = (("cluster_m", c_int), ("cluster_n", c_int), ("splits", c_int), ("swizzle", c_int))


class Params(ctypes.Structure):
    """Nested tuples fill it: ``Operand`` and ``Scale`` have their fields in the same order."""

    _fields_ = (
        ("maps", ctypes.c_ubyte * (len(MAP_FIELDS) * MAP_BYTES)),
        ("problem", _Problem),
        ("schedule", _Schedule),
        ("overlap", c_int),
        ("partial_sums", c_uint64),
        # The tensor maps align the C++ struct, and so round its size, to 64 bytes.
        ("_padding", ctypes.c_ubyte * 40),
    )
