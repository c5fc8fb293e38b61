"""The dimension of a network's layers against their depth."""

from itertools import takewhile
from typing import Any

from torchid.plot.common import axes, class_colors, literal

_MOST_TICKS = 40


def plot_profile(profile: Any, ax: Any = None) -> Any:
    """A line and bars for each pooling's dimensions and intervals, with hollow points without a plateau.

    Dotted lines are the uncorrected estimates at the finest scale, and dashed ones those after whitening.

    Parameters
    ----------
    profile : Profile
        The result of `torchid.probe`.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default in a new figure.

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
    hollow: list[Any] = []
    drawn = {literal(pooling): results for pooling, results in profile.results.items() if results}
    for order, (name, by_layer) in enumerate(drawn.items()):
        # Poolings stand a little apart, so that their bars don't cover each other.
        shift, color = 0.2 * (order - (len(drawn) - 1) / 2) / len(drawn), class_colors(len(drawn))[order]
        x, results = [layers.index(layer) + shift for layer in by_layer], list(by_layer.values())
        ax.plot(x, [r.dimension for r in results], "o-", color=color, label=name)
        ax.vlines(x, *zip(*(r.interval for r in results), strict=True), color=color, alpha=0.3)
        if results[0].scales is not None:
            ax.plot(x, [r.finest for r in results], ":", color=color, label=f"{name}, finest scale")
        if results[0].whitened is not None:
            whitened = [float(r.whitened.dimension) for r in results]
            ax.plot(x, whitened, "--", color=color, label=f"{name}, whitened")
        hollow += [(at, r.dimension, color) for at, r in zip(x, results, strict=True) if r.plateau is False]
    # One very wide interval must not flatten the lines.
    top = min(ax.get_ylim()[1], 1.5 * max(max(line.get_ydata()) for line in ax.lines))
    if hollow:
        depths, dimensions, colors = zip(*hollow, strict=True)
        ax.scatter(
            depths, dimensions, color="white", edgecolors=colors, zorder=3, label="no plateau over scales"
        )
    levels = zip(*(layer.split(".")[:-1] for layer in layers), strict=False)
    prefix = ".".join(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, levels))
    ticks = range(0, len(layers), -(-len(layers) // _MOST_TICKS))
    names = [literal(layers[tick].removeprefix(f"{prefix}.")) for tick in ticks]
    slant = {"rotation": 50, "ha": "right", "rotation_mode": "anchor"} if len("".join(names)) > 50 else {}
    ax.set_xticks(ticks, names, **slant)
    ax.set_xlabel(literal(f"layer of {prefix}" if prefix else "layer"))
    ax.set(ylabel="intrinsic dimension", ylim=(0, top))
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return ax
