"""Masking the rows that depend on others, so that one row stands for each group."""

import torch
from torch import Tensor

from torchid.distributed import all_reduce_sum, gather_objects
from torchid.neighbors.cloud import Cloud
from torchid.neighbors.redundancy.crowds import crowd_radius
from torchid.neighbors.redundancy.identical import identical_rows, worth_hashing
from torchid.neighbors.redundancy.lists import NeighborLists, joined
from torchid.neighbors.redundancy.repeats import EVIDENCE, EXCESS, WIDTH, gaps, pooled_evidence, repeated_rows
from torchid.neighbors.redundancy.screen import Signs, screen
from torchid.numerics import flagged_rows, take_rows

# Up to this many rows for each sampled one, all are searched for repeats. Beyond, only if more than this
# share of the sample are repeats: fewer move no estimate by much, and the time stays linear in the rows.
_AFFORDABLE, _HARMLESS_SHARE = 16, 0.05


def without_identical(cloud: Cloud, always: bool = False) -> tuple[Cloud, Tensor]:
    """Mask the exact copies within each rank if they may slow a search. Also returns each row's original."""
    own = cloud.everyone
    if not (always or any(gather_objects(worth_hashing(cloud.points), cloud.group))):
        return cloud, cloud.numbered(own)
    original = identical_rows(cloud.points, cloud.mask)[0].to(cloud.device) if own.numel() else own
    if bool(all_reduce_sum((original != own).sum(), cloud.group)):
        cloud = cloud.restricted(cloud.present(own) & (original == own))
    return cloud, cloud.numbered(original)


def representatives(cloud: Cloud, original: Tensor, given: Tensor | None) -> Tensor:
    """``(batch, points)`` a ``given`` row's ``original``, or the point nearest to that if it was merged."""
    if cloud.mask is None:
        return original
    own = cloud.numbered(cloud.everyone)
    merged = ~cloud.mask & (original == own)
    merged = merged if given is None else merged & given
    lost = flagged_rows(merged)
    if any(gather_objects(lost.numel(), cloud.group)):
        nearest = cloud.nearest(take_rows(cloud.points, lost), 1)[1][..., 0]
        own = own.scatter(1, lost, nearest).where(merged, own)
    return joined(cloud, own).gather(1, original)


def _later_within(lists: NeighborLists, radius: Tensor | float) -> Tensor:
    """``(batch, points)``: the rows that list an earlier one within ``radius``."""
    lists.complete(2)
    rows, valid, lengths, indices = lists.current(lists.exact)
    close = valid[..., None] & (lengths <= radius)
    if not lists.cloud.is_graph:
        return (close & (indices < rows[..., None])).any(-1)
    # Only one row of a pair may list the other.
    later = indices.maximum(rows[..., None]).flatten(1)
    return torch.zeros_like(rows).scatter_add_(1, later, close.flatten(1).long()) > 0


def merge_equal(lists: NeighborLists) -> None:
    """Mask the rows at distance 0 from an earlier one, which hashing can't see in every space."""
    while True:
        _, valid, lengths, _ = lists.current(1)
        if not bool((valid & (lengths[..., 0] == 0)).any()) or not lists.drop(_later_within(lists, 0)):
            return


def merge_near(lists: NeighborLists, signs: Signs, crowds_only: bool = False) -> Signs:
    """Mask crowds and repeats, and repeats of what is left, until there are none. Returns the last screen."""
    while True:
        radius = crowd_radius(lists, signs.tightest) if signs.crowds else None
        radius = radius if radius is not None and bool(radius.any()) else None
        if radius is None and (crowds_only or signs.suspicion is None):
            return signs
        if not crowds_only and _harmless(lists, 0 if radius is None else radius):
            return signs
        if radius is not None:
            dropped = _later_within(lists, radius[..., None])
        else:
            assert signs.suspicion is not None
            suspect = signs.suspicion > 0
            some, dropped = lists.of_clouds(suspect), torch.zeros_like(lists.present())
            some.complete(WIDTH, WIDTH // 2)
            _, valid, lengths, indices = some.current(WIDTH)
            dropped[suspect] = repeated_rows(lengths, indices, valid)
        if not lists.drop(dropped):
            return signs
        signs = screen(lists)


def _harmless(lists: NeighborLists, radius: Tensor | float) -> bool:
    """Whether a small sample of many rows holds few repeats. If so, those leave the sample."""
    if lists.sample is None or lists.cloud.size <= _AFFORDABLE * lists.joined(lists.sample).shape[1]:
        return False
    rows, valid, lengths, _ = lists.current(WIDTH)
    repeats = (pooled_evidence(gaps(lengths, valid)[1], valid.sum(1), EXCESS) >= EVIDENCE).any(-1)
    repeats |= lengths[..., 0] <= radius
    if float(repeats.double().mean()) > _HARMLESS_SHARE:
        return False
    lists.leave_out(rows[repeats])
    return True
