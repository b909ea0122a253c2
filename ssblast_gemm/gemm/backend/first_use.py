"""Keeps kernels that have never run on real hardware from users until they pass a check there.

The check runs in a child process, which can be stopped if a kernel hangs and whose CUDA context a
fault destroys instead of the caller's.
"""

from __future__ import annotations

import os
import subprocess
import sys
import threading
import warnings
from typing import NamedTuple

from ssblast_gemm.detect import describe_gpu, nvrtc_version
from ssblast_gemm.gemm.backend.exact_check import NO_MEMORY, PASSED, RUNNING
from ssblast_gemm.gemm.descriptors.records import Types
from ssblast_gemm.gemm.families import FAMILIES
from ssblast_gemm.gemm.selection.catalog import family_for, sources_for
from ssblast_gemm.gemm.selection.targets import Target, device_target, target_of
from ssblast_gemm.runtime import CompileError, cache_folder, compile_all
from ssblast_gemm.runtime.cache import digest_of, read_entry, write_entry
from ssblast_gemm.runtime.source import PACKAGE_ROOT

_CHILD = [
    sys.executable,
    "-c",
    "from ssblast_gemm.gemm.backend.exact_check import main; raise SystemExit(main())",
]
#: Nearly all of it is for importing torch on a busy machine.
_TIME_LIMIT = 120.0


class _Verdict(NamedTuple):
    #: PASSED, or what went wrong.
    text: str
    #: False if it is not the kernels that failed, so that the next process tries again.
    lasting: bool = True


_lock = threading.Lock()
_accepted: set[tuple[int, Types]] = set()
_failed_devices: set[int] = set()


def checked_target(device: int, types: Types) -> Target:
    """The GPU with the newest family whose kernels for these types may be launched.

    Within a process the answer never changes, so operands that were packed for it stay usable.
    After one failure, nothing else is checked or accepted on that GPU.
    """
    target = device_target(device)
    family = FAMILIES[target.family]
    if not family.needs_first_use_check or types.dtype not in family.dtypes:
        return target
    with _lock:
        if (device, types) not in _accepted and device not in _failed_devices:
            _check(device, target, types)
    if (device, types) in _accepted:
        return target
    return target_of(describe_gpu(device), family.fallback)


def _check(device: int, target: Target, types: Types) -> None:
    entry = _entry_name(device, target, types)
    if (cached := read_entry(entry)) is not None:
        verdict = _Verdict(cached.decode())
    else:
        verdict = _run_check(device, target, types)
        if verdict.lasting:
            write_entry(entry, verdict.text.encode())
    if verdict.text == PASSED:
        _accepted.add((device, types))
        return
    _failed_devices.add(device)
    retry = f" To check again, delete {cache_folder() / entry}." if verdict.lasting else ""
    warnings.warn(
        f"the {family_for(target, types.dtype).prefix} kernels for {types.dtype} failed their "
        f"check on {target.model}: {verdict.text}. The slower mma.sync kernels take over.{retry}",
        RuntimeWarning,
        stacklevel=2,
    )


def _entry_name(device: int, target: Target, types: Types) -> str:
    """A verdict holds for one GPU model, driver, compiler and version of the kernels."""
    texts = [(source.text, source.headers()) for source in sources_for(target, types)]
    digest = digest_of(target.model, describe_gpu(device).driver, nvrtc_version(), texts)
    return f"checks/{types.dtype}-{types.out}-{target.arch}-{digest}"


def _run_check(device: int, target: Target, types: Types) -> _Verdict:
    try:
        # Here, so that the time limit need not allow for it: the child finds them in the cache.
        compile_all(sources_for(target, types), target.arch, announce=True)
    except CompileError as error:
        return _Verdict(" ".join(str(error).splitlines()[:2]))
    # The child must import this very package, and this torch.
    path = os.pathsep.join((str(PACKAGE_ROOT.parent), *filter(None, sys.path)))
    try:
        child = subprocess.run(
            [*_CHILD, str(device), types.dtype, types.out, str(int(types.scales_along_k))],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            cwd=PACKAGE_ROOT.parent,
            env={**os.environ, "PYTHONPATH": path},
            timeout=_TIME_LIMIT,
        )
    except subprocess.TimeoutExpired as expired:
        return _failure(expired.stdout or b"", f"no answer in {_TIME_LIMIT:g} s")
    except OSError as error:
        return _failure(b"", str(error))
    if child.returncode == 0 and PASSED.encode() in child.stdout.splitlines():
        return _Verdict(PASSED)
    complaints = child.stderr.decode(errors="replace").strip().splitlines()
    cause = complaints[-1] if complaints else f"exit status {child.returncode}"
    return _failure(b"" if child.returncode == NO_MEMORY else child.stdout, cause)


def _failure(output: bytes, cause: str) -> _Verdict:
    lines = output.decode(errors="replace").splitlines()
    started = [line.removeprefix(RUNNING) for line in lines if line.startswith(RUNNING)]
    if not started:
        return _Verdict(f"the check could not run ({cause})", lasting=False)
    return _Verdict(f"{started[-1]}: {cause}")
