"""From the evidence to a distribution over the dimension.

The ratio estimate at the finest scale, corrected by ``bias``, is the centre of a Student law for ``log d``
of width ``exp(log_width)``. Each whole dimension takes its share of that law times ``exp(whole)``, which
rewards gaps in the spectra, and the law itself stays, times ``exp(fraction)``, for fractals. Against all of
that together, a lower dimension that shows at a larger scale has the odds ``exp(noise)``.

Each of these five heads is a sum of features, or of products of two, weighted as ``calibration.json`` says.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import logsumexp, stdtrit

from torchid.dimension.auto.evidence import Evidence
from torchid.dimension.auto.summary import ScaleSummary
from torchid.dimension.calibration import CALIBRATION

_FREEDOM = 5
_WIDEST = 0.5
_LOG_PEAK = -0.9686
_QUANTILES = stdtrit(_FREEDOM, (np.arange(201) + 0.5) / 201)


def log_density(dimensions: Any, centre: Any, width: Any, xp: Any = np) -> Any:
    """The Student law's log density per unit of dimension, for arrays of the library ``xp``."""
    z = (xp.log(dimensions) - centre) / width
    return _LOG_PEAK - (_FREEDOM + 1) / 2 * xp.log1p(z * z / _FREEDOM) - xp.log(width * dimensions)


@dataclass(frozen=True)
class DimensionPosterior:
    """Weighted values of the dimension, in ascending order, with the rung at which each was read."""

    values: np.ndarray
    weights: np.ndarray
    rungs: np.ndarray

    @classmethod
    def of(
        cls, profile: ScaleSummary, model: dict[str, dict[str, float]] = CALIBRATION["estimate"]
    ) -> "DimensionPosterior":
        """The posterior under the coefficients of ``model``."""
        seen = Evidence.of(profile)
        heads: dict[str, Any] = {
            head: sum(value * seen.term(head, name) for name, value in terms.items())
            for head, terms in model.items()
        }
        # Features that are all extreme at once, as no calibration problem's are, shrink the correction.
        doubt = (np.exp(heads["log_width"]) / _WIDEST).clip(1)
        centre, width = seen.level + heads["bias"] / doubt**2, np.exp(heads["log_width"]) / doubt
        lowest = min(seen.fine[0], np.exp(seen.level[0]) / 1.25)
        spread = np.exp(centre + width * _QUANTILES).clip(lowest, seen.fine[-1])
        whole = heads["whole"] + log_density(seen.fine, centre, width)
        logs = np.r_[whole, np.repeat(heads["fraction"] - np.log(len(spread)), len(spread))]
        rungs = np.r_[np.full(len(logs), profile.usable[0]), seen.rungs]
        values, logs = np.r_[seen.fine, spread, seen.coarse], np.r_[logs - logsumexp(logs), heads["noise"]]
        order = values.argsort()
        return cls(values[order], np.exp(logs - logsumexp(logs))[order], rungs[order])

    def best(self) -> float:
        """The value of least expected relative error; a whole one, unless the fractional ones weigh more."""
        whole = self.values % 1 == 0
        weights = (self.weights * whole if self.weights[whole].sum() > 0.5 else self.weights) / self.values
        return self.values[np.searchsorted(weights.cumsum()[:-1], weights.sum() / 2)]

    def quantile(self, levels: Any) -> np.ndarray:
        """The values at these cumulative weights."""
        return self.values[np.searchsorted(self.weights.cumsum()[:-1], levels)]
