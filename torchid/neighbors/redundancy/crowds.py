"""Crowds: large groups of near-copies, which outlast any neighbour list."""

import torch
from torch import Tensor

from torchid.neighbors.redundancy.identical import COPY_GAP
from torchid.neighbors.redundancy.lists import NeighborLists
from torchid.neighbors.redundancy.repeats import MOST_REPEATS
from torchid.numerics import quantile

_LARGEST = 1024
# The ranks that show a group's own dimension. Noise in more features than this reads no higher.
_OWN_RANKS, _OWN_FEATURES = (3, 24), 20
# With fewer distinct rows than this to each row of a group, the groups could as well be the data's clusters.
_OUTNUMBERED = 4


def crowd_radius(lists: NeighborLists, probes: Tensor) -> Tensor:
    """``(batch, 1)``: how far apart the rows of a crowd lie, if one of the ``(batch, rows)`` is in one, or 0.

    A group of n rows is a crowd if it is n times narrower than the spacing of the others, and fills the
    features as rounding does. With a low dimension of its own it is a cluster, however tight.
    """
    cloud, (low, high) = lists.cloud, _OWN_RANKS
    lengths = lists.joined(cloud.neighbors(max(min(_LARGEST, cloud.size), high), probes)[0])
    sizes = torch.arange(2, lengths.shape[-1] + 1, device=lengths.device)
    apart = (sizes * lengths[..., :-1] < lengths[..., 1:].nan_to_num(posinf=0.0)) & (sizes > MOST_REPEATS + 1)
    found, last = apart.max(-1)
    size, (radius, beyond) = last + 2, lengths.gather(-1, torch.stack([last, last + 1], -1)).unbind(-1)
    inner = lengths[..., :high].maximum(lengths[..., low - 1, None])
    own = (high - low) / (inner[..., -1:] / inner).log().sum(-1)
    found &= lists.joined(cloud.present(probes))
    found &= (size <= high) | (2 * own >= min(cloud.points.shape[-1], _OWN_FEATURES))
    if not bool(found.any()):
        return lengths.new_zeros(len(lengths), 1)
    _, valid, nearest, _ = lists.current(1)
    others = valid & (nearest[..., 0] > radius.where(found, 0).amax(1, keepdim=True))
    share = others.sum(1, keepdim=True) / valid.sum(1, keepdim=True)
    n_distinct = lists.present().sum(1, keepdim=True) * (share + (1 - share) / size)
    gap = beyond.fmin(quantile(nearest[..., 0], others, 0.5)) / radius
    found &= (size < n_distinct) & (gap > size.where(_OUTNUMBERED * size <= n_distinct, COPY_GAP))
    return 2 * radius.where(found, 0).amax(1, keepdim=True)
