"""Converts arrays between formats, layouts and array libraries."""
