"""The dimension as a function of scale, from one search: Gride at doubling ranks, and decimation."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchid.dimension.intervals import effective_count, gamma_interval, gride_design, pooled_design
from torchid.dimension.ratios import gride, masked_count, masked_mean, spacings
from torchid.distributed import Group
from torchid.state import Storable


@dataclass(frozen=True)
class Scales(Storable):
    """A curve of dimension against scale, from fine to coarse.

    Attributes
    ----------
    ranks : array of shape (scales,)
        How many of the data's points lie within each scale's outer radius.
    radii : array of shape (..., scales)
        The mean of that radius.
    dimensions : array of shape (..., scales)
        The dimension at each scale.
    intervals : array of shape (..., scales, 2)
        Their confidence intervals, for the sampling error.

    Examples
    --------
    >>> import torchid
    >>> X, _ = torchid.datasets.swiss_roll(2000, random_state=0)
    >>> torchid.Gride(max_rank=8).fit(X).scales_.dimensions.round().tolist()
    [2.0, 2.0, 2.0]
    """

    ranks: Any
    radii: Any
    dimensions: Any
    intervals: Any

    def plot(self, ax: Any = None) -> Any:
        """Draw the curve.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default, a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The Axes.
        """
        from torchid.plot.dimension import plot_scales

        return plot_scales(self, ax)


def doubling_ranks(k: int) -> list[int]:
    """2, 4, 8, ..., ending at ``k``."""
    return [min(2 << step, k) for step in range((k - 1).bit_length())]


def gride_scales(
    distances: Tensor,
    n1: Tensor,
    n2: Tensor,
    mask: Tensor,
    n_points: Tensor,
    confidence: float,
    group: Group = None,
) -> Scales:
    """Gride at ``(scales,)`` pairs of ranks, on ``(..., queries, k)`` distances among ``n_points``."""
    mask = mask[..., None, :]
    outer = distances.mT.index_select(-2, n2 - 1)
    log_mu = (outer / distances.mT.index_select(-2, n1 - 1)).log()
    dimensions = gride(log_mu, n1, n2, mask, group)
    u = (dimensions[..., None] * log_mu).clamp_min(1e-12)
    information = 1 + (n2 - n1 - 1) * masked_mean((u / 2 / (u / 2).sinh()).square(), mask, group)
    design = gride_design(n1, n2, dimensions)
    worth = effective_count(masked_count(log_mu, mask, group), n_points[..., None], design)
    intervals = gamma_interval(dimensions, worth * information, confidence)
    return Scales(n2, masked_mean(outer, mask, group), dimensions, intervals)


def decimation_scales(
    distances: Tensor, factors: Tensor, mask: Tensor, n_points: Tensor, confidence: float, group: Group = None
) -> Scales:
    """TWO-NN's likelihood estimate, averaged over all ways to keep each point with chance ``p = 1 / factor``.

    The step from rank ``j`` to ``j + 1`` lies between the first two survivors with probability
    ``j p (1 - p)^(j - 1)``, so the expected ``log mu`` is a geometrically weighted mean of the spacings.
    """
    k, mask = distances.shape[-1], mask[..., None, :]
    weights = (1 - 1 / factors.to(distances)[:, None]) ** torch.arange(k - 1, device=distances.device)
    weights = weights / weights.sum(-1, keepdim=True)
    dimensions = 1 / masked_mean(weights @ spacings(distances).mT, mask, group)
    ranks = (2 * factors).clamp_max(k)
    outer = distances.mT.index_select(-2, ranks - 1)
    design = distances.new_tensor([pooled_design(rank) for rank in ranks.tolist()])
    worth = effective_count(masked_count(outer, mask, group), n_points[..., None], design)
    intervals = gamma_interval(dimensions, worth / weights.square().sum(-1), confidence)
    return Scales(ranks, masked_mean(outer, mask, group), dimensions, intervals)
