"""What the two kernels search, and how their work is shared among threads."""

import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchid.memory import chunks
from torchid.neighbors.compiled import kernels
from torchid.neighbors.compiled.kernels import TILE, ScreenedRows
from torchid.neighbors.compiled.projection import EPS, Projected, measuring_cost
from torchid.neighbors.compiled.simd import LANES, UNROLL

_TRIAL_QUERIES = 64
# Half the squared distance between two rows of this norm still fits an int32.
_INT16_NORM = 30_000.0
# Rows this many times farther out than 99 in 100 are pulled in, so that they don't coarsen the others' grid.
_FARTHEST = 4.0
_NO_LIMIT, _NOTHING_PASSES = 2**31 - 1, -2


class BoxTree:
    """A k-d tree whose leaves hold 16 points, and whose nodes hold the boxes around 16 children."""

    def __init__(self, points: Projected, manhattan: bool) -> None:
        self._points, self._manhattan, self._rows = points, manhattan, self._in_leaf_order(points)
        self.order = torch.from_numpy(self._rows.order)
        low = high = torch.from_numpy(self._rows.screened)
        lows = [_panels(low, math.inf)]
        highs = [_panels(high, -math.inf)]
        while len(lows) < 2 or len(lows[-1]) > 1:
            lows.append(_panels(lows[-1].amin(2), math.inf))
            highs.append(_panels(highs[-1].amax(2), -math.inf))
        self._tree = (
            torch.cat(lows).numpy(),
            torch.cat(highs[1:]).numpy(),
            np.cumsum([0, *map(len, lows[:-1])]),
        )

    def __str__(self) -> str:
        return f"a compiled k-d tree in {self._points}"

    @staticmethod
    def _in_leaf_order(rows: Projected) -> ScreenedRows:
        order = leaf_order(rows.scores)
        return _screened(
            rows, order, pad(rows.scores.index_select(0, order), (0, -rows.scores.shape[1] % UNROLL))
        )

    def _descend(
        self, queries: ScreenedRows, rows: np.ndarray, own: bool, found: tuple[np.ndarray, np.ndarray]
    ) -> tuple[int, int]:
        scratch, keys = (
            np.empty((len(self._tree[2]), 2 * LANES), np.int32),
            kernels.empty_keys(2, found[0].shape[1] + 1),
        )
        settings = own, self._points.axes is not None, self._manhattan
        return kernels.descend(
            tuple(queries), tuple(self._rows), *self._tree, rows, *settings, keys, scratch, *found
        )

    def cost(self, count: int) -> float:
        """Cycles for a query, from the panels that a few of the points read."""
        rows = np.arange(0, len(self.order), -(-len(self.order) // _TRIAL_QUERIES))
        n_read, n_hit = self._descend(self._rows, rows, False, _results(len(self.order), count))
        measuring = (
            0 if self._points.axes is None else 2 * n_hit * measuring_cost(self._points.coordinates.shape[1])
        )
        return (n_read * (30 + 2.5 * self._rows.screened.shape[1]) + measuring) / len(rows)

    def __call__(self, queries: Tensor | None, count: int) -> tuple[Tensor, ...]:
        """Each query's best ``count - 1`` points and the next one's distance. None asks for the points'."""
        # Queries that are near each other read the same panels.
        rows = (
            self._rows if queries is None else self._in_leaf_order(Projected.of(queries, self._points.axes))
        )
        n_rows, found = len(rows.order), _results(len(rows.order), count)
        parts = np.array_split(np.arange(n_rows), _n_tasks(n_rows // 256))
        _in_threads(lambda part: self._descend(rows, part, queries is None, found), [parts])
        return tuple(map(torch.from_numpy, found))


class IntegerScan:
    """All pairs, screened by exact products of the scores rounded to a grid of int16.

    A block of pairs is dropped at the first of the ``widths`` of scores that rules them all out.
    """

    def __init__(self, points: Projected, order: Tensor, widths: list[int]) -> None:
        self._stages = np.array([0, *(-(-width // (2 * UNROLL)) * UNROLL for width in widths)])
        norms = torch.linalg.vector_norm(points.scores, dim=1)
        usual = float(norms[:: -(-len(norms) // 1024)].quantile(0.99))
        self._points, self._scale = (
            points,
            _INT16_NORM / max(min(float(norms.max()), _FARTHEST * usual or math.inf), 1e-9),
        )
        self._rows, self._halves = self._rounded(points, order)
        self._panels = _panels(torch.from_numpy(self._rows.screened), 0).numpy()

    def __str__(self) -> str:
        early = ", ".join(map(str, 2 * self._stages[1:-1]))
        return f"a compiled int16 scan in {self._points}" + f", with tests after {early}" * bool(early)

    def _rounded(self, rows: Projected, order: Tensor) -> tuple[ScreenedRows, np.ndarray]:
        """The rows with pairs of int16 for columns, and half their squared norms on that grid by stage."""
        n_rows, width = rows.scores.shape
        codes = order.new_zeros(n_rows + -n_rows % LANES, width + -width % (2 * UNROLL), dtype=torch.int16)
        for part in chunks(n_rows, 8 * width, order.device):
            block = rows.scores.index_select(0, order[part])
            # Pulling rows into a ball only shortens their distances. Their norms' own error moves them too.
            factors = (_INT16_NORM / torch.linalg.vector_norm(block, dim=1, keepdim=True)).clamp_max_(
                self._scale
            )
            codes[part, :width] = block.mul_(factors).round_()
        drift = math.sqrt(width) / 2 + (width + 8) * EPS * _INT16_NORM / 4
        parts = np.split(codes.numpy(), 2 * self._stages[1:-1], 1)
        halves = (
            np.cumsum([np.einsum("ij,ij->i", part, part, dtype=np.int32) for part in parts], 0, np.int32) // 2
        )
        return _screened(rows, order, codes.view(torch.int32), self._scale, drift), halves

    def __call__(self, queries: Tensor | None, count: int) -> tuple[Tensor, ...]:
        """As `BoxTree`."""
        rows, halves, own = self._rows, self._halves, queries is None
        if queries is not None:
            rows, halves = self._rounded(
                Projected.of(queries, self._points.axes), torch.arange(len(queries), device="cpu")
            )
        n_rows, n_tiles = len(rows.order), -(-len(rows.order) // TILE)
        terms = np.insert(halves, 0, _NO_LIMIT, 0)
        terms[0, n_rows:] = _NOTHING_PASSES
        point_terms = terms if own else np.insert(self._halves, 0, _NOTHING_PASSES, 0)
        keys, found = kernels.empty_keys(n_rows, count), _results(n_rows, count)
        # A task pairs two blocks, each a power of two of tiles. In round s, block i meets block i XOR s: no
        # two threads share a row, and near blocks meet first.
        size = 2 ** max(0, n_tiles.bit_length() - (2 * _n_tasks(n_tiles)).bit_length())
        blocks = range(0, n_tiles, size)
        rounds = (
            [[(i, i ^ s) for i in blocks if i <= i ^ s < n_tiles] for s in range(0, 2 * n_tiles, size)]
            if own
            else [[(i, 0) for i in blocks]]
        )
        job = tuple(rows), terms, tuple(self._rows), point_terms, self._panels, self._stages, keys, own, size
        _in_threads(lambda pair: kernels.scan(*job, *pair), rounds)
        kernels.read_keys(keys, rows.order, *found)
        return tuple(map(torch.from_numpy, found))


def leaf_order(points: Tensor) -> Tensor:
    """The rows in the order of a k-d tree whose every node but the last holds a power of two of them."""
    entries, coordinates = np.arange(len(points)), points.numpy()
    size = max(LANES, 2 ** (len(points) - 1).bit_length())
    share = max(LANES, size // _n_tasks(size // 4096))
    kernels.split(coordinates, entries, size, share)
    parts = np.split(entries, range(share, len(points), share))
    _in_threads(lambda part: kernels.split(coordinates, part, share, LANES), [parts])
    return torch.from_numpy(entries & 0xFFFFFFFF)


def _screened(
    rows: Projected, order: Tensor, screened: Tensor, scale: float = 1.0, drift: float = 0.0
) -> ScreenedRows:
    """Rows whose scores were scaled, and then moved by at most ``drift``, to give ``screened``."""
    # A point within r of a row x has a norm of at most |x| + r. The kernels' own sums err too.
    gain = 1 + rows.error + (rows.coordinates.shape[1] + screened.shape[1] + 8) * EPS
    slack = np.full(len(order), 2 * drift)
    if rows.error:
        slack += (
            2.01
            * rows.error
            * scale
            * torch.linalg.vector_norm(rows.coordinates, dim=1)[order].double().numpy()
        )
    return ScreenedRows(rows.coordinates.numpy(), order.numpy(), screened.numpy(), gain * scale, slack)


def _results(n_rows: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    return np.empty((n_rows, count - 1), np.int64), np.empty(n_rows, np.float32)


def _panels(rows: Tensor, fill: float) -> Tensor:
    return pad(rows, (0, 0, 0, -len(rows) % LANES), value=fill).unflatten(0, (-1, LANES)).mT.contiguous()


def _n_tasks(most: int) -> int:
    """A power of two of tasks that keeps torch's number of threads evenly busy."""
    return 2 ** (max(1, min(most, 4 * torch.get_num_threads())).bit_length() - 1)


def _in_threads(task: Callable[[Any], Any], rounds: Iterable[Iterable[Any]]) -> None:
    """Run each round's tasks at once. The threads end with the call, so a forked process inherits none."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for arguments in rounds:
            list(pool.map(task, arguments))
