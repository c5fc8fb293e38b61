"""The dimension of a set of points taken alone, from the angles within its neighbourhoods.

Ratios read low in a small cluster and high on a sparse fringe. But in ``d`` isotropic dimensions the mean
squared cosine between two unrelated differences is ``1 / d`` at any size and density, so angles can judge
what the ratios propose. Neighbours are not quite unrelated, so all sets read high alike: by about 9% at
10 dimensions and 18% at 40.
"""

from dataclasses import dataclass
from functools import cache
from itertools import combinations

import torch
from torch import Tensor

from torchid.dimension import TIE
from torchid.dimension.ratios import spacings
from torchid.memory import chunks
from torchid.mixture.model import N_RATIOS
from torchid.neighbors import Cloud, Space
from torchid.sparse import used_columns, used_width

FEWEST_POINTS = 12
"""A point and the neighbours that are searched for it. No smaller set has a dimension."""
# A patch is a point and its nearest. Larger ones are less noisy, but blur more of the differences.
_PATCH, _MOST_PATCHES = 8, 1000
# The ways in which the twelve points are split in two.
_N_SPLITS = 8
# A spacing this many times the mean of a point's others is a jump to another cluster. Under the Pareto law
# fewer than 2% of the points have one.
_JUMP = 10.0
# A neighbour graph has no angles. The ratios that stand in for them vary this much with size and density.
_SPREAD_OF_RATIOS = 0.2


@dataclass(frozen=True)
class SetDimension:
    """The log dimension of a set's neighbourhoods.

    Attributes
    ----------
    log : float
        Its mean.
    noise : float
        The variance of that mean, if the neighbourhoods were independent.
    spread : float
        Its variance from place to place, without the sampling noise.
    """

    log: float
    noise: float
    spread: float


def set_dimension(cloud: Cloud, generator: torch.Generator) -> SetDimension | None:
    """Of distinct points in random order; None if too few have their neighbours in their own cluster."""
    points = cloud.points[0]
    if len(points) < FEWEST_POINTS:
        return None
    rows = torch.arange(min(len(points), _MOST_PATCHES), device=generator.device)
    lengths, neighbors = (part[0] for part in cloud.neighbors(FEWEST_POINTS - 1, rows[None]))
    steps = spacings(lengths.double())
    steps = steps[:, :N_RATIOS] if cloud.is_graph else steps
    usable = _without_jump(steps)
    if int(usable.sum()) < FEWEST_POINTS:
        return None
    if cloud.is_graph:
        logs, spread = -steps[usable].mean(1).clamp(min=TIE).log(), _SPREAD_OF_RATIOS**2
    else:
        patches = torch.cat([rows[:, None], neighbors], 1)[usable].to(points.device)
        squares = _squared_lengths(points, patches, cloud.space).to(rows.device)
        logs = log_dimension(squares, rows[:_PATCH])
        # Less about one standard error, so that the noise of few points does not pass for spread.
        spread = max(_spread(squares, generator) - float(logs.var()) / len(logs) ** 0.5, 0)
    return SetDimension(float(logs.mean()), float(logs.var()) / len(logs), spread)


def log_dimension(squares: Tensor, members: Tensor) -> Tensor:
    """Minus the log of the mean squared cosine between differences that share no point.

    ``squares`` is ``(patches, m, m)`` squared distances, and the result ``(patches, ...)`` for the points
    that ``(..., size)`` ``members`` name.
    """
    quadruples = torch.tensor(_disjoint_pairs(members.shape[-1]), device=members.device)
    (a, b, c, d), table = members[..., quadruples].unbind(-1), squares.permute(1, 2, 0).contiguous()
    dots = table[a, d].add_(table[b, c]).sub_(table[a, c]).sub_(table[b, d])
    cosines = dots.square_().div_(table[a, b].mul_(table[c, d]).clamp_(min=1e-30)).mean(-2) / 4
    # Equidistant points have no finite dimension.
    return -cosines.clamp(TIE, 1).log().movedim(-1, 0)


@cache
def _disjoint_pairs(size: int) -> list[tuple[int, ...]]:
    pairs = combinations(range(size), 2)
    return [first + second for first, second in combinations(pairs, 2) if not set(first) & set(second)]


def _without_jump(steps: Tensor) -> Tensor:
    """Also false where the neighbours have run out, and the spacings are not finite."""
    largest = steps.amax(1)
    return largest <= _JUMP * (steps.sum(1) - largest) / (steps.shape[1] - 1)


def _spread(squares: Tensor, generator: torch.Generator) -> float:
    """The covariance between two random halves of each patch, which share a place but no noise."""
    order = torch.rand(_N_SPLITS, FEWEST_POINTS, generator=generator, device=squares.device).argsort()
    logs = log_dimension(squares, order.unflatten(1, (2, -1)))
    return float((logs - logs.mean(0)).prod(-1).mean())


def _squared_lengths(points: Tensor, patches: Tensor, space: Space) -> Tensor:
    """``(patches, m, m)`` in float32 among the points of each patch, relative to the largest."""
    if space.metric == "precomputed":
        lengths = points[patches[:, :, None], patches[:, None]].double()
    else:
        m = patches.shape[1]
        width = used_width(points, m)
        parts = chunks(len(patches), m * (24 * width + m * space.pair_bytes(width)), points.device)
        lengths = torch.cat([_lengths_within(points[patches[part]], space) for part in parts])
    return (lengths / lengths.amax((1, 2), keepdim=True)).square().float()


def _lengths_within(patches: Tensor, space: Space) -> Tensor:
    patches = space.prepare(used_columns(patches, rotate=space.is_flat), patches.device).double()
    if not space.is_flat:
        return space.all_lengths(patches, patches)
    # Around one of their own, products lose no digits that matter, and are many times faster.
    patches = patches - patches[:, :1]
    return torch.cdist(patches, patches, compute_mode="use_mm_for_euclid_dist")
