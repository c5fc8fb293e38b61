"""Which parts of the data are one trajectory, sampled with gaps, and which are separate pieces."""

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from torchid.elastic.graphs.topology.ends import trace_tree
from torchid.elastic.graphs.topology.neighbors import DenoisedCells, NeighborGraph, squared_distances
from torchid.elastic.graphs.topology.outline import Outline
from torchid.numerics import BULK_SHARE

# A link shorter than this many radii of the neighbourhoods at its ends is no gap.
_GAP_RADII = 2.0
# A lineage is this many times as long as it is wide. A part that is less is a clump, and has no direction.
_LINEAGE = 2.5
# With so many other gaps the data come in stages, and a gap of so many times their median is none of those.
_STAGES, _STAGE_STEP = 3, 3.0


def find_pieces(cells: DenoisedCells, graph: NeighborGraph) -> list[np.ndarray]:
    """Masks of the graph's cells. Pieces too small for a trajectory are left out: they are far rows.

    A lineage reaches across a gap that lies ahead of it, for half its own length. A clump is a stage, unless
    it is farther away than any lineage is long and than other stages are apart.
    """
    sizes = np.bincount(graph.parts)
    if (sizes >= graph.k / 2).sum() < 2:
        return [graph.parts >= 0]
    links = scipy.sparse.triu(graph.lengths).tocoo()
    ends, spans = np.array([links.row, links.col]), links.data
    crossing = np.flatnonzero(np.not_equal(*graph.parts[ends]))
    crossing = crossing[spans[crossing].argsort()]
    # The shortest link between each two parts.
    keys = [len(sizes), 1] @ np.sort(graph.parts[ends[:, crossing]], 0)
    crossing = crossing[np.unique(keys, return_index=True)[1]]
    wide = spans[crossing] > _GAP_RADII * graph.radii[ends[:, crossing]].max(0)
    part = _merged(graph.parts, ends[:, crossing[~wide]])
    gaps = crossing[np.not_equal(*part[ends[:, crossing]])]
    lineages = {index: _lineage(cells, graph, part == index) for index in np.unique(part[ends[:, gaps]])}
    longest = max((outline.paths[0].max() for outline in lineages.values() if outline), default=0.0)

    def reach(gap: int) -> float:
        sides = [lineages[index] for index in part[ends[:, gap]]]
        if not all(sides):
            others = spans[gaps[gaps != gap]]
            return max(longest, _STAGE_STEP * np.median(others) if len(others) >= _STAGES else 0.0) or np.inf
        nodes = [
            int(squared_distances(graph.means[[cell]], side.points).argmin())
            for side, cell in zip(sides, ends[:, gap], strict=False)
        ]
        tips = [side.points[node] for side, node in zip(sides, nodes, strict=False)]
        return sum(
            max(0.0, side.alignment(node, other)) ** 2 * side.paths[0].max() / 2
            for side, node, other in zip(sides, nodes, tips[::-1], strict=False)
        )

    piece = _merged(part, ends[:, [gap for gap in gaps if spans[gap] <= reach(gap)]])
    shares = np.bincount(piece, graph.counts) / len(piece)
    return [
        piece == index
        for index in (-shares).argsort(kind="stable")
        if shares[index] >= min(1 - BULK_SHARE, shares.max())
    ]


def _merged(part: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Each cell's part, after joining the parts of some ``(2, links)`` cells."""
    joined = scipy.sparse.csr_array((np.ones(ends.shape[1]), tuple(part[ends])), (part.max() + 1,) * 2)
    return connected_components(joined, directed=False)[1][part]


def _lineage(cells: DenoisedCells, graph: NeighborGraph, inside: np.ndarray) -> Outline | None:
    """The outline of a part, unless it is a clump."""
    if inside.sum() < 2 * graph.k:
        return None
    outline = trace_tree(cells, graph.within(inside))
    length, width, _ = outline.spreads(graph.core[inside])
    return outline if length > _LINEAGE * width else None
