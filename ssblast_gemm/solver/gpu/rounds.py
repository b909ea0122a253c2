"""Refinement that steers and judges itself on the device, so that the host only queues rounds.

A round applies the factors to what each right-hand side asks for, multiplies by A, and lets
kernels/refinement/ decide what comes next. Once all are done, a round's kernels return at once.
"""

import ctypes
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from ssblast_gemm.runtime import Launch, Replay, current_stream, pinned
from ssblast_gemm.runtime.integers import round_up
from ssblast_gemm.solver.gpu import params, sources
from ssblast_gemm.solver.gpu.factors import GpuFactors
from ssblast_gemm.solver.gpu.passes import product_grid, vectors_in_pass
from ssblast_gemm.solver.matrix.passes import checksum_weights
from ssblast_gemm.solver.matrix.scaled import Scaled
from ssblast_gemm.solver.planning.ladder import Schedule
from ssblast_gemm.solver.refine.bands import band_limits
from ssblast_gemm.solver.refine.estimates import largest_of_probe, probe
from ssblast_gemm.solver.refine.loop import cycle_length
from ssblast_gemm.solver.status import (
    PACE,
    UNIT_ROUNDOFF,
    Code,
    Limits,
    rounding_asymmetry,
    with_margin,
)

#: The values of state.cuh's Stage.
_BEGIN, _TAKE_DIRECTIONS, _ADVANCE = range(3)
#: One block adds up the parts of a transposed product.
_MOST_SPLITS = 16
#: The rounds to queue after a look that finds work left, and the most to queue before the first.
_LATER_ROUNDS, _MOST_ROUNDS = 4, 14
#: The value of state.cuh's kDone.
_DONE = 3
_COLUMN_BYTES, _READING_BYTES = ctypes.sizeof(params.Column), ctypes.sizeof(params.Reading)


class Shape(NamedTuple):
    """All that the rounds depend on, besides the matrix and its factors."""

    #: The right-hand sides, without the probe.
    columns: int
    has_probe: bool
    transposed: bool
    #: Whether the first product also takes the matrix's checksum.
    takes_checksum: bool
    schedule: Schedule
    limits: Limits


@functools.cache
def _readings() -> pinned.HostBytes:
    return pinned.HostBytes()


@functools.lru_cache(maxsize=64)
def _template(shape: Shape, n: int, dtype: torch.dtype, splits: int, words: int) -> tuple[Any, int]:
    """Lays out the arena. Returns the arguments that hold no address, and the arena's size."""
    schedule, count, size = shape.schedule, shape.columns + shape.has_probe, dtype.itemsize
    vectors, real_vectors = count * n * size, count * n * 8
    room = 0 if schedule.is_plain else cycle_length(n, vectors) + 1
    squares = count * room * room * size
    sizes = {
        "columns": count * _COLUMN_BYTES,
        "history": count * sources.LONGEST_HISTORY * 8,
        "demand": 12,
        "progress": 4 * words,
        "request": vectors,
        "operand": vectors,
        "product": splits * vectors,
        "magnitudes": splits * real_vectors,
        "candidate": 2 * vectors,
        "doubts": real_vectors,
        "sizes": 72 * count,
        "basis": room * vectors,
        "directions": room * vectors,
        "coefficients": squares,
        "triangle": squares,
        "aims": 16 * count,
        "reductions": 8 * (4 + room) * count,
        "curvature": squares,
    }
    *starts, end = itertools.accumulate((round_up(each, 128) for each in sizes.values()), initial=0)
    arguments = params.RefinementParams(
        probe_largest=largest_of_probe(n, dtype),
        roundoff=schedule.roundoff,
        aim=max(schedule.tol or 0, UNIT_ROUNDOFF),
        rounding_asymmetry=rounding_asymmetry(n),
        places=params.Places(**dict(zip(sizes, starts, strict=True))),
        pace=params.PaceParams(*PACE),
        limits=params.limits_params(shape.limits),
        n=n,
        room=room,
        splits=splits,
        progress_words=words,
        has_probe=shape.has_probe,
        is_transposed=shape.transposed,
        is_exact=schedule.is_exact,
        is_plain=schedule.is_plain,
        checks_definiteness=schedule.checks_definiteness,
        most_steps=schedule.patience.steps,
        grace=schedule.patience.grace,
        look=schedule.run,
    )
    return arguments, end


