"""`knn`, the public search, and the `Neighbors` that it returns."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchid.distributed import Group, all_reduce_sum, check_ranks_agree, gather_objects, raise_on_all_ranks
from torchid.inputs import (
    ArrayLike,
    Device,
    Output,
    as_mask,
    as_tensor,
    check_choice,
    check_count,
    check_points,
    float_type,
    resolve_device,
)
from torchid.memory import budget
from torchid.neighbors.approximate import approximate
from torchid.neighbors.backends.chain import BACKENDS
from torchid.neighbors.cloud import Cloud
from torchid.neighbors.graph import ROUNDED_ZERO, graph_from_arrays
from torchid.neighbors.space import Space
from torchid.readback import check_on_host
from torchid.sparse import SparseRows, stored_values, with_dtype
from torchid.state import Storable


@dataclass(frozen=True, eq=False)
class Neighbors(Storable):
    """The result of `knn`. Every estimator that takes ``X`` for its distances takes this in its place.

    Attributes
    ----------
    distances : array or tensor of shape (..., queries, k)
        Ascending; inf in the rows of masked points.
    indices : array or tensor of shape (..., queries, k)
        Rows of ``points``, with equal distances in index order; -1 in the rows of masked points.
    points : array or tensor of shape (..., points, features)
        The data that were searched, so that an estimator can search further.
    space : Space
        The metric and the period.
    mask : array or tensor of shape (..., points), or None
        False on the rows that were ignored.
    queries : array-like or None
        The separate query points, or None if they were the points themselves.
    recall : float
        1 for an exact search; else the share of true neighbours found for a sample of the queries.
    n_elsewhere : int
        How many more points were searched, on the other ranks of a process group.

    Examples
    --------
    >>> import torchid
    >>> X = torchid.datasets.random_manifold(500, dimension=3, n_features=10, random_state=0)
    >>> neighbors = torchid.knn(X, k=10)
    >>> tuple(neighbors.indices.shape), neighbors.metric
    ((500, 10), 'euclidean')
    >>> round(float(torchid.MLE(k=10).fit(neighbors).dimension_))
    3
    """

    distances: Any
    indices: Any
    points: Any
    space: Space
    mask: Any = None
    queries: Any = None
    recall: float = 1.0
    n_elsewhere: int = 0

    @property
    def metric(self) -> str:
        """The metric's name."""
        return self.space.metric

    @classmethod
    def from_arrays(cls, distances: ArrayLike, indices: ArrayLike, metric: str = "euclidean") -> "Neighbors":
        """Another library's search of some points among themselves.

        Estimators on distance ratios take the result. Those that need the points, or more neighbours than
        there are here, say so.

        Parameters
        ----------
        distances : array-like of shape (points, k)
            The distances to each point's nearest, in any order.
        indices : array-like of shape (points, k)
            Their rows. A point itself is dropped from its list, and so is an index of -1.
        metric : str, default="euclidean"
            What the distances are. "sqeuclidean", as FAISS returns, and "cosine" are squares of lengths and
            would halve every dimension, so their roots are taken. Any other name keeps them as they are.

        Returns
        -------
        Neighbors
            With ``metric="precomputed"``, a sparse graph for ``points``, and as many neighbours as every
            row has.

        Examples
        --------
        >>> import torchid
        >>> from sklearn.neighbors import NearestNeighbors
        >>> X = torchid.datasets.random_manifold(500, dimension=3, random_state=0).numpy()
        >>> neighbors = torchid.Neighbors.from_arrays(*NearestNeighbors().fit(X).kneighbors(X, 6))
        >>> neighbors.indices.shape, round(torchid.TwoNN().fit(neighbors).dimension_)
        ((500, 5), 3)
        """
        graph = graph_from_arrays(distances, indices, metric)
        found = knn(SparseRows(graph), max(1, int(np.diff(graph.indptr).min())), "precomputed")
        return Output.like(distances)(found)


