"""What a solve has come to: its codes, the one table of limits, and the judge.

kernels/status.cuh is the same judge on the device. Only report.py turns any of this into words.
"""

import enum
import functools
import math
from typing import Any, NamedTuple

import numpy as np

UNIT_ROUNDOFF = 2.0**-53
#: A number, or an array of them with one for each member or column.
Figure = Any


class Code(enum.IntEnum):
    """What is known of a member's x. Where several codes apply, the last is given."""

    FINE = 0
    #: These factors cannot tell, so better ones must decide. No caller sees this code.
    UNSURE = 1
    # x stands, with a warning.
    UNDETERMINED = 2
    UNSETTLED = 3
    UNDERFLOWS = 4
    MISSES_BOUND = 5
    NEARLY_SINGULAR = 6
    PIVOTS_GREW = 7
    # There is no x. The judge gives only the first of these.
    OVERFLOWS = 8
    SINGULAR = 9
    PIVOTS_OVERFLOW = 10
    NOT_DEFINITE = 11
    DIAGONAL_NOT_POSITIVE = 12
    OFF_DIAGONAL_TOO_LARGE = 13
    NOT_HERMITIAN = 14
    A_NOT_FINITE = 15
    B_NOT_FINITE = 16
    # The whole call fails, whatever ``singular`` says.
    NOT_CONVERGED = 17
    CHANGED = 18
    # Only for least squares: a warning, and an error.
    RANK_DEFICIENT = 19
    NO_DERIVATIVE = 20
    #: Only for a derivative of a determinant: a warning.
    UNSURE_COFACTORS = 21

    def is_lost(self, gives_nan: bool) -> bool:
        """Tells whether the member gets NaN under ``singular="nan"``, if that was asked for."""
        is_error = Code.OVERFLOWS <= self < Code.NOT_CONVERGED
        return gives_nan and (is_error or self is Code.NEARLY_SINGULAR)


class Cause(enum.Enum):
    """Why one attempt has ended, where another may succeed."""

    # While factoring.
    ZERO_PIVOT = enum.auto()
    PIVOT_OVERFLOWS = enum.auto()
    PIVOT_NOT_POSITIVE = enum.auto()
    LARGE_MULTIPLIER = enum.auto()
    GROWTH = enum.auto()
    DOOMED = enum.auto()
    # While refining.
    OUT_OF_STEPS = enum.auto()
    TOO_SLOW = enum.auto()
    STALLED = enum.auto()
    STALLED_COMPONENTWISE = enum.auto()
    NOT_FINITE = enum.auto()
    PROBE_STALLED = enum.auto()
    PROBE_TOO_SLOW = enum.auto()
    INDEFINITE = enum.auto()
    MAY_LACK_RANK = enum.auto()
    # Factors that had served.
    RESCALED = enum.auto()
    OUTGROWN = enum.auto()
    OVERSPENT = enum.auto()
    NO_CONTRACTION = enum.auto()
    INEXACT = enum.auto()
    SMALL_PIVOT = enum.auto()
    DETERMINANT_ERROR = enum.auto()


class Verdict(NamedTuple):
    """A code or a cause, with the figures that its message quotes."""

    code: Code | Cause
    figures: tuple[Any, ...] = ()


FINE = Verdict(Code.FINE)


class Breakdown(Exception):
    """Ends an attempt if its verdict has a ``Cause``, and a member's solve if it has a ``Code``."""

    def __init__(self, code: Code | Cause, *figures: Any, pivots: np.ndarray | None = None) -> None:
        super().__init__(code.name)
        self.verdict = Verdict(code, figures)
        #: The sizes of the pivots before the breakdown, if they are known.
        self.pivots = pivots


def check_finite(code: Code, largest: float) -> None:
    """Raises Breakdown for NaN or Inf, given a maximum over magnitudes in which NaN wins."""
    if not math.isfinite(largest):
        raise Breakdown(code, largest)


