"""Divides integers, rounding up, and turns ranges of them into slices."""


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def as_slice(indices: range) -> slice:
    """Returns consecutive indices in the form that gives a view of an array, and not a copy."""
    return slice(indices.start, indices.stop)
