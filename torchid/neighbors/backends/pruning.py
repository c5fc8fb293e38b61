"""A scan that skips the points which the cells' bound rules out."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchid.neighbors.backends.cells import Cells
from torchid.neighbors.backends.scanning import Scanner, Tile

WORTH_PRUNING = 0.75
"""Past this share of the points, copying the rest out costs more than skipping saves."""
_TRIAL_CELLS = 6


def cell_count(n_points: int, n_queries: int, needed: int, device: torch.device) -> int:
    """How many cells pay for themselves; 0 where comparing every pair is quicker."""
    # A query's own cell must hold its neighbours, to bound their distance.
    most = n_points // (4 * needed)
    if device.type != "cpu":
        # A cell costs a few dozen kernel launches, so it must hold enough work to hide them.
        count = min(n_queries // 3000, n_points // 1000, most)
        return count if n_points * n_queries > 3e10 and count > 1 else 0
    count = int(min(0.7 * math.sqrt(n_points), n_queries / 150, n_points / 150))
    return min(count, most) if count >= 48 and most >= 12 else 0


class Pruner:
    """Finds each query's first ``needed`` neighbours in one cloud, cell by cell.

    A query's neighbours within its own cell bound how far its true ones can be. ``drift`` is the
    larger of the points' and the queries'.
    """

    def __init__(self, scanner: Scanner, n_cells: int, needed: int, drift: float) -> None:
        self._scanner, self._needed, self._drift = scanner, needed, drift
        self._cells = cells = Cells(scanner.points, n_cells)
        self._residents = self._groups = cells.members(cells.home)
        self._home = cells.home
        if scanner.queries is not scanner.points:
            self._home = cells.assign(scanner.queries.table)[0]
            self._groups = cells.members(self._home)

    def share(self) -> float:
        """The share of all pairs that is left to scan, judged from a few cells."""
        sizes = [(len(rows), len(columns)) for rows, columns, _ in self._plan(_TRIAL_CELLS)]
        return sum(m * n for m, n in sizes) / max(1, sum(m for m, _ in sizes)) / len(self._cells.home)

    def tiles(self, count: int, n_rows: int) -> Iterator[Tile]:
        """Tiles of about ``n_rows`` queries, so that the fixed cost of refining is spread over many cells."""
        held: list[tuple[Tensor, Tensor, Tensor]] = []
        n_held = 0
        for rows, columns, limits in self._plan(self._cells.n_cells):
            worthwhile = len(columns) <= WORTH_PRUNING * len(self._cells.home)
            for part, limit in (
                zip(rows.split(n_rows), limits.split(n_rows), strict=True) if len(rows) else ()
            ):
                if n_held >= n_rows:
                    yield _join(held)
                    held, n_held = [], 0
                _, scores, indices = self._scanner.best(part, columns if worthwhile else None, count)
                # What was skipped may score less than a candidate, but no less than the limit.
                held.append((part, torch.minimum(scores, limit[:, None]), indices))
                n_held += len(part)
        yield _join(held)

    def _plan(self, n_cells: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For the first cells: their queries, the points left to scan, and the least score of the others."""
        queries, groups = self._scanner.queries, self._groups[:n_cells]
        rows = torch.cat(groups)
        if not len(rows):
            return
        norms = queries.norms[0, rows, 0]
        bounds = [
            self._scanner.best(group, residents, self._needed).scores[0, :, -1]
            for group, residents in zip(groups, self._residents, strict=False)
            if len(group)
        ]
        limits = queries.covering_score(torch.cat(bounds).to(norms.dtype), norms, self._drift)
        reach = self._cells.reach(queries, rows, self._home[rows], limits.sqrt())[:n_cells]
        yield from zip(groups, self._cells.within(reach), limits.split(list(map(len, groups))), strict=True)


def _join(tiles: list[tuple[Tensor, Tensor, Tensor]]) -> Tile:
    rows, scores, indices = zip(*tiles, strict=True)
    return Tile(torch.cat(rows), torch.cat(scores, 1), torch.cat(indices, 1))
