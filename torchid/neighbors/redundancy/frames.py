"""Frames in time: rows whose nearest neighbours are the rows before and after them."""

import itertools

import numpy as np
import torch
from scipy.sparse import csgraph, csr_matrix
from torch import Tensor

from torchid.neighbors.redundancy.lists import NeighborLists
from torchid.numerics import flagged_rows, quantile

# A recording with fewer independent rows than this is read as the curve that it traces.
_FEWEST_ROWS = 128
# Thinning starts if this share of the rows neighbour their successors, and ends at this one. Fewer move no
# estimate by more than its error.
NOTICEABLE, _NEGLIGIBLE = 0.04, 0.02
# Chance gives about as many neighbours at lag 1 as at each lag from this to twice this, and at most so many
# more than twice that.
_LONGER_LAGS, BY_CHANCE = 8, 10
# The neighbours that should hold no successor: as many as the mixtures and most estimators read.
_CLEARED = 8
# Shuffled frames have a gap after their two nearest: the widest spacing, and this many times the first.
# The second number is three standard errors of that ratio of medians, from one row.
_CHAINED, _MEDIAN_ERROR = 1.5, 6
# The share of its peak to which a wider stride must bring the order's hold: to be thinned, and to be noted.
_RELEASED, _LOOSENED = 0.5, 0.8
_QUERIES, _STRIDE_STEP = 512, 4


