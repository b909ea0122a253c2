"""Splits right-hand sides whose entries span more than the factors can carry.

Each right-hand side is scaled to a largest entry near 1, where its smallest may underflow. If they
matter, each band of sizes is solved on a scale of its own, and the solutions are added.
"""

import math
from typing import NamedTuple

import torch

from ssblast_gemm.runtime.powers import NO_EXPONENT, exponents_of
from ssblast_gemm.solver.status import LIMITS

#: An entry of b is lost in the rounding of an equation whose other terms are this much larger.
_SWAMPING_BITS = 60
#: By the bytes of the factors' real type: an equation with smaller terms may have lost its b.
_SMALLEST_TERMS = {4: LIMITS.smallest_float32_terms, 8: LIMITS.smallest_terms}


class Bands(NamedTuple):
    vectors: torch.Tensor
    #: For each depth, from the top band down, the right-hand sides that have entries there.
    owners: list[torch.Tensor]

    def summed(self, solutions: torch.Tensor) -> torch.Tensor:
        """Adds up the bands' solutions."""
        total, *lower = solutions.split([len(own) for own in self.owners])
        for own, solution in zip(self.owners[1:], lower, strict=True):
            total = total.index_add(0, own, solution)
        return total


def band_limits(real_bytes: int) -> tuple[float, int]:
    """Returns the size of an equation's terms under which bands matter, and the bits of a band."""
    limit = _SMALLEST_TERMS[real_bytes]
    return limit, _SWAMPING_BITS - round(math.log2(limit))


def split_in_bands(
    b: torch.Tensor, row_exponents: torch.Tensor, smallest_terms: float, real_bytes: int
) -> Bands | None:
    """Returns each right-hand side's top band, and then the others; None if no other matters.

    ``smallest_terms`` is the least |Â||y| + |b̂| of any equation, after a solve in one band.
    """
    limit, bits = band_limits(real_bytes)
    if not smallest_terms < limit:
        return None
    sizes = exponents_of(b, row_exponents)
    depths = (sizes.amax(1, keepdim=True) - sizes) // bits
    depths.masked_fill_(sizes == NO_EXPONENT, 0)
    lower = depths.unique().tolist()[1:]
    if not lower:
        return None
    owners = [(depths == depth).any(1).nonzero()[:, 0] for depth in (0, *lower)]
    vectors = [b[own] * (depths[own] == d) for own, d in zip(owners, (0, *lower), strict=True)]
    return Bands(torch.cat(vectors), owners)
