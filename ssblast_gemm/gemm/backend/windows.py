"""Many products on windows of the same three matrices, as a blocked factorization makes them."""

from __future__ import annotations

from ctypes import Structure

from ssblast_gemm.gemm.backend.geometry import plan_launch
from ssblast_gemm.gemm.backend.prepared import PreparedGemm, load_with_params, prepare_launch
from ssblast_gemm.gemm.descriptors.operands import Operand, Output
from ssblast_gemm.gemm.descriptors.params import set_window
from ssblast_gemm.gemm.descriptors.records import GemmDesc, KernelDesc
from ssblast_gemm.gemm.selection.cost_model import Limits, select_for_class
from ssblast_gemm.gemm.selection.targets import Target
from ssblast_gemm.runtime import Kernel

#: TMA stores whole boxes of C, and loads whole stages of K, of up to these sizes. The kernels with
#: the longest stages can stop halfway through one.
_BOX, _STAGE = 32, 256
#: Block scales are stored in tiles of this many rows.
_SCALE_ROWS = 128


class WindowedGemm:
    """C[rows, columns] = alpha * A[rows, inner] @ B[columns, inner].T + beta * C[rows, columns].

    The tensor maps cover the whole matrices, so each kernel's are encoded only once. The kernels
    are those of ``catalog.core_sources``, and nothing is allocated.
    """

    def __init__(
        self,
        device: int,
        target: Target,
        desc: GemmDesc,
        a: Operand,
        b: Operand,
        c: Output,
        alpha: float,
        beta: float,
    ) -> None:
        """``target`` must come from ``checked_target``."""
        desc.check(a, b)
        self._device, self._target, self._desc = device, target, desc
        self._arguments = a, b, c, alpha, beta
        self._start_multiple = _SCALE_ROWS if a.microscales else _BOX
        self._loaded: dict[KernelDesc, tuple[Kernel, Structure]] = {}

    def prepare(
        self, rows: range, columns: range, inner: range, sm_limit: int = 0, overlap: bool = False
    ) -> PreparedGemm:
        """The cost model's launch for one window, which must not be empty.

        Args:
            rows, columns, inner: The window. See ``_is_aligned`` for where its edges may lie.
            sm_limit: From sm_90, leave all SMs but this many free.
            overlap: From sm_90, start as soon as the previous kernel on the stream allows it,
                without waiting for its results. Later work waits for both.
        """
        if not self._is_aligned(rows, columns, inner):
            raise ValueError(f"the window {rows, columns, inner} of {self._desc} is not aligned")
        whole, target, limits = self._desc, self._target, Limits(core=True, sm_limit=sm_limit)
        desc = GemmDesc(whole.dtype, len(rows), len(columns), len(inner), *whole[4:])
        plan = plan_launch(select_for_class(desc, target, limits), desc, target, limits)
        loaded = self._loaded.get(plan.kernel)
        if loaded is None:
            loaded = load_with_params(self._device, plan._replace(desc=whole), *self._arguments)
            self._loaded[plan.kernel] = loaded
        kernel, params = loaded
        set_window(params, rows, columns, inner, plan.schedule, overlap)
        return PreparedGemm(kernel.name, prepare_launch(kernel, params, plan))

    def _is_aligned(self, rows: range, columns: range, inner: range) -> bool:
        """TMA stops at the edges of the matrices, but knows nothing of the window's."""
        whole = self._desc
        return (
            (rows.start | columns.start) % self._start_multiple == 0
            and inner.start % _STAGE == 0
            and (rows.stop % _BOX == 0 or rows.stop == whole.m)
            and (columns.stop % _BOX == 0 or columns.stop == whole.n)
            and (inner.stop % (_STAGE // 2) == 0 or inner.stop == whole.k)
        )
