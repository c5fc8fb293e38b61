"""The dimension of a network's layers against their depth, and heat maps that compare layers."""

from itertools import cycle, takewhile
from typing import Any

import numpy as np

from torchid.plot.common import axes, class_colors, literal

_MOST_TICKS = 40
# Up to this many layers a side, the cells of a heat map have room for their values.
_MOST_LABELLED = 13
_NO_PLATEAU = "no plateau over scales"
_MEASURES = {
    "overlap": "neighbourhood overlap",
    "imbalance": "information imbalance, row to column",
    "cka": "linear CKA",
}


def plot_profile(profile: Any, ax: Any = None, label: str | None = None) -> Any:
    """A line with error bars for each pooling's dimensions. A hollow point has no plateau over scales.

    Thin lines are the further estimators, such as TwoNN, and dashed ones the estimates after whitening.

    Parameters
    ----------
    profile : Profile
        The result of `torchid.probe`.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default in a new figure.
    label : str, optional
        The profile's name in the legend, to draw several on one Axes.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes.

    Examples
    --------
    >>> import torch, torchid
    >>> from torchid.plot.probe import plot_profile
    >>> plot_profile(torchid.probe(torch.nn.Linear(3, 8), torch.randn(200, 3))).get_ylabel()
    'intrinsic dimension'
    """
    layers = list(dict.fromkeys(layer for results in profile.results.values() for layer in results))
    ax = axes(ax, (9, 4.8))
    drawn = {pooling: results for pooling, results in profile.results.items() if results}
    colors = class_colors(len(ax.containers) + len(drawn))[len(ax.containers) :]
    for order, (pooling, by_layer) in enumerate(drawn.items()):
        # Poolings stand a little apart, so that their bars don't cover each other.
        shift, color = 0.2 * (order - (len(drawn) - 1) / 2) / len(drawn), colors[order]
        x, results = np.array([layers.index(layer) + shift for layer in by_layer]), list(by_layer.values())
        name = literal(pooling if label is None else label if len(drawn) == 1 else f"{label}, {pooling}")
        y, (low, high) = np.array([r.dimension for r in results]), np.array([r.interval for r in results]).T
        ax.plot(x, y, "o-", color=color, label=f"{name}: {literal(results[0].estimator)}")
        ax.errorbar(x, (low + high) / 2, (high - low) / 2, fmt="none", color=color, alpha=0.6, capsize=2)
        others = dict.fromkeys(other for result in results for other in result.others)
        for other, style in zip(others, cycle([":", "-.", (0, (1, 4)), (0, (6, 2, 1, 2, 1, 2))])):
            values = [r.others[other].dimension if other in r.others else np.nan for r in results]
            ax.plot(x, values, linestyle=style, lw=1.2, color=color, label=f"{name}: {literal(other)}")
        if any(result.whitened is not None for result in results):
            whitened = [np.nan if r.whitened is None else float(r.whitened.dimension) for r in results]
            ax.plot(x, whitened, "--", color=color, label=f"{name}: whitened")
        if hollow := [place for place, result in enumerate(results) if result.plateau is False]:
            ax.scatter(x[hollow], y[hollow], 16, color="white", linewidths=0, zorder=3)
    hollow_drawn = any(result.plateau is False for results in drawn.values() for result in results.values())
    if hollow_drawn and _NO_PLATEAU not in ax.get_legend_handles_labels()[1]:
        ax.scatter([], [], color="white", edgecolors="0.3", label=_NO_PLATEAU)
    # Of several profiles on one Axes, the deepest names the layers.
    if len(ax.containers) == len(drawn) or len(layers) > max(ax.get_xticks()):
        _name_ticks(ax.xaxis, layers)
    ax.set(ylabel="intrinsic dimension", ylim=(0, 1.05 * ax.dataLim.y1))
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return ax


def plot_comparison(frame: Any, ax: Any = None) -> Any:
    """A heat map of layers against layers, brighter where they are more alike.

    Parameters
    ----------
    frame : pandas.DataFrame
        The result of `torchid.nn.Profile.compare` or `torchid.metrics.compare`.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default in a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes.

    Examples
    --------
    >>> import torch, torchid
    >>> from torchid.plot.probe import plot_comparison
    >>> A = torch.randn(200, 4)
    >>> plot_comparison(torchid.metrics.compare([A, A.relu(), A.sin()])).images[0].get_array().shape
    (3, 3)
    """
    ax, values, measure = axes(ax, (6.4, 5.2)), frame.to_numpy(float), frame.attrs.get("measure", "")
    image = ax.imshow(
        values, cmap="viridis_r" if measure == "imbalance" else "viridis", vmin=0, aspect="auto"
    )
    ax.figure.colorbar(image, ax=ax, label=_MEASURES.get(measure, ""))
    if max(values.shape) <= _MOST_LABELLED:
        for (row, column), value in np.ndenumerate(values):
            ink = "black" if sum(image.to_rgba(value)[:2]) > 0.9 else "white"
            ax.text(
                column, row, f"{value:.2f}".removeprefix("0"), color=ink, size=8, ha="center", va="center"
            )
    _name_ticks(ax.xaxis, list(map(str, frame.columns)))
    _name_ticks(ax.yaxis, list(map(str, frame.index)))
    return ax


def _shortened(layers: list[str]) -> tuple[str, list[str]]:
    """The modules that hold all the layers, and the layers' names within those."""
    levels = zip(*(layer.split(".")[:-1] for layer in layers), strict=False)
    prefix = ".".join(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, levels))
    return prefix, [layer.removeprefix(f"{prefix}.") for layer in layers]


def _name_ticks(axis: Any, layers: list[str]) -> None:
    prefix, names = _shortened(layers)
    step = -(-len(layers) // _MOST_TICKS)
    crowded = axis.axis_name == "x" and len("".join(names[::step])) > 50
    slant = {"rotation": 50, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    axis.set_ticks(range(0, len(layers), step), list(map(literal, names[::step])), **slant)
    axis.set_label_text(literal(f"layer of {prefix}" if prefix else "layer"))
