"""A wider look at a few rows, which tells whether a cloud may hold repeats and spares it a search if not."""

import math

import torch
from torch import Tensor

from torchid.distributed import gather_objects
from torchid.neighbors.redundancy.identical import COPY_GAP
from torchid.neighbors.redundancy.lists import NeighborLists
from torchid.neighbors.redundancy.repeats import MOST_REPEATS, WIDTH, gaps, pooled_evidence, quantile
from torchid.numerics import take_rows

# Rows with the nearest second neighbour, and as many with the widest first gap; then one row in some.
_CHOSEN, _ONE_IN, _FEWEST, _MOST = 4, 32, 16, 256
# Laxer than the test itself, since a false alarm costs only time.
_EXCESS, _EVIDENCE = 1.5, 6
_LARGEST_CROWD = 1024
# The ranks that show a crowd's own dimension. Noise in more features than this reads no higher.
_OWN_RANKS, _OWN_FEATURES = (3, 24), 20


def probe(lists: NeighborLists) -> tuple[Tensor, Tensor]:
    """How suspect each cloud is, ``(batch,)`` from 0 to 1, and the ``(batch, 1)`` radius of its crowds."""
    _, valid, lengths, _ = lists.current(2)
    cloud, n_rows = lists.cloud, valid.sum(1, keepdim=True).clamp_min(1)
    rows = lists.everyone if lists.sample is None else lists.sample
    usable, (first, second) = cloud.present(rows), lists.lengths[..., :2].unbind(-1)
    scores = torch.stack([second, first / second], 1).where(usable[:, None], math.inf)
    chosen = scores.topk(min(_CHOSEN, rows.shape[1]), largest=False).indices.flatten(1)
    # Multiples of the golden ratio share no stride with the rows, and any first few are spread evenly.
    counts = (n_rows // (1 if lists.exact >= WIDTH else _ONE_IN)).clamp(_FEWEST, _MOST).minimum(n_rows)
    counts = counts * usable.sum(1, keepdim=True) // n_rows
    steps = torch.arange(int(counts.max()), device=cloud.device)
    spread = torch.searchsorted(
        usable.cumsum(1), (steps * 0.618034 % 1 * usable.sum(1, keepdim=True)).long() + 1
    )
    places = torch.cat([chosen, spread.clamp_max(rows.shape[1] - 1)], 1)
    probes = rows.gather(1, places)
    wide = take_rows(lists.lengths, places) if lists.exact >= WIDTH else cloud.neighbors(WIDTH, probes)[0]
    asked = usable.gather(1, places)
    asked[:, chosen.shape[1] :] &= steps < counts
    is_chosen = (torch.arange(places.shape[1], device=cloud.device) < chosen.shape[1]).expand_as(asked)
    surprise = gaps(lists.joined(wide[..., :WIDTH]), lists.joined(asked))[1]
    # The most extreme of many rows is less surprising than one drawn blindly.
    surprise -= lists.joined(is_chosen)[..., None] * (n_rows[..., None] / _CHOSEN).log()
    evidence = pooled_evidence(surprise, lists.joined(asked).sum(1), _EXCESS).amax((1, 2))

    tightest = slice(chosen.shape[1] // 2)
    crowd, asked = wide[:, tightest, :WIDTH], asked[:, tightest]
    hidden = asked & (WIDTH * crowd[..., -1] < _extent(lists, probes))
    if any(gather_objects(bool(hidden.any()), cloud.group)):
        crowd = cloud.neighbors(min(_LARGEST_CROWD, cloud.size), probes[:, tightest])[0]
    radius = _crowd_radius(lists, lists.joined(crowd), lists.joined(asked), lengths[..., 0], valid)
    return (evidence / _EVIDENCE - 1).clamp(0, 1), radius


def _extent(lists: NeighborLists, rows: Tensor) -> Tensor:
    """``(batch, 1)``: a rough diameter of each cloud, from a few of its rows."""
    cloud = lists.cloud
    some = cloud.space.prepare(take_rows(cloud.points, rows[:, -_FEWEST:]), cloud.device)
    spans = some.flatten(1) if cloud.space.metric == "precomputed" else cloud.space.norm(some - some[:, :1])
    return lists.joined(spans.nan_to_num(posinf=0.0)).amax(1, keepdim=True)


def _crowd_radius(
    lists: NeighborLists, lengths: Tensor, asked: Tensor, nearest: Tensor, valid: Tensor
) -> Tensor:
    """``(batch, 1)``: how far apart rows lie in a crowd, a large group of copies, if these lengths show one.

    A group of n rows is a crowd if it is n times narrower than the spacing of the others, and fills the
    features as rounding does. With a low dimension of its own it is a cluster, however tight.
    """
    sizes = torch.arange(2, lengths.shape[-1] + 1, device=lengths.device)
    apart = (sizes * lengths[..., :-1] < lengths[..., 1:].nan_to_num(posinf=0.0)) & (sizes > MOST_REPEATS + 1)
    if not bool(apart.any()):
        return lengths.new_zeros(len(lengths), 1)
    (found, last), n_points = apart.max(-1, keepdim=True), lists.present().sum(1, keepdim=True)
    size, radius, beyond = last[..., 0] + 2, *lengths.gather(-1, torch.cat([last, last + 1], -1)).unbind(-1)
    low, high = _OWN_RANKS
    own = (high - low) / (
        lengths[..., high - 1 : high] / lengths[..., :high].maximum(lengths[..., low - 1 : low])
    ).log().sum(-1)
    found = (
        found[..., 0]
        & asked
        & ((size <= high) | (2 * own >= min(lists.cloud.points.shape[-1], _OWN_FEATURES)))
    )
    others = valid & (nearest > radius.where(found, 0).amax(1, keepdim=True))
    share = others.sum(1, keepdim=True) / valid.sum(1, keepdim=True)
    n_distinct = n_points * (share + (1 - share) / size)
    gap = beyond.fmin(quantile(nearest, others, 0.5)) / radius
    # Where there are few distinct rows to each crowd's many, the crowds could as well be the data's clusters.
    found &= (size < n_distinct) & (gap > size.where(4 * size <= n_distinct, COPY_GAP))
    return 2 * radius.where(found, 0).amax(1, keepdim=True)
