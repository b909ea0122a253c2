"""The solver's kernels: each one's source, threads and shared memory.

A kernel fails to build if it uses more shared memory than it is launched with, or if a constant
that Python assumes differs from its own.
"""

from __future__ import annotations

import functools
from ctypes import Structure
from typing import Any, NamedTuple

import torch

from ssblast_gemm.detect import describe_gpu
from ssblast_gemm.runtime import (
    KernelSource,
    Launch,
    current_stream,
    entry_point,
    load_kernel,
)
from ssblast_gemm.runtime.layout import layout_checks
from ssblast_gemm.runtime.powers import MODERATE, NO_EXPONENT
from ssblast_gemm.solver.factor.blocked import PANEL_WORDS, panel_columns
from ssblast_gemm.solver.gpu import params
from ssblast_gemm.solver.planning.precisions import Storage

THREADS, WIDE_THREADS, DIAGONAL_THREADS = 256, 512, 288
#: The rows that one warp takes in a survey, a product and a sweep, and the starts of the sweeps.
SURVEY_ROWS, PRODUCT_ROWS, BALANCED_ROWS, STARTS = 4, 2, 4, 3
LARGEST_TEAM, MAILBOX_WORDS, LONGEST_BASIS = 16, 4 + 2 * 256 * 4, 64
NOMINATED_ROWS, SHORTLIST_WORDS = 64, PANEL_WORDS * (PANEL_WORDS + 6) + 4
#: The words of a row that one block swaps, if they are adjacent and if not.
ADJACENT_WORDS, STRIDED_WORDS = 32, 2
#: A row of at least the second many words goes in vectors of the first.
VECTOR_WORDS, LONG_ROW = 2, 2048
#: The most rows that a thread takes of a panel too tall for that team.
TALL_ROWS = 64
LONGEST_DIGIT_ROW, LONGEST_HISTORY = 4096, 256
#: The real numbers of a row that a thread of a sweep holds, and the columns that a block packs.
SWEPT_REALS, PACKED_LINES = 8, 32
TILE_COLUMNS, TILE_THREADS = 64, 128

_CONSTANTS = {
    "survey": {"kSurveyRows": SURVEY_ROWS, "kModerate": MODERATE},
    "product": {"kProductRows": PRODUCT_ROWS},
    "balance": {"kBalancedRows": BALANCED_ROWS, "kStarts": STARTS},
    "vectors": {"kReducingThreads": WIDE_THREADS, "kNoExponent": NO_EXPONENT},
    "krylov": {"kLongestBasis": LONGEST_BASIS},
    "refinement/steer": {"kLongestHistory": LONGEST_HISTORY, "kAdvance": 2, "kDone": 3},
    "panel": {
        "kLargestTeam": LARGEST_TEAM,
        "kMailboxWords": MAILBOX_WORDS,
        "kPanelThreads": THREADS,
    },
    "shortlist": {
        "kLuThreads": THREADS,
        "kNominatedRows": NOMINATED_ROWS,
        "kShortlistWords": SHORTLIST_WORDS,
    },
    "diagonal": {"kDiagonalThreads": DIAGONAL_THREADS},
    "swap": {
        "kAdjacentWords": ADJACENT_WORDS,
        "kStridedWords": STRIDED_WORDS,
        "kVectorWords": VECTOR_WORDS,
        "kLongRow": LONG_ROW,
    },
    "tall_panel": {"kTallRows": TALL_ROWS, "kTallBlocks": THREADS},
    "border": {"kLineThreads": THREADS, "kPanelWords": PANEL_WORDS},
    "digit_rows": {"kLongestDigitRow": LONGEST_DIGIT_ROW},
    "sweep": {"kSweepThreads": WIDE_THREADS, "kSweptReals": SWEPT_REALS, "kSweptVectors": 2},
    "gram": {"kPackThreads": THREADS, "kPackedLines": PACKED_LINES},
    "tiles/tiles": {"kTileColumns": TILE_COLUMNS, "kTileThreads": TILE_THREADS},
    "tiles/vector": {"kTileColumns": TILE_COLUMNS, "kVectorThreads": THREADS},
    "substitute": {"kSubstituteThreads": WIDE_THREADS},
}
#: The C++ name for each type of work array, and the suffix of its kernels' names.
_FIELDS = {
    torch.float32: ("RealField", ""),
    torch.complex64: ("ComplexField", "_complex"),
    torch.float64: ("WideRealField", "_wide"),
    torch.complex128: ("WideComplexField", "_wide_complex"),
}


