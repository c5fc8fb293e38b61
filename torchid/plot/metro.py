"""The metro map of a principal graph, with a pie of classes at each node."""

from typing import Any

import numpy as np
import torch
from matplotlib.collections import LineCollection, PatchCollection
from matplotlib.patches import Patch, Wedge
from scipy.spatial.distance import pdist

from torchid.inputs import ArrayLike, as_labels
from torchid.plot.common import axes, class_colors, literal, to_numpy

_INK = "0.35"
_NO_CLASS = (0.75, 0.75, 0.75, 1.0)


def metro_map(graph: Any, X: ArrayLike, labels: ArrayLike | None = None, ax: Any = None) -> Any:
    """Draw a fitted graph flat. Each node is a pie of the labels of the rows of ``X`` nearest to it.

    Areas are proportional to the numbers of rows, on the largest scale at which no two pies touch.
    """
    flat, edges = to_numpy(graph.metro_layout()), to_numpy(graph.edges_)
    owners = to_numpy(graph.nearest_node(X))
    classes, codes = [], np.full(len(owners), -1)
    if labels is not None:
        classes, index = as_labels(labels, len(owners), torch.device("cpu"))
        codes = index.numpy()
    # The last column, index -1, counts the rows without a class.
    counts = np.zeros((len(flat), len(classes) + 1))
    np.add.at(counts, (owners, codes), 1)
    colors = np.vstack([class_colors(len(classes)), _NO_CLASS])
    radii = _radii(flat, counts.sum(1))

    ax = axes(ax, (9, 7))
    ax.add_collection(LineCollection(flat[edges], colors=_INK, linewidths=2, zorder=1))
    ax.scatter(*flat.T, s=9, color=_INK, zorder=1)
    angles = 360 * np.c_[np.zeros(len(flat)), counts.cumsum(1)] / counts.sum(1, keepdims=True).clip(1)
    nodes, kinds = counts.nonzero()
    slices = [Wedge(flat[i], radii[i], *angles[i, j : j + 2]) for i, j in zip(nodes, kinds, strict=True)]
    ax.add_collection(PatchCollection(slices, facecolors=colors[kinds], linewidths=0, zorder=2))
    if classes:
        keys = [Patch(color=color) for color in colors[:-1]]
        ax.legend(keys, map(literal, classes), loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    ax.set_aspect("equal")
    ax.autoscale_view()
    ax.set_axis_off()
    return ax


def _radii(flat: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    radii = np.sqrt(sizes)
    if len(flat) == 1:
        return radii
    a, b = np.triu_indices(len(flat), 1)
    return 0.95 * radii / ((radii[a] + radii[b]) / pdist(flat)).max()
