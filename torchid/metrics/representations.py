"""Comparisons of representations of the same inputs, row for row, in memory linear in the rows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchid.inputs import ArrayLike, as_labels, as_points, as_tensor, check_choice, check_count
from torchid.memory import chunk_rows
from torchid.metrics.ranks import centred, mean_ranks, product_type
from torchid.neighbors import Neighbors, Space, knn
from torchid.numerics import covariance_spectrum

Representation = ArrayLike | Neighbors
_OVERLAP_K = 30


def neighbor_overlap(
    A: Representation, B: Representation, k: int = _OVERLAP_K, *, metric: str = "euclidean"
) -> float:
    """The mean share of a point's ``k`` neighbours in ``A`` that are also among its ``k`` in ``B``.

    It is 1 for equal neighbourhoods, and about ``k / points`` for unrelated ones (Doimo et al., 2020).

    Parameters
    ----------
    A, B : array-like of shape (points, features), or Neighbors
        Two representations of the same inputs, of any widths.
    k : int, default=30
        The neighbours of each point. Equal distances go by row number.
    metric : str, default="euclidean"
        As in `torchid.knn`. A `torchid.Neighbors` brings its own.

    Returns
    -------
    float
        The overlap.

    Examples
    --------
    >>> import torch, torchid
    >>> A = torch.randn(200, 5)
    >>> torchid.metrics.neighbor_overlap(A, 2 * A.flip(1))
    1.0
    """
    return float(_matrix({"A": A}, {"B": B}, "overlap", k, metric))


def information_imbalance(
    A: Representation, B: Representation, k: int = 1, *, metric: str = "euclidean"
) -> float:
    """``2 / points`` times the mean rank in ``B`` of each point's nearest neighbour in ``A``.

    It is near 0 if ``A`` tells the neighbourhoods of ``B``, and 1 if it tells nothing (Glielmo et al., 2022).
    Ranks are among all the points, however far, and tied points share the mean of theirs.

    Parameters
    ----------
    A, B : array-like of shape (points, features), or Neighbors
        Two representations of the same inputs. Their order matters.
    k : int, default=1
        How many of each point's neighbours in ``A`` to rank.
    metric : str, default="euclidean"
        As in `torchid.knn`. A `torchid.Neighbors` brings its own.

    Returns
    -------
    float
        The imbalance from ``A`` to ``B``.

    Examples
    --------
    >>> import torch, torchid
    >>> whole = torch.randn(1000, 3)
    >>> imbalance = torchid.metrics.information_imbalance
    >>> imbalance(whole, whole[:, :1]) < 0.3 < imbalance(whole[:, :1], whole)
    True
    """
    return float(_matrix({"A": A}, {"B": B}, "imbalance", k, metric))


def cka(A: Representation, B: Representation) -> float:
    """Linear centred kernel alignment, ``|A'B|^2 / (|A'A| |B'B|)`` (Kornblith et al., 2019).

    The columns are centred first. It is 1 if the two differ only by a rotation, a shift and a scale.
    The largest variances decide it.

    Parameters
    ----------
    A, B : array-like of shape (points, features), or Neighbors
        Two representations of the same inputs, of any widths.

    Returns
    -------
    float
        The alignment, from 0 to 1.

    Examples
    --------
    >>> import torch, torchid
    >>> A = torch.randn(200, 5)
    >>> round(torchid.metrics.cka(A, 2 * A.flip(1) + 7), 6)
    1.0
    """
    return float(_matrix({"A": A}, {"B": B}, "cka", None, "euclidean"))


def label_overlap(
    A: Representation,
    labels: ArrayLike,
    k: int = _OVERLAP_K,
    *,
    metric: str = "euclidean",
    balanced: bool = False,
) -> float:
    """The mean share of a point's ``k`` neighbours that have its label.

    Parameters
    ----------
    A : array-like of shape (points, features), or Neighbors
        A representation.
    labels : array-like of shape (points,)
        Classes of any kind. A point whose label is missing is not scored, and matches no other.
    k : int, default=30
        The neighbours of each point.
    metric : str, default="euclidean"
        As in `torchid.knn`. A `torchid.Neighbors` brings its own.
    balanced : bool, default=False
        Weigh the classes equally instead of the points, as DADApy does by default.

    Returns
    -------
    float
        The overlap.

    Examples
    --------
    >>> import torch, torchid
    >>> labels = torch.arange(200) % 2
    >>> torchid.metrics.label_overlap(torch.randn(200, 5) + 100 * labels[:, None], labels)
    1.0
    """
    indices = _nearest(A, check_count(k, "k"), metric, "A")
    _, codes = as_labels(labels, len(indices), indices.device)
    shares, codes = (codes[indices] == codes[:, None]).double().mean(1)[codes >= 0], codes[codes >= 0]
    if not len(codes):
        raise ValueError("labels must name the class of at least one row; all are missing.")
    weights = 1 / codes.bincount()[codes].double() if balanced else torch.ones_like(shares)
    return float((shares * weights).sum() / weights.sum())


def effective_rank(A: Representation) -> float:
    """The exponential of the entropy of the centred data's singular values, as shares of their sum.

    It counts the directions that the data span, each by its spread (Roy and Vetterli, 2007). Unlike the
    intrinsic dimension it also counts those that a curved manifold only bends into.

    Parameters
    ----------
    A : array-like of shape (points, features), or Neighbors
        A representation.

    Returns
    -------
    float
        The effective rank, from 1 to the rank.

    Examples
    --------
    >>> import torch, torchid
    >>> round(torchid.metrics.effective_rank(torch.randn(2000, 3).repeat(1, 10)))
    3
    """
    points = _points(A, "A")
    singular = covariance_spectrum(points[None], None, points.device)[0].clamp_min(0).sqrt()
    return math.exp(torch.special.entr(singular / singular.sum()).sum())


def compare(
    representations: Mapping[Any, Representation] | Sequence[Representation],
    others: Mapping[Any, Representation] | Sequence[Representation] | None = None,
    measure: str = "overlap",
    *,
    k: int | None = None,
    metric: str = "euclidean",
) -> Any:
    """One measure between all pairs of representations, with one search of each.

    Parameters
    ----------
    representations : dict or list of array-likes of shape (points, features), or of Neighbors
        The rows of the result, such as a network's layers.
    others : dict or list of the same, optional
        Its columns; by default the same again.
    measure : {"overlap", "imbalance", "cka"}, default="overlap"
        `neighbor_overlap`, `information_imbalance` from row to column, or `cka`.
    k : int, optional
        By default 30 for the overlap and 1 for the imbalance.
    metric : str, default="euclidean"
        As in `torchid.knn`. A `torchid.Neighbors` brings its own, and CKA has none.

    Returns
    -------
    pandas.DataFrame
        The values. `torchid.plot.probe.plot_comparison` draws them.

    Examples
    --------
    >>> import torch, torchid
    >>> A = torch.randn(1000, 4)
    >>> torchid.metrics.compare({"whole": A, "half": A[:, :2]}, measure="cka").round(1)
           whole  half
    whole    1.0   0.7
    half     0.7   1.0
    """
    import pandas as pd

    rows = _named(representations)
    columns = rows if others is None else _named(others)
    frame = pd.DataFrame(_matrix(rows, columns, measure, k, metric).cpu().numpy(), list(rows), list(columns))
    frame.attrs["measure"] = measure
    return frame


def _named(representations: Any) -> dict[Any, Representation]:
    if not isinstance(representations, Mapping | list | tuple) or not representations:
        raise ValueError("The representations must be a dict or a list with at least one array.")
    return dict(
        representations.items() if isinstance(representations, Mapping) else enumerate(representations)
    )


def _matrix(
    rows: dict[Any, Any], columns: dict[Any, Any], measure: str, k: int | None, metric: str
) -> Tensor:
    check_choice(measure, "measure", ("overlap", "imbalance", "cka"))
    sizes = [(name, _n_rows(one, str(name))) for name, one in [*rows.items(), *columns.items()]]
    if len({size for _, size in sizes}) > 1:
        listed = ", ".join(
            f"{name} has {size:,}" for size, name in {size: name for name, size in sizes}.items()
        )
        raise ValueError(f"The rows must be the same inputs, but {listed}.")
    if measure == "cka":
        return _alignments(rows, columns)
    k = check_count((1 if measure == "imbalance" else _OVERLAP_K) if k is None else k, "k")
    found = [_nearest(one, k, metric, str(name)) for name, one in rows.items()]
    nearest = torch.stack([indices.to(found[0].device) for indices in found], 1)
    if measure == "imbalance":
        ranks = [_ranks(one, nearest.flatten(1), metric, str(name)) for name, one in columns.items()]
        return torch.stack(ranks, 1).unflatten(0, (len(rows), k)).mean(1) * 2 / len(nearest)
    if columns is not rows:
        found = [_nearest(one, k, metric, str(name)) for name, one in columns.items()]
    hits = [
        _among(nearest.flatten(1), indices.to(nearest.device)).view_as(nearest).sum((0, 2))
        for indices in found
    ]
    return torch.stack(hits, 1).double() / (len(nearest) * k)


def _n_rows(data: Representation, name: str) -> int:
    shape = np.shape(data.indices if isinstance(data, Neighbors) else data)
    if len(shape) != 2:
        raise ValueError(
            f"{name} must have shape (points, features); got {tuple(shape)}. Pool or flatten it."
        )
    if isinstance(data, Neighbors) and (
        data.queries is not None or data.mask is not None or data.n_elsewhere
    ):
        raise ValueError(
            f"{name} must be the Neighbors of one whole cloud: without queries, mask or process group."
        )
    return shape[0]


def _points(data: Representation, name: str) -> Tensor:
    if isinstance(data, Neighbors) and data.metric == "precomputed":
        raise ValueError(f"This measure needs the points of {name}, which holds only distances.")
    return as_points(data.points if isinstance(data, Neighbors) else data, name=name)


def _nearest(data: Representation, k: int, metric: str, name: str) -> Tensor:
    """``(points, k)`` indices. A `Neighbors` is searched further only if it has too few."""
    _n_rows(data, name)
    try:
        with torch.no_grad():
            if not isinstance(data, Neighbors):
                data = knn(data, k, metric)
            elif data.indices.shape[1] < k:
                data = knn(data.points, k, data.metric, period=data.space.period)
    except ValueError as error:
        raise ValueError(f"In {name}: {error}") from None
    return as_tensor(data.indices)[:, :k]


def _among(wanted: Tensor, indices: Tensor) -> Tensor:
    """Whether each of a row's ``wanted`` numbers is among that row's ``indices``."""
    ordered = indices.sort(1).values
    return ordered.gather(1, torch.searchsorted(ordered, wanted).clamp_max_(ordered.shape[1] - 1)) == wanted


def _ranks(data: Representation, targets: Tensor, metric: str, name: str) -> Tensor:
    source, space = (
        (data.points, data.space) if isinstance(data, Neighbors) else (data, Space.checked(metric, None, 1))
    )
    dense = isinstance(source, np.ndarray) or (isinstance(source, Tensor) and source.layout == torch.strided)
    if space.metric == "precomputed" and not dense and not hasattr(source, "columns"):
        raise ValueError(
            f"The imbalance ranks all the points of {name}, which lists only the nearest. Pass its points."
        )
    points = as_points(source, name=name)
    if space.metric == "precomputed" and points.shape[0] != points.shape[1]:
        raise ValueError(
            f"metric='precomputed' needs a square matrix; {name} has shape {tuple(points.shape)}."
        )
    if space.metric == "cosine" and not points.any(1).all():
        raise ValueError(f"A row of {name} is all zeros: it has no cosine distance.")
    return mean_ranks(points, space, targets.to(points.device)).to(targets.device)


def _alignments(rows: dict[Any, Any], columns: dict[Any, Any]) -> Tensor:
    named = [*rows.items(), *(() if columns is rows else columns.items())]
    clouds = [_points(one, str(name)) for name, one in named]
    n_points, width = len(clouds[0]), sum(cloud.shape[1] for cloud in clouds)
    work = n_points * width * min(n_points, width)
    dtype = max((product_type(cloud, work) for cloud in clouds), key=lambda kind: kind.itemsize)
    clouds = [centred(cloud, dtype).to(clouds[0].device) for cloud in clouds]
    products = clouds[0].new_zeros(len(clouds), len(clouds), dtype=torch.float64)
    with torch.autocast(products.device.type, enabled=False):
        if width <= n_points:
            for i, j in zip(*np.triu_indices(len(clouds)), strict=True):
                if i == j or columns is rows or i < len(rows) <= j:
                    products[i, j] = products[j, i] = (clouds[i].T @ clouds[j]).double().square().sum()
        else:
            # The same sums, from tiles of the points' Gram matrices.
            side = math.isqrt(chunk_rows(len(clouds), products.device))
            for top, left in zip(*np.triu_indices(-(-n_points // side)), strict=True):
                grams = [x[top * side :][:side] @ x[left * side :][:side].T for x in clouds]
                tiles = torch.stack(grams).flatten(1).double()
                products += tiles @ tiles.T * (1 if top == left else 2)
    norms = products.diagonal().sqrt()
    if not norms.all():
        raise ValueError(f"CKA is undefined: the rows of {named[int(norms.argmin())][0]} are all equal.")
    return (products / norms / norms[:, None]).clamp_max(1)[: len(rows), -len(columns) :]
