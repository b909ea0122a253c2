"""Benchmarks, run from the repository's root with `python -m benchmarks.<name>`."""
