"""The metro map of a principal graph, with a pie of classes at each node."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.collections import PatchCollection
from matplotlib.patches import Wedge
from scipy.spatial.distance import pdist

from torchid.inputs import ArrayLike
from torchid.plot.common import (
    DISTINCT_COLORS,
    axes,
    class_codes,
    class_legend,
    color_bar,
    halo,
    literal,
    quantities,
    to_numpy,
)
from torchid.plot.elastic import draw_graph, draw_lineages

_INK = "0.35"
_NAMED_SHARE = 0.2
_FONT_POINTS, _LONGEST_NAME = 7, 24


def metro_map(
    graph: Any,
    X: ArrayLike,
    labels: ArrayLike | None = None,
    ax: Any = None,
    *,
    root: ArrayLike | None = None,
) -> Any:
    """Draw a fitted graph flat. Each node is a pie of the labels of the rows of ``X`` nearest to it.

    Areas are proportional to the numbers of rows, on the largest scale at which no two pies touch. With more
    than ten classes, the main ones of each pie are named beside it. A quantity colours each node by its mean.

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
    >>> X, species = load_iris(return_X_y=True)
    >>> tree = torchid.PrincipalTree(6, branching_penalty=0.01).fit(X)
    >>> from torchid.plot.metro import metro_map
    >>> len(metro_map(tree, X, species).get_legend().texts)
    3
    """
    flat, edges = to_numpy(graph.metro_layout()), to_numpy(graph.edges_)
    owners = to_numpy(graph.nearest_node(X))
    ax, values = axes(ax, (10, 8)), quantities(labels)
    classes, codes, colors = class_codes(labels if values is None else None, len(owners))
    # The last column, index -1, counts the rows without a class.
    counts = np.zeros((len(flat), len(classes) + 1))
    np.add.at(counts, (owners, codes), 1)
    radii, (nodes, kinds) = _radii(flat, counts.sum(1)), counts.nonzero()
    fills = colors[kinds]
    if values is not None:
        fills = color_bar(ax, values, labels, len(owners))(
            pd.Series(values).groupby(owners).mean().to_numpy()
        )

    draw_graph(ax, graph, flat, _INK, 1)
    angles = 360 * np.c_[np.zeros(len(flat)), counts.cumsum(1)] / counts.sum(1, keepdims=True).clip(1)
    slices = [Wedge(flat[i], radii[i], *angles[i, j : j + 2]) for i, j in zip(nodes, kinds, strict=True)]
    ax.add_collection(PatchCollection(slices, facecolors=fills, linewidths=0, zorder=2))
    if root is not None:
        draw_lineages(ax, graph, flat, root, X, labels)
    ax.set_aspect("equal")
    ax.set_axis_off()
    ax.margins(0.14 if len(classes) > DISTINCT_COLORS or root is not None else 0.02)
    class_legend(ax, classes, colors)
    if len(classes) > DISTINCT_COLORS:
        main = [
            [j for j in np.argsort(-row[:-1]) if row[j] >= max(1, _NAMED_SHARE * row.sum())] for row in counts
        ]
        _name_pies(ax, flat, edges, radii, [[str(classes[j])[:_LONGEST_NAME] for j in row] for row in main])
    return ax


def _name_pies(
    ax: Any, flat: np.ndarray, edges: np.ndarray, radii: np.ndarray, names: list[list[str]]
) -> None:
    """Write each pie's names on the side where they cover the least of lines, pies and earlier names."""
    ax.figure.draw_without_rendering()  # settles the size of the Axes, and so that of a letter on them
    font = _FONT_POINTS / 72 * ax.figure.dpi * np.ptp(ax.get_xlim()) / ax.bbox.width
    on_lines = np.linspace(flat[edges[:, 0]], flat[edges[:, 1]], 12).reshape(-1, 2)
    centres = np.vstack([flat, on_lines])
    halves = np.r_[radii, np.full(len(on_lines), font / 5)][:, None] * [1, 1]
    turns = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    sides = np.c_[np.cos(turns), np.sin(turns)]
    outwards, style = flat - flat.mean(0), {"size": _FONT_POINTS, "path_effects": halo(2)}
    for node in np.argsort(-radii):
        if not names[node]:
            continue
        half = font * np.array([0.36 * max(map(len, names[node])), 0.62 * len(names[node])])
        places = flat[node] + (radii[node] + font / 4) * sides + half * (2 * sides).clip(-1, 1)
        covered = (half + halves - np.abs(places[:, None] - centres)).clip(0, 2 * np.minimum(half, halves))
        best = np.lexsort((-sides @ outwards[node], covered.prod(-1).sum(1)))[0]
        text = literal("\n".join(names[node]))
        ax.text(*places[best], text, ha="center", va="center", in_layout=False, **style)
        centres, halves = np.vstack([centres, places[best]]), np.vstack([halves, half])


def _radii(flat: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    radii = np.sqrt(sizes)
    if len(flat) == 1:
        return radii
    a, b = np.triu_indices(len(flat), 1)
    return 0.95 * radii / ((radii[a] + radii[b]) / pdist(flat)).max()
