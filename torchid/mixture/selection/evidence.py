"""The one test of two segments: their contrast in dimension, against what one manifold shows."""

import math
from dataclasses import dataclass
from typing import Self

from torchid.mixture.selection.angles import SetDimension

# The contrast that a cut through one manifold shows has these sources, whose variances add. All the numbers
# here are calibrated on simulated data, which `python -m benchmarks.mixture_accuracy Calibration` checks.
NULL_WEIGHTS = {
    "sampling noise": 1.2,
    "a sparse fringe": 0.06,
    "a long border": 2.0,
    "gradual variation": 0.55,
}
RAMP = 40.0
"""Per unit of border, the growth of the last: parts that vary and also run into each other are one slope."""
NULL_FLOOR = 0.02
"""What is left on large, flat and separate manifolds, from their shapes."""
EVEN_ODDS = 2.6
"""The contrast, in units of that deviation, at which two segments are as likely as one."""
SLOPE_ABOVE = 2.0
"""The log odds that each further unit adds."""
SLOPE_BELOW, SLOPE_GROWTH = 0.75, 0.38
"""What each missing unit takes away in 100 points, and the power of their number by which that grows: few
points can hide a segment."""


class Score(float):
    """A number, with a sentence in ``reason`` that explains it."""

    reason: str

    def __new__(cls, value: float, reason: str = "") -> Self:
        score = super().__new__(cls, value)
        score.reason = reason
        return score

    def __repr__(self) -> str:
        return f"{float(self):.2f} ({self.reason})" if self.reason else repr(float(self))

    __str__ = float.__repr__


@dataclass(frozen=True)
class Contrast:
    """Two sets of points, each measured alone."""

    lower: SetDimension
    higher: SetDimension
    border: float
    """The share of the smaller one's edges that cross its border in the rarer direction."""
    leaving: float
    """The share of the higher one's edges that leave it."""

    def null(self) -> dict[str, float]:
        """The deviations that the sources in `NULL_WEIGHTS` give the contrast of one manifold."""
        noise, spread = self.lower.noise + self.higher.noise, (self.lower.spread + self.higher.spread) / 2
        sizes = math.sqrt(noise), self.leaving, self.border, math.sqrt(spread) * (1 + RAMP * self.border)
        return {name: weight * size for (name, weight), size in zip(NULL_WEIGHTS.items(), sizes, strict=True)}

    def standardised(self) -> float:
        """The log ratio of the two dimensions, in deviations of that of one manifold."""
        return (self.higher.log - self.lower.log) / math.hypot(NULL_FLOOR, *self.null().values())

    def reason(self, accepted: bool) -> str:
        """What it shows, as a clause."""
        null, low, high = self.null(), math.exp(self.lower.log), math.exp(self.higher.log)
        start = f"taken alone, two parts have dimensions {low:.1f} and {high:.1f} by their angles"
        if accepted:
            return f"{start}, which differ more than within one manifold"
        if high <= low:
            return f"{start}, against the order of their ratios"
        if self.standardised() > EVEN_ODDS:
            return f"{start}, but that cut does not recur when rows are left out"
        return f"{start}, as {max(null, key=null.__getitem__)} can cause in one manifold"


def log_odds(standardised: float, n_points: int) -> float:
    """Of more than one segment in so many points, given the `Contrast.standardised` of their best cut."""
    excess = max(standardised, 0) - EVEN_ODDS
    return excess * (SLOPE_ABOVE if excess > 0 else SLOPE_BELOW * (n_points / 100) ** SLOPE_GROWTH)
