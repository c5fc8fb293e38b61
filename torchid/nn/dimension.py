"""The intrinsic dimension of a batch as a differentiable layer, and a loss on it."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchid.dimension.ratios import masked_mean, ratio_statistic
from torchid.distributed import Group, all_reduce_sum, first_row, gather_rows, raise_on_all_ranks, world_size
from torchid.inputs import as_mask, check_choice, check_count, check_number, check_points, float_type
from torchid.memory import check_memory
from torchid.nn.distances import distinct_distances

# Neighbours that are all equally far have an infinite estimate; it stops at this many times the features.
_CEILING = 10
# Distances below this share of a point's norm are as likely to be rounding as geometry.
_RESOLUTION = 1e-4
# Keeps the logarithm finite where there is no ratio.
_LOWEST = 0.01


def _as_buffers(method: Callable[..., Any]) -> Any:
    """A method of `torch.nn.Module` that sees the queue's tensors as buffers while it runs.

    They can't stay buffers: DistributedDataParallel overwrites those with rank 0's before every step.
    """

    def wrapped(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        self._buffers.update({name: vars(self).pop(name) for name in ("points", "filled")})
        try:
            return method(self, *args, **kwargs)
        finally:
            vars(self).update(self._buffers)
            self._buffers.clear()

    return wrapped


class MemoryQueue(nn.Module):
    """The latest ``size`` points that a layer saw in training mode. They are part of its ``state_dict``.

    Under DistributedDataParallel each rank keeps its own.

    Parameters
    ----------
    size : int
        How many points to hold.
    n_features : int
        Their number of features.

    Examples
    --------
    >>> import torch
    >>> from torchid.nn import IntrinsicDimension, MemoryQueue
    >>> layer = IntrinsicDimension(queue=MemoryQueue(512, 3))
    >>> values = [layer(batch) for batch in torch.randn(16, 32, 3)]
    >>> round(float(values[-1]))
    3
    """

    points: Tensor
    filled: Tensor

    _apply = _as_buffers(nn.Module._apply)
    _save_to_state_dict = _as_buffers(nn.Module._save_to_state_dict)
    _load_from_state_dict = _as_buffers(nn.Module._load_from_state_dict)

    def __init__(self, size: int, n_features: int) -> None:
        super().__init__()
        size, n_features = check_count(size, "size"), check_count(n_features, "n_features")
        check_memory(4 * size * n_features, f"A queue of {size:,} points", torch.get_default_device())
        self.points, self.filled = torch.zeros(size, n_features), torch.zeros(size, dtype=torch.bool)

    def _behind(self, Z: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """The batch followed by the queue, detached, and which of those rows are real."""
        if Z.shape[1:] != self.points.shape[1:]:
            raise ValueError(
                f"This queue needs Z of shape (points, {self.points.shape[1]}); got {tuple(Z.shape)}."
            )
        real = self.filled.new_ones(len(Z)) if mask is None else mask
        return torch.cat([Z.detach(), self.points.to(Z.dtype)]), torch.cat([real, self.filled])

    def _keep(self, points: Tensor, real: Tensor) -> None:
        """Hold the first real rows of what `_behind` returned."""
        newest = (~real).byte().argsort(stable=True)[: len(self.points)]
        self.points.copy_(points[newest])
        self.filled.copy_(real[newest])


class _Ratios(NamedTuple):
    """``(..., points)`` sums of log ratios, their numbers, the rows' weights, and the rows that they copy."""

    statistic: Tensor
    n_ratios: Tensor
    weights: Tensor
    original: Tensor

    def pooled(self) -> Tensor:
        return (self.weights * self.n_ratios).sum(-1) / (self.weights * self.statistic).sum(-1)


