"""The ranks of a process group: their collectives, and their agreement on every error.

A rank that failed alone would leave the others waiting. So each run of collectives starts with
``agree``, at which a failure anywhere is raised everywhere. A rank that has failed goes straight to
the ``agree`` that ends the call, and there meets the others at whichever they have reached. Inside
a run, a rank keeps up its part of the collectives, and holds its failure back until the next.
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from ssblast_gemm.runtime import workspace
from ssblast_gemm.runtime.compiler import CompileError
from ssblast_gemm.runtime.driver import CudaError
from ssblast_gemm.runtime.memory import is_out_of_memory

_Value = TypeVar("_Value")
#: What bad input or a poor machine can cause. Any other error is a bug or a broken group, and ends
#: its rank. A warning is here as a filter can make it an error.
_SHARED_ERRORS = (
    ValueError,
    TypeError,
    ArithmeticError,
    OSError,
    MemoryError,
    Warning,
    CompileError,
    CudaError,
)


class _Failure(NamedTuple):
    kind: type[BaseException]
    message: str


class _Agreed(Exception):
    """Carries an error that all ranks know of past the solver's handlers, to ``Ranks.together``."""


def _failure_of(error: BaseException | None) -> _Failure | None:
    """Describes an error that is to be shared. The error itself would keep its frames' arrays."""
    if is_out_of_memory(error):
        return _Failure(MemoryError, f"the solve ran out of memory: {error}")
    if isinstance(error, MemoryError):
        return _Failure(MemoryError, str(error) or "the host is out of memory")
    return _Failure(type(error), str(error)) if isinstance(error, _SHARED_ERRORS) else None


def _reals(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class Ranks:
    """This process among those of a group. Tensors that it sends must be contiguous."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        """``device`` is where the ranks agree. With no group, this process is alone."""
        self._group, self._device = group, device
        self.rank, self.count = (group.rank(), group.size()) if group else (0, 1)
        self._failure: _Failure | None = None
        #: Names the matrix in every step, so that the shares of two matrices never mix.
        self.subject: tuple[str, ...] = ()
        with torch.inference_mode(False):  # or no call outside that mode could write to it
            self._status = torch.zeros(3, dtype=torch.int64, device=device)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Runs a block on all ranks. If it fails on any, all raise that error."""
        self._failure = None
        workspace.release()  # as no rank could do so later, and try again alone
        try:
            with self.holding_back():
                yield
            self.agree("the end")
        except _Agreed as agreed:
            kind, message = agreed.args
            raise kind(message) from None

    def run(self, work: Callable[[], _Value]) -> _Value:
        with self.together():
            return work()

    def holding_back(self) -> contextlib.AbstractContextManager[None]:
        """Keeps an error in the block for the next ``agree``."""
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        failure = _failure_of(error) if error else None
        self._failure = self._failure or failure
        return failure is not None

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def agree(self, *step: object) -> None:
        """Checks that no rank has failed, and that all are about to take the same step.

        All that the step's collectives need must have been allocated.
        """
        has_failed, differs, step = self.has_failed, False, step + self.subject
        if self.count > 1:
            code = zlib.crc32(repr(step).encode())
            self._status.copy_(torch.tensor([has_failed, code, -code], device="cpu"))
            dist.all_reduce(self._status, dist.ReduceOp.MAX, self._group)
            has_failed, highest, lowest = self._status.tolist()
            differs = highest != -lowest
        if has_failed:
            raise _Agreed(*_first_cause(self._gathered(self._failure)))
        if differs:
            steps = "; ".join(f"rank {r} is at {s}" for r, s in enumerate(self._gathered(step)))
            raise _Agreed(RuntimeError, f"the ranks must make the same calls, but {steps}")

    def _gathered(self, value: _Value) -> list[_Value]:
        values: list[Any] = [value] * self.count
        if self.count > 1:
            # torch sends objects through the current device.
            with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
                dist.all_gather_object(values, value, self._group)
        return values

    def gather(self, what: str, value: _Value) -> list[_Value]:
        """Returns each rank's value, which is a small Python object."""
        self.agree(what)
        return self._gathered(value)

    def total(self, what: str, *tensors: torch.Tensor) -> None:
        """Replaces each tensor by its sum over the ranks."""
        self.agree(what, *(tensor.shape for tensor in tensors))
        for tensor in tensors:
            self.add_up(tensor)

    def maximize(self, what: str, tensor: torch.Tensor) -> None:
        """Replaces a tensor by its maximum over the ranks, in which NaN may lose."""
        self.agree(what, tensor.shape)
        if self.count > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)

    def from_first(self, what: str, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the first rank's tensor. Unlike machines may have rounded theirs differently."""
        if self.count > 1:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            self.agree(what, tensor.shape)
            self.broadcast(tensor, 0)
        return tensor

    # The collectives of a run, which need an ``agree`` before the first.

    def add_up(self, tensor: torch.Tensor) -> None:
        if self.count > 1 and tensor.numel():
            dist.all_reduce(_reals(tensor), group=self._group)

    def broadcast(self, tensor: torch.Tensor, source: int, waits: bool = True) -> dist.Work | None:
        """Sends a tensor to all. Without ``waits``, it returns the transfer to wait for."""
        if self.count == 1 or not tensor.numel():
            return None
        return dist.broadcast(
            _reals(tensor), group=self._group, async_op=not waits, group_src=source
        )


def _first_cause(failures: list[_Failure | None]) -> _Failure:
    """Picks the error for all, and names its rank unless all have had it."""
    failed = [(rank, failure) for rank, failure in enumerate(failures) if failure]
    # After a failure that was held back, the others may have stumbled over what it left undone.
    rank, first = min(failed, key=lambda each: each[1].kind is not MemoryError)
    if all(failure and failure.message == first.message for failure in failures):
        return first
    return first._replace(message=f"rank {rank}: {first.message}")
