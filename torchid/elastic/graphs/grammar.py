"""Topological grammars: operations that propose small rewrites of a graph.

An operation is any callable that takes a `Graph` and returns `Rewrites`; a grammar is a list of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial.distance import cdist

from torchid.state import Storable

NEW = -1
"""In `Rewrites.link`, the slot of the new node."""


@dataclass
class Graph:
    """What an operation sees. Positions are centred and scaled: use only their affine combinations.

    Attributes
    ----------
    nodes : ndarray of shape (nodes, features)
        The positions.
    adjacency : ndarray of shape (nodes, nodes)
        Zeros and ones.
    centroids : ndarray of shape (nodes, features)
        The mean of each node's points; the node itself if it has none.
    outposts : ndarray of shape (nodes, features)
        For each node, the point of its own that adds most to the energy.

    Examples
    --------
    >>> import numpy as np
    >>> from torchid.elastic import graphs
    >>> nodes = np.arange(4.0)[:, None]
    >>> path = graphs.Graph(nodes, np.eye(4, k=1) + np.eye(4, k=-1), nodes, nodes)
    >>> path.edges.tolist()
    [[0, 1], [1, 2], [2, 3]]
    """

    nodes: np.ndarray
    adjacency: np.ndarray
    centroids: np.ndarray
    outposts: np.ndarray

    @cached_property
    def degrees(self) -> np.ndarray:
        """Each node's number of edges."""
        return self.adjacency.sum(1)

    @cached_property
    def arcs(self) -> np.ndarray:
        """``(2 edges, 2)``: each edge in both directions."""
        return np.array(self.adjacency.nonzero()).T

    @cached_property
    def edges(self) -> np.ndarray:
        """``(edges, 2)``: each edge once."""
        return self.arcs[self.arcs[:, 0] < self.arcs[:, 1]]

    @cached_property
    def stems(self) -> np.ndarray:
        """``(leaves, 2)``: each leaf and its neighbour."""
        return self.arcs[self.degrees[self.arcs[:, 0]] == 1]

    @cached_property
    def trial_positions(self) -> np.ndarray:
        """For each node, a place for a new one: most of the way to its outpost."""
        return 0.3 * self.nodes + 0.7 * self.outposts

    @cached_property
    def walk(self) -> np.ndarray:
        """The nodes of a curve or a circle in order."""
        if self.degrees.max() > 2:
            raise ValueError("Only a curve or a circle has stretches to reverse; this graph has a fork.")
        tails, heads = self.arcs.T
        around, start = np.bincount(tails, heads).astype(int).tolist(), int(self.degrees.argmin())
        walk = [start, int(self.adjacency[start].argmax())]
        while len(walk) < len(around):
            walk.append(around[walk[-1]] - walk[-2])  # the sum of its two neighbours, less the last
        return np.array(walk)


@dataclass
class Rewrites:
    """One rule, and the places where it could be applied.

    Attributes
    ----------
    sites : ndarray of shape (candidates, slots)
        Different nodes that the rule acts on.
    cut, link : sequence of (int, int)
        Pairs of slots whose edge is removed, or added.
    position : ndarray of shape (candidates, features), optional
        If given, a node is added there; ``link`` calls it ``NEW``.
    merge : bool
        Whether the node in slot 0 is removed, its other edges passing to the node in slot 1.

    Examples
    --------
    >>> import numpy as np
    >>> from torchid.elastic import graphs
    >>> nodes = np.arange(4.0)[:, None]
    >>> path = graphs.Graph(nodes, np.eye(4, k=1) + np.eye(4, k=-1), nodes, nodes)
    >>> graphs.Rewrites(path.stems[:1, :1], link=[(0, graphs.NEW)], position=nodes[:1] - 1).position
    array([[-1.]])
    """

    sites: np.ndarray
    cut: Sequence[tuple[int, int]] = ()
    link: Sequence[tuple[int, int]] = ()
    position: np.ndarray | None = None
    merge: bool = False

    def __post_init__(self) -> None:
        if self.sites.ndim != 2 or (self.position is not None and len(self.position) != len(self.sites)):
            raise ValueError("Rewrites need (candidates, slots) sites, and a position for each or for none.")
        if self.merge and (self.position is not None or (0, 1) not in self.cut):
            raise ValueError("A merge must cut the edge (0, 1), and can't also add a node.")


type Operation = Callable[[Graph], Rewrites]


@dataclass(frozen=True)
class BisectEdge(Storable):
    """Put a node in the middle of an edge.

    Examples
    --------
    >>> import numpy as np
    >>> from torchid.elastic import graphs
    >>> nodes = np.arange(4.0)[:, None]
    >>> path = graphs.Graph(nodes, np.eye(4, k=1) + np.eye(4, k=-1), nodes, nodes)
    >>> graphs.BisectEdge()(path).position.ravel()
    array([0.5, 1.5, 2.5])
    """

    def __call__(self, graph: Graph) -> Rewrites:
        a, b = graph.edges.T
        middle = (graph.nodes[a] + graph.nodes[b]) / 2
        return Rewrites(graph.edges, cut=[(0, 1)], link=[(0, NEW), (1, NEW)], position=middle)


@dataclass(frozen=True)
class Detour(Storable):
    """Lead an edge through a new node towards the outpost of one of its ends."""

    def __call__(self, graph: Graph) -> Rewrites:
        position = graph.trial_positions[graph.arcs[:, 0]]
        return Rewrites(graph.arcs, cut=[(0, 1)], link=[(0, NEW), (1, NEW)], position=position)