class Rounds:
    """The workspace and the launches of one refinement. It may be run again, for another b."""

    def __init__(self, shape: Shape, scaled: Scaled, factors: GpuFactors, **known: Any) -> None:
        """``known`` are the fields of RefinementParams that tell of the matrix and its scales."""
        self.shape = shape
        matrix, device = scaled.matrix, factors.device
        n, dtype = matrix.shape[1], matrix.dtype
        self._count = count = shape.columns + shape.has_probe
        self._together = vectors_in_pass(count, dtype.is_complex)
        self._grid = product_grid(
            device, n, n, shape.transposed, count, self._together, _MOST_SPLITS
        )
        words = factors.substitution(count, False)[2]
        template, size = _template(shape, n, dtype, self._grid[1], words)
        self._arguments = p = type(template).from_buffer_copy(template)
        self._arena = matrix.new_empty(size, dtype=torch.uint8)
        #: The scaled right-hand sides, and their solutions.
        self.vectors = matrix.new_empty((2, count, n))
        #: The exponents that undo the scaling of the right-hand sides.
        self.shifts = matrix.new_empty((count, 1), dtype=torch.int64)
        #: The rows' checksums, as the first product has taken them.
        self.checksum = self.shifts.new_empty(n) if shape.takes_checksum else None
        self._probe = probe(n, dtype, matrix.device)
        #: All that the rounds hold of any size.
        self.arrays = self._arena, self.vectors
        arrays = *self.arrays, self.shifts, self._probe, self.checksum
        p.arena, p.scaled, p.shifts, p.probe, p.checksums = params.addresses(*arrays)
        p.band_terms, p.band_bits = band_limits(factors.real_bytes)
        for name, value in known.items():
            setattr(p, name, value)
        self._device = device
        self._field = field = sources.field(dtype.is_complex)
        self._steer = sources.kernel("steer_refinement", field).follow(device, p, count)
        self._conclude = sources.kernel("conclude_refinement", field).follow(device, p, count)
        places = (
            p.arena + each for each in (p.places.request, p.places.operand, p.places.progress)
        )
        self._substitute = functools.partial(factors.prepare, (count, n), list(places))
        self._round = [
            self._substitute(shape.transposed, self._demand("solves")),
            self._stage(_TAKE_DIRECTIONS),
            self._product(scaled, takes_checksum=False),
            self._stage(_ADVANCE),
        ]
        self._checking = self._product(scaled, True) if shape.takes_checksum else None
        self._runs: dict[int, Replay] = {}

    def _stage(self, stage: int) -> Launch:
        self._arguments.stage = stage
        return self._steer.with_params(self._arguments)

    def _demand(self, name: str) -> int:
        p = self._arguments
        return p.arena + p.places.demand + getattr(params.Demand, name).offset

    def _product(self, scaled: Scaled, takes_checksum: bool) -> Launch:
        arena, places, n = self._arguments.arena, self._arguments.places, self._arguments.n
        matrix, transposed = scaled.matrix, self.shape.transposed
        kernel, weights = sources.product(matrix.is_complex(), transposed, self._together, True), 0
        if takes_checksum:
            kernel = sources.checking_product(matrix.is_complex())
            weights = checksum_weights(n * matrix.itemsize // 8, matrix.device).data_ptr()
        arguments = params.ProductParams(
            matrix.data_ptr(),
            arena + places.operand,
            *params.addresses(*scaled.oriented(transposed)),
            arena + places.product,
            arena + places.magnitudes,
            weights,
            self._arguments.checksums,
            matrix.stride(0),
            n,
            n,
            self._count,
            self._demand("products"),
        )
        return kernel.follow(self._device, arguments, self._grid)

    def queue(self, b: torch.Tensor, rounds: int) -> torch.Tensor:
        """Queues that many rounds for b's contiguous rows. Returns the array that is to take x."""
        x, p, stream = torch.empty_like(b), self._arguments, current_stream(self._device)
        p.b, p.x = b.data_ptr(), x.data_ptr()
        self._stage(_BEGIN)(stream)
        if rounds not in self._runs:
            launches = self._round * rounds
            launches[2] = self._checking or launches[2]
            self._runs[rounds] = Replay(launches, plain_runs=3)
        self._runs[rounds](stream)
        return x

    def begin(self, b: torch.Tensor, steps: int) -> torch.Tensor:
        """Queues the rounds that so many steps take. A cycle of GMRES ends with one of its own."""
        return self.queue(b, min(steps + (not self.shape.schedule.is_plain), _MOST_ROUNDS))

    def read(self) -> Any:
        """Judges what there is, waits for the device, and returns state.cuh's Reading."""
        readings = _readings()
        self._arguments.reading = readings.address(_READING_BYTES)
        self.conclude()
        pinned.wait_for(self._device, current_stream(self._device))
        return params.Reading.from_buffer_copy(readings.bytes.data)

    def finish(self, reading: Any) -> list[Any]:
        """Goes on from a reading until all are done. Returns state.cuh's Column for each."""
        while any(each.phase != _DONE for each in reading.columns[: self._count]):
            Replay(self._round * _LATER_ROUNDS, plain_runs=1)(current_stream(self._device))
            reading = self.read()
        columns, shape = reading.columns[: self._count], self.shape
        is_unsure = max(each.code for each in columns) == Code.UNSURE
        if not (is_unsure and shape.has_probe and shape.schedule.is_exact):
            return columns
        # The estimates take the host several times as long, so it gets only the close calls.
        self._arguments.limits = params.limits_params(with_margin(shape.limits))
        self.estimate()
        reading = self.read()
        self._arguments.limits = params.limits_params(shape.limits)
        return reading.columns[: self._count]

    def move(self, moved: Callable[[Launch], Launch]) -> None:
        """Goes over to another A, given what turns a launch into one that reads it."""
        self._round, self._runs = list(map(moved, self._round)), {}

    def estimate(self) -> None:
        """Queues Hager's method, for the right-hand sides that the cheap bounds leave open."""
        stream, transposed = current_stream(self._device), self.shape.transposed
        demand = self._demand("estimates")
        solves = [self._substitute(each, demand) for each in (transposed, not transposed)]
        kernel = sources.kernel("estimate_errors", self._field)
        for turn in range(5):
            self._arguments.stage = turn
            kernel.follow(self._device, self._arguments, self._count)(stream)
            if turn < 4:
                solves[turn % 2](stream)

    def conclude(self) -> None:
        """Queues the step that writes x, and gives each right-hand side its code."""
        self._conclude.with_params(self._arguments)(current_stream(self._device))

    @property
    def codes(self) -> torch.Tensor:
        """The codes, on the device."""
        words = self._arena[: self._count * _COLUMN_BYTES].view(torch.int32)
        return words.view(self._count, -1)[:, params.Column.code.offset // 4]

    def history(self) -> np.ndarray:
        """Reads each right-hand side's error after each of its steps."""
        places = self._arguments.places
        found = self._arena[places.history : places.demand].numpy(force=True)
        return found.view(np.float64).reshape(self._count, -1)
