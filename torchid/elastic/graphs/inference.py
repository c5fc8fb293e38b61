"""The starting graph that has the data's own shape, with what the data say of each of its edges."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from torchid.elastic.data import Rows
from torchid.elastic.graphs.topology import layout
from torchid.elastic.graphs.topology.gaps import find_bridges
from torchid.elastic.graphs.topology.neighbors import DenoisedCells, squared_distances
from torchid.elastic.graphs.topology.outline import NO_SHAPE, Outline
from torchid.elastic.graphs.topology.vote import vote
from torchid.elastic.summary import fill_gaps

MAX_CELLS = 2000
"""Enough to see a branch of 1 or 2% of the rows. The neighbour search costs their square."""
# Filled gaps put a cell off the trajectory, so where this many cells have none, the others are left out.
_COMPLETE_CELLS = 200
_HISTORY = 5


@dataclass
class Start:
    """Nodes, the first ``n_fixed`` of which stay put, and edges; each edge's support, and the bridges."""

    nodes: Tensor
    edges: np.ndarray
    n_fixed: int = 0
    support: np.ndarray | None = None
    bridges: np.ndarray | None = None
    is_trajectory: bool = True
    notes: list[str] = field(default_factory=list)


class DataShape:
    """The outline that most subsamples of some weighted cells agree on."""

    def __init__(self, summary: Rows) -> None:
        rows, weights, size = summary.take(slice(None)).cpu(), summary.masses.cpu(), summary.n_features
        values, observed = rows[:, :size], rows[:, size + 2 :]
        if observed.numel():
            values, seen = values / observed.clamp(min=1e-300), observed > 0
            if (complete := seen.all(1)).sum() >= _COMPLETE_CELLS:
                values, weights = values[complete], weights[complete]
            else:
                values = fill_gaps(values, seen.double())
        self.cells = DenoisedCells(values, weights)
        found, self._support = vote(self.cells)
        self.outline = found or Outline.straight(self.cells)
        self.counts = found.counts if found else NO_SHAPE
        """The numbers of pieces, loops and ends; all 0 if the cells form no trajectory."""

    def coarser(self, start: Start) -> list[Start]:
        """The same shape with fewer nodes, for the history."""
        outline = self.outline
        sizes = np.unique(np.geomspace(layout.least_nodes(outline), len(start.nodes), _HISTORY).astype(int))
        laid = [layout.with_nodes(outline, size) for size in sizes[:-1] if size < len(start.nodes)]
        return [Start(self._lifted(graph.nodes), graph.edges) for graph in laid]

    def _lifted(self, scores: np.ndarray) -> Tensor:
        return torch.from_numpy(scores) @ self.cells.axes + self.cells.mean

    def start(self, n_nodes: int | None, as_tree: bool, known: Sequence[tuple[Tensor, bool]] = ()) -> Start:
        """A graph of that shape. ``known`` lists groups of terminal rows, each with whether it is a start."""
        cells, (n_pieces, n_loops, _), notes = self.cells, self.counts, []
        outline = layout.merge_close_forks(self.outline)
        if not n_pieces:
            notes.append(
                "The data form no trajectory: they are one blob, or clusters in no order. The graph is only "
                "a curve along their first principal axis."
            )
        if as_tree and (n_pieces > 1 or n_loops):
            outline = layout.as_one_tree(outline)
            changes = [f"{n_loops} loop(s), which it cuts"] * (n_loops > 0)
            changes += [f"{n_pieces} separate pieces, which it joins"] * (n_pieces > 1)
            notes.append(
                f"The data have {' and '.join(changes)}: a tree can't show that. Use PrincipalGraph."
            )
        scores = [(cells.scores_of(rows.cpu()), is_start) for rows, is_start in known]
        added = [
            centre for rows, is_start in scores for centre in layout.missing_ends(outline, rows, is_start)
        ]
        laid = layout.with_nodes(
            outline, layout.node_count(outline) if n_nodes is None else n_nodes - len(added)
        )
        nodes, edges = np.array([*added, *laid.nodes]), laid.edges + len(added)

        middles, bridges = laid.points[laid.edges].mean(1), find_bridges(outline)
        support = self._support[self.outline.locate(middles)[0]]
        crossing = bridges[outline.locate(middles)[0]]
        crossing[laid.locate(outline.points[outline.edges[bridges]].mean(1))[0]] = True
        if bridges.any():
            notes.append(f"The graph crosses {bridges.sum()} gap(s) with few or no rows; see bridges_.")
        if added:
            stems = squared_distances(np.array(added) * cells.scale, laid.points).numpy().argmin(1)
            edges = np.vstack([edges, np.column_stack([np.arange(len(added)), stems + len(added)])])
            support, crossing = np.pad(support, (0, len(added))), np.pad(crossing, (0, len(added)))
            notes.append(
                f"{len(added)} end(s) are there because they were given, not because the data show them."
            )
        return Start(
            self._lifted(nodes), edges, len(added), support, crossing, bool(n_pieces or added), notes
        )
