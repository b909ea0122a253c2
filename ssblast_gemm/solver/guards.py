"""Shields a public call from the caller's settings, and the caller from what a failure held."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch

from ssblast_gemm.runtime import workspace
from ssblast_gemm.runtime.arrays import array_kind, on_stream_of
from ssblast_gemm.runtime.memory import is_out_of_memory
from ssblast_gemm.runtime.tracing import is_recording, is_wrapped

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_DEVICE_TYPES = ("cpu", "cuda")
_AS_IT_IS = contextlib.nullcontext()


def public_call(
    function: Callable[_Arguments, _Result], when_traced: Callable[..., Any] | None = None
) -> Callable[_Arguments, _Result]:
    """Keeps a function out of ``torch.compile``, and makes its memory errors free their arrays.

    ``when_traced`` stands in for it where torch traces, unless that returns None.
    """
    target = function

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        nonlocal target
        a, is_compiling = args[0] if args else kwargs.get("A"), torch.compiler.is_compiling()
        is_recorded = not is_compiling and is_recording()
        is_traced = is_compiling or is_recorded or is_wrapped(a) or getattr(a, "is_meta", False)
        if is_traced and when_traced and (result := when_traced(*args, **kwargs)) is not None:
            return result
        if is_recorded:
            _refuse_tensors(function.__name__, *args, *kwargs.values())
        # ``torch.compiler.disable`` alone would take a second to import the compiler.
        if target is function and "torch._dynamo" in sys.modules:
            target = torch.compiler.disable(function)
        for _ in range(2):  # once more, if kept workspace may have been in the way
            try:
                return target(*args, **kwargs)
            except MemoryError as error:
                message = str(error) or "the host is out of memory"
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                message = f"the solve ran out of memory: {error}"
            if not workspace.release():
                break
        # A new error, as the old one's frames hold the factors, and a handler may want the room.
        raise MemoryError(message)

    return call


def _refuse_tensors(name: str, *arguments: object) -> None:
    if any(isinstance(each, torch.Tensor) for each in arguments):
        raise RuntimeError(
            f"this call of {name} cannot be recorded by torch.jit.trace, make_fx or "
            "torch.func.linearize, as the graph would keep its result as a constant; use "
            "torch.compile, or torch.func.jvp"
        )


def isolated(a: Any, may_capture: bool = False) -> contextlib.AbstractContextManager[object]:
    """Runs a block on the caller's stream, and out of reach of the caller's autocast."""
    if array_kind(a) == "cupy" or torch._C._is_any_autocast_enabled():
        return _redirected(a, may_capture)
    _check_capture(may_capture)
    return _AS_IT_IS


@contextlib.contextmanager
def _redirected(a: Any, may_capture: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(on_stream_of(a))
        _check_capture(may_capture)
        for device_type in filter(torch.is_autocast_enabled, _DEVICE_TYPES):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def _check_capture(is_allowed: bool) -> None:
    if not is_allowed and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "a solve cannot be captured in a CUDA graph, as it reads its residuals on the "
            "host; call solve_ex, or call this outside the capture"
        )
