"""Checks each rank's arguments, and has the ranks agree on the system that they make up."""

import dataclasses
import itertools
import math
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ssblast_gemm.detect import DeviceInfo
from ssblast_gemm.runtime.arrays import is_sharded, wide_dtype
from ssblast_gemm.runtime.groups import Group, check_equal, check_same, device_for
from ssblast_gemm.runtime.ranks import Ranks
from ssblast_gemm.runtime.tracking import is_differentiated
from ssblast_gemm.runtime.warning import warn
from ssblast_gemm.solver import validate
from ssblast_gemm.solver.matrix.placement import Spread, describe
from ssblast_gemm.solver.report import SolveReport, error
from ssblast_gemm.solver.status import Code, Verdict
from ssblast_gemm.solver.validate import Request

_NUMBERS = itertools.count(1)


def _warn_of_gradient(name: str) -> None:
    warn(
        f"{name} has a gradient, but a solve across ranks is not differentiable, so the gradient "
        f"is dropped; pass {name}.detach()"
    )


def _local_rows(a: Any, rank: int) -> tuple[torch.Tensor, int]:
    """Returns this rank's rows, and their place in the order of the ranks' rows."""
    if is_sharded(a):
        if not a.placements[0].is_shard(0) or a.device_mesh.ndim != 1:
            raise ValueError(
                f"A is a DTensor with placements {a.placements}, but must be sharded by rows; "
                "use A.redistribute(placements=[Shard(0)])"
            )
        a, rank = a.to_local(), a.device_mesh.get_coordinate()[0]
    rows = validate.check_array("A", a)
    if rows.ndim != 2:
        raise ValueError(f"A must be this rank's rows, (m, n), but has shape {tuple(rows.shape)}")
    return rows, rank


class _Card(NamedTuple):
    """What a rank tells the others."""

    place: int
    height: int
    is_complex: bool
    has_gradient: bool
    info: DeviceInfo
    arguments: Mapping[str, Any]
    #: The first rank's serves all as the matrix's name.
    number: int


def own_rows(group: Group, a: Any, request: Request) -> tuple[torch.Tensor, Request]:
    """Returns this rank's rows, and the request with its device and the rows of all ranks."""
    ranks = group.ranks
    rows, place = _local_rows(a, ranks.rank)
    device = device_for(group, rows, request.route.device)
    info, n = request.route.info or describe(device), rows.shape[1]
    # Packed blocks pass from one rank's kernels to another's.
    kind = f"{info.arch}{' without kernels' * bool(info.kernel_problem)}" if info.is_gpu else "cpu"
    arguments = {
        "the number of A's columns": n,
        "precision": request.precision or "auto",
        "assume_a": "pos" if request.is_positive else "gen",
        "singular": "nan" if request.gives_nan else "raise",
        "the kind of device": kind,
    }
    traits = len(rows), rows.is_complex(), is_differentiated(rows)
    card = _Card(place, *traits, info, arguments, next(_NUMBERS))
    cards = ranks.gather("a new matrix", card)
    ranks.subject = (f"matrix {cards[0].number}",)
    check_equal([each.arguments for each in cards])
    counts = [each.height for each in cards]
    if sum(counts) != n or not n:
        raise ValueError(
            f"A must be square and not empty, but has {n} columns, and the ranks have "
            f"{' + '.join(map(str, counts))} = {sum(counts)} rows"
        )
    if any(each.has_gradient for each in cards):
        _warn_of_gradient("A")
    in_order = sorted(cards, key=lambda each: each.place)
    starts = [0, *itertools.accumulate(each.height for each in in_order)]
    spans = tuple(range(starts[each.place], starts[each.place + 1]) for each in cards)
    info = dataclasses.replace(cards[0].info, memory=min(each.info.memory for each in cards))
    if any(each.is_complex for each in cards) and not rows.is_complex():
        rows = rows.to(torch.complex128)
    route = request.route._replace(device=device, is_small=False, spread=Spread(ranks, spans, info))
    return rows.detach(), dataclasses.replace(request, route=route)


def right_side(b: Any, request: Request) -> torch.Tensor:
    """Returns b, after checking that it and the call's other arguments are the same on all."""
    assert request.route.spread is not None
    ranks = request.route.spread.ranks
    arguments = {
        "trans": request.op,
        "tol": request.tol,
        "fallback": request.fallback,
        "return_report": request.wants_report,
        "whether it refines": request.refines,
        "whether b is a DTensor": is_sharded(b),
    }
    check_same(ranks, "a solve", arguments)
    tensor = validate.check_array("b", b.full_tensor() if is_sharded(b) else b)
    card: dict[str, Any] = {"the shape of b": tuple(tensor.shape)}
    largest = 0.0
    if ranks.count > 1:
        values = tensor.detach().to(wide_dtype(tensor)).contiguous().numpy(force=True)
        card["b's checksum"] = f"{zlib.crc32(values.ravel().data):08x}"
        largest = float(abs(values).max(initial=0))
    cards, gradients = zip(*ranks.gather("b", (card, is_differentiated(tensor))), strict=True)
    if any(theirs != card for theirs in cards):
        # A NaN on one rank says more than the difference that it makes.
        if not math.isfinite(largest):
            raise error(Verdict(Code.B_NOT_FINITE, (largest,)))
        check_same(ranks, "b", card)
    if any(gradients):
        _warn_of_gradient("b")
    return tensor.detach()


def first_ranks_result(
    ranks: Ranks, x: torch.Tensor, report: SolveReport | None, request: Request
) -> tuple[torch.Tensor, SolveReport | None]:
    """Gives every rank the first one's x and report. Unlike machines may round differently."""
    x = ranks.from_first("x", x.to(request.route.device)).to(x.device)
    return x, ranks.gather("the report", report)[0] if report else None