class Kernel(NamedTuple):
    """A kernel of the solver, with what every launch of it needs."""

    source: KernelSource
    threads: int
    shared_bytes: int

    def prepare(
        self, device: int, arguments: Structure, grid: int | tuple[int, ...], **options: Any
    ) -> Launch:
        """Returns a launch to queue any number of times."""
        loaded = load_kernel(self.source, device)
        return loaded.prepare(
            arguments, grid, self.threads, shared_bytes=self.shared_bytes, **options
        )

    def follow(self, device: int, arguments: Structure, grid: int | tuple[int, ...]) -> Launch:
        """Prepares a kernel that begins with ``follow_previous_kernel``, and so may start early."""
        return self.prepare(
            device, arguments, grid, overlap=describe_gpu(device).capability >= (9,)
        )

    def launch(self, device: int, arguments: Structure, grid: int | tuple[int, ...]) -> None:
        """Queues the kernel once, on torch's current stream. An empty grid is no launch."""
        if grid:
            self.prepare(device, arguments, grid)(current_stream(device))


class Function(NamedTuple):
    """A device function in kernels/, from which kernels are made."""

    header: str
    name: str
    params: type[Structure]
    threads: int = THREADS
    #: The blocks that an SM should hold, which limits the registers.
    resident: int | None = None

    def kernel(
        self, work: torch.dtype | None, shared_bytes: int = 4096, **arguments: object
    ) -> Kernel:
        """Instantiates it for a type of work array. Each keyword is a part of the kernel's name,
        and its value a template argument. The default shared memory suffices to reduce."""
        name, call = self.name, f"solver::{self.name}"
        if work is not None:
            field, suffix = _FIELDS[work]
            name += suffix + "".join(f"_{part}" for part in arguments)
            call += f"<{', '.join([f'solver::{field}', *map(str, arguments.values())])}>"
        bounds = f"{self.threads}, {self.resident}" if self.resident else str(self.threads)
        header, constants = f"solver/kernels/{self.header}.cuh", _CONSTANTS.get(self.header)
        text = entry_point(name, header, call, self.params, bounds, constants).text
        launched = f"constexpr int kLaunchedSharedBytes = {shared_bytes};\n"
        return Kernel(KernelSource(name, launched + text), self.threads, shared_bytes)


def _field(is_complex: bool) -> torch.dtype:
    """Kernels that touch no work array are those of a float32 one."""
    return torch.complex64 if is_complex else torch.float32


@functools.cache
def scan() -> Kernel:
    return Function("survey", "scan_rows", params.ScanParams).kernel(None)


@functools.cache
def scale_by_diagonal() -> Kernel:
    return Function("survey", "scale_by_diagonal", params.DiagonalScaleParams).kernel(None)


@functools.cache
def survey(work: torch.dtype) -> Kernel:
    return Function("survey", "survey", params.SurveyParams).kernel(work)


def transposed_tile(work: torch.dtype) -> int:
    """Returns the side of a tile of ``fill_transposed``."""
    return 32 if work.itemsize > 4 else 64


@functools.cache
def fill_transposed(work: torch.dtype) -> Kernel:
    function = Function("transpose", "fill_transposed", params.TransposeParams)
    side = transposed_tile(work)
    return function.kernel(work, side * (side + 1) * work.itemsize)


@functools.cache
def summarize_survey(is_complex: bool) -> Kernel:
    function = Function("survey", "summarize_survey", params.SurveyParams, WIDE_THREADS)
    return function.kernel(_field(is_complex))


