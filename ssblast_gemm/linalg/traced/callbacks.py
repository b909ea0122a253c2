"""Runs functions of tensors under JAX's transforms, on XLA's own buffers and stream."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.experimental.buffer_callback import buffer_callback
from jax.typing import ArrayLike

from ssblast_gemm.linalg.checks import Failures, check_square
from ssblast_gemm.linalg.operands import check_fits_float32, operand
from ssblast_gemm.linalg.structure import as_read
from ssblast_gemm.runtime.arrays import wide_dtype
from ssblast_gemm.solver.broadcast import layout_of

Work = Callable[..., Any]
matmul = functools.partial(jnp.matmul, precision="highest")


def as_array(name: str, given: Any) -> Any:
    """Returns a JAX array as it is, and any other in NumPy, where no 32-bit mode rounds it."""
    return given if isinstance(given, jax.Array) else operand(name, given)[0].numpy(force=True)


def result_type(*arrays: Any) -> Any:
    """Integers count as float64, as in SciPy. JAX's own rule would round them to float32."""
    types = (x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) else jnp.float_ for x in arrays)
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*map(jax.dtypes.canonicalize_dtype, types), jnp.float32)


def as_square(a: Any) -> jax.Array:
    check_square(a)
    return a.astype(result_type(a))


def read(a: Any, structure: str, lower: bool) -> Any:
    """Drops or mirrors the entries that are not read. A NumPy constant stays one."""
    with jax.numpy_dtype_promotion("standard"):
        if not isinstance(a, np.ndarray):
            return as_read(jnp, a, structure, lower)
    constant = operand("a", a)[0]
    return as_read(torch, constant.to(wide_dtype(constant)), structure, lower).numpy(force=True)


def words_of(array: Any, dtype: Any) -> np.ndarray | None:
    """Passes a NumPy constant through JAX in any mode, as its float64 values' 32-bit words.

    They stay in NumPy, as a derivative's rule may outlive the trace that made them.
    """
    if not isinstance(array, np.ndarray):
        return None
    wide = np.complex128 if jnp.issubdtype(dtype, jnp.complexfloating) else np.float64
    return np.array(array, wide, order="C").view(np.int32)


def callback(work: Work, likes: Sequence[Any], *arrays: ArrayLike) -> list[jax.Array]:
    """Calls ``work`` for results with the shapes and types of ``likes``, which are matrices."""
    results = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in likes]
    # With axes of length 1 for what is not mapped, one A with a stack of b is factored once.
    on_buffers = functools.partial(_on_buffers, work)
    return buffer_callback(on_buffers, results, vmap_method="expand_dims")(*arrays)


def _on_buffers(work: Work, context: Any, results: list[Any], *arrays: Any) -> None:
    if 0 in results[0].shape:
        return
    with contextlib.ExitStack() as stack:
        device_type, index = results[0].__dlpack_device__()
        if device_type != torch.utils.dlpack.DLDeviceType.kDLCPU:
            stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(context.stream, index)))
        outputs, inputs = ([*map(torch.from_dlpack, each)] for each in (results, arrays))
        wide = wide_dtype(outputs[0])
        found = work(*(each.view(wide) if each.dtype == torch.int32 else each for each in inputs))
        for out, x in zip(outputs, found if outputs[1:] else [found], strict=True):
            if out.copy_(x).dtype != x.dtype:
                check_fits_float32(x, out, -2)


def mark_lost(a: torch.Tensor, checks_pivots: bool = False) -> torch.Tensor:
    """Warns of the matrices that are not finite, or have a zero pivot, and marks them."""
    leading, stack = a.shape[:-2], a.reshape(-1, *a.shape[-2:])
    failures = Failures(layout_of((*leading, 1, 1), (1,)), gives_nan=True)
    failures.note_nan(stack)
    if checks_pivots:
        failures.note_zero_pivots(stack)
    return torch.from_numpy(failures.conclude()).to(a.device).reshape(*leading, 1, 1)


def where_finite(work: Work, a: torch.Tensor) -> Any:
    """Applies a function that gives a tuple of stacks, and gives NaN where A is not finite."""
    is_lost, identity = mark_lost(a), torch.eye(*a.shape[-2:], dtype=a.dtype, device=a.device)
    found = work(torch.where(is_lost, identity, a) if is_lost.any() else a)
    found = [each.masked_fill(is_lost, torch.nan) for each in found]
    return found if found[1:] else found[0]
