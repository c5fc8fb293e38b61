"""`estimate`, the recommended answer: a number, an interval, the curve over scales, and notes."""

from dataclasses import dataclass, fields
from typing import Any

import torch

from torchid.dimension.auto.diagnosis import Diagnosis
from torchid.dimension.auto.measurement import ESTIMATE_K, ScaleSample, distance_matrix, measure_scales
from torchid.dimension.auto.summary import ScaleSummary
from torchid.dimension.scales import Scales, gride_scales
from torchid.inputs import ArrayLike, Device, Output, as_mask, as_tensor, check_count, check_number
from torchid.neighbors import Neighborhood, Neighbors, find_neighborhood, open_cloud
from torchid.sampling import Seed, make_generator
from torchid.state import Storable

_QUERIES = 1024
# On so few rows the interval reaches to the number of features, which distances do not tell.
_FEW_ROWS = 32


@dataclass(frozen=True)
class Estimate(Storable):
    """The result of `estimate`. For a batch the numbers gain its axes, and the rest become lists.

    Attributes:
        dimension: the value of least expected relative error: a whole number, unless the data say otherwise.
        interval: ``(2,)``. It allows for bias as well as sampling error; both ends can be equal.
        scales: the uncorrected Gride estimate against scale.
        notes: plain sentences on what was found, and on what limits the answer.
        method: ``"spectrum"`` if the local spectra single out one whole number, else ``"ratios"``.
        plateau: whether the curve is level, within 12% over three rungs, at the scale that was used.
        radius: the neighbourhood radius of that scale.
        n_points: the number of distinct points.
        n_duplicates: the number of rows that were merged into another.
    """

    dimension: Any
    interval: Any
    scales: Any
    notes: Any
    method: Any
    plateau: Any
    radius: Any
    n_points: Any
    n_duplicates: Any

    def plot(self, ax: Any = None) -> Any:
        """Draw the dimension against the scale, and return the Axes."""
        from torchid.plot.dimension import plot_scales

        return plot_scales(self, ax)


def estimate(
    X: ArrayLike | Neighbors,
    *,
    metric: str = "euclidean",
    period: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    confidence: float = 0.95,
    max_queries: int | None = _QUERIES,
    device: Device = None,
    random_state: Seed = 0,
) -> Estimate:
    """The intrinsic dimension of ``(..., points, features)`` data, or of a `torchid.Neighbors`.

    The growth of the neighbour distances brackets the dimension, and the spectra of the neighbourhoods decide
    within the bracket. Where noise or ties spoil the finest scales, the answer is read further out.

    Args:
        metric, period, mask: as in `torchid.knn`.
        confidence: the level of the interval.
        max_queries: how many points, drawn at random, serve as centres; their neighbours come from all the
            data, so that the time is linear in the number of points. ``None`` takes all.
        device: where to compute; by default, where the data is.
        random_state: seeds the draws of the centres and of the thinned copies.
    """
    tail = (1 - check_number(confidence, "confidence", 0, 1)) / 2
    if max_queries is not None:
        check_count(max_queries, "max_queries", 32)
    output = Output.like(X)
    known = X if isinstance(X, Neighbors) else None
    points = as_tensor(X if known is None else known.points)
    if points.ndim <= 2 or not points.numel():
        data = points if known is None else known
        found = measure(
            data, random_state, max_queries, metric=metric, period=period, mask=mask, device=device
        )
        return output(_conclude(*found, tail))

    if known is not None:
        metric, period, mask = known.metric, known.space.period, known.mask if mask is None else mask
    clouds = points.flatten(0, -3)
    masks: Any = [None] * len(clouds) if mask is None else as_mask(mask, points).flatten(0, -2)
    results = []
    for index, (cloud, rows) in enumerate(zip(clouds, masks, strict=True)):
        try:
            found = measure(
                cloud, random_state, max_queries, metric=metric, period=period, mask=rows, device=device
            )
        except ValueError as error:
            raise ValueError(f"In cloud {index}: {error}") from None
        results.append(_conclude(*found, tail))

    def joined(values: list[Any]) -> Any:
        if isinstance(values[0], torch.Tensor):
            return output(torch.stack(values).unflatten(0, points.shape[:-2]))
        return [output(value) for value in values]

    return Estimate(
        *(joined([getattr(result, field.name) for result in results]) for field in fields(Estimate))
    )


def measure(
    X: ArrayLike | Neighbors, random_state: Seed, max_queries: int | None = _QUERIES, **search: Any
) -> tuple[Neighborhood, list[ScaleSample], ScaleSummary]:
    """Everything that `estimate` reads from one cloud."""
    generator = make_generator(random_state, torch.device("cpu"))
    if _is_wide(X) and search.get("metric", "euclidean") == "euclidean" and search.get("period") is None:
        _, cloud = open_cloud(X, "euclidean", None, search.get("mask"), search.get("device"), "auto", None)
        X, search = distance_matrix(cloud), search | {"metric": "precomputed"}
    neighborhood = find_neighborhood(
        X, ESTIMATE_K, min_k=2, max_queries=max_queries, generator=generator, **search
    )
    rungs, whole = measure_scales(neighborhood, generator)
    return neighborhood, rungs, ScaleSummary.of(rungs, whole, int(neighborhood.n_points))


def _is_wide(X: ArrayLike | Neighbors) -> bool:
    """Whether one pass for all the distances is cheaper than gathering so many features for every patch."""
    return isinstance(X, torch.Tensor) and X.ndim == 2 and _FEW_ROWS < len(X) < X.shape[1] / 2


def _conclude(
    neighborhood: Neighborhood, rungs: list[ScaleSample], profile: ScaleSummary, tail: float
) -> Estimate:
    reading = Diagnosis.of(profile, tail, neighborhood.source.shape[1])
    radius = rungs[reading.rung].distances[:, -1].mean()
    return Estimate(
        radius.new_tensor(reading.dimension),
        radius.new_tensor(reading.interval),
        _curve(rungs[min(profile.tied, profile.usable[0]) :], profile.n_points, 1 - 2 * tail),
        reading.notes(profile, float(radius), int(neighborhood.n_duplicates)),
        "spectrum" if reading.sure else "ratios",
        reading.plateau,
        radius,
        neighborhood.n_points,
        neighborhood.n_duplicates,
    )


def _curve(rungs: list[ScaleSample], n_points: int, confidence: float) -> Scales:
    parts = []
    for thinning in sorted({rung.thinning for rung in rungs}):
        level = [rung for rung in rungs if rung.thinning == thinning]
        distances = level[-1].distances
        ranks = torch.tensor([rung.distances.shape[1] for rung in level], device=distances.device)
        size = distances.new_tensor(n_points / thinning)
        part = gride_scales(distances, ranks // 2, ranks, distances[:, 0] > 0, size, confidence)
        parts.append(((ranks * thinning).round().long(), part.radii, part.dimensions, part.intervals))
    columns = [torch.cat(column) for column in zip(*parts, strict=True)]
    return Scales(*(column[columns[2].isfinite()] for column in columns))
