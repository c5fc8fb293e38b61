"""Intervals for the ratio estimators, and a test of the Pareto law.

Two points that are each other's neighbours share a distance, so their ratios are correlated, and an estimate
varies more than the textbook says. The factor on its variance, the *design effect*, is measured on flat
periodic data.
"""

import math
from statistics import NormalDist

import torch
from torch import Tensor

from torchid.dimension.calibration import CALIBRATION
from torchid.dimension.ratios import masked_count, masked_sum
from torchid.distributed import Group
from torchid.inputs import check_number

_BINS = 10


def gamma_interval(mean: Tensor, shape: Tensor, confidence: float) -> Tensor:
    """The central ``(..., 2)`` interval of a Gamma law, by Wilson and Hilferty's cube-root approximation."""
    z = NormalDist().inv_cdf((1 + check_number(confidence, "confidence", 0, 1)) / 2)
    spread = shape[..., None].rsqrt()
    ends = torch.linspace(-z / 3, z / 3, 2, dtype=spread.dtype, device=spread.device)
    return mean[..., None] * (ends.sub(spread, alpha=1 / 9) * spread + 1).clamp_min(0) ** 3


def effective_count(n_queries: Tensor, n_points: Tensor, design: Tensor | float) -> Tensor:
    """The number of independent points that ``n_queries`` of ``n_points`` are worth.

    A query's partner is itself a query with probability ``n_queries / n_points``.
    """
    return n_queries / (1 + (design - 1) * n_queries / n_points)


def pooled_design(k: float) -> float:
    """The design effect of the spacings up to rank ``k``, pooled. It hardly depends on the dimension."""
    first, growth = CALIBRATION["pooled_design"]
    return first + growth * math.log(k / 2)


def gride_terms(n1: Tensor, n2: Tensor, dimension: Tensor) -> Tensor:
    """The ``(..., 2, 5)`` terms in which the logarithm of Gride's design effect is linear.

    Two points tend to see each other in the shell between the ranks when it is wide against the Poisson
    spread of a rank, ``sqrt(n2)``; in few dimensions, neighbouring points also share their shells.
    """
    wide, inner = (n2 - n1) / (n2 - n1 + n2.sqrt()), n1 / n2
    shell = torch.stack([torch.ones_like(wide), wide, inner, wide * inner, wide * inner**2], -1)
    return torch.stack(torch.broadcast_tensors(shell, shell / dimension.clamp_min(1)[..., None]), -2)


def gride_design(n1: Tensor, n2: Tensor, dimension: Tensor) -> Tensor:
    """The design effect of ``log(r_n2 / r_n1)``."""
    weights = dimension.new_tensor(CALIBRATION["gride_design"])
    return (
        (gride_terms(n1.to(dimension), n2.to(dimension), dimension) * weights)
        .sum((-2, -1))
        .exp()
        .clamp_min(1)
    )


def line_fit_variance(discard: float) -> float:
    """``n`` times the relative variance of TWO-NN's line fit on ``n`` independent ratios, for large ``n``.

    With ``L = -log(discard)`` it is
    ``int_0^L e^-t (1 + t - (1 + L) e^(t - L))^2 dt / (int_0^L t^2 e^-t dt)^2``.
    """
    tail = max(discard, 1e-12)
    end = -math.log(tail)
    edge = (1 + end) * tail
    square = 5 - tail * (end**2 + 4 * end + 5) - edge * end * (2 + end) + edge * (1 + end) * (1 - tail)
    return square / (2 - tail * (end**2 + 2 * end + 2)) ** 2


def pareto_misfit(log_mu: Tensor, mask: Tensor | None = None, group: Group = None) -> tuple[Tensor, Tensor]:
    """How far ``(..., points)`` values of ``log mu`` are from the best Pareto law: two tensors ``(...)``.

    The first is the total variation between the observed and expected shares of ten equally likely classes;
    the second is Pearson's statistic on the same classes.
    """
    count = masked_count(log_mu, mask, group)[..., None]
    uniform = -torch.expm1(-log_mu * count / masked_sum(log_mu, mask, group)[..., None])
    classes = (uniform * _BINS).long().clamp_max(_BINS - 1)
    counts = torch.stack([masked_sum(classes == c, mask, group) for c in range(_BINS)], -1)
    excess = counts / count - 1 / _BINS
    return excess.abs().sum(-1) / 2, (count * _BINS * excess.square()).sum(-1)


def pareto_pvalue(pearson: Tensor, dimension: Tensor) -> Tensor:
    """The chance of so large a statistic from `pareto_misfit` if the ratios follow one Pareto law."""
    far, near = CALIBRATION["pareto_design"]
    design = far + near / dimension.clamp_min(1).square()
    return torch.special.gammaincc(torch.full_like(pearson, _BINS / 2 - 1), pearson / (2 * design))
