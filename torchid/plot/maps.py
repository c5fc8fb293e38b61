"""Figures of elastic maps: the flat map with a colouring, and the net among the data."""

from functools import partial
from typing import Any

import numpy as np

from torchid.elastic.maps import ElasticMap, Lattice, colorings
from torchid.inputs import ArrayLike
from torchid.plot.common import axes, class_colors, literal, to_numpy
from torchid.plot.elastic import principal_view, scatter, segments

_RESOLUTION = 60


def flat_map(
    emap: ElasticMap,
    X: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    color: Any = None,
    *,
    uncertainty: bool = False,
    k: int = 5,
    ax: Any = None,
) -> Any:
    """The map laid flat, with the rows of ``X`` coloured by ``labels`` over a colouring.

    A sphere is drawn by longitude and latitude, a volume by its middle slice, and a curve as a strip whose
    height is the distance from it, up to twice the trimming radius.

    Parameters
    ----------
    emap : ElasticMap
        A fitted map.
    X : array-like of shape (points, features), optional
        The rows to draw.
    labels : array-like of shape (points,), optional
        Each row's class, or a quantity, which gets a colour bar.
    color : str, int, callable or array-like, optional
        ``"density"``; ``"classes"``, from the labels; a feature's number or name; a function of
        ``(points, features)`` positions; or one value for each row of ``X``.
    uncertainty : bool, default=False
        For classes or values, show how much the nearest rows disagree.
    k : int, default=5
        The number of rows that decide each place's value.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes drawn on.

    Examples
    --------
    >>> import torchid
    >>> from sklearn.datasets import load_iris
    >>> X, species = load_iris(return_X_y=True)
    >>> emap = torchid.ElasticMap((4, 3)).fit(X)
    >>> from torchid.plot.maps import flat_map
    >>> flat_map(emap, X, species, "density").get_xlabel()
    'map 1'
    """
    lattice, ax = emap.lattice_, axes(ax, (7.5, 6))
    nodes = _flatten(lattice, lattice.coordinates)
    points = nodes[:0] if X is None else _flatten(lattice, to_numpy(emap.transform(X)))
    curve = lattice.coordinates.shape[1] == 1
    if curve and X is not None:
        points[:, 1] = to_numpy(emap.distance(X)).clip(max=2 * (emap.trimming_radius_ or np.inf))
    both = np.concatenate([nodes, points])
    low, high = both.min(0), np.maximum(both.max(0), both.min(0) + (np.ptp(both, axis=0) == 0))
    margin, names = 0.02 * (high - low), ("map 1", "distance" if curve else "map 2")
    if lattice.topology == "sphere":
        low, high, margin, names = np.array([-180, -90]), np.array([180, 90]), 0, ("longitude", "latitude")
    if color is not None:
        x, y = np.meshgrid(*np.linspace(low - margin, high + margin, _RESOLUTION).T)
        coloring, name = _coloring(emap, X, labels, color, k, _unflatten(lattice, x.ravel(), y.ravel()))
        _paint(ax, x, y, coloring, name, uncertainty)

    # An edge across a seam would run over the whole picture.
    spans, extent = np.abs(np.subtract(*nodes[lattice.edges.T])), np.ptp(nodes, axis=0)
    inside = (spans <= extent / 2).all(1) | (not any(lattice.closed) and lattice.topology != "sphere")
    ax.plot(*segments(nodes, lattice.edges[inside]).T, color="0.5", linewidth=0.4, alpha=0.6, zorder=0.9)
    if X is not None:
        scatter(ax, points, labels, outlined=color is not None)
    ax.set(xlabel=names[0], ylabel=names[1], aspect="auto" if curve else "equal")
    return ax


def net(emap: ElasticMap, X: ArrayLike, labels: ArrayLike | None = None, ax: Any = None) -> Any:
    """The map's edges among the points, on their first three principal components. ``ax`` must be 3-D.

    Parameters
    ----------
    emap : ElasticMap
        A fitted map.
    X : array-like of shape (points, features)
        The data, with NaN for missing values.
    labels : array-like of shape (points,), optional
        Each row's class, or a quantity, which gets a colour bar.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes drawn on.

    Examples
    --------
    >>> import torchid
    >>> from sklearn.datasets import load_iris
    >>> X, species = load_iris(return_X_y=True)
    >>> emap = torchid.ElasticMap((4, 3)).fit(X)
    >>> from torchid.plot.maps import net
    >>> net(emap, X, species).get_zlabel()
    'PC3 (2%)'
    """
    return principal_view(emap, X, labels, axes(ax, (7.5, 6), "3d"), 3, 0.7)


def _flatten(lattice: Lattice, coordinates: np.ndarray) -> np.ndarray:
    if lattice.topology == "sphere":
        x, y, z = coordinates.T
        return np.degrees(np.column_stack([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))]))
    return np.pad(coordinates, ((0, 0), (0, 1)))[:, :2]


def _unflatten(lattice: Lattice, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if lattice.topology == "sphere":
        x, y = np.radians(x), np.radians(y)
        return np.column_stack([np.cos(y) * np.cos(x), np.cos(y) * np.sin(x), np.sin(y)])
    coordinates = np.tile(lattice.coordinates.mean(0), (len(x), 1))
    coordinates[:, :2] = np.column_stack([x, y])[:, : coordinates.shape[1]]
    return coordinates


def _coloring(
    emap: ElasticMap, X: ArrayLike | None, labels: ArrayLike | None, color: Any, k: int, at: np.ndarray
) -> tuple[colorings.Coloring, str]:
    """The colouring that ``color`` asks for, and its name."""
    keyword = color if isinstance(color, str) and color in ("density", "classes") else None
    if callable(color):
        return colorings.by_function(emap, color, at), "value"
    if np.ndim(color) == 0 and not keyword:
        return colorings.by_feature(emap, color, at), color if isinstance(color, str) else f"feature {color}"
    if X is None or (keyword == "classes" and labels is None):
        raise ValueError('Colouring by density or by values needs X, and by "classes" also the labels.')
    if keyword == "density":
        return colorings.by_density(emap, X, at=at), "density"
    if keyword == "classes":
        return colorings.by_classes(emap, X, labels, k, at), "class"
    return colorings.by_values(emap, X, color, k, at), "value"


def _paint(
    ax: Any, x: np.ndarray, y: np.ndarray, coloring: colorings.Coloring, name: str, uncertainty: bool
) -> None:
    if uncertainty and coloring.uncertainty is None:
        raise ValueError("Only a colouring by classes or by values at the points has an uncertainty.")
    paint = partial(ax.pcolormesh, x, y, zorder=0, rasterized=True)
    if coloring.classes is not None and not uncertainty:
        # A class fades to white where its neighbours disagree.
        strength = 0.45 * (1 - coloring.uncertainty[:, None])
        colors = 1 - strength * (1 - class_colors(len(coloring.classes))[coloring.values])
        paint(colors.clip(0, 1).reshape(*x.shape, 4))
        return
    values = coloring.uncertainty if uncertainty else coloring.values
    cmap = "Greys" if uncertainty or name == "density" else "cividis"
    mesh = paint(values.reshape(x.shape), shading="gouraud", cmap=cmap)
    label = f"uncertainty of the {name}" if uncertainty else literal(name)
    ax.figure.colorbar(mesh, ax=ax, label=label, location="bottom", shrink=0.6, aspect=30)
