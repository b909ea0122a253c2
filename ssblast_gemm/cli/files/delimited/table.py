"""Finds the numbers in a table of text, among its titles, headers and row labels."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, takewhile

import numpy as np

from ssblast_gemm.cli.files.delimited.labels import (
    INDEX_HEADINGS,
    is_label,
    is_missing,
    is_name,
    is_numbering,
    is_row_name,
)
from ssblast_gemm.cli.files.numerals import Split, is_number, parse_rows
from ssblast_gemm.cli.files.request import FileError, Request
from ssblast_gemm.cli.files.text import Line, excerpt

_SAMPLED_LINES = 15
_LABEL_CHARACTERS = 1000
# Each dialect looks at every line that it skips, so a book would take long to refuse.
_MOST_TEXT_LINES = 5000
# pandas adds an index each time that a table is read and saved again.
_TWO_INDEXES = re.compile(r"(?:Unnamed: 0\.\d+)?,Unnamed: 0(?:\.\d+)?,")


class AmbiguousIndexError(FileError):
    """The table is well formed, both with and without its first column."""


def sample(lines: Sequence[Line]) -> Sequence[Line]:
    """Picks a few lines from all over the file, the last one first."""
    return lines[:: -max(1, len(lines) // _SAMPLED_LINES)]


def _has_number(fields: Sequence[str]) -> bool:
    # Splitting again keeps a wrong guess of the delimiter from passing data for text.
    return any(map(is_number, fields)) or any(map(is_number, re.split("[,;|]", ",".join(fields))))


def _is_word(field: str) -> bool:
    return is_row_name(field) and not _has_number([field])


class Table:
    """Trims a table's lines down to its data.

    Each use splits a line again: all the fields at once would take 8 times the matrix's memory.
    """

    def __init__(self, lines: Sequence[Line], split: Split, request: Request):
        self._lines, self._split, self._request = deque(lines), split, request
        self._margin = 0
        self._heading: list[str] = []
        self._is_heading_set_off = False
        self._last_skipped: Line | None = None
        self._footnotes: list[int] = []
        self._doubt = ""
        rows = [fields for fields in map(split, sample(lines)) if _has_number(fields)]
        self._ends_in_names = 2 * sum(_is_word(fields[-1]) for fields in rows) > len(rows)
        seconds = [fields[1] for fields in rows if len(fields) > 2 and not self._ends_in_names]
        self._has_long_labels = 2 * sum(map(_is_word, seconds)) > len(rows)
        rows = [self._tidied(fields) for fields in rows]
        votes: dict[int, float] = defaultdict(float)
        for fields in rows:  # a title with a number in it counts for less than a row
            votes[len(fields)] += 1 - sum(map(is_name, fields[1:])) / len(fields)
        self._width = max(votes, key=votes.__getitem__, default=1)

    def read(self, decimal: str) -> tuple[np.ndarray, list[str]]:
        """Returns the values, in a shape that the request accepts, and the rows' labels if any."""
        self._drop_ends(self._is_text)
        self._drop_margin()
        self._drop_numeric_header()
        notes, first = self._request.notes, self._lines[0]
        cells = list(islice(self._cells(), _SAMPLED_LINES))
        has_labels = 2 * sum(map(is_label, cells)) > len(cells)
        self._drop_ends(partial(self._is_spare_text, has_labels))
        if self._lines[0] != first:
            notes.append(f"took line {first.number} as a header")
            self._drop_numeric_header()
        if self._footnotes:
            ends = sorted({self._footnotes[0], self._footnotes[-1]})
            notes.append(f"skipped the text on line {' to line '.join(map(str, ends))}")
        while len(self._heading) == self._width and _TWO_INDEXES.match(",".join(self._heading)):
            self._skip_columns(1)
        cells = list(self._cells())
        if self._is_prefix(cells):
            self._skip_columns(1)
            cells = list(self._cells())
        if self._ends_in_names:
            notes.append("took the last column as row labels")
            self._heading = self._heading[: self._width]
        has_labels = self._has_row_labels(cells)
        width, skipped = self._margin + self._width, self._margin + has_labels
        values = parse_rows(list(self._lines), self._row, width, decimal, skipped)
        if self._doubt:  # only now, since a table that does not parse has no two readings
            raise AmbiguousIndexError(self._doubt)
        if not self._request.is_square:
            self._check_labels(cells)
        remark = ""
        if line := self._last_skipped:
            remark = f"; line {line.number}, {excerpt(line.text)}, was skipped as text"
        self._request.check_shape(values.shape, remark)
        return values, self._labels(cells if has_labels else [], values.shape)

    def _check_labels(self, cells: list[str]) -> None:
        """Refuses labels that may be variables of a fit, whose shape would not show the loss."""
        line = self._lines[0]
        if {"true", "false"} & {field.strip().lower() for field in self._split(line)}:
            raise FileError(f"line {line.number}: write True and False as 1 and 0, or delete them")
        heading, *firsts = (cell.split(" ")[0] for cell in (*(self._heading[:1] or "?"), *cells))
        are_values = all(is_number(first) and not re.match(r"0\d", first) for first in firsts)
        is_index = is_numbering(firsts) or heading.lower() in INDEX_HEADINGS
        if self._has_long_labels and are_values and not is_index:
            raise FileError(
                f"line {line.number}: {excerpt(cells[0])} may be one label, or a value and then "
                "text; delete the text, or head the first column 'index'"
            )

    def _is_prefix(self, cells: list[str]) -> bool:
        """Tells whether the first column is only the word in labels such as Node 1 and Node 2."""
        is_one_word = len(cells) > 1 and len(set(cells)) == 1 and is_name(cells[0])
        shape = len(cells), max(0, self._width - 2)
        return is_one_word and self._request.accepts(shape) and is_numbering(self._cells(1))

    def _labels(self, cells: list[str], shape: tuple[int, ...]) -> list[str]:
        """Picks what names the equations: the first column, else the last, else the header."""
        if self._ends_in_names and is_numbering(cells):
            cells = [" ".join(self._split(line)[len(self._row(line)) :]) for line in self._lines]
        count = self._request.rows or shape[0]
        names = [name.strip() for name in self._heading[-count:]]
        if self._request.rows is None and names != cells and sorted(names) == sorted(cells):
            self._request.notes.append("x follows the order of the columns, and not of the rows")
        # A header names the unknowns of A, or the entries of a b that is written as a row.
        is_a = self._request.rows is None
        if len(cells) != count and (self._request.is_square if is_a else shape[0] != count):
            cells = names
        return [cell.strip() for cell in cells] if len(cells) == count else []

    def _drop_ends(self, is_text: Callable[[list[str]], bool]) -> None:
        least = max(0, len(self._lines) - _MOST_TEXT_LINES)
        while len(self._lines) > least and is_text(fields := self._fields(self._lines[0])):
            self._heading, self._last_skipped = fields, self._lines.popleft()
            self._is_heading_set_off = self._last_skipped.text[0] in ' "'
        while len(self._lines) > least and is_text(self._fields(self._lines[-1])):
            self._last_skipped = self._lines.pop()
            self._footnotes.append(self._last_skipped.number)
        if len(self._lines) == least:
            where = f" in {_MOST_TEXT_LINES:,} lines of text; if it has any, delete the text"
            raise FileError(f"found no rows of numbers{where if least else ''}")

    def _is_text(self, fields: list[str]) -> bool:
        """Tells whether a line has no number, or starts with a word and is not as wide as a row."""
        if len(fields) == self._width and all(map(is_missing, fields)):
            return False
        first = next(filter(str.strip, fields), "")
        return (len(fields) != self._width and is_name(first)) or not _has_number(fields)

    def _is_spare_text(self, has_labels: bool, fields: list[str]) -> bool:
        """Tells whether a line with numbers is a title or footnote, and not a misspelt row.

        A line as wide as a row needs two words to count as text. One word is enough if the table
        has a row too many.
        """
        if len(fields) != self._width:
            labels = sum(is_label(field.strip()) and not _has_number([field]) for field in fields)
            return self._is_text(fields) or 2 * labels >= len(fields)
        shape = len(self._lines), self._width - has_labels
        return sum(map(_is_word, fields)) > has_labels + self._request.accepts(shape)

    def _drop_margin(self) -> None:
        """Skips empty columns on the left: a table need not start in a sheet's first column."""
        margin = self._width - 1
        if self._lines[0].text.endswith((",", ";", "\t")):
            self._note_empty(self._heading[self._width :])
        for line in self._lines:
            filled = (column for column, field in enumerate(self._row(line)) if field.strip())
            if not (margin := min(margin, next(filled, margin))):
                return
        self._note_empty(self._heading[:margin])
        self._skip_columns(margin)

    def _note_empty(self, headings: list[str]) -> None:
        """Names the columns that a fit loses, as its shape would not show the loss."""
        if not self._request.is_square and (names := list(filter(str.strip, headings))):
            self._request.notes.append(f"found no values under {excerpt(', '.join(names))}")

    def _skip_columns(self, count: int) -> None:
        self._margin, self._width = self._margin + count, self._width - count
        self._heading = self._heading[count:]

    def _drop_numeric_header(self) -> None:
        """Skips a first line that numbers the columns or gives the size, if it cannot be data."""
        first = [field.strip() for field in self._fields(self._lines[0])]
        rest, rows, width = len(self._lines) - 1, self._request.rows, self._width
        if not rest:
            return
        words = re.split("[;|]", ";".join(first))  # one column shows no delimiter
        if not is_number(words[0]):
            is_spare = width == rest + 1 if rows is None else rest == rows
            if not self._request.is_square:
                is_spare = words[0].lower() in INDEX_HEADINGS or self._has_only_decimals()
            if not is_spare:
                return
            labels = list(self._cells())[1:]
            numbered = is_numbering(labels) or not any(map(is_number, labels))
            if first[1:] == labels or (is_numbering(first[1:]) and numbered):
                self._heading = ["", *first[1:]]
                self._lines.popleft()
            return
        sizes = [[str(rest)], [str(rest), str(width)]]
        numbers_columns = is_numbering(first) and width - len(first) in (0, 1)
        if not self._request.is_square:
            may_be = words in sizes or (numbers_columns and first[0] == "0")
            is_first = len(self._heading) != width or words in sizes  # and not below a header
            is_spare = len(first) != width or (may_be and is_first and self._has_only_decimals())
            if may_be and not is_spare:
                number = self._lines[0].number
                self._request.notes.append(
                    f"took line {number} as data; delete it if it is a header"
                )
        elif rows is None:
            is_spare = width == rest or len(first) != width
        elif rest == 1 and width == rows and len(first) != width:  # b is written as a row
            is_spare, sizes = True, [[str(rows)], [str(rows), "1"], ["1", str(rows)]]
        else:
            is_spare = rest == rows
        if is_spare and (numbers_columns or words in sizes):
            self._request.notes.append(f"took line {self._lines.popleft().number} as a header")
            self._heading = first * numbers_columns

    def _has_only_decimals(self) -> bool:
        """Tells whether whole numbers on the first line stand out, as no later row ends in one."""
        later = (self._fields(line)[-1:] for line in sample(list(self._lines)[1:]))
        return not any(field.strip().lstrip("+-").isdigit() for last in later for field in last)

    def _has_row_labels(self, cells: list[str]) -> bool:
        """Decides whether `cells`, the first column, are labels or data."""
        request, count = self._request, len(cells)
        if self._width == 1:
            is_index = len(self._heading) > 1 and self._heading[0].lower() in INDEX_HEADINGS
            if is_index and count > 1 and is_numbering(cells):
                raise FileError("the table holds only row numbers; its other cells are empty")
            return False
        if request.index_column is not None:
            return request.index_column
        fits, as_in_a = request.accepts((count, self._width - 1)), set(request.labels_of_a)
        counts = is_numbering(cells) or (len(as_in_a) == count and as_in_a == set(cells))
        heading = self._heading[0].strip().lower() if len(self._heading) == self._width else None
        if heading == "" or (heading in INDEX_HEADINGS and counts):
            if heading and not request.is_square:  # I may be a current of 1, 2, 3
                request.notes.append("took the first column as row numbers; to keep it, rename it")
            return True
        numbers = sum(map(is_number, cells))
        cannot_be_data = fits and (numbers < count if counts else not (numbers or request.rows))
        # R and pandas leave the labels without a heading, and quote or indent the other headings.
        is_unheaded = self._is_heading_set_off and len(self._heading) == self._width - 1
        is_unheaded = is_unheaded and fits and len(set(filter(str.isdecimal, cells))) == count > 1
        if cannot_be_data or (is_unheaded and not counts) or sum(map(is_label, cells)) > numbers:
            request.notes.append("took the first column as row labels")
            return True
        if count == 1 or not counts or not fits:
            if fits and heading in INDEX_HEADINGS:
                request.notes.append("took the first column as data; to drop it, empty its heading")
            return False
        if len(self._heading) != self._width - 1 and not request.is_square:
            if heading is None:
                request.notes.append(
                    "took the first column as data; if it numbers the rows, head it 'index'"
                )
            return False
        if len(self._heading) != self._width - 1 and (request.rows or request.lacks_b):
            self._doubt = f"the first column counts from {cells[0]} to {cells[-1]}; " + (
                "pass --b-index if it numbers the rows, or --no-b-index if it is a right-hand side"
                if request.rows
                else "if it numbers the rows, head it 'index' or name a file for b; if the table "
                "is [A b], move b to a file of its own"
            )
        request.notes.append("took the first column as row numbers")
        return True

    def _tidied(self, fields: list[str]) -> list[str]:
        """Drops the names that end a row, or makes one cell of a label such as 01 Real estate."""
        if self._has_long_labels and (words := list(takewhile(_is_word, fields[1:-1]))):
            return [" ".join([fields[0], *words]), *fields[1 + len(words) :]]
        end = len(fields)
        while self._ends_in_names and end and is_row_name(fields[end - 1]):
            end -= 1
        return fields[:end] if any(fields[:end]) else fields

    def _row(self, line: Line) -> list[str]:
        return self._tidied(self._split(line))

    def _fields(self, line: Line) -> list[str]:
        return self._row(line)[self._margin :]

    def _cells(self, column: int = 0) -> Iterator[str]:
        """Yields the cells of a column on the left, without splitting all of a long row."""
        for number, text in self._lines:
            fields = self._fields(Line(number, text[: self._margin + _LABEL_CHARACTERS]))
            yield "".join(fields[column : column + 1]).strip()
