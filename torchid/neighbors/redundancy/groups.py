"""Groups that the user states: subjects, clips, the views of one image."""

import math

import numpy as np
import torch
from torch import Tensor

from torchid.distributed import gather_objects, raise_on_all_ranks
from torchid.inputs import ArrayLike, as_labels
from torchid.neighbors.cloud import Cloud
from torchid.neighbors.redundancy.lists import NeighborLists
from torchid.neighbors.redundancy.repeats import MOST_REPEATS

# A group is thinned while this share of its rows, beyond chance, have their nearest neighbour in it.
_COHESION = 0.2


def group_numbers(groups: ArrayLike, shape: torch.Size, cloud: Cloud) -> Tensor:
    """``(batch, points)`` numbers for all ranks' rows. Clouds share none, nor do rows without a label."""
    with raise_on_all_ranks(cloud.group):
        labels = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups, dtype=object)
        if labels.shape != shape:
            raise ValueError(f"groups must have one label a row, shape {tuple(shape)}; got {labels.shape}.")
    labels = np.concatenate(gather_objects(labels.ravel(), cloud.group))
    codes = as_labels(labels, len(labels), cloud.device)[1].view(math.prod(shape[:-1]), -1)
    rows = torch.arange(codes.numel(), device=cloud.device).view_as(codes)
    return (codes + rows[:, :1] * len(labels)).where(codes >= 0, -1 - rows).unique(return_inverse=True)[1]


def _per_group(numbers: Tensor, values: Tensor, reduce: str = "sum") -> Tensor:
    """For each row, the values of its group, reduced."""
    values = values.long().flatten()
    return values.scatter_reduce(0, numbers.flatten(), values, reduce, include_self=False)[numbers]


def first_of_small_groups(numbers: Tensor, present: Tensor) -> Tensor:
    """``(batch, points)``: the first present row of each row's group, or the row itself in a large group.

    A group is small if it could be repeats, or if the cloud has at least as many groups as it has rows.
    """
    rows = torch.arange(numbers.shape[1], device=numbers.device).expand_as(numbers)
    first = _per_group(numbers, rows.where(present, numbers.shape[1]), "amin")
    most = (first == rows).sum(1, keepdim=True).clamp_min(MOST_REPEATS + 1)
    return first.where(present & (_per_group(numbers, present) <= most), rows)


def separate_large_groups(lists: NeighborLists, numbers: Tensor) -> Tensor:
    """Keep rows from finding their own group. Returns ``(batch,)`` the size of the largest that is left.

    First rows are masked until a row's group says little of its nearest neighbour's. Else a row that is kept
    from its own group would meet the next one's rows in a clump.
    """
    while bool(((sizes := _per_group(numbers, lists.present())) > 1).any()):
        lists.complete(2)
        rows, valid, _, indices = lists.current(2)
        inside = valid & (numbers.gather(1, indices[..., 0]) == numbers)
        chance = (sizes - 1) / valid.sum(1, keepdim=True)
        cohesive = _per_group(numbers, inside) / sizes > chance + _COHESION * (1 - chance)
        if not lists.drop(cohesive & inside & (indices[..., 0] < rows)):
            lists.restart(lists.cloud.grouped(lists.own(numbers)))
            break
    return sizes.amax(1)
