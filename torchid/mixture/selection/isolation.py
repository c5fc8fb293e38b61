"""Whether two segments differ in dimension when each is searched alone, and at equal sizes.

Ratios mislead in two ways that held-out data repeat faithfully. Outliers read high through their neighbours
in another segment, and a small cluster reads low, for want of points and by the jump to the next cluster.
"""

import math

import numpy as np
import torch
from torch import Tensor

from torchid.dimension import pooled_design
from torchid.dimension.ratios import spacings
from torchid.mixture.mcmc.graph import connected_components, edge_list
from torchid.mixture.model import N_RATIOS
from torchid.neighbors import Space, search, take_points

FEWEST_POINTS = N_RATIOS + 4
"""In a smaller segment the ratios would reach outside it."""
_MOST_POINTS = 2000
_LEAST_LOG_RATIO, _LEAST_DEVIATIONS = 0.08, 3
# A spacing with this share of a point's sum is a jump; under the Pareto law 1.3% of points have one.
_JUMP, _MOST_JUMPS = 0.6, 0.2
# Without the largest, a sum of exponential spacings is one with the weights 1 - 1 / rank.
_WEIGHTS = 1 - 1 / np.arange(1, N_RATIOS + 1)
_RELATIVE_VARIANCE = float(np.square(_WEIGHTS / _WEIGHTS.sum()).sum())


def differ_in_isolation(points: Tensor, space: Space, lower: Tensor, higher: Tensor) -> bool:
    """Whether the rows ``higher`` of the points have the higher dimension. Both lists are in random order.

    The connected pieces of the higher segment are dealt into samples as large as a typical piece of the
    lower.
    """
    if min(len(lower), len(higher)) < FEWEST_POINTS:
        return False
    lower, higher = lower[:_MOST_POINTS], higher[:_MOST_POINTS]
    low, _, low_sizes = _pieces(take_points(points, lower, space), space)
    _, pieces, high_sizes = _pieces(take_points(points, higher, space), space)
    size = int(min(low_sizes.median(), high_sizes.median()))
    if size < FEWEST_POINTS or _jumps(low).sum() > _MOST_JUMPS * len(low):
        return False
    groups = higher[pieces.argsort(stable=True)].split(pieces.bincount().tolist())
    samples = torch.cat([group[: len(group) // size * size] for group in groups]).view(-1, size)
    clouds = torch.stack([take_points(points, rows, space) for rows in samples])
    low, high = low[low_sizes >= FEWEST_POINTS], spacings(search(clouds, N_RATIOS + 1, space)[0].double())
    variance = pooled_design(N_RATIOS + 1) * _RELATIVE_VARIANCE * (1 / len(low) + 1 / samples.numel())
    least = max(_LEAST_LOG_RATIO, _LEAST_DEVIATIONS * math.sqrt(variance))
    return _trimmed_mean(low) > math.exp(least) * _trimmed_mean(high)


def _pieces(points: Tensor, space: Space) -> tuple[Tensor, Tensor, Tensor]:
    """Each point's spacings, the piece that edges without a jump connect it to, and that piece's size."""
    lengths, neighbors = search(points, N_RATIOS + 1, space)
    steps = spacings(lengths.double())
    near = torch.nn.functional.pad(_jumps(steps).cumsum(1), (1, 0)).flatten() == 0
    tails, heads = edge_list(neighbors)
    pieces = connected_components(tails[near], heads[near], len(points))
    return steps, pieces, pieces.bincount()[pieces]


def _jumps(steps: Tensor) -> Tensor:
    return steps > _JUMP * steps.sum(1, keepdim=True)


def _trimmed_mean(steps: Tensor) -> float:
    """Proportional to 1 / dimension, and unmoved by one jump."""
    return float((steps.sum(-1) - steps.amax(-1)).mean())
