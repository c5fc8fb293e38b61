"""A whole data set as the search sees it: on the device, streamed in shards, or spread over ranks."""

import math
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from torchid.distributed import Group, gather_objects, raise_on_all_ranks, rank, ring
from torchid.inputs import float_type
from torchid.memory import budget, check_memory, chunks
from torchid.neighbors.graph import nearest_in_graph
from torchid.neighbors.index import Index
from torchid.neighbors.select import keep_nearest
from torchid.neighbors.space import EUCLIDEAN, Space
from torchid.neighbors.sparse import SparseIndex, suits_sparse_index
from torchid.numerics import flagged_rows, take_rows
from torchid.sparse import SparseRows, stored_values, with_dtype

# Beyond 2 to this power, squares leave float64.
_SAFE_EXPONENT = 300


class Cloud:
    """``(batch, points, features)`` of any dtype, wherever they lie, to be searched on ``device``.

    Under a process group the points are this rank's shard, indices count through the shards in rank order,
    and every rank must make the same calls. Points with the same one of the ``(batch, points)`` ``labels``
    are never each other's neighbours. `SparseRows` stay sparse, or else become dense a shard at a time.

    Attributes
    ----------
    offset : int
        The index of this rank's first point.
    size : int
        The number of points on all ranks.
    """

    def __init__(
        self,
        points: Tensor,
        space: Space = EUCLIDEAN,
        mask: Tensor | None = None,
        device: torch.device | None = None,
        backend: str = "auto",
        group: Group = None,
        labels: Tensor | None = None,
    ) -> None:
        self.labels = labels
        self.points, self.space, self.backend, self.group = points.detach(), space, backend, group
        self.device = device or points.device
        self.dtype = float_type(points.dtype)
        sizes, masked = zip(*gather_objects((points.shape[1], mask is not None), group), strict=True)
        if mask is None and any(masked):
            mask = torch.ones(points.shape[:2], dtype=torch.bool, device=self.device)
        self.mask = None if mask is None else mask.to(self.device)
        self._offsets = [sum(sizes[:other]) for other in range(len(sizes))]
        self.offset, self.size = self._offsets[rank(group)], sum(sizes)
        self._unit = self._safe_unit()
        self._inner = space
        if space.period is not None:
            self._inner = Space(space.metric, tuple(side / self._unit for side in space.period))
        self._index: Index | None = None
        self._sparse: SparseIndex | None = None

    def _safe_unit(self) -> float:
        """A power of two to divide the points by, for float64 data of extreme magnitude."""
        if self.dtype != torch.float64 or self.space.metric not in ("euclidean", "manhattan"):
            return 1.0
        values = stored_values(self.points)
        largest = (
            max(abs(float(end)) for end in values.aminmax())
            if values.numel() and values.is_floating_point()
            else 0.0
        )
        exponent = math.frexp(max(gather_objects(largest, self.group)))[1] - 1
        return 2.0**exponent if abs(exponent) > _SAFE_EXPONENT else 1.0

    def restricted(self, mask: Tensor) -> "Cloud":
        """The same points, of which only those in ``mask`` can be found."""
        return Cloud(self.points, self.space, mask, self.device, self.backend, self.group, self.labels)

    def grouped(self, labels: Tensor) -> "Cloud":
        """The same points in a few groups, each of which costs a search."""
        return Cloud(self.points, self.space, self.mask, self.device, self.backend, self.group, labels)

    @property
    def is_graph(self) -> bool:
        """Whether only each point's nearest are known, so that a search may run out of them."""
        return isinstance(self.points, SparseRows) and self.points.graph

    @cached_property
    def everyone(self) -> Tensor:
        """This rank's ``(batch, points)`` rows."""
        return torch.arange(self.points.shape[1], device=self.device).expand(len(self.points), -1)

    def numbered(self, rows: Tensor) -> Tensor:
        """The indices of some of this rank's rows among those of all ranks."""
        return rows + self.offset if self.offset else rows

    def present(self, rows: Tensor) -> Tensor:
        """Which of this rank's ``(batch, rows)`` are not masked."""
        return torch.ones_like(rows, dtype=torch.bool) if self.mask is None else self.mask.gather(1, rows)

    def neighbors(self, k: int, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """``(batch, rows, k)`` lengths and indices of the others nearest to each of ``(batch, rows)``."""
        if self.labels is not None:
            return self._across_groups(
                k, self.everyone if rows is None else rows, self.labels.to(self.device)
            )
        if rows is None:
            return self._search(self.points, k, self.numbered(self.everyone), self.mask)
        wanted = None if self.mask is None else self.present(rows)
        return self._search(take_rows(self.points, rows), k, self.numbered(rows), wanted)

    def _across_groups(self, k: int, rows: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        lengths = torch.full((*rows.shape, k), math.inf, dtype=self.dtype, device=self.device)
        indices, own = torch.zeros_like(lengths, dtype=torch.int64), labels.gather(1, rows)
        for label in sorted(set().union(*gather_objects(own.unique().tolist(), self.group))):
            others = labels != label if self.mask is None else (labels != label) & self.mask
            places = flagged_rows(own == label)
            found = self.restricted(others).nearest(take_rows(self.points, rows.gather(1, places)), k)
            clouds, members = (own.gather(1, places) == label).nonzero().unbind(1)
            for values, part in zip((lengths, indices), found, strict=True):
                values[clouds, places[clouds, members]] = part[clouds, members]
        return lengths, indices

    def nearest(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """``(batch, queries, k)`` lengths and indices of the points nearest to each separate query."""
        return self._search(queries.detach(), k, torch.full(queries.shape[:2], -1, device=self.device), None)

    def _search(self, queries: Tensor, k: int, own: Tensor, wanted: Tensor | None) -> tuple[Tensor, Tensor]:
        n_clouds, n_points, n_features = self.points.shape
        with raise_on_all_ranks(self.group):
            check_memory(32 * own.numel() * k, f"{k:,} neighbours of {own.numel():,} points", self.device)
        if sparse := self._search_sparse(queries, k, own):
            return sparse[0].to(self.device, self.dtype), sparse[1].to(self.device)
        # A few clouds at a time keep their tiles in the CPU's cache.
        batches = chunks(n_clouds, n_points * n_features + own.shape[1] * (n_points + 8 * k), self.device)
        if len(batches) > 1:
            results = []
            for batch in batches:
                mask, asked = (None if flags is None else flags[batch] for flags in (self.mask, wanted))
                few = Cloud(self.points[batch], self.space, mask, self.device, self.backend)
                results.append(
                    few._search(
                        few.points if queries is self.points else queries[batch], k, own[batch], asked
                    )
                )
            lengths, indices = (torch.cat(values) for values in zip(*results, strict=True))
            return lengths, indices

        parts = self._parts(queries.shape[1])
        if self.group is None and len(parts) == len(self._parts(n_points)) == 1:
            if self._index is None:
                self._index = Index(self._prepare(self.points), self.mask, self._inner, self.backend)
            asking = self._index.points if queries is self.points else self._prepare(queries)
            lengths, indices = self._index.nearest(asking, k, own, wanted)
            return (lengths if self._unit == 1 else lengths * self._unit).to(self.dtype), indices

        lengths = torch.full((*own.shape, k), math.inf, dtype=torch.float64, device=self.device)
        indices = torch.zeros_like(lengths, dtype=torch.int64)
        for start, index in self._shards():
            for part in parts:
                asked = None if wanted is None else wanted[:, part]
                found, named = index.nearest(self._prepare(queries[:, part]), k, own[:, part] - start, asked)
                lengths[:, part], indices[:, part] = keep_nearest(
                    torch.cat([lengths[:, part], found], -1),
                    torch.cat([indices[:, part], named + start], -1),
                    k,
                )
        return (lengths * self._unit).to(self.dtype), indices

    def _search_sparse(self, queries: Tensor, k: int, own: Tensor) -> tuple[Tensor, Tensor] | None:
        """The search of a graph, or of sparse rows unless dense ones would be quicker."""
        points = self.points
        if isinstance(queries, SparseRows) and self.space.metric == "precomputed":
            return nearest_in_graph(queries, k, own, self.mask)
        if self._sparse is None and self.group is None and self.backend == "auto":
            fits_a_gpu = self.device.type != "cpu" and len(self._parts(points.shape[1])) == 1
            if not fits_a_gpu and suits_sparse_index(points, self.space):
                self._sparse = SparseIndex(points, self.mask, self.space)
        return None if self._sparse is None else self._sparse.nearest(queries, k, own)

    def _prepare(self, points: Tensor) -> Tensor:
        points = self.space.prepare(points.detach(), self.device)
        return points if self._unit == 1 else points / self._unit

    def blocks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """This rank's points, some at a time: prepared, in float64 and 0 where masked; and which are not."""
        for part in self._parts(self.points.shape[1]):
            points = self.space.prepare(self.points[:, part].contiguous(), self.device).double()
            if self.mask is None:
                yield points, torch.ones_like(points[..., 0], dtype=torch.bool)
            else:
                yield points.where(self.mask[:, part, None], 0), self.mask[:, part]

    def _parts(self, n_rows: int) -> list[slice]:
        """Shards small enough that one of points, one of queries and their rounded copies fit the budget."""
        n_clouds, _, n_features = self.points.shape
        row_bytes = n_clouds * (n_features + 8) * 24
        step = max(1, n_rows if self.space.metric == "precomputed" else budget(self.device) // row_bytes)
        return [slice(start, start + step) for start in range(0, n_rows, step)]

    def _shards(self) -> Iterator[tuple[int, Index]]:
        """An index of each part of each rank's points in turn, with the number of its first point."""
        mask = self.mask
        if mask is None:
            mask = torch.ones(self.points.shape[:2], dtype=torch.bool, device=self.device)
        # Ranks exchange their shards on the device that their group communicates on.
        own = self.points[0].to(self.device, self.dtype) if self.group is not None else self.points
        for (owner, points), (_, present) in zip(
            ring(own, self.group), ring(mask[0], self.group), strict=True
        ):
            if self.group is not None:
                points, mask = points[None], present[None]
            for part in self._parts(points.shape[1]):
                index = Index(self._prepare(points[:, part]), mask[:, part], self._inner, self.backend)
                yield self._offsets[owner] + part.start, index


def search(
    points: Tensor,
    k: int,
    space: Space = EUCLIDEAN,
    *,
    queries: Tensor | None = None,
    rows: Tensor | None = None,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Exact ``(..., queries, k)`` lengths and indices among validated ``(..., points, features)``.

    Without ``queries``, the queries are the points, or those that ``rows`` names, and none finds itself.
    Points outside ``mask`` are not found, and their own results mean nothing. The length is inf where the
    points run out. There is no gradient.
    """
    batch, (n_points, n_features) = points.shape[:-2], points.shape[-2:]
    flat = points.reshape(-1, n_points, n_features)
    cloud = Cloud(flat, space, None if mask is None else mask.reshape(-1, n_points))
    if queries is not None:
        lengths, indices = cloud.nearest(
            with_dtype(queries.reshape(len(flat), -1, n_features), cloud.dtype), k
        )
    else:
        lengths, indices = cloud.neighbors(
            k, None if rows is None else rows.expand(*batch, -1).reshape(len(flat), -1)
        )
    return lengths.reshape(*batch, -1, k), indices.reshape(*batch, -1, k)
