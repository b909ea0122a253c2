"""Defines the number formats, their encodings, and the reference product."""
