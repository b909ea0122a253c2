"""Tells row labels from numbers, and lines b's rows up with A's by their labels."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from ssblast_gemm.cli.files.numerals import is_number
from ssblast_gemm.cli.files.request import FileError, Request
from ssblast_gemm.cli.files.text import UNDECODED, excerpt

INDEX_HEADINGS = ("", "i", "id", "idx", "index", "no", "row", "unnamed: 0")
_MISSING = {"na", "n/a", "none", "null", "missing"}
_NAME = re.compile(rf"\s*(?:[^\W\d_]|{UNDECODED}(?![\d.]))")
# What stands around the numbers in a cell that is misspelt, or was split at the wrong mark.
_DECORATION = re.compile(rf"[\s,;|/%$()\[\]{{}}]|{UNDECODED}(?=\d)")
_LETTER_OR_RANGE = re.compile(r"[^\W\d]|\d[-:]\d|\d\+|[<>≤≥]")
_DATE_OR_INTERVAL = re.compile(r"\d/\d+/\d|\d - \d|^[(\[][^,]+,[^,]+[)\]]$")
# A spreadsheet's error, several cells in one, or a number that is cut off before its exponent.
_NEVER_A_LABEL = re.compile(r"^#|[\t;|][-+.\d]+$|\.\d+[eEdD]$")
# As in 1.5 E-03.
_EXPONENT = re.compile(r"[eEdD][-+]\d+")


def is_name(field: str) -> bool:
    """Tells whether a cell starts with a letter, and so cannot be a misspelt number."""
    return bool(_NAME.match(field)) and not is_number(field)


def is_missing(field: str) -> bool:
    return field.strip().lower() in _MISSING


def is_row_name(field: str) -> bool:
    return is_name(field) and not (is_missing(field) or _EXPONENT.fullmatch(field))


def is_label(cell: str) -> bool:
    """Tells a row label, such as p, 1st, 0-4 or 01 Farming, from a value such as 5% or NA."""
    if is_number(cell) or is_missing(cell) or _NEVER_A_LABEL.search(cell):
        return False
    parts = (part for part in _DECORATION.split(cell) if not is_number(part))
    return bool(_DATE_OR_INTERVAL.search(cell) or any(map(_LETTER_OR_RANGE.search, parts)))


def is_numbering(fields: Iterable[str]) -> bool:
    """Tells whether the fields are 0, 1, 2, ... or 1, 2, 3, ..., as programs number rows."""
    labels = (field.strip() for field in fields)
    first = next(labels, "0")
    return first in ("0", "1") and all(
        label == str(number) for number, label in enumerate(labels, int(first) + 1)
    )


def in_order_of_a(b: np.ndarray, labels: Sequence[str], request: Request) -> np.ndarray:
    """Puts each row of b where A has the row of the same label."""
    wanted = request.labels_of_a
    # Two numberings agree, even if one starts from 0 and the other from 1.
    if not (labels and wanted) or labels == wanted or all(map(is_numbering, (labels, wanted))):
        return b
    for spell in (str, _loosely):
        own, of_a = list(map(spell, labels)), list(map(spell, wanted))
        rows = {label: row for row, label in enumerate(own)}
        if len(rows) == len(own) and rows.keys() == set(of_a):
            request.notes.append("matched the rows to A's by name")
            return b.reshape(len(own), -1)[[rows[label] for label in of_a]]
    # A program's own numbering may share a number with the other labels by chance.
    shared = set() if any(map(is_numbering, (labels, wanted))) else rows.keys() & of_a
    for row, label in enumerate(of_a):
        if label != own[row] and shared & {label, own[row]}:
            raise FileError(
                f"row {row + 1} is labelled {excerpt(labels[row])}, but A's is "
                f"{excerpt(wanted[row])}; both files must have the same labels, each of them once"
            )
    request.notes.append("the rows are not labelled as A's are, so they keep the file's order")
    return b


def _loosely(label: str) -> str:
    """Drops a label's case, and the row number that pandas writes before a column of names."""
    return re.sub(r"^\d+ ", "", label).casefold()
