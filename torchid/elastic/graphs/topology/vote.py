"""The shape that most subsamples of the cells agree on, and the support of its branches."""

from collections import Counter
from dataclasses import dataclass
from statistics import median_low

import numpy as np
from scipy.spatial.distance import cdist

from torchid.elastic.graphs.topology.ends import trace_tree
from torchid.elastic.graphs.topology.gaps import close_loops, without_stubs
from torchid.elastic.graphs.topology.neighbors import DenoisedCells, NeighborGraph, squared_distances
from torchid.elastic.graphs.topology.outline import LINE, NO_SHAPE, Outline
from torchid.elastic.graphs.topology.pieces import find_pieces

# Subsamples leave out a tenth of the cells, and more where that would only cost time.
_SUBSAMPLE_SHARE, _SUBSAMPLE_CELLS = 0.9, 1200
# The vote ends when one answer is this far ahead, or after so many subsamples.
_LEAD, _MAX_SUBSAMPLES = 4, 21
# Fewer cells than two neighbourhoods and a half can show no more than their first principal axis.
_MIN_CELLS = 13
# Another outline has an inner branch if it runs along it for a length within this ratio.
_SAME_LENGTH = 2.0
# An end stays if most subsamples have it, and so do the numbers of pieces and loops.
_MIN_SUPPORT = 0.5
_PROBES = 100


@dataclass
class Finding:
    """One subsample's outline, and its numbers of pieces, loops and ends: all 0 if it is no trajectory."""

    outline: Outline
    counts: tuple[int, int, int]

    @classmethod
    def of(cls, cells: DenoisedCells, chosen: np.ndarray) -> "Finding":
        outline = Outline.straight(cells)
        if len(cells.points) >= _MIN_CELLS:
            graph = NeighborGraph.of(cells, chosen)
            trees = [trace_tree(cells, graph.within(piece)) for piece in find_pieces(cells, graph)]
            if not trees:
                return cls(outline, NO_SHAPE)
            starts = np.cumsum([0, *(len(tree.nodes) for tree in trees)])
            edges = np.concatenate([tree.edges + start for tree, start in zip(trees, starts, strict=False)])
            forest = Outline(cells, np.concatenate([tree.nodes for tree in trees]), edges)
            outline = without_stubs(close_loops(forest, graph.k / len(chosen)))
        return cls(outline, outline.counts if outline.smoothed().smoothed().is_trajectory() else NO_SHAPE)

    def has_branches_of(self, other: Outline) -> np.ndarray:
        """Which of another outline's branches this one has too.

        Every trajectory has a line. An end is shared if it and one of this outline's are each other's
        nearest, within the branch's length.
        """
        own, (paths, labels) = self.outline, other.branches
        if self.counts == NO_SHAPE or other.counts == LINE:
            return np.full(len(paths), self.counts != NO_SHAPE)
        lengths, apart = (
            np.bincount(labels, other.lengths),
            squared_distances(other.points, own.points).numpy(),
        )
        shared, (leaves, ends) = (
            np.zeros(len(paths), dtype=bool),
            (np.flatnonzero(x.degree == 1) for x in (other, own)),
        )
        for index, path in enumerate(paths):
            if len(tips := path[other.degree[path] == 1]) and len(ends):
                partners = ends[apart[np.ix_(tips, ends)].argmin(1)]
                mutual = leaves[apart[np.ix_(leaves, partners)].argmin(0)] == tips
                shared[index] = (mutual & (apart[tips, partners] <= lengths[index] ** 2)).all()
            elif not len(tips):
                marks = apart[path[np.linspace(0, len(path) - 1, 4).round().astype(int)]].argmin(1)
                run = own.paths[0][marks[:-1], marks[1:]].sum()
                shared[index] = 1 / _SAME_LENGTH <= run / lengths[index] <= np.sqrt(_SAME_LENGTH)
        return shared


def _medoid(outlines: list[Outline]) -> Outline:
    """The outline whose distances between some cells are nearest to the median of all."""
    points = outlines[0].cells.points[:_PROBES]
    distances = []
    for outline in outlines:
        nodes = cdist(points, outline.points).argmin(1)
        between = outline.paths[0][np.ix_(nodes, nodes)]
        distances.append(np.minimum(between / outline.paths[0][outline.paths[0] < np.inf].max(), 1))
    # Of two, each is as near as the other, and rounding must not choose.
    return outlines[int(np.abs(distances - np.median(distances, 0)).mean((1, 2)).round(9).argmin())]


def _poll(cells: DenoisedCells) -> tuple[list[Finding], list[Finding]]:
    """The subsamples' findings, and those with the median numbers of pieces, then of loops, then of ends.

    The subsamples are fixed places in the order of the cells, which depends on their values alone.
    """
    size, rng = len(cells.points), np.random.default_rng(0)
    count = min(_SUBSAMPLE_CELLS, int(np.ceil(_SUBSAMPLE_SHARE * size)))
    findings: list[Finding] = []
    while len(findings) < _MAX_SUBSAMPLES:
        findings.append(Finding.of(cells, np.sort(rng.permutation(size)[:count])))
        votes = [*sorted(Counter(found.counts for found in findings).values(), reverse=True), 0]
        if votes[0] - votes[1] >= _LEAD:
            break
    typical = findings
    for part in range(3):
        middle = median_low(found.counts[part] for found in typical)
        typical = [found for found in typical if found.counts[part] == middle]
    return findings, typical


def vote(cells: DenoisedCells) -> tuple[Outline | None, np.ndarray]:
    """The most typical outline, or ``None`` if the cells form no trajectory, and each edge's support."""
    findings, typical = _poll(cells)
    # Where most subsamples have other pieces or loops, as on a sheet, the median is a chance one.
    agreeing = np.mean([found.counts[:2] == typical[0].counts[:2] for found in findings])
    if typical[0].counts == NO_SHAPE or agreeing < _MIN_SUPPORT:
        return None, np.zeros(1)

    def support(outline: Outline) -> np.ndarray:
        """Each edge's, which is its branch's."""
        return np.mean([found.has_branches_of(outline) for found in findings], 0)[outline.branches[1]]

    outline = _medoid([found.outline for found in typical])
    shares = support(outline)
    while twigs := outline.twigs():
        at_tips = [shares[(outline.edges == twig[0]).any(1)][0] for twig in twigs]
        if min(at_tips) >= _MIN_SUPPORT:
            break
        outline = outline.without_nodes(twigs[int(np.argmin(at_tips))][:-1])
        shares = support(outline)
    return outline, shares
