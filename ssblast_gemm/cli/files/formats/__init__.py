"""Reads the formats that say what they hold, one to a module."""
