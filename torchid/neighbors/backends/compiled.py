"""The back end for one large cloud on the CPU: a k-d tree or a scan of int16 products, both compiled."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchid.memory import chunks
from torchid.neighbors.backends import kernels
from torchid.neighbors.backends.kernels import KEY_OFFSET, ScreenedRows
from torchid.neighbors.backends.projection import choose_axes, project, scan_cost
from torchid.neighbors.backends.proposal import Proposal, Proposer
from torchid.neighbors.backends.screen import Frame
from torchid.neighbors.backends.simd import LANES, UNROLL
from torchid.neighbors.space import Space

_EPS = torch.finfo(torch.float32).eps
# Up to the first number of features, the tree takes them as they are. Past the second it would lose to the
# scan on any data, and only the order of its leaves is used.
_FEW_FEATURES, _WIDEST_TREE = 8, 64
_TRIAL_QUERIES = 64
# Half the squared distance between two rows of this norm still fits an int32.
_INT16_NORM = 30_000.0
# Rows this many times farther out than 99 in 100 are pulled in, so that they don't coarsen the others' grid.
_FARTHEST = 4.0
# Far queries are pulled into this box around the points, so that their squares stay finite.
_BOX = 2.0**40


class Compiled(Proposer):
    """Measures in float32 the pairs that pass a screen, so that its floors are tight on any data.

    The first search decides between the tree and the scan, by counting the tree's work for a few queries.
    """

    reusable = True

    def __init__(self, points: Tensor, space: Space) -> None:
        self._points, self._space = points, space
        unrolled = space.unroll(points)
        self._frame = Frame.around(unrolled, unrolled, None)
        self._coordinates = self._frame.place(unrolled)[0]
        self._search: _BoxTree | _Scan | None = None

    def __str__(self) -> str:
        return str(self._search)

    def propose(self, queries: Tensor, count: int, needed: int) -> Iterator[Proposal]:
        points, own = self._coordinates, queries is self._points
        asking = points if own else self._frame.place(self._space.unroll(queries))[0].clamp_(-_BOX, _BOX)
        with torch.autocast("cpu", enabled=False):
            self._search = self._search or self._cheaper(count, len(points) / 2 if own else len(asking))
            order, keys = self._search(asking, count)
        bits = torch.from_numpy(keys).view(torch.int32).unflatten(1, (-1, 2))
        for rows in chunks(len(keys), 16 * count + 2 * points.shape[1], points.device):
            worst = (bits[rows, 0, 1] - (KEY_OFFSET >> 32)).view(torch.float32)
            # The sum errs, placing the rows in the frame rounded them, and tiny squares underflow.
            lengths = (worst if self._space.order == 1 else worst.sqrt()) * (
                1 - (points.shape[1] + 8) * _EPS / self._space.order
            )
            norms = torch.linalg.vector_norm(asking.index_select(0, order[rows]), self._space.order, dim=1)
            floor = (lengths - 2.1 * _EPS * norms - 1e-18).clamp_min_(0) / self._frame.scale[0]
            yield Proposal(order[rows], bits[None, rows, 1:count, 0].long().flip(-1), floor)

    def _cheaper(self, count: int, pairs_per_point: float) -> "_BoxTree | _Scan":
        points, (n_points, n_features) = self._coordinates, self._coordinates.shape
        manhattan = self._space.order == 1
        if manhattan or n_features <= _FEW_FEATURES:
            return _BoxTree(_Screen(points, None), manhattan)
        axes, tree_width, scan_width = choose_axes(points, count, n_points * pairs_per_point)
        screen = _Screen(points, axes)
        if (tree_width or n_features) <= _WIDEST_TREE:
            tree = _BoxTree(screen.narrowed(tree_width), manhattan)
            scan = scan_cost(scan_width or n_features, 0, n_features) * min(
                n_points, pairs_per_point if pairs_per_point * 2 == n_points else n_points
            )
            if tree.cost(count) < scan:
                return tree
            return _Scan(screen.narrowed(scan_width), tree.order)
        return _Scan(
            screen.narrowed(scan_width), _leaf_order(screen.scores[:, : _WIDEST_TREE // 4].contiguous())
        )


class _Screen:
    """The points' scores on ``axes``, or their coordinates as they are, with a bound on their errors."""

    def __init__(
        self, points: Tensor, axes: Tensor | None, scored: tuple[Tensor, float] | None = None
    ) -> None:
        self.points, self.axes = points, axes
        self.scores, self.error = scored or self._score(points)

    def __str__(self) -> str:
        return f"{self.scores.shape[1]} {'features' if self.axes is None else 'principal components'}"

    def _score(self, rows: Tensor) -> tuple[Tensor, float]:
        return (rows, 0.0) if self.axes is None else project(rows, self.axes)

    def narrowed(self, width: int) -> "_Screen":
        if not width or self.axes is None:
            return _Screen(self.points, None)
        return _Screen(self.points, self.axes[:, :width], (self.scores[:, :width].contiguous(), self.error))

    def scores_of(self, rows: Tensor) -> Tensor:
        return self.scores if rows is self.points else self._score(rows)[0]

    def rows(
        self, rows: Tensor, order: Tensor, screened: Tensor, scale: float = 1.0, drift: float = 0.0
    ) -> ScreenedRows:
        """Rows for the kernels, whose ``screened`` scores were scaled and then moved by at most ``drift``."""
        # A point within r of a row x has a norm of at most |x| + r. The kernels' own sums err too.
        gain = 1 + self.error + (rows.shape[1] + screened.shape[1] + 8) * _EPS
        slack = (
            torch.linalg.vector_norm(rows, dim=1)[order] * (2.01 * self.error)
            if self.error
            else torch.zeros(len(order), dtype=torch.float32, device="cpu")
        )
        return ScreenedRows(
            rows.numpy(), order.numpy(), screened.numpy(), gain * scale, (slack * scale + 2 * drift).numpy()
        )


