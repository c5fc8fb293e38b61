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
    """``(places,)`` values. A kNN estimate has an ``uncertainty``; for classes, values index ``classes``."""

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
    """Any function that takes ``(points, features)`` positions and returns ``(points,)`` values."""
    places, output = _places(emap, at)
    values = torch.cat(
        [as_tensor(function(output(points))).clone().flatten() for points in _surface(emap, places)]
    )
    if len(values) != len(places):
        raise ValueError(
            f"The function must return one value per point; got {len(values)} for {len(places)}."
        )
    return Coloring(output(values))


def by_feature(emap: ElasticMap, feature: int | str, at: ArrayLike | None = None) -> Coloring:
    """One feature, by its column number, or by its name if the map was fitted to a data frame."""
    check_is_fitted(emap, "nodes_")
    names = list(getattr(emap, "feature_names_in_", []))
    if feature not in (names if isinstance(feature, str) else range(emap.n_features_in_)):
        raise ValueError(
            f"The map has no feature {feature!r}: it was fitted to {emap.n_features_in_} columns."
        )
    column = names.index(feature) if isinstance(feature, str) else feature
    return by_function(emap, lambda points: points[:, column], at)


def by_density(
    emap: ElasticMap, X: ArrayLike, bandwidth: float | None = None, at: ArrayLike | None = None
) -> Coloring:
    """The Gaussian kernel density of the points' projections, per unit of map coordinates.

    ``bandwidth`` is in map coordinates; by default it is half of Scott's rule, which would blur clusters.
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
        for axis, size in enumerate(lattice.shape):
            if lattice.closed and lattice.closed[axis]:
                offsets[..., axis] = (offsets[..., axis] + size / 2) % size - size / 2
        sums.append((offsets.square().sum(-1) / (-2 * bandwidth**2)).exp() @ counts.double())
    return Coloring(output(torch.cat(sums) / (len(points) * (2 * math.pi * bandwidth**2) ** (dimension / 2))))


def _neighbors(emap: ElasticMap, X: ArrayLike, known: Tensor, k: int, places: Tensor) -> Tensor:
    """``(places, k)`` rows of ``X``, among the known ones, that are nearest to the map's points."""
    points, rows = as_points(emap.impute(X), device=places.device), known.nonzero()[:, 0]
    if check_count(k, "k") > len(rows):
        raise ValueError(f"k={k} is more than the {len(rows)} points that have a value.")
    points = points[rows]
    return rows[
        torch.cat([search(points, k, queries=queries.to(points))[1] for queries in _surface(emap, places)])
    ]


def by_values(
    emap: ElasticMap, X: ArrayLike, values: ArrayLike, k: int = 5, at: ArrayLike | None = None
) -> Coloring:
    """Values at the points (NaN if unknown): the mean of the ``k`` nearest, and their standard deviation."""
    places, output = _places(emap, at)
    known = as_tensor(values, "values").to(places)
    if known.shape != (len(as_tensor(X)),):
        raise ValueError(f"values must have one entry for each row of X; got shape {tuple(known.shape)}.")
    nearby = known[_neighbors(emap, X, known.isfinite(), k, places)]
    return Coloring(output(nearby.mean(1)), output(nearby.std(1, correction=0)))


def by_classes(
    emap: ElasticMap, X: ArrayLike, labels: ArrayLike, k: int = 5, at: ArrayLike | None = None
) -> Coloring:
    """Classes known at the points: the commonest among the ``k`` nearest, and the share that differ."""
    places, output = _places(emap, at)
    classes, codes = as_labels(labels, len(as_tensor(X)), places.device)
    nearby = codes[_neighbors(emap, X, codes >= 0, k, places)]
    votes = nearby.new_zeros(len(places), len(classes)).scatter_add_(1, nearby, torch.ones_like(nearby))
    # Reading the votes in order of distance gives a tie to the nearer class.
    most, first = votes.gather(1, nearby).max(1, keepdim=True)
    return Coloring(output(nearby.gather(1, first)[:, 0]), output(1 - most[:, 0].double() / k), classes)
