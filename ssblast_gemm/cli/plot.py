"""Draws a solve's convergence."""

import io
from pathlib import Path

import numpy as np

from ssblast_gemm.cli.files import FileError
from ssblast_gemm.solver import SolveReport

_FORMATS = ("png", "svg", "pdf")
_UNIT_ROUNDOFF = 2.0**-53


def image_format(path: Path) -> str:
    if (suffix := path.suffix.lower()[1:]) not in _FORMATS:
        raise FileError(f"{path}: a plot's name must end in .{', .'.join(_FORMATS)}")
    return suffix


def draw_history(report: SolveReport, path: Path) -> bytes:
    """Draws the backward error at each step, as the content of a file named `path`."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    history = np.array(report.history or [report.backward_error], dtype=float)
    # A logarithmic axis has no zero, so an exact residual is drawn at the foot, and labelled.
    foot = history[history > 0].min(initial=_UNIT_ROUNDOFF) / 10
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    steps = np.arange(1, len(history) + 1)
    axes.semilogy(steps, np.maximum(history, foot), marker="o", label=report.precision)
    if (exact := np.flatnonzero(history == 0)).size:
        axes.plot(steps[exact], np.full(exact.size, foot), "s", label="exactly zero")
    axes.axhline(_UNIT_ROUNDOFF, color="gray", linestyle="--", label="float64 unit roundoff")
    axes.set(
        title=f"Convergence on {report.device}", xlabel="refinement step", ylabel="backward error"
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)
    axes.legend()
    stream = io.BytesIO()
    figure.savefig(stream, format=image_format(path), dpi=150)
    return stream.getvalue()
