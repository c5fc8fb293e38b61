"""The neighbour distances reduced to a few numbers for each scale, on the host."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import digamma
from torch import Tensor

from torchid.dimension.auto.measurement import ESTIMATE_K, ScaleSample
from torchid.dimension.clusters import cluster_gaps
from torchid.dimension.ties import MAX_TIED_SHARE, tied_share

# A lenient test for gaps between clusters: chance may pass it in a few patches, but not in this share.
_GAP_SPACING, _GAP_SHARE = 6, 0.1
# Only even steps along a curve make the first two neighbours read this many times what the next two do.
_NEAR_TIES = 4
# At one point in this many, 500 rows have about 4 neighbours, and all larger samples see the same scale.
_STEADY_SHARE = 160


@dataclass(frozen=True)
class Curve:
    """The dimension against the scale, and how much the points differ there. Each array runs over the scales.

    Attributes
    ----------
    ranks, sizes
        The points of the full data within each scale, and the neighbours that were measured there.
    ratios
        The dimension that the growth of the distances shows, without any correction.
    ties, crossings
        The share of tied distances, and of the neighbourhoods that cross a gap to other clusters.
    radius_spread
        The standard deviation of the log radius.
    growth_spread
        The coefficient of variation of the points' own growth.
    mixing
        The variance of the points' own log dimensions, beyond chance.
    crowding
        The correlation over the points between a small radius and a high dimension of their own.
    """

    n_points: int
    ranks: np.ndarray
    sizes: np.ndarray
    ratios: np.ndarray
    ties: np.ndarray
    crossings: np.ndarray
    radius_spread: np.ndarray
    growth_spread: np.ndarray
    mixing: np.ndarray
    crowding: np.ndarray

    @classmethod
    def of(cls, samples: list[ScaleSample], n_points: int) -> "Curve":
        """The summary of one cloud's scales."""
        rows = [
            (sample.rank, sample.distances.shape[1], *_summary(sample.distances.cpu())) for sample in samples
        ]
        return cls(n_points, *map(np.array, zip(*rows, strict=True)))

    @cached_property
    def end(self) -> int:
        """How many scales are local: they hold at most a third of the points."""
        return max(min(2, len(self.ranks)), int((self.ranks <= self.n_points / 3).sum()))

    @cached_property
    def tied(self) -> int:
        """How many of the first scales ties spoil."""
        spoilt = self.ties > 2 * MAX_TIED_SHARE
        spoilt[0] |= self.ratios[0] > _NEAR_TIES * self.ratios[:2][-1]
        return min(int(spoilt.cumprod().sum()), self.end - 1)

    @cached_property
    def finest(self) -> int:
        """The first scale that can carry the answer: from 4 neighbours, and past any ties."""
        return min(max(1, self.tied), self.end - 1)

    @property
    def crossing(self) -> np.ndarray:
        """True at the scales where more than a few neighbourhoods cross a gap between clusters."""
        return self.crossings > _GAP_SHARE

    @cached_property
    def inner(self) -> int:
        """How many of the first scales stay within a cluster. They include the `finest`."""
        return max(int((~self.crossing).cumprod().sum()), self.finest + 1)

    @property
    def cluster_size(self) -> int:
        """About how many points most clusters hold; all of them if there are no gaps."""
        return int(self.ranks[self.crossings > 0.5].min(initial=self.n_points))

    def at(self, values: np.ndarray, rank: float) -> float:
        """A statistic at any rank, interpolated between the scales within a cluster."""
        within = slice(self.tied, self.inner)
        return float(np.interp(np.log(rank), np.log(self.ranks[within]), values[within]))

    def broad(self, values: np.ndarray) -> float:
        """A statistic of how neighbourhoods differ, at sizes for which chance matters little."""
        return (self.at(values, 32) + self.at(values, 64)) / 2

    def read(self, rank: float) -> tuple[float, float]:
        """The log dimension at a rank, and its slope per octave, from a line through the scales around it."""
        within = slice(self.tied, min(self.end, self.inner))
        octaves, logs = np.log2(self.ranks[within]), np.log(self.ratios[within])
        octaves = octaves - np.clip(np.log2(rank), octaves[0], octaves[-1])
        weights = np.exp(-(octaves**2) / 2) * np.sqrt(self.sizes[within])
        weights /= weights.sum()
        offsets = octaves - weights @ octaves
        slope = (weights * offsets) @ logs / (weights @ offsets**2 + 0.02)
        return weights @ logs - slope * (weights @ octaves), slope

    def steady(self) -> tuple[float, float]:
        """The highest log dimension over two octaves that hold a fixed share of the points, and its rank.

        That scale doesn't move as rows are added, and the top of the curve lies beyond close relatives.
        """
        first = max(np.clip(self.n_points / _STEADY_SHARE, 4, ESTIMATE_K), self.ranks[self.finest])
        last = self.ranks[min(self.end, self.inner) - 1]
        return max((self.read(rank)[0], rank) for rank in (first * np.array([1, 2, 4])).clip(None, last))

    def evenness(self) -> float:
        """Up to 1, where the nearest neighbours vary no more than those of a uniform sample must."""
        # In such a sample the first of these is 0.8 and the second 0.75.
        radii = self.radius_spread[self.tied] * np.exp(self.read(self.ranks[self.finest])[0])
        score = np.clip(3 - 2 * radii, 0, 1) * np.clip(2 - self.growth_spread[self.finest] / 0.75, 0, 1)
        # Chance alone lifts the score of uneven data to about a quarter.
        return float(np.clip(2 * score - 0.5, 0, 1))


def _summary(distances: Tensor) -> tuple[float, ...]:
    logs, k = distances.log().numpy(), distances.shape[1]
    crosses = cluster_gaps(distances, k // 8 + 1, _GAP_SPACING).any(1).numpy()
    if _GAP_SHARE / 2 < crosses.mean() < 0.5:
        logs = logs[~crosses]
    # The mean of log r_j is digamma(j) / d and a constant. Blocks of ranks smooth the steps of a lattice.
    expected, growth = (
        v[..., k // 2 :].mean(-1) - v[..., k // 4 : k // 2].mean(-1)
        for v in (digamma(np.arange(k) + 1), logs)
    )
    own, radii = np.log((logs[:, -1:] - logs).sum(1).clip(1e-4)), logs[:, -1] - logs[:, -1].mean()
    mean_growth = max(growth.mean(), 1e-3)
    return (
        expected / mean_growth,
        float(tied_share(distances).mean()),
        crosses.mean(),
        radii.std(),
        growth.std() / mean_growth,
        own.var() - 1 / (k - 1.5),
        (own * radii).mean() / (own.std() * radii.std() + 1e-4),
    )
