"""A survey reduced to a few numbers per scale, on the host."""

from dataclasses import KW_ONLY, dataclass

import numpy as np
from scipy.special import digamma
from torch import Tensor

from torchid.dimension.auto.measurement import ScaleSample
from torchid.dimension.clusters import cluster_gaps
from torchid.dimension.ties import MAX_TIED_SHARE, tied_share

# A direction with less than this share of the largest variance is absent.
_ABSENT = 1e-6
# A lenient test for gaps between clusters: chance may pass it in a few patches, but not in this share.
_GAP_SPACING, _GAP_SHARE = 6, 0.1


@dataclass(frozen=True)
class ScaleSummary:
    """One row per rung. ``sizes``, ``participation``, ``gaps`` and ``tails`` end with the whole cloud's.

    Attributes:
        ranks: the points of the full data within each scale.
        sizes: the neighbours in a patch.
        ratios: the dimension that the growth of the distances shows, without any correction.
        ties: the share of tied distances.
        cluster_gaps: the share of the patches that cross a gap to reach a few other clusters.
        density: the standard deviation of the log radius.
        mixing: the variance of the points' own log dimensions, beyond chance.
        crowding: the correlation over the points between a small radius and a high dimension of their own.
        variety: the standard deviation of the patches' log participation ratios.
        balance: the share of the neighbours' squared offsets that remains about their mean.
        participation: the participation ratio of the patches, corrected for their size.
        gaps: column ``j`` is the log ratio of the eigenvalues ``j`` and ``j + 1``, counted from 1.
        tails: column ``j`` is the share of the variance beyond the first ``j`` directions.
        span: the number of directions that the data occupy.
    """

    n_points: int
    ranks: np.ndarray
    sizes: np.ndarray
    ratios: np.ndarray
    ties: np.ndarray
    cluster_gaps: np.ndarray
    density: np.ndarray
    mixing: np.ndarray
    crowding: np.ndarray
    variety: np.ndarray
    balance: np.ndarray
    _: KW_ONLY
    participation: np.ndarray
    gaps: np.ndarray
    tails: np.ndarray
    span: int

    @classmethod
    def of(cls, rungs: list[ScaleSample], whole: Tensor, n_points: int) -> "ScaleSummary":
        """The profile of `survey`'s result."""
        by_rung = np.array([_rung_summary(rung) for rung in rungs]).T
        spectra = [values.cpu().numpy() for values in (*(rung.spectra for rung in rungs), whole[None])]
        by_spectrum = zip(*(_spectrum_summary(values, len(whole) + 3) for values in spectra), strict=True)
        participation, gaps, tails, spans = map(np.array, by_spectrum)
        ranks, sizes = (
            np.array([rung.rank for rung in rungs]),
            np.array([values.shape[1] for values in spectra]),
        )
        span = int(spans.max())
        gaps, tails = gaps[:, : span + 2].copy(), tails[:, : span + 2].copy()
        return cls(
            n_points, ranks, sizes, *by_rung, participation=participation, gaps=gaps, tails=tails, span=span
        )

    @property
    def tied(self) -> int:
        """How many of the first rungs ties spoil."""
        return int((self.ties > 2 * MAX_TIED_SHARE).cumprod().sum())

    @property
    def usable(self) -> np.ndarray:
        """The rungs that can carry the answer: from 4 neighbours, past any ties, to a third of the points."""
        end = max(min(2, len(self.ranks)), int((self.ranks <= self.n_points / 3).sum()))
        return np.arange(min(max(1, self.tied), end - 1), end)

    @property
    def crossing(self) -> np.ndarray:
        """True at the rungs where more than a few patches cross a gap."""
        return self.cluster_gaps > _GAP_SHARE

    @property
    def inner(self) -> int:
        """How many of the first rungs stay within a cluster. They include one that is usable."""
        return max(int((~self.crossing).cumprod().sum()), self.usable[0] + 1)

    @property
    def small_clusters(self) -> bool:
        """Whether the clusters are too small for a patch inside one to show all of its directions."""
        return bool(self.crossing.any()) and self.sizes[self.inner - 1] <= 2 * self.ratios[self.usable[0]]

    @property
    def whole(self) -> int:
        """The row that stands for the whole cloud: a patch's, if clusters or an outlier dwarf all else."""
        if self.crossing.any() and not self.small_clusters:
            return self.inner - 1
        reaching = np.flatnonzero(self.gaps[:, self.span])
        # Every absent direction adds its floor to the tail.
        dwarfed = self.tails[-1, 1] < 1e-4 + _ABSENT * self.sizes[-1]
        return int(reaching[-1]) if len(reaching) and dwarfed else -1


def _rung_summary(rung: ScaleSample) -> tuple[float, ...]:
    distances = rung.distances.cpu()
    logs, k = distances.log().numpy(), distances.shape[1]
    crosses = cluster_gaps(distances, k // 8 + 1, _GAP_SPACING).any(1).numpy()
    if _GAP_SHARE / 2 < crosses.mean() < 0.5:
        logs = logs[~crosses]
    # The mean of log r_j is digamma(j) / d and a constant. Blocks of ranks smooth the steps of a lattice.
    expected, found = (
        v[k // 2 :].mean() - v[k // 4 : k // 2].mean() for v in (digamma(np.arange(k) + 1), logs.mean(0))
    )
    own = np.log((logs[:, -1:] - logs).sum(1).clip(1e-4))
    radii, spectra = logs[:, -1] - logs[:, -1].mean(), rung.spectra.cpu()
    variances = spectra.sum(1)
    ties = tied_share(distances).mean()
    return (
        expected / max(found, 1e-3),
        float(ties),
        crosses.mean(),
        radii.std(),
        own.var() - 1 / (k - 1.5),
        (own * radii).mean() / (own.std() * radii.std() + 1e-4),
        float((spectra / variances[:, None]).square().sum(1).log().std(correction=0)),
        float(variances.median()),
    )


def _spectrum_summary(spectra: np.ndarray, width: int) -> tuple[float, np.ndarray, np.ndarray, int]:
    k, relative = spectra.shape[1], (spectra / spectra[:, :1]).clip(_ABSENT)
    shares = relative / relative.sum(1, keepdims=True)
    purity = np.median((shares**2).sum(1))
    gaps, tails = np.zeros(width), np.zeros(width)
    gaps[1:k] = np.log(relative[:, :-1] / relative[:, 1:]).clip(0, 4).mean(0)
    tails[1 : k + 1] = np.median(1 - shares.cumsum(1), 0).clip(0)
    participation = 1 / max((purity * k - 1) / max(k + 1 - 2 * purity, 1), 1 / 400)
    return participation, gaps, tails, int((np.median(relative, 0) > 1.001 * _ABSENT).sum())
