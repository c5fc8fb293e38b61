"""Colourings: functions of the data's space, or of the data, read off along a fitted map.

Each is evaluated ``at`` some ``(places, axes)`` map coordinates, by default those of the nodes.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchid.elastic.maps.elastic_map import ElasticMap
from torchid.inputs import ArrayLike, Output, as_labels, as_points, as_tensor, check_count, check_number
from torchid.memory import budget, chunks
from torchid.neighbors import search
from torchid.state import Storable


@dataclass
class Coloring(Storable):
    """Values at some places of a map.

    Attributes
    ----------
    values : array of shape (places,)
        Numbers, or indices into ``classes``.
    uncertainty : array of shape (places,) or None
        How much the nearest rows disagree, where they decide the values.
    classes : list or None
        The classes of a colouring by classes.

    Examples
    --------
    >>> from torchid.elastic.maps import Coloring
    >>> Coloring([1, 0], classes=["a", "b"]).classes
    ['a', 'b']
    """

    values: Any
    uncertainty: Any = None
    classes: list[Any] | None = None


def _places(emap: ElasticMap, at: ArrayLike | None) -> tuple[Tensor, Output]:
    check_is_fitted(emap, "nodes_")
    at = emap.coordinates_ if at is None else at
    return as_points(at, name="at").double(), Output.like(at)


def _surface(emap: ElasticMap, places: Tensor) -> Iterator[Tensor]:
    """The points of the map at the places, as many at a time as the memory budget allows."""
    step = max(1, min(budget(places.device), 2**29) // (32 * emap.n_features_in_))
    return map(emap.inverse_transform, places.split(step))


def by_function(
    emap: ElasticMap, function: Callable[[Any], ArrayLike], at: ArrayLike | None = None
) -> Coloring:
    """Any function that takes ``(points, features)`` positions and returns ``(points,)`` values.

    Parameters
    ----------
    emap : ElasticMap
        A fitted map.
    function : callable
        It is called on chunks of the map's points.
    at : array-like of shape (places, axes), optional
        Map coordinates; by default those of the nodes.

    Returns
    -------
    Coloring
        A value for each place.

    Examples
    --------
    >>> import torchid
    >>> from sklearn.datasets import load_iris
    >>> X, species = load_iris(return_X_y=True)
    >>> from torchid.elastic.maps.colorings import by_function
    >>> emap = torchid.ElasticMap((4, 3)).fit(X)
    >>> by_function(emap, lambda points: points.sum(1)).values.shape
    (12,)
    """
    places, output = _places(emap, at)
    values = torch.cat([as_tensor(function(output(x))).flatten().clone() for x in _surface(emap, places)])
    if len(values) != len(places):
        raise ValueError(f"The function must give one value per point; got {len(values)} for {len(places)}.")
    return Coloring(output(values))


def by_feature(emap: ElasticMap, feature: int | str, at: ArrayLike | None = None) -> Coloring:
    """One feature, by its column number, or by its name if the map was fitted to a data frame.

    Parameters
    ----------
    emap : ElasticMap
        A fitted map.
    feature : int or str
        The column.
    at : array-like of shape (places, axes), optional
        Map coordinates; by default those of the nodes.

    Returns
    -------
    Coloring
        A value for each place.

    Examples
    --------
    >>> import torchid
    >>> from sklearn.datasets import load_iris
    >>> X, species = load_iris(return_X_y=True)
    >>> from torchid.elastic.maps.colorings import by_feature
    >>> emap = torchid.ElasticMap((4, 3)).fit(X)
    >>> by_feature(emap, 2, at=[[1.5, 1.0]]).values.shape
    (1,)
    """
    check_is_fitted(emap, "nodes_")
    size = emap.n_features_in_
    names = list(getattr(emap, "feature_names_in_", []) if isinstance(feature, str) else range(size))
    if feature not in names:
        raise ValueError(f"The map has no feature {feature!r}: it was fitted to {size} columns.")
    return by_function(emap, lambda points: points[:, names.index(feature)], at)


def by_density(
    emap: ElasticMap, X: ArrayLike, bandwidth: float | None = None, at: ArrayLike | None = None
) -> Coloring:
    """The Gaussian kernel density of the points' projections, per unit of map coordinates.

    Parameters
    ----------
    emap : ElasticMap
        A fitted map.
    X : array-like of shape (points, features)
        The data, with NaN for missing values.
    bandwidth : float, optional
        In map coordinates; by default half of Scott's rule, which would blur clusters.
    at : array-like of shape (places, axes), optional
        Map coordinates; by default those of the nodes.

    Returns
    -------
    Coloring
        A value for each place.

    Examples
    --------
    >>> import torchid
    >>> from sklearn.datasets import load_iris
    >>> X, species = load_iris(return_X_y=True)
    >>> from torchid.elastic.maps.colorings import by_density
    >>> emap = torchid.ElasticMap((4, 3)).fit(X)
    >>> by_density(emap, X).values.shape
    (12,)
    """
    places, output = _places(emap, at)
    lattice, points = emap.lattice_, as_tensor(emap.transform(X)).to(places)
    dimension = len(lattice.faces)
    if bandwidth is None:
        bandwidth = math.sqrt(lattice.coordinates.var(0).mean()) * len(points) ** (-1 / (dimension + 4)) / 2
    # Binning at an eighth of the bandwidth bounds the work and moves the density by about a thousandth.
    bin_width = check_number(bandwidth, "bandwidth", low=1e-9) / 8
    bins, counts = (points / bin_width).round().unique(dim=0, return_counts=True)
    sums = []
    for part in chunks(len(places), 32 * bins.numel(), places.device):
        offsets = places[part, None] - bins * bin_width
        if any(lattice.closed):
            half = places.new_tensor(lattice.shape) / 2
            offsets = lattice.wrap(offsets + half) - half
        sums.append((offsets.square().sum(-1) / (-2 * bandwidth**2)).exp() @ counts.double())
    return Coloring(output(torch.cat(sums) / (len(points) * (2 * math.pi * bandwidth**2) ** (dimension / 2))))


def _neighbors(emap: ElasticMap, X: ArrayLike, known: Tensor, k: int, places: Tensor) -> Tensor:
    """``(places, k)`` rows of ``X``, among the known ones, that are nearest to the map's points."""
    points, rows = as_points(emap.impute(X), device=places.device), known.nonzero()[:, 0]
    if check_count(k, "k") > len(rows):
        raise ValueError(f"k={k} is more than the {len(rows)} points that have a value.")
    points = points[rows]
    return rows[torch.cat([search(points, k, queries=x.to(points))[1] for x in _surface(emap, places)])]


