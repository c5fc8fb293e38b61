"""Quality criteria for any projection or embedding ``P`` of data ``X``, row for row.

``X`` may hold NaN. Residuals count observed entries only; for distances between rows, a NaN holds its
column's mean. Above ``max_points`` rows a criterion uses a random sample, the same one for every ``P``.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from scipy.stats import pearsonr, spearmanr
from torch import Tensor

from torchid.elastic import ScaledData, principal_scores
from torchid.inputs import ArrayLike, as_labels, as_points, check_choice, check_count
from torchid.memory import check_memory, chunks
from torchid.neighbors import count_copies, identical_rows, search
from torchid.sampling import Seed, make_generator

_CORRELATIONS = {"pearson": pearsonr, "spearman": spearmanr}
# This many rows give a share to within about 0.01.
_SAMPLE = 2000
# Of a row's near-copies, this many are seen past.
_MOST_COPIES = 8


def rms_distance(X: ArrayLike, P: ArrayLike) -> float:
    """``sqrt(mean_i |x_i - p_i|^2)`` for ``(points, features)`` data and their projections in data space.

    Parameters
    ----------
    X : array-like of shape (points, features)
        The data, with NaN for missing values.
    P : array-like of shape (points, features)
        The rows' projections, in the data's space.

    Returns
    -------
    float
        The distance, over the observed entries.

    Examples
    --------
    >>> import torchid
    >>> from sklearn.datasets import load_iris
    >>> X, species = load_iris(return_X_y=True)
    >>> round(torchid.metrics.rms_distance(X, X + 0.5), 3)
    1.0
    """
    return _rms(*_data_and_projection(X, P))


def variance_explained(X: ArrayLike, P: ArrayLike) -> float:
    """``1 - sum_i |x_i - p_i|^2 / sum_i |x_i - mean|^2``, for projections ``P`` in data space.

    Parameters
    ----------
    X : array-like of shape (points, features)
        The data, with NaN for missing values.
    P : array-like of shape (points, features)
        The rows' projections, in the data's space.

    Returns
    -------
    float
        At most 1.

    Examples
    --------
    >>> import torchid
    >>> from sklearn.datasets import load_iris
    >>> X, species = load_iris(return_X_y=True)
    >>> torchid.metrics.variance_explained(X, X)
    1.0
    """
    data, projection = _data_and_projection(X, P)
    return 1 - (_rms(data, projection) / _spread(data)) ** 2


def qdm(
    X: ArrayLike,
    P: ArrayLike,
    method: str = "pearson",
    *,
    max_points: int = _SAMPLE,
    random_state: Seed = 0,
) -> float:
    """Quality of distance mapping: the correlation of distances in ``X`` and ``P`` on natural PCA pairs.

    The first pair is the farthest one. Each next pair joins the point farthest from all chosen so far to the
    nearest of them.

    Parameters
    ----------
    X : array-like of shape (points, features)
        The data, with NaN for missing values.
    P : array-like of shape (points, any)
        The rows' projections or embedding.
    method : {"pearson", "spearman"}, default="pearson"
        The kind of correlation.
    max_points : int, default=2000
        The most rows among which pairs are chosen. Compare values only at one sample size.
    random_state : int or Generator, default=0
        Fixes the sample, and the choice among equally near rows.

    Returns
    -------
    float
        The correlation.

    Examples
    --------
    >>> import torchid
    >>> from sklearn.datasets import load_iris
    >>> X, species = load_iris(return_X_y=True)
    >>> round(torchid.metrics.qdm(X, 3 * X), 3)
    1.0
    """
    check_choice(method, "method", _CORRELATIONS)
    data, embedding = _data_and_projection(X, P)
    data = _filled(data)
    pairs = _natural_pairs(data, _distinct(data, random_state)[: check_count(max_points, "max_points", 3)])
    return _correlation(_lengths(data, pairs), _lengths(embedding, pairs), method)


def qnp(
    X: ArrayLike, P: ArrayLike, k: int = 5, *, max_points: int = _SAMPLE, random_state: Seed = 0
) -> float:
    """Quality of neighbourhood preservation: the share of ``k`` neighbours in ``X`` that ``P`` keeps.

    Sampled points look for their neighbours among all points. Copies of a row don't count.

    Parameters
    ----------
    X : array-like of shape (points, features)
        The data, with NaN for missing values.
    P : array-like of shape (points, any)
        The rows' projections or embedding.
    k : int, default=5
        The number of neighbours.
    max_points : int, default=2000
        The most rows whose neighbours are looked for.
    random_state : int or Generator, default=0
        Fixes the sample, and the choice among equally near rows.

    Returns
    -------
    float
        The share, from 0 to 1.

    Examples
    --------
    >>> import torchid
    >>> from sklearn.datasets import load_iris
    >>> X, species = load_iris(return_X_y=True)
    >>> torchid.metrics.qnp(X, 2 * X)
    1.0
    """
    data, embedding = _data_and_projection(X, P)
    order = _distinct(data := _filled(data), random_state)
    known = _KnownNeighbors(data, k, order, check_count(max_points, "max_points"))
    return known.kept(_neighbors(embedding, known.width, order, known.queries)[1])


def qgc(
    P: ArrayLike, labels: ArrayLike, k: int = 5, *, max_points: int = _SAMPLE, random_state: Seed = 0
) -> dict[Any, float]:
    """Quality of group compactness: for each label, the share of its points' neighbours that have it.

    The sample takes equally from all labels, so that a rare one is scored in full. ``qgc(X, labels)`` gives
    the values before projection.

    Parameters
    ----------
    P : array-like of shape (points, any)
        The rows' projections or embedding.
    labels : array-like of shape (points,)
        Each row's class, or a missing value.
    k : int, default=5
        The number of neighbours.
    max_points : int, default=2000
        The most rows whose neighbours are looked for.
    random_state : int or Generator, default=0
        Fixes the sample, and the choice among equally near rows.

    Returns
    -------
    dict
        The share for each label.

    Examples
    --------
    >>> import torchid
    >>> from sklearn.datasets import load_iris
    >>> X, species = load_iris(return_X_y=True)
    >>> torchid.metrics.qgc(X, species)[0]
    1.0
    """
    points = _filled(as_points(P, allow_nan=True, name="P"))
    order = _shuffle(points, random_state)
    groups = _Groups(labels, len(points), order, check_count(max_points, "max_points"))
    return groups.compactness(_neighbors(points, k, order, groups.queries)[1])


def quality_table(
    X: ArrayLike,
    projections: Mapping[str, ArrayLike],
    labels: ArrayLike | None = None,
    k: int = 5,
    components: Iterable[int] = (1, 2, 3, 4, 5, 10),
    *,
    random_state: Seed = 0,
) -> Any:
    """A data frame of all criteria (rows) for the named projections and for PCA (columns "PC1", "PC2", ...).

    Numbers of ``components`` that the data don't have are left out. An embedding that is not as wide as ``X``
    has no residual: its RMS distance and variance explained are NaN.

    Parameters
    ----------
    X : array-like of shape (points, features)
        The data, with NaN for missing values.
    projections : mapping
        Arrays with a row for each of ``X``, by name.
    labels : array-like of shape (points,), optional
        Classes, which add a row of `qgc` each.
    k : int, default=5
        The number of neighbours.
    components : iterable of int, default=(1, 2, 3, 4, 5, 10)
        The numbers of principal components to compare with.
    random_state : int or Generator, default=0
        Fixes the sample, and the choice among equally near rows.

    Returns
    -------
    pandas.DataFrame
        The criteria.

    Examples
    --------
    >>> import torchid
    >>> from sklearn.datasets import load_iris
    >>> X, species = load_iris(return_X_y=True)
    >>> table = torchid.metrics.quality_table(X, {"petals": X[:, 2:]}, components=[2])
    >>> list(table), round(float(table.loc["variance explained", "PC2"]), 2)
    (['petals', 'PC2'], 0.98)
    """
    import pandas as pd

    if not isinstance(projections, Mapping):
        raise TypeError('projections must map names to arrays, as in {"elastic map": emap.project(X)}.')
    data = as_points(X, allow_nan=True)
    filled, spread = _filled(data), _spread(data)
    embeddings = {name: _projection(P, data, name) for name, P in projections.items()}
    residuals = {name: _rms(data, P) for name, P in embeddings.items() if P.shape == data.shape}
    counts = [n for n in components if check_count(n, "components") <= min(len(data) - 1, data.shape[1])]
    if counts:
        cloud = ScaledData(filled)
        (scores, axes, spreads), mean = principal_scores(cloud, max(counts)), cloud.centre
        for n in counts:
            embeddings[f"PC{n}"] = scores[:, :n]
            if filled is data:
                residuals[f"PC{n}"] = spread * math.sqrt(max(0.0, 1 - float(spreads[:n].square().sum())))
            else:
                residuals[f"PC{n}"] = _rms(data, torch.addmm(mean, scores[:, :n], axes[:n]))

    order = _distinct(filled, random_state)
    pairs, known = _natural_pairs(filled, order[:_SAMPLE]), _KnownNeighbors(filled, k, order, _SAMPLE)
    groups = None if labels is None else _Groups(labels, len(data), order, _SAMPLE)
    # One search of each projection serves both samples.
    both = known.queries if groups is None else torch.cat([known.queries, groups.queries])
    queries, place = both.unique(return_inverse=True)
    lengths, table = _lengths(filled, pairs), {}
    for name, P in embeddings.items():
        rms, mapped = residuals.get(name, math.nan), _lengths(P, pairs)
        found = _neighbors(P, known.width, order, queries)[1][place]
        shares = {} if groups is None else groups.compactness(found[len(known.queries) :, :k])
        table[name] = {
            "RMS distance": rms,
            "variance explained": 1 - (rms / spread) ** 2,
            "QDM Pearson": _correlation(lengths, mapped, "pearson"),
            "QDM Spearman": _correlation(lengths, mapped, "spearman"),
            "QNP": known.kept(found[: len(known.queries)]),
            **{f"QGC {label}": value for label, value in shares.items()},
        }
    return pd.DataFrame(table)


def _data_and_projection(X: ArrayLike, P: ArrayLike) -> tuple[Tensor, Tensor]:
    data = as_points(X, allow_nan=True)
    return data, _projection(P, data, "P")


def _projection(P: ArrayLike, data: Tensor, name: str) -> Tensor:
    projection = as_points(P, device=data.device, name=name)
    if len(projection) != len(data):
        raise ValueError(f"{name} must have one row for each of the {len(data)} of X; got {len(projection)}.")
    return projection


def _parts(points: Tensor) -> list[slice]:
    return chunks(len(points), 24 * points.shape[1], points.device)


def _column_means(data: Tensor) -> Tensor:
    sums = sum(data[part].double().nansum(0) for part in _parts(data))
    return sums / data.isfinite().count_nonzero(0).clamp_min(1)


def _filled(data: Tensor) -> Tensor:
    return data.where(data.isfinite(), _column_means(data).to(data)) if data.sum().isnan() else data


def _rms(data: Tensor, projection: Tensor) -> float:
    if projection.shape != data.shape:
        raise ValueError(
            f"A residual needs projections in data space, with {data.shape[1]} features like X; P has "
            f"{projection.shape[1]}. Use project(X), or inverse_transform of the embedding."
        )
    squares = sum((data[part].double() - projection[part]).square_().nansum() for part in _parts(data))
    return math.sqrt(squares / len(data))


def _spread(data: Tensor) -> float:
    """The RMS distance to the mean."""
    means = _column_means(data)
    spread = _rms(data, means.expand_as(data))
    if spread <= 1e-14 * float(means.norm()):
        raise ValueError(f"All {len(data)} rows of X are equal, so it has no variance to explain.")
    return spread


def _shuffle(points: Tensor, random_state: Seed) -> Tensor:
    """A random order of the rows, the same on every device."""
    generator = make_generator(random_state, torch.device("cpu"))
    return torch.randperm(len(points), generator=generator, device=generator.device).to(points.device)


def _distinct(data: Tensor, random_state: Seed) -> Tensor:
    """A `_shuffle` without the rows that repeat an earlier one, which any projection would keep together."""
    order = _shuffle(data, random_state)
    return order[identical_rows(data[None], None)[0][0, order] == order]


def _natural_pairs(points: Tensor, rows: Tensor) -> Tensor:
    """The ``(2, rows - 1)`` natural PCA pairs among the given rows."""
    if len(rows) < 3:
        raise ValueError(f"QDM needs at least 3 rows that differ; got {len(rows)}.")
    check_memory(16 * len(rows) ** 2, f"QDM on {len(rows):,} points", torch.device("cpu"))
    sample = points[rows].double()
    sample -= sample.mean(0)
    # Each choice depends on the last, which suits the host.
    apart = torch.cdist(sample, sample).cpu().numpy()
    newest = int(apart.max(1).argmax())
    gap, nearest, pairs = np.full(len(rows), np.inf), np.zeros(len(rows), int), []
    for _ in range(len(rows) - 1):
        nearest[apart[newest] < gap] = newest
        np.minimum(gap, apart[newest], out=gap)
        gap[newest] = -1
        newest = int(gap.argmax())
        pairs.append((newest, int(nearest[newest])))
    return rows[torch.tensor(pairs, device=rows.device).T]


def _lengths(points: Tensor, pairs: Tensor) -> np.ndarray:
    return (points[pairs[0]].double() - points[pairs[1]]).norm(dim=1).cpu().numpy()


def _correlation(before: np.ndarray, after: np.ndarray, method: str) -> float:
    for name, lengths in (("X", before), ("P", after)):
        if np.ptp(lengths) <= 1e-12 * lengths.max():
            raise ValueError(f"QDM is undefined: the natural pairs are all equally far apart in {name}.")
    return float(_CORRELATIONS[method](before, after).statistic)


def _neighbors(points: Tensor, k: int, order: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    """The ``(queries, k)`` lengths and indices of neighbours among the rows in ``order``, as places in it.

    A map sends many points to one place. Settled by row number, those ties would favour data sorted by class.
    """
    if check_count(k, "k") >= len(order):
        raise ValueError(f"k={k} neighbours need at least {k + 1} rows that differ; got {len(order)}.")
    return search(points[order], k, rows=queries)


class _KnownNeighbors:
    """The neighbours in the data of the first rows in ``order``, past each row's near-copies."""

    def __init__(self, data: Tensor, k: int, order: Tensor, max_points: int) -> None:
        self.k, self.queries = check_count(k, "k"), torch.arange(len(order), device=order.device)[:max_points]
        spare = max(0, min(_MOST_COPIES, len(order) - 1 - k))
        lengths, found = _neighbors(data, k + spare, order, self.queries)
        n_copies = count_copies(lengths[:, : spare + 1]).clamp(max=spare)[:, None]
        self.width, rank = k + int(n_copies.max()), torch.arange(k + spare, device=order.device)
        self.copies, self.neighbors = found.where(rank < n_copies, -1), found.gather(1, n_copies + rank[:k])

    def kept(self, found: Tensor) -> float:
        """The share of them that are among the first that are no copies of ``(queries, width)`` others."""
        counted = ~(found[..., None] == self.copies[:, None]).any(2)
        found = found.where(counted & (counted.cumsum(1) <= self.k), -1)
        ordered = self.neighbors.sort(1).values
        hits = ordered.gather(1, torch.searchsorted(ordered, found).clamp(max=self.k - 1)) == found
        return int(hits.sum()) / ordered.numel()


class _Groups:
    """The classes of the rows in ``order``, and a sample that takes equally from each."""

    def __init__(self, labels: ArrayLike, n_points: int, order: Tensor, max_points: int) -> None:
        self.classes, codes = as_labels(labels, n_points, order.device)
        if not self.classes:
            raise ValueError("labels must name the class of at least one row; all are missing.")
        self.codes = codes[order]
        ordered, grouped = self.codes.sort(stable=True)
        place = torch.arange(len(order), device=order.device) - torch.searchsorted(ordered, ordered)
        grouped, place = grouped[ordered >= 0], place[ordered >= 0]
        self.queries = grouped[place.argsort(stable=True)[: max(max_points, len(self.classes))]]

    def compactness(self, found: Tensor) -> dict[Any, float]:
        """For each class, the share of its queries' ``(queries, k)`` neighbours that have it too."""
        own, size = self.codes[self.queries, None].expand_as(found), len(self.classes)
        hits = own[self.codes[found] == own].bincount(minlength=size)
        return dict(
            zip(self.classes, (hits.double() / own.flatten().bincount(minlength=size)).tolist(), strict=True)
        )