@functools.cache
def asymmetry(is_complex: bool) -> Kernel:
    function = Function("survey", "measure_asymmetry", params.AsymmetryParams)
    return function.kernel(_field(is_complex), 32 * 33 * (16 if is_complex else 8))


@functools.cache
def balance_kernels(is_complex: bool) -> tuple[Kernel, ...]:
    """Returns the kernels that make the starts, sweep the rows, sweep the columns, and choose."""
    field, sums = _field(is_complex), WIDE_THREADS * STARTS * 8
    columns = Function("balance", "balance_columns", params.BalanceParams, WIDE_THREADS)
    return (
        columns.kernel(field, sums, first="true"),
        columns._replace(name="balance_rows", threads=THREADS).kernel(field),
        columns.kernel(field, sums, later="false"),
        columns._replace(name="choose_balance").kernel(None),
    )


@functools.cache
def product(is_complex: bool, transposed: bool, vectors: int, magnitudes: bool) -> Kernel:
    name = "multiply_transposed" if transposed else "multiply"
    variant = {f"{vectors}" + "_magnitudes" * magnitudes: f"{vectors}, {str(magnitudes).lower()}"}
    function = Function("product", name, params.ProductParams, resident=2)
    return function.kernel(_field(is_complex), 0, **variant)


@functools.cache
def checking_product(is_complex: bool) -> Kernel:
    """Returns the product of a residual for up to two vectors, which takes the checksum too."""
    function = Function("product", "multiply", params.ProductParams, resident=2)
    return function.kernel(_field(is_complex), 0, checksum="2, true, true")


@functools.cache
def vector_kernels(is_complex: bool) -> dict[str, Kernel]:
    functions = (
        Function("vectors", "scale_vectors", params.ScaleParams, WIDE_THREADS),
        Function("vectors", "unscale_vectors", params.ScaleParams, WIDE_THREADS),
        Function("vectors", "measure_vectors", params.MeasureParams, WIDE_THREADS),
        Function("krylov", "orthogonalize", params.KrylovParams, WIDE_THREADS),
        Function("krylov", "fit_directions", params.KrylovParams, LONGEST_BASIS),
        Function("krylov", "combine_directions", params.KrylovParams, WIDE_THREADS),
    )
    return {function.name: function.kernel(_field(is_complex)) for function in functions}


@functools.cache
def refinement(is_complex: bool) -> tuple[Kernel, Kernel, Kernel]:
    """Returns the kernels that steer the rounds, that judge x, and that estimate its error."""
    steer = Function(
        "refinement/steer", "steer_refinement", params.RefinementParams, WIDE_THREADS, 1
    )
    verdict, field = steer._replace(header="refinement/verdict"), _field(is_complex)
    kernel = steer.kernel(field)
    checks = (
        layout_checks(f"solver::{each.__name__}", each) for each in (params.Reading, params.Demand)
    )
    return (
        kernel._replace(source=kernel.source._replace(text=kernel.source.text + "\n".join(checks))),
        verdict._replace(name="conclude_refinement").kernel(field),
        verdict._replace(name="estimate_errors").kernel(field),
    )


@functools.cache
def pass_sources(is_complex: bool) -> tuple[KernelSource, ...]:
    """Lists what every solve needs, whatever the factors."""
    surveys = survey(_field(is_complex)), summarize_survey(is_complex), scan()
    kernels = *surveys, prepare_scratch(), product(is_complex, False, 2, True)
    return tuple(each.source for each in kernels)


@functools.cache
def prepare_scratch() -> Kernel:
    return Function("bookkeeping", "prepare_scratch", params.ScratchParams).kernel(None)


@functools.cache
def pad_work(work: torch.dtype) -> Kernel:
    return Function("bookkeeping", "pad_work", params.PaddingParams).kernel(work)


@functools.cache
def evidence(work: torch.dtype) -> Kernel:
    return Function("bookkeeping", "gather_evidence", params.EvidenceParams).kernel(work)


@functools.cache
def transpose_panel() -> Kernel:
    function = Function("panel", "transpose_panel", params.PanelParams)
    return function.kernel(None, 32 * (PANEL_WORDS + 1) * 4)


