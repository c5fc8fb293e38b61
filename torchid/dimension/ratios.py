"""The mathematics of neighbour-distance ratios, as differentiable functions with leading batch axes.

Where the density is constant over a point's first ``k`` neighbours, at distances ``r_1 <= ... <= r_k``, the
spacings ``j log(r_(j+1) / r_j)`` are independent and exponential with rate ``d``, the dimension.

A ``mask`` of shape ``(..., points)`` is true for the points that count; the others must hold finite values.
With a process ``group`` each rank passes its own points and gets the estimate for all, without a gradient.
"""

import torch
from torch import Tensor

from torchid.distributed import Group, all_reduce_sum, gather_rows

_NEWTON_STEPS = 4


def spacings(distances: Tensor) -> Tensor:
    """The spacings ``j log(r_(j+1) / r_j)`` for ``j < k``, which are exponential with rate ``d``.

    Parameters
    ----------
    distances : Tensor of shape (..., points, k)
        Ascending neighbour distances.

    Returns
    -------
    Tensor of shape (..., points, k - 1)
        The spacings.

    Examples
    --------
    >>> import torch
    >>> from torchid.dimension import ratios
    >>> ratios.spacings(torch.tensor([[0.0, 1, 2]]).exp())
    tensor([[1., 2.]])
    """
    ranks = torch.arange(1, distances.shape[-1], device=distances.device)
    return ranks * (distances[..., 1:] / distances[..., :-1]).log()


def ratio_statistic(distances: Tensor) -> Tensor:
    """The sum of a point's spacings, ``s = sum_j log(r_k / r_j)``.

    It is Gamma with shape ``k - 1`` and rate ``d``. For ``k = 2`` it is TWO-NN's ``log mu``.

    Parameters
    ----------
    distances : Tensor of shape (..., points, k)
        Ascending neighbour distances.

    Returns
    -------
    Tensor of shape (..., points)
        The sums.

    Examples
    --------
    >>> import torch
    >>> from torchid.dimension import ratios
    >>> ratios.ratio_statistic(torch.tensor([[0.0, 1, 2]]).exp())
    tensor([3.])
    """
    return (distances[..., -1:] / distances[..., :-1]).log().sum(-1)


def masked_sum(values: Tensor, mask: Tensor | None = None, group: Group = None) -> Tensor:
    """The sum over the points that count: ``(..., points) -> (...)``."""
    return all_reduce_sum((values if mask is None else values.where(mask, 0)).sum(-1), group)


def masked_count(values: Tensor, mask: Tensor | None = None, group: Group = None) -> Tensor:
    """The number of points that count, in the dtype of ``values``: ``(..., points) -> (...)``."""
    if mask is None:
        return all_reduce_sum(values.new_full(values.shape[:-1], values.shape[-1]), group)
    return masked_sum(torch.ones_like(values), mask, group)


def masked_mean(values: Tensor, mask: Tensor | None = None, group: Group = None) -> Tensor:
    """The mean over the points that count: ``(..., points) -> (...)``."""
    return masked_sum(values, mask, group) / masked_count(values, mask, group)


def pooled_dimension(
    statistic: Tensor, n_ratios: int, mask: Tensor | None = None, group: Group = None
) -> Tensor:
    """The maximum-likelihood dimension ``n_ratios / mean(s)``: the pooled Levina-Bickel estimate.

    Parameters
    ----------
    statistic : Tensor of shape (..., points)
        From `ratio_statistic`.
    n_ratios : int
        ``k - 1``.
    mask : Tensor of shape (..., points), optional
        True for the points that count.
    group : torch.distributed.ProcessGroup, optional
        Pool the points of all its ranks, without a gradient.

    Returns
    -------
    Tensor of shape (...)
        The dimension.

    Examples
    --------
    >>> import torch
    >>> from torchid.dimension import ratios
    >>> ratios.pooled_dimension(torch.tensor([1.0, 3.0]), 10)
    tensor(5.)
    """
    return n_ratios / masked_mean(statistic, mask, group)


