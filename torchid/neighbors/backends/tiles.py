"""The back end of matrix products: round the points, scan them the cheapest way, and bound the error."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torchid.memory import chunk_rows, chunks
from torchid.neighbors.backends.proposal import Proposal, Proposer
from torchid.neighbors.backends.pruning import WORTH_PRUNING, Pruner, cell_count
from torchid.neighbors.backends.scanning import Scan, Scanner, Tile
from torchid.neighbors.backends.screen import Frame, Products, Rounded
from torchid.neighbors.select import COLUMN_MULTIPLE


class Tiles(Proposer):
    """Proposes by Euclidean distance between ``embed(queries)`` and ``embed(points)``.

    ``floor`` turns a lower bound on that distance into one on the true length.
    """

    def __init__(
        self,
        points: Tensor,
        mask: Tensor | None,
        dtype: torch.dtype,
        scan: Scan,
        embed: Callable[[Tensor], Tensor],
        floor: Callable[[Tensor], Tensor] = lambda distances: distances,
    ) -> None:
        self._points, self._mask, self._dtype = points, mask, dtype
        self._scan, self._embed, self._floor = scan, embed, floor
        self._product = Products()

    def spares(self, k: int) -> int:
        return k // 2 + 6 if self._dtype.itemsize == 2 else k // 16 + 1

    def propose(self, queries: Tensor, count: int, needed: int) -> Iterator[Proposal]:
        own = queries is self._points
        coordinates = self._embed(self._points)
        queries = coordinates if own else self._embed(queries)
        n_points = coordinates.shape[1]
        frame = Frame.around(coordinates, queries, self._mask)
        points = Rounded.of(coordinates, frame, self._dtype, COLUMN_MULTIPLE - n_points % COLUMN_MULTIPLE)
        asking = points if own else Rounded.of(queries, frame, self._dtype)
        if self._mask is not None:
            points.table[:, :n_points, points.n_features].masked_fill_(~self._mask, math.inf)
        drift = points.drift if own else torch.maximum(points.drift, asking.drift)

        scanner = Scanner(points, asking, self._scan, self._product)
        for rows, scores, indices in _cheapest(scanner, count, needed, self._mask if own else None, drift):
            floors = points.lowest_distance(scores.to(points.norms.dtype), asking.norms[:, rows], drift)
            yield Proposal(rows, indices, self._floor(floors.clamp_min_(0).div_(frame.scale)))


def _cheapest(
    scanner: Scanner, count: int, needed: int, wanted: Tensor | None, drift: Tensor
) -> Iterator[Tile]:
    """Prune if a trial shows that it pays; else compare all pairs, once each if that is quicker."""
    (n_clouds, n_points, _), n_queries = scanner.points.norms.shape, scanner.queries.norms.shape[1]
    device, halved = drift.device, scanner.can_halve(count)
    # Refining also copies each query.
    row_bytes = n_clouds * (8 * count + scanner.points.n_features // 2)
    if n_clouds == 1 and (n_cells := cell_count(n_points, n_queries, needed, device)):
        pruner = Pruner(scanner, n_cells, needed, wanted, drift)
        if pruner.share() < WORTH_PRUNING / (1 + halved):
            return pruner.tiles(count, chunk_rows(row_bytes, device))
    if halved:
        return scanner.both_ways(count, chunk_rows(row_bytes, device))
    return (scanner.best(rows, None, count) for rows in chunks(n_queries, row_bytes, device))