def knn(
    X: ArrayLike,
    k: int,
    metric: str = "euclidean",
    backend: str = "auto",
    *,
    queries: ArrayLike | None = None,
    period: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    exact: bool = True,
    device: Device = None,
    process_group: Group = None,
) -> Neighbors:
    """The ``k`` nearest neighbours of every point, itself excluded. Duplicate rows are not merged.

    Distances equal those of float64 brute force to 1e-5 relative, whatever the back end.
    They carry a gradient if ``X`` or ``queries`` does.

    Parameters
    ----------
    X : array-like of shape (..., points, features)
        The points, or their ``(..., points, points)`` distances if the metric is "precomputed". Sparse rows
        stay sparse; in sparse distances, absent entries are not neighbours.
    k : int
        The number of neighbours.
    metric : {"euclidean", "cosine", "manhattan", "hamming", "precomputed"}, default="euclidean"
        Cosine distance is 1 - cos, and Hamming distance the share of features that differ.
    backend : {"auto", "faiss", "kdtree", "torch"}, default="auto"
        What proposes the candidates. It changes the time alone.
    queries : array-like of shape (..., queries, features), optional
        Points to search for in place of the rows of ``X``; if precomputed, their distances to those.
    period : float or array-like of shape (features,), optional
        The side of a periodic box, or one side per feature with inf for an open axis.
    mask : array-like of shape (..., points), optional
        False on rows to ignore, such as the padding of a batch.
    exact : bool, default=True
        False searches an approximate FAISS index and measures its recall.
    device : str or torch.device, optional
        Where to compute; by default, where ``X`` is.
    process_group : torch.distributed.ProcessGroup, optional
        ``X`` and ``queries`` are this rank's rows. Indices count through the ranks in order.

    Returns
    -------
    Neighbors
        Distances and indices: tensors on the device of ``X`` if it is a tensor, else NumPy arrays.

    Examples
    --------
    >>> import torchid
    >>> neighbors = torchid.knn([[0.0], [1.0], [3.0]], k=2)
    >>> neighbors.indices.tolist()
    [[1, 2], [0, 2], [1, 0]]
    >>> neighbors.distances.tolist()
    [[1.0, 3.0], [1.0, 2.0], [2.0, 3.0]]
    """
    check_ranks_agree(
        {"k": k, "backend": backend, "exact": exact, "having queries": queries is not None}, process_group
    )
    k = check_count(k, "k")
    check_choice(backend, "backend", BACKENDS)
    points, cloud = open_cloud(X, metric, period, mask, device, backend, process_group)
    with raise_on_all_ranks(process_group):
        asking = None if queries is None else _check_queries(queries, points, cloud)
        tracked = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (points, asking))
        if tracked and process_group is not None:
            raise ValueError("Distances across a process group carry no gradient; detach the data first.")
    count = fewest_points(cloud)
    if count < k + (asking is None):
        raise ValueError(
            f"k={k} neighbours need at least {k + (asking is None)} points; got n_samples={count}."
        )
    if asking is not None and any(gather_objects(float_type(asking.dtype) != cloud.dtype, process_group)):
        if cloud.dtype == torch.float32:
            cloud = Cloud(
                with_dtype(cloud.points, torch.float64),
                cloud.space,
                cloud.mask,
                cloud.device,
                backend,
                process_group,
            )
        asking = with_dtype(asking, torch.float64)

    recall = 1.0
    if not exact:
        lengths, indices, recall = approximate(cloud, asking, k)
    else:
        lengths, indices = cloud.neighbors(k) if asking is None else cloud.nearest(asking, k)
    if tracked:
        lengths = _with_gradient(cloud, points, asking, indices)
    distances = cloud.space.to_distances(lengths)
    ignored = None if cloud.mask is None or asking is not None else ~cloud.mask[..., None]
    if cloud.is_graph or (metric == "precomputed" and isinstance(asking, SparseRows)):
        known_neighbors(distances, ignored, k)
    check_finite(distances, ignored, process_group)
    if ignored is not None:
        distances, indices = distances.masked_fill(ignored, math.inf), indices.masked_fill(ignored, -1)

    output, shape = Output.like(X), (*points.shape[:-2], indices.shape[1], k)
    return Neighbors(
        output(distances.reshape(shape).contiguous()),
        output(indices.reshape(shape)),
        output(points),
        cloud.space,
        None if cloud.mask is None else output(cloud.mask.reshape(points.shape[:-1])),
        queries,
        recall,
        cloud.size - points.shape[-2],
    )


def open_cloud(
    X: ArrayLike,
    metric: str,
    period: ArrayLike | None,
    mask: ArrayLike | None,
    device: Device,
    backend: str,
    group: Group,
) -> tuple[Tensor, Cloud]:
    """Validate a user's data and settings. Returns the data as a tensor, and as a `Cloud`."""
    check_ranks_agree({"metric": metric, "period": period}, group)
    present = None
    with raise_on_all_ranks(group):
        points = as_tensor(X)
        if isinstance(points, SparseRows) and metric == "precomputed":
            points = SparseRows(points.tocsr(), graph=True)
        if mask is not None:
            present = as_mask(mask, points)
            points = _without_padding(points, present, metric)
    points = check_points(points, batched=True, group=group)
    flat = points.reshape(math.prod(points.shape[:-2]), *points.shape[-2:])
    if present is not None:
        present = present.reshape(flat.shape[:2])
    with raise_on_all_ranks(group):
        space = Space.checked(metric, period, points.shape[-1])
        _check_domain(flat, present, space, "X")
        if metric == "precomputed" and (group is not None or flat.shape[1] != flat.shape[2]):
            raise ValueError(
                f"metric='precomputed' needs a square matrix in one process; got shape {tuple(points.shape)}."
            )
        if metric == "precomputed" and _has_similarities(flat):
            raise ValueError(
                "A precomputed matrix must hold distances, with 0 on its diagonal, not similarities."
            )
        where = resolve_device(device, points)
    return points, Cloud(flat, space, present, where, backend, group)


