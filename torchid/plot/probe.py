"""The dimension of a network's layers against their depth."""

from itertools import takewhile
from typing import Any

from torchid.plot.common import axes, class_colors, literal

_MOST_TICKS = 40


def plot_profile(profile: Any, ax: Any = None) -> Any:
    """A line and an interval for each pooling; dashed after whitening. Hollow points have no plateau."""
    layers = list(dict.fromkeys(layer for results in profile.results.values() for layer in results))
    ax = axes(ax, (7.5, 4.8))
    hollow: list[Any] = []
    for (pooling, results), color in zip(
        profile.results.items(), class_colors(len(profile.results)), strict=True
    ):
        if not results:
            continue
        points = [(layers.index(layer), result) for layer, result in results.items()]
        ax.plot(
            *zip(*((x, r.dimension) for x, r in points), strict=True),
            "o-",
            color=color,
            label=literal(pooling),
        )
        ax.fill_between(
            *zip(*((x, *r.interval) for x, r in points), strict=True), color=color, alpha=0.15, linewidth=0
        )
        if white := [(x, float(r.whitened.dimension)) for x, r in points if r.whitened]:
            ax.plot(*zip(*white, strict=True), "--", color=color, label=f"{literal(pooling)}, whitened")
        hollow += [(x, r.dimension, color) for x, r in points if r.plateau is False]
    if hollow:
        depths, dimensions, colors = zip(*hollow, strict=True)
        ax.scatter(
            depths, dimensions, color="white", edgecolors=colors, zorder=3, label="no plateau over scales"
        )
    levels = zip(*(layer.split(".")[:-1] for layer in layers), strict=False)
    prefix = ".".join(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, levels))
    ticks = range(0, len(layers), -(-len(layers) // _MOST_TICKS))
    names = [literal(layers[tick].removeprefix(f"{prefix}.")) for tick in ticks]
    ax.set_xticks(
        ticks,
        names,
        **({"rotation": 50, "ha": "right", "rotation_mode": "anchor"} if len("".join(names)) > 50 else {}),
    )
    ax.set(
        xlabel=literal(f"layer of {prefix}" if prefix else "layer"),
        ylabel="intrinsic dimension",
        ylim=(0, None),
    )
    ax.legend(frameon=False)
    return ax