class Limits(NamedTuple):
    """The whole accuracy policy. A condition is ‖Â‖∞‖Â⁻¹‖∞, where Â is the scaled matrix."""

    # The judge's limits.

    #: The contract's ‖b − Ax‖∞ / (‖A‖∞‖x‖∞), which ``limits_for`` fills in.
    backward_error: float = 0.0
    #: ‖x − exact‖∞ / ‖x‖∞, in the caller's units.
    forward_error: float = 0.1
    #: A step of refinement that is a larger fraction of x shows that x has not settled.
    correction: float = 0.01
    #: From this condition, no digit of x can be trusted.
    condition: float = 2.0**52
    #: Rounding can bring a singular matrix's condition down to this. The probe's solution is then
    #: nearly a null vector, which a step of refinement changes by at least the second figure.
    rounded_condition: float = 2.0**46
    probe_correction: float = 0.25
    #: Pivots this many times Â's largest entry leave float64 factors with half of their digits.
    growth: float = 2.0**26
    smallest_x: float = 2.0**-1022

    # When to stop refining, and when an estimate is needed.

    #: Once the contract is met, refinement goes on while it halves max |r|ᵢ / (|A||x| + |b|)ᵢ.
    componentwise_goal: float = 2.0**-51
    #: Scales within this factor of each other are even. Under uneven column scales the largest
    #: entries of x may be the smallest of the scaled unknowns, which no norm speaks for.
    even_scales: float = 2.0**4
    #: The probe alone has been seen 2,000 times too hopeful about ‖Â⁻¹‖∞. Bounds allow for the
    #: first factor, and a condition over the second is estimated by Hager's method.
    probe_safety: float = 1e4
    rough_condition: float = 1e9
    #: An equation whose scaled terms are smaller may have lost its entry of b to underflow.
    smallest_terms: float = 2.0**-840
    #: A bound on what underflow takes from a scaled equation, as a fraction of the unknowns.
    underflow: float = 2.0**-1070
    #: For Cholesky, mirrored entries may differ by this much of √(aᵢᵢ aⱼⱼ).
    asymmetry: float = 1e-3

    # What factors in a low precision must show.

    #: Under uneven column scales, the componentwise error must come down to this.
    componentwise_error: float = 2.0**-40
    #: A singular matrix leaves |N(0, 1)| of the probe, so the probe's residual, with its rounding
    #: error, is about the chance that one would get this far. Each probe is refined to the goal or
    #: to that rounding error, and fails over the limit. More are drawn until the product of their
    #: chances is under the last figure.
    probe_goal: float = 5e-6
    probe_limit: float = 0.03
    singular_chance: float = 1e-5
    #: Stands for ``rough_condition`` once the probe's residual has shown that A is regular.
    regular_condition: float = 1e12
    #: Definiteness shows only within one Krylov space, which must take the probe this far.
    definite_residual: float = 1e-3

    #: The steps of plain refinement on the small route. Its residual has more digits than the
    #: backward error shows, so it is used at least once.
    fewest_steps: int = 2
    most_steps: int = 10

    # For the host alone: bands, updates, determinants, inverses and hopeless members.

    #: Stands for ``smallest_terms`` where the factors are solved in float32.
    smallest_float32_terms: float = 2.0**-40
    #: An earlier matrix's factors serve ``precondition`` if a step leaves this much of a residual.
    contraction: float = 0.1
    #: With more asymmetry than one rounding, Cholesky's factors are not those of A.
    rounded_asymmetry: float = 2.0**-52
    #: A smaller pivot may have lost digits to a poor scaling, which a matching would undo.
    small_pivot: float = 2.0**-14
    #: Factors M estimate A's determinant only while ‖AM⁻¹ − I‖_F is under this, and so many
    #: standard errors count as the estimate's error. Beyond, even its sign may be wrong.
    determinant_defect: float = 0.3
    standard_errors: float = 4
    #: No scaling can help if some z has |Az| ≤ this · |A||z|, by Oettli and Prager's theorem.
    null_residual: float = 2.0**-49
    #: Smaller entries of such a z, beside its largest, are zeros that rounding has spoilt.
    null_noise: float = 2.0**-36
    #: The determinant times the inverse gives the cofactors while the determinant's condition,
    #: which is Σ |aᵢⱼ (A⁻¹)ⱼᵢ|, is at most this for each row.
    determinant_condition: float = 2.0**12
    #: Cofactors from an SVD are in doubt if their error may be this much of the largest of them.
    #: Under scales within the second figure, such an error only shows that all are near zero.
    cofactor_error: float = 2.0**-20
    even_cofactor_scales: float = 2.0**16
    #: For a float32 result: a backward error at which x has all its digits up to a condition of
    #: 10⁶, and the fraction of a column's largest entry that its rounding may take.
    float32_error: float = 2.0**-44
    float32_loss: float = 2.0**-16
    #: With no more asymmetry than this, either triangle is as near the mean as Cholesky's errors.
    triangle_asymmetry: float = 2.0**-46
    #: A log-likelihood's gradient under ``atol`` may be off by ten times this measured error.
    gradient_error: float = 1e-4

    # Least squares.

    #: The contract's backward error as a fraction of ‖A‖_F, and the one to refine towards.
    least_squares_error: float = 2.0**-50
    least_squares_goal: float = 2.0**-52
    #: A 2-norm condition is taken to be at most this many times its estimate.
    rank_margin: float = 4.0


