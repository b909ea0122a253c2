"""Turns the caller's arguments into tensors and a request, or says what is wrong with them."""

from __future__ import annotations

import dataclasses
import functools
import numbers
import sys
from typing import Any

import numpy as np
import torch

from ssblast_gemm.runtime.arrays import ArrayKind, array_kind, as_tensor, is_sharded, parse_device
from ssblast_gemm.solver.matrix.placement import Route
from ssblast_gemm.solver.planning.precisions import FP64, PRECISIONS, Precision

#: What ``precision`` may be, with None for the plan's choice.
_PRECISIONS: dict[str, Precision | None] = {"auto": None, **PRECISIONS}
_PRECISION_NAMES = tuple(_PRECISIONS)
_ALIASES = {row.alias: name for name, row in PRECISIONS.items() if row.alias}
_ANY_ROUTE = Route()


@dataclasses.dataclass(slots=True)
class Request:
    """All that a call asks, besides its arrays. It is never changed once it is made."""

    #: The first precision to try, or None to leave that to the plan.
    precision: Precision | None = None
    is_positive: bool = False
    route: Route = _ANY_ROUTE
    #: Whether a singular or non-finite member gets NaN, and not an error.
    gives_nan: bool = False
    tol: float | None = None
    fallback: bool = True
    wants_report: bool = False
    #: The library of A, and so of the result and of the errors.
    kind: ArrayKind = "torch"
    #: "N", "T" or "H"; or for a derivative "C", the conjugate.
    op: str = "N"
    #: False for ``precondition``.
    refines: bool = True
    #: Whether A must be regular to float32's precision, as SciPy asks of float32 arrays.
    is_float32: bool = False
    #: False where the result is checked by whoever asked for it, and never reaches the caller.
    warns: bool = True
    #: For ``lstsq``: its cutoff, and whether a deficient rank is an error, as for A's derivative.
    is_least_squares: bool = False
    rcond: float | None = None
    needs_full_rank: bool = False
    #: Whether each member's code comes in place of a report, an error or a warning.
    wants_codes: bool = False

    def for_codes(self) -> Request:
        """Returns the request of ``solve_ex``, where no precision gives way to another."""
        is_exact = self.precision in (None, FP64)
        return dataclasses.replace(
            self,
            precision=self.precision or FP64,
            gives_nan=True,
            fallback=is_exact,
            wants_codes=True,
        )

    def for_solve(
        self,
        trans: Any,
        tol: Any = None,
        fallback: Any = True,
        return_report: Any = False,
        refines: bool = True,
    ) -> Request:
        """Checks the arguments of a solve on kept factors."""
        options = check_tol(tol), bool(fallback), bool(return_report), self.kind
        op = check_choice("trans", trans, ("N", "T", "H"))
        return Request(
            self.precision, self.is_positive, self.route, self.gives_nan, *options, op, refines
        )


def check_request(
    a: Any,
    precision: Any,
    assume_a: Any,
    device: Any,
    singular: Any = "raise",
    tol: Any = None,
    fallback: Any = True,
    return_report: Any = False,
) -> Request:
    """Checks the options of ``solve``, and notes the kind of array that A is."""
    options = precision, assume_a, device, singular, tol, bool(fallback), bool(return_report)
    try:
        return _request(array_kind(a), *options)
    except TypeError:
        pass  # an option has no hash, and its own check says what is wrong with it
    return _request.__wrapped__(array_kind(a), *options)


@functools.lru_cache(maxsize=64, typed=True)  # as a small solve is over in microseconds
def _request(kind: ArrayKind, *options: Any) -> Request:
    precision, assume_a, device, singular, tol, fallback, wants_report = options
    name = check_choice("precision", _ALIASES.get(str(precision), precision), _PRECISION_NAMES)
    return Request(
        _PRECISIONS[name],
        check_choice("assume_a", assume_a, ("gen", "pos")) == "pos",
        _ANY_ROUTE if device is None else check_device(device),
        check_choice("singular", singular, ("raise", "nan")) == "nan",
        check_tol(tol),
        fallback,
        wants_report,
        kind,
    )


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")
    return value


