"""The solver's kernels, and the mirrors of their parameter structs."""

from __future__ import annotations

import functools
from ctypes import Structure, c_float, c_int, c_longlong, c_void_p
from typing import Any, NamedTuple

import torch

from ssblast_gemm.runtime import KernelSource, current_stream, entry_point, load_kernel


def _struct(name: str, *groups: tuple[Any, str]) -> type[Structure]:
    fields = [(field, kind) for kind, names in groups for field in names.split()]
    return type(name, (Structure,), {"_fields_": fields})


ScanParams = _struct(
    "ScanParams", (c_void_p, "matrix found scales"), (c_longlong, "pitch"), (c_int, "n width")
)
SurveyParams = _struct(
    "SurveyParams",
    (c_void_p, "matrix row_scale column_scale narrow found exponents summary"),
    (c_longlong, "pitch narrow_pitch"),
    (c_int, "n"),
)
BalanceParams = _struct(
    "BalanceParams",
    (c_void_p, "matrix row_scale rows columns exponents scales"),
    (c_longlong, "pitch"),
    (c_int, "n"),
)
AsymmetryParams = _struct(
    "AsymmetryParams", (c_void_p, "matrix weights largest"), (c_longlong, "pitch"), (c_int, "n")
)
ProductParams = _struct(
    "ProductParams",
    (c_void_p, "matrix vectors input_scale output_scale products magnitudes"),
    (c_longlong, "pitch"),
    (c_int, "n count"),
)
PanelParams = _struct(
    "PanelParams",
    (c_void_p, "corner columns moves mailbox"),
    (c_longlong, "work_pitch"),
    (c_int, "column_pitch rows"),
)
RowArray = _struct(
    "RowArray",
    (c_void_p, "words"),
    (c_longlong, "row_stride"),
    (c_int, "word_stride width blocked end_block"),
)
SwapParams = _struct("SwapParams", (c_void_p, "moves"), (RowArray * 6, "arrays"))
DiagonalParams = _struct(
    "DiagonalParams",
    (c_void_p, "corner too_large"),
    (c_longlong, "work_pitch"),
    (c_float, "multiplier_limit"),
)
Packed = _struct(
    "Packed",
    (c_void_p, "codes scales"),
    (c_int, "pitch scale_pitch first_row"),
    (c_float, "outer_scale"),
)
BorderParams = _struct(
    "BorderParams",
    (c_void_p, "corner columns too_large"),
    (c_longlong, "work_pitch"),
    (c_int, "column_pitch tiles method"),
    (c_float, "multiplier_limit"),
    (Packed, "lower upper"),
)
InvertParams = _struct("InvertParams", (c_void_p, "work inverses"), (c_longlong, "work_pitch"))
SubstituteParams = _struct(
    "SubstituteParams",
    (c_void_p, "work inverses order input output progress"),
    (c_longlong, "work_pitch"),
    (c_int, "n panels columns"),
)
ScaleParams = _struct(
    "ScaleParams", (c_void_p, "input output exponents shifts largest"), (c_int, "n")
)
KrylovParams = _struct(
    "KrylovParams",
    (c_void_p, "basis directions coefficients triangle input direction output aims progress"),
    (c_int, "n room steps"),
)
MeasureParams = _struct(
    "MeasureParams",
    (c_void_p, "residual solution correction right_side magnitudes"),
    (c_void_p, "row_exponents column_exponents found"),
    (c_int, "n lowest_row highest_column"),
)

THREADS = 256
WIDE_THREADS = 512
#: Shared memory enough for the kernels that only reduce.
_REDUCTION_BYTES = 4096


