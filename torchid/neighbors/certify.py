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
    """``(batch, rows, k)`` lengths and indices, and ``(batch, rows)`` each floor over the k-th length.

    A row is certified if that ``margin`` exceeds 1. Just below 1 a tie or near-tie outlasted the candidates;
    far below, the back end was too coarse.
    """

    lengths: Tensor
    indices: Tensor
    margin: Tensor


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
    lengths, indices = keep_nearest(
        lengths if missing is None else lengths.masked_fill_(missing, math.inf), indices, k
    )
    margin = (floor / (lengths[..., -1] * (1 + _REFINE_ERROR[lengths.dtype]))).nan_to_num_(1.0)
    return Refined(lengths, indices, margin.masked_fill_(floor == math.inf, math.inf).to(lengths.dtype))
