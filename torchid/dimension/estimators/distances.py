"""Estimators that read each point's first ``k`` neighbour distances, ``r_1 <= ... <= r_k``."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from torchid.dimension.base import NeighborEstimator, ranks
from torchid.dimension.intervals import effective_count, gamma_interval, pooled_design
from torchid.dimension.local import LocalEstimator, per_point
from torchid.dimension.patches import Patches
from torchid.dimension.ratios import gride, masked_mean, pooled_dimension, ratio_statistic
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
class MLE(LocalEstimator):
    """The likeliest dimension given ``k - 1`` independent ratios per point (Levina and Bickel, 2004).

    A point's own dimension is ``(k - 1) / sum_j log(r_k / r_j)``, and the cloud's is their harmonic mean.

    Parameters
    ----------
    k : int, default=20
        The neighbours of each point.
    confidence : float, default=0.95
        The level of the intervals.

    Attributes
    ----------
    interval_ : array of shape (..., 2)
        The confidence interval of ``dimension_``. It covers sampling error, not bias.

    Examples
    --------
    >>> import torchid
    >>> X = torchid.datasets.random_manifold(1000, 3, 10, curvature=0.3, random_state=0)
    >>> round(float(torchid.MLE().fit(X).dimension_))
    3
    """

    k: int = 20
    _: KW_ONLY
    confidence: float = 0.95

    _saved = "interval_"
    _shares_reads = True

    def _local(self, distances: Tensor, patches: Callable[[], Patches]) -> Tensor:
        return (distances.shape[-1] - 1) / ratio_statistic(distances)

    def _pool(self, neighborhood: Neighborhood, values: Tensor, group: Group) -> dict[str, Any]:
        k, valid = neighborhood.distances.shape[-1], neighborhood.mask
        dimension = 1 / masked_mean(1 / values, valid, group)
        worth = effective_count(neighborhood.n_queries, neighborhood.n_points, pooled_design(k))
        interval = gamma_interval(dimension, worth * (k - 1), self.confidence)
        return per_point(neighborhood, values, group, dimension) | {"interval_": interval}


@dataclass(eq=False, repr=False)
class MOM(LocalEstimator):
    """The method of moments (Amsaleg et al., 2018): the mean of ``mean(r) / (r_k - mean(r))``.

    Parameters
    ----------
    k : int, optional
        The neighbours in a patch. By default up to 100, within the point's own cluster.

    Examples
    --------
    >>> import torchid
    >>> X = torchid.datasets.random_manifold(1000, 3, 10, curvature=0.3, random_state=0)
    >>> round(float(torchid.MOM().fit(X).dimension_))
    3
    """

    def _local(self, distances: Tensor, patches: Callable[[], Patches]) -> Tensor:
        return moments(distances)


@dataclass(eq=False, repr=False)
class MADA(LocalEstimator):
    """The mean of ``log(k / j) / log(r_k / r_j)``, with ``j = k // 2`` (Farahmand et al., 2007).

    For an odd ``k``, scikit-dimension keeps ``log 2`` as the numerator although the ranks are further apart.

    Parameters
    ----------
    k : int, default=20
        The neighbours of each point.

    Examples
    --------
    >>> import torchid
    >>> X = torchid.datasets.random_manifold(1000, 3, 10, curvature=0.3, random_state=0)
    >>> round(float(torchid.MADA().fit(X).dimension_))
    3
    """

    k: int = 20

    def _compared(self, distances: Tensor) -> Tensor:
        return distances[..., distances.shape[-1] // 2 - 1 :]

    def _local(self, distances: Tensor, patches: Callable[[], Patches]) -> Tensor:
        return doubling(distances)


@dataclass(eq=False, repr=False)
class MiND_ML(NeighborEstimator):
    """The likeliest dimension given ``r_1 / r_(k+1)`` (Rozza et al., 2012).

    This is Gride's likelihood at the ranks 1 and ``k + 1``. scikit-dimension caps the answer at 10 unless
    told otherwise; there is no cap here.

    Parameters
    ----------
    k : int, default=20
        The farther rank, less one.

    Examples
    --------
    >>> import torchid
    >>> X = torchid.datasets.random_manifold(1000, 3, 10, curvature=0.3, random_state=0)
    >>> round(float(torchid.MiND_ML().fit(X).dimension_))
    3
    """

    k: int = 20

    def _ranks(self) -> tuple[int, int]:
        return (ranks(self.k, 1)[0] + 1,) * 2

    def _estimate(self, neighborhood: Neighborhood, group: Group) -> dict[str, Any]:
        check_ties("MiND_ML", neighborhood.distances[..., :2], neighborhood)
        log_mu = (neighborhood.distances[..., -1] / neighborhood.distances[..., 0]).log()
        return {"dimension_": gride(log_mu, 1, neighborhood.distances.shape[-1], neighborhood.mask, group)}


@dataclass(eq=False, repr=False)
class Binomial(NeighborEstimator):
    """The dimension from the share of neighbours in a smaller, concentric ball (Di Noia et al., 2024).

    Parameters
    ----------
    k : int, default=20
        The rank of the neighbour that sets the outer radius.
    ratio : float, optional
        The inner radius over the outer. By default the inner ball holds the fifth of the neighbours at which
        the estimate varies least.

    Attributes
    ----------
    ratio_ : array of shape (...)
        The ratio that was used.

    Examples
    --------
    >>> import torchid
    >>> X = torchid.datasets.random_manifold(1000, 3, 10, curvature=0.3, random_state=0)
    >>> round(float(torchid.Binomial().fit(X).dimension_))
    3
    """

    k: int = 20
    ratio: float | None = None

    _saved = "ratio_"

    def _ranks(self) -> tuple[int, int]:
        return ranks(self.k)

    def _estimate(self, neighborhood: Neighborhood, group: Group) -> dict[str, Any]:
        check_ties("Binomial", neighborhood.distances, neighborhood)
        if self.ratio is None:
            statistic, n_ratios = (
                ratio_statistic(neighborhood.distances),
                neighborhood.distances.shape[-1] - 1,
            )
            ratio = _BEST_INNER_SHARE ** (1 / pooled_dimension(statistic, n_ratios, neighborhood.mask, group))
        else:
            ratio = torch.full_like(
                neighborhood.n_points, check_number(self.ratio, "ratio", 0, 1), dtype=torch.float64
            )
        return {
            "dimension_": binomial(neighborhood.distances, ratio, neighborhood.mask, group),
            "ratio_": ratio,
        }
