"""Plans a least-squares solve, whose ``Problem.n`` is A's shorter side and m the longer."""

import functools

from ssblast_gemm.detect import DeviceInfo
from ssblast_gemm.solver.planning import costs
from ssblast_gemm.solver.planning.costs import HOST_LINK, Problem
from ssblast_gemm.solver.planning.methods import GRAM, QR, SHIFTED_GRAM, SKETCH
from ssblast_gemm.solver.planning.plan import Patience, Rung, runs_kernels
from ssblast_gemm.solver.planning.precisions import DIGITS, FP32, FP64, PRECISIONS, Precision

#: A sketch has this many rows for each column.
SKETCH_ROWS = 2
#: Even a random matrix that is nearer to square is too hard for a narrow Gram matrix.
_LEAST_ASPECT = 1.25
#: With fewer rows for each column, the sketch's own QR would be a large part of the whole.
_LEAST_SKETCHED_ASPECT = 100
#: The passes over A that refinement takes on an easy matrix: from a float32 and a float64 sum.
_PASSES = (5.5, 2)
#: What the host adds to a pass on a GPU, and to a whole call.
_PASS_SECONDS, _CALL_SECONDS = 0.1e-3, 2e-3
#: What the library's Cholesky factor and its inverse add for each column, on a GPU.
_COLUMN_SECONDS = 0.4e-6
_PATIENT = Patience(steps=40, grace=3)


def working_bytes(m: int, n: int, columns: int, itemsize: int) -> int:
    """Bounds what all rungs but the last need beside A."""
    return (8 * n * n + 6 * m * (columns + 1)) * itemsize + 3 * costs.STRIP_BYTES


def _pass_seconds(device: DeviceInfo, m: int, problem: Problem) -> float:
    rate, reals = device.rates, 1 + problem.is_complex
    elements = m * problem.n * reals
    bandwidth = HOST_LINK if problem.is_streamed else rate.bandwidth
    arithmetic = 4 * elements * reals * (problem.columns + 1) / rate.fp64
    return max(8 * elements / bandwidth, arithmetic) + _PASS_SECONDS * device.is_gpu


def _seconds(device: DeviceInfo, m: int, problem: Problem, precision: Precision) -> float:
    """Predicts the time of the Gram matrix and of refinement, for an easy matrix."""
    width, rate = problem.n * (1 + problem.is_complex), costs.update_rate(device, precision)
    if precision.storage:  # unlike the library's, these products hardly split a long K
        rate *= min(1, (width / 128) ** 2 / device.sm_count)
    passes = _PASSES[precision.is_wide] + (precision is not FP64)
    factoring = _COLUMN_SECONDS * problem.n if device.is_gpu and precision.is_wide else 0
    return 1.25 * m * width**2 / rate + factoring + passes * _pass_seconds(device, m, problem)


def gpu_is_faster(gpu: DeviceInfo, cpu: DeviceInfo, m: int, problem: Problem) -> bool:
    """Tells whether a matrix on the host is solved sooner on the GPU, with its transfer."""
    sending = 8 * m * (problem.n + problem.columns) * (1 + problem.is_complex) / HOST_LINK
    on_gpu = min(_seconds(gpu, m, problem, each) for each in (FP32, FP64))
    return _CALL_SECONDS + sending + on_gpu < _seconds(cpu, m, problem, FP64)


@functools.lru_cache(maxsize=256)
def make_plan(
    device: DeviceInfo, m: int, problem: Problem, asked: Precision | None
) -> tuple[Rung, ...]:
    """Lists the rungs: Gram matrices in rising precisions, a sketch or a shift, and QR."""
    seconds = functools.partial(_seconds, device, m, problem)
    narrow = [PRECISIONS["fp16"], FP32] if runs_kernels(device) else [FP32] * device.is_gpu
    rungs = [Rung(FP64, (GRAM,), patience=_PATIENT)]
    if runs_kernels(device) and 1.3 * seconds(DIGITS[-1]) < seconds(FP64) and not asked:
        rungs.insert(0, Rung(DIGITS[-1], (GRAM,), patience=_PATIENT))
    if asked and asked is not FP64:
        rungs.insert(0, Rung(asked, (GRAM,), patience=_PATIENT))
    elif not asked and narrow and m >= _LEAST_ASPECT * problem.n:
        first, wide = min(narrow, key=seconds), seconds(rungs[0].precision)
        if seconds(first) < 0.9 * wide:
            # Go on for as long as starting again on the next rung would take.
            steps = min(max(round(wide / _pass_seconds(device, m, problem)), 8), _PATIENT.steps)
            rungs.insert(0, Rung(first, (GRAM,), patience=Patience(steps, grace=1)))
    if m >= _LEAST_SKETCHED_ASPECT * problem.n:
        rungs.append(Rung(FP64, (SKETCH,), patience=_PATIENT))
    elif device.is_gpu:  # on a CPU, QR takes no longer
        rungs.append(Rung(FP64, (SHIFTED_GRAM,), patience=_PATIENT))
    return *rungs, Rung(FP64, (QR,), patience=Patience(steps=4), decides=True, is_last=True)