LIMITS = Limits()


class Pace(NamedTuple):
    """How refinement spends its steps, on the host and on the device. No verdict depends on it."""

    #: It goes on while a step divides the error by the first of these. Plain refinement on inexact
    #: factors needs the second, as GMRES can take over.
    least_gain: float = 2.0
    least_plain_gain: float = 16.0
    #: GMRES's first cycle aims at these fractions of one rounding, and of the probe's goal.
    first_aim: float = 1 / 4
    probe_aim: float = 1 / 1.5
    #: A later one aims at this fraction of what is still needed, within the two bounds.
    later_aim: float = 1 / 8
    tightest_aim: float = 1e-10
    loosest_aim: float = 0.1
    #: GMRES speeds up as it goes, so its present rate is given this many times the steps allowed.
    hope: float = 3.0


PACE = Pace()


def rounding_asymmetry(n: int) -> float:
    """Returns the largest |aᵢⱼ − conj(aⱼᵢ)| / √(aᵢᵢ aⱼⱼ) that rounding errors explain."""
    return max(n, 256) * 2.0**-51


@functools.lru_cache(maxsize=256)
def limits_for(
    n: int, tol: float | None, is_float32: bool = False, has_margin: bool = False
) -> Limits:
    """Returns the limits of the accuracy contract, or of ``tol`` in its place.

    With ``is_float32``, A must be regular to float32's precision.
    """
    limits = LIMITS._replace(backward_error=tol or max(math.sqrt(n), 4) * UNIT_ROUNDOFF)
    if tol:
        limits = limits._replace(componentwise_goal=math.inf, fewest_steps=1)
    if is_float32:
        rough = 2.0**23 / limits.probe_safety
        limits = limits._replace(condition=2.0**23, rough_condition=rough, regular_condition=rough)
    return with_margin(limits) if has_margin else limits


def with_margin(limits: Limits) -> Limits:
    """Tightens limits, so that what passes would pass on any route, however it is estimated."""
    return limits._replace(
        backward_error=limits.backward_error * (1 - 2.0**-15),  # the kernel measures to 19 bits
        forward_error=limits.forward_error / 2,
        condition=min(limits.condition, limits.rounded_condition) / 2,
        smallest_x=2.0**-900,
        underflow=2.0**-160,
        asymmetry=limits.asymmetry / 4,  # against a scaled diagonal of at least a quarter
    )


