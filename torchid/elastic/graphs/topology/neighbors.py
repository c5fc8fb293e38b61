"""The neighbour graph that the shape is read from: on denoised cells, without strays, and without loops."""

import math
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from torch import Tensor

from torchid.elastic.graphs.structure import adjacency
from torchid.numerics import leading_axes

_MAX_AXES = 30
# Over the median. A row that is repeated without end must not make all the others look like nothing.
_MAX_WEIGHT = 20.0
# How well so many neighbours predict an axis is measured on so many cells, and again after rescaling.
_PREDICTORS, _PROBES, _RESCALINGS = 5, 400, 2
# Lists this many times as long as a neighbourhood still fill one after cells have been left out.
_SPARE = 3
# A stray is a cell that few of its neighbours count among theirs. It would join arms that are apart.
_MIN_RECIPROCITY = 0.3
# A hole is a chance one if so few links lead round it: more if the link that closes it is strong, that is
# between mutual neighbours who share half of their others. The holes of a uniform square need all eight.
_ROUND_WEAK, _ROUND_STRONG = 4, 8
_TINY = 1e-12


def neighbor_count(n_cells: int) -> int:
    """Neighbours enough to keep a sample connected, which takes a multiple of the log of its size."""
    return min(n_cells - 1, max(5, int(1.3 * math.log2(n_cells))))


def squared_distances(a: np.ndarray, b: np.ndarray) -> Tensor:
    """``(len(a), len(b))``, by torch, whose threads NumPy's would compete with."""
    left, right = torch.from_numpy(a), torch.from_numpy(b)
    return torch.addmm(right.square().sum(1), left, right.mT, alpha=-2).add_(left.square().sum(1)[:, None])