class _Timeline:
    """``(batch, points)`` rows in the order of time, or None for their own order."""

    def __init__(self, order: Tensor | None) -> None:
        self.order = order

    def places(self, present: Tensor) -> Tensor:
        """``(batch, points)``: how many present rows come before each."""
        if self.order is None:
            return present.cumsum(1) - 1
        return self.order.scatter(1, self.order, present.gather(1, self.order).cumsum(1) - 1)

    def lags(self, present: Tensor, rows: Tensor, valid: Tensor, indices: Tensor) -> Tensor:
        """``(batch, rows, 2)`` steps among the present rows to each row's two nearest; 0 where not valid."""
        places = self.places(present)
        ends = places.gather(1, indices.flatten(1)).view_as(indices)
        return (ends - places.gather(1, rows)[..., None]) * valid[..., None]

    def shares(self, lists: NeighborLists, present: Tensor, stride: Tensor) -> tuple[Tensor, Tensor]:
        """Of the rows at a ``(batch, 1)`` stride: the share with a neighbour at lag 1, and at the commonest.

        The turns of a coil and the lines of a grid lie one fixed lag apart.
        """
        places = self.places(present)
        some = present & (places % stride == 0)
        n_rows = some.sum(1, keepdim=True)
        asked = lists.own(some & (places // stride % (n_rows // _QUERIES).clamp_min(1) == 0))
        rows = flagged_rows(asked)
        indices = lists.cloud.restricted(lists.own(some)).neighbors(2, rows)[1]
        rows, valid, indices = map(lists.joined, (lists.cloud.numbered(rows), asked.gather(1, rows), indices))
        shares = _counts(self.lags(some, rows, valid, indices), int(n_rows.max())) / valid.sum(1, True)
        lags = torch.arange(shares.shape[1], device=shares.device)
        return shares[:, 1], (shares * ((lags > 0) & (4 * lags <= n_rows))).amax(1)


def _counts(lags: Tensor, longest: int) -> Tensor:
    """``(batch, longest + 1)`` rows that have one of their two nearest at each lag."""
    first, second = lags.abs().unbind(-1)
    lags = torch.cat([first, second * (second != first)], 1).clamp_max(longest + 1)
    return lags.new_zeros(len(lags), longest + 2).scatter_add_(1, lags, torch.ones_like(lags))[:, :-1]


def _unshuffled(lists: NeighborLists) -> tuple[Tensor, Tensor]:
    """Which clouds lie in chains, and their rows in order along the minimum spanning tree."""
    rows, valid, lengths, indices = lists.current(4)
    first, second, third = (
        j * quantile(lengths.log().diff()[..., j - 1], valid, 0.5)[:, 0] for j in (1, 2, 3)
    )
    # In discrete data, ties give spacings of 0.
    ratio = _CHAINED * (1 + _MEDIAN_ERROR / valid.sum(1).sqrt())
    chained = (second > ratio * first) & (second > third) & (first * third > 0)
    if not bool(chained.any()):
        return chained, rows
    lists.complete(4)
    rows, valid, lengths, indices = lists.current(4)
    order, n = rows.clone(), rows.shape[1]
    for cloud in chained.nonzero()[:, 0].tolist():
        linked = valid[cloud, :, None] & lengths[cloud].isfinite()
        weights, starts, ends = (
            x.cpu().numpy() for x in (lengths[cloud][linked], linked.nonzero()[:, 0], indices[cloud][linked])
        )
        # An extra node, far from all, joins the pieces.
        edges = np.r_[starts, np.full(n, n)], np.r_[ends, :n]
        graph = csr_matrix((np.r_[weights / weights.max(), np.full(n, 2.0)], edges), (n + 1, n + 1))
        walk = csgraph.depth_first_order(csgraph.minimum_spanning_tree(graph), n, False, False)
        order[cloud] = torch.as_tensor(walk[1:], device=order.device)
    return chained, order


def _thin(lists: NeighborLists, time: _Timeline, thinning: Tensor) -> None:
    """In the marked clouds, drop some of the rows that neighbour their successors until few do."""
    seeds, marked_clouds = itertools.count(), thinning
    while bool(thinning.any()):
        lists.complete(_CLEARED)
        rows, valid, lengths, indices = lists.current(_CLEARED)
        lags, n_left = time.lags(valid, rows, valid, indices).abs() * lengths.isfinite(), valid.sum(1)
        # Where rows grow scarce, it is enough to clear the two nearest.
        lags[..., 2:] *= (n_left >= 3 * _FEWEST_ROWS)[:, None, None]
        linked, longer = lags == 1, (lags > _LONGER_LAGS) & (lags <= 2 * _LONGER_LAGS)
        by_chance = 2 * longer.sum((1, 2)) / _LONGER_LAGS + BY_CHANCE
        thinning = thinning & (linked.sum((1, 2)) > by_chance.maximum(_NEGLIGIBLE * n_left))
        marked = linked.any(-1).long().scatter_add(1, indices.flatten(1), linked.flatten(1).long()) > 0
        # Never two in a row, so that a run of repeats keeps one; and at random, since even steps along
        # parallel passes would make a lattice.
        draws = torch.rand(
            rows.shape[1] + 2, generator=torch.Generator().manual_seed(next(seeds)), device="cpu"
        )
        lowest = (draws[1:-1] < draws[:-2].minimum(draws[2:])).to(rows.device)
        lists.drop(marked & lowest[time.places(valid)] & thinning[:, None])
    if bool(marked_clouds.any()):
        # Too few are left to tell from chance, but in these clouds they are more likely frames than not.
        rows, valid, _, indices = lists.current(2)
        lists.drop((time.lags(valid, rows, valid, indices)[..., 0] == -1) & marked_clouds[:, None])


def merge_frames(lists: NeighborLists, suspicion: Tensor | None) -> bool:
    """Thin frames until they no longer neighbour their successors, if they ever stop doing so.

    Sorted rows and a curve never stop: at a wider stride more of them do, not fewer. Clouds under a
    ``suspicion`` of repeats may be frames that were shuffled. Returns whether some were too short to thin.
    """
    if lists.cloud.size < 2 * _FEWEST_ROWS:
        return False
    (rows, valid, _, indices), present, time = lists.current(2), lists.present(), _Timeline(None)
    n_rows = present.sum(1, keepdim=True)
    adjacent = (time.lags(present, rows, valid, indices).abs() == 1).any(-1).sum(1)
    peak, suspect = adjacent / valid.sum(1), adjacent >= NOTICEABLE * valid.sum(1) + BY_CHANCE
    if suspicion is not None and bool((uneven := (suspicion > 0) & ~suspect).any()):
        found, walks = _unshuffled(lists.of_clouds(uneven))
        if bool(found.any()):
            chained = torch.zeros_like(uneven)
            order = torch.arange(present.shape[1], device=present.device).repeat(len(present), 1)
            chained[uneven], order[uneven] = found, walks
            time, peak, suspect = _Timeline(order), peak.where(~chained, 1), suspect | chained
    suspect &= n_rows[:, 0] >= 2 * _FEWEST_ROWS
    if not bool(suspect.any()):
        return False

    strides = [(n_rows // _FEWEST_ROWS).clamp_min(1)]
    while int(strides[0].max()) >= 2 * _STRIDE_STEP:
        strides.insert(0, (strides[0] // _STRIDE_STEP).where(strides[0] >= 2 * _STRIDE_STEP, strides[0]))
    start, hold = torch.ones_like(n_rows), torch.ones_like(peak)
    for stride in strides:
        share, commonest = time.shares(lists, present, stride)
        # While most rows follow their predecessors there is nothing to choose among them.
        start = stride.where(
            ((hold > _RELEASED) & (share > (_LOOSENED * peak).clamp_min(0.5)))[:, None], start
        )
        peak = peak.maximum(share)
        hold = hold.minimum(commonest / peak).where(suspect, 1)
    thinning = hold <= _RELEASED
    lists.drop(present & (time.places(present) % start > 0) & thinning[:, None])
    _thin(lists, time, thinning)
    few = (lists.present().sum(1) < _FEWEST_ROWS) & suspect
    if bool(few.any()):
        lists.restart(lists.cloud.restricted(lists.own(present.where(few[:, None], lists.present()))))
    return bool((few | (hold > _RELEASED) & (hold < _LOOSENED)).any())
