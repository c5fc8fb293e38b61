"""An inverted file of k-means cells, and the bound that says which points a cell's queries can skip.

For centres a and b let g(z) = |z - a|^2 - |z - b|^2. It is linear in z with slope 2 |a - b|, so a point y
lies within r of x only if g(y) <= g(x) + 2 |a - b| r. That holds whichever cell each point was put in.
Everything here is measured between the rounded points.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchid.memory import chunks
from torchid.neighbors.backends.rounding import Frame, Products, Rounded
from torchid.neighbors.select import COLUMN_MULTIPLE, smallest

_SAMPLE_PER_CELL = 32
_LLOYD_STEPS = 4


class Cells:
    """The points of one cloud, sorted into cells."""

    def __init__(self, points: Rounded, n_cells: int) -> None:
        self.points = points
        self.n_cells = n_cells
        self._product = Products()
        self.centres = self._train()
        n_points = points.norms.shape[1]
        self.home, scores = self.assign(points.table[:, :n_points])
        self._home_scores = self._upper(scores) + 2 * self._absolute_error(points.norms[0, :, 0])

    def _train(self) -> Rounded:
        points, device = self.points, self.points.table.device
        n_points, n_features = points.norms.shape[1], points.n_features
        # The cells affect the speed alone, so a fixed draw does no harm.
        generator = torch.Generator(device).manual_seed(0)
        picks = torch.randint(
            n_points, (_SAMPLE_PER_CELL * self.n_cells,), generator=generator, device=device
        )
        sample = points.table[:, picks]
        coordinates = sample[0, :, :n_features].to(points.norms.dtype)
        as_is = Frame(coordinates.new_zeros(1, 1, 1), coordinates.new_ones(1, 1, 1))
        spare = -self.n_cells % COLUMN_MULTIPLE
        means = coordinates[: self.n_cells]
        for _ in range(_LLOYD_STEPS):
            self.centres = Rounded.of(means[None], as_is, sample.dtype, spare)
            home = self.assign(sample)[0][:, None].expand_as(coordinates)
            means = means.scatter_reduce(0, home, coordinates, "mean", include_self=False)
        return Rounded.of(means[None], as_is, sample.dtype, spare)

    def assign(self, table: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's nearest cell and its score with that centre, both ``(rows,)``."""
        centres = self.centres.facing(self.centres.table)
        parts = [
            smallest(self._product(table[:, rows], centres), 1)
            for rows in chunks(table.shape[1], 2 * centres.shape[1], table.device)
        ]
        scores, home = (torch.cat(part, 1)[0, :, 0] for part in zip(*parts, strict=True))
        return home.clamp_max(self.n_cells - 1), scores.to(self.points.norms.dtype)

    def members(self, home: Tensor) -> tuple[Tensor, ...]:
        """The rows of each cell."""
        return home.argsort().split(home.bincount(minlength=self.n_cells).tolist())

    @property
    def _relative_error(self) -> float:
        return 1.01 * self.points.store_error + 4 * self.points.sum_error

    def _absolute_error(self, norms: Tensor) -> Tensor:
        return 9 * self.points.sum_error * norms.square() + 4 * self.points.underflow

    def _upper(self, scores: Tensor) -> Tensor:
        return scores.abs() * (1 + self._relative_error)

    def reach(self, asking: Rounded, queries: Tensor, home: Tensor, radii: Tensor) -> Tensor:
        """``(cells, cells)``: the largest g(x) + 2 |a - b| r over the queries x of cell a, for each b."""
        norms = asking.norms[0, queries, 0]
        centres = self.centres.table[0, : self.n_cells, : self.points.n_features].double()
        slopes = (2.001 * torch.cdist(centres, centres, compute_mode="donot_use_mm_for_euclid_dist")).to(
            norms
        )
        facing = self.centres.facing(self.centres.table[:, : self.n_cells])
        reach = torch.full_like(slopes, -math.inf)
        radii = radii.clamp_max(1e6)
        for rows in chunks(len(home), 16 * self.n_cells, home.device):
            table = asking.table.index_select(1, queries[rows])
            scores, own = self._product(table, facing)[0].to(norms.dtype), home[rows, None]
            start = self._upper(scores.gather(1, own)) + 2 * self._absolute_error(norms[rows, None])
            g = torch.add(start, scores, alpha=self._relative_error - 1)
            g.addcmul_(slopes[home[rows]], radii[rows, None])
            reach.scatter_reduce_(0, own.expand_as(g), g, "amax")
        return reach

    def within(self, reach: Tensor) -> Iterator[Tensor]:
        """For each row of ``reach`` in turn, the points that its queries cannot skip."""
        n_points = len(self.home)
        facing = self.centres.facing(self.centres.table[:, : self.n_cells])
        for cells in chunks(len(reach), 1 + n_points // 2, reach.device):
            scores = self._product(facing[:, cells], self.points.table)[0, :, :n_points]
            for cell, row in enumerate(scores, cells.start):
                limit = reach[cell].index_select(0, self.home).add_(self._home_scores)
                yield (row <= limit.div_(1 - self._relative_error)).nonzero()[:, 0]
