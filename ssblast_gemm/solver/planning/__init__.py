"""Chooses the device and the precisions of a solve."""
