"""Finds the numbers in a table of text, among its titles, headers and row labels."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np

from ssblast_gemm.cli.files.numerals import Split, is_number, parse_rows
from ssblast_gemm.cli.files.request import FileError, Request
from ssblast_gemm.cli.files.text import Line, excerpt

_INDEX_HEADINGS = {"", "i", "id", "idx", "index", "no", "row", "unnamed: 0"}
_MISSING = {"na", "n/a", "none", "null", "missing"}
# A cell that starts like a number may be a misspelt one, so a name starts with a letter: perhaps
# one that was not decoded. R prints [1,] before a row.
_NAME = re.compile(r"\s*(?:[^\W\d_]|\ufffd(?![\d.])|\[\d+,\])")
_SAMPLED_LINES = 15
# Each dialect looks at every line that it skips, so a book would take long to refuse.
_MOST_TEXT_LINES = 5000


class AmbiguousIndexError(FileError):
    """The table is well formed, both with and without its first column."""


def read_table(lines: Sequence[Line], split: Split, decimal: str, request: Request) -> np.ndarray:
    """Returns the table's values, in a shape that `request` accepts."""
    return _Table(lines, split, request).read(decimal)


def sample(lines: Sequence[Line]) -> Sequence[Line]:
    """Picks a few lines from all over the file, the last one first."""
    return lines[:: -max(1, len(lines) // _SAMPLED_LINES)]


def _counts(fields: Iterable[str]) -> bool:
    """Tells whether these are 0, 1, 2, ... or 1, 2, 3, ..., as programs number rows and columns."""
    labels = (field.strip() for field in fields)
    first = next(labels, "0")
    return first in ("0", "1") and all(
        label == str(number) for number, label in enumerate(labels, int(first) + 1)
    )


def _is_name(field: str) -> bool:
    return bool(_NAME.match(field)) and not is_number(field)


def _is_row_name(field: str) -> bool:
    return _is_name(field) and field.strip().lower() not in _MISSING


def _has_number(fields: Sequence[str]) -> bool:
    # Splitting again keeps a wrong guess of the delimiter from passing data for text.
    return any(map(is_number, fields)) or any(map(is_number, re.split("[,;|]", ",".join(fields))))


class _Table:
    """Trims a table's lines down to its data.

    Each use splits a line again: all the fields at once would take 8 times the matrix's memory.
    """

    def __init__(self, lines: Sequence[Line], split: Split, request: Request):
        self._lines = deque(lines)
        self._split = split
        self._request = request
        self._margin = 0
        self._heading: list[str] = []
        self._last_skipped: Line | None = None
        self._footnotes: list[int] = []
        rows = [fields for fields in map(split, sample(lines)) if _has_number(fields)]
        self._ends_in_names = 2 * sum(_is_row_name(fields[-1]) for fields in rows) > len(rows)
        rows = [self._without_names(fields) for fields in rows]
        votes: dict[int, float] = defaultdict(float)
        for fields in rows:  # a title with a number in it counts for less than a row
            votes[len(fields)] += 1 - sum(map(_is_name, fields[1:])) / len(fields)
        self._width = max(votes, key=votes.__getitem__, default=1)

    def read(self, decimal: str) -> np.ndarray:
        """Drops all that is not data, notes each guess, and parses the rest."""
        self._drop_ends(self._is_text)
        self._drop_margin()
        self._drop_numeric_header()
        notes, first = self._request.notes, self._lines[0]
        cells = list(islice(self._first_cells(), _SAMPLED_LINES))
        has_labels = 2 * sum(map(_is_name, cells)) > len(cells)
        self._drop_ends(partial(self._is_spare_text, has_labels))
        if self._lines[0] != first:
            notes.append(f"took line {first.number} as a header")
            self._drop_numeric_header()
        if self._footnotes:
            ends = sorted({self._footnotes[0], self._footnotes[-1]})
            notes.append(f"skipped the text on line {' to line '.join(map(str, ends))}")
        if self._row(self._lines[0]) != self._split(self._lines[0]):
            notes.append("took the last column as row labels")
            self._heading = self._heading[: self._width]
        width, skipped = self._margin + self._width, self._margin + self._has_row_labels()
        values = parse_rows(list(self._lines), self._row, width, decimal, skipped)
        remark = ""
        if line := self._last_skipped:
            remark = f"; line {line.number}, {excerpt(line.text)}, was skipped as text"
        self._request.check_shape(values.shape, remark)
        return values

    def _drop_ends(self, is_text: Callable[[list[str]], bool]) -> None:
        least = max(0, len(self._lines) - _MOST_TEXT_LINES)
        while len(self._lines) > least and is_text(fields := self._fields(self._lines[0])):
            self._heading, self._last_skipped = fields, self._lines.popleft()
        while len(self._lines) > least and is_text(self._fields(self._lines[-1])):
            self._last_skipped = self._lines.pop()
            self._footnotes.append(self._last_skipped.number)
        if len(self._lines) == least:
            where = f" in {_MOST_TEXT_LINES:,} lines of text; if it has any, delete the text"
            raise FileError(f"found no rows of numbers{where if least else ''}")

    def _is_text(self, fields: list[str]) -> bool:
        """Tells whether a line has no number, or starts with a word and is not as wide as a row."""
        first = next(filter(str.strip, fields), "")
        return (len(fields) != self._width and _is_name(first)) or not _has_number(fields)

    def _is_spare_text(self, has_labels: bool, fields: list[str]) -> bool:
        """Tells whether a line with numbers is a title or footnote, and not a misspelt row.

        If it is as wide as a row, that takes two words, or one where the table has a row too many.
        """
        words = sum(_is_row_name(field) and not _has_number([field]) for field in fields)
        if len(fields) != self._width:
            return self._is_text(fields) or 2 * words >= len(fields)
        shape = len(self._lines), self._width - has_labels
        return words > has_labels + self._request.accepts(shape)

    def _drop_margin(self) -> None:
        """Skips empty columns on the left: a table need not start in a sheet's first column."""
        margin = self._width - 1
        for line in self._lines:
            filled = (column for column, field in enumerate(self._row(line)) if field.strip())
            if not (margin := min(margin, next(filled, margin))):
                return
        self._margin, self._heading = margin, self._heading[margin:]
        self._width -= margin

    def _drop_numeric_header(self) -> None:
        """Skips a first line that numbers the columns or gives the size, if it cannot be data."""
        first = [field.strip() for field in self._fields(self._lines[0])]
        rest, rows, width = len(self._lines) - 1, self._request.rows, self._width
        if not rest:
            return
        words = re.split("[;|]", ";".join(first))  # one column shows no delimiter
        if not is_number(words[0]):
            if not (width == rest + 1 if rows is None else rest == rows):
                return
            labels = list(islice(self._first_cells(), 1, None))
            numbered = _counts(labels) or not any(map(is_number, labels))
            if first[1:] == labels or (_counts(first[1:]) and numbered):
                self._heading = ["", *first[1:]]
                self._lines.popleft()
            return
        sizes = [[str(rest)], [str(rest), str(width)]]
        numbers_columns = _counts(first) and width - len(first) in (0, 1)
        if rows is None:
            is_spare = width == rest or len(first) != width
        elif rest == 1 and width == rows and len(first) != width:  # b is written as a row
            is_spare, sizes = True, [[str(rows)], [str(rows), "1"], ["1", str(rows)]]
        else:
            is_spare = rest == rows
        if is_spare and (numbers_columns or words in sizes):
            self._request.notes.append(f"took line {self._lines.popleft().number} as a header")
            self._heading = first * numbers_columns

    def _has_row_labels(self) -> bool:
        request, count = self._request, len(self._lines)
        if self._width == 1:
            return False
        if request.index_column is not None:
            return request.index_column
        counts = _counts(self._first_cells())
        heading = self._heading[0].strip().lower() if len(self._heading) == self._width else None
        if heading == "" or (heading in _INDEX_HEADINGS and counts):
            return True
        if all(map(_is_name, self._first_cells())) and any(map(_is_row_name, self._first_cells())):
            request.notes.append("took the first column as row labels")
            return True
        if count == 1 or not counts or not request.accepts((count, self._width - 1)):
            return False
        if request.rows is not None and len(self._heading) != self._width - 1:
            start = int(next(self._first_cells()))
            raise AmbiguousIndexError(
                f"the first column counts from {start} to {start + count - 1}; pass --b-index if "
                "it numbers the rows, or --no-b-index if it is a right-hand side"
            )
        request.notes.append("took the first column as row numbers")
        return True

    def _without_names(self, fields: list[str]) -> list[str]:
        end = len(fields)
        while self._ends_in_names and end and _is_row_name(fields[end - 1]):
            end -= 1
        return fields[:end] if any(fields[:end]) else fields

    def _row(self, line: Line) -> list[str]:
        return self._without_names(self._split(line))

    def _fields(self, line: Line) -> list[str]:
        return self._row(line)[self._margin :]

    def _first_cells(self) -> Iterator[str]:
        return ("".join(self._fields(line)[:1]).strip() for line in self._lines)
