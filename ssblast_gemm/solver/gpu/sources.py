"""The solver's kernels: each one's source, threads and shared memory.

A kernel fails to build if it uses more shared memory than it is launched with, or if a constant
that Python assumes differs from its own.
"""

import functools
from ctypes import Structure
from typing import Any, NamedTuple

import torch

from ssblast_gemm.detect import describe_gpu
from ssblast_gemm.runtime import KernelSource, Launch, current_stream, entry_point, load_kernel
from ssblast_gemm.runtime.launch import Grid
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
#: The structs that Python mirrors besides a kernel's argument.
_READ_BY_HOST = {"refinement/verdict": (params.Reading, params.Demand)}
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

    def prepare(self, device: int, arguments: Structure, grid: Grid, **options: Any) -> Launch:
        """Returns a launch to queue any number of times."""
        loaded = load_kernel(self.source, device)
        return loaded.prepare(arguments, grid, self.threads, self.shared_bytes, **options)

    def follow(self, device: int, arguments: Structure, grid: Grid) -> Launch:
        """Prepares a kernel that begins with ``follow_previous_kernel``, and so may start early."""
        loaded, early = load_kernel(self.source, device), describe_gpu(device).capability >= (9,)
        return loaded.prepare(arguments, grid, self.threads, self.shared_bytes, overlap=early)

    def launch(
        self, arguments: Structure, grid: Grid, device: int, record: list[Launch] | None = None
    ) -> None:
        """Queues the kernel on torch's current stream, unless the grid is empty, and records it."""
        if grid:
            loaded = load_kernel(self.source, device)
            launch = loaded.prepare(arguments, grid, self.threads, self.shared_bytes)
            launch(current_stream(device))
            if record is not None:
                record.append(launch)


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
            struct, suffix = _FIELDS[work]
            name += suffix + "".join(f"_{part}" for part in arguments)
            call += f"<{', '.join([f'solver::{struct}', *map(str, arguments.values())])}>"
        bounds = f"{self.threads}, {self.resident}" if self.resident else str(self.threads)
        header, constants = f"solver/kernels/{self.header}.cuh", _CONSTANTS.get(self.header)
        text = entry_point(name, header, call, self.params, bounds, constants).text
        for each in _READ_BY_HOST.get(self.header, ()):
            text += layout_checks(f"solver::{each.__name__}", each) + "\n"
        launched = f"constexpr int kLaunchedSharedBytes = {shared_bytes};\n"
        return Kernel(KernelSource(name, launched + text), self.threads, shared_bytes)


class Row(NamedTuple):
    """A kernel that has no variants, but for the type of its entries."""

    header: str
    params: type[Structure]
    #: The types of work array that it is made for.
    types: tuple[torch.dtype | None, ...]
    threads: int = THREADS
    resident: int | None = None
    shared_bytes: int = 4096


#: For a kernel that has no entries, one that touches no work array, and any other.
_NONE, _OF_A, _OF_WORK = (None,), (torch.float32, torch.complex64), tuple(_FIELDS)
_REFINING = params.RefinementParams, _OF_A, WIDE_THREADS, 1
TABLE = {
    "scan_rows": Row("survey", params.ScanParams, _NONE),
    "scale_by_diagonal": Row("survey", params.DiagonalScaleParams, _NONE),
    "survey": Row("survey", params.SurveyParams, _OF_WORK),
    "summarize_survey": Row("survey", params.SurveyParams, _OF_A, WIDE_THREADS),
    "prepare_scratch": Row("bookkeeping", params.ScratchParams, _NONE),
    "pad_work": Row("bookkeeping", params.PaddingParams, _OF_WORK),
    "gather_evidence": Row("bookkeeping", params.EvidenceParams, _OF_WORK),
    "transpose_panel": Row(
        "panel", params.PanelParams, _NONE, shared_bytes=128 * (PANEL_WORDS + 1)
    ),
    "factor_tall_panel": Row("tall_panel", params.PanelParams, _OF_WORK, THREADS, 1, 36 << 10),
    "factor_shortlist": Row("shortlist", params.PanelParams, _OF_WORK, THREADS, 1, 56 << 10),
    "factor_diagonal": Row(
        "diagonal", params.DiagonalParams, _OF_WORK, DIAGONAL_THREADS, 1, 36 << 10
    ),
    "swap_rows": Row("swap", params.SwapParams, _OF_WORK, WIDE_THREADS, shared_bytes=0),
    "steer_refinement": Row("refinement/steer", *_REFINING),
    "conclude_refinement": Row("refinement/verdict", *_REFINING),
    "estimate_errors": Row("refinement/verdict", *_REFINING),
    "scale_vectors": Row("vectors", params.ScaleParams, _OF_A, WIDE_THREADS),
    "unscale_vectors": Row("vectors", params.ScaleParams, _OF_A, WIDE_THREADS),
    "measure_vectors": Row("vectors", params.MeasureParams, _OF_A, WIDE_THREADS),
    "orthogonalize": Row("krylov", params.KrylovParams, _OF_A, WIDE_THREADS),
    "fit_directions": Row("krylov", params.KrylovParams, _OF_A, LONGEST_BASIS),
    "combine_directions": Row("krylov", params.KrylovParams, _OF_A, WIDE_THREADS),
}


