"""Gulfs: the steps from one neighbour to the next that leave a point's cluster for another."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchid.neighbors import Neighborhood

# Wider than the step between any lattice's shells.
_LEAST_RATIO = 1.5
# On a line, where steps vary most, chance makes a spacing this large about once in 160,000.
_SURE_SPACING = 12
_FEWEST = 8


def cluster_gaps(distances: Tensor, first: int, spacing: float) -> Tensor:
    """Which steps outwards from the rank ``first`` cross a gulf: ``(..., k) -> (..., k - first)``.

    Their spacing ``j log(r_(j+1) / r_j)`` must exceed ``spacing``; on a line its mean is 1.
    """
    outer = distances[..., first - 1 :]
    ranks = torch.arange(outer.shape[-1], device=outer.device)[:-1] + first
    return outer[..., 1:] > outer[..., :-1] * (spacing / ranks).clamp_min(math.log(_LEAST_RATIO)).exp()


def within_clusters(
    neighborhood: Neighborhood, k: int | None, estimate: Callable[[Tensor | slice, int], Tensor]
) -> Tensor:
    """``(..., queries)`` values of ``estimate(rows, size)``, with rows counted through all the clouds.

    The size is all of a query's neighbours or, if the user set no ``k``, those before its first gulf.
    """
    distances = neighborhood.distances.flatten(0, -2)
    crossing = cluster_gaps(distances, _FEWEST, _SURE_SPACING) if k is None else None
    if crossing is None or not crossing.any():
        return estimate(slice(None), distances.shape[1]).view(neighborhood.valid.shape)
    sizes = torch.where(crossing.any(1), crossing.byte().argmax(1) + _FEWEST, distances.shape[1])
    values = distances.new_empty(len(sizes))
    for size in sizes.unique().tolist():
        rows = (sizes == size).nonzero()[:, 0]
        values[rows] = estimate(rows, size)
    return values.view(neighborhood.valid.shape)
