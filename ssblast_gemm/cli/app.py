"""Parses the command line, runs one command, and turns its failure into one line."""

import argparse
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from ssblast_gemm import __version__
from ssblast_gemm.cli import demo, info, kernels, solve
from ssblast_gemm.cli.console import PROGRAM, say
from ssblast_gemm.runtime import CompileError, CudaError

_COMMAND_MODULES = (demo, solve, info, kernels)

# What the library raises for bad input, LinAlgError among the ValueErrors. All else is a bug.
_USER_ERRORS = (ValueError, TypeError, OSError, MemoryError, torch.OutOfMemoryError, CudaError)
# torch has no exception type for the host's memory.
_HOST_ALLOCATION = re.compile(r"DefaultCPUAllocator: .* allocate (\d+) bytes")
_USAGE_STATUS = 2
_INTERRUPTED_STATUS = 130


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a like-named option is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        say("error", f"{message} (see {self.prog} --help)")
        sys.exit(_USAGE_STATUS)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog=PROGRAM,
        description="Float64-accurate dense solves and GEMM on low-precision tensor cores.",
    )
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMAND_MODULES:
        module.add_commands(commands)
    return parser


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError) and "memory" not in str(error):
        return f"out of memory: {error}".removesuffix(": ")
    return str(error) or type(error).__name__


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command that `argv` names, and returns the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # reports use symbols that a code page may lack
    argv = sys.argv[1:] if argv is None else argv
    arguments = build_parser().parse_args(argv or ["--help"])
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say("warning", message)
            status = arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has left. Without this, Python complains again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except CompileError as error:
        print(f"{PROGRAM}: error: {error}", file=sys.stderr)  # with the compiler's own lines
        return 1
    except _USER_ERRORS as error:
        say("error", _describe(error))
        return 1
    except RuntimeError as error:
        if not (refusal := _HOST_ALLOCATION.search(str(error))):
            raise
        say("error", f"out of memory: the host could not allocate {int(refusal[1]):,} bytes")
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED_STATUS
    return status
