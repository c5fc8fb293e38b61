"""Estimators that read each point's first ``k`` neighbour distances, ``r_1 <= ... <= r_k``."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from torchid.dimension.base import NeighborEstimator, per_point, ranks
from torchid.dimension.clusters import within_clusters
from torchid.dimension.intervals import effective_count, gamma_interval, pooled_design
from torchid.dimension.ratios import gride, masked_count, masked_mean, pooled_dimension, ratio_statistic
from torchid.dimension.ties import check_ties
from torchid.distributed import Group
from torchid.inputs import check_number
from torchid.neighbors import Neighborhood

# The share of a ball's points in the inner ball at which the binomial estimate varies least.
_BEST_INNER_SHARE = 0.2032


def moments(distances: Tensor) -> Tensor:
    """``mean(r) / (r_k - mean(r))``: ``(..., points, k) -> (..., points)``."""
    mean = distances.mean(-1)
    return mean / (distances[..., -1] - mean)


def doubling(distances: Tensor) -> Tensor:
    """``log(k / j) / log(r_k / r_j)`` with ``j = k // 2``: ``(..., points, k) -> (..., points)``."""
    k = distances.shape[-1]
    return math.log(k / (k // 2)) / (distances[..., -1] / distances[..., k // 2 - 1]).log()


def binomial(distances: Tensor, ratio: Tensor, mask: Tensor | None = None, group: Group = None) -> Tensor:
    """``log p / log ratio``, with ``p`` the share of ``r_j``, ``j < k``, within ``ratio * r_k``.

    ``(..., points, k), (...) -> (...)``.
    """
    inside = distances[..., :-1] <= ratio[..., None, None] * distances[..., -1:]
    return masked_mean(inside.mean(-1, dtype=distances.dtype), mask, group).log() / ratio.log()


@dataclass(eq=False, repr=False)
class MLE(NeighborEstimator):
    """The likeliest dimension given ``k - 1`` independent ratios per point (Levina and Bickel, 2004).

    Attributes:
        dimension_pw_: ``(..., points)`` values of ``(k - 1) / sum_j log(r_k / r_j)``, one per input row.
        dimension_: their harmonic mean over the distinct points.
        interval_: ``(..., 2)`` at the level ``confidence``. It covers sampling error, not bias.

    See `NeighborEstimator` for the other settings and attributes.
    """

    k: int = 20
    _: KW_ONLY
    confidence: float = 0.95

    _saved = "dimension_pw_ interval_"

    def _ranks(self) -> tuple[int, int]:
        return ranks(self.k)

    def _estimate(self, neighborhood: Neighborhood, group: Group) -> dict[str, Any]:
        check_ties("MLE", neighborhood.distances, neighborhood.valid, group)
        k, statistic = neighborhood.distances.shape[-1], ratio_statistic(neighborhood.distances)
        dimension = pooled_dimension(statistic, k - 1, neighborhood.valid, group)
        worth = effective_count(
            masked_count(statistic, neighborhood.valid, group), neighborhood.n_points, pooled_design(k)
        )
        interval = gamma_interval(dimension, worth * (k - 1), self.confidence)
        return per_point(neighborhood, (k - 1) / statistic, group, dimension) | {"interval": interval}


@dataclass(eq=False, repr=False)
class MOM(NeighborEstimator):
    """The method of moments (Amsaleg et al., 2018): `moments` as ``dimension_pw_``, and their mean.

    ``k=None`` takes up to 100 neighbours, within the point's own cluster.
    """

    k: int | None = None

    _saved = "dimension_pw_"

    def _ranks(self) -> tuple[int, int]:
        return ranks(self.k)

    def _estimate(self, neighborhood: Neighborhood, group: Group) -> dict[str, Any]:
        check_ties("MOM", neighborhood.distances, neighborhood.valid, group)
        distances = neighborhood.distances.flatten(0, -2)
        values = within_clusters(neighborhood, self.k, lambda rows, k: moments(distances[rows, :k]))
        return per_point(neighborhood, values, group)


@dataclass(eq=False, repr=False)
class MADA(NeighborEstimator):
    """The mean of `doubling` over the points (Farahmand et al., 2007), each in ``dimension_pw_``.

    For an odd ``k``, scikit-dimension keeps ``log 2`` as the numerator although the ranks are further apart.
    """

    k: int = 20

    _saved = "dimension_pw_"

    def _ranks(self) -> tuple[int, int]:
        return ranks(self.k)

    def _estimate(self, neighborhood: Neighborhood, group: Group) -> dict[str, Any]:
        check_ties(
            "MADA",
            neighborhood.distances[..., neighborhood.distances.shape[-1] // 2 - 1 :],
            neighborhood.valid,
            group,
        )
        return per_point(neighborhood, doubling(neighborhood.distances), group)


@dataclass(eq=False, repr=False)
class MiND_ML(NeighborEstimator):
    """The likeliest dimension given ``r_1 / r_(k+1)`` (Rozza et al., 2012).

    This is Gride's likelihood at the ranks 1 and ``k + 1``. scikit-dimension caps the answer at 10 unless
    told otherwise; there is no cap here.
    """

    k: int = 20

    def _ranks(self) -> tuple[int, int]:
        return (ranks(self.k, 1)[0] + 1,) * 2

    def _estimate(self, neighborhood: Neighborhood, group: Group) -> dict[str, Any]:
        check_ties("MiND_ML", neighborhood.distances[..., :2], neighborhood.valid, group)
        log_mu = (neighborhood.distances[..., -1] / neighborhood.distances[..., 0]).log()
        return {"dimension": gride(log_mu, 1, neighborhood.distances.shape[-1], neighborhood.valid, group)}


@dataclass(eq=False, repr=False)
class Binomial(NeighborEstimator):
    """The dimension from the share of neighbours in a smaller, concentric ball (Di Noia et al., 2024).

    Args:
        k: the rank of the neighbour that sets the outer radius.
        ratio: the inner radius over the outer. By default the inner ball holds the fifth of the neighbours at
            which the estimate varies least; ``ratio_`` is the value used.
    """

    k: int = 20
    ratio: float | None = None

    _saved = "ratio_"

    def _ranks(self) -> tuple[int, int]:
        return ranks(self.k)

    def _estimate(self, neighborhood: Neighborhood, group: Group) -> dict[str, Any]:
        check_ties("Binomial", neighborhood.distances, neighborhood.valid, group)
        if self.ratio is None:
            statistic, n_ratios = (
                ratio_statistic(neighborhood.distances),
                neighborhood.distances.shape[-1] - 1,
            )
            ratio = _BEST_INNER_SHARE ** (
                1 / pooled_dimension(statistic, n_ratios, neighborhood.valid, group)
            )
        else:
            ratio = torch.full_like(
                neighborhood.n_points, check_number(self.ratio, "ratio", 0, 1), dtype=torch.float64
            )
        return {
            "dimension": binomial(neighborhood.distances, ratio, neighborhood.valid, group),
            "ratio": ratio,
        }
