"""Reads arrays as MATLAB, R, NumPy and their like print them, or as JSON and code list them."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from ssblast_gemm.cli.files.numerals import join_parts, parse_rows
from ssblast_gemm.cli.files.request import FileError, Request
from ssblast_gemm.cli.files.text import Line, excerpt

_BLOCK_HEADING = re.compile(r"\s*(?:Columns? \d+(?: (?:through|and) \d+)?:?\s*|(?:\[,\d+\]\s*)+)")
# R prints [1,] before a matrix's row, and [1] before each line of a vector.
_POSITION = re.compile(r"\s*\[\d+(?P<comma>,?)\](?= +[-\w])")
_SPARSE_ENTRY = re.compile(r"\s*\(\d+, ?\d+\)\s+(?:-?\d|\([^,]*j\))")
_FACTOR = re.compile(r"\s*(?:\w+ *= *)?(\d+(?:\.\d*)?(?:[eE][-+]?\d+)?)\s*\*\s*")
_ROW = re.compile(r"\s*[-+.\d]+(?![-+.\d×x])")  # and not the title "2×2 single matrix"
# Any other function, such as inv or transpose, would change the numbers.
_CONSTRUCTOR = r"(?:[\w.]*(?i:array|matrix|vector|tensor)\()?"
_OPENING = re.compile(rf"\s*(?:\w+\s*=\s*)?{_CONSTRUCTOR}(?=[\[{{][\s\[{{]*(?:[-+.(\d]|$))")
_ENDING = re.compile(r"(?:(?:,\s*\w+=[^()]*)?\))?[;\s]*")
_ONLY_OPENS = re.compile(rf"(?:.*[=:] *)?{_CONSTRUCTOR}[\[\]{{}}, ]*")
_ONLY_CLOSES = re.compile(rf"[\[\]{{}}, ]*?{_ENDING.pattern}")
_CONTINUED = re.compile(r"[-*/\\(] *\.\.\.$")  # MATLAB's A = 2 * ...
_INNERMOST = re.compile(r"\[([^\[\]]*)\]")
_SQUARE = str.maketrans("{}", "[]")
# NumPy pads a real part so that the signs line up: 3. +0.5j.
_PADDED_COMPLEX = re.compile(r"(\.\d*) +(?=[+-]\d+\.\d*j)")


def unwrap(lines: Iterable[Line]) -> list[Line]:
    """Joins the blocks of columns in which a wide array is printed."""
    blocks: list[list[Line]] = [[]]
    for line in lines:
        if _SPARSE_ENTRY.match(line.text):  # its position would pass for a complex number
            raise FileError(f"line {line.number}: this is a printed sparse matrix; save it instead")
        if _BLOCK_HEADING.fullmatch(line.text):
            blocks.append([])
        elif position := _POSITION.match(line.text):
            blocks += [] if position["comma"] else [[]]
            blocks[-1].append(Line(line.number, line.text[position.end() :]))
        else:
            blocks[-1].append(line)
    unwrapped = blocks.pop(0)
    if len(set(map(len, blocks))) > 1:
        raise FileError("the blocks of columns do not all have the same number of lines")
    for parts in zip(*blocks, strict=True):
        unwrapped.append(Line(parts[0].number, " ".join(part.text for part in parts)))
    return unwrapped


def split_factor(lines: Sequence[Line]) -> tuple[float | None, Sequence[Line]]:
    """Takes out the common factor, such as 1.0e+03 *, if one stands above the rows."""
    for index, line in enumerate(lines):
        if factor := _FACTOR.fullmatch(line.text):
            return float(factor[1]), [*lines[:index], *lines[index + 1 :]]
        if _ROW.match(line.text):
            break
    return None, lines


def check_bracket_lines(lines: Iterable[Line]) -> None:
    """Refuses arithmetic beside a bracket, as in 2 * [ or ]', which would pass for a title."""
    has_opened = False
    for number, text in lines:
        if (text := text.strip()).endswith(("[", "{", "(")) or _CONTINUED.search(text):
            pattern, has_opened = _ONLY_OPENS, True
        elif has_opened and text.startswith(("]", "}", ")")):
            pattern = _ONLY_CLOSES
        else:
            continue
        if not pattern.fullmatch(text):
            raise FileError(f"line {number}: {excerpt(text)} is not evaluated; save its result")


def find_brackets(lines: Sequence[Line]) -> list[Line]:
    """Returns the lines from the opening bracket on, or none if more than titles come before it."""
    for index, line in enumerate(lines):
        if opening := _OPENING.match(line.text):
            return [Line(line.number, line.text[opening.end() :]), *lines[index + 1 :]]
        if not line.text.lstrip()[:1].isalpha():
            break
    return []


def read_brackets(lines: Sequence[Line], request: Request) -> np.ndarray:
    """Reads a row from each pair of inner brackets, or else from each line or up to a semicolon."""
    text = "\n".join(line.text for line in lines).translate(_SQUARE)
    end = text.rfind("]") + 1
    if text.count("[") != text.count("]"):
        raise FileError(f"the brackets from line {lines[0].number} on do not pair up")
    if not _ENDING.fullmatch(text, end):
        raise FileError(f"{excerpt(text[end:])} follows the closing bracket")
    # Even parts lie between the innermost brackets, and odd parts within them.
    parts = _INNERMOST.split(text[:end])
    if any(part.strip("[],; \t\n") for part in parts[::2]) or parts[0].count("[") > 1:
        raise FileError("the brackets hold something other than one vector or matrix")
    if len(parts) == 3 and not parts[0]:
        # NumPy wraps a long vector.
        is_vector = ";" not in text[:end] and len(_split(Line(0, parts[1]))) == request.rows
        parts = ["", parts[1]] if is_vector else re.split(r"([^;\n]+)", parts[1])
    rows, index = [], 0
    for position, part in enumerate(parts):
        if position % 2 and part.strip():
            rows.append(Line(lines[index].number, part))
        index += part.count("\n")
    if not rows:
        raise FileError("found no rows of numbers")
    return parse_rows(rows, _split, len(_split(rows[0])))


def _split(line: Line) -> list[str]:
    text = _PADDED_COMPLEX.sub(r"\1", join_parts(line.text)).strip().removesuffix(",")
    return " ".join(text.split()).split("," if "," in text else " ")
