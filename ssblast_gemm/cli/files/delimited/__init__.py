"""Reads plain tables of text, whose layout has to be worked out."""
