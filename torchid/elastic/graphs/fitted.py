"""What a fitted principal graph can do: place points, measure along itself, and be edited."""

import copy
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy.sparse
import torch
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin, clone
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchid.elastic.base import ElasticEstimator
from torchid.elastic.checks import check_indices, check_weights
from torchid.elastic.data import ScaledData
from torchid.elastic.energy import make_springs, primitive_stars
from torchid.elastic.fitting import Problem
from torchid.elastic.graphs import edits
from torchid.elastic.graphs.metro import metro_layout
from torchid.elastic.graphs.structure import Places, Skeleton, adjacency, branches, degrees
from torchid.inputs import ArrayLike, Output, as_tensor, check_count, check_number, float_type
from torchid.progress import progress_bar
from torchid.sampling import Seed, make_generator
from torchid.state import Storable


@dataclass
class Ensemble(Storable):
    """Graphs fitted to bootstrap samples, and for each of the original's branches the share that have it."""

    graphs: list[tuple[Any, Any]]
    support: Any


class FittedGraph(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ElasticEstimator):
    """The methods of a fitted graph. Those that edit it return a new fitted graph and leave this one alone.

    Attributes:
        branches_: The paths between leaves and forks, each as its nodes in order.
        edge_branches_: ``(edges,)`` index into ``branches_``.
        leaves_, forks_: The nodes of degree 1, and of degree 3 or more.

    See `ElasticEstimator` for the other attributes.
    """

    stretch: float
    bend: float
    progress: bool | None
    n_fixed_: int
    _n_features_out = 2

    _saved = "branches_ edge_branches_ leaves_ forks_ history_ n_fixed_"

    def _settle(
        self, cloud: ScaledData, nodes: Tensor, edges: np.ndarray, radius: float, output: Output, move: bool
    ) -> None:
        """Take on a graph in the cloud's frame, after EM on all the rows if ``move``."""
        size = len(nodes)
        springs = make_springs(edges, primitive_stars(edges, size), self.stretch, self.bend)
        problem = Problem(cloud, springs, size, radius, self.n_fixed_)
        fit = problem.relax(nodes.to(cloud.device), self.tol, self.max_iter if move else 0, self.progress)
        fit.converged |= not move
        self._keep(fit, cloud, radius, output)
        paths, labels = branches(edges, size)
        degree = degrees(edges, size)
        self.branches_ = [output(torch.from_numpy(path)) for path in paths]
        self.edges_, self.edge_branches_, self.leaves_, self.forks_ = (
            output(torch.from_numpy(values))
            for values in (edges, labels, *(degree == 1).nonzero(), *(degree > 2).nonzero())
        )

    def _skeleton(self, points: Tensor | None = None) -> Skeleton:
        check_is_fitted(self, "nodes_")
        nodes = as_tensor(self.nodes_) if points is None else self._nodes(points)
        return Skeleton(nodes, _host(self.edges_))

    def _places(self, X: ArrayLike) -> tuple[Skeleton, Places]:
        points = self._points(X)
        skeleton = self._skeleton(points)
        return skeleton, skeleton.locate(points)

    def locate(self, X: ArrayLike) -> tuple[Any, Any]:
        """Each point's nearest edge, and its position from that edge's first node (0) to its second (1).

        Past a leaf the position runs on below 0 or above 1.
        """
        places, output = self._places(X)[1], Output.like(X)
        return output(places.edge), output(places.position)

    def predict(self, X: ArrayLike) -> Any:
        """Each point's index into ``branches_``; -1 if it lies beyond the trimming radius."""
        places = self._places(X)[1]
        labels = as_tensor(self.edge_branches_).to(places.edge.device)[places.edge]
        return Output.like(X)(labels.masked_fill(self._trimmed(places.squared), -1))

    def fit_predict(self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None) -> Any:
        """Fit, then `predict` the same points."""
        return self.fit(X, y, sample_weight).predict(X)

    def transform(self, X: ArrayLike) -> Any:
        """The ``(points, 2)`` positions of the points' projections on the metro map."""
        points = self._points(X)
        skeleton = self._skeleton(points)
        places = skeleton.locate(points)
        first, second = metro_layout(skeleton.nodes, skeleton.ends)[skeleton.ends[places.edge]].unbind(1)
        return Output.like(X)(
            first.lerp(second, places.position.clamp(0, 1)[:, None]).to(float_type(points.dtype))
        )

    def pseudotime(self, X: ArrayLike, root: int = 0) -> Any:
        """Each point's distance along the graph from the node ``root``.

        It runs on past the leaves, so the points there don't tie; past the root itself it is negative.
        """
        skeleton, places = self._places(X)
        source = int(check_indices([as_tensor(root, "root").tolist()], "root", len(skeleton.nodes))[0])
        return Output.like(X)(skeleton.pseudotime(places, source))

    def graph_distances(self, X: ArrayLike | None = None, Y: ArrayLike | None = None) -> Any:
        """Distances along the graph: from the rows of ``X`` to those of ``Y`` (or ``X``), or of the nodes."""
        if X is None and Y is not None:
            raise ValueError("Y was given without X; pass both, X alone, or neither.")
        if X is None:
            return Output.like(self.nodes_)(self._skeleton().between_nodes())
        skeleton, sources = self._places(X)
        targets = sources if Y is None else skeleton.locate(self._points(Y))
        return Output.like(X)(skeleton.between(sources, targets))

    def adjacency(self, lengths: bool = False) -> scipy.sparse.csr_array:
        """The symmetric ``(nodes, nodes)`` sparse matrix of the edges: ones, or their lengths."""
        skeleton = self._skeleton()
        return skeleton.adjacency() if lengths else adjacency(skeleton.edges, len(skeleton.nodes))

    def metro_layout(self) -> Any:
        """``(nodes, 2)`` positions of a flat drawing that keeps the edges' lengths."""
        skeleton = self._skeleton()
        return Output.like(self.nodes_)(metro_layout(skeleton.nodes, skeleton.ends))

    def plot(self, X: ArrayLike, labels: ArrayLike | None = None, ax: Any = None) -> Any:
        """The metro map, with a pie of the points' labels at each node."""
        from torchid.plot.metro import metro_map

        return metro_map(self, X, labels, ax)

    def _edited(
        self, X: ArrayLike, weights: ArrayLike | None, nodes: Tensor, edges: np.ndarray, move: bool = True
    ) -> Self:
        edited, cloud = copy.copy(self), self._cloud(X, weights, None, reset=False)
        radius = (self.trimming_radius_ or math.inf) / cloud.scale
        edited._settle(cloud, cloud.encode(nodes), edges, radius, Output.like(X), move)
        return edited

    def refit(self, X: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """The same edges, with the nodes fitted to ``X``."""
        skeleton = self._skeleton()
        return self._edited(X, sample_weight, skeleton.nodes, skeleton.edges)

    def extend_leaves(self, X: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Add a node past each leaf that has points beyond it, reaching 95% of them. No node moves."""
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
        """Remove end branches of under ``min_share`` of the weight or under ``min_edges`` edges; refit."""
        skeleton = self._skeleton()
        limits = (
            check_number(min_share, "min_share", high=1, allow_low=True),
            check_count(min_edges, "min_edges"),
        )
        shares = _host(self._edited(X, sample_weight, skeleton.nodes, skeleton.edges, move=False).masses_)
        pruned = edits.prune(skeleton.nodes, skeleton.edges, shares / shares.sum(), *limits, self.n_fixed_)
        return self._edited(X, sample_weight, *pruned)

    def collapse(
        self, X: ArrayLike, sample_weight: ArrayLike | None = None, *, branches: ArrayLike | None = None
    ) -> Self:
        """Shrink some ``branches`` to a node each, by default the single edges between two forks; refit."""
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
        """Link leaves back to the graph where the data run on round a hole; refit.

        The data along a link must be at least ``min_density`` as dense as round the loop that it closes.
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
        """Fit ``n_graphs`` bootstrap samples with these settings, and give each branch its support.

        It is the Bayesian bootstrap: rows get exponential weights, so no sample loses a rare row or column.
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
