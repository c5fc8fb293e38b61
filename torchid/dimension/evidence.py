"""A survey reduced to named, bounded features: of each scale, and of each whole dimension at each scale.

They are a few thousand numbers, so they are handled on the host.
"""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from scipy.special import digamma
from torch import Tensor

from torchid.dimension.base import MAX_TIED_SHARE, tied_share
from torchid.dimension.survey import Rung

Features: TypeAlias = dict[str, np.ndarray]

# A direction with less than this share of the largest variance is absent.
_ABSENT = 1e-6


@dataclass(frozen=True)
class Profile:
    """One row per rung. ``sizes``, ``participation``, ``gaps`` and ``tails`` have a last row for the whole cloud.

    Attributes:
        ranks: the points of the full data within each scale.
        sizes: the neighbours in a patch.
        ratios: the dimension that the growth of the distances shows, without any correction.
        ties: the share of tied distances.
        density: the standard deviation of the log radius.
        mixing: the variance of the points' own log dimensions, beyond chance.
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
    density: np.ndarray
    mixing: np.ndarray
    balance: np.ndarray
    participation: np.ndarray
    gaps: np.ndarray
    tails: np.ndarray
    span: int

    @classmethod
    def of(cls, rungs: list[Rung], whole: Tensor, n_points: int) -> "Profile":
        """The profile of `survey`'s result."""
        by_distance = np.array([_distance_summary(rung) for rung in rungs]).T
        spectra = [values.cpu().numpy() for values in (*(rung.spectra for rung in rungs), whole[None])]
        by_spectrum = zip(*(_spectrum_summary(values, len(whole) + 3) for values in spectra), strict=True)
        participation, gaps, tails, spans = map(np.array, by_spectrum)
        ranks, sizes = (
            np.array([rung.rank for rung in rungs]),
            np.array([values.shape[1] for values in spectra]),
        )
        span = int(spans.max())
        gaps, tails = gaps[:, : span + 2].copy(), tails[:, : span + 2].copy()
        ratios, ties, density, mixing, balance = by_distance
        return cls(
            n_points, ranks, sizes, ratios, ties, density, mixing, balance, participation, gaps, tails, span
        )

    @property
    def usable(self) -> np.ndarray:
        """The rungs that can carry the answer: past the ties of a lattice, and short of the whole cloud."""
        last = max(1, int((self.ranks <= self.n_points / 3).sum()))
        return np.arange(min(int((self.ties > 2 * MAX_TIED_SHARE).cumprod().sum()), last - 1), last)

    def view(self, start: np.ndarray, size: np.ndarray) -> np.ndarray:
        """The first row from ``start`` on whose patches have ``size`` neighbours; failing that, the last."""
        rows = np.arange(len(self.sizes))
        return (((rows >= start[..., None]) & (self.sizes >= size[..., None])) | (rows == rows[-1])).argmax(
            -1
        )


