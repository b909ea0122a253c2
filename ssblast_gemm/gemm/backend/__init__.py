"""Turns a chosen kernel and raw addresses into launches."""
