"""Writes a kernel's source: a few lines that instantiate the package's headers."""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ssblast_gemm.runtime.layout import LAYOUT_HEADER, layout_checks

PACKAGE_ROOT = Path(__file__).resolve().parent.parent

_INCLUDE = re.compile(r'^\s*#include "([^"]+)"', re.MULTILINE)
#: Starts the end of a kernel's text, which compares it with its Python mirrors.
_CHECKS = f'\n#include "{LAYOUT_HEADER}"\n'


class KernelSource(NamedTuple):
    """A text that defines the ``extern "C"`` kernel ``name``, which takes one struct by value."""

    name: str
    text: str

    def headers(self) -> dict[str, str]:
        """Reads the package headers that it needs, by include path, each after its own includes."""
        found: dict[str, str] = {}

        def visit(text: str) -> None:
            for path in _INCLUDE.findall(text):
                if path not in found and (header := _read_header(path)) is not None:
                    visit(header)
                    found[path] = header

        visit(self.text)
        return found

    def without_checks(self) -> KernelSource:
        """Drops the comparison with Python, for a kernel that C++ launches."""
        return self._replace(text=self.text.partition(_CHECKS)[0])


@functools.cache
def _read_header(path: str) -> str | None:
    file = PACKAGE_ROOT / path
    return file.read_text(encoding="utf-8") if file.is_file() else None


def entry_point(
    name: str,
    header: str,
    function: str,
    params: type[ctypes.Structure],
    bounds: str,
    constants: Mapping[str, int] | None = None,
) -> KernelSource:
    """Writes a kernel that calls ``function``, given with its namespace, under these launch bounds.

    ``params`` mirrors the struct of the same name in that namespace, and ``constants`` gives the
    values that Python assumes for expressions in it. Any difference fails to build.
    """
    namespace = function.partition("::")[0]
    struct = f"{namespace}::{params.__name__}"
    assumed = "".join(
        f"static_assert({namespace}::{constant} == {value});\n"
        for constant, value in (constants or {}).items()
    )
    return KernelSource(
        name,
        f'#include "{header}"\n\n'
        f'extern "C" __global__ void __launch_bounds__({bounds})\n'
        f"    {name}(const __grid_constant__ {struct} params) {{\n"
        f"  {function}(params);\n"
        "}\n"
        f"{_CHECKS}{assumed}{layout_checks(struct, params)}\n",
    )
