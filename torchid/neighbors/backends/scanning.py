"""Scanning tiles of scores for each query's best candidates, by torch or by FAISS."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchid.memory import budget
from torchid.neighbors.backends.rounding import Products, Rounded
from torchid.neighbors.faiss_loading import load_faiss
from torchid.neighbors.select import COLUMN_MULTIPLE, smallest

Scan = Callable[[Tensor, Tensor, int, Products], tuple[Tensor, Tensor]]
"""Facing rows and table rows to each row's ``count`` best scores, ascending, and their columns.

This is all that `Tiles` asks of a device: a fused kernel that stores no scores can take its place.
"""

_CPU_BLOCK, _CUDA_BLOCK = 2**16, 2**21


def torch_scan(queries: Tensor, points: Tensor, count: int, product: Products) -> tuple[Tensor, Tensor]:
    """A `Scan` on any device."""
    return smallest(product(queries, points), count)


def faiss_scan(queries: Tensor, points: Tensor, count: int, product: Products) -> tuple[Tensor, Tensor]:
    """A `Scan` of one float32 cloud by FAISS's flat search."""
    faiss = load_faiss()
    found = faiss.knn((-queries[0]).numpy(), points[0].numpy(), count, faiss.METRIC_INNER_PRODUCT)
    scores, columns = (torch.from_numpy(part)[None] for part in found)
    # FAISS marks a missing hit by -1, and gives it the worst finite score.
    return -scores.where(columns >= 0, -math.inf), columns.clamp_min(0)


class Tile(NamedTuple):
    """Some queries with their ``(batch, rows, count)`` best scores and candidates."""

    rows: Tensor | slice
    scores: Tensor
    indices: Tensor


class Scanner:
    """Scores rounded queries against rounded points, whose table ends in infinitely far rows."""

    def __init__(self, points: Rounded, queries: Rounded, scan: Scan, product: Products) -> None:
        self.points, self.queries, self._scan, self._product = points, queries, scan, product

    def best(self, rows: Tensor | slice, columns: Tensor | None, count: int) -> Tile:
        """The best of the columns (None: of all points) for each of the rows."""
        table, asking = self.points.table, self.queries.table
        if columns is not None:
            padding = _padded(max(len(columns) + 1, count)) - len(columns)
            columns = torch.nn.functional.pad(columns, (0, padding), value=table.shape[1] - 1)
            table = table[0].index_select(0, columns)[None]
        asking = asking[:, rows] if isinstance(rows, slice) else asking[0].index_select(0, rows)[None]
        # Blocks of columns keep a tile many rows tall, however many points there are.
        blocks = table.split(max(_CPU_BLOCK if table.is_cpu else _CUDA_BLOCK, 16 * _padded(count)), 1)
        # A fused scan stores at most a quarter of its scores.
        parts = [
            self._across(self.queries.facing(part), blocks, count)
            for part in asking.split(
                _tile_rows(blocks[0], 256) * (1 if self._scan in (torch_scan, faiss_scan) else 4), 1
            )
        ]
        scores, found = parts[0] if len(parts) == 1 else (torch.cat(x, 1) for x in zip(*parts, strict=True))
        if self._scan is faiss_scan:
            found = found.masked_fill(scores.isinf(), table.shape[1] - 1)
        return Tile(rows, scores, found if columns is None else columns[found])

    def _across(self, facing: Tensor, blocks: tuple[Tensor, ...], count: int) -> tuple[Tensor, Tensor]:
        best, named = self._scan(facing, blocks[0], count, self._product)
        for number, block in enumerate(blocks[1:], 1):
            scores, columns = self._scan(facing, block, min(count, block.shape[1]), self._product)
            best, named = _merge(best, named, scores, columns + number * blocks[0].shape[1])
        return best, named


def _merge(best: Tensor, named: Tensor, scores: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    best, places = smallest(torch.cat([best, scores], -1), best.shape[-1])
    return best, torch.cat([named, columns], -1).gather(-1, places)


def _padded(n_columns: int) -> int:
    """Round up to one of few sizes: the CPU's library compiles a kernel for each new shape."""
    step = max(COLUMN_MULTIPLE, 2 ** (n_columns.bit_length() - 4))
    return -(-n_columns // step) * step


def _tile_rows(table: Tensor, least: int) -> int:
    """Queries per tile: enough to pay for reading the table, and within the budget."""
    n_clouds, n_columns, _ = table.shape
    usual, most = (2**24, 2**28) if table.is_cpu else (2**31, 2**32)
    row_bytes = n_clouds * n_columns * max(table.itemsize, 2 if table.is_cpu else 4)
    return max(1, min(max(least, usual // row_bytes), min(budget(table.device) // 4, most) // row_bytes))
