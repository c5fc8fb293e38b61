"""What `estimate` reports of a posterior: the answer, how far to trust it, and why."""

from dataclasses import dataclass, replace

import numpy as np

from torchid.dimension.auto.curve import Curve
from torchid.dimension.auto.posterior import DimensionPosterior
from torchid.dimension.auto.spectra import Spectra

# A curve is level within the first factor, and a difference beyond the second is worth a note.
_PLATEAU, _NOTABLE = 1.12, 1.3
# A variance of the points' own log dimensions that no evenly sampled manifold reaches.
_MIXING = 0.1
# The calibration saw no smaller cloud.
_FEWEST_POINTS = 12
# The log ratio of variances after which little of the cloud is left.
_CLIFF = 2.0


@dataclass(frozen=True)
class Diagnosis:
    """The dimension of a cloud, read at the ``scale`` of its ``curve``, with the flags behind the notes."""

    curve: Curve
    spectra: Spectra | None
    posterior: DimensionPosterior
    dimension: float
    interval: tuple[float, float]
    scale: int
    confirmed: bool
    noisy: bool
    mixed: bool
    lower_bound: bool
    on_a_quadric: bool = False

    @classmethod
    def of(cls, curve: Curve, spectra: Spectra | None, tail: float, n_features: float) -> "Diagnosis":
        """The reading whose interval leaves out the weight ``tail`` on either side."""
        posterior, span = DimensionPosterior.of(curve, spectra), spectra.span if spectra else n_features
        dimension, (low, high) = posterior.best(), posterior.quantile([tail, 1 - tail])
        octaves = np.log2(curve.ranks)
        scale = int(abs(octaves - posterior.central() @ np.log2(posterior.ranks)).argmin())
        few = curve.n_points < _FEWEST_POINTS
        confirmed = posterior.confirmed(dimension, dimension) > 0.5 and not few
        noisy = confirmed and curve.ratios[curve.finest] > _NOTABLE * max(dimension, curve.ratios[scale])
        # Below 32 neighbours, chance dominates the spread of the points' own dimensions.
        mixing = min(curve.mixing[max(4, scale)], 0.6) if curve.end > 4 and not noisy else 0
        if mixing > _MIXING:
            # The first and last deciles of a log-normal law whose harmonic mean is the ratio estimate.
            lowest, highest = curve.ratios[scale] * np.exp(mixing / 2 + 1.3 * mixing**0.5 * np.array([-1, 1]))
            low, high = min(low, lowest), max(high, min(highest, span))
        if few:
            low, high = 1, span
        bound = spectra is not None and spectra.limited and max(high, spectra.participation[-1]) >= span
        bound = bool(bound and span < n_features and not confirmed)
        interval = min(low, dimension), n_features if bound else max(high, dimension)
        return cls(
            curve, spectra, posterior, dimension, interval, scale, confirmed, noisy, mixing > _MIXING, bound
        )

    @property
    def sure_of_filled_span(self) -> bool:
        """Whether one continuous piece is surely given as many dimensions as it has directions.

        A quadric passes through any few levels or clusters, so it would say nothing of those.
        """
        apart = self.curve.tied or self.curve.crossing.any()
        if self.spectra is None or apart or not 1 < self.interval[0] == self.interval[1]:
            return False
        return self.dimension >= self.spectra.span or self.spectra.gaps[-1, int(self.dimension)] > _CLIFF

    def with_quadric(self) -> "Diagnosis":
        """The same for rows that lie on a quadric within those directions."""
        return replace(self, interval=(self.dimension - 1, self.dimension), on_a_quadric=True)

    @property
    def plateau(self) -> bool:
        """Whether the curve is level over three scales around the answer's."""
        starts = range(max(self.curve.tied, self.scale - 2), self.scale + 2)
        windows = [self.curve.ratios[start : start + 3] for start in starts]
        return any(len(window) == 3 and window.max() < _PLATEAU * window.min() for window in windows)

    def reason(self, radius: float) -> str:
        """One sentence that leads from the curve to the answer."""
        reading = f"The curve reads {self.curve.ratios[self.scale]:.3g} at a radius of {radius:.3g}"
        if self.confirmed:
            filled = self.spectra is not None and self.dimension == self.spectra.span
            check = "which fits data that fill their" if filled else "and the spectra have a gap after"
            return f"{reading}, {check} {self.dimension:.0f} direction{'s' * (self.dimension > 1)}."
        if self.lower_bound:
            return f"{reading}, and so few rows can show no more than about {self.dimension:.3g}."
        if self.posterior.central() @ self.posterior.at_gap > 0.25:
            return f"{reading}; gaps in the spectra draw that to {self.dimension:.3g}, but none is decisive."
        if self.posterior.uneven > 0.5:
            return f"{reading}; the data are too uneven for a correction, so the answer is its level there."
        return f"{reading}; simulated manifolds that look like this have {self.dimension:.3g} dimensions."

    def notes(self, radius: float) -> list[str]:
        """Sentences for the user."""
        curve, notes = self.curve, []
        ratios, n = curve.ratios[curve.finest : curve.end], curve.n_points
        if self.spectra is None:
            notes.append(
                "Neighbours only: spectra and larger scales need the points, so the answer is the "
                "uncorrected curve's, which runs low in many dimensions."
            )
        if curve.tied:
            notes.append(
                "Ties: many points have two equally near neighbours, as on a grid, in integer data or at "
                "even steps, so the smallest scales were passed over."
            )
        elif self.noisy:
            notes.append(
                f"Noise at small scales: the nearest neighbours suggest {ratios[0]:.1f} dimensions; the "
                f"answer is read at a radius of {radius:.3g}."
            )
        if not self.confirmed and min(self.dimension, curve.ratios[self.scale]) > _NOTABLE * curve.ratios[0]:
            notes.append(
                f"Close relatives: some rows have neighbours much nearer than the rest, as paraphrases do, "
                f"which suggest {curve.ratios[0]:.1f} dimensions; the answer is read beyond them."
            )
        if len(sizes := curve.ranks[self.scale :][curve.crossings[self.scale :] > 0.5]):
            notes.append(
                f"Clusters: most points lie in separate groups of up to about {sizes[0]:,}. The answer is "
                "the dimension within a group."
            )
        if not (self.plateau or self.confirmed) and len(ratios) > 2:
            notes.append(
                f"No plateau: the distance ratios move between {ratios.min():.1f} and {ratios.max():.1f}, so "
                "the dimension depends on the scale at which you look."
            )
        if self.lower_bound:
            notes.append(
                f"Few points: {n:,} cannot show more directions than they span, so the dimension is at least "
                f"{self.interval[0]:.3g}, and may be as high as the number of features."
            )
        elif n < max(30, 2 ** min(self.dimension, 64)):
            notes.append(f"Few points: {n:,} are too few to fill a space of dimension {self.dimension:.3g}.")
        if self.on_a_quadric:
            notes.append(
                f"One bend: the rows fill {self.dimension:.0f} directions but lie close to one curved "
                "surface within them, so one of those may be curvature."
            )
        if self.mixed:
            notes.append(
                "Regions differ in dimension: no one number fits them all, and the interval spans them. "
                "Hidalgo may separate them."
            )
        return notes
