"""Reads delimited text: finds the delimiter and the decimal mark, and reports what is in doubt."""

import csv
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ssblast_gemm.cli.files.delimited import printed
from ssblast_gemm.cli.files.delimited.labels import INDEX_HEADINGS, in_order_of_a
from ssblast_gemm.cli.files.delimited.table import AmbiguousIndexError, Table, sample
from ssblast_gemm.cli.files.numerals import is_number, join_parts, separate_touching
from ssblast_gemm.cli.files.request import FileError, Request
from ssblast_gemm.cli.files.text import Line, excerpt

# A spreadsheet's #N/A, #DIV/0! or #### is a broken cell, not a comment. So are 1.#INF and 5 %.
_COMMENT = re.compile(r"\s*(?:%|!|//|>>|#(?!N/A|[A-Z/0]+[!?]|#+[,;\t]))")
_REMARK = re.compile(r"(?<!#)#(?= |$|[A-Z]?[a-z])|(?<=[\s;])(?:!|//|(?:%+|##+) *[a-zA-Z])")
_NUMBER_START = re.compile(r"(?:^|[\s,;|\[(])[-+.]*\d")
_DELIMITER_HINT = re.compile(r'"?sep=(.)"?', re.IGNORECASE)
_QUOTED = re.compile(r'"[^"]*"')
_DIGIT = re.compile(r"\d")
_COMMA_IN_NUMBER = re.compile(r",\d")
# A comma that is surely a delimiter follows a quoted cell, or the heading of an index.
_DELIMITING_COMMA = re.compile(rf'"[^"]*",|(?:{"|".join(INDEX_HEADINGS)}),(?:0$|[^\d ])', re.I)
_THOUSANDS = {mark: re.compile(rf"\{mark}(?<=\d.)\d{{3}}(?!\d)") for mark in "., "}
_BESIDE_EMPTY_CELL = re.compile(r"^\s*(?:[-+]?\d+,|,\d+)\s*$")
_ZERO_PADDED = re.compile(r"\d[, ]0\d\d")
_NO_BREAK_THOUSANDS = re.compile(r"(?<=\d)[\xa0\u2009\u202f](?=\d{3}(?!\d))")
_SPACES, _ONE_COLUMN = " ", "\n"


class _Dialect(NamedTuple):
    delimiter: str
    decimal: str

    def split(self, line: Line) -> list[str]:
        """Splits a line into fields, less the empty ones that a spreadsheet pads it with."""
        text = join_parts(line.text).rstrip("; ")  # MATLAB users end rows with a semicolon
        if self.delimiter == _ONE_COLUMN:
            return [text] if is_number(text) else text.split()
        if self.delimiter == _SPACES:
            text = text if text.isascii() else _NO_BREAK_THOUSANDS.sub("'", text)
            text = " ".join(separate_touching(text).split())
        fields = text.split(self.delimiter)
        if '"' in text:
            try:
                fields = next(csv.reader([text], delimiter=self.delimiter, skipinitialspace=True))
            except csv.Error as error:
                raise FileError(f"line {line.number}: a quotation mark is not closed") from error
        while fields and not fields[-1].strip():
            fields.pop()
        return fields


class _Reading(NamedTuple):
    """Holds the result of reading a file in one dialect that fits it."""

    dialect: _Dialect
    outcome: np.ndarray | AmbiguousIndexError
    notes: list[str]
    labels: list[str]

    def agrees_with(self, other: "_Reading") -> bool:
        if isinstance(self.outcome, FileError) or isinstance(other.outcome, FileError):
            return type(self.outcome) is type(other.outcome)
        return np.array_equal(self.outcome, other.outcome, equal_nan=True)


def read_delimited(lines: Sequence[Line], request: Request) -> np.ndarray:
    """Reads A or b from a table of text, which may have comments, titles and labels."""
    kept = (line for line in lines if line.text.strip(",; \t") and not _COMMENT.match(line.text))
    factor, lines = printed.split_factor(printed.unwrap(map(_without_remark, kept)))
    printed.check_bracket_lines(lines)
    values = _read_table(lines, request)
    if factor is None:
        return values
    request.notes.append(f"multiplied the rows by {factor:g}, the factor above them")
    return factor * values


