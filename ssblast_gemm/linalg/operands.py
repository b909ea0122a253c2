"""Turns arrays of any library into tensors, and results back, with SciPy's result types."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.linalg import LinAlgWarning

from ssblast_gemm.runtime.arrays import array_kind, as_kind, on_stream_of
from ssblast_gemm.runtime.tracking import any_marked, is_tracked
from ssblast_gemm.runtime.warning import warn
from ssblast_gemm.solver import validate
from ssblast_gemm.solver.status import LIMITS

#: The result is of the first of these kinds that an argument has.
_KINDS = ("torch", "jax", "cupy", "numpy")


def kind_of(array: Any) -> str:
    jax = sys.modules.get("jax")  # no JAX array exists before the caller imports it
    return "jax" if jax is not None and isinstance(array, jax.Array) else array_kind(array)


def is_traced_by_jax(*arrays: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and any(isinstance(array, jax.core.Tracer) for array in arrays)


def _as_tensor(name: str, array: Any) -> torch.Tensor:
    if kind_of(array) != "jax":
        return validate.check_array(name, array)
    if len(array.devices()) > 1:
        raise ValueError(
            f"{name} is on {len(array.devices())} devices; gather it on one with jax.device_put"
        )
    return torch.from_dlpack(array)


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _is_single(dtype: torch.dtype) -> bool:
    """Tells whether float32 holds the type's real values."""
    if dtype.is_complex or dtype.is_floating_point:
        return dtype.itemsize <= (8 if dtype.is_complex else 4)
    return dtype.itemsize <= 2


def tolerance_for(dtype: torch.dtype) -> float | None:
    """Returns the ``tol`` that a result of this type needs."""
    return LIMITS.float32_error if _is_single(dtype) else None


class Result(NamedTuple):
    """The kind, device and type that a call's result takes from its arguments."""

    kind: str
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def of(cls, array: Any, tensor: torch.Tensor) -> Result:
        real = torch.float32 if _is_single(tensor.dtype) else torch.float64
        return cls(
            kind_of(array), tensor.device, real.to_complex() if tensor.is_complex() else real
        )

    @property
    def is_numpy_float32(self) -> bool:
        """Whether SciPy would work in float32, and so warn of a matrix that is singular in it."""
        return self.kind == "numpy" and _is_single(self.dtype)

    def typed(self, dtype: torch.dtype) -> Result:
        return self._replace(dtype=dtype)

    def widened_for_integers(self, *tensors: torch.Tensor) -> Result:
        """Returns a float64 result if all of those hold integers, however small."""
        return self if any(map(is_inexact, tensors)) else self.typed(torch.float64)

    def joined(self, other: Result) -> Result:
        leader = min(self, other, key=lambda each: _KINDS.index(each.kind))
        return Result(leader.kind, leader.device, torch.promote_types(self.dtype, other.dtype))

    def made_from(self, tensor: torch.Tensor, b: torch.Tensor | None = None) -> Any:
        """Converts a float64 result, which is x if b is given. In NumPy, no axes make a scalar."""
        dtype = self.dtype
        if self.kind == "jax" and not sys.modules["jax"].config.jax_enable_x64:
            dtype = torch.complex64 if dtype.is_complex else torch.float32
        rounded = tensor.to(self.device, dtype)
        if _is_single(dtype):
            check_fits_float32(tensor, rounded, None if b is None else -min(b.ndim, 2))
        return self.exactly(rounded)

    def exactly(self, tensor: torch.Tensor) -> Any:
        """Converts a tensor, and keeps its type."""
        tensor = tensor.to(self.device)
        if self.kind == "torch":
            return unviewed(tensor)
        # No argument was a tensor, so to a torch.func transform this is a constant.
        with torch._C._DisableFuncTorch():
            tensor = torch.func.debug_unwrap(tensor)
            if self.kind == "jax":
                with (jax := sys.modules["jax"]).ensure_compile_time_eval():
                    return jax.dlpack.from_dlpack(tensor.detach().contiguous())
            result = as_kind(tensor, self.kind)  # type: ignore[arg-type]
        return result[()] if isinstance(result, np.ndarray) and result.ndim == 0 else result


def unviewed(result: torch.Tensor) -> torch.Tensor:
    """Hides that a result is a view, for which torch would refuse some changes in place."""
    return result if is_tracked(result) else result.detach()


def check_fits_float32(x: torch.Tensor, rounded: torch.Tensor, axis: int | None) -> None:
    """Warns if float32's range has spoilt a column along that axis; with no axis, an entry."""
    sizes = x.abs() if axis is None or not x.numel() else x.abs().amax(axis, keepdim=True)
    if any_marked((rounded.to(x.device) - x).abs() > LIMITS.float32_loss * sizes):
        how = "overflows" if any_marked(rounded.isinf()) else "underflows"
        warn(f"the result {how} float32; pass float64 arrays", LinAlgWarning)


def operand(name: str, array: Any) -> tuple[torch.Tensor, Result]:
    """Returns an argument as a tensor on the same memory, and what it makes of the result."""
    tensor = _as_tensor(name, array)
    return tensor, Result.of(array, tensor)


def matrix_operand(a: Any) -> tuple[torch.Tensor, Result]:
    """Returns a with at least two axes, as SciPy takes a number for a matrix."""
    matrix, result = operand("a", a)
    return matrix if matrix.ndim > 1 else matrix.reshape(1, -1), result


def system(name: str, a: Any, b: Any) -> tuple[torch.Tensor, torch.Tensor, Result]:
    """Returns a matrix of that name and its right-hand side as tensors, and what x is to be."""
    (matrix, of_a), (right_side, of_b) = operand(name, a), operand("b", b)
    # torch would not notice a change to another library's array before the backward pass.
    if of_a.kind != "torch" and right_side.requires_grad:
        matrix = matrix.clone()
    if of_b.kind != "torch" and matrix.requires_grad:
        right_side = right_side.clone()
    return matrix, right_side, of_a.joined(of_b)


def on_callers_stream(*arrays: Any) -> contextlib.AbstractContextManager[object]:
    cupy_arrays = [array for array in arrays if array_kind(array) == "cupy"]
    return on_stream_of(cupy_arrays[0]) if cupy_arrays else contextlib.nullcontext()
