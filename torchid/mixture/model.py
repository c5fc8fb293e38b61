"""Hidalgo's joint density.

With labels ``z``, sizes ``n_k``, ``m`` ratios per point and the coupling ``J = log(zeta / (1 - zeta))``::

    log p = sum_i [m log d_zi - d_zi s_i] + J #{edges i -> j with z_i = z_j} + log prior(d)

is the size-neutral (Potts) model. The search for segments adds a field on the labels to it, of which the
direction term ``J sum_(i -> j) (t_zi - t_zj)`` spares a sparse segment the cost of pointing into a denser
one. The published model adds ``sum_i log p_zi + sum_k F(n_k)`` instead, and a prior on the weights ``p``,
where ``exp(F)`` normalises the probability of the neighbour graph.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchid.mixture.mcmc.graph import net_outflow, segment_sums
from torchid.mixture.priors import DimensionPrior, WeightPrior

N_RATIOS = 8
POTTS_Q, POTTS_ZETA = 6, 0.62
PUBLISHED_Q, PUBLISHED_ZETA = 3, 0.8
OUTFLOW_GAIN = 2.0
"""An edge out of a segment is free once half of that segment's edges leave it unanswered."""


@dataclass(frozen=True)
class Model:
    """The settings of the joint density. With a prior on the ``weights`` it is the published one."""

    n_ratios: float
    zeta: float
    dimension: DimensionPrior
    weights: WeightPrior = None
    sample_zeta: bool = False
    q: int | None = None
    """How many of each point's neighbours the term uses; by default, all that were found."""

    @property
    def coupling(self) -> float:
        """The reward ``J`` for an edge whose ends share a label."""
        return math.log(self.zeta / (1 - self.zeta))


def segment_outflow(labels: Tensor, neighbors: Tensor) -> Tensor:
    """The ``(segments,)`` weights ``t`` of the direction term, for ``(points,)`` labels."""
    net = segment_sums(net_outflow(neighbors).double(), labels, int(labels.max()) + 1)
    return (OUTFLOW_GAIN * net / (neighbors.shape[1] * labels.bincount().clamp(min=1))).clamp(min=0)


class SizeTerm:
    """``F(n) = -n log E exp(J j)``, where ``j`` of ``q`` random other points fall in a segment of size ``n``.

    This is the published normaliser without the factors that no label changes.
    """

    def __init__(self, n_points: int, q: int, device: torch.device) -> None:
        sizes = torch.arange(n_points + 2, dtype=torch.float64, device=device).clamp(1, n_points)[:, None]
        self._inside = torch.arange(q + 1, dtype=torch.float64, device=device)

        def log_choose(n: Tensor) -> Tensor:
            # Differences of lgamma would lose the digits that F multiplies by n.
            factors = (n - self._inside[:-1]).clamp(min=0) / self._inside[1:]
            return torch.cat([torch.zeros_like(n), factors.log().cumsum(1)], 1)

        self._hypergeometric = (log_choose(sizes - 1) + log_choose(n_points - sizes).flip(1)).softmax(1)

    def rewards(self, coupling: Tensor) -> Tensor:
        """``exp(J j)`` for each chain's coupling, ``(chains, q + 1)``."""
        return (coupling[:, None] * self._inside).exp()

    def __call__(self, counts: Tensor, rewards: Tensor) -> Tensor:
        """``F`` at ``(..., chains)`` sizes."""
        return -counts * (self._hypergeometric[counts.long()] * rewards).sum(-1).log()

    def with_slope(self, counts: Tensor, rewards: Tensor) -> tuple[Tensor, Tensor]:
        """``F(n)`` and ``F(n + 1) - F(n)``."""
        here, further = self(torch.stack([counts, counts + 1]), rewards)
        return here, further - here


def bic(
    labels: Tensor, statistics: Tensor, neighbors: Tensor, n_ratios: int, n_components: int, zeta: float
) -> float:
    """``(2K - 1) log N - 2 log L`` for the published likelihood of the statistics, the graph and the labels.

    ``L`` is taken at the likeliest dimensions and weights given the ``(points,)`` labels.
    """
    (n_points, q), coupling = neighbors.shape, statistics.new_tensor([zeta]).logit()
    counts = labels.bincount().double()
    sums = segment_sums(statistics, labels, len(counts)).clamp(min=1e-12)
    ratios = (n_ratios * (counts.xlogy(n_ratios * counts / sums) - counts)).sum()
    size_term = SizeTerm(n_points, q, labels.device)
    graph = coupling * (labels[neighbors] == labels[:, None]).sum()
    graph -= n_points * math.log(math.comb(n_points - 1, q))
    graph += size_term(counts[:, None], size_term.rewards(coupling)).sum()
    log_likelihood = float(ratios + counts.xlogy(counts / n_points).sum() + graph)
    return (2 * n_components - 1) * math.log(n_points) - 2 * log_likelihood