def _without_padding(points: Tensor, present: Tensor, metric: str) -> Tensor:
    """The points with 0 in the masked rows, which may hold anything, NaN included."""
    if isinstance(points, SparseRows):
        matrix = points.tocsr().copy()
        matrix.data[np.repeat(~present.numpy(), np.diff(matrix.indptr))] = 0
        return SparseRows(matrix, points.graph)

    def cleared(values: Tensor, kept: Tensor) -> Tensor:
        # Older torch can multiply wide unsigned integers, but not select among them.
        return values.where(kept, 0) if values.is_floating_point() else values * kept.to(values.dtype)

    # Data that stream are copied only to clear a NaN.
    if points.nbytes <= budget(points.device) or (
        points.is_floating_point() and not math.isfinite(points.detach().sum())
    ):
        points = cleared(points, present[..., None])
    square = metric == "precomputed" and points.shape[-1] == points.shape[-2]
    return cleared(points, present[..., None, :]) if square else points


def _has_similarities(matrix: Tensor) -> bool:
    if isinstance(matrix, SparseRows):
        return bool((matrix.tocsr().diagonal() > ROUNDED_ZERO * matrix.tocsr().max()).any())
    return bool((matrix.diagonal(dim1=1, dim2=2) > ROUNDED_ZERO * matrix.amax(-1)).any())


def count_points(cloud: Cloud) -> Tensor:
    """``(batch,)`` unmasked points of each cloud, on all ranks."""
    if cloud.mask is None:
        return torch.full(cloud.points.shape[:1], cloud.size, device=cloud.device)
    return all_reduce_sum(cloud.mask.sum(1), cloud.group)


def fewest_points(cloud: Cloud) -> int:
    """The least of `count_points`."""
    return cloud.size if cloud.mask is None else int(count_points(cloud).min())


def check_finite(distances: Tensor, ignored: Tensor | None, group: Group) -> None:
    """Refuse distances that overflowed their dtype."""
    last = distances[..., -1:].detach()

    def check(largest: Tensor) -> None:
        if largest.isinf():
            raise ValueError(f"The distances between these points overflow {last.dtype}; rescale the data.")

    last = last if ignored is None else last.masked_fill(ignored, 0)
    largest = last.max() if last.numel() else last.sum()
    check_on_host(
        check, largest if group is None else all_reduce_sum(largest.where(largest.isinf(), 0), group)
    )


def known_neighbors(lengths: Tensor, ignored: Tensor | None, fewest: int) -> int:
    """How many neighbours a search of a graph found for every row. Fewer than ``fewest`` are refused."""
    counts = lengths.isfinite().sum(-1, keepdim=True)
    counts = counts if ignored is None else counts.masked_fill(ignored, lengths.shape[-1])
    if (known := int(counts.min())) < fewest:
        raise ValueError(
            f"{fewest} neighbours are needed, but the graph holds only {known} for "
            f"{int((counts == known).sum()):,} of its rows. Build it with more, or pass the points."
        )
    return known


def _check_domain(points: Tensor, mask: Tensor | None, space: Space, name: str) -> None:
    if (
        space.metric == "precomputed"
        and (values := stored_values(points)).numel()
        and float(values.amin()) < 0
    ):
        raise ValueError(
            f"Negative values in data: {name} must hold distances, but has {float(values.amin()):g}."
        )
    if space.metric == "cosine":
        if isinstance(points, SparseRows):
            empty = torch.from_numpy(np.diff((points.tocsr() != 0).indptr) == 0).view(points.shape[:-1])
        else:
            empty = ~points.any(-1).bool()
        empty = empty if mask is None else empty & mask
        if bool(empty.any()):
            raise ValueError(
                f"Row {int(empty.nonzero()[0, 1])} of {name} is all zeros: it has no cosine distance."
            )


def _check_queries(queries: ArrayLike, points: Tensor, cloud: Cloud) -> Tensor:
    asking = as_tensor(queries, "queries")
    if cloud.group is None or len(asking):
        check_points(asking, batched=True, name="queries")
    if asking.shape[:-2] != points.shape[:-2] or asking.shape[-1] != points.shape[-1]:
        raise ValueError(
            f"queries need the batch and features of X, {tuple(points.shape)}; got {tuple(asking.shape)}."
        )
    asking = asking.reshape(len(cloud.points), *asking.shape[-2:])
    _check_domain(asking, None, cloud.space, "queries")
    return asking


def _with_gradient(cloud: Cloud, points: Tensor, queries: Tensor | None, indices: Tensor) -> Tensor:
    targets = cloud.space.prepare(points.reshape(cloud.points.shape).to(cloud.dtype), cloud.device)
    starts = targets if queries is None else cloud.space.prepare(queries, cloud.device)
    return cloud.space.lengths(starts, targets, indices).to(cloud.dtype)
