"""What the figures of maps and graphs share: points, lines, lineages, and the principal view."""

from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection

from torchid.elastic import ScaledData, principal_scores
from torchid.inputs import ArrayLike, as_tensor, check_points
from torchid.plot.common import class_codes, class_legend, color_bar, halo, literal, quantities, to_numpy

_MAX_POINTS = 20_000


def scatter(ax: Any, points: np.ndarray, labels: ArrayLike | None, outlined: bool = False) -> None:
    """Draw ``(points, 2 or 3)`` positions, coloured by label. Of very many, a fixed sample is drawn."""
    if (values := quantities(labels)) is not None:
        colors = color_bar(ax, values, labels, len(points))(values)
    else:
        classes, codes, palette = class_codes(labels, len(points))
        class_legend(ax, classes, palette)
        colors = palette[codes]
    # A shuffled order keeps the last class from covering the others.
    shown = np.random.default_rng(0).permutation(len(points))[:_MAX_POINTS]
    size = np.clip(20_000 / len(shown), 1.5, 30)
    style = {"edgecolors": "white", "linewidths": size / 50} if outlined else {"linewidths": 0, "alpha": 0.7}
    ax.scatter(*points[shown].T, s=size, c=colors[shown], **style)


def principal_view(
    model: Any, X: ArrayLike, labels: ArrayLike | None, ax: Any, n_axes: int, width: float
) -> Any:
    """Draw the points and a fitted object's edges on the data's first principal components.

    Far-out rows, beside which the fit would be a dot, are not shown.
    """
    points = check_points(model.impute(X))
    cloud = ScaledData(points, drop_far=True)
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


def draw_graph(ax: Any, graph: Any, flat: np.ndarray, color: str, zorder: float) -> None:
    """Draw a graph's edges between ``(nodes, 2)`` positions. Bridges over gaps in the data are dashed."""
    edges = to_numpy(graph.edges_)
    styles = np.where(to_numpy(getattr(graph, "bridges_", np.zeros(len(edges)))), "dashed", "solid").tolist()
    ax.add_collection(
        LineCollection(flat[edges], colors=color, linewidths=2, linestyles=styles, zorder=zorder)
    )
    ax.scatter(*flat.T, s=9, color=color, zorder=zorder)


def draw_lineages(ax: Any, graph: Any, flat: np.ndarray, root: ArrayLike, X: ArrayLike, labels: Any) -> None:
    """Mark the roots, the direction of time on each branch, and the lineages' names at their ends."""
    lineages = graph.lineages(root, X, labels if quantities(labels) is None else None)
    paths, style = [to_numpy(path) for path in lineages.values()], {"path_effects": halo(3), "zorder": 5}
    ends = {path[0]: (path[1], ["root"]) for path in paths}
    ax.scatter(*flat[list(ends)].T, s=160, marker="*", color="white", edgecolors="black", zorder=4)
    for name, path in zip(lineages, paths, strict=True):
        ends.setdefault(path[-1], (path[-2], []))[1].append(literal(name))
    for node, (before, names) in ends.items():
        heading = np.angle(complex(*(flat[node] - flat[before])))
        dx, dy = np.cos(heading), np.sin(heading)
        place = {
            "ha": ["right", "center", "left"][round(dx) + 1],
            "va": ["top", "center", "bottom"][round(dy) + 1],
        }
        text = "\n".join(names)
        ax.annotate(
            text, flat[node], (14 * dx, 14 * dy), textcoords="offset points", weight="bold", **place, **style
        )
    steps = {step for path in paths for step in pairwise(path.tolist())}
    for number, branch in enumerate(graph.branches_):
        middle = tuple(to_numpy(branch)[(len(branch) - 2) // 2 :][:2].tolist())
        tail, head = flat[list(middle if middle in steps else middle[::-1])]
        centre, side = (tail + head) / 2, np.exp(1j * np.angle(complex(*(head - tail)))) * 11j
        if middle in steps or middle[::-1] in steps:
            arrow = {"arrowstyle": "-|>", "color": "black", "mutation_scale": 18, "shrinkA": 0, "shrinkB": 0}
            ax.annotate("", centre + (head - tail) / 8, centre, arrowprops=arrow, zorder=4)
        place = {"ha": "center", "va": "center", "textcoords": "offset points"}
        ax.annotate(str(number), centre, (side.real, side.imag), size=8, **place, **style)
