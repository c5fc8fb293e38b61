"""Masking the copies in a cloud, and mending the neighbour lists that held them."""

import torch
from torch import Tensor

from torchid.distributed import all_reduce_sum, gather_objects, gather_rows
from torchid.neighbors.cloud import Cloud
from torchid.neighbors.redundancy.copies import first_copies
from torchid.neighbors.redundancy.identical import identical_rows, worth_hashing
from torchid.numerics import flagged_rows, take_rows, tree_roots


def merge_copies(
    cloud: Cloud, original: Tensor, sample: Tensor | None, k: int, found: tuple[Tensor, Tensor] | None = None
) -> tuple[Cloud, Tensor, Tensor, Tensor, Tensor]:
    """Search the sample (None: all rows), mask the copies that shows, and repeat until there are none.

    Args:
        cloud: the points.
        original: ``(batch, points)`` the earlier row that each is known to copy, or itself.
        sample: ``(batch, rows)``.
        k: at least 2.
        found: every row's lengths and indices, if they are known already.

    Returns the masked cloud, each row's original, the lengths and indices, and which rows to use.
    """
    n_clouds, n_rows, _ = cloud.points.shape
    rows = torch.arange(n_rows, device=cloud.device).expand(n_clouds, -1) if sample is None else sample
    lengths, indices = cloud.neighbors(k, sample) if found is None else (take_rows(x, rows) for x in found)
    doubtful: Tensor | None = None
    fresh = found is None
    while True:
        valid = cloud.present(rows)
        if not fresh and cloud.mask is not None:
            present = gather_rows(cloud.mask.T, cloud.group).T
            stale = flagged_rows(valid & ~present.gather(1, indices.flatten(1)).view_as(indices).all(-1))
            if any(gather_objects(stale.numel(), cloud.group)):
                at = torch.arange(n_clouds, device=cloud.device)[:, None], stale
                lengths[at], indices[at] = cloud.neighbors(k, rows.gather(1, stale))
        valid = valid if doubtful is None else valid & ~doubtful
        copies, own = first_copies(cloud, rows, lengths, indices, valid), rows + cloud.offset
        if copies is None or not bool(all_reduce_sum((copies != own).sum(), cloud.group)):
            return cloud, original, lengths, indices, valid
        progress = bool(all_reduce_sum((copies < own).sum(), cloud.group))
        original = original.scatter_reduce(1, rows, copies, "amin")
        if sample is not None or not progress:
            # A row's later copies mask themselves, unless they were not sampled or do not agree.
            doubtful = copies > own if doubtful is None else doubtful | (copies > own)
        cloud, fresh = without_copies(cloud, original), False


def without_identical(cloud: Cloud, original: Tensor, always: bool = False) -> tuple[Cloud, Tensor]:
    """Mask the exact copies within each rank if they may slow a search. Also returns their originals."""
    if not (always or any(gather_objects(worth_hashing(cloud.points), cloud.group))):
        return cloud, original
    if original.numel():
        original = identical_rows(cloud.points, cloud.mask)[0].to(cloud.device) + cloud.offset
    return without_copies(cloud, original), original


def without_copies(cloud: Cloud, original: Tensor) -> Cloud:
    """The cloud with every row masked that is not its own original."""
    distinct = original == torch.arange(original.shape[1], device=cloud.device) + cloud.offset
    if not bool(all_reduce_sum((~distinct).sum(), cloud.group)):
        return cloud
    return cloud.restricted(distinct if cloud.mask is None else distinct & cloud.mask)


def roots(original: Tensor, cloud: Cloud) -> Tensor:
    """Follow each row's original until it is a row that was kept."""
    return tree_roots(gather_rows(original.T, cloud.group).T).gather(1, original)
