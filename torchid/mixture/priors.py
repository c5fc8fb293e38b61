"""Priors on the dimensions and the mixture weights: draws from their posteriors, and their evidence.

Components lie along the first axis and chains along the last, in float64.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchid.sampling import gamma, log_dirichlet, log_gamma, truncated_gamma


@dataclass(frozen=True)
class DimensionPrior:
    """Gamma(shape, rate) on ``(0, upper)``, with the share ``point_mass`` of the prior at ``upper`` itself.

    The likelihood of ``n`` ratios whose statistics sum to ``S`` is ``d^n exp(-d S)``.
    """

    shape: float = 1.0
    rate: float = 1.0
    upper: float = math.inf
    point_mass: float = 0.0

    def draw(self, n_ratios: Tensor, sums: Tensor, generator: torch.Generator) -> Tensor:
        """Dimensions from their posterior."""
        shape, rate = n_ratios + self.shape, sums + self.rate
        if self.upper == math.inf:
            return gamma(shape, generator).div_(rate)
        dimensions = truncated_gamma(shape, rate, self.upper, generator)
        if self.point_mass:
            odds = self._log_at_upper(n_ratios, sums) - self._log_below_upper(n_ratios, sums)
            uniform = torch.empty_like(odds).uniform_(generator=generator)
            dimensions.masked_fill_(uniform < odds.sigmoid(), self.upper)
        return dimensions

    def log_evidence(self, n_ratios: Tensor, sums: Tensor) -> Tensor:
        """The log likelihood of each component, with its dimension integrated out."""
        below = self._log_below_upper(n_ratios, sums)
        return below.logaddexp(self._log_at_upper(n_ratios, sums)) if self.point_mass else below

    def _log_at_upper(self, n_ratios: Tensor, sums: Tensor) -> Tensor:
        return math.log(self.point_mass) + n_ratios * math.log(self.upper) - sums * self.upper

    def _log_below_upper(self, n_ratios: Tensor, sums: Tensor) -> Tensor:
        prior = self._log_integral(sums.new_full((), self.shape), sums.new_full((), self.rate))
        posterior = self._log_integral(n_ratios + self.shape, sums + self.rate)
        return posterior - prior + math.log1p(-self.point_mass)

    def _log_integral(self, shape: Tensor, rate: Tensor) -> Tensor:
        """Of ``d^(shape - 1) exp(-rate d)`` up to the bound."""
        whole = shape.lgamma() - shape * rate.log()
        if self.upper == math.inf:
            return whole
        bound = rate * self.upper
        share = torch.special.gammainc(shape, bound)
        # Where the share underflows, the series of the incomplete gamma function is all but geometric.
        tail = shape * math.log(self.upper) - bound - shape.log() - torch.log1p(-bound / (shape + 1))
        return torch.where(share > 1e-290, whole + share.log(), tail)


@dataclass(frozen=True)
class Dirichlet:
    """A symmetric Dirichlet prior on the weights."""

    concentration: float

    def draw(self, counts: Tensor, alpha: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Log weights given ``(components, chains)`` counts, and the ``(chains,)`` concentration."""
        return log_dirichlet(counts + alpha, generator, dim=0), alpha

    def log_evidence(self, counts: Tensor, alpha: Tensor) -> Tensor:
        """The log probability of labels with these counts, up to a constant, under unknown weights."""
        return (counts + alpha).lgamma().sum(0)


@dataclass(frozen=True)
class StickBreaking:
    """The Dirichlet process, truncated: each component takes a Beta(1, alpha) share of what is left.

    The last takes all that is left. With a ``hyperprior`` (shape, rate), alpha is sampled.
    """

    concentration: float
    hyperprior: tuple[float, float] | None = None

    def draw(self, counts: Tensor, alpha: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Log weights given ``(components, chains)`` counts, and the ``(chains,)`` concentration."""
        taken, left = log_gamma(self._beta_posterior(counts, alpha), generator).log_softmax(0)
        zero = torch.zeros_like(counts[:1])
        if self.hyperprior is not None:
            shape, rate = self.hyperprior
            alpha = gamma(torch.full_like(alpha, shape + len(left)), generator) / (rate - left.sum(0))
        return torch.cat([taken, zero]) + torch.cat([zero, left.cumsum(0)]), alpha

    def log_evidence(self, counts: Tensor, alpha: Tensor) -> Tensor:
        """The log probability of labels with these counts, up to a constant, under unknown weights."""
        beta = self._beta_posterior(counts, alpha)
        return (beta.lgamma().sum(0) - beta.sum(0).lgamma()).sum(0)

    @staticmethod
    def _beta_posterior(counts: Tensor, alpha: Tensor) -> Tensor:
        later = counts.sum(0) - counts.cumsum(0)
        return torch.stack([counts + 1, later + alpha])[:, :-1]


WeightPrior = Dirichlet | StickBreaking | None
"""None stands for the Potts model, which has no weights."""