def field(is_complex: bool) -> torch.dtype:
    """Kernels that touch no work array are those of a float32 one."""
    return _OF_A[is_complex]


@functools.cache
def kernel(name: str, work: torch.dtype | None = None) -> Kernel:
    """Returns a kernel of the table."""
    header, arguments, types, threads, resident, shared_bytes = TABLE[name]
    assert work in types
    return Function(header, name, arguments, threads, resident).kernel(work, shared_bytes)


@functools.cache
def asymmetry(is_complex: bool) -> Kernel:
    function = Function("survey", "measure_asymmetry", params.AsymmetryParams)
    return function.kernel(field(is_complex), 32 * 33 * (16 if is_complex else 8))


def transposed_tile(work: torch.dtype) -> int:
    """Returns the side of a tile of ``fill_transposed``."""
    return 32 if work.itemsize > 4 else 64


@functools.cache
def fill_transposed(work: torch.dtype) -> Kernel:
    function = Function("transpose", "fill_transposed", params.TransposeParams)
    side = transposed_tile(work)
    return function.kernel(work, side * (side + 1) * work.itemsize)


@functools.cache
def balance_kernels(is_complex: bool) -> tuple[Kernel, ...]:
    """Returns the kernels that make the starts, sweep the rows, sweep the columns, and choose."""
    work, sums = field(is_complex), WIDE_THREADS * STARTS * 8
    columns = Function("balance", "balance_columns", params.BalanceParams, WIDE_THREADS)
    return (
        columns.kernel(work, sums, first="true"),
        columns._replace(name="balance_rows", threads=THREADS).kernel(work),
        columns.kernel(work, sums, later="false"),
        columns._replace(name="choose_balance").kernel(None),
    )


@functools.cache
def product(is_complex: bool, transposed: bool, vectors: int, magnitudes: bool) -> Kernel:
    name = "multiply_transposed" if transposed else "multiply"
    variant = {f"{vectors}" + "_magnitudes" * magnitudes: f"{vectors}, {str(magnitudes).lower()}"}
    function = Function("product", name, params.ProductParams, resident=2)
    return function.kernel(field(is_complex), 0, **variant)


@functools.cache
def checking_product(is_complex: bool) -> Kernel:
    """Returns the product of a residual for up to two vectors, which takes the checksum too."""
    function = Function("product", "multiply", params.ProductParams, resident=2)
    return function.kernel(field(is_complex), 0, checksum="2, true, true")


def panel_heights(work: torch.dtype) -> tuple[int, ...]:
    """Lists the choices of rows to a thread."""
    return tuple(rows for rows in (1, 2, 4, 8, 16, 32) if rows * work.itemsize <= 128)


@functools.cache
def panel(work: torch.dtype, rows: int, in_cluster: bool) -> Kernel:
    """Returns the panel whose threads hold ``rows`` rows of a strip, in at most 128 registers."""
    strip = min(32, 128 // rows) * 4 // work.itemsize
    team = "Cluster" if in_cluster else "Grid"
    variant = {f"{rows}x{strip}_{team.lower()}": f"{rows}, {strip}, solver::{team}Team"}
    function = Function("panel", "factor_panel", params.PanelParams, resident=1)
    return function.kernel(work, 48 << 10, **variant)


@functools.cache
def shortlist_check(work: torch.dtype, lines: int) -> Kernel:
    function = Function("shortlist", "check_shortlist", params.PanelParams, resident=3)
    return function.kernel(work, line_tile_bytes(work, lines), **{str(lines): lines})


def tile_lines(work: torch.dtype, storage: Storage | None) -> tuple[int, ...]:
    """Lists the choices of lines in a tile of the border. Digits pack sooner in small tiles."""
    return (32,) if panel_columns(work) < 64 or (storage and storage.is_digits) else (32, 64)


def line_tile_bytes(work: torch.dtype, lines: int) -> int:
    """Returns the size of lines.cuh's LineTile, with the larger kind of triangle."""
    columns = panel_columns(work)
    chunks = 4 if work == torch.float32 else 8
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