def _distance_summary(rung: Rung) -> tuple[float, ...]:
    distances = rung.distances.cpu()
    logs, k = distances.log().numpy(), distances.shape[1]
    # The mean of log r_j is digamma(j) / d and a constant. Blocks of ranks smooth the steps of a lattice.
    expected, found = (
        v[k // 2 :].mean() - v[k // 4 : k // 2].mean() for v in (digamma(np.arange(k) + 1), logs.mean(0))
    )
    own = np.log((logs[:, -1:] - logs).sum(1).clip(1e-4))
    balance = rung.spectra.sum(1).median()
    ties = tied_share(distances).mean()
    return (
        expected / max(found, 1e-3),
        float(ties),
        logs[:, -1].std(),
        own.var() - 1 / (k - 1.5),
        float(balance),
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


def candidates(profile: Profile) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of a place in ``usable`` and a whole dimension that the ratios at that scale don't rule out."""
    whole, ratios = np.arange(1, profile.span + 1), profile.ratios[profile.usable, None]
    lowest = np.minimum(0.55 * ratios, profile.span)
    places, columns = ((whole >= lowest) & (whole <= ratios * (2.2 + ratios / 40) + 1)).nonzero()
    return places, whole[columns]


def scale_features(profile: Profile, gaps: Features, places: np.ndarray) -> Features:
    """``(usable scales,)`` features, given those of the `candidates`."""
    at, n = profile.usable, profile.n_points
    ratios = profile.ratios[at]
    level, last = np.log(ratios), len(profile.ranks) - 1
    patch = profile.view(at, np.maximum(8, 2 * ratios))
    local, logs = np.minimum(patch, last), np.log(profile.participation)
    curved = np.zeros(len(at) + 1)
    np.maximum.at(curved, places + 1, (gaps["near_gap"] - gaps["whole_gap"]) * (gaps["excess"] < 0.45))
    # The clearest gap that a coarser scale shows at a much lower dimension: the mark of noise at this one.
    lower = (places > np.arange(len(at))[:, None]) & (np.exp(gaps["size"]) < 0.6 * ratios[:, None])
    coarser = (lower * gaps["near_gap"] * (gaps["excess"] > -0.35)).max(1, initial=0)

    def change(steps: int) -> np.ndarray:
        return (level[(np.arange(len(at)) + steps).clip(0, len(at) - 1)] - level).clip(-1, 1)

    return {
        "one": np.ones(len(at)),
        "level": level.clip(-1, 5),
        "sparseness": np.log1p(ratios / np.log1p(n / profile.ranks[at])).clip(0, 4),
        "next": change(1),
        "later": change(2),
        "previous": change(-1),
        "above_finer": (level - np.minimum.accumulate(level)).clip(0, 1),
        "below_finer": (np.maximum.accumulate(level) - level).clip(0, 2),
        "above_coarser": (level - np.minimum.accumulate(level[::-1])[::-1]).clip(0, 2),
        "curved_finer": np.maximum.accumulate(curved)[:-1].clip(0, 2),
        "gap_coarser": coarser,
        "spread": (logs[patch] - level).clip(-1, 1.5),
        "spread_whole": (logs[-1] - logs[patch]).clip(-1, 2),
        "spread_growth": (logs[local] - logs[(local - 1).clip(0)]).clip(-0.5, 0.5),
        "room": (np.log(profile.span) - level).clip(-0.5, 2),
        "filling": np.full(len(at), np.clip(logs[min(2, last)] - np.log(profile.span), -2, 0)),
        "density": np.log1p(profile.density[at] * ratios).clip(0, 2.5),
        "balance": profile.balance[local].clip(0.3, 1),
        "mixing": np.log1p(3 * profile.mixing[local].clip(0, 1)),
        "ties": np.full(len(at), profile.ties[0]),
        "rank": np.log(profile.ranks[at]).clip(0, 6),
        "finest": (at == at[0]) * 1.0,
        "sampling": ((min(n, 1024) * profile.sizes[at] / 100) ** -0.5).clip(0, 2),
    }


def gap_features(profile: Profile, places: np.ndarray, m: np.ndarray) -> Features:
    """``(candidates,)`` features: the spectra around direction ``m``, in three views.

    The near view is the smallest patch at this scale or above that can show ``m`` directions, the wide view is
    about four times as large, and the last is the whole cloud.
    """
    at = profile.usable[places]
    views = {"near": profile.view(at, 1.5 * m + 1), "wide": profile.view(at + 2, 6 * m), "whole": -1}
    earlier = np.maximum.accumulate(profile.gaps, 1)
    around = (m[:, None] + np.array([-5, -4, -3, -2, 2, 3, 4, 5])).clip(1, profile.span)
    features = {
        "one": np.ones(len(m)),
        "excess": np.log(m / profile.ratios[at]).clip(-1, 1.5),
        "size": np.log(m).clip(0, 5),
        "is_one": (m == 1) * 1.0,
        "is_span": (m == profile.span) * 1.0,
        "below_span": (m == profile.span - 1) * 1.0,
        "near_size": np.log(profile.sizes[views["near"]].clip(0, 256) / m).clip(0, 4),
        "wide_size": np.log(profile.sizes[views["wide"]].clip(0, 256) / m).clip(0, 4),
    }
    for name, row in views.items():
        before, gap, after = (np.log1p(profile.gaps[row, m + step] / 0.05) for step in (-1, 0, 1))
        usual = np.median(profile.gaps[np.reshape(row, (-1, 1)), around], 1)
        features |= {
            f"{name}_contrast": np.log((profile.gaps[row, m] + 0.01) / (usual + 0.01)).clip(0, 2.5),
            f"{name}_gap": profile.gaps[row, m].clip(0, 3),
            f"{name}_log_gap": gap,
            f"{name}_peak": (gap - np.maximum(before, after)).clip(-0.5, 1),
            f"{name}_before": before,
            f"{name}_after": after,
            f"{name}_earlier": earlier[row, m - 1].clip(0, 3),
            f"{name}_tail": np.log1p(profile.tails[row, m] / 0.003),
        }
    return features
