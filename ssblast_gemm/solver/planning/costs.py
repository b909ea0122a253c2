"""A cost model of the solver, over plain data.

The constants are fitted on an H100 and an H200. Each device's rates are in detect/device.py.
The model only has to rank the choices; accuracy never depends on it.
"""

import functools
import math
from typing import NamedTuple

from ssblast_gemm.detect import DeviceInfo
from ssblast_gemm.runtime.integers import round_up
from ssblast_gemm.solver.planning.precisions import DIGITS, FP32, FP64, NARROW_DIGITS, Precision


class Problem(NamedTuple):
    """The shape of a solve."""

    n: int
    columns: int = 1
    is_complex: bool = False
    is_positive: bool = False
    #: How many solves, each with ``columns`` columns, the factors are expected to serve.
    solves: int = 1
    #: How many ranks share A's rows; None outside a process group.
    ranks: int | None = None
    #: Whether A stays on the host, so that every pass over it crosses the bus.
    is_streamed: bool = False
    #: False where the device is known to have no room for a float64 work array.
    float64_fits: bool = True

    @property
    def is_lasting(self) -> bool:
        """Whether the factors are made for the caller to keep."""
        return self.solves > 1


class Profile(NamedTuple):
    """What the survey sees in the equilibrated matrix."""

    #: The largest ratio of a row's off-diagonal 2-norm to its diagonal entry.
    coupling: float
    #: Whether every row's largest entry is on the diagonal.
    diagonal_leads: bool
    largest: float = 1.0
    largest_off_diagonal: float = 1.0
    #: Whether a few entries make up most rows.
    is_sparse: bool = False
    #: For Cholesky: whether A differs from its Hermitian part by more than float64's rounding.
    is_asymmetric: bool = False
    #: As ``forecast.py`` defines it, once a failed attempt has shown it.
    hardness: float = 0.0
    #: For a definite A: whether a minor of order two suggests that float32 cannot factor it.
    has_near_rows: bool = False

    def rounded(self) -> "Profile":
        """Returns what a plan goes by, to one digit, so that similar matrices share their plan."""
        coupling, hardness = float(f"{min(self.coupling, 1e3):.0e}"), float(f"{self.hardness:.0e}")
        kind = self.is_sparse, self.is_asymmetric
        return Profile(coupling, self.diagonal_leads, 1.0, 1.0, *kind, hardness, self.has_near_rows)


class Approach(NamedTuple):
    """One way to factor, as far as its cost depends on it."""

    precision: Precision
    #: Whether it is the blocked algorithm, and not a library's.
    is_blocked: bool
    pivots: bool


#: What setting up a blocked factorization takes on the host.
_BLOCKED_SECONDS = 0.4e-3
#: The bounds on the vectors that a GPU refines by itself, and the float64 time that a product of A
#: with them may take. Any more are quicker in the host's loop, which uses the library's products.
FEWEST_PROGRAM_VECTORS, MOST_PROGRAM_VECTORS, _PROGRAM_PRODUCT_SECONDS = 4, 129, 13e-6
#: What that loop adds to a solve.
_HOST_LOOP_SECONDS = 1.2e-3
#: Up to this order, one launch of the small route serves better than a program.
_LARGEST_WITHOUT_PROGRAM = 576
#: At these orders, Cholesky on float64 tiles beats that launch. It takes at most a seventh longer
#: than fp16x2, which on a hard matrix would fail and take five times as long.
_ORDERS_OF_FLOAT64_CHOLESKY = range(449, 1921)
#: Up to this order, tiles make the updates in float64, and Cholesky on them beats digits. Past it,
#: cuBLAS's quicker products make up for the host's time to call them.
LARGEST_IN_TILES = 4608
#: The bytes a second of the bus, and of the host's memory.
HOST_LINK, _HOST_MEMORY = 25e9, 80e9
#: The host multiplies its own A with up to this many vectors sooner than it would send it.
MOST_HOST_VECTORS = 4
#: What the collectives of both triangular solves add for each column, across ranks.
_SWEEP_SECONDS = 0.15e-6
#: Products with fewer right-hand sides or multiplications do not repay cutting A into digits.
_FEWEST_COLUMNS_IN_DIGITS, _FEWEST_PRODUCTS_IN_DIGITS = 256, 2**32
#: With fewer bytes than this, A is copied to the GPU without a look at the free memory.
SMALLEST_LEFT_ON_HOST = 64 << 20
#: A matrix that stays on the host comes to the GPU in strips of up to this size.
STRIP_BYTES = 128 << 20
#: The room for GMRES's two bases.
BASIS_BYTES = 512 << 20
#: What launches and read-backs add to any solve on a GPU.
_GPU_CALL_SECONDS = 1.5e-3


