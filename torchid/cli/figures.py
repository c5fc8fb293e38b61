"""The figures, as PNG files."""

import io
import warnings

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchid.cli.fitting import Fits, classes
from torchid.cli.preparation import Prepared


def draw(data: Prepared, fits: Fits, points: pd.DataFrame) -> dict[str, bytes]:
    """An image for each part that has something to show."""
    images = {}
    for part, plot in _PLOTS.items():
        # A saved fit's segments draw the points that they were fitted on.
        if (
            part not in fits.models
            or (part == "tree" and fits.graph is None)
            or (part == "segments" and fits.origin)
        ):
            continue
        # A bare Figure needs no display, and leaves pyplot's state alone.
        figure, image = Figure(figsize=(7.5, 5.5)), io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            plot(data, fits, points, figure.add_subplot())
            figure.savefig(
                image, format="png", dpi=110, bbox_inches="tight", pil_kwargs={"compress_level": 1}
            )
        images[part] = image.getvalue()
    return images


def _dimension(data: Prepared, fits: Fits, points: pd.DataFrame, ax: Axes) -> None:
    fits.models["dimension"].plot(ax)


def _segments(data: Prepared, fits: Fits, points: pd.DataFrame, ax: Axes) -> None:
    if "map_x" not in points:
        fits.models["segments"].plot(ax=ax)
        return
    # On the map, so that the two figures can be compared.
    fits.models["segments"].plot(points[["map_x", "map_y"]].to_numpy()[data.complete[0]], ax=ax)
    ax.set(xlabel="map 1", ylabel="map 2")


def _map(data: Prepared, fits: Fits, points: pd.DataFrame, ax: Axes) -> None:
    fits.models["map"].plot(data.flat[fits.few], classes(data, fits.few), ax=ax)


def _tree(data: Prepared, fits: Fits, points: pd.DataFrame, ax: Axes) -> None:
    labels = classes(data, fits.few)
    labels = points["branch"].to_numpy()[fits.few] if labels is None else labels
    fits.graph.plot(data.flat[fits.few], labels, ax=ax, root=fits.roots)


_PLOTS = {"dimension": _dimension, "segments": _segments, "map": _map, "tree": _tree}
