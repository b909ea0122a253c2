"""A kernel's source: a few lines that instantiate the package's headers."""

from __future__ import annotations

import ctypes
import functools
import re
from pathlib import Path
from typing import NamedTuple

PACKAGE_ROOT = Path(__file__).resolve().parent.parent

_INCLUDE = re.compile(r'^\s*#include "([^"]+)"', re.MULTILINE)


class KernelSource(NamedTuple):
    """``text`` defines the ``extern "C"`` kernel ``name``, which takes one struct by value."""

    name: str
    text: str

    def headers(self) -> dict[str, str]:
        """The package headers that it needs, by include path, each after its own includes."""
        found: dict[str, str] = {}

        def visit(text: str) -> None:
            for path in _INCLUDE.findall(text):
                if path not in found and (header := _read_header(path)) is not None:
                    visit(header)
                    found[path] = header

        visit(self.text)
        return found


@functools.cache
def _read_header(path: str) -> str | None:
    file = PACKAGE_ROOT / path
    return file.read_text(encoding="utf-8") if file.is_file() else None


def entry_point(
    name: str, header: str, function: str, params: type[ctypes.Structure], bounds: str
) -> KernelSource:
    """A kernel that calls ``function``, given with its namespace, under these launch bounds.

    ``params`` mirrors the struct of the same name and namespace; a different size fails to build.
    """
    struct = f"{function.partition('::')[0]}::{params.__name__}"
    return KernelSource(
        name,
        f'#include "{header}"\n\n'
        f"static_assert(sizeof({struct}) == {ctypes.sizeof(params)});\n\n"
        f'extern "C" __global__ void __launch_bounds__({bounds})\n'
        f"    {name}(const __grid_constant__ {struct} params) {{\n"
        f"  {function}(params);\n"
        "}\n",
    )
