"""The Euclidean search for layers: a custom op that compiles, and distances that carry a gradient."""

import torch
from torch import Tensor

from torchid.neighbors.cloud import search


@torch.library.custom_op("torchid::neighbor_indices", mutates_args=())
def _neighbor_indices(points: Tensor, k: int, mask: Tensor | None, queries: Tensor | None) -> Tensor:
    if not bool(points.isfinite().all() and (queries is None or queries.isfinite().all())):
        raise ValueError("The points contain NaN or inf, so they have no nearest neighbours.")
    return search(points, k, queries=queries, mask=mask)[1].contiguous()


@_neighbor_indices.register_fake
def _(points: Tensor, k: int, mask: Tensor | None, queries: Tensor | None) -> Tensor:
    return points.new_empty(*(points if queries is None else queries).shape[:-1], k, dtype=torch.int64)


def neighbor_indices(
    points: Tensor, k: int, mask: Tensor | None = None, queries: Tensor | None = None
) -> Tensor:
    """The ``(..., queries, k)`` indices of `search`, as one op."""
    return _neighbor_indices(points.detach(), k, mask, None if queries is None else queries.detach())


def pair_distances(queries: Tensor, points: Tensor, indices: Tensor) -> Tensor:
    """``(..., queries, k)`` Euclidean distances to the indexed points. The gradient at 0 is 0."""
    near = points.take_along_dim(indices.flatten(-2)[..., None], -2).unflatten(-2, indices.shape[-2:])
    return torch.linalg.vector_norm(near - queries[..., None, :], dim=-1)
