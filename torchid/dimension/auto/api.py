"""`estimate`, the recommended answer: a number, an interval, the curve over scales, and notes."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchid.dimension.auto.curve import Curve
from torchid.dimension.auto.diagnosis import Diagnosis
from torchid.dimension.auto.measurement import (
    ESTIMATE_K,
    ScaleSample,
    distance_matrix,
    is_wide,
    measure_scales,
    shuffled_rows,
)
from torchid.dimension.auto.quadrics import lies_on_a_quadric
from torchid.dimension.auto.spectra import Spectra
from torchid.dimension.auto.units import standardized_sample
from torchid.dimension.batches import as_clouds, like_sizes, warn_too_short, whole_batch
from torchid.dimension.scales import Scales, gride_scales
from torchid.inputs import ArrayLike, Device, Output, as_tensor, check_count, check_number, resolve_device
from torchid.memory import budget
from torchid.neighbors import (
    Neighborhood,
    Neighbors,
    Space,
    TooFewPointsError,
    find_neighborhood,
    open_cloud,
)
from torchid.sampling import Seed, make_generator
from torchid.state import Storable

_QUERIES = 1024
# Standardising has changed the answer if it moves by this factor, or leaves the interval by half a dimension.
_UNITS_FACTOR = 1.25


@dataclass(frozen=True)
class Estimate(Storable):
    """The result of `estimate`. For a batch the numbers gain its axes, and the rest become lists.

    Attributes
    ----------
    dimension : float
        A whole number where a gap in the spectra confirms one, and otherwise a continuous value.
    interval : array of shape (2,)
        It allows for bias as well as sampling error; both ends can be equal.
    scales : Scales
        The uncorrected Gride estimate against scale.
    notes : list of str
        Plain sentences on what was found, and on what limits the answer.
    method : str
        ``"spectrum"`` if such a gap confirms the answer, else ``"ratios"``.
    plateau : bool
        Whether the curve is level, within 12% over three scales, where the answer was read.
    radius : float
        The neighbourhood radius of that scale.
    n_points : int
        The number of rows that were kept.
    n_duplicates : int
        The number of rows that were merged into another: copies, repeats and frames in time.
    reason : str
        One sentence that leads from the curve to the answer. `plot` shows it.
    lower_bound : bool
        Whether the number of rows caps the answer. The interval then reaches the number of features, which
        for precomputed distances is unknown, and so inf.

    Examples
    --------
    >>> import torchid
    >>> result = torchid.estimate(torchid.datasets.swiss_roll(500, random_state=0)[0])
    >>> result.interval.tolist(), result.method
    ([2.0, 2.0], 'spectrum')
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
    reason: Any = ""
    lower_bound: Any = False

    def plot(self, ax: Any = None) -> Any:
        """Draw the dimension against the scale.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            Where to draw; by default, a new figure.

        Returns
        -------
        matplotlib Axes
        """
        from torchid.plot.dimension import plot_scales

        return plot_scales(self, ax)


