"""A whole attempt on a GPU, from the scales to the verdict, of which the host decides nothing."""

from __future__ import annotations

import struct
from typing import Any

import torch

from ssblast_gemm.runtime import Replay, current_stream
from ssblast_gemm.solver.factor.blocked import BlockedAlgorithm, Job
from ssblast_gemm.solver.factor.make import new_work
from ssblast_gemm.solver.gpu.operations import GpuOperations
from ssblast_gemm.solver.gpu.passes import GpuPasses
from ssblast_gemm.solver.gpu.rounds import Rounds, Shape
from ssblast_gemm.solver.matrix.equilibrate import Scales
from ssblast_gemm.solver.matrix.matrix import Matrix
from ssblast_gemm.solver.matrix.scaled import Scaled
from ssblast_gemm.solver.planning.costs import Approach


class Program:
    """Scales, surveys and factors A as it is made, and can do so again for another matrix.

    It only queues work. It holds all the memory that its launches use, but not A.
    """

    def __init__(self, matrix: Matrix, scales: Scales, job: Job) -> None:
        a, device = matrix.entries, matrix.gpu
        assert isinstance(matrix.passes, GpuPasses) and device is not None
        self._device, self._address = device, a.data_ptr()
        self._steps: list[Any] = []
        passes = GpuPasses(device, a.is_complex(), matrix.passes.largest_exponent, self._steps)
        #: What only the launches refer to, and the survey that has come before a balancing.
        self.arrays: list[torch.Tensor] = []
        self.first_survey = roots = None
        if scales is Scales.DIAGONAL:
            scaled, exponents, roots = passes.scale_by_diagonal(a)
        elif scales is Scales.BLIND:
            (scaled, exponents), limit = passes.scale_rows(a), passes.largest_exponent
            scaled = passes.balance(scaled, exponents.clamp_(-limit, limit))  # as the scales are
        else:
            scaled, exponents = passes.guess_row_scales(a) or passes.scale_rows(a)
        if scales is Scales.BALANCED:
            self.first_survey, row_sums = passes.queue_survey(scaled, exponents, None)
            self.arrays += scaled.rows, row_sums
            scaled = passes.balance(scaled, exponents)
        work = new_work(matrix, Approach(job.precision, True, job.method.searches), passes)
        self._survey, row_sums = passes.queue_survey(scaled, exponents, work)
        self._scales, self._exponents = scaled[1:], exponents

        job = job._replace(row_sums=row_sums)
        operations = GpuOperations(device, work, job, {})
        algorithm = BlockedAlgorithm(operations, job)
        last_look = algorithm.run()
        self.factors, self.looks = operations.factors(last_look), [*algorithm.looks, last_look]
        self._steps += operations.steps
        self.can_repeat = operations.records_all and scales is not Scales.BLIND
        if self.can_repeat:  # any other has no more use for the scratch
            self.arrays += *self.factors.arrays, operations.order, row_sums, scaled.rows

        # This comes last, as the factorization hides the time that the host takes for it.
        self._asymmetry = None
        if job.method.is_hermitian:
            if roots is None:
                _, unused, roots = passes.scale_by_diagonal(a)
                self.arrays.append(unused)
            self._asymmetry = passes.asymmetry(a, roots)
            self.arrays.append(roots)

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
            survey=self._survey.data_ptr(),
            asymmetry=None if self._asymmetry is None else self._asymmetry.data_ptr(),
            **known,
        )

    def repeat(self, a: torch.Tensor, rounds: Rounds) -> None:
        """Queues it all again, for an A of the same shape and strides, which ``rounds`` get too."""
        if (address := a.data_ptr()) != self._address:
            old, new = (struct.pack("P", each) for each in (self._address, address))

            def moved(step: Any) -> Any:
                # A kernel that reads A has its address as the first field of its argument.
                reads_a = not isinstance(step, Replay) and step.params.startswith(old)
                return step.with_params(new + step.params[len(new) :]) if reads_a else step

            self._steps, self._address = list(map(moved, self._steps)), address
            rounds.move(moved)
        stream = current_stream(self._device)
        for step in self._steps:
            step(stream)
