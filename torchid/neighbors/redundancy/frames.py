"""Frames in time: rows whose nearest neighbours are the rows before and after them."""

import torch
from torch import Tensor

from torchid.neighbors.redundancy.lists import NeighborLists
from torchid.numerics import flagged_rows

# A recording with fewer independent rows than this is read as the curve that it traces.
_FEWEST_ROWS = 128
# Below this share of the rows, frames move no estimate by more than its error.
_NOTICEABLE = 0.04
# Beyond twice the count at longer lags, chance adds up to about this many.
_BY_CHANCE = 10
_LONGER_LAGS = slice(9, 17)
_QUERIES, _STRIDE_STEP = 512, 4


def _lags(present: Tensor, rows: Tensor, valid: Tensor, indices: Tensor) -> Tensor:
    """``(batch, rows, 2)`` steps, among the present rows, to each row's two nearest; 0 where not valid."""
    place = present.cumsum(1)
    ends = place.gather(1, indices.flatten(1)).view_as(indices)
    return (ends - place.gather(1, rows)[..., None]) * valid[..., None]


def _counts(lags: Tensor, longest: int) -> Tensor:
    """``(batch, longest + 1)`` rows that have one of their two nearest at each lag."""
    first, second = lags.abs().unbind(-1)
    lags = torch.cat([first, second * (second != first)], 1).clamp_max(longest + 1)
    return lags.new_zeros(len(lags), longest + 2).scatter_add_(1, lags, torch.ones_like(lags))[:, :-1]


def _share(lists: NeighborLists, present: Tensor, stride: Tensor) -> tuple[Tensor, Tensor]:
    """Among the rows at a ``(batch, 1)`` stride: the share with a neighbour at lag 1, and at the commonest.

    The turns of a coil and the lines of a grid lie one fixed lag apart.
    """
    place = present.cumsum(1) - 1
    some = present & (place % stride == 0)
    asked = lists.own(some & (place // stride % (some.sum(1, keepdim=True) // _QUERIES).clamp_min(1) == 0))
    rows = flagged_rows(asked)
    indices = lists.cloud.restricted(lists.own(some)).neighbors(2, rows)[1]
    rows, valid, indices = map(lists.joined, (rows + lists.cloud.offset, asked.gather(1, rows), indices))
    counts = _counts(_lags(some, rows, valid, indices), int(some.sum(1).max()))
    lags = torch.arange(counts.shape[1], device=counts.device)
    shares = counts * ((lags > 0) & (4 * lags <= some.sum(1, keepdim=True))) / valid.sum(1, keepdim=True)
    return shares[:, 1], shares.amax(1)


def merge_frames(lists: NeighborLists) -> None:
    """Thin rows in time order until they no longer neighbour their successors, if they ever stop doing so.

    Sorted rows and a curve in order never stop: at a wider stride more of them do, not fewer.
    """
    rows, valid, _, indices = lists.current(2)
    present = lists.present()
    n_rows = present.sum(1, keepdim=True)
    if int(n_rows.max()) < 2 * _FEWEST_ROWS:
        return
    adjacent = (_lags(present, rows, valid, indices).abs() == 1).any(-1).sum(1)
    suspect = (adjacent >= _NOTICEABLE * valid.sum(1) + _BY_CHANCE) & (n_rows[:, 0] >= 2 * _FEWEST_ROWS)
    if not bool(suspect.any()):
        return

    strides = [(n_rows // _FEWEST_ROWS).clamp_min(1)]
    while int(strides[0].max()) >= 2 * _STRIDE_STEP:
        strides.insert(0, (strides[0] // _STRIDE_STEP).where(strides[0] >= 2 * _STRIDE_STEP, strides[0]))
    peak, start, recurrent = adjacent / valid.sum(1), torch.ones_like(n_rows), torch.zeros_like(suspect)
    for stride in strides:
        share, commonest = _share(lists, present, stride)
        # While nearly all rows follow their predecessors there is nothing to choose among them.
        start = stride.where((~recurrent & (share >= 0.9 * peak) & (share > 0.5))[:, None], start)
        peak = peak.maximum(share)
        recurrent |= suspect & (commonest < peak / 2)
    lists.drop(present & ((present.cumsum(1) - 1) % start > 0) & recurrent[:, None])

    while bool(recurrent.any()):
        lists.complete(2)
        rows, valid, _, indices = lists.current(2)
        lags = _lags(valid, rows, valid, indices)
        counts = _counts(lags, _LONGER_LAGS.stop)
        recurrent &= counts[:, 1] > 2 * counts[:, _LONGER_LAGS].double().mean(1) + _BY_CHANCE
        # Of two successive rows the one in an even place goes, so that a run halves and never collapses.
        linked = (lags.abs() == 1) & recurrent[:, None, None]
        marked = linked.any(-1).long().scatter_add(1, indices.flatten(1), linked.flatten(1).long()) > 0
        lists.drop(marked & (valid.cumsum(1) % 2 == 0))
    few = lists.present().sum(1, keepdim=True) < _FEWEST_ROWS
    if bool((few & (present != lists.present())).any()):
        lists.restart(lists.cloud.restricted(lists.own(present.where(few, lists.present()))))
