"""The shape that most subsamples of the cells agree on, and the support of its branches."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from statistics import median_low

import numpy as np

from torchid.elastic.graphs.topology.ends import trace_tree
from torchid.elastic.graphs.topology.gaps import close_loops, find_bridges
from torchid.elastic.graphs.topology.neighbors import DenoisedCells, NeighborGraph, squared_distances
from torchid.elastic.graphs.topology.outline import Outline
from torchid.elastic.graphs.topology.pieces import find_pieces

_SUBSAMPLE_SHARE, _SUBSAMPLE_CELLS = 0.9, 1200
# The vote ends when one answer is this far ahead, or after so many subsamples.
_LEAD, _MAX_SUBSAMPLES = 5, 21
# Fewer cells than two neighbourhoods and a half can show no more than their first principal axis.
_MIN_CELLS = 13
# Another outline has an inner branch if it runs along it for a length within this ratio.
_SAME_LENGTH = 2.0


@dataclass
class Finding:
    """The outline of one subsample."""

    outline: Outline

    @classmethod
    def of(cls, cells: DenoisedCells, chosen: np.ndarray) -> "Finding":
        if len(cells.points) < _MIN_CELLS:
            return cls(Outline.straight(cells))
        graph = NeighborGraph.of(cells, chosen)
        trees = [trace_tree(cells, graph.within(piece)) for piece in find_pieces(cells, graph)]
        starts = np.cumsum([0, *(len(tree.nodes) for tree in trees)])
        edges = np.concatenate([tree.edges + start for tree, start in zip(trees, starts, strict=False)])
        forest = Outline(cells, np.concatenate([tree.nodes for tree in trees]), edges)
        return cls(close_loops(forest, graph.k / len(chosen)))

    @cached_property
    def counts(self) -> tuple[int, int, int]:
        """The numbers of pieces, loops and ends; all 0 for a line through a mere clump."""
        outline, counts = self.outline, self.outline.counts
        return (
            counts
            if counts != (1, 0, 2) or outline.is_trajectory() or find_bridges(outline).any()
            else (0, 0, 0)
        )

    def has_branches_of(self, other: Outline) -> np.ndarray:
        """Which of another outline's branches this one has too.

        An end is shared if it and one of this outline's are each other's nearest, within the branch's length.
        """
        own, (paths, labels) = self.outline, other.branches
        lengths, apart = (
            np.bincount(labels, other.lengths),
            squared_distances(other.points, own.points).numpy(),
        )
        shared, (leaves, ends) = (
            np.zeros(len(paths), dtype=bool),
            (np.flatnonzero(x.degree == 1) for x in (other, own)),
        )
        for index, path in enumerate(paths if self.counts[0] else []):
            if len(tips := np.intersect1d(path, leaves)) and len(ends):
                partners = ends[apart[np.ix_(tips, ends)].argmin(1)]
                mutual = leaves[apart[np.ix_(leaves, partners)].argmin(0)] == tips
                shared[index] = (mutual & (apart[tips, partners] <= lengths[index] ** 2)).all()
            elif not len(tips):
                marks = apart[path[np.linspace(0, len(path) - 1, 4).round().astype(int)]].argmin(1)
                run = own.paths[0][marks[:-1], marks[1:]].sum()
                shared[index] = 1 / _SAME_LENGTH <= run / lengths[index] <= np.sqrt(_SAME_LENGTH)
        return shared


def vote(cells: DenoisedCells) -> tuple[Outline | None, np.ndarray]:
    """The outline, or ``None`` if the cells form no trajectory, and each edge's support.

    It is the best supported of those with the median numbers of pieces, then of loops, then of ends. The
    subsamples are fixed places in the order of the cells, which depends on their values alone.
    """
    size, rng = len(cells.points), np.random.default_rng(0)
    count, findings = min(_SUBSAMPLE_CELLS, int(np.ceil(_SUBSAMPLE_SHARE * size))), []
    while len(findings) < _MAX_SUBSAMPLES:
        findings.append(Finding.of(cells, np.sort(rng.permutation(size)[:count])))
        votes = [*sorted(Counter(found.counts for found in findings).values(), reverse=True), 0]
        if votes[0] - votes[1] >= _LEAD:
            break
    typical = findings
    for part in range(3):
        middle = median_low(found.counts[part] for found in typical)
        typical = [found for found in typical if found.counts[part] == middle]
    if not typical[0].counts[0]:
        return None, np.zeros(1)
    supports = [np.mean([other.has_branches_of(found.outline) for other in findings], 0) for found in typical]
    supports = [support[found.outline.branches[1]] for support, found in zip(supports, typical, strict=True)]
    best = int(np.argmax([support.mean() for support in supports]))
    return typical[best].outline, supports[best]
