"""Turns the accelerator on and off, and sends each call here or to its original."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import os
import sys
import threading
from time import perf_counter
from typing import Any

import torch
from numpy.linalg import LinAlgError
from scipy.linalg import LinAlgWarning
from torch.compiler import is_dynamo_compiling

from ssblast_gemm.accel import likelihood, log, patches
from ssblast_gemm.accel.call import Call, has_gpu, no_gpu_words, screen_array
from ssblast_gemm.accel.log import Left, Log
from ssblast_gemm.accel.patches import Function, StandIn
from ssblast_gemm.accel.table import SIZED_BY_B, TABLE, interpolators_dsysv
from ssblast_gemm.runtime import warning
from ssblast_gemm.solver.guards import public_call

_LIBRARY_FRAMES = ("numpy.linalg", "scipy.linalg", "scipy._lib", __name__, patches.__name__)

#: The blocks that are open, in any thread. The last decides whether every call is taken.
_open: tuple[Acceleration, ...] = ()
_lock = threading.RLock()
_undoing = contextlib.ExitStack()
_skipped: list[str] = []
_is_forked = False


class Acceleration(Log):
    """The log of ``accelerate``, which is on until this is closed."""

    def __init__(self, always: bool) -> None:
        super().__init__()
        self._always = always

    def __enter__(self) -> Acceleration:
        global _open
        with _lock:
            if self not in _open:
                if not _open:
                    _install()
                _open = (*_open, self)
                self._notes += _skipped
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the block. The last one to end restores every function."""
        global _open
        with _lock:
            _open = tuple(each for each in _open if each is not self)
            if not _open:
                _undoing.close()


def accelerate(*, always: bool = False) -> Acceleration:
    """Sends large calls of ``numpy.linalg``, ``scipy.linalg`` and ``torch.linalg`` to the GPU.

    It is on, for the whole process, from this call to the end of its ``with`` block. A call is
    taken if the cost model expects a gain. Any other, and any that fails, goes to the original.

    Args:
        always: Take every call that can be served, even without a GPU. This is for tests.

    Returns:
        The log. Print it, or read ``taken`` and ``left``, which map a function's name to a count.
    """
    block = Acceleration(bool(always))
    if not (always or has_gpu()):
        block._notes.append(no_gpu_words())
        warning.warn_once(no_gpu_words())
    return block.__enter__()


def _install() -> None:
    _skipped.clear()
    builtins = []
    for name, serve in TABLE.items():
        module, _, attribute = name.rpartition(".")
        function = getattr(importlib.import_module(module), attribute, None)
        if function is None:
            _note_skipped(name)
        elif body := patches.body_of(function):
            _undoing.callback(patches.replace_body(body, functools.partial(_stand_in, name, serve)))
        else:
            builtins.append(_builtin(name, function))
    _undoing.callback(patches.replace_names(builtins))
    _undoing.callback(patches.when_imported("gpytorch", _hook_gpytorch))
    _undoing.callback(patches.when_imported("scipy.interpolate", _hook_interpolator))


@functools.cache
def _builtin(name: str, original: Function) -> patches.Builtin:
    """Makes each stand-in once, as torch remembers it by its address."""
    return patches.Builtin(name, original, _stand_in(name, TABLE[name], original))


def _hook_gpytorch() -> None:
    if owner := likelihood.distribution_class():
        stand_in_for = functools.partial(_stand_in, likelihood.NAME, likelihood.log_prob)
        _undoing.callback(patches.replace_member(owner, "log_prob", stand_in_for))
    else:
        _note_skipped(likelihood.NAME)


def _hook_interpolator() -> None:
    """Covers the symmetric solver that ``RBFInterpolator`` holds from SciPy 1.18 on."""
    modules = (sys.modules.get(f"scipy.interpolate._rbfinterp{end}") for end in ("_np", ""))
    module = next(filter(None, modules), None)
    if hasattr(module, "dsysv"):
        stand_in_for = functools.partial(
            _stand_in, "scipy.linalg.lapack.dsysv", interpolators_dsysv
        )
        _undoing.callback(patches.replace_member(module, "dsysv", stand_in_for))
    elif not hasattr(module, "dgesv"):
        _note_skipped("scipy.interpolate.RBFInterpolator")


def _note_skipped(name: str) -> None:
    for notes in (_skipped, *(block._notes for block in _open)):
        notes.append(log.SKIPPED.format(name))


def _stand_in(name: str, serve: Function, original: Function) -> StandIn:
    package, place = name.partition(".")[0], 1 if name in SIZED_BY_B else 0
    screen = likelihood.screen if package == "gpytorch" else screen_array
    signature, guarded = inspect.signature(serve), public_call(serve)
    # torch's default device must not reach our own arrays, but a GPyTorch kernel may rely on it.
    unredirected: Any = (
        contextlib.nullcontext if package == "gpytorch" else torch._C.DisableTorchFunction
    )

    def attempt(always: bool, args: Any, kwargs: Any) -> tuple[str, Any]:
        """Returns the outcome and any result. The error, and its arrays, end here."""
        if _is_forked:  # CUDA, and torch's threads, do not survive a fork
            return log.FORKED, None
        try:
            signature.bind(None, *args, **kwargs)
        except TypeError:
            return log.ARGUMENTS, None
        token = warning.raised.set((LinAlgWarning,))
        try:
            with unredirected():
                return log.TAKEN, guarded(Call(always, package), *args, **kwargs)
        except Left as left:
            return left.args[0], None
        except (LinAlgError, LinAlgWarning):
            return log.SINGULAR, None
        except (ValueError, TypeError):
            return log.REFUSED, None
        except MemoryError:
            return log.NO_ROOM, None
        finally:
            warning.raised.reset(token)

    def stand_in(args: Any, kwargs: Any) -> Any:
        if is_dynamo_compiling() or not (blocks := _open):
            return original(*args, **kwargs)
        always = blocks[-1]._always
        # A small call may itself take only microseconds, so it is not even timed.
        if not always and len(args) > place and (reason := screen(args[place])):
            for block in blocks:
                block._calls[name, reason] += 1
            return original(*args, **kwargs)
        if _is_own_call():
            return original(*args, **kwargs)
        start = perf_counter()
        outcome, result = attempt(always, args, kwargs)
        try:
            return result if outcome == log.TAKEN else original(*args, **kwargs)
        finally:
            for block in blocks:
                block._record(name, outcome, perf_counter() - start)

    return stand_in


def _is_own_call() -> bool:
    """Tells whether it is this package that has called the library."""
    frame: Any = inspect.currentframe()
    while frame and (module := frame.f_globals.get("__name__") or "").startswith(_LIBRARY_FRAMES):
        frame = frame.f_back
    return module.startswith("ssblast_gemm.")


def _note_fork() -> None:
    global _is_forked, _lock
    _is_forked, _lock = bool(_open) or torch.cuda._is_in_bad_fork(), threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_note_fork)