def _read_table(lines: Sequence[Line], request: Request) -> np.ndarray:
    """Reads a table in every dialect that it may be in, and keeps the reading that is meant."""
    if lines and (hint := _DELIMITER_HINT.fullmatch(lines[0].text.strip(" "))):
        lines, delimiters = lines[1:], [hint[1]]
    else:
        delimiters = _likely_delimiters(lines, request)
    # Of a preamble with no digit, only the end can matter: it may be a heading, or a bracket.
    start = next((k for k, line in enumerate(lines) if _DIGIT.search(line.text)), len(lines))
    lines = lines[max(0, start - 2) :]
    readings, faults = _try_dialects(lines, _dialects(lines, delimiters, request), request)
    if not readings:
        if bracketed := printed.find_brackets(lines):
            return printed.read_brackets(bracketed, request)
        raise faults[0]
    reading = _settle_columns(_settle_decimal(readings, lines, request), lines, request)
    if isinstance(reading.outcome, FileError):
        raise reading.outcome
    request.notes.extend(reading.notes)
    if request.rows is not None:
        return in_order_of_a(reading.outcome, reading.labels, request)
    request.labels_of_a.extend(reading.labels)
    return reading.outcome


def _without_remark(line: Line) -> Line:
    """Cuts a comment off a row. A # or % before the first number may be part of a name."""
    number = any(sign in line.text for sign in "#%!/") and _NUMBER_START.search(line.text)
    remark = number and _REMARK.search(line.text, number.end())
    return Line(line.number, line.text[: remark.start()]) if remark else line


def _likely_delimiters(lines: Sequence[Line], request: Request) -> list[str]:
    """Lists the delimiters found in most lines with digits. Titles would mislead."""
    numeric = sample([line for line in lines if _DIGIT.search(line.text)])
    texts = [_QUOTED.sub("", join_parts(line.text)).strip().rstrip(";") for line in numeric]
    common = [mark for mark in ";|\t," if 2 * sum(mark in text for text in texts) >= len(texts)]
    if common == [","] and any(_DELIMITING_COMMA.match(line.text) for line in lines):
        return common
    if "\t" in common and not request.is_square and _has_gaps_between_tabs(numeric):
        return common
    may_be_one_column = request.rows is not None and _last_with(_THOUSANDS[" "], lines)
    return [*common, _SPACES, *([_ONE_COLUMN] if may_be_one_column else [])]


def _has_gaps_between_tabs(lines: Sequence[Line]) -> bool:
    """Tells whether equally long rows lack different cells, which spaces would close up."""
    filled = {tuple(bool(cell.strip()) for cell in line.text.split("\t")) for line in lines}
    return len(filled) > 1 and len(set(map(len, filled))) == 1


def _dialects(lines: Sequence[Line], delimiters: Sequence[str], request: Request) -> list[_Dialect]:
    """Lists the dialects that are worth a try, the likeliest first."""
    with_comma = request.decimal or ",."
    if _last_with(_COMMA_IN_NUMBER, lines):
        marks = with_comma
    else:
        marks = ".," if request.decimal != "." and _last_with(_THOUSANDS["."], lines) else "."
    # Where commas separate, only a comma between quotes can be part of a number.
    quoted = (field for line in lines if '"' in line.text for field in _QUOTED.findall(line.text))
    between_commas = with_comma if any(map(_COMMA_IN_NUMBER.search, quoted)) else "."
    marks_of = {each: between_commas if each == "," else marks for each in delimiters}
    dialects = [_Dialect(each, mark) for each in delimiters for mark in marks_of[each]]
    if {",", _SPACES} <= set(delimiters) and "." not in marks:  # the commas may group thousands
        dialects.append(_Dialect(_SPACES, "."))
    return dialects


