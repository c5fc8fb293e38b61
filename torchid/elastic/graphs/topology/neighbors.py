"""The neighbour graph that the shape is read from: on denoised cells, without strays, and without loops."""

import math
from dataclasses import dataclass

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from torch import Tensor

from torchid.numerics import leading_axes

_MAX_AXES = 30
# How well so many neighbours predict an axis is measured on so many cells, and again after rescaling.
_PREDICTORS, _PROBES, _RESCALINGS = 5, 400, 2
# Lists this many times as long as a neighbourhood still fill one after cells have been left out.
_SPARE = 3
# A stray is a cell that few of its neighbours count among theirs. It would join arms that are apart.
_MIN_RECIPROCITY = 0.3
_TINY = 1e-12


def neighbor_count(n_cells: int) -> int:
    """Neighbours enough to keep a sample connected, which takes a multiple of the log of its size."""
    return min(n_cells - 1, max(5, int(1.3 * math.log2(n_cells))))


def squared_distances(a: np.ndarray, b: np.ndarray) -> Tensor:
    """``(len(a), len(b))``, by torch, whose threads NumPy's would compete with."""
    left, right = torch.from_numpy(a), torch.from_numpy(b)
    return torch.addmm(right.square().sum(1), left, right.mT, alpha=-2).add_(left.square().sum(1)[:, None])


def _nearest(queries: np.ndarray, points: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    parts = np.array_split(queries, 1 + len(queries) // 256)
    found = [squared_distances(part, points).topk(min(count, len(points)), largest=False) for part in parts]
    squared, index = (torch.cat(values).numpy() for values in zip(*found, strict=True))
    return np.sqrt(squared.clip(0)), index


class DenoisedCells:
    """Weighted cells on their first principal axes, with lists of their nearest neighbours, themselves first.

    Distances use ``points``, in which each axis of the ``scores`` is shrunk to the share of it that
    neighbours predict. Being linear, that removes noise and can't invent a branch.
    """

    def __init__(self, values: Tensor, weights: Tensor) -> None:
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
        counts = cells.weights[core] / cells.weights[core].mean()
        tails, heads = np.arange(size).repeat(k + 1), index.ravel()
        # A little extra weight on the cell itself keeps equal neighbourhoods from having equal means.
        near = scipy.sparse.csr_array(
            (counts[heads] * (1 + (tails == heads) / 10), (tails, heads)), (size, size)
        )
        # Noise lengthens every link alike. Between the means of neighbourhoods it has mostly cancelled.
        means = near @ cells.points[core] / near.sum(1)[:, None]
        pairs = np.array(scipy.sparse.triu(near + near.T, 1).nonzero())
        pairs = np.column_stack([pairs, *_joining_links(near, means)])
        spans = np.linalg.norm(means[pairs[0]] - means[pairs[1]], axis=1) + _TINY
        kept = _without_loops(pairs, spans, size)
        graph = scipy.sparse.csr_array((spans[kept], tuple(pairs[:, kept])), (size, size))
        graph += graph.T
        parts = connected_components(graph.multiply(near.multiply(near.T)), directed=False)[1]
        return cls(core, graph, means, lengths[:, 1:].mean(1) + _TINY, counts, parts, k)

    def within(self, inside: np.ndarray) -> "NeighborGraph":
        """The graph on the cells of a mask, which must be connected."""
        values = (values[inside] for values in (self.means, self.radii, self.counts, self.parts))
        return NeighborGraph(self.core[inside], self.lengths[inside][:, inside], *values, self.k)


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


def _without_loops(pairs: np.ndarray, spans: np.ndarray, size: int) -> np.ndarray:
    """Which ``(2, links)`` to keep: the shortest tree, then again and again each link that spans few kept
    ones.

    That zips up the body of the data, and leaves every way round a hole cut where it is weakest, be it a real
    loop or a short circuit between two turns of a spiral.
    """
    tree = minimum_spanning_tree(scipy.sparse.csr_array((spans, tuple(pairs)), (size, size)))
    linked = np.eye(size, -(-size // 64) * 64, dtype=bool)
    (a, b), (tails, heads) = tree.nonzero(), pairs
    while len(a):
        linked[a, b] = linked[b, a] = True
        left = ~linked[tails, heads]
        tails, heads, near = tails[left], heads[left], np.packbits(linked, 1).view(np.uint64)
        closes = (near[tails] & near[heads]).any(1)
        if len(tails) and not closes.any():
            # Chance leaves small holes, up to five links round.
            ends, place = np.unique([tails, heads], return_inverse=True)
            rows, columns = linked[ends].nonzero()
            wider = np.bitwise_or.reduceat(near[columns], rows.searchsorted(np.arange(len(ends))))
            closes = np.bitwise_and(*wider[place.reshape(2, -1)]).any(1)
        a, b = tails[closes], heads[closes]
    return linked[tuple(pairs)]