class _BoxTree:
    """Leaves of 16 points under boxes of 16 boxes each."""

    def __init__(self, screen: _Screen, manhattan: bool) -> None:
        self._screen, self._manhattan = screen, manhattan
        self.order = _leaf_order(screen.scores)
        self._rows = self._ordered(screen.points, screen.scores, self.order)
        low = high = torch.from_numpy(self._rows.screened)
        lows, highs = [], []
        while len(lows) < 2 or len(low) > 1:
            lows.append(_panels(low, math.inf))
            highs.append(_panels(high, -math.inf))
            low, high = lows[-1].amin(2), highs[-1].amax(2)
        self._levels = np.cumsum([0, *map(len, lows[:-1])])
        self._lows, self._highs = torch.cat(lows).numpy(), torch.cat(highs[1:]).numpy()

    def __str__(self) -> str:
        return f"a compiled k-d tree in {self._screen}"

    def _ordered(self, rows: Tensor, scores: Tensor, order: Tensor) -> ScreenedRows:
        return self._screen.rows(rows, order, _padded(scores.index_select(0, order), 1, UNROLL))

    def _descend(self, queries: ScreenedRows, keys: np.ndarray, rows: np.ndarray) -> int:
        scratch = np.empty((len(self._levels), 2 * LANES), np.int32)
        projected = self._screen.axes is not None
        tree = self._lows, self._highs, self._levels
        return kernels.descend(queries, self._rows, *tree, keys, rows, projected, self._manhattan, scratch)

    def cost(self, count: int) -> float:
        """Cycles for a query, from the panels that a few of the points read."""
        rows = np.arange(0, len(self.order), -(-len(self.order) // _TRIAL_QUERIES))
        trial = self._rows._replace(
            **{name: getattr(self._rows, name)[rows] for name in ("order", "screened", "slack")}
        )
        n_read = self._descend(trial, _empty_keys(len(rows), count), np.arange(len(rows)))
        return n_read / len(rows) * (40 + 2.5 * self._lows.shape[1])

    def __call__(self, queries: Tensor, count: int) -> tuple[Tensor, np.ndarray]:
        rows = self._rows
        if queries is not self._screen.points:
            # Queries that are near each other read the same panels.
            scores = self._screen.scores_of(queries)
            rows = self._ordered(queries, scores, _leaf_order(scores))
        keys = _empty_keys(len(queries), count)
        parts = np.array_split(np.arange(len(queries)), _n_tasks(len(queries) // 256))
        _in_threads(lambda part: self._descend(rows, keys, part), [parts])
        return torch.from_numpy(rows.order), keys


class _Scan:
    """All pairs, screened by exact products of the scores rounded to a grid of int16."""

    def __init__(self, screen: _Screen, order: Tensor) -> None:
        self._screen, self._order = screen, order
        norms = torch.linalg.vector_norm(screen.scores, dim=1)
        usual = float(norms[:: -(-len(norms) // 1024)].quantile(0.99))
        self._radius = max(min(float(norms.max()), _FARTHEST * usual or math.inf), 1e-18)
        self._rows, self._halves = self._rounded(screen.points, order)
        self._panels = _panels(torch.from_numpy(self._rows.screened), 0).numpy()

    def __str__(self) -> str:
        return f"a compiled int16 scan in {self._screen}"

    def _rounded(self, rows: Tensor, order: Tensor) -> tuple[ScreenedRows, Tensor]:
        scores = self._screen.scores_of(rows)
        width, scale = scores.shape[1], _INT16_NORM / self._radius
        codes = _padded(_padded(scores.new_empty(0, width, dtype=torch.int16), 1, 2 * UNROLL), 0, 1)
        codes = codes.new_zeros(-(-len(rows) // LANES) * LANES, codes.shape[1])
        halves = codes.new_zeros(len(codes), dtype=torch.int32)
        for part in chunks(len(rows), 16 * width, rows.device):
            block = scores.index_select(0, order[part])
            # Pulling a row into a ball shortens no distance's bound.
            norms = torch.linalg.vector_norm(block, dim=1, keepdim=True, dtype=torch.float64)
            codes[part, :width] = block.mul_((_INT16_NORM / norms).clamp_max_(scale).float()).round_()
            halves[part] = (
                torch.linalg.vector_norm(block, dim=1, dtype=torch.float64).square_().div_(2).sub_(0.5)
            )
        drift = math.sqrt(width) / 2 + 4 * _EPS * _INT16_NORM
        return self._screen.rows(rows, order, codes.view(torch.int32), scale, drift), halves

    def __call__(self, queries: Tensor, count: int) -> tuple[Tensor, np.ndarray]:
        symmetric, n_points = queries is self._screen.points, len(self._order)
        rows, halves = self._rows, self._halves
        if not symmetric:
            rows, halves = self._rounded(queries, torch.arange(len(queries), device="cpu"))
        terms = torch.stack([halves, torch.full_like(halves, 2**31 - 1)]).numpy()
        terms[1, len(queries) :] = -2
        point_terms = (
            terms if symmetric else torch.stack([self._halves, torch.full_like(self._halves, -2)]).numpy()
        )
        keys, n_blocks = _empty_keys(len(queries), count), _n_tasks(len(queries) // (4 * LANES))
        edges = (np.linspace(0, len(halves) // LANES, n_blocks + 1).astype(int) * LANES).clip(
            max=len(queries)
        )
        blocks = np.c_[edges[:-1], edges[1:]]
        # In round s, block i meets block i XOR s: no two threads share a row, and near blocks come first.
        rounds = (
            [
                [np.r_[blocks[i], blocks[i ^ s]] for i in range(n_blocks) if i <= i ^ s]
                for s in range(n_blocks)
            ]
            if symmetric
            else [[np.r_[block, 0, n_points] for block in blocks]]
        )
        _in_threads(
            lambda block: kernels.scan(
                rows, terms, self._rows, point_terms, self._panels, keys, block[None], symmetric
            ),
            rounds,
        )
        return torch.from_numpy(rows.order), keys


def _leaf_order(points: Tensor) -> Tensor:
    """The rows in the order of a k-d tree whose every node but the last holds a power of two of them."""
    entries, coordinates = np.arange(len(points)), points.numpy()
    size = max(LANES, 2 ** (len(points) - 1).bit_length())
    share = max(LANES, size // _n_tasks(size // 4096))
    kernels.split(coordinates, entries, 0, len(points), size, share)
    _in_threads(
        lambda start: kernels.split(
            coordinates, entries, start, min(start + share, len(points)), share, LANES
        ),
        [range(0, len(points), share)],
    )
    return torch.from_numpy(entries & 0xFFFFFFFF)


def _padded(values: Tensor, axis: int, multiple: int, fill: float = 0) -> Tensor:
    extra = -values.shape[axis] % multiple
    return (
        torch.nn.functional.pad(values, (0, 0, 0, extra) if axis == 0 else (0, extra), value=fill)
        if extra
        else values
    )


def _panels(rows: Tensor, fill: float) -> Tensor:
    return _padded(rows, 0, LANES, fill).unflatten(0, (-1, LANES)).mT.contiguous()


def _empty_keys(n_rows: int, count: int) -> np.ndarray:
    """Keys of an infinite distance and an index past every point, padded by keys that nothing displaces."""
    row = np.zeros(-(-count // UNROLL) * UNROLL, np.int64)
    row[:count] = (0x7F800000 << 32) + KEY_OFFSET + 2**31 - 1
    return np.tile(row.view(np.float64), (n_rows, 1))


def _n_tasks(most: int) -> int:
    """A power of two of tasks that keeps torch's number of threads evenly busy."""
    return 2 ** (max(1, min(most, 8 * torch.get_num_threads())).bit_length() - 1)


def _in_threads(task: Callable[[Any], Any], rounds: Iterable[Iterable[Any]]) -> None:
    """Run each round's tasks at once. The threads end with the call, so a forked process inherits none."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for arguments in rounds:
            list(pool.map(task, arguments))
