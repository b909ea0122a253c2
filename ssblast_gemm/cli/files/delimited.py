"""Delimited text: finds the delimiter and the decimal mark, and refuses to guess between two."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ssblast_gemm.cli.files.request import FileError, Request
from ssblast_gemm.cli.files.table import AmbiguousIndexError, read_table
from ssblast_gemm.cli.files.text import Line, excerpt

# A spreadsheet's #N/A, #DIV/0! or #### is a broken cell, not a comment.
_COMMENT = re.compile(r"\s*(?:%|!|//|#(?!N/A|[A-Z/0]+[!?]|#+[,;\t]))")
_DELIMITER_HINT = re.compile(r'"?sep=(.)"?', re.IGNORECASE)
_QUOTED = re.compile(r'"[^"]*"')
_PAIR = re.compile(r"\(\s*([-+.\deEdD]+)\s*,\s*([-+]?)([.\d][-+.\deEdD]*)\s*\)")
_SPACED_SIGN = re.compile(r"(?<=[\d.]) +([+-]) +(?=[\d.][-+.,\deEdD]*(?:[ijIJ]|im)\b)")
_COMMA_IN_NUMBER = re.compile(r",\d")
_SAMPLED_LINES = 15
_SPACES = " "


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    decimal: str

    def split(self, line: Line) -> list[str]:
        """The line's fields, less the empty ones that a spreadsheet pads it with."""
        text = _join_complex(line.text).rstrip("; ")  # MATLAB users end rows with a semicolon
        if self.delimiter == _SPACES:
            text = " ".join(text.split())
        fields = text.split(self.delimiter)
        if '"' in text:
            try:
                fields = next(csv.reader([text], delimiter=self.delimiter, skipinitialspace=True))
            except csv.Error as error:
                raise FileError(f"line {line.number}: a quotation mark is not closed") from error
        while fields and not fields[-1].strip():
            fields.pop()
        return fields


@dataclass(frozen=True)
class _Reading:
    dialect: Dialect
    outcome: np.ndarray | AmbiguousIndexError
    notes: list[str]

    def agrees_with(self, other: "_Reading") -> bool:
        if isinstance(self.outcome, FileError) or isinstance(other.outcome, FileError):
            return type(self.outcome) is type(other.outcome)
        return np.array_equal(self.outcome, other.outcome, equal_nan=True)


def read_delimited(lines: Sequence[Line], request: Request) -> np.ndarray:
    lines = [line for line in lines if not _COMMENT.match(line.text) and line.text.strip(",; \t")]
    if lines and (hint := _DELIMITER_HINT.fullmatch(lines[0].text.strip(" "))):
        lines = lines[1:]
        delimiters = [hint[1]]
    else:
        delimiters = _likely_delimiters(lines)

    first, *others = _readings(lines, _dialects(lines, delimiters, request), request)
    if request.decimal:  # the option covers both files, so one without such numbers still reads
        first = next((other for other in others if other.dialect.decimal == request.decimal), first)
        others = []
    # Semicolons are what spreadsheets separate with where the comma is the decimal mark.
    if first.dialect.delimiter != ";" and not all(map(first.agrees_with, others)):
        line = next(line for line in reversed(lines) if "," in line.text)
        raise FileError(
            f"line {line.number}: a comma in {excerpt(line.text)} may or may not be a decimal "
            "mark; pass --decimal comma or --decimal point"
        )
    if isinstance(first.outcome, FileError):
        raise first.outcome
    if first.dialect == Dialect(_SPACES, ",") and not request.decimal:
        request.notes.append("took the comma as the decimal mark")
    request.notes.extend(first.notes)
    return first.outcome


def _readings(
    lines: Sequence[Line], dialects: Sequence[Dialect], request: Request
) -> list[_Reading]:
    """The first well-formed reading with each decimal mark, or else the likeliest one's fault."""
    readings: dict[str, _Reading] = {}
    faults = []
    for dialect in dialects:
        if dialect.decimal in readings:
            continue
        attempt = replace(request, notes=[])
        try:
            values = read_table(lines, dialect.split, dialect.decimal, attempt)
            readings[dialect.decimal] = _Reading(dialect, values, attempt.notes)
        except AmbiguousIndexError as error:
            readings[dialect.decimal] = _Reading(dialect, error, [])
        except FileError as error:
            faults.append(error)
    if not readings:
        raise faults[0]
    return list(readings.values())


def _join_complex(text: str) -> str:
    """Rewrite Fortran's (1.5, -2) and MATLAB's 1.5 - 2i so that no delimiter splits them."""
    if "(" in text:
        text = _PAIR.sub(lambda pair: f"{pair[1]}{pair[2] or '+'}{pair[3]}j", text)
    if " + " in text or " - " in text:
        text = _SPACED_SIGN.sub(r"\1", text)
    return text


def _likely_delimiters(lines: Sequence[Line]) -> list[str]:
    """Judged by lines that have digits, from all over the file, since titles mislead."""
    numeric = [line.text for line in lines if re.search(r"\d", line.text)]
    sample = numeric[:: max(1, len(numeric) // _SAMPLED_LINES)]
    sample = [_QUOTED.sub("", _join_complex(text)).strip().rstrip(";") for text in sample]
    common = [mark for mark in ";|\t," if 2 * sum(mark in text for text in sample) >= len(sample)]
    return [*common, _SPACES]


def _dialects(lines: Sequence[Line], delimiters: Sequence[str], request: Request) -> list[Dialect]:
    """Every reading worth a try, the likeliest first."""
    dialects = []
    for delimiter in delimiters:
        texts = (line.text for line in lines)
        if delimiter == ",":  # only between quotes can a comma be anything else
            texts = (field for text in texts for field in _QUOTED.findall(text))
        if not any(_COMMA_IN_NUMBER.search(text) for text in texts):
            marks = "."
        else:
            marks = request.decimal or ",."
        dialects += [Dialect(delimiter, mark) for mark in marks]
    return dialects
