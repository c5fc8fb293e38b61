"""Principal curves, circles, trees and graphs: a grammar and a starting graph each."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from torch import Tensor

from torchid.distributed import Group, check_ranks_agree, gather_objects, gather_rows, raise_on_all_ranks
from torchid.elastic.assignment import closeness
from torchid.elastic.checks import check_indices, check_modulus, check_nodes, check_row_groups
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
from torchid.elastic.graphs.inference import MAX_CELLS, DataShape, Start
from torchid.elastic.graphs.search import Search
from torchid.elastic.graphs.structure import adjacency, degrees
from torchid.elastic.summary import Sketch, least_cells
from torchid.elastic.trimming import neighborhood_radii
from torchid.inputs import ArrayLike, Device, Output, check_count
from torchid.memory import check_memory
from torchid.numerics import PrincipalComponents
from torchid.progress import progress_bar

type Found = tuple[Start, list[dict[str, Any]], float]
"""A graph in the cloud's frame, its history, and the trimming radius."""

_SEARCH_NODES, _AUTO_NODES = 30, 60
_RING_NODES, _UNTRIMMED_NODES = 8, 12


@dataclass(eq=False, repr=False)
class GraphEstimator(FittedGraph):
    """An elastic graph, whose shape is found on a summary of the data and then fitted to every row.

    Parameters
    ----------
    n_nodes : int, "auto" or None
        The number of nodes. By default it suits the length and width of the shape that was found; the plain
        search takes 30, or with ``"auto"`` the knee of the energy on the way to 60.
    stretch, bend : float
        The moduli lambda of the edges and mu of the stars.
    branching_penalty : "auto" or float
        ``"auto"`` reads the shape from the data's neighbour graph. A number asks for the plain search for the
        lowest energy, in which an edge's lambda is raised by this much for each edge beyond two at its busier
        end.
    period : float or array-like of shape (features,), optional
        The period of the features, such as ``2 * pi`` for angles; inf for one that has none.
    init_nodes : array-like of shape (nodes, features), optional
        The positions of a starting graph, from which the plain search goes on.
    init_edges : array-like of shape (edges, 2), optional
        Its edges. Without them, a tree takes the shortest tree, and a curve or circle the nodes in order.
    fixed_nodes : array-like of int, optional
        Indices into ``init_nodes`` of nodes that never move.
    """

    n_nodes: int | str | None = None
    _: KW_ONLY
    stretch: float = 0.01
    bend: float = 0.1
    trimming_radius: float | str | None = None
    drop_far_rows: bool = True
    branching_penalty: float | str = "auto"
    period: ArrayLike | None = None
    init_nodes: ArrayLike | None = None
    init_edges: ArrayLike | None = None
    fixed_nodes: ArrayLike | None = None
    tol: float = 1e-4
    max_iter: int = 300
    device: Device = None
    progress: bool | None = None

    # A tip grows only if the points within the radius outpull its edge, so a graph needs more than a map.
    _radius_factor = 1.5
    _is_tree = False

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

    def _seed(self, cloud: ScaledData, cells: Rows, axes: Tensor, radius: float) -> Start:
        """The graph that the search starts from."""
        if self.init_nodes is not None:
            nodes = cloud.encode(
                self._embed(check_nodes(self.init_nodes, "init_nodes", self.n_features_in_))
            ).cpu()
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
        return Start(nodes[order], np.argsort(order)[edges], len(set(wanted)))

    def _takes(self, n_pieces: int, n_loops: int, n_ends: int) -> bool:
        """Whether this kind of graph starts from data of such a shape, rather than searching."""
        return True

    def _infers(self) -> bool:
        return self.branching_penalty == "auto" and all(
            x is None for x in (self.init_nodes, self.init_edges, self.fixed_nodes)
        )

    def fit(
        self,
        X: ArrayLike,
        y: Any = None,
        sample_weight: ArrayLike | None = None,
        *,
        start: ArrayLike | None = None,
        ends: ArrayLike | None = None,
        process_group: Group = None,
    ) -> Self:
        """Find the graph's shape, and fit its nodes to the rows of ``X``.

        Parameters
        ----------
        X : array-like of shape (points, features)
            The data. NaN marks a missing value.
        y : None
            Ignored.
        sample_weight : array-like of shape (points,), optional
            A weight of 2 acts as a repeated row.
        start : array-like, optional
            Rows where the trajectory is known to start, as a boolean mask or row numbers. They set
            ``roots_``.
        ends : array-like, optional
            Rows where it is known to end, likewise, or a list of such groups. Each cluster of them gets a
            leaf, and other ends may still be found.
        process_group : torch.distributed.ProcessGroup, optional
            Each rank passes its own rows, and all get the fit of their union.

        Returns
        -------
        self
        """
        cloud = self._open(X, sample_weight, process_group)
        with raise_on_all_ranks(process_group):
            groups = [(rows, True) for rows in check_row_groups(start, "start", len(cloud.points))]
            groups += [(rows, False) for rows in check_row_groups(ends, "ends", len(cloud.points))]
            if ends is not None and not (self._infers() and self._takes(1, 0, 3)):
                raise ValueError(
                    "ends need a PrincipalTree or PrincipalGraph that finds its own shape: "
                    'branching_penalty="auto", and no starting graph or grammar.'
                )
        check_ranks_agree({"the groups of known rows": [is_start for _, is_start in groups]}, process_group)
        points = cloud.points
        known = [
            (
                gather_rows(cloud.enter(points[torch.from_numpy(rows).to(points.device)]), process_group),
                is_start,
            )
            for rows, is_start in groups
        ]
        if not all(len(rows) for rows, _ in known):
            raise ValueError("start and each group of ends must pick at least one row of X.")
        with torch.no_grad():
            self._fit(cloud, Output.like(X), known)
        roots = [self.roots(X, rows).tolist() for rows, is_start in groups if is_start and len(rows)]
        if roots := [
            root for found in gather_objects(roots, process_group) for nodes in found for root in nodes
        ]:
            self._set_roots(roots)
        return self

    def _fit(self, cloud: ScaledData, output: Output, known: Sequence[tuple[Tensor, bool]] = ()) -> None:
        check_modulus(self.stretch, "stretch")
        check_modulus(self.bend, "bend")
        if self.branching_penalty != "auto":
            check_modulus(self.branching_penalty, 'branching_penalty, unless "auto",')
        n_nodes = (
            None
            if self.n_nodes in (None, "auto")
            else check_count(self.n_nodes, 'n_nodes, unless "auto",', 2)
        )
        size = n_nodes or _AUTO_NODES
        n_bytes = size * (800 * size + 100 * min(32 * size, cloud.n_points) + 1000 * cloud.width)
        check_memory(n_bytes, f"A graph of {size:,} nodes", torch.device("cpu"))
        found = self._infer(cloud, n_nodes, known) if self._infers() else None
        # Ranks on different hardware could round their way to different graphs, so all take the first's.
        found = (
            gather_objects(found, cloud.group)[0]
            or gather_objects(self._search(cloud, n_nodes), cloud.group)[0]
        )
        start, history, radius = found
        if start.support is not None and self.drop_far_rows and radius == math.inf:
            cloud.ignore_far_from(start.nodes.to(cloud.device))
        self.history_, self.notes_ = {key: [step[key] for step in history] for key in history[0]}, start.notes
        self._settle(cloud, start, radius, output, move=True)
        if start.support is None and start.n_fixed:
            self._set_roots([0])

    def _infer(
        self, cloud: ScaledData, n_nodes: int | None, known: Sequence[tuple[Tensor, bool]]
    ) -> Found | None:
        """The graph of the data's own shape, if that is of this kind."""
        sketch, radius = Sketch(cloud, MAX_CELLS, True, remote_share=0.0), math.inf
        cells = sketch.cells
        if self._trims():
            # Background noise has neighbours too. The plain search finds the cells that are not noise.
            dense, _, radius = self._search(cloud, None)
            rows = cells.take(slice(None))
            inside = closeness(rows, sketch.enter(dense.nodes.to(cloud.device))).amax(0) > -(radius**2)
            if inside.sum() < 2:
                return None
            cells = Rows(rows[inside], cells.masses[inside, None], cells.n_features)
        with torch.inference_mode():
            shape = DataShape(cells)
            if not self._takes(*shape.counts):
                return None
            known = [(sketch.enter(rows), is_start) for rows, is_start in known if self._takes(1, 0, 3)]
            start = shape.start(n_nodes, self._is_tree, known)
            search = Search(sketch.cells, [], self.stretch, self.bend, 0.0, radius)
            stages = [
                search.start(graph.nodes, graph.edges, len(graph.edges))
                for graph in [*shape.coarser(start), start]
            ]
            history = [describe(search, stage, cloud.scale) for stage in stages]
        return replace(start, nodes=sketch.leave(start.nodes.clone()).cpu()), history, radius

    def _search(self, cloud: ScaledData, n_nodes: int | None) -> Found:
        """The graph of the lowest energy that the grammar finds."""
        automatic = self.n_nodes == "auto"
        n_nodes = n_nodes or (_AUTO_NODES if automatic else _SEARCH_NODES)
        penalty = 0.0 if isinstance(self.branching_penalty, str) else self.branching_penalty
        # Cells in many dimensions are coarser, so more are needed to guide the search equally well.
        n_cells = max(least_cells(self._trims()), n_nodes * min(32, 6 + 2 * cloud.n_features))
        sketch = Sketch(cloud, n_cells, self._starts_in_span())
        cells, radius = sketch.cells, self._radius(cloud, sketch.cells)
        seed = self._seed(cloud, cells, sketch.axes, radius)
        nodes, edges = seed.nodes, seed.edges
        if len(nodes) > n_nodes:
            raise ValueError(f"n_nodes={n_nodes} is fewer than the {len(nodes)} nodes of the starting graph.")

        with torch.inference_mode(), progress_bar(n_nodes, "Growing", self.progress) as bar:
            search = Search(cells, self._grammar(), self.stretch, self.bend, penalty, radius, seed.n_fixed)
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
        if connected_components(stage.adjacency)[0] > 1:
            raise ValueError("The grammar broke the graph into pieces; its rewrites must keep it connected.")
        return Start(sketch.leave(stage.nodes).cpu(), stage.edges, seed.n_fixed), history, radius