def _try_dialects(
    lines: Sequence[Line], dialects: Sequence[_Dialect], request: Request
) -> tuple[list[_Reading], list[FileError]]:
    readings: dict[tuple[str, str], _Reading] = {}
    faults = []
    for dialect in dialects:
        # Other delimiters are never part of a number, so the first of them that works will do.
        kind = dialect.decimal, dialect.delimiter * (dialect.delimiter in (",", _ONE_COLUMN))
        if kind in readings:
            continue
        attempt = replace(request, notes=[])
        try:
            values, labels = Table(lines, dialect.split, attempt).read(dialect.decimal)
            readings[kind] = _Reading(dialect, values, attempt.notes, labels)
        except AmbiguousIndexError as error:
            readings[kind] = _Reading(dialect, error, [], [])
        except FileError as error:
            faults.append(error)
    return list(readings.values()), faults


def _settle_decimal(
    readings: Sequence[_Reading], lines: Sequence[Line], request: Request
) -> list[_Reading]:
    """Keeps the readings that have the right decimal mark."""
    # The option covers both files, so a file that fits only the other mark still reads.
    first = max(readings, key=lambda each: each.dialect.decimal == request.decimal)
    delimiter, mark = first.dialect
    rival = next((each for each in readings if each.dialect.decimal != mark), first)
    comma = _last_with(_COMMA_IN_NUMBER, lines)
    if first.dialect == (_SPACES, ",") and not request.decimal:
        _refuse_comma_on(_last_with(_BESIDE_EMPTY_CELL, lines))
    if first.agrees_with(rival):
        if mark == "," and not request.decimal and (delimiter == _SPACES or not comma):
            request.notes.append("took the comma as the decimal mark")
        elif request.decimal == "," != mark and _last_with(_THOUSANDS["."], lines):
            request.notes.append("took the point as the decimal mark, in spite of --decimal comma")
    elif request.decimal:
        if not comma:
            request.notes.append("took the points as grouping thousands")
    elif delimiter == "," and not request.is_square:  # few matrices have only one column
        request.notes.append(
            "took the commas as separating columns; if A has one column, pass --decimal comma"
        )
    elif not comma or delimiter == ";":  # spreadsheets pair semicolons with the decimal comma
        taken, other = ("point", "comma") if mark == "." else ("comma", "point")
        request.notes.append(
            f"took the {taken} as the decimal mark; if it groups thousands, pass --decimal {other}"
        )
    else:
        _refuse_comma_on(comma)
    return [each for each in readings if each.dialect.decimal == mark]


def _refuse_comma_on(line: Line | None) -> None:
    if line:
        raise FileError(
            f"line {line.number}: a comma in {excerpt(line.text)} may or may not be a decimal "
            "mark; pass --decimal comma or --decimal point"
        )


def _settle_columns(
    readings: Sequence[_Reading], lines: Sequence[Line], request: Request
) -> _Reading:
    """Decides whether the comma in 4,200.50, or the space in 4 200.50, separates columns."""
    columns, grouped = readings[0], readings[-1]
    if columns.dialect.delimiter == _ONE_COLUMN:
        request.notes.append("took the spaces as grouping thousands")
    by_spaces = grouped.dialect.delimiter == _ONE_COLUMN
    mark, pattern = ("space", _THOUSANDS[" "]) if by_spaces else ("comma", _THOUSANDS[","])
    is_settled = columns.agrees_with(grouped) or request.index_column is not None
    if is_settled or not (line := _last_with(pattern, lines)):
        return columns
    if _last_with(_ZERO_PADDED, lines):  # nobody writes a column's 0 as 000
        request.notes.append(f"took the {mark}s as grouping thousands")
        return grouped
    doubt = (
        f"line {line.number}: the {mark} in {excerpt(line.text)} may separate two columns, or "
        f"group the thousands of one column; for one column, remove the {mark}s"
    )
    if (request.is_square and not by_spaces) or isinstance(columns.outcome, FileError):
        raise FileError(f"{doubt}, and for more, pass --no-b-index or --b-index")
    request.notes.append(f"kept the columns apart on {doubt}")
    return columns


def _last_with(pattern: re.Pattern[str], lines: Sequence[Line]) -> Line | None:
    return next((line for line in reversed(lines) if pattern.search(line.text)), None)