def estimate(
    X: ArrayLike | Neighbors,
    *,
    metric: str = "euclidean",
    period: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    merge_repeats: bool = True,
    confidence: float = 0.95,
    max_queries: int | None = _QUERIES,
    device: Device = None,
    random_state: Seed = 0,
) -> Estimate:
    """The intrinsic dimension, from neighbour distances and a correction learned on simulated data.

    The growth of the distances gives a curve of dimension against scale. On data that look like one manifold
    the correction removes that curve's bias; on uneven data it fades out, and the answer is the curve's own
    level. A gap in the spectra of the neighbourhoods can confirm a whole number, also beyond noise.

    Parameters
    ----------
    X : array of shape (..., points, features), list of arrays, or Neighbors
        One cloud, or a batch of them. In a list they may differ in size. A cloud of a batch that has fewer
        than 3 distinct rows gets NaN, with a warning.
    metric : str, default "euclidean"
        As in `torchid.knn`.
    period : float or array of shape (features,), optional
        The sides of a periodic box.
    mask : boolean array of shape (..., points), optional
        True for the rows that count.
    groups : array of shape (..., points), optional
        A label for each row, such as its subject or clip. Rows of a group are never each other's neighbours.
    merge_repeats : bool, default True
        Whether to merge near-copies, repeated measurements and frames in time, as equal rows are.
    confidence : float, default 0.95
        The level of the interval.
    max_queries : int or None, default 1024
        How many points, drawn at random, serve as centres. Their neighbours come from all the data, so the
        time is linear in the number of points. ``None`` takes all.
    device : str or torch.device, optional
        Where to compute; by default, where the data is.
    random_state : int, torch.Generator or None, default 0
        Seeds the draws of the centres and of the subsamples.

    Returns
    -------
    Estimate
        The dimension with its interval, the curve over scales, and notes.

    Examples
    --------
    >>> import torchid
    >>> X = torchid.datasets.random_manifold(1000, dimension=6, n_features=40, random_state=0)
    >>> float(torchid.estimate(X).dimension)
    6.0
    """
    tail = (1 - check_number(confidence, "confidence", 0, 1)) / 2
    if max_queries is not None:
        check_count(max_queries, "max_queries", 32)
    known, clouds = X if isinstance(X, Neighbors) else None, as_clouds(X)
    search = {"metric": metric, "period": period, "device": device}
    search |= {"merge_repeats": merge_repeats, "max_queries": max_queries}
    output = Output.like(X if clouds is None else X[0])  # type: ignore[index]
    if clouds is None:
        points = as_tensor(X if known is None else known.points)
        if points.ndim <= 2 or not points.numel():
            data = points if known is None else known
            return output(_estimate(data, tail, random_state, mask=mask, groups=groups, **search))
    if known is not None:
        search |= {"metric": known.metric, "period": known.space.period}
        mask = known.mask if mask is None else mask
    per_row = {name: rows for name, rows in (("mask", mask), ("groups", groups)) if rows is not None}
    shape = points.shape[:-2] if clouds is None else (len(clouds),)
    results: list[Estimate | None] = [None] * math.prod(shape)
    for batch in [whole_batch(points, per_row)] if clouds is None else like_sizes(clouds, per_row, math.inf):
        for place, index in enumerate(batch.members):
            rows = {name: values[place] for name, values in batch.per_row.items()}
            try:
                results[index] = _estimate(batch.points[place], tail, random_state, **rows, **search)
            except TooFewPointsError:
                continue
            except ValueError as error:
                raise ValueError(f"In cloud {index}: {error}") from None
    return _joined(results, tuple(shape), output)


def _joined(results: list[Estimate | None], shape: tuple[int, ...], output: Output) -> Estimate:
    """One result for a batch, with NaN for the clouds that have none."""
    first = next(filter(None, results), None)
    if first is None:
        raise ValueError("estimate needs at least 3 distinct rows, but no cloud of the batch has as many.")
    if short := [index for index, result in enumerate(results) if result is None]:
        warn_too_short("estimate", short)
    nan, zero, why = first.dimension * math.nan, first.n_points * 0, "Too few distinct rows."
    curve = Scales(*(column[:0] for column in vars(first.scales).values()))
    blank = Estimate(nan, nan.repeat(2), curve, [why], "ratios", False, nan, zero, zero, why)

    def joined(values: list[Any]) -> Any:
        if isinstance(values[0], Tensor):
            return output(torch.stack([value.to(values[0]) for value in values]).unflatten(0, shape))
        return [output(value) for value in values]

    return Estimate(
        **{name: joined([vars(result or blank)[name] for result in results]) for name in vars(blank)}
    )


