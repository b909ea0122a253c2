"""cuSOLVER's mixed-precision IRS solver, which neither torch nor CuPy wraps."""

import ctypes
import functools
from contextlib import ExitStack, contextmanager

import torch

# cusolverPrecType_t, as (real, complex), and cusolverIRSRefinement_t.
_PRECISIONS = {
    "f64": (1203, 1213),
    "f32": (1204, 1214),
    "f16": (1205, 1215),
    "bf16": (1206, 1216),
    "tf32": (1207, 1217),
}
_REFINEMENTS = {"classical": 1102, "gmres": 1104}

IRS_MODES = {
    "irs-f16": ("f16", "gmres"),
    "irs-f16-classical": ("f16", "classical"),
    "irs-bf16": ("bf16", "gmres"),
    "irs-tf32": ("tf32", "gmres"),
    "irs-tf32-classical": ("tf32", "classical"),
    "irs-f32": ("f32", "classical"),
}


class CusolverError(RuntimeError):
    pass


@functools.cache
def _library():
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cusolver").abs_path or "libcusolver.so.12")


def _call(name, *arguments):
    if status := getattr(_library(), f"cusolverDn{name}")(*arguments):
        raise CusolverError(f"cusolverDn{name} returned status {status}")


def _create(stack, kind):
    handle = ctypes.c_void_p()
    _call(f"{kind}Create", ctypes.byref(handle))
    stack.callback(_call, f"{kind}Destroy", handle)
    return handle


def _address(tensor):
    return ctypes.c_void_p(tensor.data_ptr())


@contextmanager
def irs_solver(a, b, mode):
    """Yield (prepare, run) for cusolverDnIRSXgesv. run() returns x and the iteration count, which
    is negative if it fell back to float64.

    The workspace, and the column-major copy that prepare() makes, are not timed, which favours
    this peer.
    """
    lowest, refinement = IRS_MODES[mode]
    n, k = len(a), b[0].numel()
    # GMRES is offered for one right-hand side only.
    refinement = _REFINEMENTS[refinement if k == 1 else "classical"]
    precisions = (_PRECISIONS[name][a.is_complex()] for name in ("f64", lowest))
    with ExitStack() as stack:
        handle, params, infos = (_create(stack, kind) for kind in ("", "IRSParams", "IRSInfos"))
        _call("IRSParamsSetSolverPrecisions", params, *precisions)
        _call("IRSParamsSetRefinementSolver", params, refinement)
        size, iterations = ctypes.c_size_t(), ctypes.c_int()
        _call("IRSXgesv_bufferSize", handle, params, n, k, ctypes.byref(size))
        work = a.new_empty(size.value, dtype=torch.uint8)
        info = a.new_zeros(1, dtype=torch.int32)
        a_columns = a.new_empty(n, n)
        b_columns = b.reshape(n, k).T.contiguous()
        x_columns = torch.empty_like(b_columns)

        def prepare():
            a_columns.copy_(a.T)  # a fallback overwrites it

        def run():
            operands = (_address(a_columns), n, _address(b_columns), n, _address(x_columns), n)
            results = (ctypes.byref(iterations), _address(info))
            _call(
                "IRSXgesv", handle, params, infos, n, k, *operands, _address(work), size, *results
            )
            return x_columns.T.reshape(b.shape), iterations.value

        yield prepare, run
