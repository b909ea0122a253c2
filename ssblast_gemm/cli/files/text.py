"""Turns a text file into numbered lines."""

import io
import json
from typing import IO, NamedTuple

from ssblast_gemm.cli.files.request import FileError


class Line(NamedTuple):
    number: int
    text: str


def read_lines(stream: IO[bytes]) -> list[Line]:
    """Decodes UTF-8, UTF-16 or UTF-32, and returns the lines that are not blank."""
    # Not a statistical detector: those need prose, and take short tables of digits for Chinese.
    encoding = json.detect_encoding(stream.read(4))
    stream.seek(0)
    lines = []
    # A code page's own letters are replaced, which only touches labels and comments.
    with io.TextIOWrapper(stream, encoding, errors="replace") as decoded:
        for number, text in enumerate(decoded, start=1):
            if "\0" in text:
                raise FileError("this binary file is not .npy, .npz or MATLAB .mat")
            text = text.strip("\n\ufeff\x1a").replace("\N{MINUS SIGN}", "-")
            if text.strip():
                lines.append(Line(number, text))
    return lines


def excerpt(text: str) -> str:
    """Quotes the start of `text` for a message."""
    text = text.strip()
    return repr(text if len(text) <= 40 else text[:37] + "...")
