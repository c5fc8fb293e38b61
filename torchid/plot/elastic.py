"""What the figures of maps and graphs share: points by class, and a view along the principal axes."""

from typing import Any

import numpy as np

from torchid.elastic import ScaledData, principal_scores
from torchid.inputs import ArrayLike, as_tensor, check_points
from torchid.plot.common import class_codes, class_legend, to_numpy

_MAX_POINTS = 20_000


def scatter(ax: Any, points: np.ndarray, labels: ArrayLike | None, outlined: bool = False) -> None:
    """Draw ``(points, 2 or 3)`` positions, coloured by label. Of very many, a fixed sample is drawn."""
    classes, codes, colors = class_codes(labels, len(points))
    # A shuffled order keeps the last class from covering the others.
    shown = np.random.default_rng(0).permutation(len(points))[:_MAX_POINTS]
    size = np.clip(12_000 / len(shown), 1, 30)
    style = {"edgecolors": "white", "linewidths": size / 50} if outlined else {"linewidths": 0, "alpha": 0.7}
    ax.scatter(*points[shown].T, s=size, c=colors[codes[shown]], **style)
    class_legend(ax, classes, colors)


def principal_view(
    model: Any, X: ArrayLike, labels: ArrayLike | None, ax: Any, n_axes: int, width: float
) -> Any:
    """Draw the points and a fitted object's edges on the data's first principal components.

    A trimmed fit is shown without the far-out rows, beside which it would be a dot.
    """
    points = check_points(model.impute(X))
    cloud = ScaledData(points, robust=model.trimming_radius_ is not None)
    scores, directions, spreads = principal_scores(cloud, n_axes)
    nodes = to_numpy(cloud.encode(as_tensor(model.nodes_)) @ directions.mT) * cloud.scale
    scatter(ax, to_numpy(scores), labels)
    lines = segments(nodes, to_numpy(model.edges_))
    ax.plot(*lines.T, color="0.1", linewidth=width, marker="o", markersize=2.2 * width, zorder=3)
    for k, name in enumerate("xyz"[:n_axes]):
        ax.set(**{f"{name}label": f"PC{k + 1} ({float(spreads[k]) ** 2:.0%})"})
    return ax


def segments(nodes: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """The edges as one line, broken by NaN."""
    breaks = np.full_like(nodes[edges[:, :1]], np.nan)
    return np.concatenate([nodes[edges], breaks], 1).reshape(-1, nodes.shape[1])