def ordered_ratios(
    log_mu: Tensor, mask: Tensor | None = None, discard: float = 0.1, group: Group = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Sort ``log mu`` and set its largest ``discard`` share aside.

    Returns the sorted values ``x`` and ``y = -log(1 - i / n)``, both ``(..., points)`` and zero beyond the
    kept ones, and the number kept, ``(...)``. Under the Pareto law ``y = d x``. Sorting needs every ratio, so
    a group gathers one number per point.
    """
    if group is not None:
        log_mu, mask = gather_rows(log_mu if mask is None else log_mu[mask], group), None
    count = masked_count(log_mu, mask)[..., None]
    n_kept = (count * (1 - max(discard, torch.finfo(count.dtype).eps))).floor()
    ranks = torch.arange(1, log_mu.shape[-1] + 1, device=log_mu.device)
    beyond = ranks > n_kept
    x = (log_mu if mask is None else log_mu.where(mask, torch.inf)).sort(-1).values
    return (
        x.masked_fill(beyond, 0),
        (count / (count - ranks)).log().masked_fill(beyond, 0),
        n_kept.squeeze(-1),
    )


def line_fit(log_mu: Tensor, mask: Tensor | None = None, discard: float = 0.1, group: Group = None) -> Tensor:
    """TWO-NN's slope through the origin of ``-log(1 - F(mu))`` on ``log mu``.

    Parameters
    ----------
    log_mu : Tensor of shape (..., points)
        ``log(r_2 / r_1)``.
    mask : Tensor of shape (..., points), optional
        True for the points that count.
    discard : float, default=0.1
        The share of the largest ratios to set aside.
    group : torch.distributed.ProcessGroup, optional
        Pool the points of all its ranks, without a gradient.

    Returns
    -------
    Tensor of shape (...)
        The dimension.

    Examples
    --------
    >>> import torch
    >>> from torchid.dimension import ratios
    >>> log_mu = -torch.linspace(0.001, 1, 1000).log() / 4
    >>> round(float(ratios.line_fit(log_mu)), 1)
    4.0
    """
    x, y, _ = ordered_ratios(log_mu, mask, discard, group)
    return (x * y).sum(-1) / x.square().sum(-1)


def gride(
    log_mu: Tensor, n1: Tensor | int, n2: Tensor | int, mask: Tensor | None = None, group: Group = None
) -> Tensor:
    """The likeliest dimension given ``x = log(r_n2 / r_n1)``.

    It solves ``n - 1 + (n2 - n1 - 1) sum h(d x) = (n2 - 1) d sum x``, with ``h(u) = u / (1 - exp(-u))``.

    Parameters
    ----------
    log_mu : Tensor of shape (..., points)
        The values of ``x``.
    n1, n2 : int or Tensor
        The ranks; tensors broadcast against ``(...)``.
    mask : Tensor of shape (..., points), optional
        True for the points that count.
    group : torch.distributed.ProcessGroup, optional
        Pool the points of all its ranks, without a gradient.

    Returns
    -------
    Tensor of shape (...)
        The dimension.

    Examples
    --------
    >>> import torch
    >>> from torchid.dimension import ratios
    >>> log_mu = -torch.linspace(0.001, 1, 1000).log() / 4
    >>> round(float(ratios.gride(log_mu, 1, 2)), 1)
    4.0
    """
    count, summed = masked_count(log_mu, mask, group), masked_sum(log_mu, mask, group)
    between = n2 - n1 - 1
    # A tie has the finite limit h(0) = 1.
    x = log_mu.clamp_min(1e-12)
    zero = torch.zeros_like(count)
    dimension = ((zero + n2).digamma() - (zero + n1).digamma()) * count / summed
    # The equation is convex and decreasing in d, so Newton's method converges from any start.
    for _ in range(_NEWTON_STEPS):
        u = dimension[..., None] * x
        h = u / -torch.expm1(-u)
        value = count - 1 + between * masked_sum(h, mask, group) - (n2 - 1) * dimension * summed
        slope = between * masked_sum(h * (1 + u - h), mask, group) / dimension - (n2 - 1) * summed
        dimension = dimension - value / slope
    return dimension
