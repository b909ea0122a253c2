"""Matrix Market files, made dense.

scipy.io.mmread is not used: it stops at the first character of a value that it does not know and
keeps what came before, so it reads 1.5D+03 as 1.5, and it doubles the entries of a symmetric file
that lists both triangles.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ssblast_gemm.cli.files.request import FileError, Request, check_fits
from ssblast_gemm.cli.files.text import Line, excerpt, parse_fields, parse_plain

_VALUES_PER_ENTRY = {"real": 1, "double": 1, "integer": 1, "complex": 2, "pattern": 0}
_MIRRORS = {"symmetric": np.positive, "skew-symmetric": np.negative, "hermitian": np.conjugate}
_LINES_PER_BATCH = 1 << 16


class _Banner(NamedTuple):
    layout: str
    field: str
    symmetry: str


def is_matrix_market(lines: Sequence[Line]) -> bool:
    return bool(lines) and lines[0].text.lower().lstrip("% \t").startswith("matrixmarket")


def read_matrix_market(lines: Sequence[Line], request: Request) -> np.ndarray:
    banner = _parse_banner(lines)
    content = [line for line in lines[1:] if not line.text.lstrip().startswith("%")]
    if not content:
        raise FileError("the line with the matrix's size is missing")
    rows, columns, count = _parse_size(content[0], banner)
    dtype = np.dtype(complex if banner.field == "complex" else float)
    check_fits((rows, columns), dtype.itemsize)
    request.check_shape((rows, columns))
    entries = content[1:]
    if len(entries) != count:
        raise FileError(f"the header announces {count:,} entries, but {len(entries):,} follow")

    index_count = 2 if banner.layout == "coordinate" else 0
    table = _parse_table(entries, index_count + _VALUES_PER_ENTRY[banner.field], request)
    if banner.field == "pattern":
        values: np.ndarray = np.ones(count)
        request.notes.append("the file holds only a pattern, so each entry is taken as 1")
    else:
        values = np.ascontiguousarray(table[:, index_count:]).view(dtype).reshape(-1)

    if banner.layout == "coordinate":
        i, j = _positions(table[:, :2], (rows, columns), entries)
        _check_positions(i, j, values, entries, banner, request)
    elif banner.symmetry == "general":
        return values.reshape(columns, rows).T
    else:
        j, i = np.triu_indices(rows, k=int(banner.symmetry == "skew-symmetric"))
    matrix = np.zeros((rows, columns), dtype)
    np.add.at(matrix, (i, j), values)
    if banner.symmetry != "general":
        off = i != j
        np.add.at(matrix, (j[off], i[off]), _MIRRORS[banner.symmetry](values[off]))
    return matrix


def _parse_banner(lines: Sequence[Line]) -> _Banner:
    words = lines[0].text.lower().lstrip("% \t").split() if is_matrix_market(lines) else []
    if len(words) != 5:
        raise FileError(
            "the first line must be like '%%MatrixMarket matrix coordinate real general'"
        )
    choices = [["matrix"], ["coordinate", "array"], [*_VALUES_PER_ENTRY], ["general", *_MIRRORS]]
    for word, allowed in zip(words[1:], choices, strict=True):
        if word not in allowed:
            raise FileError(f"the banner has {excerpt(word)} in place of {' or '.join(allowed)}")
    banner = _Banner(*words[2:])
    if (banner.layout, banner.field) == ("array", "pattern"):
        raise FileError("the banner says 'array pattern', but a pattern needs coordinates")
    return banner


def _parse_size(line: Line, banner: _Banner) -> tuple[int, int, int]:
    """Rows, columns, and the number of entries that the file must list."""
    names = ["rows", "columns"] + ["entries"] * (banner.layout == "coordinate")
    words = line.text.split()
    if len(words) != len(names) or not all(word.isdecimal() and len(word) < 20 for word in words):
        raise FileError(
            f"line {line.number}: expected the numbers of {', '.join(names)}, "
            f"not {excerpt(line.text)}"
        )
    rows, columns, *listed = map(int, words)
    if banner.symmetry != "general" and rows != columns:
        raise FileError(f"a {banner.symmetry} matrix must be square, not {rows} by {columns}")
    if listed:
        return rows, columns, listed[0]
    if banner.symmetry == "general":
        return rows, columns, rows * columns
    return rows, columns, rows * (rows + (-1 if banner.symmetry == "skew-symmetric" else 1)) // 2


def _parse_table(entries: Sequence[Line], width: int, request: Request) -> np.ndarray:
    table = np.empty((len(entries), width))
    for start in range(0, len(entries), _LINES_PER_BATCH):
        batch = entries[start : start + _LINES_PER_BATCH]
        fields = [field for line in batch for field in _split(line, width)]
        values = parse_plain(fields, ".")
        if values is None:
            values = np.array([_parse_entry(line, request) for line in batch])
        table[start : start + len(batch)] = values.reshape(-1, width)
    return table


def _split(line: Line, width: int) -> list[str]:
    fields = line.text.split()
    if len(fields) != width:
        raise FileError(
            f"line {line.number} has {len(fields)} values, but the banner calls for {width}"
        )
    return fields


def _parse_entry(line: Line, request: Request) -> np.ndarray:
    has_comma = "," in line.text
    if has_comma and request.decimal != ",":
        raise FileError(
            f"line {line.number}: {excerpt(line.text)} has a comma, which Matrix Market does not "
            "allow; if it is a decimal mark, pass --decimal comma"
        )
    values = parse_fields(line.text.split(), "," if has_comma else ".", line.number, 1)
    if np.iscomplexobj(values):
        raise FileError(f"line {line.number}: a complex value must be written as two real ones")
    return values


def _positions(
    indices: np.ndarray, shape: tuple[int, int], entries: Sequence[Line]
) -> tuple[np.ndarray, np.ndarray]:
    valid = ((indices >= 1) & (indices <= shape) & (indices == np.floor(indices))).all(axis=1)
    if not valid.all():
        line = entries[int(np.argmin(valid))]
        raise FileError(
            f"line {line.number}: ({', '.join(line.text.split()[:2])}) is no position in a "
            f"{shape[0]} by {shape[1]} matrix; indices start at 1"
        )
    i, j = indices.astype(np.int64).T - 1
    return i, j


def _check_positions(
    i: np.ndarray,
    j: np.ndarray,
    values: np.ndarray,
    entries: Sequence[Line],
    banner: _Banner,
    request: Request,
) -> None:
    """Refuse entries that contradict the banner's symmetry, and note repeated ones."""
    stride = int(max(i.max(initial=0), j.max(initial=0))) + 1
    keys = i * stride + j
    if repeats := len(keys) - len(np.unique(keys)):
        request.notes.append(f"summed {repeats:,} entries that repeat a position")
    if banner.symmetry == "general":
        return
    faults = {
        "its mirror image is listed too": (i != j) & np.isin(j * stride + i, keys),
        "this diagonal entry is impossible": (i == j)
        & (_MIRRORS[banner.symmetry](values) != values)
        & ~np.isnan(values),
    }
    for fault, found in faults.items():
        if found.any():
            line = entries[int(np.argmax(found))]
            raise FileError(f"line {line.number}: the banner says {banner.symmetry}, but {fault}")
