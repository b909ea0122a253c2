"""Measures kernels, and stores which was fastest."""
