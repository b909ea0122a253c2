"""Lays out a kernel's argument in Python, and has the compiler confirm that C++ agrees."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

LAYOUT_HEADER = "runtime/kernels/layout.cuh"


class Field(NamedTuple):
    """A member of a struct, at any depth."""

    #: As C++ spells it, such as ``arrays[0].width``.
    path: str
    offset: int
    ctype: Any


def struct_of(name: str, *groups: tuple[Any, str]) -> type[ctypes.Structure]:
    """Makes the mirror of a C++ struct from pairs of a type and the names of its fields.

    A name that starts with an underscore is padding, which C++ does not declare.
    """
    fields = [(field, ctype) for ctype, names in groups for field in names.split()]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def fields_of(ctype: Any, path: str = "", offset: int = 0) -> Iterator[Field]:
    """Lists the fields of a struct in order, each followed by those inside it."""
    members = []
    if issubclass(ctype, ctypes.Structure):
        members = [
            Field(f"{path}.{name}".lstrip("."), offset + getattr(ctype, name).offset, member)
            for name, member, *_ in ctype._fields_
            if not name.startswith("_")
        ]
    elif issubclass(ctype, ctypes.Array):
        # The first element and the array's size settle where the others lie.
        members = [Field(f"{path}[0]", offset, ctype._type_)]
    for member in members:
        yield member
        yield from fields_of(member.ctype, member.path, member.offset)


@functools.cache
def layout_checks(struct: str, mirror: type[ctypes.Structure]) -> str:
    """Writes C++ that compiles only if the struct has the mirror's size, fields and offsets."""
    lines = [
        f"SSBLAST_CHECK_FIELD({struct}, {path}, {offset}, {ctypes.sizeof(ctype)});"
        for path, offset, ctype in fields_of(mirror)
    ]
    return "\n".join([f"static_assert(sizeof({struct}) == {ctypes.sizeof(mirror)});", *lines])
