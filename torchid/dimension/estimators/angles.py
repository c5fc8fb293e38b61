"""Estimators that use the distances and angles between a point's neighbours: TLE and ESS."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torchid.dimension.local import LocalEstimator
from torchid.dimension.patches import Patches
from torchid.dimension.ties import TIE
from torchid.inputs import check_choice
from torchid.numerics import centred

_MAX_DIMENSION = 8192
# Chance lifts the estimate of a patch of three neighbours to this multiple of its features and a few more.
_SLACK, _SPARE = 4, 5


def tight_locality(gram: Tensor) -> Tensor:
    """TLE from the ``(..., k, k)`` inner products of the offsets ``v`` to a point's neighbours: ``(...)``.

    Within the neighbourhood's ball, scaled to radius 1, every pair gives two distances: from ``v_i`` to
    ``v_j`` and to ``-v_j``, each as a share of the way from ``v_i`` to the boundary. With ``c`` the squared
    length of that step and ``b = 2 v_i . (v_i -+ v_j)``, the share is
    ``2c / (b + sqrt(b^2 + 4c (1 - v_i^2)))``. These and the ``|v_i|`` are pooled in Hill's estimator.
    """
    k = gram.shape[-1]
    gram = gram / gram.diagonal(0, -2, -1).amax(-1)[..., None, None]
    squares = gram.diagonal(0, -2, -1)[..., None]
    room, lengths = 4 * (1 - squares), squares + squares.mT
    shares = []
    for sign in (-2, 2):
        c, b = lengths.add(gram, alpha=sign), (2 * squares).add(gram, alpha=sign)
        shares.append(c.div_(b.square().addcmul_(c, room).sqrt_().add_(b)).mul_(2))
    # Pairs that coincide, the diagonal among them, say nothing.
    usable = torch.minimum(*shares) >= TIE
    logs = shares[0].mul_(shares[1]).masked_fill_(~usable, 1).log_().sum((-2, -1)) + squares.log().sum(
        (-2, -1)
    )
    return -2 * (usable.sum((-2, -1)) + k) / logs


def simplex_skewness(gram: Tensor, statistic: str = "sine") -> Tensor:
    """The mean ``|sine|`` or ``|cosine|`` of pairs, weighted by length: ``(..., k, k) -> (...)``."""
    squares = gram.diagonal(0, -2, -1).clamp_min(0)
    weight = squares.sqrt().sum(-1).square() - squares.sum(-1)
    if statistic == "cosine":
        return (gram.abs().sum((-2, -1)) - squares.sum(-1)) / weight
    areas = (squares[..., None] * squares[..., None, :]).addcmul_(gram, gram, value=-1).clamp_min_(0).sqrt_()
    return (areas.sum((-2, -1)) - areas.diagonal(0, -2, -1).sum(-1)) / weight


def skewness_dimension(skewness: Tensor, statistic: str = "sine") -> Tensor:
    """The dimension in which random directions have this `simplex_skewness`, linear between whole numbers.

    In ``n`` dimensions the mean ``|cosine|`` is ``G(n/2) / (sqrt(pi) G((n+1)/2))`` and the mean sine is
    ``G(n/2)^2 / (G((n+1)/2) G((n-1)/2))``, with ``G`` the gamma function.
    """
    logs = (torch.arange(_MAX_DIMENSION + 2, dtype=torch.float64, device=skewness.device) / 2).lgamma()
    below, at, above = logs[:-2], logs[1:-1], logs[2:]
    if statistic == "cosine":
        table, skewness = -(at - above).exp() / math.sqrt(math.pi), -skewness
    else:
        table = (2 * at - above - below).exp()
    whole = torch.searchsorted(table, skewness.contiguous()).clamp(1, _MAX_DIMENSION - 1)
    share = ((skewness - table[whole - 1]) / (table[whole] - table[whole - 1])).clamp(0, 1)
    return (whole + share).masked_fill(skewness > table[-1], math.inf)


@dataclass(eq=False, repr=False)
class TLE(LocalEstimator):
    """Tight local estimation (Amsaleg et al., 2019): Hill's estimator on all distances within a patch.

    scikit-dimension drops pairs closer than an absolute 1e-4. Here that limit is relative to the
    neighbourhood's radius, so that the answer doesn't depend on the data's unit.

    Parameters
    ----------
    k : int, default=20
        The neighbours of each point.

    Examples
    --------
    >>> import torchid
    >>> X = torchid.datasets.random_manifold(1000, 3, 10, curvature=0.3, random_state=0)
    >>> round(float(torchid.TLE().fit(X).dimension_))
    3
    """

    k: int = 20

    _least_k, _sums_over_ranks = 3, False

    def _local(self, distances: Tensor, patches: Callable[[], Patches]) -> Tensor:
        return patches().map(lambda some: tight_locality(some.gram()))


@dataclass(eq=False, repr=False)
class ESS(LocalEstimator):
    """Expected simplex skewness (Johnsson et al., 2015), as ``dimension_pw_`` and their mean.

    It reads the angles between pairs of neighbours, seen from their mean. All pairs are used, where
    scikit-dimension draws 5,000 of them above ``k = 100``.

    Parameters
    ----------
    k : int, optional
        The neighbours in a patch. By default up to 100, within the point's own cluster.
    statistic : {"sine", "cosine"}, default="sine"
        The paper's ESSa with triangles, or its ESSb.

    Examples
    --------
    >>> import torchid
    >>> X = torchid.datasets.random_manifold(1000, 3, 10, curvature=0.3, random_state=0)
    >>> round(float(torchid.ESS().fit(X).dimension_))
    3
    """

    statistic: str = "sine"

    _least_k, _sums_over_ranks, _minds_ties = 3, False, False

    def _local(self, distances: Tensor, patches: Callable[[], Patches]) -> Tensor:
        check_choice(self.statistic, "statistic", ("sine", "cosine"))
        found = patches()
        skewness = found.map(lambda some: simplex_skewness(centred(some.gram()), self.statistic))
        values = skewness_dimension(skewness, self.statistic)
        # Equally distant points, such as one-hot codes, are nearer to orthogonal than random ones.
        most = math.inf if found.space.metric == "hamming" else _SLACK * (found.source.shape[-1] + _SPARE)
        return values.masked_fill(values > most, math.inf)
