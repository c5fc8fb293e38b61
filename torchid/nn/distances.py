"""The neighbour search for layers: one custom op that compiles, with a sparse backward pass."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from torchid.inputs import check_points
from torchid.neighbors import (
    Cloud,
    count_copies,
    count_points,
    identical_rows,
    merge_copies,
    roots,
    without_identical,
)
from torchid.numerics import take_rows


# The search reads its certificates on the host, which a CUDA graph can't hold.
@torch.library.custom_op("torchid::distinct_distances", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def distinct_distances(
    points: Tensor, k: int, mask: Tensor | None = None, queries: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Differentiable Euclidean distances to the ``k`` nearest distinct ``(batch, points, features)``.

    Returns ``(batch, rows, k)`` distances and indices, and ``(batch, rows)`` the row that each is a copy of,
    or itself. The rows are the points, or the ``queries``, which skip a point that coincides with them.
    A distance is inf where there is no neighbour: in masked rows and copies, and past the distinct points.
    """
    check_points(points.squeeze(0), batched=True, name="Z" if queries is None else "The reference")
    cloud = Cloud(points, mask=mask)
    if (fewest := int(count_points(cloud).min())) <= k:
        raise ValueError(f"k={k} neighbours need at least {k + 1} points in each cloud; got {fewest}.")
    rows = points if queries is None else check_points(queries.squeeze(0), batched=True, name="Z")
    original = torch.arange(rows.shape[-2], device=points.device).repeat(len(points), 1)
    if queries is None:
        cloud, original, distances, indices, _ = merge_copies(*without_identical(cloud, original), None, k)
        original = roots(original, cloud)
        if cloud.mask is not None:
            distances = distances.masked_fill(~cloud.mask[..., None], math.inf)
    else:
        distances, indices = _from_queries(cloud, queries.detach(), k)
    return distances.contiguous(), indices.contiguous(), original


def _from_queries(cloud: Cloud, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    distances, indices = cloud.nearest(queries, k + 1)
    if bool((distances[..., 1:] == distances[..., :-1]).any()):
        first = identical_rows(cloud.points, cloud.mask)[1] == 0
        distances, indices = cloud.restricted(first if cloud.mask is None else first & cloud.mask).nearest(
            queries, k + 1
        )
    same = torch.arange(k + 1, device=queries.device) < count_copies(distances)[..., None]
    kept = torch.arange(k, device=queries.device) + same[..., :1]
    return distances.masked_fill(same, math.inf).gather(-1, kept), indices.gather(-1, kept)


@distinct_distances.register_fake
def _(
    points: Tensor, k: int, mask: Tensor | None = None, queries: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    rows = (points if queries is None else queries).shape[:2]
    return (
        points.new_empty(*rows, k),
        points.new_empty(*rows, k, dtype=torch.int64),
        points.new_empty(rows, dtype=torch.int64),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(inputs[0], inputs[3], *output[:2])


def _backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    """Each pair pulls on its two ends by ``w (x_i - x_j)``, summed without forming the differences.

    Separate queries get a gradient and their points none.
    """
    points, queries, distances, indices = ctx.saved_tensors
    n_clouds, n_points, _ = points.shape
    # Centring keeps the sums from cancelling, and the unit keeps 1 / r^2 from overflowing.
    origin = take_rows(points, take_rows(indices[..., 0], distances[..., 0].argmin(1, keepdim=True)))
    unit = (
        distances.nan_to_num(posinf=0.0).amax((1, 2), keepdim=True).clamp_min(torch.finfo(points.dtype).tiny)
    )
    weights = (gradient / (distances / unit)).flatten(0, 1)
    table = (points - origin).div_(unit).flatten(0, 1)
    ends = (indices + n_points * torch.arange(n_clouds, device=points.device)[:, None, None]).flatten(0, 1)
    if queries is not None:
        pulls = embedding_bag(ends, table, per_sample_weights=-weights, mode="sum")
        starts = ((queries - origin) / unit).flatten(0, 1)
        return None, None, None, pulls.addcmul(starts, weights.sum(1, keepdim=True)).view_as(queries)

    # Sorted by their far end, the pairs sum in a fixed order, which a scatter on CUDA would not.
    sorted_ends, order = ends.flatten().sort(stable=True)
    offsets = torch.searchsorted(sorted_ends, torch.arange(len(table), device=points.device))
    incoming = {"offsets": offsets, "per_sample_weights": -weights.flatten()[order], "mode": "sum"}
    sources = order // ends.shape[1]
    degree = weights.sum(1, keepdim=True) - embedding_bag(sources, torch.ones_like(table[:, :1]), **incoming)
    pulls = embedding_bag(ends, table, per_sample_weights=-weights, mode="sum")
    pulls += embedding_bag(sources, table, **incoming)
    return pulls.addcmul_(table, degree).view_as(points), None, None, None


distinct_distances.register_autograd(_backward, setup_context=_save)
