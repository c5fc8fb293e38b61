"""A dimension for every point that varies smoothly along the neighbour graph."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from torchid.dimension import gamma_interval, pooled_design
from torchid.mixture.data import Data
from torchid.mixture.model import POTTS_Q
from torchid.sampling import make_generator

# Three rounds pool some 30 points on a surface and over 100 in ten dimensions.
_ROUNDS = 3
_N_PROBES = 7


def local_dimensions(data: Data, labels: Tensor, confidence: float) -> tuple[Tensor, Tensor]:
    """The ``(points,)`` dimensions, pooled within the segments ``labels``, and ``(points, 2)`` intervals.

    Each round averages the ratio statistic over the points that share a neighbour. Hubs get no more weight
    than other points, so the mean over a segment stays that of its ratios.
    """
    own = torch.arange(len(labels), device=labels.device)[:, None]
    pools = torch.cat([own, data.neighbors[:, :POTTS_Q]], 1) * (int(labels.max()) + 1) + labels[:, None]
    keys, order = pools.flatten().sort(stable=True)
    first = torch.cat([keys.new_ones(1, dtype=torch.bool), keys.diff() > 0])
    members, starts = order // pools.shape[1], first.nonzero()[:, 0]
    pools = torch.empty_like(order).scatter_(0, order, first.cumsum(0) - 1).view_as(pools)

    def pooled(values: Tensor, rounds: int) -> Tensor:
        for _ in range(rounds):
            values = embedding_bag(pools, embedding_bag(members, values, starts, mode="mean"), mode="mean")
        return values

    # What is left of random signs shows how many points each average is worth.
    generator = make_generator(0, labels.device)
    signs = 2 * torch.randint(2, (len(labels), _N_PROBES), generator=generator, device=labels.device) - 1
    values = pooled(torch.cat([data.statistics.float()[:, None], signs.float()], 1), _ROUNDS)
    share = pooled(values[:, 1:].square().mean(1, keepdim=True), 1)[:, 0].double()
    # A pool is worth no more than its segment.
    share = share.maximum(1 / labels.bincount().double()[labels])
    n_ratios = data.n_ratios / pooled_design(data.n_ratios + 1) / share
    dimensions = data.n_ratios / values[:, 0].double()
    intervals = gamma_interval(dimensions, n_ratios, confidence)
    return dimensions.clamp(max=data.largest_dimension), intervals.clamp(max=data.largest_dimension)
