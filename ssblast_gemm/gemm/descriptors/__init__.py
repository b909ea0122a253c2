"""Describes products, kernels and their arguments as plain records."""