def check_atol(atol: Any) -> float | None:
    if atol is None:
        return None
    if isinstance(atol, bool) or not isinstance(atol, numbers.Real) or not float(atol) >= 0:
        raise ValueError(f"atol must be a number that is not negative, or None; got {atol!r}")
    # An infinite error says that not even the sign is known, which no atol accepts.
    return min(float(atol), sys.float_info.max)


def check_device(device: Any) -> Route:
    if isinstance(device, Route):
        return device
    if parsed := parse_device(device):
        return Route(parsed)
    raise ValueError(f'device must be "cpu", "cuda" or "cuda:N"; got {device!r}')


def check_rcond(rcond: Any) -> float | None:
    if rcond is None:
        return None
    if isinstance(rcond, bool) or not isinstance(rcond, numbers.Real) or not float(rcond) >= 0:
        raise ValueError(f"rcond must be a number that is not negative, or None; got {rcond!r}")
    return min(float(rcond), 1.0)


def check_tol(tol: Any) -> float | None:
    if tol is None:
        return None
    if isinstance(tol, bool) or not isinstance(tol, numbers.Real) or not 0 < float(tol) < 1:
        raise ValueError(f"tol must be a backward error between 0 and 1, or None; got {tol!r}")
    return float(tol)


def check_array(name: str, array: Any) -> torch.Tensor:
    """Returns an array of numbers as a tensor, in its own type and place."""
    # The usual case comes first, as a small solve is over in microseconds.
    is_plain = type(array) is torch.Tensor and array.layout is torch.strided
    if is_plain and (array.is_cuda or array.is_cpu):
        return array
    if array is None:
        raise ValueError(f"{name} is None; it must be an array")
    if hasattr(array, "toarray"):
        raise TypeError(f"{name} is sparse, and this solver is dense; pass {name}.toarray()")
    if isinstance(array, np.ma.MaskedArray | torch.masked.MaskedTensor):
        raise TypeError(f"{name} is masked; give every entry a value first, as .filled() does")
    kind = array_kind(array)
    if kind == "torch":
        if is_sharded(array):
            raise TypeError(
                f"{name} is a DTensor, which serves only where ssblast_gemm.solve or factorize is "
                f"given one as A; pass {name}.full_tensor()"
            )
        if array.layout != torch.strided:
            raise TypeError(f"{name} is sparse, and this solver is dense; pass {name}.to_dense()")
        if array.device.type not in ("cpu", "cuda"):
            raise ValueError(f"{name} is on {array.device}; move it to the CPU or a CUDA device")
        return array
    if kind == "numpy":
        try:
            array = np.asarray(array)
        except ValueError as error:
            raise ValueError(f"{name} has no regular shape: {error}") from error
        except TypeError as error:
            if not type(error).__module__.startswith("jax"):
                raise
            raise TypeError(
                f"{name} is traced by JAX; under its transforms, use ssblast_gemm.linalg.solve"
            ) from error
        except RuntimeError as error:  # from a tensor in a list
            raise TypeError(f"{name} is not an array; join it with torch.stack: {error}") from error
    if array.dtype.kind not in "biufc" and not np.can_cast(array.dtype, np.float64):
        held = {"U": "text", "S": "text", "O": "Python objects"}.get(array.dtype.kind, array.dtype)
        raise TypeError(f"{name} holds {held}; convert it to numbers, as with .astype(float)")
    if array.dtype.char in "gG" or array.dtype.kind not in "biufc":  # types that torch lacks
        array = array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)
    elif array.dtype.char == "Q":  # torch knows uint64 by NumPy's other name for it
        array = array.view(array.dtype.str)
    return as_tensor(array)


def check_matrix(a: Any, is_square: bool = True) -> torch.Tensor:
    """Returns A as a tensor, in its own type and place. Its entries are checked as it is scaled."""
    matrix = check_array("A", a)
    check_shape(tuple(matrix.shape), is_square)
    return matrix


def check_shape(shape: tuple[int, ...], is_square: bool = True) -> None:
    if 0 in shape[-2:]:
        raise ValueError(f"A is empty: its shape is {shape}")
    if len(shape) < 2:
        raise ValueError(
            f"A must be a matrix or a stack of matrices, but is {len(shape)}-D with shape {shape}"
        )
    if is_square and shape[-2] != shape[-1]:
        raise ValueError(f"A must be square, but has shape {shape}; for least squares, use lstsq")
