"""Reading and writing matrix files."""

from ssblast_gemm.cli.files.reading import read_operand, split_source
from ssblast_gemm.cli.files.request import FileError, Request, check_fits
from ssblast_gemm.cli.files.writing import (
    atomic_output,
    check_destination,
    format_number,
    writer_for,
)

__all__ = [
    "FileError",
    "Request",
    "atomic_output",
    "check_destination",
    "check_fits",
    "format_number",
    "read_operand",
    "split_source",
    "writer_for",
]
