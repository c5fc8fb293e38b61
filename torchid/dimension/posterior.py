"""From a profile to a distribution over the dimension.

Each scale proposes a Student law for ``log d`` around its ratio estimate, and carries a weight. Each whole
dimension then gains or loses weight by the gaps in the spectra; what a scale keeps for fractional dimensions
stays spread over its law. The five quantities in ``HEADS`` are sums of features, or of products of two, whose
coefficients are in ``calibration.json``.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from torchid.dimension.calibration import CALIBRATION
from torchid.dimension.evidence import Features, Profile, candidates, gap_features, scale_features

HEADS = {
    "bias": "the centre of log d, less the log of the scale's ratio estimate",
    "log_width": "the log of the law's width",
    "scale": "the log weight of the scale",
    "fraction": "the log weight of fractional dimensions within it",
    "whole": "the log weight of one whole dimension within it",
}
FREEDOM = 5
_LOG_PEAK = -0.9686
_QUANTILES = stdtrit(FREEDOM, (np.arange(101) + 0.5) / 101)


@dataclass(frozen=True)
class Evidence:
    """The features of the usable scales, and of the whole ``dimensions`` at the scales that ``places`` name."""

    levels: np.ndarray
    places: np.ndarray
    dimensions: np.ndarray
    of_scales: Features
    of_dimensions: Features

    @classmethod
    def of(cls, profile: Profile) -> "Evidence":
        """Everything that the heads can read."""
        places, dimensions = candidates(profile)
        gaps = gap_features(profile, places, dimensions)
        scales = scale_features(profile, gaps, places)
        both = {name: values[places] for name, values in scales.items()} | gaps
        return cls(np.log(profile.ratios[profile.usable]), places, dimensions, scales, both)

    def term(self, head: str, name: str) -> np.ndarray:
        """The values of a term of a head, written ``"feature"`` or ``"feature * feature"``."""
        features = self.of_dimensions if head == "whole" else self.of_scales
        first, _, second = name.partition(" * ")
        return features[first] * features[second or "one"]


def log_student(z: Any, xp: Any = np) -> Any:
    """The log density of Student's law, for arrays of the library ``xp``."""
    return _LOG_PEAK - (FREEDOM + 1) / 2 * xp.log1p(z * z / FREEDOM)


def log_weights(
    levels: Any, places: Any, dimensions: Any, heads: dict[str, Any], xp: Any = np
) -> tuple[Any, ...]:
    """Each scale's centre, width and fractional log weight, and the log weights of the whole dimensions."""
    centre, width = levels + heads["bias"].clip(-0.7, 1.4), xp.exp(heads["log_width"].clip(-5, 0))
    logs = xp.log(dimensions)
    # A whole dimension takes the law's mass over a unit step, which is 1 / d wide in log d.
    prior = log_student((logs - centre[places]) / width[places], xp) - xp.log(width[places]) - logs
    return centre, width, heads["scale"] + heads["fraction"], heads["scale"][places] + heads["whole"] + prior


@dataclass(frozen=True)
class Posterior:
    """Weighted values of the dimension, in ascending order, with the rung that proposed each."""

    values: np.ndarray
    weights: np.ndarray
    rungs: np.ndarray

    @classmethod
    def of(
        cls, profile: Profile, model: dict[str, dict[str, float]] = CALIBRATION["estimate"]
    ) -> "Posterior":
        """The posterior under the coefficients of ``model``."""
        seen = Evidence.of(profile)
        heads = {
            head: sum(value * seen.term(head, name) for name, value in model[head].items()) for head in HEADS
        }
        centre, width, fractional, whole = log_weights(seen.levels, seen.places, seen.dimensions, heads)
        spread = np.exp(centre[:, None] + width[:, None] * _QUANTILES)
        spread = spread.clip(min(1, np.exp(seen.levels.min()) / 1.25), profile.span)
        values = np.concatenate([seen.dimensions, spread.ravel()])
        logs = np.concatenate([whole, np.repeat(fractional - np.log(len(_QUANTILES)), len(_QUANTILES))])
        rungs = np.concatenate([profile.usable[seen.places], np.repeat(profile.usable, len(_QUANTILES))])
        weights, order = np.exp(logs - logs.max()), values.argsort()
        return cls(values[order], weights[order] / weights.sum(), rungs[order])

    def quantile(self, levels: Any) -> np.ndarray:
        """The values at these cumulative weights."""
        return self.values[np.searchsorted(self.weights.cumsum()[:-1], levels)]
