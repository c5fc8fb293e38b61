"""Figures of principal graphs: over the data, their growth, and a feature along them."""

from typing import Any

import numpy as np
from scipy.special import softmax

from torchid.inputs import ArrayLike
from torchid.plot.common import axes, class_colors, halo, literal, to_numpy
from torchid.plot.elastic import principal_view, scatter

_CURVE_POINTS, _RIDGE = 30, 0.02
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
        Each row's class.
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


def along_pseudotime(graph: Any, X: ArrayLike, values: ArrayLike, root: int = 0, ax: Any = None) -> Any:
    """A quantity against pseudotime from ``root``, with a local linear fit for each branch.

    Parameters
    ----------
    graph : fitted principal graph
        Such as a `torchid.PrincipalTree`.
    X : array-like of shape (points, features)
        The data, with NaN for missing values.
    values : array-like of shape (points,), int or str
        One number for each row of ``X``, or a column's number or name.
    root : int, default=0
        The node where time starts.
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
    known = np.isfinite(heights) & (branch >= 0)
    times, branch, heights, ax = times[known], branch[known], heights[known], axes(ax, (7.5, 4.5))
    scatter(ax, np.column_stack([times, heights]), branch)
    present, bandwidth = np.unique(branch), np.ptp(times) / 30 or 1.0
    for label, color in zip(present, class_colors(len(present)), strict=True):
        t, y = times[branch == label], heights[branch == label]
        grid = np.linspace(t.min(), t.max(), _CURVE_POINTS)
        means = [_local_line((t - at) / bandwidth, y) for at in grid]
        ax.plot(grid, means, color=color, linewidth=2.5, path_effects=halo(4))
    ax.get_legend().set_title("branch")
    ax.set(xlabel=f"pseudotime from node {root}", ylabel=literal(name))
    return ax


def _local_line(offsets: np.ndarray, values: np.ndarray) -> float:
    """The value at 0 of a line fitted with Gaussian weights. A local mean would flatten a branch's ends."""
    weights = softmax(-(offsets**2) / 2)
    centre = weights @ offsets
    deviations = offsets - centre
    # The ridge keeps the line level where a few points alone would set its slope.
    slope = weights @ (deviations * values) / (weights @ deviations**2 + _RIDGE * (1 + centre**2))
    return weights @ values - slope * centre
