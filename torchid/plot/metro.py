"""The metro map of a principal graph, with a pie of classes at each node."""

from typing import Any

import numpy as np
import torch
from matplotlib.collections import LineCollection, PatchCollection
from matplotlib.patches import Patch, Wedge
from matplotlib.patheffects import withStroke
from scipy.spatial.distance import pdist

from torchid.inputs import ArrayLike, as_labels
from torchid.plot.common import axes, class_colors, literal, to_numpy

_INK = "0.35"
_NO_CLASS = (0.75, 0.75, 0.75, 1.0)
# Past this many classes colours are hard to tell apart, and past the second they repeat.
_DISTINCT_COLORS, _MOST_IN_LEGEND = 10, 60
_NAMED_SHARE = 0.2
_FONT_POINTS, _LONGEST_NAME = 7, 24


def metro_map(graph: Any, X: ArrayLike, labels: ArrayLike | None = None, ax: Any = None) -> Any:
    """Draw a fitted graph flat. Each node is a pie of the labels of the rows of ``X`` nearest to it.

    Areas are proportional to the numbers of rows, on the largest scale at which no two pies touch. With more
    than ten classes, the main ones of each pie are named beside it.
    """
    flat, edges = to_numpy(graph.metro_layout()), to_numpy(graph.edges_)
    owners = to_numpy(graph.nearest_node(X))
    classes: list[Any] = []
    codes = np.full(len(owners), -1)
    if labels is not None:
        classes, index = as_labels(labels, len(owners), torch.device("cpu"))
        codes = index.numpy()
    # The last column, index -1, counts the rows without a class.
    counts = np.zeros((len(flat), len(classes) + 1))
    np.add.at(counts, (owners, codes), 1)
    colors = np.vstack([class_colors(len(classes)), _NO_CLASS])
    radii = _radii(flat, counts.sum(1))

    ax = axes(ax, (10, 8))
    ax.add_collection(LineCollection(flat[edges], colors=_INK, linewidths=2, zorder=1))
    ax.scatter(*flat.T, s=9, color=_INK, zorder=1)
    angles = 360 * np.c_[np.zeros(len(flat)), counts.cumsum(1)] / counts.sum(1, keepdims=True).clip(1)
    nodes, kinds = counts.nonzero()
    slices = [Wedge(flat[i], radii[i], *angles[i, j : j + 2]) for i, j in zip(nodes, kinds, strict=True)]
    ax.add_collection(PatchCollection(slices, facecolors=colors[kinds], linewidths=0, zorder=2))
    ax.set_aspect("equal")
    ax.set_axis_off()
    ax.margins(0.1 if len(classes) > _DISTINCT_COLORS else 0.02)
    if 0 < len(classes) <= _MOST_IN_LEGEND:
        keys = [Patch(color=color) for color in colors[:-1]]
        style = (
            {"fontsize": _FONT_POINTS, "ncols": -(-len(classes) // 40)}
            if len(classes) > _DISTINCT_COLORS
            else {}
        )
        ax.legend(
            keys, map(literal, classes), loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, **style
        )
    if len(classes) > _DISTINCT_COLORS:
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
    outwards, halo = flat - flat.mean(0), [withStroke(linewidth=2, foreground="white")]
    for node in np.argsort(-radii):
        if not names[node]:
            continue
        half = font * np.array([0.36 * max(map(len, names[node])), 0.62 * len(names[node])])
        places = flat[node] + (radii[node] + font / 4) * sides + half * (2 * sides).clip(-1, 1)
        covered = (half + halves - np.abs(places[:, None] - centres)).clip(0, 2 * np.minimum(half, halves))
        best = np.lexsort((-sides @ outwards[node], covered.prod(-1).sum(1)))[0]
        text = literal("\n".join(names[node]))
        ax.text(
            *places[best],
            text,
            size=_FONT_POINTS,
            ha="center",
            va="center",
            path_effects=halo,
            in_layout=False,
        )
        centres, halves = np.vstack([centres, places[best]]), np.vstack([halves, half])


def _radii(flat: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    radii = np.sqrt(sizes)
    if len(flat) == 1:
        return radii
    a, b = np.triu_indices(len(flat), 1)
    return 0.95 * radii / ((radii[a] + radii[b]) / pdist(flat)).max()
