"""Writes one product as standalone CUDA source, and builds and runs such files."""
