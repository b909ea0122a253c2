"""Gives the commands their messages, shared options and choice of device."""

import argparse
import sys
from collections.abc import Callable, Iterable
from typing import TypeAlias, TypeVar

import torch
from tqdm import tqdm

from ssblast_gemm import detect
from ssblast_gemm.solver.planning.precisions import PRECISIONS

PROGRAM = "ssblast-gemm"

Item = TypeVar("Item")
Commands: TypeAlias = "argparse._SubParsersAction"


def say(kind: str, message: object) -> None:
    """Prints one line on standard error, which leaves standard output to the result."""
    print(f"{PROGRAM}: {kind}: {' '.join(str(message).splitlines())}", file=sys.stderr)


def progress(items: Iterable[Item], doing: str, total: int | None = None) -> Iterable[Item]:
    """Shows a progress bar, if standard error is a terminal. Print meanwhile with `tqdm.write`."""
    return tqdm(items, doing, total, leave=False, disable=None)


def add_command(
    commands: Commands, name: str, run: Callable[[argparse.Namespace], int], summary: str
) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
    )
    parser.set_defaults(run=run)
    return parser


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _device(text: str) -> str:
    kind, colon, index = text.lower().partition(":")
    if text.lower() != "cpu" and (kind != "cuda" or (colon and not index.isdecimal())):
        raise argparse.ArgumentTypeError(f"{text!r} is not cpu, cuda or cuda:INDEX")
    if kind == "cuda" and int(index or 0) >= (count := detect.gpu_count()):
        raise argparse.ArgumentTypeError(
            f"there is no {text}: torch sees {count} GPUs, and `{PROGRAM} info` says more"
        )
    return text.lower()


def add_device_option(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--device", type=_device, help=f"cpu, cuda or cuda:1 (default: {default})")


def chosen_device(arguments: argparse.Namespace) -> torch.device:
    """Picks the device named with --device, else the GPU if it is usable, else the CPU."""
    if arguments.device:
        return torch.device(arguments.device)
    if problem := detect.gpu_problem():
        say("warning", f"using the CPU, since {problem}")
    return torch.device("cuda" if detect.gpu_count() and not problem else "cpu")


def add_precision_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--precision",
        type=str.lower,
        choices=["auto", *PRECISIONS, *(row.alias for row in PRECISIONS.values() if row.alias)],
        default="auto",
        metavar="NAME",
        help="what the updates try first: %(choices)s (default: auto)",
    )
