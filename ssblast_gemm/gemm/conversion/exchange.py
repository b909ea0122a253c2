"""Turns CuPy and NumPy arguments into tensors and back, with the types that ml_dtypes adds."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ssblast_gemm.gemm.formats.table import torch_dtype_of
from ssblast_gemm.runtime import arrays
from ssblast_gemm.runtime.arrays import ArrayKind, array_kind

# NumPy has these only through ml_dtypes, and torch exchanges them only as integers.
_EXTENDED = (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu)


def as_tensor(array: Any, argument: str) -> Tensor:
    """Wraps the array's memory in a plain dense tensor, or a copy if torch cannot describe it."""
    if isinstance(array, Tensor):
        # torch.compile takes only dense tensors, and refuses this question in a backward pass.
        if not torch.compiler.is_compiling() and array.layout is not torch.strided:
            raise TypeError(f"{argument} must be dense; call .to_dense()")
        return array.resolve_neg()
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{argument} is a masked array; call .filled()")
    if isinstance(array, np.generic):
        array = np.asarray(array)
    if array_kind(array) == "numpy" and not isinstance(array, np.ndarray):
        raise TypeError(
            f"{argument} must be a torch, CuPy or NumPy array, not {type(array).__name__}"
        )
    dtype = torch_dtype_of(array.dtype, argument)
    if dtype in _EXTENDED:
        return arrays.as_tensor(_bits_of(array)).view(dtype)
    return arrays.as_tensor(array)


def _bits_of(array: Any) -> Any:
    """Views a NumPy or CuPy array as integers of its size and byte order."""
    return array.view(f"{array.dtype.byteorder}i{array.itemsize}")


def as_kind(tensor: Tensor, kind: ArrayKind) -> Any:
    """Converts a tensor to an array of the library `kind`, unless that library lacks the dtype."""
    if kind == "torch" or tensor.dtype is torch.float4_e2m1fn_x2:
        return tensor
    if tensor.dtype not in _EXTENDED:
        return arrays.as_kind(tensor, kind)
    name = str(tensor.dtype).removeprefix("torch.")
    if kind == "cupy" or "ml_dtypes" not in sys.modules:
        return tensor
    bits = tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8)
    return arrays.as_kind(bits, kind).view(getattr(sys.modules["ml_dtypes"], name))


def copyable(tensor: Tensor) -> Tensor:
    """Detaches a tensor, and views one-byte types as uint8, since torch cannot copy them all."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor.detach()


def check_writable(out: Any) -> None:
    """Raises ValueError if `out` is a read-only NumPy array."""
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise ValueError("out is read-only")


def hand_back(result: Tensor, a: Any, out: Any) -> Any:
    """Returns a product as the caller expects it: in `out`, or else as an array of `a`'s kind."""
    if out is None:
        return as_kind(result, array_kind(a))
    _write_back(out, result)
    return out


def _write_back(out: Any, tensor: Tensor) -> None:
    """Updates `out` from `as_tensor(out)`, in case that was a copy."""
    if isinstance(out, Tensor):
        if out is not tensor:
            out.detach().copy_(tensor)
        return
    kind = array_kind(out)
    if tensor.data_ptr() != (out.data.ptr if kind == "cupy" else out.ctypes.data):
        if tensor.dtype in _EXTENDED:
            out, tensor = _bits_of(out), tensor.view(torch.int16)
        out[...] = arrays.as_kind(tensor, kind)
