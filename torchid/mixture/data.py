"""What a mixture needs of the data: each point's ratio statistic and neighbours, for old and new points."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchid.dimension import TIE, TiesError, check_ties
from torchid.dimension.ratios import ratio_statistic
from torchid.distributed import Group, first_row, gather_rows
from torchid.inputs import ArrayLike, as_tensor, check_count, float_type
from torchid.mixture.model import N_RATIOS
from torchid.neighbors import Neighborhood, Neighbors, Space, find_neighborhood, knn, search, take_points
from torchid.sparse import SparseRows

# In few points, more ratios would reach across much of the data and read too low a dimension.
_POINTS_PER_RATIO = 16
_CACHED_POINTS = 10_000
# Ratios that reach this far span several shells of equal distance, on grids and in surveys alike.
_REACH_BEYOND_TIES = 64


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
    reach : int
        The rank of the last neighbour in the ratios: ``n_ratios + 1``, or more to read beyond ties.
    statistics : Tensor of shape (points,)
        float64, Gamma with shape ``n_ratios`` and the dimension as rate.
    neighbors : Tensor of shape (points, q)
        The nearest points.
    radii : Tensor of shape (points,)
        The lengths to the last of those.
    groups : Tensor of shape (points,), optional
        During a fit, the labels of large groups, whose points are never each other's neighbours.
    """

    points: Tensor
    space: Space
    kept: Tensor | None
    inverse: Tensor
    n_duplicates: int
    n_ratios: int
    reach: int
    statistics: Tensor
    neighbors: Tensor
    radii: Tensor
    groups: Tensor | None = None

    @property
    def ambient(self) -> float:
        """The number of features, which no dimension can exceed."""
        return math.inf if self.space.metric == "precomputed" else float(self.points.shape[1])

    @property
    def largest_dimension(self) -> float:
        """The ambient one, or that at which all distances tie."""
        return min(self.ambient, 1 / TIE)

    def places(self, group: Group) -> Tensor | None:
        """``(points,)`` positions along an oblique direction, if the points are too many for the cache."""
        if len(self.statistics) <= _CACHED_POINTS or isinstance(self.points, SparseRows):
            return None
        features = self.points[:, :16].to(self.statistics)
        direction = torch.arange(1, features.shape[1] + 1, device=features.device).to(features).square().sin()
        return gather_rows(features @ direction, group)

    def sample(self, size: int, generator: torch.Generator, group: Group) -> tuple[Tensor, Tensor]:
        """The numbers of at most ``size`` random points, and those points, the same on every rank."""
        device = self.statistics.device
        rows = torch.randperm(len(self.statistics), generator=generator, device=device)
        # A sample of a neighbour graph would lose most of its edges.
        rows = rows if isinstance(self.points, SparseRows) and self.points.graph else rows[:size]
        rows = gather_rows(rows[None], group)[0]
        local = rows - first_row(len(self.points), group)
        own = ((local >= 0) & (local < len(self.points))).nonzero()[:, 0]
        points = take_points(self.points, local[own].to(self.points.device), self.space)
        if group is None and isinstance(points, SparseRows):
            return rows, points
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
        return gather_rows(nearest.to(rows.device), group)

    def query(self, X: Tensor, group: Group) -> tuple[Tensor, Tensor]:
        """``(rows of X, k)`` float64 lengths and numbers of the points nearest to new rows."""
        k, device = max(self.reach, self.neighbors.shape[1]), self.statistics.device
        if self.space.metric == "precomputed" and self.kept is not None:
            X = X[:, self.kept.to(X.device)]
        if self.space.metric == "precomputed" and not isinstance(X, SparseRows):
            lengths, indices = X.to(device, torch.float64).topk(k, largest=False)
            return lengths, indices
        metric, period = self.space.metric, self.space.period
        found = knn(self.points, k, metric, queries=X, period=period, device=device, process_group=group)
        lengths = as_tensor(found.distances).detach().to(device, torch.float64)
        return self.space.to_lengths(lengths), as_tensor(found.indices).to(device)


def scaled_statistic(lengths: Tensor, n_ratios: int) -> Tensor:
    """The statistic of ``(points, k)`` lengths, with the mean of ``n_ratios`` ratios."""
    return ratio_statistic(lengths) * (n_ratios / (lengths.shape[1] - 1))


def read_data(
    X: ArrayLike | Neighbors, n_ratios: int | None, q: int, name: str, **settings: Any
) -> tuple[Data, Neighborhood]:
    """Search ``X`` with the ``settings`` of `find_neighborhood`, for fewer neighbours if the points run out.

    Without ``n_ratios``, tied distances are read beyond; with it they raise `TiesError`.
    """
    k = max((N_RATIOS if n_ratios is None else check_count(n_ratios, "n_ratios")) + 1, q)
    found, group = find_neighborhood(X, k, min_k=2, **settings), settings.get("process_group")
    if len(shape := tuple(found.source.shape)) != 2:
        raise ValueError(f"{name} takes one cloud of shape (points, features); got {shape}.")
    n_points = int(found.n_points)
    count = min(
        n_ratios or min(max(n_points // _POINTS_PER_RATIO, 1), N_RATIOS), found.distances.shape[1] - 1
    )
    reach = count + 1
    try:
        check_ties(name, found.distances[:, :reach], found)
    except TiesError:
        if n_ratios is not None:
            raise
        found = find_neighborhood(X, max(min(_REACH_BEYOND_TIES, n_points // 2), k), min_k=2, **settings)
        reach = found.distances.shape[1]
        ends = gather_rows(found.distances[:, [0, -1]], group)
        if (ends[:, 1] <= (1 + TIE) * ends[:, 0]).double().mean() > 0.5:
            raise
    # The fit keeps the points for `predict`, and the user may go on to change theirs.
    points = found.source.detach()
    points = (
        points.clone()
        if found.kept is None
        else take_points(points, found.kept.to(points.device), found.space)
    )
    statistics = scaled_statistic(found.distances[:, :reach], count)
    columns = statistics, found.indices[:, :q], found.distances[:, :q][:, -1]
    statistics, neighbors, radii = (gather_rows(column.contiguous(), group) for column in columns)
    cloud, rows = found.cloud()
    groups = None if cloud.labels is None else gather_rows(cloud.labels[0].to(rows.device)[rows[0]], group)
    merging = found.kept, found.inverse, int(found.n_duplicates)
    return Data(points, found.space, *merging, count, reach, statistics, neighbors, radii, groups), found
