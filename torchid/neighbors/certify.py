"""Refining proposed candidates from their coordinate differences, and certifying the result.

The short cuts that read a value are for the CPU. On a GPU they would keep the host from running ahead.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchid.neighbors.backends.proposal import Proposal
from torchid.neighbors.select import keep_nearest
from torchid.neighbors.space import Space

# The most that a refined length can be off by, with room to spare.
_REFINE_ERROR = {torch.float32: 1e-5, torch.float64: 1e-9}


class Refined(NamedTuple):
    """``(batch, rows, k)`` lengths and indices, and ``(batch, rows)`` a floor under all other points'."""

    lengths: Tensor
    indices: Tensor
    floor: Tensor

    def certified(self) -> Tensor:
        """``(batch, rows)``: where no other point can be among the k nearest, or tie with them."""
        last = self.lengths[..., -1] * (1 + _REFINE_ERROR[self.lengths.dtype])
        return self.floor > last.clamp_max_(torch.finfo(last.dtype).max)

    def margin(self, rows: Tensor) -> float:
        """The usual floor of the marked rows, over their k-th length.

        Just below 1 a tie or near-tie outlasted the candidates; far below, the back end was too coarse.
        """
        return float((self.floor.clamp_min(0) / self.lengths[..., -1])[rows].nan_to_num_(1.0).median())


def refine(
    proposal: Proposal,
    queries: Tensor,
    own: Tensor,
    points: Tensor,
    mask: Tensor | None,
    space: Space,
    k: int,
) -> Refined:
    """The best ``k`` of the candidates for ``queries``, but for each one's ``own`` point."""
    (_, indices, floor, clean), n_points, missing = proposal, points.shape[1], None
    if (
        not clean
        and own.is_cpu
        and mask is None
        and indices.shape[-1] > k
        and torch.equal(indices[..., 0], own)
    ):
        indices = indices[..., 1:].contiguous()
        clean = int(indices.max()) < n_points
    if not clean:
        missing, indices = (
            (indices == own[..., None]) | (indices >= n_points),
            indices.clamp_max(n_points - 1),
        )
        if mask is not None:
            missing |= ~mask.gather(1, indices.flatten(1)).view_as(indices)
    lengths = space.lengths(queries, points, indices)
    lengths = lengths if missing is None else lengths.masked_fill_(missing, math.inf)
    return Refined(*keep_nearest(lengths, indices, k), floor.to(lengths.dtype))
