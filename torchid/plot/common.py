"""What the figures share: their Axes, colours for classes, and users' text."""

from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
import torch
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke

from torchid.inputs import ArrayLike, as_labels, as_tensor

# Past this many classes colours are hard to tell apart, and past the second they run out.
DISTINCT_COLORS, _MOST_COLORS = 10, 60
_NO_CLASS = (0.6, 0.6, 0.6, 1.0)


def axes(ax: Any, size: tuple[float, float] = (6.4, 4.8), projection: str | None = None) -> Any:
    """The given Axes, or those of a new figure."""
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.figure(figsize=size, layout="constrained").add_subplot(projection=projection)


def to_numpy(values: ArrayLike) -> np.ndarray:
    """Numbers of any kind, from any device, as an array."""
    return as_tensor(values).detach().cpu().numpy()


def literal(text: object) -> str:
    """A user's text, escaped so that matplotlib does not read it as mathematics."""
    return str(text).replace("$", r"\$")


def class_colors(n_classes: int) -> np.ndarray:
    """``(classes, 4)`` distinct RGBA colours."""
    if n_classes <= DISTINCT_COLORS:
        return mpl.colormaps["tab10"](np.arange(n_classes))
    colors = np.concatenate([mpl.colormaps[name](np.arange(20)) for name in ("tab20", "tab20b", "tab20c")])
    spectrum = mpl.colormaps["turbo"](np.linspace(0, 1, n_classes))
    return colors[:n_classes] if n_classes <= _MOST_COLORS else spectrum


def class_codes(labels: ArrayLike | None, n_points: int) -> tuple[list[Any], np.ndarray, np.ndarray]:
    """The classes, each point's index into them, and their colours. Index -1 is grey, for no class."""
    classes, codes = as_labels([None] * n_points if labels is None else labels, n_points, torch.device("cpu"))
    return classes, codes.numpy(), np.vstack([class_colors(len(classes)), _NO_CLASS])


def class_legend(ax: Any, classes: list[Any], colors: np.ndarray) -> None:
    """A legend to the right of the Axes, unless the classes are so many that their colours repeat."""
    if 0 < len(classes) <= _MOST_COLORS:
        keys = [Line2D([], [], color=color, marker="o", linestyle="") for color in colors[: len(classes)]]
        place = {"loc": "center left", "bbox_to_anchor": (1.12 if ax.name == "3d" else 1, 0.5)}
        style = {"ncols": -(-len(classes) // 30), "fontsize": None if len(classes) <= DISTINCT_COLORS else 7}
        ax.legend(keys, map(literal, classes), frameon=False, **place, **style)


def halo(width: float) -> list[Any]:
    """Path effects that set a line or text off from what lies under it."""
    return [withStroke(linewidth=width, foreground="white")]


def quantities(labels: ArrayLike | None) -> np.ndarray | None:
    """The labels as floats, with NaN for what is not finite, if they are amounts rather than classes.

    Amounts are numbers with more distinct values than a legend holds, or than it tells apart if any is a
    fraction.
    """
    if labels is None or np.ndim(labels) != 1:
        return None
    values = pd.Series(to_numpy(labels) if isinstance(labels, torch.Tensor) else labels).infer_objects()
    if not pd.api.types.is_numeric_dtype(values):
        return None
    numbers = values.to_numpy(np.float64, na_value=np.nan)
    distinct = np.unique(numbers[np.isfinite(numbers)])
    many = len(distinct) > (DISTINCT_COLORS if (distinct % 1).any() else _MOST_COLORS)
    return np.where(np.isfinite(numbers), numbers, np.nan) if many else None


def color_bar(ax: Any, values: np.ndarray, labels: ArrayLike, n_points: int) -> Any:
    """Add a colour bar for the `quantities` of some labels, and return the function that gives colours."""
    if len(values) != n_points:
        raise ValueError(f"labels must have shape ({n_points},); got {values.shape}.")
    colors = mpl.colormaps["viridis"].with_extremes(bad=_NO_CLASS)
    scale = ScalarMappable(Normalize(np.nanmin(values), np.nanmax(values)), colors)
    ax.figure.colorbar(scale, ax=ax, label=literal(getattr(labels, "name", None) or ""), shrink=0.6)
    return scale.to_rgba