def _estimate(X: Tensor | Neighbors, tail: float, random_state: Seed, **search: Any) -> Estimate:
    """The result for one cloud, with an interval that also holds the answer for standardised columns."""
    generator = make_generator(random_state, torch.device("cpu"))
    neighborhood, points, space = open_neighborhood(X, generator, **search)
    result = _conclude(
        neighborhood, generator, tail, math.inf if space.metric == "precomputed" else points.shape[1]
    )
    rows, labels = shuffled_rows(neighborhood, generator), neighborhood.cloud()[0].labels
    sample = standardized_sample(points, space, rows)
    if sample is None:
        return result
    groups = None if labels is None else labels[0, rows[: len(sample)]]
    search = {"metric": space.metric, "groups": groups, "merge_repeats": False, "max_queries": _QUERIES // 2}
    try:
        found = open_neighborhood(sample, generator, **search)[0]
    except TooFewPointsError:
        return result
    other = _conclude(found, generator, tail, points.shape[1])
    (low, high), ratio = result.interval, other.dimension / result.dimension
    if low - 0.5 < other.dimension < high + 0.5 and 1 / _UNITS_FACTOR < ratio < _UNITS_FACTOR:
        return result
    note = (
        f"Units: the columns differ widely in spread, and standardised they give {other.dimension:.3g}. The "
        "interval holds both answers; standardise the columns if their units differ."
    )
    interval = torch.stack([low.minimum(other.interval[0]), high.maximum(other.interval[1])])
    return replace(result, interval=interval, notes=[*result.notes, note])


def open_neighborhood(
    X: Tensor | Neighbors, generator: torch.Generator, **search: Any
) -> tuple[Neighborhood, Tensor, Space]:
    """The search that `estimate` needs, and the points and space of ``X``.

    With far more features than rows, one pass for all the distances is cheaper than gathering so many
    features for every patch, if the distances and a masked copy fit the budget.
    """
    search = {"min_k": 2, "max_queries": _QUERIES, "generator": generator, **search}
    plain = search.get("metric", "euclidean") == "euclidean" and search.get("period") is None
    if plain and isinstance(X, Tensor) and X.ndim == 2 and len(X) > 2 and is_wide(X, Space(), len(X)):
        device = resolve_device(search.get("device"), X)
        if 16 * len(X) ** 2 <= budget(device):
            points, cloud = open_cloud(X, "euclidean", None, search.get("mask"), device, "auto", None)
            search |= {"metric": "precomputed"}
            return find_neighborhood(distance_matrix(cloud), ESTIMATE_K, **search), points, Space()
    neighborhood = find_neighborhood(X, ESTIMATE_K, **search)
    return neighborhood, neighborhood.source, neighborhood.space


def summarize(
    samples: list[ScaleSample], whole: Tensor | None, n_points: int
) -> tuple[Curve, Spectra | None]:
    """All that the decision reads of one cloud's measurements."""
    local = [sample.spectra for sample in samples if sample.spectra is not None]
    return Curve.of(samples, n_points), None if whole is None else Spectra.of([*local, whole[None]])


def _conclude(
    neighborhood: Neighborhood, generator: torch.Generator, tail: float, n_features: float
) -> Estimate:
    n_points = int(neighborhood.n_points)
    (samples, found), *by_roots = (
        (samples, Diagnosis.of(*summarize(samples, whole, n_points), tail, n_features))
        for samples, whole in measure_scales(neighborhood, generator)
    )
    for rooted, other in by_roots:
        # Counts over independent features are squared lengths, and their roots fill a span of that many.
        if other.spectra and other.posterior.confirmed(other.spectra.span - 1, other.spectra.span) > 0.5:
            samples, found = rooted, other
    if found.sure_of_filled_span and not by_roots and lies_on_a_quadric(neighborhood, int(found.dimension)):
        found = found.with_quadric()
    radius = samples[found.scale].distances[:, -1].mean()
    return Estimate(
        radius.new_tensor(found.dimension),
        radius.new_tensor(found.interval),
        _scales(samples[found.curve.tied :], n_points, 1 - 2 * tail),
        neighborhood.notes + found.notes(float(radius)),
        "spectrum" if found.confirmed else "ratios",
        found.plateau,
        radius,
        neighborhood.n_points,
        neighborhood.n_duplicates,
        found.reason(float(radius)),
        found.lower_bound,
    )


def _scales(samples: list[ScaleSample], n_points: int, confidence: float) -> Scales:
    parts = []
    for thinning in sorted({sample.thinning for sample in samples}):
        level = [sample for sample in samples if sample.thinning == thinning]
        distances = level[-1].distances
        ranks = torch.tensor([sample.distances.shape[1] for sample in level], device=distances.device)
        size = distances.new_tensor(n_points / thinning)
        part = gride_scales(distances, ranks // 2, ranks, distances[:, 0] > 0, size, confidence)
        parts.append(((ranks * thinning).round().long(), part.radii, part.dimensions, part.intervals))
    columns = [torch.cat(column) for column in zip(*parts, strict=True)]
    return Scales(*(column[columns[2].isfinite()] for column in columns))
