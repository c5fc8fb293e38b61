"""Proposals to cut a region in two, by a mean-field fit of the default model. Nothing here is random."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from torchid.mixture.mcmc.graph import SymmetricSum, net_outflow, smooth
from torchid.mixture.model import OUTFLOW_GAIN, POTTS_ZETA
from torchid.numerics import median

# A cut starts from the statistic averaged along this many edges: not at all for manifolds that overlap, and
# widely for those whose dimensions are close.
_SMOOTHING = (0, 6, 48)
_ITERATIONS = 50
# What a point's eight ratios are worth, given that its neighbours share them.
_EFFECTIVE_RATIOS = 5.0
_COUPLING = math.log(POTTS_ZETA / (1 - POTTS_ZETA))


def propose_cuts(statistics: Tensor, neighbors: Tensor) -> Tensor:
    """``(points, cuts)``, true on the side of higher dimension.

    ``statistics`` is ``(points,)`` and proportional to 1 / dimension, and ``neighbors`` is ``(points, q)``.
    """
    statistics = statistics.float()[:, None]
    with_self = torch.cat([torch.arange(len(neighbors), device=neighbors.device)[:, None], neighbors], 1)
    values = [statistics.log()]
    for before, steps in pairwise(_SMOOTHING):
        values.append(smooth(values[-1], with_self, steps - before))
    starts = torch.cat(values, 1)
    # A few strays from another segment can take one of the two means for themselves, but not the median.
    higher = torch.cat([starts <= _two_means_threshold(starts), values[-1] <= median(values[-1], 0)], 1)
    return _mean_field(higher.float(), statistics, neighbors)


def _two_means_threshold(values: Tensor) -> Tensor:
    """The ``(1, columns)`` thresholds that leave the least variance on their two sides (Otsu)."""
    ordered = values.T.contiguous().sort().values
    below = torch.arange(1, len(values), device=values.device)
    between = (ordered - ordered.mean(1, keepdim=True)).cumsum(1)[:, :-1].square() / (below * below.flip(0))
    return ordered.gather(1, between.argmax(1, keepdim=True)).T


def _mean_field(higher: Tensor, statistics: Tensor, neighbors: Tensor) -> Tensor:
    """Fit two labels from each column of ``(points, columns)`` starts."""
    q, across_edges = neighbors.shape[1], SymmetricSum.of(neighbors)
    outflow = net_outflow(neighbors).float()[:, None]
    degree, columns = 2 * q - outflow, torch.stack([torch.ones_like(outflow), statistics, outflow])
    # Each side also holds one average point, so that it has a dimension when it is empty.
    average, everything = columns.mean(1), columns.sum(1)
    for _ in range(_ITERATIONS):
        inside = (columns * higher).sum(1)
        (size, total, net), (rest_size, rest, _) = inside + average, everything - inside + average
        high, low = size / total, rest_size / rest
        # The sparser side has the outflow, and the other none.
        lean = OUTFLOW_GAIN / q * net / size.where(net > 0, rest_size)
        logits = across_edges(higher).mul_(2).sub_(degree).addcmul_(outflow, lean).mul_(_COUPLING)
        logits.add_(torch.addcmul((high / low).log(), statistics, low - high), alpha=_EFFECTIVE_RATIOS)
        # Half steps keep neighbours from swapping their labels for ever.
        higher.lerp_(logits.sigmoid_(), 0.5)
    return (higher > 0.5) == (high > low)