def has_block_scaling(device: DeviceInfo) -> bool:
    """Tells whether the library has block-scaled kernels for this GPU."""
    return device.rates.mxfp8 > 0


def narrows_digits(device: DeviceInfo) -> bool:
    """Tells whether int8x3 takes a float32 work array, as it does where float64 is slow."""
    rate = device.rates
    return rate.int8 > 0 and 8 * rate.fp64 < rate.fp32


def has_clusters(device: DeviceInfo) -> bool:
    """Tells whether the panel's blocks can exchange pivots through their shared memory."""
    return device.capability[0] in (9, 10)


def has_float64_tiles(device: DeviceInfo) -> bool:
    """Tells whether the GPU is a Hopper, whose float64 tensor cores gpu/tiles.py is made for."""
    return device.capability == (9, 0) and not device.kernel_problem


def program_vectors(device: DeviceInfo, n: int, is_complex: bool) -> int:
    """Returns the most right-hand sides, with the probe, that a GPU refines by itself."""
    operations = (8 if is_complex else 2) * round_up(n, 128) ** 2
    affordable = int(_PROGRAM_PRODUCT_SECONDS * device.rates.fp64 / operations)
    return min(max(affordable, FEWEST_PROGRAM_VECTORS), MOST_PROGRAM_VECTORS)


def has_few_columns(device: DeviceInfo, problem: Problem) -> bool:
    """Tells whether a program can take all of b, and the probe."""
    return problem.columns < program_vectors(device, problem.n, problem.is_complex)


def prefers_float64(device: DeviceInfo, problem: Problem, is_hard: bool = False) -> bool:
    """Tells whether blocked Cholesky should be in float64, which no rounding can make fail."""
    fits = problem.n <= LARGEST_IN_TILES if is_hard else problem.n in _ORDERS_OF_FLOAT64_CHOLESKY
    is_small = fits and has_few_columns(device, problem)
    return is_small and problem.is_positive and not problem.is_complex and has_float64_tiles(device)


@functools.cache
def update_rate(device: DeviceInfo, precision: Precision) -> float:
    """Returns the operations a second of a precision's updates. Widened ones run as fp16 does."""
    rate, storage = device.rates, precision.storage
    if storage is None or not device.has_tensor_cores:  # a library's product, or a twin's
        return rate.fp32 if precision is FP32 else 1.2 * rate.fp64
    if storage.is_digits:  # scaling the sums of every panel takes time of its own
        return rate.int8 / storage.products / (1.14 if storage.scale_block else 1)
    native = {"e4m3": rate.fp8, "mxfp8": rate.mxfp8, "nvfp4": rate.nvfp4}
    return (native.get(storage.dtype) or rate.fp16) / storage.products


def widens_solves(device: DeviceInfo, precision: Precision, pivots: bool) -> bool:
    """Tells whether to apply float32 factors in float64, which kernels/substitute.cuh explains.

    It takes a little longer where float64 is fast. An A that needs no pivoting seldom gains.
    """
    return pivots and not precision.is_wide and device.rates.fp64 > device.rates.fp32 / 3


def block_reals(reals: int, precision: Precision) -> int:
    """Chooses the K of trailing updates, for a matrix with ``reals`` real numbers in a row.

    A larger one hides the traffic of C, but the panels' own, slower updates grow with it.
    """
    if precision.storage is None:
        return 512 if reals <= 12288 else 1024
    if reals <= 6144:
        return 512
    return 1024 if reals <= 12288 or precision.storage.planes > 1 else 2048


def panel_seconds(device: DeviceInfo, rows: float, is_wide: bool, shortlists: bool) -> float:
    """Returns the time of a search in a panel of real numbers: on one SM, or else on 16."""
    columns = 64 if is_wide else 128
    if shortlists:
        arithmetic = 2 * columns**3 / (device.rates.fp64 / device.sm_count) if is_wide else 0
        return 15e-6 + columns * 0.3e-6 + arithmetic
    column = (0.8e-6 if has_clusters(device) else 2.5e-6) + rows * 60e-12
    if is_wide:
        column = 1.15 * column + rows * columns / (16 * device.rates.fp64 / device.sm_count)
    return columns * column


