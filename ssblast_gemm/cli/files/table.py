"""Finds the numbers in a table of text, among its titles, headers and row labels."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from ssblast_gemm.cli.files.request import FileError, Request, check_fits
from ssblast_gemm.cli.files.text import Line, excerpt, parse_fields, parse_number

Split = Callable[[Line], list[str]]

_INDEX_HEADINGS = {"", "i", "id", "idx", "index", "no", "row", "unnamed: 0"}
_SAMPLED_LINES = 15


class AmbiguousIndexError(FileError):
    """The table is well formed, both with and without its first column."""


def read_table(lines: Sequence[Line], split: Split, decimal: str, request: Request) -> np.ndarray:
    """The table's values, in a shape that `request` accepts."""
    table = _Table(lines, split, decimal, request)
    table.drop_text_around()
    table.drop_margin()
    table.drop_numeric_header()
    return table.values(first_column=int(table.has_row_labels()))


def _counts(fields: Sequence[str]) -> bool:
    """Whether these are 0, 1, 2, ... or 1, 2, 3, ..., as programs number rows and columns."""
    labels = [field.strip() for field in fields]
    return any(labels == [str(start + offset) for offset in range(len(labels))] for start in (0, 1))


class _Table:
    """Lines are split again on each use: all the fields at once would take 8 times the matrix."""

    def __init__(self, lines: Sequence[Line], split: Split, decimal: str, request: Request):
        self._lines = list(lines)
        self._split = split
        self._decimal = decimal
        self._request = request
        self._margin = 0
        self._heading: list[str] = []
        self._last_skipped: Line | None = None
        self._width = self._usual_width()

    def drop_text_around(self) -> None:
        while self._lines and self._is_text(self._lines[0]):
            self._last_skipped = self._lines.pop(0)
            self._heading = self._fields(self._last_skipped)
        while self._lines and self._is_text(self._lines[-1]):
            self._last_skipped = self._lines.pop()
            self._request.notes.append(f"skipped the text on line {self._last_skipped.number}")
        if not self._lines:
            raise FileError("found no rows of numbers")

    def drop_margin(self) -> None:
        """Skip empty columns on the left: a table need not start in a sheet's first column."""
        while not self._fields(self._lines[-1])[0].strip() and not any(self._first_cells()):
            self._margin += 1
            self._width -= 1
            self._heading = self._heading[1:]

    def drop_numeric_header(self) -> None:
        """Skip a first line that numbers the columns or gives the size, where it cannot be data."""
        first, rest = self._fields(self._lines[0]), self._lines[1:]
        if not rest or not first:
            return
        rows = self._request.rows
        if not self._is_number(first[0]):
            labels = self._first_cells()[1:]
            names = [field.strip() for field in first[1:]]
            numbered = _counts(labels) or not any(map(self._is_number, labels))
            has_spare_row = self._width == len(rest) + 1 if rows is None else len(rest) == rows
            if has_spare_row and (names == labels or (_counts(names) and numbered)):
                self._heading, self._lines = ["", *names], rest
            return
        if rows is None:
            has_spare_row = self._width == len(rest) or len(first) != self._width
        else:
            has_spare_row = len(rest) == rows
        sizes = ([str(len(rest))], [str(len(rest)), str(self._width)])
        numbers_columns = _counts(first) and self._width - len(first) in (0, 1)
        if has_spare_row and (numbers_columns or [field.strip() for field in first] in sizes):
            self._request.notes.append(f"took line {self._lines[0].number} as a header")
            self._heading, self._lines = first * numbers_columns, rest

    def has_row_labels(self) -> bool:
        request, cells = self._request, self._first_cells()
        if self._width == 1:
            return False
        if request.index_column is not None:
            return request.index_column
        heading = self._heading[0].strip().lower() if len(self._heading) == self._width else None
        if heading == "" or (heading in _INDEX_HEADINGS and _counts(cells)):
            return True
        # A cell that starts like a number may be a misspelt one, so a label starts with a letter.
        if all(cell[:1].isalpha() and not self._is_number(cell) for cell in cells):
            request.notes.append("took the first column as row labels")
            return True
        if len(cells) == 1 or not _counts(cells):
            return False
        if not request.accepts((len(cells), self._width - 1)):
            return False
        if request.rows is not None and len(self._heading) != self._width - 1:
            raise AmbiguousIndexError(
                f"the first column counts from {cells[0]} to {cells[-1]}; pass --b-index if it "
                "numbers the rows, or --no-b-index if it is a right-hand side"
            )
        request.notes.append("took the first column as row numbers")
        return True

    def values(self, first_column: int) -> np.ndarray:
        check_fits((len(self._lines), self._width), 8)
        values = np.empty((len(self._lines), self._width - first_column))
        for row, line in enumerate(self._lines):
            fields = self._fields(line)
            column = self._margin + first_column + 1
            parsed = parse_fields(fields[first_column:], self._decimal, line.number, column)
            if len(fields) != self._width:
                raise FileError(
                    f"line {line.number} has {len(fields)} fields, but others have {self._width}"
                )
            values = values.astype(np.result_type(values, parsed), copy=False)
            values[row] = parsed
        remark = ""
        if skipped := self._last_skipped:
            remark = f"; line {skipped.number}, {excerpt(skipped.text)}, was skipped as text"
        self._request.check_shape(values.shape, remark)
        return values

    def _usual_width(self) -> int:
        """The commonest number of fields among lines with numbers; of two, the later line's."""
        sample = map(self._fields, self._lines[:: -max(1, len(self._lines) // _SAMPLED_LINES)])
        widths = Counter(len(fields) for fields in sample if self._has_number(fields))
        return widths.most_common(1)[0][0] if widths else 1

    def _fields(self, line: Line) -> list[str]:
        return self._split(line)[self._margin :]

    def _first_cells(self) -> list[str]:
        return ["".join(self._fields(line)[:1]).strip() for line in self._lines]

    def _is_number(self, field: str) -> bool:
        return parse_number(field, self._decimal) is not None

    def _has_number(self, fields: Sequence[str]) -> bool:
        # Splitting at commas too keeps a wrong guess of the delimiter from passing data for text.
        return any(self._is_number(part) for field in fields for part in (field, *field.split(",")))

    def _is_text(self, line: Line) -> bool:
        """A title, header or footnote: it has no number, or starts with a word and fits no row."""
        fields = self._fields(line)
        if not self._has_number(fields):
            return True
        first = next(field.strip(" \t\xa0") for field in fields if field.strip())
        return len(fields) != self._width and first[0].isalpha() and not self._is_number(first)
