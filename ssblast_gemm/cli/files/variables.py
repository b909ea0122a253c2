"""Picks one array from a file that holds several."""

from collections.abc import Collection

from ssblast_gemm.cli.files.request import FileError, Request


def choose_variable(names: Collection[str], asked: str | None, request: Request) -> str:
    """The name asked for, else the operand's own name in either case, else the only one."""
    if not names:
        raise FileError("the file holds no numeric array")
    listing = ", ".join(names)
    if asked is not None:
        if asked not in names:
            raise FileError(f"there is no numeric array named {asked!r}; the file holds {listing}")
        return asked
    if len(names) == 1:
        return next(iter(names))
    matches = _named(names, request.name)
    if len(matches) != 1:
        raise FileError(
            f"cannot tell which of {listing} is {request.name}; "
            f"add its name to the path, as in FILE:{next(iter(names))}"
        )
    request.notes.append(f"took {matches[0]} as {request.name}, out of {listing}")
    return matches[0]


def _named(names: Collection[str], wanted: str) -> list[str]:
    """Those of `names` that are `wanted`, also as a struct's field; its own case goes first."""
    for spelling in (wanted, wanted.swapcase()):
        if matches := [name for name in names if name.rpartition(".")[2] == spelling]:
            return matches
    return []