@functools.lru_cache(maxsize=256)
def factor_seconds(device: DeviceInfo, problem: Problem, approach: Approach) -> float:
    precision, is_blocked, pivots = approach
    n, reals, rate = problem.n, 1 + problem.is_complex, device.rates
    share = 1 / 2 if problem.is_positive else 1
    operations = share * 2 / 3 * n**3 * reals**2 / (problem.ranks or 1)
    if not is_blocked:
        latency = min(2.5e-6 + n * 1.2e-10, 5e-6)
        if not device.is_gpu:  # it stands for the panels, which few of the threads share
            latency = n * (8e-9 if precision.is_wide else 5e-9)
        latency *= 1 if pivots else 0.15
        return operations / (rate.fp64 if precision.is_wide else rate.fp32) + n * latency
    columns = 64 if precision.is_wide else 128
    storage = precision.storage
    # Borders, swaps and the updates within a block.
    column = (0.45e-6 if not precision.is_wide else 1.1e-6 if storage else 0.7e-6) * reals
    # Cholesky has one side to solve for and to pack.
    column *= 0.55 if problem.is_positive and storage and precision.is_wide else 1
    if pivots:
        column += panel_seconds(device, n / 2, precision.is_wide, True) / columns + 0.15e-6
    # Cholesky's slabs fill the GPU less well than LU's squares do.
    operations *= 1.3 if problem.is_positive and storage else 1
    seconds = operations / update_rate(device, precision) + n * column + _BLOCKED_SECONDS
    if precision.is_wide:
        seconds += share * n**2 * columns * reals / rate.fp64 + _BLOCKED_SECONDS
    return seconds


@functools.lru_cache(maxsize=256)
def step_seconds(device: DeviceInfo, problem: Problem, approach: Approach) -> float:
    """Returns the time of a step: a product with A and two triangular solves, with the probe."""
    rate, reals, is_wide = device.rates, 1 + problem.is_complex, approach.precision.is_wide
    elements, columns = problem.n**2 * reals / (problem.ranks or 1), problem.columns + 1
    solving = 1.5 / rate.fp64 if is_wide else 2 / rate.fp32
    arithmetic = 2 * elements * reals * columns * (1 / rate.fp64 + solving)
    # A CPU's triangular solves for a few vectors get the bandwidth of two threads at most.
    factor_bytes = (8 if is_wide else 4) * (1 if device.is_gpu else max(device.sm_count / 2, 1))
    seconds = max((8 + factor_bytes) * elements / rate.bandwidth, arithmetic)
    if problem.is_streamed:
        # Good factors leave only residuals to do, and those are the GPU's.
        is_on_host = columns <= MOST_HOST_VECTORS and not is_wide
        seconds += 8 * elements / (_HOST_MEMORY if is_on_host else HOST_LINK)
    if (problem.ranks or 1) > 1:
        seconds += problem.n * reals * _SWEEP_SECONDS
    if not device.is_gpu:
        return seconds + 0.25e-3
    if approach.precision is FP32 and not approach.is_blocked:
        # Its triangles are widened a block of rows at a time, for the library's float64 solves.
        seconds += 20 * elements / rate.bandwidth
    of_library = 0 if approach.is_blocked else 0.3e-6 if problem.is_positive else 0.15e-6
    return seconds + 0.15e-3 + problem.n * of_library


def _gain(n: int, precision: Precision, profile: Profile) -> float:
    """Predicts the factor by which a step of refinement reduces the error."""
    gain = precision.roundoff * profile.coupling * max(profile.coupling, 1) / 6
    if precision.is_general:
        # With pivoting, the diagonal no longer says anything.
        roundoff = precision.roundoff if precision.is_wide else max(precision.roundoff, 2.0**-22)
        gain = min(gain, 0.6 * n * roundoff, math.inf if precision is NARROW_DIGITS else 5e-3)
    return max(gain, precision.roundoff * profile.hardness, 1e-8 if precision.is_wide else 2e-5)


def expected_steps(n: int, precision: Precision, profile: Profile) -> float:
    """Predicts the steps of GMRES from what is known of the matrix."""
    gain = _gain(n, precision, profile)
    return math.inf if gain > 0.2 else round(-16 / math.log10(gain))


