"""The host side of the solver's kernels."""
