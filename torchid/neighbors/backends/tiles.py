"""The back end of matrix products: round the points, scan them the cheapest way, and bound the error."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchid.memory import chunk_rows, chunks
from torchid.neighbors.backends.proposal import Proposal, Proposer
from torchid.neighbors.backends.pruning import WORTH_PRUNING, Pruner, cell_count
from torchid.neighbors.backends.rounding import Frame, Products, Rounded
from torchid.neighbors.backends.scanning import Scan, Scanner, Tile, torch_scan
from torchid.neighbors.select import COLUMN_MULTIPLE
from torchid.neighbors.space import Space
from torchid.numerics import full_float32


class Tiles(Proposer):
    """Proposes by the Euclidean distances of the unrolled points, rounded to ``dtype``.

    Where a setting lowers the precision of float32 products, float64 takes their place.
    """

    def __init__(
        self, points: Tensor, mask: Tensor | None, dtype: torch.dtype, scan: Scan, space: Space
    ) -> None:
        self._points, self._mask, self._dtype, self._scan, self._space = points, mask, dtype, scan, space
        self._pruned = ""
        if dtype == torch.float32 and scan is torch_scan and not full_float32(points.device):
            self._dtype = torch.float64

    def __str__(self) -> str:
        return f"tiles of {self._dtype} products by {self._scan.__name__.removesuffix('_scan')}{self._pruned}"

    def propose(self, queries: Tensor, count: int, needed: int) -> Iterator[Proposal]:
        own = queries is self._points
        coordinates = self._space.unroll(self._points)
        queries = coordinates if own else self._space.unroll(queries)
        n_points = coordinates.shape[1]
        frame = Frame.around(coordinates, queries, self._mask)
        points = Rounded.of(coordinates, frame, self._dtype, COLUMN_MULTIPLE - n_points % COLUMN_MULTIPLE)
        asking = points if own else Rounded.of(queries, frame, self._dtype)
        if self._mask is not None:
            points.table[:, :n_points, points.n_features].masked_fill_(~self._mask, math.inf)
        drift = max(points.drift, asking.drift)

        slack = self._space.unrolling_error
        scanner = Scanner(points, asking, self._scan, Products())
        for rows, scores, indices in self._cheapest(scanner, count, needed, drift):
            floor = points.lowest_distance(scores[..., -1:], asking.norms[:, rows], drift) * frame.unit
            yield Proposal(rows, indices[..., :-1], (floor - slack if slack else floor)[..., 0])

    def _cheapest(self, scanner: Scanner, count: int, needed: int, drift: float) -> Iterator[Tile]:
        """Prune if a trial on a few cells shows that it pays; else compare all pairs."""
        (n_clouds, n_points, _), n_queries = scanner.points.norms.shape, scanner.queries.norms.shape[1]
        # Refining also copies each query.
        row_bytes = n_clouds * (8 * count + scanner.points.n_features // 2)
        device = scanner.points.table.device
        if n_clouds == 1 and (n_cells := cell_count(n_points, n_queries, needed, device)):
            pruner = Pruner(scanner, n_cells, needed, drift)
            if pruner.share() < WORTH_PRUNING:
                self._pruned = f", pruned by {n_cells} cells"
                return pruner.tiles(count, chunk_rows(row_bytes, device))
        return (scanner.best(rows, None, count) for rows in chunks(n_queries, row_bytes, device))