class Figures(NamedTuple):
    """What is measured of a solution. The defaults are those of a perfect one."""

    condition: Figure = 1.0
    #: A step of refinement on the probe's solution, as a fraction of it; 0 if none was taken.
    probe_correction: Figure = 0.0
    growth: Figure = 0.0
    backward_error: Figure = 0.0
    correction: Figure = 0.0
    #: An estimate of ‖x − exact‖∞ / ‖x‖∞, or a cheap bound that is within the limit.
    forward_error: Figure = 0.0
    #: What the forward error's estimate may have missed; see ``hidden_error``.
    hidden_error: Figure = 0.0
    #: ‖x‖∞; or 1 if b is zero.
    largest_x: Figure = 1.0


def hidden_error(bound: Figure, unit: Figure, factor_error: Figure) -> Figure:
    """Bounds the part of the forward error that an estimate from the factors cannot see.

    Factors give each row of Â⁻¹ only to ``factor_error`` times its norm, which is their roundoff
    times the condition. That matters where a tiny scaled unknown is a large entry of x: ``unit``
    is how much larger the scales can make it. ``bound`` is the cheap bound on the forward error.
    """
    return (unit > LIMITS.even_scales) * bound * factor_error


def judge(figures: Figures, limits: Limits) -> Figure:
    """Returns the code for the figures, or an array of codes. NaN fails every test."""
    is_steady = figures.probe_correction < limits.probe_correction
    is_regular = (figures.condition < limits.rounded_condition) | is_steady
    passes = (  # in the order of the codes, from UNSURE
        figures.hidden_error <= limits.forward_error,
        figures.forward_error <= limits.forward_error,
        figures.correction <= limits.correction,
        figures.largest_x >= limits.smallest_x,
        figures.backward_error <= limits.backward_error,
        is_regular & (figures.condition < limits.condition),
        figures.growth <= limits.growth,
        figures.largest_x < math.inf,
    )
    if np.ndarray not in map(type, passes):
        return len(passes) - passes[::-1].index(False) if not all(passes) else 0
    codes = np.zeros(np.broadcast_shapes(*map(np.shape, passes)), np.uint8)
    for code, has_passed in enumerate(passes, 1):
        np.copyto(codes, code, where=np.logical_not(has_passed))
    return codes


def verdict_on(figures: Figures, limits: Limits, failure: Verdict | None = None) -> Verdict:
    """Judges one solution. ``failure`` is why refinement has missed the bound, if it has."""
    if not (code := Code(judge(figures, limits))):
        return FINE
    quoted = {
        Code.UNDETERMINED: figures.forward_error,
        Code.UNSETTLED: figures.correction,
        Code.MISSES_BOUND: failure,
        Code.NEARLY_SINGULAR: 1 / figures.condition,
        Code.PIVOTS_GREW: figures.growth,
    }
    return Verdict(code, (quoted[code],)) if code in quoted else Verdict(code)


class Status:
    """The code of each member of a call, and of each copy of it that a stack of b makes."""

    def __init__(self, members: int, copies: int) -> None:
        self.codes = np.zeros((members, copies), np.uint8)
        #: Marks for the members and copies that get NaN.
        self.lost = np.zeros((members, copies), bool)
        #: The first member and copy that gets NaN, and the first that only gets a warning.
        self.first: dict[bool, tuple[int, int, Verdict]] = {}

    def note(
        self, verdict: Verdict, is_lost: bool, members: Any, copies: Any = slice(0, None)
    ) -> None:
        """Gives a verdict to members, in ascending order: to a slice of copies, or to one each."""
        if not len(members):
            return
        places, first = (members, copies), copies.start if isinstance(copies, slice) else copies[0]
        self.codes[places] = np.maximum(self.codes[places], verdict.code.value)
        self.lost[places] |= is_lost
        found = int(members[0]), int(first), verdict
        before = self.first.get(is_lost, found)
        self.first[is_lost] = min(before, found, key=lambda each: (*each[:2], -each[2].code.value))
