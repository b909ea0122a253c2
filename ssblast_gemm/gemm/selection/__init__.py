"""Chooses a kernel for a product and a GPU, from plain data."""
