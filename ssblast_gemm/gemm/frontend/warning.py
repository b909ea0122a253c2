"""Warns on the line of the program that called the package."""

from __future__ import annotations

import inspect
import warnings


def warn_caller(message: str) -> None:
    """Issues a UserWarning, however deep in the package it was found."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("ssblast_gemm."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