class IntrinsicDimension(nn.Module):
    """The maximum-likelihood dimension of ``(..., points, features)``, as ``(...)``, with a gradient.

    The value is that of `torchid.MLE`: ``(k - 1) / mean_i sum_j log(r_ik / r_ij)`` over the distinct points.
    Repeats, such as augmented views, fade into one point as they close in, and each keeps a gradient.
    A collapsed cloud uses the neighbours that it has, and reads 0 with fewer than three distinct points.
    The choice of neighbours carries no gradient.

    Parameters
    ----------
    k : int, default=10
        Neighbours per point.
    pointwise : bool, default=False
        Return each point's own estimate, ``(..., points)``; 0 for masked points.
    queue : MemoryQueue, optional
        Take the neighbours from the batch and these earlier points, all detached.
    floor : float, default=0.01
        A point whose nearest neighbour is closer than this share of the mean ``r_k`` has its gradient damped,
        so that none grows past ``1 / floor`` times the usual one. Values are not affected.

    Examples
    --------
    >>> import torch
    >>> from torchid.nn import IntrinsicDimension
    >>> Z = torch.randn(500, 3) @ torch.randn(3, 16)
    >>> round(float(IntrinsicDimension()(Z)))
    3
    """

    def __init__(
        self, k: int = 10, *, pointwise: bool = False, queue: MemoryQueue | None = None, floor: float = 0.01
    ) -> None:
        super().__init__()
        self.k, self.pointwise = check_count(k, "k", 2), pointwise
        self.floor = check_number(floor, "floor", high=1)
        self.queue = queue

    def forward(
        self,
        Z: Tensor,
        mask: Tensor | None = None,
        reference: Tensor | None = None,
        process_group: Group = None,
    ) -> Tensor:
        """Estimate the dimension.

        Parameters
        ----------
        Z : Tensor of shape (..., points, features)
            The clouds.
        mask : Tensor of shape (..., points), optional
            False on padding.
        reference : Tensor of shape (others, features) or (..., others, features), optional
            Points to take the neighbours from instead of ``Z``; detached.
        process_group : ProcessGroup, optional
            ``Z`` holds this rank's rows of one cloud. Every rank gets the pooled value for all rows, with a
            gradient that DistributedDataParallel averages to the single-process one.

        Returns
        -------
        Tensor of shape (...), or (..., points) if pointwise
            The dimension.
        """
        ratios, own = self._ratios(*_checked(Z, mask, process_group), reference, process_group, strict=True)
        if self.pointwise:
            return (ratios.n_ratios / ratios.statistic).gather(-1, ratios.original)[..., own]
        return ratios.pooled()

    def _ratios(
        self, Z: Tensor, mask: Tensor | None, reference: Tensor | None, group: Group, strict: bool
    ) -> tuple[_Ratios, slice]:
        """The ratios of all ranks' rows, and where this rank's lie."""
        Z, mask, own = (Z, mask, slice(None)) if group is None else _all_ranks(Z, mask, group)
        if self.queue is not None and reference is not None:
            raise ValueError("A layer with a queue takes its neighbours from there, not from a reference.")
        points, findable = (Z, mask) if reference is None else (_checked_reference(reference, Z), None)
        if self.queue is not None:
            points, findable = self.queue._behind(Z, mask)
        if strict and points.shape[-2] <= self.k:
            raise ValueError(
                f"k={self.k} neighbours need at least {self.k + 1} points; got {points.shape[-2]}."
            )
        n_clouds = math.prod(Z.shape[:-2])
        results = distinct_distances(
            points.reshape(n_clouds, *points.shape[-2:]),
            self.k,
            None if findable is None else findable.reshape(n_clouds, -1),
            None if points is Z else Z.reshape(n_clouds, *Z.shape[-2:]),
            self.queue is not None,
            strict,
        )
        if self.queue is not None and self.training and findable is not None:
            self.queue._keep(points, findable)
        distances, _, weights, nearest, original = (x.view(Z.shape[:-1] + x.shape[2:]) for x in results)
        found = distances.isfinite() if mask is None else distances.isfinite() & mask[..., None]
        n_ratios = (found.sum(-1) - 1).clamp_min(0).to(Z.dtype)
        # A missing neighbour stands at the farthest one's distance, where it adds nothing to the statistic.
        farthest = distances.where(found, 0).max(-1).values.where(n_ratios > 0, 1)
        distances = distances.where(found, farthest[..., None])
        statistic = ratio_statistic(distances)

        with torch.no_grad():
            spacing = masked_mean(farthest, n_ratios > 0).nan_to_num()[..., None]
            size = torch.linalg.vector_norm(Z, dim=-1).nan_to_num(posinf=0.0)
            floor = torch.maximum(self.floor * spacing, _RESOLUTION * size)
            damping = (nearest / floor).clamp_max(1).square()
        statistic = statistic.detach() + damping * (statistic - statistic.detach())
        statistic = statistic.clamp_min(n_ratios.clamp_min(1e-9) / (_CEILING * Z.shape[-1]))
        return _Ratios(statistic, n_ratios, weights, original), own

    def extra_repr(self) -> str:
        """The settings, for printing."""
        return f"k={self.k}, pointwise={self.pointwise}"