@dataclass(frozen=True)
class AddNode(Storable):
    """Join a new leaf to a node.

    It is tried one step beyond each leaf, at each other node's centroid, and towards each node's outpost.

    Parameters
    ----------
    max_degree : int, optional
        The most edges that a node may get.

    Examples
    --------
    >>> import numpy as np
    >>> from torchid.elastic import graphs
    >>> nodes = np.arange(4.0)[:, None]
    >>> path = graphs.Graph(nodes, np.eye(4, k=1) + np.eye(4, k=-1), nodes, nodes)
    >>> graphs.AddNode(max_degree=2)(path).position[:2].ravel()
    array([-1.,  4.])
    """

    max_degree: int | None = None

    def __call__(self, graph: Graph) -> Rewrites:
        leaf, stem = graph.stems.T
        onward = graph.centroids.copy()
        onward[leaf] = 2 * graph.nodes[leaf] - graph.nodes[stem]
        sites = (graph.degrees < (self.max_degree or np.inf)).nonzero()[0]
        position = np.concatenate([onward[sites], graph.trial_positions[sites]])
        return Rewrites(np.concatenate([sites, sites])[:, None], link=[(0, NEW)], position=position)


@dataclass(frozen=True)
class RemoveLeaf(Storable):
    """Remove a leaf.

    Examples
    --------
    >>> import numpy as np
    >>> from torchid.elastic import graphs
    >>> nodes = np.arange(4.0)[:, None]
    >>> path = graphs.Graph(nodes, np.eye(4, k=1) + np.eye(4, k=-1), nodes, nodes)
    >>> graphs.RemoveLeaf()(path).sites.tolist()
    [[0, 1], [3, 2]]
    """

    def __call__(self, graph: Graph) -> Rewrites:
        return Rewrites(graph.stems, cut=[(0, 1)], merge=True)


@dataclass(frozen=True)
class ContractEdge(Storable):
    """Merge the ends of an inner edge.

    Parameters
    ----------
    max_degree : int, optional
        The most edges that a node may get.

    Examples
    --------
    >>> import numpy as np
    >>> from torchid.elastic import graphs
    >>> nodes = np.arange(4.0)[:, None]
    >>> path = graphs.Graph(nodes, np.eye(4, k=1) + np.eye(4, k=-1), nodes, nodes)
    >>> graphs.ContractEdge()(path).sites.tolist()
    [[2, 1]]
    """

    max_degree: int | None = None

    def __call__(self, graph: Graph) -> Rewrites:
        a, b = graph.degrees[graph.edges.T]
        allowed = (a > 1) & (b > 1) & (a + b - 2 <= (self.max_degree or np.inf))
        return Rewrites(graph.edges[allowed, ::-1], cut=[(0, 1)], merge=True)


@dataclass(frozen=True)
class SlideEdge(Storable):
    """Move one end of an edge to a neighbouring node.

    Parameters
    ----------
    max_degree : int, optional
        The most edges that a node may get.

    Examples
    --------
    >>> import numpy as np
    >>> from torchid.elastic import graphs
    >>> nodes = np.arange(4.0)[:, None]
    >>> path = graphs.Graph(nodes, np.eye(4, k=1) + np.eye(4, k=-1), nodes, nodes)
    >>> graphs.SlideEdge()(path).sites[0].tolist()
    [0, 1, 2]
    """

    max_degree: int | None = None

    def __call__(self, graph: Graph) -> Rewrites:
        tail, head = graph.arcs.T
        free = graph.adjacency[head] * (graph.degrees < (self.max_degree or np.inf)) > graph.adjacency[tail]
        free[np.arange(len(tail)), tail] = False
        arc, target = free.nonzero()
        return Rewrites(np.array([tail[arc], head[arc], target]).T, cut=[(0, 1)], link=[(0, 2)])


def tree_grammar(max_degree: int | None = None) -> list[Operation]:
    """The operations of `PrincipalTree`."""
    return [BisectEdge(), AddNode(max_degree), RemoveLeaf(), ContractEdge(max_degree), SlideEdge(max_degree)]


@dataclass(frozen=True)
class ReverseStretch(Storable):
    """Untangle a curve or a circle: cut two edges and rejoin the stretch between them the other way round."""

    def __call__(self, graph: Graph) -> Rewrites:
        walk = graph.walk
        tails, heads = (walk[:-1], walk[1:]) if len(graph.stems) else (walk, np.roll(walk, -1))
        squares = cdist(graph.nodes, graph.nodes, "sqeuclidean")
        i, j = np.triu_indices(len(tails), 2)
        sites = np.column_stack([tails[i], heads[i], tails[j], heads[j]])[heads[j] != tails[i]]
        a, b, c, d = sites.T
        shortest = (squares[a, c] + squares[b, d] - squares[a, b] - squares[c, d]).argsort()[: len(walk)]
        return Rewrites(sites[shortest], cut=[(0, 1), (2, 3)], link=[(0, 2), (1, 3)])


@dataclass(frozen=True)
class ReverseEnd(Storable):
    """Untangle a curve: cut an edge and rejoin one part by its other end."""

    def __call__(self, graph: Graph) -> Rewrites:
        walk = graph.walk
        sites = [np.column_stack([w[2:], w[1:-1], np.full(len(w) - 2, w[0])]) for w in (walk, walk[::-1])]
        return Rewrites(np.concatenate(sites), cut=[(0, 1)], link=[(0, 2)])
