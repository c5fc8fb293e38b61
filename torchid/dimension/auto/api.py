"""`estimate`, the recommended answer: a number, an interval, the curve over scales, and notes."""

from dataclasses import dataclass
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

    Attributes
    ----------
    dimension : float
        The value of least expected relative error: a whole number, unless the data say otherwise.
    interval : array of shape (2,)
        It allows for bias as well as sampling error; both ends can be equal.
    scales : Scales
        The uncorrected Gride estimate against scale.
    notes : list of str
        Plain sentences on what was found, and on what limits the answer.
    method : str
        ``"spectrum"`` if the local spectra single out one whole number, else ``"ratios"``.
    plateau : bool
        Whether the curve is level, within 12% over three scales, where the answer was read.
    radius : float
        The neighbourhood radius of that scale.
    n_points : int
        The number of distinct points.
    n_duplicates : int
        The number of rows that were merged into another.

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
    confidence: float = 0.95,
    max_queries: int | None = _QUERIES,
    device: Device = None,
    random_state: Seed = 0,
) -> Estimate:
    """The intrinsic dimension, from neighbour distances and a correction learned on simulated data.

    The growth of the neighbour distances brackets the dimension, and the spectra of the neighbourhoods decide
    within the bracket. Where noise or ties spoil the finest scales, the answer is read further out.

    Parameters
    ----------
    X : array of shape (..., points, features), or Neighbors
        One cloud, or a batch of them.
    metric : str, default "euclidean"
        As in `torchid.knn`.
    period : float or array of shape (features,), optional
        The sides of a periodic box.
    mask : boolean array of shape (..., points), optional
        True for the rows that count.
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
    output = Output.like(X)
    known = X if isinstance(X, Neighbors) else None
    points = as_tensor(X if known is None else known.points)

    def one(data: ArrayLike | Neighbors, rows: ArrayLike | None) -> Estimate:
        found = measure(
            data, random_state, max_queries, metric=metric, period=period, mask=rows, device=device
        )
        return _conclude(*found, tail)

    if points.ndim <= 2 or not points.numel():
        return output(one(points if known is None else known, mask))
    if known is not None:
        metric, period, mask = known.metric, known.space.period, known.mask if mask is None else mask
    clouds, results = points.flatten(0, -3), []
    for index, cloud in enumerate(clouds):
        rows = None if mask is None else as_mask(mask, points).flatten(0, -2)[index]
        try:
            results.append(one(cloud, rows))
        except ValueError as error:
            raise ValueError(f"In cloud {index}: {error}") from None

    def joined(values: list[Any]) -> Any:
        if isinstance(values[0], torch.Tensor):
            return output(torch.stack(values).unflatten(0, points.shape[:-2]))
        return [output(value) for value in values]

    return Estimate(**{name: joined([vars(result)[name] for result in results]) for name in vars(results[0])})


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