class DimensionLoss(nn.Module):
    """A scalar loss on the dimension ``d`` of ``(..., points, features)``, averaged over the clouds.

    ==========  =========  ==================================
    target      direction  loss
    ==========  =========  ==================================
    a number    None       ``log(d / target)^2``
    a number    "down"     that, but 0 below the target
    a number    "up"       that, but 0 above the target
    None        "down"     ``log d``
    None        "up"       ``-log d``
    ==========  =========  ==================================

    It does not stop a training loop: a short batch uses the neighbours that it has, and a batch with NaN or
    inf gives a NaN loss and gradient, on which a gradient scaler skips the step.

    Parameters
    ----------
    target : float, optional
        The dimension to aim for.
    direction : {None, "up", "down"}, default=None
        Push one way only.
    k : int, default=10
        Neighbours per point.
    pointwise : bool, default=False
        Average the loss on each point's own ``d``, as LDReg does, instead of taking it on the pooled one.
    queue : MemoryQueue, optional
        Take the neighbours from the batch and these earlier points, all detached.
    floor : float, default=0.01
        A point whose nearest neighbour is closer than this share of the mean ``r_k`` has its gradient damped,
        so that none grows past ``1 / floor`` times the usual one. Values are not affected.

    Examples
    --------
    >>> import torch
    >>> from torchid.nn import DimensionLoss
    >>> Z = torch.randn(256, 8, requires_grad=True)
    >>> DimensionLoss(target=3)(Z).backward()
    >>> Z.grad.shape
    torch.Size([256, 8])
    """

    def __init__(
        self,
        target: float | None = None,
        direction: str | None = None,
        *,
        k: int = 10,
        pointwise: bool = False,
        queue: MemoryQueue | None = None,
        floor: float = 0.01,
    ) -> None:
        super().__init__()
        check_choice(direction, "direction", (None, "up", "down"))
        if target is None and direction is None:
            raise ValueError('DimensionLoss needs a target, or direction="up" or "down".')
        self.target, self.direction = None if target is None else check_number(target, "target"), direction
        self.dimension = IntrinsicDimension(k, pointwise=pointwise, queue=queue, floor=floor)

    def forward(
        self,
        Z: Tensor,
        mask: Tensor | None = None,
        reference: Tensor | None = None,
        process_group: Group = None,
    ) -> Tensor:
        """Compute the loss.

        Parameters
        ----------
        Z : Tensor of shape (..., points, features)
            The clouds.
        mask : Tensor of shape (..., points), optional
            False on padding.
        reference : Tensor of shape (others, features) or (..., others, features), optional
            Points to take the neighbours from instead of ``Z``; detached.
        process_group : ProcessGroup, optional
            ``Z`` holds this rank's rows of one cloud. Every rank gets the pooled value for all rows, with a
            gradient that DistributedDataParallel averages to the single-process one.

        Returns
        -------
        Tensor
            A scalar.
        """
        Z, mask = _checked(Z, mask, process_group)
        finite = Z.detach().abs().amax(-1).isfinite()
        intact = finite.all() if reference is None else finite.all() & reference.isfinite().all()
        # A gradient scaler looks at the gradients, not at the loss.
        overflow = Z.sum() * torch.where(all_reduce_sum((~intact).long(), process_group) > 0, math.nan, 0.0)
        Z, mask = Z.where(finite[..., None], 0), finite if mask is None else finite & mask
        reference = None if reference is None else reference.nan_to_num(0.0, 0.0, 0.0)
        ratios, _ = self.dimension._ratios(Z, mask, reference, process_group, strict=False)

        weights = ratios.weights * (ratios.n_ratios > 0)
        dimension = (
            ratios.n_ratios / ratios.statistic if self.dimension.pointwise else ratios.pooled()[..., None]
        )
        sign = -1 if self.direction == "up" else 1
        losses = sign * (dimension.clamp_min(_LOWEST).log() - math.log(self.target or 1))
        if self.target is not None:
            losses = (losses if self.direction is None else losses.relu()).square()
        # A cloud without a ratio, of fewer than three distinct points, has no dimension to move.
        totals = weights.sum(-1)
        losses = (weights * losses).sum(-1) / totals.clamp_min(1e-9)
        return losses.sum() / (totals > 0).sum().clamp_min(1) + overflow

    def extra_repr(self) -> str:
        """The settings, for printing."""
        return f"target={self.target}, direction={self.direction}"


def _checked(Z: Tensor, mask: Tensor | None, group: Group) -> tuple[Tensor, Tensor | None]:
    """``Z`` in float32 or float64, with zeros for its padding, and the mask as booleans."""
    with nullcontext() if group is None else raise_on_all_ranks(group):
        if not isinstance(Z, Tensor):
            raise TypeError(f"A layer takes a tensor, not {type(Z).__name__}; torchid.MLE takes arrays.")
        if Z.ndim < 2 or Z.is_complex() or 0 in (*Z.shape[:-2], Z.shape[-1]):
            raise ValueError(
                f"Z must be real, of shape (..., points, features); got {Z.dtype} {tuple(Z.shape)}."
            )
        mask = None if mask is None else as_mask(mask, Z)
    Z = Z.to(float_type(Z.dtype))
    return Z if mask is None else Z.where(mask[..., None], 0), mask


def _checked_reference(reference: Tensor, Z: Tensor) -> Tensor:
    if (
        reference.ndim < 2
        or reference.shape[:-2] not in ((), Z.shape[:-2])
        or reference.shape[-1] != Z.shape[-1]
    ):
        raise ValueError(
            f"reference must have the features of Z, {tuple(Z.shape)}, and its batch axes or none; "
            f"got {tuple(reference.shape)}."
        )
    return reference.detach().to(Z).expand(*Z.shape[:-2], -1, -1)


def _all_ranks(Z: Tensor, mask: Tensor | None, group: Group) -> tuple[Tensor, Tensor, slice]:
    """Every rank's rows and mask, and where this rank's lie. Only those carry a gradient."""
    check_points(Z, name="Z", group=group)
    start = first_row(len(Z), group)
    own, everyone = slice(start, start + len(Z)), gather_rows(Z, group)
    # DistributedDataParallel averages the ranks' gradients, where these should add up.
    everyone[own] = Z.detach() + world_size(group) * (Z - Z.detach())
    return everyone, gather_rows(Z.new_ones(len(Z)) if mask is None else mask.to(Z), group) > 0, own
