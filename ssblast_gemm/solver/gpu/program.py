"""A whole attempt on a GPU, from the scales to the verdict, of which the host decides nothing."""

from __future__ import annotations

import struct
from typing import Any

import torch

from ssblast_gemm.runtime import Launch, current_stream
from ssblast_gemm.solver.factor.blocked import BlockedAlgorithm, Job
from ssblast_gemm.solver.factor.make import work_layout
from ssblast_gemm.solver.gpu.operations import GpuOperations
from ssblast_gemm.solver.gpu.passes import GpuPasses
from ssblast_gemm.solver.gpu.rounds import Rounds, Shape
from ssblast_gemm.solver.matrix.equilibrate import Scales
from ssblast_gemm.solver.matrix.matrix import Matrix
from ssblast_gemm.solver.matrix.scaled import Scaled
from ssblast_gemm.solver.matrix.survey import SURVEYED
from ssblast_gemm.solver.planning.costs import Approach


class Program:
    """Scales, surveys and factors A as it is made, and can do so again for another matrix.

    It only queues work. It holds all the memory that its launches use, but not A. The launches that
    factor depend on the padded order alone, so neighbouring orders share them.
    """

    def __init__(self, matrix: Matrix, scales: Scales, job: Job) -> None:
        assert matrix.gpu is not None
        self._device, self._scaling = matrix.gpu, scales
        self._approach = Approach(job.precision, True, job.method.searches)
        self._is_hermitian = job.method.is_hermitian
        self._layout = size, end, _ = work_layout(matrix, self._approach)
        self._work = matrix.allocate(size, size, job.precision)
        #: The survey's figures, which begin with the row sums that the looks at the pivots read.
        self._figures = self._work.new_empty(SURVEYED * size, dtype=torch.float64)
        passes = self._survey(matrix)

        job = job._replace(row_sums=self._figures[:size], end=end)
        operations = GpuOperations(self._device, self._work, job, {})
        algorithm = BlockedAlgorithm(operations, job)
        last_look = algorithm.run()
        self.factors, self.looks = operations.factors(last_look), [*algorithm.looks, last_look]
        self._factoring = operations.steps
        self.can_repeat = operations.records_all and scales is not Scales.BLIND
        # Any other has no more use for the scratch, of which this is a view.
        self._scratch = [operations.order] if self.can_repeat else []
        self._compare_mirrors(matrix.entries, passes)

    @property
    def arrays(self) -> list[torch.Tensor]:
        """All that it holds of any size."""
        return [*self.factors.arrays, *self._scratch, self._figures, *self._held]

    def _survey(self, matrix: Matrix) -> GpuPasses:
        """Queues the passes that fill the work array. Returns what records the launches on A."""
        a, scales = matrix.entries, self._scaling
        assert isinstance(matrix.passes, GpuPasses)
        self._on_a: list[Launch] = []
        self._address, limit = a.data_ptr(), matrix.passes.largest_exponent
        passes = GpuPasses(self._device, a.is_complex(), limit, self._on_a)
        #: What only those launches refer to, and the survey that has come before a balancing.
        self._held: list[torch.Tensor] = []
        self.first_survey = self._roots = None
        if scales is Scales.DIAGONAL:
            scaled, exponents, self._roots = passes.scale_by_diagonal(a)
        elif scales is Scales.BLIND:
            scaled, exponents = passes.scale_rows(a)
            scaled = passes.balance(scaled, exponents.clamp_(-limit, limit))  # as the scales are
        else:
            scaled, exponents = passes.guess_row_scales(a) or passes.scale_rows(a)
        if scales is Scales.BALANCED:
            self.first_survey = passes.queue_survey(scaled, exponents, None, self._figures)
            self._held.append(scaled.rows)
            scaled = passes.balance(scaled, exponents)
        passes.pad(self._work, matrix.n)
        self._summary = passes.queue_survey(scaled, exponents, self._work, self._figures)
        self._scales, self._exponents = scaled[1:], exponents
        self._held.append(scaled.rows)
        self._before_factoring = len(self._on_a)
        return passes

    def _compare_mirrors(self, a: torch.Tensor, passes: GpuPasses) -> None:
        """Measures the asymmetry. It comes last, as the factorization hides the host's time."""
        self._asymmetry = None
        if self._is_hermitian:
            if self._roots is None:
                _, unused, self._roots = passes.scale_by_diagonal(a)
                self._held.append(unused)
            self._asymmetry = passes.asymmetry(a, self._roots)

    def rounds(self, a: torch.Tensor, shape: Shape, **known: Any) -> Rounds:
        """Returns a refinement on the factors, which takes A's figures from the device."""
        rows = self._exponents.data_ptr()
        sides = rows, rows + self._exponents.nbytes // 2
        return Rounds(
            shape,
            Scaled(a, *self._scales),
            self.factors,
            row_exponents=sides[shape.transposed],
            column_exponents=sides[not shape.transposed],
            survey=self._summary.data_ptr(),
            asymmetry=None if self._asymmetry is None else self._asymmetry.data_ptr(),
            **known,
        )

    def fits(self, matrix: Matrix) -> bool:
        """Tells whether a matrix of the same type is padded to this program's order."""
        return work_layout(matrix, self._approach) == self._layout

    def repeat_for_neighbour(self, matrix: Matrix) -> None:
        """Queues it all again, for any matrix that fits. Earlier rounds are then of no use."""
        passes, stream = self._survey(matrix), current_stream(self._device)
        for step in self._factoring:
            step(stream)
        self._compare_mirrors(matrix.entries, passes)

    def repeat(self, a: torch.Tensor, rounds: Rounds) -> None:
        """Queues it all again, for an A of the same shape and strides, which ``rounds`` get too."""
        if (address := a.data_ptr()) != self._address:
            old, new = (struct.pack("P", each) for each in (self._address, address))

            def moved(launch: Launch) -> Launch:
                # A kernel that reads A has its address as the first field of its argument.
                reads_a = launch.params.startswith(old)
                return launch.with_params(new + launch.params[len(new) :]) if reads_a else launch

            self._on_a, self._address = list(map(moved, self._on_a)), address
            rounds.move(moved)
        stream, first = current_stream(self._device), self._before_factoring
        for step in (*self._on_a[:first], *self._factoring, *self._on_a[first:]):
            step(stream)
