"""From the evidence to a distribution over the dimension.

A Student law for ``log d`` has its centre at the finest scale's reading plus ``bias``, and the width
``exp(log_width)``. As the cloud becomes ``uneven``, unlike the manifolds on which those two were learned, it
fades into the plain reading at a fixed share of the points. Beside that law, each whole dimension has its
density times ``exp(whole)``, which is large only at a gap in the spectra. Against all of that together, a
lower dimension that shows at a larger scale has the odds ``exp(lower)``.

Each of these four heads is a sum of features, or of products of two, weighted as ``calibration.json`` says.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import logsumexp, stdtrit

from torchid.dimension.auto.curve import Curve
from torchid.dimension.auto.evidence import Evidence
from torchid.dimension.auto.spectra import Spectra
from torchid.dimension.calibration import CALIBRATION

_FREEDOM, _LOG_PEAK = 5, -0.9686
_QUANTILES = stdtrit(_FREEDOM, (np.arange(201) + 0.5) / 201)
# The plain reading's width: its 95% interval, a factor of 1.9 either way, spans most curves of real data.
_PLAIN_WIDTH = 0.25
_LOG_WIDTHS = -5, -0.8
# Without any gap, a whole number has this log weight beside the continuous law.
_NO_GAP = -4
# The answer is the mean of the weight between these quantiles: a whole number only if it holds all of that.
_TRIM = 0.25


def log_density(logs: Any, centre: Any, width: Any, xp: Any = np) -> Any:
    """The Student law's log density per unit of dimension, at log dimensions in the array library ``xp``."""
    z = (logs - centre) / width
    return _LOG_PEAK - (_FREEDOM + 1) / 2 * xp.log1p(z * z / _FREEDOM) - xp.log(width) - logs


def continuous_law(
    heads: dict[str, Any], finest: Any, steady: Any, uneven: Any, xp: Any = np
) -> tuple[Any, Any]:
    """The centre and the width of the Student law."""
    centre, width = finest + heads["bias"], xp.exp(heads["log_width"].clip(*_LOG_WIDTHS))
    return centre + uneven * (steady - centre), width + uneven * (_PLAIN_WIDTH - width)


def whole_odds(head: Any, logs: Any, centre: Any, width: Any, xp: Any = np) -> Any:
    """The log odds of whole dimensions against the continuous law."""
    return head + _NO_GAP + log_density(logs, centre, width, xp)


@dataclass(frozen=True)
class DimensionPosterior:
    """Weighted values of the dimension in ascending order, the rank at which each was read, and if at a gap.

    ``uneven`` is the weight of the plain reading against the corrected one.
    """

    values: np.ndarray
    weights: np.ndarray
    ranks: np.ndarray
    at_gap: np.ndarray
    uneven: float

    @classmethod
    def of(cls, curve: Curve, spectra: Spectra | None) -> "DimensionPosterior":
        """The posterior of one cloud. Without spectra there is only the plain reading."""
        (steady, steady_rank), finest_rank, n = curve.steady(), curve.ranks[curve.finest], len(_QUANTILES)
        if spectra is None:
            values = np.exp(steady + _PLAIN_WIDTH * _QUANTILES).clip(1)
            return cls(values, np.full(n, 1 / n), np.full(n, steady_rank), np.zeros(n, bool), 1)
        seen = Evidence.of(curve, spectra)
        heads: dict[str, Any] = {
            head: sum(value * seen.term(head, name) for name, value in terms.items())
            for head, terms in CALIBRATION["estimate"].items()
        }
        uneven = seen.cloud["uneven"]
        centre, width = continuous_law(heads, seen.finest, seen.steady, uneven)
        # A fractal dust is below 1, but chance alone must not take an answer there.
        spread = np.exp(centre + width * _QUANTILES).clip(min(1, np.exp(centre[0])), spectra.span)
        logs = np.r_[np.full(n, -np.log(n)), whole_odds(heads["whole"], np.log(seen.whole), centre, width)]
        values, logs = np.r_[spread, seen.whole, seen.lower], np.r_[logs - logsumexp(logs), heads["lower"]]
        read_at = np.full(n, steady_rank if uneven > 0.5 else finest_rank)
        ranks = np.r_[read_at, np.full(len(seen.whole), finest_rank), curve.ranks[seen.lower_scales]]
        order = values.argsort()
        return cls(values[order], np.exp(logs - logsumexp(logs))[order], ranks[order], order >= n, uneven)

    def central(self) -> np.ndarray:
        """The weights of the central half, scaled to sum to 1."""
        weights = np.diff(np.r_[0, self.weights.cumsum()].clip(_TRIM, 1 - _TRIM))
        return weights / weights.sum()

    def best(self) -> float:
        """The geometric mean of the central half. Unlike a mode, it moves smoothly with the weights."""
        weights = self.central()
        values = self.values[weights > 0]
        return float(values[0] if values[0] == values[-1] else np.exp(weights @ np.log(self.values)))

    def quantile(self, levels: Any) -> np.ndarray:
        """The values at these cumulative weights."""
        return self.values[np.searchsorted(self.weights.cumsum()[:-1], levels)]

    def confirmed(self, lowest: float, highest: float) -> float:
        """The weight that gaps in the spectra give to the whole numbers in a range."""
        return float(self.weights @ (self.at_gap & (lowest <= self.values) & (self.values <= highest)))
