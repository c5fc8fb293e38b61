"""A wider look at a few rows, by which independent rows leave after few operations and one read."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchid.distributed import all_reduce_sum, world_size
from torchid.neighbors.cloud import Cloud
from torchid.neighbors.redundancy.frames import BY_CHANCE, NOTICEABLE
from torchid.neighbors.redundancy.lists import NeighborLists
from torchid.neighbors.redundancy.repeats import HIGHEST_DIMENSION, MOST_REPEATS, WIDTH
from torchid.numerics import median, take_rows
from torchid.readback import read

# The rows with the nearest second neighbour, and as many with the widest first gap. Then rows spread evenly:
# the most if their lists are at hand, else the root of their number, by which the cost fades as they grow.
_CHOSEN, _FEWEST, _MOST = 4, 16, 256
# Its multiples share no stride with the rows.
_GOLDEN = (math.sqrt(5) - 1) / 2
# The rival to independence: this share of the rows have a spacing whose rate is lower by this share.
_SHARE, _SLOWER = 0.3, 0.6
# The log likelihood ratio that raises the alarm. It is low, since a false alarm costs only time.
_ALARM = 4
# Up to this many rows, or on a card values, longer lists for all cost less than a second search for a few.
_FEW_ROWS, _FEW_VALUES = 2**8, 2**21


class Signs(NamedTuple):
    """What some cloud of a batch may hold."""

    equal: bool
    suspicion: Tensor | None
    """``(batch,)`` of repeats, from 0 to 1 and continuous in the points; None if it is 0 in every cloud."""
    crowds: bool
    frames: bool
    tightest: Tensor
    """``(batch, rows)`` of this rank."""


def first_width(cloud: Cloud, k: int) -> int:
    """How many neighbours to search for at first, if ``k`` are wanted."""
    n_rows = len(cloud.points) * cloud.size
    few = n_rows <= _FEW_ROWS or (
        cloud.device.type != "cpu" and n_rows * cloud.points.shape[2] <= _FEW_VALUES
    )
    return min(max(k, WIDTH if few else 2), max(cloud.size - 1, 2))


def screen(lists: NeighborLists) -> Signs:
    """Look for signs of rows that are not independent."""
    lists.refresh(2)
    cloud, rows, (first, second) = lists.cloud, lists.rows, lists.lengths[..., :2].unbind(-1)
    n_rows, valid = rows.shape[1], None if cloud.mask is None else cloud.present(rows)
    scores, is_wide = torch.stack([second, first / second], 1), lists.exact >= min(WIDTH, cloud.size - 1)
    scores = scores if valid is None else scores.where(valid[:, None], math.inf)
    chosen = scores.topk(n_chosen := min(_CHOSEN, n_rows), largest=False).indices.flatten(1)
    count = min(_MOST if is_wide else max(math.isqrt(n_rows), _FEWEST), _MOST, n_rows)
    spread = torch.linspace(0, _GOLDEN * n_rows * (count - 1), count, dtype=torch.int64, device=cloud.device)
    spread = spread.remainder_(max(n_rows, 1)).expand(len(rows), -1)
    if valid is not None:
        among_valid = spread * valid.sum(1, keepdim=True) // max(n_rows, 1)
        spread = torch.searchsorted(valid.cumsum(1), among_valid + 1).clamp_max_(n_rows - 1)
    places = torch.cat([chosen, spread], 1)
    probes = places if lists.sample is None else rows.gather(1, places)
    wide = take_rows(lists.lengths[..., :WIDTH], places) if is_wide else cloud.neighbors(WIDTH, probes)[0]
    if valid is not None:
        wide = wide.where(valid.gather(1, places)[..., None], math.inf)
    adjacent = (lists.indices[..., :2] - cloud.numbered(rows)[..., None]).abs_() == 1
    some = cloud.space.prepare(take_rows(cloud.points, probes[:, -_FEWEST:]), cloud.device)
    seen = [wide, some[:, :1] if cloud.space.metric == "precomputed" else some, adjacent.sum((1, 2))]
    # One cloud's few numbers are judged on the host, which needs the verdict anyway.
    wide, some, n_adjacent = read(*seen) if len(rows) == 1 and cloud.group is None else seen

    ranks = torch.arange(1, wide.shape[-1], device=wide.device)
    spacings = (wide[..., 1:] / wide[..., :-1]).log_().nan_to_num_(0.0, 0.0).mul_(ranks)
    suspicion = _suspicion(cloud, wide, spacings, count)
    # A crowd's edge is in sight, or the whole list lies in a speck of the cloud.
    edges = spacings[:, :n_chosen, MOST_REPEATS:] > MOST_REPEATS * math.log(MOST_REPEATS)
    specks = WIDTH * wide[:, :n_chosen, -1:, None] < _spans(cloud, some)[:, None, None]
    ordered = n_adjacent >= NOTICEABLE * n_rows + BY_CHANCE / world_size(cloud.group)
    flags = torch.stack([x.any() for x in (wide[..., 0] == 0, suspicion, edges, specks, ordered)])
    equal, repeats, edge, speck, frames = read(all_reduce_sum(flags.long(), cloud.group))[0].tolist()
    suspected = suspicion.to(cloud.device) if repeats else None
    return Signs(equal, suspected, edge or speck, frames or valid is not None, probes[:, :n_chosen])


def _suspicion(cloud: Cloud, wide: Tensor, spacings: Tensor, count: int) -> Tensor:
    """From the lengths and spacings of the chosen rows, which are followed by ``count`` others."""
    inner, outer, n_chosen = spacings[..., :MOST_REPEATS], spacings[..., MOST_REPEATS:], wide.shape[1] - count
    rate = outer.mean(-1, keepdim=True).reciprocal_().sub_(0.5).nan_to_num_(1.0).clamp_(1, HIGHEST_DIMENSION)
    # A gap that ends in a tie, as in discrete data, shows no dimension.
    surprise = inner * rate.where(spacings.roll(-1, -1)[..., :MOST_REPEATS] > 0, 1)
    if count:
        # Outliers that lie together are no nearer to each other than rows usually are.
        surprise *= wide[..., : surprise.shape[-1]] < median(wide[:, -count:, -1:], 1)
    surprise[:, :n_chosen] -= math.log(cloud.size / _CHOSEN)
    odds = math.log(_SHARE * (1 - _SLOWER) / (1 - _SHARE))
    ratios = torch.nn.functional.softplus(_SLOWER * surprise + odds).add_(math.log(1 - _SHARE))
    # Rows that were drawn blindly and show nothing are no argument against those that were chosen.
    evidence = torch.cat([part.sum(1) for part in ratios.split([n_chosen, count], 1)], 1)
    return (all_reduce_sum(evidence, cloud.group).amax(1) / _ALARM - 1).clamp_(0, 1)


def _spans(cloud: Cloud, some: Tensor) -> Tensor:
    """``(batch, n)`` lengths from the first of a few prepared rows, which show the cloud's extent."""
    if cloud.space.metric == "precomputed":
        return some[:, 0].nan_to_num(posinf=0.0)
    return cloud.space.norm(some - some[:, :1])
