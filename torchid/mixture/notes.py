"""What a fit has to say beyond its numbers, in plain sentences."""

import math
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from torchid.dimension import estimate
from torchid.distributed import Group
from torchid.mixture.data import Data
from torchid.mixture.selection.angles import FEWEST_POINTS
from torchid.mixture.selection.evidence import Score
from torchid.mixture.selection.segments import SAMPLE_SIZE
from torchid.sampling import make_generator

SURE = 0.9
"""A number of segments that is less likely than this gets a note."""
AGREEMENT = 0.1
"""Two dimensions agree if they differ by less than this share, or by less than a half."""
# With one dimension throughout, some 5% of the local intervals miss it.
_GRADUAL_SHARE = 0.25


def segment_estimates(data: Data, labels: Tensor, count: int, group: Group) -> Tensor:
    """``(count,)``: `torchid.estimate` on each segment's points alone, or NaN where it has too few.

    No rank of a process group holds a whole segment, so there the points are a sample.
    """
    points, groups, device = data.points, data.groups, labels.device
    found = labels.new_full((count,), math.nan, dtype=torch.float64)
    if group is not None:
        rows, points = data.sample(SAMPLE_SIZE, make_generator(0, device), group)
        labels, groups = labels[rows], None if groups is None else groups[rows]
    # The fit has merged what it was asked to.
    settings: dict[str, Any] = {"groups": groups, "merge_repeats": False, "device": device}
    settings |= {"metric": data.space.metric, "period": data.space.period}
    for segment, size in enumerate(labels.bincount().tolist()):
        if size >= FEWEST_POINTS:
            mask = None if size == len(labels) else labels == segment
            # A refusal, as of a neighbour graph that is too narrow, leaves NaN and gets a note.
            with suppress(ValueError):
                found[segment] = float(estimate(points, mask=mask, **settings).dimension)
    return found


def doubt(scores: dict[int, Score], distribution: dict[int, float]) -> list[str]:
    """The runner-up among the numbers of segments, if the choice is not `SURE`."""
    chosen, *others = sorted(distribution, key=lambda count: -distribution[count])
    if distribution[chosen] >= SURE:
        return []
    other = others[0]
    return [
        f"The number of segments is in doubt: {chosen} has a probability of {distribution[chosen]:.0%} and "
        f"{other} of {distribution[other]:.0%}. The reason: {scores[max(chosen, other)].reason}."
    ]


def gradual_variation(local: Tensor, intervals: Tensor, labels: Tensor, dimensions: Tensor) -> list[str]:
    """The range of the local dimension, for the segments in which it is not constant."""
    notes = []
    for segment, dimension in enumerate(dimensions.tolist()):
        inside = labels == segment
        low, high = intervals[inside].T
        if float(((low > dimension) | (high < dimension)).sum()) > _GRADUAL_SHARE * len(low):
            ordered = local[inside].sort().values
            ends = (float(ordered[int(share * len(ordered))]) for share in (0.1, 0.9))
            where = "the data" if len(dimensions) == 1 else f"segment {segment}"
            notes.append(
                "Within {} the local dimension varies without a clear border: it lies between {:.1f} and "
                "{:.1f} for 80% of the points.".format(where, *ends)
            )
    return notes


def disagreements(dimensions: Tensor, estimates: Tensor, sizes: Tensor, k: int) -> list[str]:
    """Why `torchid.estimate` gives a segment another dimension than its ratios up to rank ``k`` do."""
    notes = []
    for segment, (ours, alone, size) in enumerate(torch.stack([dimensions, estimates, sizes], 1).tolist()):
        subject = "The data have" if len(dimensions) == 1 else f"Segment {segment} has"
        start = f"{subject} dimension {ours:.1f} among the {k} nearest neighbours"
        if math.isnan(alone) and size:
            notes.append(
                f"{start}; the {size:.0f} points are too few or too alike for estimate to check that."
            )
        elif abs(ours - alone) > max(0.5, AGREEMENT * alone):
            cause = "ratios read low in many dimensions, in small clusters and among close pairs"
            if ours > alone:
                cause = "noise and curvature at that scale raise the ratios"
                cause += ", as do neighbours in other segments" * (len(dimensions) > 1)
            notes.append(f"{start} and {alone:.3g} by estimate, which corrects for this: {cause}.")
    return notes
