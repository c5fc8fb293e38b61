"""The estimators' one way in: neighbours among the distinct rows of the data."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchid.distributed import Group, all_reduce_sum, gather_objects, gather_rows, raise_on_all_ranks
from torchid.inputs import ArrayLike, Device, as_labels, as_tensor, check_count
from torchid.neighbors.api import Neighbors, check_finite, count_points, open_cloud
from torchid.neighbors.cloud import Cloud
from torchid.neighbors.redundancy.merging import merge_copies, roots, without_copies, without_identical
from torchid.neighbors.space import Space
from torchid.sampling import make_generator

# Near-copies of rows that were not sampled go unseen; below this share they move no estimate measurably.
_HARMLESS_SHARE = 0.005


class TooFewPointsError(ValueError):
    """Some clouds have too few distinct rows. ``short``, of shape ``(batch,)``, is true for those."""

    short: Tensor


@dataclass(frozen=True, eq=False)
class Neighborhood:
    """Neighbours among distinct points. In a batch copies are masked, and in one cloud removed.

    Attributes:
        source: the input as a tensor.
        distances: ``(..., m, k)`` positive float64 lengths (see `Space`); 1..k in rows that aren't valid.
        indices: ``(..., m, k)`` distinct points; under a process group, of all ranks' in order.
        valid: ``(..., m)``, False on masked rows and copies.
        rows: ``(m,)`` the distinct points that were queried, or None for all.
        inverse: ``(..., input rows)`` each input row's distinct point, counted as ``indices`` are.
        kept: the rows of ``source`` that are the distinct points, or None for all.
        n_points: ``(...)`` distinct points, on all ranks.
        n_duplicates: ``(...)`` rows that copy one of those.
    """

    source: Tensor
    space: Space
    distances: Tensor
    indices: Tensor
    valid: Tensor
    rows: Tensor | None
    inverse: Tensor
    kept: Tensor | None
    n_points: Tensor
    n_duplicates: Tensor
    notes: list[str]
    group: Group = None

    def cloud(self) -> tuple[Cloud, Tensor]:
        """The source with all but the distinct points masked, and its ``(batch, m)`` queries."""
        points, device = self.source.reshape(-1, *self.source.shape[-2:]), self.distances.device
        rows = torch.arange(self.valid.shape[-1], device=device) if self.rows is None else self.rows
        mask = self.valid.view(points.shape[:2]) if self.source.ndim > 2 else None
        if self.kept is not None:
            rows, mask = (
                self.kept[rows],
                self.valid.new_zeros(points.shape[:2]).index_fill_(1, self.kept, True),
            )
        return Cloud(points, self.space, mask, device), rows.expand(len(points), -1)

    def per_input(self, values: Tensor) -> Tensor:
        """Spread ``(..., m)`` values over the input's rows, so that copies share their original's."""
        if self.rows is not None:
            raise ValueError("Per-point results need every point to be queried, not a sample of them.")
        return gather_rows(values, self.group).gather(-1, self.inverse)


def find_neighborhood(
    X: ArrayLike | Neighbors,
    k: int,
    *,
    metric: str = "euclidean",
    period: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    merge_repeats: bool = True,
    device: Device = None,
    min_k: int | None = None,
    max_queries: int | None = None,
    generator: torch.Generator | None = None,
    process_group: Group = None,
) -> Neighborhood:
    """Validate ``X``, merge its exact and near copies, and find each distinct point's ``k`` neighbours.

    A `Neighbors` brings its own metric, period and mask, and is searched further only if it has to be.
    With ``min_k``, fewer neighbours are returned if the points run out, down to that number. With
    ``max_queries``, only a random sample of one cloud's rows is queried, against all of them.
    """
    k = check_count(k, "k")
    known = X if isinstance(X, Neighbors) else None
    with raise_on_all_ranks(process_group):
        if known is not None and known.queries is not None:
            raise ValueError(
                "These Neighbors belong to separate query points; pass those of the data itself."
            )
    if known is not None:
        _check_space(known, metric, period)
        X, metric, period = known.points, known.metric, known.space.period
        if mask is None:
            mask = known.mask
        else:
            known = None
    source, cloud = open_cloud(X, metric, period, mask, device, "auto", process_group)
    n_clouds, n_rows, _ = cloud.points.shape
    n_input = count_points(cloud)
    fewest = _check_enough(n_input, n_input, min_k or k)
    width = min(max(k, 2), max(cloud.size - 1, 2))
    found = None
    # Neighbours within one shard are not those among all the ranks' points, nor the other way round.
    usable = (
        known is not None and known.distances.shape[-1] >= width and known.n_elsewhere == cloud.size - n_rows
    )
    if all(gather_objects(usable, process_group)) and known is not None:
        lengths, indices = (
            as_tensor(values).detach()[..., :width].to(cloud.device).reshape(n_clouds, n_rows, width)
            for values in (known.distances, known.indices)
        )
        found = cloud.space.to_lengths(lengths), indices.clamp_min(0)

    everyone = torch.arange(n_rows, device=cloud.device).expand(n_clouds, -1)
    original = everyone + cloud.offset
    sampled = (
        max_queries is not None and source.ndim == 2 and check_count(max_queries, "max_queries") < cloud.size
    )
    if found is None and metric != "precomputed":
        cloud, original = without_identical(cloud, original, always=sampled)
    if groups is not None:
        labels = as_labels(
            np.ravel(groups.cpu() if isinstance(groups, Tensor) else groups), original.numel(), cloud.device
        )[1].view_as(original)
        present = cloud.present(everyone) & (labels >= 0)
        firsts = original.new_full((n_clouds, int(labels.max()) + 2), cloud.size)
        firsts = firsts.scatter_reduce(1, labels + 1, original.where(present, cloud.size), "amin").gather(
            1, labels + 1
        )
        original = firsts.where(present, original)
        cloud = without_copies(cloud, original)
    rows = everyone
    if sampled and max_queries is not None:
        rows = _sample(cloud, max_queries, generator)
        cloud, original, lengths, indices, valid = merge_copies(cloud, original, rows, width, found)
        sampled = int(all_reduce_sum((~valid).sum(), process_group)) < _HARMLESS_SHARE * max_queries
    if not sampled:
        rows = everyone
        cloud, original, lengths, indices, _ = merge_copies(cloud, original, None, width, found)
        valid = cloud.present(rows)

    n_points = n_input
    if cloud.mask is not None:
        n_points = count_points(cloud)
        fewest = _check_enough(n_points, n_input, min_k or k)
    k = min(k, fewest - 1)
    lengths, indices = lengths[..., :k], indices[..., :k]
    check_finite(lengths, None if cloud.mask is None else ~valid[..., None], process_group)
    if metric == "precomputed" and bool((lengths[valid] == 0).any()):
        raise ValueError(
            "The precomputed distances are not symmetric: a 0 between two rows holds one way only."
        )
    inverse, kept, lengths = original, None, lengths.double()
    if sampled and cloud.mask is None:
        cloud = cloud.restricted(cloud.present(everyone))
    if cloud.mask is not None:
        inverse = roots(original, cloud)
        if source.ndim == 2:
            place = (gather_rows(cloud.mask[0], process_group).cumsum(0) - 1).clamp_min(0)
            kept, inverse = None if cloud.mask.all() else cloud.mask[0].nonzero()[:, 0], place[inverse]
            lengths, indices = lengths[valid][None], place[indices[valid]][None]
            rows, valid = (cloud.mask[0].cumsum(0) - 1)[rows[valid]][None], valid[valid][None]
        else:
            lengths = lengths.where(valid[..., None], torch.arange(1, k + 1, device=cloud.device))

    def shaped(values: Tensor) -> Tensor:
        return values.reshape(source.shape[:-2] + values.shape[1:])

    return Neighborhood(
        source,
        cloud.space,
        shaped(lengths),
        shaped(indices),
        shaped(valid),
        rows[0] if sampled else None,
        shaped(inverse),
        kept,
        shaped(n_points),
        shaped(n_input - n_points),
        [f"Duplicates: {merged:,} of {int(n_input.sum()):,} rows were merged into others."]
        if (merged := int((n_input - n_points).sum()))
        else [],
        process_group,
    )


def _check_enough(n_points: Tensor, n_input: Tensor, k: int) -> int:
    fewest = int(n_points.min())
    if fewest <= k:
        cloud = int(n_points.argmin())
        name = f"cloud {cloud}" if len(n_points) > 1 else "X"
        distinct = "" if n_points is n_input else f", of which {fewest} distinct"
        error = TooFewPointsError(
            f"{k} neighbours need at least {k + 1} distinct rows, but {name} has "
            f"n_samples={int(n_input[cloud])}{distinct}."
        )
        error.short = n_points <= k
        raise error
    return fewest


def _check_space(known: Neighbors, metric: str, period: ArrayLike | None) -> None:
    """Refuse neighbours that were found in another space than a setting asks for."""
    if metric not in ("euclidean", known.metric):
        raise ValueError(
            f"metric={metric!r} was asked for, but these Neighbors have metric={known.metric!r}."
        )
    if period is not None and Space.checked(known.metric, period, known.points.shape[-1]) != known.space:
        raise ValueError(
            f"period={period!r} was asked for, but these Neighbors have period={known.space.period}."
        )


def _sample(cloud: Cloud, n_queries: int, generator: torch.Generator | None) -> Tensor:
    """``(1, rows)``: this rank's share of one draw from the unmasked rows of all ranks."""
    rows = torch.arange(cloud.points.shape[1], device=cloud.device)
    if cloud.mask is not None:
        rows = rows[cloud.mask[0]]
    generator = generator or make_generator(0, cloud.device)
    share = math.ceil(n_queries * len(rows) / sum(gather_objects(len(rows), cloud.group)))
    picks = torch.randperm(len(rows), generator=generator, device=generator.device)[:share]
    return rows[picks.to(cloud.device)].sort().values[None]
