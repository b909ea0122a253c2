"""Lines and numbers of text files, as editors, spreadsheets and Fortran programs write them."""

import codecs
import io
import re
from collections.abc import Sequence
from typing import IO, NamedTuple

import numpy as np

from ssblast_gemm.cli.files.request import FileError


class Line(NamedTuple):
    number: int
    text: str


_UNSIGNED = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
_COMPLEX = re.compile(
    rf"(?:(?P<real>[+-]?{_UNSIGNED})\s*(?=[+-]))?(?P<sign>\+-|[+-])?\s*"
    rf"(?P<imaginary>{_UNSIGNED})(?:i|j|im)"
)
_EXPONENT_LETTER = re.compile(r"(?<=[\d.])[dq](?=[+-]?\d)")
# Fortran drops the letter to make room for a three-digit exponent: 0.1234-105.
_BARE_EXPONENT = re.compile(r"([+-]?\d?\.\d+)([+-]\d{3})")
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(?:[{others}'’ \xa0\u202f]\d{{3}})+(?:[{mark}]\d*)?")
    for mark, others in (".,", ",.")
}


def read_lines(stream: IO[bytes]) -> list[Line]:
    """The lines that are not blank."""
    encoding = _encoding(stream.read(4))
    stream.seek(0)
    lines = []
    # Only labels and comments can hold the bytes that an unknown code page leaves undecoded.
    with io.TextIOWrapper(stream, encoding, errors="replace") as decoded:
        for number, text in enumerate(decoded, start=1):
            if "\0" in text:
                raise FileError("this binary file is not .npy, .npz or MATLAB .mat")
            text = text.strip("\n\ufeff\x1a").replace("\N{MINUS SIGN}", "-")
            if text.strip():
                lines.append(Line(number, text))
    return lines


def _encoding(start: bytes) -> str:
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    zeros = [byte == 0 for byte in start]
    if zeros == [False, True] * 2:
        return "utf-16-le"
    if zeros == [True, False] * 2:
        return "utf-16-be"
    return "utf-8"


def parse_number(field: str, decimal: str = ".") -> float | complex | None:
    """The value of `field`, or None if it is not a number with this decimal mark."""
    text = field.strip().lower()
    if _GROUPED[decimal].fullmatch(text):
        text = re.sub(rf"[^\d+\-{decimal}]", "", text)
    if decimal == ",":
        if "." in text:
            return None
        text = text.replace(",", ".")
    text = _EXPONENT_LETTER.sub("e", text)
    if bare := _BARE_EXPONENT.fullmatch(text):
        text = "e".join(bare.groups())
    try:
        return None if "_" in text else float(text)
    except ValueError:
        return _parse_complex(text)


def _parse_complex(text: str) -> complex | None:
    if text.startswith("(") and text.endswith(")"):
        text = text[1:-1].strip()
    if not (parts := _COMPLEX.fullmatch(text)):
        return None
    sign = -1 if "-" in (parts["sign"] or "") else 1
    return complex(float(parts["real"] or 0), sign * float(parts["imaginary"]))


def parse_fields(fields: Sequence[str], decimal: str, line: int, first_column: int) -> np.ndarray:
    """The values of one line's fields, or an error that points at the first bad one."""
    if (plain := parse_plain(fields, decimal)) is not None:
        return plain
    values = []
    for column, field in enumerate(fields, start=first_column):
        if (value := parse_number(field, decimal)) is None:
            fault = f"{excerpt(field)} is not a number" if field.strip() else "the cell is empty"
            if decimal == "," and parse_number(field) is not None:
                fault += " where the decimal mark is a comma, as elsewhere in the file"
            raise FileError(f"line {line}, column {column}: {fault}")
        values.append(value)
    return np.array(values)


def parse_plain(fields: Sequence[str], decimal: str) -> np.ndarray | None:
    """The same as `parse_number` on each, many times faster, if all are ordinary real numbers."""
    text = "\n".join(fields)
    if "_" in text or (decimal == "," and "." in text):
        return None
    text = text.replace(decimal, ".").replace("D", "e").replace("d", "e")
    try:
        return np.array(text.split("\n") if fields else [], dtype=np.float64)
    except ValueError:
        return None


def excerpt(text: str) -> str:
    text = text.strip()
    return repr(text if len(text) <= 40 else text[:37] + "...")