def _nearest(queries: np.ndarray, points: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    found, count = [], min(count, len(points))
    for part in np.array_split(queries, 1 + len(queries) // 128):
        squared = squared_distances(part, points).numpy()
        # NumPy's selection is vectorised, and twice as fast as torch's.
        index = squared.argpartition(count - 1)[:, :count]
        found.append((np.take_along_axis(squared, index, 1), index))
    squared, index = map(np.concatenate, zip(*found, strict=True))
    order = squared.argsort()
    return np.sqrt(np.take_along_axis(squared, order, 1).clip(0)), np.take_along_axis(index, order, 1)


class DenoisedCells:
    """Weighted cells on their first principal axes, with lists of their nearest neighbours, themselves first.

    Distances use ``points``, in which each axis of the ``scores`` is shrunk to the share of it that
    neighbours predict. Being linear, that removes noise and can't invent a branch.
    """

    def __init__(self, values: Tensor, weights: Tensor) -> None:
        weights = weights.clamp(max=_MAX_WEIGHT * weights.median())
        weights = weights / weights.sum()
        self.mean = weights @ values
        centred = values - self.mean

        def covariance(vectors: Tensor | None) -> Tensor:
            return centred.mT @ (weights[:, None] * (centred if vectors is None else centred @ vectors))

        self.axes = leading_axes(covariance, values.shape[1], _MAX_AXES)[1]
        self.scores, self.weights = (centred @ self.axes.mT).numpy(), weights.numpy()
        self.points, self.scale = self.scores, np.ones(len(self.axes))
        probes = slice(None, None, -(-len(values) // _PROBES))
        own = self.scores[probes] * self.weights[probes, None]
        for _ in range(_RESCALINGS if len(values) > 4 * _PREDICTORS else 0):
            predicted = self.scores[_nearest(self.points[probes], self.points, _PREDICTORS + 1)[1][:, 1:]]
            slopes = (own * predicted.mean(1)).sum(0) / (own * self.scores[probes]).sum(0).clip(_TINY)
            self.scale = slopes.clip(0.01, 1)
            self.points = self.scores * self.scale
        self.lengths, self.index = _nearest(self.points, self.points, _SPARE * neighbor_count(len(values)))

    def scores_of(self, rows: Tensor) -> np.ndarray:
        """The scores of other rows, whose gaps count as the mean."""
        return ((rows - self.mean).nan_to_num(0.0) @ self.axes.mT).numpy()

    def lists(self, chosen: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """``(chosen, 1 + k)`` distances and neighbours among the ``chosen``. Short lists are padded."""
        place = np.full(len(self.points), -1)
        place[chosen] = np.arange(len(chosen))
        index = place[self.index[chosen]]
        index[:, 0] = np.arange(len(chosen))
        slots = np.minimum(np.arange(k + 1), (index >= 0).sum(1, keepdims=True) - 1)
        columns = np.take_along_axis((index < 0).argsort(axis=1, kind="stable"), slots, 1)
        return np.take_along_axis(self.lengths[chosen], columns, 1), np.take_along_axis(index, columns, 1)


@dataclass
class NeighborGraph:
    """A connected graph on the cells ``core``, in which every loop can be shrunk to a point.

    ``means`` are those of the cells' neighbourhoods, and ``radii`` their mean distances to the ``k``
    neighbours. ``counts`` are their weights, with a mean of 1. ``parts`` are held together by mutual
    neighbours.
    """

    core: np.ndarray
    lengths: scipy.sparse.csr_array
    means: np.ndarray
    radii: np.ndarray
    counts: np.ndarray
    parts: np.ndarray
    k: int

    @classmethod
    def of(cls, cells: DenoisedCells, chosen: np.ndarray) -> "NeighborGraph":
        k = neighbor_count(len(chosen))
        lengths, index = cells.lists(chosen, k)
        core = chosen[(lengths[:, 1:] <= lengths[index[:, 1:], -1] + _TINY).mean(1) >= _MIN_RECIPROCITY]
        (lengths, index), size = cells.lists(core, k), len(core)
        points, counts = cells.points[core], cells.weights[core] / cells.weights[core].mean()
        tails, heads = np.arange(size).repeat(k + 1), index.ravel()
        # A little extra weight on the cell itself keeps equal neighbourhoods from having equal means.
        near = scipy.sparse.csr_array(
            (counts[heads] * (1 + (tails == heads) / 10), (tails, heads)), (size, size)
        )
        # Noise lengthens every link alike. Between the means of neighbourhoods it has mostly cancelled.
        means = near @ points / near.sum(1)[:, None]
        member = _Sets(size)
        member.add(tails, heads)
        once = (tails < heads) | ~member.holds(heads, tails)
        pairs = np.column_stack([np.sort([tails[once], heads[once]], 0), *_joining_links(near, means)])
        pairs = pairs[:, np.unique([size, 1] @ pairs, return_index=True)[1]]
        mutual = member.holds(*pairs) & member.holds(*pairs[::-1])
        strong = mutual & (2 * np.bitwise_count(_shared(member.words, pairs).view(np.uint64)).sum(0) > k)
        # Means are the better guide along a strong link, but a cell between two arms drags its mean across.
        direct, spans = _spans(points, pairs), _spans(means, pairs)
        kept = _without_loops(pairs, direct + 2 * np.where(strong, spans, direct), strong, size)
        graph = adjacency(pairs.T[kept], size, spans[kept])
        parts = connected_components(adjacency(pairs.T[kept & mutual], size), connection="strong")[1]
        return cls(core, graph, means, lengths[:, 1:].mean(1) + _TINY, counts, parts, k)

    def within(self, inside: np.ndarray) -> "NeighborGraph":
        """The graph on the cells of a mask, which must be connected."""
        if inside.all():
            return self
        sliced = {name: getattr(self, name)[inside] for name in ("core", "means", "radii", "counts", "parts")}
        return replace(self, lengths=self.lengths[inside][:, inside], **sliced)


class _Sets:
    """For each cell a set of cells, at first itself, as ``(words, cells)`` bits."""

    def __init__(self, size: int) -> None:
        self.words = np.zeros((-(-size // 64), size), np.int64)
        self.add(np.arange(size), np.arange(size))

    def add(self, cells: np.ndarray, members: np.ndarray) -> None:
        places = (members >> 6) * self.words.shape[1] + cells
        np.bitwise_or.at(self.words.reshape(-1), places, np.int64(1) << (members & 63))

    def holds(self, cells: np.ndarray, members: np.ndarray) -> np.ndarray:
        return (self.words.take((members >> 6) * self.words.shape[1] + cells) >> (members & 63) & 1) > 0

    def members(self, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of the ``(2, links)`` that are held, each cell's other ends in turn, and where those begin."""
        tails, heads = np.hstack([held := pairs[:, self.holds(*pairs)], held[::-1]])
        counts = np.bincount(tails)
        return heads[
            tails.astype(np.min_scalar_type(len(counts))).argsort(kind="stable")
        ], counts.cumsum() - counts


def _shared(words: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    return words.take(pairs[0], 1) & words.take(pairs[1], 1)


def _meet(words: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    return np.bitwise_or.reduce(_shared(words, pairs)) != 0


def _spans(points: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    steps = points.take(pairs[0], 0) - points.take(pairs[1], 0)
    return np.sqrt(np.einsum("ij,ij->i", steps, steps)) + _TINY


def _joining_links(graph: scipy.sparse.csr_array, points: np.ndarray) -> list[np.ndarray]:
    """The shortest links that make the graph connected."""
    (count, label), links = connected_components(graph, directed=False), []
    for _ in range(count - 1):
        names, sizes = np.unique(label, return_counts=True)
        inside = label == names[sizes.argmin()]
        own, other = np.flatnonzero(inside), np.flatnonzero(~inside)
        a, b = divmod(int(squared_distances(points[own], points[other]).argmin()), len(other))
        links.append(np.sort([own[a], other[b]]))
        label[own] = label[other[b]]
    return links


def _without_loops(pairs: np.ndarray, spans: np.ndarray, strong: np.ndarray, size: int) -> np.ndarray:
    """Which ``(2, links)`` to keep: the shortest tree, then in rounds each link that spans few kept ones.

    That zips up the body of the data, and leaves every way round a hole cut where it is weakest, be it a real
    loop or a short circuit between two turns of a spiral.
    """
    # Unlike an array, a matrix narrows its indices to the 32 bits that older SciPy needs here.
    tree = minimum_spanning_tree(scipy.sparse.csr_matrix((spans, tuple(pairs)), (size, size)))
    (a, b), linked, left = tree.nonzero(), _Sets(size), np.arange(len(spans))
    while len(a):
        linked.add(a, b)
        linked.add(b, a)
        changed = np.zeros(size, dtype=bool)
        changed[a] = changed[b] = True
        left = left[~linked.holds(*pairs[:, left])]
        # Only a new link can have made a triangle.
        closing = left[changed[pairs[:, left]].any(0)]
        closing, near, kept = closing[_meet(linked.words, pairs[:, closing])], linked.words, None
        # Two balls of this radius meet if their centres are twice as many links apart.
        for radius in range(2, _ROUND_STRONG // 2 + 1):
            allowed = left[strong[left] | (2 * radius <= _ROUND_WEAK)]
            if len(closing) or not len(allowed):
                break
            kept = linked.members(pairs) if kept is None else kept
            near = near | np.bitwise_or.reduceat(near.take(kept[0], 1), kept[1], 1)
            closing = allowed[_meet(near, pairs[:, allowed])]
        a, b = pairs[:, closing]
    return linked.holds(*pairs)