def by_values(
    emap: ElasticMap, X: ArrayLike, values: ArrayLike, k: int = 5, at: ArrayLike | None = None
) -> Coloring:
    """Values at the points (NaN if unknown): the mean of the ``k`` nearest, and their standard deviation.

    Parameters
    ----------
    emap : ElasticMap
        A fitted map.
    X : array-like of shape (points, features)
        The data, with NaN for missing values.
    values : array-like of shape (points,)
        A number for each row.
    k : int, default=5
        The number of rows that decide each place's value.
    at : array-like of shape (places, axes), optional
        Map coordinates; by default those of the nodes.

    Returns
    -------
    Coloring
        A value for each place.

    Examples
    --------
    >>> import torchid
    >>> from sklearn.datasets import load_iris
    >>> X, species = load_iris(return_X_y=True)
    >>> from torchid.elastic.maps.colorings import by_values
    >>> emap = torchid.ElasticMap((4, 3)).fit(X)
    >>> by_values(emap, X, X[:, 0]).uncertainty.shape
    (12,)
    """
    places, output = _places(emap, at)
    known = as_tensor(values, "values").to(places)
    if known.shape != (len(as_tensor(X)),):
        raise ValueError(f"values must have one entry for each row of X; got shape {tuple(known.shape)}.")
    nearby = known[_neighbors(emap, X, known.isfinite(), k, places)]
    return Coloring(output(nearby.mean(1)), output(nearby.std(1, correction=0)))


def by_classes(
    emap: ElasticMap, X: ArrayLike, labels: ArrayLike, k: int = 5, at: ArrayLike | None = None
) -> Coloring:
    """Classes known at the points: the commonest among the ``k`` nearest, and the share that differ.

    Parameters
    ----------
    emap : ElasticMap
        A fitted map.
    X : array-like of shape (points, features)
        The data, with NaN for missing values.
    labels : array-like of shape (points,)
        Each row's class, or a missing value.
    k : int, default=5
        The number of rows that decide each place's value.
    at : array-like of shape (places, axes), optional
        Map coordinates; by default those of the nodes.

    Returns
    -------
    Coloring
        A value for each place.

    Examples
    --------
    >>> import torchid
    >>> from sklearn.datasets import load_iris
    >>> X, species = load_iris(return_X_y=True)
    >>> from torchid.elastic.maps.colorings import by_classes
    >>> emap = torchid.ElasticMap((4, 3)).fit(X)
    >>> by_classes(emap, X, species).classes
    [0, 1, 2]
    """
    places, output = _places(emap, at)
    classes, codes = as_labels(labels, len(as_tensor(X)), places.device)
    nearby = codes[_neighbors(emap, X, codes >= 0, k, places)]
    votes = nearby.new_zeros(len(places), len(classes)).scatter_add_(1, nearby, torch.ones_like(nearby))
    # Reading the votes in order of distance gives a tie to the nearer class.
    most, first = votes.gather(1, nearby).max(1, keepdim=True)
    return Coloring(output(nearby.gather(1, first)[:, 0]), output(1 - most[:, 0].double() / k), classes)
