"""What the figures share: their Axes, colours for classes, and users' text."""

from typing import Any

import matplotlib as mpl
import numpy as np

from torchid.inputs import ArrayLike, as_tensor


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
    if n_classes <= 10:
        return mpl.colormaps["tab10"](np.arange(n_classes))
    colors = np.concatenate([mpl.colormaps[name](np.arange(20)) for name in ("tab20", "tab20b", "tab20c")])
    return colors[:n_classes] if n_classes <= 60 else mpl.colormaps["turbo"](np.linspace(0, 1, n_classes))