def is_stationary(n: int, precision: Precision, profile: Profile) -> bool:
    """Tells whether digits are so good that plain refinement takes fewer passes than GMRES."""
    return precision.is_wide and precision is not FP64 and _gain(n, precision, profile) < 1e-4


def refinement_seconds(
    device: DeviceInfo, problem: Problem, approach: Approach, profile: Profile
) -> float:
    """Returns the time of one solve with factors at hand."""
    n, precision, steps = problem.n, approach.precision, 2.0
    gain = _gain(n, precision, profile)
    if problem.is_positive and precision in DIGITS and gain > 0.03:
        return math.inf  # rounding would break definiteness
    if is_stationary(n, precision, profile):
        # Where pivoting is needed, the factors are about two decades larger than A.
        growth = 2 if approach.pivots else 0
        decades_left = 16 + math.log10(precision.roundoff) + growth
        steps = 1 + math.ceil(decades_left / (-math.log10(gain) - growth))
    elif precision is not FP64:
        steps += expected_steps(n, precision, profile)
    if steps == 2 and (choices := correction_digits(device, problem, approach)):
        # The second step takes four digits after the best factors, and five after others.
        digits = DIGITS[1 if precision.roundoff <= DIGITS[-1].roundoff else 2]
        if digits in choices:
            steps = 1 + update_rate(device, FP64) / update_rate(device, digits)
    return steps * step_seconds(device, problem, approach)


@functools.lru_cache(maxsize=256)
def correction_digits(
    device: DeviceInfo, problem: Problem, approach: Approach
) -> tuple[Precision, ...]:
    """Lists the digits in which a small correction would be clearly quicker than in float64."""
    is_at_hand = not (problem.is_complex or problem.is_streamed or problem.ranks)
    columns, products = problem.columns, problem.columns * problem.n**2
    is_large = columns >= _FEWEST_COLUMNS_IN_DIGITS and products >= _FEWEST_PRODUCTS_IN_DIGITS
    is_suited = approach.is_blocked and approach.precision.is_wide and not device.kernel_problem
    if not (is_at_hand and is_large and is_suited):
        return ()
    least = 1.3 * update_rate(device, FP64)
    return tuple(each for each in DIGITS[:3] if update_rate(device, each) > least)


def first_run(
    device: DeviceInfo, problem: Problem, approach: Approach, profile: Profile, tol: float | None
) -> int:
    """Returns the steps to queue before a read-back: several, if one too many costs little."""
    seconds = step_seconds(device, problem, approach) if device.is_gpu else math.inf
    if approach.precision is FP64 or is_stationary(problem.n, approach.precision, profile):
        # A matrix that needs pivoting nearly always needs a second step.
        is_cheap = seconds < 0.6e-3 or correction_digits(device, problem, approach)
        return 2 if not tol and (is_cheap or approach.pivots) else 1
    if seconds > 2.5e-3 or (tol or 0) > 1e-12:
        return 1
    expected = expected_steps(problem.n, approach.precision, profile)
    return int(min(expected, 5) if seconds < 0.6e-3 and not tol else min(max(expected - 2, 1), 3))


def suits_program(device: DeviceInfo, problem: Problem) -> bool:
    """Tells whether a GPU would refine by itself on blocked factors, which are worth compiling."""
    is_at_hand = device.is_gpu and not (
        device.kernel_problem or problem.is_streamed or problem.ranks
    )
    is_large = problem.n > _LARGEST_WITHOUT_PROGRAM or prefers_float64(device, problem)
    return is_at_hand and is_large and has_few_columns(device, problem)


def solve_seconds(
    device: DeviceInfo, problem: Problem, approach: Approach, profile: Profile
) -> float:
    """Returns the time to factor, and to refine for every solve."""
    refining = refinement_seconds(device, problem, approach, profile)
    if not approach.is_blocked and suits_program(device, problem):
        refining += _HOST_LOOP_SECONDS
    return factor_seconds(device, problem, approach) + problem.solves * refining


def transfer_seconds(problem: Problem) -> float:
    """Returns what a host matrix pays for a solve on a GPU: the copies, and the launches."""
    elements = problem.n * (problem.n + 2 * problem.columns) * (1 + problem.is_complex)
    return 8 * elements / HOST_LINK + _GPU_CALL_SECONDS


def scratch_bytes(n: int, is_complex: bool) -> int:
    """Returns a bound on the packed operands and the scratch of a blocked factorization."""
    return 25_000 * n * (1 + is_complex)
