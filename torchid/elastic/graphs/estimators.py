"""Principal curves, circles, trees and graphs: a grammar and a starting graph each."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from torch import Tensor

from torchid.distributed import gather_objects
from torchid.elastic.assignment import closeness
from torchid.elastic.checks import check_indices, check_modulus, check_nodes
from torchid.elastic.data import Rows, ScaledData
from torchid.elastic.graphs.complexity import describe, knee
from torchid.elastic.graphs.fitted import FittedGraph
from torchid.elastic.graphs.grammar import (
    AddNode,
    BisectEdge,
    ContractEdge,
    Detour,
    Operation,
    RemoveLeaf,
    ReverseEnd,
    ReverseStretch,
    tree_grammar,
)
from torchid.elastic.graphs.search import Search
from torchid.elastic.graphs.structure import adjacency, degrees
from torchid.elastic.summary import Sketch, least_cells
from torchid.elastic.trimming import neighborhood_radii
from torchid.inputs import ArrayLike, Device, Output, check_count
from torchid.memory import check_memory
from torchid.numerics import PrincipalComponents
from torchid.progress import progress_bar

_AUTO_NODES = 60
_RING_NODES, _UNTRIMMED_NODES = 8, 12


@dataclass(eq=False, repr=False)
class GraphEstimator(FittedGraph):
    """A graph grown by a topological grammar on a summary of the data, then fitted to every row.

    Parameters
    ----------
    n_nodes : int or "auto"
        The number of nodes, or ``"auto"`` for the knee of the energy on the way to 60.
    stretch, bend : float
        The moduli lambda of the edges and mu of the stars.
    branching_penalty : float
        When graphs are compared, an edge's lambda is raised by this much for each edge beyond two at its
        busier end.
    init_nodes : array-like of shape (nodes, features), optional
        The positions of a starting graph.
    init_edges : array-like of shape (edges, 2), optional
        Its edges. Without them, a tree takes the shortest tree, and a curve or circle the nodes in order.
    fixed_nodes : array-like of int, optional
        Indices into ``init_nodes`` of nodes that never move.
    """

    n_nodes: int | str = 30
    _: KW_ONLY
    stretch: float = 0.01
    bend: float = 0.1
    trimming_radius: float | str | None = None
    branching_penalty: float = 0.0
    init_nodes: ArrayLike | None = None
    init_edges: ArrayLike | None = None
    fixed_nodes: ArrayLike | None = None
    tol: float = 1e-4
    max_iter: int = 300
    device: Device = None
    progress: bool | None = None

    # A tip grows only if the points within the radius outpull its edge, so a graph needs more than a map.
    _radius_factor = 1.5

    def _grammar(self) -> Sequence[Operation]:
        return tree_grammar()

    def _join(self, nodes: Tensor) -> np.ndarray:
        """The edges of starting nodes that came without any."""
        # Adding 1 leaves the shortest tree as it is, and keeps coincident nodes joined.
        return np.column_stack(minimum_spanning_tree(torch.cdist(nodes, nodes).numpy() + 1).nonzero())

    def _accepts(self, degree: np.ndarray) -> bool:
        """Whether a connected graph with these degrees is of this kind."""
        return degree.sum() == 2 * len(degree) - 2

    def _first_nodes(self, cells: Rows, axes: Tensor, radius: float) -> Tensor:
        """Two nodes on the first principal axis: of all the data, or if trimmed, of its densest region."""
        centre, step = torch.zeros_like(axes[0]), axes[0]
        if radius < math.inf:
            rows, size = cells.take(slice(None)), cells.n_features
            radii = neighborhood_radii(cells)
            # Two cells can share the least radius; rounding must not choose between them.
            centre = rows[(radii <= radii.min() + 1e-7).byte().argmax(), :size]
            weights = cells.masses[:, None] * (closeness(rows, centre[None]).mT > -(radius**2))
            offsets = (rows[:, :size] - centre) * (weights / weights.sum().clamp(min=1e-300)).sqrt()
            components = PrincipalComponents.of(offsets)
            step = components.inverse_transform(components.squares[None, :1].clamp(min=0).sqrt())[0]
            step = step * (step @ axes.sum(0)).sign()
        # Slightly uneven, or a point at the centre would be a tie.
        return torch.stack([centre - step, centre + 0.999 * step])

    def _starts_in_span(self) -> bool:
        return self.init_nodes is None

    def _start(
        self, cloud: ScaledData, cells: Rows, axes: Tensor, radius: float
    ) -> tuple[Tensor, np.ndarray, int]:
        """The starting nodes, with the fixed ones first; the edges; and the number of fixed nodes."""
        if self.init_nodes is not None:
            nodes = cloud.encode(check_nodes(self.init_nodes, "init_nodes", cloud.n_features)).cpu()
        elif self.init_edges is None and self.fixed_nodes is None:
            nodes = self._first_nodes(cells, axes, radius).cpu()
        else:
            raise ValueError("init_edges and fixed_nodes are indices into init_nodes, which was not given.")
        size, given = len(nodes), self.init_edges
        edges = self._join(nodes) if given is None else check_indices(given, "init_edges", size, 2)
        edges, kind = np.unique(np.sort(edges, 1), axis=0), type(self).__name__
        if connected_components(adjacency(edges, size))[0] > 1 or not self._accepts(degrees(edges, size)):
            raise ValueError(f"The starting graph must be connected, and of the shape of a {kind}.")
        wanted = check_indices(
            [] if self.fixed_nodes is None else self.fixed_nodes, "fixed_nodes", size
        ).tolist()
        order = list(dict.fromkeys([*wanted, *range(size)]))
        return nodes[order], np.argsort(order)[edges], len(set(wanted))

    def _fit(self, cloud: ScaledData, output: Output) -> None:
        automatic = isinstance(self.n_nodes, str) and self.n_nodes == "auto"
        n_nodes = _AUTO_NODES if automatic else check_count(self.n_nodes, 'n_nodes, unless "auto",', 2)
        stretch, bend = check_modulus(self.stretch, "stretch"), check_modulus(self.bend, "bend")
        penalty = check_modulus(self.branching_penalty, "branching_penalty")
        # Cells in many dimensions are coarser, so more are needed to guide the search equally well.
        n_cells = max(least_cells(self._trims()), n_nodes * min(32, 6 + 2 * cloud.n_features))
        n_bytes = n_nodes * (800 * n_nodes + 100 * min(n_cells, cloud.n_points) + 1000 * cloud.width)
        check_memory(n_bytes, f"A graph of {n_nodes:,} nodes", torch.device("cpu"))
        sketch = Sketch(cloud, n_cells, self._starts_in_span())
        cells, radius = sketch.cells, self._radius(cloud, sketch.cells)
        nodes, edges, self.n_fixed_ = self._start(cloud, cells, sketch.axes, radius)
        if len(nodes) > n_nodes:
            raise ValueError(
                f"n_nodes={self.n_nodes!r} is fewer than the {len(nodes)} nodes of the starting graph."
            )

        with torch.inference_mode(), progress_bar(n_nodes, "Growing", self.progress) as bar:
            search = Search(cells, self._grammar(), stretch, bend, penalty, radius, self.n_fixed_)
            if self.init_nodes is None and len(edges) == len(nodes):
                # A circle has no leaves to feel its way along the data with, so it finds the loop untrimmed.
                search.radius = math.inf
            stages = [search.start(nodes, edges, len(edges))]
            if search.radius != radius:
                stages += search.grow(stages[0], min(n_nodes // 2, _UNTRIMMED_NODES))
                search.radius = radius
                stages = [search.start(found.nodes, found.edges, found.n_rewrites) for found in stages]
            for stage in search.grow(stages[-1], n_nodes):
                stages.append(stage)
                bar.update(len(stage.nodes) - bar.n)
            history = [describe(search, stage, cloud.scale) for stage in stages]
            chosen = knee(history) if automatic else len(stages) - 1
            stage = search.polish(stages[chosen])
            history[chosen] = describe(search, stage, cloud.scale)
        # Ranks on different hardware could round their way to different graphs, so all take the first's.
        found = sketch.leave(stage.nodes).cpu(), stage.edges, history
        nodes, edges, history = gather_objects(found, cloud.group)[0]
        if connected_components(adjacency(edges, len(nodes)))[0] > 1:
            raise ValueError("The grammar broke the graph into pieces; its rewrites must keep it connected.")
        self.history_ = {key: [step[key] for step in history] for key in history[0]}
        self._settle(cloud, nodes, edges, radius, output, move=True)


class PrincipalTree(GraphEstimator):
    """An elastic tree through the middle of the data. Nothing in the fit is random.

    Examples
    --------
    >>> import torchid
    >>> X = torchid.datasets.branching_tree(300, n_forks=1, random_state=0)[0]
    >>> len(torchid.PrincipalTree(10).fit(X).leaves_)
    3
    """


class PrincipalCurve(GraphEstimator):
    """An elastic curve through the middle of the data.

    Examples
    --------
    >>> import torchid
    >>> X = torchid.datasets.branching_tree(300, n_forks=1, random_state=0)[0]
    >>> len(torchid.PrincipalCurve(10).fit(X).leaves_)
    2
    """

    def _grammar(self) -> Sequence[Operation]:
        growing: list[Operation] = [BisectEdge(), Detour(), AddNode(max_degree=2)]
        return [*growing, RemoveLeaf(), ContractEdge(), ReverseEnd(), ReverseStretch()]

    def _join(self, nodes: Tensor) -> np.ndarray:
        return np.arange(len(nodes) - 1)[:, None] + [0, 1]

    def _accepts(self, degree: np.ndarray) -> bool:
        return super()._accepts(degree) and degree.max() <= 2


class PrincipalCircle(GraphEstimator):
    """A closed elastic curve.

    Examples
    --------
    >>> import torchid
    >>> X = torchid.datasets.branching_tree(300, n_forks=1, random_state=0)[0]
    >>> len(torchid.PrincipalCircle(10).fit(X).edges_)
    10
    """

    def _grammar(self) -> Sequence[Operation]:
        return [BisectEdge(), Detour(), ContractEdge(), ReverseStretch()]

    def _join(self, nodes: Tensor) -> np.ndarray:
        return (np.arange(len(nodes))[:, None] + [0, 1]) % len(nodes)

    def _accepts(self, degree: np.ndarray) -> bool:
        return len(degree) > 2 and bool((degree == 2).all())

    def _first_nodes(self, cells: Rows, axes: Tensor, radius: float) -> Tensor:
        size = _RING_NODES if isinstance(self.n_nodes, str) else max(3, min(self.n_nodes, _RING_NODES))
        angles = axes.new_tensor(np.arange(size) * (2 * math.pi / size))
        return math.sqrt(2) * torch.stack([angles.cos(), angles.sin()], 1) @ axes[:2]


@dataclass(eq=False, repr=False, kw_only=True)
class PrincipalGraph(GraphEstimator):
    """An elastic graph grown by your own grammar from any connected starting graph.

    Parameters
    ----------
    grammar : list of callables, optional
        The operations; by default the tree's, which keep the loops of the starting graph.

    Examples
    --------
    >>> import torchid
    >>> X = torchid.datasets.branching_tree(300, n_forks=1, random_state=0)[0]
    >>> len(torchid.PrincipalGraph(10).fit(X).leaves_)
    3
    """

    grammar: Sequence[Operation] | None = None

    def _grammar(self) -> Sequence[Operation]:
        if self.grammar is None:
            return tree_grammar()
        if not isinstance(self.grammar, Sequence) or not self.grammar or not all(map(callable, self.grammar)):
            raise ValueError(
                f"grammar must be a list of operations, such as [BisectEdge()]; got {self.grammar!r}."
            )
        return self.grammar

    def _accepts(self, degree: np.ndarray) -> bool:
        return True
