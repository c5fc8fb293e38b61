"""Proposals from tiles of matrix products, scanned by torch or by FAISS, and pruned by cells."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torchid.memory import budget, chunk_rows
from torchid.neighbors.cells import Cells, cell_count
from torchid.neighbors.proposal import Proposal
from torchid.neighbors.screen import COLUMN_MULTIPLE, Frame, Rounded, product, smallest

Scan = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]
"""Facing rows and table rows to each row's ``count`` best scores and their columns."""

_Tile = tuple[Tensor, Tensor, Tensor]

# Past this share of the points, copying the rest out costs more than skipping saves.
_WORTH_PRUNING = 0.75


def torch_scan(queries: Tensor, points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """A `Scan` on any device."""
    return smallest(product(queries, points), count)


def faiss_scan(queries: Tensor, points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """A `Scan` of one float32 cloud by FAISS's flat search."""
    import faiss

    found = faiss.knn((-queries[0]).numpy(), points[0].numpy(), count, faiss.METRIC_INNER_PRODUCT)
    scores, columns = (torch.from_numpy(part)[None] for part in found)
    # FAISS marks a missing hit by -1; the last row of a table is infinitely far.
    return -scores, columns % points.shape[1]


class Tiles:
    """Proposes by Euclidean distance between ``embed(queries)`` and ``embed(points)``.

    ``floor`` turns a lower bound on that distance into one on the true length.
    """

    def __init__(
        self,
        points: Tensor,
        mask: Tensor | None,
        dtype: torch.dtype,
        scan: Scan = torch_scan,
        embed: Callable[[Tensor], Tensor] = lambda points: points,
        floor: Callable[[Tensor], Tensor] = lambda distances: distances,
    ) -> None:
        self._points, self._mask, self._dtype = points, mask, dtype
        self._scan, self._embed, self._floor = scan, embed, floor

    def propose(self, queries: Tensor, count: int, needed: int) -> Iterator[Proposal]:
        """See `Proposer`."""
        own = queries is self._points
        coordinates = self._embed(self._points)
        queries = coordinates if own else self._embed(queries)
        n_clouds, n_points, _ = coordinates.shape
        frame = Frame.around(coordinates, queries, self._mask)
        points = Rounded.of(coordinates, frame, self._dtype, COLUMN_MULTIPLE - n_points % COLUMN_MULTIPLE)
        asking = points if own else Rounded.of(queries, frame, self._dtype)
        if self._mask is not None:
            points.table[:, :n_points, points.n_features].masked_fill_(~self._mask, math.inf)
        drift = points.drift if own else torch.maximum(points.drift, asking.drift)

        device = queries.device
        n_cells = cell_count(n_points, queries.shape[1], device) if n_clouds == 1 else 0
        if n_cells and 4 * count * n_cells < n_points:
            tiles = self._pruned(Cells(points, n_cells), asking, drift, count, needed)
        else:
            tiles = self._tiles(points, asking, torch.arange(queries.shape[1], device=device), None, count)
        for rows, scores, indices in _joined(tiles, chunk_rows(8 * n_clouds * count, device)):
            floors = points.lowest_distance(scores.to(points.norms.dtype), asking.norms[:, rows], drift)
            yield Proposal(rows, indices, self._floor(floors.clamp_min(0) / frame.scale))

    def _tiles(
        self, points: Rounded, asking: Rounded, rows: Tensor, columns: Tensor | None, count: int
    ) -> Iterator[_Tile]:
        """The best ``count`` of the columns (None: of all points) for each of the rows."""
        table = points.table
        if columns is not None:
            padding = _padded(max(len(columns) + 1, count)) - len(columns)
            columns = torch.nn.functional.pad(columns, (0, padding), value=table.shape[1] - 1)
            table = table[0].index_select(0, columns)[None]
        for part in rows.split(_tile_rows(table)):
            facing = asking.facing(asking.table.index_select(1, part))
            scores, found = self._scan(facing, table, count)
            yield part, scores, found if columns is None else columns[found]

    def _pruned(
        self, cells: Cells, asking: Rounded, drift: Tensor, count: int, needed: int
    ) -> Iterator[_Tile]:
        """Bound each query's neighbours within its own cell, then scan only what that bound leaves."""
        points, n_queries = cells.points, asking.norms.shape[1]
        table, norms = asking.table[:, :n_queries], asking.norms[0, :, 0]
        home = cells.home if asking is points else cells.assign(table)[0]
        groups = cells.members(home)
        limits = torch.empty_like(norms)
        for rows, columns in zip(groups, cells.members(cells.home), strict=True):
            for part, scores, _ in self._tiles(points, asking, rows, columns, needed) if len(rows) else ():
                limits[part] = scores[0, :, -1].to(norms.dtype)
        limits = points.covering_score(limits, norms, drift[0, 0])
        if asking is points and self._mask is not None:
            limits = limits.where(self._mask[0], 0.0)
        unpruned = []
        reach = cells.reach(table.nan_to_num(posinf=0.0), norms, home, limits.sqrt())
        for rows, columns in zip(groups, cells.within(reach), strict=True):
            if len(columns) > _WORTH_PRUNING * len(cells.home):
                unpruned.append(rows)
            elif len(rows):
                for part, scores, indices in self._tiles(points, asking, rows, columns, count):
                    # What was skipped may score less than a candidate, but no less than the limit.
                    yield part, torch.minimum(scores, limits[part, None]), indices
        if unpruned:
            for part, scores, indices in self._tiles(points, asking, torch.cat(unpruned), None, count):
                yield part, scores.to(limits.dtype), indices


def _padded(n_columns: int) -> int:
    """Round up to one of few sizes: the CPU's library compiles a kernel for each new shape."""
    step = max(COLUMN_MULTIPLE, 2 ** (n_columns.bit_length() - 4))
    return -(-n_columns // step) * step


def _tile_rows(table: Tensor) -> int:
    """Queries per tile: enough to pay for reading the table, and within the budget."""
    n_clouds, n_columns, _ = table.shape
    row_bytes = n_clouds * n_columns * max(table.itemsize, 4 * table.is_cuda)
    ample = max(256, (2**31 if table.is_cuda else 2**24) // row_bytes)
    return max(1, min(ample, min(budget(table.device) // 4, 2**33 if table.is_cuda else 2**28) // row_bytes))


def _joined(tiles: Iterator[_Tile], n_rows: int) -> Iterator[_Tile]:
    """Join small tiles until they hold ``n_rows`` rows, to spread the fixed cost of refining."""
    held: list[_Tile] = []
    n_held = 0
    for tile in tiles:
        held.append(tile)
        n_held += len(tile[0])
        if n_held >= n_rows:
            yield _join(held)
            held, n_held = [], 0
    if held:
        yield _join(held)


def _join(tiles: list[_Tile]) -> _Tile:
    if len(tiles) == 1:
        return tiles[0]
    rows, scores, indices = zip(*tiles, strict=True)
    return torch.cat(rows), torch.cat(scores, 1), torch.cat(indices, 1)
