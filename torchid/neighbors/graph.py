"""A user's own neighbours, as a sparse graph of distances in which an absent entry is no neighbour."""

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from torchid.inputs import ArrayLike, as_tensor, float_type
from torchid.sparse import SparseRows

ROUNDED_ZERO = 1e-3
"""Another library's rounding may leave a distance of 0 off by this share of the largest."""


def graph_from_arrays(distances: ArrayLike, indices: ArrayLike, metric: str) -> scipy.sparse.csr_array:
    """The graph of lengths for the arguments of `Neighbors.from_arrays`."""
    lengths, columns = (
        as_tensor(distances, "distances").detach().cpu(),
        as_tensor(indices, "indices").cpu(),
    )
    if lengths.ndim != 2 or lengths.shape != columns.shape or columns.is_floating_point():
        raise ValueError(
            "distances and integer indices, in that order, must share a shape (points, k); got "
            f"{lengths.dtype} {tuple(lengths.shape)} and {columns.dtype} {tuple(columns.shape)}."
        )
    lengths, columns, n_points = lengths.to(float_type(lengths.dtype)), columns.long(), len(columns)
    if bool((columns >= n_points).any()):
        raise ValueError(
            f"indices name row {int(columns.max())} of {n_points}: each point needs its own row."
        )
    rows = torch.arange(n_points, device="cpu")[:, None].expand_as(columns)
    listed = (columns >= 0) & (columns != rows)
    if metric in ("sqeuclidean", "cosine"):
        # Rounding can leave the square for a copy just below 0.
        lengths = lengths.masked_fill((lengths < 0) & (lengths > -ROUNDED_ZERO * lengths[listed].max()), 0)
        lengths = lengths.sign() * (lengths.abs() * (1 + (metric == "cosine"))).sqrt()
    entries = lengths[listed].numpy(), (rows[listed].numpy(), columns[listed].numpy())
    graph = scipy.sparse.csr_array(entries, (n_points, n_points))
    if graph.nnz < len(entries[0]):
        raise ValueError("A row of indices names the same neighbour twice.")
    return graph


def nearest_in_graph(queries: SparseRows, k: int, own: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """``(1, queries, k)`` lengths and indices from each query's stored distances; inf where they run out."""
    graph = queries.tocsr().tocoo()
    usable = graph.col != own.cpu().numpy().ravel()[graph.row]
    if mask is not None:
        usable &= mask[0].cpu().numpy()[graph.col]
    rows, columns, values = graph.row[usable], graph.col[usable], graph.data[usable]
    order = np.lexsort((values, rows))
    ranks = np.arange(len(rows)) - np.searchsorted(rows, np.arange(graph.shape[0]))[rows]
    lengths, indices = np.full((graph.shape[0], k), np.inf), np.zeros((graph.shape[0], k), np.int64)
    at, order = (rows[ranks < k], ranks[ranks < k]), order[ranks < k]
    lengths[at], indices[at] = values[order], columns[order]
    return torch.from_numpy(lengths)[None], torch.from_numpy(indices)[None]
