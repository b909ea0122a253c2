"""Runs a Python program, unchanged, with its large dense solves on the GPU."""

from __future__ import annotations

import argparse
import atexit
import builtins
import io
import os
import pkgutil
import runpy
import sys
import types
from pathlib import Path

from ssblast_gemm.accel import accelerate


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m ssblast_gemm.accel", description=__doc__)
    parser.add_argument("--profile", action="store_true", help="print the log to stderr at exit")
    parser.add_argument("--always", action="store_true", help="take calls that gain nothing too")
    parser.add_argument("-m", dest="is_module", action="store_true", help="program is a module")
    # One list, as argparse would drop a "--" that follows an argument of its own.
    parser.add_argument("program", nargs=argparse.REMAINDER, help="a script, and its arguments")
    options = parser.parse_args()
    if not options.program:
        parser.error("name a script, or a module after -m")
    program = options.program[0]
    if not (options.is_module or os.path.exists(program)):
        parser.error(f"there is no file {program!r}")

    # It stays on to the end, for the program's threads and exit handlers.
    log = accelerate(always=options.always)
    if options.profile:
        atexit.register(print, log, file=sys.stderr)
    sys.argv[:] = options.program
    _run_as_main(program, options.is_module)


def _run_as_main(program: str, is_module: bool) -> None:
    # runpy's public functions would take ``__main__`` away from late threads and exit handlers.
    sys.modules["__main__"] = types.ModuleType("__main__")
    names, path = vars(sys.modules["__main__"]), os.path.abspath(program)
    names["__builtins__"] = builtins
    if is_module:
        runpy._run_module_as_main(program)  # type: ignore[attr-defined]
        return
    has_folder = not getattr(sys.flags, "safe_path", False)
    if pkgutil.get_importer(path):  # a folder or a zip file
        sys.path[:has_folder] = [path]
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        return
    if has_folder:
        sys.path[0] = os.path.dirname(os.path.realpath(program))
    names["__file__"], source = path, Path(path).read_bytes()
    code = pkgutil.read_code(io.BytesIO(source)) or compile(source, path, "exec", dont_inherit=True)
    exec(code, names)


if __name__ == "__main__":
    main()
