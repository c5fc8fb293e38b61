"""What `estimate` reports of a profile: the answer, how far to trust it, and why."""

from dataclasses import dataclass

import numpy as np

from torchid.dimension.auto.posterior import DimensionPosterior
from torchid.dimension.auto.summary import ScaleSummary

_PLATEAU = 1.12
_NOISE = 1.3
_MIXING = 0.1
# The calibration saw no smaller cloud.
_FEWEST_POINTS = 12


@dataclass(frozen=True)
class Diagnosis:
    """The dimension, read at ``rung``. It is ``sure`` if one whole number holds four fifths of the weight."""

    dimension: float
    interval: tuple[float, float]
    rung: int
    sure: bool
    plateau: bool
    noisy: bool
    mixed: bool

    @classmethod
    def of(cls, profile: ScaleSummary, tail: float, n_features: int) -> "Diagnosis":
        """The reading whose interval leaves out the weight ``tail`` on either side."""
        posterior, ratios, first = DimensionPosterior.of(profile), profile.ratios, profile.usable[0]
        dimension, (low, high) = posterior.best(), posterior.quantile([tail, 1 - tail])
        agreeing = posterior.weights * (abs(posterior.values / dimension - 1) < 0.1)
        rung = int(np.bincount(posterior.rungs, agreeing).argmax())
        windows = [ratios[start : start + 3] for start in range(max(profile.tied, rung - 2), rung + 2)]
        plateau = any(len(window) == 3 and window.max() < _PLATEAU * window.min() for window in windows)
        noisy = ratios[first] > _NOISE * max(dimension, ratios[rung])
        # Below 32 neighbours, chance dominates the spread of the points' own dimensions.
        mixing = min(profile.mixing[max(4, rung)], 0.6) if profile.usable[-1] >= 4 and not noisy else 0
        mixed, few = mixing > _MIXING, profile.n_points < _FEWEST_POINTS
        if mixed:
            # The first and last deciles of a log-normal law whose harmonic mean is the ratio estimate.
            lowest, highest = ratios[rung] * np.exp(mixing / 2 + 1.3 * mixing**0.5 * np.array([-1, 1]))
            low, high = min(low, lowest), max(high, min(highest, profile.span))
        if few:
            low, high = 1, profile.span if profile.span < profile.n_points - 1 else n_features
        sure = posterior.weights[posterior.values == dimension].sum() > 0.8 and not (mixed or few)
        return cls(dimension, (min(low, dimension), max(high, dimension)), rung, sure, plateau, noisy, mixed)

    def notes(self, profile: ScaleSummary, radius: float, n_duplicates: int) -> list[str]:
        """Sentences for the user."""
        notes, curve, n = [], profile.ratios[profile.usable], profile.n_points
        if n_duplicates:
            notes.append(
                f"Duplicates: {n_duplicates:,} of {n + n_duplicates:,} rows were merged into others."
            )
        if profile.tied:
            notes.append(
                f"Ties: {profile.ties[0]:.0%} of the points have two equally near neighbours, as on a grid "
                "or in integer data, so the smallest scales were passed over."
            )
        if self.noisy:
            notes.append(
                f"Noise at small scales: the nearest neighbours suggest {curve[0]:.1f} dimensions; the "
                f"answer is read at a radius of {radius:.3g}."
            )
        if len(sizes := profile.ranks[self.rung :][profile.cluster_gaps[self.rung :] > 0.5]):
            notes.append(
                f"Clusters: most points lie in separate groups of up to about {sizes[0]:,}. The answer is "
                "the dimension within a group."
            )
        if not (self.plateau or self.sure) and len(curve) > 2:
            notes.append(
                f"No plateau: the distance ratios move between {curve.min():.1f} and {curve.max():.1f}, so "
                "the dimension depends on the scale at which you look."
            )
        if n < max(30, 2 ** min(self.dimension, 64)):
            basis = "the spectrum" if self.sure else "a correction calibrated on simulated manifolds"
            notes.append(
                f"Few points: {n:,} are too few to fill a space of dimension {self.dimension:.3g}. The "
                f"distance ratios alone give {profile.ratios[self.rung]:.1f}; the answer rests on {basis}."
            )
        if self.mixed:
            notes.append(
                "Regions differ in dimension: no one number fits them all, and the interval spans them. "
                "Hidalgo may separate them."
            )
        return notes
