"""Figures of principal graphs: over the data, their growth, and a feature along them."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import laplacian

from torchid.inputs import ArrayLike, check_points
from torchid.plot.common import axes, halo, literal, to_numpy
from torchid.plot.elastic import draw_graph, draw_lineages, principal_view, scatter

_LABEL_SIZE = (0.15, 0.04)  # as shares of the axes


def graph_on_pca(graph: Any, X: ArrayLike, labels: ArrayLike | None = None, ax: Any = None) -> Any:
    """The graph over the points, on their first two principal components.

    Parameters
    ----------
    graph : fitted principal graph
        Such as a `torchid.PrincipalTree`.
    X : array-like of shape (points, features)
        The data, with NaN for missing values.
    labels : array-like of shape (points,), optional
        Each row's class, or a quantity, which gets a colour bar.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes drawn on.

    Examples
    --------
    >>> import torchid
    >>> from sklearn.datasets import load_iris
    >>> X, species = load_iris(return_X_y=True)
    >>> tree = torchid.PrincipalTree(6, branching_penalty=0.01).fit(X)
    >>> from torchid.plot.graphs import graph_on_pca
    >>> graph_on_pca(tree, X, species).get_xlabel()
    'PC1 (92%)'
    """
    ax = principal_view(graph, X, labels, axes(ax, (7.5, 5.5)), 2, 1.6)
    ax.set_aspect("equal", adjustable="datalim")
    return ax


def graph_on_embedding(
    graph: Any,
    X: ArrayLike,
    embedding: ArrayLike,
    labels: ArrayLike | None = None,
    ax: Any = None,
    *,
    root: ArrayLike | None = None,
) -> Any:
    """The graph over any embedding of the rows, such as a UMAP.

    A node is drawn at the median of the rows nearest to it, and one without rows between its neighbours.

    Parameters
    ----------
    graph : fitted principal graph
        Such as a `torchid.PrincipalTree`.
    X : array-like of shape (points, features)
        The rows, in the space of the fit.
    embedding : array-like of shape (points, 2 or more)
        Their coordinates, of which the first two are drawn.
    labels : array-like of shape (points,), optional
        Each row's class, or a quantity, which gets a colour bar.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.
    root : int or list of int, optional
        Where time starts. It adds the root, the direction and number of each branch, and the lineages'
        names.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes drawn on.

    Examples
    --------
    >>> import torchid
    >>> from sklearn.datasets import load_iris
    >>> from torchid.plot.graphs import graph_on_embedding
    >>> X, species = load_iris(return_X_y=True)
    >>> tree = torchid.PrincipalTree(6, branching_penalty=0.01).fit(X)
    >>> len(graph_on_embedding(tree, X, X[:, 2:], species).get_legend().texts)
    3
    """
    owners, points = (
        to_numpy(graph.nearest_node(X)),
        to_numpy(check_points(embedding, name="embedding"))[:, :2],
    )
    if points.shape != (len(owners), 2):
        raise ValueError(f"embedding must have {len(owners)} rows and 2 or more columns; got {points.shape}.")
    links = laplacian(graph.adjacency()).toarray()
    flat = (
        pd.DataFrame(points, dtype=float)
        .groupby(owners)
        .median()
        .reindex(range(len(links)))
        .to_numpy(copy=True)
    )
    empty, centre = np.isnan(flat[:, 0]), points.mean(0)
    flat[empty] = centre - np.linalg.pinv(links[empty][:, empty]) @ links[empty][:, ~empty] @ (
        flat[~empty] - centre
    )
    ax = axes(ax, (7.5, 5.5))
    scatter(ax, points, labels)
    draw_graph(ax, graph, flat, "0.1", 3)
    if root is not None:
        draw_lineages(ax, graph, flat, root, X, labels)
    ax.set(xticks=[], yticks=[])
    return ax


def accuracy_complexity(graph: Any, ax: Any = None) -> Any:
    """Geometric complexity against the variance explained as the graph grew, with barcodes at new forks.

    Parameters
    ----------
    graph : fitted principal graph
        Such as a `torchid.PrincipalTree`.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes drawn on.

    Examples
    --------
    >>> import torchid
    >>> from sklearn.datasets import load_iris
    >>> X, species = load_iris(return_X_y=True)
    >>> tree = torchid.PrincipalTree(6, branching_penalty=0.01).fit(X)
    >>> from torchid.plot.graphs import accuracy_complexity
    >>> accuracy_complexity(tree).get_ylabel()
    'geometric complexity'
    """
    history, ax = graph.history_, axes(ax)
    x, y = np.array(history["variance_explained"]), np.array(history["geometric"])
    ax.plot(x, y, marker="o", markersize=4)
    forks = [barcode.split("||")[0] for barcode in history["barcode"]]
    places, labelled = np.column_stack([x / (np.ptp(x) or 1), y / (np.ptp(y) or 1)]), [0]
    for step, barcode in enumerate(history["barcode"]):
        clear = (np.abs(places[labelled] - places[step]) > _LABEL_SIZE).any(1).all()
        if clear and forks[step] != forks[labelled[-1]]:
            labelled.append(step)
            ax.annotate(barcode, (x[step], y[step]), (-6, 2), textcoords="offset points", ha="right", size=8)
    chosen = np.abs(np.array(history["n_nodes"]) - len(graph.nodes_)).argmin()
    ax.plot(x[chosen], y[chosen], "o", ms=11, fillstyle="none", label=f"{history['n_nodes'][chosen]} nodes")
    ax.set(xlabel="variance explained by the nodes", ylabel="geometric complexity")
    ax.legend(frameon=False, loc="upper left")
    return ax


def along_pseudotime(graph: Any, X: ArrayLike, values: ArrayLike, root: ArrayLike = 0, ax: Any = None) -> Any:
    """A quantity against pseudotime from ``root``, coloured by branch, with its trend on each lineage.

    Parameters
    ----------
    graph : fitted principal graph
        Such as a `torchid.PrincipalTree`.
    X : array-like of shape (points, features)
        The data, with NaN for missing values.
    values : array-like of shape (points,), int or str
        One number for each row of ``X``, or a column's number or name.
    root : int or list of int, default=0
        The node or nodes where time starts.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes drawn on.

    Examples
    --------
    >>> import torchid
    >>> from sklearn.datasets import load_iris
    >>> X, species = load_iris(return_X_y=True)
    >>> tree = torchid.PrincipalTree(6, branching_penalty=0.01).fit(X)
    >>> from torchid.plot.graphs import along_pseudotime
    >>> along_pseudotime(tree, X, 2, root=tree.leaves_[0]).get_ylabel()
    'feature 2'
    """
    name = getattr(values, "name", None) or "value"
    if isinstance(values, str):
        name, values = values, X[values]
    elif np.ndim(values) == 0:
        name, values = f"feature {values}", to_numpy(X)[:, values]
    times, branch, heights = to_numpy(graph.pseudotime(X, root)), to_numpy(graph.predict(X)), to_numpy(values)
    if heights.shape != times.shape:
        raise ValueError(f"values must have one entry for each of {len(times)} rows; got {heights.shape}.")
    known, ax = np.isfinite(heights + times) & (branch >= 0), axes(ax, (7.5, 4.5))
    scatter(ax, np.column_stack([times, heights])[known], branch[known])
    trends = graph.trends(X[known] if hasattr(X, "columns") else to_numpy(X)[known], heights[known], root)
    for curve in trends.curves[..., 0]:
        ax.plot(trends.time, curve, color="0.1", linewidth=2, path_effects=halo(4))
    if legend := ax.get_legend():
        legend.set_title("branch")
    ax.set(xlabel="pseudotime", ylabel=literal(name))
    return ax
