"""The dimension as a function of scale, from one search: Gride's ladder of ranks, and decimation."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchid.dimension.base import NeighborEstimator, check_ties
from torchid.dimension.intervals import effective_count, gamma_interval, gride_design, pooled_design
from torchid.dimension.ratios import gride, masked_count, masked_mean, spacings
from torchid.distributed import Group
from torchid.inputs import check_count
from torchid.neighbors import Neighborhood


@dataclass(frozen=True)
class Scales:
    """A curve of dimension against scale, from fine to coarse.

    Attributes:
        ranks: ``(scales,)``: how many of the data's points lie within each scale's outer radius.
        radii: ``(..., scales)``: the mean of that radius.
        dimensions: ``(..., scales)``.
        intervals: ``(..., scales, 2)``, for the sampling error.
    """

    ranks: Any
    radii: Any
    dimensions: Any
    intervals: Any

    def plot(self, ax: Any = None) -> Any:
        """Draw the curve, and return the Axes."""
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


@dataclass(eq=False, repr=False)
class _ScaleEstimator(NeighborEstimator):
    scales_: Scales = field(init=False)

    def plot(self, ax: Any = None) -> Any:
        """Draw the dimension against the scale, and return the Axes."""
        check_is_fitted(self)
        return self.scales_.plot(ax)


@dataclass(eq=False, repr=False)
class Gride(_ScaleEstimator):
    """The likeliest dimension given ``r_n2 / r_n1`` (Denti et al., 2022), and its curve over scales.

    scikit-dimension drops ties and ratios far above the median, which biases the estimate upward in one or
    two dimensions. All are kept here; the answers are equal wherever it drops none.

    Args:
        n1, n2: the ranks behind ``dimension_``; ``n2`` defaults to ``2 * n1``. Higher ranks see past noise.
        max_rank: ``scales_`` holds the ranks (1, 2), (2, 4), ... up to this one, capped at the number of
            other points. ``max_rank=2`` saves the wider search.
        confidence: the level of ``interval_`` and of ``scales_.intervals``.

    See `NeighborEstimator` for the other settings and attributes.
    """

    n1: int = 1
    n2: int | None = None
    _: KW_ONLY
    max_rank: int = 64
    confidence: float = 0.95

    def _ranks(self) -> tuple[int, int]:
        n1 = check_count(self.n1, "n1")
        n2 = 2 * n1 if self.n2 is None else check_count(self.n2, "n2", n1 + 1)
        return max(n2, check_count(self.max_rank, "max_rank", 2)), n2

    def _estimate(self, hood: Neighborhood, group: Group) -> dict[str, Any]:
        n1, n2 = self.n1, self._ranks()[1]
        check_ties("Gride", hood.distances[..., n1 - 1 : n2], hood.valid, group)
        ladder = [(rank // 2, rank) for rank in doubling_ranks(min(self.max_rank, hood.distances.shape[-1]))]
        pairs = list(dict.fromkeys([*ladder, (n1, n2)]))
        inner, outer = hood.indices.new_tensor(pairs).T
        every = gride_scales(hood.distances, inner, outer, hood.valid, hood.n_points, self.confidence, group)
        dimensions, intervals, chosen = every.dimensions, every.intervals, pairs.index((n1, n2))
        # A rung whose two distances are tied at every point has no estimate.
        rungs = dimensions[..., : len(ladder)].isfinite().reshape(-1, len(ladder)).all(0).nonzero()[:, 0]
        scales = Scales(
            outer[rungs], every.radii[..., rungs], dimensions[..., rungs], intervals[..., rungs, :]
        )
        return {"dimension": dimensions[..., chosen], "interval": intervals[..., chosen, :], "scales": scales}


@dataclass(eq=False, repr=False)
class Decimation(_ScaleEstimator):
    """TWO-NN on the data thinned by factors of 1, 2, 4, ..., ``max_factor`` (Facco et al., 2017).

    DADApy draws subsamples and searches each. Here `decimation_scales` averages over all subsamples exactly,
    from one search of ``4 * max_factor`` neighbours. ``scales_`` holds the curve; ``dimension_`` and
    ``interval_`` are those of the full data.
    """

    max_factor: int = 16
    _: KW_ONLY
    confidence: float = 0.95

    def _ranks(self) -> tuple[int, int]:
        return 4 * check_count(self.max_factor, "max_factor"), 2

    def _estimate(self, hood: Neighborhood, group: Group) -> dict[str, Any]:
        check_ties("Decimation", hood.distances[..., :2], hood.valid, group)
        largest = min(self.max_factor, hood.distances.shape[-1] // 2)
        factors = hood.indices.new_tensor([1, *doubling_ranks(largest)])
        scales = decimation_scales(hood.distances, factors, hood.valid, hood.n_points, self.confidence, group)
        return {
            "dimension": scales.dimensions[..., 0],
            "interval": scales.intervals[..., 0, :],
            "scales": scales,
        }
