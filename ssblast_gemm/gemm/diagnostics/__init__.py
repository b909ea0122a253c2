"""Checks and times the kernels on this machine, and builds them ahead of use."""