def panel_heights(work: torch.dtype) -> tuple[int, ...]:
    """Lists the choices of rows to a thread."""
    return tuple(rows for rows in (1, 2, 4, 8, 16, 32) if rows * work.itemsize <= 128)


@functools.cache
def panel(work: torch.dtype, rows: int, in_cluster: bool) -> Kernel:
    """Returns the panel whose threads hold ``rows`` rows of a strip, in at most 128 registers."""
    strip, team = min(32, 128 // rows) * 4 // work.itemsize, "Cluster" if in_cluster else "Grid"
    variant = {f"{rows}x{strip}_{team.lower()}": f"{rows}, {strip}, solver::{team}Team"}
    function = Function("panel", "factor_panel", params.PanelParams, resident=1)
    return function.kernel(work, 48 << 10, **variant)


@functools.cache
def tall_panel(work: torch.dtype) -> Kernel:
    function = Function("tall_panel", "factor_tall_panel", params.PanelParams, resident=1)
    return function.kernel(work, 36 << 10)


@functools.cache
def shortlist(work: torch.dtype) -> Kernel:
    function = Function("shortlist", "factor_shortlist", params.PanelParams, resident=1)
    return function.kernel(work, 56 << 10)


@functools.cache
def shortlist_check(work: torch.dtype, lines: int) -> Kernel:
    function = Function("shortlist", "check_shortlist", params.PanelParams, resident=3)
    return function.kernel(work, line_tile_bytes(work, lines), **{str(lines): lines})


@functools.cache
def swap(work: torch.dtype) -> Kernel:
    return Function("swap", "swap_rows", params.SwapParams, WIDE_THREADS).kernel(work, 0)


@functools.cache
def diagonal(work: torch.dtype) -> Kernel:
    function = Function("diagonal", "factor_diagonal", params.DiagonalParams, DIAGONAL_THREADS, 1)
    return function.kernel(work, 36 << 10)


def tile_lines(work: torch.dtype, storage: Storage | None) -> tuple[int, ...]:
    """Lists the choices of lines in a tile of the border. Digits pack sooner in small tiles."""
    return (32,) if panel_columns(work) < 64 or (storage and storage.is_digits) else (32, 64)


def line_tile_bytes(work: torch.dtype, lines: int) -> int:
    """Returns the size of lines.cuh's LineTile, with the larger kind of triangle."""
    columns, chunks = panel_columns(work), 4 if work == torch.float32 else 8
    triangle = chunks * (chunks + 1) // 2 * (columns // chunks) ** 2
    return (triangle + lines * (columns + 1)) * work.itemsize


@functools.cache
def border(work: torch.dtype, storage: Storage | None, lines: int) -> Kernel:
    name, packer = (storage.dtype, storage.packer) if storage else ("unpacked", "Unpacked")
    variant = {f"{name}_{lines}": f"solver::{packer}, {lines}"}
    function = Function("border", "finish_border", params.BorderParams, resident=3)
    return function.kernel(work, line_tile_bytes(work, lines), **variant)


@functools.cache
def invert(work: torch.dtype) -> Kernel:
    function = Function("border", "invert_diagonal", params.InvertParams)
    return function.kernel(work, line_tile_bytes(work, 32))


@functools.cache
def substitute(work: torch.dtype, columns: int, transposed: bool, widens: bool = False) -> Kernel:
    """Returns both triangular solves. With ``widens``, the second is in float64."""
    name = f"{columns}" + "_transposed" * transposed + "_widened" * widens
    variant = {name: f"{columns}, {transposed}, {widens}".lower()}
    function = Function("substitute", "substitute", params.SubstituteParams, WIDE_THREADS, 1)
    return function.kernel(work, (18 * 512 * columns + 272) * (1 + widens), **variant)


@functools.cache
def digit_rows(digits: int) -> Kernel:
    function = Function("digit_rows", "cut_into_digits", params.DigitRowsParams, WIDE_THREADS)
    return function.kernel(torch.float64, 4096, **{str(digits): digits})
