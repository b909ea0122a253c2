"""Reads Matrix Market files.

scipy.io.mmread is not used: it stops at the first character of a value that it does not know and
keeps what came before, so it reads 1.5D+03 as 1.5, and it doubles the entries of a symmetric file
that lists both triangles.
"""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ssblast_gemm.cli.files.numerals import parse_rows
from ssblast_gemm.cli.files.request import FileError, Request, check_fits
from ssblast_gemm.cli.files.sparse import MIRRORS, assemble
from ssblast_gemm.cli.files.text import Line, excerpt

_VALUES_PER_ENTRY = {"complex": 2, "pattern": 0}
_FIELDS = ["real", "double", "integer", "unsigned-integer", *_VALUES_PER_ENTRY]
_CHOICES = [["matrix", "vector"], ["coordinate", "array"], _FIELDS, ["general", *MIRRORS]]
_MOST_TITLE_LINES = 10


class _Banner(NamedTuple):
    kind: str
    layout: str
    field: str
    symmetry: str = "general"


def is_matrix_market(lines: Sequence[Line]) -> bool:
    return _find_banner(lines) is not None


def _find_banner(lines: Sequence[Line]) -> int | None:
    """Finds the banner. Where a title has been put above it, it must be spelt out in full."""
    for index, line in enumerate(lines[:_MOST_TITLE_LINES]):
        pattern = r"\s*%%matrixmarket " if index else r"[%\s]*matrixmarket"
        if re.match(pattern, line.text, re.IGNORECASE):
            return index
    return None


def read_matrix_market(lines: Sequence[Line], request: Request) -> np.ndarray:
    """Reads a matrix or a vector, listed by coordinates or column by column."""
    lines = lines[_find_banner(lines) or 0 :]
    banner = _parse_banner(lines)
    content = [line for line in lines[1:] if not line.text.lstrip().startswith("%")]
    if not content:
        raise FileError("the line with the matrix's size is missing")
    size, count = _parse_size(content[0], banner)
    rows, columns, *_ = *size, 1
    check_fits((rows, columns), 16 if banner.field == "complex" else 8)
    request.check_shape((rows, columns))
    entries = content[1:]
    if len(entries) != count:
        raise FileError(f"the header announces {count:,} entries, but {len(entries):,} follow")

    indices = len(size) if banner.layout == "coordinate" else 0
    table = _parse_entries(entries, indices + _VALUES_PER_ENTRY.get(banner.field, 1), request)
    if banner.field == "pattern":
        values: np.ndarray = np.ones(count)
        request.notes.append("the file holds only a pattern, so each entry is taken as 1")
    else:
        dtype = complex if banner.field == "complex" else float
        values = np.ascontiguousarray(table[:, indices:]).view(dtype).reshape(-1)

    if indices:
        positions = table[:, :2] if indices == 2 else np.c_[table[:, 0], np.ones(count)]
    elif banner.symmetry == "general":
        return values.reshape(columns, rows).T
    else:
        j, i = np.triu_indices(rows, k=int(banner.symmetry == "skew-symmetric"))
        positions = np.c_[i, j] + 1
    return assemble(
        (rows, columns),
        positions,
        values,
        banner.symmetry,
        lambda k: f"line {entries[k].number}",
        request,
    )


def _parse_banner(lines: Sequence[Line]) -> _Banner:
    words = lines[0].text.lower().lstrip("% \t").split()[1:] if is_matrix_market(lines) else []
    if len(words) != 4 and (len(words) != 3 or words[0] != "vector"):
        raise FileError(
            "the first line must be like '%%MatrixMarket matrix coordinate real general'"
        )
    banner = _Banner(*words)
    for word, allowed in zip(banner, _CHOICES, strict=True):
        if word not in allowed:
            raise FileError(f"the banner has {excerpt(word)} in place of {' or '.join(allowed)}")
    if (banner.layout, banner.field) == ("array", "pattern"):
        raise FileError("the banner says 'array pattern', but a pattern needs coordinates")
    return banner


def _parse_size(line: Line, banner: _Banner) -> tuple[list[int], int]:
    """Returns the extents, one for a vector, and the number of entries that the file must list."""
    words = line.text.split()
    names = ["rows", "columns"] + ["entries"] * (banner.layout == "coordinate")
    if banner.kind == "vector" and len(words) != len(names):
        names.remove("columns")
    if len(words) != len(names) or not all(word.isdecimal() and len(word) < 20 for word in words):
        raise FileError(
            f"line {line.number}: expected the numbers of {', '.join(names)}, "
            f"not {excerpt(line.text)}"
        )
    size = [int(word) for word in words]
    if banner.layout == "coordinate":
        return size[:-1], size[-1]
    if banner.symmetry == "general":
        return size, math.prod(size)
    return size, size[0] * (size[0] + (-1 if banner.symmetry == "skew-symmetric" else 1)) // 2


def _parse_entries(entries: Sequence[Line], width: int, request: Request) -> np.ndarray:
    comma = next((line for line in entries if "," in line.text), None)
    if comma and request.decimal != ",":
        raise FileError(
            f"line {comma.number}: {excerpt(comma.text)} has a comma, which Matrix Market does not "
            "allow; if it is a decimal mark, pass --decimal comma"
        )
    decimal, mismatch = "," if comma else ".", "{} values, but the banner calls for {}"
    table = parse_rows(entries, lambda line: line.text.split(), width, decimal, mismatch=mismatch)
    if np.iscomplexobj(table):
        line = entries[int(np.argmax(table.imag.any(axis=1)))]
        raise FileError(f"line {line.number}: a complex value must be written as two real ones")
    return table
