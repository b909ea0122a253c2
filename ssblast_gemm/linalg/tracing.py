"""The way to the functions for arguments that JAX traces."""

from types import ModuleType


def traced() -> ModuleType:
    """Returns their package, which imports JAX."""
    import ssblast_gemm.linalg.traced

    return ssblast_gemm.linalg.traced