class PrincipalTree(GraphEstimator):
    """An elastic tree with the branches that the data support, and no others. Nothing in the fit is random.

    It is always one tree: loops are cut and separate pieces joined, and ``notes_`` says so.

    Examples
    --------
    >>> import torchid
    >>> X = torchid.datasets.branching_tree(300, n_forks=1, random_state=0)[0].numpy()
    >>> tree = torchid.PrincipalTree().fit(X)
    >>> tree.shape_, len(tree.leaves_), tree.support_
    ('tree', 3, array([1., 1., 1.]))
    """

    _is_tree = True


class PrincipalCurve(GraphEstimator):
    """An elastic curve through the middle of the data.

    Examples
    --------
    >>> import torchid
    >>> X = torchid.datasets.branching_tree(300, n_forks=1, random_state=0)[0]
    >>> len(torchid.PrincipalCurve(10).fit(X).leaves_)
    2
    """

    def _takes(self, n_pieces: int, n_loops: int, n_ends: int) -> bool:
        return (n_pieces, n_loops, n_ends) == (1, 0, 2)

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

    def _takes(self, n_pieces: int, n_loops: int, n_ends: int) -> bool:
        return (n_pieces, n_loops, n_ends) == (1, 1, 0)

    def _grammar(self) -> Sequence[Operation]:
        return [BisectEdge(), Detour(), ContractEdge(), ReverseStretch()]

    def _join(self, nodes: Tensor) -> np.ndarray:
        return (np.arange(len(nodes))[:, None] + [0, 1]) % len(nodes)

    def _accepts(self, degree: np.ndarray) -> bool:
        return len(degree) > 2 and bool((degree == 2).all())

    def _first_nodes(self, cells: Rows, axes: Tensor, radius: float) -> Tensor:
        size = max(3, min(self.n_nodes, _RING_NODES)) if isinstance(self.n_nodes, Integral) else _RING_NODES
        angles = axes.new_tensor(np.arange(size) * (2 * math.pi / size))
        return math.sqrt(2) * torch.stack([angles.cos(), angles.sin()], 1) @ axes[:2]


@dataclass(eq=False, repr=False, kw_only=True)
class PrincipalGraph(GraphEstimator):
    """An elastic graph of the data's own shape: a line, a tree, a cycle, loops with forks, pieces, or none.

    Parameters
    ----------
    grammar : list of callables, optional
        Your own operations for the plain search. Without them it has the tree's, which keep the loops of a
        starting graph.

    Examples
    --------
    >>> import torchid
    >>> X = torchid.datasets.branching_tree(300, n_forks=1, random_state=0)[0]
    >>> torchid.PrincipalGraph().fit(X).shape_
    'tree'
    """

    grammar: Sequence[Operation] | None = None

    def _infers(self) -> bool:
        return self.grammar is None and super()._infers()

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
