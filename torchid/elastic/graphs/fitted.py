"""What a fitted principal graph can do: place points, measure along itself, and be edited."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.csgraph import connected_components
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin, clone
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchid.elastic.base import ElasticEstimator
from torchid.elastic.checks import check_indices, check_weights
from torchid.elastic.data import ScaledData
from torchid.elastic.energy import make_springs, primitive_stars
from torchid.elastic.fitting import Problem
from torchid.elastic.graphs import edits
from torchid.elastic.graphs.inference import Start
from torchid.elastic.graphs.metro import metro_layout
from torchid.elastic.graphs.structure import Places, Skeleton, adjacency, branches, degrees, shape_name
from torchid.elastic.periodic import Circles
from torchid.elastic.trajectories import TrajectoryMixin
from torchid.inputs import ArrayLike, Output, as_tensor, check_count, check_number, float_type
from torchid.progress import progress_bar
from torchid.sampling import Seed, make_generator
from torchid.state import Storable


@dataclass
class Ensemble(Storable):
    """Graphs fitted to bootstrap samples of the data.

    Attributes
    ----------
    graphs : list of (nodes, edges)
        The graph of each sample.
    support : array of shape (branches,)
        For each of the original's branches, the share of the graphs that have it.

    Examples
    --------
    >>> import torchid
    >>> X = torchid.datasets.branching_tree(300, n_forks=1, random_state=0)[0].numpy()
    >>> torchid.PrincipalTree(10).fit(X).bootstrap(X, n_graphs=2).support
    array([1., 1., 1.])
    """

    graphs: list[tuple[Any, Any]]
    support: Any


class FittedGraph(TrajectoryMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin, ElasticEstimator):
    """The methods of a fitted graph. Those that edit it return a new fitted graph and leave this one alone.

    Attributes
    ----------
    branches_ : list of arrays
        The paths between leaves and forks, each as its nodes in order.
    edge_branches_ : array of shape (edges,)
        Each edge's index into ``branches_``.
    leaves_, forks_ : array of int
        The nodes of degree 1, and of degree 3 or more.
    shape_ : str
        ``"line"``, ``"tree"``, ``"cycle"``, ``"graph"`` (loops with forks) or ``"forest"`` (separate pieces).
        ``"none"`` says that the data form no trajectory; the graph is then a plain curve.
    support_ : array of shape (branches,) or None
        The share of the subsamples that found each branch; ``None`` after a plain search.
    bridges_ : array of shape (edges,)
        Whether each edge crosses a gap in the data.
    pieces_ : array of shape (nodes,)
        Each node's connected piece.
    n_pieces_ : int
        The number of those.
    roots_ : array of int
        Where `pseudotime` starts by default: the known starts, and in each piece without one, an end of its
        longest path.
    resultant_lengths_ : array of shape (nodes, periodic features) or None
        With a ``period``, how closely each node's rows agree on each angle: from 0 to about 1.
    n_fixed_ : int
        The number of fixed nodes, which come first in ``nodes_``.
    history_ : dict of lists
        An entry for each step of growth, measured on the summary: ``n_nodes``, ``energy``,
        ``variance_explained``, the ``geometric``, ``structural`` and ``construction`` complexities, and a
        ``barcode`` that counts the forks of each degree.
    """

    stretch: float
    bend: float
    progress: bool | None
    period: ArrayLike | None
    n_fixed_: int
    shape_: str
    roots_: Any
    _n_features_out = 2

    _saved = (
        "branches_ edge_branches_ leaves_ forks_ history_ n_fixed_ "
        "shape_ support_ bridges_ pieces_ n_pieces_ roots_ resultant_lengths_"
    )

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        graph = super()._from_state(state)
        if "nodes_" in state and "shape_" not in state:
            # Format 1 knew only the plain search, and measured pseudotime from node 0.
            output, graph.resultant_lengths_ = Output.like(graph.nodes_), None
            graph._describe(Start(as_tensor(graph.nodes_), _host(graph.edges_)), output, roots=[0])
        return graph

    def _circles(self) -> Circles | None:
        return None if self.period is None else Circles(self.period, self.n_features_in_)

    def _embed(self, points: Tensor) -> Tensor:
        return circles.embed(points[:]) if (circles := self._circles()) else points

    def _restore(self, points: Tensor) -> Tensor:
        return circles.restore(points)[0] if (circles := self._circles()) else points

    def _nodes(self, points: Tensor | None = None) -> Tensor:
        nodes, circles = as_tensor(self.nodes_) if points is None else super()._nodes(points), self._circles()
        return circles.embed(nodes, as_tensor(self.resultant_lengths_).to(nodes)) if circles else nodes

    def _settle(self, cloud: ScaledData, start: Start, radius: float, output: Output, move: bool) -> None:
        """Take on a graph in the cloud's frame, after EM on all the rows if ``move``."""
        size, edges = len(start.nodes), start.edges
        springs = make_springs(edges, primitive_stars(edges, size), self.stretch, self.bend)
        problem = Problem(cloud, springs, size, radius, start.n_fixed)
        fit = problem.relax(
            start.nodes.to(cloud.device), self.tol, self.max_iter if move else 0, self.progress
        )
        fit.converged |= not move
        self._keep(fit, cloud, radius, output, [edges])
        self.n_fixed_, self.resultant_lengths_ = start.n_fixed, None
        if circles := self._circles():
            self.nodes_, self.resultant_lengths_ = map(output, circles.restore(as_tensor(self.nodes_)))
        self._describe(start, output)

    def _describe(self, start: Start, output: Output, roots: Sequence[int] = ()) -> None:
        """Set the attributes that follow from the edges."""
        edges, size = start.edges, len(start.nodes)
        (paths, labels), degree = branches(edges, size), degrees(edges, size)
        n_pieces, pieces = connected_components(adjacency(edges, size))
        bridges = (_host(self.masses_)[edges] == 0).all(1) if start.bridges is None else start.bridges
        self.branches_ = [output(torch.from_numpy(path)) for path in paths]
        self.edges_, self.edge_branches_, self.bridges_, self.pieces_, self.leaves_, self.forks_ = (
            output(torch.from_numpy(values))
            for values in (
                edges,
                labels,
                bridges,
                pieces.astype(np.int64),
                *(degree == 1).nonzero(),
                *(degree > 2).nonzero(),
            )
        )
        self.n_pieces_, self.support_ = int(n_pieces), None
        self.shape_ = shape_name(degree, n_pieces) if start.is_trajectory else "none"
        if start.support is not None:
            support = [np.median(start.support[labels == branch]) for branch in range(len(paths))]
            self.support_ = output(torch.from_numpy(np.array(support)))
        self._set_roots(roots)

    def _set_roots(self, known: Sequence[int]) -> None:
        """Take the ``known`` roots, and in each other piece an end of its longest path."""
        pieces, roots = _host(self.pieces_), list(dict.fromkeys(known))
        reach = _host(self._skeleton().between_nodes().nan_to_num(posinf=0.0).amax(1))
        leaf = np.isin(np.arange(len(pieces)), _host(self.leaves_))
        for piece in np.setdiff1d(pieces, pieces[roots]):
            inside = pieces == piece
            reaches = reach * (inside & leaf) if leaf[inside].any() else inside
            roots.append(int((reaches >= (1 - 1e-9) * reaches.max()).argmax()))
        self.roots_ = Output.like(self.nodes_)(torch.from_numpy(np.array(roots, dtype=np.int64)))

    def _skeleton(self, points: Tensor | None = None) -> Skeleton:
        check_is_fitted(self, "nodes_")
        return Skeleton(self._nodes(points), _host(self.edges_))

    def _places(self, X: ArrayLike) -> tuple[Skeleton, Places]:
        points = self._points(X)
        skeleton = self._skeleton(points)
        return skeleton, skeleton.locate(points)

    def locate(self, X: ArrayLike) -> tuple[Any, Any]:
        """Each point's nearest place on the graph.

        Parameters
        ----------
        X : array-like of shape (points, features)
            The rows. NaN marks a missing value.

        Returns
        -------
        edge : array of shape (points,)
            A row of ``edges_``.
        position : array of shape (points,)
            From that edge's first node (0) to its second (1). Past a leaf it runs on below 0 or above 1.
        """
        places, output = self._places(X)[1], Output.like(X)
        return output(places.edge), output(places.position)

    def predict(self, X: ArrayLike) -> Any:
        """Each point's branch.

        Parameters
        ----------
        X : array-like of shape (points, features)
            The rows. NaN marks a missing value.

        Returns
        -------
        array of shape (points,)
            Indices into ``branches_``; -1 beyond the trimming radius or ``outlier_radius_``.
        """
        places = self._places(X)[1]
        labels = as_tensor(self.edge_branches_).to(places.edge.device)[places.edge]
        return Output.like(X)(labels.masked_fill(self._trimmed(places.squared), -1))

    def fit_predict(self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None) -> Any:
        """Fit, then `predict` the same points.

        Parameters
        ----------
        X : array-like of shape (points, features)
            The rows. NaN marks a missing value.
        y : None
            Ignored.
        sample_weight : array-like of shape (points,), optional
            The rows' weights.

        Returns
        -------
        array of shape (points,)
        """
        return self.fit(X, y, sample_weight).predict(X)

    def transform(self, X: ArrayLike) -> Any:
        """The positions of the points' projections on the metro map.

        Parameters
        ----------
        X : array-like of shape (points, features)
            The rows. NaN marks a missing value.

        Returns
        -------
        array of shape (points, 2)
        """
        points = self._points(X)
        skeleton = self._skeleton(points)
        places = skeleton.locate(points)
        first, second = metro_layout(skeleton.nodes, skeleton.ends)[skeleton.ends[places.edge]].unbind(1)
        return Output.like(X)(
            first.lerp(second, places.position.clamp(0, 1)[:, None]).to(float_type(points.dtype))
        )

    def pseudotime(self, X: ArrayLike, root: ArrayLike | None = None) -> Any:
        """Each point's distance along the graph from the nearest root.

        It runs on past the leaves, so the points there don't tie; past a root itself it is negative. On a
        cycle with one root it goes once round. In a piece without a root it is inf.

        Parameters
        ----------
        X : array-like of shape (points, features)
            The rows. NaN marks a missing value.
        root : int or list of int, optional
            The node or nodes where time starts; by default ``roots_``.

        Returns
        -------
        array of shape (points,)
        """
        skeleton, places = self._places(X)
        return Output.like(X)(skeleton.pseudotime(places, self._root_nodes(root)))

    def phase(self, X: ArrayLike, root: int | None = None) -> Any:
        """Each point's angle round the graph's longest loop. Points off the loop get that of its nearest
        node.

        Parameters
        ----------
        X : array-like of shape (points, features)
            The rows. NaN marks a missing value.
        root : int, optional
            The angle is 0 at the loop's node that is nearest to this one; by default to ``roots_``.

        Returns
        -------
        array of shape (points,)
            From 0 up to 2 pi, in proportion to the length along the loop; inf in another piece.
        """
        skeleton, places = self._places(X)
        if not (loops := skeleton.loops()):
            raise ValueError(f"A phase needs a loop, and this graph has none: its shape_ is {self.shape_!r}.")
        start = skeleton.between_nodes(self._root_nodes(root)).cpu().numpy()[loops[0]].argmin()
        along, length = skeleton.round_loop(places, np.roll(loops[0], -start))
        return Output.like(X)(along * (2 * math.pi / length))

    def _root_nodes(self, root: ArrayLike | None) -> np.ndarray:
        given = _host(self.roots_ if root is None else root).reshape(-1)
        if not len(given):
            raise ValueError("root must name at least one node.")
        return np.unique(check_indices(given, "root", len(self.nodes_)))

    def graph_distances(self, X: ArrayLike | None = None, Y: ArrayLike | None = None) -> Any:
        """Distances along the graph, between rows or between the nodes.

        Parameters
        ----------
        X : array-like of shape (points, features), optional
            The rows to measure from; by default, the nodes.
        Y : array-like of shape (others, features), optional
            The rows to measure to; by default, the same.

        Returns
        -------
        array of shape (points, others)
        """
        if X is None and Y is not None:
            raise ValueError("Y was given without X; pass both, X alone, or neither.")
        if X is None:
            return Output.like(self.nodes_)(self._skeleton().between_nodes())
        skeleton, sources = self._places(X)
        targets = sources if Y is None else skeleton.locate(self._points(Y))
        return Output.like(X)(skeleton.between(sources, targets))

    def adjacency(self, lengths: bool = False) -> scipy.sparse.csr_array:
        """The symmetric matrix of the edges.

        Parameters
        ----------
        lengths : bool
            Whether it holds their lengths, in place of ones.

        Returns
        -------
        scipy.sparse.csr_array of shape (nodes, nodes)
        """
        skeleton = self._skeleton()
        return skeleton.adjacency() if lengths else adjacency(skeleton.edges, len(skeleton.nodes))

    def metro_layout(self) -> Any:
        """The nodes' positions in a flat drawing that keeps the edges' lengths.

        Returns
        -------
        array of shape (nodes, 2)
        """
        skeleton = self._skeleton()
        return Output.like(self.nodes_)(metro_layout(skeleton.nodes, skeleton.ends))

    def plot(self, X: ArrayLike, labels: ArrayLike | None = None, ax: Any = None, **options: Any) -> Any:
        """Draw the metro map, with a pie of the points' labels at each node.

        Parameters
        ----------
        X : array-like of shape (points, features)
            The rows. NaN marks a missing value.
        labels : array-like of shape (points,), optional
            The rows' classes.
        ax : matplotlib.axes.Axes, optional
            Where to draw.
        **options : dict
            Passed to `torchid.plot.metro.metro_map`.

        Returns
        -------
        matplotlib.axes.Axes
        """
        from torchid.plot.metro import metro_map

        return metro_map(self, X, labels, ax, **options)

    def _edited(
        self, X: ArrayLike, weights: ArrayLike | None, nodes: Tensor, edges: np.ndarray, move: bool = True
    ) -> Self:
        edited, cloud = copy.copy(self), self._cloud(X, weights, None, reset=False)
        radius = (self.trimming_radius_ or math.inf) / cloud.scale
        # Each edge inherits from the old edge nearest its middle, and each root passes to the nearest node.
        old = self._skeleton(nodes)
        nodes = nodes.to(old.nodes)
        source = _host(old.locate(nodes[torch.from_numpy(edges).to(nodes.device)].mean(1)).edge)
        support = None if self.support_ is None else _host(self.support_)[_host(self.edge_branches_)[source]]
        is_trajectory = self.shape_ != "none" or len(edges) >= len(nodes)
        start = Start(
            cloud.encode(nodes), edges, self.n_fixed_, support, _host(self.bridges_)[source], is_trajectory
        )
        edited._settle(cloud, start, radius, Output.like(X), move)
        roots = _host(self.roots_)
        apart = _host(torch.cdist(old.nodes, nodes))[roots]
        # An extended leaf is one edge from its successor.
        onward = np.isin(roots, _host(self.leaves_))[:, None] & (degrees(edges, len(nodes)) == 1)
        onward &= adjacency(edges, len(nodes)).toarray()[apart.argmin(1)] > 0
        edited._set_roots(np.where(onward.any(1) & (not move), onward.argmax(1), apart.argmin(1)).tolist())
        return edited

    def refit(self, X: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the nodes to ``X``, keeping the edges.

        Parameters
        ----------
        X : array-like of shape (points, features)
            The rows. NaN marks a missing value.
        sample_weight : array-like of shape (points,), optional
            The rows' weights.

        Returns
        -------
        graph
            A new fitted graph.
        """
        skeleton = self._skeleton()
        return self._edited(X, sample_weight, skeleton.nodes, skeleton.edges)

    def extend_leaves(self, X: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Add a node past each leaf that has points beyond it, reaching 95% of them. No node moves.

        Parameters
        ----------
        X : array-like of shape (points, features)
            The rows. NaN marks a missing value.
        sample_weight : array-like of shape (points,), optional
            The rows' weights.

        Returns
        -------
        graph
            A new fitted graph.
        """
        skeleton, places = self._places(X)
        weights = check_weights(sample_weight, len(places.edge))
        counted = ~self._trimmed(places.squared) * (1.0 if weights is None else weights.to(places.squared))
        return self._edited(X, sample_weight, *edits.extend_leaves(skeleton, places, counted), move=False)

    def prune(
        self,
        X: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        min_share: float = 0.05,
        min_edges: int = 1,
    ) -> Self:
        """Remove weak end branches, the lightest first, and refit.

        Parameters
        ----------
        X : array-like of shape (points, features)
            The rows. NaN marks a missing value.
        sample_weight : array-like of shape (points,), optional
            The rows' weights.
        min_share : float
            The share of the weight that an end branch must own.
        min_edges : int
            The number of edges that it must have.

        Returns
        -------
        graph
            A new fitted graph.
        """
        skeleton = self._skeleton()
        check_number(min_share, "min_share", high=1, allow_low=True)
        limits = min_share, check_count(min_edges, "min_edges")
        shares = _host(self._edited(X, sample_weight, skeleton.nodes, skeleton.edges, move=False).masses_)
        pruned = edits.prune(skeleton.nodes, skeleton.edges, shares / shares.sum(), *limits, self.n_fixed_)
        return self._edited(X, sample_weight, *pruned)

    def collapse(
        self, X: ArrayLike, sample_weight: ArrayLike | None = None, *, branches: ArrayLike | None = None
    ) -> Self:
        """Shrink some branches to a node each, and refit.

        Parameters
        ----------
        X : array-like of shape (points, features)
            The rows. NaN marks a missing value.
        sample_weight : array-like of shape (points,), optional
            The rows' weights.
        branches : array-like of int, optional
            Indices into ``branches_``; by default, the single edges between two forks.

        Returns
        -------
        graph
            A new fitted graph.
        """
        skeleton, forks = self._skeleton(), _host(self.forks_)
        paths = [_host(path) for path in self.branches_]
        if branches is None:
            paths = [path for path in paths if np.isin(path, forks).all()]
        else:
            paths = [paths[branch] for branch in check_indices(branches, "branches", len(paths))]
        return self._edited(
            X, sample_weight, *edits.collapse(skeleton.nodes, skeleton.edges, paths, self.n_fixed_)
        )

    def close_loops(
        self, X: ArrayLike, sample_weight: ArrayLike | None = None, *, min_density: float = 0.25
    ) -> Self:
        """Link leaves back to the graph where the data run on round a hole, and refit.

        Parameters
        ----------
        X : array-like of shape (points, features)
            The rows. NaN marks a missing value.
        sample_weight : array-like of shape (points,), optional
            The rows' weights.
        min_density : float
            How dense the data along a link must be, as a share of their density round the loop that it
            closes.

        Returns
        -------
        graph
            A new fitted graph.
        """
        skeleton, places = self._places(X)
        cloud = self._cloud(X, sample_weight, None, reset=False)
        edges = edits.close_loops(
            skeleton, cloud, float(places.squared.median()), check_number(min_density, "min_density")
        )
        return self._edited(X, sample_weight, skeleton.nodes, edges)

    def bootstrap(
        self,
        X: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        n_graphs: int = 50,
        random_state: Seed = 0,
    ) -> Ensemble:
        """Fit bootstrap samples with these settings, and give each branch the share that have it.

        It is the Bayesian bootstrap: rows get exponential weights, so no sample loses a rare row or column.

        Parameters
        ----------
        X : array-like of shape (points, features)
            The rows. NaN marks a missing value.
        sample_weight : array-like of shape (points,), optional
            The rows' weights.
        n_graphs : int
            The number of samples.
        random_state : int, torch.Generator or None
            Seeds the weights.

        Returns
        -------
        Ensemble
        """
        points = self._points(X)
        skeleton, weights = self._skeleton(points), check_weights(sample_weight, len(points))
        generator, graphs, found = make_generator(random_state, torch.device("cpu")), [], []
        with progress_bar(check_count(n_graphs, "n_graphs"), "Bootstrap", self.progress) as bar:
            for _ in range(n_graphs):
                draws = torch.empty(len(points), dtype=torch.float64, device="cpu")
                draws.exponential_(generator=generator)
                graph = clone(self).set_params(progress=False)
                graph.fit(X, sample_weight=draws if weights is None else draws * weights.cpu())
                found.append(skeleton.shared_branches(graph._skeleton(points)))
                graphs.append((graph.nodes_, graph.edges_))
                bar.update()
        return Ensemble(graphs, Output.like(X)(torch.from_numpy(np.mean(found, 0))))


def _host(values: ArrayLike) -> np.ndarray:
    return as_tensor(values).cpu().numpy()