def addresses(*tensors: torch.Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def launch(
    device: int,
    source: KernelSource,
    params: Structure,
    grid: int | tuple[int, ...],
    threads: int = THREADS,
    shared_bytes: int = _REDUCTION_BYTES,
) -> None:
    """Queues a kernel once, on torch's current stream."""
    kernel = load_kernel(source, device)
    kernel.prepare(params, grid, threads, shared_bytes=shared_bytes)(current_stream(device))


class Storage(NamedTuple):
    """How packed operands of a precision are kept."""

    #: The operand type of the GEMM that multiplies them.
    dtype: str
    #: The packing struct in pack.cuh.
    packer: str
    bits: int
    planes: int = 1
    #: The values that share a scale, where scales are stored.
    scale_block: int = 0

    @property
    def has_blocked_scales(self) -> bool:
        return self.dtype in ("mxfp8", "nvfp4")


_MXFP8 = "<small_floats::E4M3, small_floats::UE8M0>"
_NVFP4 = "<small_floats::E2M1, small_floats::UE4M3>"
STORAGE = {
    "fp16": Storage("f16", "HalfFormat<1>", 16),
    "fp16x2": Storage("f16x2", "HalfFormat<2>", 16, planes=2),
    "fp8": Storage("e4m3", "Fp8Format", 8, scale_block=128),
    "mxfp8": Storage("mxfp8", "BlockScaledFormat" + _MXFP8, 8, scale_block=32),
    "nvfp4": Storage("nvfp4", "BlockScaledFormat" + _NVFP4, 4, scale_block=16),
    "mxfp8_widened": Storage("bf16", "WidenedFormat" + _MXFP8, 16),
    "nvfp4_widened": Storage("bf16", "WidenedFormat" + _NVFP4, 16),
}


@functools.cache
def _source(
    header: str,
    function: str,
    params: type[Structure],
    bounds: str,
    is_complex: bool | None = None,
    variant: str = "",
    arguments: str = "",
) -> KernelSource:
    name, call = function, f"solver::{function}"
    if is_complex is not None:
        name += "_complex" * is_complex + variant
        call += f"<solver::{'Complex' if is_complex else 'Real'}Field{arguments}>"
    return entry_point(name, f"solver/kernels/{header}.cuh", call, params, bounds)


def scan() -> KernelSource:
    return _source("survey", "scan_rows", ScanParams, f"{THREADS}")


def survey(is_complex: bool) -> KernelSource:
    return _source("survey", "survey", SurveyParams, f"{THREADS}", is_complex)


def summarize_survey() -> KernelSource:
    return _source("survey", "summarize_survey", SurveyParams, f"{WIDE_THREADS}")


@functools.cache
def balance_kernels(is_complex: bool) -> tuple[KernelSource, ...]:
    """Those that make the starts, sweep the rows, sweep the columns, and choose."""
    wide = f"{WIDE_THREADS}"
    first, columns = (
        _source("balance", "balance_columns", BalanceParams, wide, is_complex, *variant)
        for variant in (("_first", ", true"), ("", ", false"))
    )
    rows = _source("balance", "balance_rows", BalanceParams, f"{THREADS}", is_complex)
    return first, rows, columns, _source("balance", "choose_balance", BalanceParams, wide)


def asymmetry(is_complex: bool) -> KernelSource:
    return _source("survey", "measure_asymmetry", AsymmetryParams, f"{THREADS}", is_complex)


@functools.cache
def product(is_complex: bool, transposed: bool, vectors: int, magnitudes: bool) -> KernelSource:
    function = "multiply_transposed" if transposed else "multiply"
    variant = f"_{vectors}" + "_magnitudes" * magnitudes
    arguments = f", {vectors}, {str(magnitudes).lower()}"
    return _source(
        "product", function, ProductParams, f"{THREADS}, 2", is_complex, variant, arguments
    )


@functools.cache
def vector_kernels(is_complex: bool) -> dict[str, KernelSource]:
    functions = {
        "scale_vectors": ("vectors", ScaleParams),
        "unscale_vectors": ("vectors", ScaleParams),
        "measure_vectors": ("vectors", MeasureParams),
        "orthogonalize": ("krylov", KrylovParams),
        "fit_directions": ("krylov", KrylovParams),
        "combine_directions": ("krylov", KrylovParams),
    }
    return {
        function: _source(header, function, params, f"{WIDE_THREADS}", is_complex)
        for function, (header, params) in functions.items()
    }


@functools.cache
def pass_kernels(is_complex: bool) -> tuple[KernelSource, ...]:
    """What every solve needs, whatever the factors."""
    products = (product(is_complex, False, 2, magnitudes) for magnitudes in (False, True))
    surveys = scan(), survey(is_complex), summarize_survey()
    return *surveys, *products, *vector_kernels(is_complex).values()


def transpose_panel() -> KernelSource:
    return _source("panel", "transpose_panel", PanelParams, f"{THREADS}")


def panel(is_complex: bool, rows: int, in_cluster: bool) -> KernelSource:
    """Each thread holds ``rows`` rows of a strip, in at most 128 registers."""
    strip = min(32, 128 // rows) // (1 + is_complex)
    team = "Cluster" if in_cluster else "Grid"
    variant, arguments = f"_{rows}x{strip}_{team.lower()}", f", {rows}, {strip}, solver::{team}Team"
    return _source(
        "panel", "factor_panel", PanelParams, f"{THREADS}, 1", is_complex, variant, arguments
    )


def swap(is_complex: bool) -> KernelSource:
    return _source("swap", "swap_rows", SwapParams, f"{WIDE_THREADS}", is_complex)


def diagonal(is_complex: bool) -> KernelSource:
    return _source("diagonal", "factor_diagonal", DiagonalParams, f"{THREADS}, 1", is_complex)


def border(is_complex: bool, storage: str, lines: int) -> KernelSource:
    variant, arguments = f"_{storage}_{lines}", f", solver::{STORAGE[storage].packer}, {lines}"
    return _source(
        "border", "finish_border", BorderParams, f"{THREADS}, 3", is_complex, variant, arguments
    )


def invert(is_complex: bool) -> KernelSource:
    return _source("border", "invert_diagonal", InvertParams, f"{THREADS}", is_complex)


@functools.cache
def substitute(is_complex: bool, columns: int, transposed: bool) -> KernelSource:
    variant = f"_{columns}" + "_transposed" * transposed
    arguments = f", {columns}, {str(transposed).lower()}"
    bounds = f"{WIDE_THREADS}, 1"
    return _source(
        "substitute", "substitute", SubstituteParams, bounds, is_complex, variant, arguments
    )


def panel_heights(is_complex: bool) -> tuple[int, ...]:
    """The choices of rows to a thread."""
    return (1, 2, 4, 8, 16) if is_complex else (1, 2, 4, 8, 16, 32)


def all_sources(has_clusters: bool) -> list[KernelSource]:
    both = (False, True)
    found = [transpose_panel(), *(product(False, t, 3, True) for t in both)]
    for c in both:
        found += [asymmetry(c), swap(c), diagonal(c), invert(c)]
        found += [product(c, transposed, 2, sizes) for transposed in both for sizes in both]
        found += [*pass_kernels(c), *balance_kernels(c)]
        found += [panel(c, rows, has_clusters) for rows in panel_heights(c)]
        found += [border(c, storage, lines) for storage in STORAGE for lines in (32, 64)]
        found += [substitute(c, columns, transposed) for columns in (2, 8) for transposed in both]
    return list(dict.fromkeys(found))
