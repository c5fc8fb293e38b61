"""The figures, as PNG files."""

import io
import warnings

import pandas as pd
from matplotlib.figure import Figure

from torchid.cli.fitting import Fits
from torchid.cli.preparation import Prepared, complete


def draw(data: Prepared, fits: Fits, points: pd.DataFrame) -> dict[str, bytes]:
    """An image for each fitted part."""
    images, X = {}, data.table.values[data.sample]
    for part, model in fits.models.items():
        if part == "quality":
            continue
        # A bare Figure needs no display, and leaves pyplot's state alone.
        figure, image = Figure(figsize=(7.5, 5.5)), io.BytesIO()
        ax = figure.add_subplot()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            if part == "dimension":
                model.plot(ax)
            elif part == "segments" and "map_x" in points:
                # On the map, so that the two figures can be compared.
                model.plot(points[["map_x", "map_y"]].to_numpy()[complete(data)[1]], ax=ax)
                ax.set(xlabel="map 1", ylabel="map 2")
            elif part == "segments":
                model.plot(complete(data)[0], ax=ax)
            elif part == "map":
                model.plot(X, data.classes, color="density" if data.classes is None else None, ax=ax)
            else:
                branches = points["branch"].to_numpy()[data.sample]
                model.plot(X, branches if data.classes is None else data.classes, ax=ax)
            figure.savefig(image, format="png", dpi=150, bbox_inches="tight")
        images[part] = image.getvalue()
    return images
