"""Finding the segments of a sample: cut while the two sides differ, then join the parts that are alike."""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import fmean

import torch
from torch import Tensor

from torchid.mixture.selection.evidence import EVEN_ODDS, Contrast, Score, log_odds
from torchid.mixture.selection.regions import Region

# A cut that is in doubt is searched for again with each of this many folds of the points left out.
_N_FOLDS = 8
# The standardised contrast of real data varies about this much between such searches. They stop when their
# mean is three standard errors from even odds, or when they have taken this many points or two rounds.
_SCATTER, _MOST_POINTS, _MOST_SEARCHES = 0.6, 40_000, 2 * _N_FOLDS


@dataclass(frozen=True, eq=False)
class Cut:
    """The log odds that a region holds two segments, and its lower and higher side if it has a cut at all."""

    score: Score
    sides: tuple[Region, ...] = ()


def pooled_cut(region: Region, min_difference: float) -> Cut:
    """The region's best cut. One in doubt is placed by the vote, and judged by the mean, of many searches."""
    if (first := region.best_cut()) is None:
        return Cut(Score(log_odds(0, len(region)), "the ratios suggest no further cut"))
    contrast, low, high = first
    pooled, most = contrast.standardised(), min(_MOST_SEARCHES, _MOST_POINTS // len(region))
    found, votes = [pooled], [_votes(low, high)]
    while abs(pooled - EVEN_ODDS) < 3 * _SCATTER / math.sqrt(len(found)) and len(found) <= most:
        if (fold := (len(found) - 1) % _N_FOLDS) == 0:
            folds = torch.randperm(len(region), generator=region.generator, device=low.rows.device) % _N_FOLDS
        again = region.without(folds == fold).best_cut()
        found.append(again[0].standardised() if again else 0.0)
        votes.append(_votes(*again[1:]) if again else torch.zeros_like(votes[0]))
        higher, agreements = _majority(torch.stack(votes)[:, region.rows])
        # A search that found another cut is no evidence for this one.
        pooled = fmean(max(z, 0) * agreement for z, agreement in zip(found, agreements, strict=True))
    if len(found) > 1 and pooled > EVEN_ODDS:
        sides = region.part(region.rows[~higher]), region.part(region.rows[higher])
        if agreed := sides[0].contrast(sides[1]):
            contrast, (low, high) = agreed, sides
    return Cut(_score(contrast, pooled, len(region), min_difference), (low, high))


def _votes(low: Region, high: Region) -> Tensor:
    """For each point of the sample -1, 1, or 0 if it is on neither side."""
    votes = torch.zeros_like(low.present, dtype=torch.int64)
    return votes.index_fill_(0, low.rows, -1).index_fill_(0, high.rows, 1)


def _majority(votes: Tensor) -> tuple[Tensor, list[float]]:
    """The higher side by ``(searches, points)`` votes, and each search's overlap with it.

    The overlap is the Jaccard index of the smaller side.
    """
    # The first search saw every point, and breaks ties.
    higher, cast = 2 * votes.sum(0) + votes[0] > 0, votes != 0
    same = cast & ((votes > 0) == higher)
    shared = torch.minimum((same & higher).sum(1), (same & ~higher).sum(1))
    return higher, (shared / (shared + (cast & ~same).sum(1)).clamp(min=1)).tolist()


def _score(contrast: Contrast, standardised: float, n_points: int, min_difference: float) -> Score:
    difference, accepted = (
        math.exp(contrast.higher.log) - math.exp(contrast.lower.log),
        standardised > EVEN_ODDS,
    )
    if accepted and difference < min_difference:
        return Score(log_odds(0, n_points), f"two parts differ by {difference:.2f}, less than min_difference")
    return Score(log_odds(standardised, n_points), contrast.reason(accepted))


class SegmentSearch:
    """The ``regions`` into which a sample is divided so far."""

    def __init__(self, whole: Region, min_difference: float) -> None:
        self.regions, self._whole, self._min_difference = [whole], whole, min_difference
        self._cuts: dict[Region, Cut] = {}

    def choose(self, most: int) -> dict[int, Score]:
        """Settle on at most ``most`` regions. Returns the log odds of each number of them against one."""
        # Parts of one segment may lie on both sides of an early cut, so there is room for more than the most.
        self.divide(2 * most - 1, 0)
        steps = self._join_alike(most)
        if len(self.regions) < most:
            # A cut that is still wanted here was left out for lack of room.
            steps += [score for region in self.regions if (score := self._cut(region).score) <= 0]
        steps = [Score(0.0, "no cut"), *sorted(steps, reverse=True)][:most]
        return {k + 1: Score(total, steps[k].reason) for k, total in enumerate(accumulate(steps))}

    def divide(self, count: int, above: float) -> None:
        """Make the best cut until there are ``count`` regions, or none has log odds ``above`` these."""
        while len(self.regions) < count:
            divisible = [region for region in self.regions if self._cut(region).sides]
            best = max(divisible, key=lambda region: self._cut(region).score, default=None)
            if best is None or self._cut(best).score <= above:
                return
            self.regions.remove(best)
            self.regions += self._cut(best).sides

    def labels(self) -> Tensor:
        """``(points,)`` regions by rising dimension."""
        labels = torch.zeros_like(self._whole.rows)
        for label, region in enumerate(_by_dimension(self.regions)):
            labels[region.rows] = label
        return labels

    def _cut(self, region: Region) -> Cut:
        if region not in self._cuts:
            self._cuts[region] = pooled_cut(region, self._min_difference)
        return self._cuts[region]

    def _between(self, low: Region, high: Region) -> Score:
        """The two sides of one cut keep its pooled score."""
        for cut in self._cuts.values():
            if cut.sides == (low, high):
                return cut.score
        if (contrast := low.contrast(high)) is None:
            return Score(log_odds(0, len(low) + len(high)), "a part has too few points of its own")
        return _score(contrast, contrast.standardised(), len(low) + len(high), self._min_difference)

    def _join_alike(self, most: int) -> list[Score]:
        """Join neighbours in dimension, the most alike first. Returns the scores of the borders left."""
        while True:
            self.regions = _by_dimension(self.regions)
            scores = [self._between(*pair) for pair in pairwise(self.regions)]
            if len(scores) < most and all(score > 0 for score in scores):
                return scores
            at = scores.index(min(scores))
            low, high = self.regions[at : at + 2]
            joined = low.part(torch.cat([low.rows, high.rows]).sort().values)
            self.regions[at : at + 2], self._cuts[joined] = [joined], Cut(scores[at], (low, high))


def _by_dimension(regions: list[Region]) -> list[Region]:
    if len(regions) == 1:
        return regions
    return sorted(regions, key=lambda region: region.dimension.log if region.dimension else 0)
