"""Which parts of the data are one trajectory, sampled with gaps, and which are separate pieces."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from scipy.spatial.distance import pdist, squareform

from torchid.elastic.graphs.structure import adjacency
from torchid.elastic.graphs.topology.ends import trace_tree
from torchid.elastic.graphs.topology.neighbors import DenoisedCells, NeighborGraph
from torchid.elastic.graphs.topology.outline import Outline
from torchid.numerics import BULK_SHARE, PrincipalComponents

# A link shorter than this many radii of the neighbourhoods at its ends is no gap.
_GAP_RADII = 2.0
# A lineage is this many times as long as it is wide. A part that is less is a clump, and has no direction.
_LINEAGE = 3.3
# With so many other gaps the data come in stages, and a gap of so many times their median is none of those.
_STAGES, _STAGE_STEP = 3, 3.0
# Standard deviations by which a lineage reaches sideways.
_SIDEWAYS = 2.0
# A round clump is at most this many times as long as it is wide.
_ROUND = 2.0
# Up to this share of the cells may be in clumps that touch, and so look drawn out.
_MOSTLY = 0.25


def find_pieces(cells: DenoisedCells, graph: NeighborGraph) -> list[np.ndarray]:
    """Masks of the graph's cells; none if they are clumps in no order. Pieces too small for a trajectory are
    left out: they are far rows.

    Two lineages that face each other reach across a gap, each for half its length. A clump is a stage, unless
    it is farther away than any lineage is long and than other stages are apart.
    """
    if _in_no_order(cells, graph):
        return []
    part, ends, spans = _parts(cells, graph)
    if not len(spans):
        return [part >= 0]
    lineages = [_lineage(cells, graph, part == index) for index in range(part.max() + 1)]
    longest = max((lineage.length for lineage in lineages if lineage), default=0.0)

    def reach(gap: int) -> float:
        first, second = (lineages[index] for index in part[ends[:, gap]])
        if first and second:
            here, there = graph.means[ends[:, gap]]
            ahead = first.heading(here, second.nearest(there)) * second.heading(there, first.nearest(here))
            return ahead * (first.length + second.length) / 2 + _SIDEWAYS * (first.width + second.width)
        others = np.delete(spans, gap)
        return max(longest, _STAGE_STEP * np.median(others) if len(others) >= _STAGES else 0.0) or np.inf

    piece = _merged(part, ends[:, spans <= [reach(gap) for gap in range(len(spans))]])
    shares = np.bincount(piece, graph.counts) / len(piece)
    least = min(1 - BULK_SHARE, shares.max())
    return [piece == index for index in np.unique(piece) if shares[index] >= least]


def _parts(cells: DenoisedCells, graph: NeighborGraph) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each cell's part, and the ``(2, gaps)`` ends and lengths of the shortest links between parts."""
    links = graph.lengths.tocoo()
    ends, part = np.array([links.row, links.col]), graph.parts
    crossing = np.flatnonzero(np.less(*part[ends]))
    crossing = crossing[links.data[crossing].argsort()]
    ends, spans = ends[:, crossing], links.data[crossing]
    direct = np.linalg.norm(np.subtract(*cells.points[graph.core[ends]]), axis=1)
    part = _merged(part, ends[:, np.minimum(spans, direct) <= _GAP_RADII * graph.radii[ends].max(0)])
    pairs = np.sort(part[ends], 0)
    gaps = np.unique([len(part), 1] @ pairs, return_index=True)[1]
    gaps = gaps[np.not_equal(*pairs[:, gaps])]
    return part, ends[:, gaps], direct[gaps]


def _merged(part: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Each cell's part, after joining the parts of some ``(2, links)`` cells."""
    return connected_components(adjacency(part[ends].T, part.max() + 1), connection="strong")[1][part]


def _in_no_order(cells: DenoisedCells, graph: NeighborGraph) -> bool:
    """Whether the parts are round clumps that are all about equally far apart, as clusters are and stages are
    not.

    Their widest distance, in steps between neighbouring clumps, is 1 for such clusters and the square root of
    the number of steps for a random walk. The line is drawn at the geometric mean of the two.
    """
    names = np.flatnonzero(np.bincount(graph.parts) >= graph.k / 2)
    if len(names) < 3:
        return False
    parts = [graph.parts == name for name in names]
    apart = squareform(pdist([graph.means[part].mean(0) for part in parts]))
    if apart.max() >= (len(parts) - 1) ** 0.25 * np.median(minimum_spanning_tree(apart).data):
        return False
    rows = [torch.from_numpy(cells.scores[graph.core[part]]) for part in parts]
    spectra = [PrincipalComponents.of(values - values.mean(0)).squares for values in rows]
    drawn_out = [len(squares) < 2 or bool(squares[0] > _ROUND**2 * squares[1]) for squares in spectra]
    if np.average(drawn_out, weights=[len(values) for values in rows]) >= _MOSTLY:
        return False
    # A ring or a star is round as well.
    return not any(_lineage(cells, graph, part) for part in sorted(parts, key=np.count_nonzero)[-3:])


@dataclass
class Lineage:
    """The outline of a part that is no clump, its longest path, and the standard deviation across it."""

    outline: Outline
    length: float
    width: float

    def _node(self, point: np.ndarray) -> int:
        return int(np.square(self.outline.points - point).sum(1).argmin())

    def nearest(self, point: np.ndarray) -> np.ndarray:
        """The position of the node nearest a point."""
        return self.outline.points[self._node(point)]

    def heading(self, point: np.ndarray, target: np.ndarray) -> float:
        """How squarely the lineage ends at one of its points facing a target, from 0 to 1."""
        return max(0.0, self.outline.alignment(self._node(point), target))


def _lineage(cells: DenoisedCells, graph: NeighborGraph, inside: np.ndarray) -> Lineage | None:
    # A part that one neighbourhood spans needs no outline to be called a clump.
    spread = np.sqrt(graph.means[inside].var(0).sum())
    if inside.sum() < 2 * graph.k or spread < np.median(graph.radii[inside]):
        return None
    outline = trace_tree(cells, graph.within(inside))
    length, width, _ = outline.spreads(graph.core[inside])
    return Lineage(outline, outline.paths[0].max(), width) if length > _LINEAGE * width else None
