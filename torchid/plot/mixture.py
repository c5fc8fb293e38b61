"""Figures of a fitted mixture: its segments, its points' dimensions, co-clustering, classes and traces."""

from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted

from torchid.elastic import ScaledData, principal_scores
from torchid.inputs import ArrayLike, as_labels, as_points, check_choice
from torchid.plot.common import axes, class_colors, literal, to_numpy

_MOST_POINTS, _MOST_RANKS, _MOST_PAIRED, _MOST_CLASSES = 50_000, 2000, 600, 60
_SURE = 0.8


def _spread(n_rows: int, most: int) -> np.ndarray:
    """At most ``most`` evenly spaced positions, with the first and the last."""
    return np.linspace(0, n_rows - 1, min(n_rows, most)).round().astype(int)


def _results(model: Any, *names: str) -> list[np.ndarray]:
    check_is_fitted(model, "labels_")
    return [to_numpy(getattr(model, name)) for name in names]


def _legend(model: Any, ax: Any) -> None:
    """Name the segments that hold a point, by their colours."""
    labels, dimensions = _results(model, "labels_", "dimensions_")
    colors = class_colors(len(dimensions))
    for segment, size in zip(*np.unique(labels, return_counts=True), strict=True):
        text = f"{segment}: d = {dimensions[segment]:.3g}, {size / len(labels):.0%}"
        ax.scatter([], [], s=30, color=colors[segment], label=text)
    ax.legend(title="Segment", fontsize="small")


def plot_segments(model: Any, X: ArrayLike | None = None, ax: Any = None) -> Any:
    """Draw the rows coloured by segment, paler where that has a probability below 0.8.

    Parameters
    ----------
    model : Hidalgo, BNPHidalgo or ParetoMixture
        A fitted mixture.
    X : array-like of shape (rows, coordinates), optional
        Any coordinates of the fitted rows, by default the data itself. Two columns are drawn as they are, and
        more on their principal plane.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.

    Examples
    --------
    >>> import torchid
    >>> from torchid.plot.mixture import plot_segments
    >>> X, truth = torchid.datasets.gaussian_mixture(60, (1, 4), offset=3.0, random_state=0)
    >>> model = torchid.Hidalgo(2, random_state=0).fit(X)
    >>> plot_segments(model).get_xlabel()
    'PC 1'
    """
    labels, probabilities = _results(model, "labels_", "probabilities_")
    rows = np.random.default_rng(0).permutation(len(labels))[:_MOST_POINTS]
    if X is None:
        data = model._data
        if getattr(data.points, "graph", False):
            raise ValueError("A neighbour graph has no coordinates: pass any of the fitted rows' as X.")
        if len(data.points) < len(data.statistics):
            raise ValueError("After a fit over a process group, pass this rank's rows as X.")
        points = data.points[data.inverse[rows].to(data.points.device)]
        # On the principal plane of raw angles, a state would be torn apart at the seam.
        points = data.space.unroll(points)
    elif len(points := as_points(X)) == len(labels):
        points = points[rows]
    else:
        raise ValueError(f"X must have the {len(labels)} rows that were fitted; got {len(points)}.")
    ax = axes(ax)
    if points.shape[1] > 2:
        points = principal_scores(ScaledData(points), 2)[0]
        ax.set(xlabel="PC 1", ylabel="PC 2")
    coordinates = to_numpy(points)
    heights = coordinates[:, 1] if coordinates.shape[1] > 1 else to_numpy(model.local_dimension_)[rows]
    colors = class_colors(probabilities.shape[1])[labels[rows]]
    colors[probabilities[rows].max(1) < _SURE, 3] = 0.3
    size = np.clip(20_000 / len(rows), 1, 25)
    ax.scatter(coordinates[:, 0], heights, s=size, c=colors, linewidths=0, rasterized=len(rows) > 5000)
    _legend(model, ax)
    return ax


def plot_dimensions(model: Any, ax: Any = None) -> Any:
    """Draw the rows' local dimensions in rising order, with their intervals.

    Parameters
    ----------
    model : Hidalgo, BNPHidalgo or ParetoMixture
        A fitted mixture.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.

    Examples
    --------
    >>> import torchid
    >>> from torchid.plot.mixture import plot_dimensions
    >>> X, truth = torchid.datasets.gaussian_mixture(60, (1, 4), offset=3.0, random_state=0)
    >>> model = torchid.Hidalgo(2, random_state=0).fit(X)
    >>> plot_dimensions(model).get_ylabel()
    'Intrinsic dimension'
    """
    labels, dimensions, segments = _results(model, "labels_", "local_dimension_", "dimensions_")
    ax, ranks = axes(ax), _spread(len(labels), _MOST_RANKS)
    rows = dimensions.argsort(kind="stable")[ranks]
    colors = class_colors(len(segments))[labels[rows]]
    ax.vlines(ranks, *to_numpy(model.local_interval_)[rows].T, colors=colors * 0.35 + 0.65, linewidths=1)
    ax.scatter(ranks, dimensions[rows], s=6, c=colors, linewidths=0, zorder=3)
    ax.set(
        xlabel="Points, by local dimension", ylabel="Intrinsic dimension", ylim=(0, ax.get_ylim()[1] * 1.05)
    )
    _legend(model, ax)
    return ax


