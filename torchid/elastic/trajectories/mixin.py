"""The methods that read a fitted principal graph as a trajectory."""

from typing import Any

import numpy as np
import scipy.sparse
import torch

from torchid.elastic.assignment import closeness, widen
from torchid.elastic.checks import check_indices
from torchid.elastic.trajectories.association import Placement
from torchid.elastic.trajectories.bins import Bins
from torchid.elastic.trajectories.lineages import (
    distinct_names,
    edge_fates,
    lineage_names,
    lineage_paths,
    path_edges,
    root_nodes,
)
from torchid.elastic.trajectories.trends import Trends, fit_trends
from torchid.inputs import ArrayLike, Output, as_labels, as_tensor, check_points, float_type
from torchid.memory import chunks

# For fates an edge is this many Gaussians in a row.
_KERNELS = 4


class TrajectoryMixin:
    """Roots, lineages, fates and trends, for a fitted graph."""

    def roots(self: Any, X: ArrayLike, cells: ArrayLike) -> Any:
        """The nodes at which some rows start, such as those of a class of stem cells.

        Rows at an end of the graph give its leaf, rows at two ends give both, and rows in the middle give
        their median node.

        Parameters
        ----------
        X : array-like of shape (points, features)
            All the rows.
        cells : array-like
            The starting rows, as a boolean mask or as row numbers.

        Returns
        -------
        array of shape (roots,)
            Nodes, to pass as ``root``.
        """
        owners, chosen = _host(self.nearest_node(X)), _host(cells).reshape(-1)
        if chosen.dtype != bool:
            chosen = np.isin(np.arange(len(owners)), check_indices(chosen, "cells", len(owners)))
        if chosen.shape != owners.shape or not chosen.any():
            raise ValueError(f"cells must pick at least one of the {len(owners)} rows of X.")
        return Output.like(X)(torch.from_numpy(root_nodes(self.adjacency(lengths=True), owners, chosen)))

    def _paths(self: Any, root: ArrayLike | None) -> list[np.ndarray]:
        graph = self.adjacency(lengths=True)
        given = _host(self.roots_ if root is None else root).reshape(-1)
        roots = np.unique(check_indices(given, "root", graph.shape[0]))
        nodes = self.nodes_
        if hasattr(self, "feature_names_in_"):
            import pandas as pd

            nodes = pd.DataFrame(_host(nodes), columns=self.feature_names_in_)
        return lineage_paths(graph, roots, _host(self.pseudotime(nodes, root)))

    def lineages(
        self: Any, root: ArrayLike | None = None, X: ArrayLike | None = None, labels: ArrayLike | None = None
    ) -> dict[str, Any]:
        """The paths from the root to each leaf. A cycle is one lineage that goes once round.

        Parameters
        ----------
        root : int or list of int, optional
            The node or nodes where time starts; by default ``roots_``.
        X : array-like of shape (points, features), optional
            The rows that ``labels`` describes.
        labels : array-like of shape (points,), optional
            Each row's class. A lineage is then named for the commonest class at its end.

        Returns
        -------
        dict
            Each lineage's nodes, in order, by its name. Without labels that is as in ``"0 to 17"``.
        """
        paths, output = self._paths(root), Output.like(self.nodes_)
        names: list[str | None] = [None] * len(paths)
        if labels is not None:
            if X is None:
                raise ValueError("labels name the rows of X, which was not given.")
            edge, times = _host(self.locate(X)[0]), _host(self.pseudotime(X, root))
            classes, codes = as_labels(labels, len(edge), torch.device("cpu"))
            names = lineage_names(path_edges(paths, _host(self.edges_)), edge, times, classes, codes.numpy())
        named = zip(distinct_names(paths, names), paths, strict=True)
        return {name: output(torch.from_numpy(path)) for name, path in named}

    def fate_probabilities(self: Any, X: ArrayLike, root: ArrayLike | None = None) -> Any:
        """The probability that each row belongs to each of the `lineages`.

        The data are taken as Gaussian noise about the graph, so a row near a fork may be on either branch.
        Before a fork, the rows divide as the fitted rows beyond it do.

        Parameters
        ----------
        X : array-like of shape (points, features)
            The rows. NaN marks a missing value.
        root : int or list of int, optional
            The node or nodes where time starts; by default ``roots_``.

        Returns
        -------
        array of shape (points, lineages)
            Each row sums to 1, or is all 0 in a piece of the graph that has no root.
        """
        points, edges = self._points(X), _host(self.edges_)
        skeleton = self._skeleton(points)
        # A node's rows are shared among its edges. A trace of mass keeps an empty edge possible.
        masses = (_host(self.masses_) / np.bincount(edges.ravel()))[edges].sum(1) + 1e-9
        fates = skeleton.nodes.new_tensor(edge_fates(path_edges(self._paths(root), edges), edges, masses))
        steps = fates.new_tensor((np.arange(_KERNELS) + 0.5) / _KERNELS)[:, None, None]
        centre, unit = skeleton.nodes.mean(0), float(skeleton.lengths.mean())
        kernels = ((skeleton.nodes[skeleton.ends[:, 0]] + steps * skeleton.spans - centre) / unit).flatten(
            0, 1
        )
        # The noise that can confuse two branches is that of the features in which the graph extends.
        extents, noise = _host(skeleton.spans.square().sum(0)), _host(self.residual_variances_)
        variance = max(np.average(noise, weights=extents + 1e-300) / unit**2, 1e-12)
        priors, fates = fates.new_tensor(np.log(masses)).repeat(_KERNELS), fates.repeat(_KERNELS, 1)
        parts = []
        for part in chunks(len(points), 24 * (len(kernels) + points.shape[1]), fates.device):
            offsets = (points[part].to(fates) - centre) / unit
            scores = (
                closeness(widen(offsets, bool(offsets.isnan().any())), kernels).mT / (2 * variance) + priors
            )
            found = scores.softmax(1) @ fates
            reached = fates.any(1)[scores.argmax(1), None]
            parts.append(torch.where(reached, found / found.sum(1, keepdim=True), 0.0))
        return Output.like(X)(torch.cat(parts).to(float_type(points.dtype)))

    def trends(
        self: Any,
        X: ArrayLike,
        values: ArrayLike | None = None,
        root: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        *,
        names: ArrayLike | None = None,
    ) -> Trends:
        """Smooth trends of many features, and tests of which change along a lineage or between branches.

        The p-values allow for the graph having been fitted to the same features, if ``X`` is those features
        or their principal components. Rows that `predict` leaves out, or that no root reaches, are not used.

        Parameters
        ----------
        X : array-like of shape (points, features)
            The rows, in the space of the fit.
        values : array-like or sparse matrix of shape (points, any), optional
            What to test, such as the log-normalised expression of all genes; by default ``X``. A sparse
            matrix stays sparse. In a dense one, NaN counts as the feature's mean.
        root : int or list of int, optional
            The node or nodes where time starts; by default ``roots_``.
        labels : array-like of shape (points,), optional
            Each row's class, to name the `lineages` by.
        names : array-like of shape (any,), optional
            The names of the columns of ``values``; by default those of a data frame, or else their numbers.

        Returns
        -------
        Trends
            The curves, and a ``table`` of effects, p-values and q-values.
        """
        points, edges = self._points(X), _host(self.edges_)
        matrix, columns = _named_matrix(X if values is None else values, names, len(points))
        lineages = self.lineages(root, X, labels)
        routes = path_edges([_host(path) for path in lineages.values()], edges)
        edge, position, times = map(_host, (*self.locate(X), self.pseudotime(X, root)))
        rows = np.flatnonzero(np.isfinite(times) & (_host(self.predict(X)) >= 0))
        if not len(rows):
            raise ValueError("No row of X lies on a part of the graph that the root reaches.")
        bins = Bins(edges, _host(self._skeleton().lengths), edge[rows], position[rows], times[rows])
        used = points[torch.from_numpy(rows).to(points.device)].to(float_type(points.dtype))
        placement = Placement(used, used - self._project(used))
        return fit_trends(matrix, columns, rows, bins, dict(zip(lineages, routes, strict=True)), placement)


def _named_matrix(values: Any, names: ArrayLike | None, n_rows: int) -> tuple[Any, np.ndarray]:
    """A tensor or a SciPy matrix of ``n_rows`` rows, and the names of its columns."""
    values = values.to_frame() if hasattr(values, "to_frame") else values
    names = getattr(values, "columns", None) if names is None else names
    values = values if scipy.sparse.issparse(values) else as_tensor(values, "values")
    if hasattr(values, "tocsr"):
        values = scipy.sparse.csc_array(values if scipy.sparse.issparse(values) else values.tocsr())
    else:
        values = values.detach()
        values = check_points(values[:, None] if values.ndim == 1 else values, allow_nan=True, name="values")
    if values.ndim != 2 or values.shape[0] != n_rows or not values.shape[1]:
        raise ValueError(f"values must have shape ({n_rows}, features), like X; got {tuple(values.shape)}.")
    columns = np.arange(values.shape[1]) if names is None else np.fromiter(names, object)
    if len(columns) != values.shape[1]:
        raise ValueError(f"names must name each of the {values.shape[1]} columns; got {len(columns)}.")
    return values, columns


def _host(values: ArrayLike) -> np.ndarray:
    return as_tensor(values).detach().cpu().numpy()
