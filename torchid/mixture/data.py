"""What a mixture needs of the data: each point's ratio statistic and neighbours, for old and new points."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchid.dimension import check_ties
from torchid.dimension.ratios import ratio_statistic
from torchid.distributed import Group, first_row, gather_rows
from torchid.inputs import ArrayLike, Device, as_points, as_tensor, check_count, float_type
from torchid.mixture.model import N_RATIOS
from torchid.neighbors import Neighbors, Space, find_neighborhood, knn, search, take_points

# In few points, more ratios would reach across much of the data and read too low a dimension.
_POINTS_PER_RATIO = 16
_CACHED_POINTS = 10_000


@dataclass(frozen=True, eq=False)
class Data:
    """The distinct rows of the data. All but ``points`` and ``inverse`` cover the rows of every rank.

    Attributes
    ----------
    points : Tensor
        This rank's distinct rows; the distances if precomputed.
    kept : Tensor or None
        Their positions among this rank's input rows, or None for all.
    inverse : Tensor of shape (input rows,)
        Each input row's number among the distinct points.
    statistics : Tensor of shape (points,)
        float64, Gamma with shape ``n_ratios`` and the dimension as rate.
    neighbors : Tensor of shape (points, q)
        The nearest points.
    radii : Tensor of shape (points,)
        The lengths to the last of those.
    """

    points: Tensor
    space: Space
    kept: Tensor | None
    inverse: Tensor
    n_duplicates: int
    n_ratios: int
    statistics: Tensor
    neighbors: Tensor
    radii: Tensor

    @property
    def ambient(self) -> float:
        """The number of features, which no dimension can exceed."""
        return math.inf if self.space.metric == "precomputed" else float(self.points.shape[1])

    def places(self, group: Group) -> Tensor | None:
        """``(points,)`` positions along an oblique direction, if the points are too many for the cache."""
        if len(self.statistics) <= _CACHED_POINTS:
            return None
        features = self.points[:, :16].to(self.statistics)
        direction = torch.arange(1, features.shape[1] + 1, device=features.device).to(features).square().sin()
        return gather_rows(features @ direction, group)

    def sample(self, size: int, generator: torch.Generator, group: Group) -> tuple[Tensor, Tensor]:
        """The numbers of at most ``size`` random points, and those points, the same on every rank."""
        device = self.statistics.device
        rows = torch.randperm(len(self.statistics), generator=generator, device=device)[:size]
        rows = gather_rows(rows[None], group)[0]
        local = rows - first_row(len(self.points), group)
        own = ((local >= 0) & (local < len(self.points))).nonzero()[:, 0]
        points = take_points(self.points, local[own].to(self.points.device), self.space)
        points = gather_rows(points.to(device, float_type(points.dtype)), group)
        return rows, points if group is None else points[gather_rows(own, group).argsort()]

    def nearest_in_sample(self, rows: Tensor, sample: Tensor, group: Group) -> Tensor:
        """``(points,)`` positions of each point's nearest in a result of `sample`."""
        if len(rows) == len(self.statistics):
            return rows.argsort()
        if self.space.metric == "precomputed":
            return self.points[:, rows.to(self.points.device)].argmin(1).to(rows.device)
        if len(self.points) == 0:
            return gather_rows(rows[:0], group)
        nearest = search(sample, 1, self.space, queries=self.points)[1][:, 0]
        return gather_rows(nearest, group)

    def query(self, X: ArrayLike, group: Group) -> tuple[Tensor, Tensor]:
        """``(rows of X, k)`` float64 lengths and numbers of the points nearest to new rows."""
        k, device = max(self.n_ratios + 1, self.neighbors.shape[1]), self.statistics.device
        if self.space.metric == "precomputed":
            distances = as_points(X, device=device)
            distances = distances if self.kept is None else distances[:, self.kept]
            lengths, indices = distances.double().topk(k, largest=False)
            return lengths, indices
        metric, period = self.space.metric, self.space.period
        found = knn(self.points, k, metric, queries=X, period=period, device=device, process_group=group)
        lengths = as_tensor(found.distances).detach().to(device, torch.float64)
        return self.space.to_lengths(lengths), found.indices.to(device)


def read_data(
    X: ArrayLike | Neighbors,
    n_ratios: int | None,
    q: int,
    metric: str,
    period: ArrayLike | None,
    device: Device,
    group: Group,
    name: str,
) -> tuple[Data, Tensor]:
    """Search ``X``, with fewer ratios and neighbours if the points run out. Also returns it as a tensor."""
    k = max((N_RATIOS if n_ratios is None else check_count(n_ratios, "n_ratios")) + 1, q)
    found = find_neighborhood(X, k, min_k=2, metric=metric, period=period, device=device, process_group=group)
    if len(shape := tuple(found.source.shape)) != 2:
        raise ValueError(f"{name} takes one cloud of shape (points, features); got {shape}.")
    if n_ratios is None:
        n_ratios = min(max(int(found.n_points) // _POINTS_PER_RATIO, 1), N_RATIOS)
    lengths, points = found.distances[:, : n_ratios + 1], found.source.detach()
    check_ties(name, lengths, found.valid, group)
    if found.kept is not None:
        points = take_points(points, found.kept.to(points.device), found.space)
    columns = ratio_statistic(lengths), found.indices[:, :q], found.distances[:, :q][:, -1]
    statistics, neighbors, radii = (gather_rows(column.contiguous(), group) for column in columns)
    merging = found.kept, found.inverse, int(found.n_duplicates)
    data = Data(points, found.space, *merging, lengths.shape[1] - 1, statistics, neighbors, radii)
    return data, found.source