def plot_coclustering(model: Any, rows: ArrayLike | None = None, ax: Any = None) -> Any:
    """Draw the probability that two rows share a component.

    Parameters
    ----------
    model : Hidalgo or BNPHidalgo
        A fitted mixture.
    rows : array-like of int or bool, optional
        The rows to show; by default up to 600, ordered by their groups.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.

    Examples
    --------
    >>> import torchid
    >>> from torchid.plot.mixture import plot_coclustering
    >>> X, truth = torchid.datasets.gaussian_mixture(60, (1, 4), offset=3.0, random_state=0)
    >>> model = torchid.Hidalgo(2, random_state=0).fit(X)
    >>> plot_coclustering(model).images[0].get_array().shape
    (120, 120)
    """
    labels, probabilities = _results(model, "labels_", "probabilities_")
    if rows is None:
        order = np.lexsort([-probabilities.max(1), to_numpy(getattr(model, "partition_", labels)), labels])
        rows = order[_spread(len(order), _MOST_PAIRED)]
    ax = axes(ax)
    image = ax.imshow(
        to_numpy(model.coclustering(rows)), vmin=0, vmax=1, cmap="Blues", interpolation="nearest"
    )
    ax.figure.colorbar(image, ax=ax, label="Probability of sharing a component")
    ax.set(xlabel="Points", ylabel="Points")
    return ax


def plot_classes(model: Any, labels: ArrayLike, ax: Any = None) -> Any:
    """Draw each class's local dimensions, as a box over its rows.

    Parameters
    ----------
    model : Hidalgo, BNPHidalgo or ParetoMixture
        A fitted mixture.
    labels : array-like of shape (rows,)
        Each row's class, of at most 60.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.

    Examples
    --------
    >>> import torchid
    >>> from torchid.plot.mixture import plot_classes
    >>> X, truth = torchid.datasets.gaussian_mixture(60, (1, 4), offset=3.0, random_state=0)
    >>> model = torchid.Hidalgo(2, random_state=0).fit(X)
    >>> len(plot_classes(model, truth).get_xticks())
    2
    """
    segments, dimensions, levels = _results(model, "labels_", "local_dimension_", "dimensions_")
    classes, index = as_labels(labels, len(dimensions), torch.device("cpu"))
    if not 0 < len(classes) <= _MOST_CLASSES:
        raise ValueError(f"A figure can show 1 to {_MOST_CLASSES} classes; got {len(classes)}.")
    ax, codes, rng = axes(ax), index.numpy(), np.random.default_rng(0)
    rows = rng.permutation((codes >= 0).nonzero()[0])[: _MOST_POINTS // 10]
    positions = codes[rows] + rng.uniform(-0.3, 0.3, len(rows))
    ax.scatter(positions, dimensions[rows], s=8, c=class_colors(len(levels))[segments[rows]], linewidths=0)
    groups = [dimensions[codes == code] for code in range(len(classes))]
    ax.boxplot(
        groups, positions=range(len(classes)), widths=0.7, showfliers=False, medianprops={"color": "black"}
    )
    names = [literal(name) for name in classes]
    ax.set_xticks(range(len(classes)), names, rotation=90 if sum(map(len, names)) > 60 else 0)
    ax.set(ylabel="Intrinsic dimension", ylim=(0, 1.15 * dimensions.max()))
    _legend(model, ax)
    return ax


def plot_traces(model: Any, ax: Any = None, *, name: str = "dimensions") -> Any:
    """Draw every chain's trace, coloured by segment, or by chain if it has no segments.

    Parameters
    ----------
    model : Hidalgo or BNPHidalgo
        A fitted mixture.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.
    name : str, default="dimensions"
        The key of the trace in ``draws_``, or else in a `BNPHidalgo`'s ``group_draws_``.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.

    Examples
    --------
    >>> import torchid
    >>> from torchid.plot.mixture import plot_traces
    >>> X, truth = torchid.datasets.gaussian_mixture(60, (1, 4), offset=3.0, random_state=0)
    >>> model = torchid.Hidalgo(2, random_state=0).fit(X)
    >>> plot_traces(model, name="weights").get_ylabel()
    'Weights'
    """
    check_is_fitted(model, "draws_")
    traces = getattr(model, "group_draws_", {}) | model.draws_
    check_choice(name, "name", traces)
    ax, trace = axes(ax), to_numpy(traces[name])
    draws = _spread(trace.shape[1], _MOST_RANKS)
    lines = trace.transpose(2, 1, 0) if trace.ndim == 3 else trace
    for line, color in zip(lines, class_colors(len(lines)), strict=True):
        ax.plot(draws, line[draws], color=color, linewidth=0.6, alpha=0.7)
    worst = to_numpy((getattr(model, "group_rhat_", {}) | model.rhat_)[name]).max()
    ax.set(xlabel="Draw", ylabel=name.replace("_", " ").capitalize(), title=f"R-hat at most {worst:.3f}")
    return ax
