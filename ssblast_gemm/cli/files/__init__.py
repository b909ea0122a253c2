"""Reads and writes matrix files."""

from ssblast_gemm.cli.files.reading import read_operand, read_system, split_source
from ssblast_gemm.cli.files.request import FileError, Request, check_fits
from ssblast_gemm.cli.files.writing import check_destination, encoder_for, format_number

__all__ = [
    "FileError",
    "Request",
    "check_destination",
    "check_fits",
    "encoder_for",
    "format_number",
    "read_operand",
    "read_system",
    "split_source",
]
