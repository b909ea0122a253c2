"""Reads Harwell-Boeing and Rutherford-Boeing files.

scipy.io.hb_read is not used: it takes no symmetric or complex matrix, no right-hand side, no D
exponent, and no fields that touch.
"""

import re
from collections.abc import Sequence

import numpy as np

from ssblast_gemm.cli.files.numerals import parse_fields, separate_touching
from ssblast_gemm.cli.files.request import FileError, Request
from ssblast_gemm.cli.files.sparse import assemble
from ssblast_gemm.cli.files.text import Line
from ssblast_gemm.cli.files.variables import Variables

# The header's lines after the title, which may be blank.
_HEADER = re.compile(
    r"\s*\d+(?P<lines>(?: +\d{1,14}){3,4})\s*\n"
    r"(?P<type>[RCIP][USHZR][AE])(?P<size>(?: +\d{1,14}){3})(?: +\d+)?\s*\n(?P<formats>\s*\(.*)",
    re.IGNORECASE,
)
_FIELD_WIDTH = re.compile(r"\([^()]*?[IEDFG]([1-9]\d?)", re.IGNORECASE)
_SYMMETRIES = {"S": "symmetric", "H": "hermitian", "Z": "skew-symmetric"}


def is_harwell_boeing(lines: Sequence[Line]) -> bool:
    return _find_header(lines) is not None


def _find_header(lines: Sequence[Line]) -> re.Match[str] | None:
    return _HEADER.match("\n".join(line.text for line in lines[:4] if line.number > 1))


def harwell_boeing_variables(lines: Sequence[Line]) -> Variables:
    """Lists the matrix, and as b the right-hand sides if the file has them."""
    header = _find_header(lines)
    assert header
    kind = header["type"].upper()
    if kind[2] == "E":
        raise FileError("the matrix is stored as finite elements; assemble it first")
    rows, columns, count = map(int, header["size"].split())
    lengths = [*map(int, header["lines"].split()), 0][:4]
    widths = [int(width) for width in _FIELD_WIDTH.findall(header["formats"])]
    body = [line for line in lines if line.number > 1][3:]
    storage = body.pop(0).text.upper().split() if lengths[3] and body else []
    if len(body) != sum(lengths):
        raise FileError(f"the header announces {sum(lengths):,} lines, but {len(body):,} follow")

    def section(index: int) -> np.ndarray:
        start = sum(lengths[:index])
        width = widths[min(index, len(widths) - 1)] if widths else 80
        numbers = _parse_numbers(body[start : start + lengths[index]], width)
        if index < 2 or kind[0] != "C":
            return numbers
        return numbers[: len(numbers) // 2 * 2].view(complex)

    def read_matrix(request: Request) -> np.ndarray:
        starts, indices = section(0), section(1)
        values = np.ones(len(indices)) if kind[0] == "P" else section(2)
        if kind[0] == "P":
            request.notes.append("the file holds only a pattern, so each entry is taken as 1")
        if (len(starts), len(indices), len(values)) != (columns + 1, count, count):
            raise FileError(f"the data are not the header's {columns:,} columns, {count:,} entries")
        if starts[0] != 1 or starts[-1] != count + 1 or not (np.diff(starts) >= 0).all():
            raise FileError(f"the column pointers must rise from 1 to {count + 1}")
        positions = np.c_[indices, np.searchsorted(starts, np.arange(1, count + 1), "right")]
        symmetry = _SYMMETRIES.get(kind[1], "general")
        return assemble(
            (rows, columns), positions, values, symmetry, lambda k: f"entry {k + 1}", request
        )

    def read_sides(_: Request) -> np.ndarray:
        if len(storage) < 2 or storage[0][0] != "F" or not re.fullmatch(r"\d{1,14}", storage[1]):
            raise FileError("only right-hand sides stored in full (type F) can be read")
        sides = int(storage[1])
        values = section(3)[: rows * sides]  # guesses and solutions may follow
        if len(values) != rows * sides:
            raise FileError("the right-hand sides are cut short")
        return values.reshape(sides, rows).T

    return {"": read_matrix, "b": read_sides} if storage else {"": read_matrix}


def _parse_numbers(lines: Sequence[Line], width: int) -> np.ndarray:
    """Cuts lines at the format's width, or at spaces where a writer such as SciPy ignores it."""
    numbers = []
    for line in lines:
        text = line.text.rstrip()
        fields = separate_touching(text).split()
        if len(text) % width == 0 and len(fields) < len(text) // width:
            fields = [text[start : start + width] for start in range(0, len(text), width)]
        numbers += parse_fields(fields, line)
    if np.iscomplexobj(numbers):
        raise FileError("a complex value must be written as two real ones")
    return np.array(numbers, dtype=float)
