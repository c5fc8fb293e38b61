"""Merging by degrees, for the layers: distances that are continuous as repeats close in.

A row that is one of n repeats has a mass of 1 / n, and none as a neighbour of the other n - 1. A point's j-th
distance is the geometric mean over its j-th unit of neighbouring mass.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchid.neighbors.cloud import Cloud
from torchid.neighbors.redundancy.lists import NeighborLists
from torchid.neighbors.redundancy.merging import merge_equal, merge_near, representatives, without_identical
from torchid.neighbors.redundancy.repeats import EVIDENCE, MOST_REPEATS, WIDTH, group_evidence
from torchid.neighbors.redundancy.screen import first_width, screen

# Repeats count fully as one point from this gap on, and hardly at all as it closes.
_FULL_GAP = 2.0


class Blend(NamedTuple):
    """Neighbours of the first ``(batch, rows)`` points."""

    lengths: Tensor
    """``(batch, rows, width)``; inf in masked rows and copies, and where the points run out."""
    indices: Tensor
    masses: Tensor | None
    """Of those neighbours. None if each has 1, and the width is k."""
    weights: Tensor
    """``(batch, rows)`` each row's own mass."""
    original: Tensor
    """``(batch, rows)`` the row that each is a copy of, or itself."""


def blend(cloud: Cloud, k: int, n_rows: int) -> Blend:
    """Enough neighbours of a cloud's first ``n_rows`` to make up a mass of ``k``."""
    given, (cloud, original) = cloud.mask, without_identical(cloud)
    sample = None if n_rows == cloud.size else torch.arange(n_rows, device=cloud.device)[None]
    lists = NeighborLists(cloud, *cloud.neighbors(max(k, first_width(cloud, k)), sample), sample)
    if (signs := screen(lists)).equal:
        merge_equal(lists)
        signs = screen(lists)
    signs = merge_near(lists, signs, crowds_only=True)
    weights, mates = torch.ones_like(original, dtype=torch.float64), None
    if signs.suspicion is not None:
        suspect = signs.suspicion > 0
        some = lists.of_clouds(suspect)
        some.complete(WIDTH)
        _, valid, lengths, indices = some.current(WIDTH)
        evidence, gaps = group_evidence(lengths, indices, valid)
        sure = (2 * evidence / EVIDENCE - 1).clamp(0, 1) * (gaps / math.log(_FULL_GAP)).clamp_max(1)
        # As in the estimators, the smallest group that a row is in counts first.
        unclaimed = pad(1 - sure * signs.suspicion[suspect, None, None], (1, 0), value=1).cumprod(-1)
        if bool((unclaimed < 1).any()):
            mates = weights.new_zeros(*weights.shape, MOST_REPEATS)
            mates[suspect] = unclaimed[..., :-1] - unclaimed[..., -1:]
            weights = 1 / (1 + mates.sum(-1))
            k = MOST_REPEATS + math.ceil(k / float(weights.min()))
    _, valid, lengths, indices = (values[:, :n_rows] for values in lists.current(k))
    lengths, masses = lengths.masked_fill(~valid[..., None], math.inf), None
    if mates is not None:
        masses = weights.gather(1, indices.flatten(1)).view_as(indices) * lengths.isfinite()
        masses[..., :MOST_REPEATS] *= 1 - mates[:, :n_rows]
    original = representatives(lists.cloud, original, given)[:, :n_rows]
    return Blend(lengths, indices, masses, weights[:, :n_rows], original)


def rebin(values: Tensor, masses: Tensor, other_masses: Tensor) -> Tensor:
    """Lay ``(..., n)`` values side by side, as wide as their masses, and integrate them over other masses."""
    edges, sums, cuts = (pad(x.cumsum(-1), (1, 0)) for x in (masses, values * masses, other_masses))
    at = torch.searchsorted(edges, cuts, right=True) - 1
    return (sums.gather(-1, at) + pad(values, (0, 1)).gather(-1, at) * (cuts - edges.gather(-1, at))).diff()
