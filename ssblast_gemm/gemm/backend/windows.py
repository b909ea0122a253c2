"""Prepares many products on windows of the same three matrices, for a blocked factorization."""

from __future__ import annotations

from ctypes import Structure
from typing import NamedTuple

from ssblast_gemm.gemm.backend.geometry import plan_launch
from ssblast_gemm.gemm.backend.prepared import load_with_params, prepare_launch
from ssblast_gemm.gemm.descriptors.operands import DIGIT_K_MULTIPLE, DIGIT_TYPES, Arguments, Window
from ssblast_gemm.gemm.descriptors.params import set_window
from ssblast_gemm.gemm.descriptors.records import GemmDesc, KernelDesc, LaunchSpec
from ssblast_gemm.gemm.formats.table import SCALE_TILE_ROWS
from ssblast_gemm.gemm.selection.cost_model import Limits, select_for_class
from ssblast_gemm.gemm.selection.targets import Target
from ssblast_gemm.runtime import Kernel, Launch

#: TMA stores whole boxes of C, and loads whole stages of K, of up to these sizes. The kernels with
#: the longest stages can stop halfway through one.
_BOX, _STAGE = 32, 256


class PreparedWindow(NamedTuple):
    """The name of a product's kernel, and its one launch."""

    name: str
    launch: Launch


class WindowedGemm:
    """A source of launches for C = alpha * A @ B.T + beta * C, each on a window of the matrices.

    The tensor maps cover the whole matrices, so each kernel's are encoded only once. The kernels
    are the core ones of ``catalog.sources_for``, and nothing is allocated.
    """

    def __init__(self, device: int, target: Target, desc: GemmDesc, arguments: Arguments) -> None:
        """Takes the whole matrices. ``target`` must come from ``checked_target``."""
        desc.check(arguments)
        self._device, self._target, self._desc, self._arguments = device, target, desc, arguments
        self._start_multiple = SCALE_TILE_ROWS if arguments.a.microscales else _BOX
        self._k_multiple = DIGIT_K_MULTIPLE if desc.dtype in DIGIT_TYPES else _STAGE
        self._loaded: dict[KernelDesc, tuple[Kernel, Structure]] = {}

    def prepare(
        self,
        rows: range,
        columns: range,
        inner: range,
        sm_limit: int = 0,
        overlap: bool = False,
        *,
        spec: LaunchSpec | None = None,
    ) -> PreparedWindow:
        """Readies the product on one window, which must not be empty.

        Args:
            rows, columns, inner: The window. See ``_is_aligned`` for where its edges may lie.
            sm_limit: From sm_90, leave all SMs but this many free.
            overlap: From sm_90, start as soon as the previous kernel on the stream allows it,
                without waiting for its results. Later work waits for both.
            spec: The launch to check or time, in place of the cost model's choice. It must neither
                swap the operands nor use a workspace.
        """
        window = Window(rows, columns, inner)
        if not self._is_aligned(window):
            raise ValueError(f"{window} of {self._desc} is not aligned")
        whole, target, limits = self._desc, self._target, Limits(core=True, sm_limit=sm_limit)
        desc = whole.with_shape(len(rows), len(columns), len(inner))
        plan = plan_launch(spec or select_for_class(desc, target, limits), desc, target, limits)
        loaded = self._loaded.get(plan.kernel)
        if loaded is None:
            loaded = load_with_params(self._device, plan._replace(desc=whole), self._arguments)
            self._loaded[plan.kernel] = loaded
        kernel, params = loaded
        set_window(params, window, plan.schedule, overlap)
        return PreparedWindow(kernel.name, prepare_launch(kernel, params, plan))

    def _is_aligned(self, window: Window) -> bool:
        """Tells whether TMA keeps within the window. It knows only the edges of the matrices."""
        whole = self._desc
        rows, columns, inner = window
        return (
            (rows.start | columns.start) % self._start_multiple == 0
            and inner.start % self._k_multiple == 0
            and (rows.stop % _BOX == 0 or rows.stop == whole.m)
            and (columns.stop % _BOX == 0 or columns.stop == whole.n)
            and (inner.stop % (_STAGE // 2) == 0 or inner.stop == whole.k)
        )
