"""The neighbour search for layers: custom ops that compile, with a sparse backward pass."""

import math
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from torchid.inputs import check_points
from torchid.neighbors import Blend, Cloud, blend, count_copies, fewest_points, identical_rows, rebin
from torchid.numerics import take_rows

# The search reads its certificates on the host, which a CUDA graph can't hold.
_TAGS = (torch.Tag.cudagraph_unsafe,)
# Sums of masses miss a whole number by less than this.
_ROUNDING = 1e-6
# Blended lists have no fixed shape that a compiled graph could save. They live as long as the indices that
# were returned in their place, and are found again if those have been moved, as offloading does.
_BLENDS: WeakKeyDictionary[torch.UntypedStorage, Blend] = WeakKeyDictionary()


@torch.library.custom_op("torchid::distinct_distances", mutates_args=(), tags=_TAGS)
def distinct_distances(
    points: Tensor, k: int, mask: Tensor | None, queries: Tensor | None, leading: bool, strict: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Differentiable Euclidean distances to the ``k`` nearest distinct ``(batch, points, features)``.

    The rows are the points, or the ``queries``. Those are the ``leading`` points, or else skip any point that
    coincides with them. With ``strict``, a cloud of ``k`` points or fewer is an error.

    Returns ``(batch, rows, k)`` distances, inf where there is no neighbour, and indices, -1 if repeats were
    blended. Then, as ``(batch, rows)``: each row's weight, the distance that bounds its gradient, and the row
    that it is a copy of, or itself.
    """
    check_points(points.squeeze(0), batched=True, name="Z" if queries is None or leading else "The reference")
    if queries is not None:
        check_points(queries.squeeze(0), batched=True, name="Z")
    cloud = _cloud(points, mask)
    if strict and (fewest := fewest_points(cloud)) <= k:
        raise ValueError(f"k={k} neighbours need at least {k + 1} points in each cloud; got {fewest}.")
    n_rows = (points if queries is None else queries).shape[1]
    found = (
        blend(cloud, k, n_rows) if queries is None or leading else _from_queries(cloud, queries.detach(), k)
    )
    distances, indices, nearest = found.lengths, found.indices, found.lengths[..., 0]
    if found.masses is not None:
        units = found.masses.new_ones(*nearest.shape, k)
        covered = units.cumsum(-1) <= found.masses.sum(-1, keepdim=True) + _ROUNDING
        nearest = (distances / found.masses).amin(-1)
        logs = rebin(distances.double().log().nan_to_num(posinf=0.0), found.masses, units)
        distances, indices = logs.exp().where(covered, math.inf), indices.new_full(logs.shape, -1)
        _BLENDS[indices.untyped_storage()] = found
    distances, weights, nearest = (
        x.to(points.dtype).contiguous() for x in (distances, found.weights, nearest)
    )
    return distances, indices.contiguous(), weights, nearest.clone(), found.original.contiguous()


def _cloud(points: Tensor, mask: Tensor | None) -> Cloud:
    return Cloud(points, mask=None if mask is None or bool(mask.all()) else mask)


def _from_queries(cloud: Cloud, queries: Tensor, k: int) -> Blend:
    distances, indices = cloud.nearest(queries, k + 1)
    if bool((distances[..., 1:] == distances[..., :-1]).any()):
        first = identical_rows(cloud.points, cloud.mask)[1] == 0
        distances, indices = cloud.restricted(first if cloud.mask is None else first & cloud.mask).nearest(
            queries, k + 1
        )
    same = torch.arange(k + 1, device=queries.device) < count_copies(distances)[..., None]
    distances, order = distances.masked_fill(same, math.inf).sort(stable=True)
    rows = torch.arange(queries.shape[1], device=queries.device).repeat(len(queries), 1)
    return Blend(distances[..., :k], indices.gather(-1, order[..., :k]), None, torch.ones_like(rows), rows)


@distinct_distances.register_fake
def _(
    points: Tensor, k: int, mask: Tensor | None, queries: Tensor | None, leading: bool, strict: bool
) -> tuple[Tensor, ...]:
    rows = (points if queries is None else queries).shape[:2]
    distances, indices = points.new_empty(*rows, k), points.new_empty(*rows, k, dtype=torch.int64)
    return distances, indices, points.new_empty(rows), points.new_empty(rows), indices.new_empty(rows)


@torch.library.custom_op("torchid::distinct_distances_backward", mutates_args=(), tags=_TAGS)
def _gradient(
    gradient: Tensor,
    points: Tensor,
    mask: Tensor | None,
    queries: Tensor | None,
    distances: Tensor,
    indices: Tensor,
    original: Tensor,
) -> Tensor:
    """The gradient of the queries, or of the points if there are none."""
    if int(indices[0, 0, 0]) < 0:
        of_logs = (gradient * distances).where(distances.isfinite(), 0).double()
        found = _BLENDS.get(indices.untyped_storage()) or blend(_cloud(points, mask), *distances.shape[:0:-1])
        distances, indices, masses, *_ = found
        assert masses is not None
        gradient = rebin(of_logs, torch.ones_like(of_logs), masses).to(points.dtype) / distances
    pulls = _pulls(gradient, points, queries, distances, indices)
    if torch.equal(original, torch.arange(original.shape[1], device=original.device).expand_as(original)):
        return pulls
    # Copies share their original's gradient, as they do just before they meet.
    real = torch.ones_like(original) if mask is None else mask[:, : original.shape[1]].long()
    sizes = torch.zeros_like(original).scatter_add_(1, original, real).gather(1, original)
    return take_rows(pulls, original) * (real / sizes.clamp_min(1).to(pulls.dtype))[..., None]


@_gradient.register_fake
def _(gradient: Tensor, points: Tensor, mask: Tensor | None, queries: Tensor | None, *_: Tensor) -> Tensor:
    return points.new_empty((points if queries is None else queries).shape)


def _pulls(
    gradient: Tensor, points: Tensor, queries: Tensor | None, distances: Tensor, indices: Tensor
) -> Tensor:
    """Each pair pulls on its two ends by ``w (x_i - x_j)``, summed without forming the differences."""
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
        return pulls.addcmul(starts, weights.sum(1, keepdim=True)).view(queries.shape)

    # Sorted by their far end, the pairs sum in a fixed order, which a scatter on CUDA would not.
    sorted_ends, order = ends.flatten().sort(stable=True)
    offsets = torch.searchsorted(sorted_ends, torch.arange(len(table), device=points.device))
    sources, pushes = order // ends.shape[1], -weights.flatten()[order]
    incoming = partial(embedding_bag, sources, offsets=offsets, per_sample_weights=pushes, mode="sum")
    degree = weights.sum(1, keepdim=True) - incoming(torch.ones_like(table[:, :1]))
    pulls = embedding_bag(ends, table, per_sample_weights=-weights, mode="sum")
    pulls += incoming(table)
    return pulls.addcmul_(table, degree).view(points.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(inputs[0], *inputs[2:4], *output[:2], output[-1])


def _backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    pulls = _gradient(gradient, *saved)
    return (pulls, *[None] * 5) if saved[2] is None else (None, None, None, pulls, None, None)


distinct_distances.register_autograd(_backward, setup_context=_save)
