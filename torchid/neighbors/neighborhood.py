"""The estimators' one way in: neighbours among the independent rows of the data."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchid.distributed import Group, all_reduce_sum, gather_objects, gather_rows, raise_on_all_ranks
from torchid.inputs import ArrayLike, Device, as_tensor, check_count
from torchid.neighbors.api import (
    Neighbors,
    check_finite,
    count_points,
    fewest_points,
    known_neighbors,
    open_cloud,
)
from torchid.neighbors.cloud import Cloud
from torchid.neighbors.redundancy.frames import merge_frames
from torchid.neighbors.redundancy.groups import first_of_small_groups, group_numbers, separate_large_groups
from torchid.neighbors.redundancy.lists import NeighborLists, joined
from torchid.neighbors.redundancy.merging import merge_equal, merge_near, representatives, without_identical
from torchid.neighbors.redundancy.screen import first_width, screen
from torchid.neighbors.space import Space
from torchid.sampling import make_generator

_NOTES = {
    "equal": "Duplicates: {} rows were merged into others.",
    "stated": "Groups: {} rows were merged into another row of their group.",
    "near": "Repeats: {} rows lie far nearer to another than chance allows, as repeated measurements, views "
    "and paraphrases do, and were merged into it.",
    "frames": "Row order: rows follow one another closely, as frames in time do, so {} were merged.",
}
_SHORT_RECORDING = (
    "Row order: rows follow one another closely, but too few are independent to thin them. "
    "The dimension is that of the path that they trace, and may be far below that of the process."
)


class TooFewPointsError(ValueError):
    """Some clouds have too few distinct rows. ``short``, of shape ``(batch,)``, is true for those."""

    short: Tensor


@dataclass(frozen=True, eq=False)
class Neighborhood:
    """Neighbours among the points, the rows that were kept. In a batch the others are masked, else removed.

    Attributes
    ----------
    source : Tensor
        The input.
    space : Space
        The metric and period.
    distances : Tensor of shape (..., m, k)
        Positive float64 lengths (see `Space`); 1..k in rows that aren't valid.
    indices : Tensor of shape (..., m, k)
        Points; under a process group, of all ranks' in order.
    valid : Tensor of shape (..., m)
        False on masked and merged rows.
    rows : Tensor of shape (m,) or None
        The points that were queried, or None for all.
    kept : Tensor or None
        The rows of ``source`` that are the points, or None for all.
    n_points : Tensor of shape (...)
        The number of points, on all ranks.
    n_duplicates : Tensor of shape (...)
        The number of rows that were merged into a point.
    notes : list of str
        A sentence for each reason that rows were merged, with their number in all the clouds.
    """

    source: Tensor
    space: Space
    distances: Tensor
    indices: Tensor
    valid: Tensor
    rows: Tensor | None
    kept: Tensor | None
    n_points: Tensor
    n_duplicates: Tensor
    notes: list[str]
    group: Group
    _merged: tuple[Cloud, Tensor, Tensor | None]

    @cached_property
    def inverse(self) -> Tensor:
        """``(..., input rows)`` each row's point, counted as ``indices`` are. All ranks must ask together."""
        cloud, points = self._merged[0], representatives(*self._merged)
        if self.source.ndim == 2 and cloud.mask is not None:
            return _places(cloud)[points[0]]
        return points.reshape(self.source.shape[:-1])

    @property
    def mask(self) -> Tensor | None:
        """``valid``, or None where no row can be invalid, which spares the sums over points a step."""
        return None if self.source.ndim == 2 or self._merged[0].mask is None else self.valid

    @cached_property
    def n_queries(self) -> Tensor:
        """``(...)`` valid queries of all ranks, in float64. All ranks must ask together."""
        return all_reduce_sum(self.valid.sum(-1, dtype=torch.float64), self.group)

    def cloud(self) -> tuple[Cloud, Tensor]:
        """The source with all but the points masked, and its ``(batch, m)`` queries."""
        cloud = self._merged[0]
        rows = torch.arange(self.valid.shape[-1], device=cloud.device) if self.rows is None else self.rows
        rows = rows if self.kept is None else self.kept[rows]
        alone = Cloud(cloud.points, self.space, cloud.mask, cloud.device, labels=cloud.labels)
        return alone, rows.expand(len(cloud.points), -1)

    def per_input(self, values: Tensor) -> Tensor:
        """Spread ``(..., m)`` values over the input's rows, so that merged rows share their point's."""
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
    """Validate ``X``, merge the rows that depend on others, and find ``k`` neighbours of those left.

    Equal rows are always merged, and rows of one of the ``groups`` are never each other's neighbours. With
    ``merge_repeats``, near-copies, repeats and frames in time are found and merged too.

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
    if (fewest := fewest_points(cloud)) <= (min_k or k):
        _check_enough(n_input, n_input, min_k or k)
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

    merged, n_points, given = dict.fromkeys(_NOTES, 0), n_input, cloud.mask
    counted = given

    def tally(reason: str, left: Cloud) -> None:
        nonlocal n_points, counted, fewest
        if left.mask is not counted:
            counted = left.mask
            before, n_points = n_points, count_points(left)
            merged[reason] += int((before - n_points).sum())
            fewest = _check_enough(n_points, n_input, min_k or k)

    everyone = cloud.everyone
    original = cloud.numbered(everyone)
    sampled = (
        max_queries is not None and source.ndim == 2 and check_count(max_queries, "max_queries") < cloud.size
    )
    if found is None and metric != "precomputed":
        cloud, original = without_identical(cloud, always=sampled)
        tally("equal", cloud)
    if groups is not None:
        numbers = group_numbers(groups, source.shape[:-1], cloud)
        first = first_of_small_groups(numbers, joined(cloud, cloud.present(everyone)))
        original = first.gather(1, original)
        cloud = cloud.restricted(cloud.present(everyone) & (original == cloud.numbered(everyone)))
        tally("stated", cloud)
        found = None

    sample = _sample(cloud, max_queries, generator) if sampled and found is None else None
    width = first_width(cloud, k) if merge_repeats else width
    lists, too_short = NeighborLists(cloud, *(found or cloud.neighbors(width, sample)), sample), False
    signs = screen(lists) if merge_repeats else None
    if signs is None or signs.equal:
        merge_equal(lists)
        tally("equal", lists.cloud)
    if signs is not None:
        signs = merge_near(lists, screen(lists) if signs.equal else signs)
        tally("near", lists.cloud)
        too_short = (signs.frames or signs.suspicion is not None) and merge_frames(lists, signs.suspicion)
        tally("frames", lists.cloud)
    if groups is not None:
        largest = separate_large_groups(lists, numbers)
        tally("stated", lists.cloud)
        kind = "distinct, if the largest group counts as one"
        fewest = _check_enough(n_points - largest + 1, n_input, min_k or k, kind)

    cloud, k = lists.cloud, min(k, fewest - 1)
    if sampled and lists.sample is None:
        lists.narrow(_sample(cloud, max_queries, generator))
    lists.refresh(k)
    rows, valid = lists.rows, cloud.present(lists.rows)
    if cloud.is_graph:
        k = known_neighbors(lists.lengths[..., :k], ~valid[..., None], min(min_k or k, k))
    lengths, indices = lists.lengths[..., :k], lists.indices[..., :k]
    check_finite(lengths, None if cloud.mask is None else ~valid[..., None], process_group)
    if metric == "precomputed" and bool((lengths[valid] == 0).any()):
        raise ValueError(
            "The precomputed distances are not symmetric: a 0 between two rows holds one way only."
        )
    kept, lengths = None, lengths.double()
    if cloud.mask is not None and source.ndim == 2:
        kept = None if cloud.mask.all() else cloud.mask[0].nonzero()[:, 0]
        lengths, indices = lengths[valid][None], _places(cloud)[indices[valid]][None]
        rows, valid = (cloud.mask[0].cumsum(0) - 1)[rows[valid]][None], valid[valid][None]
    elif cloud.mask is not None:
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
        kept,
        shaped(n_points),
        shaped(n_input - n_points),
        [_NOTES[reason].format(f"{n:,} of {int(n_input.sum()):,}") for reason, n in merged.items() if n]
        + bool(too_short) * [_SHORT_RECORDING],
        process_group,
        # A fresh cloud does not keep the search's tables alive.
        (
            Cloud(cloud.points, cloud.space, cloud.mask, cloud.device, "auto", cloud.group, cloud.labels),
            original,
            given,
        ),
    )


def _places(cloud: Cloud) -> Tensor:
    """Each row's number among the unmasked rows of all ranks."""
    assert cloud.mask is not None
    return (joined(cloud, cloud.mask)[0].cumsum(0) - 1).clamp_min(0)


def _check_enough(n_points: Tensor, n_input: Tensor, k: int, kind: str = "distinct") -> int:
    fewest = int(n_points.min())
    if fewest <= k:
        cloud = int(n_points.argmin())
        name = f"cloud {cloud}" if len(n_points) > 1 else "X"
        distinct = "" if fewest == int(n_input[cloud]) else f", of which {fewest} {kind}"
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


def _sample(cloud: Cloud, n_queries: int | None, generator: torch.Generator | None) -> Tensor:
    """``(1, rows)``: this rank's share of one draw from the unmasked rows of all ranks."""
    assert n_queries is not None
    rows = cloud.everyone[0] if cloud.mask is None else cloud.everyone[cloud.mask]
    generator = generator or make_generator(0, cloud.device)
    share = math.ceil(n_queries * len(rows) / sum(gather_objects(len(rows), cloud.group)))
    picks = torch.randperm(len(rows), generator=generator, device=generator.device)[:share]
    return rows[picks.to(cloud.device)].sort().values[None]
