"""Gaps: the steps from one neighbour to the next that leave a point's cluster for another."""

import math

import torch
from torch import Tensor

# Wider than the step between any lattice's shells.
_LEAST_RATIO = 1.5
# On a line, where steps vary most, chance makes a spacing this large about once in 160,000.
_SURE_SPACING = 12
# A smaller patch gives no usable estimate.
_FEWEST = 8


def cluster_gaps(distances: Tensor, first: int, spacing: float) -> Tensor:
    """Which steps outwards from the rank ``first`` cross a gap: ``(..., k) -> (..., k - first)``.

    Their spacing ``j log(r_(j+1) / r_j)`` must exceed ``spacing``; on a line its mean is 1.
    """
    outer = distances[..., first - 1 :]
    ranks = torch.arange(outer.shape[-1], device=outer.device)[:-1] + first
    return outer[..., 1:] > outer[..., :-1] * (spacing / ranks).clamp_min(math.log(_LEAST_RATIO)).exp()


def sizes_within_clusters(distances: Tensor) -> Tensor | None:
    """How many of ``(points, k)`` neighbours come before each point's first gap; None if there is no gap."""
    crossing = cluster_gaps(distances, _FEWEST, _SURE_SPACING)
    if not crossing.any():
        return None
    return torch.where(crossing.any(1), crossing.byte().argmax(1) + _FEWEST, distances.shape[1])
